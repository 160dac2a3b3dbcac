"""The fraction of a unit's biological variance that lies between neighboring cells.

Counting noise determines which cells appear nearest, so a neighbor search would be biased. Instead,
a cell is assumed to match its neighbors along the few axes that dominate the unit, such as a
gradient or a split into sub-states, and to be independent of them along all other axes. With λ the
biological variance along each principal axis, the local variance r then solves

    r = Σ min(λ, r / 10).
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ...._kernels.orthonormal import orthonormalize_rows
from .regression import compute_precisions

# Among a few hundred cells, neighbors can match along about this many axes.
_N_MATCHED_AXES = 10
# This is below `_N_MATCHED_AXES`, because the error of r diverges as the two become equal.
_N_FITTED_AXES = 7
_N_FOLDS = 5
_N_POWER_ITERATIONS = 5
# An axis is significant if its held-out variance exceeds this many standard errors.
_MIN_AXIS_Z_SCORE = 3
# The estimate of an axis becomes unbiased between these multiples of the detection limit.
_VISIBILITY_RANGE = (6, 12)


class DominantAxes(NamedTuple):
    """The principal axes of one unit. The last axis of each array is the gene set."""

    excluded_fractions: np.ndarray
    """Row k is the fraction of the biological variance that the first k + 1 axes exclude."""
    errors: np.ndarray
    """Each cell's or block's term of the sampling error of the last of `excluded_fractions`."""
    variances: np.ndarray
    """Row k is the largest variance along a significant axis from the k-th on, or 0."""
    detection_limit: np.ndarray
    """The variance below which an axis cannot be told from noise."""

    @classmethod
    def create_unmeasured(cls, n_sets: int, n_blocks: int) -> DominantAxes:
        """Return the result for sets that have too few genes for a local radius."""
        fractions, limits = np.full((_N_FITTED_AXES, n_sets), np.nan), np.full(n_sets, np.inf)
        return cls(fractions, np.zeros((n_blocks, n_sets)), np.zeros_like(fractions), limits)


def _split_into_folds(values: np.ndarray) -> np.ndarray:
    """Return … × folds × cells per fold from `values` (cells × …), padded with zeros."""
    fold_size = -(-len(values) // _N_FOLDS)
    folds = np.zeros((*values.shape[1:], _N_FOLDS, fold_size), np.float32)
    for fold in range(_N_FOLDS):
        fold_values = values[fold::_N_FOLDS]
        folds[..., fold, : len(fold_values)] = fold_values.T
    return folds


def _sum_other_folds(values: np.ndarray) -> np.ndarray:
    """Return for each fold (axis 1) the sum over the other folds."""
    return values.sum(axis=1, keepdims=True) - values


class FoldedCells:
    """The terms of one unit that all gene sets share, weighted by cell and split into folds.

    `relative_residuals` has each proportion over its gene's mean, minus 1, and `entry_noise` has
    the counting variance of each entry. A cell's size, which is the mean of its row weighted by
    `size_weights`, is subtracted from that row.
    """

    def __init__(
        self,
        relative_residuals: np.ndarray,
        entry_noise: np.ndarray,
        cell_weights: np.ndarray,
        size_weights: np.ndarray,
    ) -> None:
        self.n_cells, self.size_weights = len(cell_weights), size_weights
        self.weights = _split_into_folds(cell_weights)
        root_weights = np.sqrt(self.weights)
        centered = relative_residuals - (relative_residuals @ size_weights)[:, None]
        self.residuals = _split_into_folds(centered) * root_weights
        self.noise = _split_into_folds(entry_noise) * self.weights
        self.size_noise = _split_into_folds(entry_noise @ size_weights**2) * self.weights
        self.fold_noise = self.noise.sum(axis=2)
        self.gene_variances = np.einsum("gfi,gfi->g", self.residuals, self.residuals)
        # The noise of an entry is partly in the cell's size, which was subtracted.
        self.noise_fractions = 1 - 2 * size_weights
        self.gene_noise = self.fold_noise.sum(axis=1) * self.noise_fractions
        shape = self.n_cells, _N_FITTED_AXES
        scores = _split_into_folds(np.random.default_rng(0).standard_normal(shape, np.float32))
        fold_axes = self.residuals.swapaxes(0, 1) @ (scores * root_weights).transpose(1, 2, 0)
        self.initial_axes = _sum_other_folds(fold_axes.swapaxes(0, 1))


def _fit_principal_axes(
    residuals: np.ndarray, initial_axes: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return sets × folds × axes × genes, and each axis's sum of squares in its training cells.

    `residuals` is sets × genes × folds × cells per fold. A fold's axes are fitted to the others.
    """
    n_sets, n_genes, _, fold_size = residuals.shape
    flat_residuals = residuals.reshape(n_sets, n_genes, -1)
    covariances = None
    if _N_FOLDS * fold_size > n_genes:  # They then take fewer operations than the residuals.
        by_fold = residuals.swapaxes(1, 2)
        covariances = _sum_other_folds(by_fold @ by_fold.mT)

    def multiply_covariances(axes: np.ndarray) -> np.ndarray:
        if covariances is not None:
            return axes @ covariances
        scores = axes.reshape(n_sets, -1, n_genes) @ flat_residuals
        folds = np.arange(_N_FOLDS)
        scores.reshape(*axes.shape[:3], _N_FOLDS, fold_size)[:, folds, :, folds] = 0
        return (scores @ flat_residuals.mT).reshape(axes.shape)

    products = initial_axes
    for _ in range(_N_POWER_ITERATIONS):
        axes = np.ascontiguousarray(products)
        orthonormalize_rows(axes.reshape(-1, _N_FITTED_AXES, n_genes))
        products = multiply_covariances(axes)
    sums_of_squares, rotations = np.linalg.eigh(products @ axes.mT)
    return rotations[..., ::-1].mT.copy() @ axes, sums_of_squares[..., ::-1]


