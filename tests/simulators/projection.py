"""Simulated inputs and evaluation metrics for `tl.project`."""

from __future__ import annotations

import numpy as np
import pandas as pd
import scanpy as sc
from anndata import AnnData
from scipy.sparse import csr_array

import scdensmap as dm
from tests.helpers import make_adata

_CALIBRATION_BIN_COUNT = 5


def preprocess_counts(counts: AnnData) -> AnnData:
    """Return a copy after log-normalization, selection of variable genes, scaling and PCA."""
    adata = counts.copy()
    sc.pp.normalize_total(adata)
    sc.pp.log1p(adata)
    adata.raw = adata.copy()
    sc.pp.highly_variable_genes(adata, n_top_genes=2000, subset=True)
    sc.pp.scale(adata, max_value=10)
    sc.pp.pca(adata)
    return adata


def compute_calibration_error(confidence: pd.Series, is_correct: pd.Series) -> float:
    """Return the expected calibration error, over confidence bins of equal width."""
    bins = np.minimum(np.floor(_CALIBRATION_BIN_COUNT * confidence), _CALIBRATION_BIN_COUNT - 1)
    bin_errors = (confidence - is_correct).groupby(bins).sum()
    return bin_errors.abs().sum() / confidence.count()


def flag_outliers(reference_points: np.ndarray, query_points: np.ndarray) -> np.ndarray:
    """Return the outlier flags of `query_points`."""
    reference = make_adata(reference_points)
    dm.pp.neighbors(reference)
    dm.tl.densmap(reference, maxiter=1)  # the flags do not depend on the positions
    query = AnnData(obsm={"X_pca": query_points}, shape=(len(query_points), 0))
    dm.tl.project(query, reference)
    return query.obs["densmap_outside"].to_numpy()


def add_batch_effect(counts: AnnData, sd: float, seed: int = 0) -> AnnData:
    """Return a copy in which each gene's counts are multiplied by a log-normal factor.

    A factor below 1 drops molecules. One above 1 duplicates them, which also adds noise.
    """
    rng = np.random.default_rng(seed)
    matrix = csr_array(counts.X, copy=True)
    factors = rng.lognormal(0, sd, counts.n_vars)[matrix.indices]
    molecules = matrix.data.astype(int)
    matrix.data[:] = molecules * (factors // 1) + rng.binomial(molecules, factors % 1)
    matrix.eliminate_zeros()
    return AnnData(matrix, counts.obs.copy(), counts.var.copy())


def simulate_reference_and_query(
    n_cells: int, n_dims: int, n_types: int, seed: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the points and labels of Gaussian cell types. Rarer types have a larger variance."""
    rng = np.random.default_rng(seed)
    labels = np.minimum(rng.geometric(0.4, n_cells), n_types) - 1
    noise_sds = np.geomspace(0.6, 2, n_types)[labels, None] * np.geomspace(2, 1, n_dims)
    centers = rng.normal(0, 6, (n_types, n_dims))
    points = centers[labels] + rng.normal(0, noise_sds)
    return points.astype(np.float32), labels
