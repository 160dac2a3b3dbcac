"""Deciding whether a stored result is the one that is requested, so that it can be reused."""

from __future__ import annotations

import warnings
from collections.abc import Mapping
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData

from ... import __version__
from ..._embedding.biological import MIN_SPREAD
from ..._variability.comparison.tables import ALL_GENES
from ..._variability.design import Family
from ..representation import Representation
from ..variability.inputs import VariabilityInputs
from ..variability.local_conditions import LocalConditionInputs
from .embeddings import matches_stored_embedding
from .keys import EmbeddingKeys, is_scdensmap_result
from .local_conditions import compute_input_checksum, resolve_comparison_keys
from .local_variability import LOCAL_VARIABILITY_KEY, read_stored_params
from .radii import read_radius_record
from .variability import compute_data_checksum, read_variability


def _matches_params(params: Mapping[str, Any], options: Mapping[str, Any]) -> bool:
    """Return whether each of `options` has its value in `params`, where None is stored as empty."""
    return all(
        np.array_equal(params.get(name, ""), value)
        if value is not None
        else not len(params.get(name, ""))
        for name, value in options.items()
    )


def has_matching_comparison(
    adata: AnnData, options: Mapping[str, Any], inputs: VariabilityInputs
) -> bool:
    """Return whether this version of `tl.variability` stored a result for these cells and options.

    `options` are all of the tool's. A stored gene table need not have been requested.
    """
    with warnings.catch_warnings(action="ignore"):  # A stale result is about to be replaced.
        entry = read_variability(adata, options["key_added"])
    params, ratios = entry["params"], entry["ratios"]
    if entry["warning"] or entry.get("version") != __version__:
        return False
    recorded_options = {name: options[name] for name in params if name in options}
    if recorded_options.pop("genes") and not params["genes"]:
        return False
    return (
        _matches_params(params, recorded_options)
        and _matches_params(entry["space"], inputs.source.record)
        and entry.get("data_checksum") == compute_data_checksum(inputs.source)
        and params["depth_correction"] == inputs.source.depth_correction.value
        and bool((ratios["gene_set"] == ALL_GENES).all())
        and "own" not in set(ratios.get("top_genes", ()))
        and _matches_families(ratios, inputs.families)
    )


def _matches_families(ratios: pd.DataFrame, families: list[Family]) -> bool:
    """Compare the arms and their sizes, since `reference`, `groups` and `mask_obs` are unstored."""
    expected_rows = set()
    for arms, n_tested, reference, *_ in families:
        sizes = [sum(len(unit.cells) for unit in arm.units) for arm in arms]
        total_size = sum(sizes)
        for arm, size in zip(arms[:n_tested], sizes, strict=False):
            expected_rows.add((arm.group, arm.condition, reference, size, total_size - size))
    columns = ["group", "condition", "reference", "n_cells", "n_cells_reference"]
    stored_rows = ratios.reindex(columns=columns, fill_value=0).itertuples(index=False, name=None)
    return set(stored_rows) == expected_rows


def has_matching_neighborhoods(adata: AnnData, inputs: LocalConditionInputs) -> bool:
    """Return whether the neighborhood comparisons of `inputs` are stored."""
    checksum = compute_input_checksum(inputs)
    keys = resolve_comparison_keys(adata, inputs.params["key_added"], inputs.tested_conditions)
    return all(
        adata.uns.get(ratio_key, {}).get("checksum") == checksum
        and {ratio_key, p_value_key} <= set(adata.obs)
        for ratio_key, p_value_key in keys.values()
    )


def has_matching_embedding(
    adata: AnnData, method: str, options: Mapping[str, Any], count_options: Mapping[str, Any]
) -> bool:
    """Return whether `method`'s embedding of exactly these cells is stored, with these options.

    An option that is not listed may have any value, so that a tuned embedding is kept.
    """
    keys = EmbeddingKeys(method, f"X_{method}")
    if not is_scdensmap_result(adata, method) or keys.obsm not in adata.obsm:
        return False
    entry, record = adata.uns[method], read_radius_record(adata, keys)
    is_intact = keys.original_radius in adata.obs and matches_stored_embedding(
        adata, keys, np.asarray(adata.obsm[keys.obsm])
    )
    if not is_intact or record.is_subset or record.is_projected:
        return False
    if record.is_biological and not _matches_local_variability(adata, keys, count_options):
        return False
    params = {"radius": "graph", "use_rep": entry["radii"]["use_rep"], **entry["params"]}
    if "sweep" in entry and options.get("dens_lambda") == "auto":
        params["dens_lambda"] = "auto"
    if "use_rep" in options:
        options = {
            **options,
            "use_rep": Representation.from_name(adata, options["use_rep"]).use_rep,
        }
    return _matches_params(params, options)


def _matches_local_variability(
    adata: AnnData, keys: EmbeddingKeys, count_options: Mapping[str, Any]
) -> bool:
    """Return whether the map shows the stored local variability, and that has `count_options`."""
    if LOCAL_VARIABILITY_KEY not in adata.obs:
        return False
    spread = np.maximum(adata.obs[LOCAL_VARIABILITY_KEY].to_numpy(float), MIN_SPREAD)
    drawn_spread = np.exp(adata.obs[keys.original_radius].to_numpy(float) / 2)
    is_measured = np.isfinite(spread)
    return _matches_params(read_stored_params(adata), count_options) and np.allclose(
        drawn_spread[is_measured], spread[is_measured], rtol=1e-4
    )
