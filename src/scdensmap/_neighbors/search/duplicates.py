"""Detection of duplicate cells, whose coordinates after a PCA are equal only up to rounding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..points import compute_typical_magnitude

_RELATIVE_TOLERANCE = 1e-5
# Coordinates count toward the data's scale up to this multiple of the typical magnitude.
_MAX_RELATIVE_MAGNITUDE = 10
_MAX_SUBSAMPLE_SIZE = 10_000
_VALUES_PER_CHUNK = 2**22


class Duplicates(NamedTuple):
    """The mapping between cells and distinct points."""

    first_indices: np.ndarray
    """The first cell of each distinct point, in ascending order."""
    inverse_indices: np.ndarray
    """For each cell, the index of its distinct point in `first_indices`."""


def _compute_duplicate_tolerance(points: np.ndarray) -> float:
    """Return the maximum distance at which two of `points` count as duplicates."""
    subsample = points[:: 1 + len(points) // _MAX_SUBSAMPLE_SIZE]
    # Without a limit, one extreme value would make all other cells duplicates of each other.
    limit = _MAX_RELATIVE_MAGNITUDE * compute_typical_magnitude(points)
    total_variance = subsample.clip(-limit, limit).var(axis=0, dtype=np.float64).sum()
    return _RELATIVE_TOLERANCE * float(np.sqrt(total_variance))


def find_duplicates(points: np.ndarray) -> Duplicates:
    """Return the duplicates among `points`, which are adjacent when sorted by a projection."""
    n_points, n_dimensions = points.shape
    tolerance = _compute_duplicate_tolerance(points)
    direction = np.random.default_rng(0).standard_normal(n_dimensions)
    projections = np.einsum("ij,j->i", points, direction / np.linalg.norm(direction))
    order = np.argsort(projections)

    equals_previous = np.zeros(n_points, bool)
    # In large data most adjacent projections are close, but the first coordinates are not.
    is_candidate = np.diff(projections[order]) <= tolerance
    is_candidate &= abs(np.diff(points[order, 0].astype(np.float64))) <= tolerance
    candidate_ranks = 1 + np.flatnonzero(is_candidate)
    n_chunks = 1 + candidate_ranks.size * n_dimensions // _VALUES_PER_CHUNK
    for ranks in np.array_split(candidate_ranks, n_chunks):
        differences = points[order[ranks]].astype(np.float64) - points[order[ranks - 1]]
        equals_previous[ranks] = np.linalg.norm(differences, axis=1) <= tolerance

    is_run_start = ~equals_previous
    first_cell_by_run = np.minimum.reduceat(order, np.flatnonzero(is_run_start))
    first_occurrences = np.empty(n_points, np.int32)
    first_occurrences[order] = first_cell_by_run[np.cumsum(is_run_start) - 1]
    is_first = first_occurrences == np.arange(n_points)
    return Duplicates(first_occurrences[is_first], (np.cumsum(is_first) - 1)[first_occurrences])
