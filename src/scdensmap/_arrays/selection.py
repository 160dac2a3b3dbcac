"""Deterministic sampling and partial sorting of indices."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

LOW_32_BITS = 2**32 - 1
"""The mask that extracts the low half of a sort key that packs two integers into 64 bits."""


def sample_indices(n_rows: int, size: int) -> np.ndarray:
    """Return up to `size` distinct row indices in random order, drawn with a fixed seed."""
    return np.random.default_rng(0).permutation(n_rows)[:size]


def merge_indices(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """Return the sorted union of `arrays`. `np.unique` hashes, which is much slower here."""
    indices = np.sort(np.concatenate(arrays))
    return np.concatenate([indices[:1], indices[1:][indices[1:] != indices[:-1]]])


def argsort_smallest(matrix: np.ndarray, k: int) -> np.ndarray:
    """Return the column indices of the `k` smallest values of each row, by ascending value."""
    columns = np.argpartition(matrix, k - 1, axis=1)[:, :k]
    order = np.argsort(np.take_along_axis(matrix, columns, axis=1), axis=1)
    return np.take_along_axis(columns, order, axis=1)


def sort_pairs(keys: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return two 32-bit matrices with each row sorted by `keys`, which must not be negative."""
    pairs = keys.view(np.int32).astype(np.int64) << 32 | values.view(np.uint32)
    pairs.sort(axis=1)
    sorted_keys, sorted_values = (pairs >> 32).astype(np.int32), pairs.astype(np.uint32)
    return sorted_keys.view(keys.dtype), sorted_values.view(values.dtype)
