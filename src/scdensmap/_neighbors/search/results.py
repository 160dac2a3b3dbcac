"""The neighbor lists that every search returns, and the callback that reports its progress."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

type ProgressCallback = Callable[[int], object]
"""Receives the number of queries that were completed since the previous call."""


class Neighbors(NamedTuple):
    """One row of neighbors per query, by ascending distance."""

    indices: np.ndarray
    squared_distances: np.ndarray

    def to_matrix(self, values: np.ndarray, n_columns: int | None = None) -> csr_array:
        """Return the directed graph that stores `values[i, j]` at `(i, indices[i, j])`."""
        n_rows, k = self.indices.shape
        indptr = k * np.arange(n_rows + 1, dtype=np.int32)
        shape = (n_rows, n_columns or n_rows)
        return csr_array((values.ravel(), self.indices.ravel(), indptr), shape=shape)

    def select_rows(self, rows: np.ndarray | slice) -> Neighbors:
        """Return the neighbors of the queries that `rows` selects."""
        return Neighbors(self.indices[rows], self.squared_distances[rows])

    def set_rows(self, rows: np.ndarray, source: Neighbors) -> None:
        """Overwrite the neighbors of the queries that `rows` selects with `source`."""
        self.indices[rows] = source.indices
        self.squared_distances[rows] = source.squared_distances


def allocate_neighbors(n_queries: int, k: int) -> Neighbors:
    """Return uninitialized neighbor lists."""
    return Neighbors(np.empty((n_queries, k), np.int32), np.empty((n_queries, k)))


def ignore_progress(_n_completed: int) -> None:
    """Do nothing. This is the default `ProgressCallback`."""
