"""Matching the genes of the query with those of the reference."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from anndata.utils import make_index_unique
from scipy.sparse import csr_array

from ..._arrays.selection import sample_indices
from ..._projection.coverage import flag_zero_filled_genes
from ..counts.expression import Expression, ExpressionChunk
from ..counts.matrix import MAX_SAMPLED_CELLS
from ..matrices import load_array
from ..reporting import log_info

_MAX_REFERENCE_CELLS = 3000
_MAX_QUERY_CELLS = 5000


class MatchedExpression(NamedTuple):
    """The expression of both objects. Gene names are unique, and equal names mean equal genes."""

    query: Expression
    """Without the genes that an outer join has filled in, or that cannot be matched."""
    reference: Expression
    reference_var_names: pd.Index
    """The name in `reference.genes` of each row of the reference's `var`."""
    shared_genes: pd.Index
    """The genes that both objects have measured."""
    shared_counts: tuple[csr_array, csr_array]
    """Those columns of a subsample of the query, and of `reference_subsample`."""
    reference_subsample: ExpressionChunk


def _number_repeated_names(names: pd.Index) -> pd.Index:
    """Return `names`, which can be categorical, as `AnnData.var_names_make_unique` makes them."""
    return make_index_unique(names.astype(str))


def _rename_genes(expression: Expression, names: pd.Index) -> Expression:
    matrix = expression.matrix
    all_names = matrix.var.index.to_numpy(object, copy=True)
    all_names[matrix.selected_columns] = names
    return replace(expression, matrix=replace(matrix, var=pd.DataFrame(index=all_names)))


def _drop_genes(expression: Expression, genes: pd.Index) -> Expression:
    if not len(genes):
        return expression
    matrix = expression.matrix
    kept_columns = matrix.selected_columns[~expression.genes.isin(genes)]
    gene_mask = np.isin(matrix.gene_columns, kept_columns)
    return replace(expression, matrix=replace(matrix, gene_mask=gene_mask))


def _name_var_rows(reference: AnnData, names: pd.Index, subsample: ExpressionChunk) -> pd.Index:
    """Return the name in `subsample` of each row of `var`. `names` are those before numbering.

    If `var` is a subset of `raw` with only some genes of one name, `X` shows which they are.
    """
    var_names = _number_repeated_names(reference.var_names).to_numpy(object, copy=True)
    rows = np.flatnonzero(reference.var_names.isin(names[names.duplicated()]))
    if not len(rows) or names.equals(reference.var_names) or reference.X is None:
        return pd.Index(var_names)
    order = np.argsort(subsample.cells)
    stored: Any = reference.X
    stored_values = csr_array(load_array(stored[subsample.cells[order]])[:, rows]).toarray()
    for row, values in zip(rows, stored_values.T, strict=True):
        columns = np.flatnonzero(names == reference.var_names[row])
        candidates = pd.DataFrame(subsample.rows[:, columns].toarray()[order], columns=columns)
        with np.errstate(all="ignore"):  # a constant column gives NaN
            correlations = candidates.corrwith(pd.Series(values)).fillna(-1)
        var_names[row] = subsample.genes[correlations.idxmax()]
    return pd.Index(var_names)


def _find_ambiguous_genes(query_names: pd.Index, reference_names: pd.Index) -> pd.Index:
    """Return the numbered query genes whose repeated name cannot be matched by its order."""
    query_genes, reference_genes = map(_number_repeated_names, (query_names, reference_names))
    repeated = query_names[query_names.duplicated()].union(
        reference_names[reference_names.duplicated()]
    )
    indices = reference_names.drop_duplicates().get_indexer(
        query_names[~query_names.isin(repeated)]
    )
    if (np.diff(indices[indices >= 0]) > 0).all():  # both objects list their genes in one order
        unmatched = query_names[~query_genes.isin(reference_genes)].union(
            reference_names[~reference_genes.isin(query_genes)]
        )
        repeated = repeated.intersection(unmatched)
    return query_genes[query_names.isin(repeated)]


def _find_nan_genes(expression: Expression) -> pd.Index:
    """Return the genes that are NaN in all of a subsample of cells."""
    matrix = expression.matrix
    rows = matrix.read_rows(sample_indices(len(matrix.cell_rows), MAX_SAMPLED_CELLS))
    nan_counts = np.bincount(rows.indices[np.isnan(rows.data)], minlength=rows.shape[1])
    return expression.genes[nan_counts[matrix.selected_columns] == rows.shape[0]]


def _read_subsample(expression: Expression, max_cells: int) -> ExpressionChunk:
    return expression.read_cells(sample_indices(len(expression.matrix.cell_rows), max_cells))


def match_expression(
    query_expression: Expression, reference_expression: Expression, reference: AnnData
) -> MatchedExpression:
    """Resolve repeated gene names, and exclude the genes that an outer join has filled in."""
    query_names, reference_names = query_expression.genes, reference_expression.genes
    query_expression = _rename_genes(query_expression, _number_repeated_names(query_names))
    reference_expression = _rename_genes(
        reference_expression, _number_repeated_names(reference_names)
    )
    reference_subsample = _read_subsample(reference_expression, _MAX_REFERENCE_CELLS)

    genes = reference_expression.genes.intersection(query_expression.genes)
    query_counts = _read_subsample(query_expression, _MAX_QUERY_CELLS).select_genes(genes)
    reference_counts = reference_subsample.select_genes(genes)
    query_filled = genes[flag_zero_filled_genes(query_counts, reference_counts)]
    query_filled = query_filled.union(_find_nan_genes(query_expression))
    reference_filled = genes[flag_zero_filled_genes(reference_counts, query_counts)]
    reference_filled = reference_filled.union(_find_nan_genes(reference_expression))
    if len(query_filled):
        log_info(f"{len(query_filled):,} genes of the query are all 0 or NaN, and count as absent")

    absent_genes = query_filled.union(_find_ambiguous_genes(query_names, reference_names))
    is_shared = ~genes.isin(absent_genes.union(reference_filled))
    return MatchedExpression(
        _drop_genes(query_expression, absent_genes),
        reference_expression,
        _name_var_rows(reference, reference_names, reference_subsample),
        genes[is_shared],
        (query_counts[:, is_shared], reference_counts[:, is_shared]),
        reference_subsample,
    )
