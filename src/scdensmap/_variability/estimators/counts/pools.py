"""Pools of units that share a gene profile: an arm, or a third of the units along a trend."""

from __future__ import annotations

from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ...._arrays.selection import merge_indices
from ...._backend.cpu import CpuBackend
from ...design import Arm, Unit, merge_units
from ...status import ExclusionReason
from ..chunking import MAX_CELLS_PER_UNIT, map_units, subsample_cells
from ..inputs import EstimatorInput
from .cells import prepare_cells
from .confounders import MislabelDetector, Tissue, build_tissue, measure_ambient_ratios
from .gene_sets import GeneSets
from .profiles import GeneProfile, build_gene_profile
from .regression import MIN_GENES
from .summaries import UnitSummary

_MAX_CELLS_PER_POOL = 2000
_MAX_CELLS_PER_GROUP = 500
_N_TREND_POOLS = 3


class PoolProfile(NamedTuple):
    """What a subsample of a pool's cells shows."""

    gene_profile: GeneProfile
    mislabel_detector: MislabelDetector
    ambient_ratios: np.ndarray
    """The result of `measure_ambient_ratios`, without mislabeled cells."""
    cleaned_scales: np.ndarray
    """The factor that makes a top gene's moments relative to its mean without mislabeled cells."""
    cell_confounders: np.ndarray
    """The fractions of mislabeled cells and of damage genes (rows), each with its variance."""


@dataclass(eq=False)
class Pool:
    """Units with their profile, and the summaries of those that have been measured."""

    units: list[Unit]
    profile: PoolProfile
    gene_sets: GeneSets
    summaries: list[UnitSummary] = field(default_factory=list)
    cleaned_summaries: list[UnitSummary] = field(default_factory=list)
    """Without mislabeled cells."""
    unit_sizes: list[int] = field(default_factory=list)

    @cached_property
    def n_cells(self) -> int:
        """The number of cells of `units`, measured or not."""
        return sum(len(unit.cells) for unit in self.units)


def list_tissue_cells(inputs: EstimatorInput) -> list[np.ndarray]:
    """Return a subsample of each of `inputs.cells_by_group`, and then of `inputs.other_cells`."""
    groups = *inputs.cells_by_group.values(), inputs.other_cells
    return [subsample_cells(cells, _MAX_CELLS_PER_GROUP, inputs) for cells in groups]


def measure_tissue(inputs: EstimatorInput, cpu: CpuBackend) -> Tissue | None:
    """Return the mean expression of the groups, or None if no group has enough usable cells."""

    def measure_group(
        _: Unit, cells: np.ndarray, counts: csr_array | None
    ) -> tuple[np.ndarray, float] | None:
        assert counts is not None
        cell_counts = prepare_cells(cells, counts, inputs)
        if isinstance(cell_counts, ExclusionReason):
            return None
        return cell_counts.compute_mean_proportions(), cell_counts.depths.mean()

    # Units of whole groups would send the index of every cell to every Dask worker.
    units = list(map(Unit, list_tissue_cells(inputs)))
    results = map_units(measure_group, units, _MAX_CELLS_PER_GROUP, inputs, cpu)
    measured = {unit: result for unit in units if (result := results.get(unit)) is not None}
    named_units = zip(inputs.cells_by_group, units, strict=False)
    profiles = {group: measured[unit][0] for group, unit in named_units if unit in measured}
    if not profiles:
        return None
    sizes = map(len, [*inputs.cells_by_group.values(), inputs.other_cells])
    measured_sizes = [size for size, unit in zip(sizes, units, strict=True) if unit in measured]
    proportions, depths = zip(*measured.values(), strict=True)
    molecule_counts = np.multiply(measured_sizes, depths)
    ambient = np.average(proportions, axis=0, weights=molecule_counts).astype(np.float32)
    return build_tissue(profiles, ambient, inputs.damage_genes)


