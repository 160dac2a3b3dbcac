"""Designs in which technical noise, or the set of measured genes, can bias the spread ratio."""

from __future__ import annotations

import numpy as np
from numpy.random import Generator

from tests.simulators.artifacts import duplicate_molecules
from tests.simulators.counts import Population, simulate_counts, stack_matrices, thin_counts
from tests.simulators.designs import Case, CellSource, simulate_two_groups, split_real_cells

DUPLICATION_PROBABILITY = 0.15
ASYMPTOTIC_CV_SQUARED = 0.08
RIBOSOMAL_GENE_PATTERN = r"RP[LS](\d+[AXYL]?\d?|P\d|A)$"


def _get_ribosomal_mask(source: CellSource) -> np.ndarray:
    return source.population_var_names.str.match(RIBOSOMAL_GENE_PATTERN, case=False)


def simulate_gene_panel(
    source: CellSource,
    rng: Generator,
    n_genes: int,
    median_depth: float,
    spreads: tuple[float, float] = (0.4, 0.4),
    n_cells: int = 500,
) -> Case:
    """Simulate two groups on a panel of `n_genes` random genes, as in Xenium or MERFISH.

    The panel excludes ribosomal and mitochondrial genes, and MALAT1.
    """
    populations = source.choose_population_pair(rng)
    is_excluded = source.population_var_names.str.match("MT-|MALAT1$", case=False)
    candidate_genes = np.flatnonzero(~(is_excluded | _get_ribosomal_mask(source)))
    panel_genes = rng.choice(candidate_genes, n_genes, replace=False)
    matrices = []
    for (profile, depths), spread in zip(populations, spreads, strict=True):
        panel_profile = profile[panel_genes] / profile[panel_genes].sum()
        population = Population(panel_profile, depths * median_depth / np.median(depths))
        matrices.append(simulate_counts(population, n_cells, spread, rng))
    return stack_matrices(matrices, group=[0, 1]), {"reference": 0}


def _duplicate_tested_molecules(case: Case, rng: Generator) -> Case:
    adata, options = case
    is_tested = adata.obs["group"].to_numpy() == 1
    adata.X = duplicate_molecules(adata.X, is_tested, DUPLICATION_PROBABILITY, rng)
    return adata, options


def split_real_cells_with_duplicates(source: CellSource, rng: Generator) -> Case:
    """Split a real population at random, and duplicate 15% of the tested group's molecules."""
    return _duplicate_tested_molecules(split_real_cells(source, rng), rng)


def simulate_two_groups_with_duplicates(source: CellSource, rng: Generator) -> Case:
    """Simulate two groups of equal spread, and duplicate 15% of the tested group's molecules."""
    return _duplicate_tested_molecules(simulate_two_groups(source, rng), rng)


def simulate_depth_trend_with_duplicates(
    source: CellSource, rng: Generator, n_cells: int = 2000
) -> Case:
    """Simulate a constant spread, with a depth that increases 8-fold from time 0 to time 1.

    15% of the molecules of every cell are duplicated.
    """
    population, _ = source.choose_population_pair(rng)
    times = rng.random((n_cells, 1))
    counts = simulate_counts(population, n_cells, 0.4, rng, np.log(8**times / 2))
    counts = duplicate_molecules(counts, np.ones(n_cells, bool), DUPLICATION_PROBABILITY, rng)
    adata = stack_matrices([counts], group=0)
    adata.obs["time"] = times.ravel()
    return adata, {"trend_key": "time"}


def simulate_mean_dependent_cv(
    source: CellSource, rng: Generator, slope: float, n_cells: int = 200
) -> Case:
    """Simulate two groups whose rates have CV² = 0.08 + `slope` / mean count.

    The second term is gamma noise that is independent between genes. The tested group is the one
    with the lower depth, so that a bias has the same sign in every repeat.
    """
    populations = source.choose_population_pair(rng)
    populations.sort(key=lambda population: -population.depths.mean())
    spread = np.sqrt(np.log1p(ASYMPTOTIC_CV_SQUARED))
    matrices = []
    for population in populations:
        mean_counts = np.maximum(population.profile * population.depths.mean(), 1e-6)
        shapes = mean_counts * (1 + ASYMPTOTIC_CV_SQUARED) / slope
        factors = rng.gamma(shapes, 1 / shapes, (n_cells, len(shapes)))
        shift = np.log(np.maximum(factors, 1e-12))
        matrices.append(simulate_counts(population, n_cells, spread, rng, shift))
    return stack_matrices(matrices, group=[0, 1]), {"reference": 0}


def _simulate_first_pair(
    populations: list[Population], spreads: np.ndarray, rng: Generator, n_cells: int = 200
) -> Case:
    """Simulate all `populations` with one spread per gene, and compare the first two."""
    matrices = [simulate_counts(population, n_cells, spreads, rng) for population in populations]
    return stack_matrices(matrices, group=range(len(matrices))), {"groups": [1], "reference": 0}


def simulate_ribosomal_gene_spreads(source: CellSource, rng: Generator, n_groups: int = 2) -> Case:
    """Simulate `n_groups` populations with a spread of 0.27 in ribosomal genes and 0.5 in others.

    The reference group has the highest ribosomal proportion, and the tested group the lowest. These
    two have the same counts for every `n_groups`.
    """
    is_ribosomal = _get_ribosomal_mask(source)
    tested, *others, reference = sorted(
        source.populations, key=lambda population: population.profile[is_ribosomal].sum()
    )
    populations = [reference, tested, *others][:n_groups]
    return _simulate_first_pair(populations, np.where(is_ribosomal, 0.27, 0.5), rng)


def split_real_cells_into_samples(
    source: CellSource,
    rng: Generator,
    tested_cell_range: tuple[int, int] = (20, 30),
    depth: float = 1,
    n_donors: int = 5,
) -> Case:
    """Split a real population at random into two groups in each of `n_donors` donors.

    Each tested unit has a number of cells in the closed interval `tested_cell_range`, and is
    thinned by `depth`. The reference units divide the remaining cells, up to 1,000 in total.
    """
    counts = source.choose_population_counts(rng, n_donors * (tested_cell_range[1] + 50))
    unit_sizes = rng.integers(*tested_cell_range, n_donors, endpoint=True)
    *tested_rows, remaining_rows = np.split(np.arange(counts.shape[0]), np.cumsum(unit_sizes))
    matrices = [counts[rows] for rows in np.array_split(remaining_rows[:1000], n_donors)]
    matrices += [thin_counts(counts[rows], depth, rng) for rows in tested_rows]
    groups, donors = np.divmod(np.arange(2 * n_donors), n_donors)
    return stack_matrices(matrices, group=groups, donor=donors), {
        "reference": 0,
        "sample_key": "donor",
    }


def split_shallowest_population(source: CellSource, rng: Generator, depth: float) -> Case:
    """Split a real population into halves, and thin the tested half by `depth`.

    The population has the lowest median depth of those with at least 300 cells.
    """
    cell_depths = source.counts.sum(axis=1)
    candidates = [indices for indices in source.cell_indices if len(indices) >= 300]
    cell_indices = min(candidates, key=lambda indices: np.median(cell_depths[indices]))
    counts = source.counts[rng.permutation(cell_indices)[:1000]]
    matrices = [counts[::2], thin_counts(counts[1::2], depth, rng)]
    return stack_matrices(matrices, group=[0, 1]), {"reference": 0}
