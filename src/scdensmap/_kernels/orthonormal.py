"""Orthonormal bases of many small matrices, for which LAPACK's QR has too much overhead."""

from __future__ import annotations

import numpy as np

from .jit import compile_kernel


@compile_kernel
def orthonormalize_rows(matrices: np.ndarray) -> None:
    """Apply Gram-Schmidt to the rows of each matrix in place. A dependent row becomes 0."""
    n_matrices, n_rows, n_columns = matrices.shape
    for index in range(n_matrices):
        matrix = matrices[index]
        for row in range(n_rows):
            removed_square = 0.0
            for previous in range(row):
                product = 0.0
                for column in range(n_columns):
                    product += matrix[row, column] * matrix[previous, column]
                removed_square += product * product
                coefficient = np.float32(product)
                for column in range(n_columns):
                    matrix[row, column] -= coefficient * matrix[previous, column]
            square = 0.0
            for column in range(n_columns):
                square += matrix[row, column] * matrix[row, column]
            # Below this fraction, the remainder is mostly the rounding error of float32.
            scale = np.float32(1 / np.sqrt(square) if square > 1e-10 * removed_square else 0)
            for column in range(n_columns):
                matrix[row, column] *= scale
