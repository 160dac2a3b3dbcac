"""Intervals and p-values that cover ambient RNA, mislabeled cells and damaged cells."""

import numpy as np
import pytest

from tests.helpers import run_variability
from tests.simulators.confounder_designs import (
    ARM_LABELS,
    Confounder,
    simulate_effect_with_confounder,
    split_real_cells_with_confounder,
)
from tests.simulators.counts import load_pbmc, simulate_counts, stack_matrices, thin_counts
from tests.simulators.designs import CellSource


@pytest.fixture(scope="module")
def cell_source():
    return CellSource(load_pbmc())


def simulate_dispersion_row(simulate_case, cell_source, *arguments, **case_options):
    adata, options = simulate_case(
        cell_source, np.random.default_rng(0), *arguments, **case_options
    )
    return run_variability(adata, "dispersion", **options).iloc[0]


@pytest.mark.parametrize("as_groups", [False, True])
@pytest.mark.parametrize(
    ("confounder", "name", "column"),
    [
        (Confounder("ambient", 0.2), "ambient RNA", "ambient_fraction"),
        (Confounder("mislabeled", 0.1), "mislabeled cells", "mislabeled_fraction"),
        (Confounder("damaged", 0.3), "damaged cells", "damage_fraction"),
    ],
)
def test_one_sided_confounder_is_named_and_interval_covers_clean_result(
    cell_source, confounder, name, column, as_groups
):
    row = simulate_dispersion_row(
        split_real_cells_with_confounder, cell_source, confounder, as_groups
    )
    clean_row = simulate_dispersion_row(
        split_real_cells_with_confounder, cell_source, None, as_groups
    )
    assert abs(np.log(row["ratio"] / clean_row["ratio"])) > 0.04
    assert row["ci_low"] < 1.02 * clean_row["ci_low"]
    assert row["ci_high"] > clean_row["ci_high"] / 1.02
    assert (row["pval"] > 0.05) == (row["ci_low"] < 1 < row["ci_high"])
    assert row["limiting_factor"] == name
    assert row[column] > row[f"{column}_reference"] + 0.02


@pytest.mark.parametrize("kind", ["ambient", "mislabeled"])
def test_confounder_level_matches_simulated_fraction(cell_source, kind):
    confounder = Confounder(kind, 0.1)
    row = simulate_dispersion_row(simulate_effect_with_confounder, cell_source, confounder, 1)
    difference = row[f"{kind}_fraction"] - row[f"{kind}_fraction_reference"]
    np.testing.assert_allclose(difference, 0.1, atol=0.03)


def test_true_effect_is_detected_and_covered_under_ambient_rna(cell_source):
    confounder = Confounder("ambient", 0.1)
    row = simulate_dispersion_row(simulate_effect_with_confounder, cell_source, confounder, 1.25)
    assert row["pval"] < 0.001
    assert row["ratio"] < 1.2
    assert row["ci_high"] > 1.25


@pytest.mark.parametrize("kind", ["ambient", "mislabeled", "damaged"])
def test_balanced_confounder_does_not_widen_interval(cell_source, kind):
    confounder = Confounder(kind, 0.1, ARM_LABELS)
    adata, options = simulate_effect_with_confounder(
        cell_source, np.random.default_rng(0), confounder, 1.25
    )
    row = run_variability(adata, "dispersion", **options).iloc[0]
    lower_width, upper_width = np.diff(np.log(row[["ci_low", "ratio", "ci_high"]].astype(float)))
    np.testing.assert_allclose(lower_width, upper_width, rtol=0.25)
    assert row["limiting_factor"] == "none"


def test_ambient_fraction_is_unknown_without_other_cell_types(cell_source):
    rng = np.random.default_rng(0)
    matrices = [simulate_counts(cell_source.populations[0], 200, 0.4, rng) for _ in range(2)]
    table = run_variability(stack_matrices(matrices, group=[0, 1]))
    assert table["ambient_fraction"].isna().all()
    assert table["ratio"].notna().all()


def test_substates_below_one_arms_resolution_are_no_finding(cell_source):
    rng = np.random.default_rng(0)
    population = cell_source.populations[0]
    shifts = rng.standard_normal((2030, 2)) @ rng.normal(0, 0.2, (2, len(population.profile)))
    counts = simulate_counts(population, 2030, 0.3, rng, shifts)
    adata = stack_matrices([counts[30:], thin_counts(counts[:30], 0.2, rng)], group=[0, 1])
    local_radius, dispersion = run_variability(adata, reference=0).itertuples()
    np.testing.assert_allclose(local_radius.ratio, dispersion.ratio)
    assert local_radius.limiting_factor == "resolution"


def test_ambient_fraction_is_unbiased_when_markers_have_few_counts(cell_source):
    differences = []
    for seed in range(8):
        adata, options = simulate_effect_with_confounder(
            cell_source, np.random.default_rng(seed), Confounder("ambient", 0.1), 1, n_cells=25
        )
        row = run_variability(adata, "dispersion", **options).iloc[0]
        differences.append(row["ambient_fraction"] - row["ambient_fraction_reference"])
    np.testing.assert_allclose(np.mean(differences), 0.1, atol=0.012)


def test_mislabeled_cells_do_not_shift_the_estimate_without_them(cell_source):
    rng = np.random.default_rng(0)
    population = cell_source.populations[0]
    foreign = population._replace(profile=rng.permutation(population.profile))
    # The genes whose mean the foreign cells lower are the variable ones, and must not gain weight.
    spreads = np.where(foreign.profile < population.profile / 4, 0.6, 0.1)
    counts = simulate_counts(population, 1000, spreads, rng)
    matrices = [counts, counts, *(simulate_counts(foreign, 250, 0.4, rng) for _ in range(2))]
    adata = stack_matrices(matrices, group=[0, 1, 1, 2])
    row = run_variability(adata, "dispersion", groups=[1], reference=0).iloc[0]
    assert row["ratio"] > 1.05
    assert row["ci_low"] < 1
