"""The summary of one unit's counts, from which its spread in any pair is computed."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import NamedTuple

import numpy as np

from ..basis import NuisanceBasis
from ..inputs import EstimatorInput
from .axes import DominantAxes, FoldedCells, estimate_dominant_axes
from .cells import CellCounts
from .gene_sets import GeneSets, GeneSetStack
from .moments import (
    TiltedCounts,
    UnitMoments,
    compute_block_errors,
    compute_relative_residuals,
    compute_response_slopes,
    convert_to_log_variance,
    estimate_moments,
    tilt_counts,
)
from .profiles import GeneProfile
from .regression import LevelFit, compute_precisions

# With fewer genes, every single gene would be a dominant principal axis.
_MIN_GENES_FOR_LOCAL_RADIUS = 25


class UnitSummary(NamedTuple):
    """The sufficient statistics of one unit."""

    moments: dict[float, UnitMoments]
    """By tilt depth."""
    axes: DominantAxes
    """For all genes, and then for each gene set."""


def _fold_cells(
    tilted: TiltedCounts, basis: NuisanceBasis, size_weights: np.ndarray
) -> FoldedCells:
    # An unbiased estimate of (f exp(-c f))² is the second moment at twice the tilt.
    counts = tilted.counts
    squares = counts * (counts - 1)
    entries = np.nonzero(counts > 2)
    squares[entries] *= (2 * tilted.decays[entries] - 1) ** (counts[entries] - 2)
    counting_noise = tilted.first**2 - squares / tilted.expected_counts**2
    entry_noise = counting_noise / compute_response_slopes(tilted) ** 2
    residuals = compute_relative_residuals(tilted, basis)
    return FoldedCells(residuals, entry_noise, basis.cell_weights, size_weights)


def _estimate_axes(
    tilted: TiltedCounts,
    basis: NuisanceBasis,
    profile: GeneProfile,
    gene_sets: GeneSets,
    n_blocks: int,
) -> DominantAxes:
    """Return the axes of the size genes, which stand for all genes, and then of each gene set."""
    axes = DominantAxes.create_unmeasured(gene_sets.n_results, n_blocks)
    size_genes = np.flatnonzero(profile.size_weights)
    genes = np.unique(
        np.concatenate([size_genes, *(stack.genes for stack in gene_sets.stacks)], None)
    )
    tilted = TiltedCounts._make(array.take(genes, axis=-1) for array in tilted)
    cells = _fold_cells(tilted, basis, profile.size_weights[genes])

    def estimate_stack(stack: GeneSetStack, gene_weights: np.ndarray) -> None:
        weights = gene_weights[stack.genes] * stack.is_member
        is_measured = np.count_nonzero(weights, axis=1) >= _MIN_GENES_FOR_LOCAL_RADIUS
        if not is_measured.any():
            return
        weights, columns = weights[is_measured], np.searchsorted(genes, stack.genes[is_measured])
        weights /= weights.sum(axis=1, keepdims=True)
        result = estimate_dominant_axes(cells, columns, weights, with_errors=n_blocks > 0)
        if n_blocks:
            result = result._replace(errors=compute_block_errors(result.errors, n_blocks))
        for output, values in zip(axes, result, strict=True):
            output[..., stack.set_indices[is_measured]] = values

    is_member = np.ones((1, len(size_genes)), bool)
    estimate_stack(GeneSetStack(np.array([0]), size_genes[None], is_member), profile.size_weights)
    precisions = compute_precisions(profile.inclusion_weights, profile.inverse_counts)
    for stack in gene_sets.iterate_stacks():
        estimate_stack(stack, precisions)
    return axes


def build_count_basis(
    cell_counts: CellCounts, profile: GeneProfile, inputs: EstimatorInput
) -> NuisanceBasis:
    """Return the nuisance regression of a unit. Switches are detected in the top genes."""

    def compute_root_proportions() -> np.ndarray:
        counts = cell_counts.to_dense(profile.genes[profile.size_weights > 0])
        return np.sqrt(counts / cell_counts.size_factors[:, None])

    cell_weights = cell_counts.compute_cell_weights()
    return inputs.build_basis(cell_counts.cells, cell_weights, compute_root_proportions)


def summarize_unit(
    cell_counts: CellCounts,
    profile: GeneProfile,
    tilt_depths: Collection[float],
    gene_sets: GeneSets,
    n_blocks: int,
    inputs: EstimatorInput,
    profile_fraction: float = 1,
) -> UnitSummary:
    """Return the summary on the genes of `profile`, of whose cells these are `profile_fraction`."""
    basis = build_count_basis(cell_counts, profile, inputs)
    counts, sizes = cell_counts.to_dense(profile.genes), cell_counts.size_factors
    moments = {}
    # The profile's own depth is the largest, so `tilted` has that one after the loop.
    for tilt_depth in sorted({*tilt_depths, profile.tilt_depth}):
        tilted = tilt_counts(counts, sizes, profile.proportions, tilt_depth)
        moments[tilt_depth] = estimate_moments(
            tilted, basis, sizes, profile.size_weights, n_blocks, profile_fraction
        )
    if not inputs.with_local_radius:
        return UnitSummary(moments, DominantAxes.create_unmeasured(gene_sets.n_results, n_blocks))
    return UnitSummary(moments, _estimate_axes(tilted, basis, profile, gene_sets, n_blocks))


def stack_moments(
    summaries: list[UnitSummary], tilt_depth: float, *, with_errors: bool
) -> UnitMoments:
    """Return the moments of `summaries` at `tilt_depth`, with an axis of units before the genes."""
    moments = [summary.moments[tilt_depth] for summary in summaries]
    if not with_errors:
        moments = [unit._replace(block_errors=unit.block_errors[:0]) for unit in moments]
    return UnitMoments._make(np.stack(arrays, axis=-2) for arrays in zip(*moments, strict=True))


def stack_axes(unit_axes: Sequence[DominantAxes]) -> DominantAxes:
    """Return `unit_axes` with a last axis of units."""
    return DominantAxes._make(np.stack(arrays, axis=-1) for arrays in zip(*unit_axes, strict=True))


def compute_squared_lengths(
    fit: LevelFit, axes: DominantAxes, visibilities: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return measures × sets × units × pairs, and the errors of that with an axis of blocks second.

    `axes` is a result of `stack_axes`. The local radius excludes the variance along the
    dominant axes: all of it, or the part `visibilities`, which is pairs × axes × sets.
    """
    axis_fractions = axes.excluded_fractions[-1, ..., None]
    axis_errors = axes.errors[: len(fit.squared_cv_errors), ..., None]
    if visibilities is not None:
        relative_errors = axis_errors / np.maximum(axis_fractions, 1e-12)
        last_axis_weights = -np.diff(visibilities, axis=1, append=0)
        axis_fractions = axes.excluded_fractions.transpose(1, 2, 0) @ last_axis_weights.T
        axis_errors = relative_errors * axis_fractions
    dispersions, slopes = convert_to_log_variance(fit.squared_cvs)
    dispersion_errors = fit.squared_cv_errors * slopes
    squared_cvs = np.expm1(dispersions)
    axis_factors = 1 + squared_cvs * axis_fractions
    radius_errors = (
        dispersion_errors * (1 - axis_fractions) - squared_cvs * axis_errors
    ) / axis_factors
    # If the axes have all variance, the radius must be 0. Its log would magnify a rounding error.
    radii = (dispersions - np.log(axis_factors)) * (axis_fractions != 1)
    return np.array([radii, dispersions]), np.array([radius_errors, dispersion_errors])
