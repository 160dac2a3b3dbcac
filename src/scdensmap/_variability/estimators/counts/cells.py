"""The usable cells of a count matrix, with their depths and weights."""

from __future__ import annotations

from functools import lru_cache
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ...._arrays.sparse import get_csr_arrays
from ...._kernels.counts import scatter_columns, sum_weighted_rows
from ...status import ExclusionReason
from ..inputs import EstimatorInput
from ..screening import flag_read_cells, has_leveled_totals, has_rescaled_counts

# In a gene's mean, a count is capped at this multiple of its expected value plus a chance count.
_MAX_FOLD_CHANGE = 20
_MAX_CHANCE_COUNT = 3


class CellCounts(NamedTuple):
    """The counts of some cells, without empty cells, duplicates and cells with reads."""

    cells: np.ndarray
    counts: csr_array
    depths: np.ndarray
    size_factors: np.ndarray
    """The depths without the damage genes, whose fraction rises when a cell loses cytoplasm."""
    n_cells_without_counts: int

    def compute_cell_weights(self) -> np.ndarray:
        """Return weights that sum to 1. They are equal, except below half the median depth."""
        weights = np.minimum(2 * self.size_factors / np.median(self.size_factors), 1) ** 2
        return (weights / weights.sum()).astype(np.float32)

    def compute_mean_proportions(self) -> np.ndarray:
        """Return the weighted mean of each gene's count over the size factor, with outliers capped.

        In a few cells, one outlier would raise the mean so much that it no longer stood out.
        """
        counts, cell_weights = self.counts, self.compute_cell_weights()
        count_weights = cell_weights / self.size_factors
        means = count_weights @ counts
        entries = np.flatnonzero(counts.data > _MAX_CHANCE_COUNT)
        rows, genes = np.searchsorted(counts.indptr, entries, "right") - 1, counts.indices[entries]
        terms = count_weights[rows] * counts.data[entries]
        max_terms = _MAX_FOLD_CHANGE * cell_weights[rows] * (means[genes] - terms)
        excesses = np.maximum(terms - max_terms - _MAX_CHANCE_COUNT * count_weights[rows], 0)
        return (means - np.bincount(genes, excesses, len(means))).astype(np.float32)

    def select_cells(self, mask: np.ndarray) -> CellCounts:
        """Return the cells where `mask` is true."""
        return self._replace(
            cells=self.cells[mask],
            counts=self.counts[mask],
            depths=self.depths[mask],
            size_factors=self.size_factors[mask],
        )

    def to_dense(self, genes: np.ndarray) -> np.ndarray:
        """Return the counts of `genes`, as cells × genes."""
        # All other genes go to an extra column, which avoids a branch.
        output_columns = np.full(self.counts.shape[1], len(genes), np.int32)
        output_columns[genes] = np.arange(len(genes))
        dense_counts = np.zeros((len(self.cells), len(genes) + 1), np.float32)
        scatter_columns(get_csr_arrays(self.counts), output_columns, dense_counts)
        return dense_counts[:, :-1]


@lru_cache(maxsize=1)
def _build_gene_weights(n_genes: int, damage_genes: tuple[int, ...]) -> np.ndarray:
    """Return for each gene a random integer to hash cells with, and whether it is a damage gene."""
    gene_weights = np.zeros((n_genes, 2))
    gene_weights[:, 0] = np.random.default_rng(0).integers(2**30, size=n_genes)
    gene_weights[list(damage_genes), 1] = 1
    return gene_weights


def prepare_cells(
    cells: np.ndarray, all_counts: csr_array, inputs: EstimatorInput, *, is_screened: bool = False
) -> CellCounts | ExclusionReason:
    """Return the distinct cells with UMI counts, in an order that depends only on their counts.

    `all_counts` includes the genes outside the gene mask, which help to tell UMIs from reads.
    `is_screened` skips that test, for cells that an earlier call has returned.
    """
    assert inputs.counts is not None
    counts = inputs.counts.select_genes(all_counts)
    gene_weights = _build_gene_weights(counts.shape[1], tuple(inputs.damage_genes))
    sums = np.empty((len(cells), 3))
    sum_weighted_rows(get_csr_arrays(counts), gene_weights, sums)
    totals, hashes, damage_counts = sums.T
    depths = totals if inputs.depths is None else np.maximum(inputs.depths[cells], totals)
    size_factors = depths - damage_counts
    usable_rows = np.flatnonzero((totals > 1) & (size_factors > 1))
    if len(usable_rows) < inputs.min_cells:
        return ExclusionReason.TOO_FEW_CELLS_WITH_COUNTS
    # The first key makes the jackknife blocks pseudorandom, in any order of cells or genes.
    n_detected = np.diff(counts.indptr)
    keys = np.array([(totals * 389 + n_detected * 257) % 1009, totals, hashes])
    rows = usable_rows[np.lexsort(keys[::-1, usable_rows])]
    rows = rows[np.append(True, np.diff(keys[:, rows]).any(axis=0))]
    if len(rows) < inputs.min_cells:
        return ExclusionReason.TOO_FEW_DISTINCT_CELLS
    distinct_counts = all_counts[rows]
    is_read = np.zeros(len(rows), bool) if is_screened else flag_read_cells(distinct_counts)
    if is_read.any():
        rows, distinct_counts = rows[~is_read], distinct_counts[~is_read]
        if len(rows) < inputs.min_cells:
            return ExclusionReason.READ_COUNTS
    # `has_leveled_totals` only saves the time of the test that follows it.
    if (
        not is_screened
        and has_leveled_totals(distinct_counts)
        and has_rescaled_counts(distinct_counts)
    ):
        return ExclusionReason.RESCALED_COUNTS
    return CellCounts(
        cells[rows],
        inputs.counts.select_genes(distinct_counts),
        depths[rows],
        size_factors[rows],
        len(cells) - len(usable_rows) + int(is_read.sum()),
    )
