"""Resolving the inputs of `pp.neighbors`."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from anndata import AnnData

from ..._neighbors.graph import MAX_ENTRIES
from ..._neighbors.knn_graph import KnnTask
from ..._neighbors.metrics import METRICS
from ..messages import format_option
from ..options import Options
from ..reporting import warn_user
from ..representation import METRIC_ALIASES, Representation, resolve_representation
from ..results.keys import check_key_name, check_writable
from ..validation import check_cell_count, check_choice, resolve_seed
from .stored import is_graph_record

_SUPPORTED_METRICS = (*METRICS, "braycurtis", "canberra", "hamming", "l1", "l2", "cityblock")
_MAX_NEIGHBORS = 3000


@dataclass(frozen=True)
class NeighborsRequest:
    """A validated neighbor search, and what is stored with its result."""

    task: KnnTask
    representation: Representation
    params: dict[str, Any]
    key_added: str | None


def resolve_neighbors_request(adata: AnnData, options: Options) -> NeighborsRequest:
    """Validate the options of `pp.neighbors`, and read the points."""
    check_cell_count(adata)
    check_writable(adata, copy=options["copy"])
    _check_key_added(adata, options["key_added"])
    seed = resolve_seed(options["random_state"])
    n_neighbors = _resolve_neighbor_count(options, adata.n_obs)
    metric = check_choice("metric", options["metric"], _SUPPORTED_METRICS)
    params = {"n_neighbors": n_neighbors, "method": "umap", "random_state": seed, "metric": metric}

    representation = resolve_representation(adata, options["use_rep"], options["n_pcs"], params)
    representation = replace(representation, metric=METRIC_ALIASES.get(metric, metric))
    params |= _build_representation_params(adata, representation, options)
    task = KnnTask(representation.read_points(adata), n_neighbors - 1, representation.metric, seed)
    return NeighborsRequest(task, representation, params, options["key_added"])


def _check_key_added(adata: AnnData, key_added: str | None) -> None:
    if key_added is None:
        return
    key = check_key_name(key_added)
    if key in adata.uns and not is_graph_record(adata.uns[key]):
        raise ValueError(
            f"`uns[{key!r}]` exists and is not a neighbor graph. Pass another "
            f"{format_option('key_added')}."
        )


def _resolve_neighbor_count(options: Options, n_cells: int) -> int:
    """Return `n_neighbors`, which includes the cell itself, lowered if it exceeds `n_cells`."""
    max_neighbors = min(_MAX_NEIGHBORS, MAX_ENTRIES // (2 * n_cells))
    n_neighbors = options.read_integer("n_neighbors", 2, max_neighbors)
    if n_neighbors > n_cells:
        n_neighbors = 1 + n_cells // 2
        warn_user(
            f"{format_option('n_neighbors')} was lowered to {n_neighbors}, because there are only "
            f"{n_cells} cells."
        )
    return n_neighbors


def _build_representation_params(
    adata: AnnData, representation: Representation, options: Options
) -> dict[str, Any]:
    """Return the parameters by which Scanpy's tools find the representation.

    Defaults are omitted, because `scanpy.tl.ingest` branches on which keys are present.
    """
    params: dict[str, Any] = {}
    if options["n_pcs"] is not None:
        params["n_pcs"] = options["n_pcs"]
    if representation.use_rep.startswith("layers."):
        params["layer"] = representation.use_rep.removeprefix("layers.")
    elif options["use_rep"] is not None or not adata.n_vars:
        params["use_rep"] = representation.use_rep
    return params
