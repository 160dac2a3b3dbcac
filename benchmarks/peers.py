"""The closest equivalents in other packages.

Each function prepares the input outside the timed region, and returns the call to time.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np
from anndata import AnnData

Call = Callable[[], np.ndarray]


def _read_neighbors(adata: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices and distances of each cell's neighbors, excluding the cell itself.

    The stored rows must have equal length. They may include the cell itself.
    """
    graph = adata.obsp["distances"]
    k = adata.uns["neighbors"]["params"]["n_neighbors"] - 1
    stored_indices = graph.indices.reshape(adata.n_obs, -1)
    stored_distances = graph.data.reshape(adata.n_obs, -1)
    is_self = stored_indices == np.arange(adata.n_obs)[:, None]
    order = np.argsort(np.where(is_self, np.inf, stored_distances))[:, :k]
    indices = np.take_along_axis(stored_indices, order, 1).astype(np.int64)
    distances = np.take_along_axis(stored_distances, order, 1).astype(np.float32)
    return indices, distances


def _read_neighbors_with_self(adata: AnnData) -> tuple[np.ndarray, np.ndarray]:
    """Return the result of `_read_neighbors`, with each cell as its own first neighbor."""
    indices, distances = _read_neighbors(adata)
    return np.c_[np.arange(adata.n_obs), indices], np.pad(distances, [(0, 0), (1, 0)])


def prepare_fastumap_densmap(adata: AnnData) -> Call:
    """Return a call of fastumap's densMAP with precomputed neighbors."""
    from fastumap import umap_project

    knn = _read_neighbors_with_self(adata)
    return lambda: umap_project(adata.obsm["X_pca"], densmap=True, precomputed_knn=knn)


def prepare_umap_learn_densmap(adata: AnnData) -> Call:
    """Return a call of umap-learn's densMAP with precomputed neighbors and its new optimizer."""
    from umap import UMAP

    knn = _read_neighbors_with_self(adata)
    options = {"densmap": True, "precomputed_knn": knn, "compatibility_layout": False}
    return lambda: UMAP(**options).fit_transform(adata.obsm["X_pca"])


def prepare_manifolds_densmap(adata: AnnData, class_name: str = "DensMAP") -> Call:
    """Return a call of a densMAP class of manifolds-rs with precomputed neighbors."""
    import manifolds_rs

    indices, distances = _read_neighbors(adata)
    estimator_class = getattr(manifolds_rs, class_name)

    def compute_embedding() -> np.ndarray:
        estimator = estimator_class(min_dist=0.1, n_neighbors=indices.shape[1] + 1)
        points = adata.obsm["X_pca"]
        return estimator.fit_transform(points, knn_indices=indices, knn_distances=distances)

    return compute_embedding


def prepare_manifolds_densne(adata: AnnData) -> Call:
    """Return a call of manifolds-rs's den-SNE, which includes its neighbor search."""
    from manifolds_rs import DensNE

    return lambda: DensNE(approx="fft").fit_transform(adata.obsm["X_pca"])


def prepare_umap_transform(query: AnnData, reference: AnnData) -> Call:
    """Return a call of umap-learn's `transform`.

    It does not support densMAP, so the model is a plain UMAP with the densMAP's positions.
    """
    from umap import UMAP

    model = UMAP(n_epochs=0, init=reference.obsm["X_densmap"]).fit(reference.obsm["X_pca"])
    model.n_epochs = None
    return lambda: model.transform(query.obsm["X_pca"])
