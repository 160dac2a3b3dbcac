"""Reading and validating the design of a comparison, from `obs` and the options."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_bool_dtype, is_numeric_dtype

from ..._variability.design import REST, Design, Factor, Family, build_families, collect_units
from ..labels import (
    MAX_LEVELS,
    format_level,
    read_choices,
    read_column,
    read_factor,
    read_mask,
    read_reference,
)
from ..messages import format_option
from ..reporting import log_notice
from .lineages import read_lineage_trends, read_trend_values

# A numeric column with more distinct values is treated as continuous, not as categorical.
_MAX_NUMERIC_LEVELS = 12
_MAX_PAIRS = 20_000
_MAX_SCREEN_GROUPS = 100_000
ALL_CELLS = "all cells"


@dataclass(frozen=True)
class DesignColumns:
    """The names of the columns of `obs` that define a design."""

    groupby: str | None
    """If None, all cells form the group `ALL_CELLS`."""
    condition_key: str | None
    sample_key: str | None
    batch_key: str | None
    trend_key: str | None
    covariates: list[str]

    @property
    def optional_keys(self) -> list[str]:
        """The distinct columns, other than `groupby`, in which a cell needs a value."""
        keys = self.condition_key, self.sample_key, self.batch_key, self.trend_key
        return [key for key in dict.fromkeys(keys) if key is not None]


def _is_numeric(column: pd.Series) -> bool:
    return is_numeric_dtype(column) and not is_bool_dtype(column)


def _check_columns(columns: DesignColumns) -> None:
    # `batch_key` is not a term of the model, so it may repeat any of these.
    terms = columns.groupby, columns.condition_key, columns.sample_key, columns.trend_key
    keys = [key for key in (*terms, *columns.covariates) if key is not None]
    if len(set(map(str, keys))) < len(keys):
        options = "groupby", "condition_key", "sample_key", "trend_key"
        raise ValueError(
            f"{', '.join(map(format_option, options))} and {format_option('covariates')} must be "
            "different columns."
        )
    if columns.covariates and columns.sample_key is None:
        raise ValueError(
            f"{format_option('covariates')} describe samples, so they need "
            f"{format_option('sample_key')}."
        )


def _read_covariate(adata: AnnData, key: str, is_included: np.ndarray) -> np.ndarray:
    """Return the covariate's value for each cell. No cell in `is_included` may lack one."""
    column = read_column(adata, key, "covariates")
    if _is_numeric(column):
        values = column.to_numpy(np.float64, na_value=np.nan)
        has_value = np.isfinite(values)
    else:
        factor = read_factor(adata, key, "covariates")
        values = np.array(factor.levels, object)[factor.codes]
        has_value = factor.codes >= 0
    n_missing = np.count_nonzero(is_included & ~has_value)
    if n_missing:
        raise ValueError(
            f"The covariate {key!r} is missing for {n_missing:,} cells. Fill in the values, or "
            f"exclude those cells with {format_option('mask_obs')}."
        )
    return values


def _read_conditions(adata: AnnData, key: str, mask: np.ndarray) -> Factor:
    column = read_column(adata, key, "condition_key")
    n_numeric_levels = column[mask].nunique() if _is_numeric(column) else 0
    if n_numeric_levels > _MAX_NUMERIC_LEVELS:
        raise ValueError(
            f"`obs[{key!r}]` has {n_numeric_levels:,} distinct numbers. To fit a trend, pass it as "
            f"{format_option('trend_key')} instead of {format_option('condition_key')}. If the "
            "numbers are labels, make the column categorical."
        )
    return read_factor(adata, key, "condition_key", mask)


def _resolve_reference(
    reference: object, compared: Factor, columns: DesignColumns
) -> tuple[str | None, bool]:
    """Return `Design.reference` and `Design.all_pairs`. `compared` is the conditions or groups."""
    requested = format_level(reference)
    if columns.trend_key is not None:
        if requested != REST:
            raise ValueError(
                f"A trend has no {format_option('reference')}. Pass either that or "
                f"{format_option('trend_key')}."
            )
        return None, False
    all_pairs = requested == "all_pairs" and requested not in compared.levels
    compared_key = columns.groupby if columns.condition_key is None else columns.condition_key
    reference_level = read_reference(REST if all_pairs else reference, compared, str(compared_key))
    has_two_conditions = columns.condition_key is not None and len(compared.levels) == 2
    if has_two_conditions and reference_level is None and not all_pairs:
        reference_level = compared.levels[0]
        log_notice(
            f"{reference_level!r} is the baseline, because it is the first of the two conditions. "
            f"Pass {format_option('reference')} to choose."
        )
    return reference_level, all_pairs


