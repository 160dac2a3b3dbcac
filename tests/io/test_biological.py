"""What `radius="biological"` reads and stores, and when it reuses the local variability."""

import anndata as ad
import numpy as np
import pytest

import scdensmap as dm
from scdensmap._tools import _biological
from tests.biological_maps import make_biological_map, make_count_adata
from tests.helpers import get_original_radii, log_normalize, make_mixture_adata, take_snapshot
from tests.simulators.counts import thin_counts


@pytest.fixture
def estimator_calls(monkeypatch):
    """The arguments of each call that an embedding makes to the estimator."""
    calls = []
    run_local_estimate = _biological.run_local_estimate

    def record_call(*arguments):
        calls.append(arguments)
        return run_local_estimate(*arguments)

    monkeypatch.setattr(_biological, "run_local_estimate", record_call)
    return calls


def embed_briefly(adata, method="densmap", **options):
    return getattr(dm.tl, method)(adata, radius="biological", maxiter=5, **options)


def assert_raises_without_writing(adata, pattern, method="densmap", **options):
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=pattern):
        embed_briefly(adata, method, **options)
    assert take_snapshot(adata) == snapshot


@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_stored_results_match_separate_tools(method):
    adata = make_count_adata()
    snapshot = take_snapshot(adata)
    actual = embed_briefly(adata, method, copy=True)
    assert take_snapshot(adata) == snapshot
    dm.tl.local_variability(adata)
    getattr(dm.tl, method)(adata, maxiter=5)
    assert actual.uns["local_variability"] == adata.uns["local_variability"]
    assert actual.obs["local_variability"].equals(adata.obs["local_variability"])
    radii = get_original_radii(actual, method)
    np.testing.assert_allclose(radii, 2 * np.log(adata.obs["local_variability"]), rtol=1e-5)
    assert actual.uns[method]["colour_scale"][1] == pytest.approx(np.median(radii))
    graph_radii = actual.obs[f"{method}_radius_graph"]
    np.testing.assert_array_equal(graph_radii, get_original_radii(adata, method))
    assert actual.uns[method]["params"]["radius"] == "biological"
    assert adata.uns[method]["params"]["radius"] == "graph"


def test_graph_map_deletes_graph_radius_column():
    adata = make_biological_map()
    dm.tl.lambda_sweep(adata, [2], radius="biological", maxiter=5)
    assert {"densmap_radius_graph", "lambda_sweep_radius_graph"} < set(adata.obs)
    dm.tl.densmap(adata, maxiter=5)
    dm.tl.lambda_sweep(adata, [2], maxiter=5)
    assert not adata.obs.columns.str.endswith("_radius_graph").any()


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_stored_spread_is_reused_after_normalizing_and_writing(
    estimator_calls, tmp_path, file_format
):
    adata = make_count_adata()
    expected = embed_briefly(adata, copy=True).obsm["X_densmap"]
    dm.tl.local_variability(adata)
    path = tmp_path / f"cells.{file_format}"
    getattr(log_normalize(adata), f"write_{file_format}")(path)
    adata = getattr(ad, f"read_{file_format}")(path)
    estimator_calls.clear()
    embed_briefly(adata)
    embed_briefly(adata, "densne")
    embed_briefly(adata, "densne", neighbors_key="neighbors")
    assert not estimator_calls
    np.testing.assert_array_equal(adata.obsm["X_densmap"], expected)


def replace_graph(adata):
    dm.pp.neighbors(adata, n_neighbors=20)


def replace_counts(adata):
    adata.X = thin_counts(adata.X, 0.9, np.random.default_rng(0))


def replace_batches(adata):
    adata.obs["half"] = np.where(np.arange(adata.n_obs) % 4 < 2, "odd", "even")


def replace_values(adata):
    adata.obs["local_variability"] *= 2


def delete_values(adata):
    del adata.obs["local_variability"]


def delete_checksums(adata):
    del adata.uns["local_variability"]["checksums"]


@pytest.mark.parametrize(
    "modify",
    [
        replace_graph,
        replace_counts,
        replace_batches,
        replace_values,
        delete_values,
        delete_checksums,
    ],
)
def test_stale_spread_is_recomputed_with_stored_options(estimator_calls, modify):
    adata = make_count_adata()
    dm.tl.local_variability(adata, batch_key="half")
    modify(adata)
    embed_briefly(adata)
    assert len(estimator_calls) == 1
    expected = dm.tl.local_variability(adata, batch_key="half", copy=True)
    assert adata.obs["local_variability"].equals(expected.obs["local_variability"])
    assert adata.uns["local_variability"] == expected.uns["local_variability"]


