"""Designs in which a known fraction of one arm's cells express a set of genes."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from anndata import AnnData
from numpy.random import Generator
from scipy.sparse import csr_array

from tests.simulators.artifacts import duplicate_molecules
from tests.simulators.confounder_designs import (
    COMPARED_GROUP,
    Confounder,
    apply_confounder,
    split_real_cells_with_confounder,
)
from tests.simulators.counts import thin_counts
from tests.simulators.designs import Case, CellSource


class Induction(NamedTuple):
    """A response of `cell_fraction` of the cells, which adds `molecule_fraction` to their depth."""

    cell_fraction: float
    molecule_fraction: float = 0.19
    n_genes: int = 50
    strength_sd: float = 0
    """The standard deviation of the log strength between responders."""
    gene_sd: float = 0
    """The standard deviation of each gene's log induction between responders."""
    other_types_respond: bool = False
    """Whether all cells of the other types in the tested condition induce the same genes."""


def get_tested_mask(adata: AnnData) -> np.ndarray:
    """Return the mask of the tested arm, with or without a column of conditions."""
    if "condition" not in adata.obs:
        return (adata.obs["group"] == "tested").to_numpy()
    return (
        (adata.obs["group"] == COMPARED_GROUP) & (adata.obs["condition"] == "tested")
    ).to_numpy()


def induce_genes(
    adata: AnnData, cell_mask: np.ndarray, induction: Induction, rng: Generator
) -> np.ndarray:
    """Apply `induction` to the cells of `cell_mask` in place, and return the indices of its genes.

    The genes are drawn from ranks 200 to 4,000 of those cells' expression.
    """
    counts, candidates = csr_array(adata.X), np.flatnonzero(cell_mask)
    ranking = np.argsort(-counts[candidates].sum(axis=0), kind="stable")
    genes = rng.choice(ranking[200:4000], induction.n_genes, replace=False)
    cells = rng.choice(candidates, round(induction.cell_fraction * len(candidates)), replace=False)
    if induction.other_types_respond:
        is_other = (adata.obs["condition"] == "tested").to_numpy() & ~cell_mask
        cells = np.append(cells, np.flatnonzero(is_other))
    rates = counts[cells].sum(axis=1)[:, None] * induction.molecule_fraction / len(genes)
    for sd, n_columns in (induction.strength_sd, 1), (induction.gene_sd, len(genes)):
        rates = rates * rng.lognormal(-(sd**2) / 2, sd, (len(cells), n_columns))
    added = rng.poisson(rates).astype(np.float32).ravel()
    indices = np.repeat(cells, len(genes)), np.tile(genes, len(cells))
    adata.X = counts + csr_array((added, indices), counts.shape)
    return genes


def split_real_cells_with_response(
    source: CellSource,
    rng: Generator,
    induction: Induction | None = None,
    confounder: Confounder | None = None,
    *,
    depth_fractions: tuple[float, float] = (1, 1),
    duplicated_fraction: float = 0,
    n_donors: int = 0,
    donor_sd: float = 0,
    as_groups: bool = False,
) -> Case:
    """Split a real population into halves, and apply `induction` and artifacts to the tested half.

    `depth_fractions` thins the other cells and the tested half. Donors are random and paired. With
    `donor_sd`, each gene is thinned by a log-normal factor of its own in each donor and half.
    """
    adata, options = split_real_cells_with_confounder(
        source, rng, confounder if as_groups else None, as_groups
    )
    is_tested = get_tested_mask(adata)
    if induction is not None:
        induce_genes(adata, is_tested, induction, rng)
    if confounder is not None and not as_groups:
        # Applied after the induction, it also carries the response of the other types.
        apply_confounder(adata, confounder, rng)
    counts = csr_array(adata.X)
    if duplicated_fraction:
        counts = duplicate_molecules(counts, is_tested, duplicated_fraction, rng)
    entry_rows = np.repeat(np.arange(adata.n_obs), np.diff(counts.indptr))
    probabilities = np.where(is_tested, *depth_fractions[::-1])[entry_rows]
    if n_donors:
        adata.obs["donor"] = donors = np.arange(adata.n_obs) // 2 % n_donors
        options["sample_key"] = "donor"
        log_factors = rng.normal(-2 * donor_sd, donor_sd, (2 * n_donors, adata.n_vars))
        entry_samples = (2 * donors + is_tested)[entry_rows]
        probabilities = (
            probabilities * np.exp(np.minimum(log_factors, 0))[entry_samples, counts.indices]
        )
    adata.X = counts if probabilities.min() == 1 else thin_counts(counts, probabilities, rng)
    return adata, options
