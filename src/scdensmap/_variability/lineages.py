"""The cells of each lineage, from their fate probabilities or curve weights."""

from __future__ import annotations

import numpy as np
import pandas as pd

# The weight of a cell that is fully on a lineage is this quantile of the weights so far.
_REFERENCE_QUANTILE = 0.99
_MIN_RELATIVE_WEIGHT = 0.5


def select_lineage_cells(weights: np.ndarray, trend_values: np.ndarray) -> np.ndarray:
    """Return a mask of the cells on one lineage. Cells with a NaN in either array are not on it.

    A weight is compared with the highest ones up to the cell's trend value. So the progenitors
    belong to a rare fate too, and a lineage that ends early gets no later cells. The weights do not
    enter a weighted variance, which a few cells of another fate would dominate.
    """
    cells = np.flatnonzero(np.isfinite(weights) & np.isfinite(trend_values))
    cells = cells[np.argsort(trend_values[cells], kind="stable")]
    sorted_weights, sorted_values = weights[cells], trend_values[cells]
    references = pd.Series(sorted_weights).expanding().quantile(_REFERENCE_QUANTILE).to_numpy()
    # Cells with equal trend values share a reference, so that their order has no effect.
    references = references[np.searchsorted(sorted_values, sorted_values, "right") - 1]
    thresholds = _MIN_RELATIVE_WEIGHT * np.maximum.accumulate(references)
    is_member = np.zeros(len(weights), bool)
    is_member[cells] = (sorted_weights > 0) & (sorted_weights >= thresholds)
    return is_member
