"""The change in a gene's CV² that its means predict, fitted over all genes of one comparison.

Under the null hypothesis, a gene has a level θ of its own, and its CV² is θ exp(h / 2) in the
tested arm and θ exp(-h / 2) in the reference, each plus the technical noise that the arm's φ has
missed. h is a smooth function of the gene's two means.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._lazy import import_lazily

stats = import_lazily("scipy.stats")

_N_ITERATIONS = 30
# The prior standard deviations of the coefficients of h, and of the errors in φ.
_LOG_FACTOR_PRIOR_SD = 0.5
_NOISE_FACTOR_PRIOR_SD = 0.2
_MAX_LOG_FACTOR = 6
# A deviation counts as real beyond 3 standard errors.
_CHANCE_VARIANCE_FACTOR = 9
# A residual's weight is exp(-(r / scale)⁴), with r in standard deviations. The weights are flat
# near 0, so that the fit follows the mean of skewed errors and not their mode.
_OUTLIER_SCALE = 2.5
# No gene's CV² is taken to be predictable to better than this fraction, which bounds its leverage.
_MIN_RELATIVE_ERROR = 0.05
# Around this mean count the tilt reaches its limit, which changes the response to technical noise.
_TILT_LIMIT_COUNT = 0.2


class GeneEstimates(NamedTuple):
    """The genes of the tested arm, or their means over the reference arms."""

    squared_cvs: np.ndarray
    sampling_variances: np.ndarray
    log_means: np.ndarray
    inverse_counts: np.ndarray
    noise_squared_cvs: np.ndarray
    """The CV² of counting noise and technical noise together."""
    technical_squared_cvs: np.ndarray
    """φ / mean count."""
    inverse_cell_counts: np.ndarray

    def compute_model_variances(self, squared_cvs: np.ndarray) -> np.ndarray:
        """Return about the lowest sampling variances of negative binomial `squared_cvs`."""
        squared_cvs = np.maximum(squared_cvs, 0)
        total_squared_cvs = self.noise_squared_cvs + squared_cvs
        # The factor is 1 + CV² for untilted moments. Tilted ones approach the maximum likelihood
        # estimate, whose factor for a gamma distribution is about 1 + CV² / 3.
        tail_factors = 1 + (self.technical_squared_cvs + squared_cvs) / 3
        return 2 * total_squared_cvs**2 * tail_factors * self.inverse_cell_counts


class MeanAdjustment(NamedTuple):
    """The rows are the tested arm and the reference. An adjusted CV² is factor × (CV² - offset)."""

    factors: np.ndarray
    offsets: np.ndarray
    error_factors: np.ndarray
    """What converts an error of the observed CV² to one of the adjusted CV² at the null level."""
    sampling_variances: np.ndarray
    """Of the difference between the two adjusted CV², as a vector."""
    fit_variances: np.ndarray
    """What the uncertainty of the fit adds to `sampling_variances`."""


def _shrink_deviations(deviations: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return 0 for the `deviations` that chance explains, and large ones almost unchanged."""
    thresholds = _CHANCE_VARIANCE_FACTOR * variances
    return deviations * (1 - thresholds / np.maximum(deviations**2, thresholds))


def _estimate_levels(adjusted: np.ndarray, variances: np.ndarray) -> np.ndarray:
    """Return each gene's θ, which is the typical one unless its two `adjusted` CV² clearly differ.

    As a predictor, a θ that is mostly sampling error would bias the fit.
    """
    precisions = (1 / variances).sum(axis=0)
    # The precision-weighted mean of the two CV² is uncorrelated with their difference.
    levels = (adjusted / variances).sum(axis=0) / precisions
    typical_level = np.median(levels)
    return typical_level + _shrink_deviations(levels - typical_level, 1 / precisions)


def _build_noise_columns(inverse_counts: np.ndarray) -> np.ndarray:
    low_count_weights = inverse_counts / (inverse_counts + 1 / _TILT_LIMIT_COUNT)
    return np.stack([inverse_counts, inverse_counts * low_count_weights], axis=-1)


