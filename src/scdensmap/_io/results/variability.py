"""Storing the tables of `tl.variability`, and reading them back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._variability.comparison.tables import ALL_GENES, ResultTables
from ..counts.matrix import MAX_SAMPLED_CELLS
from ..reporting import warn_user
from ..variability.inputs import VariabilityInputs
from ..variability.lineages import is_lineage_key, read_lineage_matrix
from ..variability.notes import format_notes
from ..variability.sources import DataSource
from .fingerprint import compute_array_checksum, compute_checksum, encode_labels
from .keys import MIN_COUNT_RESULT_FORMAT, build_result, get_output_adata, read_result
from .migrations import has_changed_group_sizes, migrate_variability

# The warning for a result from counts, for each format before `MIN_COUNT_RESULT_FORMAT`.
_OUTDATED_RESULT_WARNINGS = {
    1: "This result is from scdensmap 0.2 or earlier, which could mistake a change in mean "
    "expression for one in variability. Run tl.variability again.",
    2: "This result is from scdensmap 0.5 or earlier, which could mistake technical noise, ambient "
    "RNA, or mislabeled or damaged cells for variability. Run tl.variability again.",
}
_STALE_RESULT_WARNING = (
    "The cells or their labels have changed since this result was computed, so it describes "
    "the earlier ones. Run tl.variability again."
)
_MISSING_COLUMN_CHECKSUM = -1
_COLUMN_PARAMS = "groupby", "condition_key", "sample_key", "batch_key", "trend_key"


def _encode_column(adata: AnnData, key: Any) -> np.ndarray | None:
    """Return `encode_labels` of a column of `obs` or of lineages, or None if there is neither."""
    if key in adata.obs:
        return encode_labels(adata.obs[key])
    matrix = read_lineage_matrix(adata, key) if is_lineage_key(adata, key) else None
    if matrix is None:
        return None
    return np.hstack([encode_labels(pd.Series(column)) for column in matrix.T])


def _compute_checksums(adata: AnnData, params: Mapping[str, Any]) -> dict[str, list[int]]:
    """Return two lists. One still matches after the cells are renamed, and one after reordering.

    Each has a checksum of the cells, followed by one for each column that `params` can name.
    """
    keys = [*(params.get(name) for name in _COLUMN_PARAMS), *params.get("covariates", ())]
    columns = [_encode_column(adata, key) for key in keys]
    cell_ids = {
        "by_index": encode_labels(pd.RangeIndex(adata.n_obs)),
        "by_name": encode_labels(adata.obs.index),
    }
    return {
        name: [
            compute_checksum(ids),
            *(
                _MISSING_COLUMN_CHECKSUM if column is None else compute_checksum(ids, column)
                for column in columns
            ),
        ]
        for name, ids in cell_ids.items()
    }


def compute_data_checksum(source: DataSource) -> int:
    """Return a checksum of the counts and the points of a fixed subsample of the cells."""
    arrays = []
    if source.counts is not None:
        counts = source.counts.read_decoded_rows(source.counts.sampled_cells)
        arrays += [counts.indptr, counts.indices, counts.data]
    if source.points is not None:
        arrays.append(source.points[:: 1 + len(source.points) // MAX_SAMPLED_CELLS])
    return compute_array_checksum(*arrays)


def _is_stale(adata: AnnData, entry: Mapping[str, Any]) -> bool:
    """Return whether the cells or their labels have changed. Deleted columns are ignored."""
    if entry["scdensmap_format"] < 3:
        return has_changed_group_sizes(adata, entry)
    for name, checksums in _compute_checksums(adata, entry["params"]).items():
        is_unchanged = np.array(checksums) == entry.get("cells", {}).get(name)
        if (is_unchanged | np.equal(checksums, _MISSING_COLUMN_CHECKSUM)).all():
            return False
    return True


def _encode_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return `table` with categorical text columns, which every version of anndata can write."""
    text_columns = table.select_dtypes(exclude=["number", "bool"]).columns
    categoricals = {name: table[name].astype(object).astype("category") for name in text_columns}
    return table.assign(**categoricals)


