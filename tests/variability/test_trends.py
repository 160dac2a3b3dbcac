"""Trends of `tl.variability`: the test for any change, the curve, its maximum, and genes."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from anndata import AnnData

import scdensmap as dm
from scdensmap._variability.estimators.switches import add_switch_columns
from tests.helpers import make_adata, run_variability
from tests.simulators.confounder_designs import Confounder
from tests.simulators.counts import load_pbmc
from tests.simulators.designs import CellSource
from tests.simulators.trends import (
    FLAT_CURVE,
    TrueCurve,
    order_real_cells,
    order_real_cells_with_confounder,
    score_trend,
    simulate_curve,
)


@pytest.fixture(scope="module")
def cell_source():
    return CellSource(load_pbmc(), n_genes=300)


def make_trend_adata(times, standard_deviations, **obs):
    points = np.random.default_rng(1).standard_normal((len(times), 20))
    return make_adata(points * standard_deviations[:, None], group="a", time=times, **obs)


@pytest.mark.parametrize(
    ("curve", "n_donors"), [(TrueCurve(2, 0.3, 0.025), 0), (TrueCurve(2, 0.5, 0.1), 5)]
)
def test_peak_is_detected_with_its_position_and_height(cell_source, curve, n_donors):
    simulate_case = partial(simulate_curve, curve=curve, n_donors=n_donors)
    scores = score_trend(simulate_case, curve, cell_source, seed=0).iloc[1]
    assert scores[["significant", "located", "band_covers", "position_covered"]].all()
    assert scores[["spread_covered", "ratio_covered"]].all()
    # The mean of 5 donors has a standard error of 2.2%, in addition to that of their cells.
    np.testing.assert_allclose(scores["height"], 1, atol=0.1 if n_donors else 0.07)
    assert scores["baseline_error"] < 0.08


def test_instant_switch_in_means_is_not_a_peak(cell_source):
    simulate_case = partial(simulate_curve, switch_width=1e-9, n_cells=1000)
    scores = score_trend(simulate_case, FLAT_CURVE, cell_source, seed=0)
    assert not scores["significant"].any()
    assert scores["band_covers"].iloc[1]


def test_switch_column_follows_means_and_not_spread():
    rng = np.random.default_rng(0)
    times, constant = rng.random(50), np.ones((50, 1))
    noise, is_late = rng.standard_normal((50, 30)), times[:, None] > 0.4
    np.testing.assert_array_equal(
        add_switch_columns(constant, times, noise + is_late)[:, 1:], is_late
    )
    assert add_switch_columns(constant, times, noise * (1 + 4 * is_late)).shape == (50, 1)


def test_mislabeled_cells_in_the_middle_are_not_a_significant_peak(cell_source):
    adata, options = order_real_cells_with_confounder(
        cell_source, np.random.default_rng(0), Confounder("mislabeled", 0.3)
    )
    row = run_variability(adata, "dispersion", **options).iloc[0]
    assert row["pval_overall"] > 0.05
    bins = dm.get.variability_samples_df(adata).query("measure == 'dispersion'")
    is_affected = bins["trend"].between(0.4, 0.6)
    assert bins["value"][is_affected].mean() > 1.1 * bins["value"][~is_affected].mean()


def test_dip_is_a_change():
    times = np.random.default_rng(0).random(1000)
    adata = make_trend_adata(times, 1 - 0.3 * (abs(times - 0.5) < 0.1))
    row = run_variability(adata, "dispersion", trend_key="time").iloc[0]
    assert row["pval_overall"] < 1e-6 < row["pval"]
    assert row["peak_ratio"] < 1.05  # A bin has a standard error of 2%.


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_peak_among_few_doses_is_at_a_dose(sample_key):
    donors = np.arange(800) // 50
    doses = np.array([0, 1, 10, 100])[donors % 4]
    adata = make_trend_adata(doses, np.where(doses == 10, 1.5, 1), donor=donors)
    row = run_variability(adata, "dispersion", trend_key="time", sample_key=sample_key).iloc[0]
    assert row["pval_overall"] < 1e-3
    assert row["peak_position"] == 10
    np.testing.assert_allclose(row["peak_ratio"], 1.5, rtol=0.05)


def test_two_trend_values_give_the_slope_test():
    times = np.arange(200) % 2
    adata = make_trend_adata(times, 1 + 0.05 * times)
    table = run_variability(adata, trend_key="time")
    np.testing.assert_allclose(table["pval_overall"], table["pval"])
    assert (table["peak_position"] == 1).all()


def test_peak_in_one_donor_does_not_generalize():
    times, donors = np.random.default_rng(0).random(1500), np.arange(1500) % 5
    has_peak = (abs(times - 0.5) < 0.1) & (donors == 0)
    adata = make_trend_adata(times, 1 + has_peak, donor=donors)
    assert (run_variability(adata, trend_key="time")["pval_overall"] < 0.05).all()
    assert (
        run_variability(adata, trend_key="time", sample_key="donor")["pval_overall"] > 0.05
    ).all()


def test_trend_results_follow_the_units_of_the_predictor():
    times = np.random.default_rng(0).random(600)
    adata = make_trend_adata(times, TrueCurve(1.5).compute_spreads(times))
    expected = run_variability(adata, trend_key="time")
    adata.obs["time"] = 1000 + 300 * times
    actual = run_variability(adata, trend_key="time")
    np.testing.assert_allclose(actual["peak_position"], 1000 + 300 * expected["peak_position"])
    columns = ["pval_overall", "peak_spread"]
    np.testing.assert_allclose(actual[columns], expected[columns], rtol=1e-3)


@pytest.mark.parametrize("max_value", [30_000, 1e-9], ids=["days", "molar"])
@pytest.mark.parametrize("true_ratio", [1.5, 0.5])
def test_range_ratio_is_independent_of_the_predictor_unit(max_value, true_ratio):
    donors = np.arange(1200) // 100
    fractions = donors % 4 / 3
    adata = make_trend_adata(fractions, true_ratio**fractions, donor=donors)
    expected = run_variability(adata, trend_key="time", sample_key="donor")
    adata.obs["time"] = max_value * fractions
    actual = run_variability(adata, trend_key="time", sample_key="donor")
    np.testing.assert_allclose(actual["range_ratio"], true_ratio, rtol=0.05)
    np.testing.assert_allclose(actual[["trend_start", "trend_end"]], [[0, max_value]] * 2)
    np.testing.assert_allclose(
        actual[["range_ratio", "range_ratio_ci_low", "range_ratio_ci_high", "pval"]],
        expected[["ratio", "ci_low", "ci_high", "pval"]],
    )


@pytest.mark.parametrize("n_donors", [0, 5])
def test_gene_table_finds_the_genes_that_peak(cell_source, n_donors):
    has_peak = np.arange(300) % 30 == 0
    adata, options = simulate_curve(
        cell_source,
        np.random.default_rng(0),
        TrueCurve(2.5),
        n_donors=n_donors,
        gene_factors=has_peak,
    )
    dm.tl.variability(adata, genes=True, **options)
    genes = dm.get.variability_genes_df(adata)
    assert genes["trend_start"].nunique() == 3
    middle = genes.query("trend_start < 0.5 < trend_end")
    is_true = middle["gene"].isin(adata.var_names[has_peak])
    is_called = (middle["pval_adj"] < 0.05) & (middle["score"] > 0)
    assert is_called[is_true].sum() >= 7
    assert is_called[~is_true].sum() <= 2
    titles = [ax.get_title() for ax in dm.pl.variability_genes(adata, show=False)]
    assert [title.startswith("all cells\ntime 0.") for title in titles] == [True] * 3


def test_marker_table_compares_the_thirds_of_a_trend():
    rng = np.random.default_rng(0)
    times = np.linspace(0, 1, 900)
    values = rng.standard_normal((900, 4)) + 10 * times[:, None]
    values[300:600, 2] += 2 * rng.standard_normal(300)
    adata = AnnData(values, pd.DataFrame({"time": times}, np.arange(900).astype(str)))
    dm.tl.variability(adata, trend_key="time", use_rep="X", genes=True)
    middle = dm.get.variability_genes_df(adata).query("trend_start < 0.5 < trend_end")
    np.testing.assert_allclose(middle.sort_values("gene")["ratio"], [1, 1, 5**0.5, 1], rtol=0.15)


@pytest.mark.parametrize(
    ("simulate_case", "curve"),
    [
        (partial(simulate_curve, n_cells=600, depth_shape="dip"), FLAT_CURVE),
        (partial(order_real_cells, min_depth=0.25), None),
        (partial(simulate_curve, n_cells=600, curve=TrueCurve(2)), TrueCurve(2)),
    ],
)
@pytest.mark.slow
def test_trend_calibration(cell_source, simulate_case, curve):
    scores = pd.concat([score_trend(simulate_case, curve, cell_source, seed) for seed in range(25)])
    rates = scores.query("measure == 'dispersion'").mean(numeric_only=True)
    if curve in {None, FLAT_CURVE}:
        assert rates["significant"] <= 0.08
    else:
        assert min(rates["significant"], rates["located"]) >= 0.95
    assert curve is None or rates["band_covers"] >= 0.9
