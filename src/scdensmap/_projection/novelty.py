"""Detection of cell types that the reference lacks, from the query's genes.

The reference's PCA has no axis for such a type, and one cell's counts are too noisy to reveal it.
So similar query cells are averaged in *pools*. Each pool is compared, gene by gene, with the
reference *profiles* that its cells match best. The pools of other types in the query, its
*controls*, measure how much of the difference is a batch effect. Where they cannot, the evidence is
whether the pool has the markers of the type that it matches.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array, vstack

from .._arrays.selection import sample_indices
from .._backend.cpu import CpuBackend, limit_blas_threads
from .._lazy import import_lazily
from .._neighbors.search.duplicates import find_duplicates
from .pooling import MIN_POOLED_CELLS, Pools, average_rows, build_averaging_matrix, build_pools

pairwise_distances_argmin_min = import_lazily("sklearn.metrics:pairwise_distances_argmin_min")
cosine_similarity = import_lazily("sklearn.metrics.pairwise:cosine_similarity")
euclidean_distances = import_lazily("sklearn.metrics.pairwise:euclidean_distances")
normalize = import_lazily("sklearn.preprocessing:normalize")

_LANDMARK_PROFILE_COUNT = 500
_PROFILE_SIZE = 30
# These profiles represent types that are too rare for the landmarks' profiles.
_RARE_PROFILE_COUNT = 100
_RARE_PROFILE_SIZE = 12
_MAX_RARE_DISTANCE_RATIO = 0.45
# Added to a pool's summed expression, so that sampling noise gives no large fold change.
_PSEUDOCOUNT = 8
# A score is the mean absolute log fold change of this many genes with the largest changes.
_MARKER_COUNT = 10
_CONTROL_COUNT = 128
_MIN_CONTROL_FRACTION = 0.1
# Pools whose log fold changes have this cosine share a batch effect, such as a treatment.
_MIN_SAME_BATCH_COSINE = 0.2
_MIN_SAME_BATCH_FRACTION = 0.05
# A pool is novel if its score exceeds this multiple of its controls' median score.
_MAX_SCORE_RATIO = 1.8
# Its score must also exceed this multiple of a quantile of held-out reference cells' scores. The
# quantile is high because shallow cells are noisier than their controls may be.
_NULL_SCORE_RATIO = 1.35
_NULL_QUANTILE = 0.9
# A strong batch effect, such as a treatment, also has a part that is specific to each type. The
# threshold allows for it by rising with the controls' score beyond that of a weak batch effect.
_WEAK_BATCH_SCORE = np.log(2)
_STRONG_BATCH_SCORE = np.log(4)
_STRONG_BATCH_SLOPE = 1.5
# Without controls, or under a strong batch effect, a pool within this marker distance is known.
_MAX_KNOWN_MARKER_DISTANCE = 0.08
# Beyond this marker distance, the controls may be of the same novel type or tissue as the pool.
_MIN_UNRELATED_MARKER_DISTANCE = 0.4
# A foreign tissue changes this fraction of the genes by this much on average.
_FOREIGN_GENE_FRACTION = 0.1
_FOREIGN_LOG_FOLD_CHANGE = np.log(4)
# So does another protocol, but its types still differ from each other as their matches do.
_MIN_FOREIGN_MARKER_DISTANCE = 0.2
_MAX_HELD_OUT_CELLS = 1000
_ROWS_PER_CHUNK = 2048


class SharedExpression(NamedTuple):
    """Log-normalized expression of the same genes in both objects."""

    query: csr_array
    read_reference: Callable[[np.ndarray], csr_array]
    """Returns the rows of the reference cells with the given indices."""


class ReferenceNeighborhoods(NamedTuple):
    """Points, and the indices of their nearest reference cells in order of distance."""

    points: np.ndarray
    indices: np.ndarray


class Novelty(NamedTuple):
    """The result of `detect_novel_cells`."""

    is_novel: np.ndarray
    neighbor_weights: csr_array
    """The matrix that averages over similar query cells. It is zero for a small query."""


def _compute_log_fold_changes(
    expression: np.ndarray, baseline: np.ndarray, pseudocounts: np.ndarray
) -> np.ndarray:
    return np.log((np.expm1(expression) + pseudocounts) / (np.expm1(baseline) + pseudocounts))


class _PoolExpression(NamedTuple):
    """The mean log expression of pools, compared with the profiles that their cells match."""

    observed: np.ndarray
    expected: np.ndarray
    pseudocounts: np.ndarray
    log_fold_changes: np.ndarray

    def compute_marker_distances(
        self, observed_baseline: np.ndarray, expected_baseline: np.ndarray
    ) -> np.ndarray:
        """Return the cosine distance of the observed and expected log ratios to a baseline.

        Genes are weighted by the expected ratio, so the markers of the matched type dominate. A
        batch effect preserves most of these markers, and another type lacks them.
        """
        observed = _compute_log_fold_changes(self.observed, observed_baseline, self.pseudocounts)
        expected = _compute_log_fold_changes(self.expected, expected_baseline, self.pseudocounts)
        weights = abs(expected)
        return 1 - np.vecdot(normalize(weights * observed), normalize(weights * expected))


class _PoolComparison(NamedTuple):
    """Compares pools of cells with the reference profiles."""

    expression: csr_array
    pools: Pools
    profiles: np.ndarray
    matches: csr_array
    """For each cell, a 1 in the column of its nearest profile."""

    def compare_pools(self, pool_indices: np.ndarray, cpu: CpuBackend) -> _PoolExpression:
        """Return the expression of the given pools, and its fold changes from the expected."""
        weights = self.pools.compute_weights(pool_indices)
        observed = average_rows(weights, self.expression, cpu)
        expected = (weights @ self.matches) @ self.profiles
        # The sum of the squared weights is the inverse of a pool's effective number of cells.
        pseudocounts = _PSEUDOCOUNT * (weights**2).sum(axis=1)[:, None]
        changes = _compute_log_fold_changes(observed, expected, pseudocounts)
        return _PoolExpression(observed, expected, pseudocounts, changes)

    def sample_pools(self, cpu: CpuBackend) -> _PoolExpression:
        """Return the comparison of the pools of `_CONTROL_COUNT` random cells."""
        cells = sample_indices(self.expression.shape[0], _CONTROL_COUNT)
        return self.compare_pools(self.pools.cell_pools[cells], cpu)


def _list_chunks(n_rows: int) -> list[np.ndarray]:
    return np.array_split(np.arange(n_rows), 1 + n_rows // _ROWS_PER_CHUNK)


def _build_comparison(
    expression: csr_array, pools: Pools, profiles: np.ndarray, cpu: CpuBackend
) -> _PoolComparison:
    """Match cells individually, so that a pool of mixed types expects the same mixture."""
    half_squared_norms = np.vecdot(profiles, profiles) / 2

    def match_chunk(cells: np.ndarray, _: CpuBackend) -> np.ndarray:
        return (half_squared_norms - expression[cells].toarray() @ profiles.T).argmin(axis=1)

    nearest = np.concatenate(cpu.map_jobs(match_chunk, _list_chunks(expression.shape[0])))
    matches = build_averaging_matrix(nearest[:, None], len(profiles))
    return _PoolComparison(expression, pools, profiles, matches)


def _select_profile_cells(
    landmark_neighbors: np.ndarray, centers: ReferenceNeighborhoods, reference_points: np.ndarray
) -> csr_array:
    """Return the weights of the reference cells in each profile.

    Most profiles are neighborhoods of landmarks. The others are those of the pool `centers` that
    are much closer to their own neighborhood than to any of the former, or share no cell with them.
    """
    n_cells = len(reference_points)
    common = build_averaging_matrix(
        landmark_neighbors[:_LANDMARK_PROFILE_COUNT, :_PROFILE_SIZE], n_cells
    )
    local = build_averaging_matrix(centers.indices[:, :_RARE_PROFILE_SIZE], n_cells)
    _, common_distances = pairwise_distances_argmin_min(centers.points, common @ reference_points)
    local_distances = np.linalg.norm(centers.points - local @ reference_points, axis=1)
    ratios = local_distances / (common_distances + 1e-30)
    is_unsampled = local @ common.sum(axis=0) == 0
    order = np.argsort(ratios, kind="stable")
    is_rare = is_unsampled | (ratios < _MAX_RARE_DISTANCE_RATIO)
    rare_centers = order[is_rare[order]][:_RARE_PROFILE_COUNT]
    return vstack([common, local[rare_centers]], format="csr")


def _average_largest(values: np.ndarray, count: int = _MARKER_COUNT) -> np.ndarray:
    """Return the mean of the `count` largest absolute values of each row."""
    return np.sort(abs(values), axis=1)[:, -count:].mean(axis=1)


def _compute_control_medians(scores: np.ndarray, is_control: np.ndarray) -> np.ndarray:
    """Return the median of `scores` over each row of `is_control`, or infinity if it has none."""
    sorted_scores = np.sort(np.where(is_control, scores, np.inf), axis=1)
    return sorted_scores[np.arange(len(is_control)), is_control.sum(axis=1) // 2]


def _select_controls(
    pools: _PoolExpression,
    candidates: _PoolExpression,
    min_squared_distance: float,
) -> np.ndarray:
    """Return for each pool a mask of the `candidates` of other types, or of none if they are rare.

    Only a part of the query may have a strong batch effect. So candidates with similar fold changes
    take precedence, if their score exceeds `_STRONG_BATCH_SCORE`.
    """
    squared_distances = euclidean_distances(pools.observed, candidates.observed, squared=True)
    is_other_type = squared_distances > min_squared_distance
    cosines = cosine_similarity(
        # Signed squares give the many small changes, which are noise, little weight.
        *(side.log_fold_changes * abs(side.log_fold_changes) for side in (pools, candidates))
    )
    is_same_batch = is_other_type & (cosines > _MIN_SAME_BATCH_COSINE)
    is_same_batch &= _average_largest(candidates.log_fold_changes) > _STRONG_BATCH_SCORE
    return np.where(
        is_same_batch.mean(axis=1, keepdims=True) >= _MIN_SAME_BATCH_FRACTION,
        is_same_batch,
        is_other_type & (is_other_type.mean(axis=1, keepdims=True) >= _MIN_CONTROL_FRACTION),
    )


def _average_controls(values: np.ndarray, is_control: np.ndarray) -> np.ndarray:
    """Return the mean of the rows of `values` in each row of `is_control`, or 0 if it has none."""
    return normalize(is_control.astype(np.float32), "l1") @ values


def _remove_batch_effect(
    changes: np.ndarray, control_changes: np.ndarray, is_control: np.ndarray
) -> np.ndarray:
    """Return the size of `changes` beyond the controls' mean change plus one SD.

    Changes only shrink, so a novel type among the controls cannot make a known type look novel.
    """
    means = _average_controls(control_changes, is_control)
    sds = np.sqrt(np.maximum(_average_controls(control_changes**2, is_control) - means**2, 0))
    explained = changes.clip(np.minimum(means, 0), np.maximum(means, 0))
    return np.maximum(abs(changes - explained) - sds, 0)


def _estimate_null_score(
    reference_expression: csr_array, profile_weights: csr_array, cpu: CpuBackend
) -> float:
    """Return the `_NULL_QUANTILE` of the scores of reference cells outside the profiles."""
    n_cells = reference_expression.shape[0]
    held_out = sample_indices(n_cells, min(_MAX_HELD_OUT_CELLS, n_cells // 3))
    weights = profile_weights.multiply(~np.isin(np.arange(n_cells), held_out)).tocsr()
    totals = np.maximum(weights.sum(axis=1), 1e-30)[:, None]
    profiles = average_rows(weights, reference_expression, cpu) / totals
    expression = reference_expression[held_out]
    comparison = _build_comparison(expression, build_pools(expression, cpu), profiles, cpu)
    scores = _average_largest(comparison.sample_pools(cpu).log_fold_changes)
    return float(np.quantile(scores, _NULL_QUANTILE))


def _compute_pool_novelty(
    comparison: _PoolComparison, null_score: float, cpu: CpuBackend
) -> np.ndarray:
    """Return each pool's score divided by its threshold."""
    candidates = comparison.sample_pools(cpu)
    # Two pools are of different types if their distance is of the order of that between profiles.
    min_squared_distance = comparison.profiles.var(axis=0).sum()
    mean_profile = comparison.profiles.mean(axis=0)
    min_score = _NULL_SCORE_RATIO * null_score + 1e-6
    foreign_gene_count = int(np.ceil(_FOREIGN_GENE_FRACTION * comparison.profiles.shape[1]))

    def score_pools(pools: _PoolExpression) -> tuple[np.ndarray, np.ndarray]:
        """Return the scores without the batch effect, and which candidates are controls."""
        is_control = _select_controls(pools, candidates, min_squared_distance)
        residuals = _remove_batch_effect(
            pools.log_fold_changes, candidates.log_fold_changes, is_control
        )
        return _average_largest(residuals), is_control

    candidate_scores = _average_largest(candidates.log_fold_changes)
    candidate_residual_scores = score_pools(candidates)[0]

    def score_chunk(pool_indices: np.ndarray, chunk_cpu: CpuBackend) -> np.ndarray:
        pools = comparison.compare_pools(pool_indices, chunk_cpu)
        scores, is_control = score_pools(pools)
        control_scores = _compute_control_medians(candidate_scores, is_control)
        control_thresholds = np.maximum(
            _MAX_SCORE_RATIO * _compute_control_medians(candidate_residual_scores, is_control),
            _STRONG_BATCH_SLOPE * (control_scores - _WEAK_BATCH_SCORE),
        )
        distances = pools.compute_marker_distances(mean_profile, mean_profile)
        control_distances = pools.compute_marker_distances(
            _average_controls(candidates.observed, is_control),
            _average_controls(candidates.expected, is_control),
        )
        foreign_scores = _average_largest(pools.log_fold_changes, foreign_gene_count)

        # Each condition is a ratio that holds above 1, so the minimum is AND and the maximum OR.
        exceeds_controls = np.where(
            is_control.any(axis=1), scores / (control_thresholds + 1e-6), np.inf
        )
        exceeds_null = _average_largest(pools.log_fold_changes) / min_score
        # A pool without controls has an infinite control score.
        lacks_markers = np.where(
            control_scores > _STRONG_BATCH_SCORE, distances / _MAX_KNOWN_MARKER_DISTANCE, np.inf
        )
        differs_entirely = np.minimum(distances, control_distances) / _MIN_UNRELATED_MARKER_DISTANCE
        matches_foreign_tissue = np.minimum(
            foreign_scores / _FOREIGN_LOG_FOLD_CHANGE,
            control_distances / _MIN_FOREIGN_MARKER_DISTANCE,
        )
        evidence = np.max([exceeds_controls, differs_entirely, matches_foreign_tissue], axis=0)
        return np.min([evidence, exceeds_null, lacks_markers], axis=0)

    return np.concatenate(cpu.map_jobs(score_chunk, _list_chunks(len(comparison.pools.centers))))


