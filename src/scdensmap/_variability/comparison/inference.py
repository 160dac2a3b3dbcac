"""Contrasts of unit values, with confidence intervals. Each column is a separate feature."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy import special

from ..._lazy import import_lazily

optimize = import_lazily("scipy.optimize")
stats = import_lazily("scipy.stats")

# The assumed correlation between two values of one sample. It sets the relative weight of paired
# and unpaired samples. The standard errors are valid for any true correlation.
_WORKING_CORRELATION = 0.5
_MAX_VALUES_PER_CHUNK = 2**24
_MIN_FEATURES_FOR_MODERATION = 50
_MAX_PRIOR_DF = 100

type Contrast = Callable[[np.ndarray, int], np.ndarray]
"""Returns weighted sums of an array's rows, with the weights raised to the given power."""


class Estimate(NamedTuple):
    """A value, its variance, and the degrees of freedom of that variance. NaN if undefined."""

    value: np.ndarray
    variance: np.ndarray
    df: np.ndarray

    def get_slice(self, index: int | tuple[slice, int]) -> Estimate:
        """Return the estimate at `index` of each of the three arrays."""
        return Estimate(self.value[index], self.variance[index], self.df[index])

    def compute_interval(self) -> tuple[np.ndarray, np.ndarray]:
        """Return the lower and upper bounds of the 95% confidence interval."""
        half_width = special.stdtrit(self.df, 0.975) * np.sqrt(self.variance)
        return self.value - half_width, self.value + half_width

    def compute_p_value(self) -> np.ndarray:
        """Return the two-sided p-value for a true value of 0."""
        with np.errstate(divide="ignore", invalid="ignore"):
            return 2 * special.stdtr(self.df, -abs(self.value) / np.sqrt(self.variance))


def build_one_vs_rest_contrast(n_arms: int, is_included: np.ndarray | None = None) -> Contrast:
    """Return the contrast of each of the first `n_arms` rows with the mean of the other ones.

    If `is_included` (arms × features) is given, only the entries where it is true are used.
    """
    inclusion = np.ones((n_arms, 1)) if is_included is None else is_included
    rest_weight = 1 / np.maximum(inclusion.sum(axis=0) - 1, 1)

    def apply_contrast(rows: np.ndarray, power: int) -> np.ndarray:
        included = inclusion * rows[:n_arms]
        return included + (-rest_weight) ** power * (included.sum(axis=0) - included)

    return apply_contrast


def build_linear_contrast(weights: np.ndarray) -> Contrast:
    """Return the contrast that applies each row of `weights` to the leading rows of an array."""

    def apply_contrast(rows: np.ndarray, power: int) -> np.ndarray:
        return weights**power @ rows[: weights.shape[1]]

    return apply_contrast


def compute_welch_contrast(unit_estimates: Estimate, contrast: Contrast) -> Estimate:
    """Return a contrast of independent estimates, with Welch's degrees of freedom."""
    variance = contrast(unit_estimates.variance, 2)
    with np.errstate(divide="ignore", invalid="ignore"):
        df = variance**2 / contrast(unit_estimates.variance**2 / unit_estimates.df, 4)
    return Estimate(contrast(unit_estimates.value, 1), variance, df)


