"""Counts with a known biological spread, simulated from the profiles and depths of real cells."""

from __future__ import annotations

from functools import cache
from pathlib import Path
from typing import NamedTuple

import anndata as ad
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array, vstack

PBMC_PATH = Path(__file__).parents[2] / "data" / "pbmc3k_counts.h5ad"
PROGRAM_COUNT = 10


class Population(NamedTuple):
    """The mean proportion of each gene, and the depth of each cell."""

    profile: np.ndarray
    depths: np.ndarray


@cache
def _load_cached_pbmc() -> AnnData:
    unfiltered = ad.read_h5ad(PBMC_PATH)
    counts = csr_array(unfiltered.X, dtype=np.float32)
    mitochondrial_counts = counts[:, unfiltered.var_names.str.startswith("MT-")].sum(axis=1)
    detected_gene_counts = np.diff(counts.indptr)
    cell_mask = (
        (detected_gene_counts > 200)
        & (detected_gene_counts < 2500)
        & (mitochondrial_counts < 0.05 * counts.sum(axis=1))
    )
    gene_mask = (counts > 0).sum(axis=0) >= 10
    adata = AnnData(counts, var=unfiltered.var[[]])[cell_mask, gene_mask].copy()

    def get_gene_counts(gene: str) -> np.ndarray:
        return adata[:, gene].X.toarray().ravel()

    type_masks = {
        "Monocyte": get_gene_counts("LYZ") > 8,
        "B": get_gene_counts("CD79A") > 0,
        "NK": (get_gene_counts("GNLY") > 3) & (get_gene_counts("CD3D") == 0),
        "T": (get_gene_counts("CD3D") > 0) & (get_gene_counts("NKG7") == 0),
    }
    codes = np.select(list(type_masks.values()), range(len(type_masks)), default=-1)
    adata.obs["cell_type"] = pd.Categorical.from_codes(codes, list(type_masks))
    return adata[adata.obs["cell_type"].notna()].copy()


def load_pbmc() -> AnnData:
    """Return the PBMC 3k counts, with four cell types model-labeled by marker gene thresholds."""
    return _load_cached_pbmc().copy()


def select_top_genes(counts: csr_array, n_genes: int) -> np.ndarray:
    """Return the sorted indices of the `n_genes` genes with the highest total counts."""
    return np.sort(np.argsort(-counts.sum(axis=0))[:n_genes])


def build_populations(adata: AnnData, keys: list[str], n_genes: int = 2000) -> list[Population]:
    """Return a population per combination of the `keys` columns, over the top `n_genes` genes."""
    counts = csr_array(adata.X)
    top_gene_counts = counts[:, select_top_genes(counts, n_genes)]
    populations = []
    for cell_indices in adata.obs.groupby(keys, observed=True).indices.values():
        block = top_gene_counts[cell_indices]
        populations.append(Population(block.sum(axis=0) / block.sum(), block.sum(axis=1)))
    return populations


def simulate_counts(
    population: Population,
    n_cells: int,
    spread: float | np.ndarray,
    rng: np.random.Generator,
    shift: float | np.ndarray = 0,
) -> csr_array:
    """Return Poisson counts whose log rates have the standard deviation `spread`.

    `spread` may vary by gene or by cell. Gene programs that are common to all calls explain half
    of the variance. `shift` is added to the log means.
    """
    n_genes = len(population.profile)
    loadings = np.random.default_rng(0).standard_normal((PROGRAM_COUNT, n_genes), np.float32)
    loadings /= np.linalg.norm(loadings, axis=0)
    program_effects = rng.standard_normal((n_cells, PROGRAM_COUNT), np.float32) @ loadings
    independent_effects = rng.standard_normal((n_cells, n_genes), np.float32)
    deviations = (program_effects + independent_effects) / np.sqrt(2)
    fold_changes = np.exp(spread * deviations - spread**2 / 2 + shift)
    rates = rng.choice(population.depths, (n_cells, 1)) * population.profile * fold_changes
    return csr_array(rng.poisson(rates).astype(np.float32))


def thin_counts(counts: csr_array, fraction: float, rng: np.random.Generator) -> csr_array:
    """Return `counts` downsampled binomially to `fraction` of their depth."""
    thinned = csr_array(counts, copy=True)
    thinned.data[:] = rng.binomial(thinned.data.astype(int), fraction)
    thinned.eliminate_zeros()
    return thinned


def stack_matrices(matrices: list[csr_array], **labels: object) -> AnnData:
    """Concatenate count matrices. Each keyword is a column of `obs`, with one value per block."""
    block_labels = pd.DataFrame(labels, index=range(len(matrices)))
    cell_counts = [block.shape[0] for block in matrices]
    obs = block_labels.loc[block_labels.index.repeat(cell_counts)]
    obs_names = np.arange(len(obs)).astype(str)
    return AnnData(vstack(matrices, format="csr"), obs.set_axis(obs_names))