def detect_novel_cells(
    expression: SharedExpression,
    query: ReferenceNeighborhoods,
    landmark_neighbors: np.ndarray,
    reference_points: np.ndarray,
    cpu: CpuBackend,
) -> Novelty:
    """Find the query cells whose expression the reference does not explain.

    The indices in `query` and `landmark_neighbors` refer to the rows of `reference_points`.
    """
    # Copies of a cell would form a pool that averages no noise.
    cells, inverse_indices = find_duplicates(query.points)
    query_expression = (
        expression.query[cells] if len(cells) < len(query.points) else expression.query
    )
    with limit_blas_threads():
        pools = build_pools(query_expression, cpu)
        centers = ReferenceNeighborhoods._make(array[cells[pools.centers]] for array in query)
        profile_weights = _select_profile_cells(landmark_neighbors, centers, reference_points)
        profile_cells = np.unique(profile_weights.indices)
        profile_weights = profile_weights[:, profile_cells]
        reference_expression = expression.read_reference(profile_cells)
        profiles = average_rows(profile_weights, reference_expression, cpu)
        novelty = _compute_pool_novelty(
            _build_comparison(query_expression, pools, profiles, cpu),
            _estimate_null_score(reference_expression, profile_weights, cpu),
            cpu,
        )
    is_novel = (pools.average_over_cells(novelty) > 1)[inverse_indices]
    selection = build_averaging_matrix(cells[:, None], len(query.points)) * (
        len(cells) >= MIN_POOLED_CELLS
    )
    return Novelty(is_novel, (pools.transitions @ selection)[inverse_indices])
