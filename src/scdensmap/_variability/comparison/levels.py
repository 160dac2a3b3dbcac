"""The log lengths of a family's units, with a column for each arm that is tested.

All functions keep a leading axis of gene sets, if the levels have one.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import exprel

from ..estimators.units import ArmLevels
from .arms import MeasuredArm
from .inference import Estimate, compute_linearized_logs

# A biological variance counts as present if it is this many standard errors above 0.
_MIN_VARIANCE_Z_SCORE = 3


class PartnerStatus(NamedTuple):
    """Whether an arm can be compared by one measure, for each of its partners."""

    has_genes: np.ndarray
    has_spread: np.ndarray


def assess_partners(levels: ArmLevels, measure_index: int) -> PartnerStatus:
    """Return for each partner whether `levels` has a value that stands out from the noise."""
    totals = levels.squared_lengths[..., 0, measure_index, :, :].sum(axis=-2)
    has_genes = np.isfinite(totals)
    if levels.diagnostics is None:  # Lengths that include noise are always positive.
        return PartnerStatus(has_genes, has_genes)
    standard_errors = np.sqrt(levels.sampling_variances[..., measure_index, :, :].sum(axis=-2))
    return PartnerStatus(has_genes, totals > _MIN_VARIANCE_Z_SCORE * standard_errors)


def compute_log_lengths(arm: MeasuredArm, levels: ArmLevels, measure_index: int) -> Estimate:
    """Return steps × units × partners, for `levels` that have spread with every partner."""
    squares = levels.squared_lengths[..., measure_index, :, :]
    variances = levels.sampling_variances[..., None, measure_index, :, :]
    # Balancing can remove all of the spread. It is then held at its standard error.
    means = squares.mean(axis=-2, keepdims=True)
    standard_errors = np.sqrt(variances.sum(axis=-2, keepdims=True)) / len(arm.units)
    bounded_means = np.maximum(means, standard_errors)
    logs, log_variances = compute_linearized_logs(
        squares + bounded_means - means,
        variances * (bounded_means / bounded_means[..., :1, :, :]) ** 2,
    )
    n_blocks = [unit.n_error_blocks or unit.n_cells for unit in arm.measurements]
    n_errors = np.minimum(arm.unit_sizes, n_blocks)
    return Estimate(logs / 2, log_variances / 4, np.broadcast_to(n_errors[:, None] - 1, logs.shape))


def _bound_by_pooled_variances(
    arms: list[MeasuredArm], log_lengths: list[Estimate], is_paired: np.ndarray
) -> list[Estimate]:
    """Return `log_lengths` with the variance of each pair at least that of Student's test.

    Each arm is one unit. A few extreme cells can cause most of the sampling variance. A small arm
    often has none of them, and then has both a low spread and a low variance. Under the null
    hypothesis, the larger arm shows what it lacks. For equal sizes, the bound changes nothing.
    """
    values, variances, _ = (
        np.concatenate(arrays, axis=-1) for arrays in zip(*log_lengths, strict=True)
    )
    own_indices, partner_indices = np.nonzero(is_paired)
    reverse_pairs = np.lexsort([own_indices, partner_indices])
    sizes = np.array([arm.unit_sizes.sum() for arm in arms])
    size_ratios = np.maximum(sizes[partner_indices] / sizes[own_indices], 1)
    partner_variances = variances[..., reverse_pairs]
    # The error of counting does not grow with the spread, so it is less in the log of a higher one.
    # An arm below `_MIN_VARIANCE_Z_SCORE` is not tested, so that applies only above this threshold.
    thresholds = np.maximum(_MIN_VARIANCE_Z_SCORE * 2 * np.sqrt(partner_variances * size_ratios), 1)
    discounts = np.minimum(thresholds * np.exp(2 * (values[..., reverse_pairs] - values)), 1)
    pooled = variances / size_ratios + partner_variances * (size_ratios - 1) * discounts
    # A value that is high by chance gets too small an error from the log. Near the threshold, where
    # counting dominates the error, the test is therefore that of the difference of the variances.
    noise_fractions = np.minimum((2 * _MIN_VARIANCE_Z_SCORE) ** 2 * variances, 1)
    slope_ratios = exprel(np.minimum(2 * (values[..., reverse_pairs] - values), 0))
    linear = variances * (1 + noise_fractions * (slope_ratios**-2 - 1))
    bounded = np.split(np.maximum(linear, pooled), is_paired.sum(axis=1).cumsum()[:-1], axis=-1)
    return [own._replace(variance=part) for own, part in zip(log_lengths, bounded, strict=True)]


def build_family_columns(
    arms: list[MeasuredArm], levels: list[ArmLevels], is_paired: np.ndarray, measure_index: int
) -> Estimate:
    """Return steps × all units × tested arms. `levels` has a partner for each of `arms`.

    In the column of a tested arm, another arm has its value in their pair. The tested arm has its
    mean over those pairs, so that its contrast with the rest is the mean of the pairs' contrasts.
    """
    all_partners = [np.flatnonzero(is_partner) for is_partner in is_paired]
    log_lengths = [
        compute_log_lengths(arm, arm_levels.select_partners(partners), measure_index)
        for arm, arm_levels, partners in zip(arms, levels, all_partners, strict=True)
    ]
    if levels[0].diagnostics is not None and all(len(arm.units) == 1 for arm in arms):
        log_lengths = _bound_by_pooled_variances(arms, log_lengths, is_paired)
    blocks = []
    for arm_levels, partners, paired in zip(levels, all_partners, log_lengths, strict=True):
        correlation = arm_levels.error_correlations[..., measure_index, None, None]
        correlated_variances = np.sqrt(paired.variance).mean(axis=-1) ** 2
        independent_variances = paired.variance.mean(axis=-1) / len(partners)
        means = Estimate(
            paired.value.mean(axis=-1),
            correlation * correlated_variances + (1 - correlation) * independent_variances,
            paired.df[..., 0],
        )
        block = Estimate._make(np.repeat(mean[..., None], len(arms), axis=-1) for mean in means)
        for columns, values in zip(block, paired, strict=True):
            columns[..., partners] = values
        blocks.append(block)
    return Estimate._make(np.concatenate(arrays, axis=-2) for arrays in zip(*blocks, strict=True))
