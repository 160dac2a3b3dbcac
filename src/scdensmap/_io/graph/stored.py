"""Reading a stored neighbor graph. docs/inputs.md lists the supported cases."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum, auto
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_array

from ..._backend.cpu import CpuBackend
from ..._neighbors.distances import are_similarities, count_off_diagonal_entries, sample_distances
from ..._neighbors.graph import DEFAULT_NEIGHBOR_COUNT
from ..._neighbors.weights import canonicalize_weights
from ..matrices import REBUILD_GRAPH_ADVICE, read_matrix
from ..messages import format_option
from ..representation import (
    Representation,
    get_recorded_metric,
    infer_representation,
    is_multimodal_graph,
    read_neighbor_params,
    resolve_representation,
    unwrap_scalar,
)
from . import provenance

# A graph counts as batch-corrected if the median cell omits this many closer cells.
_MIN_SKIPPED_IN_CORRECTED_GRAPH = 2


class DistanceStatus(Enum):
    """Whether radii can be computed from a graph's stored distances, and if not, why."""

    VALID = auto()
    MISSING = auto()
    SIMILARITIES = auto()
    MULTIMODAL = auto()
    OTHER_REPRESENTATION = auto()
    SKIPS_NEIGHBORS = auto()
    BATCH_BALANCED = auto()


class SearchStatus(Enum):
    """Whether radii can be computed by a new neighbor search, and if not, why."""

    AVAILABLE = auto()
    UNKNOWN_REPRESENTATION = auto()
    UNKNOWN_BATCHES = auto()


class StoredGraph(NamedTuple):
    """A validated graph, and the representation that it was built in."""

    weights: csr_array
    distances: csr_array | np.ndarray | None
    """None unless `distance_status` is `VALID`."""
    n_neighbors: int
    representation: Representation
    distance_status: DistanceStatus
    search_status: SearchStatus


class _DistanceCheck(NamedTuple):
    status: DistanceStatus
    representation: Representation | None
    has_nearest_neighbors: bool = False
    """Whether the rows were verified to list each cell's nearest neighbors."""


class _MatrixKeys(NamedTuple):
    weights: str
    distances: str


def read_weights(adata: AnnData, neighbors_key: str | None, cpu: CpuBackend) -> csr_array:
    """Return the stored graph's weights, symmetrized and without a diagonal."""
    key = _read_matrix_keys(adata, neighbors_key).weights
    return canonicalize_weights(read_matrix(adata, key, cpu), cpu)


def _read_distances(
    adata: AnnData, neighbors_key: str | None, cpu: CpuBackend
) -> csr_array | np.ndarray | None:
    key = _read_matrix_keys(adata, neighbors_key).distances
    return read_matrix(adata, key, cpu) if key in adata.obsp else None


def read_graph(
    adata: AnnData, neighbors_key: str | None, use_rep: str | None, cpu: CpuBackend
) -> StoredGraph:
    """Return the stored graph, with the representation, metric and batches for its radii."""
    weights = read_weights(adata, neighbors_key, cpu)
    distances = _read_distances(adata, neighbors_key, cpu)
    params = read_neighbor_params(adata, neighbors_key)
    if use_rep is None:
        expected = infer_representation(adata, params)
    else:
        expected = resolve_representation(adata, use_rep, None, params)

    check = _DistanceCheck(DistanceStatus.BATCH_BALANCED, expected)
    if not provenance.has_bbknn_params(params):
        check = _check_distances(
            adata, distances, weights, params, expected, is_explicit=use_rep is not None
        )
    batches = None
    if not check.has_nearest_neighbors:  # True nearest neighbors are balanced only by chance.
        batches = provenance.find_batches(adata, neighbors_key, distances)
    status, representation = check.status, check.representation
    if batches is not None:
        status, representation = DistanceStatus.BATCH_BALANCED, expected
    is_balanced = status is DistanceStatus.BATCH_BALANCED

    if representation is None or (use_rep is None and representation.get_array(adata) is None):
        search_status = SearchStatus.UNKNOWN_REPRESENTATION
    elif is_balanced and batches is None and use_rep is None:
        search_status = SearchStatus.UNKNOWN_BATCHES
    else:
        search_status = SearchStatus.AVAILABLE

    if representation is None:
        representation = Representation("", metric=get_recorded_metric(params))
    if batches is not None:
        representation = representation.with_batches(batches, weights)
    valid_distances = distances if status is DistanceStatus.VALID else None
    # bbknn's `n_neighbors` grows with the number of batches, so the default is used instead.
    n_neighbors = _count_neighbors({} if is_balanced else params, valid_distances, adata.n_obs)
    return StoredGraph(weights, valid_distances, n_neighbors, representation, status, search_status)


