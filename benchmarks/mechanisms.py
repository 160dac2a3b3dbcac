"""Disable each mechanism of the default densMAP, and print the scores without it.

    python -m benchmarks.mechanisms FILE.npz ... [--seeds N]

The first table holds the mean scores over the files, and over runs that each have their own seed,
row order and neighbor search. `disparity` compares those runs. The last column compares the first
with one more run, whose points have a relative noise of 1e-6, as after a repeated PCA. The second
table holds the scores of the simulated artifacts that the mechanisms prevent.
"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import ModuleType
from unittest.mock import patch

import numpy as np
import pandas as pd
from anndata import AnnData

import scdensmap as dm
from benchmarks import harness
from benchmarks.compare import compute_label_purity, compute_layout_score
from scdensmap._backend.cpu import CpuBackend
from scdensmap._embedding import constants
from scdensmap._embedding.quality import ReferenceNeighbors, compute_signed_r2
from scdensmap._embedding.scaling import group_radii
from tests.helpers import compute_knn_radii
from tests.simulators import artifact_scores
from tests.simulators.shapes import LabeledPoints, simulate_gaussians, simulate_sheet

_CPU = CpuBackend(1)
_ROUNDING_NOISE = 1e-6


@dataclass(frozen=True)
class Variant:
    """Options of `tl.densmap`, and overrides of the constants in `module`."""

    overrides: Mapping[str, float] = field(default_factory=dict)
    options: Mapping[str, object] = field(default_factory=dict)
    module: ModuleType = constants

    def compute_positions(self, adata: AnnData, seed: int, **options: object) -> np.ndarray:
        """Embed an object from `make_shuffled_adata`, and return positions in the input's order."""
        with ExitStack() as stack:
            for name, value in self.overrides.items():
                stack.enter_context(patch.object(self.module, name, value))
            dm.tl.densmap(adata, random_state=seed, **self.options, **options)
        return adata.obsm["X_densmap"][adata.obs["input_index"].argsort()]


VARIANTS = {
    "default": Variant(),
    "no stress arrangement": Variant(options={"init_pos": "spectral"}),
    "no coarse gravity": Variant({"COARSE_GRAVITY": 0.0}),
    "no base gravity": Variant({"BASE_GRAVITY": 0.0}),
    "no gap widening": Variant({"MAX_GAP_EXPANSION": 1.0}),
    "no packing": Variant({"MAX_PACKED_FRACTION": 0.0}),
    "no bandwidth feedback": Variant({"UMAP_BANDWIDTH_GAIN": 0.0}),
    "no slope magnification": Variant({"MAX_SLOPE": 1.0}),
    "no contraction": Variant({"UMAP_CONTRACTION_WEIGHT": 0.0}),
    "no crowding": Variant({"CROWDING_WEIGHT": 0.0}),
    "no local samples": Variant({"LOCAL_REPULSION_FRACTION": 0.0}),
    "no winsorizing": Variant({"MAX_RADIUS_Z_SCORE": 1e6}),
}
_SCALING_VARIANTS = {
    "scale_by": Variant(options={"scale_by": "label"}),
    "scale_by, no rare group inflation": Variant(
        {"RARE_GROUP_SIZE_RATIO": np.inf}, {"scale_by": "label"}, group_radii
    ),
}


def make_shuffled_adata(points: np.ndarray, labels: np.ndarray, seed: int) -> AnnData:
    """Return the cells in an order that depends on `seed`, with a graph from `pp.neighbors`."""
    order = np.random.default_rng(seed).permutation(len(points))
    adata = harness.make_labeled_graph_adata(points[order].astype(np.float32), labels[order])
    adata.obs["input_index"] = order
    return adata


def score_dataset(path: Path, seed_count: int) -> pd.DataFrame:
    """Return a row of scores for each variant on the data set in `path`."""
    points, labels = harness.load_labeled_points(path)
    codes = pd.factorize(labels)[0]
    reference = ReferenceNeighbors.from_points(points, "euclidean", _CPU)
    adatas = [make_shuffled_adata(points, labels, seed) for seed in range(seed_count)]
    factors = np.random.default_rng(0).normal(1, _ROUNDING_NOISE, points.shape)
    rounded_adata = make_shuffled_adata(points * factors, labels, seed_count)

    rows = {}
    for name, variant in VARIANTS.items():
        embeddings = [variant.compute_positions(adata, seed) for seed, adata in enumerate(adatas)]
        rounded_positions = variant.compute_positions(rounded_adata, seed_count)
        row = pd.DataFrame(
            {
                **reference.compute_scores(positions, _CPU),
                "purity": compute_label_purity(positions, codes),
                "coverage": artifact_scores.compute_coverage(positions),
                "layout": compute_layout_score(points, positions),
                "separation": artifact_scores.compute_separation(positions, codes),
            }
            for positions in embeddings
        ).mean()
        row["disparity"] = artifact_scores.compute_disparity(embeddings)
        row["with rounding"] = artifact_scores.compute_disparity([embeddings[0], rounded_positions])
        rows[name] = row
    return pd.DataFrame(rows).T


