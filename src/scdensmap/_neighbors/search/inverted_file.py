"""Euclidean neighbor search with an inverted file index.

k-means partitions the points into inverted lists, and a query probes the lists with the nearest
centroids. Points and queries are C-contiguous float32 arrays.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from ..._arrays.selection import sort_pairs
from ..._backend.cpu import CpuBackend
from ..._kernels.search import (
    MAX_CANDIDATES,
    MISSING_SQUARED_DISTANCE,
    InvertedLists,
    NearestPoints,
    ScanBuffers,
    scan_lists,
)
from ..._kernels.search_intrinsics import VECTORS_PER_PASS
from ..._kernels.simd import LANE_COUNT, count_blocks
from .buffers import allocate_aligned, pad_columns, take_blocks
from .centroids import Centroids, train_centroids
from .lists import build_lists
from .results import Neighbors, ProgressCallback, allocate_neighbors, ignore_progress

# In large data, the lists grow with the square root of the point count, and so does their number.
_MIN_POINTS_PER_LIST = 256
_LIST_SIZE_FACTOR = 0.6
_RELATIVE_ROUNDING_ERROR = 1e-3
_TYPICAL_PROBE_COUNT = 8


@dataclass(frozen=True)
class InvertedFile:
    """An index of points, each of which is in the list of its nearest centroid."""

    centroids: Centroids
    lists: InvertedLists
    list_labels: np.ndarray
    """The list of each point."""
    probe_range: float = math.inf
    """A larger range probes more lists."""

    @property
    def is_exact(self) -> bool:
        """Whether each query probes every list that can contain one of its neighbors."""
        return self.probe_range == math.inf

    def compute_point_order(self) -> np.ndarray:
        """Return a permutation of the points by list, with nearby lists adjacent."""
        return self.lists.point_indices[self.lists.point_indices >= 0]

    def compute_query_order(self, queries: np.ndarray, cpu: CpuBackend) -> np.ndarray:
        """Return a permutation of `queries` by nearest list, with nearby lists adjacent."""
        return np.argsort(self.centroids.find_nearest(queries, cpu))

    def _query_blocks(self, queries: np.ndarray, k: int) -> Neighbors:
        """Return the `k` nearest points in the probed lists, for whole blocks of `queries`."""
        plan = self.centroids.plan_probes(queries, self.probe_range)
        queries = pad_columns(queries)
        buffers = _allocate_scan_buffers(queries, len(self.lists.centroids))
        nearest = _allocate_nearest_points(len(queries), k)
        # The nearest list comes first, because it yields a bound that rejects most other points.
        first = plan.min_distances.copy()
        lower = np.full_like(first, -1)
        scan_lists(queries, self.lists, plan.distances, lower, first, nearest, buffers)
        # A neighbor is no farther from its own centroid than from the query's nearest centroid.
        max_centroid_distances = (np.sqrt(first) + 2 * np.sqrt(nearest.maxima[:, 0])) ** 2
        last = np.minimum(
            plan.max_distances, max_centroid_distances * (1 + _RELATIVE_ROUNDING_ERROR)
        )
        scan_lists(queries, self.lists, plan.distances, first, last, nearest, buffers)

        indices, distances = nearest.indices[:, -k:], nearest.squared_distances[:, -k:]
        if k > LANE_COUNT:
            distances, indices = sort_pairs(distances, indices)
        return Neighbors(indices, distances)

    def query_neighbors(
        self,
        queries: np.ndarray,
        k: int,
        cpu: CpuBackend,
        order: np.ndarray | None = None,
        report_progress: ProgressCallback = ignore_progress,
    ) -> Neighbors:
        """Return each query's `k` nearest points, padded with -1 if the probed lists have too few.

        Queries are processed in `order`. The search is fastest if nearby queries are adjacent.
        """
        neighbors = allocate_neighbors(len(queries), k)

        def query_rows(rows: np.ndarray) -> None:
            result = self._query_blocks(take_blocks(queries, rows), k)
            neighbors.set_rows(rows, result.select_rows(slice(len(rows))))
            report_progress(len(rows))

        n_lists = len(self.lists.centroids)
        n_probes = n_lists if self.is_exact else _TYPICAL_PROBE_COUNT
        query_order = np.arange(len(queries)) if order is None else order
        self.centroids.process_chunks(
            query_rows, query_order, cpu, len(self.list_labels) * n_probes / n_lists, k
        )
        return neighbors

    def multiply_probe_range(self, factor: float) -> Self:
        """Return a copy of this index with `factor` times its probe range."""
        return replace(self, probe_range=factor * self.probe_range)

    def tune_probe_range(
        self, queries: np.ndarray, true_indices: np.ndarray, target_recall: float
    ) -> tuple[Self, float]:
        """Return a copy that finds `target_recall` of `true_indices`, and its measured recall."""
        probe_range, recall = self.centroids.tune_probe_range(
            queries, self.list_labels[true_indices], target_recall
        )
        return replace(self, probe_range=probe_range), recall


def _allocate_nearest_points(n_queries: int, k: int) -> NearestPoints:
    shape = n_queries, count_blocks(k) * LANE_COUNT
    nearest = NearestPoints(
        squared_distances=allocate_aligned(shape),
        indices=allocate_aligned(shape, np.int32),
        maxima=np.tile(np.array([MISSING_SQUARED_DISTANCE, 0], np.float32), (n_queries, 1)),
    )
    nearest.squared_distances.fill(MISSING_SQUARED_DISTANCE)
    nearest.squared_distances[:, :-k] = 0
    nearest.indices.fill(-1)
    return nearest


def _allocate_scan_buffers(queries: np.ndarray, n_lists: int) -> ScanBuffers:
    n_queries, width = queries.shape
    return ScanBuffers(
        probe_counts=np.zeros(n_lists, np.int64),
        # The padding keeps the starts of the rows from competing for one set of the CPU cache.
        probes=np.empty((n_lists, n_queries + 8, 2), np.float32),
        residuals=allocate_aligned((VECTORS_PER_PASS, width // 2), np.int32),
        terms=np.zeros((VECTORS_PER_PASS, 3), np.float32),
        candidates=np.empty((MAX_CANDIDATES, 2), np.uint32),
    )


def build_index(points: np.ndarray, rng: np.random.Generator, cpu: CpuBackend) -> InvertedFile:
    """Return an exact index of `points`."""
    points_per_list = max(_MIN_POINTS_PER_LIST, _LIST_SIZE_FACTOR * math.sqrt(len(points)))
    centroids = train_centroids(points, math.ceil(len(points) / points_per_list), rng, cpu)
    labels = centroids.find_nearest(points, cpu)
    lists = build_lists(points, centroids.coordinates, labels, rng, cpu)
    return InvertedFile(centroids, lists, labels)
