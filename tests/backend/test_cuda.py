"""`device="cuda"` without a GPU. The tests that need one are in test_real_gpu.py."""

import os
import subprocess
import sys
from importlib.util import find_spec
from types import SimpleNamespace

import anndata
import numba
import numpy as np
import pytest

import scdensmap as dm
from scdensmap._arrays.sparse import build_square_matrix
from scdensmap._backend.cpu import CpuBackend
from scdensmap._backend.transfer import copy_csr_to_device
from scdensmap._cli import main
from scdensmap._embedding.tree import EmbeddingTree
from scdensmap._kernels.epoch import run_epoch
from scdensmap._kernels.sparse import CsrArrays
from scdensmap._kernels.tree import compute_split_keys, update_crowding
from scdensmap._neighbors import coarsening
from tests.backend import fake_gpu
from tests.biological_maps import make_count_adata
from tests.helpers import (
    ROOT,
    compute_group_spacings,
    compute_purity,
    get_original_radii,
    make_graph_adata,
    make_mixture_adata,
    simulate_mixture,
    take_snapshot,
)

SIMULATOR_SCRIPT = """
import sys
import anndata, pytest, scdensmap as dm
from tests.backend import fake_gpu

fake_gpu.install_simulator_backend(pytest.MonkeyPatch())
adata = anndata.read_h5ad(sys.argv[1])
dm.tl.densmap(adata, device="cuda", init_pos="pca", maxiter=6, alpha=0.1, radius=sys.argv[2])
adata.write_h5ad(sys.argv[1])
"""


@pytest.fixture
def launched_kernels():
    """Maps each kernel that `cuda_module` has launched to its most recent arguments."""
    return {}


@pytest.fixture
def cuda_module(monkeypatch, launched_kernels):
    """The CUDA backend's module, patched to use the fake CuPy and to run kernels on the CPU."""
    module = fake_gpu.install_fake_cupy(monkeypatch)

    def run_kernel_on_cpu(_backend, kernel, n_items, *arguments, cost=1):
        host_arguments = fake_gpu.unwrap_arrays(arguments)
        launched_kernels[kernel] = host_arguments
        kernel(0, n_items, *host_arguments)

    monkeypatch.setattr(module.CudaBackend, "run_kernel", run_kernel_on_cpu)
    return module


@pytest.fixture(scope="module")
def large_adata():
    points, labels = simulate_mixture(3000)
    return make_graph_adata(points, {"type": labels})


@pytest.mark.slow
@pytest.mark.parametrize("radius", ["graph", "biological"])
def test_cuda_simulator_matches_cpu(tmp_path, radius):
    points, _ = simulate_mixture(40)
    expected = make_count_adata()[:40].copy()
    expected.obsm["X_pca"] = points
    dm.pp.neighbors(expected, n_neighbors=5)
    path = tmp_path / "cells.h5ad"
    expected.write_h5ad(path)
    process = subprocess.run(
        [sys.executable, "-c", SIMULATOR_SCRIPT, path, radius],
        cwd=ROOT,
        env=os.environ | {"NUMBA_ENABLE_CUDASIM": "1"},
        capture_output=True,
        text=True,
        check=False,
    )
    assert process.returncode == 0, process.stderr
    actual = anndata.read_h5ad(path)
    dm.tl.densmap(expected, init_pos="pca", maxiter=6, alpha=0.1, radius=radius)
    np.testing.assert_allclose(get_original_radii(actual), get_original_radii(expected), atol=1e-5)
    np.testing.assert_allclose(actual.obsm["X_densmap"], expected.obsm["X_densmap"], atol=2e-3)
    radius_key = "densmap_radius_embedding"
    np.testing.assert_allclose(actual.obs[radius_key], expected.obs[radius_key], atol=0.05)


