"""`device="cuda"` on a real GPU."""

import numpy as np
import pytest
from scipy.sparse import csr_matrix
from sklearn.neighbors import KNeighborsTransformer

import scdensmap as dm
from scdensmap._backend.cpu import CpuBackend
from scdensmap._backend.transfer import copy_csr_to_device
from scdensmap._embedding.optimization.blocks import pack_blocks
from scdensmap._embedding.optimization.objective import (
    AdaptiveObjective,
    BiologicalObjective,
    PublishedObjective,
)
from scdensmap._embedding.optimization.optimizer import InitialState, Optimizer
from scdensmap._embedding.optimization.umap import Umap
from scdensmap._io.backends import open_backend
from scdensmap._io.graph.radii import resolve_graph
from scdensmap._kernels.tree import split_nodes
from scdensmap._neighbors.affinities import FuzzyAffinity, build_graph_from_points
from tests.biological_maps import make_count_adata
from tests.helpers import (
    compute_group_spacings,
    compute_knn_radii,
    compute_purity,
    get_original_radii,
    make_adata,
    simulate_mixture,
    take_snapshot,
)

cupy = pytest.importorskip("cupy")
pytestmark = pytest.mark.skipif(not cupy.is_available(), reason="needs a GPU")


def make_rapids_adata(n_cells):
    """Return an object with a neighbor graph in the format of rapids-singlecell."""
    points, labels = simulate_mixture(n_cells)
    k = min(14, n_cells - 1)
    graph = build_graph_from_points(points, FuzzyAffinity(k), CpuBackend(1), "euclidean")
    adata = make_adata(points, type=labels)
    adata.obsp["distances"] = KNeighborsTransformer(n_neighbors=k).fit_transform(points)
    adata.obsp["connectivities"] = csr_matrix(graph.weights)
    adata.uns["neighbors"] = {"params": {"n_neighbors": k + 1, "method": "rapids"}}
    return adata


@pytest.fixture(scope="module")
def adata():
    return make_rapids_adata(10_003)


def run_densmap(adata, device, **options):
    return dm.tl.densmap(adata, device=device, copy=True, **options)


class ZeroMomentumUmap(Umap):
    """Takes a negligible step at momentum 0, after which Adam's first moment is the gradient."""

    def get_epoch_parameters(self, epoch, schedule):
        return super().get_epoch_parameters(epoch, schedule)._replace(step_size=1e-9, momentum=0.0)


def split_tree_by_quickselect(backend, axes, tree, levels):
    for nodes in levels:
        backend.run_kernel(split_nodes, len(nodes), axes, tree, nodes, False)


def compute_epoch_gradient(adata, device, objective, positions, inverse_bandwidth):
    with open_backend(device, 1) as backend:
        graph = resolve_graph(adata, None, None, backend).graph
        weights = copy_csr_to_device(backend, graph.weights)
        blocks = pack_blocks(weights, backend.xp.arange(adata.n_obs), backend)
        method = ZeroMomentumUmap(a=1.58, b=0.9, n_epochs=1)
        repulsion = method.create_repulsion(adata.n_obs, 0, backend)
        initial = InitialState(positions, positions, inverse_bandwidth)
        optimizer = Optimizer(blocks, repulsion, initial, backend)
        objective.run_density_phase(optimizer, graph, method, lambda: None)
        return backend.to_host(optimizer.state.moments)[: adata.n_obs, :-1]


@pytest.mark.parametrize("n_axes", [2, 3])
@pytest.mark.parametrize(
    "objective_type", [AdaptiveObjective, BiologicalObjective, PublishedObjective]
)
def test_epoch_gradient_matches_cpu(adata, n_axes, objective_type, monkeypatch):
    # The crowding term depends on the tree's row order, so the GPU must use the CPU's split.
    monkeypatch.setattr("scdensmap._backend.cuda.CudaBackend.split_tree", split_tree_by_quickselect)
    rng = np.random.default_rng(0)
    positions = rng.normal(0, 3, (adata.n_obs, n_axes))
    inverse_bandwidth = rng.uniform(1, 3, adata.n_obs)
    objective = objective_type(weight=2.0, fraction=1, variance_shift=0.1)
    expected = compute_epoch_gradient(adata, "cpu", objective, positions, inverse_bandwidth)
    actual = compute_epoch_gradient(adata, "cuda", objective, positions, inverse_bandwidth)
    errors = np.linalg.norm(actual - expected, axis=1)
    print("relative error", np.linalg.norm(errors) / np.linalg.norm(expected))
    assert np.linalg.norm(errors) < 1e-4 * np.linalg.norm(expected)
    assert errors.max() < 1e-3 * np.linalg.norm(expected, axis=1).mean()


