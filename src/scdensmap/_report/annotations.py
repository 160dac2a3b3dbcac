"""The annotations of samples, such as chemistry or site, that go with the tested predictor.

The test cannot balance these, so the report names them.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from scipy import stats

from .._io.labels import format_level
from .._io.variability.batches import is_label_column
from .._plotting.common import SIGNIFICANCE_LEVEL

MAX_LEVEL_COUNT = 12
_MIN_CORRELATION = 0.5
# A column describes samples if, on average, this fraction of a sample's cells have one label.
_MIN_MAJORITY_FRACTION = 0.75


class Association(NamedTuple):
    """A label whose share of a sample's cells is correlated with the predictor."""

    column: str
    label: str
    predictor_level: str
    """The condition that has more of `label`, or "" for a numeric predictor."""
    correlation: float


def get_predictor_key(params: Mapping[str, Any]) -> str:
    """Return the column of `obs` whose effect a result of `tl.variability` tests."""
    return params["trend_key"] or params["condition_key"] or params["groupby"]


def find_associations(obs: pd.DataFrame, params: Mapping[str, Any]) -> list[Association]:
    """Return the strongest label of each column of `obs` that goes with the predictor."""
    predictor_key, sample_key = get_predictor_key(params), params["sample_key"]
    if predictor_key not in obs or sample_key not in obs:
        return []
    libraries = obs.groupby([obs[sample_key], obs[predictor_key]], observed=True)
    keys = libraries.size().index
    samples, levels = keys.get_level_values(0), keys.get_level_values(1)
    if predictor_key != params["condition_key"] and not samples.is_unique:
        return []  # The predictor describes cells, as a pseudotime or a cell type does.
    if params["trend_key"] and pd.api.types.is_numeric_dtype(levels):
        predictors = pd.DataFrame({"": levels})
    else:
        predictors = pd.get_dummies(levels.astype(object)) if len(levels) else pd.DataFrame()
    if not 0 < predictors.shape[1] <= MAX_LEVEL_COUNT or levels.nunique() < 2:
        return []

    codes = libraries.ngroup().fillna(-1).to_numpy(int)
    used_keys = [predictor_key, sample_key, params["groupby"], *params["covariates"]]
    associations = []
    for name, column in obs.drop(columns=used_keys, errors="ignore").items():
        fractions = _compute_label_fractions(column, codes, len(keys))
        if fractions is not None and (association := _find_strongest(fractions, predictors)):
            associations.append(Association(str(name), *association))
    return sorted(associations, key=lambda association: -abs(association.correlation))


def _compute_label_fractions(
    column: pd.Series, codes: np.ndarray, n_rows: int
) -> pd.DataFrame | None:
    """Return each label's fraction for each code, or None unless `column` describes samples."""
    if not is_label_column(column):
        return None
    label_codes, labels = pd.factorize(column, use_na_sentinel=False)
    if not 2 <= len(labels) <= min(MAX_LEVEL_COUNT, n_rows // 2):
        return None
    is_used = codes >= 0
    counts = np.zeros((n_rows, len(labels)))
    np.add.at(counts, (codes[is_used], label_codes[is_used]), 1)
    fractions = counts / counts.sum(axis=1, keepdims=True)
    if fractions.max(axis=1).mean() < _MIN_MAJORITY_FRACTION:
        return None
    is_variable = fractions.std(axis=0) > 1e-9
    return (
        pd.DataFrame(fractions, columns=labels).loc[:, is_variable] if is_variable.any() else None
    )


def _find_strongest(
    fractions: pd.DataFrame, predictors: pd.DataFrame
) -> tuple[str, str, float] | None:
    """Return the label, the predictor and their correlation, if it is large and significant."""
    result = stats.pearsonr(
        fractions.to_numpy()[:, :, None], predictors.to_numpy(float)[:, None, :], axis=0
    )
    is_numeric = predictors.shape[1] == 1
    strengths = abs(result.statistic) if is_numeric else result.statistic
    label, level = np.unravel_index(strengths.argmax(), strengths.shape)
    n_tests = max(fractions.shape[1] - 1, 1) * max(predictors.shape[1] - 1, 1)  # Bonferroni's
    is_significant = n_tests * result.pvalue[label, level] < SIGNIFICANCE_LEVEL
    if not is_significant or strengths[label, level] < _MIN_CORRELATION:
        return None
    names = format_level(fractions.columns[label]), format_level(predictors.columns[level])
    return *names, result.statistic[label, level]
