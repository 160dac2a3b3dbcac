"""Moments of each gene's true expression in one unit, free of counting noise.

Let f be a gene's true proportion in a cell over its mean proportion. The *tilted moments*
M_k = mean(f^k exp(-c f)) give extreme cells, such as doublets, almost no weight. M_0 M_2 / M_1² - 1
is the squared coefficient of variation (CV²) of f if f is gamma-distributed, for any tilt c.

For a count x with expectation μ f, x(x - 1)…(x - k + 1) (1 - c / μ)^(x - k) / μ^k is an unbiased
estimate of f^k exp(-c f). Products of two moments are taken over pairs of different cells. They
are therefore unbiased for any number of cells and any μ > c, unlike moments of trimmed counts.
"""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import numpy as np

from ..basis import NuisanceBasis

TILT = 0.1
"""The tilt c. A cell has the most influence at f = 2 / c, and almost none beyond 5 times that."""
# A gene's own CV² replaces 0 in its influence function once it has about this many counts.
_PRIOR_COUNTS = 20
# A second-order error is a sum of a few squares. This is its SD over its mean, if they are 8.
_BIAS_RELATIVE_SD = 0.5
# Lower bounds of two denominators near 1, which sampling error can bring to 0 in a few cells.
_MIN_SCALE = 0.05
_MIN_SIZE_FACTOR_RATIO = 0.5


class TiltedCounts(NamedTuple):
    """Unbiased estimates of f^k exp(-c f), as cells × genes."""

    counts: np.ndarray
    expected_counts: np.ndarray
    decays: np.ndarray
    """1 - c / μ."""
    zeroth: np.ndarray
    first: np.ndarray
    second: np.ndarray
    tilts: np.ndarray
    """The tilt of each gene."""


class UnitMoments(NamedTuple):
    """For each gene, `excess` = `scale` × CV² + `noise_scale` × φ, with φ the technical noise."""

    scale: np.ndarray
    excess: np.ndarray
    noise_scale: np.ndarray
    """About `scale` over the gene's mean count."""
    block_errors: np.ndarray
    """Blocks of cells × genes. The Gram matrix estimates the sampling covariance of `excess`."""


def tilt_counts(
    counts: np.ndarray, size_factors: np.ndarray, mean_proportions: np.ndarray, tilt_depth: float
) -> TiltedCounts:
    """Return the estimates for dense `counts`.

    They are noisy unless c < μ, so c is at most the gene's mean count at `tilt_depth`.
    """
    sizes = size_factors.astype(np.float32)[:, None]
    tilts = np.minimum(TILT, np.float32(tilt_depth) * mean_proportions)
    expected_counts = sizes * mean_proportions
    decays = np.maximum(1 - tilts / expected_counts, 1e-3)
    zeroth = np.exp(np.maximum(counts * np.log(decays), -30))  # The bound avoids subnormal numbers.
    factors = 1 / (decays * expected_counts)
    first = counts * zeroth * factors
    # A count is binomial given the cell's total, so its pairs number N(N - 1) and not N².
    second = first * (counts - 1) * factors * (sizes / (sizes - 1))
    return TiltedCounts(counts, expected_counts, decays, zeroth, first, second, tilts)


def compute_relative_residuals(tilted: TiltedCounts, basis: NuisanceBasis) -> np.ndarray:
    """Return an estimate of f minus its mean, which is bounded for extreme counts."""
    return basis.compute_residuals(tilted.first) / compute_response_slopes(tilted)


def compute_response_slopes(tilted: TiltedCounts) -> np.ndarray:
    """Return the derivative of f exp(-c f) at f = 1."""
    return np.exp(-tilted.tilts) * (1 - tilted.tilts)


def compute_size_residuals(residuals: np.ndarray, size_weights: np.ndarray) -> np.ndarray:
    """Return each cell's mean residual (column 0) and mean product of two genes' residuals."""
    squared_weights = size_weights**2
    means = residuals @ size_weights
    products = (means**2 - residuals**2 @ squared_weights) / max(1 - squared_weights.sum(), 1e-6)
    return np.column_stack([means, products])


def compute_block_errors(influences: np.ndarray, n_blocks: int) -> np.ndarray:
    """Return sums of the centered rows of `influences` in interleaved blocks of cells."""
    n_cells = len(influences)
    sums = np.zeros((n_blocks, *influences.shape[1:]), influences.dtype)
    for start in range(0, n_cells, n_blocks):
        sums[: n_cells - start] += influences[start : start + n_blocks]
    n_filled = min(n_blocks, n_cells)
    return sums * np.float32(np.sqrt(n_filled / (n_filled - 1)))


