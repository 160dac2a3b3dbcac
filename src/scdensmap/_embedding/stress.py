"""Multidimensional scaling of distance ranks, which gives the global arrangement of a map."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache

import numpy as np
from scipy.spatial.distance import pdist

from . import constants

_QUANTILES = np.linspace(0, 1, 17)
_UNIFORM_POINT_COUNT = 100
_PLACEMENT_ITERATIONS = 3
_POINTS_PER_CHUNK = 512
# The leading bits of a float32 distance index a table, with 256 entries for each power of two.
_DISCARDED_BITS = 15
_MAX_COORDINATE = 1e6  # Squared distances must fit in float32.


def _standardize_by_landmarks(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return float32 `points`, with a median distance of 1 from the landmarks to their median."""
    centered = points - np.median(points[landmarks], axis=0)
    scale = np.median(np.linalg.norm(centered[landmarks], axis=1)) or abs(centered).max() or 1
    return np.clip(centered / scale, -_MAX_COORDINATE, _MAX_COORDINATE).astype(np.float32)


def _compute_distances(points: np.ndarray, landmarks: np.ndarray) -> np.ndarray:
    """Return positive Euclidean distances by a matrix product. The scale must be about 1."""
    squares = points @ (-2 * landmarks.T)
    squares += (points**2).sum(axis=1, keepdims=True)
    squares += (landmarks**2).sum(axis=1)
    return np.sqrt(np.maximum(squares, 1e-6, out=squares), out=squares)


def _compute_quantiles(values: np.ndarray) -> np.ndarray:
    """Return the `_QUANTILES` of `values`. One sort is much faster than `np.quantile`."""
    return np.sort(values, axis=None)[(_QUANTILES * (values.size - 1)).astype(int)]


@cache
def _compute_uniform_quantiles(n_axes: int) -> np.ndarray:
    """Return the quantiles of the distances between uniform points in a unit cube."""
    points = np.random.default_rng(0).random((_UNIFORM_POINT_COUNT, n_axes))
    return _compute_quantiles(pdist(points))


def _build_distance_converter(
    distances: np.ndarray, n_axes: int
) -> Callable[[np.ndarray], np.ndarray]:
    """Return the function that maps each quantile of `distances` to that of uniform points."""
    quantiles = _compute_quantiles(distances)
    first_bin, last_bin = quantiles[[0, -1]].view(np.int32) >> _DISCARDED_BITS
    bin_starts = np.arange(first_bin, last_bin + 2, dtype=np.int32) << _DISCARDED_BITS
    table = np.interp(bin_starts.view(np.float32), quantiles, _compute_uniform_quantiles(n_axes))
    table = table.astype(np.float32)
    # `np.interp` would search for each distance, which takes longer than the rest of the scaling.
    return lambda x: table.take((x.view(np.int32) >> _DISCARDED_BITS) - first_bin, mode="clip")


def _majorize_stress(
    positions: np.ndarray, landmark_positions: np.ndarray, target_distances: np.ndarray
) -> np.ndarray:
    """Return `positions` after one SMACOF step toward `target_distances` from the landmarks."""
    ratios = target_distances / _compute_distances(positions, landmark_positions)
    offset_sums = positions * ratios.sum(axis=1, keepdims=True) - ratios @ landmark_positions
    return landmark_positions.mean(axis=0) + offset_sums / len(landmark_positions)


def minimize_stress(points: np.ndarray, landmarks: np.ndarray, initial: np.ndarray) -> np.ndarray:
    """Return positions whose distances to the rows `landmarks` rank as those of `points` do.

    Each distance is replaced by that of the same rank among uniform points, so that no distant
    cluster shrinks the others. `landmarks` may repeat a row, which increases its weight. The
    result is the local minimum that is reached from the positions `initial`.
    """
    n_axes = initial.shape[1]
    points = _standardize_by_landmarks(points, landmarks)
    landmark_points = points[landmarks]
    landmark_distances = _compute_distances(landmark_points, landmark_points)
    convert_distances = _build_distance_converter(landmark_distances, n_axes)
    landmark_targets = convert_distances(landmark_distances)
    landmark_positions = _standardize_by_landmarks(initial, landmarks)[landmarks]
    for _ in range(constants.STRESS_ITERATIONS):
        landmark_positions = _majorize_stress(
            landmark_positions, landmark_positions, landmark_targets
        )

    positions = np.empty((len(points), n_axes), np.float32)
    for start in range(0, len(points), _POINTS_PER_CHUNK):
        chunk = slice(start, start + _POINTS_PER_CHUNK)
        distances = _compute_distances(points[chunk], landmark_points)
        targets = convert_distances(distances)
        positions[chunk] = landmark_positions[distances.argmin(axis=1)]
        for _ in range(_PLACEMENT_ITERATIONS):
            positions[chunk] = _majorize_stress(positions[chunk], landmark_positions, targets)
    return positions
