"""Which of the reference's genes the query has measured, and whether they suffice."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .transforms import compute_gene_moments, compute_proportions

_MAX_MISSING_WEIGHT = 0.2
_MIN_SHARED_COUNT_FRACTION = 0.6
# A gene that is expected in this many cells is almost never undetected by chance.
_MIN_EXPECTED_DETECTIONS = 8
# A gene is depleted if it is detected in less than this fraction of the expected number of cells.
_DEPLETED_DETECTION_RATIO = 0.25
_MIN_FILLED_GENE_FRACTION = 0.02
_MIN_FILLED_GENE_COUNT = 3


class CoverageStatus(Enum):
    """Whether the query has enough of a set of the reference's genes."""

    COMPLETE = auto()
    SUFFICIENT = auto()
    INSUFFICIENT = auto()


class GeneCoverage(NamedTuple):
    """A status, and the fraction that determined it."""

    status: CoverageStatus
    fraction: float


def measure_missing_weight(loadings: np.ndarray, is_missing: np.ndarray) -> GeneCoverage:
    """Return the fraction of the squared `loadings` that belongs to genes missing in the query."""
    weights = (loadings**2).sum(axis=1)
    fraction = weights[is_missing].sum() / weights.sum()
    if fraction > _MAX_MISSING_WEIGHT:
        return GeneCoverage(CoverageStatus.INSUFFICIENT, fraction)
    status = CoverageStatus.SUFFICIENT if fraction else CoverageStatus.COMPLETE
    return GeneCoverage(status, fraction)


def measure_shared_counts(shared_totals: np.ndarray, totals: np.ndarray) -> GeneCoverage:
    """Return the fraction of the reference's `totals` that is in genes shared with the query."""
    fraction = shared_totals.sum() / totals.sum()
    if fraction == 1:
        return GeneCoverage(CoverageStatus.COMPLETE, fraction)
    if fraction >= _MIN_SHARED_COUNT_FRACTION:
        return GeneCoverage(CoverageStatus.SUFFICIENT, fraction)
    return GeneCoverage(CoverageStatus.INSUFFICIENT, fraction)


def flag_zero_filled_genes(counts: csr_array, other_counts: csr_array) -> np.ndarray:
    """Return a mask of the genes of `counts` that an outer join has filled with zeros.

    `other_counts` are other cells with the same columns. Biology also silences genes, but those
    are mostly variable genes, and more of them are depleted than exactly zero. So the evidence of
    a join is an excess of zero columns among the genes that are least variable in `other_counts`.
    """
    n_genes = counts.shape[1]
    # Copies of a cell are no further evidence that a gene is absent.
    row_hashes = counts @ np.random.default_rng(0).random(n_genes)
    counts = counts[np.unique(row_hashes, return_index=True)[1]]
    detections = np.bincount(counts.indices, minlength=n_genes)
    other_detections = np.bincount(other_counts.indices, minlength=n_genes)
    expected = other_detections * counts.nnz / max(other_detections[detections > 0].sum(), 1)
    expected = np.minimum(expected, other_detections * counts.shape[0] / other_counts.shape[0])
    tested = np.flatnonzero(expected >= _MIN_EXPECTED_DETECTIONS)
    if not len(tested):
        return np.zeros(n_genes, bool)

    proportions = compute_proportions(other_counts[:, tested], other_counts.sum(axis=1))
    mean, mean_square = compute_gene_moments([proportions])
    dispersions = mean_square / mean - mean
    stable = tested[dispersions <= np.median(dispersions)]
    n_zero = (detections[stable] == 0).sum()
    n_depleted = (detections[stable] < _DEPLETED_DETECTION_RATIO * expected[stable]).sum() - n_zero
    is_joined = n_zero > max(
        n_depleted, _MIN_FILLED_GENE_FRACTION * len(stable), _MIN_FILLED_GENE_COUNT
    )
    return is_joined & (detections == 0) & (expected > 1)
