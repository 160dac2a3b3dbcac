"""Storing the results of `tl.densmap`, `tl.densne` and `tl.lambda_sweep`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData

from ..._embedding.selection import EmbeddingResult, EmbeddingTask, SweepResult
from ..embedding.biological import BiologicalInputs
from ..embedding.request import EmbeddingRequest
from ..embedding.sweep import SweepKeys
from ..reporting import log_info
from .embeddings import build_positions_record, delete_stale_results, write_embedding
from .keys import EmbeddingKeys, build_result, delete_obs_columns
from .local_variability import LOCAL_VARIABILITY_KEY, store_local_variability
from .plot_scales import compute_color_scale


class Targets(NamedTuple):
    """The task with the radii and widths to draw, and what was measured in the counts for it."""

    task: EmbeddingTask
    spread: np.ndarray | None = None
    """The local variability of a biological map."""
    depth_correlation: float = np.nan
    """The Spearman correlation of the graph's radii with depth, or NaN if it is unknown."""


def store_embedding(
    adata: AnnData,
    keys: EmbeddingKeys,
    request: EmbeddingRequest,
    targets: Targets,
    result: EmbeddingResult,
) -> None:
    """Write an embedding, with its radii and its parameters."""
    entry = _build_entry("embedding", request, targets, dens_lambda=result.dens_lambda)
    if result.scores is not None:
        entry["sweep"] = result.scores
    if result.size_table is not None:
        entry["sizes"] = result.size_table
    radii = (targets.task.graph.radii, result.embedding.radii)
    write_embedding(adata, keys, result.embedding.positions, radii, entry)
    _store_biological_columns(adata, keys, request, targets)
    log_info(
        f"    added obsm[{keys.obsm!r}], obs[{keys.original_radius!r}], "
        f"obs[{keys.embedding_radius!r}]"
    )


def store_sweep(
    adata: AnnData, keys: SweepKeys, request: EmbeddingRequest, targets: Targets, sweep: SweepResult
) -> pd.DataFrame:
    """Replace the previous sweep with this name, and return a copy of the table of scores."""
    table = pd.DataFrame(sweep.scores)
    table["chosen"] = (table.index == sweep.best_index) & (table["dens_lambda"] > 0)
    table["basis"] = keys.obsm_keys
    for obsm_key in keys.stale_obsm_keys:
        delete_stale_results(adata, obsm_key)
        del adata.obsm[obsm_key]
    positions_records = {}
    for obsm_key, embedding in zip(keys.obsm_keys, sweep.embeddings, strict=True):
        adata.obsm[obsm_key] = embedding.positions
        positions_records[obsm_key] = build_positions_record(embedding.positions)
    radius_keys = EmbeddingKeys(keys.name, obsm="")
    adata.obs[radius_keys.original_radius] = targets.task.graph.radii
    _store_biological_columns(adata, radius_keys, request, targets)
    entry = _build_entry("lambda_sweep", request, targets)
    adata.uns[keys.name] = entry | {"scores": table, "layouts": positions_records}
    return table.copy()


def _store_biological_columns(
    adata: AnnData, keys: EmbeddingKeys, request: EmbeddingRequest, targets: Targets
) -> None:
    """Write a biological map's graph radii and new local variability, or delete stale radii."""
    inputs = request.count_inputs
    if not isinstance(inputs, BiologicalInputs):
        if keys.graph_radius in adata.obs:
            delete_obs_columns(adata, [keys.graph_radius])
        return
    adata.obs[keys.graph_radius] = request.task.graph.radii
    if inputs.stored_spread is None:
        assert targets.spread is not None
        store_local_variability(
            adata, LOCAL_VARIABILITY_KEY, targets.spread, inputs.spread_inputs, copy=False
        )


def _build_entry(
    tool: str, request: EmbeddingRequest, targets: Targets, **extra_params: Any
) -> dict[str, Any]:
    """Return the part of the entry in `uns` that embeddings and sweeps share."""
    radii_record = dict(request.radii_record)
    if np.isfinite(targets.depth_correlation):
        radii_record["depth_correlation"] = targets.depth_correlation
    return build_result(
        tool,
        method=request.spec.name,
        params=extra_params | request.params,
        radii=radii_record,
        colour_scale=compute_color_scale(targets.task.graph.radii),
    )
