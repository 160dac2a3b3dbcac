"""Neighbor search in an embedding, during the optimization and after it."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator
from functools import reduce
from typing import Self

import numpy as np
from scipy.spatial import KDTree

from .._backend.cost import COST_PER_EDGE
from .._backend.protocol import Backend
from .._kernels import tree as kernels
from .._kernels.simd import LANE_COUNT, count_blocks

# A traversal's cost grows with the volume of the leaves. The tree is split again once their growth,
# summed over the updates since the last split, has cost about as much as a split.
_MAX_TOTAL_LEAF_GROWTH = 0.8
# The growth of leaves is relative to that of their ancestors this many levels above.
_ANCESTOR_LEVELS = 5
_MAX_MONITORED_NODES = 4096
# One kernel call updates the bounds of nodes whose block counts differ by up to this factor, which
# needs fewer thread barriers than one call per level.
_TIER_SIZE_RATIO = 16


def _assign_block_ranges(first_block: np.ndarray, block_counts: np.ndarray) -> list[np.ndarray]:
    """Fill both arrays from the root's entries, and return the internal nodes of each level."""
    levels: list[np.ndarray] = []
    nodes = np.zeros(1, np.int64)
    while True:
        nodes = nodes[block_counts[nodes] > 1]
        if not len(nodes):
            return levels
        levels.append(nodes)
        left_counts = block_counts[nodes] // 2
        left = nodes + 1
        right = nodes + 2 * left_counts
        first_block[left] = first_block[nodes]
        block_counts[left] = left_counts
        first_block[right] = first_block[nodes] + left_counts
        block_counts[right] = block_counts[nodes] - left_counts
        nodes = np.column_stack([left, right]).ravel()


def _group_nodes_by_size(block_counts: np.ndarray) -> Iterator[tuple[np.ndarray, int]]:
    """Yield tiers of nodes, leaves first, each with the block count limit of the previous tier."""
    previous_limit = 0
    while previous_limit < block_counts[0]:
        limit = max(previous_limit * _TIER_SIZE_RATIO, 1)
        is_in_tier = (previous_limit < block_counts) & (block_counts <= limit)
        yield np.flatnonzero(is_in_tier), previous_limit
        previous_limit = limit