def _decode_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return a copy of a stored table, with string columns and a default index."""
    text_columns = table.select_dtypes("category").columns
    return table.astype(dict.fromkeys(text_columns, str)).reset_index(drop=True)


def _build_params(inputs: VariabilityInputs) -> dict[str, Any]:
    columns, estimator_input = inputs.columns, inputs.estimator_input
    return {
        "groupby": columns.groupby or "",
        "condition_key": columns.condition_key or "",
        "sample_key": columns.sample_key or "",
        "batch_key": columns.batch_key or "",
        "trend_key": columns.trend_key or "",
        "covariates": np.array(columns.covariates, object),
        "mask_var": inputs.mask_var,
        "gene_symbols": inputs.gene_symbols or "",
        "min_cells": estimator_input.min_cells,
        "random_state": estimator_input.seed,
        "depth_correction": inputs.source.depth_correction.value,
        "genes": estimator_input.with_gene_moments or inputs.source.markers is not None,
    }


def store_variability(
    adata: AnnData, key: str, inputs: VariabilityInputs, result: ResultTables, *, copy: bool
) -> AnnData:
    """Store `result` in `uns[key]` of `adata` or of a copy, and return that object."""
    source, min_cells = inputs.source, inputs.estimator_input.min_cells
    ratios = result.ratios.assign(
        space=source.description,
        depth_correction=source.depth_correction.value,
        note=[f"{format_notes(notes, min_cells)} {source.note}".strip() for notes in result.notes],
    )
    options = inputs.comparison_options
    if options.is_trend or not options.gene_set_names:
        ratios = ratios.drop(columns=["mean", "mean_reference"], errors="ignore")
    tables = {
        "ratios": ratios,
        "units": result.units,
        "covariates": result.covariates,
        "genes": result.genes,
        "samples": result.sample_ratios,
        "curves": result.curves,
    }
    content: dict[str, Any] = {
        name: _encode_table(table) for name, table in tables.items() if table.size
    }
    if result.radius_quantiles is not None:
        content["radii"] = result.radius_quantiles
    params = _build_params(inputs)
    output = get_output_adata(adata, copy=copy)
    output.uns[key] = build_result(
        "variability",
        params=params,
        space=source.record,
        cells=_compute_checksums(output, params),
        data_checksum=compute_data_checksum(source),
        **content,
    )
    return output


def read_variability(adata: AnnData, key: str, *, for_genes: bool = False) -> dict[str, Any]:
    """Return the result of `tl.variability`, in the current format and with decoded tables.

    `for_genes` says that the caller reads the gene table, which is from counts even with `use_rep`.
    """
    entry = {
        name: _decode_table(value) if isinstance(value, pd.DataFrame) else value
        for name, value in read_result(adata, key, "variability").items()
    }
    migrate_variability(entry)
    warnings = []
    if _is_stale(adata, entry):
        warnings.append(_STALE_RESULT_WARNING)
    is_from_counts = "use_rep" not in entry["space"] or (for_genes and "genes" in entry)
    if is_from_counts and entry["scdensmap_format"] < MIN_COUNT_RESULT_FORMAT:
        warnings.append(_OUTDATED_RESULT_WARNINGS[entry["scdensmap_format"]])
    entry["warning"] = " ".join(warnings)
    if warnings:
        warn_user(entry["warning"])
        entry["ratios"]["note"] = (entry["warning"] + " " + entry["ratios"]["note"]).str.strip()
    return entry


def drop_unused_columns(entry: Mapping[str, Any], table: pd.DataFrame) -> pd.DataFrame:
    """Return a `table` of `entry`, without the columns that do not apply to its design."""
    params = entry["params"]
    usage_by_column = {
        "condition": params["condition_key"],
        "trend": params["trend_key"],
        "reference": not params["trend_key"],
        "gene_set": "gene_set" in table and (entry["ratios"]["gene_set"] != ALL_GENES).any(),
    }
    unused_columns = [column for column in usage_by_column if not usage_by_column[column]]
    return table.drop(columns=unused_columns, errors="ignore")


def build_sample_table(entry: Mapping[str, Any]) -> pd.DataFrame:
    """Return the units of `entry`, with a column for each covariate."""
    table = drop_unused_columns(entry, entry["units"])
    covariate_keys = entry["params"]["covariates"]
    if not len(covariate_keys):
        return table
    column_names = [f"{name}_covariate" if name in table else name for name in covariate_keys]
    return table.join(entry["covariates"].set_axis(column_names, axis=1))
