"""Checks that infer how a stored distance matrix was computed, since its metadata may be wrong."""

from __future__ import annotations

from statistics import median
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays.sparse import replace_data
from .metrics import (
    ANGULAR_METRICS,
    METRICS,
)

_MAX_SAMPLED_ROWS = 40
_MAX_SAMPLED_DISTANCES = 300
_MIN_DISTANCE_CORRELATION = 0.9
_MIN_SIMILARITY_CORRELATION = 0.5
_MAX_SOURCE_CELLS = 20
_NEIGHBORS_PER_HOP = 6
# Bounds on a skipped cell's distance, relative to the source cell's median neighbor distance. The
# lower bound excludes the source cell and its duplicates.
_MIN_SKIPPED_DISTANCE_RATIO = 1e-3
_MAX_SKIPPED_DISTANCE_RATIO = 0.95


class DistanceSample(NamedTuple):
    """A subsample of the positive off-diagonal entries of a distance matrix."""

    row_indices: np.ndarray
    column_indices: np.ndarray
    distances: np.ndarray


def sample_distances(distances: csr_array | np.ndarray) -> DistanceSample:
    """Return up to 300 positive off-diagonal entries from evenly spaced rows of `distances`."""
    n_cells = distances.shape[0]
    cells = np.arange(0, n_cells, 1 + n_cells // _MAX_SAMPLED_ROWS)
    entries = csr_array(distances[cells]).sorted_indices().tocoo()
    eligible = np.flatnonzero((entries.data > 0) & (cells[entries.row] != entries.col))
    selected = eligible[:: 1 + len(eligible) // _MAX_SAMPLED_DISTANCES]
    return DistanceSample(
        row_indices=cells[entries.row[selected]],
        column_indices=entries.col[selected],
        distances=entries.data[selected].astype(np.float64),
    )


def _compute_prefix_distances(sources: np.ndarray, targets: np.ndarray, metric: str) -> np.ndarray:
    """Return the matrix whose entry (i, j) is the distance of pair i in dimensions 0 to j."""
    sources = sources.astype(np.float64)
    targets = targets.astype(np.float64)

    def compute_prefix_products(a: np.ndarray, b: np.ndarray) -> np.ndarray:
        """Return the inner product of each prefix, after centering it for "correlation"."""
        products = (a * b).cumsum(axis=1)
        if metric == "correlation":
            products -= a.cumsum(axis=1) * b.cumsum(axis=1) / np.arange(1, a.shape[1] + 1)
        return products

    differences = abs(sources - targets)
    with np.errstate(all="ignore"):
        if metric in ANGULAR_METRICS:
            source_squared_norms = compute_prefix_products(sources, sources)
            target_squared_norms = compute_prefix_products(targets, targets)
            norm_products = np.sqrt(source_squared_norms * target_squared_norms)
            return 1 - compute_prefix_products(sources, targets) / norm_products
        if metric == "chebyshev":
            return np.maximum.accumulate(differences, axis=1)
        if metric == "manhattan":
            return differences.cumsum(axis=1)
        squared_distances = (differences**2).cumsum(axis=1)
        return squared_distances if metric == "sqeuclidean" else np.sqrt(squared_distances)


def identify_metric(
    sources: np.ndarray, targets: np.ndarray, distances: np.ndarray
) -> tuple[str, int] | None:
    """Return the metric and the number of leading dimensions that reproduce `distances`.

    `distances[i]` is the stored distance from `sources[i]` to `targets[i]`. Return None if no
    metric in `METRICS` matches.
    """
    if len(distances) == 0:
        return None
    # The coordinates may have been rounded to half precision after the search.
    tolerance = 5e-3 if sources.dtype == np.float16 else 1e-4
    for metric in METRICS:
        ratios = _compute_prefix_distances(sources, targets, metric) / distances[:, None]
        errors = np.nan_to_num(np.median(abs(ratios - 1), axis=0), nan=np.inf)
        if errors.min() < tolerance:
            # A tie resolves to the largest number of dimensions.
            return metric, len(errors) - int(errors[::-1].argmin())
    return None


def contradicts_coordinates(
    endpoints: list[np.ndarray], distances: np.ndarray, metric: str
) -> bool:
    """Return whether `distances` correlate poorly with the distances between the `endpoints`."""
    if metric not in METRICS or len(distances) < 2:
        return False
    sources, targets = endpoints
    with np.errstate(all="ignore"):
        recomputed_distances = _compute_prefix_distances(sources, targets, metric)[:, -1]
        correlation = np.corrcoef(recomputed_distances, distances)[0, 1]
    return bool(correlation < _MIN_DISTANCE_CORRELATION)


class SecondOrderNeighbors(NamedTuple):
    """For a subsample of source cells, the neighbors of neighbors that are not direct neighbors."""

    cells: np.ndarray
    """One segment per source cell: that cell, followed by its second-order neighbors."""
    segment_ids: np.ndarray
    """The segment of each element of `cells`."""
    median_distances: np.ndarray
    """Each source cell's median distance to its direct neighbors."""

    def count_closer_cells(self, points: np.ndarray, metric: str) -> np.ndarray:
        """Count each source cell's second-order neighbors that are closer than its median distance.

        `points` holds the coordinates of `cells`.
        """
        if len(self.cells) == 0:
            return np.zeros(1)
        source_points = points[np.searchsorted(self.segment_ids, self.segment_ids)]
        distances = _compute_prefix_distances(source_points, points, metric)[:, -1]
        ratios = distances / self.median_distances[self.segment_ids]
        is_closer = (ratios > _MIN_SKIPPED_DISTANCE_RATIO) & (ratios < _MAX_SKIPPED_DISTANCE_RATIO)
        return np.bincount(self.segment_ids, is_closer)


def _get_sorted_row(distances: csr_array, cell: int) -> tuple[np.ndarray, np.ndarray]:
    """Return the neighbors of `cell` and their distances, by ascending distance."""
    entries = slice(distances.indptr[cell], distances.indptr[cell + 1])
    order = distances.data[entries].argsort()
    return distances.indices[entries][order], distances.data[entries][order]


def sample_second_order_neighbors(distances: csr_array) -> SecondOrderNeighbors:
    """Return the neighbors of neighbors of evenly spaced cells, excluding direct neighbors.

    If `distances` omits a true nearest neighbor of a cell, it is probably one of these.
    """
    n_cells = distances.shape[0]
    cells: list[int] = []
    segment_ids: list[int] = []
    median_distances: list[float] = []
    for source in range(0, n_cells, 1 + n_cells // _MAX_SOURCE_CELLS):
        neighbors, neighbor_distances = _get_sorted_row(distances, source)
        if not neighbor_distances.any():
            continue
        reachable_cells: set[int] = set()
        for neighbor in neighbors[:_NEIGHBORS_PER_HOP]:
            next_neighbors, _ = _get_sorted_row(distances, neighbor)
            reachable_cells.update(next_neighbors[:_NEIGHBORS_PER_HOP].tolist())
        second_order_cells = reachable_cells - {source, *neighbors.tolist()}
        segment = [source, *second_order_cells]
        cells += segment
        segment_ids += [len(median_distances)] * len(segment)
        median_distances.append(median(neighbor_distances[neighbor_distances > 0].tolist()))
    return SecondOrderNeighbors(
        np.array(cells, int), np.array(segment_ids, int), np.array(median_distances)
    )


def are_similarities(sample: DistanceSample, weights: csr_array) -> bool:
    """Return whether the sampled values increase with `weights` within rows, unlike distances."""
    if len(sample.distances) == 0:
        return False
    _, row_codes = np.unique(sample.row_indices, return_inverse=True)

    def subtract_row_means(values: np.ndarray) -> np.ndarray:
        row_means = np.bincount(row_codes, values) / np.bincount(row_codes)
        return values - row_means[row_codes]

    x = subtract_row_means(sample.distances)
    y = subtract_row_means(weights[sample.row_indices, sample.column_indices])
    norm_product = np.sqrt((x * x).sum() * (y * y).sum())
    return bool((x * y).sum() > _MIN_SIMILARITY_CORRELATION * norm_product)


def count_off_diagonal_entries(distances: csr_array) -> np.ndarray:
    """Return the number of stored off-diagonal entries in each row, including explicit zeros."""
    indicators = replace_data(distances, np.ones(distances.nnz, np.int8))
    return np.diff(distances.indptr) - indicators.diagonal()
