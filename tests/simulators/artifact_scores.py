"""Scores of artifacts: structure that is present in an embedding and absent from its input."""

from __future__ import annotations

from itertools import combinations

import numpy as np
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree, procrustes
from scipy.spatial.distance import cdist
from sklearn.cluster import HDBSCAN
from sklearn.metrics import adjusted_rand_score
from sklearn.neighbors import kneighbors_graph

import scdensmap as dm
from tests.helpers import compute_group_widths, make_adata


def embed_points(points: np.ndarray, seed: int = 0, **options: object) -> np.ndarray:
    """Shuffle `points` with `seed`, run densMAP, and return positions in the original order."""
    order = np.random.default_rng(seed).permutation(len(points))
    adata = make_adata(points[order].astype(np.float32))
    dm.pp.neighbors(adata)
    dm.tl.densmap(adata, random_state=seed, **options)
    return adata.obsm["X_densmap"][order.argsort()]


def compute_disparity(embeddings: list[np.ndarray]) -> float:
    """Return the mean Procrustes disparity over pairs of embeddings. It is 0 for equal shapes."""
    return np.mean([procrustes(*pair)[2] for pair in combinations(embeddings, 2)])


def compute_coverage(positions: np.ndarray) -> float:
    """Return the occupied fraction of a 40 × 40 grid on the square frame around 2D `positions`.

    The frame omits the outermost 0.1% on each side. A bin needs a tenth of the mean cell count.
    """
    lower, upper = np.quantile(positions, [0.001, 0.999], axis=0)
    normalized = (positions - (lower + upper) / 2) / (upper - lower).max()
    counts, _ = np.histogramdd(normalized, bins=40, range=[(-0.5, 0.5)] * 2)
    return (counts >= max(len(positions) / counts.size / 10, 1)).mean()


def compute_ring_score(positions: np.ndarray) -> float:
    """Return the ratio of the lower to the upper quartile of the distances from the median.

    The score is 0.46 for a Gaussian, 0.58 for a uniform disk, and close to 1 for a ring.
    """
    distances = np.linalg.norm(positions - np.median(positions, axis=0), axis=1)
    lower_quartile, upper_quartile = np.quantile(distances, [0.25, 0.75])
    return lower_quartile / upper_quartile


def compute_tear_score(positions: np.ndarray) -> float:
    """Return the fraction of cells outside the largest component of the 10-neighbor graph."""
    subsample = positions[:: 1 + len(positions) // 2000]
    _, component_labels = connected_components(kneighbors_graph(subsample, 10), connection="strong")
    return 1 - np.bincount(component_labels).max() / len(component_labels)


def compute_separation(positions: np.ndarray, labels: np.ndarray) -> float:
    """Return the adjusted Rand index of `labels` and HDBSCAN clusters of at least 1% of cells."""
    step = 1 + len(labels) // 10_001
    model = HDBSCAN(min_cluster_size=len(labels[::step]) // 100, copy=True)
    return adjusted_rand_score(labels[::step], model.fit_predict(positions[::step]))


def compute_gap_score(positions: np.ndarray, labels: np.ndarray) -> float:
    """Return the mean distance from a group to the nearest group, over the sum of their widths."""
    centers = [np.median(positions[labels == label], axis=0) for label in np.unique(labels)]
    widths = compute_group_widths(positions, labels)
    relative_distances = cdist(centers, centers) / np.add.outer(widths, widths)
    return np.sort(relative_distances, axis=1)[:, 1].mean()


def compute_collapse_score(positions: np.ndarray, labels: np.ndarray) -> float:
    """Return the ratio of the maximum to the minimum group width."""
    widths = compute_group_widths(positions, labels)
    return widths.max() / widths.min()


def compute_hole_score(positions: np.ndarray, points: np.ndarray) -> float:
    """Return the size of the empty regions in the embedding of `points` from `simulate_sheet`.

    The score is the 95th percentile of the distance to the 20th neighbor at midpoints between
    interior cells, divided by the median of that distance at the cells.
    """
    interior_indices = np.flatnonzero((abs(points[:, :2]) < 7.5).all(axis=1))
    starts, ends = positions[np.random.default_rng(0).choice(interior_indices, (2, 3000))]
    tree = KDTree(positions)
    midpoint_distances, _ = tree.query((starts + ends) / 2, [20])
    cell_distances, _ = tree.query(starts, [20])
    return np.quantile(midpoint_distances, 0.95) / np.median(cell_distances)
