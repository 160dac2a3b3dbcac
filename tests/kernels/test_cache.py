"""A disk cache that cannot be written or read only costs compile time."""

import shutil
import subprocess
import sys

import pytest

from tests.helpers import ROOT

pytestmark = pytest.mark.slow
KERNEL_TEMPLATE = """
from .jit import compile_kernel

@compile_kernel
def get_version():
    return {version}
"""
SCRIPT = """
import errno, sys
from numba.core.caching import IndexDataCacheFile

def raise_disk_full(*_):
    raise OSError(errno.ENOSPC, "No space left on device")

for method_name in sys.argv[1:]:
    setattr(IndexDataCacheFile, method_name, raise_disk_full)
from kernels.version import get_version
print(get_version(), len(get_version.stats.cache_hits))
"""


@pytest.fixture
def run_kernel(tmp_path, monkeypatch):
    """Return a function that gives a new process's kernel result and its number of cache hits."""
    monkeypatch.setenv("NUMBA_CACHE_DIR", str(tmp_path / "cache"))
    shutil.copytree(ROOT / "src" / "scdensmap" / "_kernels", tmp_path / "kernels")

    def run_version(version, *failing_methods):
        (tmp_path / "kernels" / "version.py").write_text(KERNEL_TEMPLATE.format(version=version))
        command = [sys.executable, "-B", "-c", SCRIPT, *failing_methods]
        return tuple(map(int, subprocess.check_output(command, cwd=tmp_path).split()))

    return run_version


def test_full_cache_directory_neither_fails_nor_leaves_outdated_code(run_kernel):
    assert run_kernel(1) == (1, 0)
    assert run_kernel(2, "_save_index") == (2, 0)
    assert run_kernel(1) == (1, 1)  # Each version of the source has its own files.
    assert run_kernel(2, "_save_data") == (2, 0)
    assert run_kernel(2) == (2, 0)


@pytest.mark.parametrize("pattern", ["*.nbi", "*.nbc"])
def test_truncated_cache_file_is_replaced(run_kernel, tmp_path, pattern):
    run_kernel(1)
    (path,) = (tmp_path / "cache").rglob(pattern)
    path.write_bytes(path.read_bytes()[:5])
    assert run_kernel(1) == (1, 0)
    assert run_kernel(1) == (1, 1)
