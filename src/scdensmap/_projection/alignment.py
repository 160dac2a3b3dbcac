"""Tests of whether the reference's and the query's points have the same axes."""

from __future__ import annotations

from enum import Enum, auto
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._backend.cpu import limit_blas_threads
from .._lazy import import_lazily
from .pca import MAX_TESTED_PCS, has_pca_moments
from .transforms import log_normalize

Ridge = import_lazily("sklearn.linear_model:Ridge")

_MAX_REGRESSION_GENES = 2000
_MAX_Z_SCORE = 10
# A dimension is used only if expression predicts it this well in held-out reference cells.
_MIN_PREDICTABLE_COSINE = 0.5
# A lower cosine in the query means that the dimension has the opposite sign.
_REVERSED_AXIS_COSINE = -0.3
_MIN_AGREEMENT = 0.5
# From this agreement on, a different PCA record in the query is assumed to be outdated.
_CONCLUSIVE_AGREEMENT = 0.85


class AlignmentStatus(Enum):
    """The result of `classify_alignment`."""

    ALIGNED = auto()
    """No test found evidence of different axes."""
    DIFFERENT_PCA_RECORDS = auto()
    SEPARATE_QUERY_PCA = auto()
    INCONSISTENT_WITH_EXPRESSION = auto()


class Subsample(NamedTuple):
    """The linear-scale expression and the points of the same cells."""

    expression: csr_array
    points: np.ndarray


def _select_regression_genes(
    log_expression: csr_array, is_highly_variable: np.ndarray
) -> np.ndarray:
    """Return the indices of non-constant genes, preferring flagged ones and then high variance."""
    variances = (log_expression**2).mean(axis=0) - log_expression.mean(axis=0) ** 2
    top_genes = np.lexsort([variances, is_highly_variable])[-_MAX_REGRESSION_GENES:]
    return top_genes[variances[top_genes] > 0]


def _compute_column_cosines(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    norms = np.linalg.norm(first, axis=0) * np.linalg.norm(second, axis=0)
    return (first * second).sum(axis=0) / np.maximum(norms, 1e-30)


def _fit_ridge_coefficients(features: np.ndarray, targets: np.ndarray) -> np.ndarray:
    """Return a matrix of features by targets. The penalty is the number of features."""
    n_features = features.shape[1]
    model = Ridge(alpha=n_features, fit_intercept=False, solver="cholesky").fit(features, targets)
    return model.coef_.reshape(-1, n_features).T  # `coef_` is 1-D for a single target


def _score_query_predictions(
    reference_features: np.ndarray,
    reference_targets: np.ndarray,
    query_features: np.ndarray,
    query_targets: np.ndarray,
) -> float | None:
    """Return a regression's mean cosine in the query, relative to held-out reference cells."""
    n_held_out = len(reference_targets) // 4
    coefficients = _fit_ridge_coefficients(
        reference_features[n_held_out:], reference_targets[n_held_out:]
    )
    held_out_cosines = _compute_column_cosines(
        reference_features[:n_held_out] @ coefficients, reference_targets[:n_held_out]
    )
    is_predictable = held_out_cosines > _MIN_PREDICTABLE_COSINE
    if not is_predictable.any():
        return None

    predicted = query_features @ coefficients[:, is_predictable]
    actual = query_targets[:, is_predictable]
    # Centering removes the shift that batch integration applies to the whole query. It also
    # removes most of the signal of a query with one cell type, so the better score counts.
    uncentered_cosines = _compute_column_cosines(predicted, actual)
    centered_cosines = _compute_column_cosines(
        predicted - predicted.mean(axis=0), actual - actual.mean(axis=0)
    )
    if (np.maximum(uncentered_cosines, centered_cosines) < _REVERSED_AXIS_COSINE).any():
        return 0.0
    query_cosine = max(uncentered_cosines.mean(), centered_cosines.mean())
    return float(query_cosine / held_out_cosines[is_predictable].mean())


def compute_agreement(
    reference: Subsample, query: Subsample, is_highly_variable: np.ndarray
) -> float | None:
    """Return how well a regression on the reference predicts the query's points from expression.

    Both subsamples must have the same genes. The result is 1 if the query is predicted as well as
    held-out reference cells, and about 0 if it has different axes. It is None if expression is
    constant, or does not predict the reference's points either.
    """
    reference_log = log_normalize(reference.expression, reference.expression.sum(axis=1))
    genes = _select_regression_genes(reference_log, is_highly_variable)
    reference_values = reference_log[:, genes].toarray()
    query_values = log_normalize(query.expression[:, genes], query.expression.sum(axis=1)).toarray()
    if not np.ptp(query_values, axis=0).any():
        return None

    mean = reference_values.mean(axis=0)
    sd = reference_values.std(axis=0) + 1e-12
    center = reference.points.mean(axis=0)
    with limit_blas_threads():
        return _score_query_predictions(
            ((reference_values - mean) / sd).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE),
            reference.points - center,
            ((query_values - mean) / sd).clip(-_MAX_Z_SCORE, _MAX_Z_SCORE),
            query.points - center,
        )


def _is_separate_pca(reference_points: np.ndarray, query_points: np.ndarray) -> bool:
    """Return whether `query_points` are a PCA of the query alone, not most rows of a joint PCA."""
    if not has_pca_moments(query_points):
        return False
    pooled_points = np.concatenate(
        [reference_points[:, :MAX_TESTED_PCS], query_points[:, :MAX_TESTED_PCS]]
    )
    return has_pca_moments(reference_points) or not has_pca_moments(pooled_points)


def classify_alignment(
    reference_points: np.ndarray,
    query_points: np.ndarray,
    agreement: float | None,
    *,
    has_different_pca_records: bool,
) -> AlignmentStatus:
    """Return the first test that the points fail. `agreement` is from `compute_agreement`."""
    if has_different_pca_records and (agreement is None or agreement < _CONCLUSIVE_AGREEMENT):
        return AlignmentStatus.DIFFERENT_PCA_RECORDS
    if _is_separate_pca(reference_points, query_points):
        return AlignmentStatus.SEPARATE_QUERY_PCA
    if agreement is not None and agreement < _MIN_AGREEMENT:
        return AlignmentStatus.INCONSISTENT_WITH_EXPRESSION
    return AlignmentStatus.ALIGNED
