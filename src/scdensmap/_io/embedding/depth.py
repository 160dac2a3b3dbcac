"""Reading the sequencing depths of a subsample of the cells, at little cost to an embedding."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from scipy.sparse import issparse

from ..counts.decoding import estimate_totals
from ..counts.matrix import CountMatrix
from ..counts.slots import list_candidate_matrices
from ..counts.source import MIN_GENE_COUNT, read_recorded_depths

_RECORDED_SUBSAMPLE_SIZE = 2000
# Reading a cell's counts costs about as much as embedding it, so only a fraction of cells is read.
_COUNT_SUBSAMPLE_FRACTION = 0.01
_MIN_COUNT_SUBSAMPLE_SIZE = 150


class SampledDepths(NamedTuple):
    """The indices of random cells, and their depths. NaN means unknown."""

    cells: np.ndarray
    depths: np.ndarray


def read_sampled_depths(adata: AnnData) -> SampledDepths:
    """Return a fixed subsample, which is empty if depths are unknown or slow to read."""
    cells = np.random.default_rng(0).choice(
        adata.n_obs, min(adata.n_obs, _RECORDED_SUBSAMPLE_SIZE), replace=False
    )
    depths = np.zeros(0)
    # The embedding does not need the counts, so invalid ones must not make it fail.
    with suppress(TypeError, ValueError):
        depths = _read_depths(adata, cells)
    return SampledDepths(cells[: len(depths)], depths)


def _read_depths(adata: AnnData, cells: np.ndarray) -> np.ndarray:
    """Return the depths of the first `cells`, which may be none of them. NaN means unknown."""
    recorded_depths = read_recorded_depths(adata)
    if recorded_depths is not None and np.isfinite(recorded_depths).any():
        return recorded_depths[cells]
    subsample_size = max(int(_COUNT_SUBSAMPLE_FRACTION * adata.n_obs), _MIN_COUNT_SUBSAMPLE_SIZE)
    for matrix in filter(_has_fast_row_access, list_candidate_matrices(adata)):
        totals = _read_totals(matrix, cells[:subsample_size])
        if totals is not None:
            return totals
    return np.zeros(0)


def _has_fast_row_access(matrix: CountMatrix) -> bool:
    """Return whether `matrix` is CSR in memory. Dense rows would add a tenth to the run time."""
    return issparse(matrix.array) and matrix.array.format == "csr"


def _read_totals(matrix: CountMatrix, cells: np.ndarray) -> np.ndarray | None:
    """Return the total counts of `cells`, or None if `matrix` does not hold counts.

    `find_counts` and exact decoding would add a quarter to the run time of a small data set.
    """
    if len(matrix.gene_columns) < MIN_GENE_COUNT:
        return None
    order = np.argsort(cells)  # `read_rows` is fastest for increasing rows.
    rows = matrix.canonicalize_rows(matrix.read_rows(cells[order]))
    totals = estimate_totals(rows)
    return None if totals is None else totals[np.argsort(order)]
