"""Backends that run the kernels: CPU threads or a GPU."""
