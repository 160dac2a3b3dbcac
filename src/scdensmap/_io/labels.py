"""Reading labels and masks from the columns of `obs`."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from natsort import natsorted
from pandas.api.types import is_bool_dtype, is_integer_dtype, is_list_like, is_string_dtype

from .._variability.design import Factor
from .messages import format_option

MAX_LEVELS = 2000
_MAX_LISTED_LABELS = 50
# After a letter or a digit, as in "donor-2", "-" is a hyphen and not a sign.
_NUMBER_PATTERN = re.compile(r"((?:(?<![^\W_])-)?\d+(?:\.\d+)?(?:e[-+]\d+)?)")


def format_level(level: object) -> str:
    """Return a label as text.

    Integral floats lose their ".0", because pandas casts an integer column with NaN to float.
    """
    if not isinstance(level, float | np.floating):
        return str(level)
    number = float(level)
    if number.is_integer():
        return str(int(number))
    # pandas widens float32 values, which turns 7.1 into 7.099999904632568.
    return str(np.float32(number) if float(np.float32(number)) == number else number)


def _compute_sort_key(level: object) -> tuple[list[str | float], str]:
    """Return a key that compares the numbers in a label by value, with their signs and decimals."""
    name = format_level(level)
    parts = _NUMBER_PATTERN.split(name)
    return [float(part) if index % 2 else part for index, part in enumerate(parts)], name


def _has_custom_order(column: pd.Series) -> bool:
    """Return whether `column` has categories in an order that the user chose.

    By default, pandas sorts text categories alphabetically, and anndata with `natsorted`.
    """
    if not isinstance(column.dtype, pd.CategoricalDtype):
        return False
    categories = column.cat.categories
    names = list(categories)
    is_text_sorted = is_string_dtype(categories) and names in (sorted(names), natsorted(names))
    return column.cat.ordered or not is_text_sorted


def to_categorical(column: pd.Series) -> pd.Categorical:
    """Return `column` as a categorical. Existing categories keep the order of their colors."""
    if isinstance(column.dtype, pd.CategoricalDtype):
        return column.array
    levels = [False, True] if is_bool_dtype(column) else column.dropna().unique()
    return pd.Categorical(column, sorted(levels, key=_compute_sort_key))


def read_column(adata: AnnData, key: object, parameter: str) -> pd.Series:
    """Return `obs[key]`. `parameter` is the name to report if there is no such column."""
    if not isinstance(key, str) or key not in adata.obs:
        raise ValueError(
            f"{format_option(parameter)} must be a column of `obs` ({list(adata.obs)}), "
            f"not {key!r}."
        )
    return adata.obs[key]


def convert_to_list(values: Any) -> list[Any]:
    """Return one value, or a list, array or Index of values, as a list. None gives no values."""
    if values is None:
        return []
    items = values if is_list_like(values) else [values]
    return [str(item) if isinstance(item, np.str_) else item for item in items]


def read_mask(adata: AnnData, mask_obs: object) -> np.ndarray:
    """Return a boolean mask of cells from an array or a column name. None selects all cells."""
    if mask_obs is None:
        return np.ones(adata.n_obs, bool)
    values = read_column(adata, mask_obs, "mask_obs") if isinstance(mask_obs, str) else mask_obs
    mask = convert_to_mask(values, adata.obs_names)
    if mask is None:
        raise ValueError(
            f"{format_option('mask_obs')} must be True or False for each of the {adata.n_obs:,} "
            "cells, and True for at least one, or name such a column of `obs`."
        )
    return mask


def convert_to_mask(values: Any, names: pd.Index) -> np.ndarray | None:
    """Return a boolean for each of `names`, or None if `values` is not a mask that selects any."""
    if isinstance(values, pd.Series):
        values = align_to_names(values, names, "The mask")
    if np.ndim(values) != 1:
        return None
    mask = pd.Series(np.asarray(values, object)).convert_dtypes()
    is_valid = is_bool_dtype(mask) and len(mask) == len(names) and mask.any()
    return mask.to_numpy(bool, na_value=False) if is_valid else None


def align_to_names[Table: (pd.Series, pd.DataFrame)](
    values: Table, names: pd.Index, subject: str
) -> Table:
    """Return the rows of `values` in the order of `names`, or raise if that order is ambiguous.

    An index that is unrelated to `names` is ignored. The caller checks the number of rows.
    """
    index = values.index
    if index.equals(names):
        return values
    is_found = names.isin(index)
    if is_found.all() and index.is_unique:
        return values.loc[names]
    if len(index) != len(names):
        return values
    # Names that were changed later, as by `obs_names_make_unique`, leave the others in order.
    is_permuted = is_integer_dtype(index) and not index.is_monotonic_increasing
    if not is_permuted and list(index[is_found]) == list(names[is_found]):
        return values
    if is_found.all():
        cause = f"repeats {index[index.duplicated()][0]!r}"
    else:
        cause = f"lacks {names[~is_found][0]!r}"
    raise ValueError(
        f"{subject} cannot be matched to the object by name, because its index is in another order "
        f"and {cause}. Index it by unique `obs_names` or `var_names`, or pass an array in the "
        "object's order."
    )


def read_factor(
    adata: AnnData,
    key: str,
    parameter: str,
    mask: np.ndarray | None = None,
    max_levels: int = MAX_LEVELS,
) -> Factor:
    """Return the codes and the used levels of `obs[key]`.

    Levels keep a custom order of categories, and are otherwise sorted, with numbers by value.
    Cells outside `mask` get the code -1, as unlabeled cells do.
    """
    selection = slice(None) if mask is None else mask
    column = read_column(adata, key, parameter).iloc[selection]
    has_custom_order = _has_custom_order(column)
    value_codes, unique_values = pd.factorize(column, sort=has_custom_order)
    if not 0 < len(unique_values) <= max_levels:
        raise ValueError(
            f"`obs[{key!r}]` has {len(unique_values):,} distinct values, but "
            f"{format_option(parameter)} needs labels with 1 to {max_levels:,} distinct values."
        )
    value_names = [format_level(value) for value in unique_values.tolist()]
    levels = list(dict.fromkeys(value_names))
    if not has_custom_order:
        levels.sort(key=_compute_sort_key)
    # The last entry maps the code of a missing value, -1, to itself.
    level_indices = np.append(pd.Index(levels).get_indexer(value_names), -1).astype(np.int32)
    codes = np.full(adata.n_obs, -1, np.int32)
    codes[selection] = level_indices[value_codes]
    return Factor(codes, levels)


def _format_labels(labels: Collection[str]) -> str:
    """Return `labels` as a Python list, of which a screen's thousands are only counted."""
    n_omitted = len(labels) - _MAX_LISTED_LABELS
    listed = str(list(labels)[:_MAX_LISTED_LABELS])
    return f"{listed} and {n_omitted:,} more" if n_omitted > 0 else listed


