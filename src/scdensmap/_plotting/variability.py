"""`pl.variability`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal

import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._io.accessors import NameOrAccessor
from .._io.labels import format_level, read_choices, to_categorical
from .._io.messages import format_list
from .._io.results.variability import read_variability
from .._io.validation import check_choice
from .._variability.comparison.rows import NO_LIMITING_FACTOR
from .._variability.comparison.tables import ALL_GENES
from .._variability.estimators.units import MEASURES
from . import common
from .caption_layout import add_figure_caption
from .common import GRAY, PlotResult
from .forest import MAX_ROW_COUNT, draw_forest_plot
from .heatmap import MAX_HEATMAP_SET_COUNT, draw_heatmap, select_significant_sets
from .palette import resolve_label_colors
from .responders import format_rare_state_sentences, has_responders
from .trends import draw_trends, format_trend_key

_MAX_FOREST_SET_COUNT = 5


def variability(
    adata: AnnData,
    *,
    measure: Literal["local_radius", "dispersion"] | None = None,
    groups: object = None,
    conditions: object = None,
    gene_sets: object = None,
    sort: bool | None = None,
    distributions: bool = True,
    key: NameOrAccessor = "variability",
    show: bool | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    return_fig: bool | None = None,
) -> PlotResult:
    """Plot the ratios of `tl.variability` with their confidence intervals, samples and spreads.

    Comparisons without a ratio are listed below the figure, and the table's `note` says why.
    A dagger marks a ratio that a confounder limits, followed by the table's `limiting_factor`.
    If a comparison has a `responder_fraction`, a last panel shows it, unless `ax` has no axes left.
    A thin line joins the two points of a paired sample. The limit is 100 rows.
    More than 5 gene sets are drawn as a heatmap of one measure, by default the dispersion. So are
    fewer sets if they need more than 100 rows.
    With a `trend_key`, each group gets a panel with its curve, band, maximum and depth instead.

    Parameters
    ----------
    adata
        Cells on which `tl.variability` has been run.
    measure
        Draw only this measure's ratios. A trend shows one measure, by default the dispersion.
        From counts, ``"local_radius"`` is titled "Local variability". In a representation, where it
        includes technical noise, it is titled "Local radius".
    groups, conditions
        The groups and conditions to draw, in this order.
    gene_sets
        The names of the gene sets to draw, in this order, which can include ``"all genes"``. Of
        more than 60 sets, a heatmap shows the 60 with the smallest p-values.
    sort
        Order the comparisons and the gene sets by their ratios, of the dispersion if it is drawn.
        That is the default unless `groups` or `gene_sets` is given or there is a trend. The
        conditions of a group always stay adjacent, and keep their order.
    distributions
        Add a panel that shows the tested and reference arms separately. For a result from counts,
        it shows each arm's biological spread. For a result from a representation, it shows the
        cells' local radii: the tested arm above each line, and the reference arm in outline below.
        With gene sets, a further panel shows each set's mean expression in both arms.
    key
        The `key_added` that the result was stored under.
    show
        Show the figure. The default is `scanpy.settings.autoshow`.
    ax
        The axes to draw in, one for each panel. A single `Axes` shows one measure's ratios.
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
    >>> dm.tl.variability(adata, "bulk_labels")
    >>> [ax.get_title() for ax in dm.pl.variability(adata, show=False)]
    ['Local variability', 'Dispersion', 'Dispersion of each arm']
    """
    entry = read_variability(adata, key)
    is_trend = bool(entry["params"]["trend_key"])
    table = entry["ratios"]
    table["set_rank"] = _rank_labels(table["gene_set"], "gene_sets", gene_sets)
    is_heatmap = not is_trend and _needs_heatmap(table, groups, conditions)
    if measure is not None:
        measures = [check_choice("measure", measure, MEASURES)]
    elif is_trend or is_heatmap:
        measures = ["dispersion"]
    elif isinstance(ax, Axes):
        measures = ["local_radius"]
    else:
        measures = list(MEASURES)
    if sort is None:
        sort = groups is None and gene_sets is None and not is_trend

    table["color"] = resolve_group_colors(adata, entry["params"]["groupby"], table["group"])
    table["comparison"] = table["name"] = format_comparison_names(table)
    if (table["gene_set"] != ALL_GENES).any():
        table["name"] += " [" + table["gene_set"] + "]"
    # Every measure has the same comparisons in the same order, so row indices apply to all.
    tables = {name: table[table["measure"] == name] for name in MEASURES}
    row_indices = _select_row_indices(tables[measures[-1]], groups, conditions, sort=sort)
    has_ratio = np.any([tables[name]["ratio"].notna() for name in measures], axis=0)[row_indices]
    omitted_names = list(table["name"].iloc[row_indices[~has_ratio]])
    is_drawn = has_ratio | has_responders(tables[measures[0]])[row_indices]
    selected_tables = {name: rows.iloc[row_indices[is_drawn]] for name, rows in tables.items()}

    if is_trend:
        axes = draw_trends(entry, selected_tables[measures[0]], ax)
    elif is_heatmap and has_ratio.any():
        selected_rows = tables[measures[0]].iloc[row_indices]
        return common.finalize_plot(
            _draw_gene_sets(entry, selected_rows, ax, sort=sort), show, return_fig
        )
    else:
        show_arms = distributions and not isinstance(ax, Axes)
        axes = draw_forest_plot(entry, selected_tables, measures, ax, show_arms=show_arms)
    drawn_rows = pd.concat([selected_tables[name] for name in measures]).dropna(subset="ratio")
    caption = _format_caption(entry, drawn_rows, omitted_names)
    add_figure_caption(axes, caption, is_user_figure=ax is not None)
    return common.finalize_plot(axes, show, return_fig)


def _needs_heatmap(table: pd.DataFrame, groups: object, conditions: object) -> bool:
    """Return whether the selected gene sets are too many for a forest plot."""
    rows = table[table["measure"] == "dispersion"]
    rows = rows.iloc[_select_row_indices(rows, groups, conditions, sort=False)]
    rows = rows.dropna(subset="ratio")
    n_sets = len(set(rows["gene_set"]) - {ALL_GENES})
    return n_sets > _MAX_FOREST_SET_COUNT or (n_sets > 0 and len(rows) > MAX_ROW_COUNT)


def _draw_gene_sets(
    entry: Mapping[str, Any], rows: pd.DataFrame, ax: Axes | Sequence[Axes] | None, *, sort: bool
) -> list[Axes]:
    """Draw the heatmap of one measure's selected `rows`, with its caption."""
    # Results of version 0.5 and earlier have no limiting factor.
    rows = rows.assign(limiting_factor=rows.get("limiting_factor", NO_LIMITING_FACTOR))
    measured_rows = rows.dropna(subset="ratio")
    drawn_rows = select_significant_sets(measured_rows)
    title = common.get_measure_title(entry, rows["measure"].iloc[0])
    axes = draw_heatmap(drawn_rows, title, ax, sort=sort)
    key = "A dot marks an adjusted p below 0.05, and a hatched field has no ratio."
    n_sets = len(set(measured_rows["gene_set"]) - {ALL_GENES})
    if n_sets > MAX_HEATMAP_SET_COUNT:
        key += f" Of {n_sets:,} sets, these {MAX_HEATMAP_SET_COUNT} have the smallest p-values."
    omitted_names = [
        name
        for column in ("comparison", "gene_set")
        for name in rows.loc[~rows[column].isin(measured_rows[column]), column].unique()
    ]
    # Only significant fields get a dagger.
    is_marked = drawn_rows["pval_adj"] < common.SIGNIFICANCE_LEVEL
    factors = drawn_rows["limiting_factor"].where(is_marked, NO_LIMITING_FACTOR)
    caption = _format_caption(entry, drawn_rows.assign(limiting_factor=factors), omitted_names, key)
    add_figure_caption(axes, caption, is_user_figure=ax is not None)
    return axes


