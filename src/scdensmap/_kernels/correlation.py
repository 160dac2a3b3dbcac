"""The gradient of the correlation between embedding radii and original radii.

A row of `targets` is 1 and the z-score of the cell's original radius, or two zeros if the cell has
no original radius.
"""

from __future__ import annotations

import numpy as np

from .jit import compile_simd_kernel
from .simd import LANE_COUNT, load_fields, make_zeros, store_fields

ROWS_PER_CHUNK = 256 * LANE_COUNT
"""Partial sums cover chunks of fixed size, so the total is independent of the thread count."""


@compile_simd_kernel
def sum_moments(
    start: int, stop: int, radii: np.ndarray, targets: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out` Σ r, Σ r² and Σ r·z for each lane of the chunks from `start` to `stop`.

    r is a cell's element of `radii`, and z is its z-score in `targets`.
    """
    for chunk in range(start, stop):
        radius_sum = make_zeros(0)
        square_sum = make_zeros(0)
        product_sum = make_zeros(0)
        start_row = chunk * ROWS_PER_CHUNK
        stop_row = min(start_row + ROWS_PER_CHUNK, len(radii))
        for row in range(start_row, stop_row, LANE_COUNT):
            is_valid, z_score = load_fields(targets, row, (0, 0))
            radius = load_fields(radii, row, (0,))[0] * is_valid
            radius_sum += radius
            square_sum += radius * radius
            product_sum += radius * z_score
        store_fields(out, chunk * LANE_COUNT, (radius_sum, square_sum, product_sum))


@compile_simd_kernel
def compute_radius_gradient(
    start: int,
    stop: int,
    radii: np.ndarray,
    targets: np.ndarray,
    moments: np.ndarray,
    weight: float,
    variance_shift: float,
    out: np.ndarray,
) -> None:
    """Write to `out` the derivative of the loss with respect to each radius.

    `moments` holds the means of r, r² and r·z. The loss is -weight·n·Corr.
    """
    mean = moments[0]
    variance = max(moments[1] - mean * mean, 0) + variance_shift
    slope = moments[2] / variance
    scale = weight * variance**-0.5
    for row in range(start * LANE_COUNT, stop * LANE_COUNT, LANE_COUNT):
        is_valid, z_score = load_fields(targets, row, (0, 0))
        centered_radius = (load_fields(radii, row, (0,))[0] - mean) * is_valid
        store_fields(out, row, ((centered_radius * slope - z_score) * scale,))
