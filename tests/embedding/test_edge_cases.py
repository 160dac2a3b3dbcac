"""Embeddings of degenerate, extreme and corrupt inputs."""

import tracemalloc
from contextlib import nullcontext

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse
from scipy.spatial.distance import cdist

import scdensmap as dm
from scdensmap._io import matrices, validation
from tests.helpers import (
    compute_purity,
    get_original_radii,
    make_adata,
    make_graph_adata,
    make_mixture_adata,
    simulate_mixture,
    take_snapshot,
)

parametrize_method = pytest.mark.parametrize("method", ["densmap", "densne"])


def embed_and_check_finite(adata, method="densmap", **options):
    """Embed `adata` in place, assert that the results are finite, and return the positions."""
    getattr(dm.tl, method)(adata, **options)
    positions = adata.obsm[f"X_{method}"]
    assert np.isfinite(positions).all()
    assert np.isfinite(adata.obs[f"{method}_radius_embedding"]).all()
    return positions


def make_graph_only_adata(weights, distances):
    """Return an AnnData with a neighbor graph and no representation."""
    adata = make_adata(np.zeros((weights.shape[0], 1)))
    del adata.obsm["X_pca"]
    adata.obsp = {"connectivities": weights, "distances": distances}
    adata.uns["neighbors"] = {}
    return adata


@pytest.mark.parametrize(("method", "warning"), [("densmap", None), ("densne", "was lowered")])
@pytest.mark.parametrize("n_cells", [3, 10, 16, 17])
def test_tiny_input_has_distinct_positions(method, warning, n_cells):
    points, _ = simulate_mixture(n_cells)
    adata = make_graph_adata(points, n_neighbors=min(n_cells, 5))
    with pytest.warns(UserWarning, match=warning) if warning else nullcontext():
        positions = embed_and_check_finite(adata, method)
    assert len(np.unique(positions, axis=0)) == n_cells


def test_two_cell_input_is_rejected():
    with pytest.raises(ValueError, match="from 3"):
        dm.tl.densne(make_adata(np.eye(2)))


@pytest.mark.parametrize(
    ("method", "warning"), [("densmap", "lost neighbors"), ("densne", "was lowered")]
)
def test_identical_cells_have_nan_radii(method, warning):
    adata = make_graph_adata(np.ones((50, 4), np.float32))
    with pytest.warns(UserWarning, match=warning):
        embed_and_check_finite(adata, method)
    assert np.isnan(get_original_radii(adata, method)).all()


@parametrize_method
def test_circle_with_equal_radii_keeps_adjacent_cells_close(method):
    angles = np.linspace(0, 2 * np.pi, 300, endpoint=False)
    adata = make_graph_adata(np.column_stack([np.cos(angles), np.sin(angles)]))
    positions = embed_and_check_finite(adata, method)
    assert np.ptp(get_original_radii(adata, method)) < 0.05
    adjacent_distances = np.linalg.norm(positions - np.roll(positions, 1, axis=0), axis=1)
    assert np.median(adjacent_distances) < 0.1 * positions.std()


@pytest.mark.parametrize(("method", "options"), [("densmap", {}), ("densne", {"perplexity": 3})])
def test_hundreds_of_components_stay_separated(method, options):
    rng = np.random.default_rng(0)
    labels = np.repeat(np.arange(300), 12)
    centers = 50 * rng.standard_normal((300, 10))
    points = centers[labels] + rng.standard_normal((3600, 10))
    positions = embed_and_check_finite(make_graph_adata(points, n_neighbors=8), method, **options)
    assert compute_purity(positions, labels).mean() > 0.8


def test_hub_cell_has_bounded_padding_memory():
    def measure_peak_bytes(adata):
        tracemalloc.start()
        positions = embed_and_check_finite(adata, maxiter=100)
        _, peak_bytes = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert compute_purity(positions, adata.obs["type"]).mean() > 0.9
        return peak_bytes

    adata = make_mixture_adata(4000)
    measure_peak_bytes(adata)  # The first run includes compilation.
    baseline_bytes = measure_peak_bytes(adata)
    weights = adata.obsp["connectivities"].tolil()
    weights[0, 1:] = weights[1:, 0] = 0.1
    adata.obsp["connectivities"] = weights.tocsr()
    assert measure_peak_bytes(adata) < 2 * baseline_bytes


