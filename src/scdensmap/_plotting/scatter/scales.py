"""Adjustments of stored plot scales to the cells that a figure shows."""

from __future__ import annotations

import numpy as np

from ..._io.results.plot_scales import (
    DENSITY_QUANTILES,
    PlotScales,
    compute_bounds,
    compute_density_quantiles,
)

# On a biological map, the steps of shading span at least this factor on each side of the median.
_MIN_DENSITY_FOLD_RANGE = 16


def expand_bounds(scales: PlotScales, positions: np.ndarray) -> PlotScales:
    """Return `scales` with bounds that contain all `positions`."""
    columns = np.ascontiguousarray(np.vstack([scales.bounds, positions]).T)
    return scales._replace(bounds=compute_bounds(columns))


def scale_cell_count(scales: PlotScales, factor: float) -> PlotScales:
    """Return the scales for `factor` times as many cells from the same distribution."""
    return scales._replace(
        n_cells=round(scales.n_cells * factor), densities=scales.densities * factor
    )


def pool_facet_densities(scales: PlotScales, positions_by_facet: list[np.ndarray]) -> PlotScales:
    """Return `scales` with densities that are measured within each facet and then pooled."""
    facet_densities = []
    for positions in positions_by_facet:
        finite_positions = positions[np.isfinite(positions.sum(axis=1))]
        if len(finite_positions):
            columns = finite_positions.T[:2]
            facet_densities.append(compute_density_quantiles(columns, scales.bounds[:, :2]))
    densities = np.quantile(facet_densities or scales.densities, DENSITY_QUANTILES)
    return scales._replace(densities=densities)


def widen_density_range(scales: PlotScales) -> PlotScales:
    """Return `scales` with densities that are at least `_MIN_DENSITY_FOLD_RANGE` from the median.

    The quantiles of a nearly uniform density would shade its sampling noise as spots and rims.
    """
    median = np.median(scales.densities)
    geometric_steps = median * _MIN_DENSITY_FOLD_RANGE ** (2 * DENSITY_QUANTILES - 1)
    densities = np.where(
        DENSITY_QUANTILES < 0.5,
        np.minimum(scales.densities, geometric_steps),
        np.maximum(scales.densities, geometric_steps),
    )
    return scales._replace(densities=densities)
