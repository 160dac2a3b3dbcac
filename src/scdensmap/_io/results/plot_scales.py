"""The plot scales of an embedding. They are stored with it, so that a subset can reuse them."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

DENSITY_QUANTILES = np.linspace(0, 1, 9)
_DENSITY_SUBSAMPLE_SIZE = 100_000
_MAX_TAIL_CELL_COUNT = 50
_TRIM_MARGIN_FRACTION = 0.15
# Trimming applies only if it shrinks the longest axis range by at least this factor.
_MIN_TRIM_RATIO = 1.3
_MIN_CLUSTER_SIZE = 4
_MIN_COLOR_RANGE = 1e-3


class PlotScales(NamedTuple):
    """Statistics that set a plot's limits, marker size and shading. The fields are stored keys."""

    n_cells: int
    bounds: np.ndarray
    """The minimum and maximum of each dimension, excluding distant isolated cells."""
    densities: np.ndarray
    """Quantiles over cells of the cell count per unit area, in the first two dimensions."""

    @classmethod
    def from_positions(cls, positions: np.ndarray) -> PlotScales:
        """Compute the scales of `positions`, which must be finite."""
        columns = np.ascontiguousarray(positions.T)
        full_bounds = compute_bounds(columns)
        trimmed_bounds = _compute_trimmed_bounds(columns)
        full_extent = np.ptp(full_bounds, axis=0).max()
        trimmed_extent = np.ptp(trimmed_bounds, axis=0).max()
        bounds = full_bounds if full_extent < _MIN_TRIM_RATIO * trimmed_extent else trimmed_bounds
        return cls(len(positions), bounds, compute_density_quantiles(columns[:2], bounds[:, :2]))


def compute_color_scale(values: np.ndarray) -> list[float]:
    """Return the lower color limit, the median and the upper limit, robust to extreme `values`."""
    finite_values = values[np.isfinite(values)]
    scale = np.quantile(finite_values, [0.02, 0.5, 0.98]) if len(finite_values) else np.zeros(3)
    if scale[2] - scale[0] > _MIN_COLOR_RANGE:
        return scale.tolist()
    return (scale + np.array([-0.1, 0, 0.1])).tolist()


def compute_bounds(columns: np.ndarray) -> np.ndarray:
    """Return the minima and maxima of `columns`, which has shape (dimensions, cells)."""
    return np.array([columns.min(axis=1), columns.max(axis=1)], np.float64)


def compute_density_quantiles(columns: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """Return `DENSITY_QUANTILES` of the cells' densities, from a histogram with square bins."""
    stride = 1 + columns.shape[1] // _DENSITY_SUBSAMPLE_SIZE
    subsample = columns[:, ::stride]
    n_bins = int(np.clip(np.sqrt(subsample.shape[1]), 32, 128))
    bin_width = np.ptp(bounds, axis=0).max() / n_bins or 1
    bin_coordinates = (np.floor(subsample / bin_width) % n_bins).astype(int)
    bin_indices = bin_coordinates[0] * n_bins + bin_coordinates[-1]
    bin_counts = np.bincount(bin_indices)
    return np.quantile(bin_counts[bin_indices], DENSITY_QUANTILES) * stride / bin_width**2


def _compute_trimmed_bounds(columns: np.ndarray) -> np.ndarray:
    """Return bounds without distant isolated cells. A distant cluster may be a cell type."""
    tail_count = min(columns.shape[1] // 150, _MAX_TAIL_CELL_COUNT)
    partitioned = np.partition(columns, [tail_count, -tail_count - 1], axis=1)
    low = partitioned[:, [tail_count]]
    high = partitioned[:, [-tail_count - 1]]
    margin = _TRIM_MARGIN_FRACTION * (high - low).max()
    is_included = ((columns >= low - margin) & (columns <= high + margin)).all(axis=0)
    distant_indices = np.flatnonzero(~is_included)
    if not len(distant_indices):
        return compute_bounds(columns)

    positions = columns[:, distant_indices].T
    distances_to_box = np.linalg.norm(positions - positions.clip(low.T, high.T), axis=1)
    neighbor_distances, _ = KDTree(positions).query(positions, _MIN_CLUSTER_SIZE)
    is_included[distant_indices] = neighbor_distances[:, -1] < distances_to_box
    return compute_bounds(columns[:, is_included])
