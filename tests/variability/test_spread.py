"""Estimates of biological spread from counts: accuracy, and invariance to technical factors."""

import math
from functools import partial

import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_array, hstack, vstack

from tests.helpers import run_variability
from tests.simulators.artifacts import duplicate_molecules
from tests.simulators.counts import load_pbmc, simulate_counts, stack_matrices, thin_counts
from tests.simulators.designs import (
    CellSource,
    run_calibration,
    simulate_gene_induction,
    simulate_nested_donors,
    simulate_rare_state,
    simulate_strong_programs,
    simulate_two_groups,
)


@pytest.fixture(scope="module")
def cell_source():
    return CellSource(load_pbmc(), n_genes=400)


def load_real_counts(cell_type):
    adata = load_pbmc()
    return adata.X[(adata.obs["cell_type"] == cell_type).to_numpy()]


def compare_matrices(matrices, measure=None, **options):
    """Return the result table of `tl.variability`, with one group per count matrix."""
    return run_variability(stack_matrices(matrices, group=range(len(matrices))), measure, **options)


def compute_squared_cv(values):
    return values.var(axis=0) / values.mean(axis=0) ** 2


@pytest.mark.parametrize("spread", [0.2, 0.4, 0.6])
def test_both_arms_report_true_spread_and_noise_fraction(cell_source, spread):
    rng = np.random.default_rng(0)
    counts = simulate_counts(cell_source.populations[0], 1500, spread, rng)
    table = compare_matrices([counts, thin_counts(counts, 0.5, rng)], reference=0)
    np.testing.assert_allclose(table[["spread", "spread_reference"]], spread, rtol=0.04)
    np.testing.assert_allclose(table["spread"] / table["spread_reference"], table["ratio"])

    proportions = counts.toarray() / counts.sum(axis=1)[:, None]
    means = proportions.mean(axis=0)
    inverse_counts = 1 / np.maximum(means * np.median(counts.sum(axis=1)), 1e-9)
    squared_cv = np.average(compute_squared_cv(proportions), weights=(inverse_counts + 0.5) ** -2)
    expected_noise_fraction = 1 - spread**2 / np.log1p(squared_cv)
    np.testing.assert_allclose(table["noise_share_reference"], expected_noise_fraction, atol=0.05)
    assert (table["noise_share"] > table["noise_share_reference"]).all()


@pytest.mark.parametrize("n_donors", [0, 4])
def test_pure_poisson_noise_has_no_ratio(cell_source, n_donors):
    for seed, tested_spread in enumerate([0, 0.4, 0, 0.4, 0]):
        rng = np.random.default_rng(seed)
        adata, options = simulate_two_groups(
            cell_source, rng, spreads=(0, tested_spread), n_cells=100, n_donors=n_donors
        )
        table = run_variability(adata, **options)
        assert table["ratio"].isna().all()
        assert table["note"].str.contains("0 has no variability .* counting noise").all()
        assert (table["noise_share_reference"] > 0.97).all()


@pytest.mark.parametrize(
    "options",
    [{"depths": (1, 0.5)}, {"permuted": True}, {"depths": (1, 0.5), "n_donors": 3, "n_cells": 30}],
    ids=str,
)
@pytest.mark.slow
def test_equal_spread_has_nominal_false_positive_rate(cell_source, options):
    simulate_case = partial(simulate_two_groups, **{"n_cells": 80} | options)
    calibration = run_calibration(simulate_case, 1, cell_source, n_repeats=200)
    np.testing.assert_allclose(calibration["ratio"], 1, atol=0.015)
    assert calibration["p_below_0.05"].between(0.02, 0.08).all()


@pytest.mark.parametrize("depth_factor", [1, 0.5])
def test_simulated_spread_difference_is_detected(cell_source, depth_factor):
    simulate_case = partial(
        simulate_two_groups, spreads=(0.4, 0.5), depths=(depth_factor, depth_factor)
    )
    calibration = run_calibration(simulate_case, 1.25, cell_source, n_repeats=20)
    np.testing.assert_allclose(calibration["ratio"], 1.25, atol=0.025)
    assert (calibration["p_below_0.05"] >= 0.9).all()


