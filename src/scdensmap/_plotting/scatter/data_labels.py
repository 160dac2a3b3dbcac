"""The labels of `legend_loc="on data"`, with their leader lines."""

from __future__ import annotations

from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.lines import Line2D
from matplotlib.patheffects import withStroke
from matplotlib.text import Text
from mpl_toolkits.mplot3d.proj3d import proj_transform

from .. import common
from .coloring import Coloring
from .label_layout import place_labels
from .shading import get_background_color

# The default font shrinks until the labels cover at most this fraction of the panel.
_MAX_AREA_FRACTION = 0.25
_MIN_FONT_SIZE = 4
# The free space around a label, in font sizes. Two labels in a row must not read as one.
_LABEL_PADDING = np.array([0.35, 0.1])


def add_labels_on_data(
    ax: Axes, positions: np.ndarray, rows: np.ndarray, coloring: Coloring, options: dict[str, Any]
) -> None:
    """Label the groups among `rows` of `positions`, if `legend_loc` is "on data"."""
    if coloring.legend_labels is None or options.get("legend_loc") != "on data":
        return
    background = get_background_color(ax)
    style: dict[str, Any]
    if outline_width := options.get("legend_fontoutline"):
        style = {"path_effects": [withStroke(linewidth=outline_width, foreground=background)]}
    else:  # Unlike an outline, a box leaves the text of a PDF editable.
        style = {"bbox": {"boxstyle": "round,pad=0.1", "fc": (*background, 0.6), "lw": 0}}
    rows_by_code: dict[Any, Any] = pd.Series(rows).groupby(coloring.values[rows]).indices
    texts = [
        Axes.text(  # This takes 2-D coordinates, even for 3-D axes.
            ax,
            0,
            0,
            coloring.legend_labels[int(code)],
            ha="center",
            va="center",
            weight=options.get("legend_fontweight", "bold"),
            size=options.get("legend_fontsize"),
            parse_math=False,
            in_layout=False,
            **style,
        )
        for code in rows_by_code
    ]
    leaders = LabelLeaders(
        texts,
        positions[rows],
        list(rows_by_code.values()),
        default_font_size=None if options.get("legend_fontsize") else plt.rcParams["font.size"],
    )
    ax.add_artist(leaders)
    ax.apply_aspect()
    leaders.update_layout()


class LabelLeaders(Line2D):
    """The leader lines of `texts`, which it positions again when the axes are resized or zoomed.

    `default_font_size` is reduced if the labels need it. None keeps the size that `texts` have.
    """

    def __init__(
        self,
        texts: list[Text],
        positions: np.ndarray,
        rows_by_label: list[np.ndarray],
        *,
        default_font_size: float | None,
    ) -> None:
        # Each leader is three vertices: the anchor, which gets the marker, the label, and a gap.
        super().__init__([], [], lw=0.6, marker="o", ms=2, mew=0, markevery=3)
        self.set(color=plt.rcParams["text.color"], zorder=Text.zorder - 0.01, in_layout=False)
        self.texts = texts
        self.positions = positions
        self.rows_by_label = rows_by_label
        self.default_font_size = default_font_size
        self.geometry: list[float] = []

    def draw(self, renderer: RendererBase) -> None:
        """Update the labels, which are drawn later, and draw the leader lines."""
        self.update_layout()
        super().draw(renderer)

    def update_layout(self) -> None:
        """Position the labels, unless the geometry is unchanged. A user may have moved them."""
        ax: Any = self.axes
        pixels_per_point = ax.figure.dpi / common.POINTS_PER_INCH
        panel_size = ax.bbox.size / pixels_per_point
        view = ax.get_proj() if ax.name == "3d" else ax.viewLim.get_points()
        geometry = [*panel_size.round(1), *view.flat]
        if geometry == self.geometry:
            return
        self.geometry = geometry

        positions = self.positions
        if ax.name == "3d":
            positions = np.column_stack(proj_transform(*positions.T, view)[:2])
        data_to_axes = ax.transData - ax.transAxes
        positions = data_to_axes.transform(positions) * panel_size
        is_inside = ((positions >= 0) & (positions < panel_size)).all(axis=1)
        visible_rows = {}
        for text, rows in zip(self.texts, self.rows_by_label, strict=True):
            text.set_visible(is_inside[rows].any())
            if text.get_visible() and text.axes is not None:  # A user may have removed it.
                visible_rows[text] = rows[is_inside[rows]]
        self.set_data([], [])
        if not visible_rows:
            return

        sizes = self._fit_font_size(list(visible_rows), panel_size)
        placements = place_labels(positions, list(visible_rows.values()), sizes, panel_size)
        axes_to_data = data_to_axes.inverted()
        vertices = []
        for text, size, (center, anchor) in zip(visible_rows, sizes, placements, strict=True):
            text.set_position(tuple(axes_to_data.transform(center / panel_size)))
            if anchor is not None:
                end = anchor.clip(center - size / 2, center + size / 2)
                vertices += [anchor, end, np.full(2, np.nan)]
        self.set_data(*axes_to_data.transform(np.reshape(vertices, (-1, 2)) / panel_size).T)

    def _fit_font_size(self, texts: list[Text], panel_size: np.ndarray) -> np.ndarray:
        """Shrink a default font to fit the panel, and return the sizes of `texts` in points."""
        if self.default_font_size is not None:
            for text in texts:
                text.set_fontsize(self.default_font_size)
            fractions = _measure_labels(texts) / panel_size
            area_scale = np.sqrt(_MAX_AREA_FRACTION / fractions.prod(axis=1).sum())
            scale = min(1, area_scale, 0.9 / fractions.max())
            for text in texts:
                text.set_fontsize(max(scale * self.default_font_size, _MIN_FONT_SIZE))
        return _measure_labels(texts)


def _measure_labels(texts: list[Text]) -> np.ndarray:
    """Return the padded width and height of each of `texts`, in points."""
    sizes = []
    for text in texts:
        font = text.get_fontproperties()
        padding = 2 * _LABEL_PADDING * font.get_size_in_points()
        sizes.append(common.measure_text(text.get_text(), font) + padding)
    return np.array(sizes)
