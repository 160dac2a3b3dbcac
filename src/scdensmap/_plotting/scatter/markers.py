"""Drawing the cells of one panel, with density shading or as Scanpy's individual markers."""

from __future__ import annotations

import warnings
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.collections import Collection

from ..._io.labels import align_to_names
from ..._io.matrices import load_array
from .. import common
from .coloring import Coloring
from .coordinates import PlotEmbedding
from .facets import Facet
from .shading import ShadedScatter
from .significance import get_muted_color

# Options of `sc.pl.embedding` that `ShadedScatter` cannot render.
_INDIVIDUAL_MARKER_OPTIONS = {
    "add_outline",
    "alpha",
    "arrows",
    "ec",
    "edgecolor",
    "edgecolors",
    "edges",
    "linewidth",
    "linewidths",
    "lw",
    "marker",
    "scale_factor",
    "sort_order",
}
_MAX_VECTOR_CELL_COUNT = 20_000
_MIN_MARKER_DIAMETER = 1.1
_MAX_MARKER_DIAMETER = 4.5
_DIAMETER_TO_SPACING_RATIO = 0.6


def compute_marker_diameter(ax: Axes, n_cells: float) -> float:
    """Return a diameter in points, proportional to the spacing of `n_cells` on a uniform grid."""
    spacing = common.get_size_in_points(ax).min() / np.sqrt(n_cells)
    diameter = _DIAMETER_TO_SPACING_RATIO * spacing
    return float(np.clip(diameter, _MIN_MARKER_DIAMETER, _MAX_MARKER_DIAMETER))


def draw_cells(
    ax: Axes,
    embedding: PlotEmbedding,
    positions: np.ndarray,
    coloring: Coloring,
    facet: Facet,
    densities: np.ndarray,
    options: dict[str, Any],
) -> Collection:
    """Draw the cells of `facet`. `options` are for `sc.pl.embedding`, and must include `size`."""
    rows = np.arange(len(positions))[facet.rows]
    background_values = np.full(facet.n_background, np.nan)
    values = np.concatenate([background_values, coloring.values[rows[facet.n_background :]]])
    weights = coloring.weights[rows] * np.isfinite(values)
    is_categorical = coloring.legend_labels is not None
    scanpy_options = options | coloring.colormap_options
    priorities = None
    if coloring.test is not None:
        scanpy_options["cmap"] = scanpy_options["cmap"].with_extremes(under=get_muted_color(ax))
        # Significant cells are on top, in random order, so that neither direction is favored.
        ranks = 1 + coloring.test.is_significant[rows] + np.random.default_rng(0).random(len(rows))
        priorities = weights * ranks
    elif is_categorical:
        priorities = _generate_priorities(weights)

    if _needs_individual_markers(ax, options):
        if priorities is None:
            priorities = values if options.get("sort_order") else _generate_priorities(weights)
        order = np.argsort(np.where(weights > 0, priorities, -np.inf), kind="stable")
        return _draw_with_scanpy(
            ax, embedding, positions, rows[order], values[order], scanpy_options
        )

    # Scanpy is slow for many cells, so it draws only one, to set up the axes and the colormap.
    template = _draw_with_scanpy(ax, embedding, positions, rows[:1], values[:1], scanpy_options)
    template.remove()
    return ShadedScatter(
        ax,
        positions[facet.rows],
        values,
        diameter=np.sqrt(options["size"]) / 2,  # Scanpy's "." marker has half its nominal width.
        densities=densities if coloring.is_shaded else None,
        weights=weights,
        priorities=priorities,
        cmap=template.cmap,
        norm=template.norm,
        zorder=template.zorder,
    )


def _needs_individual_markers(ax: Axes, options: dict[str, Any]) -> bool:
    has_marker_option = any(
        options.get(name, False) is not False for name in _INDIVIDUAL_MARKER_OPTIONS
    )
    return has_marker_option or ax.name == "3d" or np.ndim(options["size"]) > 0


def _generate_priorities(weights: np.ndarray) -> np.ndarray:
    """Return random priorities. The probability of being on top is proportional to `weights`."""
    return weights / np.random.default_rng(0).exponential(size=len(weights))


def _draw_with_scanpy(
    ax: Axes,
    embedding: PlotEmbedding,
    positions: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    options: dict[str, Any],
) -> Collection:
    """Draw `rows` of `positions` in that order, colored by `values`, and return the markers."""
    scanpy_input = _build_scanpy_input(embedding, positions, rows, values, options)
    scanpy_options = options | {"sort_order": False, "colorbar_loc": None}
    for name, value in options.items():
        values = value
        if isinstance(value, pd.Series):
            values = align_to_names(value, embedding.adata.obs_names, f"`{name}`")
        if hasattr(values, "__len__") and np.shape(values) == (len(positions),):
            scanpy_options[name] = np.asarray(values)[rows]

    old_collections = set(ax.collections)
    sc.pl.legacy.embedding(scanpy_input, "map", color="value", ax=ax, show=False, **scanpy_options)
    new_collections = [
        collection for collection in ax.collections if collection not in old_collections
    ]
    markers = next(
        collection for collection in reversed(new_collections) if collection.get_array() is not None
    )
    if ax.name == "3d":  # Scanpy ignores `size` in 3-D.
        plt.setp(markers, sizes=np.atleast_1d(scanpy_options["size"]))
    if len(rows) > _MAX_VECTOR_CELL_COUNT:
        # In 3-D, matplotlib warns that it ignores rasterization, but applies it.
        with warnings.catch_warnings(action="ignore"):
            plt.setp(new_collections, rasterized=True)
    return markers


def _build_scanpy_input(
    embedding: PlotEmbedding,
    positions: np.ndarray,
    rows: np.ndarray,
    values: np.ndarray,
    options: dict[str, Any],
) -> AnnData:
    """Return a minimal AnnData of `rows`, so that Scanpy does not modify the user's object."""
    adata = embedding.adata
    scanpy_input: Any = AnnData(obs=pd.DataFrame({"value": values}, rows.astype(str)))
    scanpy_input.obsm["map"] = positions[rows]
    if options.get("arrows"):
        for prefix in "velocity", "Delta":
            for basis in embedding.keys.name, embedding.keys.obsm:
                arrows_key = f"{prefix}_{basis}"
                if arrows_key in adata.obsm:
                    scanpy_input.obsm[f"{prefix}_map"] = np.asarray(adata.obsm[arrows_key])[rows]
    neighbors_key = options.get("neighbors_key", "neighbors")
    if options.get("edges") and neighbors_key in adata.uns:
        scanpy_input.uns[neighbors_key] = adata.uns[neighbors_key]
        for graph_key, graph in adata.obsp.items():
            scanpy_input.obsp[graph_key] = load_array(graph)[rows][:, rows]
    return scanpy_input
