"""One epoch: each cell sums its forces at the previous positions, then takes an Adam step.

The gradients here are a quarter of the gradient of the loss. Adam is invariant to that factor.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .elementary import approximate_power
from .jit import compile_inline, compile_simd_kernel
from .simd import (
    LANE_COUNT,
    Axes,
    SimdVector,
    broadcast_row,
    compute_dot_product,
    gather_fields,
    less_than,
    load_fields,
    make_zeros,
    minimum,
    prefetch_element,
    sqrt,
    store_fields,
)
from .sparse import CsrArrays
from .team import share_items, touch_rows

EDGE_SOFTENING = 1.7e-3
"""Added to the scaled squared length of each edge, in units of `squared_length_scale`."""
REPULSION_SOFTENING = 0.083
"""Limits a pair's repulsion to about 4, as UMAP's clipping does, with a differentiable loss."""
LOCAL_REPULSION_SOFTENING = 0.005
"""Replaces `REPULSION_SOFTENING` for local samples."""
SECOND_MOMENT_DECAY = 0.9
"""Adam's β₂."""
SAMPLE_POOL_SIZE = 2048
"""The negative samples of one epoch come from this many cells, which fit in the CPU cache."""
LOCAL_WINDOW_SIZE = 256
"""Local samples come from this many rows around a block. Adjacent rows are close in the graph."""
_PREFETCH_DISTANCE = 512
# A chunk first moves the table to its core's cache, if that is small beside the chunk's work.
_MAX_SWEPT_ROWS = 2**17
_MAX_SWEEP_RATIO = 10
_EPSILON = 1e-18


class OptimizerState(NamedTuple):
    """The arrays that an epoch reads and writes, with one row per cell."""

    cells: np.ndarray
    """The position, the inverse bandwidth 1/σ of the output kernel Q, and the density coefficient.

    The coefficient is `radius_gradient` times the derivative of the cell's edge radius,
    log(Σ (1 - Q) / Σ Q) / b, with respect to -Σ Q. The sums are over the cell's edges.
    """
    next_cells: np.ndarray
    """The output buffer for `cells`."""
    first_moments: np.ndarray
    """Adam's first moment for each axis."""
    second_moments: np.ndarray
    """Adam's second moment. All axes have the same one, so a step is rotation-equivariant."""
    radius_gradient: np.ndarray
    """The derivative of the density term with respect to each cell's radius."""
    external_gradient: np.ndarray
    """The gradient of the forces that are computed outside `run_epoch`."""
    anchors: np.ndarray
    """The position toward which gravity pulls each cell."""
    step_scale: np.ndarray
    """A factor on each cell's step size."""


class EpochParameters(NamedTuple):
    """The scalar parameters of one epoch."""

    a: float
    b: float
    attraction: float
    repulsion: float
    n_negative_samples: int
    step_size: float
    squared_length_scale: float = 1.0
    """The d² at which Q is 1/2."""
    momentum: float = 0.7
    gravity: float = 0.0
    """The stiffness of the spring to a cell's anchor, per unit of degree."""
    local_repulsion: float = 0.0
    n_local_samples: int = 0
    max_relative_step: float = 1e9
    """The upper bound on `step_scale`, as a multiple of the cell's RMS edge length."""


class SamplePool(NamedTuple):
    """The rows from which an epoch draws negative samples: `rows[start:][:SAMPLE_POOL_SIZE]`."""

    rows: np.ndarray
    start: int
    n_cells: int


@compile_inline
def _compute_odds(scaled_square: SimdVector, parameters: EpochParameters) -> SimdVector:
    """Return a d^2b, which is 1/Q - 1. An exact power would take longer, and embed no better."""
    return parameters.a * approximate_power(scaled_square, parameters.b)


@compile_inline
def _sum_edge_forces(
    axes: Axes, cells: np.ndarray, edges: CsrArrays, block: int, parameters: EpochParameters
) -> tuple[SimdVector, SimdVector, SimdVector, SimdVector]:
    """Return the gradient, Σ P, Σ (1 - Q) and Σ Q over the edges of each cell in `block`."""
    position, inverse_bandwidth, coefficient = load_fields(cells, block * LANE_COUNT, (axes, 0, 0))
    gradient = make_zeros(axes)
    degree = make_zeros(0)
    softening = EDGE_SOFTENING * parameters.squared_length_scale
    complement_sum = make_zeros(0) + _EPSILON
    q_sum = make_zeros(0) + _EPSILON
    for edge in range(edges.indptr[block], edges.indptr[block + 1], LANE_COUNT):
        prefetch_element(edges.indices, edge + _PREFETCH_DISTANCE)
        prefetch_element(edges.data, edge + _PREFETCH_DISTANCE)
        # In two dimensions, a row is 16 bytes and takes one load.
        neighbor_position, neighbor_inverse_bandwidth, neighbor_coefficient = gather_fields(
            cells, edges.indices, edge, (axes, 0, 0)
        )
        (weight,) = load_fields(edges.data, edge, (0,))
        offset = position - neighbor_position
        scale = inverse_bandwidth * neighbor_inverse_bandwidth
        scaled_square = compute_dot_product(offset, offset) * scale + softening
        odds = _compute_odds(scaled_square, parameters)
        is_edge = less_than(0, weight)  # Padding has weight 0.
        q_over_square = is_edge / (scaled_square + scaled_square * odds)
        q = scaled_square * q_over_square
        edge_weight = weight * parameters.attraction + (coefficient + neighbor_coefficient) * q
        gradient += offset * (edge_weight * (odds * scale * q_over_square))
        degree += weight
        complement_sum += q * odds
        q_sum += q
    return gradient * parameters.b, degree, complement_sum, q_sum


