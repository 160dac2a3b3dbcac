"""The reference embedding that query cells are projected into."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from .._neighbors.search.duplicates import find_duplicates

MIN_REFERENCE_CELLS = 30


class DistinctCells(NamedTuple):
    """The reference without duplicated points. Neighbor and landmark indices refer to its rows."""

    points: np.ndarray
    positions: np.ndarray
    radii: np.ndarray
    """The original radii, with NaN replaced by the median."""


@dataclass(frozen=True)
class ReferenceEmbedding:
    """The reference's cells, and the parameters with which their radii were computed."""

    points: np.ndarray
    positions: np.ndarray
    radii: np.ndarray
    """The radii of the graph, which calibrate positions, outliers and labels."""
    embedding_radii: np.ndarray
    n_neighbors: int
    a: float
    b: float
    metric: str
    label_codes: dict[str, np.ndarray]
    """The codes of each label column to transfer, with -1 for unlabeled cells."""
    biological_radii: np.ndarray | None = None
    """2 * log(local variability), if the embedding was computed with `radius="biological"`."""

    @cached_property
    def distinct_indices(self) -> np.ndarray:
        """The index of the first occurrence of each distinct point."""
        return find_duplicates(self.points).first_indices

    @property
    def has_enough_cells(self) -> bool:
        """Whether there are `MIN_REFERENCE_CELLS` distinct cells, and any has a finite radius."""
        radii = self.radii[self.distinct_indices]
        return len(radii) >= MIN_REFERENCE_CELLS and bool(np.isfinite(radii).any())

    @cached_property
    def distinct_cells(self) -> DistinctCells:
        """The rows at `distinct_indices`, which are not copied if there are no duplicates."""
        has_duplicates = len(self.distinct_indices) < len(self.points)
        rows = self.distinct_indices if has_duplicates else slice(None)
        radii = self.radii[rows]
        return DistinctCells(
            np.ascontiguousarray(self.points[rows]),
            self.positions[rows],
            np.nan_to_num(radii, nan=np.nanmedian(radii)),
        )