def test_detected_counts_layer_is_detected_again():
    adata = make_biological_map()
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.toarray() - 1
    embed_briefly(adata)
    expected = get_original_radii(make_biological_map())
    np.testing.assert_array_equal(get_original_radii(adata), expected)


def test_densne_needs_no_stored_graph():
    adata = make_count_adata()
    del adata.uns["neighbors"], adata.obsp
    embed_briefly(adata, "densne")
    medians = adata.obs.groupby("group")["local_variability"].median()
    np.testing.assert_allclose(medians, [0.4, 0.6, 0.4], rtol=0.15)


@pytest.mark.parametrize("has_earlier_result", [False, True])
def test_corrected_graph_needs_local_variability_with_batches(has_earlier_result):
    adata = make_biological_map() if has_earlier_result else make_count_adata()
    adata.obsm["X_harmony"] = adata.obsm["X_pca"] + 1  # no longer a PCA
    dm.pp.neighbors(adata, use_rep="X_harmony")
    assert_raises_without_writing(adata, r"'X_harmony'.*local_variability\(adata, batch_key=")
    dm.tl.local_variability(adata, batch_key="half")
    embed_briefly(adata, scale_by="group")
    del adata.obs["half"]
    assert_raises_without_writing(adata, r"obs\['half'\].*missing")


def test_counts_layer_does_not_rule_out_batches():
    adata = make_count_adata()
    dm.tl.local_variability(adata, counts_layer="X")
    adata.obsm["X_harmony"] = adata.obsm["X_pca"] + 1  # no longer a PCA
    dm.pp.neighbors(adata, use_rep="X_harmony")
    assert_raises_without_writing(adata, "not corrected for batches")
    dm.pp.neighbors(adata, use_rep="X_pca")
    embed_briefly(adata)


def test_missing_counts_layer_error_names_the_tool_that_sets_it():
    adata = make_count_adata()
    adata.layers["umis"] = adata.X
    dm.tl.local_variability(adata, counts_layer="umis")
    del adata.layers["umis"]
    assert_raises_without_writing(adata, "'umis'.*dm.tl.local_variability")


def test_densne_on_corrected_representation_needs_batches():
    adata = make_count_adata()
    adata.obsm["X_harmony"] = adata.obsm["X_pca"] + 1  # no longer a PCA
    del adata.uns["neighbors"], adata.obsp
    assert_raises_without_writing(adata, "pp.neighbors.*batch_key", "densne", use_rep="X_harmony")
    adata.obsm["X_pca_10"] = adata.obsm["X_pca"][:, :10]
    embed_briefly(adata, "densne", use_rep="X_pca_10")


@pytest.mark.parametrize(
    ("options", "pattern"),
    [
        ({"objective": "published"}, "correlation.*Omit"),
        ({"key_added": "local_variability"}, "another `key_added`"),
        ({"scale_by": "missing"}, "scale_by"),
        ({"scale_by": "constant"}, "two or more"),
    ],
)
def test_invalid_option_raises_without_writing(options, pattern):
    adata = make_count_adata()
    adata.obs["constant"] = "a"
    assert_raises_without_writing(adata, pattern, **options)


def test_sweep_does_not_overwrite_local_variability():
    adata = make_count_adata()
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match="another `key_added`"):
        dm.tl.lambda_sweep(adata, [2], radius="biological", key_added="local_variability")
    assert take_snapshot(adata) == snapshot


def test_unknown_radius_raises():
    with pytest.raises(ValueError, match=r"`radius` must be one of \['graph', 'biological'\]"):
        dm.tl.densmap(make_count_adata(), radius="counts")


def test_missing_counts_raise_without_writing():
    assert_raises_without_writing(make_mixture_adata(), "UMI counts")


def test_unrelated_uns_entry_is_not_overwritten():
    adata = make_count_adata()
    adata.uns["local_variability"] = "notes"
    assert_raises_without_writing(adata, "Rename or delete")


def test_variance_shift_warns():
    with pytest.warns(UserWarning, match="`dens_var_shift` has no effect"):
        embed_briefly(make_count_adata(), dens_var_shift=0.5)


def test_embedding_quality_scores_biological_sweep_against_local_variability():
    adata = make_count_adata()
    table = dm.tl.lambda_sweep(adata, [2], radius="biological", maxiter=20)
    scores = dm.tl.embedding_quality(adata, "lambda_sweep_0", groupby="group")
    assert adata.uns["embedding_quality"]["lambda_sweep_0"]["radius"] == "biological"
    assert scores["density"] == pytest.approx(table["density"].item())