def _select_row_indices(
    rows: pd.DataFrame, groups: object, conditions: object, *, sort: bool
) -> np.ndarray:
    """Return the indices of the selected rows, from top to bottom. "set_rank" selects the sets."""
    condition_ranks = _rank_labels(rows["condition"], "conditions", conditions)
    group_ranks = _rank_labels(rows["group"], "groups", groups)
    set_ranks = rows["set_rank"].to_numpy()
    is_selected = (condition_ranks >= 0) & (group_ranks >= 0) & (set_ranks >= 0)
    reference_ranks = _rank_labels(rows["reference"], "reference", None)
    # The last key is the primary one.
    sort_keys = [set_ranks, reference_ranks, condition_ranks, group_ranks]
    if sort:
        # A trend's `ratio` depends on the predictor's unit, and can overflow.
        log_ratios = np.log(rows.get("range_ratio", rows["ratio"]).where(is_selected))
        is_set = rows["gene_set"] != ALL_GENES
        sort_keys[0] = np.where(is_set, -log_ratios, -np.inf)
        if log_ratios[~is_set].notna().any():
            log_ratios = log_ratios.mask(is_set)
        # A block stays adjacent: the conditions of a group, or else one pair of groups.
        has_conditions = (rows["condition"] != "").any()
        blocks = [group_ranks] if has_conditions else [group_ranks, reference_ranks]
        sort_keys.append(-log_ratios.groupby(blocks).transform("mean").to_numpy())
    order = np.lexsort(sort_keys)
    return order[is_selected[order]]


