"""`tl.project` with stored points: positions, outlier flags, labels and input validation."""

import gc
import tracemalloc

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy.spatial.distance import cdist
from sklearn.datasets import load_digits
from sklearn.decomposition import PCA
from sklearn.neighbors import KNeighborsClassifier

import scdensmap as dm
from scdensmap._projection.calibration import CALIBRATION_CACHE
from tests.helpers import (
    compute_correlation,
    compute_group_widths,
    get_original_radii,
    make_adata,
    make_graph_adata,
    simulate_mixture,
    take_snapshot,
)
from tests.simulators.projection import (
    compute_calibration_error,
    flag_outliers,
    simulate_reference_and_query,
)

POINTS, LABELS = simulate_mixture(3000, 30)
IS_QUERY = np.arange(3000) % 5 == 0
QUERY_POINTS = POINTS[IS_QUERY]
QUERY_LABELS = LABELS[IS_QUERY]
REFERENCE_POINTS = POINTS[~IS_QUERY]
REFERENCE_LABELS = LABELS[~IS_QUERY]
OUTLIER_WARNING = "of the query cells are outliers"


@pytest.fixture(scope="module")
def reference():
    adata = make_graph_adata(REFERENCE_POINTS)
    dm.tl.densmap(adata)
    dm.tl.densne(adata)
    return adata


def compute_projected_positions(query, reference, basis="densmap"):
    return dm.tl.project(query, reference, basis=basis, copy=True).obsm[f"X_{basis}"]


@pytest.mark.parametrize("slot", [None, "X_pca", "X_densmap", "densmap_radius_original"])
def test_cached_calibration_gives_same_result_after_reference_changes(reference, slot):
    gc.collect()  # The deletion of an earlier reference clears the cache.
    reference = reference.copy()
    query = make_adata(QUERY_POINTS)
    dm.tl.project(make_adata(QUERY_POINTS[:50]), reference)
    (first_calibration,) = CALIBRATION_CACHE.values()
    if slot in reference.obsm:
        reference.obsm[slot][::2] *= 1.1
    elif slot:
        reference.obs.loc[::2, slot] += 1
    result = dm.tl.project(query, reference, copy=True)
    (calibration,) = CALIBRATION_CACHE.values()
    assert (calibration is first_calibration) == (slot is None)

    CALIBRATION_CACHE.clear()
    expected = dm.tl.project(query, reference, copy=True)
    pd.testing.assert_frame_equal(result.obs, expected.obs, check_exact=True)
    np.testing.assert_array_equal(result.obsm["X_densmap"], expected.obsm["X_densmap"])


def test_deleting_reference_frees_calibration(reference):
    reference = reference.copy()
    dm.tl.project(make_adata(QUERY_POINTS), reference)
    assert CALIBRATION_CACHE
    del reference
    gc.collect()
    assert not CALIBRATION_CACHE


@pytest.mark.parametrize(("basis", "width_tolerance"), [("densmap", 0.2), ("densne", 0.25)])
def test_projection_matches_joint_embedding(reference, basis, width_tolerance, tmp_path):
    reference.write_h5ad(tmp_path / "reference.h5ad")
    loaded_reference = ad.read_h5ad(tmp_path / "reference.h5ad")
    snapshot = take_snapshot(loaded_reference)
    query = make_adata(QUERY_POINTS)
    dm.tl.project(query, loaded_reference, basis=basis)
    assert take_snapshot(loaded_reference) == snapshot

    query_positions = query.obsm[f"X_{basis}"]
    reference_positions = loaded_reference.obsm[f"X_{basis}"]
    classifier = KNeighborsClassifier().fit(reference_positions, REFERENCE_LABELS)
    assert classifier.score(query_positions, QUERY_LABELS) > 0.98
    np.testing.assert_allclose(
        compute_group_widths(query_positions, QUERY_LABELS),
        compute_group_widths(reference_positions, REFERENCE_LABELS),
        rtol=width_tolerance,
    )

    joint = make_graph_adata(POINTS)
    getattr(dm.tl, basis)(joint)
    joint_radii = get_original_radii(joint, basis)[IS_QUERY]
    assert compute_correlation(get_original_radii(query, basis), joint_radii) > 0.98
    for column in (f"{basis}_radius_original", f"{basis}_radius_embedding"):
        query_medians = query.obs[column].groupby(QUERY_LABELS).median()
        reference_medians = loaded_reference.obs[column].groupby(REFERENCE_LABELS).median()
        np.testing.assert_allclose(query_medians, reference_medians, atol=0.4)
    assert query.obs[f"{basis}_outside"].mean() < 0.03
    query.write_h5ad(tmp_path / "query.h5ad")


