"""A k-d tree of an embedding with one block of 16 cells per leaf, and its traversals.

Nodes are stored in preorder. A node of n blocks is followed by its 2n - 2 descendants, so a
traversal needs no stack. The 16 cells of a block traverse the tree together.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .elementary import exp, log
from .jit import compile_inline, compile_kernel, compile_simd_kernel
from .simd import (
    LANE_COUNT,
    Axes,
    SimdVector,
    broadcast_row,
    compute_dot_product,
    count_trailing_zeros,
    gather_fields,
    less_than,
    load_fields,
    make_zeros,
    mask_less_than,
    mask_other_threads,
    maximum,
    minimum,
    reduce_minimum,
    scatter_fields,
    sqrt,
    store_fields,
)
from .team import share_items

PADDING_COORDINATE = 1e15
"""The coordinate of the rows that pad the last block."""
_CROWDING_SOFTENING = 1e-6
"""Added to d²/h², so that the crowding gradient of coincident cells is finite."""
_MAX_OVERLAP_SUM = 200.0
"""A cell's traversal stops when Σ (1 - d/h) reaches this value, about 20 times the typical one.

Otherwise an isolated cell whose cutoff h covers a dense cluster would stall the entire GPU.
"""
_MIN_LOG_SQUARED_CUTOFF = -25
_SUBSAMPLE_SIZE = 32
"""The row count from which a range's extent and mean are estimated."""


class KdTreeArrays(NamedTuple):
    """The points in tree order, and the block range and bounding box of each node."""

    n_points: int
    points: np.ndarray
    order: np.ndarray
    """The original index of each row of `points`."""
    first_block: np.ndarray
    block_counts: np.ndarray
    bounds: np.ndarray
    """The lower corner followed by the upper corner."""


@compile_inline
def get_row_range(tree: KdTreeArrays, node: int) -> tuple[int, int]:
    """Return the start and the exclusive stop of the rows of `node` in `tree.points`."""
    start_row = tree.first_block[node] * LANE_COUNT
    return start_row, min(start_row + tree.block_counts[node] * LANE_COUNT, tree.n_points)


