"""Compiling densMAP's kernels on a second core during the first run. numba uses only one."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_matrix
from scipy.spatial import KDTree

from .. import tl
from .._io.backends import open_cpu_backend
from .._kernels.epoch import run_epoch
from .._kernels.jit import has_empty_cache
from .processes import start_child_process

# Enough cells to have a coarse graph, so that every kernel runs.
_CELL_COUNT = 600
_NEIGHBOR_COUNT = 15
_EPOCH_COUNT = 10


@contextmanager
def precompile_densmap(n_jobs: int | None) -> Iterator[Callable[[], None]]:
    """Fill an empty kernel cache in another process, and yield a function that waits for that."""
    with open_cpu_backend(n_jobs) as cpu:
        is_useful = cpu.n_threads > 1 and has_empty_cache(run_epoch)
    if not is_useful:
        yield lambda: None
        return
    with start_child_process(_fill_cache) as process:
        yield process.join


def _fill_cache() -> None:
    try:
        embed_random_cells()
    finally:
        os._exit(0)  # After an error, the parent compiles the rest and reports its own errors.


def embed_random_cells() -> None:
    """Run densMAP on a graph like that of `pp.neighbors`, without compiling its search."""
    points = np.random.default_rng(0).random((_CELL_COUNT, 5), np.float32)
    lengths, indices = KDTree(points).query(points, range(2, _NEIGHBOR_COUNT + 1))
    indptr = np.arange(0, indices.size + 1, indices.shape[1])
    shape = _CELL_COUNT, _CELL_COUNT
    distances = csr_matrix((lengths.ravel(), indices.ravel(), indptr), shape, np.float32)
    weights = distances.maximum(distances.T).sign()
    adata = AnnData(
        shape=(_CELL_COUNT, 0),
        obsm={"X_pca": points},
        obsp={"distances": distances, "connectivities": weights},
        uns={"neighbors": {"params": {"n_neighbors": _NEIGHBOR_COUNT, "use_rep": "X_pca"}}},
    )
    tl.densmap(adata, maxiter=_EPOCH_COUNT, n_jobs=2)
