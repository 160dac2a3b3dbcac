"""The row of the ratio table for one arm along a trend."""

from __future__ import annotations

from typing import Any

import numpy as np
from scipy.ndimage import uniform_filter1d

from ...design import Family
from ...status import ConfoundedCurve, ConstantTrend, Note
from ..arms import MeasuredArm
from ..contrasts import ContrastTest
from ..inference import Estimate
from ..levels import assess_partners, compute_log_lengths
from ..rows import (
    RatioRow,
    build_exclusion_note,
    build_key_columns,
    build_summary_columns,
    build_test_columns,
    summarize_arm,
)
from .curves import Curve, Peak, fit_curve
from .scan import compute_change_test, compute_slope_test

_N_UNITS_PER_VARIANCE = 9
_INTERVAL_SUFFIXES = ("", "_ci_low", "_ci_high")


def _find_exclusion_note(
    arm: MeasuredArm, trend_values: np.ndarray, measure_index: int
) -> Note | None:
    """Return why `arm` has no trend, or None if it can be fitted."""
    note = arm.get_missing_units_note()
    if note is None and arm.levels is not None:
        note = build_exclusion_note(arm, assess_partners(arm.levels, measure_index), measure_index)
    # The tolerance is needed because means of equal numbers can differ by rounding.
    if note is None and np.ptp(trend_values) <= 1e-9 * abs(trend_values).max():
        return ConstantTrend(arm.design_arm.name)
    return note


def _bound_variances(arm: MeasuredArm, log_lengths: Estimate, trend_values: np.ndarray) -> Estimate:
    """Return `log_lengths` with each variance at least that of the adjacent units.

    A bin has few jackknife blocks, and a spread that is low by chance also gets a low variance. A
    narrow window or a flexible curve would take such a bin for a change.
    """
    order, unit_sizes = np.argsort(trend_values, kind="stable"), arm.unit_sizes[:, None]
    local_means = np.empty_like(log_lengths.variance)
    local_means[order] = uniform_filter1d(
        (log_lengths.variance * unit_sizes)[order], _N_UNITS_PER_VARIANCE, axis=0
    )
    variances = np.maximum(log_lengths.variance, local_means / unit_sizes)
    return log_lengths._replace(variance=variances)


def _build_peak_columns(curve: Curve | None) -> dict[str, float]:
    peak = Peak._make(np.full((3, 3), np.nan)) if curve is None else curve.peak
    return {
        f"peak_{name}{suffix}": value
        for name, values in peak._asdict().items()
        for suffix, value in zip(_INTERVAL_SUFFIXES, values, strict=True)
    }


def _build_slope_columns(
    arm: MeasuredArm, test: ContrastTest, trend_values: np.ndarray
) -> dict[str, Any]:
    """Return the ratio of `test` over the range of `trend_values`, and per increase of 1."""
    start, end = np.nan, np.nan
    if test.failure_note is None:
        start, end = trend_values.min(), trend_values.max()
    with np.errstate(over="ignore"):  # An increase of 1 can be far beyond the range.
        ratio, low, high = np.power([test.ratio, test.ci_low, test.ci_high], 1 / (end - start))
    return {
        "trend_start": start,
        "trend_end": end,
        "range_ratio": test.ratio,
        "range_ratio_ci_low": test.ci_low,
        "range_ratio_ci_high": test.ci_high,
        **build_test_columns(arm, test._replace(ratio=ratio, ci_low=low, ci_high=high)),
    }


def fit_trend(
    family: Family, arm: MeasuredArm, measure_index: int, *, require_equal_depth: bool
) -> RatioRow:
    """Return the row of a trend, for the levels of `arm` in one gene set."""
    trend_values = np.array([unit.trend_value for unit in arm.units])
    test = ContrastTest(failure_note=_find_exclusion_note(arm, trend_values, measure_index))
    notes: list[Note] = []
    curve, overall_p_value = None, np.nan
    if test.failure_note is None:
        assert arm.levels is not None
        by_partner = compute_log_lengths(arm, arm.levels, measure_index)
        log_lengths = Estimate._make(array[..., 0].T for array in by_partner)
        test = compute_slope_test(
            arm, log_lengths, trend_values, require_equal_depth=require_equal_depth
        )
    if test.failure_note is not None:
        notes.append(test.failure_note)
    else:
        log_lengths = _bound_variances(arm, log_lengths, trend_values)
        change = compute_change_test(
            arm, log_lengths, test, require_equal_depth=require_equal_depth
        )
        if change.is_confounded:
            notes.append(ConfoundedCurve())
        else:
            curve, overall_p_value = fit_curve(arm, log_lengths), change.p_value
    summaries = summarize_arm(arm, arm.levels, (1,), measure_index)
    columns = {
        **build_key_columns(arm, family.reference, measure_index),
        **_build_slope_columns(arm, test, trend_values),
        "pval_overall": overall_p_value,
        **_build_peak_columns(curve),
        **build_summary_columns(summaries, 1, len(arm.sample_names)),
    }
    points = None if curve is None else curve.points
    return RatioRow(columns, notes + arm.omission_notes, curve=points)
