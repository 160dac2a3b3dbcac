"""The check that a neighbor graph does not hide batch effects, which the counts still hold."""

from __future__ import annotations

from collections.abc import Hashable, Iterator
from itertools import product
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import infer_dtype, is_float_dtype
from scipy.sparse import issparse

from ..._arrays.selection import sample_indices
from ..._backend.cpu import limit_blas_threads
from ..._projection.pca import has_pca_moments
from ..._variability import batch_effects
from ..counts.matrix import CountMatrix
from ..graph.stored import is_bbknn_graph
from ..matrices import load_array
from ..messages import format_list, format_option
from ..representation import PCA_KEYS, Representation, infer_representation, read_neighbor_params

_LABEL_TYPES = {"categorical", "string", "boolean", "integer"}
_N_REPRODUCED_CELLS = 100
_N_REPRODUCED_PCS = 10
# This allows for an iterative solver. A batch correction moves the cells by tens of percent.
_MAX_REPRODUCTION_ERROR = 0.02


def _read_points(adata: AnnData, representation: Representation) -> np.ndarray | None:
    """Return all dimensions of the representation, or None unless it is a finite dense matrix."""
    array = representation.get_array(adata)
    if array is None or issparse(array):
        return None
    points = load_array(array)
    is_matrix = points.ndim == 2 and points.size and points.dtype.kind in "iuf"
    if not is_matrix or not np.isfinite([points.min(), points.max()]).all():
        return None
    return points.astype(np.result_type(points.dtype, np.float32), copy=False)


def _is_reproduced_by_loadings(adata: AnnData, points: np.ndarray) -> bool:
    """Return whether `points` are `X` or a layer times stored loadings, as a subset's PCs are."""
    if getattr(adata, "mod", None):
        return False
    cells = np.sort(sample_indices(adata.n_obs, _N_REPRODUCED_CELLS))
    expected = points[cells, :_N_REPRODUCED_PCS]
    n_pcs = expected.shape[1]
    all_loadings = [
        np.nan_to_num(load_array(array)[:, :n_pcs])
        for array in adata.varm.values()
        if is_float_dtype(array) and len(array.shape) == 2 and array.shape[1] >= n_pcs
    ]
    matrices: list[Any] = [adata.X, *(adata.layers[name] for name in adata.layers if name)]
    for loadings, matrix in product(all_loadings, matrices):
        if matrix is not None and np.dtype(matrix.dtype).kind in "iuf":
            errors = load_array(matrix[cells]) @ loadings - expected
            if errors.var(axis=0).sum() < _MAX_REPRODUCTION_ERROR**2 * expected.var(axis=0).sum():
                return True
    return False


def is_label_column(column: pd.Series) -> bool:
    """Return whether the values of `column` can be labels, unlike floats or lists."""
    return infer_dtype(column) in _LABEL_TYPES


def _encode_labels(column: pd.Series) -> np.ndarray:
    return pd.factorize(column, use_na_sentinel=False)[0]


def _iterate_batch_candidates(
    adata: AnnData, points: np.ndarray, cells: np.ndarray, *, is_pca: bool
) -> Iterator[tuple[Hashable, np.ndarray]]:
    """Yield each key of `obs` that `points` may be corrected for, with the codes of `cells`."""
    for key, column in adata.obs.items():
        labels = column.iloc[cells]
        if not is_label_column(labels):
            continue
        codes = _encode_labels(labels)
        if not 0 < codes.max(initial=0) < batch_effects.MAX_BATCH_COUNT:
            continue
        # A PCA can be corrected only through the expression that it was computed from.
        if not is_pca or batch_effects.has_equal_means(points, _encode_labels(column)):
            yield key, codes


def _find_hidden_batches(
    adata: AnnData, points: np.ndarray, counts: CountMatrix, strata: np.ndarray, *, is_pca: bool
) -> list[str]:
    """Return the columns whose batch effect `points` hide, with its size, the largest first."""
    cells = np.flatnonzero(strata >= 0)
    cells = np.sort(cells[sample_indices(len(cells), batch_effects.MAX_PAIRED_CELLS)])
    candidates = dict(_iterate_batch_candidates(adata, points, cells, is_pca=is_pca))
    if not candidates:
        return []
    pairs = batch_effects.build_neighbor_pairs(
        points[cells], counts.read_decoded_rows(cells), strata[cells]
    )
    variances = {
        key: batch_effects.estimate_hidden_variance(pairs, codes)
        for key, codes in candidates.items()
    }
    keys = sorted(variances, key=variances.__getitem__, reverse=True)
    return [f"`obs[{key!r}]` (+{variances[key]:.0%} variance)" for key in keys if variances[key]]


@limit_blas_threads()
def describe_corrected_points(
    adata: AnnData, representation: Representation, counts: CountMatrix, strata: np.ndarray
) -> str:
    """Return a phrase to follow "The graph was built", or "" if nothing suggests a correction."""
    if representation.is_expression:
        return ""
    name, points = representation.use_rep, _read_points(adata, representation)
    is_pca = False
    if points is not None:
        is_pca = has_pca_moments(points) or _is_reproduced_by_loadings(adata, points)
        if hidden := _find_hidden_batches(adata, points, counts, strata, is_pca=is_pca):
            return f"on {name!r}, in which neighbors' counts differ by {format_list(hidden)}"
    # Subsetting and preprocessing can leave a plain PCA without evidence, so its name is trusted.
    if is_pca or name.rpartition(":")[2] in PCA_KEYS:
        return ""
    return f"on {name!r}, which does not appear to be a plain PCA"


def describe_corrected_graph(
    adata: AnnData, neighbors_key: str, counts: CountMatrix, strata: np.ndarray
) -> str:
    """Return `describe_corrected_points` for a stored graph, which can also be from bbknn."""
    params = read_neighbor_params(adata, neighbors_key)
    if not params:
        return ""
    if is_bbknn_graph(adata, neighbors_key):
        return "by bbknn"
    representation = infer_representation(adata, params)
    if representation is None:
        return ""
    return describe_corrected_points(adata, representation, counts, strata)


def check_uncorrected(correction: str, advice: str) -> None:
    """Raise unless `correction` is empty. `advice` is the clause that says how to name batches."""
    if correction:
        raise ValueError(
            f"The neighbor graph was built {correction}. The counts are not corrected for batches, "
            f"whose differences would count as spread. {advice}. If there are no batches, or their "
            "differences should count, pass a constant column of `obs` as "
            f"{format_option('batch_key')}."
        )
