"""Searching the compared arms for responders and rare states."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..._backend.cpu import CpuBackend
from ..design import REST, Arm, Design, Family, Unit, split_by_level
from ..estimators.chunking import map_chunks, map_units, subsample_cells
from ..estimators.counts.cells import prepare_cells
from ..estimators.inputs import EstimatorInput
from ..status import ExclusionReason
from .collector import ArmSample, CellCollector
from .expression import Background, sum_selected_counts
from .rare import RareState, find_rare_states
from .responders import N_FOLDS, Response, assign_sample_folds, find_response, split_into_folds

_MAX_CELLS_PER_CONTAMINANT = 200


@dataclass(frozen=True)
class StateRequest:
    """What the search needs besides the counts."""

    gene_labels: np.ndarray
    cells_by_condition: dict[str, dict[str, np.ndarray]]
    """The cells of each condition and background group. Without conditions, the key is ""."""
    condition_groups: frozenset[str]
    """The groups that are compared as conditions, because the design has no others."""
    has_responders: bool
    has_samples: bool

    @classmethod
    def from_design(
        cls, design: Design, background_groups: Collection[str], gene_labels: np.ndarray
    ) -> StateRequest:
        """Return the request for `design`. Responders need a named reference or two conditions."""
        all_cells = np.arange(len(design.groups.codes))
        if design.conditions is None:
            cells_by_condition = {"": all_cells}
            has_responders = design.reference is not None
            condition_groups = [*design.tested_groups, design.reference or ""]
        else:
            cells_by_condition = split_by_level(all_cells, design.conditions)
            has_responders = design.reference is not None or design.all_pairs
            condition_groups = []

        def split_background(cells: np.ndarray) -> dict[str, np.ndarray]:
            cells_by_group = split_by_level(cells, design.groups)
            return {group: cells_by_group[group] for group in background_groups}

        return cls(
            gene_labels,
            {condition: split_background(cells) for condition, cells in cells_by_condition.items()},
            frozenset(condition_groups).intersection(background_groups),
            has_responders,
            design.samples is not None,
        )


class Comparison(NamedTuple):
    """A tested arm, and its reference arm unless that is the rest."""

    tested: Arm
    reference: Arm | None

    @property
    def arms(self) -> list[Arm]:
        """The tested arm, and the reference arm if there is one."""
        return [self.tested] if self.reference is None else [self.tested, self.reference]


class StateResults(NamedTuple):
    """The states that were found."""

    rare_states: dict[Arm, list[RareState]]
    responses: dict[Comparison, Response | None]


def list_comparisons(families: list[Family]) -> list[Comparison]:
    """Return the comparison of each tested arm, in the order of the result's rows."""
    return [
        Comparison(arm, None if family.reference == REST else family.arms[1])
        for family in families
        for arm in family.arms[: family.n_tested]
    ]


def measure_contaminants(
    arms: list[Arm],
    collector: CellCollector,
    request: StateRequest,
    inputs: EstimatorInput,
    cpu: CpuBackend,
) -> dict[tuple[str, str], np.ndarray]:
    """Return the proportions by background group and condition, for the conditions of `arms`."""

    def measure_group(_: Unit, cells: np.ndarray, counts: csr_array | None) -> np.ndarray | None:
        assert counts is not None
        cell_counts = prepare_cells(cells, counts, inputs)
        if isinstance(cell_counts, ExclusionReason):
            return None
        return sum_selected_counts(cell_counts, np.ones(len(cell_counts.cells), bool)).proportions

    profiles = {
        (arm.group, arm.condition): total.proportions
        for arm in arms
        if arm.group in request.cells_by_condition[arm.condition]
        and (total := collector.get_total(arm)) is not None
    }
    keys = {
        Unit(cells): (group, condition)
        for condition in dict.fromkeys(arm.condition for arm in arms)
        for group, cells in request.cells_by_condition[condition].items()
        if (group, condition) not in profiles
    }
    results = map_units(measure_group, list(keys), _MAX_CELLS_PER_CONTAMINANT, inputs, cpu)
    for unit, key in keys.items():
        if (profile := results.get(unit)) is not None:
            profiles[key] = profile
    return profiles


def list_contaminant_cells(request: StateRequest, inputs: EstimatorInput) -> list[np.ndarray]:
    """Return the cells of each group that `measure_contaminants` can read."""
    return [
        subsample_cells(cells, _MAX_CELLS_PER_CONTAMINANT, inputs)
        for cells_by_group in request.cells_by_condition.values()
        for cells in cells_by_group.values()
    ]


