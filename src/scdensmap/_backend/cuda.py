"""The CUDA backend. CuPy holds the arrays, and numba compiles the CPU's kernels for the GPU."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache
from types import FunctionType
from typing import Any

import cupy
import numpy as np
from numba import cuda

from .._arrays.selection import LOW_32_BITS
from .._kernels.coarsening import encode_parent_pairs, sum_segments
from .._kernels.jit import OptionalCache, compute_source_digest, get_threads_per_item
from .._kernels.simd import Axes, count_blocks
from .._kernels.sparse import CsrArrays
from .._kernels.tree import KdTreeArrays, compute_split_keys, split_nodes
from .cpu import CpuBackend
from .errors import GpuOutOfMemoryError, GpuUnavailableError

# The size of a CUDA thread block.
_THREAD_BLOCK_SIZE = 128
# The minimum number of thread blocks per launch. numba warns about a smaller grid.
_MIN_GRID_SIZE = 128
# One GPU thread is too slow to split a tree node with more blocks of cells than this. Larger nodes
# are split by sorting, and one sort also splits their children.
_MAX_BLOCKS_PER_THREAD_SPLIT = 8
_LEVELS_PER_SORT = 2

# Placeholders that `build_entry_point` overrides in each copy of `_run_work_item`. They are
# globals because closure variables would defeat numba's disk cache.
_kernel: Any = None
_threads_per_item: Any = None


def _run_work_item(n_items: int, arguments: tuple[object, ...]) -> None:
    item = cuda.grid(1) // _threads_per_item  # type: ignore[call-arg, attr-defined]
    if item < n_items:
        _kernel(item, item + 1, *arguments)


def build_entry_point(kernel: Any) -> FunctionType:
    """Return the function that each GPU thread runs, which calls `kernel` on one work item."""
    code = _run_work_item.__code__.replace(co_filename=kernel.__code__.co_filename)
    overrides = {"_kernel": kernel, "_threads_per_item": get_threads_per_item(kernel)}
    entry_point = FunctionType(code, globals() | overrides)
    # numba names the cache file after `__qualname__`, so any change to a kernel invalidates it.
    entry_point.__qualname__ = f"{kernel.__name__}_on_gpu_{compute_source_digest()[:12]}"
    return entry_point


@cache
def _compile_for_gpu(kernel: Any) -> Any:
    try:
        dispatcher: Any = cuda.jit(build_entry_point(kernel), fastmath=True, cache=True)
    except RuntimeError:  # No cache directory is writable, so each process compiles again.
        return cuda.jit(build_entry_point(kernel), fastmath=True)
    if hasattr(dispatcher, "_cache"):  # numba's simulator has none.
        dispatcher._cache = OptionalCache(dispatcher._cache)
    return dispatcher


class CudaBackend:
    """A `Backend` that launches kernels asynchronously, with one thread per item or per lane."""

    xp: Any = cupy
    values_per_chunk = 2**24

    def __init__(self, host: CpuBackend) -> None:
        self.host = host
        self._view_cache: dict[object, object] = {}

    def to_device(self, array: np.ndarray) -> np.ndarray:
        """Copy `array` to the GPU."""
        # `cupy.asarray` would retain a copy in pinned host memory.
        device_array = cupy.empty(array.shape, array.dtype)
        device_array.set(np.ascontiguousarray(array))
        return device_array

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """Copy `array` from the GPU."""
        return cupy.asnumpy(array)

    def run_kernel(
        self, kernel: Callable[..., None], n_items: int, *arguments: object, cost: float = 1
    ) -> None:
        """Call `kernel(item, item + 1, *arguments)` for each item in `range(n_items)`."""
        n_threads = n_items * get_threads_per_item(kernel)
        grid_size = max(-(-n_threads // _THREAD_BLOCK_SIZE), _MIN_GRID_SIZE)
        launch_kernel = _compile_for_gpu(kernel)[grid_size, _THREAD_BLOCK_SIZE]
        launch_kernel(n_items, self._convert_to_numba_views(arguments))

    def _convert_to_numba_views(self, argument: Any) -> Any:
        """Replace CuPy arrays by numba's views of them, recursing into tuples and named tuples."""
        if isinstance(argument, tuple):
            return tuple.__new__(type(argument), map(self._convert_to_numba_views, argument))
        if not (isinstance(argument, cupy.ndarray) and argument.size):
            return argument
        # Views are slow to create. They own no memory, so caching them does not prevent freeing it.
        key = argument.data.ptr, argument.shape, argument.strides, argument.dtype
        if key not in self._view_cache:
            interface = argument.__cuda_array_interface__
            self._view_cache[key] = cuda.from_cuda_array_interface(interface, sync=False)
        return self._view_cache[key]

    def map_jobs[Job, Result](
        self, function: Callable[[Job, CudaBackend], Result], jobs: Sequence[Job]
    ) -> list[Result]:
        """Return `function(job, backend)` for each job, sequentially: one job saturates the GPU."""
        return [function(job, self) for job in jobs]

    def merge_nodes(self, graph: CsrArrays, parents: np.ndarray, n_aggregates: int) -> CsrArrays:
        """Return the graph of the aggregates by sorting. Atomic sums would not be deterministic."""
        n_edges = len(graph.indices)
        if n_edges == 0:
            return graph
        xp = self.xp
        pair_keys = xp.empty(n_edges, np.int64)
        self.run_kernel(encode_parent_pairs, len(parents), graph, parents, pair_keys)
        order = np.argsort(pair_keys)
        pair_keys = pair_keys.take(order)

        is_boundary = xp.ones(n_edges + 1, bool)
        is_boundary[1:-1] = pair_keys[1:] != pair_keys[:-1]
        offsets = np.flatnonzero(is_boundary)
        unique_keys = pair_keys.take(offsets[:-1])
        del pair_keys  # Lowers the peak GPU memory.

        weights = xp.empty(len(unique_keys), np.float32)
        self.run_kernel(sum_segments, len(unique_keys), graph.data, order, offsets, weights)
        indptr = np.searchsorted(unique_keys, xp.arange(n_aggregates + 1) << 32).astype(np.int32)
        indices = (unique_keys & LOW_32_BITS).astype(np.int32)
        return CsrArrays(indptr, indices, weights)

    def split_tree(self, axes: Axes, tree: KdTreeArrays, levels: Sequence[np.ndarray]) -> None:
        """Split large nodes by sorting, and small nodes with one thread per node."""
        for level, nodes in enumerate(levels):
            blocks_per_node = count_blocks(tree.n_points) >> level
            if blocks_per_node <= _MAX_BLOCKS_PER_THREAD_SPLIT:
                is_recursive = False
                self.run_kernel(split_nodes, len(nodes), axes, tree, nodes, is_recursive)
            elif level % _LEVELS_PER_SORT == 0:
                split_keys = self.xp.empty(tree.n_points)
                self.run_kernel(compute_split_keys, tree.n_points, axes, tree, level, split_keys)
                permutation = np.argsort(split_keys)
                for array in tree.points, tree.order:
                    array[: tree.n_points] = array.take(permutation, axis=0)


@contextmanager
def open_current_gpu(host: CpuBackend) -> Iterator[CudaBackend]:
    """Yield a backend on CuPy's current GPU, and release the unused pool memory on exit."""
    try:
        cupy.cuda.Device().synchronize()
    except cupy.cuda.runtime.CUDARuntimeError as error:
        raise GpuUnavailableError(str(error)) from error
    try:
        with cupy.cuda.Stream.null:  # numba launches kernels on the null stream.
            yield CudaBackend(host)
    except MemoryError as error:
        # CuPy's sorts and RMM's allocator raise a plain MemoryError that names `std::bad_alloc`.
        if not (isinstance(error, cupy.cuda.memory.OutOfMemoryError) or "bad_alloc" in str(error)):
            raise
        raise GpuOutOfMemoryError(str(error)) from None
    finally:
        cupy.get_default_memory_pool().free_all_blocks()
