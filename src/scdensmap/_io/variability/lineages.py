"""Reading a trend, and the lineages that trajectory tools store in `obsm`."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_bool_dtype, is_numeric_dtype
from scipy.sparse import issparse

from ..._variability.lineages import select_lineage_cells
from ..labels import format_level, read_column
from ..messages import format_option

_MAX_LINEAGES = 200


def is_lineage_key(adata: AnnData, key: object) -> bool:
    """Return whether `key` names a matrix of `obsm`. A column of `obs` takes precedence."""
    return isinstance(key, str) and key not in adata.obs and key in adata.obsm


def read_trend_values(adata: AnnData, key: object) -> np.ndarray:
    """Return the numbers in `obs[key]`, with NaN where they are missing."""
    column = read_column(adata, key, "trend_key")
    numbers = pd.to_numeric(column.astype(object), errors="coerce")
    is_numeric = is_numeric_dtype(numbers) and not is_bool_dtype(numbers)
    if numbers.count() < column.count() or not is_numeric or numbers.nunique() < 2:
        raise ValueError(
            f"{format_option('trend_key')} must name a numeric column with at least 2 distinct "
            f"values, not {key!r}. To compare labels, pass it as {format_option('condition_key')}."
        )
    return numbers.to_numpy(np.float64, na_value=np.nan)


def _find_column_names(adata: AnnData, key: str) -> list[str] | None:
    """Return the names of the columns of `obsm[key]`, or None if it has none."""
    matrix: Any = adata.obsm[key]
    # CellRank's array has `names` until it is written, and then its terminal states give them.
    states: Any = adata.obs.get(key.replace("lineages_", "term_states_"))
    candidates = (
        getattr(matrix, "columns", None),
        getattr(matrix, "names", None),
        adata.uns.get(f"{key}_columns"),  # Palantir with `save_as_df=False`
        None if states is None else getattr(states.dtype, "categories", None),
    )
    for names in candidates:
        if names is not None and np.shape(names) == matrix.shape[1:]:
            return [format_level(name) for name in names]
    return None


def read_lineage_matrix(adata: AnnData, key: str) -> np.ndarray | None:
    """Return `obsm[key]` as floats, or None if it is not a numeric matrix of few columns."""
    matrix: Any = adata.obsm[key]
    if np.ndim(matrix) != 2 or not 0 < matrix.shape[1] <= _MAX_LINEAGES:
        return None
    table = matrix
    if not isinstance(matrix, pd.DataFrame):
        table = pd.DataFrame(matrix.toarray() if issparse(matrix) else np.asarray(matrix))
    if not all(map(is_numeric_dtype, table.dtypes)):
        return None
    return table.to_numpy(np.float64, na_value=np.nan)


def _read_named_matrix(
    adata: AnnData, key: str, parameter: str
) -> tuple[np.ndarray, list[str] | None]:
    matrix = read_lineage_matrix(adata, key)
    if matrix is None:
        raise ValueError(
            f"As {format_option(parameter)}, `obsm[{key!r}]` must be numeric, with a column for "
            f"each of 1 to {_MAX_LINEAGES} lineages."
        )
    names = _find_column_names(adata, key)
    if names is not None and len(set(names)) < len(names):
        raise ValueError(f"The lineages of `obsm[{key!r}]` need distinct names, not {names}.")
    return matrix, names


def read_lineage_trends(
    adata: AnnData, groupby: str | None, trend_key: str | None, mask: np.ndarray
) -> dict[str, np.ndarray] | None:
    """Return `Design.lineage_trends`, or None if neither key names a matrix of `obsm`."""
    has_weights, has_trend_matrix = is_lineage_key(adata, groupby), is_lineage_key(adata, trend_key)
    if not has_weights and not has_trend_matrix:
        return None
    if trend_key is None:
        raise ValueError(
            f"`obsm[{groupby!r}]` is read as lineage weights, which need a pseudotime as "
            f"{format_option('trend_key')}. To compare groups, pass a column of `obs` as "
            f"{format_option('groupby')}."
        )
    if groupby is not None and not has_weights:
        raise ValueError(
            f"The columns of `obsm[{trend_key!r}]` are lineages, so {format_option('groupby')} "
            f"must be omitted or name their weights in `obsm`, not {groupby!r}."
        )
    names = None
    if has_trend_matrix:
        trends, names = _read_named_matrix(adata, trend_key, "trend_key")
    else:
        trends = read_trend_values(adata, trend_key)[:, None]
    weights = np.ones_like(trends)
    if groupby is not None:
        weights, weight_names = _read_named_matrix(adata, groupby, "groupby")
        if (weights < -1e-6).any():  # A solver's probabilities can be negative by rounding.
            raise ValueError(
                f"`obsm[{groupby!r}]` has negative values, so it does not hold lineage weights. "
                f"Pass fate probabilities or curve weights as {format_option('groupby')}."
            )
        if has_trend_matrix and trends.shape != weights.shape:
            raise ValueError(
                f"`obsm[{groupby!r}]` has {weights.shape[1]} columns and `obsm[{trend_key!r}]` has "
                f"{trends.shape[1]}. Both need one for each lineage."
            )
        if names and weight_names and set(names) == set(weight_names):
            trends = trends[:, [names.index(name) for name in weight_names]]
        names = weight_names or names
    names = names or [f"Lineage {index + 1}" for index in range(weights.shape[1])]
    trends = np.broadcast_to(np.where(mask[:, None], trends, np.nan), weights.shape)
    return {
        name: np.where(select_lineage_cells(lineage_weights, values), values, np.nan)
        for name, lineage_weights, values in zip(names, weights.T, trends.T, strict=True)
    }
