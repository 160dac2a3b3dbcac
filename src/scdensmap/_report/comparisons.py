"""The figures and the table of one result of `tl.variability`."""

from __future__ import annotations

from collections import defaultdict

import numpy as np
import pandas as pd
from anndata import AnnData

from .._io.messages import format_list
from .._plotting import common
from .._plotting.forest import draw_forest_plot
from .._plotting.heatmap import draw_heatmap, select_significant_sets
from .._plotting.trends import draw_trends
from .._plotting.variability import has_paired_samples, resolve_group_colors
from .._variability.comparison.rows import NO_LIMITING_FACTOR
from .._variability.comparison.tables import ALL_GENES
from .analysis import Analysis
from .blocks import Image, Section, Table
from .images import create_axes, encode_figure
from .phrases import MISSING, format_change, format_interval, format_p_value, split_note

_MAX_TREND_PANEL_COUNT = 12
_MAX_SAMPLE_POINT_COUNT = 4000
_MEASURE_CAPTIONS = {
    "dispersion": "All of the variability in a group. The findings are based on this measure.",
    "local_radius": "The variability among similar cells only, without sub-states and gradients. "
    "Use it to see what kind of change it is.",
}
_MEASURE_TITLES = {"dispersion": "Overall variability", "local_radius": "Among similar cells"}


def build_comparison_section(adata: AnnData, analysis: Analysis) -> Section | None:
    """Return the plots and the table of the shown comparisons, or None if none has a ratio."""
    rows = analysis.tested_rows
    if rows.empty:
        return None
    section = Section("Comparisons", analysis.title)
    table = analysis.table.assign(color=common.BLUE)
    if len(analysis.shown_rows) == len(analysis.rows):  # Too many groups have no distinct colors.
        table["color"] = resolve_group_colors(adata, analysis.params["groupby"], table["group"])
    tables = _select_by_measure(table, rows)
    if analysis.is_trend:
        _add_trend_plots(section, analysis, tables["dispersion"])
    else:
        _add_forest_plots(section, analysis, tables)
    section.tables.append(_build_table(analysis, tables))
    set_rows = analysis.set_rows[analysis.set_rows["name"].isin(analysis.shown_rows["name"])]
    if not set_rows.empty:
        section.images.append(_draw_gene_sets(analysis, pd.concat([rows, set_rows])))
    section.notes += _collect_notes(rows)
    return section


def _collect_notes(rows: pd.DataFrame) -> list[str]:
    """Return the notes of `rows`. A sentence that several of them share is listed once."""
    names_by_sentence = defaultdict(list)
    for name, note in zip(rows["name"], rows["note"], strict=True):
        for sentence in split_note(note):
            names_by_sentence[sentence].append(name)
    sentences_by_subject = defaultdict(list)
    for sentence, names in names_by_sentence.items():
        subject = "All comparisons" if len(names) == len(rows) > 1 else format_list(names)
        sentences_by_subject[subject].append(sentence)
    return [
        " ".join(sentences)
        if sentences[0].startswith((f"In {subject} (", f"In {subject},"))
        else f"{subject}: {' '.join(sentences)}"
        for subject, sentences in sentences_by_subject.items()
    ]


