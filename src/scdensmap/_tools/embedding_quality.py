"""`tl.embedding_quality`."""

from __future__ import annotations

import pandas as pd
from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_cpu_backend
from .._io.embedding.quality import resolve_quality_request
from .._io.options import Options
from .._io.reporting import log_info
from .._io.results.quality import store_evaluation
from ._embedding_common import run_evaluation


def embedding_quality(
    adata: AnnData,
    basis: NameOrAccessor,
    *,
    groupby: NameOrAccessor | None = None,
    use_rep: NameOrAccessor | None = None,
    neighbors_key: NameOrAccessor | None = None,
    n_jobs: int | None = None,
) -> pd.Series:
    """Score how well any embedding preserves density and neighborhoods.

    Scores use exact neighbors in both the representation and the embedding, for a fixed subsample
    of up to 5,000 cells. With a bbknn graph, batch shifts are removed first, as for the radii.

    An embedding with ``radius="biological"`` is scored against the local variability that it was
    computed from, and its widths against the dispersions of `tl.variability`. Any other embedding
    is scored against the representation, which includes technical noise.

    Parameters
    ----------
    adata
        Cells with an embedding and the representation that it was computed from.
    basis
        The embedding's key in `obsm`, with or without ``"X_"``.
    groupby
        A column of `obs`, to also score how well the widths of its groups are preserved. Groups of
        under 50 cells are excluded.
    use_rep
        The representation. By default, the one that the embedding, its sweep or the graph records.
    neighbors_key
        The graph that supplies that default, and the original radii.
    n_jobs
        The number of threads. By default, all cores that the process may use.

    Returns
    -------
    The scores:

    ``density``, ``density_wide``
        R² between the radii in the representation and in the embedding, each over the 15 or 100
        nearest neighbors in that space. On a biological map, the first is the local variability,
        so R² is near 0 if all cells are about equally variable.
    ``spacing_error``
        Only on a biological map: the geometric standard deviation over cells of spacing divided by
        local variability. It is 1 if they are proportional, and is valid if all cells are equally
        variable. Spacing is the root mean squared distance to the 15 nearest neighbors. A cell's
        error counts up to a factor of 2.
    ``recall``
        The fraction of a cell's 15 nearest neighbors that are also its nearest in the embedding.
    ``count_correlation``
        The correlation of the original radius with the log count of cells within a fixed distance
        in the embedding: the median distance to the 100th neighbor. Ideally it is near -1.
    ``size_error``
        With `groupby`: the largest ratio of a group's embedded width to its original width, divided
        by the smallest. It is 1 if all groups are to scale. A width is the median distance of the
        group's cells from their median.
    ``size_error_in_islands``
        The same, but a group with several components in the embedding is measured within them.

    They are also stored in ``uns["embedding_quality"][name]``, where `name` is the basis without
    ``"X_"``. Its entry ``"radius"`` is ``"graph"`` or ``"biological"``. With `groupby`, its entry
    ``"sizes"`` is the table that `tl.densmap` describes. An embedding from another package gets
    ``obs[name + "_radius_original"]`` and ``obs[name + "_radius_embedding"]``.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> bool(dm.tl.embedding_quality(adata, "umap")["density"] < 0.4)
    True
    """
    options = Options.from_call(embedding_quality, locals())
    with open_cpu_backend(n_jobs) as cpu:
        request = resolve_quality_request(adata, basis, options, cpu)
        evaluation = run_evaluation(request, cpu)
    store_evaluation(adata, request, evaluation)
    log_info(f"scored {request.keys.name!r} against the {request.radius_name} radius")
    return pd.Series(evaluation.scores, name=request.keys.name)
