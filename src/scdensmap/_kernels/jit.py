"""Decorators that compile the kernels with numba, and their disk cache."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, cast

from numba import config, njit
from numba.core.caching import FunctionCache, IndexDataCacheFile

from .pipelines import InlineCompiler, KernelCompiler
from .simd import LANE_COUNT

# Callers allocate every array, so numba's runtime (`_nrt`) is disabled. Threads would otherwise
# contend for its reference counts.
_JIT_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}


@cache
def compute_source_digest() -> str:
    """Return a hash of all source files in the kernel package."""
    source_paths = sorted(Path(__file__).parent.glob("*.py"))
    return sha256(b"".join(path.read_bytes() for path in source_paths)).hexdigest()


class _KernelCache(FunctionCache):
    """A disk cache that is invalidated by a change to any source file in the kernel package.

    numba's default checks only the file that defines a kernel, and misses code that is inlined
    from other files.
    """

    def __init__(self, function: Callable[..., object]) -> None:
        super().__init__(function)
        digest = compute_source_digest()
        # numba writes the index before the code, so with one file name for all versions, a killed
        # process could leave a current index that refers to old code.
        file_name = f"{self._impl.filename_base}.{digest[:12]}"
        self._cache_file = IndexDataCacheFile(self.cache_path, file_name, digest)

    def load_overload(self, signature: Any, target_context: Any) -> Any:
        """Load a kernel without initializing the compiler, which takes longer than a small run.

        numba does so to define the symbols of its runtime, which the kernels do not use.
        """
        return self._load_overload(signature, target_context)


class OptionalCache:
    """A wrapper of a numba cache that treats a failure to read or write it as a cache miss."""

    def __init__(self, cache: Any) -> None:
        self._cache = cache

    def __getattr__(self, name: str) -> Any:
        return getattr(self._cache, name)

    def load_overload(self, *arguments: object) -> Any:
        """Return the cached code for a signature, or None."""
        return self._call_guarded(self._cache.load_overload, arguments)

    def save_overload(self, *arguments: object) -> None:
        """Store the code for a signature, if possible."""
        self._call_guarded(self._cache.save_overload, arguments)

    def read_index(self) -> Any:
        """Return the signatures that have stored code, or None."""
        return self._call_guarded(self._cache._cache_file._load_index, ())

    def _call_guarded(self, method: Callable[..., object], arguments: tuple[object, ...]) -> Any:
        try:
            return method(*arguments)
        except (OSError, EOFError, UnpicklingError):
            # A damaged index would fail every later load and save.
            with suppress(OSError):
                Path(self._cache._cache_file._index_path).unlink()
            return None


def check_compiler() -> None:
    """Raise `RuntimeError` if numba's JIT is disabled: the kernels cannot run as plain Python."""
    if config.DISABLE_JIT:  # type: ignore[attr-defined]
        raise RuntimeError(
            "scdensmap requires numba's JIT compiler, which NUMBA_DISABLE_JIT disables. Unset "
            "that environment variable, and restart Python."
        )


def compile_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a kernel that is called from Python and releases the GIL."""
    kernel: Any = njit(function, nogil=True, pipeline_class=KernelCompiler, **_JIT_OPTIONS)
    kernel.shares_items = "share_items" in function.__code__.co_names
    # numba raises if no cache directory is writable. Each process then compiles the kernel again.
    with suppress(RuntimeError):
        kernel._cache = OptionalCache(_KernelCache(function))
    return cast("Function", kernel)


def has_empty_cache(kernel: Any) -> bool:
    """Return whether `kernel` has a disk cache, and that holds no code for the current source."""
    cache = kernel._cache
    return isinstance(cache, OptionalCache) and not cache.read_index()


def compile_simd_kernel[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a kernel whose work items are blocks of `LANE_COUNT` cells."""
    kernel = compile_kernel(function)
    kernel.threads_per_item = LANE_COUNT  # type: ignore[attr-defined]
    return kernel


def can_share_items(kernel: Callable[..., object]) -> bool:
    """Return whether `kernel` is compiled and calls `team.share_items`."""
    return getattr(kernel, "shares_items", False)


def get_threads_per_item(kernel: Callable[..., object]) -> int:
    """Return the number of GPU threads that process one work item of `kernel`."""
    return getattr(kernel, "threads_per_item", 1)


def compile_inline[Function: Callable[..., object]](function: Function) -> Function:
    """Compile a function that is inlined into kernels and cannot be called from Python."""
    options: dict[str, Any] = _JIT_OPTIONS | {"forceinline": True, "no_cpython_wrapper": True}
    return cast("Function", njit(function, pipeline_class=InlineCompiler, **options))
