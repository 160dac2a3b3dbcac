"""Technical differences between two arms that change their spread, and how each is measured."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .cells import CellCounts

_N_TISSUE_GENES = 1000
# Added to a mean proportion, so that a gene that a group lacks has a finite log.
_PROPORTION_OFFSET = 2e-5
# A mislabeled cell prefers another group by this log-likelihood ratio, and by this many robust
# standard deviations more than the other cells of its own group do.
_MIN_LOG_LIKELIHOOD_RATIO = 5
_MIN_MISLABELED_Z_SCORE = 4
MAD_TO_SD = 1.4826
# A cell that prefers another group this many times more than that group's cells do is in a rare
# state, and not one of those cells.
_MAX_PREFERENCE_RATIO = 3
_N_AMBIENT_MARKERS = 20
# If an arm has more of the markers than this, they are its own genes and not ambient RNA.
_MAX_AMBIENT_FRACTION = 0.5
# Balancing a confounder adds noise, so it is phased in between these z scores of the imbalance.
_IMBALANCE_Z_RANGE = (1.5, 2.5)


class Tissue(NamedTuple):
    """The mean expression of the largest groups: the sources of ambient RNA and foreign cells."""

    ambient_proportions: np.ndarray
    """The proportion of every gene among the molecules of all groups."""
    genes: np.ndarray
    """The most expressed genes."""
    group_indices: dict[str, int]
    group_proportions: np.ndarray
    """Groups × `genes`."""
    log_proportions: np.ndarray


def build_tissue(
    profiles: dict[str, np.ndarray], ambient: np.ndarray, damage_genes: np.ndarray
) -> Tissue:
    """Return the tissue of groups with these mean proportions."""
    stacked = np.array(list(profiles.values()))
    peaks = stacked.max(axis=0)
    peaks[damage_genes] = 0
    genes = np.flatnonzero(peaks > compute_rank_threshold(peaks, _N_TISSUE_GENES))
    group_indices = {group: index for index, group in enumerate(profiles)}
    proportions = stacked.take(genes, axis=1) + _PROPORTION_OFFSET
    return Tissue(ambient, genes, group_indices, proportions, np.log(proportions))


def compute_rank_threshold(values: np.ndarray, n_top: int) -> float:
    """Return the highest of `values` outside the `n_top` highest, or 0 if there is none."""
    return float(np.partition(values, -n_top - 1)[-n_top - 1]) if len(values) > n_top else 0.0


class MislabelDetector(NamedTuple):
    """Flags the cells whose counts are clearly more likely in another group than in their own."""

    tissue: Tissue
    own_proportions: np.ndarray
    ratio_ranges: np.ndarray
    """For each group, the bounds of a mislabeled cell's log-likelihood ratio per count."""

    @classmethod
    def from_cells(
        cls, tissue: Tissue, group: str, cell_counts: CellCounts, mean_proportions: np.ndarray
    ) -> tuple[MislabelDetector, np.ndarray]:
        """Return the detector that `cell_counts` of `group` calibrate, and its flags for them.

        Their `mean_proportions` stand for a group that is not in `tissue`.
        """
        proportions, own = tissue.group_proportions, mean_proportions[tissue.genes]
        index = tissue.group_indices.get(group)
        own = own + _PROPORTION_OFFSET if index is None else proportions[index]
        ratios = _compute_log_likelihood_ratios(tissue, own, cell_counts)
        ratios_per_count = ratios / cell_counts.size_factors[:, None]
        medians = np.median(ratios_per_count, axis=0)
        deviations = MAD_TO_SD * np.median(abs(ratios_per_count - medians), axis=0)
        log_ratios = tissue.log_proportions - np.log(own)
        divergences = (proportions * log_ratios - proportions + own).sum(axis=1)
        bounds = medians + _MIN_MISLABELED_Z_SCORE * deviations, _MAX_PREFERENCE_RATIO * divergences
        detector = cls(tissue, own, np.column_stack(bounds))
        return detector, detector._is_in_range(ratios, cell_counts.size_factors)

    def flag_cells(self, cell_counts: CellCounts) -> np.ndarray:
        """Return a mask of the mislabeled cells."""
        ratios = _compute_log_likelihood_ratios(self.tissue, self.own_proportions, cell_counts)
        return self._is_in_range(ratios, cell_counts.size_factors)

    def _is_in_range(self, ratios: np.ndarray, size_factors: np.ndarray) -> np.ndarray:
        best_groups, best_ratios = ratios.argmax(axis=1), ratios.max(axis=1)
        lower_bounds, upper_bounds = self.ratio_ranges[best_groups].T * size_factors
        lower_bounds = np.maximum(lower_bounds, _MIN_LOG_LIKELIHOOD_RATIO)
        return (lower_bounds < best_ratios) & (best_ratios < upper_bounds)


