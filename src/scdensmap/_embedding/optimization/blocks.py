"""The graph format of the epoch kernel: blocks of 16 cells with interleaved edges."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._backend.cost import estimate_row_cost
from ..._backend.protocol import Backend
from ..._kernels.edge_sampling import sample_edges
from ..._kernels.simd import LANE_COUNT, count_blocks
from ..._kernels.sparse import CsrArrays, interleave_rows
from ..._neighbors.graph import MAX_CELLS

_SORT_WINDOW_SIZE = 1024
# A cell is a hub if its degree exceeds the mean degree by this factor.
_HUB_DEGREE_FACTOR = 4
# Sorting integer keys that encode the window, the degree and the index is much faster than argsort.
_DEGREE_RADIX = 2**20
_INDEX_RADIX = 2 ** MAX_CELLS.bit_length()


@dataclass(frozen=True)
class BlockedGraph:
    """Edges padded to the longest row of each block, and the cell order that minimizes padding."""

    edges: CsrArrays
    row_to_cell: np.ndarray
    cell_to_row: np.ndarray


def pack_blocks(weights: CsrArrays, locality_order: np.ndarray, backend: Backend) -> BlockedGraph:
    """Group the cells into blocks, approximately in `locality_order` for cache locality.

    Cells are sorted by degree within windows, so the rows of a block have similar lengths. Hubs go
    to the last blocks, because each hub would otherwise pad 15 ordinary rows to its length.
    """
    xp = backend.xp
    n_cells = len(locality_order)
    indices = xp.arange(n_cells)
    degrees = np.diff(weights.indptr).take(locality_order)
    is_hub = degrees > _HUB_DEGREE_FACTOR * len(weights.indices) // n_cells
    windows = np.where(is_hub, n_cells // _SORT_WINDOW_SIZE + 1, indices // _SORT_WINDOW_SIZE)
    descending_degrees = np.maximum(_DEGREE_RADIX - 1 - degrees, 0)
    order = np.sort((windows * _DEGREE_RADIX + descending_degrees) * _INDEX_RADIX + indices)
    order &= _INDEX_RADIX - 1
    row_to_cell = locality_order.take(order)
    cell_to_row = xp.empty(n_cells, np.uint32)
    cell_to_row[row_to_cell] = xp.arange(n_cells, dtype=np.uint32)

    # The leading block of zeros makes `indptr` start at 0.
    row_lengths = xp.zeros((count_blocks(n_cells) + 1, LANE_COUNT), np.int32)
    row_lengths.ravel()[LANE_COUNT : LANE_COUNT + n_cells] = degrees.take(order)
    indptr = np.cumsum(row_lengths.max(axis=1), dtype=np.int64) * LANE_COUNT
    n_slots = int(indptr[-1])
    edges = CsrArrays(indptr, xp.zeros(n_slots, np.uint32), xp.zeros(n_slots, np.float32))
    backend.run_kernel(
        interleave_rows,
        n_cells,
        weights,
        row_to_cell,
        cell_to_row,
        edges,
        cost=2 * estimate_row_cost(weights),
    )
    return BlockedGraph(edges, row_to_cell, cell_to_row)


def sample_block_edges(edges: CsrArrays, edges_per_cell: int, backend: Backend) -> CsrArrays:
    """Return at most `edges_per_cell` of each cell's `edges`, with the same expected weights."""
    xp = backend.xp
    n_blocks = len(edges.indptr) - 1
    n_slots = n_blocks * LANE_COUNT * edges_per_cell
    if len(edges.data) <= n_slots:
        return edges
    indptr = xp.arange(n_blocks + 1, dtype=np.int64) * (LANE_COUNT * edges_per_cell)
    sample = CsrArrays(indptr, xp.zeros(n_slots, np.uint32), xp.zeros(n_slots, np.float32))
    backend.run_kernel(sample_edges, n_blocks * LANE_COUNT, edges, sample)
    return sample
