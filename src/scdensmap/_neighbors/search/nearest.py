"""Nearest-neighbor search under any metric. An approximate search measures its recall."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._backend.cpu import CpuBackend
from . import inverted_file, other_metrics
from .buffers import convert_to_rows
from .duplicates import find_duplicates
from .results import Neighbors, ProgressCallback, ignore_progress

TARGET_RECALL = 0.99
"""The minimum fraction of the true neighbors that a graph contains."""
# Up to this size, an exact search takes little longer than tuning an approximate one.
_MAX_POINTS_FOR_EXACT_SEARCH = 8192
_RECALL_SUBSAMPLE_SIZE = 1000
_CENTERING_SUBSAMPLE_SIZE = 1000
# A cell is searched again if its neighborhood is this many times as wide as a neighbor's.
_MAX_RADIUS_RATIO = 2
# That search multiplies the probe range by this. An exact one would take quadratic time.
_RETRY_RANGE_FACTOR = 4
# Under these metrics, scaling the coordinates scales the distances by the same factor.
_HOMOGENEOUS_METRICS = ("euclidean", "manhattan", "chebyshev")


class SearchResult(NamedTuple):
    """Neighbor lists, and their recall as measured on a subsample of the cells."""

    neighbors: Neighbors
    recall: float


type _Search = Callable[[np.ndarray, bool, CpuBackend, ProgressCallback], SearchResult]
"""Takes the queries, and whether they are the searched points themselves."""

type NeighborQuery = Callable[[np.ndarray, CpuBackend], Neighbors]
"""Returns the neighbors of the given queries among the points that it was prepared for."""


def _compute_coordinate_scale(points: np.ndarray) -> float:
    """Return the divisor that keeps squared distances within the range of float32.

    It is a power of two, so the division is exact.
    """
    _, exponent = np.frexp(max(points.max(), -points.min()))
    scale = 2.0 ** int(exponent)
    return 1.0 if 2**-10 < scale < 2**20 else scale


def _sample_recall_cells(cells: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return a random subsample of `cells`, in their original order."""
    size = min(_RECALL_SUBSAMPLE_SIZE, len(cells))
    return cells[np.sort(rng.choice(len(cells), size, replace=False))]


def _find_suspect_cells(neighbors: Neighbors) -> np.ndarray:
    """Return a mask of the cells that may have missed their cluster in a search among themselves.

    The recall is a mean, so it allows a few cells to miss most of their neighbors. Such a cell does
    not find itself, or has a far larger radius than its nearest or its farthest neighbor. So does a
    true outlier.
    """
    squared_radii = np.ascontiguousarray(neighbors.squared_distances[:, -1])
    neighbor_radii = squared_radii[neighbors.indices[:, 1]], squared_radii[neighbors.indices[:, -1]]
    is_wide = squared_radii > _MAX_RADIUS_RATIO**2 * np.minimum(*neighbor_radii)
    return is_wide | (neighbors.squared_distances[:, 0] > 0)


def _retry_suspect_cells(
    neighbors: Neighbors, order: np.ndarray, search_cells: Callable[[np.ndarray], Neighbors]
) -> None:
    """Replace the rows of suspect cells by `search_cells(cells)`, with `cells` in `order`.

    A corrected row can make its neighbors suspect, so this repeats, with one retry per cell.
    """
    is_retried = np.zeros(len(order), bool)
    while (is_selected := _find_suspect_cells(neighbors) & ~is_retried).any():
        cells = order[is_selected[order]]
        neighbors.set_rows(cells, search_cells(cells))
        is_retried |= is_selected


