"""Selection of informative genes, and overlapping pools of cells with similar expression."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays.selection import sample_indices
from .._arrays.sparse import get_csr_arrays
from .._backend.cpu import CpuBackend
from .._kernels.pooling import add_weighted_rows
from .._lazy import import_lazily
from .._neighbors.search.nearest import query_neighbors
from .transforms import compute_gene_moments, compute_proportions, log_normalize

randomized_svd = import_lazily("sklearn.utils.extmath:randomized_svd")

_GENE_COUNT = 1000
# These offsets keep genes that are detected in a few cells from dominating.
_MEAN_OFFSET = 0.01
_SD_OFFSET = 0.05
_MAX_PCA_CELLS = 3000
_PC_COUNT = 20
POOL_NEIGHBOR_COUNT = 15
MIN_POOLED_CELLS = 30
"""In a smaller query, the neighbors of most cells include other types."""
# A cell's pool is centered on the most central of this many nearest cells.
_CENTER_CANDIDATE_COUNT = 5
_SEARCH_RECALL = 0.9


def select_variable_genes(
    query_counts: csr_array, reference_counts: csr_array
) -> tuple[np.ndarray, float]:
    """Return the columns that vary most within the query or over both objects, and a target sum."""
    subsamples = [(counts, counts.sum(axis=1)) for counts in (query_counts, reference_counts)]
    # The median entry is one molecule, so this is the typical depth of the shallower object.
    target_sum = 1 / max(
        float(np.median(compute_proportions(counts, totals).data))
        for counts, totals in subsamples
        if counts.nnz
    )
    query_moments, reference_moments = (
        compute_gene_moments([log_normalize(counts, totals, target_sum)])
        for counts, totals in subsamples
    )
    dispersions = [
        (mean_square - mean**2) / (mean + _MEAN_OFFSET)
        for mean, mean_square in (query_moments, (query_moments + reference_moments) / 2)
    ]
    order = np.argsort(-np.maximum(*dispersions), kind="stable")
    return np.sort(order[:_GENE_COUNT]), target_sum


def build_averaging_matrix(indices: np.ndarray, n_columns: int) -> csr_array:
    """Return the matrix M for which `M @ X` averages the rows of X at each row of `indices`."""
    n_rows, row_length = indices.shape
    weights = np.full(indices.size, 1 / row_length, np.float32)
    indptr = row_length * np.arange(n_rows + 1)
    return csr_array((weights, indices.flatten(), indptr), shape=(n_rows, n_columns))


def average_rows(weights: csr_array, expression: csr_array, cpu: CpuBackend) -> np.ndarray:
    """Return `weights @ expression` as a dense array, which is faster than the sparse product."""
    n_rows = weights.shape[0]
    output = np.zeros((n_rows, expression.shape[1]), np.float32)
    arguments = (get_csr_arrays(weights), get_csr_arrays(expression), output)
    cpu.run_kernel(add_weighted_rows, n_rows, *arguments)
    return output


class Pools(NamedTuple):
    """A pool is the weighted set of cells within two steps of its center in a neighbor graph."""

    transitions: csr_array
    """The matrix that averages over each cell's neighbors, including the cell itself."""
    centers: np.ndarray
    cell_pools: np.ndarray
    """The index in `centers` of the pool that represents each cell."""

    def compute_weights(self, pool_indices: np.ndarray) -> csr_array:
        """Return the weight of each cell in the given pools. Each row sums to 1."""
        return self.transitions[self.centers[pool_indices]] @ self.transitions

    def average_over_cells(self, pool_values: np.ndarray) -> np.ndarray:
        """Return for each cell the mean value of its neighbors' pools."""
        return self.transitions @ pool_values[self.cell_pools]


def _compute_pcs(expression: csr_array) -> np.ndarray:
    values = expression[sample_indices(expression.shape[0], _MAX_PCA_CELLS)].toarray()
    sds = values.std(axis=0) + _SD_OFFSET
    standardized = (values - values.mean(axis=0)) / sds
    _, _, axes = randomized_svd(standardized, _PC_COUNT, n_iter=3, random_state=0)
    return expression @ (axes / sds).T


def build_pools(expression: csr_array, cpu: CpuBackend) -> Pools:
    """Return pools from a PCA of `expression` itself, which has axes for all its cell types."""
    n_cells = expression.shape[0]
    pcs = _compute_pcs(expression)
    k = min(POOL_NEIGHBOR_COUNT, n_cells)
    indices = query_neighbors(pcs, pcs, k, cpu, recall=_SEARCH_RECALL).indices
    in_degrees = np.bincount(indices.ravel(), minlength=n_cells)
    candidates = indices[:, :_CENTER_CANDIDATE_COUNT]
    chosen = candidates[np.arange(n_cells), in_degrees[candidates].argmax(axis=1)]
    centers, cell_pools = np.unique(chosen, return_inverse=True)
    return Pools(build_averaging_matrix(indices, n_cells), centers, cell_pools)
