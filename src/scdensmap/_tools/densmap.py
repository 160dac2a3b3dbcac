"""`tl.densmap`."""

from __future__ import annotations

from typing import Literal

import numpy as np
from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_backend
from .._io.embedding.densmap import DENSMAP
from .._io.embedding.request import resolve_embedding_keys, resolve_embedding_request
from .._io.options import Options
from .._io.results.keys import get_output_adata
from .._io.results.runs import store_embedding
from .._io.validation import ObjectiveName, RadiusName, RandomState
from ._embedding_common import run_embedding


def densmap(
    adata: AnnData,
    *,
    radius: RadiusName = "graph",
    dens_lambda: float | Literal["auto"] = 2.0,
    dens_frac: float | None = None,
    dens_var_shift: float = 0.1,
    objective: ObjectiveName = "default",
    scale_by: NameOrAccessor | None = None,
    use_rep: NameOrAccessor | None = None,
    min_dist: float = 0.1,
    spread: float = 1.0,
    n_components: int = 2,
    maxiter: int | None = None,
    alpha: float = 1.0,
    gamma: float = 1.0,
    negative_sample_rate: float = 5,
    init_pos: NameOrAccessor | np.ndarray | None = "auto",
    random_state: RandomState = 0,
    a: float | None = None,
    b: float | None = None,
    key_added: NameOrAccessor | None = None,
    neighbors_key: NameOrAccessor | None = "neighbors",
    n_jobs: int | None = None,
    device: Literal["cpu", "cuda"] = "cpu",
    copy: bool = False,
) -> AnnData | None:
    """Embed the neighbor graph by UMAP, preserving local density.

    Parameters
    ----------
    adata
        Cells on which `pp.neighbors` or `scanpy.pp.neighbors` has been run.
    radius
        What the spacing of the cells shows. ``"graph"`` is the paper's radius, the distance to a
        cell's neighbors in the representation, which depends strongly on sequencing depth.
        ``"biological"`` makes spacing proportional to `tl.local_variability`, and needs UMI counts.
        A stored ``obs["local_variability"]`` is reused if it is from the same counts and graph.
        Otherwise it is computed and stored, with the `batch_key` and `counts_layer` of any previous
        result. So run `tl.local_variability` first to set those, as a batch-corrected graph needs.
    dens_lambda
        The weight of the density term relative to UMAP's loss. 0 leaves UMAP's loss alone, but
        with this package's optimizer, so the result is not `scanpy.tl.umap`'s. ``"auto"`` tries
        0.5, 1, 2, 4 and 8, and keeps the best density R² among those whose neighbor recall is
        within 5% of the best. On a biological map, it keeps the smallest spacing error instead.
    dens_frac
        The final fraction of the epochs in which the density term is active. The default is 0.8, or
        0.3 for the published objective.
    dens_var_shift
        A constant added to the variance of the embedding radii, which keeps the published
        objective's correlation stable when they are nearly equal.
    objective
        ``"default"`` is adaptive-kernel densMAP, which shows density more faithfully.
        ``"published"`` is the loss of Narayan, Berger and Cho (2021), with our optimizer.
    scale_by
        A column of `obs`, such as the cell types. The embedding is then warped smoothly, until each
        group's width is proportional to its width in the representation, regardless of its number
        of cells. Density is then comparable only within a group. Unlabeled cells, and groups of
        under 50 cells, move with their neighbors. On a biological map, each group's width is
        proportional to its dispersion from `tl.variability` instead.
    use_rep
        The representation to measure radii in: a key of `obsm`, ``"X"``, ``"layers.name"``, or
        ``"modality:key"`` for a MuData. By default, the one that the graph was built in.
    min_dist
        The distance below which the output kernel is nearly flat, at most `spread`.
    spread
        The kernel spread: the distance scale of the output kernel.
    n_components
        The number of dimensions of the embedding.
    maxiter
        The number of epochs on the full graph, which also sets the number on the coarse graphs.
        The default is 330 up to 1,000 cells, 100 from 2,500 to 20,000, and 130 from 100,000. The
        published objective has at least 200.
    alpha
        A factor on the step size. It does not apply to the default objective's density phase.
    gamma
        The weight of repulsion.
    negative_sample_rate
        The repulsion per edge. It multiplies `gamma`, and does not change the running time.
    init_pos
        The global arrangement. ``"auto"`` preserves the order of distances in the representation,
        and hardly depends on the seed or the row order. If the representation is sparse, invalid or
        unrelated to the graph, it is ``"spectral"``, which uses only the graph. Also ``"pca"``,
        ``"random"``, ``"paga"``, a key of `obsm`, or an array, whose units do not matter.
    random_state
        The same seed gives exactly the same embedding, on any number of threads. Another seed
        changes the details, and keeps the arrangement of the clusters.
    a
        A parameter of the output kernel, 1 / (1 + a d^2b). By default it is fitted to `min_dist`
        and `spread`.
    b
        The exponent parameter of the output kernel, with the same default.
    key_added
        The results are stored in ``obsm[key_added]``, ``uns[key_added]`` and
        ``obs[key_added + "_radius_…"]``. Some tools find only keys that start with ``"X_"``.
    neighbors_key
        The graph to use, as in `scanpy.tl.umap`.
    n_jobs
        The number of threads. By default, all cores that the process may use.
    device
        ``"cuda"`` runs on an NVIDIA GPU, and needs the ``gpu`` extra. A seed then gives the same
        embedding on the same GPU. It differs from the CPU's embedding, and has the same quality.
    copy
        Return a copy with the results, and leave `adata` unchanged.

    Returns
    -------
    The copy if `copy` is true, otherwise None. These slots are written:

    ``obsm["X_densmap"]``
        The positions.
    ``obs["densmap_radius_original"]``
        The log mean squared distance to the cell's neighbors in the representation. On a biological
        map it is twice the log of the local variability, which is raised to at least 0.1, and
        replaced by the median where it is NaN.
    ``obs["densmap_radius_embedding"]``
        The log mean squared distance to the cell's neighbors in the embedding.
    ``obs["densmap_radius_graph"]``
        On a biological map only, the radius in the representation.
    ``uns["densmap"]``
        The ``params``, and under ``radii`` the representation and metric of the original radii.
        With the graph's radius, ``radii["depth_correlation"]`` is its Spearman correlation with
        sequencing depth in a subsample of the cells. It is absent if depth is unknown.
    ``uns["densmap"]["sizes"]``
        With `scale_by`, a table of each group's width in the representation (``true_spread``) and
        in the embedding (``drawn_spread``). A width is the median distance of the cells from their
        median. If a group has several components in the embedding (``n_islands``), the distances
        between them are not to scale. The columns that end in ``_in_islands`` measure each cell
        from the median of its component. ``ratio`` is the embedded width over the original width
        by those columns, relative to the median group: 1 is to scale. On a biological map,
        ``true_spread`` is the group's dispersion.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.densmap(adata)
    >>> adata.obsm["X_densmap"].shape
    (700, 2)
    """
    options = Options.from_call(densmap, locals())
    keys = resolve_embedding_keys(adata, DENSMAP, options)
    with open_backend(device, n_jobs) as backend:
        request = resolve_embedding_request(adata, DENSMAP, options, backend)
        targets, result = run_embedding(request, backend)
    adata = get_output_adata(adata, copy=copy)
    store_embedding(adata, keys, request, targets, result)
    return adata if copy else None
