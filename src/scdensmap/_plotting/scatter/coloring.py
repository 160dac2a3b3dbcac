"""The mapping from the cells' values to colors."""

from __future__ import annotations

from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Literal

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from matplotlib.colors import LinearSegmentedColormap, ListedColormap
from pandas.api.types import is_bool_dtype, is_list_like, is_numeric_dtype

from ..._io.accessors import CellVector
from ..._io.labels import format_level, read_mask, to_categorical
from ..._io.results.embeddings import read_color_scale
from ..._io.results.keys import is_scdensmap_result
from ..._io.results.local_variability import warn_if_outdated_local_variability
from ..._io.results.plot_scales import compute_color_scale
from .. import common
from ..palette import SIGNIFICANT_RATIO_COLORMAP, resolve_label_colors
from . import significance
from .color_values import read_color_values
from .coordinates import PlotEmbedding

# Every color contrasts with both white and black, and the two ends are color-blind safe.
_DEFAULT_COLORMAP = LinearSegmentedColormap.from_list(
    "scdensmap", ["#1d47b8", "#6436b0", "#ab3092", "#e0505a", "#f28410"]
)
# A rarer label is weighted as if it had this fraction of the cells.
_MIN_LABEL_FRACTION = 0.15


@dataclass(frozen=True)
class Coloring:
    """The values that color the cells, with their colormap and their legend or color bar text."""

    title: str
    values: np.ndarray
    """A number or a category code for each cell, or NaN for a cell that is drawn in gray."""
    colormap_options: dict[str, Any]
    """The colormap and its limits, as options of `sc.pl.embedding`."""
    legend_labels: dict[int, str] | None = None
    """The label of each category code that is shown, or None for continuous values."""
    colorbar_label: str = ""
    fold_origin: float | None = None
    """For radii, the value that the color bar labels as 1×."""
    is_shaded: bool = True
    """False for a user's colormap, in which a lighter color may denote another value."""
    quantity: Literal["graph_radius", "local_variability", "reference_variability"] | None = None
    """What the values measure, if the caption has to qualify it."""
    test: significance.RatioTest | None = None
    """For ratios with a test. `values` are then those of `significance.encode_log_ratios`."""

    @cached_property
    def weights(self) -> np.ndarray:
        """Each cell's weight where markers overlap, which keeps rare values visible."""
        if self.test is not None:
            return self.test.has_value.astype(float)
        if self.legend_labels is None:
            return _compute_continuous_weights(self.values)
        return _compute_categorical_weights(self.values)


def _compute_categorical_weights(values: np.ndarray) -> np.ndarray:
    """Return weights that raise each label to at least `_MIN_LABEL_FRACTION` of the cells."""
    is_finite = np.isfinite(values)
    codes = np.where(is_finite, values, 0).astype(int)
    label_counts = np.maximum(np.bincount(codes, is_finite), 1)
    label_weights = np.maximum(_MIN_LABEL_FRACTION * is_finite.sum() / label_counts, 1)
    return is_finite * label_weights[codes]


def _compute_continuous_weights(values: np.ndarray) -> np.ndarray:
    """Return weights that favor cells above the minimum if they are rare, as for a marker gene."""
    is_finite = np.isfinite(values)
    is_above_minimum = is_finite & (values > values.min(where=is_finite, initial=np.inf))
    n_above_minimum = is_above_minimum.sum()
    odds = (is_finite.sum() - n_above_minimum) / max(n_above_minimum, 1)
    # Without the square root, isolated noise counts would dominate their pixels.
    return np.where(is_above_minimum, np.sqrt(max(odds, 1)), is_finite)


def build_coloring(
    embedding: PlotEmbedding, color: str | CellVector | None, options: dict[str, Any]
) -> Coloring:
    """Return the coloring by an `obs` column or a gene. If `color` is None, all cells are gray."""
    adata = embedding.adata
    mask = read_mask(adata, options.get("mask_obs"))
    if color is None:
        return Coloring("", np.full(adata.n_obs, np.nan), {"vmin": 0, "vmax": 1})
    if isinstance(color, CellVector):
        column = color.values
        color = color.title
    else:
        column = read_color_values(adata, color, embedding.keys, options)
    if is_bool_dtype(column) or not is_numeric_dtype(column):
        return _build_categorical_coloring(adata, color, column, mask, options)
    return _build_continuous_coloring(embedding, color, column, mask, options)


def _build_categorical_coloring(
    adata: AnnData, color: str, column: pd.Series, mask: np.ndarray, options: dict[str, Any]
) -> Coloring:
    labels = to_categorical(column)
    colors = resolve_label_colors(adata, color, labels, options.get("palette"))
    legend_labels = {code: format_level(level) for code, level in enumerate(labels.categories)}
    groups = options.get("groups")
    if groups is not None:
        requested = {
            format_level(group) for group in (groups if is_list_like(groups) else [groups])
        }
        legend_labels = {code: label for code, label in legend_labels.items() if label in requested}
    # The extra last element is False, and is selected by the code -1 of a missing label.
    is_code_shown = np.isin(np.arange(len(colors) + 1), list(legend_labels))
    values = np.where(is_code_shown[labels.codes] & mask, labels.codes, np.nan)
    colormap_options = {"cmap": ListedColormap(colors), "vmin": -0.5, "vmax": len(colors) - 0.5}
    return Coloring(color, values, colormap_options, legend_labels)


