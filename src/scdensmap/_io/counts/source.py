"""Locating the UMI counts and the sequencing depths of an AnnData or a MuData."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import groupby
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_array

from ..._variability.estimators.screening import (
    flag_read_cells,
    has_leveled_totals,
    has_rescaled_counts,
)
from ..messages import format_option
from ..reporting import log_notice
from .decoding import MIN_DEPTH_VARIATION, detect_decoder, has_integer_values
from .matrix import MAX_SAMPLED_CELLS, CountMatrix
from .slots import (
    is_named_like_counts,
    iterate_matrices,
    iterate_numeric_columns,
    list_candidate_matrices,
)

_DEPTH_COLUMN_PATTERN = re.compile(
    r"((rna|gex):)?(total_counts|n_counts|nCount_(RNA|Spatial|originalexp)|raw_sum"
    r"|(n|num|total)?_?umis?(_?counts?)?|library_size)",
    re.IGNORECASE,
)
_CORRECTED_TOTAL_PATTERN = re.compile(r"(\w+:)?nCount_SCT")
# An integer matrix with fewer variables more likely holds intensities than a transcriptome.
MIN_GENE_COUNT = 100
# A matrix with at most this many genes may be a subset, such as the highly variable genes.
MAX_SUBSET_GENE_COUNT = 5000
# A gene subset holds less than this fraction of the recorded depth.
_MAX_SUBSET_DEPTH_FRACTION = 0.9
_MIN_INTEGER_DEPTH_FRACTION = 0.9
# A few failed wells of a read-based assay can pass for UMI cells.
_MAX_READ_CELL_FRACTION = 0.95
# Rescaling adds nonzero values to cells below the target depth, and to no others.
_MIN_COVERED_CELL_FRACTION = 0.25
# A correction keeps this fraction of the nonzero values. A denser layer is more likely imputed.
_MIN_RETAINED_FRACTION = 0.5
_NONZEROS_PER_READ = 2**25
GENE_SUBSET_NOTE = (
    "The counts cover a subset of the genes, so the result describes only those genes and can "
    "differ from the result for all genes. Use the full count matrix if it is available."
)


class CountsNotFoundError(ValueError):
    """The object has no usable UMI counts. The message gives the cause for each candidate."""


class _Candidate(NamedTuple):
    """A matrix, and its stored values for the sampled cells."""

    matrix: CountMatrix
    rows: csr_array

    @classmethod
    def from_matrix(cls, matrix: CountMatrix) -> _Candidate:
        is_numeric = np.dtype(matrix.array.dtype).kind in "iuf"
        shape = len(matrix.sampled_cells), len(matrix.genes)
        return cls(matrix, matrix.sample_rows() if is_numeric else csr_array(shape))

    def is_origin_of(self, other: _Candidate) -> bool:
        """Return whether `other` can be a correction or a normalization of these values.

        They are then integers, and nonzero wherever `other` is, unlike spliced or ambient counts.
        """
        if (
            not has_integer_values(self.rows)
            or other.rows.nnz < _MIN_RETAINED_FRACTION * self.rows.nnz
        ):
            return False
        n_covered = self.rows.multiply(other.rows).count_nonzero(axis=1)
        n_values = np.diff(other.rows.indptr)
        n_covered_cells = np.count_nonzero((n_covered == n_values) & (n_values > 0))
        return bool(n_covered_cells > _MIN_COVERED_CELL_FRACTION * np.count_nonzero(n_values))


def _rank_candidates(
    matrices: Iterable[CountMatrix], other_layers: Iterable[CountMatrix]
) -> Iterator[_Candidate]:
    """Yield `matrices`, and those of `other_layers` that `X` derives from, least processed first.

    `matrices` must be sorted by decreasing number of genes. Among those with equally many, stored
    integers come first, by decreasing number of nonzero values, which a correction lowers.
    """
    for _, equal_matrices in groupby(matrices, key=lambda matrix: len(matrix.genes)):
        candidates = [_Candidate.from_matrix(matrix) for matrix in equal_matrices]
        if x_candidate := next((item for item in candidates if item.matrix.name == "X"), None):
            layers = map(_Candidate.from_matrix, other_layers)
            candidates.extend(layer for layer in layers if layer.is_origin_of(x_candidate))
        yield from sorted(
            candidates, key=lambda item: (not has_integer_values(item.rows), -item.rows.nnz)
        )


def _matches_corrected_totals(adata: AnnData, cells: np.ndarray, counts: csr_array) -> bool:
    """Return whether `counts` have the totals that Seurat recorded after SCTransform."""
    totals = counts.sum(axis=1)
    columns = iterate_numeric_columns(adata, _CORRECTED_TOTAL_PATTERN)
    is_match = any((column[cells] == totals).mean() > 0.5 for column in columns)
    # With `do.correct.umi = FALSE`, that column holds the totals of the original counts.
    return is_match and has_leveled_totals(counts)


def _attach_decoder(adata: AnnData, candidate: _Candidate) -> CountMatrix:
    """Return the matrix with what its sample determines, or raise `CountsNotFoundError`."""
    matrix, rows = candidate
    decoder = detect_decoder(rows)
    if decoder is None:
        raise CountsNotFoundError(
            f"{matrix.name!r} does not hold UMI counts, either raw or (log-)normalized. Counts "
            "that were fractional before normalization cannot be recovered."
        )
    counts = decoder.decode_rows(rows)
    indices = np.flatnonzero(np.diff(counts.indptr))
    is_read = flag_read_cells(counts[indices])
    if is_read.mean() > _MAX_READ_CELL_FRACTION:
        raise CountsNotFoundError(
            f"{matrix.name!r} appears to hold read counts, as from Smart-seq2, instead of UMIs. "
            "Their technical noise cannot be separated from biological variation. If a few cells "
            "have UMIs, subset the object to them."
        )
    indices = indices[~is_read]
    cells, counts = matrix.sampled_cells[indices], counts[indices]
    if _matches_corrected_totals(adata, cells, counts) or has_rescaled_counts(counts):
        raise CountsNotFoundError(
            f"{matrix.name!r} holds counts that were rescaled and rounded, such as SCTransform's "
            "corrected counts, so their noise is not that of counting. Add the original counts as "
            "the layer 'counts'. In Seurat, they are in the assay 'RNA'."
        )
    if is_read.any():
        log_notice(
            f"About {is_read.mean():.1%} of the cells in {matrix.name!r} hold read counts instead "
            "of UMIs. They are left out wherever variability is measured in counts."
        )
    # All features are read, so extrapolate from the density of the gene columns.
    n_sampled_values = rows.shape[0] * len(matrix.genes)
    nonzeros_per_cell = 1 + rows.nnz * matrix.array.shape[1] // n_sampled_values
    cells_per_read = _NONZEROS_PER_READ // nonzeros_per_cell
    return replace(matrix, decoder=decoder, cells_per_read=cells_per_read, cached_sample=rows)


def find_counts(adata: AnnData, counts_layer: str | None) -> CountMatrix:
    """Return the matrix named `counts_layer`, or by default the least processed UMI counts.

    Raise `CountsNotFoundError` if there is no such matrix.
    """
    matrices = list(iterate_matrices(adata))
    candidates = list_candidate_matrices(adata)
    other_layers = [matrix for matrix in matrices if not is_named_like_counts(matrix)]
    if counts_layer is not None:
        names = sorted({matrix.name for matrix in matrices})
        if counts_layer not in names:
            raise ValueError(
                f"{format_option('counts_layer')} must be one of {names}, not {counts_layer!r}."
            )
        # A layer can be named "raw" too.
        candidates = [item for item in (*candidates, *other_layers) if item.name == counts_layer]
        other_layers = []

    reasons = []
    for candidate in _rank_candidates(candidates, other_layers):
        if counts_layer is None and len(candidate.matrix.genes) < MIN_GENE_COUNT:
            reasons.append(
                f"{candidate.matrix.name!r} has fewer than {MIN_GENE_COUNT} genes. If it holds "
                f"counts, pass its name as {format_option('counts_layer')}."
            )
            continue
        try:
            return _attach_decoder(adata, candidate)
        except CountsNotFoundError as error:
            reasons.append(str(error))

    if other_layers:
        reasons.append(
            f"If one of the layers {[layer.name for layer in other_layers]} holds counts, pass its "
            f"name as {format_option('counts_layer')}."
        )
    if hasattr(adata, "mod") and not matrices:
        reasons.append("In a MuData, the counts must be in a modality named 'rna' or 'gex'.")
    raise CountsNotFoundError(" ".join(reasons) or "This object has no expression matrix.")


def _is_depth_column(values: np.ndarray) -> bool:
    """Return whether `values` are mostly integers and vary, unlike totals after normalization."""
    return bool(
        len(values)
        and (values % 1 == 0).mean() > _MIN_INTEGER_DEPTH_FRACTION
        and values.std() > MIN_DEPTH_VARIATION * values.mean()
    )


def read_recorded_depths(adata: AnnData) -> np.ndarray | None:
    """Return the depths in `obs`, NaN where unknown, or None if no column is named like a depth.

    If all such columns hold totals that were computed after normalization, every depth is NaN.
    """
    columns = list(iterate_numeric_columns(adata, _DEPTH_COLUMN_PATTERN))
    for depths in columns:
        is_valid = (depths > 0) & (depths < np.inf)
        if _is_depth_column(depths[is_valid]):
            return np.where(is_valid, depths, np.nan)
    return np.full(adata.n_obs, np.nan) if columns else None


def read_depths_if_gene_subset(counts: CountMatrix, adata: AnnData) -> np.ndarray | None:
    """Return the recorded depths if they show that `counts` is a gene subset, and else None."""
    if len(counts.genes) > MAX_SUBSET_GENE_COUNT:
        return None
    depths = read_recorded_depths(adata)
    if depths is None:
        return None
    cells_with_depth = np.flatnonzero(np.isfinite(depths))
    if not len(cells_with_depth):
        return None
    stride = 1 + len(cells_with_depth) // MAX_SAMPLED_CELLS
    sampled_cells = cells_with_depth[::stride]
    sampled_depths = depths[sampled_cells]
    totals = counts.read_decoded_rows(sampled_cells).sum(axis=1)
    is_consistent = (totals <= sampled_depths).all()
    is_subset = totals.sum() < _MAX_SUBSET_DEPTH_FRACTION * sampled_depths.sum()
    return depths if is_consistent and is_subset else None
