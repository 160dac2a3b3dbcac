"""The numbers of samples that a next experiment needs."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._io.messages import format_list
from .._io.results.pilots import build_power_table, get_pilot_error
from .analysis import Analysis
from .blocks import Section, Table
from .phrases import MISSING, format_more_or_less

_TARGET_POWER = 0.8
_SAMPLE_COUNTS = range(2, 101)
_SHOWN_SAMPLE_COUNTS = [4, 8, 16]
_CELL_FACTOR = 4
_UNREACHED = f"over {_SAMPLE_COUNTS[-1]}"


def build_planning_section(analysis: Analysis, ratio: float) -> Section | None:
    """Return the power to detect `ratio`, or None for a trend or if no comparison has a ratio."""
    rows, entry = analysis.tested_rows, analysis.entry
    if rows.empty or analysis.is_trend:
        return None
    section = Section("Planning the next experiment", analysis.title)
    if message := get_pilot_error(entry, rows):
        section.paragraphs.append(
            message
            if analysis.has_samples
            else "Planning needs to know how much donors or animals differ, and this result has "
            "cells as its replicates."
        )
        return section
    section.paragraphs.append(
        f"Suppose that cells truly are {format_more_or_less(ratio)} variable than their reference. "
        f"The table gives the samples that each side needs for an {_TARGET_POWER:.0%} chance of "
        "detecting that at p < 0.05, in one comparison that is chosen in advance. It assumes the "
        "depth, the differences between samples and the confounders of these data. A few samples "
        "say little about how much samples differ, so mind the 95% intervals in parentheses."
    )
    power, power_with_more_cells = (
        build_power_table(entry, rows, ratio, _SAMPLE_COUNTS, cell_factor=factor)
        for factor in (1, _CELL_FACTOR)
    )
    table_rows, confounded_names = [], []
    for index, name in rows["name"].items():
        curve, curve_with_more_cells = (
            table.loc[[index]].set_index("n_samples") for table in (power, power_with_more_cells)
        )
        design = curve.iloc[0]
        table_rows.append(
            [
                name,
                _format_needed_samples(curve),
                _format_needed_samples(curve_with_more_cells),
                "paired" if design["paired"] else "unpaired",
                f"{design['n_cells']:,} / {design['n_cells_reference']:,}",
                *map(_format_chance, curve["power"][_SHOWN_SAMPLE_COUNTS]),
            ]
        )
        if design["allowance"] >= abs(np.log(ratio)) / 2:
            confounded_names.append(name)
    header = ["Comparison", "Samples needed", f"With {_CELL_FACTOR}× the cells", "Design"]
    header += ["Cells per sample", *(f"Chance, {n} samples" for n in _SHOWN_SAMPLE_COUNTS)]
    caption = (
        "Cells per sample are the medians of the compared group in these data, as tested / "
        "reference. The chances assume those numbers."
    )
    section.tables.append(Table(header, table_rows, caption))
    if confounded_names:
        section.notes.append(
            f"In {format_list(confounded_names)}, confounders could hide half or more of such a "
            "change. Balancing them may help more than adding samples."
        )
    return section


def _format_chance(power: float) -> str:
    if np.isnan(power):
        return MISSING
    # If a confounder hides the whole change, the power is a tail probability that falls to 0.
    return "over 99%" if power > 0.99 else "under 5%" if power < 0.05 else f"{power:.0%}"


def _format_needed_samples(curve: pd.DataFrame) -> str:
    """Return the smallest number of samples with `_TARGET_POWER`, and its interval."""
    if curve["power"].isna().all():
        return MISSING
    estimate, low, high = (
        next(map(str, curve.index[curve[column] >= _TARGET_POWER]), _UNREACHED)
        for column in ("power", "power_ci_high", "power_ci_low")
    )
    return estimate if low == high else f"{estimate} ({low} to {high})"
