"""Detection and inversion of the transformations that were applied to UMI counts.

Decoding has up to three steps: undo the log, divide each cell by the value of a single molecule,
and round. `OutputScale` selects the last step to run. Matrices must have no explicit zeros.
"""

from __future__ import annotations

import math
from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from ..._arrays.sparse import repeat_per_entry, replace_data

# Upper bound of log-normalized expression. A matrix with larger values is not log-transformed.
MAX_LOG_EXPRESSION = 20
_LOG_BASES = (None, np.e, 2, 10)
# Fraction of the sampled cells that must be consistent with an encoding.
_MIN_CONSISTENT_CELL_FRACTION = 0.9
# With this fraction of integer cells, the others are from another assay, such as TPM among UMIs.
_MIN_INTEGER_CELL_FRACTION = 0.1
# Bound on a cell's mean distance from the nearest integer, which is 0.25 for random values.
_MAX_ROUNDING_ERROR = 0.03
_MAX_COUNT = 2**31
# Clipping by `scanpy.pp.scale` can push a cell's minimum below the value of a single molecule.
# The lower quartile of its nonzero values still equals that value.
_CLIPPING_ROBUST_QUANTILE = 0.25

# Estimated (fractional) counts in this open interval are treated as single molecules.
_SINGLE_MOLECULE_INTERVAL = (0.6, 1.25)
_MIN_SINGLE_MOLECULE_FRACTION = 0.2
# Estimated counts are mostly below the observed count, so this fractional part already rounds up.
_ROUND_UP_THRESHOLD = 0.25
# If a cell's single molecules have a lower mean value, all of its counts were scaled down.
_MIN_UNSCALED_MOLECULE_VALUE = 0.97
# Totals with a lower coefficient of variation are the result of normalization.
MIN_DEPTH_VARIATION = 0.01


class OutputScale(Enum):
    """The scale of the values that `CountDecoder.decode_rows` returns."""

    LINEAR = auto()
    """Proportional to the counts, with an unknown factor per cell."""
    APPROXIMATE_COUNTS = auto()
    """Unrounded counts, which tolerate values that `scanpy.pp.scale` has clipped."""
    INTEGER_COUNTS = auto()
    """Rounded counts. A cell whose counts cannot be recovered is empty."""


class CountDecoder(NamedTuple):
    """Converts stored values to `output_scale`, whatever size factor each cell has."""

    log_base: float | None = None
    output_scale: OutputScale = OutputScale.INTEGER_COUNTS
    allows_estimated_counts: bool = False
    """Whether a cell that is not a multiple of integer counts is rounded instead of zeroed."""
    has_fractional_counts: bool = False
    """Whether the sampled cells included estimated counts."""

    def decode_rows(self, rows: csr_array) -> csr_array:
        """Return `rows` on `output_scale`."""
        if self.output_scale is OutputScale.LINEAR:
            return _undo_log(rows, self.log_base)
        if self.output_scale is OutputScale.APPROXIMATE_COUNTS:
            return _scale_to_counts(rows, self.log_base, _CLIPPING_ROBUST_QUANTILE)

        counts, is_recovered = _recover_integer_counts(rows, self.log_base)
        if is_recovered.all():
            return replace_data(rows, counts)
        is_failed_entry = repeat_per_entry(~is_recovered, rows)
        if self.allows_estimated_counts:
            counts[is_failed_entry] = _round_estimated_counts(rows)[is_failed_entry]
        else:
            counts[is_failed_entry] = 0
        decoded_rows = replace_data(rows, counts).copy()  # `rows` shares the index arrays
        decoded_rows.eliminate_zeros()
        return decoded_rows


def _undo_log(rows: csr_array, log_base: float | None) -> csr_array:
    """Invert `log1p` in `log_base`. None means that `rows` is already linear."""
    if log_base is None:
        return rows
    return replace_data(rows, np.expm1(rows.data * math.log(log_base)))


def _compute_row_quantiles(rows: csr_array, quantile: float) -> np.ndarray:
    """Return a quantile of each row's stored values, without interpolation. Empty rows get 1."""
    if quantile == 0:  # the minimum needs no sorting
        minima = np.ones(rows.shape[0])
        is_nonempty = np.diff(rows.indptr) > 0
        minima[is_nonempty] = np.minimum.reduceat(rows.data, rows.indptr[:-1][is_nonempty])
        return minima
    quantiles = []
    for values in np.split(rows.data, rows.indptr[1:-1]):
        quantiles.append(np.sort(values)[int(quantile * len(values))] if len(values) else 1)
    return np.array(quantiles)


def _scale_to_counts(rows: csr_array, log_base: float | None, quantile: float) -> csr_array:
    """Undo the log, and divide each row by its single-molecule value: its `quantile`."""
    linear_rows = _undo_log(rows, log_base)
    molecule_values = _compute_row_quantiles(linear_rows, quantile)
    return replace_data(rows, linear_rows.data / repeat_per_entry(molecule_values, rows))


def _compute_row_sums(values: np.ndarray, rows: csr_array) -> np.ndarray:
    """Return the sum per row of `values`, which has one element per stored entry of `rows`."""
    sums = np.zeros(rows.shape[0])
    is_nonempty = np.diff(rows.indptr) > 0
    sums[is_nonempty] = np.add.reduceat(values, rows.indptr[:-1][is_nonempty])
    return sums


def _compute_row_means(values: np.ndarray, rows: csr_array) -> np.ndarray:
    return _compute_row_sums(values, rows) / np.maximum(np.diff(rows.indptr), 1)


