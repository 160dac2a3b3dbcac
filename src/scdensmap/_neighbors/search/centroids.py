"""The centroids of an inverted file: k-means, and the choice of the lists that a query probes.

A query between many centroids needs more lists than one that is close to a centroid. The *probe
range* of `compare_centroids` allows for that, and reaches the same recall as a fixed number of
lists with about 30% fewer comparisons.
"""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._arrays.sparse import compute_group_means
from ..._backend.cpu import CpuBackend
from ..._kernels.search import compare_centroids
from ..._kernels.search_intrinsics import VECTORS_PER_PASS
from ..._kernels.simd import LANE_COUNT
from ..._kernels.tree import PADDING_COORDINATE
from .buffers import allocate_aligned, take_blocks

_TRAINING_POINTS_PER_CENTROID = 48
_K_MEANS_ITERATIONS = 3
_THRESHOLD_BISECTIONS = 8
_RANGE_BISECTIONS = 10
_MIN_PROBE_RANGE = 2**-6
_MAX_PROBE_RANGE = 2.0**8
_RECALL_STANDARD_ERRORS = 3
_MAX_QUERIES_PER_CHUNK = 4096
_VALUES_PER_CHUNK = 2**20
# Comparing this many coordinates has a cost of 1 in `CpuBackend.run_kernel`.
_COORDINATES_PER_COST = 30_000


class ProbePlan(NamedTuple):
    """The lists that queries probe. All distances are squared distances to centroids."""

    distances: np.ndarray
    """The distance of each query to each list, with shape (query blocks, lists, lanes)."""
    nearest_lists: np.ndarray
    min_distances: np.ndarray
    max_distances: np.ndarray
    """Each query probes the lists within this distance."""


class Centroids:
    """One float32 centroid per list. Every query is compared with all of them."""

    def __init__(self, coordinates: np.ndarray) -> None:
        self.coordinates = coordinates
        padding = np.zeros((-len(coordinates) % VECTORS_PER_PASS, coordinates.shape[1]), np.float32)
        padding[:, 0] = PADDING_COORDINATE  # Its square exceeds `MISSING_SQUARED_DISTANCE`.
        self._padded_coordinates = np.vstack([coordinates, padding])

    def plan_probes(self, queries: np.ndarray, probe_range: float) -> ProbePlan:
        """Return the plan for whole blocks of `queries`. An infinite range probes every list."""
        blocks = allocate_aligned((len(queries) // LANE_COUNT, queries.shape[1], LANE_COUNT))
        blocks[:] = queries.reshape(len(blocks), LANE_COUNT, -1).swapaxes(1, 2)
        distances = allocate_aligned((len(blocks), len(self._padded_coordinates), LANE_COUNT))
        summary = np.empty((len(queries), 3), np.float32)
        is_exact = probe_range == math.inf
        finite_range = 0.0 if is_exact else float(probe_range)
        n_bisections = _THRESHOLD_BISECTIONS if finite_range else 0
        compare_centroids(
            blocks, self._padded_coordinates, finite_range, n_bisections, distances, summary
        )
        if is_exact:
            summary[:, 2] = math.inf
        return ProbePlan(distances, *summary.T)

    def tune_probe_range(
        self, queries: np.ndarray, true_lists: np.ndarray, target_recall: float
    ) -> tuple[float, float]:
        """Return the smallest probe range that reaches `target_recall`, and its recall.

        `true_lists` holds the list of each true neighbor of each query. The measured recall must
        exceed `target_recall` by three standard errors.
        """
        rows = np.arange(len(queries))
        padded_queries = take_blocks(queries, rows)
        blocks = self.plan_probes(padded_queries, 0).distances
        distances = blocks.swapaxes(1, 2).reshape(len(padded_queries), -1)[rows]
        true_distances = np.take_along_axis(distances, true_lists, axis=1)
        distances.sort(axis=1)
        ranks = np.arange(1, distances.shape[1] + 1, dtype=np.float32)
        weighted_gaps = np.sqrt(ranks) * (distances - distances[:, :1])

        probe_range = math.inf
        low, high = _MIN_PROBE_RANGE, _MAX_PROBE_RANGE
        for _ in range(_RANGE_BISECTIONS):
            trial = math.sqrt(low * high)
            n_probes = (weighted_gaps <= trial * distances[:, 1:2]).sum(axis=1)
            recalls = (true_distances <= distances[rows, n_probes - 1, None]).mean(axis=1)
            margin = _RECALL_STANDARD_ERRORS * recalls.std() / math.sqrt(len(recalls))
            if recalls.mean() - margin >= target_recall:
                probe_range = high = trial
            else:
                low = trial
        max_distances = self.plan_probes(padded_queries, probe_range).max_distances
        return probe_range, (true_distances <= max_distances[rows, None]).mean()

    def process_chunks(
        self,
        process_rows: Callable[[np.ndarray], object],
        order: np.ndarray,
        cpu: CpuBackend,
        n_scanned_points: float = 0,
        n_outputs: int = 1,
    ) -> None:
        """Call `process_rows` on consecutive chunks of `order` whose plans fit the CPU cache."""
        n_lists, n_dimensions = self.coordinates.shape
        values_per_row = n_lists + n_dimensions + 2 * n_outputs
        chunk_size = min(_VALUES_PER_CHUNK // values_per_row + 1, _MAX_QUERIES_PER_CHUNK)

        def process_range(start: int, stop: int) -> None:
            for rows in np.array_split(order[start:stop], math.ceil((stop - start) / chunk_size)):
                cpu.raise_if_canceled()
                process_rows(rows)

        cost = (n_lists + n_scanned_points) * n_dimensions / _COORDINATES_PER_COST + 0.1
        cpu.run_kernel(process_range, len(order), cost=cost)

    def find_nearest(self, points: np.ndarray, cpu: CpuBackend) -> np.ndarray:
        """Return the index of each point's nearest centroid."""
        labels = np.zeros(len(points), np.int32)

        def assign_rows(rows: np.ndarray) -> None:
            plan = self.plan_probes(take_blocks(points, rows), 0)
            labels[rows] = plan.nearest_lists[: len(rows)]

        if len(self.coordinates) > 1:
            self.process_chunks(assign_rows, np.arange(len(points)), cpu)
        return labels


def train_centroids(
    points: np.ndarray, n_centroids: int, rng: np.random.Generator, cpu: CpuBackend
) -> Centroids:
    """Return up to `n_centroids` approximate k-means centroids, with nearby ones adjacent.

    scikit-learn's k-means is not used, because its result depends on the number of threads.
    """
    n_training_points = min(n_centroids * _TRAINING_POINTS_PER_CENTROID, len(points))
    training_points = points[rng.choice(len(points), n_training_points, replace=False)]
    coordinates = training_points[:n_centroids]
    for _ in range(_K_MEANS_ITERATIONS if n_centroids > 1 else 1):
        nearest_centroids = Centroids(coordinates).find_nearest(training_points, cpu)
        _, labels = np.unique(nearest_centroids, return_inverse=True)  # Drops empty clusters.
        coordinates = compute_group_means(training_points, labels).astype(np.float32)
    regions = Centroids(coordinates[: math.isqrt(n_centroids)]).find_nearest(coordinates, cpu)
    return Centroids(coordinates[np.argsort(regions, kind="stable")])
