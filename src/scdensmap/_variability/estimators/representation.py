"""Measuring all arms in a representation, where a unit's spread does not depend on its partner."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..._backend.cpu import CpuBackend
from ..._neighbors.search.duplicates import find_duplicates
from ..design import Arm, Unit
from ..status import ExclusionReason
from . import coordinates
from .chunking import MAX_CELLS_PER_UNIT, map_units
from .inputs import EstimatorInput
from .markers import estimate_marker_statistics
from .units import MEASURES, ArmLevels, ArmResult, Measurement


class _MeasuredUnit(NamedTuple):
    measurement: Measurement
    squared_lengths: np.ndarray
    sampling_variances: np.ndarray


def _sum_counts(_unit: Unit, _cells: np.ndarray, counts: csr_array | None) -> np.ndarray:
    assert counts is not None
    return counts.sum(axis=1)


def _measure_unit(
    cells: np.ndarray, points: np.ndarray, depths: np.ndarray, inputs: EstimatorInput
) -> _MeasuredUnit | ExclusionReason:
    rows = find_duplicates(points).first_indices
    n_cells = len(rows)
    if n_cells < inputs.min_cells:
        return ExclusionReason.TOO_FEW_DISTINCT_CELLS
    if not inputs.has_cell_pairs(cells[rows]):
        return ExclusionReason.TOO_FEW_CELLS_PER_BATCH
    points, depths = points[rows], depths[rows]
    basis = inputs.build_basis(cells[rows], np.full(n_cells, 1 / n_cells), lambda: points)
    marker_statistics = None
    if inputs.marker_values is not None:
        marker_statistics = estimate_marker_statistics(inputs.marker_values[cells[rows]], basis)
    if basis.columns.shape[1] > 1:
        points = basis.compute_residuals(points)[basis.has_residual] * np.sqrt(1 - 1 / n_cells)
    local_radius = coordinates.estimate_local_radius(points, inputs.create_rng(cells))
    dispersion = coordinates.estimate_dispersion(points)
    squared_lengths = np.exp([2 * local_radius.values.mean(), 2 * dispersion.values.mean()])
    log_variances = np.var([local_radius.influence, dispersion.influence], axis=1, ddof=1)
    return _MeasuredUnit(
        Measurement(
            n_cells,
            depths[depths > 0],
            log_radii=local_radius.values,
            marker_statistics=marker_statistics,
        ),
        squared_lengths,
        log_variances / len(points) * (2 * squared_lengths) ** 2,
    )


def _stack_levels(units: list[_MeasuredUnit], n_partners: int) -> ArmLevels:
    shape = len(MEASURES), len(units), n_partners
    squares = np.transpose([unit.squared_lengths for unit in units])[..., None]
    variances = np.transpose([unit.sampling_variances for unit in units])[..., None]
    return ArmLevels(
        np.broadcast_to(squares, (1, 1, *shape)),
        np.broadcast_to(variances, (1, *shape)),
        np.ones((1, len(MEASURES))),
    )


def measure_arms_in_representation(
    partners: Mapping[Arm, dict[Arm, int]],
    points: np.ndarray,
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: Callable[[int], object],
) -> dict[Arm, ArmResult]:
    """Return the result of each arm of `partners`, measured in `points`."""
    units = [unit for arm in partners for unit in arm.units]
    totals = {}
    if inputs.depths is None and inputs.counts is not None:
        # This is a separate pass, so that Dask tasks need only the counts.
        count_inputs = replace(inputs, points=None)
        totals = map_units(_sum_counts, units, MAX_CELLS_PER_UNIT, count_inputs, cpu)

    def measure_unit(unit: Unit, cells: np.ndarray, _: object) -> _MeasuredUnit | ExclusionReason:
        depths = totals.get(unit) if inputs.depths is None else inputs.depths[cells]
        depths = np.full(len(cells), np.nan) if depths is None else depths
        return _measure_unit(cells, points[cells], depths, inputs.select_trend(unit))

    point_inputs = replace(inputs, counts=None)
    measured = map_units(
        measure_unit, units, MAX_CELLS_PER_UNIT, point_inputs, cpu, advance_progress
    )
    arm_results = {}
    for arm, partner_indices in partners.items():
        results = [measured.get(unit, ExclusionReason.TOO_FEW_CELLS) for unit in arm.units]
        measured_units = [result for result in results if isinstance(result, _MeasuredUnit)]
        arm_results[arm] = ArmResult(
            [item.measurement if isinstance(item, _MeasuredUnit) else item for item in results],
            partner_indices,
            _stack_levels(measured_units, len(partner_indices)) if measured_units else None,
        )
    return arm_results
