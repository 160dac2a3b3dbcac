"""A subsample of each arm's cells, taken while its units are measured to avoid a second read."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from ..._backend.cpu import CpuBackend
from ..design import Arm, Unit
from ..estimators.chunking import MAX_CELLS_PER_UNIT, map_units
from ..estimators.counts.cells import CellCounts, prepare_cells
from ..estimators.inputs import EstimatorInput
from .expression import SummedCounts, sum_selected_counts

# With this many cells, a fraction has a standard error of at most 0.011.
_MAX_CELLS_PER_ARM = 2000


class ArmSample(NamedTuple):
    """Cells from the measured units of an arm."""

    units: list[Unit]
    cells: CellCounts
    unit_codes: np.ndarray
    """Each cell's index into `units`."""
    total: SummedCounts


class UnitSample(NamedTuple):
    """The sampled cells of one unit, in ascending order, with their counts if those are kept."""

    cells: np.ndarray
    sums: SummedCounts
    counts: CellCounts | None


class CellCollector:
    """Sums the sampled cells of each arm, and keeps their counts if all fit in memory at once.

    It starts with the samples of `parent`, which has other arms.
    """

    def __init__(
        self, arms: list[Arm], inputs: EstimatorInput, parent: CellCollector | None = None
    ) -> None:
        assert inputs.counts is not None
        self._min_cells = inputs.min_cells
        self._arm_of_unit = {unit: arm for arm in arms for unit in arm.units}
        fits_in_memory = sum(map(self.count_cells, arms)) <= inputs.counts.cells_per_read
        self._keeps_counts = fits_in_memory and not inputs.counts.uses_tasks
        self._cells: dict[Unit, np.ndarray] = dict(parent._cells) if parent else {}
        self._sizes: dict[Unit, float] = dict(parent._sizes) if parent else {}
        self._counts: dict[Unit, CellCounts] = dict(parent._counts) if parent else {}
        self._sums: dict[Arm, np.ndarray] = dict(parent._sums) if parent else {}

    def _get_unit_limit(self, arm: Arm) -> int:
        return max(_MAX_CELLS_PER_ARM // len(arm.units), 2 * self._min_cells)

    def count_cells(self, arm: Arm) -> int:
        """Return an upper bound on the number of cells that are sampled from `arm`."""
        return sum(min(len(unit.cells), self._get_unit_limit(arm)) for unit in arm.units)

    def sample_unit(self, unit: Unit, cells: CellCounts) -> UnitSample:
        """Return a subsample of the `cells` of a measured unit."""
        limit, n_cells = self._get_unit_limit(self._arm_of_unit[unit]), len(cells.cells)
        if n_cells > limit:
            cells = cells.select_cells(np.diff(np.arange(n_cells + 1) * limit // n_cells) > 0)
        sums = sum_selected_counts(cells, np.ones(len(cells.cells), bool))
        return UnitSample(np.sort(cells.cells), sums, cells if self._keeps_counts else None)

    def add_sample(self, unit: Unit, sample: UnitSample) -> None:
        """Record a result of `sample_unit`."""
        arm = self._arm_of_unit[unit]
        self._cells[unit], self._sizes[unit] = sample.cells, sample.sums.size
        # Sums of integers are exact in double precision, so the order of units has no effect.
        self._sums[arm] = self._sums.get(arm, 0) + np.array(sample.sums[:2], np.float64)
        if sample.counts is not None:
            self._counts[unit] = sample.counts

    def get_total(self, arm: Arm) -> SummedCounts | None:
        """Return the sums of the sampled cells of `arm`, or None if no unit was measured."""
        if arm not in self._sums:
            return None
        counts, squares = self._sums[arm].astype(np.float32)
        return SummedCounts(counts, squares, sum(self._sizes.get(unit, 0) for unit in arm.units))

    def _list_unloaded_units(self, arms: Iterable[Arm]) -> list[Unit]:
        units = (unit for arm in arms for unit in arm.units)
        return [unit for unit in units if unit in self._cells and unit not in self._counts]

    def list_unloaded_cells(self, arms: list[Arm]) -> np.ndarray:
        """Return the sorted cells that `load_arms` has to read."""
        cells = [self._cells[unit] for unit in self._list_unloaded_units(arms)]
        return np.sort(np.concatenate([np.zeros(0, int), *cells]))

    def load_arms(
        self, arms: list[Arm], inputs: EstimatorInput, cpu: CpuBackend
    ) -> dict[Arm, ArmSample]:
        """Return the sample of each of `arms` that has a measured unit."""

        def read_unit(_: Unit, cells: np.ndarray, counts: csr_array | None) -> CellCounts:
            assert counts is not None
            cell_counts = prepare_cells(cells, counts, inputs, is_screened=True)
            assert isinstance(cell_counts, CellCounts)
            return cell_counts

        sampled = {Unit(self._cells[unit]): unit for unit in self._list_unloaded_units(arms)}
        results = map_units(read_unit, list(sampled), MAX_CELLS_PER_UNIT, inputs, cpu)
        counts = self._counts | {unit: results[sample] for sample, unit in sampled.items()}
        samples = {}
        for arm in arms:
            if (total := self.get_total(arm)) is not None:
                units = [unit for unit in arm.units if unit in self._cells]
                parts = [counts[unit] for unit in units]
                codes = np.repeat(np.arange(len(units)), [len(part.cells) for part in parts])
                samples[arm] = ArmSample(units, _concatenate_cells(parts), codes, total)
        return samples


def _concatenate_cells(parts: list[CellCounts]) -> CellCounts:
    if len(parts) == 1:
        return parts[0]
    return CellCounts(
        np.concatenate([part.cells for part in parts]),
        vstack([part.counts for part in parts], format="csr"),
        np.concatenate([part.depths for part in parts]),
        np.concatenate([part.size_factors for part in parts]),
        sum(part.n_cells_without_counts for part in parts),
    )
