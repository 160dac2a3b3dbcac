"""The layout of inverted lists in memory, and the quantization of their residuals.

Each coordinate is rounded up or down at random, with the probabilities that make it unbiased. For
any data, the error of the dot product of x and y is then a sum of independent terms. By Hoeffding's
inequality, it exceeds `c * sqrt(|x|² + |y|²)` with a probability below `exp(-2 c²)`.
"""

from __future__ import annotations

import numpy as np

from ..._arrays.sparse import build_membership_matrix
from ..._backend.cpu import CpuBackend
from ..._kernels.search import (
    MIN_SQUARED_NORM,
    MISSING_SQUARED_DISTANCE,
    NORM_FACTOR,
    QUANTIZED_QUERY_NORM,
    InvertedLists,
)
from ..._kernels.search_intrinsics import SLOTS_PER_BLOCK
from ..._kernels.simd import LANE_COUNT
from .buffers import allocate_aligned, pad_columns

# This is c. It amounts to 6 standard deviations if the fractional parts are uniform.
_ERROR_MARGIN = 2.5
# Queries are stored as unsigned bytes, with this value for 0.
_QUERY_ZERO = 128
# With these limits, the product of a query with a pair of coordinates, or with all, fits int16.
_MAX_PAIR_SUM = 126
_MAX_POINT_NORM = 240
_VALUES_PER_CHUNK = 2**17


def _quantize_residuals(
    residuals: np.ndarray, dither: np.ndarray, is_point: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """Return the blocks and the terms that `filter_block` takes, and overwrite `residuals`.

    `residuals` has an even number of rows, and one column per slot.
    """
    squared_norms = np.einsum("ij,ij->j", residuals, residuals)
    magnitudes = abs(residuals)
    scales = np.maximum(
        np.sqrt(squared_norms + MIN_SQUARED_NORM) / _MAX_POINT_NORM,
        (magnitudes[::2] + magnitudes[1::2]).max(axis=0) / _MAX_PAIR_SUM,
    )
    residuals /= scales
    residuals += dither[:, None]
    rounded = np.floor(residuals, out=residuals)
    integers = rounded.astype(np.int16)
    pairs = (integers[::2] & 255 | integers[1::2] << 8).view(np.int32)
    blocks = pairs.reshape(len(pairs), -1, LANE_COUNT).swapaxes(0, 1)

    total_norms = np.sqrt(np.einsum("ij,ij->j", rounded, rounded) + QUANTIZED_QUERY_NORM**2)
    margins = np.ceil(_ERROR_MARGIN * total_norms).astype(np.int16)
    offsets = margins - _QUERY_ZERO * integers.sum(axis=0, dtype=np.int16)  # May wrap around.
    fields = (
        np.where(is_point, squared_norms * NORM_FACTOR, MISSING_SQUARED_DISTANCE),
        scales * is_point,
        offsets.view(np.float32),
    )
    return blocks, np.hstack([field.reshape(len(blocks), -1) for field in fields])


def _assign_slots(labels: np.ndarray, n_lists: int) -> tuple[np.ndarray, np.ndarray]:
    """Return `InvertedLists.offsets` and `InvertedLists.point_indices`."""
    list_sizes = np.bincount(labels, minlength=n_lists)
    offsets = np.append(0, -(-list_sizes // SLOTS_PER_BLOCK)).cumsum()
    preceding_padding = offsets[:-1] * SLOTS_PER_BLOCK - (list_sizes.cumsum() - list_sizes)
    slots = np.arange(len(labels)) + np.repeat(preceding_padding, list_sizes)
    point_indices = np.full(offsets[-1] * SLOTS_PER_BLOCK, -1, np.int32)
    point_indices[slots] = build_membership_matrix(labels).indices
    return offsets, point_indices


def build_lists(
    points: np.ndarray,
    centroids: np.ndarray,
    labels: np.ndarray,
    rng: np.random.Generator,
    cpu: CpuBackend,
) -> InvertedLists:
    """Return `points` in the lists of their `labels`."""
    offsets, point_indices = _assign_slots(labels, len(centroids))
    block_lists = np.repeat(np.arange(len(centroids)), np.diff(offsets))
    padded_centroids = pad_columns(centroids)
    n_blocks, width = len(block_lists), padded_centroids.shape[1]
    n_pairs = (points.shape[1] + 1) // 2
    point_dither = rng.random(2 * n_pairs, np.float32)
    lists = InvertedLists(
        offsets=offsets,
        centroids=padded_centroids,
        points=allocate_aligned((len(point_indices), width)),
        point_indices=point_indices,
        residuals=allocate_aligned((n_blocks, n_pairs, LANE_COUNT), np.int32),
        terms=allocate_aligned((n_blocks, 5 * LANE_COUNT)),
        query_shifts=_QUERY_ZERO + rng.random((1, width), np.float32),
    )
    chunk_size = 1 + _VALUES_PER_CHUNK // (width * SLOTS_PER_BLOCK)

    def fill_blocks(start: int, stop: int) -> None:
        for chunk_start in range(start, stop, chunk_size):
            blocks = slice(chunk_start, min(chunk_start + chunk_size, stop))
            slots = slice(blocks.start * SLOTS_PER_BLOCK, blocks.stop * SLOTS_PER_BLOCK)
            lists.points[slots] = rows = pad_columns(points.take(point_indices[slots], axis=0))
            row_blocks = rows.reshape(-1, SLOTS_PER_BLOCK, width)
            row_blocks -= padded_centroids[block_lists[blocks], None]
            residuals = rows[:, : 2 * n_pairs].T.copy()
            lists.residuals[blocks], lists.terms[blocks] = _quantize_residuals(
                residuals, point_dither, point_indices[slots] >= 0
            )

    cpu.run_kernel(fill_blocks, n_blocks, cost=width / 10)
    return lists
