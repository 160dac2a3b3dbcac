"""The squared local radius of each patch and of its cells, on one scale for all patches.

A test compares two groups on the genes that they share. In the same way, each patch is compared
with a fixed set of *reference patches*, pair by pair. Its level is the mean over the references of
that ratio times the reference's own level. A patch's own genes would not do, because a patch that
expresses more variable genes would seem more variable.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._backend.cpu import CpuBackend
from ..estimators.counts.axes import DominantAxes
from ..estimators.counts.cells import CellCounts
from ..estimators.counts.gene_sets import GeneSets
from ..estimators.counts.moments import UnitMoments
from ..estimators.counts.profiles import GeneProfile
from ..estimators.counts.regression import GeneStatistics, compute_pair_weights, fit_levels
from ..estimators.counts.summaries import compute_squared_lengths, stack_axes, summarize_unit
from ..estimators.inputs import EstimatorInput
from ..estimators.units import LOCAL_RADIUS_INDEX

# Pairs share different genes, so their ratios of variances disagree by about this fraction even
# without sampling error. It bounds the weight of a pair.
_PAIR_DISAGREEMENT = 0.1
_N_LEVEL_ITERATIONS = 4


class PatchSummary(NamedTuple):
    """The statistics of one patch. Each cell is one block of the errors."""

    cells: np.ndarray
    df: int
    """The number of cells, minus that of their batches."""
    genes: np.ndarray
    statistics: GeneStatistics
    moments: UnitMoments
    axes: DominantAxes


class _PairVariances(NamedTuple):
    """The squared local radii of a patch and of each reference, on the genes of their pair."""

    own: np.ndarray
    own_errors: np.ndarray
    """Cells × references."""
    references: np.ndarray


class CellVariances(NamedTuple):
    """The squared local radius of a patch by cell: it is the mean of `values`."""

    cells: np.ndarray
    values: np.ndarray
    df: int


def summarize_patch(
    cell_counts: CellCounts, profile: GeneProfile, tilt_depth: float, inputs: EstimatorInput
) -> PatchSummary:
    """Return the summary of a patch at `tilt_depth`, or at its own tilt depth if that is lower."""
    n_cells = len(cell_counts.cells)
    profile = profile._replace(tilt_depth=min(profile.tilt_depth, tilt_depth))
    summary = summarize_unit(cell_counts, profile, (), GeneSets(), n_cells, inputs)
    moments, axes = summary.moments[profile.tilt_depth], summary.axes
    statistics = GeneStatistics.from_profile(profile, moments.noise_scale, n_cells)
    axes = DominantAxes._make(array[..., 0] for array in axes)
    # With too few genes for a local radius, no axis is excluded.
    axes = axes._replace(excluded_fractions=np.nan_to_num(axes.excluded_fractions))
    assert inputs.batch_codes is not None
    df = n_cells - len(np.unique(inputs.batch_codes[cell_counts.cells]))
    return PatchSummary(cell_counts.cells, df, profile.genes, statistics, moments, axes)


def _compute_standard_error(pairs: _PairVariances) -> float:
    """Return the standard error of the patch's variance in a typical pair."""
    errors = np.sqrt((pairs.own_errors**2).sum(axis=0))
    return float(np.median(errors[np.isfinite(errors)])) if np.isfinite(errors).any() else np.nan


def _average_pairs(
    pairs: _PairVariances, factors: np.ndarray | float, reference_weights: np.ndarray
) -> np.ndarray:
    """Return each cell's weighted mean over the pairs of its jackknife value times `factors`."""
    values = (pairs.own + len(pairs.own_errors) * pairs.own_errors) * factors
    is_valid = np.isfinite(values).all(axis=0)
    if not is_valid.any():
        return np.full(len(values), np.nan)
    sampling_variances = (pairs.own_errors[:, is_valid] ** 2).sum(axis=0)
    disagreement = _PAIR_DISAGREEMENT * np.median(pairs.own[is_valid])
    weights = reference_weights[is_valid] / (sampling_variances + disagreement**2 + 1e-12)
    return values[:, is_valid] @ (weights / weights.sum())


