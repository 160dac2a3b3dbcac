"""Neighbor graphs from other tools and storage formats. docs/inputs.md lists the same cases."""

from contextlib import nullcontext
from itertools import pairwise

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse
from scipy.spatial.distance import cdist
from sklearn.neighbors import KNeighborsTransformer, kneighbors_graph

import scdensmap as dm
from tests.helpers import (
    assert_radii_agree,
    compute_brute_force_radii,
    compute_correlation,
    compute_expected_radii,
    compute_knn_radii,
    compute_purity,
    get_original_radii,
    make_adata,
    make_mixture_adata,
    make_scanpy_graph_adata,
    simulate_mixture,
    take_snapshot,
)

pytestmark = pytest.mark.slow
POINTS, LABELS = simulate_mixture()

# `sc.pp.neighbors` emits this warning when a cell has more duplicates than neighbors.
ignore_sparse_efficiency_warning = pytest.mark.filterwarnings(
    "ignore::scipy.sparse.SparseEfficiencyWarning"
)


def make_scanpy_mixture_adata():
    return make_mixture_adata(build=make_scanpy_graph_adata)


def embed_and_get_radii(adata, **options):
    """Run densMAP in place, assert that the positions are finite, and return the original radii."""
    dm.tl.densmap(adata, **options)
    assert np.isfinite(adata.obsm["X_densmap"]).all()
    return get_original_radii(adata)


def expect_graph_repair():
    """Return a context that requires the warning about a repeated neighbor search."""
    return pytest.warns(UserWarning, match="lost neighbors")


@pytest.mark.pynndescent
def test_approximate_scanpy_graph_gives_radii_from_stored_distances():
    points, _ = simulate_mixture(8300)
    adata = make_scanpy_graph_adata(points)
    radii = embed_and_get_radii(adata, maxiter=10)
    edges = adata.obsp["connectivities"].tocoo()
    squared_distances = ((points[edges.row] - points[edges.col]) ** 2).sum(axis=1)
    weighted_sums = np.bincount(edges.row, edges.data * squared_distances)
    expected = np.log(weighted_sums / np.bincount(edges.row, edges.data))
    np.testing.assert_allclose(radii, expected, atol=1e-4)
    assert adata.uns["densmap"]["radii"]["measured_by"] == "stored distances"


@pytest.mark.parametrize(
    "options",
    [
        pytest.param({"transformer": "pynndescent"}, marks=pytest.mark.pynndescent),
        {"transformer": KNeighborsTransformer(n_neighbors=12)},
        {"method": "gauss"},
        {"method": "jaccard"},
        {"method": "gauss", "knn": False},
        pytest.param(
            {"distances": cdist(POINTS, POINTS)},
            marks=pytest.mark.filterwarnings("ignore:.*ignored if `distances` is given"),
        ),
        {"metric": "sqeuclidean"},
        {"n_neighbors": 200},
    ],
    ids="-".join,
)
def test_radii_match_brute_force_for_scanpy_neighbor_options(options):
    adata = make_scanpy_graph_adata(POINTS, **options)
    weights = sparse.csr_array(adata.obsp["connectivities"])
    expected = compute_brute_force_radii(POINTS, weights.maximum(weights.T))
    np.testing.assert_allclose(embed_and_get_radii(adata), expected, atol=1e-3)
    assert compute_purity(adata.obsm["X_densmap"], LABELS).mean() > 0.95


@pytest.mark.parametrize(
    ("options", "metric"),
    [
        ({"metric": "cosine"}, "cosine"),
        ({"metric": "correlation"}, "correlation"),
        ({"transformer": KNeighborsTransformer(n_neighbors=15, metric="cosine")}, "cosine"),
    ],
)
def test_angular_metric_radii_equal_euclidean_radii_of_unit_vectors(options, metric):
    vectors = POINTS - POINTS.mean(axis=1, keepdims=True) if metric == "correlation" else POINTS
    unit_vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
    adata = make_scanpy_graph_adata(POINTS, **options)
    radii = embed_and_get_radii(adata)
    expected = compute_brute_force_radii(unit_vectors, adata.obsp["connectivities"])
    np.testing.assert_allclose(radii, expected, atol=1e-3)
    assert_radii_agree(radii, compute_expected_radii(unit_vectors))
    assert adata.uns["densmap"]["radii"]["metric"] == metric


