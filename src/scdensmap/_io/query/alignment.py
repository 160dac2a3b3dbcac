"""Validation that the query's stored points have the same axes as the reference's."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._arrays.selection import sample_indices
from ..._projection.alignment import (
    AlignmentStatus,
    Subsample,
    classify_alignment,
    compute_agreement,
)
from ..counts.expression import Expression, find_expression
from ..representation import PCA_KEYS
from .from_genes import INTEGRATION_ADVICE

_MIN_QUERY_CELLS = 20
_MIN_SHARED_GENES = 20
_MAX_REFERENCE_CELLS = 1600
_MAX_QUERY_CELLS = 600
_ERROR_TEMPLATES = {
    AlignmentStatus.DIFFERENT_PCA_RECORDS: (
        "The query and the reference record different PCAs. If their coordinates come from the "
        "same PCA, delete the outdated `query.uns['pca']`."
    ),
    AlignmentStatus.SEPARATE_QUERY_PCA: (
        "The query's {use_rep!r} is a PCA of the query alone, so its axes differ from the "
        "reference's."
    ),
    AlignmentStatus.INCONSISTENT_WITH_EXPRESSION: (
        "A regression of {use_rep!r} on expression in the reference does not predict the query's "
        "coordinates, so the two were computed separately and have different axes."
    ),
}


def format_alignment_hint(use_rep: str) -> str:
    """Return the instructions for a query whose `use_rep` has different axes."""
    if use_rep not in PCA_KEYS:
        return INTEGRATION_ADVICE
    return (
        f"Delete `query.obsm[{use_rep!r}]` to compute the query's PCs from its genes. "
        "Alternatively, run one PCA on both objects and embed the reference again."
    )


def _read_subsample(
    expression: Expression, points: np.ndarray, genes: pd.Index, max_cells: int
) -> Subsample:
    cells = sample_indices(len(points), max_cells)
    return Subsample(expression.read_cells(cells).select_genes(genes), points[cells])


def _measure_agreement(
    query: AnnData, reference: AnnData, query_points: np.ndarray, reference_points: np.ndarray
) -> float | None:
    """Return the result of `compute_agreement`, or None if there are too few cells or genes."""
    if query.n_obs < _MIN_QUERY_CELLS or min(query.n_vars, reference.n_vars) < _MIN_SHARED_GENES:
        return None
    reference_expression = find_expression(reference)
    query_expression = find_expression(query)
    if reference_expression is None or query_expression is None:
        return None
    genes = reference_expression.genes.intersection(query_expression.genes)
    if len(genes) < _MIN_SHARED_GENES:
        return None
    flags: Any = reference.var.get("highly_variable", pd.Series(dtype=bool))
    highly_variable_genes = flags.index[flags.eq(True)]  # an outer join can leave NaN in `flags`
    return compute_agreement(
        _read_subsample(reference_expression, reference_points, genes, _MAX_REFERENCE_CELLS),
        _read_subsample(query_expression, query_points, genes, _MAX_QUERY_CELLS),
        genes.isin(highly_variable_genes),
    )


def _read_pca_variances(adata: AnnData) -> Any:
    record = adata.uns.get("pca")
    return record.get("variance") if isinstance(record, Mapping) else None


def _has_different_pca_records(query: AnnData, reference: AnnData) -> bool:
    """Return whether both objects record the variance of the first PC, and the values differ."""
    query_variances = _read_pca_variances(query)
    reference_variances = _read_pca_variances(reference)
    if query_variances is None or reference_variances is None:
        return False
    return not np.isclose(reference_variances[0], query_variances[0], rtol=1e-4, atol=0)


def check_alignment(
    query: AnnData,
    reference: AnnData,
    query_points: np.ndarray,
    reference_points: np.ndarray,
    use_rep: str,
) -> None:
    """Raise a ValueError if `query_points` and `reference_points` have different axes."""
    if np.array_equal(query_points, reference_points):
        return
    has_different_pca_records = use_rep in PCA_KEYS and _has_different_pca_records(query, reference)
    status = classify_alignment(
        reference_points,
        query_points,
        _measure_agreement(query, reference, query_points, reference_points),
        has_different_pca_records=has_different_pca_records,
    )
    if status is not AlignmentStatus.ALIGNED:
        problem = _ERROR_TEMPLATES[status].format(use_rep=use_rep)
        raise ValueError(f"{problem} {format_alignment_hint(use_rep)}")