@compile_inline
def _summarize_rows(
    points: np.ndarray, start_row: int, stop_row: int, axis: int
) -> tuple[float, float, float]:
    """Return the minimum, mean and maximum on `axis` of a subsample of a range of rows."""
    lower = upper = points[start_row, axis]
    total = 0.0
    count = 0
    for row in range(start_row, stop_row, 1 + (stop_row - start_row) // _SUBSAMPLE_SIZE):
        value = points[np.uint64(row), np.uint64(axis)]
        lower = value if value < lower else lower
        upper = value if value > upper else upper
        total += value
        count += 1
    return lower, total / count, upper


@compile_inline
def _partition_rows(
    axes: Axes, tree: KdTreeArrays, start_row: int, stop_row: int, middle: int, axis: int
) -> None:
    """Reorder a range of rows by quickselect, so that the smallest on `axis` precede `middle`."""
    points = tree.points
    order = tree.order
    while start_row < middle < stop_row:
        # The pivot is interpolated at the rank of `middle`, with the mean as the median.
        lower, mean, upper = _summarize_rows(points, start_row, stop_row, axis)
        rank = 2 * (middle - start_row) / (stop_row - start_row) - 1
        pivot = mean + rank * (mean - lower if rank < 0 else upper - mean)
        boundary = start_row
        for row in range(start_row, stop_row):  # Branchless Lomuto partition
            i, j = np.uint64(row), np.uint64(boundary)
            boundary += points[i, np.uint64(axis)] < pivot
            order[i], order[j] = order[j], order[i]
            for column in range(len(axes)):
                points[i, column], points[j, column] = points[j, column], points[i, column]
        if not start_row < boundary < stop_row:  # The subsample is constant.
            break
        if boundary < middle:
            start_row = boundary
        else:
            stop_row = boundary


@compile_inline
def _find_longest_axis(axes: Axes, tree: KdTreeArrays, node: int) -> tuple[int, float]:
    """Return the axis on which a subsample of `node` has the largest extent, and that extent."""
    start_row, stop_row = get_row_range(tree, node)
    longest_axis = 0
    max_extent = -1.0
    for axis in range(len(axes)):
        lower, _, upper = _summarize_rows(tree.points, start_row, stop_row, axis)
        if upper - lower > max_extent:
            longest_axis = axis
            max_extent = upper - lower
    return longest_axis, max_extent


@compile_kernel
def split_nodes(
    start: int, stop: int, axes: Axes, tree: KdTreeArrays, nodes: np.ndarray, with_descendants: bool
) -> None:
    """Split each of `nodes[start:stop]` at the median of its longest axis."""
    for index in range(share_items(start, stop), stop):
        root = nodes[index]
        n_nodes = 2 * tree.block_counts[root] - 1 if with_descendants else 1
        for node in range(root, root + n_nodes):
            if tree.block_counts[node] > 1:
                start_row, stop_row = get_row_range(tree, node)
                middle = start_row + tree.block_counts[node + 1] * LANE_COUNT
                axis, _ = _find_longest_axis(axes, tree, node)
                _partition_rows(axes, tree, start_row, stop_row, middle, axis)


@compile_kernel
def compute_split_keys(
    start: int, stop: int, axes: Axes, tree: KdTreeArrays, depth: int, keys: np.ndarray
) -> None:
    """Write `keys` such that sorting the rows by key splits all nodes at `depth`."""
    for row in range(start, stop):
        node = 0
        for _ in range(depth):
            right = node + 2 * tree.block_counts[node + 1]
            node = right if row // LANE_COUNT >= tree.first_block[right] else node + 1
        axis, extent = _find_longest_axis(axes, tree, node)
        start_row = get_row_range(tree, node)[0]
        offset = tree.points[row, axis] - tree.points[start_row, axis]
        keys[row] = 2 * node + offset / (abs(offset) + extent + 1e-30)


@compile_kernel
def copy_positions(
    start: int, stop: int, axes: Axes, tree: KdTreeArrays, table: np.ndarray
) -> None:
    """Copy the leading columns of `table` to `tree.points`, in tree order."""
    for row in range(share_items(start, stop), stop):
        for axis in range(len(axes)):
            tree.points[row, axis] = table[tree.order[row], axis]


@compile_kernel
def update_bounds(
    start: int,
    stop: int,
    axes: Axes,
    tree: KdTreeArrays,
    nodes: np.ndarray,
    max_updated_blocks: int,
) -> None:
    """Write the bounding boxes of `nodes[start:stop]`.

    The boxes of all nodes with at most `max_updated_blocks` blocks must be up to date.
    """
    bounds = tree.bounds
    n_axes = len(axes)
    for index in range(share_items(start, stop), stop):
        node = nodes[index]
        for axis in range(n_axes):
            lower = np.float32(np.inf)
            upper = np.float32(-np.inf)
            if tree.block_counts[node] == 1:
                start_row, stop_row = get_row_range(tree, node)
                for row in range(start_row, stop_row):
                    lower = min(lower, tree.points[row, axis])
                    upper = max(upper, tree.points[row, axis])
            descendant = node + 1
            while descendant < node + 2 * tree.block_counts[node] - 1:
                if tree.block_counts[descendant] <= max_updated_blocks:
                    lower = min(lower, bounds[descendant, axis])
                    upper = max(upper, bounds[descendant, n_axes + axis])
                    descendant += 2 * tree.block_counts[descendant] - 2
                descendant += 1
            bounds[node, axis] = lower
            bounds[node, n_axes + axis] = upper


@compile_inline
def _find_next_leaf(
    axes: Axes, tree: KdTreeArrays, node: int, position: SimdVector, squared_cutoff: SimdVector
) -> int:
    """Return the first leaf from `node` on that is within the cutoff distance of any lane.

    If no leaf is left, return the node count.
    """
    while node < len(tree.block_counts):
        lower, upper = broadcast_row(tree.bounds, node, (axes, axes))
        box_offset = maximum(maximum(lower - position, position - upper), 0)
        if not mask_less_than(compute_dot_product(box_offset, box_offset), squared_cutoff):
            node += 2 * tree.block_counts[node] - 1
        elif tree.block_counts[node] > 1:
            node += 1
        else:
            break
    return node


@compile_inline
def _merge_block_distances(
    axes: Axes, tree: KdTreeArrays, block: int, position: SimdVector, sorted_squares: np.ndarray
) -> SimdVector:
    """Merge the squared distances to `block` into `sorted_squares`; return each lane's largest."""
    last_index = len(sorted_squares) - LANE_COUNT
    (max_square,) = load_fields(sorted_squares, last_index, (0,))
    for row in range(block * LANE_COUNT, (block + 1) * LANE_COUNT):
        offset = position - broadcast_row(tree.points, row, (axes,))[0]
        candidate = compute_dot_product(offset, offset)
        if mask_less_than(candidate, max_square):
            # Insertion sort, which ends when the candidate has reached its rank in every lane.
            index = last_index
            current = max_square
            while index and mask_less_than(candidate, current):
                (previous,) = load_fields(sorted_squares, index - LANE_COUNT, (0,))
                store_fields(
                    sorted_squares, index, (minimum(current, maximum(previous, candidate)),)
                )
                current = previous
                index -= LANE_COUNT
            store_fields(sorted_squares, index, (minimum(current, candidate),))
            (max_square,) = load_fields(sorted_squares, last_index, (0,))
    return max_square


@compile_simd_kernel
def find_nearest_distances(
    start: int, stop: int, axes: Axes, tree: KdTreeArrays, first_block: int, out: np.ndarray
) -> None:
    """Write to `out[i]` the smallest squared distances of each cell in block `first_block + i`.

    A row of `out` holds one vector per rank, in ascending order. Rank 0 is the cell itself.
    """
    for index in range(share_items(start, stop), stop):
        block = first_block + index
        sorted_squares = out[index]
        for rank_start in range(0, len(sorted_squares), LANE_COUNT):
            store_fields(sorted_squares, rank_start, (make_zeros(0) + PADDING_COORDINATE,))
        (position,) = load_fields(tree.points, block * LANE_COUNT, (axes,))
        max_square = _merge_block_distances(axes, tree, block, position, sorted_squares)
        # Adjacent blocks are close in space, so searching them first prunes the traversal.
        n_adjacent = 1 + len(sorted_squares) // (LANE_COUNT * LANE_COUNT)
        window_start = max(block - n_adjacent, 0)
        window_stop = min(block + n_adjacent + 1, tree.block_counts[0])
        for other_block in range(window_start, window_stop):
            if other_block != block:
                max_square = _merge_block_distances(
                    axes, tree, other_block, position, sorted_squares
                )
        node = _find_next_leaf(axes, tree, 0, position, max_square)
        while node < len(tree.block_counts):
            if not window_start <= tree.first_block[node] < window_stop:
                max_square = _merge_block_distances(
                    axes, tree, tree.first_block[node], position, sorted_squares
                )
            node = _find_next_leaf(axes, tree, node + 1, position, max_square)


@compile_inline
def _mask_rows_in_box(
    axes: Axes, tree: KdTreeArrays, start_row: int, lower: SimdVector, upper: SimdVector
) -> int:
    """Return a bit for each of the 16 rows from `start_row` that may lie in the given box."""
    (points,) = load_fields(tree.points, start_row, (axes,))
    box_offset = maximum(maximum(lower - points, points - upper), 0)
    square = compute_dot_product(box_offset, box_offset)
    return mask_less_than(square, 1e-30) | mask_other_threads()


@compile_simd_kernel
def update_crowding(
    start: int,
    stop: int,
    axes: Axes,
    tree: KdTreeArrays,
    target: float,
    strength: float,
    radii: np.ndarray,
    gradient: np.ndarray,
    cutoffs: np.ndarray,
) -> None:
    """Update each cell's cutoff distance h, and compute the gradient of its crowding.

    The crowding of a cell is Σ (1 - d/h)² over the cells at a distance d < h. The derivative of a
    term is largest at d = 0, so the closest pairs repel most and cells do not coincide.

    `radii` holds log h². Each call takes one Newton step toward the h at which the crowding equals
    `target`, which is enough to track the moving cells. `gradient` receives -`strength`/2 times the
    gradient of the crowding, and `cutoffs` receives min(h, 1).
    """
    for block in range(share_items(start, stop), stop):
        (position,) = load_fields(tree.points, block * LANE_COUNT, (axes,))
        (radius,) = gather_fields(radii, tree.order, block * LANE_COUNT, (0,))
        squared_cutoff = exp(radius)
        cutoff = sqrt(squared_cutoff)
        inverse_cutoff = 1 / cutoff
        lower = reduce_minimum(position - cutoff)
        upper = 0 - reduce_minimum(0 - (position + cutoff))
        overlap_sum = make_zeros(0)
        squared_overlap_sum = make_zeros(0)
        force = make_zeros(axes)
        is_active = make_zeros(0) + 1
        node = _find_next_leaf(axes, tree, 0, position, squared_cutoff)
        while node < len(tree.block_counts):
            start_row = tree.first_block[node] * LANE_COUNT
            row_mask = _mask_rows_in_box(axes, tree, start_row, lower, upper)
            while row_mask:
                row = start_row + count_trailing_zeros(row_mask)
                row_mask &= row_mask - 1
                offset = position - broadcast_row(tree.points, row, (axes,))[0]
                square = compute_dot_product(offset, offset)
                distance = sqrt(square + squared_cutoff * _CROWDING_SOFTENING)
                overlap = maximum(is_active - distance * inverse_cutoff, 0)
                overlap *= less_than(0, square)  # Exclude the cell itself.
                overlap_sum += overlap
                squared_overlap_sum += overlap * overlap
                force += offset * (overlap / distance)
            is_active = less_than(overlap_sum, _MAX_OVERLAP_SUM)
            node = _find_next_leaf(axes, tree, node + 1, position, squared_cutoff * is_active)
        crowding = maximum(squared_overlap_sum, 1e-3)
        slope = maximum(overlap_sum - squared_overlap_sum, 1e-3)  # ∂ crowding / ∂ log h²
        newton_step = log(target / crowding) * crowding / slope
        radius = maximum(radius + minimum(maximum(newton_step, -1), 1), _MIN_LOG_SQUARED_CUTOFF)
        scatter_fields(radii, tree.order, block * LANE_COUNT, (radius,))
        scatter_fields(
            gradient, tree.order, block * LANE_COUNT, (force * (inverse_cutoff * strength),)
        )
        scatter_fields(cutoffs, tree.order, block * LANE_COUNT, (exp(minimum(radius, 0) * 0.5),))
