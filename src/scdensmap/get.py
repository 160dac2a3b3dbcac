"""Stored results as tidy data frames."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

import pandas as pd
from anndata import AnnData

from ._io.accessors import NameOrAccessor, accept_accessors
from ._io.labels import convert_to_list, read_choices
from ._io.results.pilots import (
    DEFAULT_CELL_COUNTS,
    DEFAULT_SAMPLE_COUNTS,
    build_power_table,
    check_planned_ratio,
    get_pilot_error,
)
from ._io.results.variability import build_sample_table, drop_unused_columns, read_variability
from ._io.validation import check_choice, check_integer, check_number
from ._variability.estimators.units import MEASURES

__all__ = [
    "variability_df",
    "variability_genes_df",
    "variability_power_df",
    "variability_samples_df",
]


def variability_df(
    adata: AnnData,
    *,
    measure: Literal["local_radius", "dispersion"] | None = None,
    key: NameOrAccessor = "variability",
) -> pd.DataFrame:
    """Return the result of `tl.variability`, a row for each measure and comparison.

    Parameters
    ----------
    adata
        Cells on which `tl.variability` has been run.
    measure
        Return only this measure's rows.
    key
        The `key_added` that the result was stored under.

    Returns
    -------
    A frame with these columns:

    ``group``, ``condition``, ``reference``, ``measure``
        What was compared with what. ``condition`` is there only with `condition_key`, and
        ``reference`` is then a condition too. A trend has no reference.
    ``gene_set``
        With `gene_sets`, the set's name, or ``"all genes"``.
    ``trend_start``, ``trend_end``
        For a trend, the observed range: the mean of `trend_key` in the lowest and the highest bin.
    ``range_ratio``, ``range_ratio_ci_low``, ``range_ratio_ci_high``
        For a trend, the spread at ``trend_end`` over that at ``trend_start`` on a fitted straight
        line, with its 95% interval. It does not depend on the unit of `trend_key`.
    ``ratio``, ``ci_low``, ``ci_high``
        The ratio of lengths, with its 95% interval: 1.25 is 25% wider than the reference. From
        counts, the interval also covers the estimates with mislabeled cells, damaged cells and
        ambient RNA balanced. For a trend, it is the same line's factor for an increase of 1 in
        `trend_key`. That is near 1 for ages in days, and can overflow for molar doses.
    ``pval``, ``pval_adj``
        Two-sided, and adjusted by Benjamini-Hochberg over the rows of one measure. From counts,
        ``pval`` is the largest among those estimates, or 1 if they differ in direction.
    ``pval_overall``
        With three or more groups or conditions, the test of whether any of them differ: Simes'
        combination of their ``pval``. It is the same in all the rows that it covers, and is not
        adjusted. For a trend, it tests a constant spread against any change, including a peak.
    ``peak_position``, ``peak_spread``, ``peak_ratio``, each also with ``_ci_low`` and ``_ci_high``
        For a trend, the value of `trend_key` at the maximum of the fitted curve, the spread there,
        and that spread over the curve's median, with 95% intervals. Every curve has a maximum, so
        read them only if ``pval_overall`` is significant.
    ``limiting_factor``
        From counts, the confounder whose balancing moves the ratio most: ``"mislabeled cells"``,
        ``"damaged cells"``, ``"ambient RNA"``, ``"technical noise"``, or ``"resolution"`` for
        sub-states that only one group has enough cells to show. It is ``"none"`` if each shift is
        small against the standard error.
    ``unit``
        The replicates: ``"samples"``, or ``"cells"`` if the test applies to these cells only.
    ``spread``, ``spread_reference``
        The spreads of the tested and reference groups, whose quotient is ``ratio``. From counts, a
        spread is the standard deviation of a well-expressed gene's natural log: 0.4 means that the
        gene varies by about 40%. It is measured on the genes that a pair shares, so it depends on
        the other group. Against the rest, both are means over the tested group's pairs.
    ``mean``, ``mean_reference``
        With `gene_sets` and without a trend, the mean count per 10,000 of a gene of the set, over
        those of its genes that were measured.
    ``noise_share``, ``noise_share_reference``
        The fraction of the observed variance that was technical noise, and was removed.
    ``n_cells``, ``n_used``, ``n_samples``, and the same with ``_reference``
        The number of all cells, and the numbers of cells and samples that were measured.
    ``depth``, ``depth_reference``, ``depth_correction``
        The median number of counts in a cell, and how its effect on the ratio was controlled.
    ``mislabeled_fraction``, ``damage_fraction``, ``ambient_fraction``, also with ``_reference``
        From counts, the level of each confounder: the fraction of cells that fit another group
        better, the fraction of counts in mitochondrial genes, MALAT1 and NEAT1, and the estimated
        fraction of counts from ambient RNA. The last is NaN if the object has no other cell types
        to estimate it from.
    ``n_effective_genes``
        From counts, the number of equally weighted genes that would be as precise. It is far below
        the number in ``space``, because the well-expressed genes have most of the weight.
    ``top_genes``
        Whether the compared groups were measured on ``"shared"`` genes, or each on its ``"own"``.
    ``space``
        What was measured: the counts, with the number of genes, or a representation with its noise.
    ``responder_fraction``, ``responder_ci_low``, ``responder_ci_high``, ``responder_genes``
        From counts, the fraction of the tested cells that express the genes that the condition
        induces, with its 95% interval and up to 5 genes that gain most. It is NaN if no gene is
        induced or the interval includes 0. The columns are there if `reference` names a condition
        or a group, and for two conditions or all pairs of them.
    ``rare_state_fraction``, ``rare_state_fraction_reference``
        From counts and without a trend, the fraction of cells in rare states with strong markers,
        which the ratio can miss. It is NaN if none is found beyond chance, and for the rest.
    ``note``
        Why a row has no ratio, which samples and cells it excludes, and the markers of each
        rare state.
    """
    entry = read_variability(adata, key)
    table = drop_unused_columns(entry, entry["ratios"])
    if measure is None:
        return table
    is_selected = table["measure"] == check_choice("measure", measure, MEASURES)
    return table[is_selected].reset_index(drop=True)


def variability_genes_df(
    adata: AnnData, group: object = None, *, key: NameOrAccessor = "variability"
) -> pd.DataFrame:
    """Return the genes of `tl.variability` with ``genes=True``, ranked within each comparison.

    Parameters
    ----------
    adata
        Cells on which `tl.variability` has been run.
    group
        Return only the rows of this group, or of this list of groups.
    key
        The `key_added` that the result was stored under.

    Returns
    -------
    A row for each comparison and each gene that the tested or the reference group expresses well
    enough, with:

    ``trend_start``, ``trend_end``
        For a trend, the range of the tested third of its bins. The reference is the other thirds.
    ``score``
        The test of ``ratio`` against 1 as a signed z score, by which the rows are sorted. It is
        positive where the gene varies more than its means predict and 0 where there is no test, so
        it can be passed to a preranked enrichment analysis.
    ``ratio``, ``ci_low``, ``ci_high``
        The gene's spread over that in the reference, relative to the ratio that its two means
        predict, with its 95% interval. The prediction is fitted to all genes of the comparison, so
        a change that all genes have in common also gives 1. `variability_df` reports that change.
        There is no ratio if either group has no spread above noise after this adjustment.
    ``ratio_unadjusted``
        ``spread`` over ``spread_reference``, or NaN if either is 0. In real cells it is usually
        below 1 where the mean rises.
    ``pval``, ``pval_adj``
        Two-sided, and adjusted by Benjamini-Hochberg within the comparison.
    ``share``
        The fraction of the difference in dispersion that is due to this gene, not adjusted for its
        means. The fractions sum to 1, and a negative one opposes the difference. They follow the
        estimator's gene weights, which are negative for rare genes, since those measure the
        technical noise. With ``shared_genes=False``, a gene also contributes by having different
        weights in the two groups. Interpret this column only if the dispersion clearly differs.
        With `use_rep`, it is NaN.
    ``spread``, ``mean``, and the same with ``_reference``
        The gene's spread in each group, without counting noise and technical noise, and its mean
        count per 10,000.
    ``expressed_in``
        ``"both"``, or else ``"tested"`` or ``"reference"`` for a gene that the other group hardly
        expresses. Such a gene has no test.

    With ``use_rep="X"`` and no counts, as in cytometry, ``gene`` is a marker. Its ``spread`` is
    Gini's mean difference, noise included, scaled to equal the standard deviation of normal data.
    It and ``mean`` are in the units of `X`. ``ratio`` is the plain quotient of the spreads, and
    ``share`` splits the difference in their summed squares.
    There is no ``ratio_unadjusted`` or ``expressed_in``, and a constant marker has no test.
    """
    entry = read_variability(adata, key, for_genes=True)
    if "genes" not in entry:
        raise ValueError(
            "No gene could be tested: too few cells, samples or detected genes."
            if entry["params"]["genes"]
            else "There is no gene table. Run `dm.tl.variability` with `genes=True`."
        )
    table = drop_unused_columns(entry, entry["genes"])
    selected_groups = read_choices("group", group, entry["ratios"]["group"].unique())
    return table[table["group"].isin(selected_groups)].reset_index(drop=True)


def variability_samples_df(adata: AnnData, *, key: NameOrAccessor = "variability") -> pd.DataFrame:
    """Return every sample's own spread from `tl.variability`, to plot or to fit other models to.

    Parameters
    ----------
    adata
        Cells on which `tl.variability` has been run.
    key
        The `key_added` that the result was stored under.

    Returns
    -------
    A row for each group, condition, sample and measure, including those of the reference. Along a
    trend, a sample has a row for each bin of its cells. The columns are:

    ``group``, ``condition``, ``gene_set``, ``sample``, ``measure``
        What was measured. Without `sample_key`, ``sample`` is empty.
    ``trend``, and each covariate under its own name
        The mean of `trend_key`, and the values of `covariates`.
    ``value``, ``standard_error``
        The spread, and its standard error due to the sampling of cells. From counts, each pair of
        groups or conditions is measured on its shared genes, so a sample's variance is averaged
        over the pairs that its group and condition are in. No confounder is balanced. Ratios of
        these values can therefore differ from those of `get.variability_df`.
    ``variance``, ``variance_standard_error``
        The same for the square of the spread. From counts, it is estimated without bias and can be
        negative, where ``value`` is 0. Model this one if some samples have few cells.
    ``n_cells``, ``depth``
        The number of cells that were measured, and their median number of counts.
    """
    entry = read_variability(adata, key)
    if "units" not in entry:
        raise ValueError(
            "This result has no values by sample. Run `dm.tl.variability` again."
            if entry["scdensmap_format"] == 1
            else "No sample could be measured. The notes of `dm.get.variability_df` say why."
        )
    return build_sample_table(entry)


def variability_power_df(
    adata: AnnData,
    group: object = None,
    *,
    ratio: float = 1.1,
    n_samples: int | Sequence[int] = DEFAULT_SAMPLE_COUNTS,
    n_cells: int | Sequence[int] = DEFAULT_CELL_COUNTS,
    paired: bool | None = None,
    alpha: float = 0.05,
    measure: Literal["local_radius", "dispersion"] = "dispersion",
    key: NameOrAccessor = "variability",
) -> pd.DataFrame:
    """Return the power of a next experiment, with the result of `tl.variability` as its pilot.

    Power is the probability that a comparison has a ``pval`` below `alpha`, in the right direction,
    if its true ratio is `ratio`. The experiment is assumed to have the pilot's depth, variances,
    covariates and confounders.

    Parameters
    ----------
    adata
        Cells on which `tl.variability` has been run with `sample_key`, and without `trend_key`.
    group
        Return only the rows of this group, or of this list of groups.
    ratio
        The true ratio of spreads to detect: 1.1 is 10% more spread, and 0.9 is 10% less.
    n_samples
        The numbers of samples in each arm. In a paired design, both arms have the same samples.
    n_cells
        The numbers of cells, at least 20, that a sample has in each compared group and condition.
    paired
        Whether the next experiment is paired. By default it is if most of the pilot's samples are.
        A paired pilot can also plan an unpaired experiment.
    alpha
        The two-sided significance level. To allow for many comparisons, divide it by their number.
    measure
        The measure that will be tested.
    key
        The `key_added` that the result was stored under.

    Returns
    -------
    A row for each comparison that has a ratio, each of `n_samples` and each of `n_cells`, with:

    ``group``, ``condition``, ``reference``, ``gene_set``, ``measure``
        The comparison, as in `variability_df`.
    ``paired``, ``n_samples``, ``n_cells``
        The design of the next experiment.
    ``power``, ``power_ci_low``, ``power_ci_high``
        The power from 0 to 1, with a 95% interval for the pilot's uncertainty about the variance
        between samples. With few samples, that interval is wide. It also covers the case that a
        confounder was overestimated.
    ``sd_between``, ``sd_within``
        The standard deviation of the log ratio from one sample in each arm: the part due to
        differences between samples, and the part due to having only `n_cells` cells.
    ``allowance``
        The part of the log of `ratio` that the pilot's confounders hide from the test.
        If it is as large as that log, no number of samples gives power.

    Examples
    --------
    >>> import numpy as np
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> adata.obs["donor"] = np.arange(adata.n_obs) % 3
    >>> dm.tl.variability(adata, "bulk_labels", reference="Dendritic", sample_key="donor")
    >>> table = dm.get.variability_power_df(adata, "CD19+ B", n_samples=[4, 8], n_cells=200)
    >>> table[["paired", "n_samples", "n_cells"]]
       paired  n_samples  n_cells
    0    True          4      200
    1    True          8      200
    """
    ratio = check_planned_ratio(ratio)
    alpha = check_number("alpha", alpha, 0, 0.5, exclude_minimum=True)
    sample_counts = _check_counts("n_samples", n_samples, 2)
    cell_counts = _check_counts("n_cells", n_cells, 20)
    if paired not in (None, True, False):
        raise ValueError(f"`paired` must be True, False or None, not {paired!r}.")
    check_choice("measure", measure, MEASURES)
    entry = read_variability(adata, key)
    rows = entry["ratios"]
    selected_groups = read_choices("group", group, rows["group"].unique())
    rows = rows[(rows["measure"] == measure) & rows["group"].isin(selected_groups)]
    if message := get_pilot_error(entry, rows):
        raise ValueError(message)
    table = build_power_table(
        entry, rows, ratio, sample_counts, cell_counts, paired=paired, alpha=alpha
    )
    return drop_unused_columns(entry, table).reset_index(drop=True)


def _check_counts(name: str, counts: object, minimum: int) -> list[int]:
    """Return an integer or a non-empty sequence of them as a list."""
    return [check_integer(name, count, minimum) for count in convert_to_list(counts) or [counts]]


accept_accessors(globals())
