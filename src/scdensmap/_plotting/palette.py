"""The colors of ratios, and those of labels, which Scanpy's plots share through `uns`."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib.colors import LinearSegmentedColormap, is_color_like
from matplotlib.figure import Figure
from pandas.api.types import infer_dtype

from .._io.labels import format_level, to_categorical

# Blue against orange is color-blind safe.
_DECREASE_COLORS = ["#0a3b8c", "#2678c9", "#74c0f2"]
_INCREASE_COLORS = ["#fdb35c", "#e8601c", "#9c1409"]
RATIO_COLORMAP = LinearSegmentedColormap.from_list(
    "scdensmap_ratio", [*_DECREASE_COLORS, "#f2f2f2", *_INCREASE_COLORS]
)
SIGNIFICANT_RATIO_COLORMAP = LinearSegmentedColormap.from_list(
    "scdensmap_ratio",
    list(zip([0, 0.25, 0.5, 0.5, 0.75, 1], _DECREASE_COLORS + _INCREASE_COLORS, strict=True)),
)
"""`RATIO_COLORMAP` without its neutral center, for plots in which gray means not significant."""


def resolve_label_colors(
    adata: AnnData, key: str, labels: pd.Categorical, palette: object = None
) -> list[str]:
    """Return a color for each category: from `palette`, from `uns`, or Scanpy's default."""
    n_levels = len(labels.categories)
    stored_colors = _read_stored_colors(adata, key, n_levels)
    is_complete = len(stored_colors) == n_levels and all(map(is_color_like, stored_colors))
    if palette is None and is_complete:
        return stored_colors or ["none"]  # A colormap needs a color even without categories.
    if isinstance(palette, Mapping):
        palette = _select_palette_colors(palette, labels, key)
    return _generate_scanpy_colors(n_levels, stored_colors, palette)


def store_label_colors(adata: AnnData, key: str, colors: list[str]) -> None:
    """Write `colors` to `uns` as Scanpy does, so that later plots and subsets use them."""
    if adata.is_view or key not in adata.obs:
        return
    column = adata.obs[key]
    inferred_type = infer_dtype(column)
    if inferred_type not in {"string", "categorical", "boolean"}:
        return
    if inferred_type == "string":
        # AnnData subsets the stored colors only if the column is categorical.
        adata.obs[key] = to_categorical(column)
    if _read_stored_colors(adata, key, len(colors)) != colors:
        adata.uns[f"{key}_colors"] = colors


def _read_stored_colors(adata: AnnData, key: str, n_levels: int) -> list[str]:
    return list(adata.uns.get(f"{key}_colors", []))[:n_levels]


def _select_palette_colors(palette: Mapping, labels: pd.Categorical, key: str) -> list[str]:
    """Return the colors of `palette` in the order of the categories."""
    color_by_name = {format_level(label): color for label, color in palette.items()}
    names = [format_level(level) for level in labels.categories]
    if missing := [name for name in names if name not in color_by_name]:
        raise ValueError(f"`palette` has no color for {missing} of `obs[{key!r}]`. Add them.")
    return [color_by_name[name] for name in names]


def _generate_scanpy_colors(n_levels: int, stored_colors: list[str], palette: object) -> list[str]:
    """Return the colors that Scanpy assigns, by plotting one dummy cell per category off screen."""
    obs = pd.DataFrame({"label": pd.Categorical(np.arange(n_levels))}).rename(index=str)
    dummy_adata = AnnData(obs=obs, uns={"label_colors": stored_colors} if stored_colors else {})
    dummy_adata.obsm["origin"] = np.zeros((n_levels, 2))
    sc.pl.legacy.embedding(
        dummy_adata,
        "origin",
        color="label",
        palette=palette,
        legend_loc=None,
        ax=Figure().add_subplot(),
        show=False,
    )
    return list(dummy_adata.uns["label_colors"])
