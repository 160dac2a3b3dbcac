"""Draw the README's figure: `python docs/make_figure.py`.

The cells are 10x Genomics' "3k PBMCs from a Healthy Donor" (CC BY 4.0). Their types are
model-labelled, with the markers of the first tutorial.
"""

from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import scanpy as sc
from matplotlib.axes import Axes
from scipy.spatial import KDTree

import scdensmap as dm

DOCS_DIRECTORY = Path(__file__).parent
MARKERS = {
    "CD4 T": ["IL7R", "CCR7", "LDHB"],
    "CD8 T": ["CD8A", "GZMK", "CCL5"],
    "NK": ["GNLY", "GZMB", "PRF1"],
    "B": ["MS4A1", "CD79A"],
    "CD14 monocyte": ["CD14", "S100A8"],
    "CD16 monocyte": ["FCGR3A", "MS4A7"],
    "Dendritic": ["FCER1A", "CLEC10A"],
    "Platelet": ["PPBP", "PF4"],
}


def load_cells() -> sc.AnnData:
    """Return the cells that pass quality control, with a graph of their scaled PCs."""
    adata = sc.io.read_h5ad(DOCS_DIRECTORY.parent / "data" / "pbmc3k_counts.h5ad")
    adata.var["mt"] = adata.var_names.str.startswith("MT-")
    sc.pp.calculate_qc_metrics(adata, qc_vars=["mt"], percent_top=None, out=False)
    obs = adata.obs
    passes_qc = obs["n_genes_by_counts"].between(200, 2499) & (obs["pct_counts_mt"] < 5)
    adata = adata[passes_qc, adata.var["n_cells_by_counts"] >= 3].copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    sc.pp.highly_variable_genes(adata, n_top_genes=2000)
    expression = adata[:, adata.var["highly_variable"]].X.toarray()
    adata.obsm["X_pca"] = sc.pp.pca(sc.pp.scale(expression, max_value=10), n_comps=30)
    dm.pp.neighbors(adata)
    return adata


def assign_types(adata: sc.AnnData) -> pd.Series:
    """Return each cell's type, which is the marker set that its cluster expresses most."""
    sc.tl.leiden(adata, flavor="igraph", n_iterations=2)
    genes = [gene for markers in MARKERS.values() for gene in markers]
    means = sc.get.obs_df(adata, [*genes, "leiden"]).groupby("leiden", observed=True).mean()
    relative_means = means / means.max()
    scores = pd.DataFrame({name: relative_means[MARKERS[name]].mean(axis=1) for name in MARKERS})
    return adata.obs["leiden"].astype(str).map(scores.idxmax(axis=1))


def add_type_labels(ax: Axes, positions: np.ndarray, types: pd.Series) -> None:
    """Name each type beside its cells, at the candidate position that is clearest of others."""
    extent = np.ptp(ax.get_xlim())
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    directions = np.column_stack([np.cos(angles), np.sin(angles)])
    offsets = extent * np.vstack(
        [distance * directions for distance in (0.1, 0.15, 0.2, 0.25, 0.3)]
    )
    limits = np.transpose([ax.get_xlim(), ax.get_ylim()])
    fractions = np.linspace(0, 1, 30)[:, None]
    occupied = positions
    for name in types.value_counts(ascending=True).index:
        center = np.median(positions[types == name], axis=0)
        half_size = extent * np.array([0.02 + 0.011 * len(name), 0.04])
        candidates = center + offsets
        overlaps = (abs(occupied - candidates[:, None]) < half_size).all(axis=2).sum(axis=1)
        leaders = center + fractions * offsets[:, None]
        obstacles = np.vstack([positions[types != name], occupied[len(positions) :]])
        clearances, _ = KDTree(obstacles).query(leaders)
        costs = overlaps + (clearances < 0.02 * extent).mean(axis=1)
        is_inside = (candidates - half_size > limits[0]) & (candidates + half_size < limits[1])
        position = candidates[np.where(is_inside.all(axis=1), costs, np.inf).argmin()]
        line = {"arrowstyle": "-", "lw": 0.5, "color": "0.2", "shrinkA": 0}
        ax.annotate(name, center, position, ha="center", va="center", size="small", arrowprops=line)
        label_points = position + (2 * fractions - 1) * [half_size[0], 0]
        occupied = np.vstack([occupied, label_points, center + fractions * (position - center)])


adata = load_cells()
types = assign_types(adata)
figure, axes = plt.subplots(1, 2, figsize=(11, 5.2), layout="compressed")
titles = {
    "graph": "Default densMAP: local radius",
    "biological": 'radius="biological": local variability',
}
for ax, (radius, title) in zip(axes, titles.items(), strict=True):
    dm.tl.densmap(adata, radius=radius)
    dm.pl.densmap(adata, title=title, ax=ax, show=False)
    add_type_labels(ax, adata.obsm["X_densmap"], types)
    ax.set(xlabel="", ylabel="")
figure.savefig(DOCS_DIRECTORY / "two_maps.png", dpi=110, bbox_inches="tight")
