"""Scores of how well an embedding preserves the densities and neighbors of its representation."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.spatial import KDTree

from .._arrays.selection import sample_indices
from .._backend.cpu import CpuBackend
from .._neighbors.graph import Graph
from .._neighbors.radii import compute_row_radii
from .._neighbors.search.duplicates import find_duplicates
from .._neighbors.search.nearest import drop_self_neighbors, query_neighbors
from .._neighbors.search.results import Neighbors
from .tree import build_query_tree

_LOCAL_NEIGHBOR_COUNT = 15
_WIDE_NEIGHBOR_COUNT = 100
_MAX_SCORED_CELL_COUNT = 5000
_MIN_RELATIVE_RECALL = 0.95
_MIN_RANKED_PAIR_COUNT = 20
# A cell's spacing error counts up to 2-fold. In a cluster of fewer cells than the neighbor count,
# the spacing measures the gap to the next cluster, and would dominate the score.
_MAX_SPACING_RESIDUAL = 2 * np.log(2)


def compute_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Pearson's r over the pairs of finite values, or NaN if either input is constant."""
    is_finite = np.isfinite(first) & np.isfinite(second)
    pair_count = max(is_finite.sum(), 1)
    a = first[is_finite] - first[is_finite].sum() / pair_count
    b = second[is_finite] - second[is_finite].sum() / pair_count
    norm_product = np.sqrt((a * a).sum() * (b * b).sum())
    return float((a * b).sum() / norm_product) if norm_product > 0 else np.nan


def compute_rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    """Return Spearman's ρ over the finite pairs, or NaN if there are too few."""
    is_finite = np.isfinite(first) & np.isfinite(second)
    if np.count_nonzero(is_finite) < _MIN_RANKED_PAIR_COUNT:
        return np.nan
    # Every embedding calls this, and `scipy.stats` takes a third of a second to import.
    ranks = (pd.Series(values[is_finite]).rank().to_numpy() for values in (first, second))
    return compute_correlation(*ranks)


def compute_signed_r2(first: np.ndarray, second: np.ndarray) -> float:
    """Return R² with the sign of the correlation."""
    r = compute_correlation(first, second)
    return r * abs(r)


def compute_spacing_error(target_radii: np.ndarray, embedding_radii: np.ndarray) -> float:
    """Return the geometric SD over cells of the ratio of spacing to target, which is ideally 1.

    Unlike R², it does not depend on the variance of `target_radii`. NaN radii are ignored.
    """
    residuals = embedding_radii - target_radii
    finite_residuals = residuals[np.isfinite(residuals)]
    if not len(finite_residuals):
        return np.nan
    deviations = finite_residuals - np.median(finite_residuals)
    return float(np.exp(deviations.clip(-_MAX_SPACING_RESIDUAL, _MAX_SPACING_RESIDUAL).std() / 2))


