"""The graph that `pp.neighbors` stores."""

import signal
import subprocess
import sys

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from scipy.optimize import brentq
from scipy.spatial.distance import cdist
from sklearn.metrics import adjusted_rand_score

import scdensmap as dm
from scdensmap._backend.cpu import CpuBackend
from scdensmap._io import reporting
from scdensmap._neighbors import symmetrization
from scdensmap._neighbors.affinities import FuzzyAffinity
from scdensmap._neighbors.search import inverted_file
from scdensmap._neighbors.search.results import Neighbors
from tests.helpers import (
    compute_purity,
    make_adata,
    make_graph_adata,
    make_scanpy_graph_adata,
    simulate_mixture,
    take_snapshot,
)


def compute_expected_umap_weights(distances, k):
    """Evaluate the formula of McInnes, Healy and Melville for one cell at a time."""

    def compute_residual(bandwidth, shifted_distances):
        return np.exp(-shifted_distances / bandwidth).sum() - np.log2(k)

    directed_weights = np.zeros(distances.shape)
    for cell, row in enumerate(distances):
        neighbors = np.argsort(row)[1:k]
        shifted_distances = row[neighbors] - row[neighbors[0]]
        bandwidth = brentq(compute_residual, 1e-9, 1e4, (shifted_distances,))
        min_bandwidth = 1e-3 * row[neighbors].sum() / k
        exponents = shifted_distances / max(bandwidth, min_bandwidth)
        directed_weights[cell, neighbors] = np.exp(-exponents)
    return directed_weights + directed_weights.T - directed_weights * directed_weights.T


@pytest.mark.parametrize(
    "metric", ["euclidean", "sqeuclidean", "cosine", "correlation", "cityblock", "canberra"]
)
def test_graph_matches_umap_formula(metric):
    points, _ = simulate_mixture(400)
    adata = make_graph_adata(points, metric=metric)
    all_distances = cdist(points, points, metric)
    stored_distances = adata.obsp["distances"].data.reshape(400, 14)
    np.testing.assert_allclose(stored_distances, np.sort(all_distances)[:, 1:15], rtol=1e-4)
    weights = adata.obsp["connectivities"].toarray()
    np.testing.assert_allclose(weights, compute_expected_umap_weights(all_distances, 15), atol=1e-4)
    dm.tl.densmap(adata, maxiter=5)
    assert adata.uns["densmap"]["radii"]["measured_by"] == "stored distances"


@pytest.mark.slow
@pytest.mark.parametrize("options", [{}, {"metric": "cosine"}, {"n_neighbors": 40, "n_pcs": 5}])
def test_graph_matches_scanpy(options):
    points = simulate_mixture()[0].astype(float)
    actual = make_graph_adata(points, **options)
    expected = make_scanpy_graph_adata(points, **options)
    for key in "distances", "connectivities":
        assert type(actual.obsp[key]) is type(expected.obsp[key])
        assert abs(actual.obsp[key] - expected.obsp[key]).max() < 1e-4


