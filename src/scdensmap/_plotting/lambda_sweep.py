"""`pl.lambda_sweep`."""

from __future__ import annotations

from collections.abc import Sequence

import pandas as pd
from anndata import AnnData
from matplotlib.axes import Axes

from .._io.accessors import NameOrAccessor
from .._io.results.keys import find_embedding_keys, read_result
from . import common
from .caption_layout import add_figure_caption
from .common import BLUE, PlotResult
from .radius_captions import format_depth_caption
from .scatter.coordinates import PlotEmbedding, read_plot_embedding
from .scatter.facets import build_facets
from .scatter.figure import draw_embedding

_RERUN_ADVICE = "Run `dm.tl.lambda_sweep(adata)` again."


def lambda_sweep(
    adata: AnnData,
    *,
    color: NameOrAccessor | None = None,
    key: NameOrAccessor = "lambda_sweep",
    ncols: int = 4,
    show: bool | None = None,
    ax: Sequence[Axes] | None = None,
    return_fig: bool | None = None,
) -> PlotResult:
    """Plot the embeddings of `tl.lambda_sweep`, and the curve of density against recall.

    With ``radius="biological"``, the curve shows the spacing error instead of the density R².

    Parameters
    ----------
    adata
        Cells on which `tl.lambda_sweep` has been run.
    color
        A column of `obs` or a gene to color by instead of the local radius or local variability.
    key
        The `key_added` that the sweep was stored under.
    ncols
        The number of panels per row.
    show
        Show the figure. The default is `scanpy.settings.autoshow`.
    ax
        The axes to draw in: the first for the curve, then one for each λ.
    return_fig
        Return the figure.

    Returns
    -------
    The figure if `return_fig` is true, otherwise the axes unless the figure was shown.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> _ = dm.tl.lambda_sweep(adata, [0, 2])
    >>> [ax.get_title() for ax in dm.pl.lambda_sweep(adata, show=False)]
    ['Density against recall', 'λ = 0', 'λ = 2 (auto)']
    """
    scores = read_result(adata, key, "lambda_sweep")["scores"]
    embeddings = [_read_scored_embedding(adata, basis) for basis in scores["basis"]]
    axes = common.create_panels(len(scores) + 1, ax, (3.5, 3.2), ncols)
    faceting = build_facets(adata, split_by=None, cells_per_panel=None)
    for panel, row, embedding in zip(axes[1:], scores.itertuples(), embeddings, strict=True):
        title_suffix = " (auto)" if row.chosen else ""
        options: dict[str, object] = {"title": f"λ = {row.dens_lambda:g}{title_suffix}"}
        if panel is not axes[-1]:
            options |= {"colorbar_loc": None, "legend_loc": None}
        draw_embedding(embedding, color, faceting, panel, options, has_caption=False)
        panel.set(xlabel="", ylabel="")
    _draw_score_curve(axes[0], scores)
    n_scored_cells = embeddings[0].scales.n_cells
    if n_scored_cells > adata.n_obs:
        axes[0].set_title(f"Scores of all {n_scored_cells:,} cells")
    add_figure_caption(axes, _format_caption(embeddings[0]), is_user_figure=ax is not None)
    return common.finalize_plot(axes, show, return_fig)


def _read_scored_embedding(adata: AnnData, basis: str) -> PlotEmbedding:
    """Return one embedding of the sweep, after checking that its scores are not stale."""
    embedding = read_plot_embedding(adata, find_embedding_keys(adata, basis, _RERUN_ADVICE))
    if embedding.matches_fingerprint is False:
        raise ValueError(
            f"`obsm[{embedding.keys.obsm!r}]` has changed since it was scored. {_RERUN_ADVICE}"
        )
    return embedding


def _format_caption(embedding: PlotEmbedding) -> str:
    """Return the caption for all embeddings of a sweep, which share their original radii."""
    record = embedding.radius_record
    if record.is_biological:
        return "λ weights the fit of the spacing to the local variability."
    lead = "λ weights the fit of the spacing to the local radius, which includes"
    return format_depth_caption(record, lead)


def _draw_score_curve(ax: Axes, scores: pd.DataFrame) -> None:
    if "spacing_error" in scores:  # R² is near 0 at every λ if all cells are equally variable.
        column, title, y_label = "spacing_error", "Spacing", "Spacing error (1 is proportional)"
    else:
        column, title, y_label = "density", "Density", "Density R²"
    ax.plot(scores["recall"], scores[column], "o-", color=BLUE, ms=4)
    selected = scores[scores["chosen"]]
    ax.plot(selected["recall"], selected[column], "o", mfc="none", mec="black", ms=10)
    for index, row in enumerate(scores.itertuples()):
        # Large values of λ have similar scores, so the labels alternate above and below the curve.
        offset = (5, 6) if index % 2 else (-7, -12)
        ax.annotate(
            f"{row.dens_lambda:g}",
            (row.recall, getattr(row, column)),
            offset,
            textcoords="offset points",
            size="small",
        )
    ax.margins(0.18)
    ax.locator_params(axis="x", nbins=4)
    ax.set(title=f"{title} against recall", xlabel="Neighbor recall", ylabel=y_label)
