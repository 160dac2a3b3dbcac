"""Outlier detection for query cells, with a threshold that is calibrated on the landmarks."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import cholesky, solve_triangular
from scipy.sparse import csr_array
from scipy.special import ndtri

from .._arrays.selection import sample_indices
from .._backend.cpu import CpuBackend
from .._neighbors.search.duplicates import find_duplicates
from .._neighbors.search.nearest import query_neighbors
from .._neighbors.search.results import Neighbors
from .pooling import MIN_POOLED_CELLS, POOL_NEIGHBOR_COUNT

FALSE_POSITIVE_RATE = 0.01
# Most cells with an extreme pooled score also have an extreme score of their own.
_POOLED_FALSE_POSITIVE_RATE = 0.005
# Pools overlap, so the landmarks' threshold is uncertain. It is raised by this fraction of the
# distance from their median to their 90th percentile.
_POOLED_THRESHOLD_MARGIN = 0.3
_MAX_POOLED_CELLS = 3000
# A batch effect raises this quantile of the pooled scores, and a missing type does not.
_BASELINE_QUANTILE = 0.1
# A noisy cell has a long residual in a typical direction, so only this power of the length counts.
_LENGTH_EXPONENT = 0.2
_MIN_RIDGE_PENALTY = 1e-3
_FOLD_COUNT = 3
# The empirical quantile is used if at least this many landmarks are expected to exceed it.
_MIN_EXCEEDANCE_COUNT = 10
_MAX_TAIL_RANK = 60


def _sum_neighbors(
    neighbors: Neighbors, reference_points: np.ndarray, is_included: np.ndarray | None = None
) -> np.ndarray:
    """Return the sum of the points of each row of `neighbors`, or of those that are included."""
    if is_included is None:
        is_included = np.ones(neighbors.indices.shape, bool)
    indptr = np.append(0, is_included.sum(axis=1).cumsum())
    entries = np.ones(indptr[-1], reference_points.dtype), neighbors.indices[is_included], indptr
    return csr_array(entries, shape=(len(is_included), len(reference_points))) @ reference_points


def _compress_residuals(residuals: np.ndarray, neighbors: Neighbors) -> np.ndarray:
    """Return `residuals` relative to the distance to the neighbors, with compressed lengths."""
    scales = neighbors.squared_distances.mean(axis=1) ** -0.5
    residuals = residuals * scales[:, None].astype(residuals.dtype)
    squared_lengths = np.vecdot(residuals, residuals)[:, None] + 1e-20
    return residuals * squared_lengths ** ((_LENGTH_EXPONENT - 1) / 2)


def _estimate_whitening(residuals: np.ndarray) -> np.ndarray:
    """Return the Cholesky factor of the regularized covariance, with a mean variance of 1."""
    n_cells, n_dims = residuals.shape
    covariance = residuals.T @ residuals
    covariance *= n_dims / np.trace(covariance)
    # The sampling noise of the covariance grows with the number of dimensions per cell.
    covariance[np.diag_indices(n_dims)] += _MIN_RIDGE_PENALTY + n_dims / n_cells
    return cholesky(covariance)


def _compute_direction_scores(residuals: np.ndarray, cholesky_factor: np.ndarray) -> np.ndarray:
    """Return the log squared Mahalanobis length of each row of `residuals`."""
    whitened = solve_triangular(cholesky_factor, residuals.T, trans="T")
    return np.log((whitened**2).sum(axis=0) + 1e-30)


def _cross_fit_direction_scores(
    points: np.ndarray,
    neighbors: Neighbors,
    reference_points: np.ndarray,
    landmark_indices: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Return the landmarks' direction scores, and the Cholesky factor that scores the first fold.

    A landmark does not enter the covariance that scores it, not even as another's neighbor.
    """
    k = neighbors.indices.shape[1]
    sums = _sum_neighbors(neighbors, reference_points)
    residuals = _compress_residuals(points - sums / k, neighbors)
    folds = np.arange(len(points)) % _FOLD_COUNT
    reference_folds = np.full(len(reference_points), -1, np.int8)
    reference_folds[landmark_indices] = folds
    neighbor_folds = reference_folds.take(neighbors.indices)
    scores = np.empty(len(points))
    factors = []
    for fold in range(_FOLD_COUNT):
        rows = np.flatnonzero(folds != fold)
        training_neighbors = neighbors.select_rows(rows)
        is_excluded = neighbor_folds[rows] == fold
        means = sums[rows] - _sum_neighbors(training_neighbors, reference_points, is_excluded)
        means /= np.maximum(k - is_excluded.sum(axis=1, keepdims=True), 1).astype(means.dtype)
        training_residuals = _compress_residuals(points[rows] - means, training_neighbors)
        factors.append(_estimate_whitening(training_residuals))
        scored_rows = slice(fold, None, _FOLD_COUNT)
        scores[scored_rows] = _compute_direction_scores(residuals[scored_rows], factors[-1])
    return scores, factors[0]


