"""The caption of an embedding: what its spacing, its widths and its colors measure."""

from __future__ import annotations

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._embedding.scaling.size_table import select_misscaled_groups
from ..._embedding.scaling.widths import MIN_GROUP_SIZE
from ..._io.labels import read_factor
from ..._io.messages import format_list
from ..._io.results.embeddings import read_group_sizes
from ..common import SIGNIFICANCE_LEVEL
from ..radius_captions import PROJECTED_VARIABILITY_CAPTION, format_depth_caption
from .coloring import Coloring
from .coordinates import PlotEmbedding
from .facets import Faceting

_MAX_LISTED_GROUPS = 4


def format_caption(embedding: PlotEmbedding, colorings: list[Coloring], faceting: Faceting) -> str:
    """Return the caption for all panels of a figure, or "" if nothing needs to be qualified."""
    record = embedding.radius_record
    quantities = {coloring.quantity for coloring in colorings}
    scale_caption = _format_scale_caption(embedding, is_split=faceting.is_split)
    shows_spacing = record.sets_spacing and embedding.matches_fingerprint is not False
    sentences = [_format_significance_caption(colorings), scale_caption]
    if record.is_biological and shows_spacing:
        scope = "Within a group, spacing" if scale_caption else "Spacing"
        owner = "the reference's" if record.is_projected else "the"
        sentences.append(f"{scope} follows {owner} local variability.")

    if not record.is_biological and shows_spacing:
        lead = (
            "Widths and local radii include"
            if scale_caption
            else "Spacing follows the local radius, which includes"
        )
        sentences.append(format_depth_caption(record, lead))
    elif "graph_radius" in quantities:
        lead = "The local radius includes"
        sentences.append(format_depth_caption(record, lead))

    sentences.append(faceting.caption)
    if "reference_variability" in quantities:
        sentences.append(PROJECTED_VARIABILITY_CAPTION)
    shows_own_variability = "local_variability" in quantities or (
        record.is_biological and shows_spacing and not record.is_projected
    )
    if faceting.is_split and shows_own_variability:
        sentences.append(
            "Local variability is averaged over neighbors from all panels, so groups that mix look "
            "alike. Compare them with tl.variability."
        )
    return " ".join(filter(None, sentences))


def _format_significance_caption(colorings: list[Coloring]) -> str:
    """Return what the grays of ratios mean, or "" if no panel shows ratios."""
    tests = [coloring.test for coloring in colorings if coloring.test is not None]
    if not tests:
        return ""
    caption = f"Ratios with an adjusted p ≥ {SIGNIFICANCE_LEVEL} are muted to gray"
    has_all_values = all(test.has_value.all() for test in tests)
    caption += "." if has_all_values else ", and cells without a test are fainter."
    if not any(test.is_significant.any() for test in tests):
        caption += " None of these cells has a significant ratio."
    return caption


def _format_scale_caption(embedding: PlotEmbedding, *, is_split: bool) -> str:
    """Return a caption that names the `scale_by` column and the groups that are not to scale."""
    if not embedding.matches_fingerprint:
        return ""
    stored_sizes = read_group_sizes(embedding.adata, embedding.keys)
    if stored_sizes is None:
        return ""
    scale_by, size_table = stored_sizes
    is_biological = embedding.radius_record.is_biological
    if size_table is None or is_split:
        if is_biological:
            return (
                f"In the whole embedding, widths show the dispersion of each “{scale_by}”, but the "
                "cells shown need not be to scale."
            )
        return f"The whole embedding is to scale by “{scale_by}”, but the cells shown need not be."
    cell_counts = _count_cells_by_group(embedding.adata, scale_by)
    if any(cell_counts.get(row.group) != row.n_cells for row in size_table.itertuples()):
        return f"Drawn to scale by an earlier version of “{scale_by}”."

    caption = _format_width_sentence(size_table, scale_by, is_biological=is_biological)
    unscaled_sizes = [cell_counts[name] for name in cell_counts.keys() - set(size_table["group"])]
    if unscaled_sizes:
        has_unmeasured_group = is_biological and max(unscaled_sizes) >= MIN_GROUP_SIZE
        alternative = " or without a dispersion" if has_unmeasured_group else ""
        caption += f" Groups of under {MIN_GROUP_SIZE} cells{alternative} are not to scale."
    disconnected_groups = size_table.loc[size_table["n_islands"] > 1, "group"]
    if len(disconnected_groups):
        names = _format_group_list([f"“{name}”" for name in disconnected_groups])
        caption += f" For {names}, the width is that of an average connected component."
    return caption


def _count_cells_by_group(adata: AnnData, scale_by: str) -> dict[str, int]:
    """Return the current group sizes, or none if `obs[scale_by]` is missing or invalid."""
    try:
        factor = read_factor(adata, scale_by, "scale_by")
    except ValueError:
        return {}
    return dict(zip(factor.levels, np.bincount(factor.codes[factor.codes >= 0]), strict=True))


def _format_width_sentence(size_table: pd.DataFrame, scale_by: str, *, is_biological: bool) -> str:
    """Return what the widths show, with the name and the width ratio of each misscaled group."""
    misscaled_rows = select_misscaled_groups(size_table)

    if is_biological:
        sentence = f"Widths show the dispersion of each “{scale_by}”"
    else:
        sentence = f"Widths are to scale by “{scale_by}”"
    exceptions = [
        f"“{row.group}” ({row.ratio:.1f} {'times' if index else 'times as wide as it should be'})"
        for index, row in enumerate(misscaled_rows.itertuples())
    ]
    return sentence + (f", except for {_format_group_list(exceptions)}." if exceptions else ".")


def _format_group_list(names: list[str]) -> str:
    """Return `names` as at most `_MAX_LISTED_GROUPS` items, the last of which may be a count."""
    if len(names) <= _MAX_LISTED_GROUPS:
        return format_list(names)
    n_listed = _MAX_LISTED_GROUPS - 1
    return format_list([*names[:n_listed], f"{len(names) - n_listed} more"])
