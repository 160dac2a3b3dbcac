"""The test of each gene's CV² against the value that its means predict."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..arms import MeasuredArm
from ..inference import Estimate, moderate_variances
from ..model import FamilyModel
from .mean_trend import GeneEstimates, fit_mean_adjustment
from .pooling import PooledGenes, average_other_rows, scatter_columns


class GeneTests(NamedTuple):
    """Arms × genes, with NaN where undefined. The reference is the other arms that measure it."""

    squared_cvs: np.ndarray
    reference_squared_cvs: np.ndarray
    adjusted_means: np.ndarray
    """The mean of the two CV² times their factors. The offsets enter only the difference."""
    adjusted_differences: Estimate


def _stack_estimates(pooled: PooledGenes, genes: np.ndarray) -> np.ndarray:
    """Return the fields of `GeneEstimates` as rows. They are 0 where a gene is not measurable."""
    expression = pooled.expression
    counting_noise = expression.rms_inverse_size / expression.proportions
    estimates = GeneEstimates(
        squared_cvs=pooled.squared_cvs,
        sampling_variances=pooled.sampling_variances,
        log_means=np.log(expression.proportions),
        inverse_counts=counting_noise,
        noise_squared_cvs=(1 + pooled.noise_factor) * counting_noise,
        technical_squared_cvs=pooled.noise_factor * counting_noise,
        inverse_cell_counts=np.full(len(expression.genes), 1 / pooled.n_cells),
    )
    return scatter_columns(np.array(estimates) * pooled.is_measurable, expression.genes, genes)


def _average_other_arms(estimates: GeneEstimates, is_measurable: np.ndarray) -> GeneEstimates:
    means = GeneEstimates._make(average_other_rows(field, is_measurable) for field in estimates)
    n_others = np.maximum(is_measurable.sum(axis=0) - is_measurable, 1)
    noise_variances = estimates.noise_squared_cvs**2 * estimates.inverse_cell_counts
    noise_variances = np.maximum(average_other_rows(noise_variances, is_measurable), 0)
    return means._replace(
        sampling_variances=means.sampling_variances / n_others,
        noise_squared_cvs=np.sqrt(noise_variances / means.inverse_cell_counts),
        inverse_cell_counts=means.inverse_cell_counts / n_others,
    )


def _estimate_between_samples(
    model: FamilyModel, unit_values: np.ndarray, factors: np.ndarray, is_measurable: np.ndarray
) -> Estimate:
    """Return the contrasts of each arm with the others, whose two terms `factors` multiplies."""
    rest_weights = factors[1] / np.maximum(is_measurable.sum(axis=0) - 1, 1)

    def apply_contrast(rows: np.ndarray, power: int) -> np.ndarray:
        included = is_measurable * rows[: len(is_measurable)]
        others = included.sum(axis=0) - included
        return factors[0] ** power * included + (-rest_weights) ** power * others

    unused = np.array(np.nan)
    return model.estimate_contrasts(Estimate(unit_values, unused, unused), apply_contrast)


def compute_gene_tests(
    arms: list[MeasuredArm], pooled_arms: list[PooledGenes], n_tested: int, genes: np.ndarray
) -> GeneTests:
    """Test `genes` in the first `n_tested` arms.

    Raises `ConfoundingError` if a covariate is confounded with the arms.
    """
    fields = np.stack([_stack_estimates(pooled, genes) for pooled in pooled_arms], axis=1)
    estimates = GeneEstimates._make(fields)
    is_measurable = estimates.inverse_cell_counts > 0
    model = FamilyModel(arms, unit_weights=np.concatenate([arm.unit_sizes for arm in arms]))
    unit_values = np.vstack(
        [scatter_columns(arm.unit_squared_cvs, arm.expression.genes, genes) for arm in pooled_arms]
    )
    unit_values *= is_measurable[model.arm_codes]
    estimates = estimates._replace(squared_cvs=model.fit_arm_means(unit_values))
    references = _average_other_arms(estimates, is_measurable)
    has_test = is_measurable & (is_measurable.sum(axis=0) > 1)
    has_test[n_tested:] = False

    factors, error_factors, adjusted = np.full((3, 2, *has_test.shape), np.nan)
    variances, fit_variances, df = np.full((3, *has_test.shape), np.nan)
    tested_indices = np.flatnonzero(has_test.any(axis=1)).tolist()
    for index in tested_indices:
        mask = has_test[index]
        tested = GeneEstimates._make(field[index, mask] for field in estimates)
        reference = GeneEstimates._make(field[index, mask] for field in references)
        adjustment = fit_mean_adjustment(tested, reference)
        squared_cvs = np.array([tested.squared_cvs, reference.squared_cvs])
        factors[:, index, mask] = adjustment.factors
        error_factors[:, index, mask] = adjustment.error_factors
        adjusted[:, index, mask] = adjustment.factors * (squared_cvs - adjustment.offsets)
        variances[index, mask] = adjustment.sampling_variances
        fit_variances[index, mask] = adjustment.fit_variances
        df[index, mask] = 1 / tested.inverse_cell_counts.clip(reference.inverse_cell_counts) - 1

    if arms[0].has_samples:
        contrasts = _estimate_between_samples(model, unit_values, error_factors, is_measurable)
        for index in tested_indices:
            _, variances[index], df[index] = moderate_variances(
                contrasts.get_slice(index), variances[index], has_test[index]
            )
    return GeneTests(
        np.where(is_measurable, estimates.squared_cvs, np.nan),
        references.squared_cvs,
        (factors * [estimates.squared_cvs, references.squared_cvs]).mean(axis=0),
        Estimate(adjusted[0] - adjusted[1], variances + fit_variances, df),
    )
