"""The panels of `pl.variability` for comparisons: forest plots, and a summary of both arms."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.collections import LineCollection
from matplotlib.ticker import LogLocator, MaxNLocator, NullFormatter, ScalarFormatter

from .._variability.comparison.rows import NO_LIMITING_FACTOR
from . import common
from .common import GRAY, SIGNIFICANCE_LEVEL
from .fold_ticks import set_fold_ticks
from .responders import draw_responders, needs_responder_panel

MAX_ROW_COUNT = 100
_SAMPLE_Y_OFFSET = 0.3


def draw_forest_plot(
    entry: Mapping[str, Any],
    tables: dict[str, pd.DataFrame],
    measures: list[str],
    ax: Axes | Sequence[Axes] | None,
    *,
    show_arms: bool,
) -> list[Axes]:
    """Draw a panel of ratios for each of `measures`, and one for both arms if `show_arms`.

    `tables` maps each measure to its rows, from top to bottom. If they have mean expressions,
    `show_arms` adds a second panel for those. Responders get the last panel.
    """
    bottom_up_tables = {measure: rows[::-1] for measure, rows in tables.items()}
    row_names = list(bottom_up_tables[measures[0]]["name"])
    if len(row_names) > MAX_ROW_COUNT:
        raise ValueError(
            f"The plot would have {len(row_names):,} rows, and at most {MAX_ROW_COUNT} can be "
            "read. Select fewer with `groups`, `conditions` or `gene_sets`, or filter the table of "
            "`dm.get.variability_df`."
        )
    show_means = show_arms and "mean" in entry["ratios"]
    n_panels = len(measures) + show_arms + show_means
    show_responders = needs_responder_panel(tables[measures[0]], ax, n_panels)
    n_panels += show_responders
    label_width = max(1.7, common.INCHES_PER_CHARACTER * max(map(len, row_names), default=0))
    panel_size = 2.7 + label_width / n_panels, 1.6 + 0.33 * len(row_names)
    axes = common.create_panels(n_panels, ax, panel_size, ncols=n_panels)
    for panel in axes:
        _format_axes(panel, entry["ratios"], len(row_names))
    for panel, measure in zip(axes, measures, strict=False):
        _draw_ratios(panel, bottom_up_tables[measure], entry.get("samples"))
        panel.set_title(common.get_measure_title(entry, measure))
    if show_arms and "radii" in entry:
        _draw_radius_distributions(axes[-1], bottom_up_tables["local_radius"], entry["radii"])
        axes[-1].set_title("Radii of single cells")
    elif show_arms:
        _draw_spread_bars(axes[len(measures)], bottom_up_tables[measures[-1]])
        measure_title = common.get_measure_title(entry, measures[-1])
        axes[len(measures)].set_title(f"{measure_title} of each arm")
    if show_means:
        _draw_means(axes[len(measures) + 1], bottom_up_tables[measures[-1]])
        axes[len(measures) + 1].set_title("Mean expression")
    if show_responders:
        draw_responders(axes[-1], bottom_up_tables[measures[0]])
    axes[0].set_yticks(range(len(row_names)), row_names, parse_math=False)
    return axes


def _format_axes(ax: Axes, table: pd.DataFrame, n_rows: int) -> None:
    ax.set_xlabel(common.format_ratio_label(table), parse_math=False)
    ax.axvline(0, color="black", lw=0.8, zorder=0)
    ax.set_ylim(-0.7, max(n_rows, 1) - 0.3)
    ax.set_yticks(range(n_rows), [""] * n_rows)
    common.hide_grid_and_spines(ax)
    set_fold_ticks(ax.xaxis, power=1)


def _draw_ratios(ax: Axes, rows: pd.DataFrame, samples: pd.DataFrame | None) -> None:
    for y, row in enumerate(rows.itertuples()):
        if np.isnan(row.ratio):
            continue
        if samples is not None:
            _draw_sample_ratios(ax, samples[samples["row"] == row.Index], y, row.color)
        ax.plot(np.log([row.ci_low, row.ci_high]), [y, y], color=row.color, lw=2)
        face_color = row.color if row.pval_adj < SIGNIFICANCE_LEVEL else "white"
        ax.plot(np.log(row.ratio), y, "o", mec=row.color, mfc=face_color, mew=1.5, ms=6)
        limiting_factor = getattr(row, "limiting_factor", NO_LIMITING_FACTOR)
        if limiting_factor != NO_LIMITING_FACTOR:
            _annotate_limiting_factor(ax, limiting_factor, np.log(row.ci_high), y)


def _annotate_limiting_factor(ax: Axes, name: str, x: float, y: int) -> None:
    ax.annotate(
        f"† {name}",
        (x, y),
        xytext=(5, 0),
        textcoords="offset points",
        va="center",
        size="x-small",
        bbox={"facecolor": "white", "lw": 0, "pad": 0},
    )


def _draw_sample_ratios(ax: Axes, samples: pd.DataFrame, y: int, color: str) -> None:
    """Draw the tested arm's samples filled above `y`, and the reference arm's hollow below it.

    A line joins the two points of a sample that is in both arms.
    """
    points_by_arm = []
    for arm, offset, face_color, edge_color in (
        ("tested", _SAMPLE_Y_OFFSET, color, color),
        ("reference", -_SAMPLE_Y_OFFSET, "none", GRAY),
    ):
        arm_samples = samples[samples["side"] == arm]
        jittered_y = y + offset + np.linspace(-0.05, 0.05, len(arm_samples))
        x = np.log(arm_samples["ratio"])
        points = np.column_stack([x, jittered_y])
        ax.scatter(x, jittered_y, s=8, facecolor=face_color, edgecolor=edge_color, lw=0.6)
        points_by_arm.append(dict(zip(arm_samples["sample"], points, strict=True)))
    tested, reference = points_by_arm
    segments = [(reference[name], tested[name]) for name in tested if name in reference]
    if segments:
        ax.add_collection(LineCollection(segments, color=GRAY, alpha=0.7, lw=0.5, zorder=0.5))


def _draw_spread_bars(ax: Axes, rows: pd.DataFrame) -> None:
    y = np.arange(len(rows))
    ax.barh(y + 0.17, rows["spread"], 0.34, color=list(rows["color"]) or None)
    ax.barh(y - 0.17, rows["spread_reference"], 0.3, fill=False, edgecolor=GRAY, lw=0.8)
    ax.xaxis.set(major_locator=MaxNLocator(5), major_formatter=ScalarFormatter())
    ax.set_xlim(left=0)
    ax.set_xlabel("SD of log expression\n(reference in outline)")


def _draw_means(ax: Axes, rows: pd.DataFrame) -> None:
    ax.lines[0].remove()  # The line at a log ratio of 0 has no position on a log scale.
    y = np.arange(len(rows))
    ax.hlines(y, rows["mean_reference"], rows["mean"], color="0.75", zorder=1)
    ax.scatter(rows["mean_reference"], y, s=50, facecolor="white", edgecolor=GRAY, lw=0.8)
    ax.scatter(rows["mean"], y, s=18, color=list(rows["color"]) or None)
    if rows["mean"].notna().any():
        ax.set_xscale("log")
        low, high = ax.get_xlim()
        padding = np.sqrt(max(5 * low / high, 1))  # A 5-fold range has at least two ticks.
        ax.set_xlim(low / padding, high * padding)
        multiples = (1, 2, 5) if high < 100 * low else (1,)
        ax.xaxis.set(major_locator=LogLocator(subs=multiples), minor_formatter=NullFormatter())
        ax.xaxis.set_major_formatter("{x:g}")
    ax.set_xlabel("Counts per 10,000 of a gene\n(reference in outline)")


def _draw_radius_distributions(ax: Axes, rows: pd.DataFrame, radius_quantiles: np.ndarray) -> None:
    for y, row in enumerate(rows.itertuples()):
        if np.isfinite(row.ratio):
            tested, reference = radius_quantiles[row.Index]
            _draw_half_violin(ax, tested, y, "high", facecolor=row.color, lw=0)
            _draw_half_violin(ax, reference, y, "low", facecolor="none", edgecolor=GRAY)


def _draw_half_violin(
    ax: Axes, quantiles: np.ndarray, y: int, side: Literal["high", "low"], **style: Any
) -> None:
    """Draw the density of `quantiles` without the two most extreme ones at each end."""
    if np.ptp(quantiles) > 0:
        violin = ax.violinplot(
            quantiles[2:-2], [y], orientation="horizontal", widths=0.9, side=side, showextrema=False
        )
        plt.setp(violin["bodies"], alpha=0.9, **style)
