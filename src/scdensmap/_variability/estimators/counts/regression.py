"""The biological CV² of a unit, from a regression of its genes' CV² on 1 / mean count.

Technical noise beyond counting, such as UMI errors, adds φ / mean count to a gene's CV². The
intercept of the regression is free of it. An intercept is a weighted sum over genes, and both arms
of a pair use the same weights. Whatever is particular to a gene therefore cancels in their ratio.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .gene_sets import GeneSets
from .moments import TILT, UnitMoments
from .profiles import GeneProfile

MIN_GENES = 5
# A gene's CV² is estimated with a standard error proportional to 1 / mean count + this value.
_TYPICAL_SQUARED_CV = 0.5
# Two arms' mean counts are taken to differ by the variance that exceeds this multiple of chance.
_CHANCE_VARIANCE_FACTOR = 2


class GeneStatistics(NamedTuple):
    """What one arm of each pair contributes to the weights, as pairs × genes."""

    inclusion_weights: np.ndarray
    inverse_counts: np.ndarray
    noise_scales: np.ndarray
    relative_variances: np.ndarray
    """The sampling variance of the mean count, over its square."""

    @classmethod
    def from_profile(
        cls, profile: GeneProfile, noise_scales: np.ndarray, n_cells: int
    ) -> GeneStatistics:
        """Return the statistics of one arm of `n_cells` cells, as vectors."""
        relative_variances = (profile.inverse_counts + _TYPICAL_SQUARED_CV) / n_cells
        return cls(
            profile.inclusion_weights, profile.inverse_counts, noise_scales, relative_variances
        )


class GeneWeights(NamedTuple):
    """Pairs × genes."""

    precisions: np.ndarray
    intercepts: np.ndarray
    """Weights whose sum with either arm's noise scales is about 0."""


class LevelFit(NamedTuple):
    """Estimates as units × pairs, and their block errors as blocks × units × pairs."""

    squared_cvs: np.ndarray
    squared_cv_errors: np.ndarray
    noise_factors: np.ndarray
    """φ."""
    noise_factor_errors: np.ndarray


def compute_precisions(inclusion_weights: np.ndarray, inverse_counts: np.ndarray) -> np.ndarray:
    """Return weights proportional to the inverse sampling variance of each gene's CV²."""
    return inclusion_weights / (inverse_counts + _TYPICAL_SQUARED_CV) ** 2


def _sum_genes(terms: np.ndarray) -> np.ndarray:
    return terms.sum(axis=1, keepdims=True) + np.float32(1e-12)


def _orthogonalize_differences(
    precisions: np.ndarray, means: np.ndarray, differences: np.ndarray
) -> np.ndarray:
    weighted_means = precisions * means
    slopes = _sum_genes(weighted_means * differences) / _sum_genes(weighted_means * means)
    return differences - means * slopes


def compute_pair_weights(left: GeneStatistics, right: GeneStatistics) -> GeneWeights:
    """Return the weights of the genes that both arms of each pair express.

    A chance deviation of a gene's mean is correlated with the error of its CV², so weights that
    followed it would add bias. As far as chance explains the difference between the arms' means,
    both are therefore replaced by their precision-weighted mean, in which a small arm counts less.
    """
    inclusion_weights = np.minimum(left.inclusion_weights, right.inclusion_weights)
    precisions = compute_precisions(
        inclusion_weights, (left.inverse_counts + right.inverse_counts) / 2
    )
    left_total = _sum_genes(precisions * left.noise_scales)
    right_total = _sum_genes(precisions * right.noise_scales)
    left_scales, right_scales = left.noise_scales / left_total, right.noise_scales / right_total
    means, differences = (left_scales + right_scales) / 2, left_scales - right_scales
    weighted_squares = precisions * means**2
    left_variance = _sum_genes(weighted_squares * left.relative_variances)
    right_variance = _sum_genes(weighted_squares * right.relative_variances)
    sampling_variance = left_variance + right_variance
    observed_variance = _sum_genes(
        precisions * _orthogonalize_differences(precisions, means, differences) ** 2
    )
    chance_fractions = np.minimum(
        _CHANCE_VARIANCE_FACTOR * sampling_variance / observed_variance, 1
    )

    # Each arm's means move this far toward the other's, at its own depth.
    left_shifts = chance_fractions * left_variance / sampling_variance
    right_shifts = chance_fractions - left_shifts
    depth_ratios = left_total / right_total
    inclusion_differences = right.inclusion_weights - left.inclusion_weights
    inclusion_weights = (inclusion_weights > 0) * np.minimum(
        left.inclusion_weights + left_shifts * inclusion_differences,
        right.inclusion_weights - right_shifts * inclusion_differences,
    )
    precisions = compute_precisions(
        inclusion_weights,
        left.inverse_counts * ((1 - left_shifts + right_shifts / depth_ratios) / 2)
        + right.inverse_counts * ((1 - right_shifts + left_shifts * depth_ratios) / 2),
    )
    means += differences * ((right_shifts - left_shifts) / 2)
    differences = _orthogonalize_differences(precisions, means, differences)

    def fit_constant(predictors: np.ndarray) -> np.ndarray:
        weighted = precisions * predictors
        return predictors * (_sum_genes(weighted) / _sum_genes(weighted * predictors))

    residuals = 1 - fit_constant(means) - (1 - chance_fractions) * fit_constant(differences)
    return GeneWeights(precisions, precisions * residuals)


