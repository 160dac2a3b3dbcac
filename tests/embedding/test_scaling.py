"""`scale_by` makes group widths proportional to the original widths, and adds no structure."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.spatial import KDTree

import scdensmap as dm
from scdensmap._backend.cpu import CpuBackend
from scdensmap._embedding.scaling.group_radii import inflate_rare_group_radii
from scdensmap._embedding.scaling.warp import Warp
from scdensmap._embedding.scaling.widths import Groups, find_components
from scdensmap._neighbors.affinities import FuzzyAffinity, build_graph_from_points
from tests.helpers import (
    compute_correlation,
    compute_embedding,
    compute_group_widths,
    compute_knn_radii,
    compute_purity,
    make_graph_adata,
    take_snapshot,
)
from tests.simulators.artifact_scores import compute_coverage, compute_tear_score
from tests.simulators.shapes import simulate_gaussians, simulate_unequal_blobs


def make_scaled_adata(points, labels, method="densmap", **options):
    adata = make_graph_adata(points, {"type": labels})
    getattr(dm.tl, method)(adata, scale_by="type", **options)
    return adata


def compute_width_ratios(points, positions, labels):
    return compute_group_widths(positions, labels) / compute_group_widths(points, labels)


def compute_size_error(points, positions, labels):
    ratios = compute_width_ratios(points, positions, labels)
    return ratios.max() / ratios.min()


def render_caption(adata, **options):
    figure = dm.pl.densmap(adata, return_fig=True, **options)
    figure.canvas.draw()
    return " ".join(figure.get_supxlabel().split())


def simulate_single_cluster():
    return np.random.default_rng(0).standard_normal((4000, 10))


def simulate_linear_trajectory():
    points = simulate_single_cluster()
    points[:, 0] += np.linspace(0, 40, len(points))
    return points


@pytest.fixture(scope="module")
def cached_scaled_adata():
    points, labels = simulate_gaussians([100, 300, 900], [2, 1, 1], center_sd=20)
    # The first label is invalid mathtext, so a caption fails to render unless it is escaped.
    return make_scaled_adata(points, np.array(["$a^$", "b", "c"])[labels])


@pytest.fixture
def scaled_adata(cached_scaled_adata):
    return cached_scaled_adata.copy()


@pytest.mark.parametrize(
    ("n_dims", "method", "options"),
    [
        (2, "densmap", {}),
        (10, "densmap", {}),
        (50, "densmap", {}),
        (10, "densne", {}),
        (10, "densmap", {"objective": "published"}),
        (10, "densmap", {"dens_lambda": 0}),
        (10, "densmap", {"dens_lambda": "auto"}),
        (10, "densmap", {"n_components": 3}),
    ],
    ids=str,
)
def test_scale_by_makes_group_widths_proportional(n_dims, method, options):
    points, labels = simulate_unequal_blobs(n_dims, seed=n_dims)
    positions = make_scaled_adata(points, labels, method, **options).obsm[f"X_{method}"]
    assert compute_size_error(points, positions, labels) < 1.03
    assert compute_purity(positions, labels).mean() > 0.995


def test_scale_by_preserves_within_group_density_and_updates_radii(scaled_adata):
    group_mask = scaled_adata.obs["type"] == "c"
    original_radii = compute_knn_radii(scaled_adata.obsm["X_pca"])
    embedding_radii = compute_knn_radii(scaled_adata.obsm["X_densmap"])
    assert compute_correlation(embedding_radii[group_mask], original_radii[group_mask]) > 0.85
    assert compute_correlation(embedding_radii, scaled_adata.obs["densmap_radius_embedding"]) > 0.99


@pytest.mark.parametrize(
    ("simulate_points", "assign_labels", "max_scale_range"),
    [
        (simulate_single_cluster, lambda x: x[:, 0] > 1, 1.2),
        (simulate_single_cluster, lambda x: np.digitize(x[:, 1], [-1, 0, 0.3]), 1.2),
        (simulate_single_cluster, lambda x: (x**2).sum(axis=1) > 9.3, 1.5),
        (simulate_single_cluster, lambda x: np.arange(len(x)) % 40, 1.02),
        (simulate_linear_trajectory, lambda x: np.arange(len(x)) % 7 == 0, 1.05),
        (simulate_linear_trajectory, lambda x: np.arange(len(x)) // 800, 1.3),
        (simulate_linear_trajectory, lambda x: np.digitize(range(len(x)), [400, 2500, 3000]), 3),
    ],
    ids=[
        "cluster-half-space",
        "cluster-slices",
        "cluster-outer-shell",
        "cluster-interleaved",
        "trajectory-interleaved",
        "trajectory-equal-segments",
        "trajectory-unequal-segments",
    ],
)
@pytest.mark.filterwarnings("ignore:.*could not be drawn to scale")
def test_arbitrary_labels_add_no_discontinuities(simulate_points, assign_labels, max_scale_range):
    points = simulate_points()
    labels = assign_labels(points)
    adata = make_scaled_adata(points, labels)
    scaled = adata.obsm["X_densmap"]
    unscaled = compute_embedding(adata)

    _, neighbor_indices = KDTree(unscaled).query(unscaled, 30)
    radius_changes = compute_knn_radii(scaled, 30) - compute_knn_radii(unscaled, 30)
    log_scales = radius_changes[neighbor_indices].mean(axis=1) / 2
    global_log_range = np.ptp(np.quantile(log_scales, [0.02, 0.98]))
    assert np.exp(global_log_range) < max_scale_range
    neighborhood_log_ranges = np.ptp(log_scales[neighbor_indices], axis=1)
    assert np.exp(np.quantile(neighborhood_log_ranges, 0.99)) < 1.3

    assert compute_tear_score(scaled) < 0.02
    unscaled_purity = compute_purity(unscaled, labels).mean()
    assert compute_purity(scaled, labels).mean() == pytest.approx(unscaled_purity, abs=0.005)


@pytest.mark.parametrize("center_distance", [9, 203])
def test_scale_by_handles_group_with_two_components(center_distance):
    points, clusters = simulate_gaussians([600, 600, 300, 1500], [1, 1, 1.5, 1], center_sd=20)
    points[clusters == 1] += points[clusters == 0].mean(axis=0) - points[clusters == 1].mean(axis=0)
    points[clusters == 1, 0] += center_distance
    labels = np.maximum(clusters, 1)  # Clusters 0 and 1 form one group.
    adata = make_scaled_adata(points, labels)
    assert compute_size_error(points, adata.obsm["X_densmap"], clusters) < 1.1
    assert adata.uns["densmap"]["sizes"]["n_islands"].tolist() == [2, 1, 1]


@pytest.mark.parametrize("center_sd", [3, 30, 150])
def test_scale_by_handles_group_with_many_components(center_sd):
    points, clusters = simulate_gaussians([200] * 13, [1] * 13, center_sd)
    positions = make_scaled_adata(points, clusters > 0).obsm["X_densmap"]
    ratios = compute_width_ratios(points, positions, clusters)
    assert np.median(ratios[1:]) == pytest.approx(ratios[0], rel=0.05)


@pytest.mark.parametrize("center_distance", [1e2, 1e4, 1e6])
def test_warp_scales_distant_clusters_without_translating_them(center_distance):
    labels = np.arange(900) % 3
    noise = np.random.default_rng(0).standard_normal((900, 2))
    positions = noise + center_distance * np.eye(3)[labels, :2]
    target_log_scales = np.array([0.3, 0, -0.3])
    warp = Warp(positions, positions[:90])
    node_labels = np.empty(len(warp.log_scales), int)
    node_labels[warp.find_nearest_nodes(positions)] = labels
    warp.apply_scale_steps(target_log_scales[node_labels])
    displacements = warp.compute_spline_terms(positions) @ warp.solve_coefficients()
    ratios = compute_width_ratios(positions, positions + displacements, labels)
    np.testing.assert_allclose(np.log(ratios), target_log_scales, atol=0.03)
    assert abs(displacements).max() < 3


def test_small_gaussian_cluster_is_not_split_into_components():
    rng = np.random.default_rng(0)
    for n_cells in 50, 70, 100, 300:
        for _ in range(50):
            assert find_components(rng.standard_normal((n_cells, 2))) is None


@pytest.mark.parametrize("seed", range(3))
def test_rare_groups_are_proportional_and_separated(seed):
    points, labels = simulate_gaussians([1000] * 4 + [60] * 3, [1] * 4 + [3, 3, 1], center_sd=30)
    positions = make_scaled_adata(points, labels, random_state=seed).obsm["X_densmap"]
    assert compute_size_error(points, positions, labels) < 1.05
    assert compute_purity(positions, labels)[labels > 3].mean() > 0.95


def test_radii_are_inflated_only_for_distinct_rare_group_adjacent_to_cluster():
    points, labels = simulate_gaussians([1500] * 4 + [60, 60], [1] * 4 + [0.7, 0.7], center_sd=30)
    # Of the rare groups, 4 is adjacent to cluster 0, 5 is isolated, and 6 is a subsample of 1.
    points[labels == 4] += points[labels == 0].mean(axis=0) - points[labels == 4].mean(axis=0) + 1.4
    labels[1500:1560] = 6
    graph = build_graph_from_points(points, FuzzyAffinity(14), CpuBackend(1), "euclidean")
    groups = Groups.from_labels(labels, points, "euclidean")
    radius_increases = inflate_rare_group_radii(graph, groups).knn_radii - graph.knn_radii
    mean_increases = pd.Series(radius_increases).groupby(labels).mean()
    assert mean_increases[4] > 0.3
    assert mean_increases.drop(4).max() < 0.02


def test_unlabeled_cells_and_small_groups_are_scaled_with_their_neighbors():
    points, clusters = simulate_gaussians([300, 2000], [2, 1], center_sd=20)
    labels = pd.Series(clusters.astype(str)).mask(np.arange(2300) % 3 == 0)
    labels[np.arange(2300) % 50 == 1] = "small"
    adata = make_scaled_adata(points, labels.to_numpy())
    assert adata.uns["densmap"]["sizes"]["group"].tolist() == ["0", "1"]
    assert "under 50 cells are not to scale" in render_caption(adata)
    is_ungrouped = ~labels.isin(["0", "1"]).to_numpy()
    positions = adata.obsm["X_densmap"][is_ungrouped]
    assert compute_size_error(points[is_ungrouped], positions, clusters[is_ungrouped]) < 1.2


def test_size_table_matches_brute_force_widths(scaled_adata):
    labels = scaled_adata.obs["type"]
    size_table = scaled_adata.uns["densmap"]["sizes"]
    for column, obsm_key in ("true_spread", "X_pca"), ("drawn_spread", "X_densmap"):
        expected = compute_group_widths(scaled_adata.obsm[obsm_key], labels)
        np.testing.assert_allclose(size_table[column], expected, rtol=1e-5)


def test_size_error_score_matches_brute_force(scaled_adata):
    points = scaled_adata.obsm["X_pca"]
    labels = scaled_adata.obs["type"]
    positions = points[:, :2] * np.where(labels == "b", 2, 1)[:, None]
    scaled_adata.obsm["X_other"] = positions
    scores = dm.tl.embedding_quality(scaled_adata, "other", groupby="type")
    assert scores["size_error"] == pytest.approx(compute_size_error(points, positions, labels))
    assert scores["size_error_in_islands"] == scores["size_error"] > 1.8
    size_table = scaled_adata.uns["embedding_quality"]["other"]["sizes"]
    assert size_table["n_cells"].tolist() == [100, 300, 900]


def test_original_widths_use_graph_representation_and_metric():
    points, labels = simulate_gaussians([300, 300], [1, 1], center_sd=20)
    points[labels == 0, 4:] *= 5
    adata = make_graph_adata(points, {"type": labels}, n_pcs=4, metric="manhattan")
    dm.tl.densmap(adata, scale_by="type")
    expected = []
    for label in 0, 1:
        group_points = points[labels == label, :4]
        manhattan_distances = abs(group_points - np.median(group_points, axis=0)).sum(axis=1)
        expected.append(np.median(manhattan_distances))
    np.testing.assert_allclose(adata.uns["densmap"]["sizes"]["true_spread"], expected)


def test_scale_by_requires_representation(scaled_adata):
    del scaled_adata.obsm["X_pca"]
    del scaled_adata.uns["neighbors"]["params"]
    with pytest.raises(ValueError, match="use_rep"):
        dm.tl.densmap(scaled_adata, scale_by="type")


def test_caption_reports_scaling_and_exceptions_after_round_trip(scaled_adata, tmp_path):
    scaled_adata.write_h5ad(tmp_path / "cells.h5ad")
    loaded = ad.read_h5ad(tmp_path / "cells.h5ad")
    assert render_caption(loaded) == "Widths are to scale by “type”."
    size_table = loaded.uns["densmap"]["sizes"]
    size_table.loc[size_table["group"] == "$a^$", "ratio"] = 2
    assert "except for “$a^$” (2.0 times as wide" in render_caption(loaded)


def test_caption_is_invalidated_by_changed_cells_labels_or_positions(scaled_adata):
    assert "need not be" in render_caption(scaled_adata[:500])
    assert "need not be" in render_caption(scaled_adata, split_by="type")
    scaled_adata.obs["type"] = scaled_adata.obs["type"].replace({"b": "c"})
    assert "earlier version" in render_caption(scaled_adata)
    scaled_adata.obsm["X_densmap"][:100] *= 2
    assert not render_caption(scaled_adata)
    dm.tl.densmap(scaled_adata, maxiter=5)
    assert not render_caption(scaled_adata)


def test_infeasible_target_widths_emit_warning():
    points = simulate_single_cluster()[:1500]
    labels = np.arange(1500) % 2
    adata = make_graph_adata(points, {"type": labels})
    adata.obsm["other"] = points * (1 + 2 * labels[:, None])
    with pytest.warns(UserWarning, match="2 of the 2 groups could not"):
        dm.tl.densmap(adata, scale_by="type", use_rep="other", dens_lambda=0)
    assert "except for" in render_caption(adata)


def test_projected_cells_have_proportional_group_widths():
    points, labels = simulate_gaussians([2000, 6000], [1.5, 1], center_sd=20)
    reference = make_scaled_adata(points[::2], labels[::2])
    query = make_graph_adata(points[1::2])
    dm.tl.project(query, reference)
    assert compute_size_error(points[1::2], query.obsm["X_densmap"], labels[1::2]) < 1.2
    assert "need not be" in render_caption(query)
    assert "sizes" not in query.uns["densmap"]


def test_scaled_embedding_is_bitwise_identical_for_any_thread_count(scaled_adata):
    positions = compute_embedding(scaled_adata, scale_by="type", n_jobs=3)
    np.testing.assert_array_equal(positions, scaled_adata.obsm["X_densmap"])


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        (None, "must be a column"),
        ("a", "at least 50 .* has 1"),
        (np.arange(1300) % 100, "at least 50 .* has 0"),
        (np.nan, "needs labels"),
    ],
)
def test_column_without_valid_groups_is_rejected(scaled_adata, labels, message):
    if labels is not None:
        scaled_adata.obs["invalid"] = labels
    snapshot = take_snapshot(scaled_adata)
    with pytest.raises(ValueError, match=message):
        dm.tl.densmap(scaled_adata, scale_by="invalid")
    with pytest.raises(ValueError, match=message):
        dm.tl.embedding_quality(scaled_adata, "densmap", groupby="invalid")
    assert take_snapshot(scaled_adata) == snapshot


@pytest.mark.parametrize("seed", range(2))
def test_scale_by_keeps_coverage_with_compact_rare_type(seed):
    points, labels = simulate_gaussians([60, 1500, 1500], [0.1, 1, 1], center_sd=20)
    adata = make_scaled_adata(points, labels, random_state=seed)
    unscaled_coverage = compute_coverage(compute_embedding(adata.copy(), random_state=seed))
    assert compute_coverage(adata.obsm["X_densmap"]) > 0.8 * unscaled_coverage


def test_scale_by_counts_copies_of_a_cell_once():
    points, labels = simulate_gaussians([500] * 3, [1] * 3, center_sd=20)
    points[:300] = points[0]
    with pytest.warns(UserWarning, match="duplicate cells"):
        sizes = make_scaled_adata(points, labels).uns["densmap"]["sizes"]
    np.testing.assert_allclose(sizes["true_spread"], 3.06, rtol=0.05)  # The median of χ₁₀
    np.testing.assert_allclose(sizes["ratio"], 1, atol=0.1)


def test_scale_by_refuses_too_many_groups():
    labels = np.repeat(np.arange(301), 50)
    adata = make_graph_adata(np.random.default_rng(0).random((len(labels), 2)), {"type": labels})
    with pytest.raises(ValueError, match=r"at most 300 groups .* has 301"):
        dm.tl.densmap(adata, scale_by="type")
    assert "X_densmap" not in adata.obsm
