"""The neighbor graph, which holds everything that an embedding needs from the representation."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array

DEFAULT_NEIGHBOR_COUNT = 14
"""Scanpy's default of 15, minus the cell itself."""
MAX_CELLS = 50_000_000
MAX_ENTRIES = 2**31 - 1


@dataclass(frozen=True)
class Graph:
    """Edge weights between cells, and each cell's radii. An undefined radius is NaN."""

    weights: csr_array
    """Symmetric, positive and float32, with sorted int32 indices and no diagonal. Read-only."""
    radii: np.ndarray
    """The densMAP paper's r_o: the log of the weighted mean squared length of a cell's edges."""
    knn_radii: np.ndarray
    """The log of the unweighted mean squared distance to a cell's nearest neighbors, for plots."""
    neighbors: csr_array
    """Each row's column indices are the cell's nearest neighbors, and possibly the cell itself."""
    n_neighbors: int

    @property
    def n_cells(self) -> int:
        """The number of cells."""
        return len(self.radii)
