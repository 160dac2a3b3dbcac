"""Projection of query cells into a fixed embedding.

Only the outlier flag depends on other query cells. All other results depend on the cell alone.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._backend.cpu import CpuBackend, limit_blas_threads
from .._embedding.pipeline import compute_kernel_radii
from .._neighbors.graph import DEFAULT_NEIGHBOR_COUNT
from .._neighbors.search.results import Neighbors
from .calibration import Calibration, calibrate_reference
from .labels import KnnClassifier, TransferredLabels, calibrate_votes
from .novelty import ReferenceNeighborhoods, SharedExpression, detect_novel_cells
from .pca import Shrinkage
from .placement import compute_neighborhood_statistics, compute_positions
from .reference import ReferenceEmbedding

# A query cell duplicates its nearest neighbor if their distance is within this fraction of the
# distance to the second neighbor. Recomputed PCs are not exactly equal to the stored ones.
_DUPLICATE_DISTANCE_RATIO = 0.01
_CELLS_PER_CHUNK = 1024


@dataclass(frozen=True)
class Projection:
    """The results for the query cells."""

    positions: np.ndarray
    radii: np.ndarray
    embedding_radii: np.ndarray
    is_outlier: np.ndarray
    labels: dict[str, TransferredLabels]
    biological_radii: np.ndarray | None
    """The mean of the reference's `biological_radii` at each cell's neighbors, if it has them."""


class QueryCells(NamedTuple):
    """The query's points. The other fields are None unless they were computed from its genes."""

    points: np.ndarray
    shrinkage: Shrinkage | None = None
    """The scale of these points relative to the reference's, which is applied to the landmarks."""
    expression: SharedExpression | None = None


class _PlacedCells(NamedTuple):
    """The results that depend on each query cell alone."""

    positions: np.ndarray
    embedding_radii: np.ndarray
    radii: np.ndarray
    outlier_scores: np.ndarray


def _place_cells(
    points: np.ndarray,
    neighbors: Neighbors,
    reference: ReferenceEmbedding,
    calibration: Calibration,
    cpu: CpuBackend,
) -> _PlacedCells:
    """Return the results for the query cells with the given `points` and reference `neighbors`."""
    distinct = reference.distinct_cells
    landmarks = calibration.statistics
    landmark_offsets = distinct.positions[calibration.landmark_indices] - landmarks.anchors
    ranks = np.arange(1, min(reference.n_neighbors, len(reference.positions)) + 1)

    def place_chunk(start: int, chunk_cpu: CpuBackend) -> _PlacedCells:
        rows = slice(start, start + _CELLS_PER_CHUNK)
        chunk_neighbors = neighbors.select_rows(rows)
        statistics = compute_neighborhood_statistics(
            chunk_neighbors, distinct, reference.n_neighbors, chunk_cpu
        )
        positions = compute_positions(
            statistics, landmarks, landmark_offsets, calibration.anchor_tree
        )
        distances = calibration.position_tree.query(positions, ranks)[0]
        scores = calibration.outlier_model.compute_scores(
            points[rows], chunk_neighbors, statistics.relative_radii, distinct.points
        )
        embedding_radii = compute_kernel_radii(distances**2, reference.a, reference.b)
        return _PlacedCells(positions, embedding_radii, statistics.radii, scores)

    with limit_blas_threads():
        chunks = cpu.map_jobs(place_chunk, range(0, len(points), _CELLS_PER_CHUNK))
    return _PlacedCells._make(np.concatenate(arrays) for arrays in zip(*chunks, strict=True))


def _flag_outliers(
    query: QueryCells,
    neighbors: Neighbors,
    scores: np.ndarray,
    reference: ReferenceEmbedding,
    calibration: Calibration,
    cpu: CpuBackend,
) -> np.ndarray:
    """Return a mask of the query cells of a novel type, or with an extreme score of their own."""
    if query.expression is None:
        is_novel = calibration.pooled_model.flag_cells(query.points, neighbors, scores, cpu)
    else:
        is_novel, neighbor_weights = detect_novel_cells(
            query.expression,
            ReferenceNeighborhoods(query.points, reference.distinct_indices[neighbors.indices]),
            reference.distinct_indices[calibration.neighbors.indices],
            reference.points,
            cpu,
        )
        # What similar query cells share is a batch effect or a novel type, which `is_novel` tells.
        scores = scores - np.maximum(neighbor_weights @ scores, 0)
    return is_novel | (scores > calibration.outlier_model.threshold) | ~query.points.any(axis=1)


