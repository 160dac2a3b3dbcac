"""Solving for the warp that makes each group's embedding width proportional to its original one."""

from __future__ import annotations

import numpy as np

from ..._arrays.selection import sample_indices
from ..._backend.cpu import CpuBackend, limit_blas_threads
from ..._neighbors.graph import Graph
from .warp import Warp
from .widths import MIN_GROUP_SIZE, Groups, compute_width

COUPLING_EDGE_FRACTION = 0.5
"""A group is scaled with its neighbors if about this fraction of its edges lead to them."""
COUPLING_EXPONENT = 8
"""The steepness of the transition at `COUPLING_EDGE_FRACTION`."""
ISOLATION_EDGE_FRACTION = 0.1
"""A group with a smaller fraction of outgoing edges tends to lie outside the other clusters."""
DIFFUSION_TIME = 6.0
"""A lower value leaves a density step between groups. A higher one cannot scale a small group."""
RIDGE_PENALTY = 0.05
"""Keeps the scales of overlapping groups from diverging, which barely changes their widths."""
MAX_LOG_SCALE_OVERSHOOT = 0.4
"""How far a log scale may exceed its initial estimate, since surrounding nodes resist scaling."""
MAX_ENCLOSED_LOG_SCALE = 0.9
"""The limit for a group among other clusters. A larger scale would open a hole around the group."""
MAX_GROUP_COUNT = 300
"""More groups would each get too few of the warp's nodes, whose cost grows cubically."""

_BASE_NODE_COUNT = 100
_EXTRA_NODES_PER_GROUP = 12
_MAX_NODE_COUNT = 1500
_MIN_CELLS_PER_NODE = 4
_MAX_GROUP_SUBSAMPLE_SIZE = 1000
_MAX_TOTAL_SUBSAMPLE_SIZE = 8000
_MAX_ITERATIONS = 16
_MAX_LOG_SCALE_STEP = 0.4
_LOG_SCALE_TOLERANCE = 0.004
_CELLS_PER_CHUNK = 512


def compute_group_indices(groups: Groups) -> np.ndarray:
    """Return each cell's index in `groups.measurable`, or that list's length if it has none."""
    n_groups = len(groups.measurable)
    index_by_code = np.full(groups.codes.max() + 2, n_groups)  # the last entry is for the code -1
    for index, group in enumerate(groups.measurable):
        index_by_code[group.code] = index
    return index_by_code[groups.codes]


def compute_edge_fractions(graph: Graph, groups: Groups) -> np.ndarray:
    """Return the fraction of each group's edge weight that leads to each other group."""
    group_indices = compute_group_indices(groups)
    n_groups = len(groups.measurable)
    weight_sums = np.empty((n_groups, n_groups))
    for index, group in enumerate(groups.measurable):
        edges = graph.weights[group.cells[:_MAX_GROUP_SUBSAMPLE_SIZE]]
        target_groups = group_indices[edges.indices]
        weight_sums[index] = np.bincount(target_groups, edges.data, n_groups + 1)[:n_groups]
    fractions = weight_sums / (weight_sums.sum(axis=1, keepdims=True) + 1e-30)
    np.fill_diagonal(fractions, 0)
    return fractions


def build_coupling_matrix(edge_fractions: np.ndarray) -> np.ndarray:
    """Return the matrix that averages a value over groups which the graph does not separate."""
    outgoing_fractions = edge_fractions.sum(axis=1)
    strengths = (
        outgoing_fractions ** (COUPLING_EXPONENT - 1) / COUPLING_EDGE_FRACTION**COUPLING_EXPONENT
    )
    weights = edge_fractions * strengths[:, None]
    return np.linalg.inv(np.diag(1 + weights.sum(axis=1)) - weights)


def scale_groups(
    positions: np.ndarray, graph: Graph, groups: Groups, cpu: CpuBackend
) -> np.ndarray:
    """Return the warped `positions`. Cells outside measurable groups move with nearby cells."""
    with limit_blas_threads():
        warp = _fit_warp(positions, graph, groups)
        coefficients = warp.solve_coefficients().T.copy()

    def warp_chunk(start: int, _: CpuBackend) -> np.ndarray:
        chunk = positions[start : start + _CELLS_PER_CHUNK]
        displacements = np.einsum("ij,kj->ik", warp.compute_spline_terms(chunk), coefficients)
        return (chunk + displacements).astype(np.float32)

    return np.concatenate(cpu.map_jobs(warp_chunk, range(0, len(positions), _CELLS_PER_CHUNK)))


def _subsample_positions(
    positions: np.ndarray, groups: Groups, subsample_size: int
) -> list[np.ndarray]:
    """Return a subsample of each measurable group, then one of the remaining cells if any exist."""
    cell_sets = [group.cells for group in groups.measurable]
    remaining_cells = np.flatnonzero(compute_group_indices(groups) == len(groups.measurable))
    if len(remaining_cells):
        order = sample_indices(len(remaining_cells), _MAX_GROUP_SUBSAMPLE_SIZE)
        cell_sets.append(remaining_cells[order])
    return [positions[cells[:subsample_size]].astype(np.float64) for cells in cell_sets]


