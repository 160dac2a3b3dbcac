"""The global arrangement: a position for each cell, from which the optimization starts."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import orthogonal_procrustes

from .._arrays.sparse import compute_group_means
from .._backend.cpu import limit_blas_threads
from .._neighbors.coarsening import Hierarchy
from . import constants
from .stress import minimize_stress

_MAX_PCA_CELL_COUNT = 20_000
_PCA_CELLS_PER_LANDMARK = 10
_PCA_OVERSAMPLING = 10
_PCA_ITERATIONS = 6
_EIGENVECTOR_COUNT = 8
_KEY_COLUMN_COUNT = 8
_DISCARDED_MANTISSA_BITS = 20


@dataclass(frozen=True)
class AutomaticInitialization:
    """A request to arrange the cells by their `points`, or by the graph alone if that is None."""

    n_axes: int
    points: np.ndarray | None = None

    @cached_property
    def cell_keys(self) -> np.ndarray | None:
        """A hash of each cell's point. It replaces the row index when the graph is coarsened."""
        if self.points is None:
            return None
        # Keys must survive the rounding errors and the sign changes of a recomputed PCA.
        is_varying = np.ptp(self.points[:: 1 + len(self.points) // _MAX_PCA_CELL_COUNT], axis=0) > 0
        magnitudes = abs(self.points[:, np.flatnonzero(is_varying)[:_KEY_COLUMN_COUNT]])
        bins = magnitudes.astype(np.float32).view(np.uint32) >> _DISCARDED_MANTISSA_BITS
        multipliers = np.random.default_rng(0).integers(2**32, size=bins.shape[1], dtype=np.uint32)
        return np.einsum("ij,j->i", bins, multipliers | 1)


def _compute_leading_loadings(centered: np.ndarray, n_pcs: int) -> np.ndarray:
    """Return the loadings of the first PCs by subspace iteration, each with a positive maximum.

    Importing scikit-learn's PCA takes longer than a small embedding.
    """
    basis = np.random.default_rng(0).standard_normal((centered.shape[1], n_pcs + _PCA_OVERSAMPLING))
    for _ in range(_PCA_ITERATIONS):
        basis = np.linalg.qr(centered.T @ (centered @ basis)).Q
    projected = centered @ basis
    loadings = basis @ np.linalg.eigh(projected.T @ projected).eigenvectors[:, : -n_pcs - 1 : -1]
    return loadings * np.sign(loadings[abs(loadings).argmax(axis=0), range(n_pcs)])


@limit_blas_threads()
def compute_principal_components(
    points: np.ndarray, n_axes: int, fitted_rows: np.ndarray | None = None
) -> np.ndarray:
    """Return the first `n_axes` PCs of a subsample's PCA, and zero columns if there are fewer."""
    scores = np.zeros((len(points), n_axes))
    if fitted_rows is None:
        fitted_rows = np.arange(0, len(points), 1 + len(points) // _MAX_PCA_CELL_COUNT)
    rows, row_counts = np.unique(fitted_rows, return_counts=True)
    subsample = np.asarray(points[rows], np.float64)
    n_pcs = min(n_axes, len(subsample) - 1, points.shape[1])
    if np.ptp(subsample, axis=0).any():
        mean = row_counts @ subsample / len(fitted_rows)
        weighted = (subsample - mean) * np.sqrt(row_counts)[:, None]
        loadings = _compute_leading_loadings(weighted, n_pcs).astype(points.dtype)
        scores[:, :n_pcs] = (points - mean.astype(points.dtype)) @ loadings
    return scores


@limit_blas_threads()
def _compute_eigenmaps(hierarchy: Hierarchy, n_dimensions: int) -> np.ndarray:
    """Return the eigenmap of each component of the coarsest graph, around a pseudorandom center."""
    order = np.argsort(hierarchy.components, kind="stable")
    graph = hierarchy.coarsest[order][:, order]
    node_counts = np.bincount(hierarchy.components)
    centers = np.random.default_rng(0).standard_normal((len(node_counts), n_dimensions))
    points = centers[hierarchy.components]
    stops = np.cumsum(node_counts)
    for n_nodes, stop in zip(node_counts[node_counts > 1], stops[node_counts > 1], strict=True):
        nodes = slice(stop - n_nodes, stop)
        adjacency = graph[nodes, nodes].toarray().astype(np.float64)
        scale = adjacency.sum(axis=1, keepdims=True) ** -0.5
        eigenvalues, eigenvectors = np.linalg.eigh(adjacency * scale * scale.T)
        leading = slice(-2, -2 - n_dimensions, -1)
        # Slow modes get the most weight, as they do in commute times.
        eigenmap = eigenvectors[:, leading] * scale / np.sqrt(1.001 - eigenvalues[leading])
        radius = np.sqrt(n_nodes / len(order))
        points[order[nodes], : eigenmap.shape[1]] += radius * standardize_positions(eigenmap)
    return points


def compute_arrangement(
    initialization: np.ndarray | AutomaticInitialization,
    hierarchy: Hierarchy,
    locality_order: np.ndarray,
) -> np.ndarray:
    """Return a position for each cell, centered and with a root mean square of 1.

    Cells get the position of their aggregate, whose mean point averages out noise and batch shifts.
    """
    if not isinstance(initialization, AutomaticInitialization):
        return standardize_positions(initialization).astype(np.float32)
    n_axes = initialization.n_axes
    if initialization.points is None:
        cell_to_node = hierarchy.map_cells_to_nodes()
        node_points = _compute_eigenmaps(hierarchy, max(_EIGENVECTOR_COUNT, n_axes))
    else:
        level = hierarchy.find_level(constants.MAX_STRESS_NODES)
        cell_to_node = hierarchy.map_cells_to_nodes(level)
        node_points = compute_group_means(initialization.points, cell_to_node)

    # Equal strides in the locality order give a sample that is stratified by cluster.
    n_samples = constants.LANDMARK_COUNT * _PCA_CELLS_PER_LANDMARK
    ranks = np.arange(n_samples) * len(cell_to_node) // n_samples
    sampled_nodes = cell_to_node[locality_order[ranks]]
    pcs = compute_principal_components(node_points, n_axes, sampled_nodes)
    with limit_blas_threads():
        positions = minimize_stress(node_points, sampled_nodes[::_PCA_CELLS_PER_LANDMARK], pcs)
        rotation, _ = orthogonal_procrustes(positions[sampled_nodes], pcs[sampled_nodes])
        positions = positions @ rotation
    return standardize_positions(positions.take(cell_to_node, axis=0)).astype(np.float32)


def standardize_positions(positions: np.ndarray) -> np.ndarray:
    """Return `positions` centered, and scaled to a root mean square of 1 unless all coincide."""
    centered = positions - positions.mean(axis=0, dtype=np.float64)
    return centered / (centered.std() or 1)