def simulate_rare_attached_group() -> LabeledPoints:
    """Return four clusters of 3,000 cells, and one of 100 cells that is adjacent to the first."""
    points, labels = simulate_gaussians([3000] * 4 + [100], [1] * 5, center_sd=1)
    offset = points[labels == 0].mean(axis=0) - points[labels == 4].mean(axis=0)
    points[labels == 4] += offset + 5 * np.eye(points.shape[1])[0]
    return points, labels


def simulate_outliers() -> LabeledPoints:
    """Return a cluster of 5,000 cells, and 10 concentric cells with 5 times its width."""
    return simulate_gaussians([5000, 10], [1, 5], center_sd=0)


def compute_extent_ratio(positions: np.ndarray) -> float:
    """Return the maximum distance from the median position, over the median distance."""
    distances = np.linalg.norm(positions - np.median(positions, axis=0), axis=1)
    return distances.max() / np.median(distances)


def score_artifact(
    title: str,
    cells: LabeledPoints,
    compute_score: Callable[[list[np.ndarray]], float],
    variant_names: list[str],
    *,
    seed_count: int,
    **options: object,
) -> Iterator[harness.Row]:
    """Yield the score of each variant's embeddings of `cells`, beside that of the first."""
    adatas = [make_shuffled_adata(*cells, seed) for seed in range(seed_count)]
    baseline_score, *scores = (
        compute_score(
            [
                (VARIANTS | _SCALING_VARIANTS)[name].compute_positions(adata, seed, **options)
                for seed, adata in enumerate(adatas)
            ]
        )
        for name in variant_names
    )
    for name, score in zip(variant_names[1:], scores, strict=True):
        yield {
            "Variant": name,
            "Score": title,
            "With": f"{baseline_score:.3g}",
            "Without": f"{score:.3g}",
        }


def average_score(
    compute_score: Callable[..., float], *arguments: object
) -> Callable[[list[np.ndarray]], float]:
    """Return a function that averages `compute_score(positions, *arguments)` over embeddings."""
    return lambda embeddings: np.mean([compute_score(x, *arguments) for x in embeddings])


def score_simulations(seed_count: int) -> Iterator[harness.Row]:
    """Yield each mechanism's artifact score, with the mechanism and without it."""
    score = partial(score_artifact, seed_count=seed_count)

    cells = simulate_gaussians([100, 200, 400, 800, 1600, 3200], [1] * 6, center_sd=30)
    layout_score = average_score(partial(compute_layout_score, cells[0]))
    names = ["default", "no stress arrangement"]
    yield from score("layout of distant clusters", cells, layout_score, names)
    coverage = average_score(artifact_scores.compute_coverage)
    yield from score("coverage of distant clusters", cells, coverage, ["default", "no packing"])
    collapse_score = average_score(artifact_scores.compute_collapse_score, cells[1])
    names = ["default", "no local samples"]
    yield from score("width ratio of equally wide clusters", cells, collapse_score, names)
    yield from score("the same with `dens_lambda=0`", cells, collapse_score, names, dens_lambda=0)

    cells = simulate_gaussians([800] * 10, [1] * 10, center_sd=0.8, n_dims=20)
    gap_score = average_score(artifact_scores.compute_gap_score, cells[1])
    yield from score("gaps of close clusters", cells, gap_score, ["default", "no gap widening"])
    names = ["default", "no stress arrangement", "no coarse gravity", "no base gravity"]
    yield from score("disparity of close clusters", cells, artifact_scores.compute_disparity, names)

    cells = simulate_gaussians([5000], [1], center_sd=0, n_dims=50)
    radii = compute_knn_radii(cells[0])
    density = average_score(lambda x: compute_signed_r2(radii, compute_knn_radii(x)))
    names = ["default", "no slope magnification", "no bandwidth feedback", "no crowding"]
    yield from score("density of a Gaussian in 50 dimensions", cells, density, names)

    points = simulate_sheet()
    cells = points, np.zeros(len(points), int)
    hole_score = average_score(artifact_scores.compute_hole_score, points)
    yield from score("holes in a sheet", cells, hole_score, ["default", "no crowding"])

    extent_ratio = average_score(compute_extent_ratio)
    names = ["default", "no winsorizing"]
    yield from score("extent with outliers", simulate_outliers(), extent_ratio, names)

    cells = simulate_rare_attached_group()
    width_ratio = average_score(artifact_scores.compute_collapse_score, cells[1])
    names = ["scale_by", "scale_by, no rare group inflation"]
    yield from score("width ratio with a rare, attached group", cells, width_ratio, names)


def main() -> None:
    """Print two Markdown tables."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--seeds", type=int, default=2, help="runs per variant, at least 2")
    args = parser.parse_args()
    if args.seeds < 2:
        parser.error("--seeds must be at least 2, because disparity compares runs.")
    means = sum(score_dataset(path, args.seeds) for path in args.paths) / len(args.paths)
    entries = means.map("{:.3f}".format).reset_index(names="Variant")
    harness.print_table(entries.to_dict("records"))
    harness.print_table(score_simulations(args.seeds))


if __name__ == "__main__":
    main()