class _PairProducts:
    """The products of two tilted moments over pairs of different cells, by gene."""

    def __init__(self, tilted: TiltedCounts, basis: NuisanceBasis) -> None:
        self._basis = basis
        pair_weights = basis.cell_weights / np.float32(basis.pair_weight)
        other_zeroth = basis.sum_other_cells(tilted.zeroth)
        self._first_products = tilted.first * basis.sum_other_cells(tilted.first)
        self._second_sums = tilted.second * other_zeroth
        self.scale = pair_weights @ self._first_products
        """M_1²."""
        self.second = pair_weights @ self._second_sums
        """M_0 M_2."""
        self.noise_scale = pair_weights @ (tilted.first / tilted.expected_counts * other_zeroth)
        self._second_sums += tilted.zeroth * basis.sum_other_cells(tilted.second)

    def compute_influences(self, moment_ratios: np.ndarray) -> np.ndarray:
        """Return each cell's uncentered influence on `second` - `moment_ratios` × `scale`.

        That is the jackknife of a statistic of pairs: the mean over the pairs that the cell is in.
        """
        pair_sums = self._second_sums - 2 * moment_ratios * self._first_products
        return pair_sums / np.maximum(1 - self._basis.leverages, 0.1)[:, None]


def _weight_influences(influences: np.ndarray, cell_weights: np.ndarray) -> np.ndarray:
    """Return each cell's term of the sampling error."""
    return (influences - cell_weights @ influences) * cell_weights[:, None]


def _compute_size_weight_influences(
    residuals: np.ndarray, size_weights: np.ndarray, cell_weights: np.ndarray
) -> np.ndarray:
    """Return each cell's influence on the variance of the sizes, through `size_weights`.

    In a mixture, each cell raises the means of its state's markers, and so their size weights.
    """
    genes = np.flatnonzero(size_weights)
    residuals, weights = residuals[:, genes], size_weights[genes]
    other_residuals = (residuals @ weights)[:, None] - residuals * weights
    covariances = cell_weights @ (residuals * other_residuals)
    # A weight is a (1 - threshold / mean), whose derivative by the log mean is a minus the weight.
    slopes = weights.max(initial=0) - weights
    # The threshold moves with the means, so what they have in common changes no weight.
    covariances -= slopes @ covariances / max(slopes.sum(), 1e-12)
    return 2 * residuals @ (slopes * covariances)


def _compute_normalization_losses(
    squared_cvs: np.ndarray, proportions: np.ndarray, size_weights: np.ndarray
) -> np.ndarray:
    """Return how much of each gene's CV² the division by the cell's total has removed.

    A gene with the proportion p moves the total with it, and keeps 1 - 2 p of its CV². The variance
    of the size factor loses the mean of such losses, so dividing it out restores that mean.
    The result is linear in `squared_cvs`, whose last axis is the gene, so it applies to errors too.
    """
    level = (squared_cvs @ size_weights)[..., None]
    kept_fractions = 1 - 2 * proportions
    kept_squared_cvs = squared_cvs - 2 * level * (size_weights @ proportions)
    # Near p = 1/2, a gene's own CV² cannot be recovered, so a ridge penalty moves it to `level`.
    penalties = proportions**2
    true_squared_cvs = (kept_fractions * kept_squared_cvs + penalties * level) / (
        kept_fractions**2 + penalties
    )
    losses = 2 * proportions * true_squared_cvs
    return losses - (losses @ size_weights)[..., None]


