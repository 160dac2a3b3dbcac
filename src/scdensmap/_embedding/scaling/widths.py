"""Group widths: the median distance of a group's cells from their median, in any space."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist

from ..._arrays.selection import sample_indices
from ..._backend.cpu import CpuBackend
from ..._neighbors.search.duplicates import find_duplicates

MIN_GROUP_SIZE = 50
"""The width of a smaller group is too uncertain to be a scaling target."""
MAX_WIDTH_ERROR = 1.2
"""A width that is wrong by more than this factor misleads the reader of a plot."""
# A group's subsample has at most _MAX_SUBSAMPLE_VALUES matrix entries, within these cell counts.
_MAX_SUBSAMPLE_VALUES = 2**21
_MIN_SUBSAMPLE_SIZE = 1000
_MAX_SUBSAMPLE_SIZE = 20_000
_COMPONENT_SUBSAMPLE_SIZE = 1000
_COMPONENT_NEIGHBOR_COUNT = 12
# The distance between two components' medians, divided by the sum of their widths. It is 1.4 for
# uniform discs that touch.
_MIN_COMPONENT_SEPARATION = 1.7
_SCIPY_METRIC_NAMES = {"manhattan": "cityblock"}


def compute_width(
    points: np.ndarray, components: np.ndarray | None = None, metric: str = "euclidean"
) -> float:
    """Return the median distance of `points` from their median, or from their component's."""
    subsets = [points] if components is None else _split_by_label(points, components)
    scipy_metric = _SCIPY_METRIC_NAMES.get(metric, metric)
    distances = [cdist(subset, np.median(subset, axis=0)[None], scipy_metric) for subset in subsets]
    return float(np.median(np.concatenate(distances)))


def _split_by_label(points: np.ndarray, labels: np.ndarray) -> list[np.ndarray]:
    return [points[labels == label] for label in np.unique(labels)]


def _label_knn_components(positions: np.ndarray) -> np.ndarray:
    """Return each cell's strongly connected component in the nearest-neighbor graph."""
    n_cells = len(positions)
    k = _COMPONENT_NEIGHBOR_COUNT
    indices = KDTree(positions).query(positions, k)[1].ravel()
    indptr = k * np.arange(n_cells + 1)
    adjacency = csr_array((np.ones(len(indices)), indices, indptr), (n_cells, n_cells))
    return connected_components(adjacency, connection="strong")[1]


def find_components(positions: np.ndarray) -> np.ndarray | None:
    """Return each cell's component, or None if there is only one.

    The components are those of the nearest-neighbor graph, merged unless they are well separated.
    `positions` must be in random order, because the first rows serve as a subsample.
    """
    subsample = positions[:_COMPONENT_SUBSAMPLE_SIZE]
    knn_labels = _label_knn_components(subsample)
    # A cell without incoming edges forms its own component, so tiny components are ignored.
    is_retained = np.bincount(knn_labels)[knn_labels] >= _COMPONENT_NEIGHBOR_COUNT
    retained_positions = subsample[is_retained]
    retained_labels = np.unique(knn_labels[is_retained], return_inverse=True)[1]
    if not retained_labels.any():
        return None

    subsets = _split_by_label(retained_positions, retained_labels)
    centers = [np.median(subset, axis=0) for subset in subsets]
    widths = [compute_width(subset) for subset in subsets]
    min_distances = _MIN_COMPONENT_SEPARATION * np.add.outer(widths, widths)
    is_adjacent = cdist(centers, centers) <= min_distances
    component_count, merged_labels = connected_components(csr_array(is_adjacent))
    if component_count == 1:
        return None
    nearest_indices = KDTree(retained_positions).query(positions)[1]
    return merged_labels[retained_labels][nearest_indices]