def _prepare_euclidean_search(
    points: np.ndarray, k: int, cpu: CpuBackend, target_recall: float, rng: np.random.Generator
) -> _Search:
    points = convert_to_rows(points, cpu)
    exact_index = inverted_file.build_index(points, rng, cpu)
    point_order = exact_index.compute_point_order()
    if target_recall < 1 and len(points) > _MAX_POINTS_FOR_EXACT_SEARCH:
        cells = _sample_recall_cells(point_order, rng)
        exact_neighbors = exact_index.query_neighbors(points[cells], max(k, 2), cpu)
        true_indices = drop_self_neighbors(exact_neighbors, cells).indices
        index, recall = exact_index.tune_probe_range(points[cells], true_indices, target_recall)
    else:
        index, recall = exact_index, 1.0

    def search_queries(
        queries: np.ndarray, is_self_query: bool, cpu: CpuBackend, report_progress: ProgressCallback
    ) -> SearchResult:
        queries = convert_to_rows(queries, cpu)
        order = point_order if is_self_query else exact_index.compute_query_order(queries, cpu)

        def complete_rows(neighbors: Neighbors, row_queries: np.ndarray) -> Neighbors:
            """Search exactly for the queries whose probed lists had fewer than `k` points."""
            is_incomplete = neighbors.indices[:, -1] < 0
            if is_incomplete.any():
                exact_rows = exact_index.query_neighbors(row_queries[is_incomplete], k, cpu)
                neighbors.set_rows(is_incomplete, exact_rows)
            return neighbors

        def search_more_lists(cells: np.ndarray) -> Neighbors:
            retry_index = index.multiply_probe_range(_RETRY_RANGE_FACTOR)
            row_queries = queries[cells]
            return complete_rows(retry_index.query_neighbors(row_queries, k, cpu), row_queries)

        neighbors = index.query_neighbors(queries, k, cpu, order, report_progress)
        neighbors = complete_rows(neighbors, queries)
        if is_self_query and not index.is_exact:
            _retry_suspect_cells(neighbors, order, search_more_lists)
        return SearchResult(neighbors, recall)

    return search_queries


def _search_non_euclidean_neighbors(
    points: np.ndarray,
    k: int,
    metric: str,
    target_recall: float,
    rng: np.random.Generator,
    queries: np.ndarray,
    is_self_query: bool,
    cpu: CpuBackend,
    report_progress: ProgressCallback,
) -> SearchResult:
    def search_exactly(cells: np.ndarray) -> Neighbors:
        return other_metrics.search_brute_force(points, points[cells], k, metric, cpu)

    if target_recall < 1 and is_self_query and not other_metrics.is_brute_force_faster(points):
        cells = _sample_recall_cells(np.arange(len(points)), rng)
        # Recall is measured by distance and not by index, because these metrics have many ties.
        # The tolerance allows for pynndescent's single precision.
        true_distances = drop_self_neighbors(search_exactly(cells), cells).squared_distances
        thresholds = true_distances[:, -1:] * (1 + 1e-5)
        for neighbors in other_metrics.iterate_nn_descent_results(points, k, metric, cpu, rng):
            sampled_neighbors = drop_self_neighbors(neighbors.select_rows(cells), cells)
            recall = float((sampled_neighbors.squared_distances <= thresholds).mean())
            if recall >= target_recall:
                _retry_suspect_cells(neighbors, np.arange(len(points)), search_exactly)
                report_progress(len(points))
                return SearchResult(neighbors, recall)
    neighbors = other_metrics.search_brute_force(points, queries, k, metric, cpu, report_progress)
    return SearchResult(neighbors, recall=1.0)