def _split_into_pools(arm: Arm, inputs: EstimatorInput) -> list[list[Unit]]:
    units = [unit for unit in arm.units if len(unit.cells) >= inputs.min_cells]
    if inputs.trend_values is None or not units:
        return [units] if units else []
    units.sort(key=lambda unit: unit.trend_value)
    parts = np.array_split(np.arange(len(units)), min(_N_TREND_POOLS, len(units)))
    return [[units[index] for index in indices] for indices in parts]


def list_measured_cells(arm: Arm, inputs: EstimatorInput) -> np.ndarray:
    """Return the distinct cells that the profiles and the units of `arm` are measured on."""
    subsamples = [np.zeros(0, int)]
    for units in _split_into_pools(arm, inputs):
        subsamples.append(subsample_cells(merge_units(units).cells, _MAX_CELLS_PER_POOL, inputs))
        subsamples += [subsample_cells(unit.cells, MAX_CELLS_PER_UNIT, inputs) for unit in units]
    return merge_indices(subsamples)


def _profile_pool(
    group: str, cells: np.ndarray, counts: csr_array, tissue: Tissue | None, inputs: EstimatorInput
) -> PoolProfile | ExclusionReason:
    cell_counts = prepare_cells(cells, counts, inputs)
    if isinstance(cell_counts, ExclusionReason):
        return cell_counts
    if tissue is None:
        return ExclusionReason.TOO_FEW_CELLS_WITH_COUNTS
    proportions = cell_counts.compute_mean_proportions()
    gene_profile = build_gene_profile(cell_counts, proportions, inputs.damage_genes)
    if len(gene_profile.genes) < MIN_GENES:
        return ExclusionReason.TOO_FEW_GENES
    detector, is_mislabeled = MislabelDetector.from_cells(tissue, group, cell_counts, proportions)
    levels = np.array([is_mislabeled, 1 - cell_counts.size_factors / cell_counts.depths])
    cell_confounders = np.column_stack([levels.mean(axis=1), levels.var(axis=1) / levels.shape[1]])
    if 0 < is_mislabeled.sum() < len(is_mislabeled) - 1:
        cell_counts = cell_counts.select_cells(~is_mislabeled)
        proportions = cell_counts.compute_mean_proportions()
    ambient_ratios = measure_ambient_ratios(tissue, cell_counts)
    # A gene that mostly the mislabeled cells express has too few counts left to be scaled up.
    retained_fractions = np.maximum(proportions[gene_profile.genes] / gene_profile.proportions, 0.5)
    return PoolProfile(
        gene_profile, detector, ambient_ratios, retained_fractions**-2, cell_confounders
    )


def build_pools(
    arms: list[Arm], tissue: Tissue | None, inputs: EstimatorInput, cpu: CpuBackend
) -> tuple[dict[Arm, list[Pool]], dict[Unit, ExclusionReason]]:
    """Return the pools of each arm, and the reasons for the units whose pool has no profile."""
    members: dict[Unit, tuple[Arm, list[Unit]]] = {}
    for arm in arms:
        for units in _split_into_pools(arm, inputs):
            members[merge_units(units)] = arm, units

    def profile_pool(
        pooled_unit: Unit, cells: np.ndarray, counts: csr_array | None
    ) -> PoolProfile | ExclusionReason:
        assert counts is not None
        return _profile_pool(members[pooled_unit][0].group, cells, counts, tissue, inputs)

    profiles = map_units(profile_pool, list(members), _MAX_CELLS_PER_POOL, inputs, cpu)
    pools: dict[Arm, list[Pool]] = {arm: [] for arm in arms}
    exclusions: dict[Unit, ExclusionReason] = {}
    for pooled_unit, (arm, units) in members.items():
        profile = profiles[pooled_unit]
        if isinstance(profile, ExclusionReason):
            exclusions.update(dict.fromkeys(units, profile))
            continue
        genes = profile.gene_profile.genes
        gene_sets = [
            np.flatnonzero(np.isin(genes, indices)) for indices in inputs.gene_sets.values()
        ]
        pools[arm].append(Pool(units, profile, GeneSets.from_members(gene_sets)))
    return pools, exclusions
