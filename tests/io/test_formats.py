"""Results stored by a released version must load in all later versions.

Never regenerate the `tests/format_*.h5ad` files.
"""

import anndata as ad
import numpy as np
import pytest

import scdensmap as dm
from tests.helpers import ROOT, make_adata

OUTDATED_MESSAGE = "Run tl.variability again"
STALE_MESSAGE = "have changed"


@pytest.fixture
def format_1_adata():
    return ad.read_h5ad(ROOT / "tests" / "format_1.h5ad")


@pytest.fixture
def format_2_adata():
    return ad.read_h5ad(ROOT / "tests" / "format_2.h5ad")


@pytest.fixture
def format_3_adata():
    return ad.read_h5ad(ROOT / "tests" / "format_3.h5ad")


@pytest.mark.parametrize("basis", ["densmap", "densne"])
def test_format_1_embedding_supports_projection(format_1_adata, basis):
    query = make_adata(format_1_adata.obsm["X_pca"] + 0.01)
    projected = dm.tl.project(query, format_1_adata, basis=basis, copy=True)
    reference_positions = format_1_adata.obsm[f"X_{basis}"]
    displacements = np.linalg.norm(projected.obsm[f"X_{basis}"] - reference_positions, axis=1)
    assert np.median(displacements) < 0.3 * reference_positions.std()


def test_format_1_results_can_be_read_and_plotted(format_1_adata):
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        table = dm.get.variability_df(format_1_adata)
    assert table["ratio"].notna().all()
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        gene_table = dm.get.variability_genes_df(format_1_adata)
    assert set(gene_table["group"]) == set(table["group"])
    for plot in dm.pl.densmap, dm.pl.densne, dm.pl.radii, dm.pl.lambda_sweep:
        plot(format_1_adata, return_fig=True).canvas.draw()


def test_format_1_table_keeps_numeric_columns_and_is_marked_outdated(format_1_adata):
    stored_table = format_1_adata.uns["variability"]["ratios"]
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        table = dm.get.variability_df(format_1_adata)
    for column in stored_table.select_dtypes("number"):
        np.testing.assert_array_equal(table[column], stored_table[column])
    assert table["note"].str.contains(OUTDATED_MESSAGE).all()
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        figure = dm.pl.variability(format_1_adata, return_fig=True)
    figure.canvas.draw()
    assert "0.2 or earlier" in " ".join(figure.get_supxlabel().split())
    assert "space" not in stored_table


@pytest.mark.parametrize("key", ["variability", "trend"])
def test_format_2_results_from_counts_open_whole_and_are_marked_outdated(format_2_adata, key):
    with pytest.warns(UserWarning, match="0.5 or earlier"):
        table = dm.get.variability_df(format_2_adata, key=key)
    for name, column in format_2_adata.uns[key]["ratios"].select_dtypes("number").items():
        np.testing.assert_array_equal(table[name], column)
    assert table["note"].str.contains(OUTDATED_MESSAGE).all()
    assert not table["note"].str.contains(STALE_MESSAGE).any()
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        assert (dm.get.variability_samples_df(format_2_adata, key=key)["n_cells"] >= 20).all()
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        figure = dm.pl.variability(format_2_adata, key=key, return_fig=True)
    figure.canvas.draw()
    assert "0.5 or earlier" in " ".join(figure.get_supxlabel().split())


def test_format_2_covariates_and_genes_can_be_read(format_2_adata):
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        assert "batch" in dm.get.variability_samples_df(format_2_adata)
    with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
        dm.pl.variability_genes(format_2_adata, by="share", return_fig=True).canvas.draw()


def test_format_2_result_from_representation_stays_valid(format_2_adata):
    table = dm.get.variability_df(format_2_adata, key="points")
    assert table["ratio"].notna().all()
    assert not table["note"].any()
    assert (dm.get.variability_samples_df(format_2_adata, key="points")["n_cells"] >= 20).all()
    dm.pl.variability(format_2_adata, key="points", return_fig=True).canvas.draw()


def test_format_2_result_detects_changed_cell_counts(format_2_adata):
    relabeled = format_2_adata.copy()
    relabeled.obs["group"] = np.r_[relabeled.obs["group"].iloc[[-1]], relabeled.obs["group"][1:]]
    renamed = format_2_adata.copy()
    renamed.obs["group"] += 10
    extended = ad.concat([format_2_adata] * 2, uns_merge="first", index_unique="-")
    for modified in format_2_adata[1:], relabeled, renamed, extended:
        with pytest.warns(UserWarning, match=STALE_MESSAGE):
            dm.get.variability_df(modified, key="points")


def test_format_1_result_detects_removed_cells(format_1_adata):
    for subset, is_stale in (format_1_adata[::-1], False), (format_1_adata[1:], True):
        with pytest.warns(UserWarning, match=OUTDATED_MESSAGE):
            notes = dm.get.variability_df(subset)["note"]
        assert notes.str.contains(STALE_MESSAGE).all() == is_stale


def test_format_2_local_variability_is_plotted_with_warning(format_2_adata):
    format_2_adata.obs["local"] = np.linspace(0.3, 0.5, format_2_adata.n_obs)
    format_2_adata.uns["local"] = {"scdensmap_format": 2, "tool": "local_variability"}
    with pytest.warns(UserWarning, match="Run tl.local_variability again") as recorded_warnings:
        dm.pl.densne(format_2_adata, color="local", return_fig=True).canvas.draw()
    assert len(recorded_warnings) == 1


def test_format_2_fingerprints_match_cells_and_embeddings(format_2_adata):
    assert not dm.get.variability_df(format_2_adata[::-1], key="points")["note"].any()
    full_axes = dm.pl.densne(format_2_adata, show=False)
    subset_axes = dm.pl.densne(format_2_adata[:30], show=False)
    assert full_axes.get_xlim() == subset_axes.get_xlim()
    dm.pl.lambda_sweep(format_2_adata, return_fig=True).canvas.draw()


@pytest.mark.parametrize("key", ["variability", "conditions", "covariates", "trend", "points"])
def test_format_3_results_open_whole_and_detect_removed_cells(format_3_adata, key):
    table = dm.get.variability_df(format_3_adata[::-1], key=key)
    for name, column in format_3_adata.uns[key]["ratios"].select_dtypes("number").items():
        np.testing.assert_array_equal(table[name], column)
    assert not table["note"].str.contains(STALE_MESSAGE).any()
    assert (dm.get.variability_samples_df(format_3_adata, key=key)["n_cells"] >= 20).all()
    dm.pl.variability(format_3_adata, key=key, return_fig=True).canvas.draw()
    with pytest.warns(UserWarning, match=STALE_MESSAGE):
        dm.get.variability_df(format_3_adata[1:], key=key)


def test_format_3_genes_and_embeddings_can_be_read_and_plotted(format_3_adata):
    gene_table = dm.get.variability_genes_df(format_3_adata)
    assert set(gene_table["gene"]) == set(format_3_adata.var.query("is_used")["symbol"])
    for plot in dm.pl.variability_genes, dm.pl.radii, dm.pl.lambda_sweep:
        plot(format_3_adata, return_fig=True).canvas.draw()
    dm.pl.densmap(format_3_adata, color="local_variability", return_fig=True).canvas.draw()
