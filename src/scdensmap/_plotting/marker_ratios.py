"""The panels of `pl.variability_genes` for markers, which are measured without counts."""

from __future__ import annotations

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from . import common
from .common import SIGNIFICANCE_LEVEL
from .fold_ticks import set_fold_ticks

MARKER_CAPTION = (
    "Ratios of each marker's spread, noise included. Lines are 95% intervals, and a "
    "filled circle has an adjusted p below 0.05. A change in the mean can change the noise."
)


def draw_marker_ratios(ax: Axes, markers: pd.DataFrame, ranking_column: str) -> None:
    """Draw the ratio, the interval and the two means of each of `markers`, from bottom to top."""
    markers = markers.dropna(subset="ratio")
    y = np.arange(len(markers))
    is_significant = markers["pval_adj"] < SIGNIFICANCE_LEVEL
    with np.errstate(divide="ignore"):
        log_ratios, low, high = np.log(markers[["ratio", "ci_low", "ci_high"]].to_numpy().T)
    ax.axvline(0, color="black", lw=0.8, zorder=0)
    ax.hlines(y, low, high, color=common.BLUE, lw=2, zorder=1)
    face_colors = np.where(is_significant, common.BLUE, "white")
    ax.scatter(log_ratios, y, s=36, facecolor=face_colors, edgecolor=common.BLUE, lw=1.5)
    labels = markers["gene"]
    if ranking_column == "share":
        labels = labels + [f" ({fraction:+.0%})" for fraction in markers["share"]]
    ax.set_yticks(y, list(labels), size="small", parse_math=False)
    ax.set(xlabel="Ratio of spreads", ylim=(-0.7, max(len(markers), 1) - 0.3))
    set_fold_ticks(ax.xaxis, power=1)
    common.hide_grid_and_spines(ax)

    mean_labels = [
        f"{_format_mean(row.mean_reference)} → {_format_mean(row.mean)}"
        for row in markers.itertuples()
    ]
    mean_axis = ax.secondary_yaxis("right")
    mean_axis.set_ticks(y, mean_labels, size="small")
    mean_axis.set_ylabel("Mean: reference → tested")
    mean_axis.tick_params(length=0)
    mean_axis.spines["right"].set_visible(False)


def _format_mean(mean: float) -> str:
    return f"{mean:z,.{0 if abs(mean) >= 100 else 2}f}".replace("-", "−")