def _shuffle_cells_by_code(codes: np.ndarray) -> list[np.ndarray]:
    """Return the cells of each code from 0 up, in a fixed random order."""
    shuffled_cells = sample_indices(len(codes), len(codes))
    order = np.argsort(codes[shuffled_cells].astype(np.int16), kind="stable")
    boundaries = np.cumsum(np.bincount(codes + 1))[:-1]
    return np.split(shuffled_cells[order], boundaries)[1:]  # drops the code -1


class Group(NamedTuple):
    """The cells with one label, and their width in the representation."""

    code: int
    n_cells: int
    cells: np.ndarray
    """Cell indices in random order: all of them, or a subsample of a very large group."""
    original_width: float
    original_component_width: float
    """The width around the median of each cell's component."""
    components: np.ndarray | None = None
    """Each cell's component in an embedding, if the gaps between components distort the width."""


class Groups(NamedTuple):
    """Labeled cells in their representation. A code of -1 means no label."""

    codes: np.ndarray
    points: np.ndarray | None
    """None if the widths are given, and not measured in a representation."""
    metric: str
    measurable: list[Group]
    """The groups with at least `MIN_GROUP_SIZE` distinct cells and a positive width."""

    @classmethod
    def from_labels(cls, codes: np.ndarray, points: np.ndarray, metric: str) -> Groups:
        """Measure each group's width, on a fixed subsample if the group is very large."""
        subsample_size = _MAX_SUBSAMPLE_VALUES // points.shape[1]
        subsample_size = min(max(subsample_size, _MIN_SUBSAMPLE_SIZE), _MAX_SUBSAMPLE_SIZE)

        measurable = []
        for code, cells in enumerate(_shuffle_cells_by_code(codes)):
            if len(cells) < MIN_GROUP_SIZE:
                continue
            # Copies of a cell count once, or they would make the median distance about 0.
            subsample = cells[:subsample_size]
            subsample = subsample[find_duplicates(points[subsample]).first_indices]
            width = compute_width(points[subsample], metric=metric)
            if len(subsample) >= MIN_GROUP_SIZE and width > 0:
                measurable.append(Group(code, len(cells), subsample, width, width))
        return cls(codes, points, metric, measurable)

    @classmethod
    def from_widths(cls, codes: np.ndarray, widths: np.ndarray) -> Groups:
        """Take the width of each code from `widths`, in which NaN means unknown."""
        measurable = [
            Group(code, len(cells), cells[:_MAX_SUBSAMPLE_SIZE], widths[code], widths[code])
            for code, cells in enumerate(_shuffle_cells_by_code(codes))
            if len(cells) >= MIN_GROUP_SIZE and widths[code] > 0
        ]
        return cls(codes, None, "euclidean", measurable)

    def detect_components(self, positions: np.ndarray, cpu: CpuBackend) -> Groups:
        """Return the groups with their components in an embedding."""

        def add_components(group: Group, _: CpuBackend) -> Group:
            group_positions = positions[group.cells]
            components = find_components(group_positions)
            if components is None:
                return group
            component_width = group.original_width
            if self.points is not None:
                component_width = compute_width(self.points[group.cells], components, self.metric)
            # Compare the scale of the entire group with the scale within its components. The two
            # ratios are cross-multiplied, because a width can be 0.
            group_scale = compute_width(group_positions) * component_width
            component_scale = compute_width(group_positions, components) * group.original_width
            min_scale, max_scale = sorted([group_scale, component_scale])
            if min_scale > 0 and max_scale > MAX_WIDTH_ERROR * min_scale:
                return group._replace(
                    original_component_width=component_width, components=components
                )
            return group

        return self._replace(measurable=cpu.map_jobs(add_components, self.measurable))


def compute_size_error(original_widths: np.ndarray, embedding_widths: np.ndarray) -> float:
    """Return the largest ratio of embedding width to original width, divided by the smallest."""
    ratios = embedding_widths / original_widths
    return float(ratios.max() / ratios.min()) if ratios.min() > 0 else np.inf
