"""Storing results does not overwrite user data, and stale results are detected."""

import warnings

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from hypothesis import given, settings
from hypothesis import strategies as st

import scdensmap as dm
from scdensmap._io.results import fingerprint as fingerprint_module
from scdensmap._io.results.fingerprint import Fingerprint
from tests.helpers import (
    make_adata,
    make_graph_adata,
    make_mixture_adata,
    simulate_mixture,
    take_snapshot,
)

RANDOM_POSITIONS = np.random.default_rng(0).random((600, 2))


@pytest.fixture
def adata():
    return dm.tl.densmap(make_mixture_adata(), maxiter=100, copy=True)


@pytest.mark.parametrize("tool", [dm.tl.densmap, dm.tl.densne])
@pytest.mark.parametrize("key", ["spatial", "X_scVI", "X_pca"])
def test_key_added_does_not_overwrite_unrelated_obsm_entry(tool, key):
    adata = make_mixture_adata()
    adata.obsm.setdefault(key, RANDOM_POSITIONS)
    adata.uns["X_scVI"] = {"params": {"n_latent": 2}}
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match="exists and is not a result of this tool"):
        tool(adata, key_added=key)
    assert take_snapshot(adata) == snapshot


def test_overwriting_embedding_deletes_derived_results():
    adata = make_mixture_adata()
    adata.obsm["X_umap"] = adata.obsm["custom"] = RANDOM_POSITIONS
    adata.uns["custom"] = {"params": {"a": 1.0, "b": 1.0}}
    dm.tl.embedding_quality(adata, "umap")
    for seed, key in enumerate(["X_umap", "custom", "custom", None, "X_densmap"]):
        dm.tl.densmap(adata, key_added=key, maxiter=5, random_state=seed)
    assert not adata.uns["embedding_quality"]
    assert "umap_radius_embedding" not in adata.obs
    assert "densmap" not in adata.uns
    assert dm.pl.radii(adata, "densmap", show=False).get_title().startswith("densMAP")


def test_key_collision_between_sweep_and_embedding_is_rejected():
    adata = make_mixture_adata()
    dm.tl.densmap(adata, key_added="run_0", maxiter=5)
    dm.tl.lambda_sweep(adata, [1], key_added="other", maxiter=5)
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match="run_0"):
        dm.tl.lambda_sweep(adata, [1], key_added="run")
    with pytest.raises(ValueError, match="other_0"):
        dm.tl.densmap(adata, key_added="other_0")
    assert take_snapshot(adata) == snapshot


def test_keys_with_common_prefix_are_independent():
    adata = make_mixture_adata()
    adata.obs["run_best_outside"] = 1
    adata.obsm["other"], _ = simulate_mixture(seed=1)
    dm.tl.lambda_sweep(adata, [1], key_added="run", maxiter=5)
    dm.tl.densmap(adata, key_added="run_best", use_rep="other", maxiter=5)
    assert "run_best_outside" in adata.obs
    color_values = dm.pl.densmap(adata, basis="run_best", show=False).collections[0].get_array()
    np.testing.assert_array_equal(color_values, adata.obs["run_best_radius_original"])


def test_basis_resolves_with_and_without_x_prefix():
    adata = make_mixture_adata()
    dm.tl.densmap(adata, key_added="X_custom")
    sc.tl.embedding_density(adata, use="custom")
    for basis in "custom", "X_custom":
        assert dm.pl.densmap(adata, basis=basis, show=False).get_xlabel() == "densMAP 1"
        assert dm.tl.embedding_quality(adata, basis)["density"] > 0.8
        query = dm.tl.project(make_adata(adata.obsm["X_pca"][:9]), adata, basis=basis, copy=True)
        assert "X_custom" in query.obsm


def get_plotted_r_squared(adata):
    """Return the R² at the end of the title of `pl.radii`."""
    return float(dm.pl.radii(adata, show=False).get_title()[-4:])


@pytest.mark.parametrize("rows", [slice(None), slice(300)])
def test_plots_recompute_radii_of_replaced_positions(adata, rows):
    assert get_plotted_r_squared(adata[rows]) > 0.8
    adata.obsm["X_densmap"] = RANDOM_POSITIONS
    assert get_plotted_r_squared(adata[rows]) < 0.05
    axes = dm.pl.densmap(adata[rows], color="densmap_radius_embedding", show=False)
    plotted_radii = axes.collections[0].get_array()
    assert plotted_radii.std() < 0.5 < adata.obs["densmap_radius_embedding"].std()


def test_sweep_scores_are_invalidated_when_positions_change(adata):
    dm.tl.lambda_sweep(adata, [0, 2], maxiter=5)
    dm.tl.embedding_quality(adata, "lambda_sweep_1")
    dm.tl.lambda_sweep(adata, [1, 3], maxiter=5)
    assert not adata.uns["embedding_quality"]
    assert "all 600 cells" in dm.pl.lambda_sweep(adata[:100], show=False)[0].get_title()
    adata.obsm["lambda_sweep_1"] = RANDOM_POSITIONS
    with pytest.raises(ValueError, match="changed since"):
        dm.pl.lambda_sweep(adata)


@settings(derandomize=True, deadline=None, max_examples=40)
@given(n_rows=st.integers(20, 3000), fraction=st.floats(0.1, 1), n_columns=st.integers(1, 3))
def test_fingerprint_matches_subsets_and_rejects_other_rows(n_rows, fraction, n_columns):
    rng = np.random.default_rng(n_rows)
    rows = rng.standard_normal((n_rows, n_columns), np.float32)
    subset = rows[rng.permutation(n_rows)[: int(fraction * n_rows)]]
    fingerprint = Fingerprint.from_rows(rows)
    assert fingerprint.contains_rows(Fingerprint.from_rows(subset.astype(float)))
    assert not fingerprint.contains_rows(Fingerprint.from_rows(-subset))


