"""Running a function on scattered rows of a Dask array, so that only its results are returned."""

from __future__ import annotations

import pickle
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from threading import Lock
from typing import Any

import cloudpickle
import dask
import numpy as np
from dask.base import get_scheduler
from scipy.sparse import csr_array
from threadpoolctl import ThreadpoolController

from ..._backend.cpu import CpuBackend
from ..._variability.estimators.chunking import split_by_size
from ..._variability.estimators.inputs import ChunkFunction
from .shuffle import CachedBlock, ShuffleGraph, narrow_indices


class _SharedBlasLimit:
    """Limits BLAS, whose setting is process-wide, to one thread until the last task exits.

    `limit_blas_threads` holds its lock throughout, which would serialize a worker's threads.
    """

    def __init__(self) -> None:
        self._lock, self._stack, self._task_count = Lock(), ExitStack(), 0

    def __enter__(self) -> None:
        with self._lock:
            blas = ThreadpoolController().select(user_api="blas")
            # An existing limit is not restored later, because its owner may have ended it by then.
            if any(library["num_threads"] > 1 for library in blas.info()):
                self._stack.enter_context(blas.limit(limits=1))
            self._task_count += 1

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._task_count -= 1
            if not self._task_count:
                self._stack.close()


_BLAS_LIMIT = _SharedBlasLimit()


def _load_function(payload: np.ndarray) -> Any:
    return pickle.loads(payload.data)


def _run_chunk[Result](
    function: ChunkFunction[Result], index: int, cells: np.ndarray, rows: csr_array
) -> Result:
    with _BLAS_LIMIT, CpuBackend(1) as cpu:
        return function(index, cells.astype(int), rows, cpu)


@contextmanager
def _submit_tasks(client: Any, tasks: dict[Any, Any], keys: list[Any]) -> Iterator[list[Any]]:
    """Yield a list with the future of each of `keys`. Those still in it on exit are canceled."""
    # The graph has the cells' indices. Data that is scattered instead would be lost with a worker.
    with dask.config.set({"distributed.admin.large-graph-warning-threshold": "1 TB"}):
        futures = client.get(tasks, keys, sync=False)
    del tasks  # Otherwise, this generator would keep the graph in memory.
    try:
        yield futures
    finally:
        if futures:  # After an error or an interrupt, its traceback would keep them running.
            client.cancel(futures)


@dataclass(frozen=True)
class DaskRows:
    """The rows of a Dask array, for tasks on Dask's current scheduler.

    A cluster reads `array` once per call, because its workers spill to disk. A local scheduler
    cannot, so it reads `array` again for every `max_local_cells` cells.
    """

    array: Any
    cell_rows: np.ndarray
    """The row of each cell in `array` followed by `cached_blocks`, or -1 for an empty row."""
    max_local_cells: int
    cached_blocks: list[CachedBlock] = field(default_factory=list)

    def map_rows[Result](
        self, function: ChunkFunction[Result], chunks: Sequence[np.ndarray], cpu: CpuBackend
    ) -> Iterator[Result]:
        """Yield the result of `function` for each of `chunks`."""
        # As bytes, the function is sent once, and the scheduler does not have to unpickle it.
        # Dask transfers an array of them without the copies that it makes of a `bytes` object.
        payload = np.frombuffer(cloudpickle.dumps(function), np.uint8)

        def build_tasks(indices: range) -> tuple[dict[Any, Any], list[Any]]:
            graph = self._build_graph([chunks[index] for index in indices])
            loaded_function = graph.add_task(_load_function, payload)
            outputs = [
                graph.add_task(
                    _run_chunk, loaded_function, index, narrow_indices(chunks[index]), rows
                )
                for index, rows in zip(indices, graph.chunk_rows, strict=True)
            ]
            return graph.optimize_tasks(outputs)

        indices = range(len(chunks))
        if (client := self._find_client()) is None:
            sizes = np.array([len(cells) for cells in chunks])
            for part in split_by_size(sizes, self.max_local_cells):
                yield from self._compute_locally(*build_tasks(indices[part]), cpu)
            return
        with _submit_tasks(client, *build_tasks(indices)) as futures:
            futures.reverse()
            while futures:
                yield futures[-1].result()
                futures.pop()

    @contextmanager
    def cache_rows(self, chunks: Sequence[np.ndarray], cpu: CpuBackend) -> Iterator[DaskRows]:
        """Yield the same rows, with a cached block for each of `chunks`.

        A cluster keeps them on its workers. A local scheduler caches nothing unless all fit.
        """
        client, cell_count = self._find_client(), sum(map(len, chunks))
        if not cell_count or (client is None and cell_count > self.max_local_cells):
            yield self
            return

        def build_tasks() -> tuple[dict[Any, Any], list[Any]]:
            graph = self._build_graph(chunks)
            return graph.optimize_tasks(graph.chunk_rows)

        with ExitStack() as stack:
            if client is None:
                rows = self._compute_locally(*build_tasks(), cpu)
            else:
                rows = stack.enter_context(_submit_tasks(client, *build_tasks()))
            first_row = self.array.shape[0] + sum(block.row_count for block in self.cached_blocks)
            cell_rows = self.cell_rows.copy()
            cell_rows[np.concatenate(chunks)] = first_row + np.arange(cell_count)
            blocks = [*self.cached_blocks, *map(CachedBlock, rows, map(len, chunks))]
            yield replace(self, cell_rows=cell_rows, cached_blocks=blocks)

    def _find_client(self) -> Any:
        """Return the current `distributed.Client`, or None for a local scheduler."""
        return getattr(get_scheduler(collections=[self.array]), "__self__", None)

    def _compute_locally(self, tasks: dict[Any, Any], keys: list[Any], cpu: CpuBackend) -> Any:
        with dask.config.set(num_workers=cpu.n_threads):
            return get_scheduler(collections=[self.array])(tasks, keys)

    def _build_graph(self, chunks: Sequence[np.ndarray]) -> ShuffleGraph:
        row_indices = self.cell_rows[np.concatenate(chunks)]
        offsets = np.cumsum([0, *map(len, chunks)])
        return ShuffleGraph(self.array, self.cached_blocks, row_indices, offsets)