def read_design(
    adata: AnnData,
    columns: DesignColumns,
    *,
    groups: object,
    reference: object,
    mask_obs: object,
    min_cells: int,
) -> Design:
    """Return the design that the options of `tl.variability` describe."""
    _check_columns(columns)
    mask = read_mask(adata, mask_obs)
    lineage_trends = read_lineage_trends(adata, columns.groupby, columns.trend_key, mask)
    if lineage_trends is not None:
        group_factor = Factor(np.where(mask, 0, -1), list(lineage_trends))
    elif columns.groupby is None:
        group_factor = Factor(np.where(mask, 0, -1), [ALL_CELLS])
    else:
        group_factor = read_factor(adata, columns.groupby, "groupby", mask, 1 + _MAX_SCREEN_GROUPS)
    has_group = group_factor.codes >= 0
    is_included = has_group.copy()
    conditions = samples = batches = trend_values = None
    if columns.condition_key is not None:
        conditions = _read_conditions(adata, columns.condition_key, mask)
        is_included &= conditions.codes >= 0
    if columns.sample_key is not None:
        samples = read_factor(adata, columns.sample_key, "sample_key", mask)
        is_included &= samples.codes >= 0
    if columns.batch_key is not None:
        batches = read_factor(adata, columns.batch_key, "batch_key", mask)
        is_included &= batches.codes >= 0
        group_factor.codes[batches.codes < 0] = -1
    tested_groups = read_choices("groups", groups, group_factor.levels)

    compared = group_factor if conditions is None else conditions
    reference_level, all_pairs = _resolve_reference(reference, compared, columns)
    if columns.trend_key is not None:
        if lineage_trends is None:
            trend_values = read_trend_values(adata, columns.trend_key)
        else:
            trend_values = np.fmax.reduce(list(lineage_trends.values()))
        is_included &= np.isfinite(trend_values)
    elif conditions is None:
        min_tested_groups = 2 if all_pairs else 1
        if len(set(tested_groups) - {reference_level}) < min_tested_groups:
            raise ValueError(f"`groups` has only {tested_groups}, so there is nothing to compare.")

    n_excluded = np.count_nonzero(has_group & ~is_included)
    if n_excluded:
        log_notice(
            f"{n_excluded:,} cells are left out, because they lack a value in one of "
            f"{columns.optional_keys}{'' if lineage_trends is None else ', or are on no lineage'}."
        )
    return Design(
        groups=group_factor,
        conditions=conditions,
        samples=samples,
        batches=batches,
        covariates={key: _read_covariate(adata, key, is_included) for key in columns.covariates},
        trend_values=trend_values,
        tested_groups=tested_groups,
        reference=reference_level,
        all_pairs=all_pairs,
        min_cells=min_cells,
        lineage_trends=lineage_trends,
    )


def _check_pair_count(design: Design) -> None:
    n_groups = len(design.tested_groups)
    if design.conditions is None:
        n_pairs = math.comb(n_groups, 2)
    else:
        n_pairs = math.comb(len(design.conditions.levels), 2) * n_groups
    if n_pairs > _MAX_PAIRS:
        raise ValueError(
            f"All pairs would be {n_pairs:,} comparisons, and the limit is {_MAX_PAIRS:,}. "
            f"Pass fewer `groups`, or another {format_option('reference')}."
        )


def _check_group_count(design: Design, *, with_genes: bool) -> None:
    """Raise if over `MAX_LEVELS` groups would be measured, other than against one reference."""
    compares_groups = design.conditions is None and design.trend_values is None
    if compares_groups and design.reference is None and not design.all_pairs:
        n_groups, subject = len(design.groups.levels), "the rest"
        advice = f"select fewer with {format_option('mask_obs')}"
    elif with_genes or not compares_groups:
        n_groups = len(design.tested_groups)
        subject = "the gene table" if with_genes else "conditions or a trend"
        advice = f"select fewer with {format_option('groups')}"
    else:
        return
    if n_groups > MAX_LEVELS:
        raise ValueError(
            f"There are {n_groups:,} groups, and with {subject} the limit is {MAX_LEVELS:,}. "
            f"Either {advice}, or compare up to {_MAX_SCREEN_GROUPS:,} with one control group: "
            f"pass it as {format_option('reference')}, without {format_option('condition_key')}, "
            f"{format_option('trend_key')} and {format_option('genes')}."
        )


def check_covariates_constant(design: Design, families: list[Family]) -> None:
    for unit in collect_units(families):
        for name, values in design.covariates.items():
            if (values[unit.cells] != unit.covariates[name]).any():
                raise ValueError(
                    f"The covariate {name!r} varies within sample {unit.sample}, but it must be "
                    "constant within each sample. If it subdivides the samples, pass a column "
                    f"that combines both as {format_option('sample_key')}. For a per-cell value, "
                    f"use {format_option('trend_key')}."
                )


def build_validated_families(design: Design, *, with_genes: bool) -> list[Family]:
    """Return the families of `design`. Raises for too many of them, or a covariate that varies."""
    _check_group_count(design, with_genes=with_genes)
    if design.all_pairs:
        _check_pair_count(design)
    families = build_families(design)
    check_covariates_constant(design, families)
    return families
