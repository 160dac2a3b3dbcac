"""The sentences that lead the report, one for each comparison."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .._plotting.common import SIGNIFICANCE_LEVEL
from .._variability.comparison.rows import NO_LIMITING_FACTOR
from .analysis import Analysis
from .blocks import Finding, FindingList, Verdict
from .phrases import (
    format_change,
    format_count,
    format_fraction,
    format_interval,
    format_more_or_less,
    format_number,
    format_p_value,
    quote_name,
    split_note,
)
from .summaries import (
    MAX_PARTIAL_RESPONSE_FRACTION,
    collect_warnings,
    format_summary,
    has_shared_response,
    is_imprecise,
)

_CONFOUNDER_PHRASES = {
    "ambient RNA": "unequal ambient RNA",
    "mislabeled cells": "mislabeled cells",
    "damaged cells": "damaged cells",
    "technical noise": "unequal technical noise",
    "resolution": "unequal numbers of cells",
}
_MAX_SET_FINDING_COUNT = 6
_UNADJUSTED_CLAUSE = "but that is not significant given the number of comparisons"


def build_findings(analysis: Analysis) -> list[FindingList]:
    """Return the findings on all genes, followed by those on any gene sets."""
    rows, shown_rows = analysis.rows, analysis.shown_rows
    findings = FindingList(
        analysis.title,
        format_summary(analysis),
        [
            _describe_row(analysis, row)._replace(remarks=_describe_responders(row, rows))
            for row in shown_rows.itertuples()
        ],
        collect_warnings(analysis),
    )
    if len(shown_rows) < len(rows):
        findings.footnote = (
            f"Of {len(rows):,} comparisons, this page describes the {len(shown_rows)} with the "
            "smallest p-values. Because they were selected, their changes tend to be overstated. "
            "The others are only in the tables to download."
        )
    return [findings, *_build_set_findings(analysis)]


def _build_set_findings(analysis: Analysis) -> list[FindingList]:
    rows = analysis.set_rows
    if rows.empty:
        return []
    significant_rows = rows[rows["is_significant"]].sort_values(["pval_ranked", "pval"])
    findings = [
        _describe_row(analysis, row, prefix=f"{row.gene_set} in ")
        for row in significant_rows.head(_MAX_SET_FINDING_COUNT).itertuples()
    ]
    summary = (
        f"Variability differs in {len(significant_rows):,} of {format_count(len(rows), 'test')} of "
        f"{format_count(rows['gene_set'].nunique(), 'gene set')}."
    )
    if len(findings) < len(significant_rows):
        summary += f" These {len(findings)} have the smallest p-values."
    if not findings:
        low, high = rows["ci_low"].median(), rows["ci_high"].median()
        summary += f" A typical test could have missed a change of {format_interval(low, high)}."
    return [FindingList(f"{analysis.title}: gene sets", summary, findings)]


def _describe_row(analysis: Analysis, row: Any, prefix: str = "") -> Finding:
    if np.isnan(row.ratio):
        # The sentences that start with "In" list dropped samples and rare states.
        reasons = [text for text in split_note(row.note) if not text.startswith("In ")]
        sentence = " ".join(reasons) or row.note or "There is no ratio."
        return Finding(prefix + row.name, "untested", sentence)
    describe = _describe_trend if analysis.is_trend else _describe_comparison
    verdict, sentence = describe(analysis, row)
    if verdict == "unchanged" and is_imprecise(row):
        verdict = "inconclusive"
    if row.limiting_factor != NO_LIMITING_FACTOR:
        effect = "explain a part of the change" if row.is_significant else "cause or hide a change"
        confounder = _CONFOUNDER_PHRASES[row.limiting_factor]
        sentence += f". This result is limited by {confounder}, which can {effect}"
    # The sentence on a comparison names its condition and its reference.
    return Finding(prefix + (row.name if analysis.is_trend else row.group), verdict, f"{sentence}.")


def _describe_comparison(analysis: Analysis, row: Any) -> tuple[Verdict, str]:
    tested = f" in {row.condition}" if row.condition else ""
    reference = row.reference_name
    replicates = analysis.format_replicates(row)
    if row.pval >= SIGNIFICANCE_LEVEL:
        return "unchanged", (
            f"No detectable change{tested} against {reference} (estimate "
            f"{format_change(row.ratio)}; {replicates}), but {_format_missed_range(row)}"
        )
    claim = (
        f"{format_more_or_less(row.ratio)} variable{tested} than in {reference} (95% interval "
        f"{format_interval(row.ci_low, row.ci_high)}; {replicates}; adjusted p "
        f"{format_p_value(row.pval_adj)})"
    )
    if row.is_significant:
        return ("higher" if row.ratio > 1 else "lower"), f"Cells are {claim}"
    return "inconclusive", f"Cells appear {claim}, {_UNADJUSTED_CLAUSE}"


def _format_missed_range(row: Any) -> str:
    return (
        f"anything from {format_more_or_less(row.ci_low)} to {format_more_or_less(row.ci_high)} "
        "variability could have been missed"
    )


def _describe_trend(analysis: Analysis, row: Any) -> tuple[Verdict, str]:
    predictor = quote_name(analysis.params["trend_key"])
    extent = f"from {predictor} {format_number(row.trend_start)} to {format_number(row.trend_end)}"
    replicates = analysis.format_replicates(row)
    slope = f"95% interval {format_interval(row.ci_low, row.ci_high)}; {replicates}"
    has_change = row.pval_overall_adj < SIGNIFICANCE_LEVEL
    if has_change and _has_interior_peak(analysis.entry.get("curves"), row):
        return "changed", (
            f"Variability peaks at {predictor} {format_number(row.peak_position)} (95% interval "
            f"{format_number(row.peak_position_ci_low)} to "
            f"{format_number(row.peak_position_ci_high)}), where it is "
            f"{format_more_or_less(row.peak_ratio)} than its median "
            f"({format_interval(row.peak_ratio_ci_low, row.peak_ratio_ci_high)}; {replicates}; "
            f"adjusted p {format_p_value(row.pval_overall_adj)})"
        )
    claim = (
        f"{format_more_or_less(row.ratio)} variable {extent}, on a fitted line ({slope}; adjusted "
        f"p {format_p_value(row.pval_adj)})"
    )
    if row.pval_adj < SIGNIFICANCE_LEVEL:
        return ("higher" if row.ratio > 1 else "lower"), f"Cells become {claim}"
    if has_change:
        return "changed", (
            f"Variability changes {extent} (adjusted p {format_p_value(row.pval_overall_adj)}), "
            f"but a fitted line does not show it ({format_change(row.ratio)}, {slope}), so read "
            "the curve"
        )
    if row.pval < SIGNIFICANCE_LEVEL:
        return "inconclusive", f"Cells appear to become {claim}, {_UNADJUSTED_CLAUSE}"
    if row.pval_overall < SIGNIFICANCE_LEVEL:
        return "inconclusive", (
            f"Variability appears to change {extent} without a steady rise or fall "
            f"({format_change(row.ratio)} on a fitted line, {slope}), {_UNADJUSTED_CLAUSE}"
        )
    return "unchanged", (
        f"No detectable change {extent} (estimate {format_change(row.ratio)}; {replicates}), but "
        f"over that range {_format_missed_range(row)}"
    )


def _has_interior_peak(curves: pd.DataFrame | None, row: Any) -> bool:
    """Return whether the maximum is a peak. At an end of the curve, it is a rise or a fall."""
    if curves is None:
        return False
    grid = curves.loc[curves["row"] == row.Index, "trend"]
    is_interior = grid.min() < row.peak_position_ci_low and row.peak_position_ci_high < grid.max()
    return bool(is_interior and row.peak_ratio_ci_low > 1)


def _describe_responders(row: Any, rows: pd.DataFrame) -> tuple[str, ...]:
    """Return a remark on the responders of `row`, unless the summary of `rows` covers them."""
    if np.isnan(row.responder_fraction) or has_shared_response(rows):
        return ()
    cells = f"the {row.condition} cells" if row.condition else "these cells"
    fractions = row.responder_fraction, row.responder_ci_low, row.responder_ci_high
    estimate, low, high = map(format_fraction, fractions)
    interval = low if low == high else f"{low} to {high}"
    remark = (
        f"{estimate} of {cells} (95% interval {interval}) have raised levels of genes such as "
        f"{row.responder_genes}."
    )
    if row.responder_ci_high < MAX_PARTIAL_RESPONSE_FRACTION:
        remark += " The others do not, so the cells differ in these genes whatever the test finds."
    return (remark,)