@pytest.mark.parametrize("options", [{}, {"objective": "published"}, {"n_components": 3}])
def test_embedding_quality_matches_cpu(adata, options):
    actual = run_densmap(adata, "cuda", **options)
    expected = run_densmap(adata, "cpu", **options)
    np.testing.assert_allclose(get_original_radii(actual), get_original_radii(expected), atol=1e-6)
    actual_scores = dm.tl.embedding_quality(actual, "densmap")[["density", "recall"]]
    expected_scores = dm.tl.embedding_quality(expected, "densmap")[["density", "recall"]]
    np.testing.assert_allclose(actual_scores, expected_scores, atol=0.02)
    assert compute_purity(actual.obsm["X_densmap"], actual.obs["type"]).mean() > 0.97


def test_biological_map_shows_true_ratio_and_repeats():
    adata = make_count_adata()
    positions = run_densmap(adata, "cuda", radius="biological").obsm["X_densmap"]
    spacings = compute_group_spacings(positions, adata.obs["group"])
    np.testing.assert_allclose(spacings[1] / spacings[[0, 2]], 1.5, atol=0.15)
    repeated_positions = run_densmap(adata, "cuda", radius="biological").obsm["X_densmap"]
    np.testing.assert_array_equal(repeated_positions, positions)


def test_scale_by_has_low_size_error(adata):
    result = run_densmap(adata, "cuda", scale_by="type")
    assert dm.tl.embedding_quality(result, "densmap", groupby="type")["size_error"] < 1.05


def test_embedding_radii_match_scipy_kd_tree(adata):
    result = run_densmap(adata, "cuda", a=1e-9)  # With this `a`, all neighbors have equal weight.
    expected = compute_knn_radii(result.obsm["X_densmap"], 14)
    np.testing.assert_allclose(result.obs["densmap_radius_embedding"], expected, atol=1e-4)


def test_same_seed_gives_identical_positions_on_any_stream(adata):
    expected = run_densmap(adata, "cuda").obsm["X_densmap"]
    with cupy.cuda.Stream(non_blocking=True):
        np.testing.assert_array_equal(run_densmap(adata, "cuda").obsm["X_densmap"], expected)
    sweep_adata = adata.copy()
    dm.tl.lambda_sweep(sweep_adata, [0, 2], device="cuda")
    np.testing.assert_array_equal(sweep_adata.obsm["lambda_sweep_1"], expected)
    assert (run_densmap(adata, "cuda", random_state=1).obsm["X_densmap"] != expected).any()


@pytest.mark.parametrize("n_cells", [3, 17, 130])
def test_small_graph_gives_finite_positions(n_cells):
    assert np.isfinite(run_densmap(make_rapids_adata(n_cells), "cuda").obsm["X_densmap"]).all()


def test_graph_without_edges_gives_finite_positions():
    adata = make_rapids_adata(200)
    adata.obsp["connectivities"] = csr_matrix((200, 200), dtype=np.float32)
    del adata.obsm["X_pca"]
    assert np.isfinite(run_densmap(adata, "cuda").obsm["X_densmap"]).all()


@pytest.mark.parametrize("is_subset", [True, False])
@pytest.mark.parametrize("init_pos", ["auto", "spectral", "X_pca"])
def test_device_representation_matches_host_representation(adata, is_subset, init_pos):
    host_adata = adata[::2].copy() if is_subset else adata
    device_adata = host_adata.copy()
    device_adata.obsm["X_pca"] = cupy.asarray(device_adata.obsm["X_pca"])
    expected = run_densmap(host_adata, "cuda", init_pos=init_pos, use_rep="X_pca")
    actual = run_densmap(device_adata, "cuda", init_pos=init_pos, use_rep="X_pca")
    np.testing.assert_array_equal(actual.obsm["X_densmap"], expected.obsm["X_densmap"])


@pytest.mark.parametrize("free_megabytes", [0.1, 1, 3, 4, 5])
def test_memory_limit_raises_memory_error_without_writing(adata, free_megabytes):
    snapshot = take_snapshot(adata)
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    pool.set_limit(pool.total_bytes() + int(free_megabytes * 1e6))
    try:
        with pytest.raises(MemoryError, match="too little free memory"):
            dm.tl.densmap(adata, device="cuda")
    finally:
        pool.set_limit(0)
    assert take_snapshot(adata) == snapshot


def test_densmap_releases_gpu_memory(adata):
    pool = cupy.get_default_memory_pool()
    pool.free_all_blocks()
    initial_bytes = pool.total_bytes()
    run_densmap(adata, "cuda")
    assert pool.total_bytes() <= initial_bytes
