"""Compare embeddings with and without `scale_by`, on simulated blobs and labeled datasets.

    python -m benchmarks.sizes [FILE.npz ...] [--method densne] [--seeds 3]

Each entry is formatted as "default / with `scale_by`". Scores are medians over the seeds.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from anndata import AnnData

import scdensmap as dm
from benchmarks import harness
from scdensmap._backend.cpu import CpuBackend
from scdensmap._embedding.quality import ReferenceNeighbors, compute_signed_r2
from tests.simulators.shapes import simulate_unequal_blobs

_CPU = CpuBackend(1)


def _subtract_group_means(values: np.ndarray, labels: np.ndarray) -> np.ndarray:
    group_means = np.bincount(labels, values) / np.maximum(np.bincount(labels), 1)
    return values - group_means[labels]


def score_embedding(
    adata: AnnData, reference: ReferenceNeighbors, method: str, seed: int, scale_by: str | None
) -> dict[str, float]:
    """Compute one embedding, and return its value for each column."""
    getattr(dm.tl, method)(adata, random_state=seed, scale_by=scale_by)
    quality = dm.tl.embedding_quality(adata, method, groupby="label")
    positions = adata.obsm[f"X_{method}"]
    labels = adata.obs["label"].cat.codes.to_numpy()[reference.distinct_indices]
    subsample_labels = labels[reference.cells]
    embedding_radii, _ = reference.compare_embedding(positions, _CPU)
    return {
        "size_error": quality["size_error"],
        "size_error within components": quality["size_error_in_islands"],
        "density within groups": compute_signed_r2(
            _subtract_group_means(reference.radii, subsample_labels),
            _subtract_group_means(embedding_radii, subsample_labels),
        ),
        "recall": quality["recall"],
    }


def generate_rows(paths: list[Path], method: str, seed_count: int) -> Iterator[harness.Row]:
    """Yield the median scores of the blobs and of each file."""
    datasets = {f"blobs in {n} dimensions": simulate_unequal_blobs(n) for n in (2, 10, 50)}
    datasets |= {path.stem: harness.load_labeled_points(path) for path in paths}
    for name, (points, labels) in datasets.items():
        adata = harness.make_labeled_graph_adata(points, labels)
        reference = ReferenceNeighbors.from_points(points, "euclidean", _CPU)
        medians = pd.DataFrame(
            pd.DataFrame(
                score_embedding(adata, reference, method, seed, scale_by)
                for seed in range(seed_count)
            ).median()
            for scale_by in (None, "label")
        )
        entries = {title: harness.format_numbers(pair, ".2f") for title, pair in medians.items()}
        yield {"Set": name, **entries}


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--method", choices=["densmap", "densne"], default="densmap")
    parser.add_argument("--seeds", type=int, default=3)
    args = parser.parse_args()
    harness.print_table(generate_rows(args.paths, args.method, args.seeds))


if __name__ == "__main__":
    main()
