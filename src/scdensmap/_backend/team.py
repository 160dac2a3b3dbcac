"""The Python side of `_kernels/team.py`: the mailbox, and starting and stopping its workers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from concurrent.futures import Executor, Future
from threading import Lock

import numpy as np

from .._kernels import team as kernels

# For a smaller cost, claiming a chunk and moving its rows between caches takes too large a share.
_MIN_COST_PER_CHUNK = 10
_MAX_CHUNKS_PER_THREAD = 7
# The cost by which one more thread delays the others.
_COST_PER_THREAD = 6


class ThreadTeam:
    """Runs kernels that call `share_items` on the calling thread and on `workers`."""

    def __init__(self, workers: Sequence[Executor]) -> None:
        self._workers = workers
        self._futures: dict[int, Future[None]] = {}
        n_rows = kernels.HEADER_ROW_COUNT + len(workers) + 1
        self._mailbox = np.zeros(n_rows * kernels.ROW_LENGTH, np.int64)
        self._address = self._mailbox.ctypes.data
        self._mailbox_lock = Lock()

    def run_kernel(
        self,
        kernel: Callable[..., object],
        n_items: int,
        arguments: tuple[object, ...],
        total_cost: float,
    ) -> None:
        """Call `kernel(start, stop, *arguments)` on ranges that partition `range(n_items)`."""
        max_useful_threads = int((total_cost / _COST_PER_THREAD) ** 0.5)
        n_threads = min(len(self._workers) + 1, n_items, max_useful_threads)
        if n_threads < 2:
            kernel(0, n_items, *arguments)
            return
        with self._mailbox_lock:
            self._prepare_mailbox(n_threads, total_cost)
            kernel(-self._address, n_items, *arguments)

    def _prepare_mailbox(self, n_threads: int, total_cost: float) -> None:
        """Set the mailbox's chunking, and wake any of the workers that are asleep."""
        chunks_per_thread = max(int(total_cost / n_threads / _MIN_COST_PER_CHUNK).bit_length(), 1)
        self._mailbox[kernels.THREAD_COUNT] = n_threads
        self._mailbox[kernels.CHUNKS_PER_THREAD] = min(chunks_per_thread, _MAX_CHUNKS_PER_THREAD)
        self._mailbox[kernels.IS_CLOSED] = False
        for thread in range(1, n_threads):
            if thread not in self._futures or self._futures[thread].done():
                self._futures[thread] = self._workers[thread - 1].submit(self._serve_calls, thread)

    def _serve_calls(self, thread: int) -> None:
        """Poll the mailbox, which the reference to `self` keeps allocated."""
        kernels.serve_calls(self._address, thread)

    def stop_workers(self) -> None:
        """Make the workers return to their executors, without waiting for them."""
        self._mailbox[kernels.IS_CLOSED] = True
