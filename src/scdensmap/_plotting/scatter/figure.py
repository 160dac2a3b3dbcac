"""The figure of an embedding.

Each combination of a color and a view (a choice of dimensions) is one *plot*. A plot has one panel
for each facet.
"""

from __future__ import annotations

from collections.abc import Sequence
from itertools import batched, product
from math import ceil
from typing import Any, NamedTuple

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.font_manager import FontProperties

from ..._io.accessors import CellVector
from ..._io.validation import check_integer
from .. import common
from ..caption_layout import add_figure_caption
from ..palette import store_label_colors
from .caption import format_caption
from .coloring import Coloring, build_coloring
from .coordinates import PlotEmbedding, clip_positions, format_axes, resolve_views
from .data_labels import add_labels_on_data
from .facets import Faceting
from .grid import PanelGrid
from .legends import add_color_key, has_color_key
from .markers import compute_marker_diameter, draw_cells
from .scales import pool_facet_densities, scale_cell_count, widen_density_range
from .shading import get_background_color

# Options of `sc.pl.embedding` that this package implements, and does not forward to Scanpy.
_CONSUMED_OPTIONS = {
    # Values and colors
    "cmap",
    "color_map",
    "gene_symbols",
    "groups",
    "layer",
    "mask_obs",
    "norm",
    "palette",
    "use_raw",
    "vcenter",
    "vmax",
    "vmin",
    # Legend and color bar
    "colorbar_loc",
    "legend_fontoutline",
    "legend_fontsize",
    "legend_fontweight",
    "legend_loc",
    "na_in_legend",
    # Figure
    "components",
    "dimensions",
    "hspace",
    "ncols",
    "s",
    "save",
    "title",
    "wspace",
}
# Options for which Scanpy accepts a sequence with one value per plot.
_PER_PLOT_OPTIONS = ("title", "vmin", "vmax", "vcenter", "norm", "marker")
# Options for which None hides the color key, instead of selecting the default.
_NULLABLE_OPTIONS = ("colorbar_loc", "legend_loc")
_MIN_TITLE_FONT_SIZE = 6


class _Titles(NamedTuple):
    panel_titles: list[str]
    color_key_title: str | None
    is_user_defined: bool


class _PlotSpec(NamedTuple):
    dimensions: list[int]
    coloring: Coloring
    titles: _Titles
    options: dict[str, Any]


class _Panels(NamedTuple):
    by_plot: list[list[Axes]]
    n_columns: int
    grid: PanelGrid | None
    """The new figure, or None if the user passed the axes."""


def draw_embedding(
    embedding: PlotEmbedding,
    color: str | CellVector | Sequence[str | CellVector | None] | None,
    faceting: Faceting,
    ax: Axes | Sequence[Axes] | None,
    options: dict[str, Any],
    *,
    has_caption: bool,
) -> list[Axes]:
    """Draw all panels and return them. `options` are those of `sc.pl.embedding`."""
    if options.get("save"):
        raise TypeError("`save` is not supported. Pass `return_fig=True`, and call its `savefig`.")
    plots = _build_plot_specs(embedding, color, faceting, options)
    categorical_colorings = [
        plot.coloring for plot in plots if plot.coloring.legend_labels is not None
    ]
    _check_groups(options.get("groups"), categorical_colorings)

    if ax is None:
        panels = _create_panel_grid(len(plots), len(faceting.facets), options)
    else:
        panels = _partition_user_axes(ax, len(plots), len(faceting.facets), options)
    try:
        for plot, plot_axes in zip(plots, panels.by_plot, strict=True):
            _draw_plot(plot_axes, panels.n_columns, embedding, faceting, plot)
    except BaseException:
        if panels.grid is not None:
            plt.close(panels.grid.figure)
        raise

    axes = [panel for plot_axes in panels.by_plot for panel in plot_axes]
    colorings = [plot.coloring for plot in plots]
    caption = format_caption(embedding, colorings, faceting) if has_caption else ""
    if panels.grid is not None:
        panels.grid.resize_figure(options.get("wspace"), options.get("hspace"))
    add_figure_caption(axes, caption, is_user_figure=panels.grid is None)
    for coloring in categorical_colorings:
        store_label_colors(
            embedding.adata, coloring.title, coloring.colormap_options["cmap"].colors
        )
    return axes


