"""t-SNE's repulsion between all pairs of cells, by the Barnes-Hut method on a k-d tree.

The output kernel is Q = 1 / (1 + d² s s'), where s and s' are the two cells' inverse bandwidths.
"""

from __future__ import annotations

import numpy as np

from .jit import compile_inline, compile_kernel, compile_simd_kernel
from .simd import (
    LANE_COUNT,
    Axes,
    SimdVector,
    broadcast_row,
    compute_dot_product,
    load_fields,
    make_zeros,
    mask_less_than,
    scatter_fields,
)
from .team import share_items
from .tree import KdTreeArrays, get_row_range

_MAX_OPENING_ANGLE = 1.0
"""The largest ratio of a summarized node's diagonal to its distance from any cell in the block."""
_OPENING_SOFTENING = 0.1
"""Added to d² in the opening test. Q is smooth for d < 1, so much smaller nodes stay closed."""


@compile_kernel
def summarize_nodes(
    axes: Axes, tree: KdTreeArrays, inverse_bandwidth: np.ndarray, summaries: np.ndarray
) -> None:
    """Write each node's center of mass, harmonic mean of s, cell count and squared diagonal.

    The mass of a cell is 1/s, because its repulsion at long range is proportional to 1/s.
    """
    n_axes = len(axes)
    s_column, count_column, diagonal_column = n_axes, n_axes + 1, n_axes + 2
    for node in range(len(summaries) - 1, -1, -1):
        summary = summaries[node]
        for axis in range(n_axes):
            summary[axis] = 0
        start_row, stop_row = get_row_range(tree, node)
        mass = np.float32(0)
        if tree.block_counts[node] == 1:
            for row in range(start_row, stop_row):
                cell_mass = np.float32(1) / inverse_bandwidth[np.uint64(row)]
                mass += cell_mass
                for axis in range(n_axes):
                    summary[axis] += tree.points[np.uint64(row), axis] * cell_mass
        else:
            for child in (node + 1, node + 2 * tree.block_counts[node + 1]):
                child_mass = summaries[child, count_column] / summaries[child, s_column]
                mass += child_mass
                for axis in range(n_axes):
                    summary[axis] += summaries[child, axis] * child_mass
        squared_diagonal = np.float32(0)
        for axis in range(n_axes):
            summary[axis] /= mass
            extent = tree.bounds[node, n_axes + axis] - tree.bounds[node, axis]
            squared_diagonal += extent * extent
        summary[s_column] = (stop_row - start_row) / mass
        summary[count_column] = stop_row - start_row
        summary[diagonal_column] = squared_diagonal


@compile_inline
def _compute_pair_force(offset: SimdVector, scale: SimdVector) -> tuple[SimdVector, SimdVector]:
    """Return -∇Q / 2 and Q, where `scale` is s s'."""
    q = 1 / (1 + compute_dot_product(offset, offset) * scale)
    return offset * (scale * q * q), q


@compile_simd_kernel
def sum_repulsive_forces(
    start: int,
    stop: int,
    axes: Axes,
    tree: KdTreeArrays,
    inverse_bandwidth: np.ndarray,
    summaries: np.ndarray,
    forces: np.ndarray,
    q_sums: np.ndarray,
) -> None:
    """Write each cell's total force and its Σ Q, which includes 1 for the cell itself."""
    for block in range(share_items(start, stop), stop):
        (position,) = load_fields(tree.points, block * LANE_COUNT, (axes,))
        (cell_s,) = load_fields(inverse_bandwidth, block * LANE_COUNT, (0,))
        force_sum = make_zeros(axes)
        q_sum = make_zeros(0)
        node = 0
        while node < len(summaries):
            center, node_s, count, squared_diagonal = broadcast_row(
                summaries, node, (axes, 0, 0, 0)
            )
            offset = position - center
            scale = cell_s * node_s
            scaled_square = compute_dot_product(offset, offset) * scale
            threshold = (scaled_square + _OPENING_SOFTENING) * _MAX_OPENING_ANGLE**2
            if not mask_less_than(threshold, squared_diagonal * scale):
                force, q = _compute_pair_force(offset, scale)
                force_sum += force * count
                q_sum += q * count
                node += 2 * tree.block_counts[node] - 1
                continue
            if tree.block_counts[node] == 1:
                start_row, stop_row = get_row_range(tree, node)
                for row in range(start_row, stop_row):
                    offset = position - broadcast_row(tree.points, row, (axes,))[0]
                    scale = cell_s * inverse_bandwidth[np.uint64(row)]
                    force, q = _compute_pair_force(offset, scale)
                    force_sum += force
                    q_sum += q
            node += 1
        scatter_fields(forces, tree.order, block * LANE_COUNT, (force_sum,))
        scatter_fields(q_sums, tree.order, block * LANE_COUNT, (q_sum,))
