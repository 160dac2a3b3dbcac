"""Measure whether `radius="biological"` draws a known spread, and agrees with `tl.variability`.

    python -m benchmarks.biological_map DIRECTORY [--sets NAME ...] [--figures DIRECTORY]

Spacing is a cell's median distance to its 15 nearest neighbors in the embedding, and widths are
those of a second embedding with `scale_by`.
"""

from __future__ import annotations

import argparse
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array
from scipy.stats import gmean, spearmanr
from sklearn.decomposition import PCA

import scdensmap as dm
from benchmarks import harness
from scdensmap._embedding.scaling.widths import MIN_GROUP_SIZE
from tests.helpers import compute_spacings
from tests.simulators.counts import build_populations, simulate_counts, stack_matrices

_METHODS = "densmap", "densne"
_BASE_SPREAD = 0.4
_PLANTED_RATIO = 1.5
_REGION_CASE = f"One region at {_PLANTED_RATIO}"
_SIMULATED_GENE_COUNT = 6000
_SIGNIFICANCE_LEVEL = 0.05


def load_labeled_pbmc(directory: Path) -> AnnData:
    """Return the counts of PBMC 3k after Seurat's quality control, with Seurat's types."""
    pbmc = ad.read_h5ad(directory / "pbmc3k_counts.h5ad")
    pbmc.var_names_make_unique()
    counts = csr_array(pbmc.X)
    mitochondrial_counts = counts[:, pbmc.var_names.str.startswith("MT-")].sum(axis=1)
    gene_counts = np.diff(counts.indptr)
    is_intact = mitochondrial_counts < 0.05 * counts.sum(axis=1)
    pbmc = pbmc[(gene_counts > 200) & (gene_counts < 2500) & is_intact].copy()
    pbmc.obs["cell_type"] = pd.Categorical(np.load(directory / "pbmc3k.npz")["labels"])
    return pbmc


def load_kang_controls(directory: Path) -> AnnData:
    """Return the unstimulated cells of Kang et al. (2018)."""
    adata = ad.read_h5ad(directory / "kang2018_counts.h5ad")
    return adata[adata.obs["condition"] == "ctrl"].copy()


def load_heart(directory: Path) -> AnnData:
    """Return the counts of the Heart Cell Atlas."""
    return ad.read_h5ad(directory / "litvinukova2020_heart_counts.h5ad")


LOADERS = {"Kang": load_kang_controls, "PBMC": load_labeled_pbmc, "Heart": load_heart}


def add_graph(adata: AnnData) -> None:
    """Store scaled PCs and their graph."""
    harness.add_pcs(adata)
    dm.pp.neighbors(adata)


def label_region(adata: AnnData) -> np.ndarray:
    """Return a mask of the third of the largest type at one end of that type's first PC."""
    cells = np.flatnonzero(adata.obs["cell_type"] == adata.obs["cell_type"].mode()[0])
    scores = PCA(1).fit_transform(adata.obsm["X_pca"][cells])[:, 0]
    return np.isin(np.arange(adata.n_obs), cells[scores > np.quantile(scores, 2 / 3)])


def redraw_counts(adata: AnnData, is_planted: np.ndarray) -> AnnData:
    """Return counts with each type's means and depths. `is_planted` cells have a higher spread."""
    adata.obs["planted"] = is_planted
    keys = ["cell_type", "planted"]
    blocks = adata.obs.groupby(keys, observed=True).size().reset_index(name="size")
    spreads = _BASE_SPREAD * np.where(blocks["planted"], _PLANTED_RATIO, 1)
    populations = build_populations(adata, keys, _SIMULATED_GENE_COUNT)
    rng = np.random.default_rng(0)
    matrices = [
        simulate_counts(population, size, spread, rng)
        for population, size, spread in zip(populations, blocks["size"], spreads, strict=True)
    ]
    return stack_matrices(matrices, cell_type=blocks["cell_type"], planted=blocks["planted"])


def measure_spacings(adata: AnnData, method: str, keys: list[str]) -> pd.Series:
    """Compute a biological map, and return the median spacing of each large group of `keys`."""
    getattr(dm.tl, method)(adata, radius="biological")
    spacings = compute_spacings(adata.obsm[f"X_{method}"])
    groups = adata.obs.assign(spacing=spacings).groupby(keys, observed=True)["spacing"]
    return groups.median()[groups.size() >= MIN_GROUP_SIZE]


def measure_widths(adata: AnnData, method: str) -> pd.Series:
    """Return each type's width on a biological map with `scale_by`."""
    getattr(dm.tl, method)(adata, radius="biological", scale_by="cell_type", key_added="scaled")
    return adata.uns["scaled"]["sizes"].set_index("group")["drawn_spread_in_islands"]


