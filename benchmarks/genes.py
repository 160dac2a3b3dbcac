"""Check the per-gene tests and spreads against simulated and measured truths.

    python -m benchmarks.genes DIRECTORY [--repeats N]

In the designs with planted genes, Kang's CD14 monocytes supply the 2,000 genes, the depths, the
mean of each gene in each condition, and the cell count of each donor and condition. In 10% of the
genes, the spread is 0.6 under stimulation. All other spreads are 0.4.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd
from scipy import stats
from scipy.sparse import csr_matrix

import scdensmap as dm
from benchmarks import harness
from tests.simulators.counts import build_populations, simulate_counts, stack_matrices
from tests.simulators.designs import CellSource, simulate_two_groups, split_real_cells
from tests.simulators.noise_designs import (
    simulate_mean_dependent_cv,
    simulate_two_groups_with_duplicates,
    split_real_cells_with_duplicates,
)

_GENE_COUNT = 2000
_SIGNIFICANCE_LEVEL = 0.05
_FILLER_GENE_COUNT = 500
_NULL_RATE_TITLE = "Null genes with p < 0.05"
_NULL_DESIGNS = {
    "Null: unlike means": partial(simulate_two_groups, n_cells=1000),
    "Null: half depth, 4 donors": partial(simulate_two_groups, n_donors=4, depths=(1, 0.5)),
    "Null: 15% duplicated molecules": simulate_two_groups_with_duplicates,
    "Null: CV² = 0.08 + 0.3 / mean": partial(simulate_mean_dependent_cv, slope=0.3, n_cells=1000),
    "Null: real cells": split_real_cells,
    "Null: real cells, 15% duplicated molecules": split_real_cells_with_duplicates,
}


def simulate_differential_genes(
    template: ad.AnnData, rng: np.random.Generator, sample_sd: float
) -> ad.AnnData:
    """Return simulated counts. `sample_sd` is the SD of a gene's log spread between samples."""
    populations = build_populations(template, ["condition"], _GENE_COUNT)
    is_differential = rng.random(_GENE_COUNT) < 0.1
    cell_counts = template.obs.groupby(["condition", "donor"], observed=True).size()
    condition_codes, donor_codes = cell_counts.index.codes
    matrices = []
    for condition_code, n_cells in zip(condition_codes, cell_counts, strict=True):
        base_spreads = np.where(is_differential & (condition_code > 0), 0.6, 0.4)
        spreads = base_spreads * rng.lognormal(0, sample_sd, _GENE_COUNT)
        matrices.append(simulate_counts(populations[condition_code], n_cells, spreads, rng))
    adata = stack_matrices(
        matrices, treated=condition_codes.astype(int), donor=donor_codes.astype(str)
    )
    adata.X = csr_matrix(adata.X)
    adata.var["is_differential"] = is_differential
    return adata


def compute_tested_genes(adata: ad.AnnData, groupby: str, **options: object) -> pd.DataFrame:
    """Return the rows of the gene table that have a test."""
    dm.tl.variability(adata, groupby, genes=True, **options)
    return dm.get.variability_genes_df(adata).dropna(subset="pval")


def score_planted_genes(kang: ad.AnnData, n_repeats: int) -> Iterator[harness.Row]:
    """Yield the mean error rates and power. A gene that is not tested counts as not discovered."""
    monocytes = kang[kang.obs["cell_type"] == "CD14 Mono"].copy()
    for replicates, sample_key, sample_sd in ("cells", None, 0), ("donors", "donor", 0.05):
        rates = []
        for seed in range(n_repeats):
            adata = simulate_differential_genes(monocytes, np.random.default_rng(seed), sample_sd)
            genes = compute_tested_genes(adata, "treated", reference=0, sample_key=sample_key)
            is_differential = adata.var["is_differential"][genes["gene"]].to_numpy()
            is_discovered = genes["pval_adj"].to_numpy() < _SIGNIFICANCE_LEVEL
            true_count = (is_discovered & is_differential).sum()
            rates.append(
                {
                    _NULL_RATE_TITLE: (
                        genes["pval"][~is_differential] < _SIGNIFICANCE_LEVEL
                    ).mean(),
                    "False discoveries": (is_discovered.sum() - true_count)
                    / max(is_discovered.sum(), 1),
                    "Power": true_count / adata.var["is_differential"].sum(),
                }
            )
        entries = pd.DataFrame(rates).mean().map("{:.1%}".format)
        yield {"Design": f"Planted genes, {replicates} as replicates", **entries}


