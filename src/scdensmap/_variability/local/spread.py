"""The computation of `tl.local_variability`: patches, their levels, and smoothing.

A cell's nearest neighbors are selected for their similarity, including similarity of noise, so they
would understate its spread. In a patch of over a hundred cells, that bias is a few percent.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array

from ..._arrays.selection import sample_indices
from ..._backend.cpu import CpuBackend
from ..design import Unit, split_by_code
from ..estimators.chunking import MAX_CELLS_PER_UNIT, map_units
from ..estimators.counts.cells import CellCounts, prepare_cells
from ..estimators.counts.profiles import GeneProfile, build_gene_profile
from ..estimators.counts.regression import MIN_GENES
from ..estimators.inputs import EstimatorInput
from ..status import ExclusionReason
from .levels import CellVariances, ReferencePatches, summarize_patch
from .patches import label_patches

MIN_PATCH_CELLS = 8
"""The number of measured cells from which a rare type is a patch of its own."""
_PATCH_CELLS = 150
# The measured fraction falls from 1 to its minimum between these cell counts, so that in large data
# the estimate takes less time than the embedding.
_SUBSAMPLING_RANGE = (20_000, 100_000)
_MIN_MEASURED_FRACTION = 0.1
_MIN_SUBSAMPLE_SIZE = 40
_MAX_REFERENCE_PATCHES = 24
_TILT_DEPTH_QUANTILE = 0.25


def _subsample_patch(cells: np.ndarray, fraction: float, batch_codes: np.ndarray) -> np.ndarray:
    """Return about `fraction` of `cells`, without those that are alone in their batch."""
    subsample_size = max(round(fraction * len(cells)), _MIN_SUBSAMPLE_SIZE)
    subsample = np.sort(cells[sample_indices(len(cells), subsample_size)])
    return subsample[np.bincount(batch_codes[subsample])[batch_codes[subsample]] > 1]


def build_patches(
    graph: csr_array, batch_codes: np.ndarray, cpu: CpuBackend
) -> tuple[np.ndarray, list[Unit]]:
    """Return each cell's patch, and the cells to measure in each patch.

    Cells with a batch code of -1 are not measured.
    """
    exponent = np.interp(np.log(len(batch_codes)), np.log(_SUBSAMPLING_RANGE), (0, 1))
    fraction = float(_MIN_MEASURED_FRACTION**exponent)
    cells = np.flatnonzero(batch_codes >= 0)
    batch_fractions = np.bincount(batch_codes[cells]) / len(cells)
    # Each batch costs a patch one degree of freedom, and its first cell may be left out.
    n_extra_batches = 1 / float(batch_fractions @ batch_fractions) - 1
    target_size = _PATCH_CELLS + 2 * n_extra_batches
    labels = label_patches(graph, target_size / fraction, MIN_PATCH_CELLS / fraction, cpu)
    return labels, [
        Unit(_subsample_patch(members, fraction, batch_codes))
        for _, members in split_by_code(cells, labels)
    ]


def _profile_patch(
    cells: np.ndarray, counts: csr_array | None, inputs: EstimatorInput
) -> tuple[CellCounts, GeneProfile] | None:
    assert counts is not None
    cell_counts = prepare_cells(cells, counts, inputs)
    if isinstance(cell_counts, ExclusionReason) or not inputs.has_cell_pairs(cell_counts.cells):
        return None
    proportions = cell_counts.compute_mean_proportions()
    profile = build_gene_profile(cell_counts, proportions, inputs.damage_genes)
    return (cell_counts, profile) if len(profile.genes) >= MIN_GENES else None


def _choose_reference_patches(patches: list[Unit]) -> list[Unit]:
    """Return the patches of evenly spaced cells, so that larger patches are preferred."""
    if len(patches) <= _MAX_REFERENCE_PATCHES:
        return patches
    stops = np.cumsum([len(patch.cells) for patch in patches])
    positions = np.linspace(0, stops[-1], _MAX_REFERENCE_PATCHES, endpoint=False)
    return [patches[index] for index in np.unique(np.searchsorted(stops, positions, "right"))]


def measure_patches(
    patches: list[Unit],
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: Callable[[int], object],
) -> list[CellVariances]:
    """Return the results for those of `patches` that can be measured."""
    reference_units = _choose_reference_patches(patches)
    profiles = map_units(
        lambda _, cells, counts: _profile_patch(cells, counts, inputs),
        reference_units,
        MAX_CELLS_PER_UNIT,
        inputs,
        cpu,
    )
    profiled = [profile for profile in profiles.values() if profile is not None]
    if not profiled:
        return []
    # A pair has the lower of its tilt depths. The minimum would let a few cells set it for all.
    tilt_depth = np.quantile(
        [profile.tilt_depth for _, profile in profiled],
        _TILT_DEPTH_QUANTILE,
        method="inverted_cdf",
        weights=[len(cell_counts.cells) for cell_counts, _ in profiled],
    ).item()
    summaries = cpu.map_jobs(lambda job, _: summarize_patch(*job, tilt_depth, inputs), profiled)
    references = ReferencePatches(summaries, cpu)
    advance_progress(len(reference_units))

    def measure_patch(_: Unit, cells: np.ndarray, counts: csr_array | None) -> CellVariances | None:
        profile = _profile_patch(cells, counts, inputs)
        return profile and references.measure_patch(summarize_patch(*profile, tilt_depth, inputs))

    other_units = [patch for patch in patches if patch not in reference_units]
    other_results = map_units(
        measure_patch, other_units, MAX_CELLS_PER_UNIT, inputs, cpu, advance_progress
    )
    return [
        result for result in (*references.results, *other_results.values()) if result is not None
    ]