def _check_distances(
    adata: AnnData,
    distances: csr_array | np.ndarray | None,
    weights: csr_array,
    params: Mapping[str, Any],
    expected: Representation | None,
    *,
    is_explicit: bool,
) -> _DistanceCheck:
    """Return whether `distances` are nearest-neighbor distances, and in which representation.

    `expected` comes from the user's `use_rep` if `is_explicit`, and otherwise from `params`.
    """
    requested = expected if is_explicit else None
    if is_multimodal_graph(params):
        return _DistanceCheck(DistanceStatus.MULTIMODAL, expected)
    if distances is None:
        return _DistanceCheck(DistanceStatus.MISSING, expected)
    sample = sample_distances(distances)
    if params.get("method") == "snn" or are_similarities(sample, weights):
        return _DistanceCheck(DistanceStatus.SIMILARITIES, requested)

    if requested is None:
        representation, is_verified = provenance.identify_representation(
            adata, params, expected, sample
        )
    else:
        # Equal names are not sufficient, because the array may have been replaced.
        representation = provenance.find_matching_representation(adata, [requested.use_rep], sample)
        if representation is None:
            return _DistanceCheck(DistanceStatus.OTHER_REPRESENTATION, requested)
        is_verified = True
    if representation is None or not is_verified or not isinstance(distances, csr_array):
        return _DistanceCheck(DistanceStatus.VALID, representation)

    skipped_counts = provenance.count_skipped_neighbors(adata, representation, distances)
    if np.median(skipped_counts) >= _MIN_SKIPPED_IN_CORRECTED_GRAPH:
        return _DistanceCheck(
            DistanceStatus.SKIPS_NEIGHBORS, representation if is_explicit else None
        )
    return _DistanceCheck(
        DistanceStatus.VALID, representation, has_nearest_neighbors=not skipped_counts.any()
    )


def _count_neighbors(params: Mapping[str, Any], distances: object, n_cells: int) -> int:
    """Return the number of neighbors per cell, excluding the cell itself."""
    n_neighbors = DEFAULT_NEIGHBOR_COUNT
    if params.get("n_neighbors"):
        n_neighbors = params["n_neighbors"] - 1
    elif isinstance(distances, csr_array):
        n_neighbors = np.median(count_off_diagonal_entries(distances))
    return int(np.clip(n_neighbors, 1, n_cells - 1))


def is_graph_from_representation(adata: AnnData, use_rep: str, cpu: CpuBackend) -> bool:
    """Return whether the default graph was built in `use_rep`, by its distances or its `params`."""
    distances_key = _read_matrix_keys(adata, None).distances
    params = read_neighbor_params(adata, None)
    representation = infer_representation(adata, params)
    if not is_multimodal_graph(params) and distances_key in adata.obsp:
        sample = sample_distances(read_matrix(adata, distances_key, cpu))
        if provenance.find_matching_representation(adata, [use_rep], sample) is not None:
            return True
        if not provenance.has_bbknn_params(params):
            match = provenance.identify_representation(adata, params, representation, sample)
            representation = match.representation
    return representation is not None and representation.use_rep == use_rep


def is_bbknn_graph(adata: AnnData, neighbors_key: str) -> bool:
    """Return whether a stored graph is batch-balanced, by its `params` or by its neighborhoods."""
    distances = adata.obsp.get(_get_distances_key(adata.uns[neighbors_key]))
    return (
        provenance.has_bbknn_params(read_neighbor_params(adata, neighbors_key))
        or provenance.find_batches(adata, neighbors_key, distances) is not None
    )


def is_graph_record(entry: object) -> bool:
    """Return whether an entry of `uns` describes a neighbor graph."""
    return isinstance(entry, Mapping) and (
        "connectivities_key" in entry or "distances_key" in entry
    )


def has_graph(adata: AnnData, neighbors_key: str) -> bool:
    """Return whether the graph's record is in `uns` and its weights are in `obsp`."""
    record = adata.uns.get(neighbors_key)
    return isinstance(record, Mapping) and _get_weights_key(record) in adata.obsp


def _read_matrix_keys(adata: AnnData, neighbors_key: str | None) -> _MatrixKeys:
    """Return the graph's keys in `obsp`. Raise if its record or its weights are missing."""
    neighbors_key = neighbors_key or "neighbors"
    record = adata.uns.get(neighbors_key)
    if not isinstance(record, Mapping):
        hint = "Run `dm.pp.neighbors(adata)` first"
        graph_keys = [key for key, entry in adata.uns.items() if is_graph_record(entry)]
        if graph_keys:
            hint += f", or pass {format_option('neighbors_key')}: one of {graph_keys}"
        raise ValueError(
            f"There is no neighbor graph: `uns[{neighbors_key!r}]` is missing. {hint}."
        )
    weights_key = _get_weights_key(record)
    if weights_key not in adata.obsp:
        raise ValueError(
            f"The graph's weights, `obsp[{weights_key!r}]`, are missing. {REBUILD_GRAPH_ADVICE}"
        )
    return _MatrixKeys(weights_key, _get_distances_key(record))


def _get_weights_key(record: Mapping[str, Any]) -> str:
    return unwrap_scalar(record.get("connectivities_key", "connectivities"))


def _get_distances_key(record: Mapping[str, Any]) -> str:
    """Return the key of the graph's distances, or "" if it has none. Old records name no keys.

    Scanpy's `out=` can store only the weights. The default key then belongs to another graph.
    """
    default_key = "" if is_graph_record(record) else "distances"
    return unwrap_scalar(record.get("distances_key", default_key))
