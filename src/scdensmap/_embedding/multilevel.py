"""Multilevel optimization: the global arrangement converges on coarse graphs, at low cost."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from .._arrays.sparse import compute_group_means
from .._backend.protocol import Backend
from .._kernels.epoch import EpochParameters
from .._kernels.sparse import CsrArrays
from .._neighbors.coarsening import Hierarchy
from . import constants
from .optimization.blocks import pack_blocks
from .optimization.optimizer import InitialState, Optimizer
from .optimization.sampling import NegativeSampler, draw_negative_samples

# A coarser level is skipped if it has at least this fraction of the nodes of the next finer level,
# because optimizing both gives no better result.
_MAX_COARSENING_RATIO = 0.7


def _optimize_level(
    graph: CsrArrays,
    node_table: np.ndarray,
    negative_nodes: np.ndarray,
    get_parameters: Callable[[float], EpochParameters],
    n_epochs: int,
    backend: Backend,
    rng: np.random.Generator,
) -> np.ndarray:
    """Return the optimized node positions. `node_table` holds positions, anchors and log 1/σ."""
    positions, anchors = np.hsplit(node_table[:, :-1], 2)
    initial = InitialState(positions, anchors, np.exp(node_table[:, -1]))
    blocks = pack_blocks(graph, backend.xp.arange(len(node_table)), backend)
    negative_rows = backend.to_host(blocks.cell_to_row)[negative_nodes]
    sampler = NegativeSampler(negative_rows, n_epochs, rng, backend)
    optimizer = Optimizer(blocks, sampler, initial, backend)
    for epoch in range(n_epochs):
        optimizer.run_epoch(get_parameters(epoch / n_epochs))
    return backend.to_host(optimizer.get_positions())


def optimize_coarse_levels(
    hierarchy: Hierarchy,
    initial: InitialState,
    get_parameters: Callable[[float], EpochParameters],
    n_epochs: int,
) -> np.ndarray:
    """Return the cell positions after moving each aggregate of cells to its equilibrium.

    An aggregate has the summed edge weights of its cells, and is a negative sample whenever one of
    its cells is drawn. `get_parameters` takes the completed fraction of a level's epochs.
    """
    rng = np.random.default_rng(0)  # The arrangement must not depend on the user's seed.
    n_cells, n_axes = initial.positions.shape
    parents = [hierarchy.backend.to_host(parent) for parent in hierarchy.parents]
    log_inverse_bandwidth = np.log(initial.inverse_bandwidth)
    # Both lists go from the coarsest level to the cells.
    node_tables = [np.column_stack([initial.positions, initial.anchors, log_inverse_bandwidth])]
    # Cells are drawn by their rank in the order of the aggregates, which is canonical.
    negative_nodes = [np.argsort(parents[-1])[draw_negative_samples(n_cells, rng)]]
    cell_counts: np.ndarray = np.ones(n_cells, np.float32)
    for parent in reversed(parents):
        node_tables.insert(0, compute_group_means(node_tables[0], parent, cell_counts))
        negative_nodes.insert(0, parent[negative_nodes[0]])
        cell_counts = np.bincount(parent, cell_counts)

    shifts = np.zeros((len(node_tables[0]), n_axes), np.float32)
    for level, graph in enumerate(hierarchy.graphs):
        node_table = node_tables[level]
        max_node_count = _MAX_COARSENING_RATIO * len(parents[level])
        is_finest = level == len(parents) - 1
        if is_finest or constants.MIN_LEVEL_NODES <= len(node_table) < max_node_count:
            unshifted_positions = node_table[:, :n_axes].copy()
            node_table[:, :n_axes] += shifts
            optimized_positions = _optimize_level(
                graph,
                node_table,
                negative_nodes[level],
                get_parameters,
                round(constants.COARSE_EPOCH_RATIO * n_epochs),
                hierarchy.backend,
                rng,
            )
            shifts = (optimized_positions - unshifted_positions).astype(np.float32)
        shifts = shifts.take(parents[level], axis=0)
    return initial.positions + shifts
