"""The embedding, and the neighborhoods in which conditions differ."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .._io.labels import format_level
from .._io.messages import format_list
from .._io.results.keys import MIN_COUNT_RESULT_FORMAT, EmbeddingKeys, is_scdensmap_result
from .._io.results.local_variability import LOCAL_VARIABILITY_KEY
from .._io.results.radii import read_radius_record
from .._plotting.common import SIGNIFICANCE_LEVEL
from .._plotting.embedding import densmap
from .analysis import MAX_SHOWN_COUNT
from .blocks import Finding, FindingList, Image, Section, Table
from .images import encode_figure
from .phrases import format_fraction, format_more_or_less, quote_name

_MAX_LABEL_MAP_COUNT = 2
_MAX_LEGEND_COUNT = 40
_MAX_NAMED_GROUP_COUNT = 3
_MAX_UNTESTED_FRACTION = 0.05


def _draw_map(adata: AnnData, keys: EmbeddingKeys, color: str, caption: str) -> Image:
    """Return the embedding colored by `obs[color]`. The plot's own caption follows `caption`."""
    # A plot stores its colors, so it gets a shallow copy.
    obs: Any = adata.obs
    proxy = AnnData(obs=obs.copy(deep=False), uns=dict(adata.uns))
    proxy.obsm[keys.obsm] = adata.obsm[keys.obsm]
    figure: Any = densmap(proxy, basis=keys.obsm, color=color, return_fig=True)
    plot_caption = figure.get_supxlabel().replace("\n", " ")
    figure.supxlabel("")
    description = f"The cells in two dimensions, colored by {color}"
    return Image(encode_figure(figure.axes[0]), description, f"{caption} {plot_caption}".strip())


def build_map_section(adata: AnnData, keys: EmbeddingKeys, label_keys: list[str]) -> Section:
    """Return the embedding by its radii, and by the first `label_keys` that have a legend."""
    is_biological = read_radius_record(adata, keys).is_biological
    section = Section("Biological map" if is_biological else "Map")
    section.paragraphs.append(
        "Each dot is a cell, beside the cells that resemble it. The size of a gap between clusters "
        "means nothing. The map has no p-values, so base any claim on the tests."
    )
    captions: dict[str, str] = {}
    variability_caption = (
        "Color shows how much a cell differs from similar cells, with technical noise removed. An "
        "even color means that the cells are about equally variable."
    )
    if is_biological:
        captions[keys.original_radius] = variability_caption
    else:
        captions[keys.original_radius] = (
            "Color shows how far a cell is from its neighbors. That also rises with noise and "
            "rarity, so it is not biological variability."
        )
        key = LOCAL_VARIABILITY_KEY
        is_result = is_scdensmap_result(adata, key, key)
        if is_result and adata.uns[key]["scdensmap_format"] >= MIN_COUNT_RESULT_FORMAT:
            captions[key] = variability_caption
    legend_keys = [key for key in label_keys if adata.obs[key].nunique() <= _MAX_LEGEND_COUNT]
    for key in list(dict.fromkeys(legend_keys))[:_MAX_LABEL_MAP_COUNT]:
        captions[key] = f"The same cells, colored by {quote_name(key)}."
    captions = {color: caption for color, caption in captions.items() if color in adata.obs}
    section.images = [_draw_map(adata, keys, *item) for item in captions.items()]
    if not captions:
        section.paragraphs = [
            f"There is no map, because `obs[{keys.original_radius!r}]` is missing."
        ]
    return section


