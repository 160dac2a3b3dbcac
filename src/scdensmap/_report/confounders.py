"""The balance of cell numbers, depth and confounders between the compared arms."""

from __future__ import annotations

from functools import partial

import pandas as pd

from .._variability.comparison.rows import NO_LIMITING_FACTOR
from .analysis import Analysis
from .annotations import get_predictor_key
from .blocks import Section, Table
from .phrases import MISSING, format_fraction, format_number, quote_name

_COLUMNS = {
    "n_used": ("Cells measured", "{:,}".format),
    "depth": ("UMIs per cell", format_number),
    "ambient_fraction": ("Ambient RNA", format_fraction),
    "mislabeled_fraction": ("Mislabeled cells", format_fraction),
    "damage_fraction": ("Damage genes", format_fraction),
}
_ADVICE = {
    "ambient RNA": "Ambient RNA is free RNA from other cells, and lowers variability. If the "
    "compared cells are in separate libraries, it helps to pool them. Between unlike cell types, "
    "its estimate is too high, so it can limit a result even within one library.",
    "mislabeled cells": "Mislabeled cells fit another group better, and raise variability. It "
    "helps to revise the labels and to remove doublets.",
    "damaged cells": "Damaged cells have lost cytoplasm, as nuclei have. It helps to apply "
    "stricter quality control, and not to mix cells with nuclei.",
    "technical noise": "Technical noise is removed less exactly if it differs between the compared "
    "cells. It helps to use libraries of similar depth and chemistry.",
}


def build_confounder_section(analysis: Analysis) -> Section | None:
    """Return the levels of the tested and reference arms, or None if no comparison has a ratio."""
    rows = analysis.tested_rows
    if rows.empty:
        return None
    is_balanced = "limiting_factor" in analysis.entry["ratios"]
    section = Section("Confounders", analysis.title)
    section.paragraphs.append(
        "Technical differences can look like a change in variability. Each interval and p-value "
        "therefore also covers the estimates with the confounders balanced. A result is called "
        "limited if that moves its estimate by over half a standard error. A batch that "
        "coincides with the comparison cannot be balanced, so check that in your design."
        if is_balanced
        else "No confounder was balanced in this result, so it includes any technical difference "
        "between the compared cells."
    )
    cells = {"Comparison": rows["name"]}
    for column, (title, format_value) in _COLUMNS.items():
        levels = rows.filter([column] if analysis.is_trend else [column, f"{column}_reference"])
        if levels.notna().any(axis=None):
            cells[title] = levels.map(format_value).agg(partial(str.join, " / "), axis=1)
    if is_balanced:
        cells["Limited by"] = rows["limiting_factor"].replace(NO_LIMITING_FACTOR, MISSING)
    caption = "Levels in each group." if analysis.is_trend else "Each entry is tested / reference."
    if "Damage genes" in cells:
        caption += (
            " Damage genes are the share of counts in mitochondrial genes, MALAT1 and NEAT1. Equal "
            "shares can hide different kinds of damage."
        )
    section.tables.append(Table(list(cells), pd.DataFrame(cells).to_numpy().tolist(), caption))
    section.notes = [text for name, text in _ADVICE.items() if name in {*rows["limiting_factor"]}]
    predictor = quote_name(get_predictor_key(analysis.params))
    for column, label, level, correlation in analysis.associations:
        where = (
            f"in {level}" if level else f"at a {'high' if correlation > 0 else 'low'} {predictor}"
        )
        section.notes.append(
            f"{quote_name(column)} is more often {label} {where} (correlation "
            f"{abs(correlation):.2f} across samples)."
        )
    return section