def _compute_log_likelihood_ratios(
    tissue: Tissue, own_proportions: np.ndarray, cell_counts: CellCounts
) -> np.ndarray:
    """Return the Poisson log-likelihood of each cell in each group, minus that in its own."""
    log_ratios = tissue.log_proportions - np.log(own_proportions)
    count_terms = cell_counts.to_dense(tissue.genes) @ log_ratios.T
    total_differences = (tissue.group_proportions - own_proportions).sum(axis=1)
    return count_terms - np.outer(cell_counts.size_factors, total_differences)


def measure_ambient_ratios(tissue: Tissue, cell_counts: CellCounts) -> np.ndarray:
    """Return the proportions of `tissue.genes` over the ambient ones, and an upper bound.

    The result has those two first, the two halves of the cells second, and the genes last.
    """
    is_even = np.arange(len(cell_counts.cells)) % 2 == 0
    halves = [cell_counts.select_cells(mask) for mask in (is_even, ~is_even)]
    totals = np.array([[half.size_factors.sum()] for half in halves])
    counts = totals * [half.compute_mean_proportions()[tissue.genes] for half in halves]
    upper_bounds = (np.sqrt(counts) + 2) ** 2  # 4 Poisson standard deviations
    expected_counts = totals * tissue.ambient_proportions[tissue.genes]
    return (np.array([counts, upper_bounds]) / expected_counts).astype(np.float32)


def estimate_ambient_fractions(tissue: Tissue, own: np.ndarray, compared: np.ndarray) -> np.ndarray:
    """Return the ambient fraction of the own, left and right arm (rows) in each pair (columns).

    `own` is a result of `measure_ambient_ratios`, and `compared` stacks those of each pair's left
    and right arm. The markers are the genes that both arms express least. They are chosen in one
    half of the cells and measured in the other, so that a count that is low by chance causes no
    bias. The fraction is NaN without markers, or from `_MAX_AMBIENT_FRACTION` in any arm.
    """
    n_pairs = compared.shape[1]
    if len(tissue.genes) <= _N_AMBIENT_MARKERS:
        return np.full((3, n_pairs), np.nan)
    upper_bounds = compared[:, :, 1, ::-1].sum(axis=0)
    markers = np.argpartition(upper_bounds, _N_AMBIENT_MARKERS)[..., :_N_AMBIENT_MARKERS]
    arms = own[None, 0], *compared[:, :, 0]
    ratios = np.array([np.take_along_axis(arm, markers, axis=2) for arm in arms])
    # Few genes may be absent from both arms, so the weights fall steeply with the level.
    weights = np.take_along_axis(upper_bounds, markers, axis=2) ** -2
    fractions = (ratios * weights).sum(axis=(2, 3)) / weights.sum(axis=(1, 2))
    return np.where(fractions.max(axis=0) < _MAX_AMBIENT_FRACTION, fractions, np.nan)


def compute_ambient_attenuation(
    fractions: np.ndarray, proportions: np.ndarray, ambient_proportions: np.ndarray
) -> np.ndarray:
    """Return the factor on each gene's CV² if the own ambient fraction rose to the pair's highest.

    `fractions` is a result of `estimate_ambient_fractions`. The result is pairs × genes.
    """
    own_fractions, max_fractions = np.nan_to_num([fractions[0], fractions.max(axis=0)])
    added_odds = ((max_fractions - own_fractions) / (1 - max_fractions)).astype(np.float32)
    return (1 + np.outer(added_odds, ambient_proportions / proportions)) ** -2


def compute_imbalance_weights(left: np.ndarray, right: np.ndarray) -> np.ndarray:
    """Return from 0 to 1 how clearly two levels differ. The last axis is mean and variance."""
    differences = abs(left[..., 0] - right[..., 0])
    z_scores = differences / np.sqrt(left[..., 1] + right[..., 1] + 1e-30)
    return np.interp(z_scores, _IMBALANCE_Z_RANGE, (0, 1))
