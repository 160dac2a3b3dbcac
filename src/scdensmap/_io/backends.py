"""Opening the backend that the `n_jobs` and `device` parameters select."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from joblib import cpu_count

from .._backend.cpu import CpuBackend
from .._backend.errors import GpuOutOfMemoryError, GpuUnavailableError
from .._backend.protocol import Backend
from .._kernels.jit import check_compiler
from .messages import format_option
from .validation import check_choice, check_integer

_MAX_THREADS = 1024
_GPU_PACKAGES = ("cupy", "numba_cuda")


def open_cpu_backend(n_jobs: int | None) -> CpuBackend:
    """Return a backend with `n_jobs` threads. None and -1 mean all cores, and -2 all but one."""
    check_compiler()
    if n_jobs is None:
        n_jobs = -1
    n_jobs = check_integer("n_jobs", n_jobs, -_MAX_THREADS, _MAX_THREADS)
    if n_jobs == 0:
        raise ValueError(
            f"{format_option('n_jobs')} cannot be 0. Pass a number of threads, or omit it to use "
            "all cores."
        )
    n_threads = n_jobs if n_jobs > 0 else max(cpu_count() + 1 + n_jobs, 1)
    return CpuBackend(n_threads)


@contextmanager
def open_backend(device: object, n_jobs: int | None) -> Iterator[Backend]:
    """Yield the backend for `device`. A GPU backend uses `n_jobs` CPU threads for host work."""
    check_choice("device", device, ("cpu", "cuda"))
    with open_cpu_backend(n_jobs) as cpu:
        if device == "cpu":
            yield cpu
        else:
            with _open_cuda_backend(cpu) as gpu:
                yield gpu


@contextmanager
def _open_cuda_backend(host: CpuBackend) -> Iterator[Backend]:
    missing_packages = [name for name in _GPU_PACKAGES if not find_spec(name)]
    if missing_packages:
        raise ImportError(
            f"{format_option('device', 'cuda')} needs {' and '.join(missing_packages)}. Install "
            "scdensmap with its `gpu` extra, as in `pip install '.[gpu]'`, or pass "
            f"{format_option('device', 'cpu')}."
        )
    # Imported here because CuPy is optional and takes seconds to import.
    from .._backend.cuda import open_current_gpu  # noqa: PLC0415

    try:
        with open_current_gpu(host) as gpu:
            yield gpu
    except GpuUnavailableError as error:
        raise OSError(
            f"{format_option('device', 'cuda')} found no usable NVIDIA GPU ({error}). Check that "
            "`nvidia-smi` lists one with free memory and a driver for CuPy's CUDA version, or pass "
            f"{format_option('device', 'cpu')}."
        ) from error
    except GpuOutOfMemoryError as error:
        raise MemoryError(
            f"The GPU has too little free memory for this graph ({error}). Free GPU memory, or "
            f"pass {format_option('device', 'cpu')}."
        ) from None