def _subsample_nodes(nodes: np.ndarray) -> np.ndarray:
    """Return at most `_MAX_MONITORED_NODES` evenly spaced elements of `nodes`."""
    return nodes[:: 1 + len(nodes) // _MAX_MONITORED_NODES]


def build_query_tree(positions: np.ndarray) -> KDTree:
    """Return a tree that is fast to build, and gives neighbor indices for any query points."""
    return KDTree(positions, leafsize=32, compact_nodes=False, balanced_tree=False)


class EmbeddingTree:
    """A k-d tree of moving points. It refits the bounds on each update, and splits if they grew."""

    def __init__(self, n_points: int, n_axes: int, backend: Backend) -> None:
        self.backend = backend
        self.axes = tuple(range(n_axes))
        self.n_blocks = count_blocks(n_points)
        n_nodes = 2 * self.n_blocks - 1
        n_rows = self.n_blocks * LANE_COUNT
        first_block = np.zeros(n_nodes, np.int64)
        block_counts = np.full(n_nodes, self.n_blocks, np.int64)
        levels = _assign_block_ranges(first_block, block_counts)
        self._levels = [backend.to_device(nodes) for nodes in levels]
        self._tiers = [
            (backend.to_device(nodes), previous_limit)
            for nodes, previous_limit in _group_nodes_by_size(block_counts)
        ]
        self.arrays = kernels.KdTreeArrays(
            n_points=n_points,
            points=backend.xp.full((n_rows, n_axes), kernels.PADDING_COORDINATE, np.float32),
            order=backend.xp.arange(n_rows, dtype=np.uint32),
            first_block=backend.to_device(first_block),
            block_counts=backend.to_device(block_counts),
            bounds=backend.xp.empty((n_nodes, 2 * n_axes), np.float32),
        )
        self._leaves, _ = self._tiers[0]
        ancestors = self._levels[-_ANCESTOR_LEVELS:][0] if self._levels else self._leaves
        monitored_leaves = _subsample_nodes(self._leaves)
        self._n_monitored_leaves = len(monitored_leaves)
        self._monitored_nodes = np.concatenate([monitored_leaves, _subsample_nodes(ancestors)])
        self._log_sizes_after_split: np.ndarray | None = None
        self._total_leaf_growth = 0.0

    def update_positions(self, table: np.ndarray) -> Self:
        """Set the positions to the leading columns of `table`, a C-contiguous float32 array.

        A traversal is exact for any order of the points, but slow if leaves overlap. So the nodes
        are split again only after the leaves have grown.
        """
        self.backend.run_kernel(
            kernels.copy_positions,
            self.arrays.n_points,
            self.axes,
            self.arrays,
            table,
            cost=COST_PER_EDGE,
        )
        self._update_bounds()
        self._total_leaf_growth += self._measure_leaf_growth()
        if self._total_leaf_growth > _MAX_TOTAL_LEAF_GROWTH:
            self.backend.split_tree(self.axes, self.arrays, self._levels)
            self._update_bounds()
            self._log_sizes_after_split = self._compute_log_sizes()
            self._total_leaf_growth = 0.0
        return self

    def _update_bounds(self) -> None:
        for nodes, previous_limit in self._tiers:
            self.backend.run_kernel(
                kernels.update_bounds,
                len(nodes),
                self.axes,
                self.arrays,
                nodes,
                previous_limit,
                cost=LANE_COUNT * COST_PER_EDGE,
            )

    def _compute_squared_diagonals(self, nodes: np.ndarray) -> np.ndarray:
        """Return the squared diagonals of the bounding boxes of `nodes`."""
        bounds = self.arrays.bounds.take(nodes, axis=0)
        n_axes = len(self.axes)
        return reduce(np.add, ((bounds[:, n_axes + a] - bounds[:, a]) ** 2 for a in self.axes))

    def _compute_log_sizes(self) -> np.ndarray:
        return np.log(self._compute_squared_diagonals(self._monitored_nodes) + 1e-30)

    def _measure_leaf_growth(self) -> float:
        """Return the mean relative growth of the leaves' volumes since the last split.

        The mean is arithmetic, because a few leaves with a distant point slow down all traversals.
        """
        if self._log_sizes_after_split is None:
            return np.inf
        log_ratios = self._compute_log_sizes() - self._log_sizes_after_split
        n_leaves = self._n_monitored_leaves
        log_growth = (log_ratios[:n_leaves] - log_ratios[n_leaves:].mean()) * (len(self.axes) / 2)
        # A leaf can at most overlap all others.
        volume_ratios = np.exp(np.minimum(log_growth, math.log(self.n_blocks)))
        return max(float(volume_ratios.mean()) - 1, 0)

    def compute_squared_leaf_diagonals(self) -> np.ndarray:
        """Return the squared diagonal of each leaf's bounding box."""
        return self._compute_squared_diagonals(self._leaves)

    def query_nearest_distances(
        self, k: int, callback: Callable[[np.ndarray, np.ndarray], None]
    ) -> None:
        """Call `callback(indices, squared_distances)` for chunks that cover all points.

        Each point has a row with the squared distances to its `k` nearest other points. Chunking
        limits memory use. `callback` may be called from several threads at once.
        """
        n_points = self.arrays.n_points
        n_ranks = min(k, n_points - 1) + 1  # Rank 0 is the point itself.
        blocks_per_chunk = 1 + self.backend.values_per_chunk // (LANE_COUNT * n_ranks)

        def search_chunk(first_block: int, backend: Backend) -> None:
            n_blocks = min(blocks_per_chunk, self.n_blocks - first_block)
            by_block = backend.xp.empty((n_blocks, n_ranks * LANE_COUNT), np.float32)
            backend.run_kernel(
                kernels.find_nearest_distances,
                n_blocks,
                self.axes,
                self.arrays,
                first_block,
                by_block,
                cost=8,
            )
            start_row = first_block * LANE_COUNT
            stop_row = min(start_row + n_blocks * LANE_COUNT, n_points)
            indices = self.arrays.order[start_row:stop_row]
            by_rank = by_block.reshape(n_blocks, n_ranks, LANE_COUNT).swapaxes(0, 1)
            callback(indices, by_rank.reshape(n_ranks, -1)[1:, : len(indices)].T)

        self.backend.map_jobs(search_chunk, range(0, self.n_blocks, blocks_per_chunk))
