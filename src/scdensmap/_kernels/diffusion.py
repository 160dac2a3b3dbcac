"""Steps that spread labels and values along the edges of a graph."""

from __future__ import annotations

import numpy as np

from .jit import compile_kernel
from .sparse import CsrArrays


@compile_kernel
def vote_labels(
    start: int, stop: int, graph: CsrArrays, labels: np.ndarray, votes: np.ndarray, out: np.ndarray
) -> None:
    """Write to `out` the label with most of each node's edge weight. `votes` is zeroed scratch."""
    for node in range(start, stop):
        edges = range(graph.indptr[node], graph.indptr[node + 1])
        winner, max_votes = labels[node], np.float32(0)
        for edge in edges:
            label = labels[np.uint64(graph.indices[np.uint64(edge)])]
            votes[np.uint64(label)] += graph.data[np.uint64(edge)]
            if votes[np.uint64(label)] > max_votes:
                winner, max_votes = label, votes[np.uint64(label)]
        for edge in edges:
            votes[np.uint64(labels[np.uint64(graph.indices[np.uint64(edge)])])] = 0
        out[node] = winner


@compile_kernel
def diffuse_values(
    start: int,
    stop: int,
    graph: CsrArrays,
    table: np.ndarray,
    self_weight: float,
    sharpness: float,
    out: np.ndarray,
) -> None:
    """Write to `out` one step of Perona-Malik diffusion. A row is a value and its noise variance.

    An edge's weight falls with `sharpness` times the squared z score of the difference across it.
    A row of NaN is missing, and gets the mean of its neighbors.
    """
    for node in range(start, stop):
        value, variance = table[node, 0], table[node, 1]
        is_known = not np.isnan(value)
        degree = weight_sum = value_sum = variance_sum = np.float32(0)
        for edge in range(graph.indptr[node], graph.indptr[node + 1]):
            neighbor, weight = (
                np.uint64(graph.indices[np.uint64(edge)]),
                graph.data[np.uint64(edge)],
            )
            other_value, other_variance = table[neighbor, 0], table[neighbor, 1]
            if np.isnan(other_value):
                continue
            degree += weight
            if is_known:
                squared_z_score = (value - other_value) ** 2 / (variance + other_variance)
                weight /= (np.float32(1) + np.float32(sharpness) * squared_z_score) ** 2
            weight_sum += weight
            value_sum += weight * other_value
            variance_sum += weight * other_variance
        if is_known:
            weight = np.float32(self_weight) * degree + np.float32(1e-20)
            weight_sum += weight
            value_sum += weight * value
            variance_sum += weight * variance
        out[node, 0], out[node, 1] = value_sum / weight_sum, variance_sum / weight_sum
