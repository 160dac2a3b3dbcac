"""Tests of a model's contrasts, with intervals that cover what confounders could explain."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..status import Confounder, Note, UndefinedStandardError
from .depth import assess_depth_differences
from .inference import Estimate
from .model import FamilyModel

# A confounder is reported if balancing it moves the log ratio by this many standard errors.
_MIN_REPORTED_SHIFT = 0.5


class ContrastTest(NamedTuple):
    """The test of one contrast. The numbers are NaN if there is no test."""

    ratio: float = np.nan
    ci_low: float = np.nan
    ci_high: float = np.nan
    p_value: float = np.nan
    limiting_factor: Confounder | None = None
    failure_note: Note | None = None
    """Why there is no test, or None if there is one."""


def _find_limiting_factors(log_ratios: Estimate) -> list[Confounder | None]:
    # The last step only mirrors the one before it.
    shifts = abs(np.diff(log_ratios.value))[:, : len(Confounder)]
    min_shifts = _MIN_REPORTED_SHIFT * np.sqrt(log_ratios.variance[:, :1])
    factors = None, *Confounder
    return [factors[index] for index in np.hstack([min_shifts, shifts]).argmax(axis=1)]


def combine_step_p_values(log_ratios: Estimate) -> np.ndarray:
    """Return each row's largest p-value over the steps (columns), or 1 if their signs differ."""
    changes_sign = log_ratios.value.min(axis=1) * log_ratios.value.max(axis=1) < 0
    return np.where(changes_sign, 1, log_ratios.compute_p_value().max(axis=1))


def compute_contrast_tests(
    model: FamilyModel, log_ratios: Estimate, *, require_equal_depth: bool
) -> list[ContrastTest]:
    """Return the test of each contrast of `model`, given its `log_ratios` as contrasts × steps.

    The ratio is that of step 0. The interval covers those of all steps, and the p-value is the
    smallest level at which it excludes 1.
    """
    depth_notes: list[Note | None] = [None] * len(log_ratios.value)
    if require_equal_depth:
        assessment = assess_depth_differences(model)
        # The degrees of freedom are unchanged, so that added variance cannot narrow an interval.
        variance = log_ratios.variance + assessment.added_variances[:, None]
        log_ratios, depth_notes = log_ratios._replace(variance=variance), assessment.notes
    with np.errstate(over="ignore"):
        ratios = np.exp(log_ratios.value[:, 0])
        lower_bounds, upper_bounds = np.exp(log_ratios.compute_interval())
    values = ratios, lower_bounds.min(axis=1), upper_bounds.max(axis=1)
    tests = []
    for test_values, factor, df, depth_note in zip(
        np.column_stack([*values, combine_step_p_values(log_ratios)]).tolist(),
        _find_limiting_factors(log_ratios),
        log_ratios.df[:, 0],
        depth_notes,
        strict=True,
    ):
        note = UndefinedStandardError() if np.isnan(df) else depth_note
        tests.append(
            ContrastTest(failure_note=note)
            if note
            else ContrastTest._make([*test_values, factor, None])
        )
    return tests
