"""Conversion of stored connectivities to the canonical form that the optimizer requires."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays.sparse import replace_data
from .._backend.cost import COST_PER_EDGE, estimate_row_cost
from .._backend.cpu import CpuBackend
from .._kernels.sparse import CsrArrays, inspect_rows

# Weights whose maximum is outside this range are rescaled, so that every force fits in float32.
_MIN_PEAK_WEIGHT = 0.01
_MAX_PEAK_WEIGHT = 2.0


class _MatrixStructure(NamedTuple):
    is_canonical: bool
    """Whether all entries are sorted, unique, positive and off the diagonal."""
    is_symmetric: bool


def compute_value_range(values: np.ndarray, cpu: CpuBackend) -> tuple[float, float]:
    """Return `min(values, 0)` and `max(values, 0)`. Both are NaN if `values` contains NaN."""

    def compute_chunk_range(start: int, stop: int) -> tuple[float, float]:
        chunk = values[start:stop]
        return chunk.min(initial=0), chunk.max(initial=0)

    chunk_ranges = cpu.run_kernel(compute_chunk_range, len(values), cost=COST_PER_EDGE / 8)
    minima, maxima = np.transpose(chunk_ranges)
    return minima.min(), maxima.max()


def _inspect_structure(weights: csr_array, cpu: CpuBackend) -> _MatrixStructure:
    integer_view = CsrArrays(weights.indptr, weights.indices, weights.data.view(np.int32))
    chunk_results = cpu.run_kernel(
        inspect_rows, weights.shape[0], integer_view, cost=estimate_row_cost(integer_view)
    )
    noncanonical_counts, checksums = zip(*chunk_results, strict=True)
    return _MatrixStructure(
        is_canonical=sum(noncanonical_counts) == 0, is_symmetric=sum(checksums) % 2**64 == 0
    )


def canonicalize_weights(matrix: csr_array | np.ndarray, cpu: CpuBackend) -> csr_array:
    """Return `matrix` in the form of `Graph.weights`. It is copied only if it has to change."""
    weights = csr_array(matrix)
    _, peak_weight = compute_value_range(weights.data, cpu)
    if peak_weight and not _MIN_PEAK_WEIGHT <= peak_weight <= _MAX_PEAK_WEIGHT:
        weights = replace_data(weights, weights.data / peak_weight)
    weights = replace_data(weights, weights.data.astype(np.float32, copy=False))
    structure = _inspect_structure(weights, cpu)
    if not structure.is_canonical:
        weights = weights.copy()
        weights.sum_duplicates()
        is_diagonal = weights.indices == weights.tocoo(copy=False).row
        weights.data[is_diagonal] = 0
        weights.eliminate_zeros()
        structure = _inspect_structure(weights, cpu)
    return weights if structure.is_symmetric else weights.maximum(weights.T.tocsr())
