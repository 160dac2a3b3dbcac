"""The arrangement of the clusters is reproducible, follows true distances, and fills the frame."""

import numpy as np
import pytest
from scipy.spatial import procrustes
from scipy.spatial.distance import cdist, pdist
from scipy.stats import spearmanr

from scdensmap._arrays.sparse import get_csr_arrays
from scdensmap._backend.cpu import CpuBackend
from scdensmap._embedding.initialization import AutomaticInitialization, standardize_positions
from scdensmap._embedding.packing import pack_components
from scdensmap._embedding.stress import minimize_stress
from scdensmap._neighbors.affinities import FuzzyAffinity, build_graph_from_points
from scdensmap._neighbors.coarsening import coarsen_graph
from tests.helpers import compute_embedding, make_graph_adata
from tests.simulators.artifact_scores import compute_coverage
from tests.simulators.shapes import simulate_gaussians

POINTS, LABELS = simulate_gaussians([200, 300, 400, 500, 300, 200, 100], [1] * 7, center_sd=3)
ALL_CELLS = np.arange(len(POINTS))


def embed_cells(cells, method, **options):
    adata = make_graph_adata(POINTS[cells], {"type": LABELS[cells]})
    return compute_embedding(adata, method, **options)


def compute_centers(positions, labels):
    return np.array([np.median(positions[labels == label], axis=0) for label in range(7)])


def simulate_distant_disks(seed):
    rng = np.random.default_rng(seed)
    angles = rng.uniform(0, 2 * np.pi, 3000)
    offsets = np.sqrt(rng.random((3000, 1))) * np.column_stack([np.cos(angles), np.sin(angles)])
    labels = np.arange(3000) % 5
    centers = 50 * (np.array([[0, 0], [0, 1], [1, 0], [1, 1], [2, 0.5]]) + rng.random((5, 2)) / 4)
    return (centers[labels] + offsets).astype(np.float32), labels


@pytest.mark.parametrize("method", ["densmap", "densne"])
@pytest.mark.parametrize(
    ("cells", "options"),
    [
        pytest.param(ALL_CELLS, {"random_state": 1}, id="seed"),
        pytest.param(np.random.default_rng(0).permutation(ALL_CELLS), {}, id="row order"),
        pytest.param(ALL_CELLS[ALL_CELLS % 10 > 0], {}, id="subset"),
        pytest.param(ALL_CELLS, {"dens_lambda": 0.5}, id="lambda"),
        pytest.param(ALL_CELLS, {"scale_by": "type"}, id="scale_by"),
    ],
)
def test_arrangement_and_orientation_are_reproducible(method, cells, options):
    expected = compute_centers(embed_cells(ALL_CELLS, method), LABELS)
    actual = compute_centers(embed_cells(cells, method, **options), LABELS[cells])
    # Without a rotation, each cluster is nearest to its own previous position.
    distances = cdist(standardize_positions(actual), standardize_positions(expected))
    np.testing.assert_array_equal(distances.argmin(axis=1), range(7))


@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_embedding_ranks_distances_and_fills_frame(method):
    rng = np.random.default_rng(0)
    points = rng.standard_normal((2400, 10))
    points[:, :2] += 30 * np.column_stack(np.divmod(np.arange(2400) // 200, 3))  # A 4 × 3 grid
    positions = compute_embedding(make_graph_adata(points), method)
    assert spearmanr(pdist(points[::10]), pdist(positions[::10])).statistic > 0.8
    assert compute_coverage(positions) > 0.2


def test_representation_unrelated_to_graph_is_not_used():
    rng = np.random.default_rng(0)
    adata = make_graph_adata(rng.random((1000, 2)))
    adata.obsm["X_other"] = rng.random((1000, 10))
    expected = compute_embedding(adata, use_rep="X_other", init_pos="spectral")
    np.testing.assert_array_equal(compute_embedding(adata, use_rep="X_other"), expected)


def test_aggregates_do_not_depend_on_row_order_signs_or_rounding():
    cpu = CpuBackend(1)
    weights = build_graph_from_points(POINTS, FuzzyAffinity(15), cpu, "euclidean").weights

    def compute_aggregates(order, factor):
        keys = AutomaticInitialization(2, factor * POINTS[order]).cell_keys
        hierarchy = coarsen_graph(get_csr_arrays(weights[order][:, order]), cpu, 8, keys)
        return hierarchy.map_cells_to_nodes()[order.argsort()]

    shuffled_cells = np.random.default_rng(0).permutation(ALL_CELLS)
    np.testing.assert_array_equal(
        compute_aggregates(shuffled_cells, -1 - 1e-9), compute_aggregates(ALL_CELLS, 1)
    )


@pytest.mark.parametrize("scale", [1e-12, 1, 1e12])
def test_stress_recovers_uniform_square_despite_outlier(scale):
    rng = np.random.default_rng(0)
    square = rng.random((1000, 2))
    points = scale * square @ np.linalg.qr(rng.standard_normal((10, 2))).Q.T
    points[0] *= 1e8
    positions = minimize_stress(points, np.arange(200), square + rng.normal(0, 0.2, square.shape))
    assert procrustes(square[1:], positions[1:])[2] < 0.01


@pytest.mark.parametrize("seed", range(5))
def test_packing_moves_components_rigidly_and_keeps_them_apart(seed):
    positions, labels = simulate_distant_disks(seed)
    packed = pack_components(positions)
    assert compute_coverage(positions) < 0.02
    assert compute_coverage(packed) > 0.25
    for label in range(5):
        is_member = labels == label
        assert np.ptp((packed - positions)[is_member], axis=0).max() < 1e-3
        gap = cdist(packed[is_member], packed[~is_member]).min()
        assert gap > 0.05 * np.ptp(packed, axis=0).max()


@pytest.mark.parametrize("n_cells", [10, 100, 5000])
def test_packing_leaves_uniform_cloud_unchanged(n_cells):
    positions = np.random.default_rng(0).random((n_cells, 2), np.float32)
    np.testing.assert_array_equal(pack_components(positions), positions)
