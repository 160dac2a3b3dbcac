"""The results of measuring units: the interface between the estimators and the comparison."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from ..design import Arm
from ..status import ExclusionReason
from .counts.profiles import GeneProfile
from .markers import MarkerStatistics

MEASURES = ("local_radius", "dispersion")
LOCAL_RADIUS_INDEX = MEASURES.index("local_radius")
DISPERSION_INDEX = MEASURES.index("dispersion")
REPORTED_DEPTH = 10_000
"""Means are reported as counts at this depth."""


class ArmExpression(NamedTuple):
    """The mean expression of an arm, which selects the genes of its `GeneMoments`."""

    means: np.ndarray
    """For all genes, the mean count over the depth."""
    profile: GeneProfile
    genes: np.ndarray
    """The sorted indices of the genes that are detectable or in `profile`."""
    proportions: np.ndarray
    """For each of `genes`, the mean count over the size factor."""
    is_detectable: np.ndarray
    """For each of `genes`, whether it has enough counts to estimate its own variance."""
    rms_inverse_size: float
    """The weighted root mean square of 1 / size factor over the cells."""

    @property
    def profile_indices(self) -> np.ndarray:
        """The indices into `genes` of the profile's genes."""
        return np.searchsorted(self.genes, self.profile.genes)


class GeneMoments(NamedTuple):
    """One unit's `UnitMoments` for `expression.genes`, with a variance instead of block errors."""

    expression: ArmExpression
    scale: np.ndarray
    excess: np.ndarray
    noise_scale: np.ndarray
    excess_variance: np.ndarray


@dataclass(frozen=True)
class Measurement:
    """The description of one measured unit."""

    n_cells: int
    depths: np.ndarray
    """The depths of the measured cells, without those that are unknown."""
    n_cells_without_counts: int = 0
    log_radii: np.ndarray | None = None
    """The log of each cell's local radius. Only in a representation."""
    gene_moments: dict[float, GeneMoments] | None = None
    """By tilt depth."""
    marker_statistics: MarkerStatistics | None = None
    n_error_blocks: int | None = None
    """The number of blocks in the jackknife, unless each cell is its own block."""


type UnitResult = Measurement | ExclusionReason


class CountDiagnostics(NamedTuple):
    """What a result from counts reports besides the spread. The last axis is the partner arm."""

    noise_variances: np.ndarray
    """Units × partners: the technical noise that was removed from the squared lengths."""
    n_effective_genes: np.ndarray
    """The number of equally weighted genes that would be as precise."""
    mean_proportions: np.ndarray
    """The mean proportion of the genes that the pair is measured on."""
    confounder_levels: np.ndarray
    """The fractions of mislabeled cells, damage genes and ambient RNA, by partner."""


class ArmLevels(NamedTuple):
    """The spreads of an arm's measured units, as they enter its comparison with each partner arm.

    From counts, they depend on the partner, because a pair is measured on the genes that it shares.
    Every array has a first axis for all genes and then each gene set, before those that it lists.
    """

    squared_lengths: np.ndarray
    """Steps × measures × units × partners. NaN if there are too few genes.

    Step 0 is the estimate. From counts, each later step balances one more `Confounder`.
    """
    sampling_variances: np.ndarray
    """Measures × units × partners, for step 0."""
    error_correlations: np.ndarray
    """For each measure, the mean correlation of a unit's errors between two partners."""
    diagnostics: CountDiagnostics | None = None

    def select_sets(self, indices: np.ndarray | int) -> ArmLevels:
        """Return the levels of the gene sets at `indices`. An integer removes that axis."""
        diagnostics = self.diagnostics
        if diagnostics is not None:
            diagnostics = CountDiagnostics._make(array[indices] for array in diagnostics)
        return ArmLevels(
            self.squared_lengths[indices],
            self.sampling_variances[indices],
            self.error_correlations[indices],
            diagnostics,
        )

    def select_partners(self, indices: np.ndarray) -> ArmLevels:
        """Return the levels for the partners at `indices`."""
        diagnostics = self.diagnostics
        if diagnostics is not None:
            diagnostics = CountDiagnostics._make(array[..., indices] for array in diagnostics)
        return ArmLevels(
            self.squared_lengths[..., indices],
            self.sampling_variances[..., indices],
            self.error_correlations,
            diagnostics,
        )


class ArmResult(NamedTuple):
    """The results for all units of one arm."""

    unit_results: list[UnitResult]
    """One for each of `Arm.units`."""
    partner_indices: dict[Arm, int]
    """The index of each arm that shares a family with this one, which includes itself."""
    levels: ArmLevels | None
    """None if no unit was measured."""
