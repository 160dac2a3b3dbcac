"""Single passes over a sparse count matrix, which take a quarter of the time that scipy needs."""

from __future__ import annotations

import numpy as np

from .jit import compile_kernel
from .sparse import CsrArrays


@compile_kernel
def scatter_columns(counts: CsrArrays, output_columns: np.ndarray, out: np.ndarray) -> None:
    """Write each stored count to its row of `out`, at its gene's element of `output_columns`."""
    for row in range(len(out)):
        for entry in range(counts.indptr[row], counts.indptr[row + 1]):
            column = output_columns[np.uint64(counts.indices[np.uint64(entry)])]
            out[row, np.uint64(column)] = counts.data[np.uint64(entry)]


@compile_kernel
def sum_weighted_rows(counts: CsrArrays, gene_weights: np.ndarray, out: np.ndarray) -> None:
    """Write each row's total, and its sums with the two columns of `gene_weights`."""
    for row in range(len(out)):
        total = first_sum = second_sum = 0.0
        for entry in range(counts.indptr[row], counts.indptr[row + 1]):
            gene, count = np.uint64(counts.indices[np.uint64(entry)]), counts.data[np.uint64(entry)]
            total += count
            first_sum += count * gene_weights[gene, 0]
            second_sum += count * gene_weights[gene, 1]
        out[row, 0], out[row, 1], out[row, 2] = total, first_sum, second_sum


@compile_kernel
def add_selected_rows(counts: CsrArrays, rows: np.ndarray, out: np.ndarray) -> None:
    """Add the counts of `rows`, and their squares, to `out` (genes × 2)."""
    for row in rows:
        for entry in range(counts.indptr[row], counts.indptr[row + 1]):
            gene, count = np.uint64(counts.indices[np.uint64(entry)]), counts.data[np.uint64(entry)]
            out[gene, 0] += count
            out[gene, 1] += count * count


@compile_kernel
def find_excess_counts(
    counts: CsrArrays, size_factors: np.ndarray, limits: np.ndarray, offset: float, out: np.ndarray
) -> None:
    """Flag in `out` the entries above `offset` plus the row's size factor × the gene's limit."""
    for row in range(len(size_factors)):
        for entry in range(counts.indptr[row], counts.indptr[row + 1]):
            limit = size_factors[row] * limits[np.uint64(counts.indices[np.uint64(entry)])]
            out[np.uint64(entry)] = counts.data[np.uint64(entry)] > offset + limit