def test_project_is_independent_of_query_batch(reference):
    batch = dm.tl.project(make_adata(QUERY_POINTS), reference, copy=True)
    single_cell = dm.tl.project(make_adata(QUERY_POINTS[7:8]), reference, n_jobs=1, copy=True)
    np.testing.assert_allclose(
        single_cell.obsm["X_densmap"][0], batch.obsm["X_densmap"][7], atol=1e-5
    )
    np.testing.assert_allclose(
        single_cell.obs.astype(float).iloc[0], batch.obs.astype(float).iloc[7], atol=1e-5
    )


def test_reference_cells_keep_positions_and_radii():
    reference = sc.datasets.pbmc68k_reduced()
    dm.tl.densmap(reference)
    query = dm.tl.project(make_adata(reference.obsm["X_pca"]), reference, copy=True)
    np.testing.assert_array_equal(query.obsm["X_densmap"], reference.obsm["X_densmap"])
    np.testing.assert_array_equal(get_original_radii(query), get_original_radii(reference))


def test_cell_type_absent_from_reference_is_flagged():
    adata = sc.datasets.pbmc68k_reduced()
    is_b_cell = (adata.obs["bulk_labels"] == "CD19+ B") | adata.obs["louvain"].isin(["4", "8"])
    reference, query = adata[~is_b_cell].copy(), adata[is_b_cell].copy()
    dm.pp.neighbors(reference)
    dm.tl.densmap(reference)
    with pytest.warns(UserWarning, match=OUTLIER_WARNING):
        dm.tl.project(query, reference)
    assert query.obs["densmap_outside"].mean() > 0.8


def test_variables_are_matched_by_name():
    var = pd.DataFrame(index=[f"marker {i}" for i in range(30)])
    reference = ad.AnnData(POINTS[:300], var=var)
    query = ad.AnnData(POINTS[300:350], var=var)
    dm.tl.densne(reference)
    np.testing.assert_array_equal(
        compute_projected_positions(query[:, ::-1], reference, "densne"),
        compute_projected_positions(query, reference, "densne"),
    )
    with pytest.raises(ValueError, match="raw counts in one"):
        dm.tl.project(ad.AnnData(POINTS[:9].round(), var=var), reference, basis="densne")
    with pytest.raises(ValueError, match="marker 0"):
        dm.tl.project(query[:, 1:], reference, basis="densne")


