"""Computing the distance and connectivity matrices of a k-nearest-neighbor graph."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._backend.cpu import CpuBackend
from .affinities import FuzzyAffinity
from .metrics import SQUARED_METRICS
from .points import PointSet
from .search.nearest import find_neighbors_with_duplicates


class KnnTask(NamedTuple):
    """The inputs of a neighbor search."""

    point_set: PointSet
    n_neighbors: int
    """The number of neighbors per cell, excluding the cell itself."""
    output_metric: str
    """The metric of the returned distances. Cosine, for example, is searched as Euclidean."""
    seed: int


class KnnGraph(NamedTuple):
    """The matrices that Scanpy stores for a graph, and the estimated recall of the search."""

    connectivities: csr_array
    distances: csr_array
    recall: float


def compute_knn_graph(
    task: KnnTask, cpu: CpuBackend, report_progress: Callable[[int], object]
) -> KnnGraph:
    """Search for neighbors, and weight them as UMAP does. `report_progress` takes cell counts."""
    points, search_metric = task.point_set
    neighbors, recall = find_neighbors_with_duplicates(
        points, task.n_neighbors, cpu, search_metric, task.seed, report_progress
    )
    if task.output_metric in SQUARED_METRICS:
        distances = neighbors.squared_distances / SQUARED_METRICS[task.output_metric]
    else:
        distances = np.sqrt(neighbors.squared_distances)
    weights = FuzzyAffinity.compute_weights_from_distances(distances, cpu)
    connectivities = FuzzyAffinity.symmetrize_weights(neighbors.to_matrix(weights), cpu)
    return KnnGraph(connectivities, neighbors.to_matrix(distances), float(recall))
