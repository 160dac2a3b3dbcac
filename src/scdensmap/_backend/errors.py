"""Failures of the GPU backend. They can be imported without CuPy, and hold its error text."""


class GpuUnavailableError(OSError):
    """The CUDA runtime could not initialize a GPU."""


class GpuOutOfMemoryError(MemoryError):
    """An allocation on the GPU failed."""
