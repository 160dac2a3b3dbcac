"""Responders: the cells of a tested arm that express the genes that it induces.

The cells are split into two folds, by sample if there are samples. The genes that one fold selects
are measured in the other, so a gene that is high by chance gives no responders.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..estimators.counts.cells import CellCounts
from .expression import Background, SummedCounts, sum_selected_counts
from .mixture import CellFraction, fit_mixture, sum_markers

N_FOLDS = 2
_MIN_FOLD_CHANGE = 2
# Without a limit, a similar cell type that also responds would explain any response.
_MAX_CONTAMINATION = 0.3


class ArmCells(NamedTuple):
    """A subsample of the cells of an arm's measured units."""

    cells: CellCounts
    unit_codes: np.ndarray
    """Each cell's index into the measured units."""
    fold_codes: np.ndarray
    fold_sums: list[SummedCounts]
    total: SummedCounts


class Response(NamedTuple):
    """The cells that express the induced genes. Each pair has the tested arm first."""

    genes: np.ndarray
    """The indices of the genes that both folds select, by falling excess."""
    arm_fractions: tuple[CellFraction, CellFraction]
    unit_fractions: np.ndarray
    """For the measured units of the tested arm, and then for those of the reference."""

    @property
    def margins(self) -> np.ndarray:
        """The distances from the arms' difference to the bounds of Newcombe's interval."""
        tested, reference = self.arm_fractions
        return np.hypot(tested.compute_margins(), reference.compute_margins()[::-1])


def assign_sample_folds(tested: list[str], reference: list[str]) -> dict[str, int]:
    """Return a fold for each sample, such that an arm with 2 samples is in both folds."""
    paired = sorted({*tested} & {*reference})
    folds = {}
    for samples in (tested, reference):
        ordered = [*paired, *sorted({*samples} - {*paired})]
        folds.update({sample: index % N_FOLDS for index, sample in enumerate(ordered)})
    return folds


def split_into_folds(
    cells: CellCounts, unit_codes: np.ndarray, fold_codes: np.ndarray, total: SummedCounts
) -> ArmCells:
    """Return `cells` with the sums of each fold, given the sums of both in `total`."""
    first = sum_selected_counts(cells, fold_codes == 0)
    return ArmCells(cells, unit_codes, fold_codes, [first, total.subtract_sums(first)], total)


def find_response(tested: ArmCells, reference: ArmCells, background: Background) -> Response | None:
    """Return the response of `tested`, or None if it induces no genes."""
    # The order is reversed, so that each fold gets the genes that the other one selects.
    genes_by_fold = [
        background.select_markers(sums, reference_sums, _MIN_FOLD_CHANGE, _MAX_CONTAMINATION)
        for sums, reference_sums in zip(tested.fold_sums, reference.fold_sums, strict=True)
    ][::-1]
    first_genes, second_genes = genes_by_fold
    genes = first_genes[np.isin(first_genes, second_genes)]
    if not len(genes):
        return None
    arms, n_tested = (tested, reference), len(tested.unit_codes)
    counts = np.vstack([sum_markers(arm.cells, *genes_by_fold) for arm in arms])
    size_factors = np.concatenate([arm.cells.size_factors for arm in arms])
    fold_codes = np.concatenate([arm.fold_codes for arm in arms])
    unit_codes = np.append(tested.unit_codes, tested.unit_codes.max() + 1 + reference.unit_codes)
    is_tested = np.arange(len(unit_codes)) < n_tested
    posteriors = np.empty(len(unit_codes))
    for fold in range(N_FOLDS):
        rows = fold_codes == fold
        posteriors[rows] = fit_mixture(
            counts[rows, fold], size_factors[rows], unit_codes[rows], is_tested[rows]
        )

    # A few foreign cells can exceed their group's mean in the genes that were selected for it.
    is_responder = posteriors[:n_tested] > 0.5
    if not is_responder.any():
        return None
    if is_responder.mean() < 0.5:
        responders = sum_selected_counts(tested.cells, is_responder)
    else:  # The complement has fewer cells to sum.
        others = sum_selected_counts(tested.cells, ~is_responder)
        responders = tested.total.subtract_sums(others)
    max_contamination = min(_MAX_CONTAMINATION / float(is_responder.mean()), 1)
    baseline = background.fit_baseline(responders, reference.total, max_contamination)
    if responders.proportions[genes].sum() <= _MIN_FOLD_CHANGE * baseline[genes].sum():
        return None
    tested_fraction, reference_fraction = map(
        CellFraction.from_posteriors, np.split(posteriors, [n_tested])
    )
    unit_fractions = np.bincount(unit_codes, posteriors) / np.maximum(np.bincount(unit_codes), 1)
    return Response(genes, (tested_fraction, reference_fraction), unit_fractions)
