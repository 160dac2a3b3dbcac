"""The moments of every detectable gene in every unit, for the per-gene tests."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from ...._backend.cpu import CpuBackend
from ...design import Arm, Family, Unit, merge_units, split_into_sections
from ...status import ExclusionReason
from ..chunking import MAX_CELLS_PER_UNIT, map_units
from ..inputs import EstimatorInput
from ..units import ArmExpression, ArmResult, GeneMoments, Measurement
from .cells import CellCounts, prepare_cells
from .moments import (
    compute_relative_residuals,
    compute_size_residuals,
    estimate_single_gene_moments,
    tilt_counts,
)
from .profiles import build_gene_profile
from .regression import MIN_GENES
from .summaries import build_count_basis

# A gene's variance is estimated from pairs of its counts within a cell. An arm needs at least this
# many pairs to be expected from the gene's mean alone.
_MIN_EXPECTED_PAIRS = 5
_MIN_DETECTED_FRACTION = 0.05
# The tilt depth as a fraction of the median depth. At 0.8, a rare gene's estimate rests on its
# counts of 2 alone. At 0.05, outlier counts in real cells give 13% false positives.
_TILT_DEPTH_FRACTION = 0.2
_ERROR_BLOCKS_PER_ARM = 512
_MIN_ERROR_BLOCKS = 16
_MAX_VALUES_PER_CHUNK = 2**16


def _compute_rms_inverse_size(cell_weights: np.ndarray, size_factors: np.ndarray) -> float:
    """Return the weighted root mean square of 1 / size factor, which scales the counting noise."""
    return float(np.sqrt(len(size_factors) * ((cell_weights / size_factors) ** 2).sum()))


def _measure_expression(
    cell_counts: CellCounts, units: list[Unit], inputs: EstimatorInput
) -> ArmExpression | None:
    """Return the expression of the arm of `units`, from a subsample of its cells."""
    proportions = cell_counts.compute_mean_proportions()
    profile = build_gene_profile(cell_counts, proportions, inputs.damage_genes)
    if len(profile.genes) < MIN_GENES:
        return None
    counts, cell_weights = cell_counts.counts, cell_counts.compute_cell_weights()
    inverse_sizes = []
    for unit in units:
        is_member = np.isin(cell_counts.cells, unit.cells)
        # A unit with few cells in the subsample is represented by all cells of the arm.
        sizes = cell_counts.size_factors[is_member if is_member.sum() > 1 else slice(None)]
        unit_weights = cell_counts._replace(size_factors=sizes).compute_cell_weights()
        inverse_sizes.append(_compute_rms_inverse_size(unit_weights, sizes))
    unit_sizes = np.minimum([len(unit.cells) for unit in units], MAX_CELLS_PER_UNIT)
    squared_inverse_sizes = np.square(inverse_sizes)
    expected_pairs = proportions**2 * (unit_sizes / squared_inverse_sizes).sum() / 2
    n_detections = np.bincount(counts.indices[counts.data > 0], minlength=counts.shape[1])
    is_detectable = n_detections >= _MIN_DETECTED_FRACTION * len(cell_weights)
    is_detectable &= expected_pairs >= _MIN_EXPECTED_PAIRS
    genes = np.union1d(np.flatnonzero(is_detectable), profile.genes)
    return ArmExpression(
        means=((cell_weights / cell_counts.depths) @ counts).astype(np.float32),
        profile=profile,
        genes=genes,
        proportions=proportions[genes],
        is_detectable=is_detectable[genes],
        rms_inverse_size=float(np.sqrt(np.average(squared_inverse_sizes, weights=unit_sizes))),
    )


def _estimate_gene_moments(
    cell_counts: CellCounts,
    expression: ArmExpression,
    tilt_depths: Collection[float],
    n_blocks: int,
    inputs: EstimatorInput,
) -> dict[float, GeneMoments]:
    """Return the moments of `expression.genes` in one unit, by tilt depth."""
    basis = build_count_basis(cell_counts, expression.profile, inputs)
    counts = cell_counts.counts[:, expression.genes].astype(np.float32).tocsc()
    sizes, proportions = cell_counts.size_factors, expression.proportions
    size_weights = np.zeros_like(proportions)
    size_weights[expression.profile_indices] = expression.profile.size_weights
    size_genes = np.flatnonzero(size_weights)
    chunk_size = max(_MAX_VALUES_PER_CHUNK // len(sizes), 1)

    def estimate_at_depth(tilt_depth: float) -> GeneMoments:
        tilted = tilt_counts(
            counts[:, size_genes].toarray("C"), sizes, proportions[size_genes], tilt_depth
        )
        size_residuals = compute_size_residuals(
            compute_relative_residuals(tilted, basis), size_weights[size_genes]
        )
        fields = np.empty((4, len(proportions)), np.float32)
        for start in range(0, len(proportions), chunk_size):
            chunk = slice(start, start + chunk_size)
            tilted = tilt_counts(
                counts[:, chunk].toarray("C"), sizes, proportions[chunk], tilt_depth
            )
            *moments, block_errors = estimate_single_gene_moments(
                tilted, basis, sizes, size_residuals, size_weights[chunk], n_blocks
            )
            fields[:, chunk] = *moments, (block_errors**2).sum(axis=0)
        return GeneMoments(expression, *fields)

    return {tilt_depth: estimate_at_depth(tilt_depth) for tilt_depth in tilt_depths}


def _measure_arm_expressions(
    units_by_arm: Mapping[Arm, list[Unit]], inputs: EstimatorInput, cpu: CpuBackend
) -> dict[Arm, ArmExpression]:
    """Return the expression of each arm that has enough cells and genes with counts."""
    arms = {merge_units(units): arm for arm, units in units_by_arm.items() if units}

    def measure_arm(
        pooled_unit: Unit, cells: np.ndarray, counts: csr_array | None
    ) -> ArmExpression | None:
        assert counts is not None
        cell_counts = prepare_cells(cells, counts, inputs)
        if isinstance(cell_counts, ExclusionReason):
            return None
        return _measure_expression(cell_counts, units_by_arm[arms[pooled_unit]], inputs)

    expressions = map_units(measure_arm, list(arms), MAX_CELLS_PER_UNIT, inputs, cpu)
    return {arms[unit]: result for unit, result in expressions.items() if result is not None}


def add_gene_moments(
    results: Mapping[Arm, ArmResult],
    families: list[Family],
    inputs: EstimatorInput,
    cpu: CpuBackend,
) -> dict[Arm, ArmResult]:
    """Return `results` with `Measurement.gene_moments`, at the tilt depth of each family."""
    units_by_arm = {
        arm: [
            unit
            for unit, result in zip(arm.units, arm_result.unit_results, strict=True)
            if isinstance(result, Measurement)
        ]
        for arm, arm_result in results.items()
    }
    compared_arms = [family.arms for family in families]
    if inputs.trend_values is not None:
        compared_arms = [split_into_sections(arm, units) for arm, units in units_by_arm.items()]
        units_by_arm = {arm: arm.units for sections in compared_arms for arm in sections}
    expressions = _measure_arm_expressions(units_by_arm, inputs, cpu)
    tilt_depths: dict[Arm, set[float]] = defaultdict(set)
    for family_arms in compared_arms:
        arms = [arm for arm in family_arms if arm in expressions]
        median_sizes = [expressions[arm].profile.median_size for arm in arms]
        # Rounding down to a power of 2 lets families share the moments of an arm.
        own_depths = _TILT_DEPTH_FRACTION * 2 ** np.floor(np.log2(median_sizes))
        for arm, own_depth in zip(arms, own_depths, strict=True):
            # Among more than two arms, a gene's shallowest arm depends on which arms detect it.
            max_depth = own_depth if len(arms) > 2 else own_depths.min()
            tilt_depths[arm].update(own_depths[own_depths <= max_depth].tolist())
    arm_of_unit = {unit: arm for arm in expressions for unit in units_by_arm[arm]}

    def measure_unit(
        unit: Unit, cells: np.ndarray, counts: csr_array | None
    ) -> dict[float, GeneMoments] | None:
        assert counts is not None
        cell_counts, arm = prepare_cells(cells, counts, inputs), arm_of_unit[unit]
        if isinstance(cell_counts, ExclusionReason) or not inputs.has_cell_pairs(cell_counts.cells):
            return None
        n_blocks = max(_ERROR_BLOCKS_PER_ARM // len(units_by_arm[arm]), _MIN_ERROR_BLOCKS)
        n_blocks = min(n_blocks, len(cell_counts.cells))
        return _estimate_gene_moments(
            cell_counts, expressions[arm], tilt_depths[arm], n_blocks, inputs.select_trend(unit)
        )

    moments = map_units(measure_unit, list(arm_of_unit), MAX_CELLS_PER_UNIT, inputs, cpu)
    return {
        arm: arm_result._replace(
            unit_results=[
                replace(result, gene_moments=moments.get(unit))
                if isinstance(result, Measurement)
                else result
                for unit, result in zip(arm.units, arm_result.unit_results, strict=True)
            ]
        )
        for arm, arm_result in results.items()
    }
