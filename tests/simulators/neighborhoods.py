"""Two conditions in several donors, with a known change of spread in one region of a cluster."""

from __future__ import annotations

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from scipy.sparse import vstack

import scdensmap as dm
from tests.simulators.counts import Population, simulate_counts

BASE_SPREAD = 0.4


def simulate_conditions(
    populations: list[Population],
    cell_counts: list[int],
    rng: np.random.Generator,
    *,
    region_cells: int = 0,
    region_ratio: float = 1,
    n_donors: int = 6,
    is_paired: bool = True,
    mean_change: float = 0,
    depth_factor: float = 1,
    abundance_range: float = 0,
    sample_effect: float = 0,
    is_integrated: bool = False,
) -> AnnData:
    """Return counts with a graph, and the columns "donor", "condition" and "region".

    The first population has a gradient, and the region is its last `region_cells` cells. There, the
    condition "b" has `region_ratio` times the spread. Everywhere, "b" has `depth_factor` times the
    depth, log means that differ with the SD `mean_change`, and a fraction of the cells within
    `abundance_range` of 0.5. `sample_effect` is the SD of the samples' log spreads.
    """
    n_genes = len(populations[0].profile)
    sample_factors = np.exp(rng.normal(0, sample_effect, (n_donors, 2)))
    condition_shifts = rng.normal(0, mean_change, n_genes)
    blocks, tables = [], []
    for index, (population, n_cells) in enumerate(zip(populations, cell_counts, strict=True)):
        positions = np.linspace(0, 1, n_cells)
        in_region = (index == 0) & (np.arange(n_cells) >= n_cells - region_cells)
        low, high = 0.5 + rng.uniform(-abundance_range, abundance_range, 2)
        is_tested = rng.random(n_cells) < low + (high - low) * positions
        donors = rng.integers(n_donors, size=n_cells)
        spreads = BASE_SPREAD * sample_factors[donors, is_tested.astype(int)]
        spreads *= np.where(in_region & is_tested, region_ratio, 1)
        shifts = np.outer(positions - 0.5, rng.normal(0, 0.8 * (index == 0), n_genes))
        shifts += np.outer(is_tested, condition_shifts)
        shifts += np.log(np.where(is_tested, depth_factor, 1))[:, None]
        blocks.append(simulate_counts(population, n_cells, spreads[:, None], rng, shifts))
        tables.append(
            pd.DataFrame(
                {
                    "cluster": index,
                    "donor": donors if is_paired else donors + n_donors * is_tested,
                    "condition": np.where(is_tested, "b", "a"),
                    "region": in_region,
                }
            )
        )
    obs = pd.concat(tables, ignore_index=True).rename(index=str)
    adata = AnnData(vstack(blocks, format="csr"), obs)
    expression = pd.DataFrame(np.log1p(1000 * adata.X.toarray() / adata.X.sum(axis=1)[:, None]))
    if is_integrated:
        by_cluster = expression.groupby(obs["cluster"].to_numpy())
        by_condition = expression.groupby([obs["cluster"].to_numpy(), obs["condition"].to_numpy()])
        expression += by_cluster.transform("mean") - by_condition.transform("mean")
    adata.obsm["X_pca"] = sc.pp.pca(expression.to_numpy(np.float32), 20)
    dm.pp.neighbors(adata)
    return adata
