"""Abrupt changes in mean expression within a trend bin, which a polynomial cannot remove."""

from __future__ import annotations

import numpy as np
from scipy.linalg import orth

from ..._lazy import import_lazily

stats = import_lazily("scipy.stats")

_FALSE_POSITIVE_RATE = 0.01
_MAX_SWITCHES = 3
_MAX_CANDIDATES = 100
_N_MEDIAN_ITERATIONS = 3


def _compute_residual_signs(features: np.ndarray, basis: np.ndarray) -> np.ndarray:
    """Return the residuals of a spatial median regression on `basis`, scaled to unit length.

    In them, neither an outlier nor a change in spread looks like a step.
    """
    weights = np.ones(len(features))
    for _ in range(_N_MEDIAN_ITERATIONS):
        weighted_basis = basis.T * weights
        coefficients = np.linalg.solve(weighted_basis @ basis, weighted_basis @ features)
        residuals = features - basis @ coefficients
        norms = np.linalg.norm(residuals, axis=1)
        weights = 1 / np.maximum(norms, 1e-3 * norms.max() + 1e-30)
    return residuals * weights[:, None]


def _find_strongest_step(
    features: np.ndarray, columns: np.ndarray, steps: np.ndarray
) -> int | None:
    """Return the column of `steps` that explains most beyond `columns`, if that exceeds chance."""
    basis = orth(columns, 1e-9)
    df = len(features) - basis.shape[1]

    def compute_residuals(values: np.ndarray) -> np.ndarray:
        return values - basis @ (basis.T @ values)

    residuals = compute_residuals(_compute_residual_signs(features, basis))
    directions = compute_residuals(steps)
    squared_norms = (directions**2).sum(axis=0)
    explained = ((directions.T @ residuals) ** 2).sum(axis=1) / np.maximum(squared_norms, 1e-9)
    # Both Gram matrices have the same trace and norm, so the smaller one is used.
    wide = residuals if len(residuals) < residuals.shape[1] else residuals.T
    gram = wide @ wide.T
    # The moments of the variance along a random direction, which a gamma distribution matches.
    mean = gram.trace() / max(df, 1)
    variance = 2 * ((gram**2).sum() / max(df, 1) - mean**2) / (df + 2)
    if df < 2 or variance <= 0:
        return None
    p_value = stats.gamma.sf(explained.max(), mean**2 / variance, scale=variance / mean)
    return int(explained.argmax()) if p_value * len(explained) < _FALSE_POSITIVE_RATE else None


def add_switch_columns(
    columns: np.ndarray, trend_values: np.ndarray, features: np.ndarray
) -> np.ndarray:
    """Return `columns` with a step function for each clear switch in the mean of `features`.

    All arrays have a row for each cell, and `trend_values` is not constant.
    """
    thresholds = np.unique(trend_values)[1:]
    thresholds = thresholds[:: 1 + len(thresholds) // _MAX_CANDIDATES]
    steps = (trend_values[:, None] >= thresholds).astype(float)
    for _ in range(_MAX_SWITCHES):
        index = _find_strongest_step(features, columns, steps)
        if index is None:
            break
        columns = np.column_stack([columns, steps[:, index]])
    return columns
