"""The panels of `pl.variability` for a trend."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.ticker import EngFormatter, MaxNLocator

from .._variability.comparison.rows import NO_LIMITING_FACTOR
from . import common
from .common import GRAY, SIGNIFICANCE_LEVEL

_MAX_PANEL_COUNT = 60
_MAX_DECIMAL_COUNT = 4
# The depth strip takes this fraction of a panel's height, and the curve takes the rest.
_DEPTH_HEIGHT = 0.2
_DEPTH_GAP = 0.05


def format_trend_key(entry: Mapping[str, Any]) -> str:
    """Return the sentences of the caption that explain a trend's panels."""
    if "pval_overall" not in entry["ratios"]:  # Results of version 0.5 and earlier
        return "The band is a 95% interval. A point is one sample's cells, or a bin of them."
    return (
        "A point is one sample's cells, or a bin of them. The shading is a 99% confidence band "
        "for the whole curve. If the change is significant (p is not adjusted), ▼ marks the "
        "maximum, given as a multiple of the curve's median, with 95% intervals."
    )


def draw_trends(
    entry: Mapping[str, Any], rows: pd.DataFrame, ax: Axes | Sequence[Axes] | None
) -> list[Axes]:
    """Draw a panel for each of `rows`, with its units, curve, band, maximum and depth."""
    if not 0 < len(rows) <= _MAX_PANEL_COUNT:
        raise ValueError(
            f"{len(rows):,} of the selected groups have a trend, but the plot needs from 1 to "
            f"{_MAX_PANEL_COUNT}. Pass other `groups`, or read the `note` column of "
            "`dm.get.variability_df`."
        )
    axes = common.create_panels(len(rows), ax, (5.5 if len(rows) == 1 else 4.2, 4))
    grouped_units = entry["units"].groupby(["group", "condition", "gene_set", "measure"])
    curves = entry.get("curves")
    units_by_panel = []
    for panel, row in zip(axes, rows.itertuples(), strict=True):
        units = grouped_units.get_group((row.group, row.condition, row.gene_set, row.measure))
        units_by_panel.append(units)
        curve = None if curves is None else curves[curves["row"] == row.Index]
        _draw_trend(panel, units, curve, row.color)
        if _has_significant_change(row):
            _draw_peak(panel, row)
        title = f"{row.name}\n{_format_headline(row, np.ptp(units['trend']))}"
        panel.set_title(title, size="medium", parse_math=False)
        panel.set_xlabel(entry["params"]["trend_key"], parse_math=False)
        panel.set_ylabel(common.get_measure_title(entry, row.measure))
        common.hide_grid_and_spines(panel)
    y_limits = [panel.get_ylim()[1] for panel in axes]
    max_depth = pd.concat(units_by_panel)["depth"].max()
    for panel, units, y_max in zip(axes, units_by_panel, y_limits, strict=True):
        # Equal y limits make the panels comparable.
        panel.set_ylim(0, max(y_limits) if ax is None else y_max)
        if units["depth"].notna().any():
            _draw_depths(panel, units, max_depth)
    return axes


def _has_significant_change(row: Any) -> bool:
    return bool(getattr(row, "pval_overall", np.nan) < SIGNIFICANCE_LEVEL)


def _format_p_value(p_value: float) -> str:
    return "p < 1e-10" if p_value < 1e-10 else f"p = {p_value:.2g}"


def _format_headline(row: Any, trend_span: float) -> str:
    """Return the test for any change with the maximum, or the slope if there is no curve."""
    if np.isnan(getattr(row, "pval_overall", np.nan)):
        if hasattr(row, "range_ratio"):
            effect = f"{row.range_ratio:.2f}× over the range"
        else:  # Results of version 0.6 and earlier
            effect = f"{100 * (row.ratio - 1):+.3g}% per unit"
        lines = [f"{effect}, adjusted p = {row.pval_adj:.2g}"]
    elif _has_significant_change(row):
        decimals = max(2 - int(np.floor(np.log10(trend_span) + 0.5)), 0)
        number_format = f",.{decimals}f" if decimals <= _MAX_DECIMAL_COUNT else ".3g"
        position, low, high = (
            format(value, number_format)
            for value in (row.peak_position, row.peak_position_ci_low, row.peak_position_ci_high)
        )
        lines = [
            f"Maximum at {position} ({low} to {high})",
            f"{row.peak_ratio:.2f}× ({row.peak_ratio_ci_low:.2f} to "
            f"{row.peak_ratio_ci_high:.2f}), {_format_p_value(row.pval_overall)}",
        ]
    else:
        lines = [f"No significant change, {_format_p_value(row.pval_overall)}"]
    limiting_factor = getattr(row, "limiting_factor", NO_LIMITING_FACTOR)
    if limiting_factor != NO_LIMITING_FACTOR:
        lines.append(f"† {limiting_factor}")
    return "\n".join(lines)


def _draw_trend(ax: Axes, units: pd.DataFrame, curve: pd.DataFrame | None, color: str) -> None:
    ax.scatter(units["trend"], units["value"], s=9, color=GRAY, lw=0, zorder=1.5)
    y_max = units["value"].max()
    if curve is not None and len(curve):
        ax.fill_between(
            curve["trend"], curve["ci_low"], curve["ci_high"], color=color, alpha=0.3, lw=0
        )
        ax.plot(curve["trend"], curve["value"], color=color, lw=1.5)
        # The cap keeps a wide confidence band from compressing the units.
        y_max = np.clip(curve["ci_high"].max(), y_max, 1.5 * y_max)
    ax.set_ylim(0, 1.12 * y_max)


def _draw_peak(ax: Axes, row: Any) -> None:
    """Mark the position of the maximum and its interval, at the top of `ax`."""
    style: dict[str, Any] = {"color": "black", "transform": ax.get_xaxis_transform()}
    ax.hlines(0.97, row.peak_position_ci_low, row.peak_position_ci_high, lw=1, **style)
    ax.scatter(row.peak_position, 0.97, s=25, marker="v", lw=0, **style)


def _draw_depths(ax: Axes, units: pd.DataFrame, max_depth: float) -> None:
    """Extend `ax` below 0, and draw the median depth of each unit there."""
    y_max = ax.get_ylim()[1]
    ax.set_yticks([tick for tick in MaxNLocator(5).tick_values(0, y_max) if 0 <= tick <= y_max])
    ax.set_ylim(y_max * (1 - 1 / (1 - _DEPTH_HEIGHT - _DEPTH_GAP)), y_max)
    ax.spines["left"].set_bounds(0, y_max)
    ax.yaxis.label.set_y((1 + _DEPTH_HEIGHT + _DEPTH_GAP) / 2)
    strip = ax.inset_axes((0, 0, 1, _DEPTH_HEIGHT), sharex=ax, facecolor="0.94", zorder=0)
    strip.scatter(units["trend"], units["depth"], s=6, color=GRAY, lw=0)
    strip.set_ylim(0, 1.15 * max_depth)
    strip.set_ylabel("Depth", size="small")
    strip.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10], prune="upper"))
    strip.yaxis.set_major_formatter(EngFormatter(sep=""))
    strip.tick_params(bottom=False, labelbottom=False, labelsize="small")
    common.hide_grid_and_spines(strip)
