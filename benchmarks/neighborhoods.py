"""Measure the error rates of `tl.local_variability` with `condition_key`.

    python -m benchmarks.neighborhoods [--repeats N]

Counts are simulated from PBMC 3k's profiles, except in the null of real cells. The cases with a
planted region are larger, and have a fifth of the repeats.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial

import numpy as np
import scanpy as sc
from anndata import AnnData
from scipy.sparse import csr_array, vstack

import scdensmap as dm
from benchmarks import harness
from tests.simulators.counts import (
    build_populations,
    load_pbmc,
    select_top_genes,
    thin_counts,
)
from tests.simulators.neighborhoods import simulate_conditions

_GENE_COUNT = 500
_UNLIKE_CONDITIONS = {"mean_change": 0.1, "depth_factor": 0.6, "abundance_range": 0.25}
_NULLS = {
    "Unlike means, depths and abundances": _UNLIKE_CONDITIONS,
    "The same, on an integrated graph": _UNLIKE_CONDITIONS
    | {"mean_change": 0.3, "is_integrated": True},
    "Samples' spreads vary by 6%": {"sample_effect": 0.06},
    "The same, 3 unpaired samples each": {"sample_effect": 0.06, "n_donors": 3, "is_paired": False},
}


def find_called_cells(adata: AnnData) -> np.ndarray:
    """Run the test, and return a mask of the cells with an adjusted p-value below 0.05."""
    dm.tl.local_variability(adata, condition_key="condition", sample_key="donor", reference="a")
    return adata.obs["local_variability_pval_adj"].to_numpy() < 0.05


def split_real_cells(rng: np.random.Generator) -> AnnData:
    """Return real cells in two random conditions, with unlike abundances and one at half depth."""
    pbmc = load_pbmc()
    counts = csr_array(pbmc.X)[:, select_top_genes(pbmc.X, 2 * _GENE_COUNT)]
    is_tested = rng.random(pbmc.n_obs) < rng.uniform(0.25, 0.75, 4)[pbmc.obs["cell_type"].cat.codes]
    counts = vstack([counts[~is_tested], thin_counts(counts[is_tested], 0.5, rng)], format="csr")
    conditions = np.where(np.sort(is_tested), "b", "a")
    adata = AnnData(counts, {"condition": conditions, "donor": rng.integers(6, size=pbmc.n_obs)})
    expression = np.log1p(1000 * counts.toarray() / counts.sum(axis=1)[:, None])
    adata.obsm["X_pca"] = sc.pp.pca(sc.pp.scale(expression, max_value=10), 20)
    dm.pp.neighbors(adata)
    return adata


def score_nulls(n_repeats: int) -> Iterator[harness.Row]:
    """Yield how many runs of each null call any cell."""
    populations = build_populations(load_pbmc(), ["cell_type"], _GENE_COUNT)[:3]
    simulators = {
        name: partial(simulate_conditions, populations, [1000, 600, 200], **options)
        for name, options in _NULLS.items()
    }
    simulators["Real cells, unlike abundances and depths"] = split_real_cells
    for name, simulate in simulators.items():
        runs = (simulate(np.random.default_rng(seed)) for seed in range(n_repeats))
        n_false_positives = sum(find_called_cells(adata).any() for adata in runs)
        yield {"Null": name, "Runs that call any cell": f"{n_false_positives} of {n_repeats}"}


def score_regions(n_repeats: int) -> Iterator[harness.Row]:
    """Yield the mean fractions of called cells, in a region of 500 of 5,000 cells and elsewhere."""
    populations = build_populations(load_pbmc(), ["cell_type"], _GENE_COUNT)
    for is_integrated in (False, True):
        fractions = []
        for seed in range(max(n_repeats // 5, 1)):
            adata = simulate_conditions(
                [populations[(seed + offset) % 4] for offset in range(3)],
                [1500, 2000, 1500],
                np.random.default_rng(seed),
                region_cells=500,
                region_ratio=1.5,
                mean_change=0.3 if is_integrated else 0,
                is_integrated=is_integrated,
            )
            is_called, in_region = find_called_cells(adata), adata.obs["region"].to_numpy()
            fractions.append([is_called[in_region].mean(), is_called[~in_region].mean()])
        inside, outside = np.mean(fractions, axis=0)
        yield {
            "Graph": "Integrated" if is_integrated else "Plain",
            "Called in the region": f"{inside:.0%}",
            "Called elsewhere": f"{outside:.1%}",
        }


def main() -> None:
    """Print two Markdown tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=40)
    args = parser.parse_args()
    sc.settings.verbosity = "error"
    harness.print_table(score_nulls(args.repeats))
    harness.print_table(score_regions(args.repeats))


if __name__ == "__main__":
    main()
