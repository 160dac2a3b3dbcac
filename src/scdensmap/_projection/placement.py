"""Positions of query cells: the mode of the neighbors' positions, plus a calibrated offset.

The mode, called the *anchor*, is biased toward the center of a cluster, because it ignores the
repulsion and the density term. The offsets of the landmarks from their anchors measure that bias.
"""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np
from scipy.spatial import KDTree

from .._backend.cpu import CpuBackend
from .._neighbors.affinities import FuzzyAffinity
from .._neighbors.graph import DEFAULT_NEIGHBOR_COUNT
from .._neighbors.radii import compute_row_radii
from .._neighbors.search.results import Neighbors
from .reference import DistinctCells

OUTLIER_NEIGHBOR_COUNT = 30
_MEAN_SHIFT_STEPS = 8
_NEARBY_LANDMARK_COUNT = 30
_MATCHED_LANDMARK_COUNT = 9
# Offsets are underestimated for two reasons: their median is shorter than a typical offset, and
# each landmark attracted its neighbors when the reference was optimized.
_OFFSET_GAIN = 1.5
_MAX_BANDWIDTH_RATIO = 3
_CELLS_PER_CHUNK = 1024


class NeighborhoodStatistics(NamedTuple):
    """Statistics of each cell's neighbors in the reference."""

    anchors: np.ndarray
    """The mode of the neighbors' positions."""
    bandwidths: np.ndarray
    """The typical distance between the neighbors' positions, as a column."""
    radii: np.ndarray
    relative_radii: np.ndarray
    """The cell's radius minus the mean radius of its neighbors, as in the local outlier factor."""


def _find_modes(positions: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the weighted mode of each cell's neighbors by mean shift, and the bandwidth used.

    The mean would fall between clusters if the neighbors are in two. `positions` has the shape
    (dimensions, neighbors, cells), so that every operation is vectorized over cells.
    """
    _, n_neighbors, n_cells = positions.shape
    squared_distances = reduce(np.add, ((axis[:, None] - axis) ** 2 for axis in positions))
    pair_distances = squared_distances[np.triu_indices(n_neighbors, 1)]
    median_distances = np.sort(pair_distances.T, axis=1)[:, len(pair_distances) // 2]
    squared_bandwidths = median_distances / 2 + np.float32(1e-12)

    # Start at the neighbor with the lowest weighted log distance to the other neighbors.
    costs = np.einsum("ijc,jc->ic", np.log(squared_distances + squared_bandwidths), weights)
    modes = positions[:, costs.argmin(axis=0), np.arange(n_cells)]
    for _ in range(_MEAN_SHIFT_STEPS):
        squared_offsets = ((positions - modes[:, None]) ** 2).sum(axis=0)
        shift_weights = weights / (squared_bandwidths + squared_offsets)
        modes = (shift_weights * positions).sum(axis=1) / shift_weights.sum(axis=0)
    return modes.T, np.sqrt(squared_bandwidths)[:, None]


def compute_neighborhood_statistics(
    neighbors: Neighbors, reference: DistinctCells, n_radius_neighbors: int, cpu: CpuBackend
) -> NeighborhoodStatistics:
    """Return the statistics of each row of `neighbors`. Radii use `n_radius_neighbors` columns."""
    positions = reference.positions.astype(np.float32, copy=False)

    def compute_chunk(start: int, chunk_cpu: CpuBackend) -> NeighborhoodStatistics:
        rows = slice(start, start + _CELLS_PER_CHUNK)
        indices = neighbors.indices[rows]
        squared_distances = neighbors.squared_distances[rows]
        anchor_indices = indices[:, :DEFAULT_NEIGHBOR_COUNT]
        anchor_distances = squared_distances[:, :DEFAULT_NEIGHBOR_COUNT]
        affinity = FuzzyAffinity(anchor_indices.shape[1])
        weights = affinity.compute_directed_weights(anchor_distances, chunk_cpu)
        # The order of a sum depends on the chunk's size, which float32 would show in the result.
        anchors, bandwidths = _find_modes(
            np.ascontiguousarray(positions.take(anchor_indices, axis=0).T, np.float64),
            np.ascontiguousarray(weights.T, np.float64),
        )
        mean_neighbor_radii = reference.radii[indices[:, :OUTLIER_NEIGHBOR_COUNT]].mean(axis=1)
        return NeighborhoodStatistics(
            anchors,
            bandwidths,
            radii=compute_row_radii(squared_distances[:, :n_radius_neighbors]),
            relative_radii=compute_row_radii(anchor_distances) - mean_neighbor_radii,
        )

    chunks = cpu.map_jobs(compute_chunk, range(0, len(neighbors.indices), _CELLS_PER_CHUNK))
    return NeighborhoodStatistics._make(
        np.concatenate(arrays) for arrays in zip(*chunks, strict=True)
    )


def compute_positions(
    query: NeighborhoodStatistics,
    landmarks: NeighborhoodStatistics,
    landmark_offsets: np.ndarray,
    anchor_tree: KDTree,
) -> np.ndarray:
    """Return each anchor plus the median offset of the nearby landmarks with a similar radius.

    `anchor_tree` indexes the landmarks' anchors, and `landmark_offsets` are relative to them.
    """
    ranks = np.arange(1, min(_NEARBY_LANDMARK_COUNT, len(landmark_offsets)) + 1)
    _, nearby_indices = anchor_tree.query(query.anchors, ranks)
    radius_differences = abs(landmarks.radii[nearby_indices] - query.radii[:, None])
    matched_columns = np.argsort(radius_differences)[:, :_MATCHED_LANDMARK_COUNT]
    matched_indices = np.take_along_axis(nearby_indices, matched_columns, axis=1)
    # The offset of a landmark from a much wider cluster would move the cell out of its cluster.
    max_bandwidths = _MAX_BANDWIDTH_RATIO * query.bandwidths[:, None]
    damping = np.minimum(max_bandwidths / landmarks.bandwidths[matched_indices], 1)
    sorted_offsets = np.sort(landmark_offsets[matched_indices] * damping, axis=1)
    median_offsets = sorted_offsets[:, sorted_offsets.shape[1] // 2]
    return (query.anchors + _OFFSET_GAIN * median_offsets).astype(np.float32)
