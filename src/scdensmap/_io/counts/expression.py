"""Linear-scale expression, from raw counts or from normalized, logged or scaled values."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array, issparse

from ..matrices import load_array
from .decoding import (
    MAX_LOG_EXPRESSION,
    CountDecoder,
    OutputScale,
    detect_decoder,
    has_integer_values,
    has_invalid_values,
)
from .matrix import CountMatrix
from .slots import list_candidate_matrices
from .source import MAX_SUBSET_GENE_COUNT, read_depths_if_gene_subset

_CELLS_PER_CHUNK = 5000
# After scaling is inverted, values below this are zeros with rounding error.
_ZERO_TOLERANCE = 1e-3
_MIN_ZERO_FRACTION = 0.01


@dataclass(frozen=True)
class Expression:
    """A matrix whose decoded rows are proportional to each cell's counts."""

    matrix: CountMatrix
    depths: np.ndarray | None
    """The recorded depths if `matrix` is a gene subset. Rows then decode to the scale of counts."""

    @property
    def genes(self) -> pd.Index:
        """The names of the decoded columns."""
        return self.matrix.genes

    @property
    def is_subset_without_depths(self) -> bool:
        """Whether `matrix` may be a gene subset and the totals over all genes are unknown."""
        return len(self.genes) <= MAX_SUBSET_GENE_COUNT and self.depths is None

    def read_cells(self, cells: np.ndarray) -> ExpressionChunk:
        """Return the decoded rows of `cells`."""
        depths = None if self.depths is None else self.depths[cells]
        return ExpressionChunk(cells, self.genes, self.matrix.read_decoded_rows(cells), depths)

    def iterate_chunks(self) -> Iterator[ExpressionChunk]:
        """Yield all cells in order, at most `_CELLS_PER_CHUNK` at a time."""
        n_cells = len(self.matrix.cell_rows)
        for cells in np.array_split(np.arange(n_cells), 1 + n_cells // _CELLS_PER_CHUNK):
            yield self.read_cells(cells)


@dataclass(frozen=True)
class ExpressionChunk:
    """The decoded rows and the recorded depths of a subset of an `Expression`'s cells."""

    cells: np.ndarray
    genes: pd.Index
    rows: csr_array
    depths: np.ndarray | None

    def select_genes(self, requested_genes: pd.Index) -> csr_array:
        """Return a column for each of `requested_genes`, which is zero if the gene is missing.

        A duplicated gene name selects its first column.
        """
        if self.genes.equals(requested_genes):
            return self.rows
        unique_columns = np.flatnonzero(~self.genes.duplicated())
        indexer = self.genes[unique_columns].get_indexer(requested_genes)
        output_columns = np.flatnonzero(indexer >= 0)
        input_columns = unique_columns[indexer[output_columns]]
        selection = csr_array(
            (np.ones(len(output_columns), np.float32), (input_columns, output_columns)),
            shape=(len(self.genes), len(requested_genes)),
        )
        return self.rows @ selection

    def compute_totals(self, summed_genes: pd.Index | None) -> np.ndarray:
        """Return each cell's sum over `summed_genes`, or for None its depth over all genes."""
        if summed_genes is not None:
            return self.rows @ self.genes.isin(summed_genes).astype(float)
        totals = self.rows.sum(axis=1)
        return totals if self.depths is None else np.fmax(self.depths, totals)


@dataclass(frozen=True)
class _UnscaledView:
    """A view of `adata.X` that inverts `scanpy.pp.scale`. Clipped values remain clipped."""

    adata: AnnData
    is_centered: bool

    @property
    def shape(self) -> tuple[int, int]:
        return self.adata.shape

    def __getitem__(self, row_indices: np.ndarray) -> np.ndarray:
        scaled = load_array(self.adata.X[row_indices])  # type: ignore[index]
        if issparse(scaled):
            scaled = scaled.toarray()
        unscaled = scaled * self.adata.var["std"].to_numpy()
        if self.is_centered:
            unscaled = unscaled + self.adata.var["mean"].to_numpy()
        return np.where(unscaled > _ZERO_TOLERANCE, unscaled, 0)


def has_scaling_statistics(adata: AnnData) -> bool:
    """Return whether `var` has the columns "mean" and "std", which `scanpy.pp.scale` writes."""
    return {"mean", "std"} <= set(adata.var)


def _undo_scaling(adata: AnnData, matrix: CountMatrix) -> CountMatrix:
    """Return an unscaled view if `matrix` is `X` and `var` describes its current scaling."""
    if matrix.name != "X" or hasattr(adata, "mod") or not has_scaling_statistics(adata):
        return matrix
    values = matrix.sample_rows().toarray()
    mean = adata.var["mean"].to_numpy(float)[matrix.gene_columns]
    sd = adata.var["std"].to_numpy(float)[matrix.gene_columns]
    is_centered = bool((values < 0).any())
    if is_centered:
        # The correct statistics restore the zeros exactly, and produce no negative values.
        unscaled = values * sd + mean
        zero_fraction = (unscaled < _ZERO_TOLERANCE).mean()
        is_scaled = unscaled.min() > -_ZERO_TOLERANCE and zero_fraction > _MIN_ZERO_FRACTION
    else:
        observed_sd = values.std(axis=0)
        has_unit_sd = abs(observed_sd - 1).mean() < abs(observed_sd - sd).mean()
        is_scaled = has_unit_sd and not (values % 1 == 0).all()
    return replace(matrix, array=_UnscaledView(adata, is_centered)) if is_scaled else matrix


def _detect_log_base(adata: AnnData, sampled_rows: csr_array, *, is_integer: bool) -> float | None:
    """Return the base of the log that was applied to `sampled_rows`, or None if they are linear."""
    decoder = detect_decoder(sampled_rows)
    if decoder is not None:
        return decoder.log_base
    if not is_integer and sampled_rows.data.max() < MAX_LOG_EXPRESSION:
        return adata.uns.get("log1p", {}).get("base") or np.e
    return None


def find_expression(adata: AnnData) -> Expression | None:
    """Return the candidate matrix with the most genes that is nonnegative after unscaling."""
    for candidate in list_candidate_matrices(adata):
        if not len(candidate.genes):
            continue
        matrix = _undo_scaling(adata, candidate)
        sampled_rows = matrix.sample_rows()
        if has_invalid_values(sampled_rows):
            continue
        is_integer = has_integer_values(sampled_rows)
        log_base = _detect_log_base(adata, sampled_rows, is_integer=is_integer)
        linear = replace(matrix, decoder=CountDecoder(log_base, OutputScale.LINEAR))
        # Recorded depths are only comparable with values on the scale of counts.
        counts = linear
        if not is_integer:
            counts = replace(matrix, decoder=CountDecoder(log_base, OutputScale.APPROXIMATE_COUNTS))
        depths = read_depths_if_gene_subset(counts, adata)
        return Expression(linear if depths is None else counts, depths)
    return None
