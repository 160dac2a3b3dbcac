"""`tl.densne`, with openTSNE as the reference implementation."""

import anndata as ad
import numpy as np
import openTSNE
import pytest
import scanpy as sc
from scipy.spatial.distance import cdist

import scdensmap as dm
from scdensmap._arrays.sparse import get_csr_arrays
from scdensmap._backend.cpu import CpuBackend
from scdensmap._embedding.optimization.blocks import pack_blocks, sample_block_edges
from scdensmap._kernels.sparse import SquaringRule
from scdensmap._neighbors.affinities import (
    PerplexityAffinity,
    build_graph_from_neighbors,
    build_graph_from_points,
)
from scdensmap._neighbors.radii import compute_graph_radii
from scdensmap._neighbors.search.nearest import find_neighbors
from tests.helpers import (
    compute_brute_force_radii,
    compute_embedding,
    get_original_radii,
    make_adata,
    make_mixture_adata,
    simulate_mixture,
    take_snapshot,
)


def compute_opentsne_affinities(points, perplexity=30):
    # With its default index, openTSNE would import and compile pynndescent.
    index = openTSNE.nearest_neighbors.Sklearn(points, 3 * perplexity)
    return openTSNE.affinity.PerplexityBasedNN(perplexity=perplexity, knn_index=index)


def compute_kl_divergence(p, positions):
    """Return the t-SNE loss of `positions`, given the dense joint probabilities `p`."""
    similarities = 1 / (1 + cdist(positions, positions, "sqeuclidean"))
    np.fill_diagonal(similarities, 0)
    q = similarities / similarities.sum()
    is_edge = p > 0
    return (p[is_edge] * np.log(p[is_edge] / q[is_edge])).sum()


@pytest.mark.parametrize("perplexity", [5, 30])
def test_affinities_and_radii_match_opentsne(perplexity):
    points, _ = simulate_mixture()
    expected = compute_opentsne_affinities(points, perplexity).P.toarray()
    affinity = PerplexityAffinity(perplexity)
    graph = build_graph_from_points(points, affinity, CpuBackend(1), "euclidean")
    np.testing.assert_allclose(graph.weights.toarray() / 600, expected, atol=3e-3 * expected.max())
    adata = dm.tl.densne(make_adata(points), perplexity=perplexity, maxiter=5, copy=True)
    expected_radii = compute_brute_force_radii(points, expected)
    np.testing.assert_allclose(get_original_radii(adata, "densne"), expected_radii, atol=1e-3)


def test_directed_radii_match_lookup_of_edges_with_zero_distances():
    """Distinct points can have a distance of 0 under some metrics."""
    cpu = CpuBackend(1)
    points, _ = simulate_mixture(200)
    points[:30] = points[0]
    neighbors = find_neighbors(points, 15, cpu).neighbors
    graph = build_graph_from_neighbors(neighbors, PerplexityAffinity(5), cpu)
    distances = neighbors.to_matrix(neighbors.squared_distances)
    expected = compute_graph_radii(graph.weights, distances, SquaringRule(), cpu)
    np.testing.assert_allclose([graph.radii, graph.knn_radii], expected[:2], atol=1e-5)


def test_kl_divergence_without_density_term_matches_opentsne():
    points = sc.datasets.pbmc68k_reduced().obsm["X_pca"]
    affinities = compute_opentsne_affinities(points)
    p = affinities.P.toarray()
    positions = compute_embedding(make_adata(points), "densne", dens_lambda=0)
    opentsne_positions = openTSNE.TSNE(random_state=0).fit(points, affinities=affinities)
    assert compute_kl_divergence(p, positions) < 1.03 * compute_kl_divergence(p, opentsne_positions)


def test_edge_sample_keeps_heavy_edges_and_mean_weight_of_light_edges():
    cpu = CpuBackend(1)
    points, _ = simulate_mixture(608)
    graph = build_graph_from_points(points, PerplexityAffinity(30), cpu, "euclidean")
    blocks = pack_blocks(get_csr_arrays(graph.weights), np.arange(608), cpu)
    sample = sample_block_edges(blocks.edges, 20, cpu)
    rows = np.arange(608).reshape(-1, 1, 16).repeat(20, axis=1).ravel()
    actual = np.zeros((608, 608))
    np.add.at(actual, (blocks.row_to_cell[rows], blocks.row_to_cell[sample.indices]), sample.data)

    expected = graph.weights.toarray()
    degrees = expected.sum(axis=1, keepdims=True)
    is_heavy = expected > degrees / 20
    np.testing.assert_array_equal(actual[is_heavy], expected[is_heavy])
    assert not actual[expected == 0].any()
    np.testing.assert_allclose(actual.sum(axis=1, keepdims=True), degrees, rtol=0.03)
    for is_selected in expected < 0.005, (expected > 0.005) & ~is_heavy:
        assert actual[is_selected].sum() == pytest.approx(expected[is_selected].sum(), rel=0.05)


def test_default_representation_is_x_only_for_low_dimensional_data():
    points, _ = simulate_mixture()
    result = dm.tl.densne(ad.AnnData(points), maxiter=1, copy=True)
    assert result.uns["densne"]["radii"]["use_rep"] == "X"
    with pytest.raises(ValueError, match=r"sc\.pp\.pca"):
        dm.tl.densne(ad.AnnData(np.tile(points, 6)))


@pytest.mark.parametrize(
    ("option_name", "value"),
    [
        ("perplexity", 0),
        ("learning_rate", -1),
        ("n_pcs", 11),
        ("metric", "invalid"),
        ("n_components", 4),
    ],
)
def test_invalid_option_raises_without_modifying_adata(option_name, value):
    adata = make_mixture_adata()
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=option_name):
        dm.tl.densne(adata, **{option_name: value})
    assert take_snapshot(adata) == snapshot


def test_large_learning_rate_preserves_neighbors():
    points, _ = simulate_mixture(3000)
    adata = make_adata(points)
    dm.tl.densne(adata, learning_rate=30_000)  # The default rate for 360,000 cells.
    assert dm.tl.embedding_quality(adata, "densne")["recall"] > 0.2
