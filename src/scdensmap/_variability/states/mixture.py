"""The fraction of cells that express a set of markers, from a mixture of two components.

A cell's summed marker count is Poisson, with a rate per molecule that is log-normal in each
component. So neither depth nor an unequal strength of the state changes the fraction.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.special import ndtri

from ..._arrays.sparse import get_csr_arrays
from ..._kernels.counts import sum_weighted_rows
from ..estimators.counts.cells import CellCounts

_N_GRID_POINTS = 40
# The lowest rate of the grid gives this count at the median depth.
_MIN_GRID_COUNT = 0.02
# A wider high component could absorb the cells of the low one.
_MAX_LOG_RATE_SDS = np.array([2.0, 1.0])
_MAX_ITERATIONS = 100
_FRACTION_TOLERANCE = 5e-4
_Z_SCORE = float(ndtri(0.975))


class CellFraction(NamedTuple):
    """A fraction of cells, and the number of correctly classified cells that is as precise."""

    value: float
    n_effective_cells: float

    @classmethod
    def from_posteriors(cls, posteriors: np.ndarray) -> CellFraction:
        """Return the mean of each cell's probability of being in the high component."""
        value = float(posteriors.mean())
        # Louis' formula for the information, with one certain cell to define it at 0 and 1.
        information = (len(posteriors) * posteriors.var() + 1) / (
            len(posteriors) * value * (1 - value) + 1
        )
        return cls(value, float(len(posteriors) * information))

    def compute_margins(self) -> np.ndarray:
        """Return the distances from `value` to the bounds of Wilson's 95% interval."""
        value, n_cells = self
        center = (value * n_cells + _Z_SCORE**2 / 2) / (n_cells + _Z_SCORE**2)
        variance = n_cells * value * (1 - value) + _Z_SCORE**2 / 4
        half_width = _Z_SCORE * np.sqrt(variance) / (n_cells + _Z_SCORE**2)
        return half_width + np.array([value - center, center - value])


def sum_markers(cells: CellCounts, first_genes: np.ndarray, second_genes: np.ndarray) -> np.ndarray:
    """Return each cell's summed count of each of two sets of genes, as cells × 2."""
    gene_weights = np.zeros((cells.counts.shape[1], 2))
    gene_weights[first_genes, 0] = gene_weights[second_genes, 1] = 1
    sums = np.empty((len(cells.cells), 3))
    sum_weighted_rows(get_csr_arrays(cells.counts), gene_weights, sums)
    return sums[:, 1:]


def fit_mixture(
    counts: np.ndarray, size_factors: np.ndarray, unit_codes: np.ndarray, is_candidate: np.ndarray
) -> np.ndarray:
    """Return each cell's probability of being in the high component, by expectation maximization.

    The components are common to all cells, and each unit has its own fraction. The cells outside
    `is_candidate` initialize the low component, and the others the high one.
    """
    rates = counts / size_factors
    min_rate = _MIN_GRID_COUNT / np.median(size_factors)
    grid, step = np.linspace(
        np.log(min_rate), np.log(max(rates.max(), 2 * min_rate)), _N_GRID_POINTS, retstep=True
    )
    log_likelihoods = np.outer(grid, counts) - np.outer(np.exp(grid), size_factors)
    log_likelihoods -= log_likelihoods.max(axis=0)
    # The bound avoids subnormal numbers.
    likelihoods = np.exp(np.maximum(log_likelihoods, -30).astype(np.float32))

    # Weighted by count, the mean rate is that of the expressing cells however few they are.
    high_rate = (counts * rates)[is_candidate].sum() / max(counts[is_candidate].sum(), 1)
    low_rate = counts[~is_candidate].sum() / max(size_factors[~is_candidate].sum(), 1)
    means = np.log(np.maximum([low_rate, max(high_rate, 2 * low_rate)], min_rate))
    deviations = np.full(2, 0.5)
    unit_sizes = np.maximum(np.bincount(unit_codes), 1)
    fractions = 0.02 + 0.48 * np.bincount(unit_codes, is_candidate) / unit_sizes
    for iteration in range(_MAX_ITERATIONS):
        exponents = ((grid - means[:, None]) / deviations[:, None]) ** 2 / 2
        priors = np.exp(-np.minimum(exponents, 30), dtype=np.float32)
        priors /= priors.sum(axis=1, keepdims=True)
        densities = priors @ likelihoods
        weights = np.array([1 - fractions, fractions], np.float32)[:, unit_codes]
        weights /= (weights * densities).sum(axis=0)
        posteriors = weights[1] * densities[1]
        previous_fractions = fractions
        fractions = np.clip(np.bincount(unit_codes, posteriors) / unit_sizes, 1e-6, 1 - 1e-6)
        if iteration > 3 and abs(fractions - previous_fractions).max() < _FRACTION_TOLERANCE:
            break
        masses = priors * (weights @ likelihoods.T)
        masses /= masses.sum(axis=1, keepdims=True)
        means = masses @ grid
        deviations = np.sqrt(np.maximum(masses @ grid**2 - means**2, 0))
        deviations = np.maximum(np.minimum(deviations, _MAX_LOG_RATE_SDS), step)
    return np.minimum(posteriors, 1).astype(float)
