"""Combining the two directed weights of each pair of cells."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from scipy.sparse import csr_array, vstack

from .._arrays.selection import sort_pairs
from .._arrays.sparse import get_csr_arrays, replace_data
from .._backend.cost import estimate_row_cost
from .._backend.cpu import CpuBackend

_ENTRIES_PER_CHUNK = 2**17


def _slice_rows(matrix: csr_array, start: int, stop: int) -> csr_array:
    """Return `matrix[start:stop]`, in a fraction of the time that scipy takes."""
    indptr = matrix.indptr[start : stop + 1]
    entries = slice(indptr[0], indptr[-1])
    arrays = matrix.data[entries], matrix.indices[entries], indptr - indptr[0]
    return csr_array(arrays, shape=(stop - start, matrix.shape[1]))


def _sort_indices(matrix: csr_array) -> csr_array:
    """Return a float32 `matrix` with sorted indices. This is fast if all rows are equally long."""
    if np.ptp(np.diff(matrix.indptr)):
        return matrix.sorted_indices()
    shape = matrix.shape[0], -1
    indices, data = sort_pairs(
        matrix.indices.astype(np.int32, copy=False).reshape(shape), matrix.data.reshape(shape)
    )
    return csr_array((data.ravel(), indices.ravel(), matrix.indptr), shape=matrix.shape)


def combine_with_transpose(
    matrix: csr_array, combine: Callable[[np.ndarray, np.ndarray], np.ndarray], cpu: CpuBackend
) -> csr_array:
    """Return `combine(matrix, matrix.T)` with sorted indices, where either is nonzero."""
    matrix = matrix.astype(np.float32, copy=False)
    transposed = matrix.T.tocsr()
    chunk_size = 1 + _ENTRIES_PER_CHUNK * matrix.shape[0] // (1 + matrix.nnz)

    def combine_chunk(start: int, stop: int) -> csr_array:
        rows = _sort_indices(_slice_rows(matrix, start, stop))
        columns = _slice_rows(transposed, start, stop)
        # A complex sum aligns the entries of both matrices in one pass.
        pairs = rows + replace_data(columns, 1j * columns.data)
        return replace_data(pairs, combine(pairs.data.real, pairs.data.imag))

    def combine_rows(start: int, stop: int) -> list[csr_array]:
        starts = range(start, stop, chunk_size)
        return [combine_chunk(first, min(first + chunk_size, stop)) for first in starts]

    cost = 2 * estimate_row_cost(get_csr_arrays(matrix))
    chunk_lists = cpu.run_kernel(combine_rows, matrix.shape[0], cost=cost)
    return vstack([chunk for chunks in chunk_lists for chunk in chunks], format="csr")
