"""Score and draw the embeddings of labeled datasets.

    python -m benchmarks.compare FILE.npz ... [--methods NAME ...] [--figures DIRECTORY]

A file contains `X`, cells by dimensions, and `labels`. All densMAP methods receive the neighbors
from `pp.neighbors`; the den-SNE methods run their own search.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import scanpy as sc
from anndata import AnnData
from scipy.spatial import KDTree
from scipy.stats import spearmanr

import scdensmap as dm
from benchmarks import harness, peers
from benchmarks.peers import Call
from tests.helpers import compute_group_widths
from tests.simulators.artifact_scores import compute_coverage

_SCORED_CELL_COUNT = 5000
_SCORED_PAIR_COUNT = 50_000
_MIN_GROUP_SIZE = 50


def prepare_embedding_call(tool: Callable[..., object], adata: AnnData, **options: object) -> Call:
    """Return a function that runs `tool` on `adata` and returns the positions."""

    def compute_embedding() -> np.ndarray:
        tool(adata, key_added="embedding", **options)
        return adata.obsm["embedding"]

    return compute_embedding


METHODS: dict[str, Callable[[AnnData], Call]] = {
    "densmap": partial(prepare_embedding_call, dm.tl.densmap),
    "densmap-published": partial(prepare_embedding_call, dm.tl.densmap, objective="published"),
    "manifolds-rs": peers.prepare_manifolds_densmap,
    "umap-learn": peers.prepare_umap_learn_densmap,
    "fastumap": peers.prepare_fastumap_densmap,
    "scanpy-umap": partial(prepare_embedding_call, sc.tl.umap),
    "densne": partial(prepare_embedding_call, dm.tl.densne),
    "manifolds-rs-densne": peers.prepare_manifolds_densne,
}


def compute_layout_score(points: np.ndarray, positions: np.ndarray) -> float:
    """Return the rank correlation of the distances in the two spaces, over random pairs."""
    starts, ends = np.random.default_rng(0).integers(len(points), size=(2, _SCORED_PAIR_COUNT))
    distances = [np.linalg.norm(x[starts] - x[ends], axis=1) for x in (points, positions)]
    return spearmanr(*distances).statistic


def compute_label_purity(positions: np.ndarray, labels: np.ndarray) -> float:
    """Return the fraction of a cell's 15 nearest neighbors in `positions` that have its label."""
    cells = _sample_cells(len(positions))
    _, indices = KDTree(positions).query(positions[cells], range(2, 17))
    return (labels[indices] == labels[cells, None]).mean()


def _sample_cells(cell_count: int) -> np.ndarray:
    return np.random.default_rng(0).permutation(cell_count)[:_SCORED_CELL_COUNT]


def compute_scores(adata: AnnData, positions: np.ndarray) -> dict[str, float]:
    """Return the scores of `tl.embedding_quality`, and five that detect a misleading embedding.

    purity, layout: the results of `compute_label_purity` and `compute_layout_score`.
    evenness: the lower quartile of the local dimension; 2 means smooth, and 1 means filaments.
    size_error: the largest ratio of a group's embedding width to its original width, divided by
    the smallest.
    coverage: the fraction of the square frame that holds cells.
    """
    adata.obsm["scored"] = positions
    quality = dm.tl.embedding_quality(adata, "scored")
    labels = adata.obs["label"].cat.codes.to_numpy()
    distances, _ = KDTree(positions).query(positions[_sample_cells(adata.n_obs)], range(2, 102))
    distance_ratios = (distances**2).mean(axis=1) / (distances[:, :15] ** 2).mean(axis=1)
    local_dimensions = 2 * np.log(101 / 16) / np.log(distance_ratios)

    is_measured = np.bincount(labels)[labels] >= _MIN_GROUP_SIZE
    embedding_widths = compute_group_widths(positions[is_measured], labels[is_measured])
    original_widths = compute_group_widths(adata.obsm["X_pca"][is_measured], labels[is_measured])
    width_ratios = embedding_widths / original_widths
    return {
        **quality[["density", "density_wide", "recall"]],
        "purity": compute_label_purity(positions, labels),
        "evenness": np.quantile(local_dimensions, 0.25),
        "size_error": width_ratios.max() / width_ratios.min(),
        "coverage": compute_coverage(positions),
        "layout": compute_layout_score(adata.obsm["X_pca"], positions),
    }


def save_comparison_plot(adata: AnnData, embeddings: dict[str, np.ndarray], path: Path) -> None:
    """Save a figure with one panel for each embedding."""
    n_panels = len(embeddings)
    figure, axes = plt.subplots(1, n_panels, figsize=(4 * n_panels, 4), squeeze=False)
    for ax, (method, positions) in zip(axes.flat, embeddings.items(), strict=True):
        adata.obsm["scored"] = positions
        dm.pl.densmap(
            adata, basis="scored", color="label", title=method, legend_loc=None, ax=ax, show=False
        )
        ax.set(xlabel="", ylabel="")
    figure.savefig(path, bbox_inches="tight")
    plt.close(figure)


def generate_rows(
    paths: list[Path], methods: list[str], figure_directory: Path | None
) -> Iterator[harness.Row]:
    """Yield the scores of each dataset and method, and save each dataset's figure."""
    for path in paths:
        adata = harness.make_labeled_graph_adata(*harness.load_labeled_points(path))
        embeddings = {method: METHODS[method](adata)() for method in methods}
        for method, positions in embeddings.items():
            scores = compute_scores(adata, positions)
            entries = {name: f"{score:.3f}" for name, score in scores.items()}
            yield {"Set": path.stem, "Method": method, **entries}
        if figure_directory:
            save_comparison_plot(adata, embeddings, figure_directory / f"{path.stem}.png")


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--methods", nargs="+", choices=METHODS, default=["densmap"])
    parser.add_argument("--figures", type=Path)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_table(generate_rows(args.paths, args.methods, args.figures))


if __name__ == "__main__":
    main()
