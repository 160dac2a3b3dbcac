"""Neighbor search under non-Euclidean metrics, with scikit-learn and pynndescent."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np
from joblib.externals.loky import ProcessPoolExecutor

from ..._arrays.selection import argsort_smallest
from ..._backend.cpu import CpuBackend
from ..._lazy import import_lazily
from .results import Neighbors, ProgressCallback, allocate_neighbors, ignore_progress

pairwise_distances = import_lazily("sklearn.metrics:pairwise_distances")

# Pairs of cells times dimensions. This many take about as long as compiling pynndescent.
_MAX_BRUTE_FORCE_OPERATIONS = 5e10
_PAIRS_PER_CHUNK = 2**21
# Successive NN-descent runs request these multiples of `k` neighbors, to increase the recall.
_OVERSAMPLING_FACTORS = (2, 4, 8)


def is_brute_force_faster(points: np.ndarray) -> bool:
    """Return whether comparing all pairs of `points` is faster than an approximate search."""
    return len(points) * points.size <= _MAX_BRUTE_FORCE_OPERATIONS


def search_brute_force(
    points: np.ndarray,
    queries: np.ndarray,
    k: int,
    metric: str,
    cpu: CpuBackend,
    report_progress: ProgressCallback = ignore_progress,
) -> Neighbors:
    """Return each query's `k` nearest points by comparing all pairs.

    scikit-learn's `NearestNeighbors` is not used, because its ties depend on the number of threads.
    """
    neighbors = allocate_neighbors(len(queries), k)
    chunk_size = 1 + _PAIRS_PER_CHUNK // len(points)
    float64_points = points.astype(np.float64, copy=False)

    def process_chunks(start: int, stop: int) -> None:
        for chunk in range(start, stop):
            cpu.raise_if_canceled()
            rows = slice(chunk * chunk_size, (chunk + 1) * chunk_size)
            distances = pairwise_distances(queries[rows], float64_points, metric=metric)
            indices = argsort_smallest(distances, k)
            neighbors.indices[rows] = indices
            neighbors.squared_distances[rows] = np.take_along_axis(distances, indices, 1) ** 2
            report_progress(len(indices))

    cpu.run_kernel(process_chunks, math.ceil(len(queries) / chunk_size), cost=1000)
    return neighbors


def _run_nn_descent(
    points: np.ndarray, k: int, metric: str, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    from pynndescent import NNDescent  # noqa: PLC0415 - the import takes seconds

    # `n_jobs` is 1 because the result depends on the number of threads.
    return NNDescent(points, metric, n_neighbors=k, random_state=seed, n_jobs=1).neighbor_graph


def iterate_nn_descent_results(
    points: np.ndarray, k: int, metric: str, cpu: CpuBackend, rng: np.random.Generator
) -> Iterator[Neighbors]:
    """Yield the results of approximate searches of increasing recall and cost.

    pynndescent does not handle SIGINT, so it runs in a worker process that can be killed.
    """
    executor = ProcessPoolExecutor(1)
    try:
        for factor in _OVERSAMPLING_FACTORS:
            n_candidates = min(factor * k, len(points) - 1)
            seed = int(rng.integers(2**31))
            future = executor.submit(_run_nn_descent, points, n_candidates, metric, seed)
            indices, distances = future.result()
            neighbors = Neighbors(
                indices[:, :k].astype(np.int32), distances[:, :k].astype(float) ** 2
            )
            is_incomplete = (neighbors.indices < 0).any(axis=1)
            if is_incomplete.any():
                completed_rows = search_brute_force(points, points[is_incomplete], k, metric, cpu)
                neighbors.set_rows(is_incomplete, completed_rows)
            yield neighbors
    finally:
        executor.shutdown(kill_workers=True)
