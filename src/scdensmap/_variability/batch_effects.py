"""Detecting batch effects that the counts hold, and a representation hides.

Neighbors in the representation are in the same state. If the counts of neighbors with different
labels still differ systematically, the labels are batches whose shift would count as spread.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.spatial.distance import cdist

from .._arrays.selection import sample_indices
from .._lazy import import_lazily

stats = import_lazily("scipy.stats")

MAX_PAIRED_CELLS = 2000
MAX_BATCH_COUNT = 200
# The last cells would have only distant cells left to pair with.
_PAIRED_FRACTION = 0.7
_N_GENES = 200
# About half of the top genes' variance is counting noise, so this inflates a spread by about 3%.
_MIN_EXCESS_VARIANCE = 0.03
_SIGNIFICANCE_LEVEL = 1e-3
_N_CENTERING_DIMENSIONS = 5
# By chance, the variance between labels is 1 on this scale.
_MAX_CENTERED_VARIANCE = 0.25


class NeighborPairs(NamedTuple):
    """Disjoint pairs of neighboring cells. Each field has a row for each pair."""

    cells: np.ndarray
    log_depth_differences: np.ndarray
    """The differences in log depth and in its square, which are nuisance terms."""
    expression_differences: np.ndarray
    point_differences: np.ndarray


def _match_neighbors(points: np.ndarray, strata: np.ndarray) -> np.ndarray:
    """Return pairs of row indices, by giving each row its nearest unpaired row of its stratum."""
    distances = cdist(points, points, "sqeuclidean")
    distances[strata[:, None] != strata] = np.inf
    penalties = np.zeros(len(points))
    pairs: list[tuple[int, int]] = []
    for row in sample_indices(len(points), len(points)):
        if penalties[row] or 2 * len(pairs) >= _PAIRED_FRACTION * len(points):
            continue
        penalties[row] = np.inf
        candidates = distances[row] + penalties
        if np.isfinite(candidates[partner := candidates.argmin()]):
            penalties[partner] = np.inf
            pairs.append((row, partner))
    return np.array(pairs, int).reshape(-1, 2)


def build_neighbor_pairs(
    points: np.ndarray, counts: csr_array, strata: np.ndarray
) -> NeighborPairs:
    """Return pairs of the cells (rows) that have counts, each within one of `strata`."""
    totals = counts.sum(axis=1)
    top_genes = np.argsort(-((1 / np.maximum(totals, 1)) @ counts), kind="stable")[:_N_GENES]
    top_counts = counts[:, top_genes].toarray()
    depths = np.maximum(top_counts.sum(axis=1), 1)
    relative_depths = (depths / np.median(depths))[:, None]
    # Anscombe's transform gives all genes about the same counting noise.
    expression = np.sqrt(top_counts / relative_depths + 3 / 8)
    rows = np.flatnonzero(totals)
    cells = rows[_match_neighbors(points[rows], strata[rows])]
    features = np.log(relative_depths) ** [1, 2], expression, points
    return NeighborPairs(cells, *(array[cells[:, 0]] - array[cells[:, 1]] for array in features))


def _fit_residuals(predictors: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, int]:
    """Return each column's residual sum of squares, and the degrees of freedom."""
    coefficients, _, rank, _ = np.linalg.lstsq(predictors, values)
    return ((values - predictors @ coefficients) ** 2).sum(axis=0), len(values) - int(rank)


def estimate_hidden_variance(pairs: NeighborPairs, codes: np.ndarray) -> float:
    """Return the fraction by which the labels `codes` raise the variance of neighbors' expression.

    It is 0 if that is negligible, could be chance, or shows as much in the points, as it does for
    the labels of clusters.
    """
    indicators = np.eye(codes.max() + 1)[codes[pairs.cells]]
    predictors = np.hstack([pairs.log_depth_differences, indicators[:, 0] - indicators[:, 1]])
    values = np.hstack([pairs.expression_differences, pairs.point_differences]).astype(float)
    null_squares, null_df = _fit_residuals(pairs.log_depth_differences, values)
    squares, df = _fit_residuals(predictors, values)
    if not 0 < df < null_df:
        return 0
    boundaries = [0, pairs.expression_differences.shape[1]]
    with np.errstate(divide="ignore", invalid="ignore"):
        ratios = np.add.reduceat(null_squares, boundaries) / np.add.reduceat(squares, boundaries)
    in_expression, in_points = ratios * df / null_df - 1
    # Counting all genes as one is conservative, however they are correlated.
    p_value = stats.f.sf((ratios[0] - 1) * df / (null_df - df), null_df - df, df)
    is_hidden = in_expression > max(_MIN_EXCESS_VARIANCE, in_points)
    return float(in_expression) if is_hidden and p_value < _SIGNIFICANCE_LEVEL else 0


def has_equal_means(points: np.ndarray, codes: np.ndarray) -> bool:
    """Return whether the labels' means are closer than by chance, as after ComBat or regression."""
    sizes = np.bincount(codes)
    for column in points.T[:_N_CENTERING_DIMENSIONS]:
        sums = np.bincount(codes, column - column.mean(dtype=float))
        variance_between = (sums**2 / sizes).sum() / (len(sizes) - 1)
        if variance_between > _MAX_CENTERED_VARIANCE * column.var():
            return False
    return True
