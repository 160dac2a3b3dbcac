"""Time `pp.neighbors` in alternation with Scanpy's, and measure the recall of both graphs.

    python -m benchmarks.search FILE.npz ... [--max-cells 100000] [--seconds 3]

Recall is measured on the 14 nearest neighbors of 2,000 cells, which are sampled independently of
the cells that tune our search. A file with more than `--max-cells` is subsampled.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import scanpy as sc
from anndata import AnnData
from sklearn.neighbors import NearestNeighbors

import scdensmap as dm
from benchmarks import harness
from tests.helpers import make_adata

_NEIGHBORHOOD_SIZE = 15  # The default of both functions. It includes the cell itself.
_RECALL_SUBSAMPLE_SIZE = 2000
_WARM_UP_SHAPE = 9000, 5  # Scanpy's search is exact for fewer cells, and compiles less.


def compute_recalls(points: np.ndarray, graph_adatas: list[AnnData]) -> list[float]:
    """Return the fraction of a subsample's true neighbors that each object's graph contains."""
    cells = np.random.default_rng(1).permutation(len(points))[:_RECALL_SUBSAMPLE_SIZE]
    model = NearestNeighbors(algorithm="brute").fit(points.astype(float))
    true_indices = model.kneighbors(points[cells].astype(float), _NEIGHBORHOOD_SIZE)[1][:, 1:]
    graphs = [adata.obsp["distances"].indices.reshape(len(points), -1) for adata in graph_adatas]
    return [
        (indices[cells, :, None] == true_indices[:, None]).any(axis=1).mean() for indices in graphs
    ]


def generate_rows(
    paths: list[Path], max_cell_count: int, min_peer_seconds: float
) -> Iterator[harness.Row]:
    """Yield the times and the recalls for each dataset."""
    compute_scanpy_graph = partial(sc.pp.neighbors, use="obsm.X_pca")
    compute_scanpy_graph(make_adata(np.random.default_rng(0).random(_WARM_UP_SHAPE, np.float32)))
    for path in paths:
        points, _ = harness.load_labeled_points(path)
        if len(points) > max_cell_count:
            rng = np.random.default_rng(0)
            points = points[np.sort(rng.choice(len(points), max_cell_count, replace=False))]
        adata, peer_adata = make_adata(points), make_adata(points)
        call = partial(dm.pp.neighbors, adata)
        call()
        timing = harness.measure_alternating_calls(
            call, partial(compute_scanpy_graph, peer_adata), min_peer_seconds
        )
        yield {
            "Set": path.stem,
            "Cells": f"{len(points):,}",
            "Seconds": harness.format_numbers([timing.seconds, timing.peer_seconds], ".3g"),
            "Speedup": f"{timing.ratio:.1f}×",
            "Recall": harness.format_numbers(compute_recalls(points, [adata, peer_adata]), ".3f"),
        }


def main() -> None:
    """Print a Markdown table. A pair of entries is "ours / Scanpy's"."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--max-cells", type=int, default=100_000)
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    harness.print_table(generate_rows(args.paths, args.max_cells, args.seconds))


if __name__ == "__main__":
    main()
