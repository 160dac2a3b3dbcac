"""Preprocessing: building the neighbor graph."""

from ._io.accessors import accept_accessors
from ._tools.neighbors import neighbors

__all__ = ["neighbors"]
accept_accessors(globals())
