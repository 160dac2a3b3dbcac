"""Experiments with samples and a known ratio, which check the predicted power of the test."""

from __future__ import annotations

from dataclasses import dataclass
from itertools import product

import numpy as np
from anndata import AnnData
from numpy.random import Generator

import scdensmap as dm
from tests.simulators.counts import simulate_counts, stack_matrices
from tests.simulators.designs import CellSource

_SPREAD = 0.5
_N_DIMENSIONS = 10
_BATCH_LOG_RATIO = 0.3


@dataclass(frozen=True)
class Experiment:
    """A design. The SDs are those of the log spread."""

    n_samples: int
    n_cells: int
    ratio: float = 1.1
    is_paired: bool = True
    donor_sd: float = 0.05
    """Between donors. It cancels if the design is paired."""
    unit_sd: float = 0.03
    """Between the units of one donor."""
    n_conditions: int = 2
    """With more than 2, the tested one is compared with the rest."""
    has_batches: bool = False
    """Whether two batches differ in spread, and are passed as a covariate."""
    ambient_fraction: float = 0
    """The fraction of the tested cells' counts that are ambient RNA, from all cells."""
    space: str = "counts"
    """Either "counts", "representation", or "real" for real cells, whose ratio is 1."""

    def simulate_result(self, source: CellSource | None, rng: Generator) -> AnnData:
        """Return cells with the result of `tl.variability`. The tested condition is 0."""
        conditions, donors = np.array(
            list(product(range(self.n_conditions), range(self.n_samples)))
        ).T
        batches = donors % 2 * self.has_batches
        if not self.is_paired:
            donors = np.arange(len(donors))
        log_factors = rng.normal(0, self.donor_sd, len(donors))[donors]
        log_factors += rng.normal(0, self.unit_sd, len(donors)) + _BATCH_LOG_RATIO * batches
        spreads = _SPREAD * np.exp(log_factors) * np.where(conditions == 0, self.ratio, 1)
        options = {"covariates": "batch"} if self.has_batches else {}
        labels = {"condition": conditions, "donor": donors, "batch": batches}
        if self.space == "representation":
            obs = {name: np.repeat(values, self.n_cells) for name, values in labels.items()}
            points = rng.normal(size=(len(spreads), self.n_cells, _N_DIMENSIONS))
            adata = AnnData(np.vstack(spreads[:, None, None] * points))
            adata.obs = adata.obs.assign(group="tested", **obs)
            options["use_rep"] = "X"
        else:
            adata = self._simulate_counts(source, rng, spreads, labels)
        dm.tl.variability(
            adata,
            "group",
            groups="tested",
            condition_key="condition",
            reference=1 if self.n_conditions == 2 else "rest",
            sample_key="donor",
            n_jobs=1,
            **options,
        )
        return adata

    def _simulate_counts(
        self, source: CellSource, rng: Generator, spreads: np.ndarray, labels: dict[str, np.ndarray]
    ) -> AnnData:
        if self.space == "real":
            counts = source.counts[max(source.cell_indices, key=len)]
            indices = [rng.choice(counts.shape[0], self.n_cells, replace=False) for _ in spreads]
            return stack_matrices([counts[rows] for rows in indices], group="tested", **labels)
        population, other_population = source.populations[-1], source.populations[0]
        mean_profile = (population.profile + other_population.profile) / 2
        matrices = []
        for spread, condition in zip(spreads, labels["condition"], strict=True):
            fraction = self.ambient_fraction * (condition == 0)
            own = population._replace(profile=(1 - fraction) * population.profile)
            matrices.append(simulate_counts(own, self.n_cells, spread, rng))
            if fraction:
                ambient = population._replace(profile=fraction * mean_profile)
                matrices[-1] += simulate_counts(ambient, self.n_cells, 0, rng)
        groups = ["tested"] * len(matrices)
        if self.ambient_fraction:  # Ambient RNA is recognized by the genes of another type.
            n_cells = len(matrices) * self.n_cells // 2
            matrices += [simulate_counts(other_population, n_cells, _SPREAD, rng) for _ in range(2)]
            groups += ["other"] * 2
            labels = {name: np.append(values, values[[0, -1]]) for name, values in labels.items()}
        return stack_matrices(matrices, group=groups, **labels)

    def is_detected(self, adata: AnnData) -> bool:
        """Return whether the test detects the ratio. Real cells' interval is shifted by it."""
        row = dm.get.variability_df(adata, measure="dispersion").iloc[0]
        if self.space == "real":
            return bool(row["ci_low"] * self.ratio > 1)
        return bool(row["pval"] < 0.05 and (row["ratio"] > 1) == (self.ratio > 1))

    def predict_power(self, pilot: AnnData) -> np.ndarray:
        """Return the power of this design and the bounds of its interval, according to `pilot`."""
        table = dm.get.variability_power_df(
            pilot,
            ratio=self.ratio,
            n_samples=self.n_samples,
            n_cells=self.n_cells,
            paired=self.is_paired,
        )
        return table.loc[0, ["power", "power_ci_low", "power_ci_high"]].to_numpy(float)