def _split_into_chunks(
    comparisons: list[Comparison], collector: CellCollector, max_cells: int
) -> Iterator[list[Comparison]]:
    """Yield consecutive comparisons whose arms have about `max_cells` sampled cells."""
    chunk: list[Comparison] = []
    sizes: dict[Arm, int] = {}
    for comparison in comparisons:
        chunk.append(comparison)
        for arm in comparison.arms:
            sizes[arm] = collector.count_cells(arm)
        if sum(sizes.values()) >= max_cells:
            yield chunk
            chunk, sizes = [], {}
    if chunk:
        yield chunk


def _compare_samples(
    tested: ArmSample, reference: ArmSample, background: Background
) -> Response | None:
    samples = tested, reference
    names = [[unit.sample for unit in sample.units] for sample in samples]
    if min(map(len, names)) < N_FOLDS:
        # The order of the cells depends only on their counts, and is pseudorandom.
        fold_codes = [np.arange(len(sample.unit_codes)) % N_FOLDS for sample in samples]
    else:
        folds = assign_sample_folds(*names)
        fold_codes = [
            np.array([folds[unit.sample] for unit in sample.units])[sample.unit_codes]
            for sample in samples
        ]
    tested_cells, reference_cells = (
        split_into_folds(sample.cells, sample.unit_codes, codes, sample.total)
        for sample, codes in zip(samples, fold_codes, strict=True)
    )
    return find_response(tested_cells, reference_cells, background)


def search_states(
    families: list[Family],
    collector: CellCollector,
    profiles: dict[tuple[str, str], np.ndarray],
    request: StateRequest,
    inputs: EstimatorInput,
    cpu: CpuBackend,
) -> StateResults:
    """Return the rare states of each compared arm, and the response in each comparison.

    `profiles` is a result of `measure_contaminants`.
    """
    assert inputs.counts is not None
    constitutive_levels: dict[str, np.ndarray] = {}
    for (group, _), profile in profiles.items():
        constitutive_levels[group] = np.minimum(constitutive_levels.get(group, profile), profile)

    def build_background(arm: Arm, excluded_groups: frozenset[str] = frozenset()) -> Background:
        groups = [
            group
            for group, condition in profiles
            if condition == arm.condition and group != arm.group and group not in excluded_groups
        ]
        return Background(
            [profiles[group, arm.condition] for group in groups],
            [constitutive_levels[group] for group in groups],
            inputs.damage_genes,
        )

    comparisons = list_comparisons(families)
    chunks = list(_split_into_chunks(comparisons, collector, inputs.counts.cells_per_read))
    arms_by_chunk = [
        [*dict.fromkeys(arm for pair in chunk for arm in pair.arms)] for chunk in chunks
    ]
    # An arm can be in several chunks, and the last of them searches it.
    chunk_of_arm = {arm: index for index, arms in enumerate(arms_by_chunk) for arm in arms}

    def search_chunk(
        index: int, inputs: EstimatorInput, cpu: CpuBackend
    ) -> tuple[list[list[RareState]], list[Response | None]]:
        samples = collector.load_arms(arms_by_chunk[index], inputs, cpu)

        def search_arm(arm: Arm, _: CpuBackend) -> list[RareState]:
            if arm not in samples or chunk_of_arm[arm] != index:
                return []
            return find_rare_states(samples[arm].cells, samples[arm].total, build_background(arm))

        def search_pair(pair: Comparison, _: CpuBackend) -> Response | None:
            if not (
                request.has_responders and pair.tested in samples and pair.reference in samples
            ):
                return None
            background = build_background(pair.tested, request.condition_groups)
            return _compare_samples(samples[pair.tested], samples[pair.reference], background)

        rare_states = cpu.map_jobs(search_arm, arms_by_chunk[index])
        return rare_states, cpu.map_jobs(search_pair, chunks[index])

    cells = [collector.list_unloaded_cells(arms) for arms in arms_by_chunk]
    results = StateResults({}, {})
    for index, (rare_states, responses) in enumerate(map_chunks(search_chunk, cells, inputs, cpu)):
        results.rare_states.update(zip(arms_by_chunk[index], rare_states, strict=True))
        results.responses.update(zip(chunks[index], responses, strict=True))
    return results
