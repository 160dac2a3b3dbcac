"""Resolving a graph with original radii, from stored distances or from a new neighbor search."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from enum import Enum
from typing import Any

from anndata import AnnData

from ..._backend.cpu import CpuBackend
from ..._backend.protocol import Backend
from ..._neighbors.affinities import FuzzyAffinity, build_graph_from_points
from ..._neighbors.graph import DEFAULT_NEIGHBOR_COUNT, Graph
from ..._neighbors.repair import build_graph_from_distances, repair_graph
from ..matrices import REBUILD_GRAPH_ADVICE
from ..messages import format_option
from ..reporting import warn_user
from ..representation import (
    BatchCorrectedRepresentation,
    Representation,
    format_representation_choices,
    resolve_representation,
)
from .stored import DistanceStatus, SearchStatus, StoredGraph, has_graph, read_graph

_DISTANCE_PROBLEMS = {
    # Distances with the status `VALID` are rejected only if their rows are incomplete.
    DistanceStatus.VALID: "the graph has lost neighbors, as it does in a subset of the cells",
    DistanceStatus.MISSING: "the graph's distances are missing from `obsp`",
    DistanceStatus.SIMILARITIES: "the graph's distance matrix contains similarities",
    DistanceStatus.MULTIMODAL: "muon's graph stores affinities across several modalities",
    DistanceStatus.OTHER_REPRESENTATION: "the graph was built in another representation",
    DistanceStatus.SKIPS_NEIGHBORS: (
        "the graph omits nearest neighbors, as a graph that is corrected for batches does"
    ),
    DistanceStatus.BATCH_BALANCED: "bbknn's distances include the batch shifts",
}


class MissingBatchesError(ValueError):
    """The graph or the batch labels that an embedding's batch correction needs are missing."""


class RadiusSource(Enum):
    """How the original radii were computed. The values are stored as `measured_by`."""

    STORED_DISTANCES = "stored distances"
    SEARCH = "neighbour search"
    BATCH_CORRECTED_SEARCH = "neighbour search, less batch shifts"


@dataclass(frozen=True)
class ResolvedGraph:
    """A graph with radii, and the representation that the radii were measured in."""

    graph: Graph
    representation: Representation
    radius_source: RadiusSource

    def to_record(self) -> dict[str, Any]:
        """Return the description that is stored with a result, under "radii"."""
        return {
            **self.representation.to_record(),
            "measured_by": self.radius_source.value,
            "n_neighbors": self.graph.n_neighbors,
        }


def resolve_graph(
    adata: AnnData, neighbors_key: str | None, use_rep: str | None, backend: Backend
) -> ResolvedGraph:
    """Return the stored graph with radii. Points are read only if its distances are unusable."""
    cpu = backend.host
    stored = read_graph(adata, neighbors_key, use_rep, cpu)
    representation = stored.representation
    can_search = stored.search_status is SearchStatus.AVAILABLE
    if stored.distances is not None:
        graph = build_graph_from_distances(
            stored.weights,
            stored.distances,
            representation.metric,
            stored.n_neighbors,
            can_search,
            backend,
        )
        if graph is not None:
            return ResolvedGraph(graph, representation, RadiusSource.STORED_DISTANCES)
    if not can_search:
        raise ValueError(_format_search_error(adata, stored))

    points, metric = representation.read_points(adata, cpu)
    new_graph = build_graph_from_points(points, FuzzyAffinity(stored.n_neighbors), cpu, metric)
    is_stale = stored.distances is not None
    if is_stale:
        warn_user(
            "The stored graph has lost neighbors, as in a subset of the cells, or contains "
            "duplicate cells. The radii and the missing edges come from a new search in "
            f"{representation.use_rep!r}. The stored graph is unchanged."
        )
    graph = repair_graph(stored.weights, new_graph, cpu, is_stale=is_stale)
    if isinstance(representation, BatchCorrectedRepresentation):
        return ResolvedGraph(graph, representation, RadiusSource.BATCH_CORRECTED_SEARCH)
    return ResolvedGraph(graph, representation, RadiusSource.SEARCH)


def _format_search_error(adata: AnnData, stored: StoredGraph) -> str:
    if stored.search_status is SearchStatus.UNKNOWN_BATCHES:
        return (
            "This bbknn graph's batch column is not in `obs`, so the batch shifts cannot be "
            "removed from the radii. Restore the column, run bbknn again, or pass a "
            f"batch-corrected representation as {format_option('use_rep')}."
        )
    return (
        f"Radii need nearest-neighbor distances, but {_DISTANCE_PROBLEMS[stored.distance_status]}, "
        f"and the representation to compute them in is unknown. {REBUILD_GRAPH_ADVICE} To keep "
        f"the graph instead, pass {format_option('use_rep')}: "
        f"{format_representation_choices(adata)}."
    )


def resolve_or_build_graph(
    adata: AnnData, neighbors_key: str | None, use_rep: str | None, cpu: CpuBackend
) -> ResolvedGraph:
    """Return the stored graph with radii, or build a graph if `adata` has none."""
    if neighbors_key is not None or "neighbors" in adata.uns:
        return resolve_graph(adata, neighbors_key, use_rep, cpu)
    representation = resolve_representation(adata, use_rep, None, {})
    points, metric = representation.read_points(adata)
    graph = build_graph_from_points(points, FuzzyAffinity(DEFAULT_NEIGHBOR_COUNT), cpu, metric)
    return ResolvedGraph(graph, representation, RadiusSource.SEARCH)


def restore_representation(
    adata: AnnData, entry: Mapping[str, Any], cpu: CpuBackend
) -> Representation:
    """Return the representation of a stored embedding's radii, including its batch correction.

    `entry` is the embedding's result in `uns`.
    """
    representation = Representation.from_record(entry["radii"])
    is_corrected = entry["radii"].get("measured_by") == RadiusSource.BATCH_CORRECTED_SEARCH.value
    # A projected query has a copy of the reference's entry, but not its graph or its batches.
    if not is_corrected or entry.get("projected"):
        return representation
    neighbors_key = entry["params"].get("neighbors_key") or "neighbors"
    if has_graph(adata, neighbors_key):
        current = read_graph(adata, neighbors_key, representation.use_rep, cpu).representation
        if isinstance(current, BatchCorrectedRepresentation):
            return representation.with_batches(current.batches, current.weights)
    raise MissingBatchesError(
        "The embedding's radii exclude batch shifts, but its batch-balanced graph, "
        f"`uns[{neighbors_key!r}]`, or its batch column in `obs` is missing or has changed. "
        f"Restore them, or pass a batch-corrected representation as {format_option('use_rep')}."
    )