def test_fingerprint_checks_small_subsets_of_many_rows():
    rows = np.random.default_rng(0).standard_normal((200_000, 2), np.float32)
    fingerprint = Fingerprint.from_rows(rows)
    for subset in np.split(rows[:60], 20):
        assert fingerprint.contains_rows(Fingerprint.from_rows(subset))
        assert not fingerprint.contains_rows(Fingerprint.from_rows(-subset))


def test_small_subset_with_replaced_positions_does_not_match_partial_fingerprint(monkeypatch):
    monkeypatch.setattr(fingerprint_module, "_MAX_STORED_HASHES", 2)
    adata = make_mixture_adata()
    dm.tl.lambda_sweep(adata, [1], maxiter=5)
    adata.obsm["lambda_sweep_0"] = RANDOM_POSITIONS
    with pytest.raises(ValueError, match="changed since"):
        dm.pl.lambda_sweep(adata[:20])


def test_variability_table_is_marked_stale_when_cells_or_labels_change(adata, tmp_path):
    adata.obs["type"] = adata.obs["type"].astype(str)
    dm.tl.variability(adata, "type", use_rep="X_pca")
    adata.copy().write_h5ad(tmp_path / "cells.h5ad")
    renamed = adata.copy()
    renamed.obs_names += "-1"
    relabeled = adata.copy()
    relabeled.obs["type"] = adata.obs["type"].to_numpy()[::-1]
    unlabeled = adata.copy()
    del unlabeled.obs["type"]
    for equivalent in adata[::-1], renamed, unlabeled, ad.read_h5ad(tmp_path / "cells.h5ad"):
        assert not dm.get.variability_df(equivalent)["note"].any()
    for modified in adata[:500], relabeled, unlabeled[:500]:
        with pytest.warns(UserWarning, match="have changed"):
            assert dm.get.variability_df(modified)["note"].str.contains("have changed").all()
        with pytest.warns(UserWarning, match="have changed"):
            assert "have changed" in dm.pl.variability(modified, return_fig=True).get_supxlabel()


def test_results_truncated_by_concatenation_require_rerun():
    points, labels = simulate_mixture()
    halves = []
    for rows in slice(300), slice(300, 600):
        half = make_graph_adata(points[rows], {"type": labels[rows]})
        dm.tl.densmap(half, maxiter=5)
        dm.tl.lambda_sweep(half, [1], maxiter=5)
        dm.tl.variability(half, "type", use_rep="X_pca")
        halves.append(half)
    concatenated = ad.concat(halves, uns_merge="same", index_unique="-", pairwise=True)
    for read_result in dm.get.variability_df, dm.pl.variability, dm.pl.lambda_sweep:
        with pytest.raises(ValueError, match=r"concatenated.*again"):
            read_result(concatenated)
    dm.tl.lambda_sweep(concatenated, [1], maxiter=5)
    dm.tl.densmap(concatenated, maxiter=5)


def test_newer_format_version_raises_upgrade_error(adata):
    dm.tl.variability(adata, "type", use_rep="X_pca")
    for key in "densmap", "variability":
        adata.uns[key]["scdensmap_format"] = 99
    for function in dm.pl.densmap, dm.pl.radii, dm.tl.densmap, dm.get.variability_df:
        with pytest.raises(ValueError, match="Upgrade scdensmap"):
            function(adata)


@pytest.mark.parametrize(
    ("tool", "rows", "options", "message"),
    [
        (dm.tl.densne, slice(40), {"maxiter": 5}, "lowered from 30 to 13"),
        (dm.tl.densmap, slice(0, None, 2), {"maxiter": 5}, "lost neighbors"),
        (
            dm.tl.lambda_sweep,
            slice(0, None, 2),
            {"lambdas": [1, 2], "maxiter": 5},
            "lost neighbors",
        ),
        (
            dm.tl.densne,
            slice(None),
            {"neighbors_key": "neighbors", "perplexity": 9},
            "`perplexity` has no",
        ),
        (
            dm.tl.densmap,
            slice(None),
            {"a": 1, "b": 1, "min_dist": 0.3, "maxiter": 5},
            "`min_dist` has no",
        ),
        (
            dm.tl.densmap,
            slice(None),
            {"dens_lambda": 0, "dens_frac": 1, "maxiter": 5},
            "`dens_frac` has no",
        ),
        (
            dm.tl.variability,
            slice(None),
            {"groupby": "type", "use_rep": "X_pca", "shared_genes": True},
            "no effect",
        ),
    ],
)
def test_adjusted_or_ignored_input_warns_once_at_call_site(tool, rows, options, message):
    adata = make_mixture_adata()[rows].copy()
    with pytest.warns(UserWarning, match=message) as recorded_warnings:
        tool(adata, **options)
    assert [warning.filename for warning in recorded_warnings] == [__file__]


def test_valid_calls_emit_no_warnings(adata):
    with warnings.catch_warnings(action="error"):
        dm.tl.densmap(adata, maxiter=5)
        dm.tl.densne(adata, maxiter=5)
        dm.tl.variability(adata, "type", use_rep="X_pca")
        assert isinstance(dm.get.variability_df(adata), pd.DataFrame)
        dm.pl.densmap(adata, color="type", return_fig=True)