def test_legacy_neighbors_params_of_pbmc68k_resolve_to_30_pcs():
    adata = sc.datasets.pbmc68k_reduced()
    radii = embed_and_get_radii(adata)
    expected = compute_brute_force_radii(adata.obsm["X_pca"][:, :30], adata.obsp["connectivities"])
    np.testing.assert_allclose(radii, expected, atol=1e-4)
    assert adata.uns["densmap"]["radii"]["n_dims"] == 30


def test_neighbors_key_selects_graph():
    adata = make_scanpy_mixture_adata()
    with pytest.warns(FutureWarning, match="key_added is deprecated"):
        sc.pp.neighbors(adata, n_pcs=3, use="obsm.X_pca", key_added="custom")
    expected = compute_brute_force_radii(POINTS[:, :3], adata.obsp["custom_connectivities"])
    radii = embed_and_get_radii(adata, neighbors_key="custom")
    np.testing.assert_allclose(radii, expected, atol=1e-4)
    del adata.uns["neighbors"]
    with pytest.raises(ValueError, match="'custom'"):
        dm.tl.densmap(adata)


def test_use_rep_selects_representation_for_radii():
    adata = make_scanpy_mixture_adata()
    other_points = POINTS[:, :4] * 5
    adata.obsm["other"] = pd.DataFrame(other_points, index=adata.obs_names)
    radii = embed_and_get_radii(adata, use_rep="other")
    np.testing.assert_allclose(radii, compute_expected_radii(other_points), atol=0.01)


@pytest.mark.parametrize("scale", [1e-6, 1e6])
def test_rescaling_points_adds_constant_to_radii(scale):
    radii = embed_and_get_radii(make_scanpy_graph_adata(POINTS))
    rescaled_radii = embed_and_get_radii(make_scanpy_graph_adata(POINTS * np.float32(scale)))
    np.testing.assert_allclose(rescaled_radii - 2 * np.log(scale), radii, atol=0.01)


@pytest.mark.parametrize("metric", ["euclidean", "cosine"])
@pytest.mark.parametrize("has_explicit_zeros", [True, False])
@pytest.mark.parametrize(
    "duplicate_indices", [[7] * 30, list(range(600)), [3]], ids=["30", "all", "1"]
)
@ignore_sparse_efficiency_warning
# A rounded cosine distance between duplicates can be nonzero, and then causes no graph repair.
@pytest.mark.filterwarnings("ignore:.*lost neighbors")
def test_duplicate_cells_do_not_change_radii(duplicate_indices, has_explicit_zeros, metric):
    adata = make_scanpy_graph_adata(np.vstack([POINTS, POINTS[duplicate_indices]]), metric=metric)
    if not has_explicit_zeros:
        adata.obsp["distances"].eliminate_zeros()
    radii = embed_and_get_radii(adata)
    distinct_radii = embed_and_get_radii(make_scanpy_graph_adata(POINTS, metric=metric))
    expected = np.concatenate([distinct_radii, distinct_radii[duplicate_indices]])
    assert_radii_agree(radii, expected, min_correlation=0.99)
    if len(duplicate_indices) < 600:
        embedding_radii = compute_knn_radii(adata.obsm["X_densmap"])
        assert compute_correlation(embedding_radii[:600], distinct_radii) > 0.9


@ignore_sparse_efficiency_warning
def test_duplicate_cells_have_finite_radii_without_representation():
    adata = make_scanpy_graph_adata(np.vstack([POINTS, POINTS[[7] * 30]]))
    del adata.obsm["X_pca"]
    radii = embed_and_get_radii(adata)
    assert np.isfinite(radii).all()
    assert_radii_agree(radii[:600], compute_expected_radii(POINTS))


@pytest.mark.parametrize("fraction", [0.95, 0.5, 0.1])
@pytest.mark.parametrize("options", [{}, {"n_pcs": 4}, {"metric": "manhattan"}], ids=str)
def test_subset_radii_match_rebuilt_graph(fraction, options):
    mask = np.random.default_rng(0).random(600) < fraction
    subset = make_scanpy_graph_adata(POINTS, **options)[mask].copy()
    with expect_graph_repair():
        radii = embed_and_get_radii(subset)
    expected = embed_and_get_radii(make_scanpy_graph_adata(POINTS[mask], **options))
    np.testing.assert_allclose(radii, expected, atol=0.01)
    assert compute_purity(subset.obsm["X_densmap"], LABELS[mask]).mean() > 0.8


