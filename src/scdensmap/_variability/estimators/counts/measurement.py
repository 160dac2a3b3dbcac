"""Measuring all arms in UMI counts: profiles first, then units, and then pairs."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

import numpy as np
from scipy.sparse import csr_array

from ...._backend.cpu import CpuBackend
from ...design import Arm, Unit
from ...status import ExclusionReason
from ..chunking import MAX_CELLS_PER_UNIT, ProgressCallback, iterate_units
from ..inputs import EstimatorInput
from ..units import ArmLevels, ArmResult, CountDiagnostics, Measurement, UnitResult
from .cells import CellCounts, prepare_cells
from .confounders import Tissue
from .pairs import Pair, PoolTable, estimate_pool_levels
from .pools import Pool, build_pools
from .profiles import list_tilt_depths
from .summaries import UnitSummary, summarize_unit

# The sampling variances of a pool's units are estimated from this many blocks of their cells.
_N_ERROR_BLOCKS = 32
_MIN_ERROR_BLOCKS = 8


class CellSampler(Protocol):
    """Takes a subsample of each measured unit's cells, to avoid a second read."""

    def sample_unit(self, unit: Unit, cells: CellCounts) -> Any:
        """Return the argument of `add_sample`. It can run in any thread or Dask task."""

    def add_sample(self, unit: Unit, sample: Any) -> None:
        """Record a result of `sample_unit`."""


class MeasuredPools(NamedTuple):
    """The pools of some arms with their summaries, and the results of their units."""

    pools: dict[Arm, list[Pool]]
    unit_results: dict[Unit, UnitResult]


class _MeasuredUnit(NamedTuple):
    measurement: Measurement
    summary: UnitSummary
    cleaned_summary: UnitSummary


def _build_pairs(
    arm: Arm, partners: Mapping[Arm, int], pools: Mapping[Arm, list[Pool]], inputs: EstimatorInput
) -> dict[Pool, list[Pair]]:
    """Return for each pool of `arm` its pair for each partner. A trend pairs its two ends."""
    own_pools, pairs = pools[arm], []
    for partner in partners if own_pools else ():
        compared_pools = own_pools + pools[partner]
        tilt_depth = min(pool.profile.gene_profile.tilt_depth for pool in compared_pools)
        trend_pools = () if inputs.trend_values is None else tuple(own_pools)
        pairs.append(Pair(compared_pools[0], compared_pools[-1], tilt_depth, trend_pools))
    if inputs.use_shared_genes:
        return dict.fromkeys(own_pools, pairs)
    return {
        pool: [Pair(pool, pool, pool.profile.gene_profile.tilt_depth)] * len(pairs)
        for pool in own_pools
    }