@pytest.mark.parametrize(
    ("points", "options", "message"),
    [
        (POINTS[:50, :20], {}, "30 dimensions.*20"),
        (PCA(30).fit_transform(QUERY_POINTS), {}, "PCA of the query alone"),
        (PCA(30).fit_transform(QUERY_POINTS)[8:], {}, "PCA of the query alone"),
        (np.full((5, 30), np.nan), {}, "NaN"),
        (POINTS[:50], {"use_rep": "X_scvi"}, "X_scvi"),
        (POINTS[:50], {"basis": "umap"}, r"dm\.tl\.densmap"),
        (POINTS[:50], {"basis": "pca"}, "record"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_input_raises_and_leaves_query_unchanged(reference, points, options, message):
    query = make_adata(points)
    snapshot = take_snapshot(query)
    with pytest.raises(ValueError, match=message):
        dm.tl.project(query, reference, **options)
    assert take_snapshot(query) == snapshot


def test_project_rejects_reference_with_too_few_cells(reference):
    with pytest.raises(ValueError, match="at least 30 distinct cells"):
        dm.tl.project(make_adata(QUERY_POINTS), reference[:29].copy())


def test_project_rejects_subset_of_separate_pca():
    reference = ad.AnnData(np.tile(REFERENCE_POINTS, 2))
    query = ad.AnnData(np.tile(QUERY_POINTS, 2))
    sc.pp.pca(reference, n_comps=10)
    sc.pp.pca(query, n_comps=10)
    dm.tl.densne(reference, maxiter=5)
    with pytest.raises(ValueError, match="different PCAs"):
        dm.tl.project(query[QUERY_LABELS == 0].copy(), reference, basis="densne")


def test_densmap_deletes_stale_projection_results(reference):
    query = dm.tl.project(make_graph_adata(QUERY_POINTS), reference, copy=True)
    dm.tl.embedding_quality(query, "densmap")
    dm.tl.densmap(query, maxiter=5)
    assert "densmap_outside" not in query.obs
    assert not query.uns["embedding_quality"]


def test_peak_memory_is_bounded_in_high_dimensions():
    points, _ = simulate_mixture(1100, 600)
    reference = dm.tl.densne(make_adata(points[5:]), maxiter=5, copy=True)
    # The first call compiles kernels, which must not count toward the peak.
    dm.tl.project(make_adata(points[:5]), reference, basis="densne")
    tracemalloc.start()
    dm.tl.project(make_adata(points[:5]), reference, basis="densne", n_jobs=1)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak_bytes < 30 * points.nbytes


def test_distant_cell_type_is_flagged_in_low_dimensions():
    """The query is offset along a high-variance axis, so its direction score is typical."""
    rng = np.random.default_rng(0)
    planar_points = rng.normal(0, [1, 1, 0.01], (2900, 3))
    linear_points = rng.normal(9, [0.01, 0.01, 1], (100, 3))
    reference = make_graph_adata(np.concatenate([planar_points, linear_points]))
    query = make_adata(rng.normal([7, 0, 0], 0.01, (200, 3)))
    dm.tl.densmap(reference)
    with pytest.warns(UserWarning, match=OUTLIER_WARNING):
        dm.tl.project(query, reference)
    assert query.obs["densmap_outside"].mean() > 0.95


def test_project_uses_reference_positions_modified_in_place():
    points, _ = simulate_mixture()
    reference = make_graph_adata(points[:500])
    query = make_adata(points[500:])
    dm.tl.densmap(reference)
    positions = compute_projected_positions(query, reference)
    np.testing.assert_array_equal(compute_projected_positions(query, reference), positions)
    reference.obsm["X_densmap"] *= -1
    dm.tl.project(query, reference)
    np.testing.assert_allclose(query.obsm["X_densmap"], -positions, atol=1e-4)


@pytest.mark.parametrize(("n_cells", "n_dims"), [(300, 2), (500, 50), (300, 1000), (1500, 512)])
@pytest.mark.slow
def test_outlier_false_positive_rate_is_one_percent(n_cells, n_dims):
    n_repeats = 6 if n_cells < 1000 else 1
    rates = []
    for seed in range(n_repeats):
        n_types = 1 + seed % 2
        points, _ = simulate_reference_and_query(n_cells + 2000, n_dims, n_types, seed)
        rates.append(flag_outliers(points[:n_cells], points[n_cells:]).mean())
    assert 0.005 <= np.mean(rates) <= 0.02


def test_outlier_false_positive_rate_is_low_in_rare_high_variance_type():
    points, labels = simulate_reference_and_query(9000, n_dims=20, n_types=6, seed=0)
    is_outlier = pd.Series(flag_outliers(points[:3000], points[3000:]))
    assert is_outlier.groupby(labels[3000:]).mean().max() < 0.05


def test_missing_digit_is_flagged_more_often_than_by_nearest_distance():
    points, digits = load_digits(return_X_y=True)
    points = PCA(20, random_state=0).fit_transform(points).astype(np.float32)
    reference_points, query_points = points[::2], points[1::2]
    recalls = []
    for digit in (2, 5, 8):
        known_points = reference_points[digits[::2] != digit]
        is_missing = digits[1::2] == digit
        is_flagged = flag_outliers(known_points, query_points)
        false_positive_rate = is_flagged[~is_missing].mean()
        assert false_positive_rate < 0.03
        distances = cdist(query_points, known_points).min(axis=1)
        threshold = np.quantile(distances[~is_missing], 1 - false_positive_rate)
        recalls.append([is_flagged[is_missing].mean(), (distances[is_missing] > threshold).mean()])
    recall, distance_recall = np.mean(recalls, axis=0)
    assert recall >= distance_recall


def test_all_zero_points_are_outliers():
    points = np.random.default_rng(0).standard_normal((500, 20), np.float32)
    with pytest.warns(UserWarning, match=f"100% {OUTLIER_WARNING}"):
        assert flag_outliers(points, np.zeros((3, 20), np.float32)).all()


def test_project_accepts_query_that_is_majority_of_joint_pca():
    pcs = PCA(20).fit_transform(simulate_mixture(8000, 30)[0])
    reference = dm.tl.densmap(make_graph_adata(pcs[:400]), maxiter=20, copy=True)
    query = dm.tl.project(make_adata(pcs[400:]), reference, copy=True)
    assert query.obs["densmap_outside"].mean() < 0.03


def test_project_rejects_separate_pcas_without_records():
    reference_pcs = PCA(20).fit_transform(POINTS[:1500])
    query_pcs = PCA(20).fit_transform(POINTS[1500:])
    reference = dm.tl.densmap(make_graph_adata(reference_pcs), maxiter=5, copy=True)
    with pytest.raises(ValueError, match="PCA of the query alone"):
        dm.tl.project(make_adata(query_pcs[5:]), reference)


def test_data_frame_columns_are_matched_by_name(reference):
    query = make_adata(QUERY_POINTS)
    expected = compute_projected_positions(query, reference)
    frame_reference = reference.copy()
    for adata in (frame_reference, query):
        adata.obsm["X_pca"] = pd.DataFrame(adata.obsm["X_pca"], adata.obs_names).add_prefix("PC")
    query.obsm["X_pca"] = query.obsm["X_pca"].iloc[:, ::-1]
    actual = compute_projected_positions(query, frame_reference)
    np.testing.assert_allclose(actual, expected, atol=1e-4)
    query.obsm["X_pca"] = query.obsm["X_pca"].rename(columns={"PC3": "other"})
    with pytest.raises(ValueError, match="PC3"):
        dm.tl.project(query, frame_reference)


def test_label_confidence_is_calibrated_for_overlapping_types(tmp_path):
    rng = np.random.default_rng(0)
    true_codes = rng.integers(3, size=8000)
    centers = 1.5 * np.eye(3, 8)
    points = (centers[true_codes] + rng.standard_normal((8000, 8))).astype(np.float32)
    points[-5:] += 30
    reference_points, query_points = np.split(points, [3000])
    reference_codes, query_codes = np.split(true_codes, [3000])
    is_unlabeled = np.arange(3000) % 10 == 0
    types = pd.Categorical.from_codes(np.where(is_unlabeled, -1, reference_codes), ["c", "a", "b"])
    obs = {"type": types, "even": reference_codes % 2 == 0}
    reference = make_graph_adata(reference_points, obs)
    reference.uns["type_colors"] = ["red", "green", "blue"]
    dm.tl.densmap(reference, maxiter=5)
    query = dm.tl.project(make_adata(query_points), reference, labels=["type", "even"], copy=True)

    predicted = query.obs["densmap_type"]
    confidence = query.obs["densmap_type_confidence"]
    is_correct = predicted.cat.codes == query_codes
    bayes_accuracy = ((query_points @ centers.T).argmax(axis=1) == query_codes).mean()
    assert is_correct.mean() > bayes_accuracy - 0.04
    assert compute_calibration_error(confidence, is_correct) < 0.04
    assert is_correct[confidence > 0.9].mean() > 0.88
    assert is_correct[confidence < 0.6].mean() < 0.65
    assert query.obs["densmap_outside"].iloc[-5:].all()
    assert predicted.isna().equals(query.obs["densmap_outside"])
    assert confidence.isna().equals(predicted.isna())
    assert query.uns["densmap_type_colors"] == ["red", "green", "blue"]

    # A saved or concatenated result can be projected again, and keeps its other labels.
    query.write_h5ad(tmp_path / "query.h5ad")
    loaded_query = ad.read_h5ad(tmp_path / "query.h5ad")
    dm.tl.project(loaded_query, reference, labels="type")
    assert "densmap_even" in loaded_query.obs
    dm.tl.project(ad.concat([loaded_query[:9], loaded_query[9:20]]), reference, labels="type")


def test_cells_of_unlabeled_type_stay_unlabeled():
    points = np.random.default_rng(0).standard_normal((3000, 5)).astype(np.float32)
    points[1::2, 0] += 3
    reference = make_graph_adata(points[:2000], {"type": ["a", None] * 1000})
    dm.tl.densmap(reference, maxiter=5)
    query = dm.tl.project(make_adata(points[2000:]), reference, labels="type", copy=True)
    predicted = query.obs["densmap_type"]
    assert predicted[::2].notna().mean() > 0.9
    assert predicted[1::2].isna().mean() > 0.8


def test_project_preserves_existing_embedding_and_columns_of_query(reference):
    query = dm.tl.densmap(make_graph_adata(QUERY_POINTS), maxiter=5, copy=True)
    query.obs["custom_type"] = 1
    existing_positions = query.obsm["X_densmap"]
    labeled_reference = reference.copy()
    labeled_reference.obs["type"] = REFERENCE_LABELS
    snapshot = take_snapshot(query)
    with pytest.raises(ValueError, match="key_added"):
        dm.tl.project(query, reference)
    with pytest.raises(ValueError, match="custom_type"):
        dm.tl.project(query, labeled_reference, labels="type", key_added="custom")
    with pytest.raises(ValueError, match="key_added"):
        dm.tl.project(query[:1].copy(), reference)
    assert take_snapshot(query) == snapshot

    dm.tl.project(query, labeled_reference, labels="type", key_added="X_atlas")
    assert query.obsm["X_densmap"] is existing_positions
    assert (query.obs["X_atlas_type"] == QUERY_LABELS).mean() > 0.97
    dm.pl.densmap(query, basis="atlas", return_fig=True).canvas.draw()


def test_project_accepts_subset_of_reference_without_key_added(reference):
    query = dm.tl.project(reference[:50].copy(), reference, copy=True)
    np.testing.assert_array_equal(query.obsm["X_densmap"], reference.obsm["X_densmap"][:50])
