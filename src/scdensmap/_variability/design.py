"""The design of a comparison: its units, arms and families.

A *unit* is the cells of one group, condition and sample, which are measured together. Along a
trend, it is one bin of those cells. An *arm* is all units of one group and condition. A *family* is
the arms that enter one linear model: a pair, all groups that are compared with the rest, or the
single arm of a trend.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import combinations
from typing import NamedTuple

import numpy as np

from .._lazy import import_lazily

stats = import_lazily("scipy.stats")

REST = "rest"
"""The reference that stands for the mean of all other arms."""
MAX_BACKGROUND_GROUPS = 100
"""Only this many of the largest groups are sources of foreign cells, since each costs every arm."""

# A trend bin has about this many cells, unless the number of bins would leave the range below.
_CELLS_PER_TREND_BIN = 50
_MIN_TREND_BINS = 10
_MAX_TREND_BINS = 50
_N_TREND_SECTIONS = 3


class Factor(NamedTuple):
    """A categorical variable. `codes` has each cell's index into `levels`, or -1 if missing."""

    codes: np.ndarray
    levels: list[str]


@dataclass(frozen=True, eq=False)
class Unit:
    """Cells that are measured together."""

    cells: np.ndarray
    sample: str = ""
    covariates: dict[str, str | float] = field(default_factory=dict)
    trend_value: float = np.nan
    """The mean of the trend variable over the cells, or NaN without a trend."""
    all_trend_values: np.ndarray | None = None
    """The trend variable of every cell of the object. It can differ between lineages."""

    def get_trend_values(self) -> np.ndarray:
        """Return the trend variable of each of `cells`."""
        assert self.all_trend_values is not None
        return self.all_trend_values[self.cells]


class ArmName(NamedTuple):
    """What identifies an arm in a result, without its cells."""

    group: str
    condition: str


@dataclass(frozen=True, eq=False)
class Arm:
    """All units of one group and condition."""

    group: str
    condition: str
    units: list[Unit]

    @property
    def name(self) -> ArmName:
        """The group and the condition."""
        return ArmName(self.group, self.condition)


class Family(NamedTuple):
    """The arms of one model. Each of the first `n_tested` is compared with the others' mean."""

    arms: list[Arm]
    n_tested: int
    reference: str
    has_overall_test: bool = False
    """Whether over 2 arms are compared. With conditions, each group has its own overall test."""


@dataclass(frozen=True)
class Design:
    """The labels of the cells, and the requested comparisons."""

    groups: Factor
    conditions: Factor | None
    samples: Factor | None
    batches: Factor | None
    """They do not split units. A cell without a batch must have no group either."""
    covariates: dict[str, np.ndarray]
    """A string or a number for each cell, by covariate name."""
    trend_values: np.ndarray | None
    tested_groups: list[str]
    """The groups that get result rows."""
    reference: str | None
    """The reference level, or None to compare with the rest."""
    all_pairs: bool
    min_cells: int
    lineage_trends: dict[str, np.ndarray] | None = None
    """For each level of `groups`, the trend value of each cell, or NaN if it is not on the lineage.

    Lineages can overlap, so the codes of `groups` then only exclude cells, and `trend_values` is
    any one of a cell's values.
    """

    def split_by_group(self, cells: np.ndarray) -> dict[str, np.ndarray]:
        """Return those of `cells` that are in each group or lineage."""
        if self.lineage_trends is None:
            return split_by_level(cells, self.groups)
        cells = cells[self.groups.codes[cells] >= 0]
        trends = self.lineage_trends.items()
        return {name: cells[np.isfinite(values[cells])] for name, values in trends}

    def select_background(self) -> tuple[dict[str, np.ndarray], np.ndarray]:
        """Return the cells of each of the largest groups, and those of all other groups."""
        cells_by_group = self.split_by_group(np.arange(len(self.groups.codes)))
        by_size = sorted(cells_by_group, key=lambda group: -len(cells_by_group[group]))
        others = [cells_by_group.pop(group) for group in by_size[MAX_BACKGROUND_GROUPS:]]
        return cells_by_group, np.sort(np.concatenate([np.zeros(0, int), *others]))


