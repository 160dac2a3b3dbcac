"""Storing the result of `tl.local_variability`, and reading it back."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from ..reporting import warn_user
from ..variability.local_inputs import CountOptions, LocalVariabilityInputs
from .fingerprint import compute_array_checksum
from .keys import (
    MIN_COUNT_RESULT_FORMAT,
    build_result,
    check_result_key,
    get_output_adata,
    is_scdensmap_result,
)
from .plot_scales import compute_color_scale

_TOOL_NAME = "local_variability"
LOCAL_VARIABILITY_KEY = _TOOL_NAME
"""The default key in `obs` and `uns`, which a biological map reads and writes."""
_MAX_MISSING_FRACTION = 0.2


def check_local_variability_key(adata: AnnData, key: str) -> None:
    """Raise if storing under `key` would overwrite unrelated data in `uns` or `obs`."""
    check_result_key(adata, key, _TOOL_NAME)
    is_unrelated_column = key in adata.obs and not is_scdensmap_result(adata, key, _TOOL_NAME)
    if is_unrelated_column and key != _TOOL_NAME:
        raise ValueError(
            f"`obs[{key!r}]` exists and is not a scdensmap result. Pass another `key_added`."
        )


def warn_if_outdated_local_variability(adata: AnnData, key: str) -> None:
    """Warn if `obs[key]` is a result of `tl.local_variability` with an earlier estimator."""
    is_result = is_scdensmap_result(adata, key, _TOOL_NAME)
    if is_result and adata.uns[key]["scdensmap_format"] < MIN_COUNT_RESULT_FORMAT:
        warn_user(
            f"`obs[{key!r}]` is from scdensmap 0.5 or earlier, which could mistake technical noise "
            "for variability. Run tl.local_variability again."
        )


def read_stored_params(adata: AnnData) -> Mapping[str, Any]:
    """Return the parameters of the result under the default key, or none if there is no result."""
    if not is_scdensmap_result(adata, LOCAL_VARIABILITY_KEY, _TOOL_NAME):
        return {}
    return adata.uns[LOCAL_VARIABILITY_KEY].get("params", {})


def read_count_options(adata: AnnData) -> CountOptions:
    """Return the options that the user passed for the result under the default key."""
    params = read_stored_params(adata)
    count_options = CountOptions.from_params(params)
    is_detected = params.get("counts_layer_detected", True)
    return count_options._replace(counts_layer=None) if is_detected else count_options


def read_matching_spread(adata: AnnData, inputs: LocalVariabilityInputs) -> np.ndarray | None:
    """Return the values under the default key, or None unless they are the result for `inputs`."""
    key = LOCAL_VARIABILITY_KEY
    if not is_scdensmap_result(adata, key, _TOOL_NAME) or key not in adata.obs:
        return None
    spread = adata.obs[key].to_numpy()
    if spread.dtype.kind != "f":
        return None
    is_match = adata.uns[key].get("checksums") == _compute_checksums(spread, inputs)
    return spread.astype(np.float32) if is_match else None


def _compute_checksums(spread: np.ndarray, inputs: LocalVariabilityInputs) -> dict[str, int]:
    return {"inputs": inputs.checksum, "values": compute_array_checksum(spread)}


def check_missing_fraction(spread: np.ndarray) -> None:
    """Raise if too many values of `spread` are NaN."""
    missing_fraction = np.isnan(spread).mean()
    if missing_fraction > _MAX_MISSING_FRACTION:
        raise ValueError(
            f"{missing_fraction:.0%} of the cells have too few neighbors with counts. If `adata` "
            "is a subset, run `dm.pp.neighbors(adata)` again. Remove any empty cells, any cells "
            "with read counts instead of UMIs, and any batches that are too small to be measured."
        )


def store_local_variability(
    adata: AnnData, key: str, spread: np.ndarray, inputs: LocalVariabilityInputs, *, copy: bool
) -> AnnData:
    """Store `spread` in `adata` or a copy, and return that. Raises if too many values are NaN."""
    check_missing_fraction(spread)
    output = get_output_adata(adata, copy=copy)
    spread = spread.astype(np.float32)
    output.obs[key] = spread
    output.uns[key] = build_result(
        _TOOL_NAME,
        params=inputs.params,
        colour_scale=compute_color_scale(spread),
        checksums=_compute_checksums(spread, inputs),
    )
    return output
