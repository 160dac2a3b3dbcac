"""Nearest neighbors from a precomputed dense distance matrix."""

from __future__ import annotations

import numpy as np

from ..._arrays.selection import argsort_smallest
from ..metrics import apply_squaring_rule, build_squaring_rule
from .results import Neighbors

_ROWS_PER_CHUNK = 512


def find_precomputed_neighbors(distances: np.ndarray, k: int, metric: str) -> Neighbors:
    """Return the `k` nearest other cells of each cell.

    A zero in `distances` is a duplicate or a missing entry, so it ranks after all positive values.
    """
    indices = np.empty((len(distances), k), np.int32)
    for start in range(0, len(distances), _ROWS_PER_CHUNK):
        rows = slice(start, start + _ROWS_PER_CHUNK)
        sort_keys = np.where(distances[rows] > 0, distances[rows], np.inf)
        chunk_rows = np.arange(len(sort_keys))
        sort_keys[chunk_rows, start + chunk_rows] = np.nan  # The diagonal sorts after infinity.
        indices[rows] = argsort_smallest(sort_keys, k)
    neighbor_distances = np.take_along_axis(distances, indices, axis=1)
    rule = build_squaring_rule(neighbor_distances, metric)
    return Neighbors(indices, apply_squaring_rule(neighbor_distances, rule))