@pytest.mark.parametrize("n_neighbors", [2, 200])
def test_extreme_n_neighbors_preserves_clusters(n_neighbors):
    points, labels = simulate_mixture()
    positions = embed_and_check_finite(make_graph_adata(points, n_neighbors=n_neighbors))
    assert compute_purity(positions, labels).mean() > 0.9


@parametrize_method
@pytest.mark.parametrize("objective", ["default", "published"])
def test_extreme_dens_lambda_gives_bounded_positions(method, objective):
    adata = make_mixture_adata()
    positions = embed_and_check_finite(adata, method, dens_lambda=1000, objective=objective)
    assert np.ptp(positions) < 1000


@pytest.mark.parametrize("key", ["connectivities", "distances"])
@pytest.mark.parametrize(
    ("attribute", "value", "message"),
    [
        ("data", np.nan, "NaN"),
        ("data", np.inf, "infinite"),
        ("data", -1, "negative"),
        ("indices", 600, "not a valid sparse"),
        ("indices", -1, "not a valid sparse"),
        ("indptr", 10**6, "not a valid sparse"),
    ],
)
@pytest.mark.parametrize("matrix_class", [sparse.csr_matrix, sparse.csc_matrix])
def test_corrupt_sparse_matrix_is_rejected(key, attribute, value, message, matrix_class):
    adata = make_mixture_adata()
    adata.obsp[key] = matrix_class(adata.obsp[key])
    getattr(adata.obsp[key], attribute)[5] = value
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=f"{key}.*{message}"):
        dm.tl.densmap(adata)
    assert take_snapshot(adata) == snapshot


def test_non_square_connectivities_are_rejected():
    adata = make_mixture_adata()
    adata.obsp["connectivities"].resize(600, 700)
    with pytest.raises(ValueError, match="shape"):
        dm.tl.densmap(adata)


@pytest.mark.parametrize(
    ("module", "limit_name", "message"),
    [
        (validation, "MAX_CELLS", "100 cells"),
        (matrices, "MAX_ENTRIES", "n_neighbors"),
        (matrices, "MAX_DENSE_CELLS", "sparse graph"),
    ],
)
def test_input_above_size_limit_is_rejected(monkeypatch, module, limit_name, message):
    adata = make_mixture_adata()
    adata.obsp["distances"] = adata.obsp["distances"].toarray()
    monkeypatch.setattr(module, limit_name, 100)
    with pytest.raises(ValueError, match=message):
        dm.tl.densmap(adata)


def test_representation_with_nan_is_rejected():
    adata = make_mixture_adata()
    adata.obsm["X_pca"][4, 2] = np.nan
    with pytest.raises(ValueError, match="NaN"):
        dm.tl.densne(adata)


def sample_adjacency_matrix(n_cells, out_degree, rng):
    """Return a random directed graph without self-loops, as a boolean matrix."""
    sort_keys = rng.random((n_cells, n_cells))
    np.fill_diagonal(sort_keys, np.inf)
    ranks = sort_keys.argsort(axis=1).argsort(axis=1)
    return ranks < min(out_degree, n_cells - 1)


@settings(max_examples=60, deadline=None, derandomize=True, database=None)
@given(
    n_cells=st.integers(3, 200),
    out_degree=st.integers(1, 20),
    weight_scale=st.sampled_from([1e-30, 1, 1e30]),
    distance_scale=st.sampled_from([1e-20, 1, 1e20]),
    decay_exponent=st.sampled_from([0, 1, 30]),
    objective=st.sampled_from(["default", "published"]),
)
def test_directed_graph_has_correct_radii_and_finite_embedding(
    n_cells, out_degree, weight_scale, distance_scale, decay_exponent, objective
):
    rng = np.random.default_rng(n_cells * out_degree)
    points = rng.standard_normal((n_cells, 3)) * np.exp(rng.standard_normal((n_cells, 1)))
    distances = cdist(points, points) * distance_scale
    is_edge = sample_adjacency_matrix(n_cells, out_degree, rng)
    similarities = (distances / distances.max() + 1) ** -decay_exponent * weight_scale
    weights = np.where(is_edge, similarities, 0)
    edge_distances = np.where(is_edge, distances, 0)
    adata = make_graph_only_adata(sparse.csr_array(weights), sparse.csr_array(edge_distances))
    embed_and_check_finite(adata, maxiter=40, objective=objective)
    symmetric_weights = np.maximum(weights, weights.T)
    expected = np.log(np.average(distances**2, axis=1, weights=symmetric_weights))
    np.testing.assert_allclose(get_original_radii(adata), expected, atol=1e-4)
