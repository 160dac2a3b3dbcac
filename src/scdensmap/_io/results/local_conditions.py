"""Storing the result of `tl.local_variability` with `condition_key`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple, cast

import joblib
import numpy as np
from anndata import AnnData

from ... import __version__
from ..._variability.local.testing import CellTests
from ..counts.matrix import CountMatrix
from ..messages import format_option
from ..reporting import log_notice
from ..variability.local_conditions import LocalConditionInputs
from .fingerprint import compute_array_checksum
from .keys import (
    build_result,
    check_key_name,
    check_result_key,
    delete_obs_columns,
    is_scdensmap_result,
)
from .local_variability import LOCAL_VARIABILITY_KEY

RATIO_TOOL_NAME = "local_variability_ratio"
_MIN_REPORTED_MISSING_FRACTION = 0.2


class ComparisonKeys(NamedTuple):
    """The `obs` columns of one comparison. Its record is in `uns` under `ratio`."""

    ratio: str
    p_value: str


def resolve_comparison_keys(
    adata: AnnData, key_added: object, conditions: Sequence[str]
) -> dict[str, ComparisonKeys]:
    """Return the keys for each tested condition, or raise if they would replace unrelated data."""
    prefix = check_key_name(key_added)
    keys_by_condition: dict[str, ComparisonKeys] = {}
    for condition in conditions:
        # HDF5 and Zarr read "/" as a path separator.
        suffix = f"_{condition.replace('/', '_')}" if len(conditions) > 1 else ""
        keys = ComparisonKeys(f"{prefix}_ratio{suffix}", f"{prefix}_pval_adj{suffix}")
        if keys in keys_by_condition.values():
            raise ValueError(f"Two conditions would be stored as {keys.ratio!r}. Rename one.")
        check_result_key(adata, keys.ratio, RATIO_TOOL_NAME)
        is_own = prefix == LOCAL_VARIABILITY_KEY or keys.ratio in adata.uns
        for column in keys:
            if column in adata.obs and not is_own:
                raise ValueError(
                    f"`obs[{column!r}]` exists and is not a scdensmap result. Pass another "
                    f"{format_option('key_added')}."
                )
        keys_by_condition[condition] = keys
    return keys_by_condition


def check_tested_fraction(tests: Sequence[CellTests]) -> None:
    """Raise if no cell has a test, and report if many have none."""
    missing_fraction = np.mean([np.isnan(test.ratios) for test in tests])
    cause = (
        "too few samples of a condition reach their neighborhoods with measurable cells. If the "
        "conditions lie apart, build the graph on an integrated representation."
    )
    if missing_fraction == 1:
        raise ValueError(f"No cells could be tested, because {cause}")
    if missing_fraction > _MIN_REPORTED_MISSING_FRACTION:
        log_notice(f"{missing_fraction:.0%} of the cells have no value, because {cause}")


def compute_input_checksum(inputs: LocalConditionInputs) -> str:
    """Return a hash of the version, options, labels, graph and a subsample of the counts."""
    graph, matrix = inputs.graph, cast("CountMatrix", inputs.estimator_input.counts)
    counts = matrix.read_decoded_rows(matrix.sampled_cells)
    matrix_checksum = compute_array_checksum(
        graph.indptr, graph.indices, graph.data, counts.indptr, counts.indices, counts.data
    )
    return joblib.hash((__version__, inputs.params, inputs.design, matrix_checksum))


def _delete_previous_comparisons(adata: AnnData, key_added: str) -> None:
    for key in list(adata.uns):
        entry = adata.uns[key]
        is_candidate = str(key).startswith(f"{key_added}_ratio")
        is_result = is_candidate and is_scdensmap_result(adata, key, RATIO_TOOL_NAME)
        if is_result and entry.get("params", {}).get("key_added") == key_added:
            delete_obs_columns(adata, [key, entry.get("pval_key")])
            del adata.uns[key]


def store_comparisons(
    adata: AnnData,
    keys_by_condition: Mapping[str, ComparisonKeys],
    tests: Sequence[CellTests],
    inputs: LocalConditionInputs,
) -> None:
    """Replace the comparisons under the same `key_added`. `tests` has one for each condition."""
    _delete_previous_comparisons(adata, inputs.params["key_added"])
    checksum = compute_input_checksum(inputs)
    for (condition, keys), test in zip(keys_by_condition.items(), tests, strict=True):
        adata.obs[keys.ratio], adata.obs[keys.p_value] = test
        adata.uns[keys.ratio] = build_result(
            RATIO_TOOL_NAME,
            pval_key=keys.p_value,
            condition=condition,
            reference=inputs.design.reference,
            params=dict(inputs.params),
            checksum=checksum,
        )
