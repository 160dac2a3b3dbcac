"""Reading the points of the reference and the query, with matching columns."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import issparse

from ..._neighbors.metrics import transform_to_euclidean
from ..._projection.pipeline import QueryCells
from ..matrices import load_array
from ..representation import Representation, format_representation_choices
from .alignment import check_alignment, format_alignment_hint
from .from_genes import compute_query_pcs

_INTEGER_CHECK_ROW_COUNT = 100


class AlignedPoints(NamedTuple):
    """The points of both objects, with the same axes."""

    reference: np.ndarray
    query: QueryCells
    metric: str


def read_aligned_points(
    query: AnnData, reference: AnnData, representation: Representation
) -> AlignedPoints:
    """Validate the query's stored points, or compute them from its genes if it has none."""
    _check_reference_representation(reference, representation)
    reference_points, metric = representation.read_coordinates(reference)
    if representation.get_array(query) is None:
        cells = compute_query_pcs(query, reference, representation)
        query_points = transform_to_euclidean(cells.points, representation.metric)[0]
        return AlignedPoints(reference_points, cells._replace(points=query_points), metric)

    reordered_query = _match_columns(query, reference, representation)
    query_points = representation.read_coordinates(reordered_query)[0]
    query_points = query_points.astype(reference_points.dtype, copy=False)
    if not representation.is_expression:
        check_alignment(query, reference, query_points, reference_points, representation.use_rep)
    elif query_points.any():
        _check_same_preprocessing(query, reference, representation)
    return AlignedPoints(reference_points, QueryCells(query_points), metric)


def _check_reference_representation(reference: AnnData, representation: Representation) -> None:
    if not representation.use_rep:
        problem = "The reference embedding does not record its representation."
    elif representation.get_array(reference) is None:
        problem = f"The reference has no {representation.use_rep!r}."
    else:
        return
    raise ValueError(f"{problem} Pass `use_rep=`: {format_representation_choices(reference)}.")


def _has_integer_values(matrix: Any) -> bool:
    rows = load_array(matrix[:_INTEGER_CHECK_ROW_COUNT])
    values = rows.data if issparse(rows) else rows
    return not (values % 1).any()


def _check_same_preprocessing(
    query: AnnData, reference: AnnData, representation: Representation
) -> None:
    is_query_integer = _has_integer_values(representation.get_array(query))
    is_reference_integer = _has_integer_values(representation.get_array(reference))
    if is_query_integer != is_reference_integer:
        raise ValueError(
            f"{representation.use_rep!r} holds raw counts in one object and transformed values in "
            "the other. Apply the reference's preprocessing to the query."
        )


def _get_column_names(adata: AnnData, representation: Representation) -> pd.Index | None:
    if representation.is_expression:
        return adata.var_names
    return getattr(representation.get_array(adata), "columns", None)


def _select_columns(
    query: AnnData, representation: Representation, names: pd.Index, expected_names: pd.Index
) -> AnnData:
    """Return an object with the query's representation, with the columns `expected_names`."""
    missing_names = expected_names.difference(names)
    if len(missing_names) or not names.is_unique:
        raise ValueError(
            f"The query's {representation.use_rep!r} lacks {len(missing_names)} of the reference's "
            f"columns ({list(missing_names[:3])}), or has duplicate column names. Give both "
            "objects the same columns."
        )
    if representation.is_expression:
        return query[:, expected_names]
    reordered_query = AnnData(obs=query.obs[[]])
    reordered_query.obsm[representation.use_rep] = representation.get_array(query)[expected_names]
    return reordered_query


def _match_columns(query: AnnData, reference: AnnData, representation: Representation) -> AnnData:
    """Return `query` with the reference's column order, by name if both objects have names."""
    expected_names = _get_column_names(reference, representation)
    names = _get_column_names(query, representation)
    if expected_names is not None and names is not None and not names.equals(expected_names):
        # Data frames without any shared name, such as "PC1" and "PC_1", are matched by position.
        is_matched_by_name = representation.is_expression or names.isin(expected_names).any()
        if is_matched_by_name:
            return _select_columns(query, representation, names, expected_names)

    n_reference_dims = representation.get_array(reference).shape[-1]
    n_query_dims = representation.get_array(query).shape[-1]
    if n_query_dims not in {n_reference_dims, representation.n_dims}:
        raise ValueError(
            f"{representation.use_rep!r} has {n_reference_dims} dimensions in the reference and "
            f"{n_query_dims} in the query. {format_alignment_hint(representation.use_rep)}"
        )
    return query
