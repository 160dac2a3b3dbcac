"""Simulated atlases, for timing at any size."""

from __future__ import annotations

import numpy as np

_TYPE_COUNT = 30
_PC_COUNT = 50
_LATENT_DIMENSION_COUNT = 8


def simulate_atlas(n_cells: int) -> tuple[np.ndarray, np.ndarray]:
    """Return points and labels. Each type is a Gaussian in a subspace, plus isotropic noise."""
    rng = np.random.default_rng(0)
    type_fractions = rng.dirichlet(np.ones(_TYPE_COUNT))
    standard_deviations = rng.uniform(0.1, 0.5, _TYPE_COUNT)
    bases = rng.normal(size=(_TYPE_COUNT, _LATENT_DIMENSION_COUNT, _PC_COUNT))
    centers = rng.normal(0, 0.8, (_TYPE_COUNT, _PC_COUNT))
    labels = rng.choice(_TYPE_COUNT, n_cells, p=type_fractions)
    points = 0.15 * rng.standard_normal((n_cells, _PC_COUNT), np.float32)
    for label in range(_TYPE_COUNT):
        is_member = labels == label
        latent_shape = (is_member.sum(), _LATENT_DIMENSION_COUNT)
        latent_points = rng.normal(0, standard_deviations[label], latent_shape)
        points[is_member] += latent_points @ bases[label] + centers[label]
    return points, labels