def test_dominant_gene_does_not_change_spread(cell_source):
    rng = np.random.default_rng(0)
    reference = cell_source.populations[0]
    profile = reference.profile.astype(float)
    profile[0] += 1
    matrices = [
        simulate_counts(reference, 2000, 0.4, rng),
        simulate_counts(reference._replace(profile=profile), 2000, 0.4, rng),
    ]
    np.testing.assert_allclose(compare_matrices(matrices)["ratio"], 1, atol=0.015)


def test_ratio_is_unbiased_in_small_subsamples_of_real_cells():
    rng = np.random.default_rng(0)
    counts = load_real_counts("NK")
    subsamples = [counts[rng.permutation(counts.shape[0])[:25]] for _ in range(150)]
    table = compare_matrices([counts, *subsamples], reference=0)
    np.testing.assert_allclose(table.groupby("measure")["ratio"].mean(), 1, atol=0.05)


@pytest.mark.parametrize(
    ("cell_type", "partner_type"), [("T", "Monocyte"), ("NK", "T"), ("Monocyte", "T")]
)
def test_ratio_of_real_cells_is_robust_to_depth_and_doublets(cell_type, partner_type):
    rng = np.random.default_rng(0)
    counts = load_real_counts(cell_type)
    n_doublets = math.ceil(counts.shape[0] / 100)
    doublets = counts[:n_doublets] + load_real_counts(partner_type)[:n_doublets]
    counts_with_doublets = vstack([doublets, counts[n_doublets:]])
    thinned_matrices = [thin_counts(counts, 0.5, rng) for _ in range(10)]
    table = compare_matrices([counts, counts_with_doublets, *thinned_matrices], reference=0)
    has_doublets = table["group"] == "1"
    mean_ratios = table.groupby(["measure", has_doublets])["ratio"].mean()
    np.testing.assert_allclose(mean_ratios, 1, atol=0.03)


@pytest.mark.parametrize(("n_states", "n_cells"), [(2, 40), (2, 600), (4, 600)])
@pytest.mark.parametrize("depth_factor", [1, 0.5])
def test_compact_substates_increase_dispersion_but_not_local_radius(
    cell_source, n_states, n_cells, depth_factor
):
    rng = np.random.default_rng(0)
    population = cell_source.populations[1]
    state_shifts = rng.normal(0, 0.7, (n_states, len(population.profile)))
    states = np.arange(n_cells) % n_states
    substate_counts = simulate_counts(population, n_cells, 0.3, rng, state_shifts[states])
    matrices = [
        simulate_counts(population, 600, 0.4, rng),
        thin_counts(substate_counts, depth_factor, rng),
    ]
    local_radius_ratio, dispersion_ratio = compare_matrices(matrices, reference=0)["ratio"]
    expected = 0.75 / np.sqrt(1 - (n_states - 1) / 10)
    np.testing.assert_allclose(local_radius_ratio, expected, rtol=0.12)
    assert dispersion_ratio > 1.2


def test_groups_with_one_nested_donor_have_no_pvalue(cell_source):
    rng = np.random.default_rng(0)
    adata, options = simulate_nested_donors(cell_source, rng, n_donors=(10, 1, 1), n_cells=25)
    table = run_variability(adata, "dispersion", **options)
    assert table["pval"].isna().all()
    assert table["note"][0] == "None of the other groups can be compared."
    assert table["note"][1].startswith("1 has fewer than 2 samples")


def test_result_is_independent_of_thread_count_order_and_other_groups(cell_source):
    rng = np.random.default_rng(0)
    adata, options = simulate_two_groups(cell_source, rng, n_cells=50, n_donors=3)
    serial = run_variability(adata, n_jobs=1, **options)
    parallel = run_variability(adata, n_jobs=3, **options)
    pd.testing.assert_frame_equal(parallel, serial, check_exact=True)

    shuffled = adata[rng.permutation(adata.n_obs), rng.permutation(adata.n_vars)].copy()
    pd.testing.assert_frame_equal(run_variability(shuffled, **options), serial)

    matrices = [adata.X[:150], adata.X[150:], thin_counts(adata.X, 0.2, rng)]
    three_group_rows = compare_matrices(matrices, reference=0).query("group == '1'")
    two_group_rows = run_variability(adata, reference=0)
    np.testing.assert_allclose(three_group_rows["ratio"], two_group_rows["ratio"], rtol=1e-5)


