"""Locating and decoding UMI counts."""
