"""`pp.neighbors`."""

from __future__ import annotations

from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_cpu_backend
from .._io.graph.request import resolve_neighbors_request
from .._io.options import Options
from .._io.reporting import track_progress
from .._io.results.keys import get_output_adata
from .._io.results.neighbors import store_knn_graph
from .._io.validation import RandomState
from .._neighbors.knn_graph import compute_knn_graph


def neighbors(
    adata: AnnData,
    n_neighbors: int = 15,
    n_pcs: int | None = None,
    *,
    use_rep: NameOrAccessor | None = None,
    metric: str = "euclidean",
    random_state: RandomState = 0,
    key_added: NameOrAccessor | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Build the neighbor graph that `scanpy.pp.neighbors` builds, in less time.

    Scanpy's clustering, UMAP, PAGA and diffusion maps work on the result. Small data is searched
    exactly, which under the fast metrics means up to 8,192 cells. In larger data, the search is
    tuned to find 99% of the true neighbors of a random subsample of cells.

    Parameters
    ----------
    adata
        Cells with a representation, such as the result of `scanpy.pp.pca`.
    n_neighbors
        The size of a neighborhood, including the cell itself, as in Scanpy.
    n_pcs
        Use this many leading dimensions of the representation. 0 means `X`.
    use_rep
        A key of `obsm`, ``"X"`` or ``"layers.name"``. As in Scanpy, the default is `X` if it has
        at most 50 variables, and otherwise the PCA.
    metric
        ``"euclidean"``, ``"sqeuclidean"``, ``"cosine"`` and ``"correlation"`` are fast.
        ``"manhattan"``, ``"chebyshev"``, ``"braycurtis"``, ``"canberra"`` and ``"hamming"`` use
        scikit-learn or pynndescent, and are no faster than in Scanpy.
    random_state
        The same seed gives exactly the same graph, on any number of threads.
    key_added
        The graph is stored in ``uns[key_added]``, ``obsp[key_added + "_distances"]`` and
        ``obsp[key_added + "_connectivities"]``.
    n_jobs
        The number of threads. By default, all cores that the process may use.
    copy
        Return a copy with the results, and leave `adata` unchanged.

    Returns
    -------
    The copy if `copy` is true, otherwise None. These slots are written:

    ``obsp["distances"]``
        Each cell's distances to its ``n_neighbors - 1`` nearest neighbors.
    ``obsp["connectivities"]``
        UMAP's weights between neighbors.
    ``uns["neighbors"]``
        The ``params``, and the ``recall``: the fraction of the subsample's true neighbors that the
        search found.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.pp.neighbors(adata, n_neighbors=10)
    >>> adata.uns["neighbors"]["recall"]
    1.0
    """
    options = Options.from_call(neighbors, locals())
    request = resolve_neighbors_request(adata, options)
    with (
        open_cpu_backend(n_jobs) as cpu,
        track_progress("neighbors", adata.n_obs, "cell") as report_progress,
    ):
        graph = compute_knn_graph(request.task, cpu, report_progress)
    adata = get_output_adata(adata, copy=copy)
    store_knn_graph(adata, request, graph)
    return adata if copy else None
