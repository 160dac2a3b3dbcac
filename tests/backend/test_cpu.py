"""Threads, processes, the kernel cache and CPU targets. benchmarks/machines.py measures speed."""

import gc
import multiprocessing
import os
import platform
import shutil
import subprocess
import sys
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import scdensmap as dm
from scdensmap._backend.cpu import CpuBackend
from scdensmap._io.backends import open_cpu_backend
from tests.helpers import compute_purity, make_graph_adata, make_mixture_adata, simulate_mixture

PACKAGE_DIRECTORY = Path(dm.__file__).parent
DENSMAP_SCRIPT = """
import sys, anndata, numpy, scdensmap as dm
adata = anndata.read_h5ad(sys.argv[1])
dm.tl.densmap(adata)
assert not {"umap", "pynndescent"} & set(sys.modules)
numpy.save(sys.argv[2], adata.obsm["X_densmap"])
print(dm.__file__)
"""
OUTER_MODULE_SOURCE = """
from .inner import get_inner_version
from .jit import compile_kernel

@compile_kernel
def get_version():
    return get_inner_version()
"""
INNER_MODULE_TEMPLATE = """
from .jit import compile_inline

@compile_inline
def get_inner_version():
    return {version}
"""
VERSION_SCRIPT = """
from kernels.outer import get_version
print(get_version(), len(get_version.stats.cache_hits))
"""


@pytest.fixture(scope="module")
def large_adata():
    return make_graph_adata(simulate_mixture(9000)[0])


def compute_embedding(adata):
    return dm.tl.densmap(adata, maxiter=20, n_jobs=2, copy=True).obsm["X_densmap"]


def run_python(arguments, environment_overrides):
    return subprocess.run(
        [sys.executable, *arguments],
        env=os.environ | environment_overrides,
        capture_output=True,
        text=True,
        check=False,
    )


def run_densmap_in_subprocess(tmp_path, **environment_overrides):
    """Return the embedding, and the path from which the subprocess imported scdensmap."""
    input_path = tmp_path / "input.h5ad"
    output_path = tmp_path / "output.npy"
    make_mixture_adata().write_h5ad(input_path)
    process = run_python(["-c", DENSMAP_SCRIPT, input_path, output_path], environment_overrides)
    assert process.returncode == 0, process.stderr
    return np.load(output_path), process.stdout


def test_concurrent_calls_match_single_call(large_adata):
    with ThreadPoolExecutor(2) as executor:
        for positions in executor.map(compute_embedding, [large_adata, large_adata]):
            np.testing.assert_array_equal(positions, compute_embedding(large_adata))


@pytest.mark.slow
@pytest.mark.parametrize("start_method", multiprocessing.get_all_start_methods()[:2])
def test_worker_process_matches_parent_that_has_used_threads(large_adata, start_method):
    expected = compute_embedding(large_adata)
    with ProcessPoolExecutor(1, multiprocessing.get_context(start_method)) as executor:
        actual = executor.submit(compute_embedding, large_adata).result(timeout=300)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="requires Linux")
def test_thread_count_respects_n_jobs_and_cpu_affinity():
    allowed_cpus = os.sched_getaffinity(0)
    assert open_cpu_backend(3).n_threads == 3
    assert open_cpu_backend(None).n_threads == open_cpu_backend(-1).n_threads <= len(allowed_cpus)
    os.sched_setaffinity(0, {min(allowed_cpus)})
    try:
        assert open_cpu_backend(None).n_threads == 1
    finally:
        os.sched_setaffinity(0, allowed_cpus)


def test_run_kernel_processes_each_item_once_without_waiting_for_blocked_worker():
    call_counts = np.zeros(5000, int)
    release_event = threading.Event()

    def increment_call_counts(start, stop):
        call_counts[start:stop] += 1

    with CpuBackend(3) as cpu:
        blocking_future = cpu._workers[0].submit(release_event.wait, 60)
        cpu.run_kernel(increment_call_counts, len(call_counts))
        assert not blocking_future.done()
        release_event.set()
    assert (call_counts == 1).all()


def test_run_kernel_releases_arguments_without_garbage_collection():
    array = np.zeros(1)
    weak_reference = weakref.ref(array)
    gc.disable()
    try:
        with CpuBackend(4) as cpu:
            cpu.run_kernel(lambda *_: None, 10_000, array)
        del array
        assert weak_reference() is None
    finally:
        gc.enable()


def test_map_jobs_raises_original_error_instead_of_cancellation():
    def run_job(should_fail, cpu):
        if should_fail:
            raise MemoryError
        cpu._cancel_event.wait(60)
        cpu.raise_if_canceled()

    with pytest.raises(MemoryError), CpuBackend(2) as cpu:
        cpu.map_jobs(run_job, [False, True])


@pytest.mark.slow
def test_densmap_runs_without_writable_cache_directory(tmp_path):
    package_copy = tmp_path / "site" / "scdensmap"
    shutil.copytree(PACKAGE_DIRECTORY, package_copy, ignore=shutil.ignore_patterns("__pycache__"))
    # A regular file at the cache directory's path blocks root too, unlike file permissions.
    blocking_file = package_copy / "_kernels" / "__pycache__"
    blocking_file.touch()
    positions, imported_path = run_densmap_in_subprocess(
        tmp_path,
        PYTHONPATH=str(package_copy.parent),
        NUMBA_CACHE_DIR="",
        XDG_CACHE_HOME=str(blocking_file),
        MPLCONFIGDIR=str(tmp_path),
        OPENBLAS_NUM_THREADS="1",
    )
    assert str(package_copy) in imported_path
    assert not list(package_copy.rglob("*.nbi"))
    expected = dm.tl.densmap(make_mixture_adata(), copy=True).obsm["X_densmap"]
    np.testing.assert_array_equal(positions, expected)


@pytest.mark.slow
def test_change_to_inlined_module_invalidates_kernel_cache(tmp_path):
    kernel_directory = tmp_path / "kernels"
    shutil.copytree(PACKAGE_DIRECTORY / "_kernels", kernel_directory)
    (kernel_directory / "outer.py").write_text(OUTER_MODULE_SOURCE)
    command = [sys.executable, "-B", "-c", VERSION_SCRIPT]
    for version, expected_cache_hits in (1, 0), (1, 1), (2, 0):
        (kernel_directory / "inner.py").write_text(INNER_MODULE_TEMPLATE.format(version=version))
        output = subprocess.check_output(command, cwd=tmp_path, text=True)
        assert output.strip() == f"{version} {expected_cache_hits}"


@pytest.mark.slow
def test_cli_reports_disabled_jit_without_traceback():
    process = run_python(["-m", "scdensmap", "demo"], {"NUMBA_DISABLE_JIT": "1"})
    assert process.returncode == 1
    assert "Unset that environment variable" in process.stderr.splitlines()[-1]
    assert "Traceback" not in process.stderr


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="requires x86")
@pytest.mark.parametrize(("cpu_name", "cpu_features"), [("haswell", "+avx2,+fma"), ("x86-64", "")])
def test_densmap_runs_on_older_cpu_targets(tmp_path, cpu_name, cpu_features):
    positions, _ = run_densmap_in_subprocess(
        tmp_path,
        NUMBA_CPU_NAME=cpu_name,
        NUMBA_CPU_FEATURES=cpu_features,
        NUMBA_CACHE_DIR=str(tmp_path),
    )
    assert compute_purity(positions, make_mixture_adata().obs["type"]).mean() > 0.97
