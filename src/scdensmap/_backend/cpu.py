"""The CPU backend, which distributes a kernel's work items over threads.

It does not use numba's threading layers. They spin-wait at every barrier, which is very slow when
another process uses the same cores, and each is unsafe under either fork or concurrent callers.
Here the calling thread also processes items, and does not wait for a worker that has not started.
Short, frequent kernels run through a `ThreadTeam`, and any other function through the executors.
"""

from __future__ import annotations

import os
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from contextvars import ContextVar
from functools import cache
from itertools import pairwise
from threading import Event, Lock
from typing import Any, Self

import numpy as np
from numba.core.compiler_lock import global_compiler_lock
from threadpoolctl import ThreadpoolController

from .._arrays.sparse import build_membership_matrix
from .._kernels.coarsening import merge_rows
from .._kernels.jit import can_share_items
from .._kernels.simd import Axes
from .._kernels.sparse import CsrArrays
from .._kernels.tree import KdTreeArrays, split_nodes
from .cost import COST_PER_EDGE
from .team import ThreadTeam

# Each thread's chunks halve in size, so that all threads finish at about the same time.
_MAX_CHUNK_HALVINGS = 4
# For a smaller cost, waking a thread and filling its cache takes longer than the thread saves.
_MIN_COST_PER_THREAD = 256
# The cost by which waking one more thread delays the others.
_THREAD_WAKEUP_COST = 64
_MIN_SUBTREES_PER_THREAD = 4
# The BLAS thread limit is process-wide, so overlapping calls would restore the wrong value.
_BLAS_LIMIT_LOCK = Lock()
# Holds the active limit, so that a forked child can undo it.
_BLAS_LIMIT_STACK = ExitStack()
_JOB_BACKEND: ContextVar[CpuBackend | None] = ContextVar("job_backend", default=None)


@cache
def _get_threadpool_controller() -> ThreadpoolController:
    return ThreadpoolController()


@contextmanager
def limit_blas_threads() -> Iterator[None]:
    """Limit BLAS to one thread. Its workers otherwise spin for 0.1 s and delay our threads."""
    with _BLAS_LIMIT_LOCK, _BLAS_LIMIT_STACK as stack:
        stack.enter_context(_get_threadpool_controller().limit(limits=1, user_api="blas"))
        yield


def _release_blas_limit() -> None:
    """Undo `limit_blas_threads` in a forked child, where the thread that entered it is gone."""
    if _BLAS_LIMIT_LOCK.locked():
        _BLAS_LIMIT_STACK.close()
        _BLAS_LIMIT_LOCK.release()


if hasattr(os, "register_at_fork"):  # Windows has no fork.
    os.register_at_fork(after_in_child=_release_blas_limit)
    # A child cannot resume another thread's compilation, so a fork waits for it.
    os.register_at_fork(
        before=global_compiler_lock.acquire,
        after_in_parent=global_compiler_lock.release,
        after_in_child=global_compiler_lock.release,
    )


def raise_if_job_canceled() -> None:
    """Raise `CancelledError` in a job of `map_jobs` whose call has failed or has been interrupted.

    Only the main thread receives KeyboardInterrupt, so a long job must call this in its loops.
    """
    if (cpu := _JOB_BACKEND.get()) is not None:
        cpu.raise_if_canceled()


def _build_chunk_queues(
    n_items: int, n_threads: int, total_cost: float
) -> list[deque[tuple[int, int]]]:
    """Return one queue of (start, stop) chunks per thread. The chunks partition the items."""
    n_halvings = int(total_cost / n_threads / _MIN_COST_PER_THREAD).bit_length() - 1
    n_chunks = min(n_halvings, _MAX_CHUNK_HALVINGS) + 1
    fractions = [1 - 0.5**chunk for chunk in range(n_chunks)] + [1]
    queues = []
    for thread in range(n_threads):
        boundaries = {int(n_items * (thread + fraction) / n_threads) for fraction in fractions}
        queues.append(deque(pairwise(sorted(boundaries))))
    return queues


