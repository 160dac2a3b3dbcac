"""The variation within a unit that must not count as spread: batches, and change along a trend."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from .switches import add_switch_columns

# A unit covers a short interval of the trend, so a quadratic is sufficient.
_MAX_DEGREE = 2
_MAX_LEVERAGE = 0.9


class NuisanceBasis(NamedTuple):
    """A weighted regression on the cells of a unit. Its span includes the constant."""

    columns: np.ndarray
    """Cells × terms, orthonormal under `cell_weights`."""
    cell_weights: np.ndarray
    leverages: np.ndarray

    @property
    def pair_weight(self) -> float:
        """The total weight of the pairs of different cells."""
        return float(self.cell_weights @ (1 - self.leverages))

    @property
    def has_residual(self) -> np.ndarray:
        """Whether each cell has a residual, which a cell that is alone in its batch lacks."""
        return self.leverages < 1 - 1e-6

    def sum_other_cells(self, values: np.ndarray) -> np.ndarray:
        """Return the fitted `values` without each cell's own term, which scales by 1 - leverage."""
        coefficients = (self.columns.T * self.cell_weights) @ values
        fitted = coefficients if len(coefficients) == 1 else self.columns @ coefficients
        return fitted - self.leverages[:, None] * values

    def compute_residuals(self, values: np.ndarray) -> np.ndarray:
        """Return the residuals divided by √(1 - leverage), so that their variance is unbiased."""
        retained = (1 - self.leverages)[:, None]
        residuals = retained * values - self.sum_other_cells(values)
        return residuals / np.sqrt(np.maximum(retained, 1 - _MAX_LEVERAGE))


def build_nuisance_basis(
    cell_weights: np.ndarray,
    batch_codes: np.ndarray | None,
    trend_values: np.ndarray | None,
    compute_features: Callable[[], np.ndarray] | None = None,
) -> NuisanceBasis:
    """Return the basis for an offset per batch and a polynomial in `trend_values`.

    Along a trend, it also has a step wherever the mean of `compute_features()` clearly switches.
    """
    columns = np.ones((len(cell_weights), 1))
    if batch_codes is not None:
        columns = (batch_codes[:, None] == np.unique(batch_codes)).astype(float)
    if trend_values is not None and np.ptp(trend_values):
        standardized = (trend_values - trend_values.mean()) / trend_values.std()
        columns = np.hstack([columns, standardized[:, None] ** np.arange(1, _MAX_DEGREE + 1)])
        if compute_features is not None:
            columns = add_switch_columns(columns, trend_values, compute_features())
    if columns.shape[1] > 1:
        root_weights = np.sqrt(cell_weights, dtype=float)[:, None]
        columns = orth(columns * root_weights, 1e-9) / root_weights
        if columns.shape[1] == 1:
            columns = np.ones_like(columns)
    columns = columns.astype(cell_weights.dtype)
    return NuisanceBasis(columns, cell_weights, cell_weights * (columns**2).sum(axis=1))
