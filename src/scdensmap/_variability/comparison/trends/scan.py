"""The tests of a trend: its slope, and a scan over windows of several widths for any change."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._lazy import import_lazily
from ...status import ConfoundedCovariate, ConfoundingError, UnequalDepth
from ..arms import MeasuredArm
from ..contrasts import ContrastTest, compute_contrast_tests
from ..inference import Estimate, combine_p_values
from ..model import FamilyModel, TrendDesign

stats = import_lazily("scipy.stats")

# Each scale of the scan has this many triangular windows, which overlap by half.
_WINDOW_COUNTS = (3, 5, 9, 17, 33)
# In narrower windows, depth differs by chance too often for that to invalidate the whole curve.
_MAX_WINDOW_COUNT_FOR_DEPTH = 9


class ChangeTest(NamedTuple):
    """The test of a constant spread against any other curve."""

    p_value: float
    is_confounded: bool
    """Whether depth or a covariate could explain the shape of the curve."""


def _count_units_per_sample(arm: MeasuredArm) -> tuple[np.ndarray, np.ndarray]:
    """Return each unit's sample code, and each sample's number of units."""
    _, sample_codes = np.unique([unit.sample for unit in arm.units], return_inverse=True)
    return sample_codes, np.bincount(sample_codes)


def compute_slope_test(
    arm: MeasuredArm, log_lengths: Estimate, predictor: np.ndarray, *, require_equal_depth: bool
) -> ContrastTest:
    """Test the slope of `log_lengths` (units × steps) on `predictor`.

    The ratio is that between the largest and the smallest value of `predictor`. If most samples
    have several units, the slope is within samples.
    """
    sample_codes, units_per_sample = _count_units_per_sample(arm)
    if np.median(units_per_sample) > 1:
        sample_means = np.bincount(sample_codes, predictor) / units_per_sample
        centered = predictor - sample_means[sample_codes]
    else:
        centered = predictor - predictor.mean()
    scale = centered.std()
    if not scale:
        return ContrastTest()
    predictors = np.column_stack([np.ones(len(centered)), centered / scale])
    contrasts = np.array([[0, np.ptp(predictor) / scale]])
    try:
        model = FamilyModel([arm], TrendDesign(predictors, contrasts))
    except ConfoundingError as error:
        return ContrastTest(failure_note=error.covariate)
    (test,) = compute_contrast_tests(
        model, model.estimate_contrasts(log_lengths), require_equal_depth=require_equal_depth
    )
    return test


def compute_change_test(
    arm: MeasuredArm, log_lengths: Estimate, slope_test: ContrastTest, *, require_equal_depth: bool
) -> ChangeTest:
    """Combine `slope_test` with the test of each window against the rest of the trend.

    The slope and each scale have equal weight. The windows are spaced by rank, so that those of one
    scale hold equally many units.
    """
    trend_values = np.array([unit.trend_value for unit in arm.units])
    ranks = stats.rankdata(trend_values)
    positions = (ranks - ranks.min()) / np.ptp(ranks)
    # A window must be supported by most samples, or by several if each has a single unit.
    resolution = np.median(_count_units_per_sample(arm)[1])
    if resolution <= 1:
        resolution = len(trend_values) / 2
    resolution = min(resolution, len(np.unique(trend_values)))

    p_values, is_confounded = [slope_test.p_value], False
    window_counts = np.unique(np.minimum(_WINDOW_COUNTS, int(resolution)))
    for window_count in window_counts[window_counts > 2]:  # Two windows are a slope.
        distances = abs(positions * (window_count - 1) - np.arange(window_count)[:, None])
        tests = [
            compute_slope_test(arm, log_lengths, window, require_equal_depth=require_equal_depth)
            for window in np.maximum(1 - distances, 0)
        ]
        if window_count <= _MAX_WINDOW_COUNT_FOR_DEPTH:
            is_confounded |= any(
                isinstance(test.failure_note, UnequalDepth | ConfoundedCovariate) for test in tests
            )
        p_values.append(combine_p_values([test.p_value for test in tests]))
    return ChangeTest(combine_p_values(p_values), is_confounded)
