"""The record of a representation's coordinates and metric, and their scale."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

_MAX_SUBSAMPLE_SIZE = 1000


class PointSet(NamedTuple):
    """A dense, finite matrix of cells by dimensions, and the metric of distances between rows."""

    points: np.ndarray
    metric: str


def compute_typical_magnitude(points: np.ndarray) -> float:
    """Return the median over nonzero rows of the largest absolute coordinate, or infinity."""
    magnitudes = abs(points[:: 1 + len(points) // _MAX_SUBSAMPLE_SIZE]).max(axis=1)
    return float(np.median(magnitudes[magnitudes > 0])) if magnitudes.any() else np.inf
