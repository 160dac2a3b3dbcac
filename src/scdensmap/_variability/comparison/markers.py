"""The marker table of each comparison in a family."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ..._lazy import import_lazily
from ..design import Family
from ..estimators.markers import MarkerStatistics
from ..status import ConfoundingError
from .arms import MeasuredArm
from .depth import assess_depth_differences
from .inference import Estimate, adjust_p_values, compute_linearized_logs
from .model import FamilyModel

stats = import_lazily("scipy.stats")


def _stack_statistics(arm: MeasuredArm) -> MarkerStatistics:
    units = [unit.marker_statistics for unit in arm.measurements if unit.marker_statistics]
    return MarkerStatistics._make(np.stack(units, axis=1))


def _pool_influence_variances(arms: list[MeasuredArm]) -> np.ndarray:
    """Return each marker's mean influence variance over the units in which it varies."""
    units = MarkerStatistics._make(np.hstack([_stack_statistics(arm) for arm in arms]))
    weights = np.concatenate([arm.unit_sizes for arm in arms])[:, None] * (units.spreads > 0)
    return (weights * units.influence_variances).sum(axis=0) / np.maximum(weights.sum(axis=0), 1)


def _estimate_log_spreads(arm: MeasuredArm, family_influence_variances: np.ndarray) -> Estimate:
    """Return the log spreads of `arm` as units × markers, or NaN for a constant marker.

    A small unit misses the tails, and underestimates its spread and its error together. So the
    influence variance is at least that of the whole family.
    """
    spreads, n_cells = _stack_statistics(arm).spreads, arm.unit_sizes[:, None]
    influence_variances = np.maximum(_pool_influence_variances([arm]), family_influence_variances)
    mean_spreads = np.where(spreads.any(axis=0), spreads.mean(axis=0), np.nan)
    logs, variances = compute_linearized_logs(spreads / mean_spreads, influence_variances / n_cells)
    return Estimate(
        logs + np.log(mean_spreads), variances, np.broadcast_to(n_cells - 1, logs.shape)
    )


def _compare_log_spreads(
    arms: list[MeasuredArm], log_spreads: list[Estimate], *, require_equal_depth: bool
) -> tuple[Estimate, np.ndarray]:
    """Return each arm's log ratios to the other arms, and its log spreads, as arms × markers.

    A marker's model has only the arms in which it varies.
    """
    is_variable = np.array([np.isfinite(estimate.value[0]) for estimate in log_spreads])
    log_ratios = Estimate._make(np.full((3, *is_variable.shape), np.nan))
    arm_means = np.array([estimate.value.mean(axis=0) for estimate in log_spreads])
    patterns, pattern_codes = np.unique(is_variable.T, axis=0, return_inverse=True)
    for code, pattern in enumerate(patterns):
        arm_indices, markers = np.flatnonzero(pattern), np.flatnonzero(pattern_codes == code)
        if len(arm_indices) < 2:
            continue
        try:
            model = FamilyModel([arms[index] for index in arm_indices])
        except ConfoundingError:  # The ratio table reports the confounding.
            continue
        units = Estimate._make(np.hstack([log_spreads[i] for i in arm_indices])[..., markers])
        value, variance, df = model.estimate_contrasts(units)
        has_test = np.isfinite(df)
        if require_equal_depth:
            depth = assess_depth_differences(model)
            variance = variance + depth.added_variances[:, None]
            has_test &= np.array([note is None for note in depth.notes])[:, None]
        block = np.ix_(arm_indices, markers)
        for output, array in zip(log_ratios, (value, variance, df), strict=True):
            output[block] = np.where(has_test, array, np.nan)
        arm_means[block] = model.fit_arm_means(units.value)
    return log_ratios, arm_means


def _build_test_columns(log_ratios: Estimate) -> dict[str, np.ndarray]:
    p_values = log_ratios.compute_p_value()
    absolute_z_scores = stats.norm.isf(np.maximum(p_values, np.finfo(float).tiny) / 2)
    with np.errstate(over="ignore"):
        ci_low, ci_high = np.exp(log_ratios.compute_interval())
    return {
        "score": np.nan_to_num(np.sign(log_ratios.value) * absolute_z_scores),
        "ratio": np.exp(log_ratios.value),
        "ci_low": ci_low,
        "ci_high": ci_high,
        "pval": p_values,
        "pval_adj": adjust_p_values(p_values),
    }


def build_marker_tables(
    family: Family,
    family_arms: list[MeasuredArm],
    marker_names: np.ndarray,
    *,
    require_equal_depth: bool,
) -> list[pd.DataFrame]:
    """Return a table of all markers for each tested arm that has a test, by descending score."""
    arms = [arm for arm in family_arms if arm.get_missing_units_note() is None]
    n_tested = len(set(arms).intersection(family_arms[: family.n_tested]))
    if len(arms) < 2 or not n_tested:
        return []
    family_influence_variances = _pool_influence_variances(arms)
    log_ratios, log_spreads = _compare_log_spreads(
        arms,
        [_estimate_log_spreads(arm, family_influence_variances) for arm in arms],
        require_equal_depth=require_equal_depth,
    )
    means = np.array([_stack_statistics(arm).means.mean(axis=0) for arm in arms])

    tables = []
    for index, arm in enumerate(arms[:n_tested]):
        if np.isnan(log_ratios.value[index]).all():
            continue
        other_log_spreads = np.ma.masked_invalid(np.delete(log_spreads, index, axis=0))
        reference_spreads = np.exp(other_log_spreads.mean(axis=0).filled(-np.inf))
        spreads = np.nan_to_num(np.exp(log_spreads[index]))
        differences = spreads**2 - reference_spreads**2
        table = pd.DataFrame(
            {
                "group": arm.design_arm.group,
                "condition": arm.design_arm.condition,
                "reference": family.reference,
                "gene": marker_names,
                **_build_test_columns(log_ratios.get_slice(index)),
                "share": differences / (differences.sum() or np.nan),
                "spread": spreads,
                "spread_reference": reference_spreads,
                "mean": means[index],
                "mean_reference": np.delete(means, index, axis=0).mean(axis=0),
            }
        )
        tables.append(table.sort_values("score", ascending=False, kind="stable"))
    return tables