def _calibrate_radii(
    radii: np.ndarray, reference: ReferenceEmbedding, calibration: Calibration
) -> np.ndarray:
    """Return the query's `radii`, mapped linearly to the scale of the stored radii.

    The map gives the landmarks' radii the mean and SD of their stored radii. The two differ
    because stored radii include reverse neighbors, which query cells do not have.
    """
    stored_radii = reference.distinct_cells.radii[calibration.landmark_indices]
    landmark_radii = calibration.statistics.radii
    slope = stored_radii.std() / (landmark_radii.std() or 1)
    return stored_radii.mean() + slope * (radii - landmark_radii.mean())


def _average_neighbor_values(neighbors: Neighbors, values: np.ndarray) -> np.ndarray:
    """Return the mean of the finite `values` at each query cell's neighbors, or NaN if none is.

    `values` has one element for each distinct reference cell.
    """
    neighbor_values = values[neighbors.indices[:, :DEFAULT_NEIGHBOR_COUNT]]
    is_finite = np.isfinite(neighbor_values)
    with np.errstate(invalid="ignore"):
        return neighbor_values.sum(axis=1, where=is_finite) / is_finite.sum(axis=1)


def _find_reference_duplicates(
    neighbors: Neighbors, reference: ReferenceEmbedding
) -> tuple[np.ndarray, np.ndarray]:
    """Return a mask of the query cells that equal a reference cell, and those cells' indices."""
    tolerances = _DUPLICATE_DISTANCE_RATIO**2 * neighbors.squared_distances[:, 1]
    is_duplicate = neighbors.squared_distances[:, 0] <= tolerances
    return is_duplicate, reference.distinct_indices[neighbors.indices[is_duplicate, 0]]


def _transfer_labels(
    neighbors: Neighbors, reference: ReferenceEmbedding, calibration: Calibration
) -> dict[str, TransferredLabels]:
    if not reference.label_codes:
        return {}
    radii = reference.distinct_cells.radii
    landmark_classifier = KnnClassifier.from_neighbors(calibration.neighbors, radii)
    query_classifier = KnnClassifier.from_neighbors(neighbors, radii)
    labels = {}
    for column, codes in reference.label_codes.items():
        distinct_codes = codes[reference.distinct_indices]
        labels[column] = calibrate_votes(
            query_classifier.count_votes(distinct_codes),
            landmark_classifier.count_votes(distinct_codes),
            distinct_codes[calibration.landmark_indices],
        )
    return labels


def project_cells(query: QueryCells, reference: ReferenceEmbedding, cpu: CpuBackend) -> Projection:
    """Project `query`, whose points have the axes of `reference.points`.

    `reference.has_enough_cells` must be true.
    """
    query = query._replace(points=query.points.astype(reference.points.dtype, copy=False))
    calibration = calibrate_reference(reference, query.shrinkage, cpu)
    neighbors = calibration.query_neighbors(query.points, cpu)
    positions, embedding_radii, radii, scores = _place_cells(
        query.points, neighbors, reference, calibration, cpu
    )
    is_outlier = _flag_outliers(query, neighbors, scores, reference, calibration, cpu)
    radii = _calibrate_radii(radii, reference, calibration)

    is_duplicate, reference_indices = _find_reference_duplicates(neighbors, reference)
    positions[is_duplicate] = reference.positions[reference_indices]
    radii[is_duplicate] = reference.radii[reference_indices]
    embedding_radii[is_duplicate] = reference.embedding_radii[reference_indices]
    is_outlier[is_duplicate] = False

    biological_radii = None
    if reference.biological_radii is not None:
        distinct_values = reference.biological_radii[reference.distinct_indices]
        biological_radii = _average_neighbor_values(neighbors, distinct_values)
        biological_radii[is_duplicate] = reference.biological_radii[reference_indices]

    labels = _transfer_labels(neighbors, reference, calibration)
    return Projection(positions, radii, embedding_radii, is_outlier, labels, biological_radii)
