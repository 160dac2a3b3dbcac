"""Experimental designs with a known spread ratio, and the calibration of `tl.variability`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from numpy.random import Generator
from scipy.sparse import csr_array, vstack

import scdensmap as dm
from tests.simulators.counts import (
    Population,
    build_populations,
    select_top_genes,
    simulate_counts,
    stack_matrices,
    thin_counts,
)

Case = tuple[AnnData, dict[str, Any]]
"""Simulated cells, and the keyword arguments of `tl.variability` that describe their design."""

SAMPLE_SD = 0.05
"""The standard deviation of the log spread between samples."""


class CellSource:
    """Real cells, grouped into populations by cell type and condition."""

    def __init__(self, adata: AnnData, n_genes: int = 2000) -> None:
        keys = [key for key in ("cell_type", "condition") if key in adata.obs]
        self.counts = csr_array(adata.X, dtype=np.float32)
        self.cell_indices = list(adata.obs.groupby(keys, observed=True).indices.values())
        self.populations = build_populations(adata, keys, n_genes)
        self.cell_types = adata.obs["cell_type"].to_numpy(dtype=str)
        self.var_names = adata.var_names
        self.population_var_names = adata.var_names[select_top_genes(csr_array(adata.X), n_genes)]

    def choose_population_pair(self, rng: Generator) -> list[Population]:
        """Return two distinct random populations."""
        return [self.populations[index] for index in rng.permutation(len(self.populations))[:2]]

    def choose_population_indices(self, rng: Generator, min_cells: int) -> np.ndarray:
        """Return the shuffled indices of a random population with at least `min_cells` cells."""
        candidates = [indices for indices in self.cell_indices if len(indices) >= min_cells]
        return rng.permutation(candidates[rng.integers(len(candidates))])

    def choose_population_counts(self, rng: Generator, min_cells: int) -> csr_array:
        """Return the shuffled cells of a random population with at least `min_cells` cells."""
        return self.counts[self.choose_population_indices(rng, min_cells)]


def simulate_two_groups(
    source: CellSource,
    rng: Generator,
    spreads: tuple[float, float] = (0.4, 0.4),
    n_cells: int = 200,
    n_donors: int = 0,
    depths: tuple[float, float] = (1, 1),
    permuted: bool = False,
) -> Case:
    """Simulate two groups with different mean profiles, and `n_cells` per group and donor.

    `depths` multiplies the depths of each group. If `permuted`, the tested group has the profile of
    the reference group with its genes permuted.
    """
    reference, tested = source.choose_population_pair(rng)
    if permuted:
        tested = reference._replace(profile=rng.permutation(reference.profile))
    populations = [
        population._replace(depths=population.depths * depth_factor)
        for population, depth_factor in zip((reference, tested), depths, strict=True)
    ]
    units_per_group = max(n_donors, 1)
    groups, donors = np.divmod(np.arange(2 * units_per_group), units_per_group)
    sample_sd = SAMPLE_SD if n_donors else 0
    sample_factors = np.exp(rng.normal(0, sample_sd, len(groups)))
    matrices = [
        simulate_counts(populations[group], n_cells, spreads[group] * sample_factor, rng)
        for group, sample_factor in zip(groups, sample_factors, strict=True)
    ]
    options = {"reference": 0, "sample_key": "donor" if n_donors else None}
    return stack_matrices(matrices, group=groups, donor=donors), options


def simulate_gene_induction(source: CellSource, rng: Generator, n_cells: int = 200) -> Case:
    """Simulate gene-specific spreads that are equal in both groups.

    Genes with a spread above 0.6 are upregulated 8-fold in the tested group.
    """
    population, _ = source.choose_population_pair(rng)
    spreads = np.minimum(rng.lognormal(np.log(0.35), 0.4, len(population.profile)), 1)
    shifts = 0, np.where(spreads > 0.6, np.log(8), 0)
    matrices = [simulate_counts(population, n_cells, spreads, rng, shift) for shift in shifts]
    return stack_matrices(matrices, group=[0, 1]), {"reference": 0}


def simulate_rare_state(source: CellSource, rng: Generator, n_cells: int = 500) -> Case:
    """Simulate two groups in which about 3% of the cells upregulate 30 genes 20-fold."""
    population, _ = source.choose_population_pair(rng)
    marker_genes = np.argsort(-population.profile)[100:400:10]
    state_shift = np.zeros(len(population.profile))
    state_shift[marker_genes] = np.log(20)
    is_in_state = rng.random((2, n_cells, 1)) < 0.03
    shifts = np.where(is_in_state, state_shift, 0)
    matrices = [simulate_counts(population, n_cells, 0.3, rng, shift) for shift in shifts]
    return stack_matrices(matrices, group=[0, 1]), {"reference": 0}


def simulate_strong_programs(source: CellSource, rng: Generator, n_cells: int = 60) -> Case:
    """Simulate 6 donors in which five gene programs explain most of the variance.

    The tested group has half the depth of the reference group.
    """
    population, _ = source.choose_population_pair(rng)
    loadings = rng.normal(0, 0.15, (5, len(population.profile)))
    groups, donors = np.divmod(np.arange(12), 6)
    program_effects = rng.standard_normal((12, n_cells, 5)) @ loadings
    shifts = program_effects - np.log(1 + groups)[:, None, None]
    matrices = [simulate_counts(population, n_cells, 0.25, rng, shift) for shift in shifts]
    return stack_matrices(matrices, group=groups, donor=donors), {
        "reference": 0,
        "sample_key": "donor",
    }


def simulate_nested_donors(
    source: CellSource, rng: Generator, n_donors: tuple[int, ...], n_cells: int = 60
) -> Case:
    """Simulate groups of equal spread, with `n_donors[i]` donors nested in group `i`."""
    groups = np.repeat(np.arange(len(n_donors)), n_donors)
    population_indices = rng.integers(len(source.populations), size=len(n_donors))
    spreads = 0.4 * np.exp(rng.normal(0, SAMPLE_SD, len(groups)))
    matrices = [
        simulate_counts(source.populations[population_indices[group]], n_cells, spread, rng)
        for group, spread in zip(groups, spreads, strict=True)
    ]
    adata = stack_matrices(matrices, group=groups, donor=np.arange(len(groups)))
    return adata, {"sample_key": "donor"}


def simulate_confounded_batch(
    source: CellSource, rng: Generator, effect: float = 1, n_cells: int = 50
) -> Case:
    """Simulate 8 controls, and 8 cases whose spread is multiplied by `effect`.

    One batch, which contains 6 cases and 2 controls, multiplies the spread by 1.2.
    """
    donors = np.arange(16)
    groups = donors // 8
    batches = np.isin(donors, [0, 1, *range(8, 14)])
    ages = rng.uniform(20, 80, 16)
    populations = source.choose_population_pair(rng)
    sample_factors = np.exp(rng.normal(0, SAMPLE_SD, 16))
    spreads = 0.3 * effect**groups * 1.2**batches * 1.003**ages * sample_factors
    matrices = [
        simulate_counts(populations[group], n_cells, spread, rng)
        for group, spread in zip(groups, spreads, strict=True)
    ]
    adata = stack_matrices(matrices, group=groups, donor=donors, batch=batches, age=ages)
    return adata, {"reference": 0, "sample_key": "donor", "covariates": ["batch", "age"]}


def simulate_age_trend(
    source: CellSource, rng: Generator, effect: float = 1, n_cells: int = 50
) -> Case:
    """Simulate 12 donors whose mean profile and depth depend on an age between 0 and 1.

    The spread is multiplied by `effect` per unit of age.
    """
    ages = rng.random(12)
    young, old = source.choose_population_pair(rng)
    matrices = []
    for age in ages:
        profile = young.profile + age * (old.profile - young.profile)
        population = Population(profile, young.depths / (1 + age))
        spread = 0.4 * effect**age * np.exp(rng.normal(0, SAMPLE_SD))
        matrices.append(simulate_counts(population, n_cells, spread, rng))
    adata = stack_matrices(matrices, group=0, donor=np.arange(12), age=ages)
    return adata, {"sample_key": "donor", "trend_key": "age"}


def simulate_trajectory(
    source: CellSource, rng: Generator, effect: float = 1, n_donors: int = 0, n_cells: int = 600
) -> Case:
    """Simulate a transition between two cell types that is quadratic in a time between 0 and 1.

    The number of cells and their depth decrease with time. The spread is multiplied by `effect`
    per unit of time.
    """
    start, end = source.choose_population_pair(rng)
    # The mean profile varies by cell, so it is passed as `shift` on top of a constant profile.
    constant_population = start._replace(profile=np.ones(len(start.profile)))
    sample_sd = SAMPLE_SD if n_donors else 0
    times_by_donor = rng.beta(1, 1.6, (max(n_donors, 1), n_cells, 1))
    matrices = []
    for times in times_by_donor:
        profiles = start.profile + times**2 * (end.profile - start.profile)
        shift = np.log(np.maximum(profiles, 1e-12) * (1 - times / 2))
        spread = 0.4 * effect**times * np.exp(rng.normal(0, sample_sd))
        matrices.append(simulate_counts(constant_population, n_cells, spread, rng, shift))
    adata = stack_matrices(matrices, group=0, donor=np.arange(len(matrices)))
    adata.obs["time"] = times_by_donor.ravel()
    return adata, {"sample_key": "donor" if n_donors else None, "trend_key": "time"}


def split_real_cells(
    source: CellSource, rng: Generator, n_cells: int = 200, depth: float = 1
) -> Case:
    """Split a real population at random, and thin the `n_cells` tested cells by `depth`."""
    counts = source.choose_population_counts(rng, n_cells + 200)
    reference_counts = counts[n_cells:][:1000]
    tested_counts = thin_counts(counts[:n_cells], depth, rng)
    return stack_matrices([reference_counts, tested_counts], group=[0, 1]), {"reference": 0}


def add_doublets(source: CellSource, rng: Generator) -> Case:
    """Return a real population and a copy in which 1% are doublets with a cell of any type."""
    counts = source.choose_population_counts(rng, 200)[:1000]
    n_doublets = round(counts.shape[0] / 100)
    partner_indices = rng.integers(source.counts.shape[0], size=n_doublets)
    doublets = counts[:n_doublets] + source.counts[partner_indices]
    tested_counts = vstack([doublets, counts[n_doublets:]])
    return stack_matrices([counts, tested_counts], group=[0, 1]), {"reference": 0}


def split_real_cells_in_pca(source: CellSource, rng: Generator, depth: float = 1) -> Case:
    """Return the cells of `split_real_cells` with only their PCs and depths, and no counts."""
    adata, options = split_real_cells(source, rng, depth=depth)
    obs = adata.obs.assign(total_counts=adata.X.sum(axis=1))
    top_genes = np.argsort(-adata.X.sum(axis=0))[:500]
    normalized = adata[:, top_genes].copy()
    sc.pp.normalize_total(normalized)
    points = sc.pp.pca(np.log1p(normalized.X.toarray()), 30, svd_solver="covariance_eigh")
    return AnnData(obs=obs, obsm={"X_pca": points}), options | {"use_rep": "X_pca"}


def run_repeat(
    simulate_case: Callable[[CellSource, Generator], Case], source: CellSource, seed: int
) -> pd.DataFrame:
    """Return the table of `tl.variability` for one simulated data set."""
    adata, options = simulate_case(source, np.random.default_rng(seed))
    dm.tl.variability(adata, "group", n_jobs=1, **options)
    return dm.get.variability_df(adata)


def _format_most_frequent(values: pd.Series) -> str:
    fractions = values.astype("string").fillna("").replace("", "none").value_counts(normalize=True)
    return f"{fractions.index[0]} {fractions.iloc[0]:.0%}"


def summarize_repeats(tables: Iterable[pd.DataFrame], true_ratio: float) -> pd.DataFrame:
    """Return the mean ratio, the SD of its log, and the error rates of each measure.

    If the tables have a `limiting_factor`, its most frequent value and frequency are included.
    """
    table = pd.concat(tables, ignore_index=True)
    table["log_ratio"] = np.log(table["ratio"])
    table["p_below_0.05"] = table["pval"] < 0.05
    table["no_ratio"] = table["ratio"].isna()
    is_covered = (table["ci_low"] <= true_ratio) & (true_ratio <= table["ci_high"])
    table["coverage"] = is_covered.astype(float).mask(table["no_ratio"])
    columns = ["ratio", "p_below_0.05", "coverage", "no_ratio"]
    if "pval_overall" in table:
        table["overall_below_0.05"] = table["pval_overall"] < 0.05
        columns.append("overall_below_0.05")
    by_measure = table.groupby("measure", sort=False)
    summary = by_measure[columns].mean()
    summary["log_ratio_sd"] = by_measure["log_ratio"].std()
    if "limiting_factor" in table:
        summary["limiting_factor"] = by_measure["limiting_factor"].apply(_format_most_frequent)
    return summary


def run_calibration(
    simulate_case: Callable[[CellSource, Generator], Case],
    true_ratio: float,
    source: CellSource,
    n_repeats: int,
) -> pd.DataFrame:
    """Return `summarize_repeats` of the seeds from 0 to `n_repeats` - 1."""
    tables = [run_repeat(simulate_case, source, seed) for seed in range(n_repeats)]
    return summarize_repeats(tables, true_ratio)