def test_subset_radii_are_equal_for_dense_and_sparse_storage():
    subset = make_scanpy_mixture_adata()[::2].copy()
    with expect_graph_repair():
        expected = embed_and_get_radii(subset.copy())
    subset.obsp = {key: matrix.toarray() for key, matrix in subset.obsp.items()}
    with expect_graph_repair():
        radii = embed_and_get_radii(subset)
    np.testing.assert_allclose(radii, expected)


def test_subset_without_representation_is_rejected():
    subset = make_scanpy_mixture_adata()[::2].copy()
    del subset.obsm["X_pca"]
    with pytest.raises(ValueError, match=r"subset.*dm\.pp\.neighbors"):
        dm.tl.densmap(subset)


@pytest.fixture
def isolated_cell_adata():
    """A mixture whose first three cells have no edges."""
    adata = make_scanpy_mixture_adata()
    selector = sparse.diags_array((np.arange(600) >= 3).astype(float))
    for key in "connectivities", "distances":
        adata.obsp[key] = sparse.csr_matrix(selector @ adata.obsp[key] @ selector)
    return adata


def test_isolated_cells_are_reconnected_from_representation(isolated_cell_adata):
    with expect_graph_repair():
        radii = embed_and_get_radii(isolated_cell_adata)
    assert_radii_agree(radii[3:], compute_expected_radii(POINTS)[3:])
    assert not np.isnan(radii[:3]).any()
    assert compute_purity(isolated_cell_adata.obsm["X_densmap"], LABELS)[:3].min() == 1


def test_isolated_cells_have_nan_radii_without_representation(isolated_cell_adata):
    del isolated_cell_adata.obsm["X_pca"]
    radii = embed_and_get_radii(isolated_cell_adata)
    assert_radii_agree(radii[3:], compute_expected_radii(POINTS)[3:])
    assert np.isnan(radii[:3]).all()


def test_concatenated_graphs_require_merged_uns():
    halves = [make_scanpy_graph_adata(POINTS[:300]), make_scanpy_graph_adata(POINTS[300:])]
    with pytest.raises(ValueError, match=r"dm\.pp\.neighbors"):
        dm.tl.densmap(ad.concat(halves, pairwise=True, index_unique="-"))
    concatenated = ad.concat(halves, pairwise=True, index_unique="-", uns_merge="same")
    radii = embed_and_get_radii(concatenated)
    expected = compute_brute_force_radii(POINTS, concatenated.obsp["connectivities"])
    np.testing.assert_allclose(radii, expected, atol=1e-4)


@pytest.mark.parametrize("batch_fractions", [[0.5, 0.5], [0.7, 0.2, 0.1], [0.05] * 20])
def test_bbknn_radii_exclude_batch_shifts(batch_fractions):
    bbknn = pytest.importorskip("bbknn")

    rng = np.random.default_rng(0)
    points, labels = simulate_mixture(1500)
    n_batches = len(batch_fractions)
    batches = rng.choice(n_batches, 1500, p=batch_fractions)
    batch_shifts = rng.standard_normal((n_batches, 10)).astype(np.float32)
    adata = make_adata(points + batch_shifts[batches], batch=batches.astype(str))
    bbknn.bbknn(adata, computation="cKDTree")
    radii = embed_and_get_radii(adata)
    expected = compute_expected_radii(points)
    assert_radii_agree(radii, expected)
    batch_biases = pd.Series(radii - expected).groupby(batches).mean()
    assert (batch_biases.abs() < 0.2).all()
    assert compute_purity(adata.obsm["X_densmap"], labels).mean() > 0.95
    del adata.obs["batch"]
    with pytest.raises(ValueError, match="batch column"):
        dm.tl.densmap(adata)


def test_muon_wnn_graph_uses_radii_from_selected_modality():
    import muon  # Imported locally, because the import compiles umap-learn.

    rna = ad.AnnData(POINTS, var=pd.DataFrame(index=list("abcdefghij")))
    protein = ad.AnnData(POINTS[:, :5] + np.random.default_rng(0).random((600, 5), np.float32))
    for modality in rna, protein:
        sc.pp.neighbors(modality)
    mdata = muon.MuData({"rna": rna, "protein": protein})
    muon.pp.neighbors(mdata)
    with pytest.raises(ValueError, match="rna:X"):
        dm.tl.densmap(mdata)
    radii = embed_and_get_radii(mdata, use_rep="rna:X")
    np.testing.assert_allclose(radii, compute_expected_radii(POINTS), atol=0.01)
    assert compute_purity(mdata.obsm["X_densmap"], LABELS).mean() > 0.95


