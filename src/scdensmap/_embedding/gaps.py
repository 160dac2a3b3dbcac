"""Widening the gaps between clusters, which the density term would inflate until they touch."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.sparse.linalg import LinearOperator, cg

from .._arrays.sparse import (
    build_square_matrix,
    compute_group_means,
    repeat_per_entry,
    replace_data,
)
from .._backend.cpu import limit_blas_threads
from .._kernels.sparse import CsrArrays
from .._neighbors.coarsening import Hierarchy
from . import constants

_MAX_DIFFUSION_STEPS = 1000
_MAX_SPRING_NODES = 2500
_MIN_STIFFNESS = 0.01


class _CoarseLevel(NamedTuple):
    """One graph of a `Hierarchy` on the host, with each node at the mean position of its cells."""

    graph: csr_array
    positions: np.ndarray
    cell_to_node: np.ndarray


def _compute_squared_edge_lengths(graph: csr_array, positions: np.ndarray) -> np.ndarray:
    """Return the squared length of each stored entry of `graph`."""
    offsets = (repeat_per_entry(x, graph) - x.take(graph.indices) for x in positions.T)
    return reduce(np.add, map(np.square, offsets))


def _sum_rows(graph: csr_array) -> np.ndarray:
    """Return the row sums of `graph`. A product is several times faster than scipy's `sum`."""
    return graph @ np.ones(graph.shape[1])


def _estimate_compactness(graph: csr_array, positions: np.ndarray) -> float:
    """Return 1 for compact clusters, and 0 for a continuous manifold such as a trajectory.

    The node `positions` diffuse over `graph`. That contracts a compact cluster to a point, but
    hardly shortens the edges of a continuous manifold.
    """
    degrees = _sum_rows(graph)
    weights = graph.data * (repeat_per_entry(np.arange(len(degrees)), graph) != graph.indices)
    if not weights.any():
        return 0.0

    def compute_mean_log_length(coordinates: np.ndarray) -> float:
        squared_lengths = _compute_squared_edge_lengths(graph, coordinates)
        return np.average(np.log(squared_lengths + 1e-12), weights=weights) / 2

    # In `n_steps`, diffusion covers the same fraction of a 2D manifold at any level of coarsening.
    _, components = connected_components(graph, connection="strong")
    mean_component_size = np.average(np.bincount(components)[components], weights=degrees)
    n_steps = constants.DIFFUSION_TIME * mean_component_size * degrees.sum() / weights.sum()
    transitions = replace_data(
        graph, graph.data / repeat_per_entry(np.maximum(degrees, 1e-30), graph)
    )
    diffused = positions
    for _ in range(min(round(n_steps), _MAX_DIFFUSION_STEPS)):
        diffused = transitions @ diffused

    shrinkage = compute_mean_log_length(positions) - compute_mean_log_length(diffused)
    shrinkage_range = constants.MANIFOLD_SHRINKAGE, constants.CLUSTER_SHRINKAGE
    return float(np.interp(shrinkage, shrinkage_range, [0, 1]))


@limit_blas_threads()
def _smooth_positions(graph: csr_array, positions: np.ndarray) -> np.ndarray:
    """Average `positions`, in length scales of the output kernel, over close and connected nodes.

    The result is the equilibrium of stiff springs along the short edges, and a weak spring from
    each node to its input position.
    """
    degrees = _sum_rows(graph) + 1e-30
    squared_lengths = _compute_squared_edge_lengths(graph, positions)
    stiffness = constants.SPRING_STIFFNESS * np.exp(-squared_lengths / constants.SPRING_RANGE**2)
    springs = replace_data(graph, graph.data * stiffness * (stiffness > _MIN_STIFFNESS)).copy()
    springs.eliminate_zeros()
    diagonal = np.tile(degrees + _sum_rows(springs), positions.shape[1])
    pivots = diagonal - np.tile(springs.diagonal(), positions.shape[1])

    def multiply_system(x: np.ndarray) -> np.ndarray:
        """Apply the system to each axis in `x`. One solver run for all axes has less overhead."""
        return diagonal * x - np.concatenate([springs @ row for row in x.reshape(-1, len(degrees))])

    shape = len(diagonal), len(diagonal)
    system = LinearOperator(shape, multiply_system, dtype=float)
    preconditioner = LinearOperator(shape, lambda x: x / pivots, dtype=float)
    solution, _ = cg(system, (degrees * positions.T).ravel(), rtol=1e-2, M=preconditioner)
    return solution.reshape(-1, len(degrees)).T


def _extract_level(hierarchy: Hierarchy, level: int, positions: np.ndarray) -> _CoarseLevel:
    """Copy `hierarchy.graphs[level]` to the host, and average the cell `positions` by node."""
    graph = build_square_matrix(CsrArrays(*map(hierarchy.backend.to_host, hierarchy.graphs[level])))
    cell_to_node = hierarchy.map_cells_to_nodes(level)
    return _CoarseLevel(graph, compute_group_means(positions, cell_to_node), cell_to_node)


def widen_gaps(
    hierarchy: Hierarchy, positions: np.ndarray, length_scale: float, strength: float
) -> np.ndarray:
    """Return `positions` with compact clusters moved apart.

    Close cells move together, because a stretched cluster would fragment. Continuous manifolds
    are unchanged. `length_scale` is that of the output kernel.
    """
    # The coarsest graph may have too few nodes to resolve the interior of a cluster.
    diffusion_level = _extract_level(hierarchy, min(1, len(hierarchy.graphs) - 1), positions)
    compactness = _estimate_compactness(diffusion_level.graph, diffusion_level.positions)
    expansion = constants.MAX_GAP_EXPANSION ** (strength * compactness)
    if expansion > 1:
        spring_level = _extract_level(hierarchy, hierarchy.find_level(_MAX_SPRING_NODES), positions)
        smoothed = _smooth_positions(spring_level.graph, spring_level.positions / length_scale)
        shifts = (expansion - 1) * length_scale * smoothed
        positions = positions + shifts.astype(np.float32).take(spring_level.cell_to_node, axis=0)
    return positions