def read_reference(reference: object, factor: Factor, key: str) -> str | None:
    """Return the reference level of `factor`, or None if the reference is all other levels."""
    if len(factor.levels) < 2:
        raise ValueError(
            f"`obs[{key!r}]` has only {factor.levels}, so there is nothing to compare."
        )
    name = format_level(reference)
    if name == "rest" and name in factor.levels and len(factor.levels) > 2:
        raise ValueError(
            f"`obs[{key!r}]` has a label 'rest', so {format_option('reference', 'rest')} is "
            f"ambiguous. Rename that label, or pass another {format_option('reference')}."
        )
    if name in factor.levels:
        return name
    if name != "rest":
        raise ValueError(
            f"{format_option('reference')} must be 'rest', 'all_pairs' or one of "
            f"{_format_labels(factor.levels)}, not {reference!r}."
        )
    return None


def read_choices(parameter: str, requested: Any, allowed: Collection[str]) -> list[str]:
    """Return the distinct labels in `requested`, a label or a list. None selects all `allowed`."""
    if requested is None:
        return list(allowed)
    labels = convert_to_list(requested)
    if not labels:
        raise ValueError(
            f"{format_option(parameter)} is empty. Pass one or more of {_format_labels(allowed)}, "
            "or None."
        )
    names, allowed_names = list(dict.fromkeys(map(format_level, labels))), set(allowed)
    for name in names:
        if name not in allowed_names:
            raise ValueError(
                f"{format_option(parameter)} must be one of {_format_labels(allowed)}, "
                f"not {name!r}."
            )
    return names