def test_rapids_singlecell_distance_format_gives_expected_radii():
    # rapids-singlecell requires a GPU, so this test reproduces its format: each row has k entries,
    # of which the first is the cell itself.
    adata = make_scanpy_mixture_adata()
    adata.obsp["distances"] = KNeighborsTransformer(n_neighbors=14).fit_transform(POINTS)
    adata.uns["neighbors"]["params"]["method"] = "rapids"
    radii = embed_and_get_radii(adata)
    np.testing.assert_allclose(radii, compute_expected_radii(POINTS), atol=1e-4)


def test_seurat_snn_similarities_are_not_used_as_distances():
    adata = make_adata(POINTS)
    adjacency = kneighbors_graph(POINTS, 20, include_self=True)
    jaccard_similarities = adjacency @ adjacency.T
    jaccard_similarities.data /= 40 - jaccard_similarities.data
    adata.obsp["distances"] = jaccard_similarities
    adata.uns["neighbors"] = {
        "params": {"method": np.array(["snn"]), "n_neighbors": np.array([20])}
    }
    with pytest.raises(ValueError, match=r"dm\.pp\.neighbors"):
        dm.tl.densmap(adata)

    # Users commonly apply this workaround to make Scanpy accept a Seurat graph.
    adata.obsp["connectivities"] = jaccard_similarities
    adata.uns["neighbors"]["params"]["method"] = "umap"
    with pytest.raises(ValueError, match="similarities"):
        dm.tl.densmap(adata)
    assert_radii_agree(embed_and_get_radii(adata, use_rep="X_pca"), compute_expected_radii(POINTS))


@pytest.mark.parametrize("storage", ["view", "backed", "dask", "lazy zarr"])
def test_x_is_not_read_when_graph_uses_pca(storage, tmp_path, monkeypatch):
    import dask.array as da
    import h5py
    import zarr

    def raise_on_read(*args, **kwargs):
        raise AssertionError("`adata.X` was read.")

    in_memory = make_scanpy_mixture_adata()
    adata = ad.AnnData(
        np.ones((600, 80), np.float32),
        obs=in_memory.obs,
        uns=in_memory.uns,
        obsm=in_memory.obsm,
        obsp=in_memory.obsp,
    )
    if storage == "view":
        adata = adata[:, :60]
    elif storage == "backed":
        adata.write_h5ad(tmp_path / "cells.h5ad")
        adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
        monkeypatch.setattr(h5py.Dataset, "__getitem__", raise_on_read)
        monkeypatch.setattr(h5py.Dataset, "__array__", raise_on_read)
    elif storage == "dask":
        adata.X = da.ones((600, 80)).map_blocks(raise_on_read, meta=np.empty((0, 0)))
    else:
        adata.write_zarr(tmp_path / "cells.zarr")
        store = zarr.open(tmp_path / "cells.zarr", mode="r")
        read_lazy = ad.experimental.read_elem_lazy
        adata.X = read_lazy(store["X"]).map_blocks(raise_on_read, meta=np.empty((0, 0)))
        adata.obsm["X_pca"] = read_lazy(store["obsm/X_pca"])
        adata.obsp = {key: read_lazy(store[f"obsp/{key}"]) for key in in_memory.obsp}
    np.testing.assert_array_equal(embed_and_get_radii(adata), embed_and_get_radii(in_memory))
    np.testing.assert_array_equal(adata.obsm["X_densmap"], in_memory.obsm["X_densmap"])


@pytest.mark.parametrize("convert_matrix", [np.array, sparse.csr_matrix])
def test_backed_x_is_read_when_it_is_the_representation(convert_matrix, tmp_path):
    adata = ad.AnnData(convert_matrix(POINTS))
    sc.pp.neighbors(adata)
    adata[::2].copy().write_h5ad(tmp_path / "cells.h5ad")
    with expect_graph_repair():
        radii = embed_and_get_radii(ad.read_h5ad(tmp_path / "cells.h5ad", backed="r"))
    np.testing.assert_allclose(radii, compute_expected_radii(POINTS[::2]), atol=0.01)


def reverse_row_entries(matrix):
    order = np.concatenate(
        [np.arange(start, stop)[::-1] for start, stop in pairwise(matrix.indptr)]
    )
    return sparse.csr_matrix((matrix.data[order], matrix.indices[order], matrix.indptr))