@pytest.mark.slow
def test_weights_match_umap_learn_with_duplicates_and_distant_cell():
    from umap.umap_ import fuzzy_simplicial_set

    points, _ = simulate_mixture(300)
    distant_cell = 50
    points[:40] = points[0]
    points[40:46] = points[40]
    points[distant_cell] = 1e4
    adata = make_graph_adata(points)
    graph = adata.obsp["distances"]
    # umap-learn expects each cell to be its own first neighbor.
    indices = np.column_stack([np.arange(300), graph.indices.reshape(300, 14)])
    distances = np.pad(graph.data.reshape(300, 14), [(0, 0), (1, 0)])
    expected = fuzzy_simplicial_set(points, 15, None, None, {}, indices, distances)[0]
    errors = abs(adata.obsp["connectivities"] - expected).toarray()
    # The distant cell has a looser bound, because its distances differ only in their last digits.
    other_cells = np.delete(np.arange(300), distant_cell)
    assert errors[np.ix_(other_cells, other_cells)].max() < 1e-4
    assert errors.max() < 1e-3


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_scanpy_tools_accept_graph(tmp_path):
    def run_scanpy_pipeline(compute_neighbors):
        rng = np.random.default_rng(0)
        trajectory = np.outer(np.linspace(0, 5, 500), rng.normal(size=60))
        adata = ad.AnnData(trajectory + rng.normal(size=(500, 60)))
        sc.pp.pca(adata, n_comps=10)
        compute_neighbors(adata)
        adata.write_h5ad(tmp_path / "graph.h5ad")
        adata = ad.read_h5ad(tmp_path / "graph.h5ad")
        adata.uns["iroot"] = 0
        sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
        sc.tl.paga(adata)
        sc.tl.diffmap(adata)
        sc.tl.dpt(adata)
        return adata

    actual = run_scanpy_pipeline(dm.pp.neighbors)
    expected = run_scanpy_pipeline(sc.pp.neighbors)
    np.testing.assert_allclose(
        actual.obs["dpt_pseudotime"], expected.obs["dpt_pseudotime"], atol=1e-3
    )
    assert adjusted_rand_score(actual.obs["leiden"], expected.obs["leiden"]) > 0.9
    assert actual.uns["paga"]["connectivities"].nnz
    sc.tl.umap(actual, maxiter=50)
    assert compute_purity(actual.obsm["X_umap"], actual.obs["leiden"]).mean() > 0.8


@pytest.mark.parametrize("key", ["from_graph", "from_search"])
def test_zero_vector_is_orthogonal_to_all_cells_under_cosine(key):
    points, _ = simulate_mixture(200)
    points[0] = 0
    adata = make_graph_adata(points, metric="cosine")
    dm.tl.densmap(adata, maxiter=1, key_added="from_graph")
    dm.tl.densne(adata, metric="cosine", maxiter=1, key_added="from_search")
    assert adata.obs[f"{key}_radius_original"].iloc[0] == pytest.approx(np.log(2), abs=1e-4)


def test_zero_vector_is_not_a_neighbor_under_cosine():
    points = np.random.default_rng(0).standard_normal((300, 200))
    points[0] = 0
    distances = make_graph_adata(points, metric="cosine").obsp["distances"]
    assert 0 not in distances.indices
    np.testing.assert_allclose(distances[0].data, 1, rtol=1e-5)


def test_graph_is_independent_of_thread_count():
    points = simulate_mixture(20_000)[0].round(1)
    serial = make_graph_adata(points, n_jobs=1)
    parallel = make_graph_adata(points, n_jobs=3)
    assert take_snapshot(serial) == take_snapshot(parallel)


@pytest.mark.parametrize("n_dropped_entries", [0, 1000], ids=["equal_rows", "unequal_rows"])
def test_symmetrization_matches_dense_formula_across_chunks(n_dropped_entries, monkeypatch):
    monkeypatch.setattr(symmetrization, "_ENTRIES_PER_CHUNK", 500)
    rng = np.random.default_rng(0)
    indices = rng.random((700, 700)).argsort(axis=1)[:, :90].astype(np.int32)
    weights = rng.random(indices.shape, np.float32)
    weights.flat[rng.choice(weights.size, n_dropped_entries)] = 0
    directed = Neighbors(indices, weights).to_matrix(weights)
    directed.eliminate_zeros()
    dense = directed.toarray()
    with CpuBackend(3) as cpu:
        union = FuzzyAffinity.symmetrize_weights(directed, cpu)
    assert union.has_canonical_format
    assert (union != union.T).nnz == 0
    np.testing.assert_allclose(union.toarray(), dense + dense.T - dense * dense.T, rtol=1e-6)
    np.testing.assert_array_equal(directed.toarray(), dense)


