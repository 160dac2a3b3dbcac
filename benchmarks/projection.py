"""Hold out 20% of each dataset's cells, project them, and compare with a joint embedding.

    python -m benchmarks.projection FILE.npz ... [--method densne]

A width ratio is a group's width among the query cells divided by its width among the reference
cells, for groups with at least 60 query cells. The joint embedding shows the range that sampling
noise alone causes.
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import numpy as np
from anndata import AnnData
from sklearn.neighbors import KNeighborsClassifier

import scdensmap as dm
from benchmarks import harness
from tests.helpers import compute_correlation, compute_group_widths

_MIN_QUERY_GROUP_SIZE = 60


def _project_query(
    points: np.ndarray, labels: np.ndarray, is_query: np.ndarray, method: str
) -> tuple[AnnData, AnnData]:
    """Return the projected query and the embedded reference."""
    reference = harness.make_labeled_graph_adata(points[~is_query], labels[~is_query])
    getattr(dm.tl, method)(reference)
    query = AnnData(obsm={"X_pca": points[is_query]}, shape=(is_query.sum(), 0))
    dm.tl.project(query, reference, basis=method)
    return query, reference


def evaluate_dataset(path: Path, method: str) -> harness.Row:
    """Return one dataset's row of the table."""
    points, labels = harness.load_labeled_points(path)
    is_query = np.random.default_rng(0).random(len(points)) < 0.2
    query_labels = labels[is_query]
    reference_labels = labels[~is_query]
    query_groups, query_counts = np.unique(query_labels, return_counts=True)
    measured_groups = query_groups[query_counts >= _MIN_QUERY_GROUP_SIZE]

    def compute_widths(positions: np.ndarray, cell_labels: np.ndarray) -> np.ndarray:
        is_measured = np.isin(cell_labels, measured_groups)
        return compute_group_widths(positions[is_measured], cell_labels[is_measured])

    def format_scores(query_positions: np.ndarray, reference_positions: np.ndarray) -> str:
        classifier = KNeighborsClassifier(15).fit(reference_positions, reference_labels)
        accuracy = classifier.score(query_positions, query_labels)
        if not len(measured_groups):
            return f"{accuracy:.3f}, no group of {_MIN_QUERY_GROUP_SIZE} cells"
        query_widths = compute_widths(query_positions, query_labels)
        ratios = query_widths / compute_widths(reference_positions, reference_labels)
        return f"{accuracy:.3f}, {ratios.min():.2f} to {ratios.max():.2f}"

    embedding_key = f"X_{method}"
    radius_key = f"{method}_radius_original"
    outlier_key = f"{method}_outside"
    joint = harness.make_labeled_graph_adata(points, labels)
    getattr(dm.tl, method)(joint)
    joint_positions = joint.obsm[embedding_key]
    query, reference = _project_query(points, labels, is_query, method)
    projected_entry = format_scores(query.obsm[embedding_key], reference.obsm[embedding_key])
    joint_entry = format_scores(joint_positions[is_query], joint_positions[~is_query])
    radius_correlation = compute_correlation(query.obs[radius_key], joint.obs[radius_key][is_query])

    return {
        "Set": path.stem,
        "Projected": projected_entry,
        "Joint embedding": joint_entry,
        "Correlation of radii": f"{radius_correlation:.3f}",
        "Flagged": f"{query.obs[outlier_key].mean():.1%}",
    }


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--method", choices=["densmap", "densne"], default="densmap")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_table(evaluate_dataset(path, args.method) for path in args.paths)


if __name__ == "__main__":
    main()
