"""The published term -λ·Corr(r_e, r_o), and the default objective's bandwidths and crowding."""

from __future__ import annotations

import math

import numpy as np

from ..._backend.protocol import Backend
from ..._kernels.correlation import ROWS_PER_CHUNK, compute_radius_gradient, sum_moments
from ..._kernels.edge_radii import compute_edge_radii, compute_position_gradient
from ..._kernels.simd import LANE_COUNT, count_blocks
from ..._kernels.sparse import CsrArrays
from ..._kernels.tree import update_crowding
from .. import constants
from ..tree import EmbeddingTree

_MIN_VARIANCE_SHIFT = 1e-6
# Original radii with a smaller standard deviation differ only by rounding, and count as constant.
_MIN_RADIUS_STD = 1e-5


class CorrelationLoss:
    """The loss -weight·n·Corr(r_e, r_o), over the n cells with a finite original radius r_o."""

    def __init__(
        self, original_radii: np.ndarray, weight: float, variance_shift: float, backend: Backend
    ) -> None:
        self._weight = weight
        self._variance_shift = max(variance_shift, _MIN_VARIANCE_SHIFT)
        self._backend = backend

        n_cells = len(original_radii)
        is_valid = np.isfinite(original_radii)
        self._n_valid = max(int(is_valid.sum()), 1)
        mean = original_radii[is_valid].sum() / self._n_valid
        centered = np.where(is_valid, original_radii - mean, 0)
        original_std = float(np.sqrt((centered**2).sum() / self._n_valid))
        self._targets = backend.xp.zeros((count_blocks(n_cells) * LANE_COUNT, 2), np.float32)
        self._targets[:n_cells, 0] = is_valid
        if original_std > _MIN_RADIUS_STD:
            self._targets[:n_cells, 1] = centered / original_std
        self._n_chunks = math.ceil(n_cells / ROWS_PER_CHUNK)
        self._partial_sums = backend.xp.empty((self._n_chunks * LANE_COUNT, 3), np.float32)

    def compute_gradient(self, radii: np.ndarray, out: np.ndarray) -> None:
        """Write to `out` the gradient with respect to `radii`. Both are padded to full blocks."""
        self._backend.run_kernel(
            sum_moments, self._n_chunks, radii, self._targets, self._partial_sums, cost=0.5
        )
        moments = self._partial_sums.sum(axis=0, dtype=np.float64) / self._n_valid
        self._backend.run_kernel(
            compute_radius_gradient,
            len(out) // LANE_COUNT,
            radii,
            self._targets,
            moments,
            self._weight,
            self._variance_shift,
            out,
            cost=0.003,
        )

    def compute_position_gradient(
        self, cells: np.ndarray, edges: CsrArrays, a: float, b: float
    ) -> np.ndarray:
        """Return the gradient with respect to the positions in `cells`, with r_e over `edges`."""
        backend = self._backend
        n_rows, n_axes = len(cells), cells.shape[1] - 2
        arguments = n_rows // LANE_COUNT, tuple(range(n_axes)), cells, edges, a, b
        radii = backend.xp.empty(n_rows, np.float32)
        coefficients = backend.xp.empty((n_rows, 2), np.float32)
        backend.run_kernel(compute_edge_radii, *arguments, radii, coefficients)
        radius_gradient = backend.xp.empty(n_rows, np.float32)
        self.compute_gradient(radii, radius_gradient)
        coefficients *= radius_gradient[:, None]
        gradient = backend.xp.empty((n_rows, n_axes), np.float32)
        backend.run_kernel(compute_position_gradient, *arguments, coefficients, gradient)
        return gradient


def compute_inverse_bandwidths(radii: np.ndarray, exponent: float) -> np.ndarray:
    """Return 1/σ for each cell, where σ scales the output kernel to the cell's original radius.

    A density term alone is too weak to compress a dense cluster against the repulsion.
    """
    is_finite = np.isfinite(radii)
    finite_radii = radii[is_finite]
    if not len(finite_radii):
        return np.ones_like(radii)
    quantile_index = round(constants.UNIT_BANDWIDTH_QUANTILE * (len(finite_radii) - 1))
    unit_radius = np.sort(finite_radii)[quantile_index]
    log_ratios = np.where(is_finite, unit_radius - radii, 0)
    return np.clip(np.exp(exponent * log_ratios / 2), 1, constants.MAX_INVERSE_BANDWIDTH)


class CrowdingTerm:
    """Each cell's radius in the embedding, and a short-range repulsion between its neighbors.

    A cell's cutoff distance h covers about `NEIGHBORHOOD_SIZE` cells. Its crowding is
    Σ (1 - d/h)² over the cells within h.
    """

    def __init__(self, tree: EmbeddingTree) -> None:
        xp = tree.backend.xp
        n_rows, n_axes = tree.arrays.points.shape
        self._tree = tree
        neighborhood_size = min(constants.NEIGHBORHOOD_SIZE, (tree.arrays.n_points + 1) // 2)
        # The expected crowding if the neighbors are uniformly distributed within h.
        self._target = 2 * neighborhood_size / ((n_axes + 1) * (n_axes + 2))
        self.radii = xp.empty(n_rows, np.float32)
        """log h² for each row."""
        self.cutoffs = xp.empty(n_rows, np.float32)
        """min(h, 1) for each row."""
        self.gradient = xp.empty((n_rows, n_axes), np.float32)
        """The weighted gradient of each row's crowding with respect to that row's position."""

        # The diagonal of a leaf is about three times the cutoff that covers half a block of cells.
        leaf_radii = np.log(tree.compute_squared_leaf_diagonals() / 10 + 1e-10)
        leaf_radii += 2 / n_axes * math.log(neighborhood_size / (LANE_COUNT / 2))
        self.radii[tree.arrays.order] = np.repeat(leaf_radii, LANE_COUNT)
        self.update_radii(0)

    def update_radii(self, weight: float) -> None:
        """Recompute `radii`, `cutoffs` and `gradient` from the current positions in the tree."""
        tree = self._tree
        strength = -4 * weight / (self._target * len(tree.axes))
        tree.backend.run_kernel(
            update_crowding,
            tree.n_blocks,
            tree.axes,
            tree.arrays,
            self._target,
            strength,
            self.radii,
            self.gradient,
            self.cutoffs,
            cost=4,
        )
