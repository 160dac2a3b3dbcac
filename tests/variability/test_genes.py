"""Per-gene tests of spread: calibration, power, and independence of the change in mean."""

from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import scdensmap as dm
from scdensmap._variability.estimators.counts.genes import add_gene_moments
from tests.simulators.counts import load_pbmc, simulate_counts, stack_matrices, thin_counts
from tests.simulators.designs import CellSource, simulate_two_groups
from tests.simulators.noise_designs import (
    simulate_mean_dependent_cv,
    simulate_two_groups_with_duplicates,
)
from tests.simulators.trends import order_real_cells


@pytest.fixture(scope="module")
def cell_source():
    return CellSource(load_pbmc(), n_genes=400)


def compute_gene_table(adata, **options):
    dm.tl.variability(adata, "group", genes=True, **options)
    return dm.get.variability_genes_df(adata)


def simulate_groups(cell_source, spreads, shifts=(0, 0), n_cells=900):
    """Return a group for each of `spreads`, with the log means of one population plus `shifts`."""
    rng = np.random.default_rng(0)
    matrices = [
        simulate_counts(cell_source.populations[1], n_cells, spread, rng, shift)
        for spread, shift in zip(spreads, shifts, strict=True)
    ]
    return stack_matrices(matrices, group=range(len(matrices)))


@pytest.mark.parametrize("spread", [0, 0.4])
@pytest.mark.parametrize(("n_donors", "n_cells"), [(0, 800), (4, 200)])
@pytest.mark.slow
def test_gene_pvalues_have_nominal_false_positive_rate(cell_source, spread, n_donors, n_cells):
    tables = []
    for seed in range(8):
        adata, options = simulate_two_groups(
            cell_source,
            np.random.default_rng(seed),
            spreads=(spread, spread),
            n_cells=n_cells,
            n_donors=n_donors,
            depths=(1, 0.5),
        )
        tables.append(compute_gene_table(adata, **options).dropna(subset="pval"))
    genes = pd.concat(tables)
    assert len(genes) > 2000
    assert 0.01 < (genes["pval"] < 0.05).mean() < 0.07
    assert (genes["pval_adj"] < 0.05).sum() <= 2


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_gene_ranking_depends_on_spread_and_not_on_mean(cell_source, sample_key):
    rng = np.random.default_rng(0)
    population = cell_source.populations[1]
    top_genes = np.argsort(-population.profile)[10:40]
    variable_genes, upregulated_genes, silenced_genes = top_genes.reshape(10, 3).T
    spreads = np.full(400, 0.4)
    spreads[variable_genes] = 0.8
    shifts = np.zeros(400)
    shifts[upregulated_genes] = np.log(3)
    shifts[silenced_genes] = -9
    matrices = [
        simulate_counts(population, 900, 0.4, rng),
        simulate_counts(population, 900, spreads, rng, shifts),
    ]
    adata = stack_matrices(matrices, group=[0, 1])
    adata.obs["donor"] = np.arange(1800) % 6
    genes = compute_gene_table(adata, reference=0, sample_key=sample_key)
    genes = genes.set_index(genes["gene"].astype(int))
    assert set(genes.index[:10]) == set(genes.nlargest(10, "share").index) == set(variable_genes)
    np.testing.assert_allclose(genes.loc[variable_genes, "ratio"].mean(), 2, rtol=0.1)
    np.testing.assert_allclose(genes.loc[upregulated_genes, "ratio"].mean(), 1, atol=0.05)
    np.testing.assert_allclose(genes["share"].sum(), 1)
    assert set(genes.index[genes["expressed_in"] != "both"]) == set(silenced_genes)
    assert set(genes.loc[silenced_genes, "expressed_in"]) == {"reference"}
    assert np.isfinite(genes["score"]).all()


def test_gene_reference_excludes_groups_without_expression(cell_source):
    rng = np.random.default_rng(0)
    population = cell_source.populations[1]
    gene = np.argsort(-population.profile)[10]
    shifts = [0, 0, np.where(np.arange(400) == gene, -12, 0)]
    matrices = [simulate_counts(population, 900, 0.4, rng, shift) for shift in shifts]
    adata = stack_matrices(matrices, group=range(3))
    adata.obs["donor"] = np.arange(2700) % 5
    for sample_key in None, "donor":
        rows = compute_gene_table(adata, sample_key=sample_key).query(f"gene == '{gene}'")
        np.testing.assert_allclose(rows["ratio"], [1, 1, np.nan], atol=0.15)
        np.testing.assert_allclose(rows["spread_reference"], 0.4, atol=0.05)


@pytest.mark.parametrize(
    "simulate_case",
    [simulate_two_groups_with_duplicates, partial(simulate_mean_dependent_cv, slope=0.3)],
)
def test_gene_pvalues_are_calibrated_under_technical_noise(cell_source, simulate_case):
    cases = [simulate_case(cell_source, np.random.default_rng(seed)) for seed in range(5)]
    genes = pd.concat([compute_gene_table(adata, **options) for adata, options in cases])
    assert 0.02 < (genes["pval"].dropna() < 0.05).mean() < 0.08
    assert abs(genes["score"].mean()) < 0.15


