"""Identifying the representation and the batches that a stored graph was built from.

The graph's `params` can be incomplete or outdated, so its stored distances take precedence.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array, issparse

from ..._neighbors.batches import is_batch_balanced
from ..._neighbors.distances import (
    DistanceSample,
    contradicts_coordinates,
    identify_metric,
    sample_second_order_neighbors,
)
from ..matrices import load_array
from ..representation import Representation, read_neighbor_params, unwrap_scalar

_MAX_CHECKED_COLUMNS = 5000
_BALANCE_CHECK_ROW_COUNT = 40


class RepresentationMatch(NamedTuple):
    """The representation of a graph's distances, or None if it cannot be identified."""

    representation: Representation | None
    is_verified: bool = False
    """Whether the representation reproduces the distances, as opposed to only being recorded."""


def _read_rows(adata: AnnData, use_rep: str, cell_indices: np.ndarray) -> np.ndarray | None:
    """Return dense rows of a representation, or None if it is unsuitable or expensive to read.

    A backed or lazy `X` or layer is never loaded.
    """
    if use_rep in adata.obsm:
        points = load_array(adata.obsm[use_rep])
    elif adata.isbacked:
        return None
    else:
        points = Representation(use_rep).get_array(adata)
    is_in_memory = isinstance(points, np.ndarray) or issparse(points)
    if not is_in_memory or points.ndim != 2 or points.dtype.kind not in "iuf":
        return None
    if not 0 < points.shape[1] <= _MAX_CHECKED_COLUMNS:
        return None
    rows = points[cell_indices]
    return rows.toarray() if issparse(rows) else np.asarray(rows)


def _read_endpoints(
    adata: AnnData, use_rep: str, sample: DistanceSample
) -> list[np.ndarray] | None:
    """Return the source points and the target points of the sampled pairs."""
    cell_indices = np.concatenate([sample.row_indices, sample.column_indices])
    rows = _read_rows(adata, use_rep, cell_indices)
    return None if rows is None else np.split(rows, 2)


def find_matching_representation(
    adata: AnnData, candidates: list[str], sample: DistanceSample
) -> Representation | None:
    """Return the first of the `candidates` whose points reproduce the sampled distances."""
    for use_rep in dict.fromkeys(candidates):
        endpoints = _read_endpoints(adata, use_rep, sample)
        if endpoints is None:
            continue
        metric_match = identify_metric(endpoints[0], endpoints[1], sample.distances)
        if metric_match is not None:
            metric, n_dims = metric_match
            return Representation(use_rep, n_dims, metric)
    return None


def identify_representation(
    adata: AnnData,
    params: Mapping[str, Any],
    recorded: Representation | None,
    sample: DistanceSample,
) -> RepresentationMatch:
    """Return the representation that reproduces the sampled distances.

    If there is none, return the `recorded` one, unless the distances contradict it.
    """
    candidates = [] if recorded is None else [recorded.use_rep]
    candidates += [key for key, array in adata.obsm.items() if isinstance(array, np.ndarray)]
    candidates.append("X")
    layers = getattr(adata, "layers", None) or {}
    candidates += [f"layers.{key}" for key in layers if key]  # `layers[None]` is `X`
    verified = find_matching_representation(adata, candidates, sample)
    if verified is not None:
        return RepresentationMatch(verified, is_verified=True)

    is_precomputed = "metric" in params and params["metric"] in (None, "precomputed")
    if recorded is None or is_precomputed or params.get("metric_kwds"):
        return RepresentationMatch(None)
    endpoints = _read_endpoints(adata, recorded.use_rep, sample)
    if endpoints is not None:
        endpoints = [recorded.select_dimensions(points) for points in endpoints]
        if contradicts_coordinates(endpoints, sample.distances, recorded.metric):
            return RepresentationMatch(None)
    return RepresentationMatch(recorded)


def count_skipped_neighbors(
    adata: AnnData, representation: Representation, distances: csr_array
) -> np.ndarray:
    """Return, for a subsample of cells, how many closer cells the graph omits from their rows.

    A batch-corrected graph omits many. `representation` must have been verified.
    """
    second_order = sample_second_order_neighbors(distances)
    rows = _read_rows(adata, representation.use_rep, second_order.cells)
    assert rows is not None
    points = representation.select_dimensions(rows)
    return second_order.count_closer_cells(points, representation.metric)


def get_recorded_batch(params: Mapping[str, Any]) -> Any:
    """Return the batch column's name or the batch labels that bbknn recorded, or None."""
    if "bbknn" in params:
        return unwrap_scalar(params["bbknn"].get("batch_key"))
    return params.get("batch") if "neighbors_within_batch" in params else None


def has_bbknn_params(params: Mapping[str, Any]) -> bool:
    """Return whether `params` were written by the bbknn package or by `scanpy.pp.bbknn`."""
    return "bbknn" in params or "neighbors_within_batch" in params


def _is_factorizable(column: pd.Series) -> bool:
    """Return False for an object column of non-strings, which may hold unhashable lists."""
    return column.dtype != object or isinstance(column.iloc[0], str)


def find_batches(adata: AnnData, neighbors_key: str | None, distances: Any) -> np.ndarray | None:
    """Return each cell's batch code if the graph is batch-balanced by known labels, or None.

    If `params` name no existing column, every column is tested for balanced neighborhoods:
    rapids-singlecell does not record that it ran bbknn, and a column may have been renamed.
    """
    recorded_batch = get_recorded_batch(read_neighbor_params(adata, neighbors_key))
    if isinstance(recorded_batch, str) and recorded_batch in adata.obs:
        return pd.factorize(adata.obs[recorded_batch])[0]
    if not issparse(distances):
        return None

    sampled_cells = np.arange(0, adata.n_obs, 1 + adata.n_obs // _BALANCE_CHECK_ROW_COUNT)
    entries = csr_array(distances[sampled_cells]).tocoo()
    # Each neighborhood includes its cell exactly once, whether or not the diagonal is stored.
    is_off_diagonal = entries.col != sampled_cells[entries.row]
    neighborhoods = np.concatenate([entries.row[is_off_diagonal], np.arange(len(sampled_cells))])
    members = np.concatenate([entries.col[is_off_diagonal], sampled_cells])

    candidates = [column for _, column in adata.obs.items() if _is_factorizable(column)]
    if np.shape(recorded_batch) == (adata.n_obs,):
        candidates.append(pd.Series(recorded_batch))
    for column in candidates:
        member_codes = pd.factorize(column.iloc[members], use_na_sentinel=False)[0]
        if is_batch_balanced(neighborhoods, member_codes):
            return pd.factorize(column)[0]
    return None
