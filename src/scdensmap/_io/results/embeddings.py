"""Storing embeddings, with a fingerprint that detects changes and scales for plotting subsets."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from .concatenation import build_run_ids, get_positions_record
from .fingerprint import Fingerprint
from .keys import QUALITY_KEY, EmbeddingKeys, delete_obs_columns, is_scdensmap_result
from .plot_scales import PlotScales, compute_color_scale


def build_positions_record(
    positions: np.ndarray, scales: PlotScales | None = None
) -> dict[str, Any]:
    """Return the run, fingerprint and plot scales to store. `scales` default to the positions'."""
    if scales is None:
        scales = PlotScales.from_positions(positions)
    return {
        "run_ids": build_run_ids(positions),
        "fingerprint": Fingerprint.from_rows(positions)._asdict(),
        "scales": {name: np.asarray(value).tolist() for name, value in scales._asdict().items()},
    }


def _get_nested_value(adata: AnnData, key: str, *path: str) -> Any:
    """Return the value at `path` in `uns[key]`, or None if it is not in a scdensmap result."""
    entry = adata.uns.get(key)
    if not isinstance(entry, Mapping) or not is_scdensmap_result(adata, key, entry.get("tool", "")):
        return None
    value: Any = entry
    for name in path:
        value = value.get(name) if isinstance(value, Mapping) else None
    return value


def matches_stored_embedding(
    adata: AnnData, keys: EmbeddingKeys, positions: np.ndarray
) -> bool | None:
    """Return whether `positions` are the stored ones or a subset, or None without a fingerprint."""
    record = _get_nested_value(adata, keys.name, "layouts", keys.obsm, "fingerprint")
    if record is None:
        return None
    fingerprint = Fingerprint.from_record(record)
    return fingerprint is not None and fingerprint.contains_rows(Fingerprint.from_rows(positions))


def read_plot_scales(adata: AnnData, keys: EmbeddingKeys) -> PlotScales:
    """Return the plot scales of the full embedding. `matches_stored_embedding` must be true."""
    record = _get_nested_value(adata, keys.name, "layouts", keys.obsm, "scales")
    return PlotScales(
        int(record["n_cells"]), np.array(record["bounds"]), np.array(record["densities"])
    )


def read_group_sizes(adata: AnnData, keys: EmbeddingKeys) -> tuple[str, pd.DataFrame | None] | None:
    """Return the embedding's `scale_by` column and size table, or None if it was not scaled.

    The table is None unless `adata` has all the cells that were embedded.
    """
    column = _get_nested_value(adata, keys.name, "params", "scale_by")
    if column is None:
        return None
    if read_plot_scales(adata, keys).n_cells != adata.n_obs:
        return column, None
    return column, _get_nested_value(adata, keys.name, "sizes")


def read_color_scale(
    adata: AnnData, name: str, values: np.ndarray, *, rescale: bool
) -> list[float]:
    """Return the low limit, median and high limit that were stored for all cells of a result.

    They are computed from `values` if `rescale` is true or none were stored.
    """
    stored_scale = None if rescale else _get_nested_value(adata, name, "colour_scale")
    return compute_color_scale(values) if stored_scale is None else stored_scale


def write_embedding(
    adata: AnnData,
    keys: EmbeddingKeys,
    positions: np.ndarray,
    radii: tuple[np.ndarray, np.ndarray],
    entry: Mapping[str, Any],
    scales: PlotScales | None = None,
) -> None:
    """Write an embedding and its `entry` in `uns`. `radii` is the pair (original, embedding)."""
    positions_record = build_positions_record(positions, scales)
    if entry.get("projected"):  # A query's positions are comparable with its reference's.
        positions_record["run_ids"] = get_positions_record(entry, keys.obsm).get("run_ids", {})
    delete_stale_results(adata, keys.obsm)
    adata.obsm[keys.obsm] = positions
    adata.obs[keys.original_radius], adata.obs[keys.embedding_radius] = radii
    adata.uns[keys.name] = {**entry, "basis": keys.obsm, "layouts": {keys.obsm: positions_record}}


def delete_stale_results(adata: AnnData, obsm_key: str) -> None:
    """Delete the results that describe `obsm[obsm_key]`, which is about to be replaced."""
    for name in dict.fromkeys([obsm_key, obsm_key.removeprefix("X_")]):
        basis = _get_nested_value(adata, name, "basis")
        if basis is None:
            # Another package's embedding can have scores and radii from `tl.embedding_quality`.
            if name == obsm_key or name not in adata.obsm:
                _delete_scores_and_radii(adata, EmbeddingKeys(name, obsm_key))
        elif basis == obsm_key:
            _delete_scores_and_radii(adata, EmbeddingKeys(name, obsm_key))
            del adata.uns[name]


def _delete_scores_and_radii(adata: AnnData, keys: EmbeddingKeys) -> None:
    scores_by_name = adata.uns.get(QUALITY_KEY, {})
    if keys.name in scores_by_name:
        adata.uns[QUALITY_KEY] = {
            name: scores for name, scores in scores_by_name.items() if name != keys.name
        }
    if keys.embedding_radius in adata.obs:
        stale_columns = {keys.embedding_radius, keys.graph_radius, keys.outlier_flag}
        delete_obs_columns(adata, stale_columns)
