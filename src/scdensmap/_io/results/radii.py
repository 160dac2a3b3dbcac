"""Reading the radii of a stored embedding, and the record of what they measure."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from ..._backend.cpu import CpuBackend
from ..._embedding.pipeline import compute_unweighted_radii
from .embeddings import matches_stored_embedding
from .keys import EmbeddingKeys, is_scdensmap_result, read_positions


class RadiusRecord(NamedTuple):
    """What the original radii of an embedding or a sweep measure."""

    is_biological: bool = False
    """Whether they are 2 * log(local variability), instead of the radii of the graph."""
    is_projected: bool = False
    """Whether the cells are a query of `tl.project`, so that the record is the reference's."""
    is_subset: bool = False
    """Whether the cells are fewer than those that the record describes."""
    is_scaled: bool = False
    """Whether the embedding was computed with `scale_by`."""
    sets_spacing: bool = False
    """Whether the embedding was optimized for them, which it was not if `dens_lambda` was 0."""
    depth_correlation: float | None = None
    """The Spearman correlation of the graph's radii with depth, or None if it is unknown."""


def read_radius_record(adata: AnnData, keys: EmbeddingKeys) -> RadiusRecord:
    """Return the record of an embedding. Another package's embedding has the graph's radii."""
    if not any(
        is_scdensmap_result(adata, keys.name, tool) for tool in ("embedding", "lambda_sweep")
    ):
        return RadiusRecord()
    entry = adata.uns[keys.name]
    params = entry.get("params", {})
    correlation = entry.get("radii", {}).get("depth_correlation", np.nan)
    scales = entry.get("layouts", {}).get(keys.obsm, {}).get("scales", {})
    return RadiusRecord(
        is_biological=params.get("radius") == "biological",
        is_projected=bool(entry.get("projected", False)),
        is_subset=bool(adata.n_obs < scales.get("n_cells", 0)),
        is_scaled=params.get("scale_by") is not None,
        sets_spacing=bool(_get_dens_lambda(entry, keys)),
        depth_correlation=float(correlation) if np.isfinite(correlation) else None,
    )


def _get_dens_lambda(entry: Mapping[str, Any], keys: EmbeddingKeys) -> float:
    """Return an embedding's λ, which a sweep stores in its table of scores, or 0 if unknown."""
    if "scores" not in entry:
        return entry.get("params", {}).get("dens_lambda", 0)
    scores = entry["scores"]
    return scores.loc[scores["basis"] == keys.obsm, "dens_lambda"].sum()


def read_original_radii(adata: AnnData, keys: EmbeddingKeys) -> np.ndarray:
    """Return the stored original radii, or raise if their column was deleted."""
    if keys.original_radius not in adata.obs:
        raise ValueError(
            f"`obs[{keys.original_radius!r}]` is missing. Compute the embedding again."
        )
    return adata.obs[keys.original_radius].to_numpy(float)


def read_embedding_radii(adata: AnnData, keys: EmbeddingKeys, cpu: CpuBackend) -> np.ndarray:
    """Return the stored embedding radii, or recompute them if the positions have changed."""
    positions = read_positions(adata, keys)
    if keys.embedding_radius in adata.obs and matches_stored_embedding(adata, keys, positions):
        return adata.obs[keys.embedding_radius].to_numpy(float)
    return compute_unweighted_radii(positions, cpu)