def _build_plot_specs(
    embedding: PlotEmbedding,
    color: str | CellVector | Sequence[str | CellVector | None] | None,
    faceting: Faceting,
    options: dict[str, Any],
) -> list[_PlotSpec]:
    """Return a specification for each combination of a color and a view."""
    if color is None:
        color = embedding.keys.original_radius
    colors = [color] if isinstance(color, str | CellVector) else list(color)
    if not colors:
        raise ValueError("`color` is empty. Name a gene or a column of `obs`, or pass None.")
    views = resolve_views(options, len(embedding.axis_labels))
    is_single_plot = len(colors) * len(views) == 1
    plots = []
    for index, (color_name, dimensions) in enumerate(product(colors, views)):
        plot_options = _select_plot_options(options, index)
        coloring = build_coloring(embedding, color_name, plot_options)
        # For a single plot, a sequence in `title` has one value per facet.
        titles = _resolve_titles(coloring, faceting, options if is_single_plot else plot_options)
        plots.append(_PlotSpec(dimensions, coloring, titles, plot_options))
    return plots


def _select_plot_options(options: dict[str, Any], plot_index: int) -> dict[str, Any]:
    """Return `options` with each per-plot sequence replaced by its value for `plot_index`."""
    plot_options = dict(options)
    for name in _PER_PLOT_OPTIONS:
        values = options.get(name)
        if isinstance(values, Sequence) and not isinstance(values, str):
            is_broadcast = len(values) == 1 and name != "title"
            index = 0 if is_broadcast else plot_index
            plot_options[name] = values[index] if index < len(values) else None
    return {
        name: value
        for name, value in plot_options.items()
        if value is not None or name in _NULLABLE_OPTIONS
    }


def _resolve_titles(coloring: Coloring, faceting: Faceting, options: dict[str, Any]) -> _Titles:
    """Return a plot's titles. With `split_by`, panels name groups and the key names the color."""
    title_option = options.get("title")
    if title_option is None:
        user_titles = []
    elif isinstance(title_option, str):
        user_titles = [title_option]
    else:
        user_titles = list(title_option)
    plot_title = user_titles[0] if user_titles else coloring.title
    if not faceting.is_split:
        return _Titles([plot_title], None, is_user_defined=bool(user_titles))
    if len(user_titles) == len(faceting.facets):
        return _Titles(user_titles, coloring.title, is_user_defined=True)
    prefix = f"{plot_title}\n" if plot_title and not has_color_key(coloring, options) else ""
    panel_titles = [prefix + facet.title for facet in faceting.facets]
    return _Titles(panel_titles, plot_title, is_user_defined=False)


def _check_groups(groups: object, categorical_colorings: list[Coloring]) -> None:
    """Raise if `groups` matches no label in any of the categorical columns that are plotted."""
    if groups is None or not categorical_colorings:
        return
    if not any(coloring.legend_labels for coloring in categorical_colorings):
        column = categorical_colorings[0].title
        raise ValueError(
            f"None of `groups`, {groups!r}, is a label in `obs[{column!r}]`. Pass existing labels."
        )


def _create_panel_grid(n_plots: int, n_facets: int, options: dict[str, Any]) -> _Panels:
    default_ncols = max(4, int(np.sqrt(1.6 * n_facets)))
    ncols = check_integer("ncols", options.get("ncols", default_ncols), 1)
    if n_facets == 1:
        n_columns = min(ncols, n_plots)
        stride = 1
    else:  # Each plot starts a new row.
        n_columns = min(ncols, n_facets)
        stride = n_columns * ceil(n_facets / n_columns)
    grid = PanelGrid(ceil(n_plots * stride / n_columns), n_columns)
    projection = "3d" if options.get("projection") == "3d" else None
    axes_by_plot = [
        [grid.add_panel(start + offset, projection) for offset in range(n_facets)]
        for start in range(0, n_plots * stride, stride)
    ]
    return _Panels(axes_by_plot, n_columns, grid)


