"""Aligned and padded arrays, as the search kernels take them."""

from __future__ import annotations

import math

import numpy as np

from ..._backend.cpu import CpuBackend
from ..._kernels.simd import LANE_COUNT, count_blocks

_CACHE_LINE_BYTES = 64
# Copying this many values has a cost of 1 in `CpuBackend.run_kernel`.
_VALUES_PER_COST = 1000


def allocate_aligned(shape: tuple[int, ...], dtype: type[np.generic] = np.float32) -> np.ndarray:
    """Return an uninitialized array in which no vector load spans two cache lines."""
    n_bytes = math.prod(shape) * np.dtype(dtype).itemsize
    buffer = np.empty(n_bytes + _CACHE_LINE_BYTES, np.uint8)
    offset = -buffer.ctypes.data % _CACHE_LINE_BYTES
    return buffer[offset : offset + n_bytes].view(dtype).reshape(shape)


def convert_to_rows(points: np.ndarray, cpu: CpuBackend) -> np.ndarray:
    """Return `points` as C-contiguous float32. Each `take` from another layout copies all of it."""
    if points.flags.c_contiguous and points.dtype == np.float32:
        return points
    rows = np.empty(points.shape, np.float32)

    def copy_rows(start: int, stop: int) -> None:
        rows[start:stop] = points[start:stop]

    cpu.run_kernel(copy_rows, len(points), cost=points.shape[1] / _VALUES_PER_COST)
    return rows


def pad_columns(rows: np.ndarray) -> np.ndarray:
    """Return an aligned copy of `rows`, with zeros up to a multiple of `LANE_COUNT` columns."""
    padded = allocate_aligned((len(rows), count_blocks(rows.shape[1]) * LANE_COUNT))
    padded.fill(0)
    padded[:, : rows.shape[1]] = rows
    return padded


def take_blocks(points: np.ndarray, rows: np.ndarray) -> np.ndarray:
    """Return `points[rows]`, with the last repeated up to a multiple of `LANE_COUNT` rows."""
    padded_rows = rows.take(np.arange(count_blocks(len(rows)) * LANE_COUNT), mode="clip")
    return points.take(padded_rows, axis=0)