def test_gene_pvalues_are_calibrated_in_random_halves_of_real_cells():
    adata = load_pbmc()[:1200].copy()
    adata.obs["group"] = adata.obs["cell_type"]
    adata.obs["half"] = np.random.default_rng(0).integers(2, size=adata.n_obs)
    genes = compute_gene_table(adata, condition_key="half", reference=0).dropna(subset="pval")
    assert (genes["pval"] < 0.05).mean() < 0.08


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_score_is_independent_of_mean_when_spread_follows_mean(cell_source, sample_key):
    shifts = np.random.default_rng(1).normal(0, 0.7, 400)
    adata = simulate_groups(cell_source, [0.4, 0.4 * np.exp(-0.3 * shifts)], [0, shifts])
    adata.obs["donor"] = np.arange(adata.n_obs) % 6
    genes = compute_gene_table(adata, reference=0, sample_key=sample_key).dropna()
    changes = np.log(genes["mean"] / genes["mean_reference"])
    assert stats.spearmanr(genes["ratio_unadjusted"], changes).statistic < -0.5
    assert abs(stats.spearmanr(genes["score"], changes).statistic) < 0.15
    assert (genes["pval_adj"] < 0.05).sum() <= 1


def test_common_change_in_spread_appears_only_in_unadjusted_ratio(cell_source):
    genes = compute_gene_table(simulate_groups(cell_source, [0.4, 0.6]), reference=0)
    top_genes = genes.nlargest(100, "mean")
    medians = top_genes[["ratio", "ratio_unadjusted", "spread", "spread_reference"]].median()
    np.testing.assert_allclose(medians, [1, 1.5, 0.6, 0.4], rtol=0.05)
    assert ((top_genes["ci_low"] < 1) & (top_genes["ci_high"] > 1)).mean() > 0.9
    assert ((top_genes["ci_low"] > 1) == (top_genes["score"] > stats.norm.isf(0.025))).all()


@pytest.mark.parametrize("shared_genes", [True, False])
def test_share_sums_to_one_in_each_comparison_with_rest(cell_source, shared_genes):
    gene = np.argsort(-cell_source.populations[1].profile)[10]
    spreads = [0.4, 0.4, np.where(np.arange(400) == gene, 1.5, 0.4)]
    adata = simulate_groups(cell_source, spreads, [0, 0, 0])
    genes = compute_gene_table(adata, shared_genes=shared_genes)
    np.testing.assert_allclose(genes.groupby("group")["share"].sum(), 1)
    assert genes.query("group == '2'").set_index("gene")["share"].idxmax() == str(gene)


def test_genes_outside_top_thousand_are_tested():
    rng = np.random.default_rng(0)
    population = CellSource(load_pbmc(), n_genes=1500).populations[1]
    population = population._replace(depths=10 * population.depths)
    matrices = [simulate_counts(population, 200, 0.4, rng) for _ in range(2)]
    genes = compute_gene_table(stack_matrices(matrices, group=[0, 1]), reference=0)
    assert genes["pval"].notna().sum() > 1400


def test_gene_table_of_pair_is_independent_of_other_groups_and_thread_count(cell_source):
    adata = simulate_groups(cell_source, [0.4, 0.5], n_cells=300)
    expected = compute_gene_table(adata, reference=0, n_jobs=1)
    shallow_counts = thin_counts(adata.X, 0.2, np.random.default_rng(0))
    three_groups = stack_matrices([adata.X[:300], adata.X[300:], shallow_counts], group=range(3))
    genes = compute_gene_table(three_groups, reference=0, n_jobs=3).query("group == '1'")
    pd.testing.assert_frame_equal(genes, expected, check_exact=True)


@pytest.mark.parametrize(("use_batches", "expected"), [(False, 0.39), (True, 0.3)])
def test_batch_shifts_are_removed_from_gene_spreads(
    cell_source, monkeypatch, use_batches, expected
):
    batches = np.arange(1800) % 2
    batch_shifts = np.random.default_rng(1).choice([-0.5, 0.5], 400) * batches[:900, None]
    adata = simulate_groups(cell_source, [0.3, 0.3], [0, batch_shifts])

    def add_batched_moments(results, families, inputs, cpu):
        inputs = replace(inputs, batch_codes=batches if use_batches else None)
        return add_gene_moments(results, families, inputs, cpu)

    monkeypatch.setattr("scdensmap._variability.pipeline.add_gene_moments", add_batched_moments)
    genes = compute_gene_table(adata, reference=0).nlargest(100, "mean")
    np.testing.assert_allclose(genes["spread"].median(), expected, atol=0.02)


def test_use_rep_changes_only_share(cell_source):
    adata = simulate_groups(cell_source, [0.4, 0.5], n_cells=300)
    adata.obsm["X_pca"] = np.random.default_rng(0).random((adata.n_obs, 3))
    expected = compute_gene_table(adata).dropna(subset="pval")
    genes = compute_gene_table(adata, use_rep="X_pca").dropna(subset="pval")
    assert genes["share"].isna().all()
    columns = ["score", "ratio", "spread", "mean"]
    np.testing.assert_array_equal(genes[columns], expected[columns])


def test_plot_labels_each_gene_with_its_means(cell_source):
    adata = simulate_groups(cell_source, [0.4, 0.4], [0, np.linspace(-1, 1, 400)], n_cells=300)
    genes = compute_gene_table(adata, reference=0).iloc[[-1, 0]]
    ax = dm.pl.variability_genes(adata, n_genes=1, show=False)
    ax.figure.canvas.draw()
    means = [label.get_text().split(" → ") for label in ax.child_axes[0].get_yticklabels()]
    np.testing.assert_allclose(np.array(means, float), genes[["mean_reference", "mean"]], rtol=0.05)


def test_shallow_third_group_causes_no_significant_genes_in_real_cells(cell_source):
    adata, _ = order_real_cells(cell_source, np.random.default_rng(0), min_depth=0.25)
    adata.obs["third"] = pd.qcut(adata.obs["time"], 3, labels=False)
    dm.tl.variability(adata, "third", genes=True)
    assert (dm.get.variability_genes_df(adata)["pval_adj"] < 0.05).sum() <= 2
