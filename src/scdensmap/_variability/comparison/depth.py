"""The check that a difference in a representation is not caused by sequencing depth.

In a representation, counting noise cannot be removed. Depth cannot be used as a covariate either,
because within a group it is correlated with biology. However, counting noise is proportional to
1 / √depth, which bounds the effect that a difference in depth can have on a length.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from ..status import Note, UnequalDepth, UnknownDepth
from .inference import Estimate
from .model import FamilyModel

# The largest possible magnitude of the slope of log length against log depth.
_MAX_DEPTH_SLOPE = 0.5
# A difference in depth up to this value changes a ratio by at most 5%.
MAX_LOG_DEPTH_DIFFERENCE = np.log(1.1)


class DepthAssessment(NamedTuple):
    """The possible effect of depth on each contrast."""

    added_variances: np.ndarray
    """The variance to add to each log ratio."""
    notes: list[Note | None]
    """Why a contrast must not be reported, or None if it can be."""


def estimate_depth_contrasts(model: FamilyModel) -> Estimate:
    """Return the contrasts of the log geometric (column 0) and harmonic (column 1) mean depth.

    The geometric mean determines the noise of a typical cell, and the harmonic mean determines the
    mean noise.
    """
    values, variances, dfs = [], [], []
    for measurement in model.measurements:
        n_cells = len(measurement.depths)
        logs, inverses = np.log(measurement.depths), 1 / measurement.depths
        values.append([logs.mean(), -np.log(inverses.mean())])
        variances.append(
            [logs.var(ddof=1) / n_cells, inverses.var(ddof=1) / inverses.mean() ** 2 / n_cells]
        )
        dfs.append([n_cells - 1, n_cells - 1])
    return model.estimate_contrasts(Estimate(np.array(values), np.array(variances), np.array(dfs)))


def assess_depth_differences(model: FamilyModel) -> DepthAssessment:
    """Return the possible effect of depth on the contrasts of `model`."""
    if not all(len(measurement.depths) > 1 for measurement in model.measurements):
        return DepthAssessment(np.zeros(len(model.arms)), [UnknownDepth() for _ in model.arms])
    differences = estimate_depth_contrasts(model)
    # The confidence interval already covers the part of a difference that is due to chance.
    systematic_squares = np.maximum(differences.value**2 - differences.variance, 0).max(axis=1)
    lower_bounds = (abs(differences.value) - 2 * np.sqrt(differences.variance)).max(axis=1)
    fold_changes = np.exp(abs(differences.value).max(axis=1))
    notes: list[Note | None] = [
        UnequalDepth(fold_change) if lower_bound > MAX_LOG_DEPTH_DIFFERENCE else None
        for fold_change, lower_bound in zip(fold_changes, lower_bounds, strict=True)
    ]
    return DepthAssessment(_MAX_DEPTH_SLOPE**2 * systematic_squares, notes)
