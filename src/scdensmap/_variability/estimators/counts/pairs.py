"""The spreads of a pool's units in each pair of pools, with the confounders balanced in steps."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ..units import DISPERSION_INDEX, ArmLevels, CountDiagnostics
from .axes import compute_axis_visibility
from .confounders import (
    Tissue,
    compute_ambient_attenuation,
    compute_imbalance_weights,
    estimate_ambient_fractions,
)
from .gene_sets import GeneSetStack
from .moments import UnitMoments
from .pools import Pool
from .regression import (
    GeneStatistics,
    GeneWeights,
    compute_pair_weights,
    estimate_curvature_errors,
    fit_gene_sets,
)
from .summaries import compute_squared_lengths, stack_axes, stack_moments


class Pair(NamedTuple):
    """The pools whose shared genes a pool is measured on. It is one of them, except in a trend."""

    left: Pool
    right: Pool
    tilt_depth: float
    trend_pools: tuple[Pool, ...] = ()
    """All pools of a trend. A confounder can peak between its ends, so all are balanced."""


class PoolTable:
    """The statistics of all measured pools, as arrays with a row for each pool."""

    def __init__(self, pools: Sequence[Pool], tissue: Tissue, damage_genes: np.ndarray) -> None:
        self.tissue, self.damage_genes = tissue, damage_genes
        self.rows = {pool: row for row, pool in enumerate(pools)}
        self.ambient_ratios = np.array([pool.profile.ambient_ratios for pool in pools])
        self.cell_confounders = np.array([pool.profile.cell_confounders for pool in pools])
        self.axis_statistics = np.array([_summarize_axes(pool) for pool in pools])
        self._genes = np.unique(np.concatenate([pool.profile.gene_profile.genes for pool in pools]))
        shape = len(GeneStatistics._fields), len(pools), len(self._genes)
        self._gene_statistics = np.zeros(shape, np.float32)
        for row, pool in enumerate(pools):
            columns = np.searchsorted(self._genes, pool.profile.gene_profile.genes)
            self._gene_statistics[:, row, columns] = _summarize_genes(pool)

    def get_gene_statistics(self, rows: np.ndarray, genes: np.ndarray) -> GeneStatistics:
        """Return the statistics of the pools at `rows`. They are 0 outside a pool's top genes."""
        distinct_rows = rows[:1] if (rows == rows[0]).all() else rows
        columns = np.searchsorted(self._genes, genes)
        return GeneStatistics._make(
            statistic[distinct_rows].take(columns, axis=1) for statistic in self._gene_statistics
        )


def _summarize_genes(pool: Pool) -> GeneStatistics:
    profile = pool.profile.gene_profile
    noise_scales = [summary.moments[profile.tilt_depth].noise_scale for summary in pool.summaries]
    return GeneStatistics.from_profile(
        profile, np.average(noise_scales, axis=0, weights=pool.unit_sizes), sum(pool.unit_sizes)
    )


def _summarize_axes(pool: Pool) -> np.ndarray:
    """Return each axis's mean variance and the median detection limit (rows) for each gene set."""
    variances = [summary.axes.variances for summary in pool.summaries]
    limits = [summary.axes.detection_limit for summary in pool.summaries]
    return np.vstack([np.mean(variances, axis=0), np.median(limits, axis=0)])


class _PairEstimates(NamedTuple):
    """The first axis is the gene set and the last is the pair. The others are as in `ArmLevels`."""

    squared_lengths: np.ndarray
    block_errors: np.ndarray
    """Sets × measures × blocks × units × pairs."""
    noise_variances: np.ndarray
    n_effective_genes: np.ndarray
    mean_proportions: np.ndarray
    confounder_levels: np.ndarray


