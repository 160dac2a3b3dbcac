"""The mean expression of an arm, which selects and weights its genes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .cells import CellCounts
from .confounders import compute_rank_threshold

# Most of these genes are too rare to show biological variance, but they show the technical noise.
_N_TOP_GENES = 1000
_N_SIZE_GENES = 200
# A gene with fewer counts in the arm would be selected for its outliers.
_MIN_GENE_COUNTS = 10
# A higher tilt depth suppresses outliers in rarer genes, but it makes technical noise nonlinear in
# 1 / mean count. It is the lower fraction of the median depth, or up to the higher one if that is
# needed to suppress a count of a few percent of its cell.
_TILT_DEPTH_FRACTIONS = (0.2, 0.8)
_PREFERRED_MIN_TILT_DEPTH = 100


class GeneProfile(NamedTuple):
    """The top genes of some cells. The arrays have an element for each of `genes`."""

    genes: np.ndarray
    proportions: np.ndarray
    inclusion_weights: np.ndarray
    """Falls to 0 at the threshold, so that no estimate jumps when a gene crosses it."""
    size_weights: np.ndarray
    """The weights of the most expressed genes, which sum to 1."""
    median_size: float
    tilt_depth: float
    """The largest depth at which these cells are tilted."""

    @property
    def inverse_counts(self) -> np.ndarray:
        """1 / mean count, which is the CV² of counting noise."""
        return 1 / (self.proportions * np.float32(self.median_size))


def _compute_size_weights(proportions: np.ndarray, n_top: int, min_proportion: float) -> np.ndarray:
    """Return weights that fall to 0 at rank `n_top` or at `min_proportion`, and sum to 1 or 0."""
    threshold = max(compute_rank_threshold(proportions, n_top), min_proportion)
    weights = 1 - np.minimum(threshold / proportions, 1)
    return weights / max(weights.sum(), 1e-12)


def _choose_tilt_depth(median_size: float) -> float:
    """Return a value on a grid, so that an arm needs few tilt depths for all its partners."""
    rounded_size = 2 ** np.floor(np.log2(median_size))
    lowest, highest = (fraction * rounded_size for fraction in _TILT_DEPTH_FRACTIONS)
    return float(np.clip(_PREFERRED_MIN_TILT_DEPTH, lowest, highest))


def list_tilt_depths(profile: GeneProfile) -> set[float]:
    """Return every tilt depth that a pair with `profile` can have. A size factor exceeds 1."""
    return {_choose_tilt_depth(2**power) for power in range(int(profile.median_size).bit_length())}


def build_gene_profile(
    cell_counts: CellCounts, proportions: np.ndarray, damage_genes: np.ndarray
) -> GeneProfile:
    """Return the profile of cells with these mean `proportions` of all genes."""
    median_size = float(np.median(cell_counts.size_factors))
    min_proportion = _MIN_GENE_COUNTS / (median_size * len(cell_counts.cells))
    threshold = max(compute_rank_threshold(proportions, _N_TOP_GENES), min_proportion)
    genes = np.flatnonzero(proportions > threshold)
    top_proportions = proportions[genes]
    is_size_gene = ~np.isin(genes, damage_genes)
    size_weights = np.zeros(len(genes), np.float32)
    size_weights[is_size_gene] = _compute_size_weights(
        top_proportions[is_size_gene], min(_N_SIZE_GENES, len(proportions) // 2), threshold
    )
    inclusion_weights = np.minimum(2 * (1 - threshold / top_proportions), 1)
    return GeneProfile(
        genes,
        top_proportions,
        inclusion_weights,
        size_weights,
        median_size,
        _choose_tilt_depth(median_size),
    )
