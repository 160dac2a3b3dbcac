"""Local radii: the log of a cell's mean squared distance to its neighbors."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays.sparse import replace_data
from .._backend.cost import estimate_row_cost
from .._backend.protocol import Backend
from .._backend.transfer import copy_csr_to_device
from .._kernels.sparse import MAX_UNSORTED_ROW_LENGTH, SquaringRule, compute_mean_squared_distances
from .search.results import Neighbors


class GraphRadii(NamedTuple):
    """The two radii of `Graph`, and the number of distances that are stored for each cell."""

    radii: np.ndarray
    knn_radii: np.ndarray
    neighbor_counts: np.ndarray
    """The number of off-diagonal entries in each row of the distance matrix."""
    positive_counts: np.ndarray
    """The number of those entries that are positive, which excludes the cell's duplicates."""


def _compute_log_mean(total: np.ndarray, total_weight: np.ndarray | float) -> np.ndarray:
    """Return `log(total / total_weight)`, or NaN where `total` is not positive."""
    with np.errstate(divide="ignore", invalid="ignore"):
        return np.where(total > 0, np.log(total / total_weight), np.nan)


def compute_row_radii(
    squared_distances: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return one radius per row of a dense array of squared neighbor distances."""
    if weights is None:
        return _compute_log_mean(squared_distances.sum(axis=1), squared_distances.shape[1])
    return _compute_log_mean((squared_distances * weights).sum(axis=1), weights.sum(axis=1))


def compute_directed_radii(
    neighbors: Neighbors, directed_weights: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the two radii of `compute_graph_radii` for the sum of a graph and its transpose.

    Row and column sums replace its lookup of reverse edges, which is slow for long rows.
    """
    squared_distances = neighbors.squared_distances
    is_positive = squared_distances > 0
    weighted_sums, total_weights = (
        values.sum(axis=1) + neighbors.to_matrix(values).sum(axis=0)
        for values in (directed_weights * squared_distances, directed_weights * is_positive)
    )
    radii = _compute_log_mean(weighted_sums, total_weights)
    knn_radii = _compute_log_mean(squared_distances.sum(axis=1), is_positive.sum(axis=1))
    return radii, np.where(np.isnan(knn_radii), radii, knn_radii)


def compute_graph_radii(
    weights: csr_array, distances: csr_array, rule: SquaringRule, backend: Backend
) -> GraphRadii:
    """Return the radii of the graph with symmetric `weights` and directed `distances`."""
    if np.diff(distances.indptr).max() > MAX_UNSORTED_ROW_LENGTH:
        distances = distances.sorted_indices()
    if distances.dtype != np.float32:
        distances = replace_data(distances, distances.data.astype(np.float64, copy=False))
    n_cells = weights.shape[0]
    device_weights = copy_csr_to_device(backend, weights)
    statistics = backend.xp.empty((4, n_cells))
    backend.run_kernel(
        compute_mean_squared_distances,
        n_cells,
        device_weights,
        copy_csr_to_device(backend, distances),
        rule,
        statistics,
        cost=8 * estimate_row_cost(device_weights),
    )
    radii, knn_radii = backend.to_host(_compute_log_mean(statistics[:2], 1))
    neighbor_counts, positive_counts = backend.to_host(statistics[2:].astype(np.int32))
    return GraphRadii(radii, knn_radii, neighbor_counts, positive_counts)