def _estimate_threshold(scores: np.ndarray, rate: float) -> float:
    """Return the score that cells exceed with probability `rate`."""
    n_cells = len(scores)
    if rate * n_cells >= _MIN_EXCEEDANCE_COUNT:
        return float(np.quantile(scores, 1 - rate, method="weibull"))
    # The empirical quantile would be too noisy. Fit a line to the upper tail of the normal Q-Q
    # plot instead, excluding the most extreme scores.
    first_rank = 1 + round(rate * n_cells / 2)
    last_rank = min(_MAX_TAIL_RANK, n_cells // 3)
    ranks = np.arange(first_rank, last_rank + 1)
    slope, intercept = np.polyfit(-ndtri(ranks / (n_cells + 1)), np.sort(scores)[-ranks], 1)
    return float(intercept - slope * ndtri(rate))


class _ScoreScale(NamedTuple):
    """The map from statistics, with a row for each and a column per cell, to one score per cell."""

    medians: np.ndarray
    spreads: np.ndarray
    offset: float

    @classmethod
    def fit_landmarks(cls, statistics: np.ndarray) -> _ScoreScale:
        """Return the scale on which the median score of `statistics` is 0."""
        medians, upper_deciles = np.quantile(statistics, [0.5, 0.9], axis=1, keepdims=True)
        scale = cls(medians, upper_deciles - medians + 1e-12, offset=0.0)
        return scale._replace(offset=np.median(scale.compute_scores(statistics)))

    def compute_scores(self, statistics: np.ndarray) -> np.ndarray:
        """Return each cell's largest standardized statistic."""
        return ((statistics - self.medians) / self.spreads).max(axis=0) - self.offset


class OutlierModel(NamedTuple):
    """Scores a cell by its direction from its neighbors' mean, and by its relative radius."""

    cholesky_factor: np.ndarray
    scale: _ScoreScale
    threshold: float
    """The score that a cell of the reference exceeds with probability `FALSE_POSITIVE_RATE`."""

    @classmethod
    def fit_landmarks(
        cls,
        points: np.ndarray,
        neighbors: Neighbors,
        relative_radii: np.ndarray,
        reference_points: np.ndarray,
        landmark_indices: np.ndarray,
    ) -> tuple[OutlierModel, np.ndarray]:
        """Return the model, and the scores of the landmarks."""
        direction_scores, cholesky_factor = _cross_fit_direction_scores(
            points, neighbors, reference_points, landmark_indices
        )
        statistics = np.stack([direction_scores, relative_radii])
        scale = _ScoreScale.fit_landmarks(statistics)
        scores = scale.compute_scores(statistics)
        return cls(cholesky_factor, scale, _estimate_threshold(scores, FALSE_POSITIVE_RATE)), scores

    def compute_scores(
        self,
        points: np.ndarray,
        neighbors: Neighbors,
        relative_radii: np.ndarray,
        reference_points: np.ndarray,
    ) -> np.ndarray:
        """Return the scores of query cells."""
        means = _sum_neighbors(neighbors, reference_points) / neighbors.indices.shape[1]
        residuals = _compress_residuals(points - means, neighbors)
        direction_scores = _compute_direction_scores(residuals, self.cholesky_factor)
        return self.scale.compute_scores(np.stack([direction_scores, relative_radii]))


def _compute_log_distances(neighbors: Neighbors) -> np.ndarray:
    """Return the log squared distance to each cell's nearest neighbor, as one row."""
    return np.log(neighbors.squared_distances[None, :, 0] + 1e-30)


def _average_scores(
    points: np.ndarray, scores: np.ndarray, centers: np.ndarray, cpu: CpuBackend
) -> np.ndarray:
    """Return the mean of `scores` over the nearest `points` to each of `centers`."""
    k = min(POOL_NEIGHBOR_COUNT, len(points))
    return scores[query_neighbors(points, centers, k, cpu).indices].mean(axis=1)


class PooledOutlierModel(NamedTuple):
    """Finds a missing type: its cells are close to each other, and all have somewhat high scores.

    The distance to the reference would single out variable types, so it counts only in these means.
    """

    distance_scale: _ScoreScale
    n_pooled_cells: int
    baseline: float
    threshold: float

    @classmethod
    def fit_landmarks(
        cls, points: np.ndarray, neighbors: Neighbors, scores: np.ndarray, cpu: CpuBackend
    ) -> PooledOutlierModel:
        """Return the model of the landmarks. `scores` are those of `OutlierModel`."""
        log_distances = _compute_log_distances(neighbors)
        scale = _ScoreScale.fit_landmarks(log_distances)
        points = points[:_MAX_POOLED_CELLS]
        means = _average_scores(points, scores + scale.compute_scores(log_distances), points, cpu)
        baseline, median, upper_decile = np.quantile(means, [_BASELINE_QUANTILE, 0.5, 0.9])
        threshold = _estimate_threshold(means, _POOLED_FALSE_POSITIVE_RATE)
        threshold += _POOLED_THRESHOLD_MARGIN * (upper_decile - median)
        return cls(scale, len(points), baseline, threshold)

    def flag_cells(
        self, points: np.ndarray, neighbors: Neighbors, scores: np.ndarray, cpu: CpuBackend
    ) -> np.ndarray:
        """Return a mask of the query cells whose nearest query cells have an extreme mean score."""
        distinct_cells = find_duplicates(points).first_indices
        if len(distinct_cells) < MIN_POOLED_CELLS:
            return np.zeros(len(points), bool)
        scores = scores + self.distance_scale.compute_scores(_compute_log_distances(neighbors))
        # Denser query cells than landmarks would give smaller pools, whose means vary more.
        sampled_cells = distinct_cells[sample_indices(len(distinct_cells), self.n_pooled_cells)]
        is_center = scores > 0
        is_center[sampled_cells] = True
        means = np.zeros(len(points))
        means[is_center] = _average_scores(
            points[sampled_cells], scores[sampled_cells], points[is_center], cpu
        )
        shift = np.quantile(means[sampled_cells], _BASELINE_QUANTILE) - self.baseline
        return (scores > 0) & (means > self.threshold + max(shift, 0))