def _build_predictors(
    tested: GeneEstimates, reference: GeneEstimates
) -> tuple[np.ndarray, np.ndarray]:
    """Return the columns of h as genes × terms, and those of the noise as arms × genes × terms.

    They are scaled so that each coefficient has a standard normal prior.
    """
    changes = tested.log_means - reference.log_means
    changes -= np.median(changes)
    chance_variances = np.sum(
        [
            (arm.noise_squared_cvs + np.maximum(arm.squared_cvs, 0)) * arm.inverse_cell_counts
            for arm in (tested, reference)
        ],
        axis=0,
    )
    # A chance difference in a gene's mean is correlated with the error of its CV². Regressing on
    # it would add bias, so the difference is used only as far as it exceeds chance.
    chance_changes = changes - _shrink_deviations(changes, chance_variances)
    changes -= chance_changes
    inverse_counts = np.array([tested.inverse_counts, reference.inverse_counts])
    inverse_counts *= np.exp(np.outer([0.5, -0.5], chance_changes))
    factor_columns = np.ones_like(changes), changes, np.tanh(changes)
    return (
        _LOG_FACTOR_PRIOR_SD * np.column_stack(factor_columns),
        _NOISE_FACTOR_PRIOR_SD * _build_noise_columns(inverse_counts),
    )


def fit_mean_adjustment(tested: GeneEstimates, reference: GeneEstimates) -> MeanAdjustment:
    """Fit the null model by robust errors-in-variables regression, with a ridge penalty."""
    arms = tested, reference
    squared_cvs = np.array([arm.squared_cvs for arm in arms])
    factor_columns, noise_columns = _build_predictors(tested, reference)
    n_factor_terms = factor_columns.shape[1]
    coefficients = np.zeros(n_factor_terms + 2 * noise_columns.shape[2])
    levels = squared_cvs.mean(axis=0)

    def compute_model_variances(arm_squared_cvs: np.ndarray) -> np.ndarray:
        return np.array(list(map(GeneEstimates.compute_model_variances, arms, arm_squared_cvs)))

    for _ in range(_N_ITERATIONS):
        log_factors = factor_columns @ coefficients[:n_factor_terms]
        factors = np.exp(np.outer([-0.5, 0.5], log_factors.clip(-_MAX_LOG_FACTOR, _MAX_LOG_FACTOR)))
        offsets = (noise_columns @ coefficients[n_factor_terms:].reshape(2, -1, 1))[..., 0]
        adjusted = factors * (squared_cvs - offsets)
        variances = factors**2 * compute_model_variances(levels / factors)
        levels = _estimate_levels(adjusted, variances)
        standard_errors = np.sqrt(variances.sum(axis=0) + (_MIN_RELATIVE_ERROR * levels) ** 2)
        residuals = (adjusted[0] - adjusted[1]) / standard_errors
        scale = max(np.median(abs(residuals)) / stats.norm.ppf(0.75), 1)
        weights = np.exp(-((residuals / (scale * _OUTLIER_SCALE)) ** 4)) / scale**2
        noise_gradients = factors[..., None] * noise_columns
        gradients = np.hstack(
            [levels[:, None] * factor_columns, noise_gradients[0], -noise_gradients[1]]
        )
        design = gradients / standard_errors[:, None]
        weighted_design = design.T * weights
        covariance = np.linalg.inv(weighted_design @ design + np.eye(len(coefficients)))
        coefficients += covariance @ (weighted_design @ residuals - coefficients)

    # Both variances are taken at the null level. Otherwise, a CV² that is low by chance would also
    # get too small a standard error.
    null_levels = np.expm1(np.log1p(np.maximum(adjusted, 0)).mean(axis=0))
    null_squared_cvs = null_levels / factors
    error_scales = (1 + null_squared_cvs) / (1 + np.maximum(squared_cvs, 0))
    variances = np.maximum(
        np.array([arm.sampling_variances for arm in arms]) * error_scales**2,
        compute_model_variances(null_squared_cvs),
    )
    fit_variances = ((gradients @ covariance) * gradients).sum(axis=1)
    return MeanAdjustment(
        factors,
        offsets,
        factors * error_scales,
        (factors**2 * variances).sum(axis=0),
        fit_variances,
    )
