"""The panel of `pl.variability` for many gene sets: a heatmap of sets by comparisons."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.colors import CenteredNorm
from matplotlib.patches import Rectangle

from .._variability.comparison.rows import NO_LIMITING_FACTOR
from .._variability.comparison.tables import ALL_GENES
from . import common
from .common import SIGNIFICANCE_LEVEL
from .fold_ticks import set_fold_ticks
from .palette import RATIO_COLORMAP

MAX_HEATMAP_SET_COUNT = 60
_MAX_COMPARISON_COUNT = 60
_CELL_SIZE = np.array([0.32, 0.21])
"""Width and height in inches."""
_MIN_PANEL_SIZE = np.array([1.6, 2.0])
_MAX_LABEL_LENGTH = 60
_MIN_FOLD_RANGE = 2
"""A small set's ratio is noisy, and would fill a narrower color range by chance."""
_DARK_CELL_THRESHOLD = 0.6
"""The fraction of the color range above which a mark is white."""


def select_significant_sets(rows: pd.DataFrame) -> pd.DataFrame:
    """Return the rows of `ALL_GENES` and of the sets with the smallest p-values that fit."""
    set_rows = rows[rows["gene_set"] != ALL_GENES]
    p_values = set_rows.groupby("gene_set", sort=False)["pval"].min()
    names = p_values.nsmallest(MAX_HEATMAP_SET_COUNT).index
    return rows[rows["gene_set"].isin([ALL_GENES, *names])]


def draw_heatmap(
    rows: pd.DataFrame, title: str, ax: Axes | Sequence[Axes] | None, *, sort: bool
) -> list[Axes]:
    """Draw the ratios of `rows`, whose "comparison" labels are the columns from left to right."""
    comparisons = pd.Index(rows["comparison"].unique())
    if len(comparisons) > _MAX_COMPARISON_COUNT:
        raise ValueError(
            f"The heatmap would have {len(comparisons):,} comparisons, and at most "
            f"{_MAX_COMPARISON_COUNT} can be read. Select fewer with `groups` or `conditions`, or "
            "filter the table of `dm.get.variability_df`."
        )
    set_names = _order_gene_sets(rows, sort=sort)
    x = comparisons.get_indexer(rows["comparison"])
    y = set_names.get_indexer(rows["gene_set"])
    log_ratios = np.full((len(set_names), len(comparisons)), np.nan)
    log_ratios[y, x] = np.log(rows["ratio"])
    is_significant = (rows["pval_adj"] < SIGNIFICANCE_LEVEL).to_numpy()
    # A noisy ratio must not compress the colors of the significant ones.
    limit = abs(log_ratios[y, x][is_significant]).max(initial=np.log(_MIN_FOLD_RANGE))

    set_labels = [_shorten_label(name) for name in set_names]
    (panel,) = common.create_panels(1, ax, _compute_figure_size(comparisons, set_labels))
    # The hatched background shows through where there is no ratio, unlike any color of the bar.
    panel.add_patch(
        Rectangle(
            (0, 0), 1, 1, transform=panel.transAxes, fc="white", ec="0.75", lw=0, hatch="////"
        )
    ).set_zorder(0)
    mesh = panel.pcolormesh(
        np.arange(len(comparisons) + 1) - 0.5,
        np.arange(len(set_names) + 1) - 0.5,
        log_ratios,
        cmap=RATIO_COLORMAP,
        norm=CenteredNorm(0, limit),
        edgecolors="white",
        lw=0.5,
    )
    is_limited = (rows["limiting_factor"] != NO_LIMITING_FACTOR).to_numpy()
    for column, row, has_confounder in zip(
        x[is_significant], y[is_significant], is_limited[is_significant], strict=True
    ):
        is_dark = abs(log_ratios[row, column]) > _DARK_CELL_THRESHOLD * limit
        mark, color = "•†" if has_confounder else "•", "white" if is_dark else "black"
        panel.text(column, row, mark, ha="center", va="center", color=color, size=9)
    if set_names[0] == ALL_GENES:
        panel.axhline(0.5, color="black", lw=0.8)
    panel.set_xticks(
        range(len(comparisons)),
        comparisons,
        rotation=45,
        ha="right",
        rotation_mode="anchor",
        size="small",
        parse_math=False,
    )
    panel.set_yticks(range(len(set_names)), set_labels, size="small", parse_math=False)
    panel.set(title=title, ylim=(len(set_names) - 0.5, -0.5))
    panel.tick_params(length=0)
    panel.grid(visible=False)
    panel.spines[:].set_visible(False)

    height_fraction = min(_MIN_PANEL_SIZE[1] / (_CELL_SIZE[1] * len(set_names)), 1)
    colorbar = panel.figure.colorbar(
        mesh,
        ax=panel,
        shrink=height_fraction,
        anchor=(0, 1),
        aspect=14,
        extend="both" if np.nanmax(abs(log_ratios)) > limit else "neither",
    )
    colorbar.set_label(common.format_ratio_label(rows), parse_math=False)
    set_fold_ticks(colorbar.ax.yaxis, power=1)
    return [panel]


def _order_gene_sets(rows: pd.DataFrame, *, sort: bool) -> pd.Index:
    """Return `ALL_GENES`, then the sets by descending mean log ratio or in the selected order."""
    by_set = rows.assign(log_ratio=np.log(rows["ratio"])).groupby("gene_set", sort=False)
    keys = -by_set["log_ratio"].mean() if sort else by_set["set_rank"].first()
    return keys.mask(keys.index == ALL_GENES, -np.inf).sort_values(kind="stable").index


def _shorten_label(name: str) -> str:
    """Return `name` without its middle if it is long. Related sets often differ at the end."""
    if len(name) <= _MAX_LABEL_LENGTH:
        return name
    return f"{name[: _MAX_LABEL_LENGTH // 2]}…{name[1 - _MAX_LABEL_LENGTH // 2 :]}"


def _compute_figure_size(comparisons: pd.Index, set_labels: list[str]) -> tuple[float, float]:
    panel_size = np.maximum(_CELL_SIZE * [len(comparisons), len(set_labels)], _MIN_PANEL_SIZE)
    set_label_width = common.INCHES_PER_CHARACTER * max(map(len, set_labels))
    rotated_length = common.INCHES_PER_CHARACTER * max(map(len, comparisons)) * np.sqrt(0.5)
    width = panel_size[0] + max(set_label_width, rotated_length) + 1.5
    return width, panel_size[1] + rotated_length + 0.6
