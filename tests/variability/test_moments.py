"""Tilted moments and the noise regression, against brute force and known distributions."""

from itertools import permutations

import numpy as np
import pytest
from scipy import stats

from scdensmap._variability.estimators.basis import build_nuisance_basis
from scdensmap._variability.estimators.counts.moments import (
    TILT,
    UnitMoments,
    convert_to_log_variance,
    estimate_moments,
    tilt_counts,
)
from scdensmap._variability.estimators.counts.regression import GeneWeights, fit_levels

SIZE_FACTOR = 1e6


def tilt_at_mean(counts, mean_count):
    size_factors = np.full(len(counts), SIZE_FACTOR)
    proportions = np.full(counts.shape[1], mean_count / SIZE_FACTOR, np.float32)
    return tilt_counts(counts.astype(np.float32), size_factors, proportions, SIZE_FACTOR)


def estimate_gene_moments(counts, mean_count, batch_codes=None, n_blocks=0):
    """Return the moments of `counts` without a correction for the size factor."""
    n_cells, n_genes = counts.shape
    basis = build_nuisance_basis(np.full(n_cells, 1 / n_cells, np.float32), batch_codes, None)
    return estimate_moments(
        tilt_at_mean(counts, mean_count),
        basis,
        np.full(n_cells, SIZE_FACTOR),
        np.zeros(n_genes, np.float32),
        n_blocks,
        profile_fraction=0,
    )


@pytest.mark.parametrize("mean_count", [0.3, 2, 20])
@pytest.mark.parametrize("fold", [0.2, 1, 8])
def test_tilted_counts_have_exact_expectation_under_poisson_noise(mean_count, fold):
    counts = np.arange(400)
    probabilities = stats.poisson.pmf(counts, mean_count * fold)
    tilted = tilt_at_mean(counts[:, None], mean_count)
    expectations = probabilities @ np.hstack([tilted.zeroth, tilted.first, tilted.second])
    np.testing.assert_allclose(expectations, fold ** np.arange(3) * np.exp(-TILT * fold), rtol=1e-4)


@pytest.mark.parametrize("batch_codes", [np.zeros(12, int), np.repeat([0, 1, 2], 4)])
def test_moments_match_brute_force_over_cell_pairs_within_batches(batch_codes):
    counts = np.random.default_rng(0).negative_binomial(2, 0.4, (12, 5))
    tilted = tilt_at_mean(counts, 3)
    pairs = [(i, j) for i, j in permutations(range(12), 2) if batch_codes[i] == batch_codes[j]]
    scale = np.mean([tilted.first[i] * tilted.first[j] for i, j in pairs], axis=0)
    second_products = np.mean([tilted.second[i] * tilted.zeroth[j] for i, j in pairs], axis=0)
    moments = estimate_gene_moments(counts, 3, batch_codes)
    np.testing.assert_allclose(moments.scale, scale, rtol=1e-4)
    np.testing.assert_allclose(moments.excess, second_products - scale, atol=1e-4)


@pytest.mark.parametrize("n_cells", [3, 50])
@pytest.mark.parametrize("mean_count", [1, 10])
def test_gamma_cv_is_recovered_for_any_cell_count_and_depth(n_cells, mean_count):
    rng = np.random.default_rng(0)
    counts = rng.poisson(mean_count * rng.gamma(2, 0.5, (n_cells, 1_000_000 // n_cells)))
    moments = estimate_gene_moments(counts, mean_count)
    np.testing.assert_allclose(moments.excess.sum() / moments.scale.sum(), 0.5, rtol=0.02)


def test_block_errors_match_variance_between_repeats():
    rng = np.random.default_rng(0)
    counts = rng.poisson(2 * rng.gamma(5, 0.2, (200, 4000)))
    moments = estimate_gene_moments(counts, 2, n_blocks=20)
    expected = (moments.excess - 0.2 * moments.scale).var()
    np.testing.assert_allclose((moments.block_errors**2).sum(axis=0).mean(), expected, rtol=0.15)


@pytest.mark.parametrize("spread", [0.1, 0.8, 1.5])
def test_log_variance_inverts_tilted_lognormal(spread):
    distribution = stats.lognorm(spread, scale=np.exp(-(spread**2) / 2))
    zeroth, first, second = (
        distribution.expect(lambda fold, power=power: fold**power * np.exp(-TILT * fold))
        for power in range(3)
    )
    squared_cvs = zeroth * second / first**2 - 1 + np.array([-1e-3, 0, 1e-3])
    variances, slopes = convert_to_log_variance(squared_cvs)
    np.testing.assert_allclose(variances[1], spread**2, rtol=1e-3)
    np.testing.assert_allclose(slopes[1], (variances[2] - variances[0]) / 2e-3, rtol=1e-2)


def test_level_fit_matches_weighted_least_squares():
    rng = np.random.default_rng(0)
    inverse_counts, precisions = rng.uniform(0.1, 5, (2, 1, 300))
    excess = 0.2 + 0.3 * inverse_counts + rng.normal(0, 0.1, 300)
    moments = UnitMoments(np.ones((1, 300)), excess, inverse_counts, np.empty((0, 1, 300)))
    fit = fit_levels(moments, GeneWeights(precisions, precisions))
    expected = np.polyfit(inverse_counts[0], excess[0], 1, w=np.sqrt(precisions[0]))
    np.testing.assert_allclose([fit.noise_factors.item(), fit.squared_cvs.item()], expected)
