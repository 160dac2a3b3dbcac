"""The part of a projection that depends only on the reference, and its cache.

A subsample of the reference, the *landmarks*, passes through the same steps as the query. Their
stored positions, radii and labels calibrate the query's results.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from hashlib import sha256
from typing import Any, NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._arrays.selection import sample_indices
from .._backend.cpu import CpuBackend, limit_blas_threads
from .._embedding.tree import build_query_tree
from .._neighbors.search.nearest import NeighborQuery, drop_self_neighbors, prepare_neighbor_query
from .._neighbors.search.results import Neighbors
from .outliers import OutlierModel, PooledOutlierModel
from .pca import Shrinkage
from .placement import (
    OUTLIER_NEIGHBOR_COUNT,
    NeighborhoodStatistics,
    compute_neighborhood_statistics,
)
from .reference import ReferenceEmbedding

_MAX_LANDMARKS = 8000
# The search misses neighbors of landmarks and query cells at the same rate, so it adds no bias.
_SEARCH_RECALL = 0.97


class Calibration(NamedTuple):
    """The results for the landmarks. Indices refer to the reference's distinct cells."""

    query_candidates: NeighborQuery
    """Returns one more neighbor than `neighbors` has, because a landmark must exclude itself."""
    landmark_indices: np.ndarray
    neighbors: Neighbors
    statistics: NeighborhoodStatistics
    anchor_tree: KDTree
    position_tree: KDTree
    """The index of the positions of all reference cells."""
    outlier_model: OutlierModel
    pooled_model: PooledOutlierModel

    def query_neighbors(self, points: np.ndarray, cpu: CpuBackend) -> Neighbors:
        """Return the neighbors of query cells."""
        return Neighbors._make(array[:, :-1].copy() for array in self.query_candidates(points, cpu))


CALIBRATION_CACHE: dict[bytes, Calibration] = {}
"""The latest calibration, by `_compute_cache_key`. It holds no array of the user's object."""
_cache_owner: list[weakref.ref[object]] = []


def set_cache_owner(owner: object) -> None:
    """Clear the cache, which holds a copy of the points, when `owner` is garbage collected."""
    _cache_owner[:] = [weakref.ref(owner, lambda _: CALIBRATION_CACHE.clear())]


def _compute_cache_key(reference: ReferenceEmbedding, shrinkage: Shrinkage | None) -> bytes:
    """Return a hash of all inputs of a calibration, so that no modification goes unnoticed."""
    arrays = [reference.points, reference.positions, reference.radii]
    if shrinkage is not None:
        arrays.append(np.asarray(shrinkage.factors))
    layouts = [(array.shape, array.dtype) for array in arrays]
    metrics = reference.metric, shrinkage and shrinkage.metric
    digest = sha256(repr((layouts, metrics, reference.n_neighbors)).encode())
    for array in arrays:
        digest.update(np.ascontiguousarray(array).data)
    return digest.digest()


def _fit_calibration(
    reference: ReferenceEmbedding, shrinkage: Shrinkage | None, cpu: CpuBackend
) -> Calibration:
    distinct = reference.distinct_cells
    finite_cells = np.flatnonzero(np.isfinite(reference.radii[reference.distinct_indices]))
    indices = finite_cells[sample_indices(len(finite_cells), _MAX_LANDMARKS)]
    points = distinct.points[indices]
    if shrinkage is not None:
        points = shrinkage.shrink_points(points).astype(points.dtype)
    k = min(max(reference.n_neighbors, OUTLIER_NEIGHBOR_COUNT), len(distinct.points) - 1)
    query_candidates = prepare_neighbor_query(
        distinct.points, k + 1, cpu, reference.metric, recall=_SEARCH_RECALL
    )
    neighbors = drop_self_neighbors(query_candidates(points, cpu), indices)
    statistics = compute_neighborhood_statistics(neighbors, distinct, reference.n_neighbors, cpu)
    # The jobs are single-threaded, so they run concurrently.
    jobs: list[Callable[[], Any]] = [
        lambda: OutlierModel.fit_landmarks(
            points, neighbors, statistics.relative_radii, distinct.points, indices
        ),
        lambda: build_query_tree(reference.positions.copy()),
        lambda: build_query_tree(statistics.anchors),
    ]
    with limit_blas_threads():
        (model, scores), position_tree, anchor_tree = cpu.map_jobs(lambda job, _: job(), jobs)
    pooled_model = PooledOutlierModel.fit_landmarks(points, neighbors, scores, cpu)
    return Calibration(
        query_candidates,
        indices,
        neighbors,
        statistics,
        anchor_tree,
        position_tree,
        model,
        pooled_model,
    )


def calibrate_reference(
    reference: ReferenceEmbedding, shrinkage: Shrinkage | None, cpu: CpuBackend
) -> Calibration:
    """Return the calibration, from the cache if possible. `shrinkage` is that of the query."""
    key = _compute_cache_key(reference, shrinkage)
    if (calibration := CALIBRATION_CACHE.get(key)) is None:
        CALIBRATION_CACHE.clear()
        calibration = CALIBRATION_CACHE[key] = _fit_calibration(reference, shrinkage, cpu)
    return calibration
