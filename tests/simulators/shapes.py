"""Point clouds of known geometry."""

from __future__ import annotations

import numpy as np

LabeledPoints = tuple[np.ndarray, np.ndarray]


def simulate_gaussians(
    cell_counts: list[int], standard_deviations: list[float], center_sd: float, n_dims: int = 10
) -> LabeledPoints:
    """Return Gaussian clusters whose centers are normal with the standard deviation `center_sd`."""
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(len(cell_counts)), cell_counts)
    noise = rng.standard_normal((len(labels), n_dims)) * np.array(standard_deviations)[labels, None]
    centers = center_sd * rng.standard_normal((len(cell_counts), n_dims))
    return noise + centers[labels], labels


def simulate_sheet(n_cells: int = 15_000) -> np.ndarray:
    """Return a uniform 20 by 20 square, with Gaussian noise in 15 dimensions."""
    rng = np.random.default_rng(0)
    points = 0.5 * rng.standard_normal((n_cells, 15))
    points[:, :2] += rng.uniform(-10, 10, (n_cells, 2))
    return points


def simulate_elongated_cluster() -> LabeledPoints:
    """Return an elongated cluster with label 0, and eight adjacent spherical clusters."""
    points, labels = simulate_gaussians(
        [2000] + [1000] * 8, [0.7] + [1] * 8, center_sd=0.7, n_dims=20
    )
    points[:2000, 0] += np.random.default_rng(1).uniform(-10, 10, 2000)
    return points, labels


def simulate_unequal_blobs(n_dims: int, seed: int = 0) -> LabeledPoints:
    """Return six well-separated clusters that differ in both cell count and width."""
    rng = np.random.default_rng(seed)
    labels = np.repeat(range(6), 100 * 2 ** np.arange(6))
    standard_deviations = rng.permutation(np.geomspace(0.5, 2, 6))[labels, None]
    points = standard_deviations * rng.standard_normal((len(labels), n_dims))
    points[:, :2] += 40 * np.column_stack(np.divmod(labels, 3))
    return points.astype(np.float32), labels