class ReferencePatches:
    """The patches that every patch is compared with, and their levels."""

    def __init__(self, patches: list[PatchSummary], cpu: CpuBackend) -> None:
        self._weights = np.array([patch.df for patch in patches])
        self._axes = stack_axes([patch.axes._replace(errors=np.zeros(0)) for patch in patches])
        self._genes = np.unique(np.concatenate([patch.genes for patch in patches]))
        # The extra last column stays 0, for the genes of no reference.
        shape = len(patches), len(self._genes) + 1
        self._statistics = np.zeros((len(GeneStatistics._fields), *shape), np.float32)
        self._moments = np.zeros((len(UnitMoments._fields) - 1, *shape), np.float32)
        for row, patch in enumerate(patches):
            columns = self._find_columns(patch.genes)
            self._statistics[:, row, columns] = patch.statistics
            self._moments[:, row, columns] = patch.moments[:-1]

        pairs = cpu.map_jobs(lambda patch, _: self._compare_patch(patch), patches)
        self._standard_errors = np.array([_compute_standard_error(pair) for pair in pairs])
        initial_levels = np.array([_average_pairs(pair, 1, self._weights).mean() for pair in pairs])
        self._levels = initial_levels = np.nan_to_num(initial_levels).clip(0)
        # A patch whose level is far noisier than a typical one must not change the common scale.
        errors = self._standard_errors + np.median(np.nan_to_num(self._standard_errors)) + 1e-9
        weights = np.nan_to_num(self._weights / errors**2)
        for _ in range(_N_LEVEL_ITERATIONS):
            levels = np.nan_to_num([self._calibrate_pairs(pair).mean() for pair in pairs]).clip(0)
            # Ratios do not determine the common scale, so it stays that of the initial levels.
            self._levels = levels * (weights @ initial_levels) / (weights @ levels or 1)
        self.results = list(map(self._build_result, patches, pairs))
        """The result of `measure_patch` for each reference."""

    def measure_patch(self, patch: PatchSummary) -> CellVariances | None:
        """Return the variances of the cells of `patch`, or None if it shares too few genes."""
        return self._build_result(patch, self._compare_patch(patch))

    def _build_result(self, patch: PatchSummary, pairs: _PairVariances) -> CellVariances | None:
        values = self._calibrate_pairs(pairs)
        return CellVariances(patch.cells, values, patch.df) if np.isfinite(values).all() else None

    def _calibrate_pairs(self, pairs: _PairVariances) -> np.ndarray:
        # The standard error keeps the factor near 1 for a reference without biological variance.
        offsets = self._standard_errors
        factors = (self._levels + offsets) / (np.maximum(pairs.references, 0) + offsets)
        return _average_pairs(pairs, factors, self._weights)

    def _find_columns(self, genes: np.ndarray) -> np.ndarray:
        return np.where(np.isin(genes, self._genes), np.searchsorted(self._genes, genes), -1)

    def _compare_patch(self, patch: PatchSummary) -> _PairVariances:
        """Return the variances in the pairs of `patch` with each reference."""
        columns = self._find_columns(patch.genes)
        weights = compute_pair_weights(
            GeneStatistics._make(array[None] for array in patch.statistics),
            GeneStatistics._make(self._statistics.take(columns, axis=2)),
        )
        own_moments = UnitMoments._make(array[..., None, :] for array in patch.moments)
        own_axes = stack_axes([patch.axes])
        own, own_errors = compute_squared_lengths(fit_levels(own_moments, weights), own_axes)
        scale, excess, noise_scale = self._moments.take(columns, axis=2)
        reference_moments = UnitMoments(scale, excess, noise_scale, np.empty((0, *scale.shape)))
        references, _ = compute_squared_lengths(fit_levels(reference_moments, weights), self._axes)
        return _PairVariances(
            own[LOCAL_RADIUS_INDEX, 0],
            own_errors[LOCAL_RADIUS_INDEX, :, 0],
            references[LOCAL_RADIUS_INDEX].diagonal(),
        )
