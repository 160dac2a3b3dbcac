"""Many groups against one reference, in partitions that are measured and tested independently.

The reference is measured once. Each partition then reads the cells of its own groups, and returns
only its rows of the result. So memory does not grow with the number of groups, except for those
rows, and a partition can be one Dask task.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from .._arrays.selection import merge_indices
from .._backend.cpu import CpuBackend
from .comparison.merging import concatenate_tables
from .comparison.tables import ComparisonOptions, ResultTables, build_result_tables
from .design import MAX_BACKGROUND_GROUPS, Arm, Family, collect_partners
from .estimators.chunking import map_chunks, split_by_size
from .estimators.counts.measurement import measure_arms_in_counts, measure_reference
from .estimators.counts.pools import list_measured_cells, list_tissue_cells, measure_tissue
from .estimators.inputs import EstimatorInput
from .states.collector import CellCollector
from .states.columns import add_state_columns
from .states.search import StateRequest, list_contaminant_cells, measure_contaminants, search_states

# This bounds the memory of a partition's summaries, which do not shrink with a unit's cells.
_MAX_UNITS_PER_PARTITION = 256
# With few genes, one read holds so many cells that most workers would have no partition.
_MAX_CELLS_PER_PARTITION = 2**16


def is_screen(families: list[Family], options: ComparisonOptions) -> bool:
    """Return whether `compare_screen` applies. The gene tests need all arms at once."""
    if options.has_conditions or options.gene_names is not None:
        return False
    references = {tuple(family.arms[1:]) for family in families}
    return len(families) > MAX_BACKGROUND_GROUPS and len(references) == 1


def _split_into_partitions(
    arms: list[Arm], inputs: EstimatorInput
) -> tuple[list[slice], list[np.ndarray]]:
    """Return consecutive ranges of `arms`, and the sorted cells that each range is measured on."""
    assert inputs.counts is not None
    arm_cells = [list_measured_cells(arm, inputs) for arm in arms]
    max_cells = min(inputs.counts.cells_per_read, _MAX_CELLS_PER_PARTITION)
    loads = np.maximum(
        np.array([len(cells) for cells in arm_cells]) / max_cells,
        np.array([len(arm.units) for arm in arms]) / _MAX_UNITS_PER_PARTITION,
    )
    partitions = split_by_size(loads, 1)
    return partitions, [np.sort(np.concatenate(arm_cells[partition])) for partition in partitions]


def _split_shared_cells(
    reference_arm: Arm,
    partition_cells: list[np.ndarray],
    request: StateRequest,
    inputs: EstimatorInput,
) -> list[np.ndarray]:
    """Return chunks of the cells that are read for all partitions and belong to none of them."""
    assert inputs.counts is not None
    parts = [
        list_measured_cells(reference_arm, inputs),
        *list_tissue_cells(inputs),
        *list_contaminant_cells(request, inputs),
    ]
    cells = merge_indices(parts)
    cells = cells[~np.isin(cells, np.concatenate(partition_cells), kind="table")]
    return np.array_split(cells, 1 + len(cells) // inputs.counts.cells_per_read)


def compare_screen(
    families: list[Family],
    inputs: EstimatorInput,
    options: ComparisonOptions,
    request: StateRequest,
    cpu: CpuBackend,
    advance_progress: Callable[[int], object],
) -> ResultTables:
    """Return `build_result_tables` with the states, for pairs that all have the same reference."""
    assert inputs.counts is not None
    tested_arms, reference_arm = [family.arms[0] for family in families], families[0].arms[1]
    partitions, partition_cells = _split_into_partitions(tested_arms, inputs)
    shared_cells = _split_shared_cells(reference_arm, partition_cells, request, inputs)

    def compare_partition(index: int, inputs: EstimatorInput, cpu: CpuBackend) -> ResultTables:
        pairs = families[partitions[index]]
        collector = CellCollector(tested_arms[partitions[index]], inputs, reference_collector)
        results = measure_arms_in_counts(
            collect_partners(pairs), tissue, inputs, cpu, None, collector, reference
        )
        tables = build_result_tables(pairs, results, options)
        states = search_states(pairs, collector, contaminants, request, inputs, cpu)
        return add_state_columns(tables, pairs, results, request, states)

    with inputs.counts.cache_rows([*shared_cells, *partition_cells], cpu) as counts:
        inputs = replace(inputs, counts=counts)
        tissue = measure_tissue(inputs, cpu)
        reference_collector = CellCollector([reference_arm], inputs)
        reference = measure_reference(
            reference_arm, tissue, inputs, cpu, advance_progress, reference_collector
        )
        contaminants = measure_contaminants(
            [reference_arm], reference_collector, request, inputs, cpu
        )
        # The partitions do not use these cell indices, which would be sent to every worker.
        request = replace(request, cells_by_condition={})
        reference_cells = reference_collector.list_unloaded_cells([reference_arm])
        partition_cells = [np.sort(np.append(reference_cells, cells)) for cells in partition_cells]
        parts = []
        results = map_chunks(compare_partition, partition_cells, inputs, cpu)
        for partition, tables in zip(partitions, results, strict=True):
            parts.append(tables)
            advance_progress(sum(len(arm.units) for arm in tested_arms[partition]))
    return concatenate_tables(parts, options)