def split_by_code(cells: np.ndarray, codes: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    """Yield each code other than -1 that occurs among `cells`, with the cells that have it."""
    sorted_cells = cells[np.argsort(codes[cells], kind="stable")]
    boundaries = np.flatnonzero(np.diff(codes[sorted_cells])) + 1
    for members in np.split(sorted_cells, boundaries):
        if len(members) and codes[members[0]] >= 0:
            yield codes[members[0]], members


def split_by_level(cells: np.ndarray, factor: Factor) -> dict[str, np.ndarray]:
    """Return the cells of every level of `factor`, including the levels without cells."""
    cells_by_code = dict(split_by_code(cells, factor.codes))
    return {level: cells_by_code.get(code, cells[:0]) for code, level in enumerate(factor.levels)}


def _split_into_trend_bins(
    cells: np.ndarray, trend_values: np.ndarray, min_cells: int
) -> list[np.ndarray]:
    """Split `cells` into consecutive bins of `trend_values`. Equal values stay in one bin."""
    n_cells = len(cells)
    preferred_bin_size = min(_CELLS_PER_TREND_BIN, n_cells // _MIN_TREND_BINS)
    min_bin_size = max(min_cells, preferred_bin_size, n_cells // _MAX_TREND_BINS)
    sorted_cells = cells[np.argsort(trend_values[cells], kind="stable")]
    value_changes = 1 + np.flatnonzero(np.diff(trend_values[sorted_cells]))
    bin_starts = [0]
    for index in value_changes.tolist():
        if min(index - bin_starts[-1], n_cells - index) >= min_bin_size:
            bin_starts.append(index)
    return [np.sort(bin_cells) for bin_cells in np.split(sorted_cells, bin_starts[1:])]


def _build_sample_units(design: Design, sample: str, cells: np.ndarray) -> list[Unit]:
    """Return the unit of one sample, or its unit for each trend bin.

    Covariates are read from a unit's first cell. The caller checks that they are constant.
    """

    def build_unit(unit_cells: np.ndarray, trend_value: float) -> Unit:
        covariates = {name: values[unit_cells[0]] for name, values in design.covariates.items()}
        return Unit(unit_cells, sample, covariates, trend_value, design.trend_values)

    if design.trend_values is None:
        return [build_unit(cells, np.nan)]
    return [
        build_unit(bin_cells, float(design.trend_values[bin_cells].mean()))
        for bin_cells in _split_into_trend_bins(cells, design.trend_values, design.min_cells)
    ]


def _build_arm(design: Design, group: str, condition: str, cells: np.ndarray) -> Arm:
    if design.lineage_trends is not None:
        design = replace(design, trend_values=design.lineage_trends[group])
    units = []
    if design.samples is not None:
        for code, sample_cells in split_by_code(cells, design.samples.codes):
            units += _build_sample_units(design, design.samples.levels[code], sample_cells)
    elif len(cells):
        units = _build_sample_units(design, "", cells)
    return Arm(group, condition, units)


def _group_into_families(
    design: Design, arms: dict[str, Arm], tested_levels: list[str]
) -> list[Family]:
    """Return the families that compare `arms`, which are keyed by group or by condition."""
    if design.trend_values is not None:
        return [Family([arms[level]], 1, "") for level in tested_levels]
    if design.all_pairs:
        return [
            Family([arms[tested], arms[reference]], 1, reference, len(tested_levels) > 2)
            for reference, tested in combinations(tested_levels, 2)
        ]
    if design.reference is None:
        ordered_arms = [arms[level] for level in dict.fromkeys([*tested_levels, *arms])]
        return [Family(ordered_arms, len(tested_levels), REST, len(ordered_arms) > 2)]
    tested_arms = [arms[level] for level in tested_levels if level != design.reference]
    return [
        Family([arm, arms[design.reference]], 1, design.reference, len(tested_arms) > 1)
        for arm in tested_arms
    ]


def build_families(design: Design) -> list[Family]:
    """Return the families of all comparisons that `design` requests."""
    if design.trend_values is None:
        cells = np.arange(len(design.groups.codes))
    else:
        cells = np.flatnonzero(np.isfinite(design.trend_values))
    cells_by_group = design.split_by_group(cells)

    if design.conditions is None:
        uses_rest = (
            design.reference is None and design.trend_values is None and not design.all_pairs
        )
        named_groups = {*design.tested_groups, design.reference}
        arms = {
            group: _build_arm(design, group, "", group_cells)
            for group, group_cells in cells_by_group.items()
            if uses_rest or group in named_groups
        }
        return _group_into_families(design, arms, design.tested_groups)

    return [
        family
        for group in design.tested_groups
        for family in build_condition_families(design, group, cells_by_group[group])
    ]


def build_condition_families(design: Design, group: str, cells: np.ndarray) -> list[Family]:
    """Return the families that compare the conditions among `cells`, which are in `group`."""
    assert design.conditions is not None
    arms = {
        condition: _build_arm(design, group, condition, condition_cells)
        for condition, condition_cells in split_by_level(cells, design.conditions).items()
    }
    return _group_into_families(design, arms, design.conditions.levels)


def split_into_sections(arm: Arm, units: list[Unit]) -> list[Arm]:
    """Return an arm for each third of `units` along the trend. Equal values stay in one section."""
    ranks = stats.rankdata([unit.trend_value for unit in units])
    codes = (_N_TREND_SECTIONS * (ranks - 0.5) / max(len(units), 1)).astype(int)
    return [
        replace(arm, units=[units[index] for index in indices])
        for _, indices in split_by_code(np.arange(len(units)), codes)
    ]


def collect_arms(families: list[Family]) -> list[Arm]:
    """Return the distinct arms of `families`, in order of first occurrence."""
    return list(dict.fromkeys(arm for family in families for arm in family.arms))


def collect_partners(families: list[Family]) -> dict[Arm, dict[Arm, int]]:
    """Return for each arm an index for each of the arms that share a family with it."""
    partners: dict[Arm, dict[Arm, int]] = {}
    for family in families:
        for arm in family.arms:
            indices = partners.setdefault(arm, {})
            for partner in family.arms:
                indices.setdefault(partner, len(indices))
    return partners


def collect_units(families: list[Family]) -> list[Unit]:
    """Return the distinct units of `families`, in order of first occurrence."""
    return [unit for arm in collect_arms(families) for unit in arm.units]


def merge_units(units: list[Unit]) -> Unit:
    """Return one unit with the cells of all `units`, in ascending order."""
    return Unit(np.sort(np.concatenate([unit.cells for unit in units])))