def _select_by_measure(table: pd.DataFrame, rows: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Return the comparisons of `rows` for each measure. `table` has them in the same order."""
    tables = dict(list(table[table["gene_set"] == ALL_GENES].groupby("measure")))
    indices = tables["dispersion"].index.get_indexer(rows.index)
    return {measure: tables[measure].iloc[indices] for measure in _MEASURE_TITLES}


def _add_forest_plots(
    section: Section, analysis: Analysis, tables: dict[str, pd.DataFrame]
) -> None:
    rows, entry = tables["dispersion"], analysis.entry
    legend = (
        "A large circle is the estimate, and its line is the 95% interval. A filled circle is "
        "significant. At 1.2×, cells are 20% more variable than the reference."
    )
    if (
        "samples" in entry
        and entry["samples"]["row"].isin(rows.index).sum() > _MAX_SAMPLE_POINT_COUNT
    ):
        entry = {name: value for name, value in entry.items() if name != "samples"}
        legend += " The samples are too many to draw."
    elif analysis.has_samples:
        legend += " Small points are samples, and the reference's are hollow."
        if has_paired_samples(entry, rows):
            legend += " Thin lines join paired samples, and lean one way if they agree."
    limiting_factors = set(pd.concat(tables)["limiting_factor"]) - {NO_LIMITING_FACTOR}
    if limiting_factors:
        legend += " † names the confounder that limits a result."
    if "resolution" in limiting_factors:
        legend += " Resolution means that only one side has enough cells to show its sub-states."
    section.paragraphs.append(legend)
    axis_label = common.format_ratio_label(
        analysis.rows.assign(reference=analysis.rows["reference_name"])
    )
    for measure, measure_rows in tables.items():
        if measure_rows["ratio"].notna().any():
            ax = create_axes(3.2, 0.3 + 0.4 * len(rows))
            draw_forest_plot(entry, tables, [measure], ax, show_arms=False)
            ax.set_xlabel(axis_label, parse_math=False)
            ax.set_title(_MEASURE_TITLES[measure])
            description = f"{_MEASURE_TITLES[measure]}: ratios with their intervals"
            section.images.append(Image(encode_figure(ax), description, _MEASURE_CAPTIONS[measure]))


def _add_trend_plots(section: Section, analysis: Analysis, rows: pd.DataFrame) -> None:
    coverage = (
        "99% band for the whole curve"
        if "pval_overall" in analysis.entry["ratios"]
        else "95% interval"
    )
    section.paragraphs.append(
        f"A point is one sample's cells, or a bin of them, and the shading is a {coverage}. If "
        "the change is significant, ▼ marks the maximum with its 95% interval."
    )
    rows = rows.assign(pval_overall=rows["pval_overall_adj"])
    if rows["depth"].notna().any():
        section.paragraphs[-1] += " The strip below each curve shows the UMIs per cell."
    if len(rows) > _MAX_TREND_PANEL_COUNT:
        section.paragraphs[-1] += f" Only the first {_MAX_TREND_PANEL_COUNT} curves are drawn."
    for index in rows.index[:_MAX_TREND_PANEL_COUNT]:
        ax = create_axes(3.8, 2.4)
        draw_trends(analysis.entry, rows.loc[[index]], ax)
        ax.set_title(rows["name"][index], parse_math=False)
        ax.set_ylabel(_MEASURE_TITLES["dispersion"])
        section.images.append(Image(encode_figure(ax), f"Trend of {rows['name'][index]}", ""))


def _draw_gene_sets(analysis: Analysis, rows: pd.DataFrame) -> Image:
    drawn_rows = select_significant_sets(rows).assign(comparison=rows["name"])
    (ax,) = draw_heatmap(drawn_rows, "Gene sets", None, sort=True)
    if analysis.is_trend:
        ax.figure.axes[-1].set_ylabel("End of the range relative to its start")
    caption = (
        "Variability within each gene set: orange is more, and blue is less. A dot marks a "
        "significant change, and † a confounder. A hatched field could not be tested."
    )
    n_drawn, n_sets = (len({*table["gene_set"]} - {ALL_GENES}) for table in (drawn_rows, rows))
    if n_drawn < n_sets:
        caption += f" Of {n_sets:,} sets, these {n_drawn} have the smallest p-values."
    return Image(encode_figure(ax), "Heatmap of gene sets", caption, is_wide=True)


def _build_table(analysis: Analysis, tables: dict[str, pd.DataFrame]) -> Table:
    header = ["Comparison", "Change", "95% interval", "Adjusted p", "Among similar cells"]
    rows = [
        [
            row.name,
            format_change(row.ratio),
            format_interval(row.ci_low, row.ci_high),
            format_p_value(row.pval_adj).removeprefix("= "),
            MISSING
            if np.isnan(local.ratio)
            else f"{format_change(local.ratio)} ({format_interval(local.ci_low, local.ci_high)})",
        ]
        for row, local in zip(*(table.itertuples() for table in tables.values()), strict=True)
    ]
    scope = "on a fitted line over the range" if analysis.is_trend else "against the reference"
    caption = f"The change in variability {scope}."
    if tables["local_radius"]["ratio"].isna().any():
        caption += " A dash means no estimate, and the “note” column of the download says why."
    return Table(header, rows, caption)
