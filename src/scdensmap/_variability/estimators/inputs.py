"""The data and options that the estimators take."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from typing import Any, Protocol

import numpy as np
from scipy.sparse import csr_array

from ..._backend.cpu import CpuBackend
from ..design import Unit
from .basis import NuisanceBasis, build_nuisance_basis

type ChunkFunction[Result] = Callable[[int, np.ndarray, csr_array, CpuBackend], Result]
"""Takes the index of a chunk, sorted cells that include its own, and their stored rows."""


class CountSource(Protocol):
    """A count matrix that is read in chunks of cells."""

    @property
    def cells_per_read(self) -> int:
        """The number of cells whose rows fit in memory at once."""

    @property
    def uses_tasks(self) -> bool:
        """Whether `map_rows` runs its function as Dask tasks, which can be on other machines."""

    def map_rows[Result](
        self, function: ChunkFunction[Result], chunks: Sequence[np.ndarray], cpu: CpuBackend
    ) -> Iterator[Result]:
        """Yield the result of `function` for each of `chunks`, which are sorted, distinct cells."""

    def cache_rows(
        self, chunks: Sequence[np.ndarray], cpu: CpuBackend
    ) -> AbstractContextManager[CountSource]:
        """Provide an equal source, whose tasks share one read of the cells of these chunks."""

    def read_rows(self, cells: np.ndarray) -> csr_array:
        """Return the stored rows of `cells`, which must be sorted."""

    def decode_rows(self, rows: csr_array) -> csr_array:
        """Return the integer counts that the stored `rows` encode, without explicit zeros."""

    def select_genes(self, counts: csr_array) -> csr_array:
        """Return the genes to measure, from a result of `decode_rows`."""


@dataclass(frozen=True)
class EstimatorInput:
    """The data to measure, which is `points` if given and otherwise `counts`, and the options."""

    counts: CountSource | None
    points: np.ndarray | None
    depths: np.ndarray | None
    """Each cell's depth, NaN if unknown. If None, the row sums of `counts` are used."""
    min_cells: int
    seed: int = 0
    trend_values: np.ndarray | None = None
    gene_sets: dict[str, np.ndarray] = field(default_factory=dict)
    """The gene indices of each set, by name."""
    batch_codes: np.ndarray | None = None
    """Each cell's batch. Differences between the batches of a unit do not count as spread."""
    damage_genes: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The indices of the mitochondrial and nuclear genes, which a damaged cell retains."""
    cells_by_group: dict[str, np.ndarray] = field(default_factory=dict)
    """The cells of the largest groups, tested or not, which define mislabeled cells."""
    other_cells: np.ndarray = field(default_factory=lambda: np.zeros(0, int))
    """The cells of all other groups. Together with `cells_by_group`, they define ambient RNA."""
    use_shared_genes: bool = True
    """Whether a pair of arms is measured on the same genes, or each arm on its own."""
    with_gene_moments: bool = False
    marker_values: np.ndarray | None = None
    """Cells × markers, if the gene table is requested for `points` without `counts`."""
    with_local_radius: bool = True
    """If false, no principal axes are fitted, and the local radius from counts is NaN."""

    def __getstate__(self) -> dict[str, Any]:
        """Pickle without the groups' cells, which only the client of a Dask task selects from."""
        return vars(self) | {"cells_by_group": None, "other_cells": None}

    def build_basis(
        self,
        cells: np.ndarray,
        cell_weights: np.ndarray,
        compute_features: Callable[[], np.ndarray] | None = None,
    ) -> NuisanceBasis:
        """Return the regression on the batches and the trend values of `cells`."""
        return build_nuisance_basis(
            cell_weights,
            None if self.batch_codes is None else self.batch_codes[cells],
            None if self.trend_values is None else self.trend_values[cells],
            compute_features,
        )

    def select_trend(self, unit: Unit) -> EstimatorInput:
        """Return the input with the trend values of the lineage of `unit`."""
        return replace(self, trend_values=unit.all_trend_values)

    def has_cell_pairs(self, cells: np.ndarray) -> bool:
        """Return whether `cells` have at least 2 cells per batch on average."""
        return self.batch_codes is None or 2 * len(np.unique(self.batch_codes[cells])) <= len(cells)

    def create_rng(self, cells: np.ndarray) -> np.random.Generator:
        """Return a generator seeded by the first of `cells`, so that unit order has no effect."""
        return np.random.default_rng([self.seed, cells[0]])
