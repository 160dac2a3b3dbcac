"""A hierarchy of coarsened graphs, used to initialize an embedding and to order its cells."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from .._arrays.selection import LOW_32_BITS
from .._arrays.sparse import build_square_matrix
from .._backend.cost import COST_PER_EDGE, estimate_row_cost
from .._backend.protocol import Backend
from .._kernels.coarsening import assign_aggregates, choose_leaders
from .._kernels.sparse import CsrArrays

# Connected components are not computed for a level that merges more nodes than this. The smallest
# components are then not frozen, and may collapse to a single node.
_MAX_MERGES_FOR_COMPONENT_CHECK = 50_000


@dataclass(frozen=True)
class Hierarchy:
    """Coarsened graphs from coarsest to finest, excluding the original graph of cells.

    `graphs` and `parents` are on the device of `backend`. The other arrays are on the host.
    """

    backend: Backend
    graphs: list[CsrArrays]
    parents: list[np.ndarray]
    """`parents[i]` maps each node of the next finer graph to its aggregate in `graphs[i]`."""
    coarsest: csr_array
    """`graphs[0]` as a scipy matrix."""
    components: np.ndarray
    """The connected component of each node of `coarsest`."""

    def map_cells_to_nodes(self, level: int = 0) -> np.ndarray:
        """Return each cell's node in `graphs[level]`, as a host array."""
        nodes = self.backend.xp.arange(len(self.graphs[level].indptr) - 1, dtype=np.int32)
        for level_parents in self.parents[level:]:
            nodes = nodes.take(level_parents)
        return self.backend.to_host(nodes)

    def find_level(self, max_node_count: int) -> int:
        """Return the finest level with at most `max_node_count` nodes, or else the coarsest."""
        return max(sum(len(graph.indptr) - 1 <= max_node_count for graph in self.graphs) - 1, 0)

    def compute_locality_order(self) -> np.ndarray:
        """Return a permutation of the cells in which every aggregate's members are contiguous."""
        xp = self.backend.xp
        order = self.backend.to_device(np.argsort(self.components, kind="stable"))
        for level_parents in self.parents:
            rank = xp.empty(len(order), np.int64)
            rank[order] = xp.arange(len(order))
            # A stable argsort by parent rank: the low half of each key is the node's index.
            sort_keys = (rank << 32).take(level_parents) + xp.arange(len(level_parents))
            order = np.sort(sort_keys) & LOW_32_BITS
        return order


def aggregate_nodes(
    graph: CsrArrays, is_frozen: np.ndarray, backend: Backend, keys: np.ndarray | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each node's aggregate, and the key of each aggregate's root, in ascending order.

    The int64 `keys` seed the pseudorandom choice of the roots, around which aggregates form. By
    default they are from the node indices and the node count, which differs between levels.
    """
    xp = backend.xp
    n_nodes = len(is_frozen)
    if keys is None:
        keys = xp.arange(n_nodes, dtype=np.int64) + (n_nodes << 32)
    leaders = xp.empty(n_nodes, np.int32)
    backend.run_kernel(
        choose_leaders, n_nodes, graph, keys, is_frozen, leaders, cost=estimate_row_cost(graph)
    )
    roots = np.flatnonzero(leaders == xp.arange(n_nodes, dtype=np.int32))
    roots = roots.take(np.argsort(keys.take(roots), kind="stable"))
    root_labels = xp.empty(n_nodes, np.int32)
    root_labels[roots] = xp.arange(len(roots), dtype=np.int32)
    parents = xp.empty(n_nodes, np.int32)
    backend.run_kernel(
        assign_aggregates, n_nodes, leaders, root_labels, parents, cost=4 * COST_PER_EDGE
    )
    return parents, keys.take(roots)


def coarsen_graph(
    weights: CsrArrays,
    backend: Backend,
    max_component_size: int,
    cell_keys: np.ndarray | None = None,
) -> Hierarchy:
    """Merge neighbors until no connected component has more than `max_component_size` nodes.

    With distinct uint32 `cell_keys`, the aggregates do not depend on the order of the cells.
    """
    graphs: list[CsrArrays] = []
    parents_by_level: list[np.ndarray] = []
    graph = weights
    n_cells = len(weights.indptr) - 1
    is_frozen = backend.xp.full(n_cells, n_cells <= max_component_size, bool)
    keys = None if cell_keys is None else backend.to_device(cell_keys + np.int64(1 << 32))
    while True:
        parents, root_keys = aggregate_nodes(graph, is_frozen, backend, keys)
        n_aggregates = len(root_keys)
        if keys is not None:
            keys = root_keys + (1 << 32)  # Priorities must differ between levels.
        graph = backend.merge_nodes(graph, parents, n_aggregates)
        graphs.insert(0, graph)
        parents_by_level.insert(0, parents)
        if len(parents) - n_aggregates > _MAX_MERGES_FOR_COMPONENT_CHECK:
            is_frozen = backend.xp.zeros(n_aggregates, bool)
            continue
        coarsest = build_square_matrix(CsrArrays(*map(backend.to_host, graph)))
        # Strong and weak components of a symmetric graph are equal, and "strong" skips a transpose.
        _, components = connected_components(coarsest, connection="strong")
        is_small_component = np.bincount(components) <= max_component_size
        if is_small_component.all():
            return Hierarchy(backend, graphs, parents_by_level, coarsest, components)
        is_frozen = backend.to_device(is_small_component[components])