def _compute_slope_weights(gene_weights: np.ndarray, gene_noise: np.ndarray) -> np.ndarray:
    """Return the weights of the genes' variances that give the noise proportional to counting's."""
    precisions = compute_precisions(gene_weights, gene_noise)
    mean_noise = np.average(gene_noise, axis=1, weights=precisions, keepdims=True)
    weights = precisions * (gene_noise - mean_noise)
    slope_norms = np.maximum(np.vecdot(weights, gene_noise), 1e-12)
    return weights * (np.vecdot(gene_weights, gene_noise) / slope_norms)[:, None]


def estimate_dominant_axes(
    cells: FoldedCells, genes: np.ndarray, gene_weights: np.ndarray, *, with_errors: bool
) -> DominantAxes:
    """Estimate the variance along the dominant axes of each set, by cross-validation.

    `genes` and `gene_weights` are sets × members, and each row of the weights sums to 1. In the
    subscripts, s is the set, f the fold, k the axis, g the gene and i the cell.
    """
    gene_scales = np.sqrt(gene_weights)
    residuals = cells.residuals[genes]
    residuals *= gene_scales[:, :, None, None]
    initial_axes = cells.initial_axes[genes] * gene_scales[:, :, None, None]
    axes, training_squares = _fit_principal_axes(residuals, initial_axes.transpose(0, 2, 3, 1))
    residuals = residuals.swapaxes(1, 2)
    scores = axes @ residuals
    gene_squares = axes * (scores @ residuals.mT)

    # An axis has the loadings `direct_loadings` on its set, minus `size_loadings` × `size_weights`
    # on all genes. Their square is `member_squares` plus the square of the second term.
    size_weights = cells.size_weights[genes]
    direct_loadings = axes * gene_scales[:, None, None]
    size_loadings = direct_loadings.sum(axis=3)
    cross_terms = 2 * size_loadings[..., None] * size_weights[:, None, None]
    member_squares = direct_loadings * (direct_loadings - cross_terms)
    fold_noise, fold_size_noise = cells.fold_noise[genes].mT, cells.size_noise.sum(axis=1)[None]

    def compute_axis_noise(gene_noise: np.ndarray, size_noise: np.ndarray) -> np.ndarray:
        return np.matvec(member_squares, gene_noise) + size_loadings**2 * size_noise[..., None]

    # An axis overestimates the variance in its training cells and underestimates it in held-out
    # cells. In a spiked covariance model, the two errors cancel in the geometric mean. That mean is
    # used only for significant axes, and is limited to twice the held-out variance.
    training_squares = training_squares - compute_axis_noise(
        _sum_other_folds(fold_noise), _sum_other_folds(fold_size_noise)
    )
    training_variance = (training_squares / (1 - cells.weights.sum(axis=1))[:, None]).mean(axis=1)
    held_out_noise = compute_axis_noise(fold_noise, fold_size_noise).sum(axis=1)
    held_out_variance = gene_squares.sum(axis=(1, 3)) - held_out_noise
    squared_weight = (cells.weights**2).sum()
    null_standard_error = held_out_noise * np.sqrt(2 * squared_weight)
    is_significant = held_out_variance > _MIN_AXIS_Z_SCORE * null_standard_error
    variance_ratio = training_variance / np.where(is_significant, held_out_variance, np.inf)
    corrections = np.sqrt(np.clip(variance_ratio, 0, 4))
    axis_variances = held_out_variance * corrections

    # Technical noise is fitted to the genes' variances outside the axes, whose loadings can also
    # rise with noise. A gene's term is from held-out cells: squared loadings favor noisy genes.
    gene_terms = np.vecmat(corrections[:, None], gene_squares) - fold_noise * (
        np.vecmat(corrections[:, None], member_squares)
        + np.matvec(size_loadings**2, corrections)[..., None] * size_weights[:, None] ** 2
    )
    slope_weights = _compute_slope_weights(gene_weights, cells.gene_noise[genes])
    axis_slopes = np.vecdot(gene_terms.sum(axis=1) / np.maximum(gene_weights, 1e-12), slope_weights)
    total_weights = gene_weights - slope_weights
    excess_variances = (cells.gene_variances - cells.gene_noise)[genes]
    totals = np.vecdot(excess_variances, total_weights) - fold_size_noise.sum() + axis_slopes

    # Column k of `candidates` solves for r with the first k + 1 axes. The smallest is the solution.
    unmatched_fractions = 1 - np.cumsum(is_significant, axis=1) / _N_MATCHED_AXES
    candidates = (totals[:, None] - axis_variances.cumsum(axis=1)) / unmatched_fractions
    solutions = np.maximum(np.minimum.accumulate(candidates.T), 0)
    last_axes, local_variances = candidates.argmin(axis=1), solutions[-1]
    has_axes = (totals > local_variances) & is_significant.any(axis=1)
    inverse_totals = 1 / np.where(has_axes, totals, np.inf)
    local_fractions = local_variances * inverse_totals

    errors = np.zeros((cells.n_cells * with_errors, len(genes)))
    if with_errors and len(sets := np.flatnonzero(has_axes)):
        noise = cells.noise[genes[sets]].swapaxes(1, 2)
        squares = cells.residuals[genes[sets]].swapaxes(1, 2) ** 2
        weights = total_weights[sets, None]
        total_by_cell = np.vecmat(weights, squares) - cells.size_noise
        total_by_cell -= np.vecmat(weights * cells.noise_fractions[genes[sets, None]], noise)
        total_by_cell += axis_slopes[sets, None, None] * cells.weights
        axis_weights = (corrections * (np.arange(_N_FITTED_AXES) <= last_axes[:, None]))[sets, None]
        explained_by_cell = (
            np.vecmat(axis_weights, scores[sets] ** 2)
            - np.vecmat(np.vecmat(axis_weights, member_squares[sets]), noise)
            - np.vecdot(axis_weights, size_loadings[sets] ** 2)[..., None] * cells.size_noise
        )
        unmatched = unmatched_fractions[sets, last_axes[sets]]
        cell_errors = local_fractions[sets] * total_by_cell.T
        cell_errors -= (total_by_cell - explained_by_cell).T / unmatched
        errors[:, sets] = cell_errors.reshape(-1, len(sets))[: cells.n_cells] * inverse_totals[sets]
    aspect_ratios = squared_weight * np.vecdot(gene_weights, gene_weights)
    limits = np.vecdot(cells.gene_variances[genes], gene_weights) * np.sqrt(aspect_ratios)
    excluded_fractions = has_axes * np.maximum(1 - solutions * inverse_totals, 0)
    variances = np.maximum.accumulate(axis_variances.T[::-1])[::-1]
    return DominantAxes(excluded_fractions, errors, variances, limits)


def compute_axis_visibility(variances: np.ndarray, limits: np.ndarray) -> np.ndarray:
    """Return from 0 to 1 whether both arms of a pair (rows) would detect the k-th axis of either.

    Fewer or shallower cells reveal fewer axes. An axis that only one arm could reveal must stay in
    the local radius of both, or the difference in resolution would count as one in spread.
    """
    multiples = np.nan_to_num(variances.max(axis=0) / limits.max(axis=0))
    return np.interp(multiples, _VISIBILITY_RANGE, (0, 1))