def summarize_sizes(sizes: pd.Series, is_planted: np.ndarray) -> float:
    """Return the ratio of the planted size to the others, or the range if none is planted."""
    if not is_planted.any():
        return sizes.max() / sizes.min()
    return gmean(sizes[is_planted]) / gmean(sizes[~is_planted])


def save_figure(adata: AnnData, method: str, directory: Path | None, name: str) -> None:
    """Save the default plot of the map and of the types, if `directory` is not None."""
    if directory is not None:
        colors = [f"{method}_radius_original", "cell_type"]
        figure = getattr(dm.pl, method)(adata, color=colors, return_fig=True)
        figure.savefig(directory / f"{name} {method}.png".replace(" ", "_"), bbox_inches="tight")
        plt.close(figure)


def score_simulations(
    real: AnnData, dataset: str, figure_directory: Path | None
) -> Iterator[tuple[str, str]]:
    """Yield the name and the value of each check on redrawn counts, for each method in turn."""
    second_type = real.obs["cell_type"].value_counts().index[1]
    masks = {
        "Equal spread": np.zeros(real.n_obs, bool),
        f"One type at {_PLANTED_RATIO}": (real.obs["cell_type"] == second_type).to_numpy(),
        _REGION_CASE: label_region(real),
    }
    for case, mask in masks.items():
        adata = redraw_counts(real, mask)
        add_graph(adata)
        for method in _METHODS:
            spacings = measure_spacings(adata, method, ["cell_type", "planted"])
            save_figure(adata, method, figure_directory, f"{dataset} {case}")
            is_planted = spacings.index.get_level_values("planted").to_numpy(bool)
            yield f"{case}: spacing", f"{summarize_sizes(spacings, is_planted):.2f}"
            if case != _REGION_CASE:
                widths = measure_widths(adata, method)
                is_planted = (widths.index == second_type) & mask.any()
                yield f"{case}: width", f"{summarize_sizes(widths, is_planted):.2f}"


def compare_with_test(
    sizes: pd.Series, against_rest: pd.DataFrame, pairs: pd.DataFrame
) -> tuple[float, str]:
    """Return the rank correlation with the test, and how many significant pairs are reversed."""
    ratios = against_rest.set_index("group")["ratio"][sizes.index]
    is_drawn = pairs["group"].isin(sizes.index) & pairs["reference"].isin(sizes.index)
    significant = pairs[is_drawn & (pairs["pval_adj"] < _SIGNIFICANCE_LEVEL)]
    is_larger = sizes[significant["group"]].to_numpy() > sizes[significant["reference"]].to_numpy()
    n_reversed = (is_larger != (significant["ratio"] > 1)).sum()
    return spearmanr(sizes, ratios).statistic, f"{n_reversed} of {len(significant)}"


def score_real_cells(
    adata: AnnData, dataset: str, figure_directory: Path | None
) -> Iterator[tuple[str, str]]:
    """Yield how well spacing agrees with the tested local radius, and width with the dispersion."""
    references = "rest", "all_pairs"
    for reference in references:
        dm.tl.variability(adata, "cell_type", reference=reference, key_added=reference)
    for method in _METHODS:
        spacings = measure_spacings(adata, method, ["cell_type"])
        save_figure(adata, method, figure_directory, f"{dataset} real")
        for name, sizes, measure in (
            ("spacing", spacings, "local_radius"),
            ("width", measure_widths(adata, method), "dispersion"),
        ):
            tables = [dm.get.variability_df(adata, key=key, measure=measure) for key in references]
            correlation, reversed_pairs = compare_with_test(sizes, *tables)
            yield f"Real cells: rank correlation of {name} with the test", f"{correlation:.2f}"
            yield f"Real cells: significant pairs with reversed {name}", reversed_pairs


def main() -> None:
    """Print a Markdown table. An entry is "densMAP / den-SNE"."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", choices=LOADERS, default=list(LOADERS))
    parser.add_argument("--figures", type=Path, help="directory in which each map is saved")
    args = parser.parse_args()
    plt.switch_backend("agg")
    values_by_check = defaultdict(lambda: defaultdict(list))
    for dataset in args.sets:
        adata = LOADERS[dataset](args.directory)
        add_graph(adata)
        for score_checks in score_simulations, score_real_cells:
            for check, value in score_checks(adata, dataset, args.figures):
                values_by_check[check][dataset].append(value)
    harness.print_table(
        {"Check": check, **{dataset: " / ".join(pair) for dataset, pair in pairs.items()}}
        for check, pairs in values_by_check.items()
    )


if __name__ == "__main__":
    main()
