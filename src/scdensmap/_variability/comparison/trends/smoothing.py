"""A locally adaptive regression, sampled from its posterior.

The coefficients of the curve have a horseshoe prior (Faulkner and Minin 2018). Most changes of
slope are shrunk to 0 and a few are hardly shrunk, so a narrow peak keeps its height and the curve
beside it stays straight. A single smoothing parameter cannot do both.
"""

from __future__ import annotations

from itertools import product
from typing import NamedTuple

import numpy as np
from scipy.linalg import lapack

_N_DRAWS = 1000
_N_WARMUP_DRAWS = 200
# The scale of the half-Cauchy prior on the typical change of log spread between adjacent knots.
_GLOBAL_PRIOR_SCALE = 0.01
# The prior standard deviation of the unpenalized coefficients, and the bound on that of the others.
_MAX_PRIOR_SD = 10.0
# The candidate standard deviations of a sample's log spread, and the scale of their prior.
_SAMPLE_SDS = np.geomspace(0.005, 0.64, 8)
_SAMPLE_PRIOR_SCALE = 0.1
# A sample's deviation from the curve is correlated over this fraction of the trend's range.
_SAMPLE_CORRELATION_LENGTH = 0.25


class Likelihoods(NamedTuple):
    """The sufficient statistics under each candidate covariance of the units (first axis)."""

    grams: np.ndarray
    """The Gram matrices of the whitened predictors and responses, in that order."""
    log_weights: np.ndarray
    """The log prior, minus half the log determinant of the covariance."""


class Posterior(NamedTuple):
    """The posterior of the coefficients."""

    draws: np.ndarray
    """Draws × coefficients, for the first response."""
    means: np.ndarray
    """Coefficients × responses. All are smoothed as the first response is."""


def compute_likelihoods(
    columns: np.ndarray,
    variances: np.ndarray,
    positions: np.ndarray,
    sample_codes: np.ndarray | None,
) -> Likelihoods:
    """Return the statistics of `columns`, which has a row for each unit.

    With `sample_codes`, each sample has a random offset, and a random deviation that is correlated
    along `positions`, which range from 0 to 1.
    """
    if sample_codes is None:
        return Likelihoods(((columns.T / variances) @ columns)[None], np.zeros(1))
    sds = np.array(list(product(_SAMPLE_SDS, repeat=2)))
    offset_variances, deviation_variances = sds.T[..., None, None] ** 2
    # A half-Cauchy density, times the spacing of the geometric grid.
    log_weights = np.log(sds / (1 + (sds / _SAMPLE_PRIOR_SCALE) ** 2)).sum(axis=1)
    grams = np.zeros((len(sds), columns.shape[1], columns.shape[1]))
    for code in np.unique(sample_codes):
        rows = np.flatnonzero(sample_codes == code)
        distances = abs(positions[rows] - positions[rows, None])
        correlations = np.exp(-distances / _SAMPLE_CORRELATION_LENGTH)
        covariances = offset_variances + deviation_variances * correlations
        factors = np.linalg.cholesky(covariances + np.diag(variances[rows]))
        whitened = np.linalg.solve(factors, columns[rows][None])
        grams += whitened.swapaxes(1, 2) @ whitened
        log_weights -= np.log(factors.diagonal(axis1=1, axis2=2)).sum(axis=1)
    return Likelihoods(grams, log_weights)


def sample_posterior(likelihoods: Likelihoods, n_coefficients: int, n_penalized: int) -> Posterior:
    """Run Makalic and Schmidt's Gibbs sampler. The first `n_penalized` coefficients are shrunk."""
    rng = np.random.default_rng(0)
    n_iterations = _N_WARMUP_DRAWS + _N_DRAWS
    grams, log_weights = likelihoods
    precisions = grams[:, :n_coefficients, :n_coefficients]
    scores = grams[:, :n_coefficients, n_coefficients:]
    residual_grams = grams[:, : n_coefficients + 1, : n_coefficients + 1].reshape(len(grams), -1)
    normals = rng.standard_normal((n_iterations, n_coefficients))
    exponentials = rng.standard_exponential((n_iterations, 2, n_penalized + 1))
    gammas = rng.standard_gamma((n_penalized + 1) / 2, n_iterations)
    gumbels = rng.gumbel(size=(n_iterations, len(grams)))

    draws, means = np.empty_like(normals), np.zeros(scores.shape[1:])
    prior_sds, identity = np.full(n_coefficients, _MAX_PRIOR_SD), np.eye(n_coefficients)
    # The chain starts from a rough curve, because it leaves a straight one only slowly.
    local_variances, global_variance, candidate = np.ones(n_penalized), 0.01, 0
    for iteration, (first, second) in enumerate(exponentials):
        prior_sds[:n_penalized] = np.sqrt(local_variances * global_variance).clip(
            1e-9, _MAX_PRIOR_SD
        )
        # In units of the prior, the system stays well conditioned when a coefficient vanishes.
        scales = prior_sds[:, None]
        factor, _ = lapack.dpotrf(scales * precisions[candidate] * prior_sds + identity)
        conditional_means = scales * lapack.dpotrs(factor, scales * scores[candidate])[0]
        noise = prior_sds * lapack.dtrtrs(factor, normals[iteration])[0]
        draws[iteration] = draw = conditional_means[:, 0] + noise
        if iteration >= _N_WARMUP_DRAWS:
            means += conditional_means / _N_DRAWS

        half_squares = draw[:n_penalized] ** 2 / 2
        local_rates = first[1:] / (1 + 1 / local_variances)
        local_variances = (local_rates + half_squares / global_variance) / second[1:]
        global_rate = first[0] / (_GLOBAL_PRIOR_SCALE**-2 + 1 / global_variance)
        global_variance = (global_rate + (half_squares / local_variances).sum()) / gammas[iteration]
        if len(grams) > 1:
            weights = np.append(draw, -1)
            squared_errors = residual_grams @ np.outer(weights, weights).ravel()
            candidate = (log_weights - squared_errors / 2 + gumbels[iteration]).argmax()
    return Posterior(draws[_N_WARMUP_DRAWS:], means)
