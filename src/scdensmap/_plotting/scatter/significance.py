"""The colors of ratios that come with a test: diverging if significant, and otherwise muted."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import TwoSlopeNorm
from pandas.api.types import is_numeric_dtype

from ..._io.results.keys import is_scdensmap_result
from ..._io.results.local_conditions import RATIO_TOOL_NAME
from .. import common
from .shading import get_background_color

DEFAULT_RATIO_COLUMN = "local_variability_ratio"
_DEFAULT_P_VALUE_COLUMN = "local_variability_pval_adj"
RUN_INSTRUCTION = "Run `dm.tl.local_variability(adata, condition_key=..., sample_key=...)`"


class RatioTest(NamedTuple):
    """The outcome of each cell's test, and the compared conditions, which are "" if unknown."""

    has_value: np.ndarray
    is_significant: np.ndarray
    condition: str
    reference: str


def is_ratio_column(adata: AnnData, color: str) -> bool:
    """Return whether `color` names ratios of `tl.local_variability`."""
    return color == DEFAULT_RATIO_COLUMN or is_scdensmap_result(adata, color, RATIO_TOOL_NAME)


def read_ratio_test(adata: AnnData, color: str, ratios: np.ndarray) -> RatioTest:
    """Return the test of `ratios`, the values of `obs[color]`. Concatenation drops its record."""
    record = adata.uns[color] if is_scdensmap_result(adata, color, RATIO_TOOL_NAME) else {}
    p_value_key = record.get("pval_key", _DEFAULT_P_VALUE_COLUMN)
    if p_value_key not in adata.obs or not is_numeric_dtype(adata.obs[p_value_key]):
        raise ValueError(
            f"`obs[{p_value_key!r}]`, the adjusted p-values of `obs[{color!r}]`, is missing or not "
            f"numeric. {RUN_INSTRUCTION} again."
        )
    p_values = adata.obs[p_value_key].to_numpy(float, na_value=np.nan)
    has_value = np.isfinite(ratios) & (ratios > 0) & np.isfinite(p_values)
    return RatioTest(
        has_value,
        has_value & (p_values < common.SIGNIFICANCE_LEVEL),
        str(record.get("condition", "")),
        str(record.get("reference", "")),
    )


def build_ratio_norm(ratios: np.ndarray, test: RatioTest, limits: dict[str, float]) -> TwoSlopeNorm:
    """Return the norm of log ratios. `limits` has those of vmin, vcenter and vmax that were passed.

    A missing limit mirrors the other one, or else covers the significant ratios.
    """
    with np.errstate(divide="ignore", invalid="ignore"):
        logs = {name: np.log(ratio) for name, ratio in limits.items()}
    center = logs.get("vcenter", 0)
    distances = abs(np.log(ratios[test.is_significant]) - center)
    half_range = distances.max(initial=np.log(common.MIN_FOLD_RANGE))
    low = logs.get("vmin", 2 * center - logs.get("vmax", center + half_range))
    high = logs.get("vmax", 2 * center - low)
    if not -np.inf < low < center < high < np.inf:
        raise ValueError(
            "For a ratio, the color limits must satisfy 0 < `vmin` < `vcenter` < `vmax`, where "
            f"`vcenter` is 1 by default, but they are {limits}. Pass ratios, such as `vmax=2`."
        )
    return TwoSlopeNorm(center, low, high)


def encode_log_ratios(ratios: np.ndarray, test: RatioTest, norm: TwoSlopeNorm) -> np.ndarray:
    """Return log ratios clipped to `norm`. Muted cells lie below it, to get the "under" color."""
    assert norm.vmin is not None
    values = np.where(test.has_value, norm.vmin - 1, np.nan)
    values[test.is_significant] = np.log(ratios[test.is_significant]).clip(norm.vmin, norm.vmax)
    return values


def get_muted_color(ax: Axes) -> str:
    """Return the gray of a ratio that is not significant. It is stronger than that of no value."""
    return "0.68" if get_background_color(ax).mean() > 0.5 else "0.42"
