"""Statistical inference on unit values, compared with scipy, statsmodels and closed forms."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy import stats

from scdensmap._variability.comparison.inference import (
    ClusterRobustRegression,
    Estimate,
    build_linear_contrast,
    build_one_vs_rest_contrast,
    compute_linearized_logs,
    compute_welch_contrast,
    moderate_variances,
)


def estimate_first_arm_contrast(values, arm_codes, sample_codes):
    """Return the contrast of arm 0 with the mean of the other arms."""
    n_arms = max(arm_codes) + 1
    regression = ClusterRobustRegression(np.eye(n_arms)[arm_codes], np.array(sample_codes))
    contrast = build_one_vs_rest_contrast(n_arms)
    value, variance = regression.estimate_contrast(values.reshape(len(arm_codes), -1), contrast)
    return Estimate(value, variance, regression.compute_df(contrast)).get_slice(0)


def test_regression_with_paired_samples_matches_paired_t_test():
    values = np.random.default_rng(0).standard_normal((2, 7))
    estimate = estimate_first_arm_contrast(values, [0] * 7 + [1] * 7, [*range(7)] * 2)
    expected = stats.ttest_rel(values[0], values[1])
    np.testing.assert_allclose(estimate.compute_p_value(), expected.pvalue)
    np.testing.assert_allclose(
        np.ravel(estimate.compute_interval()), expected.confidence_interval()
    )


def test_regression_with_unpaired_samples_matches_welch_statistic():
    values = np.random.default_rng(0).standard_normal(15)
    estimate = estimate_first_arm_contrast(values, [0] * 12 + [1] * 3, range(15))
    expected = stats.ttest_ind(values[:12], values[12:], equal_var=False)
    np.testing.assert_allclose(estimate.value / np.sqrt(estimate.variance), expected.statistic)
    np.testing.assert_allclose(estimate.df, (1 / 12 + 1 / 3) ** 2 / (1 / 144 / 11 + 1 / 9 / 2))


def test_regression_matches_statsmodels():
    rng = np.random.default_rng(0)
    design_matrix = rng.random((20, 3))
    values = rng.random((20, 1))
    weights = rng.uniform(1, 9, 20)

    weighted_regression = ClusterRobustRegression(design_matrix, np.arange(20), weights)
    identity_contrast = build_linear_contrast(np.eye(3))
    coefficients, variances = weighted_regression.estimate_contrast(values, identity_contrast)
    root_weights = weights[:, None] ** 0.5
    ols_fit = sm.OLS(values * root_weights, design_matrix * root_weights).fit()
    np.testing.assert_allclose(coefficients[:, 0], ols_fit.params)
    np.testing.assert_allclose(variances[:, 0], ols_fit.HC2_se**2)

    sample_codes = rng.integers(8, size=20)
    covariance = np.eye(20) + np.equal.outer(sample_codes, sample_codes)
    gls_fit = sm.GLS(values, design_matrix, covariance).fit()
    clustered_regression = ClusterRobustRegression(design_matrix, sample_codes)
    np.testing.assert_allclose(clustered_regression.fit_coefficients(values)[:, 0], gls_fit.params)


def test_welch_contrast_matches_welch_t_test():
    arms = np.random.default_rng(0).standard_normal(9), np.arange(30.0) / 10
    unit_estimates = Estimate(
        value=np.array([[values.mean()] for values in arms]),
        variance=np.array([[values.var(ddof=1) / len(values)] for values in arms]),
        df=np.array([[len(values) - 1] for values in arms]),
    )
    estimate = compute_welch_contrast(unit_estimates, build_one_vs_rest_contrast(2))
    expected = stats.ttest_ind(*arms, equal_var=False)
    np.testing.assert_allclose(estimate.compute_p_value(), expected.pvalue)


@pytest.mark.parametrize(
    "samples_by_arm",
    [
        [range(2, 9), [0, 1, 5, 6, 7, 8]],
        [range(3), range(1, 9)],
        [range(12), range(12, 15)],
        [range(10), range(10, 20), range(20, 22)],
        [range(2), range(2, 12), range(12, 22)],
        [range(8), range(4), range(3, 8), [0, 7]],
    ],
    ids=str,
)
@pytest.mark.parametrize("sample_sd", [0, 3])
def test_regression_controls_false_positives_for_any_sample_overlap(samples_by_arm, sample_sd):
    rng = np.random.default_rng(0)
    arm_codes = np.repeat(range(len(samples_by_arm)), [len(samples) for samples in samples_by_arm])
    sample_codes = np.concatenate(samples_by_arm)
    values = sample_sd * rng.standard_normal((22, 4000))[sample_codes]
    values += rng.standard_normal(values.shape)
    p_values = estimate_first_arm_contrast(values, arm_codes, sample_codes).compute_p_value()
    # With two or three samples in the tested arm, the test is conservative.
    min_false_positive_rate = 0.02 if len(samples_by_arm[0]) > 3 else 0
    assert min_false_positive_rate < (p_values < 0.05).mean() < 0.08


def test_linearized_logs_are_unbiased_for_noisy_values():
    values = np.random.default_rng(0).normal(2, 1.5, (100_000, 1))
    logs, _ = compute_linearized_logs(values, np.full(values.shape, 1.5**2))
    np.testing.assert_allclose(logs.mean(), np.log(2), atol=0.01)


def test_linearized_logs_equal_logs_for_precise_values():
    values = np.array([[0.5], [1], [7]])
    logs, _ = compute_linearized_logs(values, np.full(values.shape, 1e-9))
    np.testing.assert_allclose(logs, np.log(values), atol=1e-6)


def test_moderation_increases_df_and_controls_false_positives():
    rng = np.random.default_rng(0)
    n_genes = 20_000
    within_variances = np.exp(rng.normal(0, 1, n_genes))
    true_variances = within_variances * 5 * 8 / rng.chisquare(8, n_genes)
    observed_variances = true_variances * rng.chisquare(2, n_genes) / 2
    estimates = Estimate(
        rng.normal(0, np.sqrt(true_variances)), observed_variances, np.array([2.0])
    )
    moderated = moderate_variances(estimates, within_variances, np.ones(n_genes, bool))
    assert 8 < moderated.df[0] < 13
    assert 0.04 < (moderated.compute_p_value() < 0.05).mean() < 0.06
