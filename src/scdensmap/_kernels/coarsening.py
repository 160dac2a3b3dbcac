"""Kernels that merge graph nodes into aggregates. Each processes its nodes independently."""

from __future__ import annotations

import numpy as np

from .jit import compile_inline, compile_kernel
from .sparse import ROW_PREFETCH_DISTANCE, CsrArrays, hash_integer, prefetch_row

# An edge is strong if its weight is at least this fraction of the node's maximum edge weight.
_STRONG_EDGE_FRACTION = 0.25


@compile_inline
def _compute_priority(node: int | np.int64, keys: np.ndarray) -> np.uint64:
    """Return a hash of the node's key. The low half hashes its index, which breaks ties."""
    half = np.uint64(32)
    return hash_integer(keys[node]) >> half << half | hash_integer(node) >> half


@compile_kernel
def choose_leaders(
    start: int,
    stop: int,
    graph: CsrArrays,
    keys: np.ndarray,
    is_frozen: np.ndarray,
    leaders: np.ndarray,
) -> None:
    """Set `leaders[node]` to the node of highest priority among `node` and its strong neighbors.

    A frozen node is its own leader. Every other node with an edge has a strong neighbor, so at
    least about half of them choose a different node.
    """
    for node in range(start, stop):
        row_start = graph.indptr[node]
        row_stop = row_start if is_frozen[node] else graph.indptr[node + 1]
        max_weight = np.float32(0)
        for edge in range(row_start, row_stop):
            weight = graph.data[np.uint32(edge)]
            is_new_maximum = (weight > max_weight) & (graph.indices[np.uint32(edge)] != node)
            max_weight = weight if is_new_maximum else max_weight
        leader = np.int64(node)
        max_priority = _compute_priority(node, keys)
        for edge in range(row_start, row_stop):
            neighbor = np.int64(graph.indices[np.uint32(edge)])
            priority = _compute_priority(neighbor, keys)
            is_strong = graph.data[np.uint32(edge)] >= _STRONG_EDGE_FRACTION * max_weight
            is_new_leader = is_strong & (priority > max_priority)
            leader = neighbor if is_new_leader else leader
            max_priority = priority if is_new_leader else max_priority
        leaders[node] = leader


@compile_kernel
def assign_aggregates(
    start: int, stop: int, leaders: np.ndarray, root_labels: np.ndarray, parents: np.ndarray
) -> None:
    """Follow `leaders` from each node to a root, and write the root's label to `parents`."""
    for node in range(start, stop):
        root = leaders[node]
        while leaders[root] != root:
            root = leaders[root]
        parents[node] = root_labels[root]


@compile_kernel
def merge_rows(
    graph: CsrArrays,
    nodes: np.ndarray,
    parents: np.ndarray,
    column_slots: np.ndarray,
    output: CsrArrays,
) -> int:
    """Sum the rows of each run of `nodes` with one parent, and return the output's entry count.

    `output.indptr` receives the end offset of each row, without a leading 0. `column_slots` must
    be initialized to -1 for every parent. It tracks each column's latest offset in `output`.
    """
    output_row = 0
    row_start = 0
    n_entries = 0
    for index in range(len(nodes)):
        prefetch_row(graph, nodes[min(index + ROW_PREFETCH_DISTANCE, len(nodes) - 1)])
        node = nodes[index]
        for edge in range(graph.indptr[node], graph.indptr[node + 1]):
            column = np.uint32(parents[np.uint32(graph.indices[np.uint32(edge)])])
            # The update is branchless because `is_new_column` is unpredictable.
            is_new_column = column_slots[column] < row_start
            slot = np.uint32(n_entries if is_new_column else column_slots[column])
            column_slots[column] = slot
            output.data[np.uint32(n_entries)] = 0
            output.indices[slot] = column
            output.data[slot] += graph.data[np.uint32(edge)]
            n_entries += is_new_column
        if index + 1 == len(nodes) or parents[nodes[index + 1]] != parents[node]:
            output.indptr[output_row] = n_entries
            row_start = n_entries
            output_row += 1
    return n_entries


@compile_kernel
def encode_parent_pairs(
    start: int, stop: int, graph: CsrArrays, parents: np.ndarray, pair_keys: np.ndarray
) -> None:
    """Pack the parents of each edge's source and target into the high and low half of an int64."""
    for node in range(start, stop):
        for edge in range(graph.indptr[node], graph.indptr[node + 1]):
            pair_keys[edge] = np.int64(parents[node]) << 32 | parents[graph.indices[edge]]


@compile_kernel
def sum_segments(
    start: int,
    stop: int,
    values: np.ndarray,
    order: np.ndarray,
    offsets: np.ndarray,
    sums: np.ndarray,
) -> None:
    """Set `sums[i]` to the sum of `values[order[offsets[i] : offsets[i + 1]]]`."""
    for segment in range(start, stop):
        total = np.float32(0)
        for index in range(offsets[segment], offsets[segment + 1]):
            total += values[order[index]]
        sums[segment] = total
