"""The local radius and dispersion of one unit in a representation, as logs and including noise."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from ..._neighbors.radii import compute_row_radii

SUBSAMPLE_SIZE = 20
"""Radii are measured in subsamples of this size, so that they do not depend on the unit size."""
_N_NEIGHBORS = 2
# A unit is permuted until about this many cells are drawn, within the limits below.
_TARGET_DRAWN_CELLS = 6000
_MIN_PERMUTATIONS = 3
_MAX_PERMUTATIONS = 30
_SUBSAMPLES_PER_CHUNK = 128


class CellEstimates(NamedTuple):
    """The per-cell terms of one measure."""

    values: np.ndarray
    """The mean of these is the log of the measure."""
    influence: np.ndarray
    """The variance of these, divided by the number of cells, is the sampling variance."""


def compute_centroid_distances(points: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the offsets from the centroid, which are PERMDISP's residuals, and their norms."""
    offsets = points - points.mean(axis=0, dtype=np.float64)
    return offsets, np.linalg.norm(offsets, axis=1)


def estimate_dispersion(points: np.ndarray) -> CellEstimates:
    """Estimate the mean distance to the centroid, corrected for its bias in small units."""
    offsets, distances = compute_centroid_distances(points)
    n_cells = len(points)
    mean_distance = distances.mean()
    log_dispersion = np.log(mean_distance * np.sqrt(n_cells / (n_cells - 1)))
    # A cell also shifts the centroid, which changes the mean distance if the unit is skewed.
    directions = offsets / np.maximum(distances, 1e-12 * mean_distance)[:, None]
    return CellEstimates(
        values=log_dispersion + distances / mean_distance - 1,
        influence=(distances - offsets @ directions.mean(axis=0)) / mean_distance,
    )


def estimate_local_radius(points: np.ndarray, rng: np.random.Generator) -> CellEstimates:
    """Estimate the local radius in random subsamples that include every cell about equally often.

    A cell affects the estimate through its own radius and as a neighbor of other cells. Its
    influence is computed by the jackknife within each subsample, which covers both effects.
    """
    n_cells = len(points)
    centered, _ = compute_centroid_distances(points)
    n_permutations = max(_MIN_PERMUTATIONS, min(_TARGET_DRAWN_CELLS // n_cells, _MAX_PERMUTATIONS))
    shape = math.ceil(n_cells / SUBSAMPLE_SIZE), SUBSAMPLE_SIZE
    subsamples = np.concatenate(
        [np.resize(rng.permutation(n_cells), shape) for _ in range(n_permutations)]
    )
    chunks = np.array_split(subsamples, 1 + len(subsamples) // _SUBSAMPLES_PER_CHUNK)
    estimates = [_compute_subsample_radii(centered[chunk]) for chunk in chunks]
    drawn_cells = subsamples.ravel()
    n_draws = np.bincount(drawn_cells, minlength=n_cells)

    def average_by_cell(chunk_values: list[np.ndarray]) -> np.ndarray:
        return np.bincount(drawn_cells, np.concatenate(chunk_values), n_cells) / n_draws

    return CellEstimates(
        values=average_by_cell([estimate.values for estimate in estimates]),
        influence=average_by_cell([estimate.influence for estimate in estimates]),
    )


def _compute_subsample_radii(subsamples: np.ndarray) -> CellEstimates:
    """Return the estimate for each cell of `subsamples` (subsamples × cells × dimensions)."""
    indices, squared_distances = _find_subsample_neighbors(subsamples)
    neighbor_squares = squared_distances[:, :_N_NEIGHBORS]
    next_nearest_squares = squared_distances[:, _N_NEIGHBORS:]
    log_radii = compute_row_radii(neighbor_squares) / 2
    # If the jackknife removes a neighbor, the next nearest cell replaces it.
    square_increases = next_nearest_squares - neighbor_squares
    radius_increases = np.log1p(square_increases / neighbor_squares.sum(axis=1, keepdims=True)) / 2
    removal_effects = np.bincount(
        indices[:, :_N_NEIGHBORS].ravel(), radius_increases.ravel(), len(log_radii)
    ).reshape(subsamples.shape[:2])
    centered_effects = removal_effects - removal_effects.mean(axis=1, keepdims=True)
    return CellEstimates(log_radii, log_radii - centered_effects.ravel())


def _find_subsample_neighbors(subsamples: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and squared distances of each cell's nearest cells in its subsample.

    The columns are the `_N_NEIGHBORS` neighbors followed by the next nearest cell. The indices
    refer to the cells of all subsamples, concatenated.
    """
    n_subsamples, size, _ = subsamples.shape
    squared_norms = np.einsum("dij,dij->di", subsamples, subsamples)
    cross_terms = 2 * subsamples @ subsamples.swapaxes(1, 2)
    squared_distances = squared_norms[:, :, None] + squared_norms[:, None] - cross_terms
    squared_distances[:, np.arange(size), np.arange(size)] = np.inf
    squared_distances = squared_distances.reshape(-1, size)
    indices = np.argpartition(squared_distances, _N_NEIGHBORS, axis=1)[:, : _N_NEIGHBORS + 1]
    nearest_squares = np.take_along_axis(squared_distances, indices, axis=1)
    index_offsets = np.repeat(size * np.arange(n_subsamples), size)[:, None]
    return indices + index_offsets, np.maximum(nearest_squares, 1e-14 * squared_norms.mean())
