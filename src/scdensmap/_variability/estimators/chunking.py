"""Applying a function to every unit, in chunks of bounded memory, on threads or as Dask tasks.

A function that runs as a task is pickled with the variables that it uses. So it must return all of
its results, and they must not be compared with the caller's objects by identity.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
from scipy.sparse import csr_array

from ..._arrays.selection import merge_indices
from ..._backend.cpu import CpuBackend
from ..design import Unit
from .inputs import ChunkFunction, CountSource, EstimatorInput

type UnitFunction[Result] = Callable[[Unit, np.ndarray, csr_array | None], Result]
type ProgressCallback = Callable[[int], object]

MAX_CELLS_PER_UNIT = 5000
"""With this many cells, a confidence interval is already within about 1% of its estimate."""
# A task has one thread, so counts that fit in one read are still divided among the workers.
_MIN_TASKS = 16


@dataclass(frozen=True)
class _LoadedCounts:
    """A `CountSource` for the sorted `cells` of `source`, whose stored `rows` are in memory."""

    source: CountSource
    cells: np.ndarray
    rows: csr_array
    cells_per_read = sys.maxsize
    uses_tasks = False

    def read_rows(self, cells: np.ndarray) -> csr_array:
        indices = np.searchsorted(self.cells, cells)
        assert np.array_equal(self.cells[indices], cells)
        return self.rows[indices]

    def map_rows[Result](
        self, function: ChunkFunction[Result], chunks: Sequence[np.ndarray], cpu: CpuBackend
    ) -> Iterator[Result]:
        # `read_rows` finds a chunk's cells among all rows, so they are not copied.
        return (function(index, self.cells, self.rows, cpu) for index in range(len(chunks)))

    def cache_rows(self, chunks: Sequence[np.ndarray], cpu: CpuBackend) -> nullcontext[CountSource]:
        return nullcontext(self)

    def decode_rows(self, rows: csr_array) -> csr_array:
        return self.source.decode_rows(rows)

    def select_genes(self, counts: csr_array) -> csr_array:
        return self.source.select_genes(counts)


def map_chunks[Result](
    function: Callable[[int, EstimatorInput, CpuBackend], Result],
    chunks: Sequence[np.ndarray],
    inputs: EstimatorInput,
    cpu: CpuBackend,
) -> Iterator[Result]:
    """Yield `function(index, inputs, cpu)` for each of `chunks`, which are sorted, distinct cells.

    The `inputs` that `function` receives have the counts of those cells in memory.
    """
    source = inputs.counts
    if source is None or not any(map(len, chunks)):
        return (function(index, inputs, cpu) for index in range(len(chunks)))

    def apply_function(index: int, cells: np.ndarray, rows: csr_array, cpu: CpuBackend) -> Result:
        return function(index, replace(inputs, counts=_LoadedCounts(source, cells, rows)), cpu)

    return source.map_rows(apply_function, chunks, cpu)


def subsample_cells(cells: np.ndarray, max_cells: int, inputs: EstimatorInput) -> np.ndarray:
    """Return the cells of a unit that `iterate_units` measures."""
    subsample_size = max(max_cells, 2 * inputs.min_cells)
    if len(cells) <= subsample_size:
        return cells
    return np.sort(inputs.create_rng(cells).choice(cells, subsample_size, replace=False))


def split_by_size(sizes: np.ndarray, chunk_size: float) -> list[slice]:
    """Return consecutive ranges of `sizes` that each sum to about `chunk_size`."""
    boundaries = np.flatnonzero(np.diff((np.cumsum(sizes) - sizes) // chunk_size)) + 1
    return [slice(start, stop) for start, stop in pairwise([0, *boundaries.tolist(), len(sizes)])]


def iterate_units[Result](
    function: UnitFunction[Result],
    units: list[Unit],
    max_cells: int,
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: ProgressCallback | None = None,
) -> Iterator[tuple[Unit, Result]]:
    """Yield each unit with at least `inputs.min_cells` cells, with `function(unit, cells, counts)`.

    `cells` is a subsample of the unit if the unit has more than `max_cells` cells. `counts` has
    all genes, whatever the gene mask. The caller must limit BLAS to one thread.
    """
    large_units = [unit for unit in units if len(unit.cells) >= inputs.min_cells]
    if advance_progress is not None:
        advance_progress(len(units) - len(large_units))
    if not large_units:
        return
    # A chunk has units with nearby row indices, because files are often sorted by sample.
    large_units.sort(key=lambda unit: unit.cells[len(unit.cells) // 2])
    unit_cells = [subsample_cells(unit.cells, max_cells, inputs) for unit in large_units]
    sizes, source = np.array([len(cells) for cells in unit_cells]), inputs.counts
    chunk_size = np.inf if source is None else source.cells_per_read
    advance_in_thread = advance_progress
    if source is not None and source.uses_tasks:
        chunk_size, advance_in_thread = min(chunk_size, sizes.sum() / _MIN_TASKS), None
    chunks = split_by_size(sizes, chunk_size)

    def map_chunk(index: int, inputs: EstimatorInput, cpu: CpuBackend) -> list[Result]:
        def apply_function(unit_index: int, _: CpuBackend) -> Result:
            if advance_in_thread is not None:
                advance_in_thread(1)
            cells, loaded = unit_cells[unit_index], inputs.counts
            counts = None if loaded is None else loaded.decode_rows(loaded.read_rows(cells))
            return function(large_units[unit_index], cells, counts)

        return cpu.map_jobs(apply_function, range(len(large_units))[chunks[index]])

    chunk_cells = [merge_indices(unit_cells[chunk]) for chunk in chunks]
    for chunk, results in zip(chunks, map_chunks(map_chunk, chunk_cells, inputs, cpu), strict=True):
        if advance_progress is not None and advance_in_thread is None:
            advance_progress(len(results))
        yield from zip(large_units[chunk], results, strict=True)


def map_units[Result](
    function: UnitFunction[Result],
    units: list[Unit],
    max_cells: int,
    inputs: EstimatorInput,
    cpu: CpuBackend,
    advance_progress: ProgressCallback | None = None,
) -> dict[Unit, Result]:
    """Return the results of `iterate_units` by unit."""
    return dict(iterate_units(function, units, max_cells, inputs, cpu, advance_progress))
