"""Inference of the reference's preprocessing, by trying those that the object makes possible."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._projection.preprocessing import (
    PcaSubsample,
    TransformFit,
    fit_transform,
    fit_unrecorded_scaling,
    list_candidate_scalings,
)
from ..._projection.transforms import (
    CellCounts,
    GeneScaling,
    LogNormalization,
    Normalization,
    PearsonResiduals,
    ShiftedClr,
    compute_proportions,
)
from ..counts.decoding import CountDecoder, OutputScale, has_integer_values
from ..counts.expression import Expression, ExpressionChunk, has_scaling_statistics
from .genes import MatchedExpression

# The defaults of `max_fraction` in `scanpy.pp.normalize_total`, and of `theta`.
_HIGHLY_EXPRESSED_PROPORTION = 0.05
_DEFAULT_THETA = 100.0
_INITIAL_ALPHA = 1.0


class CountReader(NamedTuple):
    """Converts the chunks of an `Expression` to the input of a normalization."""

    pca_genes: pd.Index
    summed_genes: pd.Index | None
    """The genes that a cell's total covers, or None for its recorded depth."""
    count_fraction: float = 1.0
    """The fraction of the reference's totals that is in genes that the chunks have."""

    def read_counts(self, chunk: ExpressionChunk) -> CellCounts:
        """Return the counts of `chunk`, with totals that are comparable with the reference's."""
        summed_genes = chunk.genes if self.summed_genes is None else self.summed_genes
        return CellCounts(
            chunk.select_genes(self.pca_genes),
            chunk.compute_totals(self.summed_genes) / self.count_fraction,
            chunk.rows,
            chunk.genes.isin(summed_genes) / self.count_fraction,
        )


class Preprocessing(NamedTuple):
    """A fitted transform, the reader of its input, and the reference cells it was fitted to."""

    fit: TransformFit
    reader: CountReader
    counts: CellCounts

    @property
    def needs_counts(self) -> bool:
        """Whether the input must be on the scale of counts, and not only proportional to it."""
        return not isinstance(self.fit.transform.normalization, LogNormalization)


def convert_to_counts(expression: Expression) -> Expression:
    """Return `expression` with normalized values decoded to the scale of counts."""
    matrix = expression.matrix
    if has_integer_values(matrix.sample_rows()):
        return expression
    decoder = CountDecoder(matrix.decoder.log_base, OutputScale.APPROXIMATE_COUNTS)
    return replace(expression, matrix=replace(matrix, decoder=decoder))


@dataclass(frozen=True)
class ReferencePca:
    """The reference's PCA, and the expression that it was computed from."""

    adata: AnnData
    expression: MatchedExpression
    var_rows: np.ndarray
    """The rows of `adata.var` with a nonzero loading."""
    loadings: np.ndarray
    pcs: np.ndarray

    @property
    def genes(self) -> pd.Index:
        """The gene of each row of `loadings`."""
        return self.expression.reference_var_names[self.var_rows]

    def infer_preprocessing(self) -> Preprocessing:
        """Return the best fit of the first family that is accurate, or else the best of all."""
        candidates = []
        for family in self._iterate_families():
            for candidate in family:
                if candidate.fit.is_exact:
                    return candidate
                candidates.append(candidate)
            best = min(candidates, key=lambda candidate: candidate.fit.unexplained_variance)
            if best.fit.is_accurate:
                break
        return best

    def _iterate_families(self) -> Iterator[Iterable[Preprocessing]]:
        """Yield fits of the common pipelines, and then of those that read all reference cells."""
        expression, chunk = self.expression.reference, self.expression.reference_subsample
        # Normalization may have run before or after the genes were subset.
        gene_sets = [expression.genes]
        if self.adata.n_vars < len(expression.genes):
            gene_sets.append(self.expression.reference_var_names)
        total_gene_sets = [*gene_sets, None] if expression.depths is not None else gene_sets
        yield (self._fit_normalization(LogNormalization(), chunk, g) for g in total_gene_sets)

        yield [self._fit_normalization(LogNormalization(), chunk, self._find_moderate_genes())]
        yield map(self._fit_unrecorded_scaling, total_gene_sets)

        counts = convert_to_counts(expression)
        count_chunk = counts.read_cells(chunk.cells)
        yield [
            self._fit_normalization(ShiftedClr(_INITIAL_ALPHA, len(genes)), count_chunk, genes)
            for genes in gene_sets
        ]
        chunk_sums = (part.rows.sum(axis=0, dtype=float) for part in counts.iterate_chunks())
        gene_sums = pd.Series(sum(chunk_sums), counts.genes)
        yield [
            self._fit_normalization(self._build_residuals(gene_sums, genes), count_chunk, genes)
            for genes in [*gene_sets, self.genes]
        ]

    def _build_subsample(self, chunk: ExpressionChunk, reader: CountReader) -> PcaSubsample:
        return PcaSubsample(reader.read_counts(chunk), self.pcs[chunk.cells], self.loadings)

    def _fit_normalization(
        self, normalization: Normalization, chunk: ExpressionChunk, summed_genes: pd.Index | None
    ) -> Preprocessing:
        """Fit `normalization`, without scaling or with the one that `var` records."""
        scalings = [GeneScaling.build_identity(len(self.var_rows))]
        if has_scaling_statistics(self.adata):
            mean, sd = (np.asarray(self.adata.var[key], float) for key in ("mean", "std"))
            scalings += list_candidate_scalings(mean[self.var_rows], sd[self.var_rows])
        reader = CountReader(self.genes, summed_genes)
        subsample = self._build_subsample(chunk, reader)
        fit = fit_transform(subsample, normalization, scalings)
        return Preprocessing(fit, reader, subsample.counts)

    def _fit_unrecorded_scaling(self, summed_genes: pd.Index | None) -> Preprocessing:
        reader = CountReader(self.genes, summed_genes)
        subsample = self._build_subsample(self.expression.reference_subsample, reader)
        all_counts = map(reader.read_counts, self.expression.reference.iterate_chunks())
        fit = fit_unrecorded_scaling(subsample, LogNormalization(), all_counts)
        return Preprocessing(fit, reader, subsample.counts)

    def _find_moderate_genes(self) -> pd.Index:
        """Return the genes that `exclude_highly_expressed=True` keeps in the totals."""
        expression = self.expression.reference
        is_moderate = np.ones(len(expression.genes), bool)
        for chunk in expression.iterate_chunks():
            proportions = compute_proportions(chunk.rows, chunk.compute_totals(None))
            is_high = proportions.data > _HIGHLY_EXPRESSED_PROPORTION
            is_moderate[proportions.indices[is_high]] = False
        return expression.genes[is_moderate]

    def _build_residuals(self, gene_sums: pd.Series, summed_genes: pd.Index) -> PearsonResiduals:
        total = gene_sums[gene_sums.index.isin(summed_genes)].sum()
        pca_sums = gene_sums[~gene_sums.index.duplicated()].reindex(self.genes, fill_value=0)
        clip = self.adata.uns.get("pearson_residuals_normalization", {}).get("clip")
        return PearsonResiduals(
            _DEFAULT_THETA, pca_sums.to_numpy() / total, float(clip or np.sqrt(self.adata.n_obs))
        )