def convert_to_64_bit(matrix):
    converted = sparse.csr_array(matrix, dtype=np.float64)
    converted.indices = converted.indices.astype(np.int64)
    converted.indptr = converted.indptr.astype(np.int64)
    return converted


def make_read_only(matrix):
    for array in matrix.data, matrix.indices, matrix.indptr:
        array.flags.writeable = False
    return matrix


@pytest.mark.parametrize(
    "convert_matrix", [reverse_row_entries, convert_to_64_bit, sparse.csc_matrix, make_read_only]
)
def test_sparse_storage_variant_gives_same_result_without_modifying_input(convert_matrix):
    baseline = make_scanpy_mixture_adata()
    expected_radii = embed_and_get_radii(baseline)
    adata = make_scanpy_mixture_adata()
    adata.obsp = {key: convert_matrix(matrix) for key, matrix in adata.obsp.items()}
    snapshot = take_snapshot(adata)
    np.testing.assert_allclose(embed_and_get_radii(adata), expected_radii, atol=1e-12)
    np.testing.assert_array_equal(adata.obsm.pop("X_densmap"), baseline.obsm["X_densmap"])
    assert take_snapshot(adata).array_bytes == snapshot.array_bytes


def test_radii_are_equal_for_dense_and_sparse_storage():
    adata = make_scanpy_mixture_adata()
    adata.obsp = {key: matrix.toarray() for key, matrix in adata.obsp.items()}
    expected = embed_and_get_radii(make_scanpy_mixture_adata())
    np.testing.assert_allclose(embed_and_get_radii(adata), expected, atol=1e-6)


@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_duplicates_with_pca_rounding_error_do_not_change_radii(method):
    cell_indices = np.concatenate([np.arange(700), [5] * 30])
    adata = ad.AnnData(sc.datasets.pbmc68k_reduced().X[cell_indices])
    sc.pp.pca(adata, n_comps=20)
    adata.obsm["X_pca"][700:] *= 1 + 2e-7 * np.random.default_rng(0).standard_normal((30, 20))
    deduplicated = make_scanpy_graph_adata(adata.obsm["X_pca"][:700])
    sc.pp.neighbors(adata)
    run_tool = getattr(dm.tl, method)
    # Only densMAP reads the stored graph.
    with expect_graph_repair() if method == "densmap" else nullcontext():
        run_tool(adata, maxiter=5)
    run_tool(deduplicated, maxiter=5)
    expected = get_original_radii(deduplicated, method)[cell_indices]
    np.testing.assert_allclose(get_original_radii(adata, method), expected, atol=0.01)


def test_use_rep_recomputes_neighbors_in_replaced_representation():
    adata = make_scanpy_mixture_adata()
    new_points, _ = simulate_mixture(seed=1)
    adata.obsm["X_pca"] = new_points
    radii = embed_and_get_radii(adata, use_rep="X_pca")
    np.testing.assert_allclose(radii, compute_expected_radii(new_points), atol=0.01)


def test_transformer_metric_is_detected_when_representation_is_x():
    adata = ad.AnnData(POINTS)
    sc.pp.neighbors(adata, transformer=KNeighborsTransformer(n_neighbors=15, metric="cosine"))
    expected = embed_and_get_radii(make_scanpy_graph_adata(POINTS, metric="cosine"))
    assert_radii_agree(embed_and_get_radii(adata), expected)


def test_view_of_backed_file_requires_copy(tmp_path):
    adata = ad.AnnData(POINTS)
    sc.pp.neighbors(adata)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    view = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")[:300]
    with pytest.raises(ValueError, match="to_memory"):
        dm.tl.densmap(view)
    with expect_graph_repair():
        result = dm.tl.densmap(view, copy=True)
    assert result.obsm["X_densmap"].shape == (300, 2)


@pytest.mark.parametrize(
    ("slots", "expected"),
    [
        ({"X": POINTS, "obsm": {"latent": POINTS}}, "one of ['X', 'latent']."),
        ({"obsm": {"latent": POINTS}}, "one of ['latent']."),
        ({}, "a key of `obsm`, which is currently empty."),
    ],
)
def test_missing_representation_error_lists_only_existing_slots(slots, expected):
    obs = pd.DataFrame(index=np.arange(len(POINTS)).astype(str))
    with pytest.raises(ValueError, match="'absent' is missing") as error:
        dm.pp.neighbors(ad.AnnData(obs=obs, **slots), use_rep="absent")
    assert str(error.value).endswith(expected)
