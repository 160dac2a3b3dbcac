"""The optimizer that all methods, objectives and backends use.

A run has two phases: the base phase of plain UMAP or t-SNE, and then the density phase.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple, Protocol, Self

import numpy as np

from ..._backend.protocol import Backend
from ..._kernels import epoch as kernels
from ..._kernels.epoch import SECOND_MOMENT_DECAY, EpochParameters, OptimizerState, SamplePool
from ..._kernels.simd import LANE_COUNT, count_blocks
from ..._neighbors.coarsening import Hierarchy
from ..tree import EmbeddingTree
from .blocks import BlockedGraph, sample_block_edges
from .density import CrowdingTerm


class Schedule(NamedTuple):
    """The start of the density phase, and the exponent of UMAP's polynomial step size decay."""

    first_density_epoch: int
    step_decay_exponent: int


class EdgeSampling(NamedTuple):
    """The number of first epochs that use only a sample of the edges, and the sample's size."""

    n_epochs: int
    edges_per_cell: int


class InitialState(NamedTuple):
    """Each cell's position, anchor and inverse bandwidth 1/σ, as host arrays."""

    positions: np.ndarray
    anchors: np.ndarray
    inverse_bandwidth: np.ndarray


def compute_exaggeration(initial_exaggeration: float, progress: float) -> float:
    """Return the factor on attraction, which decays to 1 as `progress` goes from 0 to 1."""
    return initial_exaggeration ** max(1 - progress, 0)


class RepulsionTerms(NamedTuple):
    """The negative samples of one epoch, and any gradient computed outside the epoch kernel."""

    pool: SamplePool
    gradient: np.ndarray | None = None


class Repulsion(Protocol):
    """The repulsive forces of a method during one run."""

    def prepare_epoch(self, optimizer: Optimizer) -> RepulsionTerms:
        """Return the repulsion terms for the next epoch of `optimizer`."""


class Method(Protocol):
    """The parts of the optimization that differ between UMAP and t-SNE."""

    @property
    def a(self) -> float:
        """The coefficient a of the output kernel 1 / (1 + a d^2b)."""

    @property
    def b(self) -> float:
        """The exponent b of the output kernel 1 / (1 + a d^2b)."""

    @property
    def n_epochs(self) -> int:
        """The number of epochs of both phases together."""

    @property
    def edge_sampling(self) -> EdgeSampling | None:
        """The sampling of the edges in the base phase, or None if every epoch uses all edges."""

    @property
    def density_scale(self) -> float:
        """The multiplier of `dens_lambda` in `AdaptiveObjective`. `PublishedObjective` has none."""

    @property
    def contraction_weight(self) -> float:
        """The weight of the loss on each cell's edge radius in `AdaptiveObjective`."""

    @property
    def bandwidth_gain(self) -> float:
        """The gain of the feedback from radius errors to bandwidths in `AdaptiveObjective`."""

    def initialize_state(
        self,
        hierarchy: Hierarchy,
        arrangement: np.ndarray,
        inverse_bandwidth: np.ndarray,
        bandwidth_exponent: float,
    ) -> InitialState:
        """Return the state for the first epoch on the full graph. `arrangement` has unit scale."""

    def create_repulsion(self, n_cells: int, seed: int, backend: Backend) -> Repulsion:
        """Return the repulsion for a run. Copies of the optimizer may use it concurrently."""

    def get_epoch_parameters(self, epoch: int, schedule: Schedule) -> EpochParameters:
        """Return the force weights and the step size of `epoch`."""