def _estimate_noise(
    pool: Pool,
    moments: UnitMoments,
    weights: GeneWeights,
    noise_factors: np.ndarray,
    dispersions: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `noise_variances`, `n_effective_genes` and `mean_proportions` for each gene set."""
    # The profile's proportions are relative to the depth without the damage genes.
    proportions = pool.profile.gene_profile.proportions * (1 - pool.profile.cell_confounders[1, 0])
    all_genes = np.arange(len(proportions))[None]
    all_genes_stack = GeneSetStack(np.array([0]), all_genes, np.ones(all_genes.shape, bool))
    noise_scales = np.empty(dispersions.shape, np.float32)
    n_effective_genes = np.empty_like(noise_scales[:, 0])
    mean_proportions = np.empty_like(dispersions[:, 0])
    for stack in (all_genes_stack, *pool.gene_sets.stacks):
        precisions, indices = stack.gather_weights(weights.precisions), stack.set_indices
        is_used = precisions > 0
        with np.errstate(invalid="ignore", divide="ignore"):
            scales = stack.sum_members(moments.scale, precisions)
            noise_scales[indices] = stack.sum_members(moments.noise_scale, precisions) / scales
            n_effective_genes[indices] = precisions.sum(axis=1) ** 2 / (precisions**2).sum(axis=1)
            proportion_sums = np.vecmat(proportions[stack.genes], is_used)
            mean_proportions[indices] = proportion_sums / is_used.sum(axis=1)
    with np.errstate(invalid="ignore", divide="ignore"):
        noise = (1 + np.maximum(noise_factors, 0)) * noise_scales
        noise_variances = np.log1p(noise * np.exp(-dispersions))
    return noise_variances, np.nan_to_num(n_effective_genes), mean_proportions


def _estimate_at_depth(pool: Pool, pairs: list[Pair], table: PoolTable) -> _PairEstimates:
    """Return the estimates for `pairs`, which all have the same tilt depth."""
    profile, tilt_depth = pool.profile.gene_profile, pairs[0].tilt_depth
    rows = np.array([[table.rows[pair.left], table.rows[pair.right]] for pair in pairs]).T
    left, right = (table.get_gene_statistics(arm_rows, profile.genes) for arm_rows in rows)
    shape = len(pairs), len(profile.genes)
    weights = GeneWeights._make(
        np.broadcast_to(array, shape) for array in compute_pair_weights(left, right)
    )
    is_cytoplasmic = ~np.isin(profile.genes, table.damage_genes)
    cytoplasmic_weights = GeneWeights._make(array * is_cytoplasmic for array in weights)
    trend_rows = np.array([[table.rows[other]] for other in pairs[0].trend_pools])
    ambient_fractions = estimate_ambient_fractions(
        table.tissue,
        pool.profile.ambient_ratios,
        table.ambient_ratios[trend_rows if len(trend_rows) else rows],
    )
    attenuations = compute_ambient_attenuation(
        ambient_fractions, profile.proportions, table.tissue.ambient_proportions[profile.genes]
    )
    axis_statistics = table.axis_statistics[rows]
    visibilities = compute_axis_visibility(axis_statistics[:, :, :-1], axis_statistics[:, :, -1:])

    # The steps are measures × sets × units × pairs.
    moments = stack_moments(pool.summaries, tilt_depth, with_errors=True)
    fit = fit_gene_sets(moments, weights, 1, pool.gene_sets)
    axes = stack_axes([summary.axes for summary in pool.summaries])
    squares, errors = compute_squared_lengths(fit, axes, visibilities)
    cleaned_moments = UnitMoments._make(
        array * pool.profile.cleaned_scales
        for array in stack_moments(pool.cleaned_summaries, tilt_depth, with_errors=False)
    )
    cleaned_axes = stack_axes(
        [
            summary.axes._replace(errors=summary.axes.errors[:0])
            for summary in pool.cleaned_summaries
        ]
    )

    def estimate_cleaned(step_weights: GeneWeights, factors: np.ndarray | float = 1) -> np.ndarray:
        cleaned_fit = fit_gene_sets(cleaned_moments, step_weights, factors, pool.gene_sets)
        return compute_squared_lengths(cleaned_fit, cleaned_axes, visibilities)[0]

    balanced_squares = [
        estimate_cleaned(weights),
        estimate_cleaned(cytoplasmic_weights),
        estimate_cleaned(cytoplasmic_weights, attenuations),
    ]
    # The ambient step is proportional to the imbalance already.
    imbalances = np.ones((len(balanced_squares), len(pairs)))
    if not len(trend_rows):
        imbalances[:2] = compute_imbalance_weights(*table.cell_confounders[rows]).T
    changes = np.diff([squares, *balanced_squares], axis=0) * imbalances[:, None, None, None]
    fit_without_errors = fit._replace(squared_cv_errors=fit.squared_cv_errors[:0])
    resolved_squares, _ = compute_squared_lengths(fit_without_errors, axes)
    curvature_errors = estimate_curvature_errors(cleaned_moments, weights, profile, tilt_depth)
    noise_change = curvature_errors * np.exp(-squares)
    all_changes = [*changes, resolved_squares - squares, noise_change, -2 * noise_change]
    steps = squares + np.nan_to_num(all_changes).cumsum(axis=0)

    cell_levels = np.broadcast_to(pool.profile.cell_confounders[:, :1], (2, len(pairs)))
    confounder_levels = np.vstack([cell_levels, ambient_fractions[:1]])
    return _PairEstimates(
        np.moveaxis(np.array([squares, *steps]), 2, 0),
        np.moveaxis(errors, 2, 0),
        *_estimate_noise(pool, moments, weights, fit.noise_factors, squares[DISPERSION_INDEX]),
        np.broadcast_to(confounder_levels, (pool.gene_sets.n_results, *confounder_levels.shape)),
    )


def estimate_pool_levels(pool: Pool, pairs: list[Pair], table: PoolTable) -> ArmLevels:
    """Return the levels of `pool` in each of `pairs`, for all genes and for each gene set."""
    tilt_depths = np.array([pair.tilt_depth for pair in pairs])
    index_groups = [np.flatnonzero(tilt_depths == depth) for depth in np.unique(tilt_depths)]
    parts = [
        _estimate_at_depth(pool, [pairs[index] for index in indices], table)
        for indices in index_groups
    ]
    order = np.argsort(np.concatenate(index_groups))
    squares, errors, *diagnostics = (
        np.concatenate(arrays, axis=-1)[..., order] for arrays in zip(*parts, strict=True)
    )
    is_partner = np.array([pair.left is not pair.right for pair in pairs])
    variances = (errors**2).sum(axis=2)
    unit_errors = (errors / np.sqrt(variances[:, :, None] + 1e-30))[..., is_partner]
    n_pairs = np.isfinite(unit_errors[:, :, 0]).sum(axis=-1)
    squared_sums = (np.nansum(unit_errors, axis=-1) ** 2).sum(axis=2)
    correlations = (squared_sums - n_pairs) / np.maximum(n_pairs * (n_pairs - 1), 1)
    # On its own genes, a pool has the same errors with every partner.
    correlations[n_pairs == 0] = 1
    return ArmLevels(squares, variances, correlations.mean(axis=2), CountDiagnostics(*diagnostics))
