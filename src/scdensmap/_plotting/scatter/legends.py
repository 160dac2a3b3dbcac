"""The color key of a scatter plot: a color bar or a legend."""

from __future__ import annotations

from math import ceil
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.cm import ScalarMappable
from matplotlib.font_manager import FontProperties
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from ..._io.validation import check_choice
from .. import common
from ..fold_ticks import set_fold_ticks
from .coloring import Coloring

COLORBAR_FRACTION = 0.05
COLORBAR_PADDING = 0.02
# (x, y, width, height) in axes coordinates, for each `colorbar_loc`.
_INSET_COLORBAR_BOUNDS = {
    "right": (1.02, 0, 0.035, 1),
    "left": (-0.16, 0, 0.035, 1),
    "top": (0, 1.16, 1, 0.035),
    "bottom": (0, -0.14, 1, 0.035),
}


def has_color_key(coloring: Coloring, options: dict[str, Any]) -> bool:
    """Return whether the plot gets a legend or a color bar with these `options`."""
    if coloring.legend_labels is None:
        return bool(options.get("colorbar_loc", "right") and coloring.title)
    return options.get("legend_loc", "right margin") not in {None, "none", "on data"}


def add_color_key(
    ax: Axes,
    mappable: ScalarMappable,
    coloring: Coloring,
    options: dict[str, Any],
    shared_title: str | None,
) -> None:
    """Add a legend or a color bar. `shared_title` is None unless several facets share it."""
    if coloring.legend_labels is None:
        _add_colorbar(ax, mappable, coloring, options, shared_title)
        if coloring.test is not None:
            _add_muted_legend(ax, mappable, coloring, options, is_split=shared_title is not None)
    else:
        _add_legend(ax, mappable, coloring, options, shared_title or "")


def _add_colorbar(
    ax: Axes,
    mappable: ScalarMappable,
    coloring: Coloring,
    options: dict[str, Any],
    shared_title: str | None,
) -> None:
    location = check_choice(
        "colorbar_loc", options.get("colorbar_loc", "right"), _INSET_COLORBAR_BOUNDS
    )
    placement: dict[str, Any]
    if shared_title is None:
        placement = {"ax": ax, "fraction": COLORBAR_FRACTION, "pad": COLORBAR_PADDING, "aspect": 30}
    else:  # Taking space from one facet would give it a different scale from the others.
        placement = {"cax": ax.inset_axes(_INSET_COLORBAR_BOUNDS[location])}
    colorbar = ax.figure.colorbar(mappable, location=location, **placement)
    if coloring.test is not None and shared_title == coloring.title:
        shared_title = common.LOCAL_VARIABILITY_TITLE  # The label already names the conditions.
    label_lines = [line for line in (shared_title, coloring.colorbar_label) if line]
    colorbar.set_label("\n".join(label_lines), parse_math=False)
    axis = colorbar.ax.yaxis if colorbar.orientation == "vertical" else colorbar.ax.xaxis
    if coloring.test is not None:
        set_fold_ticks(axis, power=1)
    elif coloring.fold_origin is not None:
        set_fold_ticks(axis, coloring.fold_origin)
    elif coloring.quantity is not None:  # A third decimal would overstate the precision.
        axis.set_major_locator(MaxNLocator(7, steps=[1, 2, 5, 10]))


def _add_muted_legend(
    ax: Axes,
    mappable: ScalarMappable,
    coloring: Coloring,
    options: dict[str, Any],
    *,
    is_split: bool,
) -> None:
    """Add the key of the grays, which the color bar lacks, below the right corner of `ax`."""
    if options.get("legend_loc", "right margin") in {None, "none"}:
        return
    colors: dict[str, Any] = {"Not significant": mappable.cmap.get_under()}
    if is_split or options.get("mask_obs") is not None:
        colors["No test, or other cells"] = mappable.cmap.get_bad()
    elif np.isnan(coloring.values).any():
        colors["No test"] = mappable.cmap.get_bad()
    ax.legend(
        [Line2D([], [], color=color, marker="o", linestyle="") for color in colors.values()],
        list(colors),
        loc="upper left",
        bbox_to_anchor=(1, -0.015),
        frameon=False,
        fontsize=options.get("legend_fontsize") or "small",
        handlelength=1,
        handletextpad=0.3,
        labelspacing=0.2,
        borderaxespad=0.2,
    )


def _add_legend(
    ax: Axes, mappable: ScalarMappable, coloring: Coloring, options: dict[str, Any], title: str
) -> None:
    assert coloring.legend_labels is not None
    labels = list(coloring.legend_labels.values())
    colors: list[Any] = [mappable.cmap(code) for code in coloring.legend_labels]
    if options.get("na_in_legend", True) and np.isnan(coloring.values).any():
        labels.append("NA")
        colors.append(mappable.cmap.get_bad())

    font_size = options.get("legend_fontsize") or plt.rcParams["legend.fontsize"]
    location = options.get("legend_loc", "right margin")
    placement: dict[str, Any]
    if location == "right margin":
        placement = {
            "loc": "center left",
            "bbox_to_anchor": (1, 0.5),
            "frameon": False,
            "ncols": _count_legend_columns(ax, len(labels), font_size),
            "labelspacing": 0.3,
        }
    else:
        placement = {"loc": location}
    # The handles are added to the axes, so that a later `ax.legend()` by the user finds them.
    handles = [
        ax.add_line(Line2D([], [], color=color, marker="o", linestyle="", label=label))
        for color, label in zip(colors, labels, strict=True)
    ]
    legend = ax.legend(
        handles, labels, fontsize=font_size, handletextpad=0.1, columnspacing=0.5, **placement
    )
    legend.set_title(title)
    common.disable_math_parsing(legend.get_title(), *legend.get_texts())


def _count_legend_columns(ax: Axes, n_entries: int, font_size: Any) -> int:
    """Return the number of columns that keeps the legend within the height of `ax`."""
    _, panel_height = common.get_size_in_points(ax)
    entry_height = 1.4 * FontProperties(size=font_size).get_size_in_points()
    entries_per_column = max(int(panel_height // entry_height), 1)
    return ceil(n_entries / entries_per_column)