class ClusterRobustRegression:
    """A linear model of unit values, in which samples are the independent replicates.

    It is generalized least squares with Bell and McCaffrey's cluster-robust standard errors (CR2)
    and degrees of freedom. If every sample occurs in both arms, it equals the paired t test.
    """

    def __init__(
        self, design_matrix: np.ndarray, sample_codes: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        order = np.argsort(sample_codes, kind="stable")
        self._clusters = np.split(order, np.flatnonzero(np.diff(sample_codes[order])) + 1)
        self._root_weights = np.ones(len(sample_codes)) if weights is None else np.sqrt(weights)
        self._basis, triangular_factor = np.linalg.qr(self._whiten_rows(design_matrix))
        self._pseudoinverse = np.linalg.solve(triangular_factor, self._basis.T)
        # The effect of each unit's residual on the coefficients, adjusted for sample leverage.
        self._influence = np.empty_like(self._pseudoinverse)
        for rows in self._clusters:
            leverages, eigenvectors = np.linalg.eigh(self._basis[rows] @ self._basis[rows].T)
            inflation = np.where(leverages < 1 - 1e-9, np.maximum(1 - leverages, 1e-9) ** -0.5, 0)
            self._influence[:, rows] = (
                self._pseudoinverse[:, rows] @ (eigenvectors * inflation) @ eigenvectors.T
            )

    def _whiten_rows(self, values: np.ndarray) -> np.ndarray:
        whitened = values * self._root_weights[:, None]
        variance_ratio = _WORKING_CORRELATION / (1 - _WORKING_CORRELATION)
        for rows in self._clusters:
            shrinkage = 1 - (1 + variance_ratio * len(rows)) ** -0.5
            whitened[rows] -= shrinkage * whitened[rows].mean(axis=0)
        return whitened

    def fit_coefficients(self, values: np.ndarray) -> np.ndarray:
        """Return a row of coefficients for each column of the design matrix."""
        return self._pseudoinverse @ self._whiten_rows(values)

    def estimate_contrast(
        self, values: np.ndarray, contrast: Contrast
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return a contrast of the coefficients, and its cluster-robust variance."""
        terms = self.iterate_sample_terms(values, contrast)
        variance = np.asarray(sum(term**2 for term in terms))
        return contrast(self.fit_coefficients(values), 1), variance

    def iterate_sample_terms(self, values: np.ndarray, contrast: Contrast) -> Iterator[np.ndarray]:
        """Yield each sample's term of a contrast's error. Their squares sum to its variance."""
        whitened = self._whiten_rows(values)
        residuals = whitened - self._basis @ (self._basis.T @ whitened)
        for rows in self._clusters:
            yield contrast(self._influence[:, rows] @ residuals[rows], 1)

    def compute_df(self, contrast: Contrast) -> np.ndarray:
        """Return Satterthwaite's degrees of freedom for each row of `contrast`, as a column.

        They are NaN if the estimate depends on samples whose residuals the model forces to 0.
        """
        weights = contrast(self._influence, 1)
        n_values = len(weights) * len(self._clusters) * self._basis.shape[1]
        chunks = np.array_split(weights, min(1 + n_values // _MAX_VALUES_PER_CHUNK, len(weights)))
        mean, variance = np.hstack([self._compute_variance_moments(chunk) for chunk in chunks])
        true_variance = (contrast(self._pseudoinverse, 1) ** 2).sum(axis=1)
        is_unbiased = mean > 0.99 * true_variance
        return (2 * mean**2 / np.where(is_unbiased, variance, np.nan))[:, None]

    def _compute_variance_moments(self, weights: np.ndarray) -> np.ndarray:
        """Return the mean (row 0) and variance (row 1) of the CR2 variance in the working model."""
        # That variance is a quadratic form with the matrix diag(diagonal) - factor @ factor.T.
        clusters = self._clusters
        diagonal = np.stack([(weights[:, rows] ** 2).sum(axis=1) for rows in clusters], axis=1)
        factor = np.stack([weights[:, rows] @ self._basis[rows] for rows in clusters], axis=1)
        factor_norms = (factor**2).sum(axis=2)
        # Both Gram matrices of `factor` have the same Frobenius norm, so the smaller one is used.
        wide_factor = factor if factor.shape[1] < factor.shape[2] else factor.swapaxes(1, 2)
        squared_norm = ((wide_factor @ wide_factor.swapaxes(1, 2)) ** 2).sum(axis=(1, 2))
        squared_norm += (diagonal * (diagonal - 2 * factor_norms)).sum(axis=1)
        trace = (diagonal - factor_norms).sum(axis=1)
        return np.array([trace, 2 * squared_norm])


def compute_linearized_logs(
    values: np.ndarray, variances: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the logs of one arm's `values` (units × columns) and their variances.

    The log of a noisy value is biased downward, and the value of a small unit can be negative. The
    log is therefore replaced by its tangent at the empirical Bayes estimate of the value. For a
    precise value, this equals the log. The mean of each column must be positive.
    """
    mean = values.mean(axis=-2, keepdims=True)
    observed_variance = values.var(axis=-2, ddof=min(values.shape[-2] - 1, 1), keepdims=True)
    between_variance = np.maximum(observed_variance - variances.mean(axis=-2, keepdims=True), 0)
    reliability = between_variance / np.maximum(between_variance + variances, 1e-300)
    posterior_means = mean + reliability * (values - mean)
    tangent_points = np.maximum(posterior_means, np.minimum(np.sqrt(variances), mean))
    return np.log(tangent_points) + values / tangent_points - 1, variances / tangent_points**2


def moderate_variances(
    estimates: Estimate, within_variances: np.ndarray, is_included: np.ndarray
) -> Estimate:
    """Return `estimates` with their between-sample variances shrunk toward a fitted prior.

    This is limma's empirical Bayes method with a trend on `within_variances`, the variances within
    samples, which are also a lower bound. The prior is fitted to the features in `is_included`.
    """
    variance = estimates.variance
    df = np.broadcast_to(estimates.df, variance.shape)
    in_prior = is_included & (variance > 0) & np.isfinite(df)
    if in_prior.sum() >= _MIN_FEATURES_FOR_MODERATION:
        half_df = df[in_prior] / 2
        log_within = np.log(within_variances[in_prior])
        log_ratios = np.log(variance[in_prior] / within_variances[in_prior])
        log_ratios = log_ratios - special.digamma(half_df) + np.log(half_df)
        trend = np.polynomial.Polynomial.fit(log_within, log_ratios, 2)
        residual_variance = (log_ratios - trend(log_within)).var(ddof=3)
        excess_variance = max(
            residual_variance - special.polygamma(1, half_df).mean(),
            1.001 * special.polygamma(1, _MAX_PRIOR_DF / 2),
        )
        half_prior_df = optimize.brentq(
            lambda x: special.polygamma(1, x) - excess_variance, 1e-6, _MAX_PRIOR_DF / 2
        )
        prior_df = 2 * half_prior_df
        fitted_log_ratios = trend(np.clip(np.log(within_variances), *trend.domain))
        log_scales = fitted_log_ratios + special.digamma(half_prior_df) - np.log(half_prior_df)
        prior_sum_of_squares = prior_df * within_variances * np.exp(log_scales)
        variance = (prior_sum_of_squares + df * variance) / (prior_df + df)
        df = df + prior_df
    return Estimate(estimates.value, np.maximum(variance, within_variances), df)


def adjust_p_values(p_values: np.ndarray) -> np.ndarray:
    """Return Benjamini-Hochberg adjusted p-values. NaN entries do not count as tests."""
    adjusted = np.full(len(p_values), np.nan)
    is_tested = np.isfinite(p_values)
    if is_tested.any():
        adjusted[is_tested] = stats.false_discovery_control(p_values[is_tested])
    return adjusted


def combine_p_values(p_values: ArrayLike) -> float:
    """Return Simes' combination, which is the smallest Benjamini-Hochberg p-value."""
    return np.fmin.reduce(adjust_p_values(np.array(p_values)))
