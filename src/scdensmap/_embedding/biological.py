"""The target radii and the target widths of a biological map."""

from __future__ import annotations

from dataclasses import replace

import numpy as np
import pandas as pd

from .._neighbors.graph import Graph

MIN_SPREAD = 0.1
"""Cell-free droplets measure up to this spread, so differences below it are not drawn."""


def replace_radii_with_spread(graph: Graph, spread: np.ndarray) -> Graph:
    """Return `graph` with radii of 2 log `spread`, with a lower bound. NaN becomes the median."""
    radii = 2 * np.log(np.maximum(spread, MIN_SPREAD, dtype=np.float64))
    is_finite = np.isfinite(radii)
    radii = np.where(is_finite, radii, np.median(radii[is_finite]))
    return replace(graph, radii=radii, knn_radii=radii.astype(graph.knn_radii.dtype))


def compute_group_dispersions(ratio_table: pd.DataFrame, unit_table: pd.DataFrame) -> pd.Series:
    """Return the dispersion of each group that has a ratio against the rest, by group name."""
    ratios = ratio_table.query("measure == 'dispersion' and 0 < ratio < inf")
    n_groups = len(ratios)
    if not n_groups:
        return pd.Series(dtype=float)
    # A log ratio against the other K - 1 groups is K / (K - 1) times the deviation from the mean.
    deviations = np.log(ratios["ratio"].to_numpy()) * (n_groups - 1) / n_groups
    units = unit_table.query("measure == 'dispersion' and value > 0")
    mean_log_level = np.log(units["value"][units["group"].isin(ratios["group"])]).mean()
    return pd.Series(np.exp(mean_log_level + deviations), ratios["group"])
