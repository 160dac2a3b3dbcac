"""Finding the stored results, and assembling the parts of the page from them."""

from __future__ import annotations

import re
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from anndata import AnnData

from .._io.messages import format_list
from .._io.results.keys import (
    EmbeddingKeys,
    find_embedding_keys,
    is_scdensmap_result,
    read_result,
)
from .._io.results.local_conditions import RATIO_TOOL_NAME
from .._io.results.pilots import build_power_table, get_pilot_error
from .._io.results.radii import read_radius_record
from .._io.results.variability import build_sample_table, drop_unused_columns
from .._plotting.scatter.coordinates import read_plot_embedding
from . import methods
from .analysis import Analysis
from .blocks import FindingList, Section
from .comparisons import build_comparison_section
from .confounders import build_confounder_section
from .downloads import TableSource
from .findings import build_findings
from .genes import build_gene_section
from .maps import NeighborhoodResult, build_map_section
from .planning import build_planning_section

_MAX_RESULT_COUNT = 6


@dataclass
class Contents:
    """Everything on the page."""

    finding_lists: list[FindingList] = field(default_factory=list)
    sections: list[Section] = field(default_factory=list)
    methods: list[str] = field(default_factory=list)
    tables: list[TableSource] = field(default_factory=list)
    omissions: list[str] = field(default_factory=list)
    """The stored results that the page does not show, and why."""


def _read_results[Result](
    adata: AnnData, tool: str, read: Callable[[str], Result], omissions: list[str]
) -> list[Result]:
    """Return the results of `tool`, and add those that cannot be shown to `omissions`."""
    keys = [key for key in adata.uns if is_scdensmap_result(adata, key, tool)]
    keys.sort(key=lambda key: (key != tool, key))
    results = []
    for key in keys[:_MAX_RESULT_COUNT]:
        try:
            results.append(read(key))
        except ValueError as error:
            omissions.append(f"The result “{key}” is left out. {error}")
    if omitted_keys := keys[_MAX_RESULT_COUNT:]:
        omissions.append(f"To keep the page short, it leaves out {format_list(omitted_keys)}.")
    return results


def _select_embedding(adata: AnnData, omissions: list[str]) -> EmbeddingKeys | None:
    """Return a biological map if there is one, or else another of this package's embeddings."""

    def read_keys(key: str) -> EmbeddingKeys:
        return find_embedding_keys(adata, read_result(adata, key, "embedding")["basis"])

    candidates = _read_results(adata, "embedding", read_keys, omissions)
    return max(
        candidates, key=lambda keys: read_radius_record(adata, keys).is_biological, default=None
    )


def build_contents(adata: AnnData, key: str | None, basis: str | None, ratio: float) -> Contents:
    """Return the parts of the report. The parameters are those of `write_report`."""
    contents = Contents()
    omissions = contents.omissions
    if key is None:
        analyses = _read_results(adata, "variability", lambda key: Analysis(adata, key), omissions)
    else:
        analyses = [Analysis(adata, key)]
    keys = (
        _select_embedding(adata, omissions) if basis is None else find_embedding_keys(adata, basis)
    )
    label_keys = [
        label_key
        for name in ("groupby", "condition_key")
        for analysis in analyses
        if (label_key := analysis.params[name]) in adata.obs
    ]
    groupby = next(iter(label_keys), None)
    neighborhoods = _read_results(
        adata, RATIO_TOOL_NAME, lambda key: NeighborhoodResult(adata, key, groupby), omissions
    )
    condition_keys = (result.entry["params"]["condition_key"] for result in neighborhoods)
    label_keys += [key for key in condition_keys if key in adata.obs]
    if not (analyses or neighborhoods or keys):
        advice = "Run `dm.tl.variability` or `dm.tl.densmap` first."
        raise ValueError(" ".join(["`adata` has no result to report.", *(omissions or [advice])]))

    for analysis in analyses:
        contents.finding_lists += build_findings(analysis)
        contents.methods.append(methods.describe_analysis(analysis))
        contents.tables += _list_tables(analysis, ratio)
    contents.finding_lists += [result.build_findings() for result in neighborhoods]
    contents.methods += dict.fromkeys(
        methods.describe_neighborhoods(result.entry) for result in neighborhoods
    )
    if keys is not None:
        contents.sections.append(build_map_section(adata, keys, label_keys))
        is_replaced = read_plot_embedding(adata, keys).matches_fingerprint is False
        if is_scdensmap_result(adata, keys.name) and not is_replaced:
            contents.methods.append(methods.describe_embedding(adata.uns[keys.name]))
    contents.sections += filter(None, (build_comparison_section(adata, item) for item in analyses))
    contents.sections += [result.build_section(adata, keys) for result in neighborhoods]
    for build_section in (
        build_gene_section,
        build_confounder_section,
        lambda analysis: build_planning_section(analysis, ratio),
    ):
        contents.sections += filter(None, map(build_section, analyses))
    return contents


def _list_tables(analysis: Analysis, ratio: float) -> list[TableSource]:
    entry, rows = analysis.entry, analysis.tested_rows
    tables = {"comparisons": ("The comparisons, with all of their columns", entry["ratios"])}
    if "units" in entry:
        tables["samples"] = "The variability of each sample", build_sample_table(entry)
    if "genes" in entry:
        tables["genes"] = f"The test of each {analysis.feature_noun}", entry["genes"]
    if not get_pilot_error(entry, rows):
        description = "The power of the comparisons on this page, by samples and cells"
        tables["power"] = description, build_power_table(entry, rows, ratio)
    prefix = re.sub(r"\W", "_", analysis.key)
    group_p_values = entry["ratios"].groupby("group")["pval"].min().fillna(np.inf)
    return [
        TableSource(
            f"{prefix}_{name}",
            description,
            drop_unused_columns(entry, table),
            # A group without a row of its own is the reference, which all comparisons need.
            table["pval"] if "pval" in table else table["group"].map(group_p_values).fillna(0),
        )
        for name, (description, table) in tables.items()
    ]
