"""Storing the result of `pp.neighbors`."""

from __future__ import annotations

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_matrix

from ..._neighbors.knn_graph import KnnGraph
from ..graph.request import NeighborsRequest
from ..reporting import log_info


def store_knn_graph(adata: AnnData, request: NeighborsRequest, graph: KnnGraph) -> None:
    """Write `graph` to the slots that `scanpy.pp.neighbors` uses."""
    if request.key_added is None:
        key, prefix = "neighbors", ""
    else:
        key, prefix = request.key_added, f"{request.key_added}_"
    connectivities_key = f"{prefix}connectivities"
    distances_key = f"{prefix}distances"
    adata.obsp[connectivities_key] = csr_matrix(graph.connectivities, dtype=np.float32)
    adata.obsp[distances_key] = csr_matrix(graph.distances, dtype=np.float32)
    adata.uns[key] = {
        "connectivities_key": connectivities_key,
        "distances_key": distances_key,
        "params": request.params,
        "recall": graph.recall,
    }
    use_rep = request.representation.use_rep
    log_info(f"    added uns[{key!r}], with a recall of {graph.recall:.3f} in {use_rep!r}")
