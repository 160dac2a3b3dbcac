"""The task graph that gathers scattered rows of a Dask array into chunks.

The rows reach their tasks by a shuffle in stages. Each stage joins small pieces and splits them
into at most `_MAX_BRANCHES`, so the number of tasks grows as n log n with the number of rows. With
one stage, as in `dask.array.shuffle`, it would be the product of the input and output chunks.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from itertools import pairwise
from typing import Any, NamedTuple
from uuid import uuid4

import numpy as np
from dask.array.optimization import optimize
from dask.task_spec import Task, TaskRef
from scipy.sparse import csr_array, hstack, vstack

from ..._variability.design import split_by_code
from ..._variability.estimators.chunking import split_by_size
from ..matrices import read_sparse_rows

_MAX_BRANCHES = 16


class CachedBlock(NamedTuple):
    """Rows that follow those of the array. `rows` is a `csr_array`, or a cluster's future of it."""

    rows: Any
    row_count: int


class _Piece(NamedTuple):
    """Some requested rows. `positions` are their sorted indices among those of all chunks."""

    positions: np.ndarray
    rows: Any
    """A `csr_array` in a task, and the `TaskRef` of its piece in the client."""


def _select_rows(positions: np.ndarray, row_indices: np.ndarray, block: Any) -> _Piece:
    return _Piece(positions, read_sparse_rows(block, row_indices))


def _join_columns(*pieces: _Piece) -> _Piece:
    return _Piece(pieces[0].positions, hstack([piece.rows for piece in pieces], format="csr"))


def _join_pieces(*pieces: _Piece) -> _Piece:
    positions = np.concatenate([piece.positions for piece in pieces])
    order = np.argsort(positions, kind="stable")
    return _Piece(positions[order], vstack([piece.rows for piece in pieces], format="csr")[order])


def _slice_piece(piece: _Piece, start: int, stop: int) -> _Piece:
    return _Piece(piece.positions[start:stop], piece.rows[start:stop])


def _gather_rows(*pieces: _Piece) -> csr_array:
    return _join_pieces(*pieces).rows


def narrow_indices(indices: np.ndarray) -> np.ndarray:
    """Return `indices` in the smallest type, because the client and scheduler copy the graph."""
    return indices.astype(np.min_scalar_type(indices.max(initial=0)))


class ShuffleGraph:
    """A task graph that gathers consecutive ranges of `row_indices`, divided at `offsets`.

    An index counts the rows of `array` and then those of `cached_blocks`. -1 gives an empty row.
    """

    def __init__(
        self,
        array: Any,
        cached_blocks: list[CachedBlock],
        row_indices: np.ndarray,
        offsets: np.ndarray,
    ) -> None:
        self.tasks: dict[Any, Any] = dict(array.__dask_graph__())
        self._token, self._offsets = uuid4().hex, offsets
        self._piece_size = np.diff(offsets).max()
        blocks = [[TaskRef(key) for key in keys] for keys in array.__dask_keys__()]
        blocks += [[block.rows] for block in cached_blocks]
        starts = np.cumsum([0, *array.chunks[0], *(block.row_count for block in cached_blocks)])
        pieces = list(self._select_pieces(blocks, starts, row_indices))
        routed_pieces = self._route_pieces(pieces, range(len(offsets) - 1))
        self.chunk_rows: list[TaskRef] = []
        """The task that returns the rows of each chunk."""
        for chunk_pieces, (start, stop) in zip(routed_pieces, pairwise(offsets), strict=True):
            arguments = [piece.rows for piece in chunk_pieces]
            missing = start + np.flatnonzero(row_indices[start:stop] < 0)
            if len(missing) or not arguments:
                empty_rows = csr_array((len(missing), array.shape[1]), dtype=np.float32)
                arguments.append(_Piece(missing, empty_rows))
            self.chunk_rows.append(self.add_task(_gather_rows, *arguments))

    def add_task(self, function: Callable[..., Any], *arguments: object) -> TaskRef:
        """Add a call of `function`, whose name is that of the task in Dask's dashboard."""
        key = f"scdensmap{function.__name__}-{self._token}", len(self.tasks)
        self.tasks[key] = Task(key, function, *arguments)
        return TaskRef(key)

    def optimize_tasks(self, outputs: list[TaskRef]) -> tuple[dict[Any, Any], list[Any]]:
        """Return the tasks that `outputs` need, with linear chains fused, and the output keys."""
        keys = [output.key for output in outputs]
        return optimize(self.tasks, keys), keys

    def _select_pieces(
        self, blocks: list[list[Any]], block_starts: np.ndarray, row_indices: np.ndarray
    ) -> Iterator[_Piece]:
        """Yield the requested rows of each row of `blocks`, which has a block per column range."""
        block_rows = np.searchsorted(block_starts, row_indices, "right") - 1
        all_positions = narrow_indices(np.arange(len(row_indices)))
        for block_row, positions in split_by_code(all_positions, block_rows):
            for part in np.array_split(positions, -(-len(positions) // self._piece_size)):
                indices = narrow_indices(row_indices[part] - block_starts[block_row])
                tasks = [
                    self.add_task(_select_rows, part, indices, block) for block in blocks[block_row]
                ]
                task = tasks[0] if len(tasks) == 1 else self.add_task(_join_columns, *tasks)
                yield _Piece(part, task)

    def _join_small_pieces(self, pieces: list[_Piece]) -> Iterator[_Piece]:
        sizes = np.array([len(piece.positions) for piece in pieces])
        for indices in split_by_size(sizes, self._piece_size):
            if len(parts := pieces[indices]) < 2:
                yield from parts
            else:
                positions, references = zip(*parts, strict=True)
                task = self.add_task(_join_pieces, *references)
                yield _Piece(np.sort(np.concatenate(positions)), task)

    def _route_pieces(self, pieces: list[_Piece], chunks: range) -> Iterator[list[_Piece]]:
        """Yield the pieces of each of `chunks`, whose rows are in `pieces`."""
        if len(chunks) == 1:
            yield pieces
            return
        step = -(-len(chunks) // _MAX_BRANCHES)
        branches = [chunks[start : start + step] for start in range(0, len(chunks), step)]
        bounds = self._offsets[[*(branch.start for branch in branches), chunks.stop]]
        pieces_by_branch: list[list[_Piece]] = [[] for _ in branches]
        mixed_pieces: list[_Piece] = []
        for piece in pieces:  # One that belongs to a single branch is not copied.
            first, last = np.searchsorted(bounds, piece.positions[[0, -1]], "right") - 1
            (pieces_by_branch[first] if first == last else mixed_pieces).append(piece)
        for positions, reference in self._join_small_pieces(mixed_pieces):
            ranges = pairwise(np.searchsorted(positions, bounds).tolist())
            for branch_pieces, (start, stop) in zip(pieces_by_branch, ranges, strict=True):
                if start < stop:
                    task = self.add_task(_slice_piece, reference, start, stop)
                    branch_pieces.append(_Piece(positions[start:stop], task))
        for branch, branch_pieces in zip(branches, pieces_by_branch, strict=True):
            yield from self._route_pieces(branch_pieces, branch)