@pytest.mark.skipif(not find_spec("numba_cuda"), reason="needs numba-cuda")
def test_all_kernels_compile_for_h100(cuda_module, launched_kernels, large_adata, monkeypatch):
    from numba import cuda

    h100 = SimpleNamespace(compute_capability=(9, 0))
    monkeypatch.setattr("numba.cuda.dispatcher.get_current_device", lambda: h100)
    for objective in "default", "published":
        dm.tl.densmap(large_adata, device="cuda", maxiter=10, objective=objective, copy=True)
    assert {run_epoch, update_crowding, compute_split_keys} < set(launched_kernels)
    for kernel, arguments in launched_kernels.items():
        signature = numba.int64, numba.typeof(arguments)
        entry_point = cuda_module.build_entry_point(kernel)
        ptx, _ = cuda.compile_ptx(entry_point, signature, cc=(9, 0), fastmath=True)
        assert "st.global" in ptx


@pytest.mark.usefixtures("cuda_module")
@pytest.mark.parametrize(
    "options", [{}, {"objective": "published"}, {"n_components": 3}, {"init_pos": "random"}]
)
def test_cuda_stores_same_results_as_cpu(launched_kernels, large_adata, options):
    actual = dm.tl.densmap(large_adata, device="cuda", copy=True, **options)
    expected = dm.tl.densmap(large_adata, device="cpu", copy=True, **options)
    assert launched_kernels
    for adata in actual, expected:
        # "layouts" holds a fingerprint of the positions, which differ between devices.
        assert list(adata.uns["densmap"].pop("layouts")) == ["X_densmap"]
    assert actual.uns["densmap"] == expected.uns["densmap"]
    assert actual.obs.dtypes.equals(expected.obs.dtypes)
    np.testing.assert_array_equal(get_original_radii(actual), get_original_radii(expected))
    actual_scores = dm.tl.embedding_quality(actual, "densmap")[["density", "recall"]]
    expected_scores = dm.tl.embedding_quality(expected, "densmap")[["density", "recall"]]
    np.testing.assert_allclose(actual_scores, expected_scores, atol=0.02)
    assert compute_purity(actual.obsm["X_densmap"], actual.obs["type"]).mean() > 0.97


@pytest.mark.usefixtures("cuda_module")
@pytest.mark.parametrize("scale_by", [None, "group"])
def test_cuda_biological_map_shows_true_ratio(launched_kernels, scale_by):
    adata = make_count_adata()
    expected = dm.tl.densmap(adata, radius="biological", copy=True)
    dm.tl.densmap(adata, radius="biological", scale_by=scale_by, device="cuda")
    assert run_epoch in launched_kernels
    np.testing.assert_array_equal(get_original_radii(adata), get_original_radii(expected))
    spacings = compute_group_spacings(adata.obsm["X_densmap"], adata.obs["group"])
    np.testing.assert_allclose(spacings[1] / spacings[[0, 2]], 1.5, atol=0.15)


@pytest.mark.usefixtures("cuda_module")
def test_cuda_lambda_sweep_matches_single_run(launched_kernels):
    adata = make_mixture_adata()
    dm.tl.lambda_sweep(adata, [0, 1, 2], device="cuda")
    assert launched_kernels
    dm.tl.densmap(adata, device="cuda")
    np.testing.assert_array_equal(adata.obsm["lambda_sweep_2"], adata.obsm["X_densmap"])


@pytest.mark.usefixtures("cuda_module")
def test_cuda_scale_by_has_low_size_error(large_adata):
    adata = dm.tl.densmap(large_adata, device="cuda", scale_by="type", copy=True)
    assert dm.tl.embedding_quality(adata, "densmap", groupby="type")["size_error"] < 1.05


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_coarse_weights_are_sums_over_aggregates(cuda_module, large_adata, device, monkeypatch):
    monkeypatch.setattr(coarsening, "_MAX_MERGES_FOR_COMPONENT_CHECK", 1000)
    backend = cuda_module.CudaBackend(CpuBackend(1)) if device == "cuda" else CpuBackend(1)
    weights = large_adata.obsp["connectivities"]
    hierarchy = coarsening.coarsen_graph(copy_csr_to_device(backend, weights), backend, 128)
    assert len(hierarchy.graphs) > 1
    expected = weights.toarray()
    for graph, parent in zip(hierarchy.graphs[::-1], hierarchy.parents[::-1], strict=True):
        membership = np.eye(len(graph.indptr) - 1)[backend.to_host(parent)]
        expected = membership.T @ expected @ membership
        actual = build_square_matrix(CsrArrays(*map(backend.to_host, graph)))
        np.testing.assert_allclose(actual.toarray(), expected, rtol=1e-4)