def _build_continuous_coloring(
    embedding: PlotEmbedding,
    color: str,
    column: pd.Series,
    mask: np.ndarray,
    options: dict[str, Any],
) -> Coloring:
    adata, keys = embedding.adata, embedding.keys
    values = column.to_numpy(float, na_value=np.nan)
    record = embedding.radius_record
    if color == keys.original_radius:
        scale = read_color_scale(adata, keys.name, values, rescale=embedding.rescale)
        if not record.is_biological:
            return _build_radius_coloring(values, scale, mask, options)
        coloring = _build_variability_coloring(
            np.exp(values / 2), np.exp(np.divide(scale, 2)).tolist(), mask, options
        )
        if record.is_projected:
            title = f"{coloring.title} of the reference"
            return replace(coloring, title=title, quantity="reference_variability")
        return coloring
    if color == keys.graph_radius and record.is_biological:
        return _build_radius_coloring(values, compute_color_scale(values), mask, options)
    if significance.is_ratio_column(adata, color):
        return _build_ratio_coloring(adata, color, np.where(mask, values, np.nan), options)
    if color == "local_variability" or is_scdensmap_result(adata, color, "local_variability"):
        warn_if_outdated_local_variability(adata, color)
        scale = read_color_scale(adata, color, values, rescale=embedding.rescale)
        return _build_variability_coloring(values, scale, mask, options)
    finite_values = values[np.isfinite(values)]
    limits = (finite_values.min(), finite_values.max()) if len(finite_values) else (0, 1)
    return _build_numeric_coloring(color, values, limits, mask, options)


def _build_radius_coloring(
    radii: np.ndarray, scale: list[float], mask: np.ndarray, options: dict[str, Any]
) -> Coloring:
    """Return the coloring by the graph's `radii`. `scale` is (low, median, high)."""
    low, median, high = scale
    return replace(
        _build_numeric_coloring(common.LOCAL_RADIUS_TITLE, radii, (low, high), mask, options),
        colorbar_label="Distance to neighbors,\nrelative to the median cell",
        fold_origin=median,
        quantity="graph_radius",
    )


def _build_variability_coloring(
    spreads: np.ndarray, scale: list[float], mask: np.ndarray, options: dict[str, Any]
) -> Coloring:
    """Return the coloring by local variability. `scale` is (low, median, high), as spreads."""
    low, median, high = scale
    limits = (
        min(low, median / common.MIN_FOLD_RANGE),
        max(high, median * common.MIN_FOLD_RANGE),
    )
    return replace(
        _build_numeric_coloring(common.LOCAL_VARIABILITY_TITLE, spreads, limits, mask, options),
        colorbar_label="SD of log expression among similar\ncells, without technical noise",
        quantity="local_variability",
    )


def _build_ratio_coloring(
    adata: AnnData, color: str, ratios: np.ndarray, options: dict[str, Any]
) -> Coloring:
    """Return the coloring by the `ratios` of local variability between two conditions."""
    if options.get("norm") is not None:
        raise ValueError(
            f"`obs[{color!r}]` is drawn on a log scale, so `norm` cannot be used. Pass ratios as "
            "`vmin` and `vmax`."
        )
    test = significance.read_ratio_test(adata, color, ratios)
    norm = significance.build_ratio_norm(ratios, test, _resolve_user_limits(ratios, options))
    cmap = options.get("cmap") or options.get("color_map") or SIGNIFICANT_RATIO_COLORMAP
    title = f"{common.LOCAL_VARIABILITY_TITLE} ratio"
    label = "Relative to the reference condition"
    if test.condition:
        title = f"{common.LOCAL_VARIABILITY_TITLE}:\n{test.condition} against {test.reference}"
        label = f"{test.condition} relative to {test.reference}"
    return Coloring(
        title,
        significance.encode_log_ratios(ratios, test, norm),
        {"cmap": plt.get_cmap(cmap), "norm": norm},
        colorbar_label=label,
        is_shaded=False,
        test=test,
    )


def _build_numeric_coloring(
    title: str,
    values: np.ndarray,
    default_limits: tuple[float, float],
    mask: np.ndarray,
    options: dict[str, Any],
) -> Coloring:
    masked_values = np.where(mask, values, np.nan)
    colormap_options = _resolve_colormap_options(masked_values, *default_limits, options)
    is_shaded = colormap_options["cmap"] is _DEFAULT_COLORMAP
    return Coloring(title, masked_values, colormap_options, is_shaded=is_shaded)


def _resolve_user_limits(values: np.ndarray, options: dict[str, Any]) -> dict[str, float]:
    """Return those of `vmin`, `vmax` and `vcenter` that `options` has, as numbers."""
    limits = {}
    for name in "vmin", "vmax", "vcenter":
        match options.get(name):
            case str(percentile) if percentile.startswith("p"):
                limits[name] = float(np.nanpercentile(values, float(percentile[1:])))
            case function if callable(function):
                limits[name] = function(values)
            case number if number is not None:
                limits[name] = float(number)
    return limits


def _resolve_colormap_options(
    values: np.ndarray, default_vmin: float, default_vmax: float, options: dict[str, Any]
) -> dict[str, Any]:
    """Return the colormap with numeric limits, so that all facets have the same limits."""
    has_default_rc = plt.rcParams["image.cmap"] == plt.rcParamsDefault["image.cmap"]
    default_cmap = _DEFAULT_COLORMAP if has_default_rc else None
    cmap = options.get("cmap") or options.get("color_map") or default_cmap
    if options.get("norm") is not None:
        norm = copy(options["norm"])
        norm.autoscale_None(np.ma.masked_invalid(values))
        return {"cmap": cmap, "norm": norm}

    resolved: dict[str, Any] = {"cmap": cmap, "vmin": default_vmin, "vmax": default_vmax}
    resolved |= _resolve_user_limits(values, options)
    if (
        resolved["vmin"] == resolved["vmax"]
    ):  # For example, a percentile of a rarely expressed gene.
        resolved["vmax"] = default_vmax if default_vmax > resolved["vmin"] else resolved["vmin"] + 1
    return resolved
