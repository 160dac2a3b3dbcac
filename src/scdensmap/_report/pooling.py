"""The labels, such as a condition or a protocol, that a comparison pools within its units.

Differences between their cells count as variability, so the report names them.
"""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.stats import entropy

from .._arrays.selection import sample_indices
from .._arrays.sparse import compute_group_means
from .._io.representation import Representation, infer_representation
from .._io.variability.batches import is_label_column
from .annotations import MAX_LEVEL_COUNT

_MAX_CELL_COUNT = 20_000
# This share of the variance raises a spread by 2.5%.
_MIN_VARIANCE_FRACTION = 0.05
# The groups determine more of another clustering's entropy. Its sub-states are true variability.
_MAX_SHARED_ENTROPY_FRACTION = 0.5


def find_pooled_columns(adata: AnnData, entry: Mapping[str, Any]) -> dict[str, float]:
    """Return the fraction of the variance within units that each notable column explains."""
    params = entry["params"]
    names = "groupby", "condition_key", "sample_key", "batch_key"
    design_keys = list(dict.fromkeys(params[name] for name in names if params.get(name)))
    points = _read_points(adata, entry)
    if points is None or not {*design_keys} <= {*adata.obs}:
        return {}
    cells = sample_indices(adata.n_obs, _MAX_CELL_COUNT)
    obs: Any = adata.obs
    obs, points = obs.iloc[cells], points[cells].astype(float)
    group_codes = _encode_columns(obs, [params["groupby"]] if params["groupby"] else [])
    variance = _compute_variance_within(points, _encode_columns(obs, design_keys))
    fractions = {}
    for key, column in obs.drop(
        columns=[*design_keys, params["trend_key"]], errors="ignore"
    ).items():
        if not is_label_column(column) or not 2 <= column.nunique() <= MAX_LEVEL_COUNT:
            continue
        remaining_variance = _compute_variance_within(
            points, _encode_columns(obs, [*design_keys, key])
        )
        is_notable = remaining_variance < (1 - _MIN_VARIANCE_FRACTION) * variance
        if is_notable and not _is_clustering(_encode_columns(obs, [key]), group_codes):
            fractions[str(key)] = 1 - remaining_variance / variance
    return dict(sorted(fractions.items(), key=lambda item: -item[1]))


def _read_points(adata: AnnData, entry: Mapping[str, Any]) -> np.ndarray | None:
    """Return the points that the comparison measured, or else any PCA of its counts."""
    with suppress(ValueError):
        if use_rep := entry["space"].get("use_rep"):
            return Representation.from_name(adata, use_rep).read_coordinates(adata).points
        representation = infer_representation(adata, {})
        if representation is not None and not representation.is_expression:
            return representation.read_coordinates(adata).points
    return None


def _encode_columns(obs: pd.DataFrame, keys: list[Any]) -> np.ndarray:
    """Return consecutive codes for the combinations of labels in `keys`."""
    if not keys:
        return np.zeros(len(obs), int)
    return obs.groupby(keys, dropna=False, sort=False).ngroup().to_numpy()


def _compute_variance_within(points: np.ndarray, codes: np.ndarray) -> float:
    """Return the unbiased pooled variance, or NaN if no two cells have the same code."""
    means = compute_group_means(points, codes)
    df = len(points) - len(means)
    return float(((points - means[codes]) ** 2).sum() / df) if df else np.nan


def _is_clustering(codes: np.ndarray, group_codes: np.ndarray) -> bool:
    """Return whether `codes` mostly follow the groups, rather than cut across them."""
    joint_codes = group_codes * (codes.max() + 1) + codes
    own, group, joint = (entropy(np.bincount(x)) for x in (codes, group_codes, joint_codes))
    return bool(own + group - joint > _MAX_SHARED_ENTROPY_FRACTION * min(own, group) + 1e-9)
