"""Scalar kernels over the rows of CSR matrices."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from .jit import compile_inline, compile_kernel
from .simd import LANE_COUNT, prefetch_element

MAX_UNSORTED_ROW_LENGTH = 64
"""Longer rows are looked up by binary search, so their column indices must be sorted."""
ROW_PREFETCH_DISTANCE = 8
"""The number of iterations between the prefetch of a row and its use."""


class CsrArrays(NamedTuple):
    """The three arrays of a CSR matrix."""

    indptr: np.ndarray
    indices: np.ndarray
    data: np.ndarray


class SquaringRule(NamedTuple):
    """Converts a stored distance d to the squared distance `linear * d + quadratic * d**2`.

    The default is the identity, for distances that are already squared.
    """

    linear: float = 1.0
    quadratic: float = 0.0
    zero_threshold: float = 0.0
    """A smaller squared distance is rounding error, and is replaced by 0."""


@compile_inline
def prefetch_row(matrix: CsrArrays, row: int) -> None:
    """Prefetch the first and last entry of `row`. Their cache lines cover all of a short row."""
    for entry in (np.int64(matrix.indptr[row]), np.int64(matrix.indptr[row + 1]) - 1):
        prefetch_element(matrix.indices, entry)
        prefetch_element(matrix.data, entry)


@compile_inline
def _get_entry(matrix: CsrArrays, row: int, column: int) -> float:
    """Return `matrix[row, column]`, or 0 if it is not stored."""
    low = np.int64(matrix.indptr[row])
    high = np.int64(matrix.indptr[row + 1])
    while high - low > MAX_UNSORTED_ROW_LENGTH:
        middle = (low + high) // 2
        if matrix.indices[middle] <= column:
            low = middle
        else:
            high = middle
    matching_entry = -1
    for entry in range(low, high):
        matching_entry = entry if matrix.indices[np.uint64(entry)] == column else matching_entry
    return matrix.data[matching_entry] if matching_entry >= 0 else 0.0


@compile_inline
def square_distance(distance: Any, rule: SquaringRule) -> Any:
    """Convert a stored distance to a squared distance. `py_func` also accepts arrays."""
    squared = distance * (rule.linear + rule.quadratic * distance)
    return squared * (squared >= rule.zero_threshold)


@compile_kernel
def compute_mean_squared_distances(
    start: int,
    stop: int,
    weights: CsrArrays,
    distances: CsrArrays,
    rule: SquaringRule,
    output: np.ndarray,
) -> None:
    """Write four statistics of each cell to `output[:, cell]`.

    0. The weighted mean squared distance over the cell's edges in `weights`.
    1. The unweighted mean squared distance over the cell's row of `distances`.
    2. The number of off-diagonal entries in that row.
    3. The number of those entries that are positive.

    The means include only positive distances. A mean without any is replaced by the other mean,
    and both are 0 if neither has any.
    """
    for cell in range(start, stop):
        # Prefetch the rows in which the next cell will look up reverse edges.
        for edge in range(weights.indptr[cell + 1], weights.indptr[min(cell + 2, stop)]):
            if not _get_entry(distances, cell + 1, weights.indices[edge]):
                prefetch_row(distances, weights.indices[edge])

        weighted_sum = 0.0
        total_weight = 0.0
        for edge in range(weights.indptr[cell], weights.indptr[cell + 1]):
            neighbor = weights.indices[edge]
            squared = square_distance(_get_entry(distances, cell, neighbor), rule)
            if squared <= 0:  # `distances` is directed, and may hold only the reverse edge.
                squared = square_distance(_get_entry(distances, neighbor, cell), rule)
            if squared > 0:
                weighted_sum += weights.data[edge] * squared
                total_weight += weights.data[edge]

        unweighted_sum = 0.0
        n_neighbors = 0
        n_positive = 0
        for entry in range(distances.indptr[cell], distances.indptr[cell + 1]):
            if distances.indices[entry] != cell:
                squared = square_distance(distances.data[entry], rule)
                unweighted_sum += squared
                n_neighbors += 1
                n_positive += squared > 0

        unweighted_mean = unweighted_sum / max(n_positive, 1)
        weighted_mean = weighted_sum / total_weight if weighted_sum > 0 else unweighted_mean
        output[0, cell] = weighted_mean
        output[1, cell] = unweighted_mean if n_positive else weighted_mean
        output[2, cell] = n_neighbors
        output[3, cell] = n_positive


@compile_inline
def hash_integer(value: Any) -> np.uint64:
    """Return a collision-free 64-bit hash. It is unsigned so that overflow is well defined."""
    bits = np.uint64(value) * np.uint64(0x9E3779B97F4A7C15)
    return (bits ^ bits >> np.uint64(32)) * np.uint64(0xD6E8FEB86659FD93)


@compile_kernel
def inspect_rows(start: int, stop: int, matrix: CsrArrays) -> tuple[int, np.uint64]:
    """Return the number of non-canonical entries in the rows, and a checksum of their asymmetry.

    `matrix.data` is an int32 view of float32 values. An entry is non-canonical if it is unsorted,
    duplicated, not positive or on the diagonal. Equal entries at (i, j) and (j, i) cancel in the
    checksum.
    """
    n_noncanonical = 0
    checksum = np.uint64(0)
    for row in range(start, stop):
        previous_column = -1
        for entry in range(matrix.indptr[row], matrix.indptr[row + 1]):
            column = matrix.indices[np.uint32(entry)]
            value_bits = matrix.data[np.uint32(entry)]
            n_noncanonical += (column <= previous_column) | (column == row) | (value_bits <= 0)
            pair_key = min(row, column) << 32 | max(row, column)
            entry_hash = hash_integer(hash_integer(pair_key) + np.uint64(value_bits))
            checksum = checksum + entry_hash if column > row else checksum - entry_hash
            previous_column = column
    return n_noncanonical, checksum


@compile_kernel
def interleave_rows(
    start: int, stop: int, graph: CsrArrays, order: np.ndarray, rank: np.ndarray, blocks: CsrArrays
) -> None:
    """Copy the edges of cell `order[row]` to the block and lane of `row` in `blocks`.

    Column indices are renumbered by `rank`, the inverse permutation of `order`.
    """
    for row in range(start, stop):
        prefetch_row(graph, order[min(row + ROW_PREFETCH_DISTANCE, stop - 1)])
        slot = blocks.indptr[row // LANE_COUNT] + row % LANE_COUNT
        for edge in range(graph.indptr[order[row]], graph.indptr[order[row] + 1]):
            blocks.indices[slot] = rank[graph.indices[edge]]
            blocks.data[slot] = graph.data[edge]
            slot += LANE_COUNT
