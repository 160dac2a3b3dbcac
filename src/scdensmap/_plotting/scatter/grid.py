"""Square panels of a fixed size, in a figure that grows to fit their legends.

A matplotlib layout engine would shrink each panel by the size of its legend, and areas would then
not be comparable between panels.
"""

from __future__ import annotations

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.gridspec import GridSpec
from matplotlib.transforms import Bbox

from .legends import COLORBAR_FRACTION, COLORBAR_PADDING

# The size of a panel, as a fraction of the default figure size.
_PANEL_SIZE_FRACTION = 0.85
_MAX_ROW_WIDTH = 16
_PADDING = 0.06


class PanelGrid:
    """A new figure with a grid of panels. Lengths are in inches, and pairs are (x, y)."""

    def __init__(self, n_rows: int, n_columns: int) -> None:
        default_height = _PANEL_SIZE_FRACTION * min(plt.rcParams["figure.figsize"])
        height = min(default_height, _MAX_ROW_WIDTH / n_columns)
        width = height / (1 - COLORBAR_FRACTION - COLORBAR_PADDING)
        self.panel_size = np.array([width, height])
        self.panel_counts = np.array([n_columns, n_rows])
        self.figure = plt.figure(figsize=self.panel_size * self.panel_counts, layout="none")
        self.figure.subplots_adjust(left=0, bottom=0, right=1, top=1, wspace=0, hspace=0)
        self.grid_spec = GridSpec(n_rows, n_columns, self.figure)

    def add_panel(self, index: int, projection: str | None) -> Axes:
        """Return a new panel at the row-major `index`."""
        return self.figure.add_subplot(self.grid_spec[index], projection=projection, anchor="W")

    def resize_figure(self, wspace: float | None, hspace: float | None) -> None:
        """Enlarge the figure to fit all labels and legends.

        `wspace` and `hspace` are fractions of the panel size. None selects the minimum that fits.
        """
        lower_overflow, outer_overflow, inner_overflow = self._measure_overflow()
        min_spacing = (inner_overflow + lower_overflow + _PADDING) / self.panel_size
        spacing = np.where(
            [wspace is None, hspace is None], min_spacing, [wspace or 0, hspace or 0]
        )
        lower_margin = lower_overflow + _PADDING
        upper_margin = outer_overflow + _PADDING
        grid_size = self.panel_size * (self.panel_counts + spacing * (self.panel_counts - 1))
        figure_size = lower_margin + grid_size + upper_margin
        self.figure.set_size_inches(figure_size[0], figure_size[1])
        left, bottom = lower_margin / figure_size
        right, top = 1 - upper_margin / figure_size
        self.figure.subplots_adjust(left, bottom, right, top, wspace=spacing[0], hspace=spacing[1])

    def _measure_overflow(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return the maximum distances by which artists extend beyond their panels.

        The first is to the left and bottom. The second and third are to the right and top: at the
        edge of the figure, and between panels.
        """
        lower_overflow, outer_overflow, inner_overflow = np.zeros((3, 2))
        for ax in self.figure.axes:
            spec = ax.get_subplotspec().get_topmost_subplotspec()  # type: ignore[union-attr]
            panel_box = spec.get_position(self.figure).transformed(self.figure.transFigure)
            artist_box = Bbox.union([panel_box, ax.get_tightbbox() or panel_box])
            lower, upper = abs(artist_box.get_points() - panel_box.get_points()) / self.figure.dpi
            is_last_column = spec.colspan.stop == self.panel_counts[0]
            is_top_row = spec.rowspan.start == 0
            is_at_edge = np.array([is_last_column, is_top_row])
            lower_overflow = np.maximum(lower_overflow, lower)
            outer_overflow = np.maximum(outer_overflow, np.where(is_at_edge, upper, 0))
            inner_overflow = np.maximum(inner_overflow, np.where(is_at_edge, 0, upper))
        return lower_overflow, outer_overflow, inner_overflow
