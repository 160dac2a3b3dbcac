"""Positions for labels on the data, by a greedy search over the bins of a panel.

General label placers know only one point per label, so they move a label onto another group's
cells, where it reads as that group's name. This search knows each group's area.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy import ndimage

_BINS_PER_SIDE = 128
# In bins: the smoothing that connects a group's cells, and the shortest leader line.
_SMOOTHING_SIGMA = 2
_MIN_LEADER_LENGTH = 3
# Components end where the density falls below a fraction of a low quantile over the group's cells.
# A higher quantile would drop a diffuse component beside compact ones.
_DENSITY_QUANTILE = 0.1
_MIN_DENSITY_FRACTION = 0.25
# A label without a leader is centered where its group has this fraction of its peak visibility.
_MIN_VISIBILITY_FRACTION = 0.7
_LEADER_SAMPLE_COUNT = 16
_PASS_COUNT = 2
# Costs are relative to that of hiding the largest component of one group. Offsets are in
# panel lengths.
_LEADER_COST = 0.7
_OFF_CENTER_COST = 1.5
_OFFSET_COST = 2
_SQUARED_OFFSET_COST = 15
_CROSSING_COST = 3
# A label may cover its own cells instead of getting a leader, unless they fill fewer bins.
_OWN_CELL_DISCOUNT = 0.6
_MIN_COVERED_CORE_BIN_COUNT = 20
_OVERLAP_COST = 1000


class Placement(NamedTuple):
    """The center of a label, and the cell that its leader line points to, if it needs one."""

    center: np.ndarray
    anchor: np.ndarray | None


class _Region(NamedTuple):
    """The largest connected component of a group. Pairs are (x, y), and images are indexed so."""

    anchor_row: int
    anchor_bin: np.ndarray
    visibility: np.ndarray
    """The smoothed fraction of the component's cells in each bin, relative to the anchor's."""
    occupied_bins: np.ndarray
    """The flat indices of all of the group's bins."""
    fractions: np.ndarray
    """The group's fraction of the cells in each of `occupied_bins`."""

    @property
    def is_core(self) -> np.ndarray:
        """The bins at which a label can be centered without a leader line."""
        return self.visibility >= _MIN_VISIBILITY_FRACTION

    @property
    def occlusion_costs(self) -> np.ndarray:
        """The cost of covering each of `occupied_bins`. It sums to 1 over the component."""
        is_largest = self.visibility.flat[self.occupied_bins] > 0
        areas = np.where(is_largest, self.fractions[is_largest].sum(), self.fractions.sum())
        return self.fractions / areas


