"""The stored table of group widths in the representation and in an embedding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from ..._backend.cpu import CpuBackend
from .widths import MAX_WIDTH_ERROR, Groups, compute_size_error, compute_width


class LabeledGroups(NamedTuple):
    """The groups of a column of `obs`, with their names."""

    groups: Groups
    names: list[str]

    def detect_components(self, positions: np.ndarray, cpu: CpuBackend) -> LabeledGroups:
        """Return the groups with their components in an embedding."""
        return self._replace(groups=self.groups.detect_components(positions, cpu))

    def compute_size_table(self, positions: np.ndarray) -> pd.DataFrame:
        """Return a table with one row for each measurable group."""
        table = pd.DataFrame(
            {
                "group": self.names[group.code],
                "n_cells": group.n_cells,
                "true_spread": group.original_width,
                "drawn_spread": compute_width(positions[group.cells]),
                "n_islands": 1 if group.components is None else len(np.unique(group.components)),
                "true_spread_in_islands": group.original_component_width,
                "drawn_spread_in_islands": compute_width(positions[group.cells], group.components),
            }
            for group in self.groups.measurable
        )
        ratios = table["drawn_spread_in_islands"] / table["true_spread_in_islands"]
        table.insert(2, "ratio", ratios / ratios.median())
        return table


def select_misscaled_groups(size_table: pd.DataFrame) -> pd.DataFrame:
    """Return the rows whose width error exceeds `MAX_WIDTH_ERROR`, largest error first."""
    # The stored ratios are relative to their median. For an even count, that lies between two
    # groups and halves their difference, so each group is compared with the median of the others.
    ratios = size_table["ratio"]
    lower, upper = (ratios.quantile(0.5, interpolation=side) for side in ("lower", "higher"))
    ratios = ratios / np.where(ratios >= upper, lower, upper)
    errors = np.maximum(ratios, 1 / ratios).sort_values(ascending=False)
    return size_table.loc[errors.index[errors > MAX_WIDTH_ERROR]]


def compute_size_errors(size_table: pd.DataFrame) -> dict[str, float]:
    """Return the size error of entire groups, and the size error within their components."""
    return {
        "size_error": compute_size_error(size_table["true_spread"], size_table["drawn_spread"]),
        "size_error_in_islands": compute_size_error(
            size_table["true_spread_in_islands"], size_table["drawn_spread_in_islands"]
        ),
    }
