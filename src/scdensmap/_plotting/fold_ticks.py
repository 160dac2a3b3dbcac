"""Ticks that label an axis of logarithms as fold changes, such as "0.5×" and "2×"."""

from __future__ import annotations

from functools import partial
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.ticker import FuncFormatter, Locator, NullLocator

# Candidate sets of round fold changes, from fine to coarse.
_TICK_SETS = [
    *(step * np.arange(1, 4 / step) for step in (0.005, 0.01, 0.02, 0.05, 0.1, 0.2)),
    np.array([0.1, 0.14, 0.2, 0.3, 0.5, 0.7, 1, 1.4, 2, 3, 5, 7, 10]),
    np.array([0.05, 0.1, 0.25, 0.5, 1, 2, 4, 10, 20]),
    np.array([0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100]),
    *(base ** np.arange(-12.0, 13) for base in (10, 1000)),
]
_MAX_TICK_INTERVALS = 5.5


def set_fold_ticks(axis: Axis, origin: float = 0, power: float = 2) -> None:
    """Label an axis whose values are `power` * log(fold change) + `origin`.

    The default `power` is for radii, which are logs of squared distances.
    """
    axis.set_major_locator(_FoldLocator(origin, power))
    axis.set_minor_locator(NullLocator())
    axis.set_major_formatter(FuncFormatter(partial(_format_fold_change, origin, power)))


class _FoldLocator(Locator):
    """Locator that uses the finest tick set whose labels do not overlap."""

    def __init__(self, origin: float, power: float) -> None:
        self.origin = origin
        self.power = power

    def __call__(self) -> Any:
        assert self.axis is not None
        low, high = (np.sort(self.axis.get_view_interval()) - self.origin) / self.power
        min_spacing = (high - low) / _MAX_TICK_INTERVALS
        for fold_changes in _TICK_SETS:
            log_folds = np.log(fold_changes)
            ticks = log_folds[(log_folds >= low) & (log_folds <= high)]
            covers_lower_limit = fold_changes[0] < np.exp(low)
            if covers_lower_limit and len(ticks) > 1 and np.diff(ticks).min() > min_spacing:
                return self.origin + self.power * ticks
        return np.array([self.origin])


def _format_fold_change(origin: float, power: float, value: float, _tick_index: object) -> str:
    return f"{np.exp((value - origin) / power):.4g}×"
