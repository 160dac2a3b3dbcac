"""A smooth deformation of an embedding, which enlarges some regions and shrinks others.

A spring system moves a few hundred nodes, and a thin-plate spline interpolates their displacements
to the cells. A cell's displacement depends only on its position, so the deformation cannot
separate overlapping cells by label.
"""

from __future__ import annotations

import numpy as np
from scipy.linalg import cho_factor, cho_solve, lu_factor, lu_solve
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ..._arrays.sparse import compute_group_means

_LLOYD_ITERATIONS = 2
# A node's spacing is the distance to its neighbor of this rank.
_SPACING_NEIGHBOR_RANK = 4
# In node spacings. The remainder of a longer spring spans a gap, and is not scaled.
_MAX_SCALED_SPRING_LENGTH = 3
_STIFFNESS_SOFTENING = 0.3
# Well above the rounding error, which would otherwise displace distant clusters arbitrarily.
_MIN_STIFFNESS = 1e-10


def _solve_positive_definite(matrix: np.ndarray, right_hand_side: np.ndarray) -> np.ndarray:
    return cho_solve(cho_factor(matrix, check_finite=False), right_hand_side, check_finite=False)


def _build_laplacian(weights: np.ndarray) -> np.ndarray:
    return np.diag(weights.sum(axis=1)) - weights


def _distribute_nodes(positions: np.ndarray, initial_nodes: np.ndarray) -> np.ndarray:
    """Return evenly spaced nodes, by Lloyd's algorithm. Nodes without cells are dropped."""
    nodes = initial_nodes
    for _ in range(_LLOYD_ITERATIONS):
        nearest_nodes = KDTree(nodes).query(positions)[1]
        assignments = np.unique(nearest_nodes, return_inverse=True)[1]
        nodes = compute_group_means(positions, assignments)
    return nodes


class Warp:
    """Control nodes in an embedding, with their initial and current positions."""

    def __init__(self, positions: np.ndarray, initial_nodes: np.ndarray) -> None:
        nodes = _distribute_nodes(positions, initial_nodes)
        self.log_scales = np.zeros(len(nodes))
        self._source_nodes = nodes
        self._target_nodes = nodes
        self._squared_distances = cdist(nodes, nodes, "sqeuclidean")
        rank = min(_SPACING_NEIGHBOR_RANK, len(nodes) - 1)
        self._spacings = np.sqrt(np.partition(self._squared_distances, rank, axis=1)[:, rank])
        self._length_scale = np.sqrt(self._squared_distances.mean())
        # scipy's `RBFInterpolator` is up to twice as slow here, and fails on collinear nodes.
        self._spline_factorization = lu_factor(self._build_spline_system())

    def _build_spline_system(self) -> np.ndarray:
        node_terms = self.compute_spline_terms(self._source_nodes)
        n_nodes, n_terms = node_terms.shape
        system = np.zeros((n_terms, n_terms))
        system[:n_nodes] = node_terms
        system[:, :n_nodes] = node_terms.T
        # Regularization keeps the system nonsingular if the nodes do not span every axis.
        np.fill_diagonal(system[n_nodes:, n_nodes:], -1e-9)
        return system

    def find_nearest_nodes(self, positions: np.ndarray) -> np.ndarray:
        """Return the index of each cell's nearest node."""
        return KDTree(self._source_nodes).query(positions)[1]

    def compute_spline_terms(self, positions: np.ndarray) -> np.ndarray:
        """Return the thin-plate spline's radial and affine terms, with one row for each cell."""
        origin = self._source_nodes[0]
        normalized_positions = (positions - origin) / self._length_scale
        normalized_nodes = (self._source_nodes - origin) / self._length_scale
        radial_terms = cdist(normalized_positions, normalized_nodes, "sqeuclidean")
        radial_terms *= np.log(radial_terms + 1e-300)
        return np.column_stack([radial_terms, normalized_positions, np.ones(len(positions))])

    def diffuse_values(self, node_values: np.ndarray, diffusion_time: float) -> np.ndarray:
        """Return `node_values` after one implicit diffusion step between adjacent nodes."""
        spacings = self._spacings
        local_weights = np.exp(-self._squared_distances / np.minimum.outer(spacings, spacings) ** 2)
        # Weak long-range weights give a cluster without values those of the nearest clusters.
        long_range_weights = 1e-5 / (1 + self._squared_distances / np.outer(spacings, spacings))
        laplacian = _build_laplacian(local_weights + long_range_weights)
        system = diffusion_time * laplacian + np.eye(len(spacings))
        return _solve_positive_definite(system, node_values)

    def apply_scale_steps(self, log_scale_steps: np.ndarray) -> None:
        """Move the nodes so that each node's region is scaled by a small log factor."""
        nodes = self._target_nodes
        spacings = self._spacings * np.exp(self.log_scales)
        lengths = cdist(nodes, nodes) + 1e-30
        # Shorter springs are stiffer, so that adjacent clusters move apart instead of overlapping.
        proximity = 1 / (lengths**2 / np.outer(spacings, spacings) + _STIFFNESS_SOFTENING)
        stiffness = proximity * proximity * proximity + _MIN_STIFFNESS
        np.fill_diagonal(stiffness, 0)
        scaled_fractions = np.minimum(_MAX_SCALED_SPRING_LENGTH * spacings[:, None] / lengths, 0.5)
        strains = np.expm1(log_scale_steps)[:, None] * scaled_fractions
        forces = _build_laplacian(stiffness * (strains + strains.T)) @ nodes
        system = _build_laplacian(stiffness) + 1 / len(nodes)
        self._target_nodes = nodes + _solve_positive_definite(system, forces)
        self.log_scales = self.log_scales + log_scale_steps

    def solve_coefficients(self) -> np.ndarray:
        """Return the matrix that maps the spline's terms to the cells' displacements."""
        displacements = self._target_nodes - self._source_nodes
        n_affine_terms = displacements.shape[1] + 1
        right_hand_side = np.pad(displacements, [(0, n_affine_terms), (0, 0)])
        return lu_solve(self._spline_factorization, right_hand_side)