class NeighborhoodResult:
    """One comparison of `tl.local_variability` with `condition_key`."""

    def __init__(self, adata: AnnData, key: str, groupby: str | None) -> None:
        self.key = key
        self.entry: Mapping[str, Any] = adata.uns[key]
        for column in key, self.entry["pval_key"]:
            if column not in adata.obs:
                raise ValueError(f"`obs[{column!r}]` is missing. Run tl.local_variability again.")
        self.title = f"{self.entry['condition']} against {self.entry['reference']}"
        self._groupby = groupby
        self._ratios = ratios = adata.obs[key].to_numpy(float)
        is_significant = adata.obs[self.entry["pval_key"]].to_numpy(float) < SIGNIFICANCE_LEVEL
        self._outcomes = pd.DataFrame(
            {
                "higher": is_significant & (ratios > 1),
                "lower": is_significant & (ratios < 1),
                "untested": np.isnan(ratios),
            }
        )
        self._groups = None if groupby is None else adata.obs[groupby].array

    def build_findings(self) -> FindingList:
        """Return a finding for each direction in which some neighborhoods differ."""
        condition, reference = self.entry["condition"], self.entry["reference"]
        findings = []
        for direction in "higher", "lower":
            is_changed = self._outcomes[direction].to_numpy()
            if is_changed.any():
                change = format_more_or_less(float(np.median(self._ratios[is_changed])))
                sentence = (
                    f"There, cells are typically {change} variable in {condition} than in "
                    f"{reference} (adjusted p < {SIGNIFICANCE_LEVEL} for each cell)."
                )
                subject = f"Around {format_fraction(is_changed.mean())} of the cells"
                findings.append(
                    Finding(subject, direction, sentence, self._name_groups(is_changed))
                )
        untested_fraction = self._outcomes["untested"].mean()
        is_incomplete = untested_fraction > _MAX_UNTESTED_FRACTION
        if findings:
            summary = "Variability differs in some neighborhoods."
        elif untested_fraction == 1:
            summary = "No neighborhood could be tested."
        else:
            tested = format_fraction(1 - untested_fraction)
            scope = f" in the {tested} of the cells that were tested" if is_incomplete else ""
            summary = (
                f"No change was detected{scope}, but one in a small region could have been missed."
            )
        summary += f" Samples are defined by {quote_name(self.entry['params']['sample_key'])}."
        result = FindingList(f"Neighborhoods: {self.title}", summary, findings)
        if is_incomplete:
            result.warnings.append(
                f"{format_fraction(untested_fraction)} of the cells could not be "
                "tested, because too few samples of both conditions have cells near them."
                f"{self._name_untested_groups()} This can mean that the conditions lie apart "
                "there, because they differ in expression. A graph that integrates them helps."
            )
        return result

    def _name_untested_groups(self) -> str:
        if self._groups is None:
            return ""
        fractions = self._outcomes["untested"].groupby(self._groups, observed=True).mean()
        names = fractions[fractions > 0.5].sort_values(ascending=False).index.map(format_level)
        return f" They include most of {format_list(list(names))}." if len(names) else ""

    def _name_groups(self, is_changed: np.ndarray) -> tuple[str, ...]:
        if self._groups is None:
            return ()
        fractions = pd.Series(self._groups[is_changed]).value_counts() / is_changed.sum()
        names = [
            f"{format_level(name)} ({format_fraction(fraction)})"
            for name, fraction in fractions.head(_MAX_NAMED_GROUP_COUNT).items()
            if fraction > 0
        ]
        return (f"These cells are mainly {format_list(names)}.",) if names else ()

    def build_section(self, adata: AnnData, keys: EmbeddingKeys | None) -> Section:
        """Return the map of the ratios, and their share of each group."""
        section = Section("Neighborhoods", self.title)
        section.paragraphs.append(
            "The conditions were compared among the cells around each cell, without using labels. "
            "The change in a small region is understated, and has no interval. To estimate it, "
            "label the region by its markers and test it as a group."
        )
        if keys is None:
            section.notes.append("There is no map, because the data have no embedding.")
        else:
            caption = (
                f"Orange cells lie where {self.entry['condition']} is more variable, and blue "
                "cells where it is less variable."
                if self._outcomes[["higher", "lower"]].any(axis=None)
                else "No cell is colored, because no neighborhood differs detectably."
            )
            section.images.append(_draw_map(adata, keys, self.key, caption))
        if self._groups is not None:
            fractions = self._outcomes.groupby(self._groups, observed=True).mean()
            top_groups = (fractions["higher"] + fractions["lower"]).nlargest(MAX_SHOWN_COUNT).index
            rows = [
                [format_level(name), *map(format_fraction, fractions.loc[name])]
                for name in top_groups
            ]
            header = [str(self._groupby), "More variable", "Less variable", "Not tested"]
            caption = "The share of each group's cells, by the result of their neighborhood."
            if len(rows) < len(fractions):
                caption += f" Of {len(fractions):,} groups, these {len(rows)} have the largest."
            section.tables.append(Table(header, rows, caption))
        return section
