"""Partitioning a graph into patches: sets of neighboring cells, of about one size."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components

from ..._arrays.sparse import (
    build_square_matrix,
    get_csr_arrays,
    repeat_per_entry,
)
from ..._backend.cost import estimate_row_cost
from ..._backend.cpu import CpuBackend
from ..._kernels.diffusion import vote_labels
from ..._kernels.sparse import CsrArrays
from ..._neighbors.coarsening import aggregate_nodes

# If a smaller fraction of its edge weight leads outside, a patch needs fewer cells. It is then
# likely a type of its own, and merging two types would overstate both spreads.
_MIXED_EDGE_FRACTION = 0.4
_SIZE_GROWTH_PER_ROUND = 1.5
# Each stage corrects the boundaries by votes, and merges patches to this fraction of their size.
_SIZE_FRACTIONS = (0.25, 1, 0.5)
_N_VOTING_ROUNDS = 2


def _find_merge_targets(graph: csr_array, volumes: np.ndarray) -> np.ndarray:
    """Return each node's neighbor of highest weight per volume, or the node itself if isolated."""
    targets = np.arange(graph.shape[0], dtype=np.int32)
    sources = repeat_per_entry(targets, graph)
    scores = np.where(graph.indices != sources, graph.data / volumes[graph.indices], 0)
    max_scores = np.zeros(len(targets), scores.dtype)
    np.maximum.at(max_scores, sources, scores)
    is_best_edge = (scores == max_scores[sources]) & (scores > 0)
    targets[sources[is_best_edge]] = graph.indices[is_best_edge]
    return targets


def _merge_patches(
    cell_graph: CsrArrays,
    labels: np.ndarray,
    target_size: float,
    min_rare_size: float,
    cpu: CpuBackend,
) -> np.ndarray:
    """Merge adjacent patches, smallest first, until they have at least `target_size` cells."""
    sizes = np.bincount(labels).astype(float)
    labels = (np.cumsum(sizes > 0, dtype=np.int32) - 1)[labels]
    sizes = sizes[sizes > 0]
    graph = build_square_matrix(cpu.merge_nodes(cell_graph, labels, len(sizes)))
    parents = np.arange(len(sizes))
    min_size = float(np.median(sizes)) / _SIZE_GROWTH_PER_ROUND
    while True:
        min_size = min(_SIZE_GROWTH_PER_ROUND * min_size, target_size)
        volumes = graph.sum(axis=1)
        targets = _find_merge_targets(graph, volumes)
        has_neighbor = targets != np.arange(len(targets))
        outgoing_fractions = 1 - graph.diagonal() / np.maximum(volumes, 1e-30)
        sufficient_sizes = target_size * (outgoing_fractions / _MIXED_EDGE_FRACTION) ** 2
        is_small = sizes < np.minimum(np.maximum(sufficient_sizes, min_rare_size), min_size)
        sources = np.flatnonzero(is_small & has_neighbor)
        if not len(sources) and min_size == target_size:
            return parents[labels]
        merges = csr_array((np.ones(len(sources)), (sources, targets[sources])), shape=graph.shape)
        n_patches, merged_labels = connected_components(merges, directed=False)
        merged_graph = cpu.merge_nodes(get_csr_arrays(graph), merged_labels, n_patches)
        graph = build_square_matrix(merged_graph)
        sizes = np.bincount(merged_labels, sizes)
        parents = merged_labels[parents]


def _vote_labels(graph: CsrArrays, labels: np.ndarray, cpu: CpuBackend) -> np.ndarray:
    """Return for each cell the patch that has most of its edge weight."""
    winners, n_patches = np.empty_like(labels), labels.max() + 1

    def vote_in_chunk(start: int, stop: int) -> None:
        vote_labels(start, stop, graph, labels, np.zeros(n_patches, np.float32), winners)

    cpu.run_kernel(vote_in_chunk, len(labels), cost=estimate_row_cost(graph))
    return winners


def label_patches(
    graph: csr_array, target_size: float, min_rare_size: float, cpu: CpuBackend
) -> np.ndarray:
    """Return each cell's patch. `graph` has the form of `Graph.weights`."""
    arrays = get_csr_arrays(graph)
    labels, _ = aggregate_nodes(arrays, np.zeros(graph.shape[0], bool), cpu)
    for fraction in _SIZE_FRACTIONS:
        # A merge rests on few edges, and can cross the boundary between two types.
        for _ in range(_N_VOTING_ROUNDS):
            labels = _vote_labels(arrays, labels, cpu)
        labels = _merge_patches(arrays, labels, fraction * target_size, min_rare_size, cpu)
    return labels
