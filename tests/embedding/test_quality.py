"""`tl.embedding_quality`, `tl.lambda_sweep` and `dens_lambda="auto"`."""

import numpy as np
import pytest
import scanpy as sc
from scipy.spatial.distance import cdist

import scdensmap as dm
from tests.helpers import (
    compute_brute_force_radii,
    compute_correlation,
    compute_knn_radii,
    get_original_radii,
    make_adata,
    make_mixture_adata,
    simulate_mixture,
    take_snapshot,
)


def compute_brute_force_scores(points, positions):
    """Return the four scores of `tl.embedding_quality`, in its order."""
    original_radii = compute_knn_radii(points)
    local_correlation = compute_correlation(original_radii, compute_knn_radii(positions))
    coarse_correlation = compute_correlation(
        compute_knn_radii(points, 100), compute_knn_radii(positions, 100)
    )

    embedding_distances = cdist(positions, positions)
    original_neighbors = np.argsort(cdist(points, points))[:, 1:16]
    embedding_neighbors = np.argsort(embedding_distances)[:, 1:16]
    overlap_counts = [
        len(np.intersect1d(expected, actual))
        for expected, actual in zip(original_neighbors, embedding_neighbors, strict=True)
    ]
    recall = np.mean(overlap_counts) / 15

    distance_threshold = np.median(np.sort(embedding_distances)[:, 100])
    neighbor_counts = (embedding_distances <= distance_threshold).sum(axis=1)
    count_correlation = compute_correlation(original_radii, np.log(neighbor_counts))
    return [local_correlation**2, coarse_correlation**2, recall, count_correlation]


def test_scores_and_radii_match_brute_force():
    adata = make_mixture_adata()
    points = adata.obsm["X_pca"]
    positions = points[:, :2] * 1e4
    adata.obsm["X_linear"] = positions
    scores = dm.tl.embedding_quality(adata, "linear")
    np.testing.assert_allclose(scores, compute_brute_force_scores(points, positions), atol=1e-3)
    np.testing.assert_allclose(
        adata.obs["linear_radius_embedding"], compute_knn_radii(positions, 14), atol=1e-3
    )
    expected_radii = compute_brute_force_radii(points, adata.obsp["connectivities"])
    np.testing.assert_allclose(get_original_radii(adata, "linear"), expected_radii, atol=1e-4)


def test_similarity_transform_scores_one_with_duplicates_and_no_graph():
    distinct_points, _ = simulate_mixture(n_dims=2)
    points = np.vstack([distinct_points, distinct_points[[0] * 40]])
    adata = make_adata(points)
    adata.obsm["reflected"] = 3 * points[:, ::-1]
    np.testing.assert_allclose(dm.tl.embedding_quality(adata, "reflected").iloc[:3], 1, atol=1e-3)


def test_scoring_densne_embedding_preserves_stored_radii():
    adata = make_mixture_adata()
    dm.tl.densne(adata)
    original_obs = adata.obs.copy()
    assert dm.tl.embedding_quality(adata, "X_densne", use_rep="X_pca")["density"] > 0.8
    assert adata.obs.equals(original_obs)


def test_missing_basis_error_lists_available_keys():
    with pytest.raises(ValueError, match=r"umap.*X_pca"):
        dm.tl.embedding_quality(make_mixture_adata(), "umap")


@pytest.mark.parametrize(
    ("method", "lambdas"), [("densmap", [4, 0, 0.02, 1]), ("densne", [0.2, 0, 0.1])]
)
@pytest.mark.parametrize("objective", ["default", "published"])
def test_sweep_embeddings_equal_individual_runs(method, lambdas, objective):
    adata = make_mixture_adata()
    options = {"maxiter": 100, "objective": objective}
    table = dm.tl.lambda_sweep(adata, lambdas, method=method, n_jobs=2, **options)
    assert table["dens_lambda"].tolist() == sorted(lambdas)
    for row in table.itertuples():
        getattr(dm.tl, method)(adata, dens_lambda=row.dens_lambda, **options)
        np.testing.assert_array_equal(adata.obsm[row.basis], adata.obsm[f"X_{method}"])


def test_auto_lambda_follows_selection_rule_and_matches_sweep_scores():
    adata = make_mixture_adata()
    table = dm.tl.lambda_sweep(adata)
    candidates = table[table["dens_lambda"] > 0]
    eligible_rows = candidates[candidates["recall"] >= 0.95 * candidates["recall"].max()]
    best_row = eligible_rows.loc[eligible_rows["density"].idxmax()]
    dm.tl.densmap(adata, dens_lambda="auto")
    assert adata.uns["densmap"]["params"]["dens_lambda"] == best_row["dens_lambda"]
    assert table.loc[table["chosen"], "basis"].tolist() == [best_row["basis"]]
    np.testing.assert_array_equal(adata.obsm["X_densmap"], adata.obsm[best_row["basis"]])

    score_columns = ["density", "recall"]
    scores = dm.tl.embedding_quality(adata, "densmap")
    assert best_row[score_columns].tolist() == scores[score_columns].tolist()
    assert dm.pl.radii(adata, show=False).get_title().endswith(f"{scores['density']:.2f}")


def test_sweep_scores_from_graph_alone_match_those_from_points():
    adata = make_mixture_adata()
    score_columns = ["density", "recall"]
    # The default arrangement uses the points, so it would give other embeddings without them.
    table = dm.tl.lambda_sweep(adata, init_pos="spectral")
    del adata.obsm["X_pca"]
    graph_only_table = dm.tl.lambda_sweep(adata, init_pos="spectral")
    np.testing.assert_allclose(graph_only_table[score_columns], table[score_columns], atol=0.03)


def test_sweep_deletes_all_embeddings_of_previous_sweep():
    adata = sc.datasets.pbmc68k_reduced()
    dm.tl.lambda_sweep(adata, [0, 1, 2], maxiter=10)
    dm.tl.lambda_sweep(adata, [1], maxiter=10)
    assert [key for key in adata.obsm if "sweep" in key] == ["lambda_sweep_0"]


@pytest.mark.parametrize("lambdas", [[], 2, [-1], ["auto"]], ids=str)
def test_invalid_lambdas_raise_without_modifying_adata(lambdas):
    adata = make_mixture_adata()
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match="lambdas"):
        dm.tl.lambda_sweep(adata, lambdas)
    assert take_snapshot(adata) == snapshot
