"""The genes or markers whose own variability differs."""

from __future__ import annotations

import numpy as np
import pandas as pd

from .._io.messages import format_list
from .._plotting.common import SIGNIFICANCE_LEVEL
from .._plotting.marker_ratios import draw_marker_ratios
from .._plotting.variability_genes import draw_genes, format_section_names, select_top_genes
from .analysis import Analysis
from .blocks import Image, Section, Table
from .images import create_axes, encode_figure
from .phrases import format_change

_MAX_PANEL_COUNT = 2
_GENES_PER_DIRECTION = 8
_GENE_TEXT = (
    "A gene usually varies less when it is expressed more. So each gene is tested against the "
    "change that its mean expression predicts, and a change that all genes share gives no "
    "significant genes. A gene that is switched on can be significant for that alone, so compare "
    "its means in the table to download. Genes are not balanced for confounders."
)
_GENE_CAPTION = (
    "Filled circles are the tested cells, and hollow ones the reference. * marks a significant "
    "gene, and a tick marks the variability that its means predict."
)
_MARKER_TEXT = (
    "Each marker's variability includes instrument noise. If a marker moves between negative and "
    "positive, its variability can change for that alone, so compare its means."
)
_MARKER_CAPTION = "Lines are 95% intervals, and a filled circle is significant."


def build_gene_section(analysis: Analysis) -> Section | None:
    """Return the significant genes of the shown comparisons, or None if none were requested."""
    if not analysis.params["genes"]:
        return None
    has_markers, noun = analysis.has_markers, analysis.feature_noun
    section = Section(f"{noun.capitalize()}s", analysis.title)
    genes_by_name = _group_by_comparison(analysis) if "genes" in analysis.entry else {}
    if not genes_by_name:
        section.paragraphs.append(f"No {noun} could be tested in these comparisons.")
        return section
    is_current = has_markers or "ratio_unadjusted" in analysis.entry["genes"]
    if is_current:
        section.paragraphs.append(_MARKER_TEXT if has_markers else _GENE_TEXT)

    rows, significant_counts = [], {}
    for name, genes in genes_by_name.items():
        significant = genes[genes["pval_adj"] < SIGNIFICANCE_LEVEL].sort_values("pval")
        significant_counts[name] = len(significant)
        is_higher = significant.get("score", significant["ratio"] - 1) > 0
        lists = _format_genes(significant[is_higher]), _format_genes(significant[~is_higher])
        rows.append([name, f"{len(significant):,} of {genes['pval'].count():,}", *lists])
    header = ["Comparison", "Significant", "More variable", "Less variable"]
    caption = f"{noun.capitalize()}s with an adjusted p below 0.05, the most significant first."
    if is_current and not has_markers:
        caption += (
            " A percentage is the change beyond what the gene's means predict. There is none if "
            "the variability of one side is not above noise."
        )
    if analysis.is_trend:
        caption += " Each third of the range is compared with the other two."
    section.tables.append(Table(header, rows, caption))

    counts = pd.Series(significant_counts)
    drawn_names = counts[is_current & (counts > 0)].nlargest(_MAX_PANEL_COUNT).index
    for name in drawn_names:
        genes = select_top_genes(genes_by_name[name], "score", _GENES_PER_DIRECTION)
        ax = create_axes(2.9, max(0.3 + 0.18 * len(genes), 2.4))
        (draw_marker_ratios if has_markers else draw_genes)(ax, genes, "score")
        ax.set_title(name, parse_math=False)
        section.images.append(Image(encode_figure(ax), f"Top {noun}s of {name}", ""))
    if len(drawn_names):
        section.paragraphs.append(
            f"The comparisons with the most significant {noun}s are drawn. "
            + (_MARKER_CAPTION if has_markers else _GENE_CAPTION)
        )
    return section


def _group_by_comparison(analysis: Analysis) -> dict[str, pd.DataFrame]:
    """Return the genes of each shown comparison, or of each third of a shown trend."""
    keys = ["group", "condition"] if analysis.is_trend else ["group", "condition", "reference"]
    genes = analysis.shown_rows[[*keys, "name"]].merge(analysis.entry["genes"], on=keys)
    if analysis.is_trend:
        sections = format_section_names(genes.assign(condition=""), analysis.params["trend_key"])
        genes["name"] += ", " + pd.Series(sections, dtype=str)
    return {str(name): rows for name, rows in genes.groupby("name", sort=False)}


def _format_genes(genes: pd.DataFrame) -> str:
    names = [
        f"{gene}\N{NO-BREAK SPACE}({format_change(ratio)})" if np.isfinite(ratio) else gene
        for gene, ratio in zip(genes["gene"], genes["ratio"], strict=True)
    ]
    return format_list(names) if names else "none"