def _rank_labels(labels: pd.Series, parameter: str, requested: object) -> np.ndarray:
    """Return the index of each label in `requested`, or -1. None requests all labels."""
    return pd.Index(read_choices(parameter, requested, labels.unique())).get_indexer(labels)


def resolve_group_colors(adata: AnnData, groupby: str, groups: pd.Series) -> pd.Series:
    """Return each group's Scanpy color, or gray for a group that is no longer in `obs`."""
    column = adata.obs.get(groupby)
    labels = to_categorical(groups if column is None else column)
    names = [format_level(level) for level in labels.categories]
    color_by_name = dict(zip(names, resolve_label_colors(adata, groupby, labels), strict=False))
    return groups.map(lambda name: color_by_name.get(name, GRAY))


def format_comparison_names(rows: pd.DataFrame) -> pd.Series:
    """Return each row's group, with its condition and reference where these vary."""
    names = rows["group"]
    if rows["condition"].nunique() > 1:
        names = names + ": " + rows["condition"]
    if rows["reference"].nunique() > 1:
        names = names + " against " + rows["reference"]
    return names


def _format_space(space: str, drawn_rows: pd.DataFrame) -> str:
    """Return `space`, with the effective number of genes in place of the number in the matrix."""
    if "n_effective_genes" not in drawn_rows:
        return space
    matrix_name, _, _ = space.partition(" of ")
    if drawn_rows.empty:
        return matrix_name
    limits = drawn_rows["n_effective_genes"].agg(["min", "max"])
    gene_count = " to ".join(dict.fromkeys(f"{limit:,.0f}" for limit in limits))
    return f"{matrix_name} of effectively {gene_count} genes"


def has_paired_samples(entry: Mapping[str, Any], drawn_rows: pd.DataFrame) -> bool:
    """Return whether any of `drawn_rows` has a sample in both of its arms."""
    samples = entry.get("samples")
    if samples is None:
        return False
    return bool(samples[samples["row"].isin(drawn_rows.index)].duplicated(["row", "sample"]).any())


def _format_caption(
    entry: Mapping[str, Any],
    drawn_rows: pd.DataFrame,
    omitted_names: list[str],
    heatmap_key: str = "",
) -> str:
    params = entry["params"]
    space = _format_space(entry["ratios"]["space"].iloc[0], drawn_rows)
    sentences = [f"Spread in {space}. Depth correction: {params['depth_correction']}."]
    if params["trend_key"]:
        sentences.append(format_trend_key(entry))
    elif heatmap_key:
        sentences.append(heatmap_key)
    else:
        sentences.append(
            "Lines are 95% intervals, and a filled circle has an adjusted p below 0.05."
        )
        if params["sample_key"]:
            sentences.append("Small points are samples, and the reference's are hollow.")
        if has_paired_samples(entry, drawn_rows):
            sentences.append("Thin lines join the two points of one sample.")
    if set(drawn_rows.get("limiting_factor", ())) - {NO_LIMITING_FACTOR}:
        sentences.append(
            f"† {'marks' if heatmap_key else 'names'} a confounder that moves the ratio when "
            "it is balanced; the test covers both estimates."
        )
    if params["batch_key"]:
        sentences.append(f"Measured within each {params['batch_key']}.")
    if params["sample_key"]:
        sentences.append(f"Replicates: {params['sample_key']}.")
    else:
        sentences.append("It is about these cells only, not other donors.")
    if len(params["covariates"]):
        sentences.append(f"Adjusted for {', '.join(params['covariates'])}.")
    if omitted_names:
        sentences.append(f"There is no ratio for {format_list(omitted_names)}; the table says why.")
    sentences += format_rare_state_sentences(drawn_rows)
    if entry["warning"]:
        sentences.append(entry["warning"])
    return " ".join(sentences)
