"""Small test data sets, and brute-force reference implementations of the package's quantities."""

from contextlib import contextmanager
from functools import cache
from io import StringIO
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from scipy.sparse import issparse
from scipy.spatial import KDTree
from scipy.spatial.distance import cdist
from sklearn.datasets import make_blobs

import scdensmap as dm
from scdensmap._backend.cpu import CpuBackend
from scdensmap._embedding.tree import EmbeddingTree

ROOT = Path(__file__).parents[1]
_BLOB_CENTERS = [(-20, 10), (0, 10), (20, 10), (-20, -10), (0, -10), (20, -10)]
_BLOB_PARAMETERS = {
    "width": {"n_samples": 6000, "cluster_std": [0.1, 0.4, 0.6, 1, 2, 3]},
    "count": {"n_samples": [100, 200, 400, 800, 1600, 3200], "cluster_std": 2.0},
}


def make_adata(points, **obs):
    obs_names = np.arange(len(points)).astype(str)
    return AnnData(obs=pd.DataFrame(obs, index=obs_names), obsm={"X_pca": np.array(points)})


def make_clouds(cell_counts, standard_deviations, seed=0, **obs):
    """Return well-separated Gaussian clusters in 12 dimensions, labeled in `obs["group"]`."""
    labels = np.repeat(np.arange(len(cell_counts)), cell_counts)
    rng = np.random.default_rng(seed)
    noise = rng.standard_normal((len(labels), 12)) * np.array(standard_deviations)[labels, None]
    return make_adata(noise + 100 * labels[:, None], group=labels, **obs)


def compute_embedding(adata, method="densmap", **options):
    """Return the positions from `tl.densmap` or `tl.densne`, without modifying `adata`."""
    return getattr(dm.tl, method)(adata, copy=True, **options).obsm[f"X_{method}"]


def run_variability(adata, measure=None, **options):
    """Return the result table for `obs["group"]`, from counts or, without genes, from `X_pca`."""
    if adata.n_vars == 0:
        options.setdefault("use_rep", "X_pca")
    dm.tl.variability(adata, "group", **options)
    return dm.get.variability_df(adata, measure=measure)


@contextmanager
def capture_log(verbosity):
    """Yield a stream that receives Scanpy's log at `verbosity`."""
    previous_settings = sc.settings.verbosity, sc.settings.logfile
    stream = StringIO()
    sc.settings.verbosity, sc.settings.logfile = verbosity, stream
    try:
        yield stream
    finally:
        sc.settings.verbosity, sc.settings.logfile = previous_settings


def make_graph_adata(points, obs=None, **options):
    adata = make_adata(points, **(obs or {}))
    dm.pp.neighbors(adata, use_rep="X_pca", **options)
    return adata


def make_scanpy_graph_adata(points, obs=None, **options):
    """Return cells with a graph from `sc.pp.neighbors`.

    The first call compiles umap-learn, which takes almost a minute, so callers are marked slow.
    """
    adata = make_adata(points, **(obs or {}))
    sc.pp.neighbors(adata, use="obsm.X_pca", **options)
    return adata


def simulate_mixture(n_cells=600, n_dims=10, seed=0):
    """Return points and labels of three off-center Gaussians with unequal standard deviations."""
    rng = np.random.default_rng(seed)
    labels = rng.integers(3, size=n_cells)
    centers = 3 * rng.standard_normal((3, n_dims)) + 2
    noise = rng.standard_normal((n_cells, n_dims)) * np.array([0.4, 0.8, 1.6])[labels, None]
    return (centers[labels] + noise).astype(np.float32), labels


@cache
def _build_cached_mixture_adata(n_cells, build):
    points, labels = simulate_mixture(n_cells)
    return build(points, {"type": pd.Categorical(labels.astype(str))})


def make_mixture_adata(n_cells=600, build=make_graph_adata):
    return _build_cached_mixture_adata(n_cells, build).copy()


@cache
def _build_cached_blob_adata(varied_property):
    parameters = _BLOB_PARAMETERS[varied_property]
    points, labels = make_blobs(centers=_BLOB_CENTERS, random_state=1, **parameters)
    return make_graph_adata(points.astype(np.float32), {"blob": labels})


def make_blob_adata(varied_property):
    """Return six two-dimensional blobs that differ in "width" or in cell "count"."""
    return _build_cached_blob_adata(varied_property).copy()


def build_tree(points):
    return EmbeddingTree(*points.shape, CpuBackend(1)).update_positions(points.astype(np.float32))


def to_dense(matrix):
    return matrix.toarray() if issparse(matrix) else np.array(matrix)


def compute_brute_force_radii(points, weights, metric="sqeuclidean"):
    dense_weights = to_dense(weights).astype(float)
    np.fill_diagonal(dense_weights, 0)
    weighted_sums = (dense_weights * cdist(points, points, metric)).sum(axis=1)
    return np.log(weighted_sums / dense_weights.sum(axis=1))


def compute_expected_radii(points, **options):
    """Return the brute-force radii over a new graph of `points`."""
    weights = make_graph_adata(points, **options).obsp["connectivities"]
    return compute_brute_force_radii(points, weights)


def compute_knn_radii(points, k=15):
    distances, _ = KDTree(points).query(points, k + 1)
    return np.log((distances[:, 1:] ** 2).mean(axis=1))


def compute_width(points):
    """Return the median distance of `points` from their median."""
    return np.median(np.linalg.norm(points - np.median(points, axis=0), axis=1))


def compute_group_widths(points, labels):
    labels = np.asarray(labels)
    return np.array([compute_width(points[labels == label]) for label in np.unique(labels)])


def compute_spacings(positions):
    """Return each cell's median distance to its 15 nearest neighbors."""
    return np.median(KDTree(positions).query(positions, 16)[0][:, 1:], axis=1)


def compute_group_spacings(positions, labels):
    return pd.Series(compute_spacings(positions)).groupby(np.asarray(labels)).median().to_numpy()


def compute_purity(positions, labels):
    """Return, for each cell, the fraction of its five nearest neighbors that have its label."""
    labels = np.asarray(labels)
    _, neighbor_indices = KDTree(positions).query(positions, 6)
    return (labels[neighbor_indices[:, 1:]] == labels[:, None]).mean(axis=1)


def log_normalize(adata, target_sum=1e4, base=None):
    """Normalize and log-transform `adata` in place, and return it."""
    sc.pp.normalize_total(adata, target_sum=target_sum)
    sc.pp.log1p(adata, base=base)
    return adata


def compute_correlation(x, y):
    return np.corrcoef(x, y)[0, 1]


def assert_radii_agree(actual, expected, min_correlation=0.95):
    assert compute_correlation(actual, expected) > min_correlation
    assert abs(np.median(actual - expected)) < 0.15


def get_original_radii(adata, key="densmap"):
    return adata.obs[f"{key}_radius_original"].to_numpy()


class Snapshot(NamedTuple):
    """The state of an AnnData that a call must not modify if it fails or has `copy=True`."""

    obs_columns: list[str]
    obsm_keys: list[str]
    uns_repr: str
    array_bytes: list[bytes]
    """The contents of `obsm` and `obsp`, including the raw arrays of sparse matrices."""


def take_snapshot(adata):
    arrays = list(adata.obsm.values())
    for matrix in adata.obsp.values():
        if issparse(matrix):
            arrays.extend([matrix.data, matrix.indices, matrix.indptr])
        else:
            arrays.append(matrix)
    array_bytes = [np.asarray(array).tobytes() for array in arrays]
    return Snapshot(list(adata.obs), list(adata.obsm), repr(adata.uns), array_bytes)
