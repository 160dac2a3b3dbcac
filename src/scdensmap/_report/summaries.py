"""The summary and the warnings that precede the findings of one result."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from .._io.messages import format_list, format_option
from .._plotting.common import SIGNIFICANCE_LEVEL
from .analysis import Analysis
from .annotations import get_predictor_key
from .phrases import (
    format_count,
    format_fraction,
    format_interval,
    quote_name,
)

_NAMED_GENE_COUNT = 5
MAX_PARTIAL_RESPONSE_FRACTION = 0.9
_MIN_RELIABLE_SAMPLE_COUNT = 4
# A result is not evidence against a change if its interval reaches this ratio, or its inverse.
_MAX_MISSED_RATIO = 1.5


def format_summary(analysis: Analysis) -> str:
    rows = analysis.rows.dropna(subset="ratio")
    if rows.empty:
        return "No comparison could be tested."
    noun = "group" if analysis.is_trend else "comparison"
    scope = format_count(len(rows), noun) if len(rows) > 1 else f"the {noun}"
    if n_significant := rows["is_significant"].sum():
        count = f"{n_significant:,} of " * (len(rows) > 1)
        sentences = [f"Overall variability differs in {count}{scope}."]
    else:
        scope = f"any of the {scope}" if len(rows) > 1 else scope
        low, high = rows["ci_low"].median(), rows["ci_high"].median()
        sentences = [
            f"No change in overall variability was detected in {scope}, but a change of "
            f"{'typically ' * (len(rows) > 1)}{format_interval(low, high)} could have been missed."
        ]
    p_values = np.fmin(rows["pval"], rows["pval_overall"]) if analysis.is_trend else rows["pval"]
    is_inconclusive = (p_values < SIGNIFICANCE_LEVEL) | is_imprecise(rows)
    if n_inconclusive := (is_inconclusive & ~rows["is_significant"]).sum():
        verb = "is" if n_inconclusive == 1 else "are"
        sentences.append(f"{format_count(n_inconclusive, noun)} {verb} inconclusive.")
    if n_untested := len(analysis.rows) - len(rows):
        sentences.append(f"{format_count(n_untested, f'other {noun}')} could not be tested.")
    if "genes" in analysis.entry:
        sentences.append(_summarize_genes(analysis))
    sentences += _summarize_responders(analysis.rows.dropna(subset="responder_fraction"))
    if analysis.has_samples:
        sentences.append(f"Samples are defined by {quote_name(analysis.params['sample_key'])}.")
    if len(covariates := analysis.params["covariates"]):
        sentences.append(f"The test adjusts for {format_list(list(map(quote_name, covariates)))}.")
    return " ".join(sentences)


def is_imprecise(rows: Any) -> Any:
    """Return whether the interval of a row, or of each row of a table, includes a large change."""
    return (rows.ci_low < 1 / _MAX_MISSED_RATIO) | (rows.ci_high > _MAX_MISSED_RATIO)


def _summarize_genes(analysis: Analysis) -> str:
    genes, noun = analysis.entry["genes"], analysis.feature_noun
    significant = genes[genes["pval_adj"] < SIGNIFICANCE_LEVEL]
    if significant.empty:
        return f"No single {noun} differs detectably."
    counts = significant.groupby("group", observed=True)["gene"].nunique()
    location = f", {counts.max():,} of them in {counts.idxmax()}" if len(counts) > 1 else ""
    return (
        f"Tested one by one, {format_count(significant['gene'].nunique(), noun)} differed in "
        f"variability{location}. A {noun} that is switched on can differ for that alone."
    )


def has_shared_response(rows: pd.DataFrame) -> bool:
    """Return whether several comparisons have responders, and nearly all their cells respond."""
    bounds = rows["responder_ci_low"].dropna()
    return len(bounds) > 1 and bool((bounds >= MAX_PARTIAL_RESPONSE_FRACTION).all())


def _summarize_responders(rows: pd.DataFrame) -> list[str]:
    """Return the sentences on `rows`, which are the comparisons that have responding cells."""
    if rows.empty:
        return []
    response = "cells also have raised levels of some genes"
    if has_shared_response(rows):
        genes = rows["responder_genes"].str.split(", ").explode().value_counts().index
        names = ", ".join(genes[:_NAMED_GENE_COUNT])
        response = f"nearly all cells have raised levels of genes such as {names}"
    sentences = [f"In {format_count(len(rows), 'comparison')}, {response}."]
    if n_partial := (rows["responder_ci_high"] < MAX_PARTIAL_RESPONSE_FRACTION).sum():
        sentences.append(f"In {n_partial:,} of them only some cells do, which adds heterogeneity.")
    if (rows["top_genes"] == "shared").all():
        sentences.append("Overall variability uses only the genes that both sides express well.")
    return sentences


def collect_warnings(analysis: Analysis) -> list[str]:
    warnings = [analysis.entry["warning"]]
    if not analysis.has_samples:
        warnings.append(
            "The replicates are cells, not donors or animals. These findings describe these cells "
            "only, and do not show that another sample would give the same result."
        )
    elif n_small := _count_small_comparisons(analysis.rows.dropna(subset="ratio")):
        warnings.append(
            f"With only 2 or 3 samples on one side, as in {format_count(n_small, 'comparison')} "
            "here, only a large change can be detected."
        )
    if analysis.pooled_columns:
        names = format_list(
            [
                f"{quote_name(column)} ({format_fraction(fraction)} of their variance)"
                for column, fraction in analysis.pooled_columns.items()
            ]
        )
        warnings.append(
            f"Cells that were measured together differ in {names}. That counts as variability "
            "here, and can cause or hide a change. To exclude it, repeat the comparison with such "
            f"a column as {format_option('batch_key')}."
        )
    if analysis.associations:
        names = format_list([quote_name(item.column) for item in analysis.associations])
        warnings.append(
            f"Samples that differ in {quote_name(get_predictor_key(analysis.params))} also differ "
            f"in {names}. The test does not adjust for that. If it is a technical difference, it "
            "could cause or hide a change."
        )
    if not analysis.is_from_counts:
        warnings.append(
            f"Variability was measured in {quote_name(analysis.entry['space']['use_rep'])}, not in "
            "UMI counts. It includes measurement noise, which can change with the mean level."
        )
    return list(filter(None, warnings))


def _count_small_comparisons(rows: pd.DataFrame) -> int:
    sample_counts = rows.filter(["n_samples", "n_samples_reference"])
    # A trend has no reference samples.
    return int(sample_counts.isin(range(1, _MIN_RELIABLE_SAMPLE_COUNT)).any(axis=1).sum())
