"""The gene table of each comparison in a family."""

from __future__ import annotations

import numpy as np
import pandas as pd

from ...._lazy import import_lazily
from ...design import Family
from ...estimators.counts.moments import convert_to_log_variance
from ...estimators.units import REPORTED_DEPTH
from ...status import ConfoundingError
from ..arms import MeasuredArm
from ..inference import Estimate, adjust_p_values
from .contributions import compute_contributions
from .inference import compute_gene_tests
from .pooling import average_other_rows, has_gene_moments, pool_family_genes, raise_rare_gene_tilts

stats = import_lazily("scipy.stats")

# A gene is absent from an arm if it is not measurable there and its mean is lower by this factor.
_ABSENCE_FOLD_CHANGE = 4


def _convert_to_spread(squared_cvs: np.ndarray) -> np.ndarray:
    return np.sqrt(np.maximum(convert_to_log_variance(squared_cvs)[0], 0))


def _build_test_columns(means: np.ndarray, differences: Estimate) -> dict[str, np.ndarray]:
    """Return the test columns from the mean and the difference of two CV²."""

    def convert_to_ratio(difference: np.ndarray) -> np.ndarray:
        tested, reference = _convert_to_spread(means + np.outer([0.5, -0.5], difference))
        with np.errstate(divide="ignore", invalid="ignore"):
            return np.where(means > 0, tested / reference, np.nan)

    p_values = differences.compute_p_value()
    ci_low, ci_high = differences.compute_interval()
    absolute_z_scores = stats.norm.isf(np.maximum(p_values, np.finfo(float).tiny) / 2)
    has_ratio = abs(differences.value) < 2 * means
    return {
        "score": np.nan_to_num(np.sign(differences.value) * absolute_z_scores),
        "ratio": np.where(has_ratio, convert_to_ratio(differences.value), np.nan),
        "ci_low": convert_to_ratio(ci_low),
        "ci_high": convert_to_ratio(ci_high),
        "pval": p_values,
        "pval_adj": adjust_p_values(p_values),
    }


def build_gene_tables(
    family: Family,
    family_arms: list[MeasuredArm],
    gene_names: np.ndarray,
    *,
    is_from_counts: bool,
    has_shared_genes: bool,
) -> list[pd.DataFrame]:
    """Return a table of the expressed genes for each tested arm, sorted by descending score."""
    arms = [arm for arm in family_arms if has_gene_moments(arm)]
    n_tested = len(set(arms).intersection(family_arms[: family.n_tested]))
    if len(arms) < 2 or not n_tested:
        return []
    pooled_arms = pool_family_genes(arms)
    genes = np.unique(np.concatenate([pooled.expression.genes for pooled in pooled_arms]))
    try:
        tests = compute_gene_tests(arms, raise_rare_gene_tilts(arms, pooled_arms), n_tested, genes)
    except ConfoundingError:  # The ratio table reports the confounding.
        return []
    contributions = np.full((n_tested, len(genes)), np.nan)
    if is_from_counts:
        contributions = compute_contributions(
            pooled_arms, n_tested, genes, has_shared_genes=has_shared_genes
        )
    top_genes = np.concatenate([pooled.expression.profile.genes for pooled in pooled_arms])
    is_top_gene = np.isin(genes, top_genes)
    all_means = np.array([pooled.expression.means[genes] for pooled in pooled_arms], float)
    all_reference_means = np.maximum(average_other_rows(all_means), 0)

    tables = []
    for index, arm in enumerate(arms[:n_tested]):
        means, reference_means = all_means[index], all_reference_means[index]
        spreads = _convert_to_spread(tests.squared_cvs[index])
        reference_spreads = _convert_to_spread(tests.reference_squared_cvs[index])
        is_tested_only = np.isfinite(spreads) & np.isnan(reference_spreads)
        is_tested_only &= means > _ABSENCE_FOLD_CHANGE * reference_means
        is_reference_only = np.isnan(spreads) & np.isfinite(reference_spreads)
        is_reference_only &= reference_means > _ABSENCE_FOLD_CHANGE * means
        expressed_in = np.select(
            [is_tested_only, is_reference_only], ["tested", "reference"], "both"
        )
        has_spreads = (spreads > 0) & (reference_spreads > 0)
        differences = tests.adjusted_differences.get_slice(index)
        table = pd.DataFrame(
            {
                "group": arm.design_arm.group,
                "condition": arm.design_arm.condition,
                "reference": family.reference,
                "gene": gene_names[genes],
                **_build_test_columns(tests.adjusted_means[index], differences),
                "ratio_unadjusted": spreads / np.where(has_spreads, reference_spreads, np.nan),
                "share": contributions[index],
                "spread": spreads,
                "spread_reference": reference_spreads,
                "mean": REPORTED_DEPTH * means,
                "mean_reference": REPORTED_DEPTH * reference_means,
                "expressed_in": expressed_in,
            }
        )
        is_reported = table["pval"].notna() | (expressed_in != "both") | is_top_gene
        if is_reported.any():
            tables.append(table[is_reported].sort_values("score", ascending=False, kind="stable"))
    return tables