def _flag_integer_rows(rows: csr_array) -> np.ndarray:
    return _compute_row_means(rows.data != np.rint(rows.data), rows) == 0


def _recover_integer_counts(
    rows: csr_array, log_base: float | None
) -> tuple[np.ndarray, np.ndarray]:
    """Return the count of each stored entry, and a mask of the rows whose counts are valid."""
    values = rows.data.astype(np.float64)
    if has_integer_values(rows):
        return values, np.ones(rows.shape[0], bool)

    # A wrong `log_base` can overflow. The resulting inf or NaN fails the checks below.
    with np.errstate(over="ignore", invalid="ignore"):
        unrounded = _scale_to_counts(replace_data(rows, values), log_base, quantile=0).data
        counts = np.rint(unrounded)
        is_valid = _compute_row_means(abs(unrounded - counts), rows) < _MAX_ROUNDING_ERROR
    # If a cell's minimum is a single molecule, then 1 is also its most frequent count.
    is_valid &= _compute_row_means(counts == 1, rows) >= _compute_row_means(counts == 2, rows)
    is_valid &= _compute_row_means(counts > _MAX_COUNT, rows) == 0

    is_integer_row = _flag_integer_rows(rows)
    counts = np.where(repeat_per_entry(is_integer_row, rows), values, counts)
    return counts, is_integer_row | is_valid


def _flag_single_molecules(rows: csr_array) -> np.ndarray:
    lower, upper = _SINGLE_MOLECULE_INTERVAL
    return (rows.data > lower) & (rows.data < upper)


def _round_estimated_counts(rows: csr_array) -> np.ndarray:
    """Round estimated counts to the observed counts, whose sampling noise they retain."""
    is_single = _flag_single_molecules(rows)
    with np.errstate(invalid="ignore"):  # NaN for a cell without single molecules
        single_fractions = _compute_row_means(is_single, rows)
        molecule_values = _compute_row_means(rows.data * is_single, rows) / single_fractions
    entry_scales = repeat_per_entry(molecule_values, rows)
    return np.where(
        entry_scales < _MIN_UNSCALED_MOLECULE_VALUE,
        np.rint(rows.data / entry_scales),
        np.floor(rows.data + 1 - _ROUND_UP_THRESHOLD),
    )


def _has_estimated_counts(rows: csr_array) -> bool:
    """Return whether the cells vary in depth and yet have many values near 1."""
    single_fractions = _compute_row_means(_flag_single_molecules(rows), rows)
    consistent_fraction = (single_fractions > _MIN_SINGLE_MOLECULE_FRACTION).mean()
    totals = rows.sum(axis=1)
    is_normalized = len(totals) > 1 and totals.std() < MIN_DEPTH_VARIATION * totals.mean()
    return bool(consistent_fraction >= _MIN_CONSISTENT_CELL_FRACTION and not is_normalized)


def has_integer_values(rows: csr_array) -> bool:
    """Return whether all stored values are integers."""
    return bool((rows.data == np.rint(rows.data)).all())


def has_invalid_values(rows: csr_array) -> bool:
    """Return whether any stored value is not positive and finite."""
    return rows.nnz > 0 and not 0 < rows.data.min() <= rows.data.max() < np.inf


def detect_decoder(sampled_rows: csr_array) -> CountDecoder | None:
    """Return a decoder that recovers integer counts from `sampled_rows`, or None if none does."""
    rows = sampled_rows[np.flatnonzero(np.diff(sampled_rows.indptr))]
    if not rows.nnz or has_invalid_values(rows):
        return None
    is_recovered = {}
    for base in _LOG_BASES:
        is_recovered[base] = _recover_integer_counts(rows, base)[1]
        if is_recovered[base].all():
            break
    best_base = max(is_recovered, key=lambda base: is_recovered[base].mean())
    fractional_rows = rows[np.flatnonzero(~is_recovered[None])]

    if fractional_rows.shape[0] == 0:
        # Cells outside `sampled_rows`, such as those of one donor, may still be estimated.
        decoder = CountDecoder(allows_estimated_counts=True)
    elif rows.data.max() > MAX_LOG_EXPRESSION and _has_estimated_counts(fractional_rows):
        decoder = CountDecoder(allows_estimated_counts=True, has_fractional_counts=True)
    elif (
        is_recovered[best_base].mean() >= _MIN_CONSISTENT_CELL_FRACTION
        or _flag_integer_rows(rows).mean() >= _MIN_INTEGER_CELL_FRACTION
    ):
        decoder = CountDecoder(best_base)
    else:
        return None
    is_binary = decoder.decode_rows(rows).max() <= 1
    return None if is_binary else decoder


def estimate_totals(rows: csr_array) -> np.ndarray | None:
    """Return the total count of each row, NaN if it is empty, or None unless `rows` encode counts.

    Unlike `detect_decoder` and `decode_rows`, it validates only one row.
    """
    n_values = np.diff(rows.indptr)
    if not rows.nnz or has_invalid_values(rows):
        return None
    # The row with most genes identifies the encoding. In a shallow one, all counts can be 1.
    decoder = detect_decoder(rows[[n_values.argmax()]])
    if decoder is None:
        return None
    linear_rows = _undo_log(rows, decoder.log_base)
    totals = _compute_row_sums(linear_rows.data, rows)
    if not (decoder.has_fractional_counts or has_integer_values(rows)):
        totals = totals / _compute_row_quantiles(linear_rows, 0)
    return np.where(n_values > 0, totals, np.nan)
