"""Comparing conditions in each neighborhood, with the estimator and the model of whole groups."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csc_array, csr_array

from ..._arrays.selection import sample_indices
from ..._backend.cpu import CpuBackend
from ..design import Design, Factor, Family, build_condition_families, split_by_code
from ..estimators.inputs import EstimatorInput
from .neighborhoods import COVERAGE, build_neighborhoods
from .patches import label_patches

MIN_UNIT_CELLS = 6
"""A sample with fewer cells of a condition in a neighborhood is left out there."""
# The mean number of cells of a sample and condition, in the smallest and in any neighborhood.
_MIN_MEAN_UNIT_CELLS = 15
_MAX_MEAN_UNIT_CELLS = 40
# Neighborhoods are enlarged until they have at most this many units in total.
_MAX_UNITS = 4000
# Coarse patches stand in for the cell types, which define mislabeled cells and ambient RNA.
_N_TYPE_PATCHES = 30
_MIN_TYPE_PATCH_CELLS = 300
_MIN_RARE_TYPE_CELLS = 20


class NeighborhoodDesign(NamedTuple):
    """The neighborhoods of a graph, and the comparisons within them."""

    weights: csc_array
    """Cells × neighborhoods."""
    families: list[Family]
    """One for each neighborhood."""
    estimator_input: EstimatorInput


def split_into_pairs(design: Design) -> list[Design]:
    """Return a design for each tested condition, without the cells of the other tested ones.

    A rare condition needs large neighborhoods, which would blur the other comparisons.
    """
    assert design.conditions is not None
    assert design.reference is not None
    codes, levels = design.conditions
    is_reference = codes == levels.index(design.reference)
    return [
        replace(
            design,
            conditions=Factor(
                np.select([is_reference, codes == code], [0, 1], -1), [design.reference, level]
            ),
        )
        for code, level in enumerate(levels)
        if level != design.reference
    ]


def _count_unit_cells(design: Design, is_included: np.ndarray) -> np.ndarray:
    """Return the number of included cells of each condition (row) and sample (column)."""
    assert design.conditions is not None
    assert design.samples is not None
    counts = np.zeros((len(design.conditions.levels), len(design.samples.levels)), int)
    np.add.at(counts, (design.conditions.codes[is_included], design.samples.codes[is_included]), 1)
    return counts


def build_neighborhood_design(
    graph: csr_array, design: Design, inputs: EstimatorInput, cpu: CpuBackend
) -> NeighborhoodDesign:
    """Return neighborhoods that have enough cells of an average sample in both conditions."""
    assert design.conditions is not None
    assert design.samples is not None
    n_cells = graph.shape[0]
    factors = design.groups, design.conditions, design.samples
    is_included = np.all([factor.codes >= 0 for factor in factors], axis=0)
    unit_sizes = _count_unit_cells(design, is_included)
    n_units = np.count_nonzero(unit_sizes, axis=1)
    # The fraction of all cells that a mean unit has, in the condition with the smallest units.
    unit_fraction = (unit_sizes.sum(axis=1) / n_units).min() / n_cells
    size = max(
        _MIN_MEAN_UNIT_CELLS / unit_fraction, COVERAGE * n_cells * n_units.sum() / _MAX_UNITS
    )
    weights = build_neighborhoods(graph, min(size, n_cells), 4 * MIN_UNIT_CELLS, cpu)

    type_size = max(n_cells / _N_TYPE_PATCHES, _MIN_TYPE_PATCH_CELLS)
    type_codes = label_patches(graph, type_size, _MIN_RARE_TYPE_CELLS, cpu).astype(np.int64)
    families = []
    for cells in np.split(weights.indices, weights.indptr[1:-1])[: weights.shape[1]]:
        subsample = cells[sample_indices(len(cells), int(_MAX_MEAN_UNIT_CELLS / unit_fraction))]
        group = str(np.bincount(type_codes[cells]).argmax())
        members = np.sort(subsample[is_included[subsample]])
        families += build_condition_families(design, group, members)

    # If two types are in one neighborhood, their difference would make its spread depend on their
    # proportions. So they are measured as batches.
    batch_codes = type_codes
    if design.batches is not None:
        batch_codes = type_codes * len(design.batches.levels) + design.batches.codes
    cells_by_type = split_by_code(np.arange(n_cells), type_codes)
    estimator_input = replace(
        inputs,
        min_cells=MIN_UNIT_CELLS,
        batch_codes=batch_codes,
        cells_by_group={str(code): cells for code, cells in cells_by_type},
        with_local_radius=False,
    )
    return NeighborhoodDesign(weights, families, estimator_input)