def _partition_user_axes(
    ax: Axes | Sequence[Axes], n_plots: int, n_facets: int, options: dict[str, Any]
) -> _Panels:
    axes = common.check_axes(ax, n_plots * n_facets)
    is_3d = options.get("projection") == "3d"
    if any((panel.name == "3d") != is_3d for panel in axes):
        raise ValueError("Pass 3-D axes in `ax` together with `projection='3d'`, or neither.")
    return _Panels([list(plot_axes) for plot_axes in batched(axes, n_facets)], n_facets, None)


def _draw_plot(
    axes: list[Axes], n_columns: int, embedding: PlotEmbedding, faceting: Faceting, plot: _PlotSpec
) -> None:
    """Draw each facet of `plot` in one of `axes`, which form a grid with `n_columns`."""
    limits = embedding.compute_limits(plot.dimensions)
    positions, is_clipped = clip_positions(embedding.positions[:, plot.dimensions], limits)
    all_rows = np.arange(len(positions))
    foreground_rows = [all_rows[facet.rows][facet.n_background :] for facet in faceting.facets]
    # Facets are subsampled. The `min` is for a query with more cells than its reference.
    cell_count_factor = faceting.max_cells_per_panel / min(len(positions), embedding.scales.n_cells)
    scales = scale_cell_count(embedding.scales, cell_count_factor)
    if faceting.is_split:  # A group is denser than a random subsample of the same size.
        scales = pool_facet_densities(scales, [positions[rows] for rows in foreground_rows])
    if embedding.radius_record.is_biological:
        scales = widen_density_range(scales)
    marker_options = _resolve_marker_options(axes[0], plot, scales.n_cells)

    bottom_left_panel = axes[::n_columns][-1]
    top_right_panel = axes[:n_columns][-1]
    axis_labels = [embedding.axis_labels[index] for index in plot.dimensions]
    empty_labels = [""] * len(axis_labels)
    for panel, facet, rows in zip(axes, faceting.facets, foreground_rows, strict=True):
        markers = draw_cells(
            panel, embedding, positions, plot.coloring, facet, scales.densities, marker_options
        )
        panel_labels = axis_labels if panel is bottom_left_panel else empty_labels
        format_axes(panel, limits, panel_labels, n_clipped=is_clipped[rows].sum())
        if panel is top_right_panel and has_color_key(plot.coloring, plot.options):
            add_color_key(panel, markers, plot.coloring, plot.options, plot.titles.color_key_title)
        add_labels_on_data(panel, positions, rows, plot.coloring, plot.options)

    if faceting.is_split:
        font_size = _compute_title_font_size(axes[0], plot.titles.panel_titles)
    else:
        font_size = plt.rcParams["axes.titlesize"]
    for panel, title in zip(axes, plot.titles.panel_titles, strict=True):
        panel.set_title(title, size=font_size, parse_math=plot.titles.is_user_defined)


def _resolve_marker_options(ax: Axes, plot: _PlotSpec, n_cells: int) -> dict[str, Any]:
    """Return the options to forward to Scanpy, with defaults for `size` and `na_color`."""
    options = {name: value for name, value in plot.options.items() if name not in _CONSUMED_OPTIONS}
    colored_fraction = (plot.coloring.weights > 0).mean() or 1
    default_size = (2 * compute_marker_diameter(ax, n_cells * colored_fraction)) ** 2
    options.setdefault("size", plot.options.get("s", default_size))
    is_light_background = get_background_color(ax).mean() > 0.5
    options.setdefault("na_color", "0.87" if is_light_background else "0.2")
    return options


def _compute_title_font_size(ax: Axes, titles: list[str]) -> float:
    """Return the default title size, reduced if the longest of `titles` is wider than `ax`."""
    max_line_length = max(len(line) for title in titles for line in title.split("\n"))
    panel_width, _ = common.get_size_in_points(ax)
    max_size = common.CHARACTERS_PER_EM * panel_width / max(max_line_length, 1)
    default_size = FontProperties(size=plt.rcParams["axes.titlesize"]).get_size_in_points()
    return min(default_size, max(max_size, _MIN_TITLE_FONT_SIZE))
