"""Reading and validating the matrices in `obsp`, without modifying the caller's arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
from anndata import AnnData
from scipy.sparse import csc_array, csr_array, issparse

from .._backend.cpu import CpuBackend
from .._neighbors.graph import MAX_ENTRIES
from .._neighbors.weights import compute_value_range

MAX_DENSE_CELLS = 20_000
REBUILD_GRAPH_ADVICE = "Run `dm.pp.neighbors(adata)` to rebuild the graph."


def load_array(array: Any) -> Any:
    """Return a NumPy or SciPy array for a backed, Dask or CuPy array, or for a data frame."""
    if isinstance(array, np.ndarray) or issparse(array):
        return array
    if hasattr(array, "to_numpy"):
        return array.to_numpy()
    if type(array).__module__.startswith("cupy"):
        return array.get()
    return AnnData(array).to_memory().X


def promote_to_float(array: Any) -> Any:
    """Return `array` in float32 or wider, because scipy.sparse does not support float16."""
    return array.astype(np.result_type(array.dtype, np.float32), copy=False)


def read_sparse_rows(array: Any, row_indices: np.ndarray) -> csr_array:
    """Return rows of a dense, sparse or backed array."""
    if not issparse(array):
        return csr_array(promote_to_float(load_array(array[row_indices])))
    return csr_array((array if array.format in {"csr", "csc"} else array.tocsr())[row_indices])


def read_matrix(adata: AnnData, key: str, cpu: CpuBackend) -> csr_array | np.ndarray:
    """Return `obsp[key]`, dense or as a new CSR object that may share the caller's arrays."""
    stored_matrix: Any = adata.obsp[key]
    name = f"`obsp[{key!r}]`"
    if stored_matrix.shape != (adata.n_obs, adata.n_obs):
        raise ValueError(
            f"{name} has shape {stored_matrix.shape} for {adata.n_obs} cells. "
            f"{REBUILD_GRAPH_ADVICE}"
        )
    if isinstance(stored_matrix, np.ndarray) and adata.n_obs > MAX_DENSE_CELLS:
        raise ValueError(
            f"{name} is dense, which is supported up to {MAX_DENSE_CELLS:,} cells. "
            "Run `dm.pp.neighbors(adata)` for a sparse graph."
        )
    matrix = load_array(stored_matrix)
    if issparse(matrix):
        if matrix.nnz > MAX_ENTRIES:
            raise ValueError(
                f"{name} has {matrix.nnz:,} entries, and the limit is {MAX_ENTRIES:,}. "
                "Run `dm.pp.neighbors(adata)` with a smaller `n_neighbors`."
            )
        matrix = _convert_to_csr(matrix, name, cpu)
        values = matrix.data
    else:
        matrix = values = np.asarray(matrix)
    if values.dtype.kind not in "biuf" or not _is_in_range(values, np.inf, cpu):
        raise ValueError(
            f"{name} contains NaN, infinite or negative entries. {REBUILD_GRAPH_ADVICE}"
        )
    return matrix


def _is_in_range(values: np.ndarray, upper_bound: float, cpu: CpuBackend) -> bool:
    """Return whether all `values` are in the interval [0, `upper_bound`). NaN is not."""
    minimum, maximum = compute_value_range(values, cpu)
    return 0 <= minimum <= maximum < upper_bound


def _convert_to_csr(matrix: Any, name: str, cpu: CpuBackend) -> csr_array:
    """Return `matrix` as CSR with contiguous arrays and int32 indices.

    The indices are validated first, because SciPy's conversions crash on invalid ones.
    """
    try:
        if matrix.format not in {"csr", "csc"}:
            matrix = matrix.tocsr()
        array_class = csr_array if matrix.format == "csr" else csc_array
        compressed = array_class((matrix.data, matrix.indices, matrix.indptr), shape=matrix.shape)
        if np.diff(compressed.indptr).min() < 0:
            raise ValueError("`indptr` must be non-decreasing")
        if not _is_in_range(compressed.indices, matrix.shape[0], cpu):
            raise ValueError(f"`indices` must be from 0 to {matrix.shape[0] - 1}")
    except ValueError as error:
        raise ValueError(
            f"{name} is not a valid sparse matrix: {error}. {REBUILD_GRAPH_ADVICE}"
        ) from error
    csr = compressed.tocsr()
    indices = np.ascontiguousarray(csr.indices, np.int32)
    indptr = np.ascontiguousarray(csr.indptr, np.int32)
    return csr_array((np.ascontiguousarray(csr.data), indices, indptr), shape=csr.shape)