class ReferenceNeighbors(NamedTuple):
    """The nearest neighbors of a subsample in the representation, for scoring any embedding."""

    distinct_indices: np.ndarray
    """Indices of the cells without duplicates. The other fields index into this array."""
    cells: np.ndarray
    """Indices of the subsample."""
    edges: np.ndarray
    """Two rows: an index into `cells`, and one of that cell's neighbors."""
    n_neighbors: int
    radii: np.ndarray
    wide_radii: np.ndarray | None = None
    is_biological: bool = False
    """Whether `radii` are the targets of a biological map, which has a spacing error."""

    @classmethod
    def from_points(
        cls, points: np.ndarray, metric: str, cpu: CpuBackend, k: int = _LOCAL_NEIGHBOR_COUNT
    ) -> ReferenceNeighbors:
        """Run an exact search that counts duplicates once. `wide_radii` use `k` neighbors."""
        distinct_indices = find_duplicates(points).first_indices
        if len(distinct_indices) < 3:
            raise ValueError("An embedding cannot be scored on fewer than 3 distinct cells.")
        if len(distinct_indices) < len(points):
            points = points[distinct_indices]
        cells = sample_indices(len(points), _MAX_SCORED_CELL_COUNT)
        search_result = query_neighbors(points, points[cells], min(k + 1, len(points)), cpu, metric)
        neighbors = drop_self_neighbors(search_result, cells)
        local_indices = neighbors.indices[:, :_LOCAL_NEIGHBOR_COUNT]
        n_neighbors = local_indices.shape[1]
        rows = np.repeat(np.arange(len(cells)), n_neighbors)
        return cls(
            distinct_indices=distinct_indices,
            cells=cells,
            edges=np.array([rows, local_indices.ravel()]),
            n_neighbors=n_neighbors,
            radii=compute_row_radii(neighbors.squared_distances[:, :_LOCAL_NEIGHBOR_COUNT]),
            wide_radii=compute_row_radii(neighbors.squared_distances),
        )

    @classmethod
    def from_graph(cls, graph: Graph) -> ReferenceNeighbors:
        """Use the neighbors of `graph`, for an object that has no representation."""
        cells = sample_indices(graph.n_cells, _MAX_SCORED_CELL_COUNT)
        adjacency = graph.neighbors[cells].tocoo()
        is_self_loop = cells[adjacency.row] == adjacency.col
        return cls(
            distinct_indices=np.arange(graph.n_cells),
            cells=cells,
            edges=np.array(adjacency.coords)[:, ~is_self_loop],
            n_neighbors=graph.n_neighbors,
            radii=graph.knn_radii[cells],
        )

    def with_biological_radii(self, radii: np.ndarray) -> ReferenceNeighbors:
        """Return the same neighbors with the target `radii`, which are given for all cells."""
        sampled_radii = radii[self.distinct_indices[self.cells]]
        return self._replace(radii=sampled_radii, wide_radii=sampled_radii, is_biological=True)

    def find_embedding_neighbors(self, tree: KDTree, k: int, cpu: CpuBackend) -> Neighbors:
        """Return the subsample's `k` neighbors in a `tree` of the distinct cells' positions."""
        distances, indices = tree.query(
            tree.data[self.cells], min(k + 1, tree.n), workers=cpu.n_threads
        )
        return drop_self_neighbors(Neighbors(indices, distances**2), self.cells)

    def compare_embedding(self, positions: np.ndarray, cpu: CpuBackend) -> tuple[np.ndarray, float]:
        """Return the subsample's radii in an embedding, and its neighbor recall."""
        tree = build_query_tree(positions[self.distinct_indices])
        embedding_neighbors = self.find_embedding_neighbors(tree, self.n_neighbors, cpu)
        rows, expected_indices = self.edges
        is_recalled = (embedding_neighbors.indices[rows] == expected_indices[:, None]).any(axis=1)
        recall = float(is_recalled.sum() / max(len(is_recalled), 1))
        return compute_row_radii(embedding_neighbors.squared_distances), recall

    def compute_scores(self, positions: np.ndarray, cpu: CpuBackend) -> dict[str, float]:
        """Return an embedding's density R², its neighbor recall, and any spacing error."""
        embedding_radii, recall = self.compare_embedding(positions, cpu)
        scores = {"density": compute_signed_r2(self.radii, embedding_radii), "recall": recall}
        if self.is_biological:
            scores["spacing_error"] = compute_spacing_error(self.radii, embedding_radii)
        return scores


def compute_quality_scores(
    points: np.ndarray,
    positions: np.ndarray,
    cpu: CpuBackend,
    metric: str,
    biological_radii: np.ndarray | None = None,
) -> dict[str, float]:
    """Return the scores of `tl.embedding_quality`. `biological_radii` replace those of `points`."""
    reference = ReferenceNeighbors.from_points(points, metric, cpu, _WIDE_NEIGHBOR_COUNT)
    if biological_radii is not None:
        reference = reference.with_biological_radii(biological_radii)
    assert reference.wide_radii is not None
    local_scores = reference.compute_scores(positions, cpu)
    tree = build_query_tree(positions[reference.distinct_indices])
    wide_neighbors = reference.find_embedding_neighbors(tree, _WIDE_NEIGHBOR_COUNT, cpu)
    wide_embedding_radii = compute_row_radii(wide_neighbors.squared_distances)
    query_distance = np.median(np.sqrt(wide_neighbors.squared_distances[:, -1]))
    neighbor_counts = tree.query_ball_point(
        tree.data[reference.cells], query_distance, return_length=True, workers=cpu.n_threads
    )
    scores = {
        "density": local_scores["density"],
        "density_wide": compute_signed_r2(reference.wide_radii, wide_embedding_radii),
        "recall": local_scores["recall"],
        "count_correlation": compute_correlation(reference.radii, np.log(neighbor_counts)),
    }
    if biological_radii is not None:
        scores["spacing_error"] = local_scores["spacing_error"]
    return scores


def choose_lambda(scores: dict[str, np.ndarray]) -> int:
    """Return the index of the best density R², among the positive λ with nearly the best recall.

    A spacing error takes precedence, because R² is noise if the cells are equally variable.
    """
    merits = 1 / scores["spacing_error"] if "spacing_error" in scores else scores["density"]
    is_positive = scores["dens_lambda"] > 0
    min_recall = _MIN_RELATIVE_RECALL * scores["recall"][is_positive].max(initial=0)
    is_candidate = is_positive & (scores["recall"] >= min_recall)
    return int(np.argmax(np.where(is_candidate, np.nan_to_num(merits), -np.inf)))