class Optimizer:
    """Optimizer state for one embedding. Rows are in block order, and padded to full blocks."""

    def __init__(
        self, blocks: BlockedGraph, repulsion: Repulsion, initial: InitialState, backend: Backend
    ) -> None:
        self.blocks = blocks
        self.repulsion = repulsion
        self.backend = backend
        self.n_cells, n_axes = initial.positions.shape
        self.axes = tuple(range(n_axes))
        self.epoch = 0
        """The number of completed epochs."""
        self._n_blocks = count_blocks(self.n_cells)
        xp = backend.xp
        n_rows = self._n_blocks * LANE_COUNT
        cells = xp.zeros((n_rows, n_axes + 2), np.float32)
        cells[:, :n_axes] = self.to_rows(initial.positions)
        cells[:, n_axes] = self.to_rows(initial.inverse_bandwidth, fill_value=1)
        self.state = OptimizerState(
            cells=cells,
            next_cells=xp.zeros(cells.shape, np.float32),
            first_moments=xp.zeros((n_rows, n_axes), np.float32),
            second_moments=xp.zeros(n_rows, np.float32),
            radius_gradient=xp.zeros(n_rows, np.float32),
            external_gradient=xp.zeros((n_rows, n_axes), np.float32),
            anchors=self.to_rows(initial.anchors),
            step_scale=1 / cells[:, n_axes],
        )
        self._density_gradient: np.ndarray | None = None
        self._tree: EmbeddingTree | None = None
        self._tree_epoch = -1

    @property
    def row_positions(self) -> np.ndarray:
        """A view of each row's position."""
        return self.state.cells[:, : len(self.axes)]

    @property
    def row_inverse_bandwidths(self) -> np.ndarray:
        """A view of each row's 1/σ."""
        return self.state.cells[:, len(self.axes)]

    @property
    def unused_pool(self) -> SamplePool:
        """A pool of the correct type for an epoch that draws no negative samples."""
        return SamplePool(self.blocks.cell_to_row, 0, self.n_cells)

    @cached_property
    def mean_degree(self) -> float:
        """The mean over cells of the sum of their edge weights."""
        return float(self.blocks.edges.data.sum()) / self.n_cells

    def to_rows(self, values: np.ndarray, fill_value: float = 0) -> np.ndarray:
        """Convert a host array in cell order to a padded device array in row order."""
        shape = (self._n_blocks * LANE_COUNT, *values.shape[1:])
        rows = self.backend.xp.full(shape, fill_value, np.float32)
        device_values = self.backend.to_device(values.astype(np.float32, copy=False))
        rows[: self.n_cells] = device_values.take(self.blocks.row_to_cell, axis=0)
        return rows

    def copy_to_backend(self, backend: Backend) -> Self:
        """Return an independent copy that runs on `backend`. Call it before the density phase."""
        optimizer = copy(self)
        optimizer.state = OptimizerState(*(array.copy() for array in self.state))
        optimizer.backend = backend
        return optimizer

    def get_positions(self) -> np.ndarray:
        """Return the positions in cell order."""
        return self.row_positions.take(self.blocks.cell_to_row, axis=0)

    def update_tree(self) -> EmbeddingTree:
        """Update the k-d tree of the rows to the current positions, and return it."""
        if self._tree is None:
            self._tree = EmbeddingTree(self.n_cells, len(self.axes), self.backend)
        if self.epoch > self._tree_epoch:
            self._tree.update_positions(self.state.cells)
            self._tree_epoch = self.epoch
        return self._tree

    def run_epoch(self, parameters: EpochParameters) -> None:
        """Take one Adam step for every cell."""
        terms = self.repulsion.prepare_epoch(self)
        if terms.gradient is not None:
            external_gradient = terms.gradient
            if self._density_gradient is not None:
                external_gradient = external_gradient + self._density_gradient
            self.state = self.state._replace(external_gradient=external_gradient)
        self.epoch += 1
        first_moment_bias = 1 - parameters.momentum**self.epoch
        second_moment_bias = 1 - SECOND_MOMENT_DECAY**self.epoch
        step_size = parameters.step_size * (second_moment_bias**0.5 / first_moment_bias)
        state = self.state
        self.backend.run_kernel(
            kernels.run_epoch,
            self._n_blocks,
            self.axes,
            state,
            self.blocks.edges,
            terms.pool,
            parameters._replace(step_size=step_size),
        )
        self.state = state._replace(cells=state.next_cells, next_cells=state.cells)

    def run_base_phase(
        self, method: Method, schedule: Schedule, report_epoch: Callable[[], object]
    ) -> None:
        """Run the epochs before the density phase, and call `report_epoch` after each."""
        blocks, sampling = self.blocks, method.edge_sampling
        if sampling:
            edges = sample_block_edges(blocks.edges, sampling.edges_per_cell, self.backend)
            self.blocks = replace(blocks, edges=edges)
        while self.epoch < schedule.first_density_epoch:
            if sampling and self.epoch == sampling.n_epochs:
                self.blocks = blocks
            self.run_epoch(method.get_epoch_parameters(self.epoch, schedule))
            report_epoch()
        self.blocks = blocks
        # `copy_to_backend` does not copy the tree, so each copy must build a new one.
        self._tree = None
        self._tree_epoch = -1

    def iterate_density_epochs(
        self, method: Method, schedule: Schedule
    ) -> Iterator[EpochParameters]:
        """Yield the parameters of each epoch of the density phase."""
        for epoch in range(self.epoch, method.n_epochs):
            parameters = method.get_epoch_parameters(epoch, schedule)
            yield parameters._replace(n_local_samples=0, gravity=0.0)

    def scale_inverse_bandwidths(self, factors: np.ndarray) -> None:
        """Multiply each cell's 1/σ by its element of `factors`, which are in row order."""
        self.row_inverse_bandwidths[: self.n_cells] *= factors

    def set_density_gradient(self, gradient: np.ndarray) -> None:
        """Add `gradient`, which is with respect to the positions, in each of the later epochs."""
        self._density_gradient = gradient
        self.state = self.state._replace(external_gradient=gradient)

    def set_gradient_from_crowding(self, gradient: np.ndarray, crowding: CrowdingTerm) -> None:
        """Set `radius_gradient` to `gradient`, the density term's at `crowding.radii`.

        Later epochs also add `crowding.gradient`, and scale their steps by `crowding.cutoffs`.
        """
        self.set_density_gradient(crowding.gradient)
        self.state = self.state._replace(step_scale=crowding.cutoffs)
        self.state.radius_gradient[: self.n_cells] = gradient
