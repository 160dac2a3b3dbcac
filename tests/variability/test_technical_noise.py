"""Ratios from counts depend on their two groups alone, and not on technical noise."""

from functools import partial

import numpy as np
import pytest

from tests.helpers import run_variability
from tests.simulators import noise_designs
from tests.simulators.artifacts import duplicate_molecules
from tests.simulators.counts import load_pbmc, simulate_counts, stack_matrices
from tests.simulators.designs import (
    CellSource,
    run_calibration,
    simulate_strong_programs,
    simulate_two_groups,
    split_real_cells,
)


@pytest.fixture(scope="module")
def cell_source():
    return CellSource(load_pbmc())


@pytest.fixture(scope="module")
def pbmc():
    adata = load_pbmc()
    adata.obs["group"] = adata.obs["cell_type"]
    adata.obs["donor"] = np.arange(adata.n_obs) % 3
    return adata


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_pair_ratio_is_independent_of_other_groups(pbmc, sample_key):
    options = {"reference": "T", "sample_key": sample_key}
    among_all = run_variability(pbmc, **options).query("group == 'Monocyte'")
    alone = run_variability(pbmc[pbmc.obs["group"].isin(["T", "Monocyte"])].copy(), **options)
    columns = ["ratio", "spread", "spread_reference"]
    np.testing.assert_allclose(among_all[columns], alone[columns], rtol=1e-4)


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_rest_ratio_is_geometric_mean_of_pair_ratios(pbmc, sample_key):
    rest = run_variability(pbmc, "dispersion", sample_key=sample_key).set_index("group")
    pairs = run_variability(pbmc, "dispersion", sample_key=sample_key, reference="B")
    np.testing.assert_allclose(rest.loc["B", "ratio"], np.exp(-np.log(pairs["ratio"]).mean()), 1e-4)


def test_duplicated_molecules_without_biology_have_no_spread(cell_source):
    rng = np.random.default_rng(0)
    counts = simulate_counts(cell_source.populations[0], 1000, 0, rng)
    counts = duplicate_molecules(counts, np.ones(1000, bool), 0.15, rng)
    table = run_variability(stack_matrices([counts[:500], counts[500:]], group=[0, 1]))
    assert (table[["spread", "spread_reference"]] < 0.07).all(axis=None)
    assert table["ratio"].isna().all()


@pytest.mark.parametrize("n_genes", [100, 200])
def test_gene_panel_reports_true_spread(cell_source, n_genes):
    adata, options = noise_designs.simulate_gene_panel(
        cell_source, np.random.default_rng(0), n_genes, median_depth=150, n_cells=3000
    )
    table = run_variability(adata, **options)
    np.testing.assert_allclose(table[["spread", "spread_reference"]], 0.4, rtol=0.05)


@pytest.mark.parametrize(("spreads", "tolerance"), [((0.8, 1), 0.04), ((1.2, 1.5), 0.07)])
def test_large_spreads_are_not_compressed(cell_source, spreads, tolerance):
    simulate_case = partial(simulate_two_groups, spreads=spreads)
    calibration = run_calibration(simulate_case, 1.25, cell_source, n_repeats=3)
    np.testing.assert_allclose(calibration["ratio"], 1.25, atol=tolerance)


@pytest.mark.parametrize(
    ("simulate_case", "n_repeats"),
    [
        (noise_designs.split_real_cells_with_duplicates, 8),
        (noise_designs.simulate_two_groups_with_duplicates, 8),
        (noise_designs.simulate_depth_trend_with_duplicates, 8),
        (partial(noise_designs.simulate_mean_dependent_cv, slope=0.3), 20),
        (partial(noise_designs.simulate_ribosomal_gene_spreads, n_groups=4), 4),
        (noise_designs.split_real_cells_into_samples, 12),
        (partial(split_real_cells, depth=0.1), 50),
        (simulate_strong_programs, 8),
    ],
)
@pytest.mark.slow
def test_null_case_has_mean_ratio_within_three_percent(cell_source, simulate_case, n_repeats):
    calibration = run_calibration(simulate_case, 1, cell_source, n_repeats)
    np.testing.assert_allclose(calibration["ratio"], 1, atol=0.03)