def place_labels(
    positions: np.ndarray,
    rows_by_label: list[np.ndarray],
    label_sizes: np.ndarray,
    panel_size: np.ndarray,
) -> list[Placement]:
    """Return a placement for each label. Labels overlap only if no free position is left.

    All lengths have one unit. The rows of `positions` that `rows_by_label` lists must be
    non-negative and below `panel_size`.
    """
    bin_width = panel_size.max() / _BINS_PER_SIDE
    shape = tuple(np.ceil(panel_size / bin_width).astype(int))
    bins_by_label = [
        np.ravel_multi_index(tuple((positions[rows] // bin_width).astype(int).T), shape, "clip")
        for rows in rows_by_label
    ]
    total_counts = np.bincount(np.concatenate(bins_by_label), minlength=np.prod(shape))
    regions = [
        _find_region(rows, bins, total_counts.reshape(shape))
        for rows, bins in zip(rows_by_label, bins_by_label, strict=True)
    ]
    # A box has an odd number of bins on each axis, so that it has a center.
    half_sizes = np.ceil(label_sizes / bin_width / 2 - 0.5).astype(int)
    # A greedy search depends on its order. Small groups and wide labels have the fewest positions.
    sort_keys = [region.is_core.sum() for region in regions], -half_sizes[:, 0]
    searches = [
        _LabelSearch(regions, half_sizes, np.argsort(key, kind="stable")) for key in sort_keys
    ]
    search = min(searches, key=lambda search: search.costs.sum())
    return [
        Placement(
            (search.centers[index] + 0.5) * bin_width,
            None if search.is_on_core(index) else positions[region.anchor_row],
        )
        for index, region in enumerate(regions)
    ]


def _find_region(rows: np.ndarray, bins: np.ndarray, total_counts: np.ndarray) -> _Region:
    """Return the region of the group whose cells are `rows`, with the flat bin indices `bins`."""
    counts = np.bincount(bins, minlength=total_counts.size).reshape(total_counts.shape)
    density = ndimage.gaussian_filter(counts.astype(float), _SMOOTHING_SIGMA)
    threshold = _MIN_DENSITY_FRACTION * np.quantile(density.flat[bins], _DENSITY_QUANTILE)
    components, _ = ndimage.label(density > threshold)
    is_largest = components == 1 + np.bincount(components.flat[bins])[1:].argmax()

    fractions = counts / np.maximum(total_counts, 1)
    # Smoothing in proportion to the component's width puts the maximum in its interior.
    sigma = np.sqrt(is_largest.sum()) / 6
    visibility = is_largest * ndimage.gaussian_filter(
        fractions * is_largest, sigma, mode="constant"
    )
    anchor = visibility.flat[bins].argmax()
    occupied_bins = np.flatnonzero(counts)
    return _Region(
        rows[anchor],
        np.array(np.unravel_index(bins[anchor], counts.shape)),
        (visibility / visibility.flat[bins[anchor]]).astype(np.float32),
        occupied_bins,
        fractions.flat[occupied_bins],
    )


class _LabelSearch:
    """A search that moves one label at a time, in `order`. Later passes know all other labels."""

    def __init__(self, regions: list[_Region], half_sizes: np.ndarray, order: np.ndarray) -> None:
        self.regions = regions
        self.half_sizes = half_sizes
        self.centers: dict[int, np.ndarray] = {}
        self.shape = regions[0].is_core.shape
        self.grid = np.moveaxis(np.indices(self.shape), 0, -1)
        self.box_counts, self.leader_counts, self.occlusion_costs = np.zeros((3, *self.shape))
        for region in regions:
            self.occlusion_costs.flat[region.occupied_bins] += region.occlusion_costs
        self.is_occupied = self.occlusion_costs > 0
        for region in regions:
            self.occlusion_costs[tuple(region.anchor_bin)] += _CROSSING_COST
        self.costs = np.zeros(len(regions))
        for index in np.tile(order, _PASS_COUNT):
            self._move_label(index)

    def is_on_core(self, index: int) -> bool:
        """Return whether the label is centered on its own cells, and needs no leader line."""
        return bool(self.regions[index].is_core[tuple(self.centers[index])])

    def _move_label(self, index: int) -> None:
        """Move a label to its best bin, and record what it covers there."""
        if index in self.centers:
            self._update_counts(index, -1)
        costs = self._compute_costs(index)
        self.centers[index] = np.array(np.unravel_index(costs.argmin(), self.shape))
        self.costs[index] = costs.min()
        self._update_counts(index, 1)

    def _update_counts(self, index: int, change: int) -> None:
        center = self.centers[index]
        is_in_box = (abs(self.grid - center) <= self.half_sizes[index]).all(axis=-1)
        self.box_counts[is_in_box] += change
        if not self.is_on_core(index):
            self.leader_counts[self._sample_leaders(index, center, _BINS_PER_SIDE)] += change

    def _find_leader_ends(self, index: int, centers: np.ndarray) -> np.ndarray:
        """Return the bin nearest to the anchor in the label's box, for each of `centers`."""
        half_size = self.half_sizes[index]
        return np.clip(self.regions[index].anchor_bin, centers - half_size, centers + half_size)

    def _sample_leaders(
        self, index: int, centers: np.ndarray, sample_count: int
    ) -> tuple[np.ndarray, ...]:
        """Return the x and y indices of bins along the leader line to each of `centers`."""
        ends = self._find_leader_ends(index, centers)
        samples = np.linspace(self.regions[index].anchor_bin + 0.5, ends + 0.5, sample_count)
        return tuple(np.moveaxis(samples.astype(int), -1, 0))

    def _compute_costs(self, index: int) -> np.ndarray:
        """Return the cost of centering a label at each bin, given the other labels."""
        region = self.regions[index]
        costs = self._compute_box_costs(index)
        is_core = region.is_core
        costs += np.where(is_core, _OFF_CENTER_COST * (1 - region.visibility), _LEADER_COST)
        # A leader only adds cost, so it matters only where it could still beat the core.
        needs_leader = ~is_core & (costs < costs[is_core].min())
        costs[needs_leader] += self._compute_leader_costs(index, self.grid[needs_leader])
        costs[~is_core & ~needs_leader] = np.inf
        return costs

    def _compute_box_costs(self, index: int) -> np.ndarray:
        """Return the cost of what a label would cover, if centered at each bin."""
        region = self.regions[index]
        box_shape = 2 * self.half_sizes[index] + 1
        # A box pays for the fraction of its area that lies on other groups, where it may mislead.
        other_fractions = self.is_occupied.astype(float)
        other_fractions.flat[region.occupied_bins] -= region.fractions
        bin_costs = self.occlusion_costs + other_fractions / box_shape.prod()
        bin_costs[tuple(region.anchor_bin)] -= _CROSSING_COST
        if region.is_core.sum() >= _MIN_COVERED_CORE_BIN_COUNT:
            bin_costs.flat[region.occupied_bins] -= _OWN_CELL_DISCOUNT * region.occlusion_costs
        bin_costs += _OVERLAP_COST * self.box_counts
        bin_costs += _CROSSING_COST * self.leader_counts / box_shape.min()
        # The bins outside the panel count as overlap.
        return box_shape.prod() * ndimage.uniform_filter(
            bin_costs, box_shape, mode="constant", cval=_OVERLAP_COST
        )

    def _compute_leader_costs(self, index: int, centers: np.ndarray) -> np.ndarray:
        """Return the cost of the length and the crossings of the leader to each of `centers`."""
        anchor_bin = self.regions[index].anchor_bin
        lengths = np.linalg.norm(self._find_leader_ends(index, centers) - anchor_bin, axis=-1)
        # Of two equally long leaders, the one that ends at the middle of the label is clearer.
        distances = np.linalg.norm(centers - anchor_bin, axis=-1)
        offsets = (0.8 * lengths + 0.2 * distances) / _BINS_PER_SIDE
        # Without the quadratic term, one long leader would displace the labels in its way.
        costs = _OFFSET_COST * offsets + _SQUARED_OFFSET_COST * offsets**2
        costs[lengths < _MIN_LEADER_LENGTH] += _OVERLAP_COST / 2
        # Dilation keeps a thin line from passing between two samples.
        obstacles = ndimage.maximum_filter(self.leader_counts, 3) / 4 + self.box_counts
        crossings = obstacles[self._sample_leaders(index, centers, _LEADER_SAMPLE_COUNT)]
        return costs + _CROSSING_COST * crossings.max(axis=0)