def _create_warp(subsamples: list[np.ndarray]) -> Warp:
    """Return an identity warp with about the same number of nodes in each subsample."""
    nodes_per_group = min(
        _BASE_NODE_COUNT / len(subsamples) + _EXTRA_NODES_PER_GROUP,
        _MAX_NODE_COUNT / len(subsamples),
    )
    initial_nodes = []
    for subsample in subsamples:
        n_nodes = int(min(nodes_per_group, len(subsample) / _MIN_CELLS_PER_NODE)) + 1
        initial_nodes.append(subsample[:n_nodes])
    return Warp(np.concatenate(subsamples), np.concatenate(initial_nodes))


def _compute_log_width_errors(positions: np.ndarray, groups: Groups) -> np.ndarray:
    """Return each group's log ratio of embedding width to original width, minus the median."""
    embedding_widths = [
        compute_width(positions[group.cells], group.components) for group in groups.measurable
    ]
    original_widths = [group.original_component_width for group in groups.measurable]
    log_ratios = np.log(embedding_widths) - np.log(original_widths)
    return log_ratios - np.median(log_ratios)


def _compute_node_fractions(
    warp: Warp, subsample_positions: np.ndarray, group_sizes: np.ndarray
) -> np.ndarray:
    """Return the fraction of each group's cells that is nearest to each node."""
    group_indices = np.repeat(np.arange(len(group_sizes)), group_sizes)
    node_indices = warp.find_nearest_nodes(subsample_positions)
    fractions = np.zeros((len(group_sizes), len(warp.log_scales)))
    np.add.at(fractions, (group_indices, node_indices), 1 / group_sizes[group_indices])
    return fractions


def _compute_gain_matrix(response: np.ndarray, edge_fractions: np.ndarray) -> np.ndarray:
    """Return the matrix that maps the groups' target log scales to basis coefficients.

    `response[i, j]` is the mean of basis function j over group i. The result is its inverse,
    regularized toward the identity and applied after averaging over coupled groups.
    """
    ridge = RIDGE_PENALTY * np.eye(len(response))
    inverse_response = np.linalg.solve(response.T @ response + ridge, response.T + ridge)
    return inverse_response @ build_coupling_matrix(edge_fractions)


def _compute_log_scale_bounds(
    initial_errors: np.ndarray, edge_fractions: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the lower and the upper bound of each group's log scale."""
    lower_bounds = np.minimum(-initial_errors, 0) - MAX_LOG_SCALE_OVERSHOOT
    upper_bounds = np.maximum(-initial_errors, 0) + MAX_LOG_SCALE_OVERSHOOT
    attachment = np.clip(edge_fractions.sum(axis=1) / ISOLATION_EDGE_FRACTION, 1e-3, 1)
    return lower_bounds, np.minimum(upper_bounds, MAX_ENCLOSED_LOG_SCALE / attachment)


def _fit_warp(positions: np.ndarray, graph: Graph, groups: Groups) -> Warp:
    """Return the warp after iterations that each correct the remaining width errors."""
    n_groups = len(groups.measurable)
    subsample_size = min(_MAX_GROUP_SUBSAMPLE_SIZE, _MAX_TOTAL_SUBSAMPLE_SIZE // n_groups)
    subsample_size = max(subsample_size, MIN_GROUP_SIZE // 2)
    subsamples = _subsample_positions(positions, groups, subsample_size)
    warp = _create_warp(subsamples)
    subsample_positions = np.concatenate(subsamples[:n_groups])
    group_sizes = np.array([len(subsample) for subsample in subsamples[:n_groups]])
    spline_terms = warp.compute_spline_terms(subsample_positions)

    def compute_log_widths(stacked_positions: np.ndarray) -> np.ndarray:
        positions_by_group = np.split(stacked_positions, np.cumsum(group_sizes)[:-1])
        widths = []
        for group, group_positions in zip(groups.measurable, positions_by_group, strict=True):
            components = None if group.components is None else group.components[:subsample_size]
            widths.append(compute_width(group_positions, components))
        return np.log(widths)

    # The initial errors are measured on entire groups. The subsamples only track their changes.
    errors = _compute_log_width_errors(positions, groups)
    target_log_widths = compute_log_widths(subsample_positions) - errors

    # Each group has one smooth basis function over the nodes, and they sum to 1 at every node.
    node_fractions = _compute_node_fractions(warp, subsample_positions, group_sizes)
    basis = warp.diffuse_values(node_fractions.T, DIFFUSION_TIME)
    basis /= basis.sum(axis=1, keepdims=True)
    edge_fractions = compute_edge_fractions(graph, groups)
    gain = _compute_gain_matrix(node_fractions @ basis, edge_fractions)
    lower_bounds, upper_bounds = _compute_log_scale_bounds(errors, edge_fractions)

    for _ in range(_MAX_ITERATIONS):
        target_log_scales = node_fractions @ warp.log_scales - errors
        basis_coefficients = gain @ (target_log_scales - np.median(target_log_scales))
        steps = basis @ np.clip(basis_coefficients, lower_bounds, upper_bounds) - warp.log_scales
        max_step = abs(steps).max()
        if max_step < _LOG_SCALE_TOLERANCE:
            break
        warp.apply_scale_steps(steps * min(1, _MAX_LOG_SCALE_STEP / max_step))
        warped_positions = subsample_positions + spline_terms @ warp.solve_coefficients()
        errors = compute_log_widths(warped_positions) - target_log_widths
    return warp
