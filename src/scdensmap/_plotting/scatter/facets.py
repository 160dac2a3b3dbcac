"""Facets: the cells of each panel of a scatter plot with `split_by`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from anndata import AnnData

from ..._io.labels import read_factor
from ..._io.validation import check_integer

_MAX_PANEL_COUNT = 200
_MAX_BACKGROUND_CELL_COUNT = 50_000
# A group below both thresholds is ignored for the default `cells_per_panel`, so that it does not
# force a tiny subsample of the other groups.
_SMALL_GROUP_SIZE = 100
_SMALL_GROUP_FRACTION_OF_MEDIAN = 0.2
# These labels mean nothing without their column's name. Files often store Booleans as text.
_BOOLEAN_NAMES = ({"false", "true"}, {"no", "yes"})


class Facet(NamedTuple):
    """The cells of one panel. The first `n_background` of `rows` are drawn in gray."""

    title: str
    rows: np.ndarray | slice
    n_background: int


class Faceting(NamedTuple):
    """The facets of a plot, and a caption that describes their subsampling."""

    facets: list[Facet]
    max_cells_per_panel: int
    """The maximum number of cells in a facet, excluding its background."""
    caption: str

    @property
    def is_split(self) -> bool:
        """Whether the facets are the groups of a `split_by` column."""
        return not isinstance(self.facets[0].rows, slice)


def build_facets(adata: AnnData, split_by: str | None, cells_per_panel: object) -> Faceting:
    """Return a facet for each group of `obs[split_by]`, or a single facet with all cells."""
    if split_by is None:
        if cells_per_panel is not None:
            raise ValueError("`cells_per_panel` needs `split_by`. Pass both, or neither.")
        return Faceting([Facet("", slice(None), 0)], adata.n_obs, "")
    factor = read_factor(adata, split_by, "split_by")
    if len(factor.levels) > _MAX_PANEL_COUNT:
        raise ValueError(
            f"`obs[{split_by!r}]` has {len(factor.levels):,} distinct values, but `split_by` draws "
            f"at most {_MAX_PANEL_COUNT} panels. Plot a subset of the cells, or bin the values."
        )
    group_sizes = np.bincount(factor.codes[factor.codes >= 0])
    shows_all_cells = isinstance(cells_per_panel, str) and cells_per_panel == "all"
    if shows_all_cells:
        max_cells = int(group_sizes.max())
        caption = "Each panel shows all of its cells, so a larger group looks denser."
    else:
        max_cells = _resolve_subsample_size(group_sizes, cells_per_panel)
        caption = f"The panels show equal numbers of cells, {max_cells:,} each, drawn at random"
        caption += ", unless a title gives fewer." if group_sizes.min() < max_cells else "."

    shuffled_rows = np.random.default_rng(0).permutation(adata.n_obs)
    shuffled_codes = factor.codes[shuffled_rows]
    candidate_rows = shuffled_rows[:_MAX_BACKGROUND_CELL_COUNT]
    is_boolean = any(
        {level.lower() for level in factor.levels} <= names for names in _BOOLEAN_NAMES
    )
    facets = []
    for code, level in enumerate(factor.levels):
        group_rows = shuffled_rows[shuffled_codes == code][:max_cells]
        background_rows = candidate_rows[factor.codes[candidate_rows] != code]
        n_cells = len(group_rows)
        title = f"{split_by} = {level}" if is_boolean else level
        if shows_all_cells or n_cells < max_cells:
            title += f"\n{n_cells:,} {'cell' if n_cells == 1 else 'cells'}"
        rows = np.concatenate([background_rows, group_rows])
        facets.append(Facet(title, rows, len(background_rows)))
    return Faceting(facets, max_cells, f"{caption} Cells of the other groups are gray.")


def _resolve_subsample_size(group_sizes: np.ndarray, cells_per_panel: object) -> int:
    """Return `cells_per_panel` capped at the largest group size, or its default for None."""
    if cells_per_panel is not None:
        requested_size = check_integer("cells_per_panel", cells_per_panel, 1, np.inf)
        return min(requested_size, int(group_sizes.max()))
    median_size = np.quantile(group_sizes, 0.5, method="lower")
    min_size = min(_SMALL_GROUP_SIZE, _SMALL_GROUP_FRACTION_OF_MEDIAN * median_size)
    return int(group_sizes[group_sizes >= min_size].min())
