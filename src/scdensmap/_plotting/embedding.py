"""`pl.densmap` and `pl.densne`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, Literal

from anndata import AnnData
from matplotlib.axes import Axes

from .._io.accessors import NameOrAccessor
from .._io.results.keys import find_embedding_keys
from .common import PlotResult, finalize_plot
from .scatter.coordinates import read_plot_embedding
from .scatter.facets import build_facets
from .scatter.figure import draw_embedding


def densmap(
    adata: AnnData,
    *,
    color: NameOrAccessor | Sequence[NameOrAccessor] | None = None,
    basis: NameOrAccessor = "densmap",
    split_by: NameOrAccessor | None = None,
    cells_per_panel: int | Literal["all"] | None = None,
    trim: bool = True,
    rescale: bool = False,
    caption: bool = True,
    show: bool | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    return_fig: bool | None = None,
    **kwargs: Any,
) -> PlotResult:
    """Plot a densMAP at equal aspect, with cells colored by the quantity that sets their spacing.

    With ``radius="biological"``, that is the local variability. Its colors span at least 0.8 to
    1.25 times the median, so that equally variable cells look alike. Otherwise it is the graph's
    local radius, which includes technical noise, and a caption says how much of it sequencing depth
    explains if depth is known. With `scale_by`, the caption names any group that is not to scale.

    With ``color="local_variability_ratio"``, significant ratios get a diverging log scale that is
    centered on 1, and lie on top. The others are gray, and cells without a test are fainter.

    The color darkens where markers overlap, so that density is visible at any cell count.
    A subset of the cells is drawn with the axis limits and scales of the full embedding.

    Parameters
    ----------
    adata
        Cells on which `tl.densmap` has been run.
    color
        Columns of `obs` or genes to color by instead of the radius, one panel each.
    basis
        The `key_added` that the embedding was stored under.
    split_by
        A column of `obs`. Each of its groups gets a panel, with the other cells in gray. All
        panels have the same axis limits, color scale and marker size. Radii and local variability
        are the stored ones, which were computed over the neighbors of all groups.
    cells_per_panel
        The number of colored cells in each panel of `split_by`, or ``"all"``. The default is the
        size of the smallest group, so that a larger group does not look denser. The default
        ignores groups with under 100 cells and under a fifth of the median group size. The title
        of such a group gives its size.
    trim
        Draw a few distant, isolated cells at the edge of the panel if including them would shrink
        the rest of the plot, and state their number. Distant clusters keep their positions.
    rescale
        For a subset, fit the axis limits, marker size and color scale to its own cells.
    caption
        Add the caption. Pass False for a figure that gets a legend of its own.
    show
        Show the figure. The default is `scanpy.settings.autoshow`.
    ax
        The axes to draw in, one for each panel.
    return_fig
        Return the figure.
    **kwargs
        Options of `scanpy.pl.embedding`. Those that style or order individual markers, such as
        `marker`, `alpha`, `add_outline` and ``sort_order=True``, turn off the density shading. For
        the local radius, `vmin` and `vmax` are values of its `obs` column, and for the local
        variability and its ratio they are values on the color bar. All take percentiles like
        ``"p5"``. With ``legend_loc="on data"``, each label is on the largest connected part of its
        group, or points to it with a line.

    Returns
    -------
    The figure if `return_fig` is true, otherwise the axes unless the figure was shown.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.densmap(adata)
    >>> axes = dm.pl.densmap(adata, color=["densmap_radius_original", "CD3D"], show=False)
    >>> [ax.get_title() for ax in axes]
    ['Local radius', 'CD3D']
    """
    keys = find_embedding_keys(adata, basis, "Run `dm.tl.densmap(adata)` first.")
    embedding = read_plot_embedding(adata, keys, trim=trim, rescale=rescale)
    faceting = build_facets(adata, split_by, cells_per_panel)
    axes = draw_embedding(embedding, color, faceting, ax, kwargs, has_caption=caption)
    return finalize_plot(axes, show, return_fig)


def densne(
    adata: AnnData,
    *,
    color: NameOrAccessor | Sequence[NameOrAccessor] | None = None,
    basis: NameOrAccessor = "densne",
    split_by: NameOrAccessor | None = None,
    cells_per_panel: int | Literal["all"] | None = None,
    trim: bool = True,
    rescale: bool = False,
    caption: bool = True,
    show: bool | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    return_fig: bool | None = None,
    **kwargs: Any,
) -> PlotResult:
    """Plot a den-SNE. The parameters and the result are those of `pl.densmap`."""
    keys = find_embedding_keys(adata, basis, "Run `dm.tl.densne(adata)` first.")
    embedding = read_plot_embedding(adata, keys, trim=trim, rescale=rescale)
    faceting = build_facets(adata, split_by, cells_per_panel)
    axes = draw_embedding(embedding, color, faceting, ax, kwargs, has_caption=caption)
    return finalize_plot(axes, show, return_fig)