def score_null_designs(source: CellSource, n_repeats: int) -> Iterator[harness.Row]:
    """Yield the false positive rate of each null design, over the genes of all repeats."""
    for name, simulate_case in _NULL_DESIGNS.items():
        cases = (simulate_case(source, np.random.default_rng(seed)) for seed in range(n_repeats))
        genes = pd.concat([compute_tested_genes(adata, "group", **opts) for adata, opts in cases])
        rate = (genes["pval"] < _SIGNIFICANCE_LEVEL).mean()
        yield {"Design": name, _NULL_RATE_TITLE: f"{rate:.1%}"}


def check_mean_dependence(kang: ad.AnnData) -> dict[str, str]:
    """Return how the `score` of stimulation depends on the log change in mean."""
    options = {"sample_key": "donor", "condition_key": "condition", "reference": "ctrl"}
    genes = compute_tested_genes(kang, "cell_type", **options)
    genes["change"] = np.log(genes["mean"] / genes["mean_reference"])
    correlations = [
        stats.spearmanr(rows["score"], rows["change"]).statistic
        for _, rows in genes.groupby("group")
    ]
    significant = genes[genes["pval_adj"] < _SIGNIFICANCE_LEVEL]
    opposite_count = (significant["score"] * significant["change"] < 0).sum()
    return {
        "Kang: rank correlation of `score` with the change in mean, in each type": (
            f"{np.min(correlations):.2f} to {np.max(correlations):.2f}"
        ),
        "Kang: significant genes whose spread moves opposite to their mean": (
            f"{opposite_count} of {len(significant)}"
        ),
    }


def compute_fish_spreads(counts: pd.DataFrame) -> pd.Series:
    """Return √log(1 + CV²) of each gene's count over GAPDH's, without counting noise.

    GAPDH stands in for the cell's size. Cells in its lowest and highest tenth are excluded.
    """
    counts = counts[counts["GAPDH"].between(*counts["GAPDH"].quantile([0.1, 0.9]))]
    sizes = counts.pop("GAPDH")
    second_moments = (counts * (counts - 1)).div(sizes**2, axis=0).mean()
    return np.sqrt(np.log(second_moments / counts.div(sizes, axis=0).mean() ** 2).clip(lower=0))


def compare_with_fish(path: Path) -> dict[str, str]:
    """Return how well the genes' spreads by Drop-seq agree with those by smFISH."""
    with np.load(path) as data:
        counts, genes, depths = data["X"], data["genes"], data["total_counts"]
        fish_counts = pd.DataFrame(data["fish"], columns=data["fish_genes"], dtype=float)
    # The file has 26 genes, and `tl.variability` needs 100. The other molecules of each cell are
    # assigned at random to filler genes, which therefore have no spread and no technical noise.
    rng = np.random.default_rng(0)
    probabilities = np.full(_FILLER_GENE_COUNT, 1 / _FILLER_GENE_COUNT)
    filler_counts = rng.multinomial(depths - counts.sum(axis=1), probabilities)
    adata = ad.AnnData(csr_matrix(np.hstack([counts, filler_counts])))
    adata.var_names = [*genes, *(f"filler {index}" for index in range(_FILLER_GENE_COUNT))]
    adata.obs["group"] = rng.permutation(len(counts)) % 2  # A gene table needs two groups.
    halves = compute_tested_genes(adata, "group", reference=0).set_index("gene")
    table = pd.DataFrame(
        {
            "smFISH": compute_fish_spreads(fish_counts),
            "Drop-seq": np.hypot(halves["spread"], halves["spread_reference"]) / np.sqrt(2),
        }
    ).dropna()
    fish_spreads, spreads = table["smFISH"], table["Drop-seq"]
    return {
        f"Torre: correlation with smFISH, over {len(table)} genes": (
            f"{spreads.corr(fish_spreads):.2f}"
        ),
        "Torre: median absolute error / median spread by smFISH": harness.format_numbers(
            [(spreads - fish_spreads).abs().median(), fish_spreads.median()], ".2f"
        ),
    }


def main() -> None:
    """Print two Markdown tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--repeats", type=int, default=10)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    kang = ad.read_h5ad(args.directory / "kang2018_counts.h5ad")
    null_rows = score_null_designs(CellSource(kang), args.repeats)
    harness.print_table([*score_planted_genes(kang, args.repeats), *null_rows])
    checks = check_mean_dependence(kang)
    checks |= compare_with_fish(args.directory / "torre2018_fish_dropseq.npz")
    harness.print_table({"Check": name, "Result": result} for name, result in checks.items())


if __name__ == "__main__":
    main()
