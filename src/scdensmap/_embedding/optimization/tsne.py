"""t-SNE's forces: attraction along the edges, and repulsion between all pairs of cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from ..._backend.protocol import Backend
from ..._kernels.epoch import EpochParameters
from ..._kernels.repulsion import sum_repulsive_forces, summarize_nodes
from ..._neighbors.coarsening import Hierarchy
from .. import constants
from ..tree import EmbeddingTree
from .optimizer import (
    EdgeSampling,
    InitialState,
    Optimizer,
    RepulsionTerms,
    Schedule,
    compute_exaggeration,
)


def compute_default_learning_rate(n_cells: int) -> float:
    """Return the learning rate that t-SNE implementations commonly use for `n_cells`."""
    return max(n_cells / 12, 200.0)


def compute_repulsion_gradient(tree: EmbeddingTree, inverse_bandwidth: np.ndarray) -> np.ndarray:
    """Return n/4 times the gradient of log Z, where Z sums the output kernel over all pairs."""
    arrays = tree.arrays
    n_axes = len(tree.axes)
    ordered_inverse_bandwidth = inverse_bandwidth.take(arrays.order)
    summaries = np.empty((len(arrays.block_counts), n_axes + 3), np.float32)
    summarize_nodes(tree.axes, arrays, ordered_inverse_bandwidth, summaries)
    forces = np.empty_like(arrays.points)
    q_sums = np.empty(len(forces), np.float32)
    tree.backend.run_kernel(
        sum_repulsive_forces,
        tree.n_blocks,
        tree.axes,
        arrays,
        ordered_inverse_bandwidth,
        summaries,
        forces,
        q_sums,
        cost=4,
    )
    q_total = float(q_sums[: arrays.n_points].sum(dtype=np.float64))
    normalizer = max(q_total - arrays.n_points, 1e-6)  # Z excludes each cell's Q = 1 with itself.
    forces *= np.float32(-arrays.n_points / normalizer)
    return forces


class BarnesHutRepulsion:
    """The `Repulsion` of t-SNE."""

    def prepare_epoch(self, optimizer: Optimizer) -> RepulsionTerms:
        """Return the gradient of the repulsion at the current positions of `optimizer`."""
        tree = optimizer.update_tree()
        gradient = compute_repulsion_gradient(tree, optimizer.row_inverse_bandwidths)
        return RepulsionTerms(optimizer.unused_pool, gradient)


@dataclass(frozen=True)
class Tsne:
    """The `Method` of den-SNE."""

    n_cells: int
    n_epochs: int
    exaggeration: float
    learning_rate: float
    a: float = 1.0
    b: float = 1.0

    @property
    def _rate_ratio(self) -> float:
        return self.learning_rate / compute_default_learning_rate(self.n_cells)

    @property
    def edge_sampling(self) -> EdgeSampling:
        """The sample grows with the step size, since its noise would otherwise scatter cells."""
        edges_per_cell = max(
            constants.TSNE_SAMPLED_EDGES, constants.TSNE_EDGE_BUDGET / self.n_cells
        )
        return EdgeSampling(
            n_epochs=round(constants.TSNE_SAMPLED_FRACTION * self.n_epochs),
            edges_per_cell=round(edges_per_cell * max(self._rate_ratio, 1) ** 0.5),
        )

    @property
    def density_scale(self) -> float:
        """The multiplier of `dens_lambda` in `AdaptiveObjective`."""
        return constants.TSNE_DENSITY_SCALE

    @property
    def contraction_weight(self) -> float:
        """0, because a loss on the edge radii does not raise t-SNE's recall."""
        return 0.0

    @property
    def bandwidth_gain(self) -> float:
        """The gain of the feedback from radius errors to bandwidths in `AdaptiveObjective`."""
        return constants.TSNE_BANDWIDTH_GAIN

    def initialize_state(
        self,
        hierarchy: Hierarchy,
        arrangement: np.ndarray,
        inverse_bandwidth: np.ndarray,
        bandwidth_exponent: float,
    ) -> InitialState:
        """Start from a small `arrangement`. Repulsion without sampling noise preserves it."""
        positions = arrangement * (constants.INITIAL_SCALE / inverse_bandwidth.max())
        return InitialState(positions, positions, inverse_bandwidth)

    def create_repulsion(self, n_cells: int, seed: int, backend: Backend) -> BarnesHutRepulsion:
        """Return the repulsion between all pairs of cells."""
        return BarnesHutRepulsion()

    def _compute_step_size(self, progress: float) -> float:
        """Return the step size after the fraction `progress` of the epochs."""
        effective_cells = self.n_cells * self._rate_ratio
        step_size = constants.TSNE_STEP_COEFFICIENT * effective_cells**0.5 * (1 - progress)
        late_progress = max(progress - constants.TSNE_EXAGGERATION_FRACTION, 0)
        annealing_progress = min(late_progress / constants.TSNE_ANNEALING_FRACTION, 1)
        annealed_ratio = min(constants.TSNE_ANNEALED_CELL_COUNT / effective_cells, 1)
        return step_size * annealed_ratio ** (annealing_progress / 2)

    def get_epoch_parameters(self, epoch: int, schedule: Schedule) -> EpochParameters:
        """Return the force weights and the step size of `epoch`."""
        progress = (epoch + 0.5) / self.n_epochs
        exaggeration_progress = progress / constants.TSNE_EXAGGERATION_FRACTION
        parameters = EpochParameters(
            a=self.a,
            b=self.b,
            attraction=compute_exaggeration(self.exaggeration, exaggeration_progress),
            repulsion=0.0,
            n_negative_samples=0,
            step_size=self._compute_step_size(progress),
        )
        if epoch < schedule.first_density_epoch:
            return parameters._replace(momentum=constants.TSNE_EARLY_MOMENTUM)
        return parameters
