"""The positions that a scatter plot shows, and its axis limits."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes

from ..._io.matrices import load_array
from ..._io.results.embeddings import matches_stored_embedding, read_plot_scales
from ..._io.results.keys import EmbeddingKeys, find_result_keys
from ..._io.results.plot_scales import PlotScales
from ..._io.results.radii import RadiusRecord, read_radius_record
from .. import common
from .scales import expand_bounds

_LIMIT_PADDING_FACTOR = 1.06
# Distant cells are clipped to this fraction of the axis range, so that their markers are visible.
_CLIP_FRACTION = 0.98
# The vertical jitter of a 1-D embedding, as a fraction of its range.
_JITTER_FRACTION = 0.25


class PlotEmbedding(NamedTuple):
    """An embedding that is ready to plot. Its `positions` may contain NaN."""

    adata: AnnData
    keys: EmbeddingKeys
    positions: np.ndarray
    axis_labels: list[str]
    scales: PlotScales
    rescale: bool
    matches_fingerprint: bool | None
    """Whether `positions` match the stored fingerprint, or None if there is no fingerprint."""

    @property
    def radius_record(self) -> RadiusRecord:
        """What the embedding's original radii measure."""
        return read_radius_record(self.adata, self.keys)

    def compute_limits(self, dimensions: list[int]) -> np.ndarray:
        """Return the lower and upper axis limits, which form a square in 2-D and a box in 3-D."""
        low, high = self.scales.bounds[:, dimensions]
        max_extent = (high - low).max() or 1
        min_extent = max_extent if len(dimensions) == 2 else max_extent / 2
        extents = np.maximum(high - low, min_extent)
        return (low + high) / 2 + _LIMIT_PADDING_FACTOR * np.array([-extents, extents]) / 2


def read_plot_embedding(
    adata: AnnData, keys: EmbeddingKeys, *, trim: bool = True, rescale: bool = False
) -> PlotEmbedding:
    """Return a stored embedding. A subset has the full embedding's scales, unless `rescale`."""
    positions = np.asarray(load_array(adata.obsm[keys.obsm]))
    is_numeric_matrix = positions.dtype.kind in "iuf" and positions.ndim == 2 and positions.size
    is_finite = np.isfinite(positions.sum(axis=1)) if is_numeric_matrix else np.zeros(0, bool)
    if not is_finite.any():
        raise ValueError(
            f"`obsm[{keys.obsm!r}]` has no cell with finite numeric coordinates. Compute the "
            "embedding again, or pass another `basis`."
        )
    n_dimensions = positions.shape[1]
    result_keys = find_result_keys(adata, keys) or keys
    matches_fingerprint = matches_stored_embedding(adata, result_keys, positions)
    method = adata.uns[result_keys.name].get("method", "") if matches_fingerprint else ""
    method_name = common.format_method_name(keys.name, method)
    axis_labels = [f"{method_name} {index + 1}" for index in range(n_dimensions)]

    if n_dimensions == 1:  # Without jitter, the markers would hide each other.
        extent = np.ptp(positions[is_finite])
        jitter = _JITTER_FRACTION * extent * np.random.default_rng(0).random(len(positions))
        positions = np.column_stack([positions, jitter])
        axis_labels.append("Random offset")
    if matches_fingerprint and not rescale and n_dimensions > 1:
        scales = read_plot_scales(adata, result_keys)
    else:
        scales = PlotScales.from_positions(positions[is_finite])
    if not trim:
        scales = expand_bounds(scales, positions[is_finite])
    return PlotEmbedding(
        adata, result_keys, positions, axis_labels, scales, rescale, matches_fingerprint
    )


def resolve_views(options: dict[str, Any], n_dimensions: int) -> list[list[int]]:
    """Return the dimension indices of each view, from Scanpy's `components` or `dimensions`."""
    n_axes = 3 if options.get("projection") == "3d" else 2
    components = options.get("components")
    dimensions = options.get("dimensions")
    views: Sequence[Any]
    if isinstance(components, str) and components == "all":
        views = list(combinations(range(n_dimensions), n_axes))
    elif components is not None:  # Strings such as "1,2", which count from 1.
        views = [np.array(text.split(","), int) - 1 for text in np.atleast_1d(components).tolist()]
    elif dimensions is not None:
        views = np.atleast_2d(dimensions).tolist()
    else:
        views = [range(n_axes)]
    valid_indices = set(range(n_dimensions))
    if not views or not all(len(view) == n_axes and set(view) <= valid_indices for view in views):
        raise ValueError(
            f"This plot needs {n_axes} of the embedding's {n_dimensions} dimensions. Check "
            "`components`, `dimensions` and `projection`, or embed with a larger `n_components`."
        )
    return [[int(index) for index in view] for view in views]


def clip_positions(positions: np.ndarray, limits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return `positions` clipped to just inside `limits`, and a mask of the clipped cells."""
    center = limits.mean(axis=0)
    lows, highs = center + _CLIP_FRACTION * (limits - center)
    is_clipped = np.zeros(len(positions), bool)
    for column, low, high in zip(positions.T, lows, highs, strict=True):
        is_clipped |= (column < low) | (column > high)
    if is_clipped.any():
        return positions.clip(lows, highs), is_clipped
    return positions, is_clipped


def format_axes(ax: Any, limits: np.ndarray, axis_labels: list[str], n_clipped: int) -> None:
    """Set the limits, the labels and an equal aspect, and annotate the number of clipped cells."""
    for axis_name, (low, high), label in zip("xyz", limits.T, axis_labels, strict=False):
        getattr(ax, f"set_{axis_name}lim")(low, high)
        getattr(ax, f"set_{axis_name}label")(label, parse_math=False)
    if ax.name == "3d":
        # Zooming out leaves space for the z label.
        ax.set_box_aspect(np.ptp(limits, axis=0), zoom=0.9)
    else:
        ax.set_aspect("equal")
    if n_clipped:
        note = f"{n_clipped} far {'cell' if n_clipped == 1 else 'cells'} drawn at the edge"
        # `Axes.text` takes 2-D coordinates, even for 3-D axes.
        Axes.text(ax, 0.97, 0.03, note, ha="right", size="x-small", transform=ax.transAxes)
