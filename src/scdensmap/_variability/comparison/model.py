"""The linear model of a family's units: its predictors, covariates and contrasts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from ..design import Unit
from ..status import ConfoundedCovariate, ConfoundingError
from .arms import MeasuredArm
from .inference import (
    ClusterRobustRegression,
    Contrast,
    Estimate,
    build_linear_contrast,
    build_one_vs_rest_contrast,
    compute_welch_contrast,
)


class TrendDesign(NamedTuple):
    """The regression of one arm on its trend values."""

    predictors: np.ndarray
    """Units × coefficients."""
    contrast_weights: np.ndarray
    """Contrasts × coefficients."""


def build_covariate_columns(units: list[Unit], predictors: np.ndarray) -> np.ndarray:
    """Return an orthonormal basis of the centered covariates.

    Raises `ConfoundingError` for the first covariate that is collinear with `predictors`.
    """
    blocks = []
    columns = np.empty((len(units), 0))
    for name in units[0].covariates:
        values = np.array([unit.covariates[name] for unit in units])
        levels = np.unique(values)
        if len(levels) < 2:
            continue
        is_numeric = values.dtype.kind == "f"
        block = (values / values.std())[:, None] if is_numeric else values[:, None] == levels
        blocks.append(block - block.mean(axis=0))
        columns = orth(np.hstack(blocks), 1e-9)
        design_matrix = np.hstack([predictors, columns])
        if np.linalg.matrix_rank(design_matrix, 1e-8) < design_matrix.shape[1]:
            covariate = ConfoundedCovariate(name, has_preceding_covariates=len(blocks) > 1)
            raise ConfoundingError(covariate)
    return columns


class FamilyModel:
    """Estimates contrasts from arrays that have a row for each measured unit of `arms`.

    Without `trend_design`, each arm is contrasted with the mean of the other arms, or by its row of
    `contrast_weights`.
    """

    def __init__(
        self,
        arms: list[MeasuredArm],
        trend_design: TrendDesign | None = None,
        unit_weights: np.ndarray | None = None,
        contrast_weights: np.ndarray | None = None,
    ) -> None:
        units = [unit for arm in arms for unit in arm.units]
        self.arms = arms
        self.measurements = [measurement for arm in arms for measurement in arm.measurements]
        self.unit_sizes = np.concatenate([arm.unit_sizes for arm in arms])
        self.arm_codes = np.repeat(np.arange(len(arms)), [len(arm.units) for arm in arms])
        self.sample_names, self.sample_codes = np.unique(
            [unit.sample for unit in units], return_inverse=True
        )
        has_samples = arms[0].has_samples
        # Without samples, an arm is a single unit, or the bins of one section of a trend.
        self._arm_mean_weights = None
        if len(units) > len(arms) and not has_samples:
            arm_sizes = np.eye(len(arms))[:, self.arm_codes] * self.unit_sizes
            self._arm_mean_weights = arm_sizes / arm_sizes.sum(axis=1, keepdims=True)

        if trend_design is None:
            if contrast_weights is None:
                contrast_weights = build_one_vs_rest_contrast(len(arms))(np.eye(len(arms)), 1)
            self._contrast_weights = contrast_weights
            if self._arm_mean_weights is not None:
                contrast_weights = contrast_weights @ self._arm_mean_weights
            self.contrast = build_linear_contrast(contrast_weights)
        elif has_samples:
            self.contrast = build_linear_contrast(trend_design.contrast_weights)
        else:
            # Without a regression on samples, the contrast includes the weighted least-squares fit.
            root_weights = np.sqrt(self.unit_sizes)
            pseudoinverse = np.linalg.pinv(trend_design.predictors * root_weights[:, None])
            weights = trend_design.contrast_weights @ pseudoinverse * root_weights
            self.contrast = build_linear_contrast(weights)

        self._regression = None
        if has_samples:
            if trend_design is None:
                predictors = np.eye(len(arms))[self.arm_codes]
            else:
                predictors = trend_design.predictors
            design_matrix = np.hstack([predictors, build_covariate_columns(units, predictors)])
            self._regression = ClusterRobustRegression(
                design_matrix, self.sample_codes, unit_weights
            )
            self._df = self._regression.compute_df(self.contrast)

    def fit_arm_means(self, unit_values: np.ndarray) -> np.ndarray:
        """Return a row for each arm: its fitted value at the mean of the covariates."""
        if self._arm_mean_weights is not None:
            return self._arm_mean_weights @ unit_values
        if self._regression is None:
            return unit_values[: len(self.arms)]
        return self._regression.fit_coefficients(unit_values)[: len(self.arms)]

    def estimate_column_contrasts(self, unit_estimates: Estimate) -> Estimate:
        """Return arms × … from … × units × arms. An arm's contrast uses its column."""
        *shape, n_units, n_arms = unit_estimates.value.shape

        def apply_contrast(rows: np.ndarray, power: int) -> np.ndarray:
            columns = rows[:n_arms].reshape(n_arms, -1, n_arms)
            return np.einsum("ab,bia->ai", self._contrast_weights**power, columns)

        columns = Estimate._make(
            np.moveaxis(array, -2, 0).reshape(n_units, -1) for array in unit_estimates
        )
        contrasts = np.broadcast_arrays(*self.estimate_contrasts(columns, apply_contrast))
        return Estimate._make(array.reshape(n_arms, *shape) for array in contrasts)

    def estimate_contrasts(
        self, unit_estimates: Estimate, contrast: Contrast | None = None
    ) -> Estimate:
        """Return a row for each contrast. With samples, only `unit_estimates.value` is used."""
        contrast = contrast or self.contrast
        if self._regression is None:
            return compute_welch_contrast(unit_estimates, contrast)
        value, variance = self._regression.estimate_contrast(unit_estimates.value, contrast)
        return Estimate(value, variance, self._df)

    def compute_sample_terms(self, unit_values: np.ndarray) -> np.ndarray:
        """Return the errors of the contrasts by sample, with a row for each of `sample_names`."""
        assert self._regression is not None
        return np.array(list(self._regression.iterate_sample_terms(unit_values, self.contrast)))
