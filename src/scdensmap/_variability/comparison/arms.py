"""An arm together with the measurements of its units."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from .. import status
from ..design import Arm, Unit
from ..estimators.units import ArmLevels, ArmResult, Measurement
from ..status import ExclusionReason, Note


@dataclass(eq=False)
class MeasuredArm:
    """An arm with its results. The array properties have a row for each measured unit."""

    design_arm: Arm
    units: list[Unit]
    """The units that were measured."""
    measurements: list[Measurement]
    excluded_samples: dict[ExclusionReason, list[str]]
    """The samples of the units that were not measured, by reason."""
    has_samples: bool
    """Whether the replicates are samples. Otherwise, they are cells."""
    levels: ArmLevels | None
    """None if no unit was measured."""
    partner_indices: dict[Arm, int]

    @classmethod
    def from_result(cls, arm: Arm, arm_result: ArmResult, *, has_samples: bool) -> MeasuredArm:
        """Return `arm` with its result."""
        units, measurements = [], []
        excluded_samples: dict[ExclusionReason, list[str]] = defaultdict(list)
        for unit, result in zip(arm.units, arm_result.unit_results, strict=True):
            if isinstance(result, Measurement):
                units.append(unit)
                measurements.append(result)
            elif unit.sample not in excluded_samples[result]:
                excluded_samples[result].append(unit.sample)
        return cls(
            arm,
            units,
            measurements,
            dict(excluded_samples),
            has_samples,
            arm_result.levels,
            arm_result.partner_indices,
        )

    def select_sets(self, indices: np.ndarray | int) -> MeasuredArm:
        """Return the arm with `ArmLevels.select_sets` of its levels."""
        return replace(self, levels=self.levels and self.levels.select_sets(indices))

    def get_levels(self, partners: list[Arm]) -> ArmLevels | None:
        """Return `levels` for these `partners`."""
        if self.levels is None:
            return None
        indices = np.array([self.partner_indices[partner] for partner in partners])
        return self.levels.select_partners(indices)

    @cached_property
    def median_depth(self) -> float:
        """The median depth of the measured cells, or NaN if it is unknown."""
        depths = np.concatenate([[], *(measurement.depths for measurement in self.measurements)])
        return float(np.median(depths)) if len(depths) else np.nan

    @cached_property
    def n_cells(self) -> int:
        """The number of cells, measured or not."""
        return sum(len(unit.cells) for unit in self.design_arm.units)

    @cached_property
    def unit_sizes(self) -> np.ndarray:
        """The number of measured cells in each unit."""
        return np.array([measurement.n_cells for measurement in self.measurements])

    @cached_property
    def sample_names(self) -> set[str]:
        """The names of the measured samples."""
        return {unit.sample for unit in self.units} if self.has_samples else set()

    @cached_property
    def omission_notes(self) -> list[Note]:
        """Notes on the samples and cells that were excluded or have no depth."""
        notes: list[Note] = []
        if self.has_samples:
            for reason, samples in self.excluded_samples.items():
                notes.append(status.ExcludedSamples(self.design_arm.name, reason, samples))
        n_without_counts = sum(result.n_cells_without_counts for result in self.measurements)
        if n_without_counts:
            notes.append(status.CellsWithoutCounts(self.design_arm.name, n_without_counts))
        n_measured = int(self.unit_sizes.sum())
        n_with_depth = sum(len(result.depths) for result in self.measurements)
        if 0 < n_with_depth < n_measured:
            notes.append(status.CellsWithoutDepth(self.design_arm.name, n_measured - n_with_depth))
        return notes

    def get_missing_units_note(self) -> Note | None:
        """Return why the arm has too few measured units for any test, or None if it has enough."""
        if not self.design_arm.units:
            return status.EmptyArm(self.design_arm.name)
        if self.has_samples and len(self.sample_names) < 2:
            return status.TooFewSamples(self.design_arm.name)
        if not self.units:
            first_reason = next(iter(self.excluded_samples))
            return status.ExcludedArm(self.design_arm.name, first_reason)
        return None