def test_ratio_is_robust_to_very_low_depth_cells(cell_source):
    rng = np.random.default_rng(0)
    counts = simulate_counts(cell_source.populations[0], 300, 0.4, rng)
    contaminant_counts = simulate_counts(cell_source.populations[1], 30, 0.4, rng)
    low_depth_counts = thin_counts(contaminant_counts, 0.004, rng)
    table = compare_matrices([counts, vstack([counts, low_depth_counts])])
    np.testing.assert_allclose(table["ratio"], 1, atol=0.01)


def test_insufficient_counts_are_reported_in_note():
    rates = np.repeat([9, 0.01], [3, 200])
    counts = csr_array(np.random.default_rng(0).poisson(rates, (60, 203)))
    table = compare_matrices([counts[:30], counts[30:]])
    assert table["note"].str.contains("genes with enough counts").all()


def test_shared_genes_remove_bias_from_upregulated_variable_genes(cell_source):
    adata, options = simulate_gene_induction(cell_source, np.random.default_rng(0), n_cells=2000)
    shared_table = run_variability(adata, shared_genes=None, **options)
    per_arm_table = run_variability(adata, shared_genes=False, **options)
    np.testing.assert_allclose(shared_table["ratio"], 1, atol=0.03)
    assert (per_arm_table["ratio"] > 1.1).all()
    assert shared_table["top_genes"][0] == "shared"
    assert per_arm_table["top_genes"][0] == "own"


def test_groups_without_shared_genes_have_a_ratio_only_on_their_own_genes():
    counts = load_real_counts("T")[:300]
    empty_counts = csr_array(counts.shape, dtype=np.float32)
    matrices = [hstack([counts, empty_counts]), hstack([empty_counts, counts])]
    shared_table = compare_matrices(matrices)
    assert shared_table["ratio"].isna().all()
    assert shared_table["note"].str.contains("too few well-expressed|fewer than 5 genes").all()
    np.testing.assert_allclose(
        compare_matrices(matrices, shared_genes=False)["ratio"], 1, atol=0.01
    )


@pytest.mark.parametrize(
    "simulate_case", [partial(simulate_rare_state, n_cells=300), simulate_strong_programs]
)
@pytest.mark.slow
def test_false_positive_rate_is_bounded_for_rare_states_and_programs(cell_source, simulate_case):
    calibration = run_calibration(simulate_case, 1, cell_source, n_repeats=60)
    assert (calibration["p_below_0.05"] <= 0.1).all()


def test_low_expression_gene_set_ratio_is_independent_of_depth():
    rng = np.random.default_rng(0)
    counts = load_real_counts("Monocyte")
    gene_sets = {"low": np.argsort(-counts.sum(axis=0))[400:800:4].astype(str)}
    thinned_matrices = [thin_counts(counts, 0.5, rng) for _ in range(20)]
    table = compare_matrices(
        [counts, *thinned_matrices], "dispersion", reference=0, gene_sets=gene_sets
    )
    np.testing.assert_allclose(table.groupby("gene_set")["ratio"].mean(), 1, atol=0.03)


def test_duplicated_molecules_do_not_change_local_radius_of_strong_substates(cell_source):
    rng = np.random.default_rng(0)
    population = cell_source.populations[1]
    population = population._replace(depths=10 * population.depths)
    # Rare genes shift most, so the axis has the same trend with the mean as technical noise.
    shifts = rng.normal(0, 0.5, (2, len(population.profile)))
    shifts *= np.minimum(np.sqrt(np.median(population.profile) / population.profile), 2)
    counts = simulate_counts(population, 1000, 0.1, rng, shifts[np.arange(1000) % 2])
    duplicated = duplicate_molecules(counts, np.ones(1000, bool), 0.15, rng)
    local_radius_ratio, _ = compare_matrices([counts, duplicated], reference=0)["ratio"]
    np.testing.assert_allclose(local_radius_ratio, 1, atol=0.05)


@pytest.mark.parametrize("shared_genes", [False, True])
def test_interval_against_large_rest_matches_interval_against_one_group(cell_source, shared_genes):
    rng = np.random.default_rng(0)
    cell_counts = [30, *[600] * 5]
    matrices = [simulate_counts(cell_source.populations[0], n, 0.4, rng) for n in cell_counts]
    widths = []
    for reference in "rest", 1:
        table = compare_matrices(matrices, reference=reference, shared_genes=shared_genes)
        row = table.query("group == '0' and measure == 'dispersion'").iloc[0]
        widths.append(np.log(row["ci_high"] / row["ci_low"]))
    np.testing.assert_allclose(*widths, rtol=0.2)
