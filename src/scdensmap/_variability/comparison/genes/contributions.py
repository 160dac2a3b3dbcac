"""Each gene's fraction of the difference in dispersion, under the estimator's gene weights."""

from __future__ import annotations

import numpy as np

from ...estimators.counts.regression import GeneStatistics, compute_pair_weights
from .pooling import PooledGenes, scatter_columns


def _stack_top_genes(pooled: PooledGenes, genes: np.ndarray) -> np.ndarray:
    """Return the scales, the CV² and the fields of `GeneStatistics` as rows."""
    profile, indices = pooled.expression.profile, pooled.expression.profile_indices
    scales = pooled.scales[indices]
    statistics = GeneStatistics.from_profile(
        profile, scales * pooled.inverse_counts[indices], pooled.n_cells
    )
    rows = np.array([scales, pooled.squared_cvs[indices], *statistics])
    return scatter_columns(rows, profile.genes, genes)


def _normalize_rows(rows: np.ndarray) -> np.ndarray:
    totals = rows.sum(axis=-1, keepdims=True)
    return rows / np.where(totals != 0, totals, np.nan)


def compute_contributions(
    pooled_arms: list[PooledGenes], n_tested: int, genes: np.ndarray, *, has_shared_genes: bool
) -> np.ndarray:
    """Return the fractions of `genes` for each of the first `n_tested` arms against the others."""
    top_genes = np.unique(np.concatenate([arm.expression.profile.genes for arm in pooled_arms]))
    fields = np.stack([_stack_top_genes(arm, top_genes) for arm in pooled_arms], axis=1)
    contributions = np.zeros((n_tested, len(top_genes)))
    if not has_shared_genes:
        statistics = GeneStatistics._make(fields[2:])
        own_weights = compute_pair_weights(statistics, statistics).intercepts
    for index in range(n_tested):
        others = np.delete(np.arange(len(pooled_arms)), index)
        if has_shared_genes:
            columns = np.flatnonzero(fields[0, index])
            tested, reference = fields[:, [index]][..., columns], fields[..., columns][:, others]
            tested_weights = reference_weights = compute_pair_weights(
                GeneStatistics._make(tested[2:]), GeneStatistics._make(reference[2:])
            ).intercepts
        else:
            columns = np.arange(len(top_genes))
            tested, reference = fields[:, [index]], fields[:, others]
            tested_weights, reference_weights = own_weights[[index]], own_weights[others]
        tested_weights = _normalize_rows(tested_weights * tested[0])
        reference_weights = _normalize_rows(reference_weights * reference[0])
        tested_terms = tested_weights * tested[1]
        reference_terms = reference_weights * reference[1]
        # A gene of average CV² contributes nothing by having different weights in the two arms.
        mean_levels = (tested_terms + reference_terms).sum(axis=1, keepdims=True) / 2
        pair_contributions = tested_terms - reference_terms
        pair_contributions -= mean_levels * (tested_weights - reference_weights)
        contributions[index, columns] = np.nansum(pair_contributions, axis=0)
    return _normalize_rows(scatter_columns(contributions, top_genes, genes))
