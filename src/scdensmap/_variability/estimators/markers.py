"""The spread of each marker in one unit, for data without counts such as cytometry.

The spread is Gini's mean difference, scaled to equal the standard deviation of a normal
distribution. Unlike a sample's standard deviation, it is unbiased for any number of cells, and the
heavy tails of real markers do not dominate it.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .basis import NuisanceBasis

_NORMAL_SCALE = np.sqrt(np.pi) / 2
# Below this fraction of the largest value, a spread is the rounding error of a constant marker.
_MIN_RELATIVE_SPREAD = 1e-10


class MarkerStatistics(NamedTuple):
    """Each array has an element for each marker, or is units × markers once stacked."""

    means: np.ndarray
    spreads: np.ndarray
    """0 for a constant marker."""
    influence_variances: np.ndarray
    """The sampling variance of the log spread, times the number of cells."""


def _compute_mean_differences(values: np.ndarray) -> np.ndarray:
    """Return each cell's mean absolute difference from the others, with each column sorted."""
    n_cells = len(values)
    ordered = np.sort(values, axis=0)
    cumulative = np.cumsum(ordered, axis=0)
    rank_weights = 2 * np.arange(1, n_cells + 1)[:, None] - n_cells
    return (rank_weights * ordered + cumulative[-1] - 2 * cumulative) / (n_cells - 1)


def estimate_marker_statistics(values: np.ndarray, basis: NuisanceBasis) -> MarkerStatistics:
    """Return the statistics of `values` (cells × markers) around their fit to `basis`."""
    values = values.astype(np.float64)
    residuals = basis.compute_residuals(values)[basis.has_residual] * np.sqrt(1 - 1 / len(values))
    differences = _compute_mean_differences(residuals)
    mean_differences = differences.mean(axis=0)
    is_variable = mean_differences > _MIN_RELATIVE_SPREAD * abs(values).max(axis=0)
    relative_differences = differences / np.where(is_variable, mean_differences, np.inf)
    return MarkerStatistics(
        means=values.mean(axis=0),
        spreads=is_variable * _NORMAL_SCALE * mean_differences,
        influence_variances=4 * relative_differences.var(axis=0, ddof=1),
    )
