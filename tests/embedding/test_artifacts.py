"""Embeddings of simulated data have no artifacts. `benchmarks/artifacts.py` prints the scores."""

import numpy as np
import pytest

from tests.helpers import compute_group_widths, compute_knn_radii, compute_purity
from tests.simulators.artifact_scores import (
    compute_collapse_score,
    compute_gap_score,
    compute_hole_score,
    compute_ring_score,
    compute_tear_score,
    embed_points,
)
from tests.simulators.shapes import (
    simulate_elongated_cluster,
    simulate_gaussians,
    simulate_sheet,
    simulate_unequal_blobs,
)


@pytest.mark.slow
def test_rare_high_variance_cluster_is_not_embedded_as_ring():
    points, labels = simulate_gaussians([500] + [30_000] * 5, [2] + [1] * 5, center_sd=30)
    # A uniform disk has 0.58, with a standard error of 0.025 for 500 points.
    assert compute_ring_score(embed_points(points)[labels == 0]) < 0.58 + 3 * 0.025


@pytest.mark.slow
def test_elongated_cluster_stays_connected_for_any_cell_order():
    points, labels = simulate_elongated_cluster()
    scores = [compute_tear_score(embed_points(points, seed)[labels == 0]) for seed in range(10)]
    assert max(scores) < 0.05


@pytest.mark.parametrize("seed", range(3))
def test_density_term_preserves_gaps_between_adjacent_clusters(seed):
    points, labels = simulate_gaussians([800] * 10, [1] * 10, center_sd=0.8, n_dims=20)
    assert compute_gap_score(embed_points(points, seed), labels) > 2**0.5  # Touching disks have √2.


@pytest.mark.parametrize("seed", range(3))
def test_small_group_does_not_collapse(seed):
    points, labels = simulate_gaussians([100, 200, 400, 800, 1600, 3200], [1] * 6, center_sd=30)
    # 32 times as many cells are √32 times as wide, at a true spacing that is 32^(1/10) smaller.
    assert compute_collapse_score(embed_points(points, seed), labels) < 32**0.4


@pytest.mark.parametrize("seed", range(3))
def test_small_group_does_not_collapse_without_density_term(seed):
    points, labels = simulate_gaussians([100, 200, 400, 800, 1600, 3200], [1] * 6, center_sd=30)
    # Widths must not differ more than the cell counts do.
    assert compute_collapse_score(embed_points(points, seed, dens_lambda=0), labels) < 32


@pytest.mark.parametrize("seed", range(2))
def test_sheet_embedding_has_no_holes(seed):
    points = simulate_sheet()
    assert compute_hole_score(embed_points(points, seed), points) < 1.5


@pytest.mark.parametrize("seed", range(3))
def test_trajectory_embedding_stays_connected(seed):
    points = np.random.default_rng(0).standard_normal((6000, 15))
    points[:, 0] += np.linspace(0, 40, 6000)
    assert compute_tear_score(embed_points(points, seed)) < 0.02


@pytest.mark.parametrize("seed", range(3))
def test_lattice_has_no_halo(seed):
    rows, columns = np.divmod(np.arange(4992), 64)
    points = np.column_stack([2 * columns + rows % 2, 3**0.5 * rows])
    positions = embed_points(points, seed)
    true_ratio, drawn_ratio = (
        np.exp(np.ptp(np.quantile(compute_knn_radii(x), [0.5, 0.999])) / 2)
        for x in (points, positions)
    )
    assert drawn_ratio < true_ratio**2  # `MAX_SLOPE` is below 2.


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_many_small_clusters_are_not_scattered(seed):
    points, labels = simulate_gaussians([50] * 1000, [1] * 1000, center_sd=30)
    widths = compute_group_widths(embed_points(points, seed), labels)
    assert widths.max() < 5 * np.median(widths)


@pytest.mark.parametrize("seed", range(3))
def test_disconnected_planar_clusters_do_not_touch(seed):
    points, labels = simulate_unequal_blobs(2, seed)
    assert compute_purity(embed_points(points, seed), labels).mean() > 0.995


def test_scores_detect_synthetic_artifacts():
    gaussian = np.random.default_rng(0).standard_normal((2000, 2))
    ring = gaussian / np.linalg.norm(gaussian, axis=1, keepdims=True) + gaussian / 10
    assert compute_ring_score(ring) > 0.8

    split_gaussian = np.where(gaussian[:, :1] > 0, gaussian + 9, gaussian)
    assert compute_tear_score(split_gaussian) > 0.4

    sheet = simulate_sheet()
    square = sheet[:, :2]
    split_square = np.where(square > 0, square + 3, square)
    assert compute_hole_score(split_square, sheet) > 3