@compile_inline
def _compute_repulsion(
    axes: Axes,
    cells: np.ndarray,
    row: int,
    position: SimdVector,
    inverse_bandwidth: SimdVector,
    softening: float,
    parameters: EpochParameters,
) -> SimdVector:
    """Return the force of the cell in `row` on the cells at `position`, divided by b."""
    other_position, other_inverse_bandwidth, _ = broadcast_row(cells, row, (axes, 0, 0))
    offset = position - other_position
    scale = inverse_bandwidth * other_inverse_bandwidth
    softening *= parameters.squared_length_scale
    scaled_square = compute_dot_product(offset, offset) * scale + softening
    odds = _compute_odds(scaled_square, parameters)
    return offset * (scale / (scaled_square + scaled_square * odds))


@compile_inline
def _sum_sampled_repulsion(
    axes: Axes, cells: np.ndarray, pool: SamplePool, block: int, parameters: EpochParameters
) -> SimdVector:
    """Return the force from negative and local samples. All cells in `block` use the same ones."""
    position, inverse_bandwidth, _ = load_fields(cells, block * LANE_COUNT, (axes, 0, 0))
    force = make_zeros(axes)
    block_hash = (block + 7919 * pool.start) * 2654435761 >> 8  # Knuth's multiplicative hash
    for draw in range(parameters.n_negative_samples):
        row = int(pool.rows[np.uint64(pool.start + (block_hash + draw) % SAMPLE_POOL_SIZE)])
        force += _compute_repulsion(
            axes, cells, row, position, inverse_bandwidth, REPULSION_SOFTENING, parameters
        )
    force *= parameters.repulsion
    window_start = block * LANE_COUNT - (LOCAL_WINDOW_SIZE - LANE_COUNT) // 2
    for draw in range(parameters.n_local_samples):
        window_index = (block_hash // SAMPLE_POOL_SIZE + 97 * draw) % LOCAL_WINDOW_SIZE
        row = (window_start + window_index) % pool.n_cells
        force += parameters.local_repulsion * _compute_repulsion(
            axes, cells, row, position, inverse_bandwidth, LOCAL_REPULSION_SOFTENING, parameters
        )
    return force * parameters.b


@compile_inline
def _update_adam_moments(
    axes: Axes, state: OptimizerState, row: int, gradient: SimdVector, momentum: float
) -> SimdVector:
    """Update the moments in `state`, and return Adam's direction."""
    (first_moment,) = load_fields(state.first_moments, row, (axes,))
    (second_moment,) = load_fields(state.second_moments, row, (0,))
    first_moment = first_moment * momentum + gradient * (1 - momentum)
    squared_norm = compute_dot_product(gradient, gradient)
    second_moment = second_moment * SECOND_MOMENT_DECAY + squared_norm * (1 - SECOND_MOMENT_DECAY)
    store_fields(state.first_moments, row, (first_moment,))
    store_fields(state.second_moments, row, (second_moment,))
    return first_moment * (1 / sqrt(second_moment + _EPSILON))


@compile_simd_kernel
def run_epoch(
    start: int,
    stop: int,
    axes: Axes,
    state: OptimizerState,
    edges: CsrArrays,
    pool: SamplePool,
    parameters: EpochParameters,
) -> None:
    """Write the updated rows of the blocks from `start` to `stop` to `state.next_cells`."""
    start = share_items(start, stop)
    if len(state.cells) <= min(_MAX_SWEPT_ROWS, _MAX_SWEEP_RATIO * (stop - start) * LANE_COUNT):
        touch_rows(state.cells, 0, len(state.cells), False)
        touch_rows(state.next_cells, start * LANE_COUNT, stop * LANE_COUNT, True)
    for block in range(start, stop):
        row = block * LANE_COUNT
        position, inverse_bandwidth, _ = load_fields(state.cells, row, (axes, 0, 0))
        gradient, degree, complement_sum, q_sum = _sum_edge_forces(
            axes, state.cells, edges, block, parameters
        )
        repulsion = _sum_sampled_repulsion(axes, state.cells, pool, block, parameters)
        (external_gradient,) = load_fields(state.external_gradient, row, (axes,))
        (anchor,) = load_fields(state.anchors, row, (axes,))
        gravity = (position - anchor) * parameters.gravity
        gradient += external_gradient + (gravity - repulsion) * degree
        direction = _update_adam_moments(axes, state, row, gradient, parameters.momentum)

        mean_odds = complement_sum / q_sum
        scaled_length = approximate_power(mean_odds * (1 / parameters.a), 0.5 / parameters.b)
        max_step_scale = parameters.max_relative_step * scaled_length / inverse_bandwidth
        (step_scale,) = load_fields(state.step_scale, row, (0,))
        position -= direction * (minimum(step_scale, max_step_scale) * parameters.step_size)

        (radius_gradient,) = load_fields(state.radius_gradient, row, (0,))
        coefficient = radius_gradient * (1 + mean_odds) / (complement_sum * parameters.b)
        store_fields(state.next_cells, row, (position, inverse_bandwidth, coefficient))
