"""The table of each unit's own spread, averaged over the pairs that its arm is in."""

from __future__ import annotations

from itertools import product

import numpy as np
import pandas as pd

from ..estimators.units import MEASURES
from .arms import MeasuredArm

COVARIATE_PREFIX = "covariate_"
_AVERAGED_COLUMNS = ["variance", "sampling_variance"]


def _average_over_partners(arm: MeasuredArm) -> np.ndarray:
    """Return `_AVERAGED_COLUMNS` and the number of partners, each as sets × measures × units.

    Without a partner, an arm has its values on its own genes.
    """
    assert arm.levels is not None
    squares = arm.levels.squared_lengths[:, 0]
    is_used = np.isfinite(squares).all(axis=2, keepdims=True)
    own_index = arm.partner_indices[arm.design_arm]
    is_used[..., own_index] = False
    n_partners = is_used.sum(axis=3)
    is_used[..., own_index] = n_partners == 0
    arrays = squares, arm.levels.sampling_variances
    means = [array.sum(axis=3, where=is_used) / np.maximum(n_partners, 1) for array in arrays]
    return np.array(np.broadcast_arrays(*means, n_partners))


def build_unit_table(arms: list[MeasuredArm], gene_set_names: list[str]) -> pd.DataFrame:
    """Return a row for each gene set, measure and measured unit, for `finish_unit_table`."""
    arms = [arm for arm in arms if arm.units]
    if not arms:
        return pd.DataFrame()
    units = pd.DataFrame(
        {
            "group": arm.design_arm.group,
            "condition": arm.design_arm.condition,
            "sample": unit.sample,
            "trend": unit.trend_value,
            "n_cells": measurement.n_cells,
            "depth": np.median(measurement.depths) if len(measurement.depths) else np.nan,
            **{
                f"{COVARIATE_PREFIX}{index}": value
                for index, value in enumerate(unit.covariates.values())
            },
        }
        for arm in arms
        for unit, measurement in zip(arm.units, arm.measurements, strict=True)
    )
    keys = pd.DataFrame(product(gene_set_names, MEASURES), columns=["gene_set", "measure"])
    table = keys.merge(units, how="cross")
    values = np.concatenate([_average_over_partners(arm) for arm in arms], axis=3)
    table[[*_AVERAGED_COLUMNS, "n_partners"]] = values.reshape(len(values), -1).T
    return table


def merge_repeated_units(table: pd.DataFrame) -> pd.DataFrame:
    """Return one row for each unit of a reference that has had other partners in each partition."""
    keys = ["gene_set", "measure", "group", "sample"]
    weights = table["n_partners"]
    terms = table[_AVERAGED_COLUMNS].mul(weights, axis=0).assign(n_partners=weights)
    sums = terms.groupby([table[key] for key in keys]).transform("sum")
    means = sums[_AVERAGED_COLUMNS].div(sums["n_partners"], axis=0)
    return table.assign(**means.fillna(table[_AVERAGED_COLUMNS])).drop_duplicates(keys)


def finish_unit_table(table: pd.DataFrame) -> pd.DataFrame:
    """Return the stored columns of a result of `build_unit_table`, without the covariates."""
    squares, variances = table["variance"], table["sampling_variance"]
    return table[["group", "condition", "gene_set", "sample", "trend", "measure"]].assign(
        value=np.sqrt(np.maximum(squares, 0)),
        standard_error=np.sqrt(variances / squares.where(squares > 0)) / 2,
        variance=squares,
        variance_standard_error=np.sqrt(variances),
        n_cells=table["n_cells"],
        depth=table["depth"],
    )