def fit_levels(
    moments: UnitMoments, weights: GeneWeights, attenuations: np.ndarray | float = 1
) -> LevelFit:
    """Solve `excess` = `scale` × CV² + `noise_scale` × φ for each unit and pair.

    The arrays of `moments` have an axis of units before that of genes. One equation is weighted by
    the pair's intercept weights. The other uses the unit's own noise scales, since a sample's means
    differ from its arm's. `attenuations` multiplies each gene's CV², as pairs × genes.
    """
    scale, excess, noise_scale, block_errors = moments
    intercepts, precisions = weights.intercepts.T, weights.precisions.T
    attenuated_intercepts = (weights.intercepts * attenuations).T
    attenuated_precisions = (weights.precisions * attenuations).T
    top_left = scale @ intercepts
    top_right = noise_scale @ attenuated_intercepts
    bottom_left = (noise_scale * scale) @ precisions
    bottom_right = noise_scale**2 @ attenuated_precisions
    determinants = top_left * bottom_right - top_right * bottom_left
    has_genes = np.count_nonzero(precisions, axis=0) >= MIN_GENES
    determinants = np.where(has_genes & (determinants > 0), determinants, np.nan)

    def solve_equations(values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        top = values @ attenuated_intercepts
        bottom = (values * noise_scale) @ attenuated_precisions
        squared_cvs = (bottom_right * top - top_right * bottom) / determinants
        return squared_cvs, (top_left * bottom - bottom_left * top) / determinants

    squared_cvs, noise_factors = solve_equations(excess)
    squared_cv_errors, noise_factor_errors = solve_equations(block_errors)
    return LevelFit(squared_cvs, squared_cv_errors, noise_factors, noise_factor_errors)


def estimate_curvature_errors(
    moments: UnitMoments, weights: GeneWeights, profile: GeneProfile, tilt_depth: float
) -> np.ndarray:
    """Return the error of each CV², up to its sign, from taking technical noise to be linear.

    The tilt multiplies φ by about 1 + φ c / μ if the noise is from duplicated molecules, and by
    1 - φ c / μ if it is from gamma-distributed bursts. The counts can hardly tell which it is.
    """
    tilt_rates = np.minimum(TILT * profile.inverse_counts, tilt_depth / profile.median_size)
    curvature_moments = moments._replace(excess=moments.noise_scale * tilt_rates)
    noise_factors = fit_levels(moments, weights).noise_factors
    return noise_factors**2 * fit_levels(curvature_moments, weights).squared_cvs


def fit_own_level(moments: UnitMoments, profile: GeneProfile) -> LevelFit:
    """Return the fit on the genes of `profile` alone, as a single pair."""
    precisions = compute_precisions(profile.inclusion_weights, profile.inverse_counts)[None]
    return fit_levels(moments, GeneWeights(precisions, precisions))


def fit_gene_sets(
    moments: UnitMoments, weights: GeneWeights, attenuations: np.ndarray | float, sets: GeneSets
) -> LevelFit:
    """Return `fit_levels`, with CV² for all genes and each set on an axis before the units.

    A set has the φ of all genes.
    """
    fit = fit_levels(moments, weights, attenuations)
    squared_cvs, errors = (
        np.repeat(array[..., None, :, :], sets.n_results, axis=-3) for array in fit[:2]
    )
    for stack in sets.iterate_stacks():
        precisions = stack.gather_weights(weights.precisions)
        attenuated = stack.gather_weights(weights.precisions * attenuations)
        totals = stack.sum_members(moments.scale, precisions)
        has_genes = np.count_nonzero(precisions, axis=1, keepdims=True) >= MIN_GENES
        totals = np.where(has_genes & (totals > 0), totals, np.nan)
        excesses, noise_totals, excess_errors = (
            stack.sum_members(values, attenuated) for values in moments[1:]
        )
        squared_cvs[stack.set_indices] = (excesses - noise_totals * fit.noise_factors) / totals
        noise_errors = noise_totals * fit.noise_factor_errors[:, None]
        errors[:, stack.set_indices] = (excess_errors - noise_errors) / totals
    return fit._replace(squared_cvs=squared_cvs, squared_cv_errors=errors)
