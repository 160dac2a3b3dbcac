"""`tl.densne`."""

from __future__ import annotations

from typing import Literal

from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_cpu_backend
from .._io.embedding.densne import DENSNE
from .._io.embedding.request import resolve_embedding_keys, resolve_embedding_request
from .._io.options import Options
from .._io.results.keys import get_output_adata
from .._io.results.runs import store_embedding
from .._io.validation import ObjectiveName, RadiusName, RandomState
from ._embedding_common import run_embedding


def densne(
    adata: AnnData,
    *,
    radius: RadiusName = "graph",
    dens_lambda: float | Literal["auto"] = 0.1,
    dens_frac: float | None = None,
    dens_var_shift: float = 0.1,
    objective: ObjectiveName = "default",
    scale_by: NameOrAccessor | None = None,
    n_pcs: int | None = None,
    use_rep: NameOrAccessor | None = None,
    perplexity: float = 30,
    metric: str = "euclidean",
    early_exaggeration: float = 12,
    learning_rate: float | Literal["auto"] = "auto",
    n_components: int = 2,
    maxiter: int = 220,
    random_state: RandomState = 0,
    key_added: NameOrAccessor | None = None,
    neighbors_key: NameOrAccessor | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Embed cells by t-SNE, preserving local density.

    Parameters
    ----------
    adata
        Cells with a representation, such as the result of `scanpy.pp.pca`.
    radius
        ``"graph"`` or ``"biological"``, as in `tl.densmap`. The local variability is measured on a
        stored graph if there is one, and otherwise on the neighbors of this search.
    dens_lambda
        The weight of the density term relative to t-SNE's loss. 0 leaves t-SNE's loss alone.
        ``"auto"`` tries 0.025 to 0.4, and selects by the rule of `tl.densmap`.
    dens_frac
        The final fraction of the epochs in which the density term is active. The default is 0.4, or
        0.3 for the published objective.
    dens_var_shift
        A constant added to the variance of the embedding radii, which keeps the published
        objective's correlation stable when they are nearly equal.
    objective
        ``"default"`` is adaptive-kernel den-SNE, which shows density more faithfully.
        ``"published"`` is the loss of Narayan, Berger and Cho (2021), with our optimizer.
    scale_by
        A column of `obs`, such as the cell types. The embedding is then warped smoothly, until each
        group's width is proportional to its width in the representation, regardless of its number
        of cells. Density is then comparable only within a group. Unlabeled cells, and groups of
        under 50 cells, move with their neighbors. On a biological map, each group's width is
        proportional to its dispersion from `tl.variability` instead.
    n_pcs
        Use this many leading dimensions of the representation. 0 means `X`.
    use_rep
        A key of `obsm`, or ``"X"``. By default the PCA, or `X` if there is none and it has at most
        50 variables.
    perplexity
        The effective number of neighbors. Three times as many are searched for. It is lowered if
        there are too few cells for that.
    metric
        The metric of the search.
    early_exaggeration
        The initial factor on attraction. It decays to 1 over the first 30% of the epochs.
    learning_rate
        ``"auto"`` is the number of cells over 12, and at least 200. Another value scales the step
        size by the square root of its ratio to that default.
    n_components
        The number of dimensions of the embedding, up to 3.
    maxiter
        The number of epochs.
    random_state
        The same seed gives exactly the same embedding, on any number of threads.
    key_added
        The results are stored in ``obsm[key_added]``, ``uns[key_added]`` and
        ``obs[key_added + "_radius_…"]``. Some tools find only keys that start with ``"X_"``.
    neighbors_key
        Take affinities and radii from this stored graph, as `tl.densmap` does, without a search.
        `perplexity`, `metric` and `n_pcs` then have no effect.
    n_jobs
        The number of threads. By default, all cores that the process may use.
    copy
        Return a copy with the results, and leave `adata` unchanged.

    Returns
    -------
    The copy if `copy` is true, otherwise None. The slots are those of `tl.densmap`, with ``densne``
    in their names.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.densne(adata)
    >>> adata.obsm["X_densne"].shape
    (700, 2)
    """
    options = Options.from_call(densne, locals())
    keys = resolve_embedding_keys(adata, DENSNE, options)
    with open_cpu_backend(n_jobs) as backend:
        request = resolve_embedding_request(adata, DENSNE, options, backend)
        targets, result = run_embedding(request, backend)
    adata = get_output_adata(adata, copy=copy)
    store_embedding(adata, keys, request, targets, result)
    return adata if copy else None
