"""Score the artifacts of embeddings, on simulated and on labeled datasets.

    python -m benchmarks.artifacts [FILE.npz ...] [--seeds 10]

Each score is printed for the default embedding and for `dens_lambda=0`. Each seed has its own
order of the cells.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from benchmarks import harness
from tests.simulators.artifact_scores import (
    compute_collapse_score,
    compute_gap_score,
    compute_hole_score,
    compute_ring_score,
    compute_separation,
    compute_tear_score,
    embed_points,
)
from tests.simulators.shapes import simulate_elongated_cluster, simulate_gaussians, simulate_sheet

_MIN_GROUP_SIZE = 50

NamedScores = Iterator[tuple[str, float]]


def score_simulated_cases(seeds: range, **options: object) -> NamedScores:
    """Yield the name and the score of each simulated case."""
    points, labels = simulate_gaussians([500] + [30_000] * 5, [2] + [1] * 5, 30)
    positions = embed_points(points, **options)
    yield (
        "Ring score of 500 variable cells among 150,000",
        compute_ring_score(positions[labels == 0]),
    )

    points, labels = simulate_elongated_cluster()
    embeddings = [embed_points(points, seed, **options) for seed in seeds]
    tear_scores = [compute_tear_score(positions[labels == 0]) for positions in embeddings]
    yield "Fraction detached from an elongated cluster, in the worst run", max(tear_scores)

    points, labels = simulate_gaussians([800] * 10, [1] * 10, 0.8, 20)
    embeddings = [embed_points(points, seed, **options) for seed in seeds]
    separations = [compute_separation(positions, labels) for positions in embeddings]
    yield "Separation of ten close clusters, five of which overlap", np.mean(separations)
    gap_scores = [compute_gap_score(positions, labels) for positions in embeddings]
    yield "Their distance from the nearest, over the sum of the widths", np.mean(gap_scores)

    points, labels = simulate_gaussians([100, 200, 400, 800, 1600, 3200], [1] * 6, 30)
    yield (
        "Width ratio of six equally wide clusters of 100 to 3,200 cells",
        compute_collapse_score(embed_points(points, **options), labels),
    )

    points = simulate_sheet()
    yield "Hole score of an even sheet", compute_hole_score(embed_points(points, **options), points)


def score_dataset(path: Path, seeds: range, **options: object) -> NamedScores:
    """Yield a labeled dataset's scores over `seeds`."""
    points, labels = harness.load_labeled_points(path)
    embeddings = [embed_points(points, seed, **options) for seed in seeds]
    separations = [compute_separation(positions, labels) for positions in embeddings]
    yield f"Separation: {path.stem}", np.mean(separations)
    unique_labels, cell_counts = np.unique(labels, return_counts=True)
    is_fragmented = [
        any(
            compute_tear_score(positions[labels == label]) > 0.2
            for label in unique_labels[cell_counts >= _MIN_GROUP_SIZE]
        )
        for positions in embeddings
    ]
    yield f"Fraction of runs with a fifth of a label detached: {path.stem}", np.mean(is_fragmented)


def score_all_cases(paths: list[Path], seeds: range, **options: object) -> NamedScores:
    """Yield the scores of the simulated cases and of each file."""
    yield from score_simulated_cases(seeds, **options)
    for path in paths:
        yield from score_dataset(path, seeds, **options)


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, metavar="FILE")
    parser.add_argument("--seeds", type=int, default=10)
    args = parser.parse_args()
    seeds = range(args.seeds)
    score_pairs = zip(
        score_all_cases(args.paths, seeds),
        score_all_cases(args.paths, seeds, dens_lambda=0),
        strict=True,
    )
    harness.print_table(
        {"Score": name, "Default": f"{default_score:.2f}", "`dens_lambda=0`": f"{plain_score:.2f}"}
        for (name, default_score), (_, plain_score) in score_pairs
    )


if __name__ == "__main__":
    main()
