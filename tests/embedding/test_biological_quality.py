"""`tl.embedding_quality` of an embedding with `radius="biological"`."""

import anndata as ad
import numpy as np
import pytest

import scdensmap as dm
from scdensmap._embedding.quality import choose_lambda
from tests.biological_maps import EQUAL_SPREADS, make_biological_map, make_count_adata
from tests.helpers import compute_correlation, compute_knn_radii


def test_density_is_scored_against_local_variability(tmp_path):
    adata = make_biological_map()
    scores = dm.tl.embedding_quality(adata, "densmap")
    target_radii = 2 * np.log(adata.obs["local_variability"].to_numpy())
    embedding_radii = compute_knn_radii(adata.obsm["X_densmap"])
    r = compute_correlation(target_radii, embedding_radii)
    assert scores["density"] == pytest.approx(r**2, abs=1e-3)
    assert scores.dtype == float
    with ad.settings.override(allow_write_nullable_strings=True):
        adata.write_h5ad(tmp_path / "cells.h5ad")
    stored = ad.read_h5ad(tmp_path / "cells.h5ad").uns["embedding_quality"]["densmap"]
    assert stored["radius"] == "biological"


def test_graph_map_records_its_radius():
    adata = dm.tl.densmap(make_count_adata(), maxiter=50, copy=True)
    assert "spacing_error" not in dm.tl.embedding_quality(adata, "densmap")
    assert adata.uns["embedding_quality"]["densmap"]["radius"] == "graph"


def test_spacing_error_detects_a_distorted_map_of_equal_spreads():
    adata = make_biological_map(EQUAL_SPREADS)
    error = dm.tl.embedding_quality(adata, "densmap")["spacing_error"]
    positions = adata.obsm["X_densmap"]
    in_group = (adata.obs["group"] == "a").to_numpy()
    center = positions[in_group].mean(axis=0)
    positions[in_group] = center + (positions[in_group] - center) / 2
    assert error < 1.2 < 1.3 < dm.tl.embedding_quality(adata, "densmap")["spacing_error"]


def test_widths_are_scored_against_dispersions():
    adata = make_biological_map()
    dm.tl.embedding_quality(adata, "densmap", groupby="group")
    sizes = adata.uns["embedding_quality"]["densmap"]["sizes"]
    np.testing.assert_allclose(sizes["true_spread"], [0.4, 0.6, 0.4], rtol=0.12)


def test_widths_are_scored_after_counts_move_to_a_layer():
    adata = make_biological_map()
    expected = dm.tl.embedding_quality(adata, "densmap", groupby="group")
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.toarray() - 1
    assert dm.tl.embedding_quality(adata, "densmap", groupby="group").equals(expected)
    del adata.layers["counts"]
    with pytest.raises(ValueError, match=r"`groupby` compares dispersions.*UMI counts"):
        dm.tl.embedding_quality(adata, "densmap", groupby="group")


def test_lambda_without_spacing_error_is_not_chosen():
    scores = {
        "dens_lambda": np.array([1.0, 2.0, 4.0]),
        "recall": np.ones(3),
        "spacing_error": np.array([np.nan, 1.1, 1.2]),
    }
    assert choose_lambda(scores) == 1


def test_tiny_distant_cluster_hardly_changes_spacing_error():
    adata = make_biological_map(EQUAL_SPREADS)
    error = dm.tl.embedding_quality(adata, "densmap")["spacing_error"]
    adata.obsm["X_densmap"][:5] += 1000
    assert dm.tl.embedding_quality(adata, "densmap")["spacing_error"] < error + 0.03
