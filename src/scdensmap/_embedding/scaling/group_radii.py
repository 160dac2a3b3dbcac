"""Changing the target radii by group, so that the optimizer anticipates the warp of `scale_by`."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from ..._backend.cpu import limit_blas_threads
from ..._neighbors.graph import Graph
from .scale_solver import (
    COUPLING_EDGE_FRACTION,
    COUPLING_EXPONENT,
    ISOLATION_EDGE_FRACTION,
    build_coupling_matrix,
    compute_edge_fractions,
    compute_group_indices,
)
from .widths import Groups

RARE_GROUP_SIZE_RATIO = 6.0
"""A group is rare if the median group has more than this many times its cell count."""
RADIUS_INFLATION_EXPONENT = 0.7
"""A rare group's radii grow by this multiple of the log of its excess size ratio."""
_RADIUS_SMOOTHING_ITERATIONS = 2


def _smooth_over_graph(values: np.ndarray, graph: Graph) -> np.ndarray:
    """Average `values` over neighbors, so that labels cannot sort cells that lie together."""
    degrees = graph.weights.sum(axis=1) + np.float32(1e-30)
    for _ in range(_RADIUS_SMOOTHING_ITERATIONS):
        values = graph.weights @ values / degrees
    return values


def inflate_rare_group_radii(graph: Graph, groups: Groups) -> Graph:
    """Return `graph` with larger radii for rare groups, so that the optimizer gives them more area.

    To enlarge such a group, a warp alone would have to open a hole in the surrounding clusters.
    """
    log_counts = np.log([group.n_cells for group in groups.measurable])
    log_rarity = np.median(log_counts) - log_counts - np.log(RARE_GROUP_SIZE_RATIO)
    if log_rarity.max() <= 0:
        return graph

    group_indices = compute_group_indices(groups)
    radii_by_group = pd.Series(graph.knn_radii).groupby(group_indices)
    median_radii = radii_by_group.median().to_numpy()[: len(groups.measurable)]
    excess_radii = np.maximum(median_radii - np.nanmedian(median_radii), 0)
    group_increments = np.nan_to_num(RADIUS_INFLATION_EXPONENT * log_rarity - excess_radii).clip(0)

    # An isolated group needs no extra area, and a group mixed with others must not get any.
    outgoing_fractions = compute_edge_fractions(graph, groups).sum(axis=1)
    attachment = np.minimum(outgoing_fractions / ISOLATION_EDGE_FRACTION, 1)
    coupling = (outgoing_fractions / COUPLING_EDGE_FRACTION) ** COUPLING_EXPONENT
    group_increments *= attachment / (1 + coupling)

    cell_increments = np.append(group_increments, 0).astype(np.float32)[group_indices]
    return replace(graph, knn_radii=graph.knn_radii + _smooth_over_graph(cell_increments, graph))


def shift_radii_to_widths(graph: Graph, groups: Groups, n_axes: int) -> Graph:
    """Return `graph` with the radii at which each group's cells fill a ball of its original width.

    This assumes that spacing is proportional to exp(radius / 2), as it is on a biological map.
    """
    log_factors = np.empty(len(groups.measurable))
    for index, group in enumerate(groups.measurable):
        cell_volumes = np.exp(graph.knn_radii[group.cells].astype(np.float64) * n_axes / 2)
        log_width = np.log(group.n_cells * cell_volumes.mean()) / n_axes
        log_factors[index] = np.log(group.original_width) - log_width
    with limit_blas_threads():
        log_factors = build_coupling_matrix(compute_edge_fractions(graph, groups)) @ log_factors
    # The cells of no measurable group keep their spacing relative to the median group.
    increments = np.append(2 * (log_factors - np.median(log_factors)), 0).astype(np.float32)
    cell_increments = _smooth_over_graph(increments[compute_group_indices(groups)], graph)
    return replace(graph, knn_radii=graph.knn_radii + cell_increments)