class CpuBackend:
    """A `Backend` that uses up to `n_threads` CPU threads until its `with` block exits."""

    xp: Any = np
    values_per_chunk = 2**18

    def __init__(self, n_threads: int, cancel_event: Event | None = None) -> None:
        self.n_threads = n_threads
        self._cancel_event = cancel_event or Event()
        # One executor per worker keeps each item range on the same thread, and so in its cache.
        self._workers = [ThreadPoolExecutor(1, "scdensmap") for _ in range(n_threads - 1)]
        self._team = ThreadTeam(self._workers)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, exception_type: object, *_: object) -> None:
        if exception_type:  # Only the main thread receives KeyboardInterrupt.
            self._cancel_event.set()
        self._team.stop_workers()
        for worker in self._workers:
            worker.shutdown(cancel_futures=True)

    @property
    def host(self) -> Self:
        """The backend itself, which already runs on the CPU."""
        return self

    def to_device(self, array: np.ndarray) -> np.ndarray:
        """Return `array` unchanged."""
        return array

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """Return `array` unchanged."""
        return array

    def raise_if_canceled(self) -> None:
        """Raise `CancelledError` if the enclosing call has failed or has been interrupted."""
        if self._cancel_event.is_set():
            raise CancelledError

    def run_kernel[Result](
        self, kernel: Callable[..., Result], n_items: int, *arguments: object, cost: float = 1
    ) -> list[Result]:
        """Return `kernel(start, stop, *arguments)` for consecutive chunks of `range(n_items)`.

        A kernel writes only the rows of its items, so the result does not depend on scheduling.
        `cost` is the work per item, on the scale that the `cost` module defines. A kernel that
        calls `share_items` has no results.
        """
        self.raise_if_canceled()
        total_cost = n_items * cost
        if can_share_items(kernel):
            self._team.run_kernel(kernel, n_items, arguments, total_cost)
            return []
        max_useful_threads = min(
            total_cost / _MIN_COST_PER_THREAD, (total_cost / _THREAD_WAKEUP_COST) ** 0.5
        )
        n_threads = min(self.n_threads, n_items, int(max_useful_threads))
        if n_threads < 2:
            return [kernel(0, n_items, *arguments)]
        self._team.stop_workers()
        queues = _build_chunk_queues(n_items, n_threads, total_cost)
        results_by_start: dict[int, Result] = {}

        def process_chunks(thread: int) -> None:
            """Drain `queues[thread]` from the front, then steal from the back of the others."""
            for queue in queues[thread:] + queues[:thread]:
                pop_chunk = queue.popleft if queue is queues[thread] else queue.pop
                while queue and not self._cancel_event.is_set():
                    try:
                        start, stop = pop_chunk()
                    except IndexError:  # Another thread took the last chunk.
                        break
                    results_by_start[start] = kernel(start, stop, *arguments)

        futures = [
            self._workers[thread - 1].submit(process_chunks, thread)
            for thread in range(1, n_threads)
        ]
        process_chunks(0)
        for future in futures:
            if not future.cancel():
                future.result()
        self.raise_if_canceled()
        return [results_by_start[start] for start in sorted(results_by_start)]

    def map_jobs[Job, Result](
        self, function: Callable[[Job, CpuBackend], Result], jobs: Sequence[Job]
    ) -> list[Result]:
        """Return `function(job, cpu)` for each job, with the threads divided among the jobs.

        Unlike threads within one job, concurrent jobs need no barriers or common cache lines.
        """
        n_workers = min(self.n_threads, len(jobs))
        if n_workers < 2:
            return [function(job, self) for job in jobs]

        def run_job(job: Job) -> Result:
            with CpuBackend(self.n_threads // n_workers, self._cancel_event) as cpu:
                _JOB_BACKEND.set(cpu)  # The thread and its context end with this call.
                return function(job, cpu)

        with ThreadPoolExecutor(n_workers, "scdensmap") as executor:
            try:
                futures = [executor.submit(run_job, job) for job in jobs]
                for future in as_completed(futures):
                    # Raise a job's original error before the cancellations that it causes.
                    if not isinstance(future.exception(), CancelledError):
                        future.result()
                return [future.result() for future in futures]
            except BaseException:
                self._cancel_event.set()
                executor.shutdown(cancel_futures=True)
                raise

    def merge_nodes(self, graph: CsrArrays, parents: np.ndarray, n_aggregates: int) -> CsrArrays:
        """Return the graph of the aggregates. Building it row by row suits per-core caches."""
        membership = build_membership_matrix(parents)
        degrees = np.diff(graph.indptr)

        def merge_chunk(start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
            """Return the row lengths, column indices and weights of a range of aggregates."""
            nodes = membership.indices[membership.indptr[start] : membership.indptr[stop]]
            max_entries = degrees.take(nodes).sum()
            output = CsrArrays(
                indptr=np.empty(stop - start, np.int32),
                indices=np.empty(max_entries, np.int32),
                data=np.empty(max_entries, np.float32),
            )
            column_slots = np.full(n_aggregates, -1, np.int32)
            n_entries = merge_rows(graph, nodes, parents, column_slots, output)
            chunk_row_lengths = np.diff(output.indptr, prepend=0)
            return chunk_row_lengths, output.indices[:n_entries], output.data[:n_entries]

        cost = 2 * COST_PER_EDGE * len(graph.indices) / n_aggregates
        chunks = self.run_kernel(merge_chunk, n_aggregates, cost=cost)
        row_lengths, indices, weights = map(np.concatenate, zip(*chunks, strict=True))
        return CsrArrays(np.append(0, row_lengths).cumsum(dtype=np.int32), indices, weights)

    def split_tree(self, axes: Axes, tree: KdTreeArrays, levels: Sequence[np.ndarray]) -> None:
        """Split one level at a time, until every thread can split several complete subtrees."""
        for level, nodes in enumerate(levels):
            is_recursive = len(nodes) >= _MIN_SUBTREES_PER_THREAD * self.n_threads
            n_levels_to_split = len(levels) - level if is_recursive else 1
            blocks_per_node = int(tree.block_counts[0]) / len(nodes)
            cost = blocks_per_node / 8 * n_levels_to_split
            self.run_kernel(split_nodes, len(nodes), axes, tree, nodes, is_recursive, cost=cost)
            if is_recursive:
                return
