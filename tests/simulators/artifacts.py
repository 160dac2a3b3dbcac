"""Technical artifacts in raw counts. None of them changes the true biological spread.

Each function returns a new matrix in which only the rows where `cell_mask` is true are modified.
"""

from __future__ import annotations

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.sparse import csr_array

DAMAGE_RESISTANT_GENE_PATTERN = "MT-|MALAT1$|NEAT1$"
"""Mitochondrial and nuclear transcripts, which remain in a cell with a ruptured membrane."""


def _sample_molecules(counts: csr_array, probabilities: np.ndarray, rng: Generator) -> csr_array:
    """Return a binomial subsample of `counts`, with one probability per stored entry."""
    sampled = csr_array(counts, copy=True)
    sampled.data[:] = rng.binomial(sampled.data.astype(int), probabilities)
    sampled.eliminate_zeros()
    return sampled


def _get_entry_mask(counts: csr_array, cell_mask: np.ndarray) -> np.ndarray:
    return np.repeat(cell_mask, np.diff(counts.indptr))


def duplicate_molecules(
    counts: csr_array, cell_mask: np.ndarray, probability: float, rng: Generator
) -> csr_array:
    """Count each molecule twice with `probability`, as UMI errors do."""
    return counts + _sample_molecules(counts, _get_entry_mask(counts, cell_mask) * probability, rng)


def add_ambient_rna(
    counts: csr_array, cell_mask: np.ndarray, fraction: float, rng: Generator
) -> csr_array:
    """Replace `fraction` of each cell's molecules with draws from the mean profile of all cells."""
    gene_totals = counts.sum(axis=0, dtype=np.float64)
    molecule_counts = rng.poisson(cell_mask * fraction * counts.sum(axis=1))
    rows = np.repeat(np.arange(counts.shape[0]), molecule_counts)
    columns = rng.choice(counts.shape[1], len(rows), p=gene_totals / gene_totals.sum())
    ambient_counts = csr_array((np.ones(len(rows), counts.dtype), (rows, columns)), counts.shape)
    probabilities = 1 - _get_entry_mask(counts, cell_mask) * fraction
    return _sample_molecules(counts, probabilities, rng) + ambient_counts


def damage_cells(
    counts: csr_array,
    cell_mask: np.ndarray,
    var_names: pd.Index,
    retention_probability: float,
    rng: Generator,
) -> csr_array:
    """Retain cytoplasmic molecules with `retention_probability`, and all other molecules."""
    is_cytoplasmic = ~var_names.str.match(DAMAGE_RESISTANT_GENE_PATTERN, case=False)
    is_thinned = _get_entry_mask(counts, cell_mask) & is_cytoplasmic[counts.indices]
    return _sample_molecules(counts, np.where(is_thinned, retention_probability, 1), rng)


def mislabel_cells(
    counts: csr_array, cell_mask: np.ndarray, source_mask: np.ndarray, rng: Generator
) -> csr_array:
    """Replace the counts of each cell in `cell_mask` with those of a cell in `source_mask`."""
    rows = np.arange(counts.shape[0])
    rows[cell_mask] = rng.choice(np.flatnonzero(source_mask), cell_mask.sum())
    return counts[rows]