def _measure_unit(
    unit: Unit, cell_counts: CellCounts, pool: Pool, tilt_depths: set[float], inputs: EstimatorInput
) -> _MeasuredUnit:
    def summarize_cells(cells: CellCounts, n_blocks: int) -> UnitSummary:
        profile, fraction = pool.profile.gene_profile, len(unit.cells) / pool.n_cells
        return summarize_unit(
            cells, profile, tilt_depths, pool.gene_sets, n_blocks, inputs, fraction
        )

    # In a pool of several units, the variance between them is what the tests rely on.
    n_blocks = max(_N_ERROR_BLOCKS // len(pool.units), _MIN_ERROR_BLOCKS)
    cleaned_summary = summary = summarize_cells(cell_counts, n_blocks)
    is_mislabeled = pool.profile.mislabel_detector.flag_cells(cell_counts)
    if 0 < is_mislabeled.mean() < 0.5:
        cleaned_counts = cell_counts.select_cells(~is_mislabeled)
        if inputs.has_cell_pairs(cleaned_counts.cells):
            cleaned_summary = summarize_cells(cleaned_counts, 0)
    measurement = Measurement(
        len(cell_counts.cells),
        cell_counts.depths,
        cell_counts.n_cells_without_counts,
        n_error_blocks=n_blocks,
    )
    return _MeasuredUnit(measurement, summary, cleaned_summary)


def _concatenate_units(pool_levels: list[ArmLevels], order: np.ndarray) -> ArmLevels:
    """Return the levels of an arm from those of its pools, with the units in `order`."""

    def concatenate_arrays(arrays: list[np.ndarray]) -> np.ndarray:
        return np.concatenate(arrays, axis=-2).take(order, axis=-2)

    diagnostics = [levels.diagnostics for levels in pool_levels if levels.diagnostics]
    return ArmLevels(
        concatenate_arrays([levels.squared_lengths for levels in pool_levels]),
        concatenate_arrays([levels.sampling_variances for levels in pool_levels]),
        pool_levels[0].error_correlations,
        CountDiagnostics(
            concatenate_arrays([part.noise_variances for part in diagnostics]),
            np.mean([part.n_effective_genes for part in diagnostics], axis=0),
            np.mean([part.mean_proportions for part in diagnostics], axis=0),
            np.mean([part.confounder_levels for part in diagnostics], axis=0),
        ),
    )


def _measure_pools(
    tilt_depths: Mapping[Pool, set[float]],
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: ProgressCallback | None,
    sampler: CellSampler | None,
) -> dict[Unit, UnitResult]:
    """Add the summaries at these tilt depths to each pool, and return the results of the units."""
    pool_of_unit = {unit: pool for pool in tilt_depths for unit in pool.units}

    def measure_unit(
        unit: Unit, cells: np.ndarray, counts: csr_array | None
    ) -> tuple[_MeasuredUnit | ExclusionReason, Any]:
        assert counts is not None
        cell_counts, pool = prepare_cells(cells, counts, inputs), pool_of_unit[unit]
        if isinstance(cell_counts, ExclusionReason):
            return cell_counts, None
        if not inputs.has_cell_pairs(cell_counts.cells):
            return ExclusionReason.TOO_FEW_CELLS_PER_BATCH, None
        result = _measure_unit(
            unit, cell_counts, pool, tilt_depths[pool], inputs.select_trend(unit)
        )
        return result, sampler and sampler.sample_unit(unit, cell_counts)

    measured = {}
    for unit, (result, sample) in iterate_units(
        measure_unit, list(pool_of_unit), MAX_CELLS_PER_UNIT, inputs, cpu, advance_progress
    ):
        measured[unit] = result
        if sampler is not None and sample is not None:
            sampler.add_sample(unit, sample)
    results: dict[Unit, UnitResult] = {}
    for unit, pool in pool_of_unit.items():
        result = measured[unit]
        if isinstance(result, ExclusionReason):
            results[unit] = result
            continue
        results[unit] = result.measurement
        pool.summaries.append(result.summary)
        pool.cleaned_summaries.append(result.cleaned_summary)
        pool.unit_sizes.append(result.measurement.n_cells)
    return results


def _measure_arms(
    arms: list[Arm],
    choose_tilt_depths: Callable[[dict[Arm, list[Pool]]], dict[Pool, set[float]]],
    tissue: Tissue | None,
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: ProgressCallback | None,
    sampler: CellSampler | None,
) -> MeasuredPools:
    pools, exclusions = build_pools(arms, tissue, inputs, cpu)
    results = _measure_pools(choose_tilt_depths(pools), inputs, cpu, advance_progress, sampler)
    if advance_progress is not None:
        advance_progress(sum(len(arm.units) for arm in arms) - len(results))
    return MeasuredPools(pools, {**exclusions, **results})


def measure_reference(
    arm: Arm,
    tissue: Tissue | None,
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: ProgressCallback,
    sampler: CellSampler,
) -> MeasuredPools:
    """Measure `arm` at every tilt depth, so that it can be compared with arms not yet read."""

    def choose_tilt_depths(pools: dict[Arm, list[Pool]]) -> dict[Pool, set[float]]:
        return {pool: list_tilt_depths(pool.profile.gene_profile) for pool in pools[arm]}

    return _measure_arms([arm], choose_tilt_depths, tissue, inputs, cpu, advance_progress, sampler)


def measure_arms_in_counts(
    partners: Mapping[Arm, dict[Arm, int]],
    tissue: Tissue | None,
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: ProgressCallback | None,
    sampler: CellSampler | None = None,
    reference: MeasuredPools | None = None,
) -> dict[Arm, ArmResult]:
    """Return the result of each arm of `partners`, for its comparison with each of its partners.

    The arm of `reference`, which is a result of `measure_reference`, is not measured again.
    """
    reference = reference or MeasuredPools({}, {})

    def choose_tilt_depths(new_pools: dict[Arm, list[Pool]]) -> dict[Pool, set[float]]:
        pools = reference.pools | new_pools
        return {
            pool: {pair.tilt_depth for pair in pairs}
            for arm in new_pools
            for pool, pairs in _build_pairs(arm, partners[arm], pools, inputs).items()
        }

    arms = [arm for arm in partners if arm not in reference.pools]
    new = _measure_arms(arms, choose_tilt_depths, tissue, inputs, cpu, advance_progress, sampler)
    pools, results = reference.pools | new.pools, reference.unit_results | new.unit_results

    # A pool without a measured unit stays in its pairs' tilt depths, but contributes no genes.
    measured_pools = {arm: [pool for pool in pools[arm] if pool.summaries] for arm in pools}
    all_pools = [pool for arm_pools in measured_pools.values() for pool in arm_pools]
    table = PoolTable(all_pools, tissue, inputs.damage_genes) if tissue and all_pools else None

    def estimate_arm(arm: Arm, _: CpuBackend) -> ArmResult:
        unit_results = [results.get(unit, ExclusionReason.TOO_FEW_CELLS) for unit in arm.units]
        if table is None or not measured_pools[arm]:
            return ArmResult(unit_results, partners[arm], None)
        levels_by_pool = []
        for pool, pairs in _build_pairs(arm, partners[arm], pools, inputs).items():
            if pool.summaries:
                measured_pairs = [_replace_unmeasured_pools(pair, pool) for pair in pairs]
                levels_by_pool.append(estimate_pool_levels(pool, measured_pairs, table))
        positions = {unit: index for index, unit in enumerate(arm.units)}
        pooled_units = [unit for pool in measured_pools[arm] for unit in pool.units]
        order = np.argsort(
            [positions[unit] for unit in pooled_units if isinstance(results[unit], Measurement)]
        )
        return ArmResult(unit_results, partners[arm], _concatenate_units(levels_by_pool, order))

    return dict(zip(partners, cpu.map_jobs(estimate_arm, list(partners)), strict=True))


def _replace_unmeasured_pools(pair: Pair, pool: Pool) -> Pair:
    return pair._replace(
        left=pair.left if pair.left.summaries else pool,
        right=pair.right if pair.right.summaries else pool,
        trend_pools=tuple(other for other in pair.trend_pools if other.summaries),
    )
