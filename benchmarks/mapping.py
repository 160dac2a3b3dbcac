"""Project and label held-out cells from their genes, and compare with a joint PCA.

    python -m benchmarks.mapping [COUNTS.h5ad ...] [--repeats 3]

A file contains raw counts and `cell_type` in `obs`. The first row is PBMC 3k, with the labels of
`tests.simulators.counts`. The reference gets Scanpy's standard preprocessing. An outlier has no
label, so the accuracy counts it as an error.
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

import scdensmap as dm
from benchmarks import harness
from tests.simulators.counts import load_pbmc
from tests.simulators.projection import compute_calibration_error, preprocess_counts


def _embed_reference(reference: ad.AnnData) -> ad.AnnData:
    dm.pp.neighbors(reference)
    dm.tl.densmap(reference)
    return reference


def evaluate_split(counts: ad.AnnData, seed: int) -> dict[str, float]:
    """Return the scores of one random split into reference and query."""
    is_query = np.random.default_rng(seed).random(counts.n_obs) < 0.3
    true_labels = counts.obs["cell_type"][is_query].astype(str)

    reference = _embed_reference(preprocess_counts(counts[~is_query]))
    query = counts[is_query].copy()
    dm.tl.project(query, reference, labels="cell_type")
    is_correct = query.obs["densmap_cell_type"].astype(str) == true_labels
    confidence = query.obs["densmap_cell_type_confidence"]
    query_radius = query.obs["densmap_radius_original"].median()
    reference_radius = reference.obs["densmap_radius_original"].median()

    joint = preprocess_counts(counts)
    joint_query = joint[is_query].copy()
    dm.tl.project(joint_query, _embed_reference(joint[~is_query].copy()), labels="cell_type")
    joint_labels = joint_query.obs["densmap_cell_type"].astype(str)
    return {
        "Accuracy from genes": is_correct.mean(),
        "With a joint PCA": (joint_labels == true_labels).mean(),
        "Calibration error": compute_calibration_error(confidence, is_correct),
        "Flagged": query.obs["densmap_outside"].mean(),
        "Radius, query over reference": np.exp((query_radius - reference_radius) / 2),
    }


def main() -> None:
    """Print a Markdown table of the mean scores over the splits."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="*", type=Path, metavar="COUNTS")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    datasets = {"pbmc3k": load_pbmc()} | {path.stem: ad.read_h5ad(path) for path in args.paths}
    rows = []
    for name, counts in datasets.items():
        scores = pd.DataFrame([evaluate_split(counts, seed) for seed in range(args.repeats)])
        rows.append({"Set": name, **scores.mean().map("{:.3f}".format)})
    harness.print_table(rows)


if __name__ == "__main__":
    main()
