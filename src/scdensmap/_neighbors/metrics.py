"""The supported metrics, and their conversion to squared Euclidean distances."""

from __future__ import annotations

import numpy as np

from .._kernels.sparse import SquaringRule, square_distance

SQUARED_METRICS = {"cosine": 2.0, "correlation": 2.0, "sqeuclidean": 1.0}
"""The factor that converts each metric to the squared Euclidean distance between the points that
`transform_to_euclidean` returns. The distances of all other metrics have to be squared."""
ANGULAR_METRICS = ("cosine", "correlation")
METRICS = ("euclidean", "sqeuclidean", "cosine", "correlation", "manhattan", "chebyshev")
"""The metrics that `identify_metric` detects, and that exact and approximate search support."""

_MAX_SUBSAMPLE_SIZE = 10_000
# A squared distance below this fraction of the median is rounding error.
_RELATIVE_ZERO_THRESHOLD = 1e-10
_ANGULAR_RELATIVE_ZERO_THRESHOLD = 1e-5


def transform_to_euclidean(points: np.ndarray, metric: str) -> tuple[np.ndarray, str]:
    """Return the points and the metric with which to measure the radii for `metric`.

    Each of `SQUARED_METRICS` becomes "euclidean". Any other metric is returned unchanged.
    """
    if metric == "correlation":
        points = points - points.mean(axis=1, keepdims=True)
    if metric in ANGULAR_METRICS:
        norms = np.linalg.norm(points, axis=1, keepdims=True)
        points = points / np.where(norms > 0, norms, 1)
    return points, "euclidean" if metric in SQUARED_METRICS else metric


def orthogonalize_zero_rows(normalized: np.ndarray) -> np.ndarray:
    """Replace zero rows by a unit vector along a new axis, orthogonal to all other rows.

    A point at the origin would otherwise be a near neighbor of every normalized point.
    """
    is_zero = ~normalized.any(axis=1)
    return np.column_stack([normalized, is_zero]) if is_zero.any() else normalized


def apply_squaring_rule(distances: np.ndarray, rule: SquaringRule) -> np.ndarray:
    """Convert stored `distances` to float64 squared distances."""
    return square_distance.py_func(distances.astype(np.float64), rule)  # type: ignore[attr-defined]


def build_squaring_rule(distances: np.ndarray, metric: str) -> SquaringRule:
    """Return the rule for `metric`, with a zero threshold relative to the median of `distances`."""
    if metric in SQUARED_METRICS:
        rule = SquaringRule(linear=SQUARED_METRICS[metric])
    else:
        rule = SquaringRule(linear=0.0, quadratic=1.0)
    subsample = distances.ravel()[:: 1 + distances.size // _MAX_SUBSAMPLE_SIZE]
    squared = apply_squaring_rule(subsample, rule)
    median = float(np.median(squared[squared > 0])) if squared.any() else 0.0
    if metric in ANGULAR_METRICS:
        return rule._replace(zero_threshold=median * _ANGULAR_RELATIVE_ZERO_THRESHOLD)
    return rule._replace(zero_threshold=median * _RELATIVE_ZERO_THRESHOLD)
