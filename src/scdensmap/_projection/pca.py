"""Recognizing a PCA from its points, and estimating how much it overfits its training cells."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._backend.cpu import limit_blas_threads
from .._lazy import import_lazily
from .._neighbors.metrics import transform_to_euclidean
from .transforms import Matrix

isotonic_regression = import_lazily("scipy.optimize:isotonic_regression")
randomized_svd = import_lazily("sklearn.utils.extmath:randomized_svd")

MAX_TESTED_PCS = 10
# Fewer columns could pass `has_pca_moments` by chance.
_MIN_TESTED_PCS = 8
# Both bounds are in units of the standard error, 1/√n.
_MAX_STANDARDIZED_MEAN = 0.25
_MAX_CORRELATION = 0.35
# Overfitting falls as 1/n for a strong PC, and as 1/√n for a PC that is pure noise.
_OVERFITTING_EXPONENT = 0.75
_MAX_OVERFITTING_RATIO = 10


class Shrinkage(NamedTuple):
    """The scale of each PC in new cells, relative to the cells that the PCA was fitted to."""

    factors: np.ndarray | float
    metric: str
    """The representation's metric. Angular metrics renormalize the points after shrinking."""

    def shrink_points(self, points: np.ndarray) -> np.ndarray:
        """Return the points that reference cells would have if the PCA had excluded them."""
        return transform_to_euclidean(points * self.factors, self.metric)[0]


def has_pca_moments(points: np.ndarray) -> bool:
    """Return whether the column means and correlations are much closer to 0 than by chance.

    That holds only for a PCA that was fitted to these cells, or to nearly the same cells.
    """
    n_cells, n_dims = points.shape
    if n_cells <= n_dims or n_dims < _MIN_TESTED_PCS:
        return False
    leading_pcs = points[:, :MAX_TESTED_PCS].astype(np.float64)
    with np.errstate(all="ignore"):  # a constant column gives NaN, which fails the test
        standardized_means = abs(leading_pcs.mean(axis=0) / leading_pcs.std(axis=0))
        correlations = abs(np.corrcoef(leading_pcs.T) - np.eye(leading_pcs.shape[1]))
    standard_error = n_cells**-0.5
    return bool(
        standardized_means.mean() < _MAX_STANDARDIZED_MEAN * standard_error
        and correlations.mean() < _MAX_CORRELATION * standard_error
    )


def _estimate_shrinkage_factors(
    scaled_expression: Matrix, n_pcs: int, n_reference_cells: int
) -> np.ndarray:
    """Refit the PCA with a quarter of the rows held out, and extrapolate to the reference size."""
    values = scaled_expression
    if not isinstance(values, np.ndarray):
        values = values.toarray()
    held_out, training = np.split(values - values.mean(axis=0), [len(values) // 4])
    if min(training.shape) <= n_pcs:
        return np.ones(n_pcs)
    _, _, axes = randomized_svd(training, n_pcs, n_oversamples=30, n_iter=5, random_state=0)
    # Mean absolute values are used because a few cells with a rare gene would dominate variances.
    training_scales = abs(training @ axes.T).mean(axis=0)
    held_out_scales = abs(held_out @ axes.T).mean(axis=0)
    ratios = (training_scales / np.maximum(held_out_scales, 1e-30)).clip(1, _MAX_OVERFITTING_RATIO)
    # The ratio of a rare type's PC is noisy in a subsample. Later PCs always overfit more, so an
    # increasing fit removes that noise.
    monotone_ratios = np.exp(isotonic_regression(np.log(ratios)).x)
    size_correction = (len(training) / n_reference_cells) ** _OVERFITTING_EXPONENT
    return 1 / (1 + (monotone_ratios - 1) * size_correction)


def estimate_shrinkage(
    scaled_expression: Matrix, reference_pcs: np.ndarray, metric: str
) -> Shrinkage:
    """Estimate the shrinkage from `scaled_expression`, a subsample of the reference's cells.

    A PCA fits part of the noise of its training cells, so new cells have smaller PCs. The factor
    is 1 unless the PCA was fitted to the reference alone.
    """
    n_cells, n_pcs = reference_pcs.shape
    with limit_blas_threads():
        if not has_pca_moments(reference_pcs):
            return Shrinkage(1.0, metric)
        return Shrinkage(_estimate_shrinkage_factors(scaled_expression, n_pcs, n_cells), metric)
