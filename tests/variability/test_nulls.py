"""Small groups against a large control from the same heterogeneous population."""

import numpy as np
import pytest

from tests.helpers import run_variability
from tests.simulators.counts import Population, load_pbmc, simulate_counts, stack_matrices
from tests.simulators.designs import CellSource
from tests.simulators.trends import FLAT_CURVE, simulate_curve

GENE_COUNT = 1200
CONTROL_CELL_COUNT = 1500


def build_population(depth):
    profile = 1 / (np.arange(GENE_COUNT) + 20)
    return Population(profile / profile.sum(), np.array([0.7, 1, 1.4]) * depth)


def simulate_states(state_profiles, states, rng):
    """Return counts with a spread of 0.4 around each state's unnormalized profile."""
    population = build_population(2000)
    proportions = state_profiles / state_profiles.sum(axis=1, keepdims=True)
    shifts = np.log(proportions / population.profile)[states]
    return simulate_counts(population, len(states), 0.4, rng, shifts)


def simulate_two_sources(n_cells, rng):
    """Return a mixture of cells and of nuclei, which almost lack most of the top genes."""
    profile = build_population(1).profile
    is_cytoplasmic = (np.arange(GENE_COUNT) < 150) & (np.arange(GENE_COUNT) % 4 > 0)
    factors = np.where(is_cytoplasmic, [[1], [0.05]], [[0.3], [1]])
    states = (rng.random(n_cells) < 0.6).astype(int)
    return simulate_states(profile * factors, states, rng)


def simulate_types_with_markers(n_cells, rng):
    is_marker = np.arange(GENE_COUNT) % 6 == np.arange(4)[:, None]
    is_shared = ~is_marker.any(axis=0)
    profiles = build_population(1).profile * (is_shared + 4 * is_marker + 0.02)
    return simulate_states(profiles, rng.integers(4, size=n_cells), rng)


def simulate_strong_and_weak_axes(n_cells, rng):
    loadings = rng.standard_normal((5, GENE_COUNT)) * np.array([0.6, *[0.2] * 4])[:, None]
    shifts = rng.choice([-1, 1], (n_cells, 5)) @ loadings
    return simulate_counts(build_population(1000), n_cells, 0.3, rng, shifts)


def simulate_few_extreme_cells(n_cells, rng):
    spreads = np.where(rng.random((n_cells, 1)) < 0.03, 0.7, 0.2)
    return simulate_counts(build_population(20_000), n_cells, spreads, rng)


def simulate_weak_spread(n_cells, rng):
    return simulate_counts(build_population(500), n_cells, 0.15, rng)


def run_null_screen(simulate_cells, measure, n_groups, group_size):
    counts = simulate_cells(CONTROL_CELL_COUNT + n_groups * group_size, np.random.default_rng(0))
    starts = range(CONTROL_CELL_COUNT, counts.shape[0], group_size)
    matrices = [counts[:CONTROL_CELL_COUNT], *(counts[i : i + group_size] for i in starts)]
    adata = stack_matrices(matrices, group=range(len(matrices)))
    return run_variability(adata, measure, reference=0, n_jobs=1)


@pytest.mark.parametrize(
    ("simulate_cells", "measure", "group_size", "tolerance"),
    [
        (simulate_types_with_markers, "dispersion", 40, 0.025),
        (simulate_two_sources, "local_radius", 50, 0.06),
        (simulate_strong_and_weak_axes, "local_radius", 30, 0.045),
    ],
)
def test_ratio_is_independent_of_group_size(simulate_cells, measure, group_size, tolerance):
    table = run_null_screen(simulate_cells, measure, 40, group_size)
    assert table["ratio"].count() >= 30
    np.testing.assert_allclose(table["ratio"].median(), 1, atol=tolerance)
    assert not (table["pval_adj"] < 0.05).any()


def test_standard_error_covers_chance_in_the_proportions_of_a_mixture():
    table = run_null_screen(simulate_two_sources, "dispersion", 30, 200)
    standard_errors = np.log(table["ci_high"] / table["ci_low"]) / 4
    assert table["ratio"].count() == 30
    assert 0.6 < np.log(table["ratio"]).std() / standard_errors.mean() < 1.25


def test_groups_that_lack_the_extreme_cells_are_no_discoveries():
    table = run_null_screen(simulate_few_extreme_cells, "dispersion", 30, 30)
    assert table["pval"].count() >= 25
    assert not (table["pval_adj"] < 0.05).any()


def test_groups_that_exceed_the_noise_by_chance_are_no_discoveries():
    table = run_null_screen(simulate_weak_spread, "dispersion", 80, 30)
    assert 3 <= table["pval"].count() <= 40
    assert not (table["pval_adj"] < 0.05).any()


def test_shallow_groups_that_exceed_the_noise_by_chance_are_no_discoveries():
    rng = np.random.default_rng(0)
    matrices = [
        simulate_counts(build_population(depth), 100, 0.11, rng) for depth in [20_000] + 80 * [500]
    ]
    adata = stack_matrices(matrices, group=range(len(matrices)))
    table = run_variability(adata, "dispersion", reference=0, n_jobs=1)
    assert 3 <= table["pval"].count() <= 40
    assert not (table["pval_adj"] < 0.05).any()


@pytest.mark.parametrize("design", [{"reference": 0}, {"trend_key": "time"}], ids=str)
def test_local_radius_of_cells_and_nuclei_is_the_spread_within_them(design):
    rng = np.random.default_rng(0)
    adata = stack_matrices([simulate_two_sources(1000, rng) for _ in range(2)], group=[0, 1])
    adata.obs["time"] = rng.random(adata.n_obs)
    table = run_variability(adata, "local_radius", n_jobs=1, **design)
    np.testing.assert_allclose(table["spread"], 0.4, rtol=0.12)


def test_gene_with_few_counts_in_one_bin_does_not_hide_the_spread():
    # With this seed, a gene's five counts in one bin give it a negative squared mean.
    source = CellSource(load_pbmc(), n_genes=300)
    adata, options = simulate_curve(
        source, np.random.default_rng(14), curve=FLAT_CURVE, switch_width=1e-9
    )
    table = run_variability(adata, "dispersion", n_jobs=1, **options)
    np.testing.assert_allclose(table["spread"], 0.4, rtol=0.05)
    assert table["pval"].notna().all()


def test_random_trends_in_cells_and_nuclei_have_no_slope():
    rng = np.random.default_rng(0)
    adata = stack_matrices([simulate_two_sources(600, rng) for _ in range(10)], group=range(10))
    adata.obs["time"] = rng.random(adata.n_obs)
    table = run_variability(adata, "dispersion", trend_key="time", n_jobs=1)
    assert table["pval"].count() == 10
    assert not (table["pval_adj"] < 0.05).any()