@pytest.mark.parametrize("n_axes", [2, 3])
def test_cuda_tree_has_leaves_as_compact_as_cpu_tree(cuda_module, n_axes):
    """The CUDA backend splits large nodes by sorting, and the CPU backend by quickselect."""
    points = np.random.default_rng(0).standard_normal((20_000, n_axes), np.float32)
    cuda_tree, cpu_tree = (
        EmbeddingTree(*points.shape, backend).update_positions(backend.to_device(points))
        for backend in (cuda_module.CudaBackend(CpuBackend(1)), CpuBackend(1))
    )
    cuda_log_square, cpu_log_square = (
        float(np.log(tree.compute_squared_leaf_diagonals()).mean())
        for tree in (cuda_tree, cpu_tree)
    )
    assert np.exp((cuda_log_square - cpu_log_square) / 2) < 1.1
    order = cuda_tree.arrays.order.get()
    np.testing.assert_array_equal(np.sort(order), np.arange(len(points)))
    np.testing.assert_array_equal(cuda_tree.arrays.points.get(), points[order])


def assert_cuda_raises_without_writing(error_type, pattern):
    adata = make_mixture_adata()
    snapshot = take_snapshot(adata)
    with pytest.raises(error_type, match=pattern):
        dm.tl.densmap(adata, device="cuda")
    assert take_snapshot(adata) == snapshot


def test_missing_cupy_raises_import_error(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    assert_cuda_raises_without_writing(ImportError, "needs cupy.*`gpu` extra")


def test_missing_gpu_raises_os_error(cuda_module, monkeypatch):
    def raise_no_device():
        raise fake_gpu.CUDARuntimeError("cudaErrorNoDevice")

    monkeypatch.setattr(cuda_module.cupy.cuda, "Device", raise_no_device)
    pattern = "no usable NVIDIA GPU.*cudaErrorNoDevice.*device='cpu'"
    assert_cuda_raises_without_writing(OSError, pattern)


@pytest.mark.parametrize(
    "error", [fake_gpu.OutOfMemoryError("allocating 512 bytes"), MemoryError("std::bad_alloc")]
)
def test_failed_allocation_raises_memory_error(cuda_module, monkeypatch, error):
    def raise_error(*_):
        raise error

    monkeypatch.setattr(cuda_module.cupy, "zeros", raise_error)
    pattern = f"too little free memory.*{error}.*device='cpu'"
    assert_cuda_raises_without_writing(MemoryError, pattern)


@pytest.mark.parametrize("error", [fake_gpu.CUDARuntimeError(), fake_gpu.OutOfMemoryError()])
def test_gpu_error_in_command_names_device_flag(cuda_module, monkeypatch, tmp_path, capsys, error):
    def raise_error(*_):
        raise error

    if isinstance(error, MemoryError):
        monkeypatch.setattr(cuda_module.cupy, "zeros", raise_error)
    else:
        monkeypatch.setattr(cuda_module.cupy.cuda, "Device", raise_error)
    input_path, output_path = tmp_path / "in.h5ad", tmp_path / "out.h5ad"
    make_mixture_adata().write_h5ad(input_path)
    assert main(["embed", str(input_path), "-o", str(output_path), "--device", "cuda"]) == 1
    message = capsys.readouterr().err
    assert "pass --device 'cpu'." in message
    assert "device=" not in message


def test_densne_sweep_rejects_device():
    with pytest.raises(TypeError, match="CPU only"):
        dm.tl.lambda_sweep(make_mixture_adata(), method="densne", device="cuda")


def test_unknown_device_raises_value_error():
    with pytest.raises(ValueError, match=r"`device` must be one of \['cpu', 'cuda'\]"):
        dm.tl.densmap(make_mixture_adata(), device="gpu")
