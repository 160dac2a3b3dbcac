"""`pl.variability_genes`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .. import get
from .._io.accessors import NameOrAccessor
from .._io.labels import read_choices
from .._io.validation import check_choice, check_integer
from . import common
from .caption_layout import add_figure_caption
from .common import GRAY, SIGNIFICANCE_LEVEL, PlotResult
from .marker_ratios import MARKER_CAPTION, draw_marker_ratios

_TESTED_COLOR = "#c2410c"
_MAX_PANEL_COUNT = 60
_NONSIGNIFICANT_ALPHA = 0.35


def variability_genes(
    adata: AnnData,
    groups: object = None,
    *,
    conditions: object = None,
    n_genes: int = 10,
    by: Literal["score", "share"] = "score",
    key: NameOrAccessor = "variability",
    show: bool | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    return_fig: bool | None = None,
) -> PlotResult:
    """Plot the top genes of each comparison, with their spread and their mean in both arms.

    Markers, which are measured without counts, are drawn as ratios with their intervals.

    Parameters
    ----------
    adata
        Cells on which `tl.variability` has been run with ``genes=True``.
    groups, conditions
        The groups and conditions to draw. Each comparison gets a panel, as each third of a trend
        does.
    n_genes
        The number of genes to draw from each end of the ranking.
    by
        ``"score"`` ranks genes by the evidence that their spread differs from what their means
        predict. ``"share"`` ranks them by their fraction of the overall difference in dispersion,
        which is not meaningful if there is no such difference.
    key
        The `key_added` that the result was stored under.
    show
        Show the figure. The default is `scanpy.settings.autoshow`.
    ax
        The axes to draw in, one for each panel.
    return_fig
        Return the figure.

    Returns
    -------
    The figure if `return_fig` is true, otherwise the axes unless the figure was shown.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.variability(adata, "bulk_labels", genes=True)
    >>> dm.pl.variability_genes(adata, "Dendritic", show=False).get_title().split()
    ['Dendritic', 'against', 'rest']
    """
    n_genes = check_integer("n_genes", n_genes, 1, 100)
    ranking_column = check_choice("by", by, ("score", "share"))
    table = get.variability_genes_df(adata, groups, key=key)
    if ranking_column not in table or table[ranking_column].isna().all():
        raise ValueError(
            f"These genes have no values for `by={ranking_column!r}`. Run `dm.tl.variability` "
            "again, without `use_rep`."
        )
    table["condition"] = table.get("condition", "")
    table["tested"] = table["condition"]
    if "trend_start" in table:
        table["tested"] = format_section_names(table, adata.uns[key]["params"]["trend_key"])
        table["reference"] = "rest"
    selected_conditions = read_choices("conditions", conditions, table["condition"].unique())
    selected_rows = table[table["condition"].isin(selected_conditions)]
    comparisons = selected_rows.groupby(["group", "tested", "reference"], sort=False)
    if not 0 < len(comparisons) <= _MAX_PANEL_COUNT:
        raise ValueError(
            f"{len(comparisons):,} of the selected comparisons have gene results, but the plot "
            f"needs from 1 to {_MAX_PANEL_COUNT}. Pass other `groups`."
        )

    has_markers = bool(adata.uns[key].get("space", {}).get("has_markers"))
    draw_panel = draw_marker_ratios if has_markers else draw_genes
    n_rows = min(2 * n_genes, comparisons.size().max())
    axes = common.create_panels(len(comparisons), ax, (4.6, 1.9 + 0.18 * n_rows))
    for panel, ((group, tested, reference), genes) in zip(axes, comparisons, strict=True):
        draw_panel(panel, select_top_genes(genes, ranking_column, n_genes), ranking_column)
        subtitle = f"{tested} against {reference}".removeprefix(" ")
        panel.set_title(f"{group}\n{subtitle}", parse_math=False)
    caption = (
        "Filled circles are the tested arm, and hollow ones the reference. * marks an adjusted p "
        "below 0.05, and other genes are pale. A gene with one circle is too low to measure on the "
        "other arm."
    )
    if "ratio_unadjusted" in table:  # Results of version 0.5 and earlier are not adjusted.
        caption += " The test is against the spread that the means predict (a tick, for *)."
    if has_markers:
        caption = MARKER_CAPTION
    if ranking_column == "share":
        caption += " Percentages are shares of the difference in dispersion, if there is one."
    add_figure_caption(axes, caption, is_user_figure=ax is not None)
    return common.finalize_plot(axes, show, return_fig)


def format_section_names(genes: pd.DataFrame, trend_key: str) -> list[str]:
    """Return the condition and the range along the trend for each row of `genes`."""
    sections = genes[["condition", "trend_start", "trend_end"]]
    return [
        f"{condition}{', ' if condition else ''}{trend_key} {start:.4g}"
        + (f" to {end:.4g}" if end > start else "")
        for condition, start, end in sections.itertuples(index=False)
    ]


def select_top_genes(genes: pd.DataFrame, ranking_column: str, n_genes: int) -> pd.DataFrame:
    """Return the `n_genes` lowest and highest genes in ascending order, ignoring 0 and NaN."""
    nonzero_genes = genes[genes[ranking_column].fillna(0) != 0]
    ranked_genes = nonzero_genes.sort_values(ranking_column, kind="stable")
    ranks = np.arange(len(ranked_genes))
    return ranked_genes[(ranks < n_genes) | (ranks >= len(ranks) - n_genes)]


def draw_genes(ax: Axes, genes: pd.DataFrame, ranking_column: str) -> None:
    """Draw each gene's spread in both arms, from the bottom up."""
    y = np.arange(len(genes))
    is_significant = genes["pval_adj"] < SIGNIFICANCE_LEVEL
    artists = [
        ax.hlines(y, genes["spread_reference"], genes["spread"], color="0.7", zorder=1),
        # The hollow circle is the larger, so that it stays visible where the spreads are equal.
        ax.scatter(genes["spread_reference"], y, s=52, facecolor="white", edgecolor=GRAY),
        ax.scatter(genes["spread"], y, s=20, color=_TESTED_COLOR),
    ]
    for artist in artists:
        artist.set(alpha=np.where(is_significant, 1, _NONSIGNIFICANT_ALPHA) if len(y) else None)
    if "ratio_unadjusted" in genes:
        expected_spreads = (genes["spread"] / genes["ratio"]).where(is_significant)
        expected_spreads = expected_spreads.where(expected_spreads > 0)
        ax.scatter(expected_spreads, y, s=40, marker="|", color=_TESTED_COLOR)
    ax.axhline((genes[ranking_column] < 0).sum() - 0.5, color=GRAY, lw=0.5, ls=":")
    tick_labels = genes["gene"] + np.where(is_significant, "*", "")
    if ranking_column == "share":
        tick_labels += [f" ({fraction:+.0%})" for fraction in genes["share"]]
    ax.set_yticks(y, list(tick_labels), size="small", parse_math=False)
    ax.set(xlabel="SD of log expression", ylim=(-0.7, max(len(genes), 1) - 0.3))
    ax.set_xlim(left=-0.03 * ax.get_xlim()[1])
    common.hide_grid_and_spines(ax)
    _draw_means(ax, genes)


def _format_mean(mean: float) -> str:
    return f"{mean:,.{0 if mean >= 9.95 else 1 if mean >= 0.995 else 2}f}"


def _draw_means(ax: Axes, genes: pd.DataFrame) -> None:
    """Label the right side of `ax` with each gene's mean in the reference and the tested arm."""
    labels = [
        f"{_format_mean(reference_mean)} → {_format_mean(mean)}"
        for reference_mean, mean in zip(genes["mean_reference"], genes["mean"], strict=True)
    ]
    mean_axis = ax.secondary_yaxis("right")
    mean_axis.set_ticks(np.arange(len(genes)), labels, size="small")
    mean_axis.set_ylabel("Mean per 10,000: reference → tested")
    mean_axis.tick_params(length=0)
    mean_axis.spines["right"].set_visible(False)