def estimate_moments(
    tilted: TiltedCounts,
    basis: NuisanceBasis,
    size_factors: np.ndarray,
    size_weights: np.ndarray,
    n_blocks: int,
    profile_fraction: float,
) -> UnitMoments:
    """Return moments for sums over the genes of `tilted`, without block errors if `n_blocks` is 0.

    Variation common to the genes with `size_weights` is an error of the size factor. It multiplies
    each gene's 1 + CV² by 1 + its variance, and is divided out.

    These cells are `profile_fraction` of those that gave the genes' means and `size_weights`. The
    errors include a cell's whole effect through those, which all units of the profile share.
    """
    cell_weights, products = basis.cell_weights, _PairProducts(tilted, basis)
    scale, residuals = products.scale, compute_relative_residuals(tilted, basis)
    # Counts that share a total N have a relative covariance of -1 / N, which is no size error.
    _, squared_sizes = compute_size_residuals(residuals, size_weights).T
    squared_sizes = squared_sizes + (1 / size_factors).astype(np.float32)
    size_factor_ratio = max(1 + cell_weights @ squared_sizes, _MIN_SIZE_FACTOR_RATIO)

    # A cell also moves the gene's mean, so its influence is that on the gene's own ratio.
    # With few counts, `scale` can be negative. A true ratio is at most the number of cells.
    bounded_scale = np.maximum(abs(scale), _MIN_SCALE)
    own_ratios = np.clip(products.second / bounded_scale, -len(residuals), len(residuals))
    errors = _weight_influences(products.compute_influences(own_ratios), cell_weights)
    # The moments are divided by a squared mean whose error is correlated with theirs. For a marker
    # of k of the cells, that alone would raise 1 + CV² by 2 / k of its value. Counting noise causes
    # no such bias, and would only distort its estimate.
    squared_cvs = np.maximum(own_ratios - 1, max(size_weights @ (own_ratios - 1), 0))
    counting_noise = np.maximum(products.noise_scale / bounded_scale, 1e-12)
    biological_fractions = squared_cvs / (squared_cvs + counting_noise)
    bias = -2 * profile_fraction * biological_fractions * (cell_weights @ (errors * residuals))
    second = (products.second - bias) / size_factor_ratio

    block_errors = np.empty((0, len(scale)), np.float32)
    if n_blocks:
        size_influences = squared_sizes + _compute_size_weight_influences(
            residuals, size_weights, cell_weights
        )
        size_errors = _weight_influences(size_influences[:, None], cell_weights)
        block_errors = compute_block_errors(errors, n_blocks)
        block_errors -= compute_block_errors(size_errors, n_blocks) * second
        # The jackknife misses the second-order error, whose mean is `bias`. It dominates if states
        # have equal proportions. Alternating signs make it independent of the first-order error.
        signs = np.where(np.arange(n_blocks) % 2, np.float32(1), np.float32(-1))
        block_errors += np.outer(signs - signs.mean(), bias * _BIAS_RELATIVE_SD / n_blocks**0.5)
        block_errors /= size_factor_ratio
    proportions = tilted.expected_counts[0] / np.float32(size_factors[0])

    def restore_losses(values: np.ndarray) -> np.ndarray:
        losses = _compute_normalization_losses(values / bounded_scale, proportions, size_weights)
        return values + scale * losses

    excess = restore_losses(second - scale)
    return UnitMoments(scale, excess, products.noise_scale, restore_losses(block_errors))


def estimate_single_gene_moments(
    tilted: TiltedCounts,
    basis: NuisanceBasis,
    size_factors: np.ndarray,
    size_residuals: np.ndarray,
    size_weights: np.ndarray,
    n_blocks: int,
) -> UnitMoments:
    """Return moments for testing each gene of `tilted` by itself.

    The error of the size factor is removed by its covariance with each gene, to first order.
    `size_residuals` is a result of `compute_size_residuals`.
    """
    cell_weights, products = basis.cell_weights, _PairProducts(tilted, basis)
    scale, residuals = products.scale, compute_relative_residuals(tilted, basis)
    sizes, squared_sizes = size_residuals.T[..., None]
    # Counts that share a total N have a relative covariance of -1 / N, here in both terms.
    squared_sizes = squared_sizes - (1 / size_factors[:, None]).astype(np.float32)
    other_residuals = (sizes - residuals * size_weights) / np.maximum(1 - size_weights, 1e-3)
    covariance_scale = 2 * (cell_weights @ tilted.first) * np.exp(-tilted.tilts)
    size_terms = residuals * other_residuals * covariance_scale - squared_sizes * scale
    excess, n_counts = products.second - scale, tilted.counts.sum(axis=0)
    moment_ratios = 1 + np.maximum(excess, 0) * n_counts / (abs(scale) * n_counts + _PRIOR_COUNTS)
    size_terms *= moment_ratios
    excess -= cell_weights @ size_terms
    influences = products.compute_influences(moment_ratios) - size_terms
    block_errors = compute_block_errors(_weight_influences(influences, cell_weights), n_blocks)
    return UnitMoments(scale, excess, products.noise_scale, block_errors)


@cache
def _tabulate_lognormal() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return log-normal variances, log(1 + CV²) of their tilted distributions, and the slopes."""
    variances = np.linspace(0, 9, 901)
    nodes, node_weights = np.polynomial.hermite_e.hermegauss(120)
    fold_changes = np.exp(np.sqrt(variances)[:, None] * nodes - variances[:, None] / 2)
    weights = node_weights * np.exp(-TILT * fold_changes)
    zeroth, first, second = ((weights * fold_changes**power).sum(axis=1) for power in range(3))
    tilted_logs = np.log(zeroth * second / first**2)
    return variances, tilted_logs, np.gradient(variances, tilted_logs)


def convert_to_log_variance(squared_cvs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the variance of the log-normal with these tilted CV², and its derivative by them.

    A negative CV², which sampling error can produce, is returned unchanged.
    """
    variances, tilted_logs, gradients = _tabulate_lognormal()
    positive = np.maximum(squared_cvs, 0)
    logs = np.log1p(positive)
    slopes = np.interp(logs, tilted_logs, gradients) / (1 + positive)
    return np.interp(logs, tilted_logs, variances) + np.minimum(squared_cvs, 0), slopes
