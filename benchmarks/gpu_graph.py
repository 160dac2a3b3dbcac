"""Neighbor graphs for the GPU benchmark, whose run time Scanpy's search would dominate."""

from __future__ import annotations

import numpy as np
import pandas as pd
import torch
from anndata import AnnData
from scipy.sparse import csr_matrix

_NEIGHBOR_COUNT = 15
_CELLS_PER_LIST = 2500
_PROBED_LIST_COUNT = 32
_MAX_BATCH_DISTANCE_COUNT = 2**29
_BISECTION_STEPS = 20


def _search_exhaustively(points: torch.Tensor, queries: torch.Tensor, k: int) -> torch.Tensor:
    """Return the indices of the `k` nearest `points` to each query."""
    squared_norms = (points**2).sum(1)
    index_batches = []
    for batch in queries.split(1 + _MAX_BATCH_DISTANCE_COUNT // len(points)):
        scores = torch.addmm(squared_norms, batch, points.T, alpha=-2)
        index_batches.append(scores.topk(k, largest=False).indices)
    return torch.cat(index_batches)


def _find_neighbors(points: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Return neighbor indices and distances, from inverted lists around subsampled cells.

    Up to 80,000 cells, every list is probed and the search is exact.
    """
    centers = points[::_CELLS_PER_LIST]
    assignments = _search_exhaustively(centers, points, 1)[:, 0]
    list_sizes = assignments.bincount(minlength=len(centers)).tolist()
    inverted_lists = assignments.argsort().split(list_sizes)
    probes = _search_exhaustively(centers, centers, min(_PROBED_LIST_COUNT, len(centers))).tolist()
    indices = torch.empty((len(points), _NEIGHBOR_COUNT), dtype=torch.int64, device="cuda")
    distances = torch.empty((len(points), _NEIGHBOR_COUNT), device="cuda")
    for cells, probed_lists in zip(inverted_lists, probes, strict=True):
        candidates = torch.cat([inverted_lists[index] for index in probed_lists])
        ranking = _search_exhaustively(points[candidates], points[cells], _NEIGHBOR_COUNT)
        neighbors = candidates[ranking]
        distances[cells], order = (points[neighbors] - points[cells, None]).norm(dim=2).sort()
        indices[cells] = neighbors.gather(1, order)
    return indices, distances


def _compute_fuzzy_union(indices: torch.Tensor, distances: torch.Tensor) -> torch.Tensor:
    """Return UMAP's symmetric edge weights, as a sparse CSR tensor."""
    n_cells = len(indices)
    excess_distances = distances[:, 1:] - distances[:, 1:2]
    log_rates = torch.zeros((n_cells, 1), device="cuda")
    for step in range(1, _BISECTION_STEPS + 1):
        weights = (-excess_distances * log_rates.exp()).exp()
        residuals = weights.sum(1, keepdim=True) - np.log2(_NEIGHBOR_COUNT)
        log_rates += residuals.sign() * 16 / 2**step
    rows = torch.arange(n_cells, device="cuda").repeat_interleave(_NEIGHBOR_COUNT - 1)
    edges = torch.stack([rows, indices[:, 1:].ravel()])
    # The union is 1 - (1 - a)(1 - b), so the logs of the complements add over both directions.
    log_complements = (-weights.ravel()).log1p().repeat(2)
    log_sums = torch.sparse_coo_tensor(
        torch.cat([edges, edges.flip(0)], 1), log_complements, (n_cells, n_cells)
    ).coalesce()
    return (-log_sums.expm1()).to_sparse_csr()


def _convert_to_scipy(
    values: torch.Tensor, indices: torch.Tensor, indptr: torch.Tensor
) -> csr_matrix:
    arrays = tuple(tensor.cpu().numpy() for tensor in (values, indices.int(), indptr.int()))
    n_cells = len(indptr) - 1
    return csr_matrix(arrays, shape=(n_cells, n_cells))


def build_graph_adata(points: np.ndarray, labels: np.ndarray) -> AnnData:
    """Return labeled cells with a graph as rapids-singlecell builds and stores it."""
    n_cells = len(points)
    indices, distances = _find_neighbors(torch.from_numpy(points).cuda())
    weights = _compute_fuzzy_union(indices, distances)
    indptr = _NEIGHBOR_COUNT * torch.arange(n_cells + 1)
    obsp = {
        "distances": _convert_to_scipy(distances.ravel(), indices.ravel(), indptr),
        "connectivities": _convert_to_scipy(
            weights.values(), weights.col_indices(), weights.crow_indices()
        ),
    }
    del indices, distances, weights
    torch.cuda.empty_cache()
    obs = pd.DataFrame({"label": pd.Categorical(labels)}, index=pd.RangeIndex(n_cells).astype(str))
    params = {
        "n_neighbors": _NEIGHBOR_COUNT,
        "method": "rapids",
        "metric": "euclidean",
        "use_rep": "X_pca",
    }
    return AnnData(
        obs=obs, obsm={"X_pca": points}, obsp=obsp, uns={"neighbors": {"params": params}}
    )
