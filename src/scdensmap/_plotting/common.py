"""Axes and text formatting that all plots use."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from math import ceil
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.font_manager import FontProperties
from matplotlib.text import Text
from matplotlib.textpath import text_to_path

type PlotResult = Figure | Axes | list[Axes] | None

GRAY = "0.45"
BLUE = "#31688e"
POINTS_PER_INCH = 72
CHARACTERS_PER_EM = 1.75
INCHES_PER_CHARACTER = 0.075
SIGNIFICANCE_LEVEL = 0.05
MIN_FOLD_RANGE = 1.25
"""Colors span at least this factor on each side, so that estimation error does not fill them."""
LOCAL_RADIUS_TITLE = "Local radius"
"""The title of distances to neighbors in a representation, which include technical noise."""
LOCAL_VARIABILITY_TITLE = "Local variability"
"""The title of the spread among similar cells that is estimated from counts."""
_LINE_SPACING = 1.2
_METHOD_NAMES = {"densmap": "densMAP", "densne": "den-SNE", "umap": "UMAP", "tsne": "t-SNE"}


def finalize_plot(axes: Sequence[Axes], show: bool | None, return_fig: bool | None) -> PlotResult:
    """Show or return a plot, following Scanpy's conventions for `show` and `return_fig`."""
    if return_fig:
        return axes[0].get_figure(root=True)
    if show is None:
        show = sc.settings.autoshow
    if show:
        plt.show()
        return None
    return axes[0] if len(axes) == 1 else list(axes)


def check_axes(ax: Axes | Sequence[Axes], n_panels: int) -> list[Axes]:
    """Return `ax` as a flat list, after checking that it has `n_panels` elements."""
    axes = list(np.ravel(np.array(ax, dtype=object)))
    if len(axes) != n_panels:
        raise ValueError(
            f"This plot has {n_panels} panels, but `ax` has {len(axes)} axes. Pass one for each "
            "panel, or `ax=None`."
        )
    return axes


def create_panels(
    n_panels: int,
    ax: Axes | Sequence[Axes] | None,
    panel_size: tuple[float, float],
    ncols: int = 4,
) -> list[Axes]:
    """Return the axes in `ax`, or those of a new figure with panels of `panel_size` inches."""
    if ax is not None:
        return check_axes(ax, n_panels)
    n_columns = min(n_panels, ncols)
    n_rows = ceil(n_panels / n_columns)
    width, height = panel_size
    figure = plt.figure(figsize=(width * n_columns, height * n_rows), layout="constrained")
    return [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(n_panels)]


def get_size_in_points(ax: Axes) -> np.ndarray:
    """Return the width and height allocated to `ax`, before its aspect ratio is applied."""
    size_in_pixels = np.multiply(ax.get_position(original=True).size, ax.figure.bbox.size)
    return size_in_pixels * POINTS_PER_INCH / ax.figure.dpi


def hide_grid_and_spines(ax: Axes) -> None:
    """Hide the grid lines, and the top and right spines."""
    ax.grid(visible=False)
    ax.spines[["top", "right"]].set_visible(False)


def measure_text(text: str, font: FontProperties) -> np.ndarray:
    """Return the width and height of `text` in points, without needing a renderer."""
    lines = text.split("\n")
    widths = [
        text_to_path.get_text_width_height_descent(line, font, ismath=False)[0] for line in lines
    ]
    return np.array([max(widths), _LINE_SPACING * font.get_size_in_points() * len(lines)])


def format_method_name(key: str, method: str = "") -> str:
    """Return the display name of the method that `key` names, else of `method`, else `key`."""
    return _METHOD_NAMES.get(key.removeprefix("X_")) or _METHOD_NAMES.get(method, key)


def get_measure_title(entry: Mapping[str, Any], measure: str) -> str:
    """Return the title of a `measure` in `entry`, which is a result of `tl.variability`."""
    if measure == "dispersion":
        return "Dispersion"
    return LOCAL_RADIUS_TITLE if "use_rep" in entry["space"] else LOCAL_VARIABILITY_TITLE


def format_ratio_label(rows: pd.DataFrame) -> str:
    """Return the label of an axis of ratios, with the condition and reference that `rows` share."""
    references = rows["reference"].unique()
    reference = references[0] if len(references) == 1 else "the one named second"
    conditions = rows["condition"].unique()
    prefix = f"{conditions[0]} relative" if len(conditions) == 1 and conditions[0] else "Relative"
    return f"{prefix} to {reference}"


def disable_math_parsing(*texts: Text) -> None:
    """Render `texts` literally, because user-supplied names may contain dollar signs."""
    for text in texts:
        text.set_parse_math(False)
