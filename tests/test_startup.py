"""What a new process imports and compiles, and that it follows the settings of Scanpy."""

import os
import pickle
import subprocess
import sys

import pytest

from scdensmap._lazy import import_lazily
from tests.biological_maps import make_count_adata

SLOW_MODULES = {"scanpy", "matplotlib", "sklearn", "scipy.stats"}
LIBRARY_SCRIPT = """
import sys
import anndata
import scdensmap as dm
from threadpoolctl import threadpool_info

def count_blas_libraries():
    return sum(info["user_api"] == "blas" for info in threadpool_info())

adata = anndata.read_h5ad("in.h5ad")
dm.get, dm.write_report, dm.tl
blas_count = count_blas_libraries()
dm.pp.neighbors(adata)
dm.tl.densmap(adata, maxiter=5)
dm.tl.densne(adata, maxiter=5)
print(*sys.modules)

# `limit_blas_threads` finds the libraries once, so a lazy import must not add one.
import scipy.stats, sklearn.decomposition
assert count_blas_libraries() == blas_count
import scanpy
scanpy.settings.verbosity = "info"
dm.tl.densne(adata, maxiter=5)
"""
COMMAND_SCRIPT = """
import sys
from scdensmap._cli import run_process

assert run_process() == 0
print(*(name for name, module in sys.modules.items() if module))
"""
PRECOMPILATION_SCRIPT = """
from numba.core import event
from scdensmap import pp, tl
from scdensmap._cli.precompilation import precompile_densmap
import anndata

adata = anndata.read_h5ad("in.h5ad")
with precompile_densmap(n_jobs=2) as wait_for_kernels:
    pp.neighbors(adata)
    wait_for_kernels()
with event.install_recorder("numba:compile") as recorder:
    tl.densmap(adata)
print(*(item.data["dispatcher"].__name__ for _, item in recorder.buffer))
"""


@pytest.fixture
def run_script(tmp_path):
    """Return a function that runs a script beside "in.h5ad", which has counts and no graph."""
    adata = make_count_adata()
    del adata.uns["neighbors"], adata.obsp
    adata.write_h5ad(tmp_path / "in.h5ad")

    def run_in_new_process(script, *arguments, **variables):
        command = [sys.executable, "-c", script, *arguments]
        process = subprocess.run(
            command,
            cwd=tmp_path,
            env=os.environ | variables,
            capture_output=True,
            text=True,
            check=False,
        )
        assert process.returncode == 0, process.stderr
        return process

    return run_in_new_process


def test_tools_import_no_slow_library_and_follow_later_settings(run_script):
    process = run_script(LIBRARY_SCRIPT)
    assert not SLOW_MODULES & set(process.stdout.split())
    assert "computing densMAP" not in process.stderr
    assert process.stderr.count("computing den-SNE") == 1


def test_command_imports_no_slow_library(run_script):
    process = run_script(COMMAND_SCRIPT, "embed", "in.h5ad", "-o", "out.h5ad")
    assert not {*SLOW_MODULES, "dask", "xarray", "jinja2"} & set(process.stdout.split())


@pytest.mark.slow
def test_precompilation_leaves_no_densmap_kernel_to_compile(run_script, tmp_path):
    process = run_script(PRECOMPILATION_SCRIPT, NUMBA_CACHE_DIR=str(tmp_path / "cache"))
    assert process.stdout.split() == []
    assert not process.stderr


def test_scanpy_environment_variable_applies_without_import(run_script):
    script = "from scdensmap._io.reporting import log_info; log_info('message')"
    assert "message" in run_script(script, SCANPY_VERBOSITY="info").stderr


def test_lazy_import_is_deferred_and_can_be_pickled():
    missing_module = pickle.loads(pickle.dumps(import_lazily("missing_module")))
    with pytest.raises(ImportError):
        missing_module.function()
    assert import_lazily("math:sqrt")(9) == import_lazily("math").sqrt(9) == 3
