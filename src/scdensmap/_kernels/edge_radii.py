"""The published embedding radius over a cell's edges, log(Σ Q d² / Σ Q), and its gradient.

As in `epoch.py`, a gradient is a quarter of that of the loss. All cells have a bandwidth of 1.
"""

from __future__ import annotations

import numpy as np

from .elementary import log, power
from .epoch import EDGE_SOFTENING
from .jit import compile_inline, compile_simd_kernel
from .simd import (
    LANE_COUNT,
    Axes,
    SimdVector,
    compute_dot_product,
    gather_fields,
    less_than,
    load_fields,
    make_zeros,
    store_fields,
)
from .sparse import CsrArrays
from .team import share_items

_EPSILON = 1e-18


@compile_inline
def _measure_edges(
    axes: Axes,
    cells: np.ndarray,
    edges: CsrArrays,
    edge: int,
    position: SimdVector,
    a: float,
    b: float,
) -> tuple[SimdVector, SimdVector, SimdVector]:
    """Return the offset, d² and Q of the 16 edges that start at index `edge`."""
    neighbor_position, _, _ = gather_fields(cells, edges.indices, edge, (axes, 0, 0))
    (weight,) = load_fields(edges.data, edge, (0,))
    offset = position - neighbor_position
    square = compute_dot_product(offset, offset) + EDGE_SOFTENING
    return offset, square, less_than(0, weight) / (1 + a * power(square, b))


@compile_simd_kernel
def compute_edge_radii(
    start: int,
    stop: int,
    axes: Axes,
    cells: np.ndarray,
    edges: CsrArrays,
    a: float,
    b: float,
    radii: np.ndarray,
    inverse_sums: np.ndarray,
) -> None:
    """Write each cell's radius to `radii`, and 1 / Σ Q d² and 1 / Σ Q to `inverse_sums`."""
    for block in range(share_items(start, stop), stop):
        row = block * LANE_COUNT
        position, _, _ = load_fields(cells, row, (axes, 0, 0))
        distance_sum = make_zeros(0) + _EPSILON
        q_sum = make_zeros(0) + _EPSILON
        for edge in range(edges.indptr[block], edges.indptr[block + 1], LANE_COUNT):
            _, square, q = _measure_edges(axes, cells, edges, edge, position, a, b)
            distance_sum += q * square
            q_sum += q
        store_fields(radii, row, (log(distance_sum / q_sum),))
        store_fields(inverse_sums, row, (1 / distance_sum, 1 / q_sum))


@compile_simd_kernel
def compute_position_gradient(
    start: int,
    stop: int,
    axes: Axes,
    cells: np.ndarray,
    edges: CsrArrays,
    a: float,
    b: float,
    coefficients: np.ndarray,
    out: np.ndarray,
) -> None:
    """Write to `out` the gradient of a loss of the radii with respect to the positions.

    `coefficients` is `inverse_sums` times the derivative of the loss with respect to each radius.
    """
    for block in range(share_items(start, stop), stop):
        row = block * LANE_COUNT
        position, _, _ = load_fields(cells, row, (axes, 0, 0))
        distance_coefficient, q_coefficient = load_fields(coefficients, row, (0, 0))
        gradient = make_zeros(axes)
        for edge in range(edges.indptr[block], edges.indptr[block + 1], LANE_COUNT):
            offset, square, q = _measure_edges(axes, cells, edges, edge, position, a, b)
            neighbor_distance_coefficient, neighbor_q_coefficient = gather_fields(
                coefficients, edges.indices, edge, (0, 0)
            )
            elasticity = b - b * q  # -∂ log Q / ∂ log d²
            force = (distance_coefficient + neighbor_distance_coefficient) * (1 - elasticity)
            force += (q_coefficient + neighbor_q_coefficient) * elasticity / square
            gradient += offset * (force * q)
        store_fields(out, row, (gradient,))
