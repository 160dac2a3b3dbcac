"""The ratios in neighborhoods, and their combination into a ratio and a test for each cell.

A cell's log ratio is a weighted mean over its neighborhoods. So is each sample's term of its error,
which gives a cluster-robust variance however the neighborhoods overlap.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csc_array, csr_array

from ..._arrays.sparse import repeat_per_entry
from ..comparison.arms import MeasuredArm
from ..comparison.contrasts import combine_step_p_values
from ..comparison.inference import Estimate, moderate_variances
from ..comparison.levels import assess_partners, compute_log_lengths
from ..comparison.model import FamilyModel
from ..design import Arm, Family
from ..estimators.units import DISPERSION_INDEX, ArmResult
from ..status import ConfoundingError

# A cell is tested only if neighborhoods with a ratio have this fraction of its weight.
_MIN_TESTED_WEIGHT = 0.5
# A smoothed step has half of its height at its edge, and a narrow region has somewhat more.
_MIN_PEAK_FRACTION = 0.6
_CELLS_PER_CHUNK = 2**14


class _NeighborhoodEstimate(NamedTuple):
    """The log ratio of one neighborhood in each step, and its error in step 0."""

    log_ratios: np.ndarray
    sample_terms: dict[str, float]
    df: float
    sampling_variance: float
    """The variance that the sampling of cells alone would give."""


class CellTests(NamedTuple):
    """One comparison of two conditions. Both arrays are NaN for a cell without a test."""

    ratios: np.ndarray
    p_values: np.ndarray


def _estimate_log_ratio(
    family: Family, results: Mapping[Arm, ArmResult]
) -> _NeighborhoodEstimate | None:
    """Return the estimate for a pair of arms, or None if one has too few samples or no spread."""
    arms = [
        MeasuredArm.from_result(arm, results[arm], has_samples=True).select_sets(0)
        for arm in family.arms
    ]
    arm_estimates = []
    for arm, partner in zip(arms, family.arms[::-1], strict=True):
        levels = arm.get_levels([partner])
        if levels is None or arm.get_missing_units_note():
            return None
        if not assess_partners(levels, DISPERSION_INDEX).has_spread.all():
            return None
        arm_estimates.append(compute_log_lengths(arm, levels, DISPERSION_INDEX))
    units = Estimate._make(np.hstack(parts)[..., 0].T for parts in zip(*arm_estimates, strict=True))
    model = FamilyModel(arms)
    estimate = model.estimate_contrasts(units)
    if np.isnan(estimate.df[0, 0]):
        return None
    sample_terms = model.compute_sample_terms(units.value)[:, 0, 0]
    return _NeighborhoodEstimate(
        estimate.value[0],
        dict(zip(model.sample_names, sample_terms, strict=True)),
        estimate.df[0, 0],
        sum(arm.variance[0].mean() / arm.variance[0].size for arm in arm_estimates),
    )


def _compute_cell_variances(weights: csr_array, sample_terms: np.ndarray) -> np.ndarray:
    """Return the sum over samples of each cell's squared term, without a cells × samples array."""
    starts = range(0, weights.shape[0], _CELLS_PER_CHUNK)
    chunks = (weights[start : start + _CELLS_PER_CHUNK] @ sample_terms for start in starts)
    return np.concatenate([(terms**2).sum(axis=1) for terms in chunks])


def _combine_estimates(weights: csr_array, estimates: list[_NeighborhoodEstimate]) -> Estimate:
    """Return cells × steps, with a moderated variance. Each row of `weights` sums to 1."""
    sample_terms = pd.DataFrame([item.sample_terms for item in estimates]).fillna(0).to_numpy()
    log_ratios = weights @ np.array([item.log_ratios for item in estimates])
    df = weights @ np.array([item.df for item in estimates])
    variances = _compute_cell_variances(weights, sample_terms)

    # The expected variance is that of the samples' effects on all cells, plus a local part that is
    # proportional to the sampling variance.
    global_variance = (sample_terms.mean(axis=0) ** 2).sum()
    local_variances = weights @ np.array([item.sampling_variance for item in estimates])
    local_variances *= max(variances.mean() - global_variance, 1e-12) / local_variances.mean()
    moderated = moderate_variances(
        Estimate(log_ratios[:, 0], variances, df),
        global_variance + local_variances,
        np.ones(len(df), bool),
    )
    # A sample's effect recurs in every cell, so more cells add no degrees of freedom to that part
    # of the variance (Satterthwaite).
    sample_fractions = np.maximum(1 - local_variances / moderated.variance, 1e-6)
    total_df = np.minimum(moderated.df, df / sample_fractions**2)
    return Estimate(log_ratios, moderated.variance[:, None], total_df[:, None])


def _flag_flank_cells(weights: csr_array, log_ratios: np.ndarray) -> np.ndarray:
    """Return a mask of the cells that share a neighborhood with a much stronger change.

    A change also shows, more weakly, in the neighborhoods that only overlap its region.
    """
    is_flank = np.zeros(len(log_ratios), bool)
    for effects in (log_ratios, -log_ratios):
        neighborhood_peaks = np.zeros(weights.shape[1])
        np.maximum.at(neighborhood_peaks, weights.indices, repeat_per_entry(effects, weights))
        peaks = np.maximum.reduceat(neighborhood_peaks[weights.indices], weights.indptr[:-1])
        is_flank |= (effects > 0) & (effects < _MIN_PEAK_FRACTION * peaks)
    return is_flank


def compute_cell_tests(
    weights: csc_array, families: Sequence[Family], results: Mapping[Arm, ArmResult]
) -> CellTests:
    """Return the tests of the cells, given the family of each neighborhood (column of `weights`).

    Raises `ConfoundingError` if a covariate is confounded and no neighborhood has a ratio.
    """
    estimates, confounding_error = {}, None
    for index, family in enumerate(families):
        try:
            estimate = _estimate_log_ratio(family, results)
        except ConfoundingError as error:
            estimate, confounding_error = None, error
        if estimate is not None:
            estimates[index] = estimate
    if confounding_error and not estimates:
        raise confounding_error

    tests = CellTests(*np.full((2, weights.shape[0]), np.nan))
    tested_weights = weights[:, list(estimates)].tocsr()
    totals = tested_weights.sum(axis=1)
    cells = np.flatnonzero(totals > _MIN_TESTED_WEIGHT * weights.sum(axis=1))
    if len(cells):
        cell_weights = (tested_weights[cells] / totals[cells, None]).tocsr()
        steps = _combine_estimates(cell_weights, list(estimates.values()))
        is_flank = _flag_flank_cells(cell_weights, steps.value[:, 0])
        tests.ratios[cells] = np.exp(steps.value[:, 0])
        tests.p_values[cells] = np.where(is_flank, 1, combine_step_p_values(steps))
    return tests
