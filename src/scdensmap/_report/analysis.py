"""A result of `tl.variability`, with the rows that the report describes in their order."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._io.results.variability import read_variability
from .._plotting.common import SIGNIFICANCE_LEVEL
from .._plotting.variability import format_comparison_names
from .._variability.comparison.inference import adjust_p_values
from .._variability.comparison.rows import NO_LIMITING_FACTOR
from .._variability.comparison.tables import ALL_GENES
from .._variability.design import REST
from .annotations import find_associations
from .phrases import format_count, quote_name
from .pooling import find_pooled_columns

MAX_SHOWN_COUNT = 24
"""The number of comparisons that the page describes. The others are in the downloads."""
_OPTIONAL_COLUMNS = ["pval_overall", "responder_fraction", "depth", "depth_reference"]
_RANGE_COLUMNS = {
    "ratio": "range_ratio",
    "ci_low": "range_ratio_ci_low",
    "ci_high": "range_ratio_ci_high",
}


class Analysis:
    """One stored result. Its `table` has the same columns for every stored format."""

    def __init__(self, adata: AnnData, key: str) -> None:
        self.key = key
        self.entry = read_variability(adata, key, for_genes=True)
        self.params: Mapping[str, Any] = self.entry["params"]
        self.is_trend = bool(self.params["trend_key"])
        self.has_samples = bool(self.params["sample_key"])
        self.is_from_counts = "use_rep" not in self.entry["space"]
        self.has_markers = bool(self.entry["space"].get("has_markers"))
        self.feature_noun = "marker" if self.has_markers else "gene"
        self.table = self._build_table()
        obs: Any = adata.obs
        self.associations = find_associations(obs, self.params)
        self.pooled_columns = find_pooled_columns(adata, self.entry)

    def _build_table(self) -> pd.DataFrame:
        table = self.entry["ratios"]
        table = table.reindex(columns=table.columns.union(_OPTIONAL_COLUMNS, sort=False))
        table["limiting_factor"] = table.get("limiting_factor", NO_LIMITING_FACTOR)
        table["name"] = format_comparison_names(table)
        table["note"] = table["note"].str.removeprefix(self.entry["warning"]).str.strip()
        table["pval_ranked"] = table["pval_adj"]
        if self.is_trend:
            table = self._convert_to_range_ratios(table)
            # A peak has no slope, so the test for any change counts too. It is stored unadjusted.
            table["pval_overall_adj"] = table.groupby("measure")["pval_overall"].transform(
                lambda p_values: adjust_p_values(p_values.to_numpy())
            )
            table["pval_ranked"] = np.fmin(table["pval_adj"], table["pval_overall_adj"])
        table["is_significant"] = table["pval_ranked"] < SIGNIFICANCE_LEVEL
        return self._name_references(table)

    def _name_references(self, table: pd.DataFrame) -> pd.DataFrame:
        """Add "reference_name". Two groups that are each other's rest are compared only once."""
        has_conditions = bool(self.params["condition_key"])
        rest_name = "the other conditions" if has_conditions else "the other groups"
        table["reference_name"] = table["reference"].replace(REST, rest_name)
        if has_conditions or "units" not in self.entry or (table["reference"] != REST).any():
            return table
        groups = list(dict.fromkeys([*table["group"], *self.entry["units"]["group"].unique()]))
        if len(groups) != 2:
            return table
        tested = table["group"].iloc[-1]
        groups.remove(tested)
        return table[table["group"] == tested].assign(reference_name=groups[0])

    def _convert_to_range_ratios(self, table: pd.DataFrame) -> pd.DataFrame:
        """Return `table` with its ratios over the observed range, and not per unit."""
        if "range_ratio" in table:
            return table.assign(**{name: table[source] for name, source in _RANGE_COLUMNS.items()})
        keys = ["group", "condition", "gene_set", "measure"]
        units = self.entry.get("units", table[keys].assign(trend=np.nan))
        ranges = units.groupby(keys)["trend"].agg(trend_start="min", trend_end="max")
        table = table.join(ranges, on=keys)
        span = table["trend_end"] - table["trend_start"]
        for name, target in _RANGE_COLUMNS.items():
            table[name] = table[target] = table[name] ** span
        return table

    @cached_property
    def rows(self) -> pd.DataFrame:
        """The dispersion of all genes, with a row for each comparison."""
        table = self.table
        return table[(table["measure"] == "dispersion") & (table["gene_set"] == ALL_GENES)]

    @cached_property
    def set_rows(self) -> pd.DataFrame:
        """The dispersions of the gene sets that have a ratio."""
        table = self.table.dropna(subset="ratio")
        return table[(table["measure"] == "dispersion") & (table["gene_set"] != ALL_GENES)]

    @cached_property
    def shown_rows(self) -> pd.DataFrame:
        """Those of `rows` that the page describes: significant ones first, each by its ratio."""
        rows = self.rows.sort_values(["pval_ranked", "pval"]).head(MAX_SHOWN_COUNT)
        rows = rows.assign(is_nominal=rows["pval"] < SIGNIFICANCE_LEVEL)
        return rows.sort_values(["is_significant", "is_nominal", "ratio"], ascending=False)

    @cached_property
    def tested_rows(self) -> pd.DataFrame:
        """Those of `shown_rows` that have a ratio."""
        return self.shown_rows.dropna(subset="ratio")

    @cached_property
    def title(self) -> str:
        """The question that the result answers, and its key unless that is the default."""
        return self._format_question() + ("" if self.key == "variability" else f" ({self.key})")

    def _format_question(self) -> str:
        params, rows = self.params, self.rows
        scope = f", by {quote_name(params['groupby'])}" if params["groupby"] else ""
        if self.is_trend:
            return f"Variability along {quote_name(params['trend_key'])}{scope}"
        if not params["condition_key"]:
            return f"Variability by {quote_name(params['groupby'])}"
        if rows["condition"].nunique() == rows["reference"].nunique() == 1:
            return f"{rows['condition'].iloc[0]} against {rows['reference'].iloc[0]}{scope}"
        return f"Variability in each {quote_name(params['condition_key'])}{scope}"

    def format_replicates(self, row: Any) -> str:
        """Return the replicates of a row of `table` that has a ratio."""
        if not self.has_samples:
            reference = "" if self.is_trend else f" against {row.n_used_reference:,}"
            return f"{row.n_used:,}{reference} cells, no biological replicates"
        if self.is_trend:
            return format_count(row.n_samples, "sample")
        counts = f"{row.n_samples:,} against {row.n_samples_reference:,} samples"
        if self.entry["scdensmap_format"] == 1:  # It does not store the reference's samples.
            return counts
        samples = self.entry["samples"]
        n_pairs = samples.loc[samples["row"] == row.Index, "sample"].duplicated().sum()
        if n_pairs == row.n_samples == row.n_samples_reference:
            return f"{n_pairs:,} paired samples"
        return f"{counts}, {n_pairs:,} of them paired" if n_pairs else f"{counts}, unpaired"
