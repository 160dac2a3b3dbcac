"""Conversion between scipy's CSR matrices and `CsrArrays`, and aggregation of rows by label."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csc_array, csr_array

from .._kernels.sparse import CsrArrays


def get_csr_arrays(matrix: csr_array) -> CsrArrays:
    """Return the arrays of `matrix` in the form that kernels accept, without copying them."""
    return CsrArrays(matrix.indptr, matrix.indices, matrix.data)


def build_square_matrix(arrays: CsrArrays) -> csr_array:
    """Return `arrays` as a square scipy matrix. This is the inverse of `get_csr_arrays`."""
    n_rows = len(arrays.indptr) - 1
    return csr_array((arrays.data, arrays.indices, arrays.indptr), shape=(n_rows, n_rows))


def replace_data(matrix: csr_array, values: np.ndarray) -> csr_array:
    """Return a matrix that stores `values` and reuses the index arrays of `matrix`."""
    return csr_array((values, matrix.indices, matrix.indptr), shape=matrix.shape)


def repeat_per_entry(row_values: np.ndarray, matrix: csr_array) -> np.ndarray:
    """Return `row_values[row]` for each stored entry of `matrix`."""
    return np.repeat(row_values, np.diff(matrix.indptr))


def _encode_one_hot(labels: np.ndarray, weights: np.ndarray | None) -> csc_array:
    values = np.ones(len(labels), np.float32) if weights is None else weights
    indptr = np.arange(len(labels) + 1, dtype=np.int32)
    return csc_array((values, labels.astype(np.int32, copy=False), indptr))


def build_membership_matrix(labels: np.ndarray) -> csr_array:
    """Return the matrix M for which `M @ X` sums the rows of X by their zero-based `labels`."""
    return _encode_one_hot(labels, None).tocsr()


def compute_group_means(
    values: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
) -> np.ndarray:
    """Return the mean row of `values` for each label, weighted by `weights` if given."""
    sums = _encode_one_hot(labels, weights) @ values
    return sums / np.bincount(labels, weights)[:, None]
