"""Graphs from stored weights and distances, which subsetting or duplicates may have invalidated."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from .._arrays.sparse import replace_data
from .._backend.cpu import CpuBackend
from .._backend.protocol import Backend
from .affinities import FuzzyAffinity, build_graph_from_neighbors
from .graph import Graph
from .metrics import build_squaring_rule
from .radii import compute_graph_radii
from .search.precomputed import find_precomputed_neighbors
from .weights import canonicalize_weights

# A neighborhood is degraded if it retains less than this fraction of its neighbors.
_MIN_RETAINED_NEIGHBOR_FRACTION = 0.75
# Stored distances are rejected if a larger fraction of cells is degraded or has duplicates.
_MAX_AFFECTED_CELL_FRACTION = 0.01


def build_graph_from_distances(
    weights: csr_array,
    distances: csr_array | np.ndarray,
    metric: str,
    k: int,
    can_search: bool,
    backend: Backend,
) -> Graph | None:
    """Return the graph, or None if subsetting or duplicate cells have invalidated `distances`.

    The criteria are stricter if `can_search` is true, since a new search can then replace them.
    """
    if isinstance(distances, np.ndarray):
        return _build_graph_from_dense_distances(
            weights, distances, metric, k, can_search, backend.host
        )
    rule = build_squaring_rule(distances.data, metric)
    radii, knn_radii, neighbor_counts, positive_counts = compute_graph_radii(
        weights, distances, rule, backend
    )
    # If no search can verify them, rows of equal length count as complete regardless of `k`.
    has_uniform_rows = neighbor_counts[0] > 0 and (neighbor_counts == neighbor_counts[0]).all()
    expected_count = neighbor_counts[0] if has_uniform_rows and not can_search else k
    min_count = _MIN_RETAINED_NEIGHBOR_FRACTION * expected_count
    has_duplicates = positive_counts < np.minimum(neighbor_counts, expected_count)

    if can_search:
        is_incomplete = (neighbor_counts < expected_count) | (positive_counts < min_count)
        if is_incomplete.any() or _find_isolated_cells(weights).any():
            return None
        if has_duplicates.mean() > _MAX_AFFECTED_CELL_FRACTION:
            return None
    else:
        if not neighbor_counts.any():
            return None
        is_degraded = neighbor_counts[neighbor_counts > 0] < min_count
        if is_degraded.mean() > _MAX_AFFECTED_CELL_FRACTION:
            return None
        if has_duplicates.any():  # The radius is NaN if all of a cell's neighbors duplicate it.
            radii = _impute_missing_radii(weights, radii)
            knn_radii = _impute_missing_radii(weights, knn_radii)
    return Graph(weights, radii, knn_radii, distances, k)


def _find_isolated_cells(weights: csr_array) -> np.ndarray:
    """Return a mask of the cells without edges."""
    return np.diff(weights.indptr) == 0


def _impute_missing_radii(weights: csr_array, radii: np.ndarray) -> np.ndarray:
    """Replace each NaN in `radii` by the weighted mean of the neighbors' finite radii."""
    is_finite = np.isfinite(radii)
    with np.errstate(invalid="ignore"):
        neighbor_means = (weights @ np.nan_to_num(radii)) / (weights @ is_finite)
    return np.where(is_finite, radii, neighbor_means)


def _build_graph_from_dense_distances(
    weights: csr_array,
    distances: np.ndarray,
    metric: str,
    k: int,
    can_search: bool,
    cpu: CpuBackend,
) -> Graph | None:
    neighbors = find_precomputed_neighbors(distances, k, metric)
    if not neighbors.squared_distances.all():  # `distances` is a densified sparse matrix.
        return build_graph_from_distances(weights, csr_array(distances), metric, k, can_search, cpu)
    knn_graph = build_graph_from_neighbors(neighbors, FuzzyAffinity(k), cpu)
    if np.diff(weights.indptr).min() < k * _MIN_RETAINED_NEIGHBOR_FRACTION:
        return repair_graph(weights, knn_graph, cpu, is_stale=True)
    edge_distances = distances[weights.tocoo(copy=False).coords]
    rule = build_squaring_rule(edge_distances, metric)
    radii = compute_graph_radii(weights, replace_data(weights, edge_distances), rule, cpu).radii
    radii = np.where(np.isnan(radii), knn_graph.radii, radii)
    return replace(knn_graph, weights=weights, radii=radii)


def repair_graph(weights: csr_array, knn_graph: Graph, cpu: CpuBackend, *, is_stale: bool) -> Graph:
    """Return the radii of `knn_graph` with the stored `weights`, extended by edges of `knn_graph`.

    If `is_stale` is true, all edges are added, because subsetting may have fragmented the stored
    graph. Otherwise only the edges of cells that are isolated in `weights` are added.
    """
    added_weights = knn_graph.weights
    if not is_stale:
        is_isolated = _find_isolated_cells(weights)
        edges = added_weights.tocoo(copy=False)
        has_isolated_endpoint = is_isolated[edges.row] | is_isolated[edges.col]
        added_weights = replace_data(
            added_weights, np.where(has_isolated_endpoint, added_weights.data, 0)
        )
    return replace(knn_graph, weights=canonicalize_weights(weights.maximum(added_weights), cpu))
