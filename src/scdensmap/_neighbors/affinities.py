"""UMAP and t-SNE affinities, and graphs that are built from a neighbor search."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.sparse import csr_array

from .._backend.cpu import CpuBackend
from .._kernels.sparse import SquaringRule
from .graph import Graph
from .radii import compute_directed_radii, compute_graph_radii
from .search.duplicates import Duplicates, find_duplicates
from .search.nearest import find_neighbors
from .search.results import Neighbors
from .symmetrization import combine_with_transpose

_VALUES_PER_CHUNK = 2**16
_INITIAL_LOG_RATE = 1.5
_MAX_LOG_RATE_OFFSET = 16.0
_MAX_NEWTON_ITERATIONS = 24
_MAX_NEWTON_STEP = 2
_RESIDUAL_TOLERANCE = 1e-5
# Clamping the exponent keeps the float32 weights from becoming subnormal.
_MAX_EXPONENT = 60
# UMAP's lower bound on the bandwidth, as a fraction of the cell's mean neighbor distance.
_MIN_BANDWIDTH_FRACTION = 1e-3

type _ResidualFunction = Callable[[np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""Maps the weights `exp(-exponents)` and the exponents to each cell's residual, and to the
negative derivative of that residual with respect to the log decay rate."""


class Affinity(Protocol):
    """A method that converts neighbor distances to edge weights."""

    @property
    def n_neighbors(self) -> int:
        """The number of neighbors that the method requires per cell."""

    def compute_directed_weights(
        self, squared_distances: np.ndarray, cpu: CpuBackend
    ) -> np.ndarray:
        """Return the weight of the edge from each cell to each of its neighbors."""

    def symmetrize_weights(self, directed_weights: csr_array, cpu: CpuBackend) -> csr_array:
        """Combine the two directed weights of each pair of cells into one."""

    def compute_radii(
        self,
        neighbors: Neighbors,
        directed_weights: np.ndarray,
        weights: csr_array,
        cpu: CpuBackend,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the `radii` and `knn_radii` of `Graph`, whose symmetric weights are `weights`."""


def _normalize_distances(
    distances: np.ndarray, offsets: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Subtract each cell's offset from its sorted `distances`, and scale them to [0, 1].

    Return the normalized distances, transposed to one column per cell, and each cell's scale.
    """
    scales = np.maximum(distances[:, -1] - offsets, 1e-300)
    normalized = np.maximum(distances.T - offsets, 0) / scales
    return np.ascontiguousarray(normalized, np.float32), scales


def _compute_decay_weights(
    normalized_distances: np.ndarray, log_rates: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights `exp(-rate * distance)`, and the exponents `rate * distance`."""
    exponents = np.minimum(normalized_distances * np.exp(log_rates), _MAX_EXPONENT)
    return np.exp(-exponents), exponents


def _solve_log_rates(
    normalized_distances: np.ndarray, compute_residuals: _ResidualFunction
) -> np.ndarray:
    """Return each cell's log decay rate with a residual of 0, by Newton's method with bisection."""
    log_rates = np.full(normalized_distances.shape[1], _INITIAL_LOG_RATE, np.float32)
    lower = log_rates - _MAX_LOG_RATE_OFFSET
    upper = log_rates + _MAX_LOG_RATE_OFFSET
    for _ in range(_MAX_NEWTON_ITERATIONS):
        weights, exponents = _compute_decay_weights(normalized_distances, log_rates)
        residuals, negative_slopes = compute_residuals(weights, exponents)
        has_converged = abs(residuals) < _RESIDUAL_TOLERANCE
        if has_converged.all():
            break
        lower = np.where(residuals > 0, log_rates, lower)
        upper = np.where(residuals > 0, upper, log_rates)
        steps = residuals / np.maximum(negative_slopes, 1e-9)
        newton_estimates = log_rates + np.clip(steps, -_MAX_NEWTON_STEP, _MAX_NEWTON_STEP)
        is_in_bracket = (lower < newton_estimates) & (newton_estimates < upper)
        estimates = np.where(is_in_bracket, newton_estimates, (lower + upper) / 2)
        log_rates = np.where(has_converged, log_rates, estimates)
    return log_rates


def _compute_weights_in_chunks(
    distances: np.ndarray,
    compute_chunk_weights: Callable[[np.ndarray], np.ndarray],
    cpu: CpuBackend,
) -> np.ndarray:
    """Apply `compute_chunk_weights`, which returns one column per cell, to chunks of rows."""
    weights = np.empty(distances.shape, np.float32)
    chunk_size = 2 + _VALUES_PER_CHUNK // distances.shape[1]

    def process_chunks(start: int, stop: int) -> None:
        for chunk in range(start, stop):
            cpu.raise_if_canceled()
            rows = slice(chunk * chunk_size, (chunk + 1) * chunk_size)
            weights[rows] = compute_chunk_weights(distances[rows]).T

    cpu.run_kernel(process_chunks, math.ceil(len(distances) / chunk_size), cost=1000)
    return weights


@dataclass(frozen=True)
class FuzzyAffinity:
    """UMAP's fuzzy membership strengths, as `scanpy.pp.neighbors` computes them by default."""

    n_neighbors: int

    def compute_directed_weights(
        self, squared_distances: np.ndarray, cpu: CpuBackend
    ) -> np.ndarray:
        """Return the membership strengths for the square roots of `squared_distances`."""
        return self.compute_weights_from_distances(np.sqrt(squared_distances), cpu)

    @staticmethod
    def compute_weights_from_distances(distances: np.ndarray, cpu: CpuBackend) -> np.ndarray:
        """Return weights that are 1 for the nearest neighbor and sum to log₂(k + 1) per row."""
        neighborhood_size = distances.shape[1] + 1

        def compute_sum_residuals(
            weights: np.ndarray, exponents: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            residuals = weights.sum(axis=0) - math.log2(neighborhood_size)
            return residuals, (weights * exponents).sum(axis=0)

        def compute_chunk_weights(chunk: np.ndarray) -> np.ndarray:
            min_positive_distances = chunk[np.arange(len(chunk)), (chunk > 0).argmax(axis=1)]
            normalized, scales = _normalize_distances(chunk, min_positive_distances)
            min_bandwidths = np.maximum(
                _MIN_BANDWIDTH_FRACTION * chunk.sum(axis=1) / neighborhood_size, 1e-300
            )
            max_log_rates = (np.log(scales) - np.log(min_bandwidths)).astype(np.float32)
            log_rates = _solve_log_rates(normalized, compute_sum_residuals)
            weights, _ = _compute_decay_weights(normalized, np.minimum(log_rates, max_log_rates))
            return weights

        return _compute_weights_in_chunks(distances, compute_chunk_weights, cpu)

    @staticmethod
    def symmetrize_weights(directed_weights: csr_array, cpu: CpuBackend) -> csr_array:
        """Return the fuzzy union a + b - ab of the two directed weights of each pair."""

        def compute_union(a: np.ndarray, b: np.ndarray) -> np.ndarray:
            larger = np.maximum(a, b)  # This form is exactly symmetric, and never exceeds 1.
            return larger + np.minimum(a, b) * (1 - larger)

        return combine_with_transpose(directed_weights, compute_union, cpu)

    def compute_radii(
        self,
        neighbors: Neighbors,
        directed_weights: np.ndarray,
        weights: csr_array,
        cpu: CpuBackend,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return both radii, by looking up the length of each edge of `weights`."""
        distances = neighbors.to_matrix(neighbors.squared_distances)
        return compute_graph_radii(weights, distances, SquaringRule(), cpu)[:2]


@dataclass(frozen=True)
class PerplexityAffinity:
    """t-SNE's affinities, scaled to sum to the number of cells."""

    perplexity: float

    @property
    def n_neighbors(self) -> int:
        """Three times the perplexity. More distant neighbors have negligible Gaussian weight."""
        return int(3 * self.perplexity)

    def compute_directed_weights(
        self, squared_distances: np.ndarray, cpu: CpuBackend
    ) -> np.ndarray:
        """Return Gaussian probabilities whose entropy per row is `log(perplexity)`."""

        def compute_entropy_residuals(
            weights: np.ndarray, exponents: np.ndarray
        ) -> tuple[np.ndarray, np.ndarray]:
            total_weights = weights.sum(axis=0)
            weighted_exponents = weights * exponents
            means = weighted_exponents.sum(axis=0) / total_weights
            second_moments = (weighted_exponents * exponents).sum(axis=0) / total_weights
            entropies = np.log(total_weights) + means
            return entropies - math.log(self.perplexity), second_moments - means**2

        def compute_chunk_weights(chunk: np.ndarray) -> np.ndarray:
            normalized, _ = _normalize_distances(chunk, chunk[:, 0])
            log_rates = _solve_log_rates(normalized, compute_entropy_residuals)
            weights, _ = _compute_decay_weights(normalized, log_rates)
            return weights / weights.sum(axis=0)

        return _compute_weights_in_chunks(squared_distances, compute_chunk_weights, cpu)

    @staticmethod
    def symmetrize_weights(directed_weights: csr_array, cpu: CpuBackend) -> csr_array:
        """Return the mean of the two directed weights of each pair."""
        return combine_with_transpose(directed_weights, lambda a, b: (a + b) / 2, cpu)

    def compute_radii(
        self,
        neighbors: Neighbors,
        directed_weights: np.ndarray,
        weights: csr_array,
        cpu: CpuBackend,
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return both radii from the directed edges, of which `weights` is a linear function."""
        return compute_directed_radii(neighbors, directed_weights)


def _build_edgeless_graph(n_cells: int) -> Graph:
    nan_radii = np.full(n_cells, np.nan)
    empty_matrix = csr_array((n_cells, n_cells), dtype=np.float32)
    return Graph(empty_matrix, nan_radii, nan_radii, empty_matrix, n_neighbors=1)


def build_graph_from_neighbors(
    neighbors: Neighbors, affinity: Affinity, cpu: CpuBackend, duplicates: Duplicates | None = None
) -> Graph:
    """Return the graph of `neighbors`.

    If `duplicates` is given, `neighbors` covers only the distinct points. A duplicate receives the
    edges and radii of its first occurrence, and does not affect the radii of other cells.
    """
    n_distinct, k = neighbors.indices.shape
    n_cells = n_distinct if duplicates is None else len(duplicates.inverse_indices)
    if k == 0:  # All points are identical.
        return _build_edgeless_graph(n_cells)
    directed_weights = affinity.compute_directed_weights(neighbors.squared_distances, cpu)
    directed_matrix = neighbors.to_matrix(directed_weights)
    weights = affinity.symmetrize_weights(directed_matrix, cpu)
    radii, knn_radii = affinity.compute_radii(neighbors, directed_weights, weights, cpu)
    if duplicates is None or n_cells == n_distinct:
        return Graph(weights, radii, knn_radii, directed_matrix, k)

    rows = duplicates.inverse_indices
    expanded_neighbors = Neighbors(
        duplicates.first_indices[neighbors.indices[rows]], neighbors.squared_distances[rows]
    )
    expanded_matrix = expanded_neighbors.to_matrix(directed_weights[rows])
    return Graph(
        weights=affinity.symmetrize_weights(expanded_matrix, cpu),
        radii=radii[rows],
        knn_radii=knn_radii[rows],
        neighbors=expanded_matrix,
        n_neighbors=k,
    )


def build_graph_from_points(
    points: np.ndarray, affinity: Affinity, cpu: CpuBackend, metric: str
) -> Graph:
    """Return the graph of `points`, from a neighbor search among the distinct points."""
    duplicates = find_duplicates(points)
    has_duplicates = len(duplicates.first_indices) < len(points)
    distinct_points = points[duplicates.first_indices] if has_duplicates else points
    neighbors = find_neighbors(distinct_points, affinity.n_neighbors, cpu, metric).neighbors
    return build_graph_from_neighbors(neighbors, affinity, cpu, duplicates)
