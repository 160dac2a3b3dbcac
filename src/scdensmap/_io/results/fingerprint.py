"""Row hashes that detect whether positions or labels have changed, in any order of the rows."""

from __future__ import annotations

import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from pandas.util import hash_pandas_object

# At most 1 MB. Older files have 256 hashes.
_MAX_STORED_HASHES = 2**18
_LABELS_PER_CHUNK = 2**18
_HASH_MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)


def _hash_rows(words: np.ndarray) -> np.ndarray:
    """Return a 31-bit hash of each row of a uint32 array. Stored fingerprints depend on it."""
    hashes = np.ones(len(words), np.uint64)
    for column in words.T:
        hashes = (hashes ^ column ^ (hashes >> np.uint64(32))) * _HASH_MULTIPLIER
    # 31-bit integers round-trip through every file format, and through R.
    return (hashes >> np.uint64(33)).astype(np.int32)


def _sum_hashes(hashes: np.ndarray) -> int:
    return int(hashes.sum(dtype=np.int64) % 2**31)


def encode_labels(labels: pd.Series | pd.Index) -> np.ndarray:
    """Return a row of two uint32 for each label, which does not depend on a categorical's codes."""
    # pandas copies every string that it hashes, which takes over 100 bytes for each.
    chunks = np.array_split(np.arange(len(labels)), 1 + len(labels) // _LABELS_PER_CHUNK)
    hashes = [hash_pandas_object(labels.take(chunk), index=False) for chunk in chunks]
    return np.concatenate(hashes)[:, None].view(np.uint32)


def compute_checksum(*encoded_columns: np.ndarray) -> int:
    """Return the checksum of the rows of a table, given `encode_labels` of each of its columns."""
    return _sum_hashes(_hash_rows(np.hstack(encoded_columns)))


def compute_array_checksum(*arrays: np.ndarray) -> int:
    """Return a 31-bit checksum of `arrays` in single precision, which depends on their order."""
    checksum = 0
    for array in arrays:
        dtype = np.float32 if array.dtype.kind == "f" else np.int32
        checksum = zlib.crc32(np.ascontiguousarray(array, dtype).data, checksum)
    return checksum >> 1


class Fingerprint(NamedTuple):
    """A summary of an array's row hashes. The field names are stored keys."""

    n_rows: int
    checksum: int
    smallest: np.ndarray
    """The smallest row hashes, in ascending order."""

    @classmethod
    def from_rows(cls, rows: np.ndarray) -> Fingerprint:
        """Return the fingerprint of `rows`, rounded to single precision."""
        hashes = _hash_rows(np.asarray(rows, np.float32).view(np.uint32))
        n_stored = min(_MAX_STORED_HASHES, len(rows))
        smallest = np.sort(np.partition(hashes, n_stored - 1)[:n_stored])
        return cls(len(rows), _sum_hashes(hashes), smallest)

    @classmethod
    def from_record(cls, record: Mapping[str, Any]) -> Fingerprint | None:
        """Return a stored fingerprint, or None if concatenation has dropped any of its fields."""
        return cls(**record) if set(record) == set(cls._fields) else None

    def contains_rows(self, other: Fingerprint) -> bool:
        """Return whether there is evidence that all rows of `other` are rows of this fingerprint.

        If not all hashes are stored, only the rows with a hash up to the largest stored one can be
        checked. There must be at least one.
        """
        if other.n_rows == self.n_rows:
            return other.checksum == self.checksum
        hashes = other.smallest
        if len(self.smallest) < self.n_rows:
            hashes = hashes[hashes <= self.smallest[-1]]
        return len(hashes) > 0 and bool(np.isin(hashes, self.smallest).all())
