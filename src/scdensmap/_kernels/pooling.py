"""The product of two sparse matrices as a dense array."""

from __future__ import annotations

import numpy as np

from .jit import compile_kernel
from .sparse import CsrArrays


@compile_kernel
def add_weighted_rows(
    start: int, stop: int, weights: CsrArrays, matrix: CsrArrays, output: np.ndarray
) -> None:
    """Add rows `start` to `stop` of `weights @ matrix` to `output`."""
    for row in range(start, stop):
        sums = output[row]
        for weight_entry in range(weights.indptr[row], weights.indptr[row + 1]):
            source_row = weights.indices[weight_entry]
            weight = weights.data[weight_entry]
            first_entry = np.uint64(matrix.indptr[source_row])
            for entry in range(first_entry, np.uint64(matrix.indptr[source_row + 1])):
                sums[np.uint64(matrix.indices[entry])] += weight * matrix.data[entry]
