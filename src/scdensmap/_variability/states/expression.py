"""The summed expression of a set of cells, and the genes in which it exceeds a baseline."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..._arrays.sparse import get_csr_arrays
from ..._kernels.counts import add_selected_rows
from ..._lazy import import_lazily
from ..estimators.counts.cells import CellCounts
from ..estimators.counts.confounders import compute_rank_threshold

nnls = import_lazily("scipy.optimize:nnls")

_N_FITTED_GENES = 1000
# The relative error of a fitted proportion. It bounds the influence of an induced gene on the fit.
_PROFILE_CV = 0.2
# A marker exceeds its baseline by this many Poisson standard deviations, and by the second number
# under the variance between cells, which takes at least 3 cells that express it.
_MIN_POISSON_Z_SCORE = 4
_MIN_CELL_Z_SCORE = 1.5


class SummedCounts(NamedTuple):
    """Each gene's sum of counts and of squared counts over some cells, and their total size."""

    counts: np.ndarray
    squares: np.ndarray
    size: float

    @property
    def proportions(self) -> np.ndarray:
        """Each gene's count over `size`."""
        return self.counts / np.float32(max(self.size, 1))

    def subtract_sums(self, other: SummedCounts) -> SummedCounts:
        """Return the sums without the cells of `other`."""
        return SummedCounts(
            np.maximum(self.counts - other.counts, 0),
            np.maximum(self.squares - other.squares, 0),
            self.size - other.size,
        )


def sum_selected_counts(cells: CellCounts, mask: np.ndarray) -> SummedCounts:
    """Return the sums of the cells where `mask` is true."""
    sums = np.zeros((cells.counts.shape[1], 2), np.float32)
    add_selected_rows(get_csr_arrays(cells.counts), np.flatnonzero(mask), sums)
    return SummedCounts(sums[:, 0].copy(), sums[:, 1].copy(), float(cells.size_factors[mask].sum()))


class Background(NamedTuple):
    """The expression that is no evidence of a state."""

    contaminants: list[np.ndarray]
    """The proportions in each group that can be a source of ambient RNA or foreign cells."""
    constitutive_levels: list[np.ndarray]
    """For each of those groups, each gene's lowest proportion among the conditions."""
    damage_genes: np.ndarray

    def fit_baseline(
        self, tested: SummedCounts, reference: SummedCounts, max_contamination: float
    ) -> np.ndarray:
        """Return the proportions that `reference` and the contaminants can explain in `tested`.

        `tested` is fitted as a non-negative mixture of them, in which the contaminants have a total
        weight of at most `max_contamination`. The weights are fitted to their constitutive levels,
        so that a response which another group shares is no evidence of contamination.
        """
        observed, baseline = tested.proportions, reference.proportions
        if not self.contaminants:
            return baseline
        constitutive_levels = np.array(self.constitutive_levels)
        levels = observed + baseline + constitutive_levels.max(axis=0)
        levels[self.damage_genes] = 0
        genes = np.flatnonzero(levels > compute_rank_threshold(levels, _N_FITTED_GENES))
        if not len(genes):
            return baseline
        resolution = 1 / max(min(tested.size, reference.size), 1)
        means = (observed[genes] + baseline[genes]) / 2 + resolution
        errors = np.sqrt((_PROFILE_CV * means) ** 2 + 2 * means * resolution)
        profiles = np.vstack([baseline[genes], constitutive_levels[:, genes]])
        design, targets = profiles.astype(float) / errors, observed[genes] / errors
        # Sampling noise in the reference would move its weight to similar groups. This shift of the
        # targets cancels that noise in the normal equations, where the reference's weight is 1.
        noise = (reference.squares[genes] / errors**2).sum() / max(reference.size, 1) ** 2
        targets = targets + noise * np.linalg.pinv(design @ design.T, hermitian=True)[0] @ design
        weights = nnls(design.T, targets)[0].astype(np.float32)
        weights[1:] *= max_contamination / max(weights[1:].sum(), max_contamination)
        return np.maximum(
            baseline, weights[0] * baseline + weights[1:] @ np.array(self.contaminants)
        )

    def select_markers(
        self,
        tested: SummedCounts,
        reference: SummedCounts,
        min_fold_change: float,
        max_contamination: float,
    ) -> np.ndarray:
        """Return the genes that exceed `fit_baseline` by `min_fold_change`, by falling excess."""
        size_ratio = tested.size / max(reference.size, 1)

        def filter_genes(genes: np.ndarray, baseline: np.ndarray) -> np.ndarray:
            counts, expected = tested.counts[genes], baseline[genes] * tested.size
            excess = counts - expected
            poisson_variances = (counts + expected) / 2 * (1 + size_ratio)
            cell_variances = tested.squares[genes] + size_ratio**2 * reference.squares[genes]
            is_marker = (
                (counts > min_fold_change * expected)
                & (excess**2 > _MIN_POISSON_Z_SCORE**2 * poisson_variances)
                & (excess**2 > _MIN_CELL_Z_SCORE**2 * cell_variances)
            )
            return genes[is_marker][np.argsort(-excess[is_marker], kind="stable")]

        is_candidate = tested.counts > np.maximum(
            min_fold_change * size_ratio * reference.counts, _MIN_POISSON_Z_SCORE**2 / 2
        )
        is_candidate[self.damage_genes] = False
        genes = filter_genes(np.flatnonzero(is_candidate), reference.proportions)
        if not len(genes):
            return genes
        return filter_genes(genes, self.fit_baseline(tested, reference, max_contamination))
