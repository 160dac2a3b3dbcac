"""Cached biological maps of simulated counts, for the tests of what reads such a map."""

from functools import cache

import numpy as np
import scanpy as sc

import scdensmap as dm
from tests.simulators.counts import build_populations, load_pbmc, simulate_counts, stack_matrices

EQUAL_SPREADS = (0.4, 0.4, 0.4)
UNEQUAL_SPREADS = (0.4, 0.6, 0.4)


@cache
def _build_cached_counts(spreads):
    rng = np.random.default_rng(0)
    populations = build_populations(load_pbmc(), ["cell_type"], 800)
    matrices = [
        simulate_counts(population, 300, spread, rng)
        for population, spread in zip(populations, spreads, strict=False)
    ]
    adata = stack_matrices(matrices, group=["a", "b", "c"])
    adata.obs["half"] = np.where(np.arange(adata.n_obs) % 2, "odd", "even")
    log_expression = np.log1p(1000 * adata.X.toarray() / adata.X.sum(axis=1)[:, None])
    adata.obsm["X_pca"] = sc.pp.pca(log_expression, 20)
    dm.pp.neighbors(adata)
    return adata


def make_count_adata(spreads=UNEQUAL_SPREADS):
    """Return counts and a graph of groups "a", "b" and "c", with 300 cells and a spread each."""
    return _build_cached_counts(spreads).copy()


@cache
def _build_cached_map(spreads):
    return dm.tl.densmap(make_count_adata(spreads), radius="biological", copy=True)


def make_biological_map(spreads=UNEQUAL_SPREADS):
    """Return `make_count_adata(spreads)` with a biological densMAP."""
    return _build_cached_map(spreads).copy()


def split_reference_and_query(adata):
    """Return every third cell as a query with only its PCs, and the others with a new graph."""
    is_query = np.arange(adata.n_obs) % 3 == 0
    reference = adata[~is_query].copy()
    dm.pp.neighbors(reference)
    query = sc.AnnData(obs=adata.obs[is_query], obsm={"X_pca": adata.obsm["X_pca"][is_query]})
    return reference, query
