"""Overlapping neighborhoods that cover a graph evenly."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csc_array, csr_array, diags_array
from scipy.sparse.csgraph import connected_components

from ..._arrays.selection import sample_indices
from ..._arrays.sparse import build_membership_matrix, build_square_matrix, get_csr_arrays
from ..._backend.cpu import CpuBackend
from .patches import label_patches

COVERAGE = 5
"""The mean number of neighborhoods that a cell is in."""
# A larger graph is first reduced to patches, which then join a neighborhood as a whole.
_MAX_NODES = 30_000
_NODES_PER_NEIGHBORHOOD = 30
_WALK_LENGTH_RANGE = (3, 30)
# A cell with a lower score, relative to the neighborhood's inner half, is beyond a gap.
_MIN_RELATIVE_SCORE = 0.1


def _find_neighborhood(
    transitions: csr_array, node_sizes: np.ndarray, center: int, size: float
) -> tuple[np.ndarray, np.ndarray]:
    """Return the nodes from which a short random walk most likely reaches `center`, with weights.

    The weights fall linearly with the rank, from 1 at the center to 0 at `size` cells.
    """
    probabilities = np.zeros(len(node_sizes), np.float32)
    probabilities[center] = 1
    scores = probabilities.copy()
    min_length, max_length = _WALK_LENGTH_RANGE
    for length in range(1, max_length + 1):
        probabilities = transitions @ probabilities
        scores += probabilities
        if length >= min_length and node_sizes @ (scores > 0) >= 2 * size:
            break
    nodes = np.flatnonzero(scores)
    nodes = nodes[np.argsort(-scores[nodes], kind="stable")]
    weights = 1 - (np.cumsum(node_sizes[nodes]) - node_sizes[nodes]) / size
    inner_score = np.median(scores[nodes[weights > 0.5]])
    is_member = (weights > 0) & (scores[nodes] >= _MIN_RELATIVE_SCORE * inner_score)
    return nodes[is_member], weights[is_member]


def build_neighborhoods(graph: csr_array, size: float, min_size: int, cpu: CpuBackend) -> csc_array:
    """Return the weight of each cell (row) in each neighborhood of up to `size` cells (column).

    A connected component of under `min_size` cells is in none.
    """
    n_cells = graph.shape[0]
    labels = np.arange(n_cells, dtype=np.int32)
    if n_cells > _MAX_NODES:
        node_size = size / _NODES_PER_NEIGHBORHOOD
        labels = label_patches(graph, node_size, node_size, cpu)
    membership = build_membership_matrix(labels)
    node_sizes = np.bincount(labels)
    merged_graph = cpu.merge_nodes(get_csr_arrays(graph), labels, len(node_sizes))
    node_graph = build_square_matrix(merged_graph)
    transitions = (diags_array(1 / np.maximum(node_graph.sum(axis=1), 1e-30)) @ node_graph).tocsr()
    _, components = connected_components(node_graph, directed=False)
    is_eligible = np.bincount(components, node_sizes)[components] >= min_size

    order = sample_indices(len(node_sizes), len(node_sizes))
    candidates = order[is_eligible[order]]
    coverage = np.zeros(len(node_sizes))
    node_lists, weight_lists = [np.zeros(0, int)], [np.zeros(0)]
    for _ in range(int(np.ceil(COVERAGE * node_sizes[candidates].sum() / size))):
        center = candidates[coverage[candidates].argmin()]
        nodes, weights = _find_neighborhood(transitions, node_sizes, center, size)
        coverage[nodes] += weights
        node_lists.append(nodes)
        weight_lists.append(weights)
    indptr = np.cumsum([len(nodes) for nodes in node_lists])
    node_weights = csc_array(
        (np.concatenate(weight_lists), np.concatenate(node_lists), indptr),
        shape=(len(node_sizes), len(indptr) - 1),
    )
    return (membership.T @ node_weights).tocsc()