def _prepare_search(
    points: np.ndarray, k: int, cpu: CpuBackend, metric: str, target_recall: float, seed: int = 0
) -> _Search:
    """Center and scale the coordinates for float32, and prepare the search that suits `metric`.

    The search has its own copy of `points`.
    """
    rng = np.random.default_rng(seed)
    origin = None
    if metric == "euclidean" and points.dtype != np.float32:
        # A large offset would cost significant digits in the conversion to float32.
        origin = np.median(points[:: 1 + len(points) // _CENTERING_SUBSAMPLE_SIZE], axis=0)
        points = points - origin
    scale = _compute_coordinate_scale(points) if metric in _HOMOGENEOUS_METRICS else 1
    if scale != 1:
        points = points / scale
    if metric == "euclidean":
        search = _prepare_euclidean_search(points, k, cpu, target_recall, rng)
    else:
        search = partial(
            _search_non_euclidean_neighbors, points.copy(), k, metric, target_recall, rng
        )

    def search_scaled_queries(
        queries: np.ndarray, is_self_query: bool, cpu: CpuBackend, report_progress: ProgressCallback
    ) -> SearchResult:
        if origin is not None:
            queries = queries - origin
        if scale != 1:
            queries = queries / scale
        result = search(queries, is_self_query, cpu, report_progress)
        result.neighbors.squared_distances[:] *= scale**2
        return result

    return search_scaled_queries


def prepare_neighbor_query(
    points: np.ndarray, k: int, cpu: CpuBackend, metric: str, *, recall: float
) -> NeighborQuery:
    """Index a copy of `points`, for repeated queries with the results of `query_neighbors`."""
    search = _prepare_search(points, k, cpu, metric, recall)
    return lambda queries, query_cpu: search(queries, False, query_cpu, ignore_progress).neighbors


def query_neighbors(
    points: np.ndarray,
    queries: np.ndarray,
    k: int,
    cpu: CpuBackend,
    metric: str = "euclidean",
    *,
    recall: float = 1,
) -> Neighbors:
    """Return each query's `k` nearest points. On large data, the search is tuned to `recall`."""
    search = _prepare_search(points, k, cpu, metric, recall)
    return search(queries, queries is points, cpu, ignore_progress).neighbors


def drop_self_neighbors(neighbors: Neighbors, cells: np.ndarray) -> Neighbors:
    """Remove `cells[i]` from row i, or the last neighbor if duplicates displaced `cells[i]`."""
    result = Neighbors(neighbors.indices[:, 1:].copy(), neighbors.squared_distances[:, 1:].copy())
    rows = np.flatnonzero(neighbors.indices[:, 0] != cells)  # Most cells are their own nearest.
    is_dropped = neighbors.indices[rows] == cells[rows, None]
    is_dropped[:, -1] |= ~is_dropped.any(axis=1)
    shape = (len(rows), result.indices.shape[1])
    kept_arrays = (array[~is_dropped].reshape(shape) for array in neighbors.select_rows(rows))
    result.set_rows(rows, Neighbors(*kept_arrays))
    return result


def find_neighbors(
    points: np.ndarray,
    k: int,
    cpu: CpuBackend,
    metric: str = "euclidean",
    seed: int = 0,
    report_progress: ProgressCallback = ignore_progress,
) -> SearchResult:
    """Return the `min(k, len(points) - 1)` nearest other points of each point."""
    k_with_self = min(k + 1, len(points))
    search = _prepare_search(points, k_with_self, cpu, metric, TARGET_RECALL, seed)
    neighbors, recall = search(points, True, cpu, report_progress)
    del search  # Frees the index.
    return SearchResult(drop_self_neighbors(neighbors, np.arange(len(points))), recall)


def find_neighbors_with_duplicates(
    points: np.ndarray,
    k: int,
    cpu: CpuBackend,
    metric: str,
    seed: int,
    report_progress: ProgressCallback,
) -> SearchResult:
    """Run `find_neighbors` without a run time that is quadratic in the number of duplicates.

    A neighborhood holds at most `k + 1` occurrences of one point. Further occurrences are excluded
    from the search, and receive the neighbors of the first.
    """
    first_indices, inverse_indices = find_duplicates(points)
    if np.bincount(inverse_indices).max() <= k + 1:
        return find_neighbors(points, k, cpu, metric, seed, report_progress)
    cells = np.arange(len(points), dtype=np.int32)
    occurrence_ranks = pd.Series(cells).groupby(inverse_indices).cumcount().to_numpy()
    is_searched = occurrence_ranks <= k
    neighbors, recall = find_neighbors(points[is_searched], k, cpu, metric, seed, report_progress)
    report_progress(int((~is_searched).sum()))

    representatives = np.where(is_searched, cells, first_indices[inverse_indices])
    rows = (np.cumsum(is_searched) - 1)[representatives]
    indices = cells[is_searched][neighbors.indices[rows]]
    return SearchResult(Neighbors(indices, neighbors.squared_distances[rows]), recall)