def test_inverted_file_metrics_import_neither_umap_nor_pynndescent():
    script = """
import sys, anndata, numpy, scdensmap as dm
adata = anndata.AnnData(numpy.random.default_rng(0).random((9000, 5)))
for metric in "euclidean", "cosine", "correlation":
    dm.pp.neighbors(adata, metric=metric)
sys.exit("umap" in sys.modules or "pynndescent" in sys.modules)
"""
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize(("n_vars", "expected"), [(30, "X"), (60, "X_pca")])
def test_default_representation_matches_scanpy(n_vars, expected):
    points, _ = simulate_mixture(200, n_vars)
    adata = ad.AnnData(points, obsm={"X_pca": points[:, :3]})
    dm.pp.neighbors(adata)
    dm.tl.densmap(adata, maxiter=5)
    assert adata.uns["densmap"]["radii"]["use_rep"] == expected


def test_search_excludes_duplicates_beyond_neighborhood_size(monkeypatch):
    points, _ = simulate_mixture(1000)
    points[200:900] = points[200]
    index_sizes = []
    build_index = inverted_file.build_index

    def record_index_size(indexed_points, *arguments):
        index_sizes.append(len(indexed_points))
        return build_index(indexed_points, *arguments)

    monkeypatch.setattr(inverted_file, "build_index", record_index_size)
    graph = make_graph_adata(points).obsp["distances"]
    assert max(index_sizes) == 300 + 15  # The unique points, and one neighborhood of duplicates.
    all_distances = cdist(points, points)
    indices = graph.indices.reshape(1000, 14)
    np.testing.assert_allclose(graph.data, np.sort(all_distances)[:, 1:15].ravel(), rtol=1e-4)
    distances_at_indices = np.take_along_axis(all_distances, indices, axis=1)
    np.testing.assert_allclose(graph.data, distances_at_indices.ravel(), rtol=1e-4)
    assert (indices != np.arange(1000)[:, None]).all()


def test_neighbors_honors_key_added_and_copy_and_lowers_neighbor_count():
    adata = make_adata(simulate_mixture(10)[0])
    with pytest.warns(UserWarning, match="lowered to 6"):
        result = dm.pp.neighbors(adata, key_added="custom", copy=True)
    assert not adata.obsp
    assert set(result.obsp) == {"custom_distances", "custom_connectivities"}
    assert (np.diff(result.obsp["custom_distances"].indptr) == 5).all()
    dm.tl.densmap(result, neighbors_key="custom", maxiter=5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"n_neighbors": 1}, "`n_neighbors`"),
        ({"metric": "unknown_metric"}, "`metric`"),
        ({"n_pcs": 11}, "11 or more"),
        ({"use_rep": "X_scvi"}, "X_scvi"),
        ({"use_rep": "X_missing_values"}, "NaN"),
        ({"key_added": "notes"}, r"uns\['notes'\]"),
    ],
)
def test_invalid_option_raises_and_leaves_adata_unchanged(options, message):
    adata = make_graph_adata(simulate_mixture(100)[0])
    adata.uns["notes"] = "user data"
    adata.obsm["X_missing_values"] = np.full((100, 2), np.nan)
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=message):
        dm.pp.neighbors(adata, **options)
    assert take_snapshot(adata) == snapshot


def test_progress_updates_sum_to_cell_count(monkeypatch):
    adata = make_adata(simulate_mixture(20_000)[0])
    increments = []
    monkeypatch.setattr(reporting._ProgressBar, "update", lambda _, n: increments.append(n))
    dm.pp.neighbors(adata)
    assert sum(increments) == adata.n_obs
    assert 5 * max(increments) < adata.n_obs


@pytest.mark.usefixtures("default_sigint_handler")
def test_keyboard_interrupt_leaves_adata_unchanged(monkeypatch):
    adata = make_adata(simulate_mixture(20_000)[0])

    def send_sigint(*_):
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(reporting._ProgressBar, "update", send_sigint)
    with pytest.raises(KeyboardInterrupt):
        dm.pp.neighbors(adata, n_jobs=2)
    assert not adata.obsp
