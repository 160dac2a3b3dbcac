"""Nearest-neighbor search in the representation."""
