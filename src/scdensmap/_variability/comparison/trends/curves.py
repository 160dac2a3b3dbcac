"""The curve of a trend, with a simultaneous band and the position and height of its maximum."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._lazy import import_lazily
from ..arms import MeasuredArm
from ..inference import Estimate
from ..model import build_covariate_columns
from .smoothing import compute_likelihoods, sample_posterior

BSpline = import_lazily("scipy.interpolate:BSpline")

_N_GRID_POINTS = 101
_MAX_KNOTS = 51
_N_QUANTILES_PER_UNIT = 10
_INTERVAL_QUANTILES = (0.025, 0.975)
# Shrinkage biases the curve on a steep flank, where a band of 95% covers in only about 90% of runs.
_BAND_LEVEL = 0.99
# The units share the estimator's bias, which is about 1% at a spread of 0.4 and 2% at 0.8. That
# exceeds the sampling error of thousands of cells, so it is added to the band and the heights.
_MAX_LOG_BIAS = 0.02


class Peak(NamedTuple):
    """The maximum of a curve. Each field is an estimate with the bounds of its 95% interval."""

    position: np.ndarray
    spread: np.ndarray
    ratio: np.ndarray
    """`spread` over the median of the curve."""


class Curve(NamedTuple):
    """A fitted trend."""

    points: np.ndarray
    """As `RatioRow.curve`."""
    peak: Peak


class _Spline(NamedTuple):
    """Values × coefficients. The last two are a straight line, and the others change its slope."""

    unit_rows: np.ndarray
    grid_rows: np.ndarray
    grid: np.ndarray


def _choose_knots(cell_values: np.ndarray, n_knots: int) -> np.ndarray:
    """Return knots between equal and quantile spacing, to resolve sparse and dense regions."""
    distinct_values = np.unique(cell_values)
    fractions = (distinct_values - distinct_values[0]) / np.ptp(distinct_values)
    positions = (fractions + np.linspace(0, 1, len(fractions))) / 2
    return np.interp(np.linspace(0, 1, n_knots), positions, distinct_values)


def _build_spline(arm: MeasuredArm) -> _Spline:
    """Return a cubic spline, or a polyline if the trend has only a few distinct values."""
    levels = (np.arange(_N_QUANTILES_PER_UNIT) + 0.5) / _N_QUANTILES_PER_UNIT
    cell_values = np.array(
        [np.quantile(unit.get_trend_values(), levels, method="nearest") for unit in arm.units]
    )
    unit_values = np.unique([unit.trend_value for unit in arm.units])
    if len(np.unique(cell_values)) <= min(len(unit_values), _MAX_KNOTS):
        degree, grid = 1, np.unique(cell_values)
        breakpoints = grid
    else:
        n_knots = min(len(unit_values), _MAX_KNOTS)
        degree, breakpoints = (3 if n_knots > 3 else 1), _choose_knots(cell_values, n_knots)
        # Beyond the means of the outermost units, the curve would be an extrapolation.
        start, stop = np.clip(unit_values[[0, -1]], breakpoints[0], breakpoints[-1])
        grid = np.linspace(start, stop, _N_GRID_POINTS)
    knots = np.pad(breakpoints, degree, "edge")
    # A spline whose coefficients are linear in these (Greville) abscissae is a straight line.
    abscissae = np.convolve(knots[1:-1], np.ones(degree) / degree, "valid")
    abscissae = (abscissae - abscissae[0]) / np.ptp(abscissae)
    spacings = (abscissae[2:] - abscissae[:-2]) / 2
    kinks = abs(abscissae[:, None] - abscissae[1:-1]) / (2 * spacings)
    line = np.column_stack([np.ones(len(abscissae)), abscissae - 0.5])
    kinks -= line @ np.linalg.lstsq(line, kinks)[0]
    spline = BSpline(knots, np.hstack([kinks, line]), degree)
    # A unit measures the mean of the curve over its cells, which is below a peak inside the unit.
    return _Spline(spline(cell_values).mean(axis=1), spline(grid), grid)


def _cover_steps(estimate: float, draws: np.ndarray, shifts: np.ndarray) -> np.ndarray:
    """Return `estimate` and an interval that covers that of `draws` after each of `shifts`."""
    low, high = np.quantile(draws, _INTERVAL_QUANTILES)
    return np.array(
        [
            estimate,
            min(low + shifts.min() - _MAX_LOG_BIAS, estimate),
            max(high + shifts.max() + _MAX_LOG_BIAS, estimate),
        ]
    )


def _locate_peak(
    grid: np.ndarray, fitted: np.ndarray, draws: np.ndarray, shifts: np.ndarray
) -> Peak:
    """Return the maximum of the log curve `fitted`. `shifts` has a row for each step."""
    index = fitted.argmax()
    indices = np.array([(draws + shift).argmax(axis=1) for shift in shifts])
    lows, highs = np.quantile(indices, _INTERVAL_QUANTILES, axis=1, method="nearest")
    # A maximum at a grid point stands for one anywhere between its neighbors.
    bounds = min(lows.min(), index) - 1, max(highs.max(), index) + 1
    position = grid.take([index, *bounds], mode="clip")
    # The heights are taken at a fixed position, because the maximum of each draw is biased upward.
    heights, baseline = draws[:, index], np.median(fitted)
    log_spread = _cover_steps(fitted[index], heights, shifts[:, index])
    log_ratio = _cover_steps(
        fitted[index] - baseline,
        heights - np.median(draws, axis=1),
        shifts[:, index] - (np.median(fitted + shifts, axis=1) - baseline),
    )
    return Peak(position, np.exp(log_spread), np.exp(log_ratio))


def fit_curve(arm: MeasuredArm, log_lengths: Estimate) -> Curve:
    """Fit `log_lengths` (units × steps). The band and intervals cover the shape of each step."""
    spline = _build_spline(arm)
    n_terms = spline.unit_rows.shape[1]
    covariates = build_covariate_columns(arm.units, np.ones((len(arm.units), 1)))
    predictors = np.hstack([spline.unit_rows, covariates * np.sqrt(len(arm.units))])
    mean_level = log_lengths.value[:, 0].mean()
    trend_values = np.array([unit.trend_value for unit in arm.units])
    _, sample_codes = np.unique([unit.sample for unit in arm.units], return_inverse=True)
    likelihoods = compute_likelihoods(
        np.hstack([predictors, log_lengths.value - mean_level]),
        log_lengths.variance[:, 0],
        (trend_values - trend_values.min()) / np.ptp(trend_values),
        sample_codes if arm.has_samples else None,
    )
    posterior = sample_posterior(likelihoods, predictors.shape[1], n_terms - 2)
    draws = mean_level + posterior.draws[:, :n_terms] @ spline.grid_rows.T
    step_curves = mean_level + (spline.grid_rows @ posterior.means[:n_terms]).T
    fitted = step_curves[0]
    # A step that moves the whole curve alike explains none of its shape.
    shifts = step_curves - fitted
    shifts -= np.median(shifts, axis=1, keepdims=True)

    standard_errors = draws.std(axis=0)
    largest_errors = (abs(draws - fitted) / standard_errors).max(axis=1)
    half_widths = np.quantile(largest_errors, _BAND_LEVEL) * standard_errors + _MAX_LOG_BIAS
    band = fitted + shifts.min(axis=0) - half_widths, fitted + shifts.max(axis=0) + half_widths
    return Curve(
        np.column_stack([spline.grid, *np.exp([fitted, *band])]),
        _locate_peak(spline.grid, fitted, draws, shifts),
    )
