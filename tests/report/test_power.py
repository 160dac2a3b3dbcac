"""`get.variability_power_df` agrees with statsmodels and with simulation."""

from dataclasses import replace

import anndata as ad
import numpy as np
import pytest
from statsmodels.stats.power import TTestIndPower, TTestPower

import scdensmap as dm
from scdensmap._report.analysis import Analysis
from scdensmap._report.planning import build_planning_section
from tests.helpers import ROOT, make_adata
from tests.report.helpers import compare_conditions, make_study
from tests.simulators.counts import load_pbmc
from tests.simulators.designs import CellSource
from tests.simulators.pilots import Experiment

POWER_COLUMNS = ["power_ci_low", "power", "power_ci_high"]


def run_pilot(n_samples, n_cells, **options):
    experiment = Experiment(n_samples, n_cells, space="representation", **options)
    return experiment.simulate_result(None, np.random.default_rng(0))


@pytest.mark.parametrize("paired", [True, False])
def test_power_for_the_pilots_cells_is_that_of_a_t_test(paired):
    pilot = run_pilot(60, 50)
    samples = dm.get.variability_samples_df(pilot).query("measure == 'dispersion'")
    logs = np.log(samples.pivot(index="sample", columns="condition", values="value"))
    sd = (logs["0"] - logs["1"]).std() if paired else np.sqrt(logs.var().mean())
    oracle = TTestPower() if paired else TTestIndPower()
    expected = [oracle.power(np.log(1.08) / sd, n, 0.005, alternative="larger") for n in (4, 8, 16)]
    table = dm.get.variability_power_df(
        pilot, ratio=1.08, n_samples=[4, 8, 16], n_cells=50, paired=paired, alpha=0.01
    )
    np.testing.assert_allclose(table["power"], expected, atol=0.02)


@pytest.mark.parametrize(
    ("options", "unit_variance_count"),
    [({}, 2), ({"n_conditions": 3}, 1.5), ({"is_paired": False, "has_batches": True}, 2)],
)
def test_variances_match_the_simulated_ones(options, unit_variance_count):
    pilot = run_pilot(150, 30, donor_sd=0, unit_sd=0.06, **options)
    row = dm.get.variability_power_df(pilot, n_samples=5, n_cells=120).iloc[0]
    assert row["paired"] == options.get("is_paired", True)
    assert row["sd_between"] == pytest.approx(0.06 * unit_variance_count**0.5, rel=0.15)
    # The length of a normal vector in d dimensions has a squared relative SD of about 1 / 2d.
    assert row["sd_within"] == pytest.approx((unit_variance_count / 20 / 120) ** 0.5, rel=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    "experiment", [Experiment(4, 60, space="representation"), Experiment(6, 40, is_paired=False)]
)
def test_power_is_within_10_points_of_simulation(experiment):
    source = CellSource(load_pbmc(), 300) if experiment.space == "counts" else None
    rng = np.random.default_rng(0)
    simulated = np.mean(
        [experiment.is_detected(experiment.simulate_result(source, rng)) for _ in range(150)]
    )
    pilot = replace(experiment, n_samples=200, n_cells=80, ratio=1).simulate_result(source, rng)
    assert 0.2 < simulated < 0.8
    assert experiment.predict_power(pilot)[0] == pytest.approx(simulated, abs=0.1)


@pytest.mark.parametrize("reference", ["ctrl", "stim"])
def test_report_plans_with_the_cells_of_both_arms(reference):
    cell_counts = np.repeat([20, 400], 60)
    donors = np.repeat(np.arange(len(cell_counts)), cell_counts)
    points = np.random.default_rng(0).normal(size=(len(donors), 10))
    conditions = np.where(donors < 60, "ctrl", "stim")
    adata = make_adata(points, group=["a"] * len(donors), condition=conditions, donor=donors)
    compare_conditions(adata, reference=reference)
    (table,) = build_planning_section(Analysis(adata, "variability"), 1.03).tables
    row = dict(zip(table.header, table.rows[0], strict=True))
    assert row["Cells per sample"] == ("400 / 20" if reference == "ctrl" else "20 / 400")
    sd = np.sqrt(np.mean(1 / 20 / cell_counts))
    expected = TTestIndPower().power(np.log(1.03) / sd, 16, 0.025, alternative="larger")
    assert float(row["Chance, 16 samples"].rstrip("%")) / 100 == pytest.approx(expected, abs=0.1)


def test_interval_is_wider_for_a_smaller_pilot():
    widths = []
    for n_samples in 3, 100:
        table = dm.get.variability_power_df(run_pilot(n_samples, 50), n_samples=5, n_cells=100)
        assert table.loc[0, POWER_COLUMNS].is_monotonic_increasing
        widths.append(np.ptp(table.loc[0, POWER_COLUMNS]))
    assert widths[0] > 2 * widths[1] > 0


def test_interval_covers_the_power_if_samples_do_not_differ():
    # The true power is then at the bound of the variance between samples.
    experiment = Experiment(4, 20, space="representation", donor_sd=0, unit_sd=0)
    expected = TTestPower().power(
        np.log(1.1) / (2 / 20 / 20) ** 0.5, 4, 0.025, alternative="larger"
    )
    rng = np.random.default_rng(0)
    _, lows, highs = np.transpose(
        [experiment.predict_power(experiment.simulate_result(None, rng)) for _ in range(15)]
    )
    assert ((lows < expected) & (expected < highs)).sum() >= 13


def test_confounder_lowers_power_only_in_the_direction_that_it_hides():
    experiment = Experiment(6, 100, ratio=1, ambient_fraction=0.25)
    pilot = experiment.simulate_result(CellSource(load_pbmc(), 500), np.random.default_rng(0))
    decrease, increase = (
        dm.get.variability_power_df(pilot, ratio=ratio, n_samples=50, n_cells=500).iloc[0]
        for ratio in (1 / 1.1, 1.1)
    )
    assert increase["power"] < 0.05  # Ambient RNA lowers the spread by more than 10%.
    assert decrease["power"] > 0.9
    assert decrease["power_ci_low"] < 0.05


def test_released_results_serve_as_pilots():
    adata = ad.read_h5ad(ROOT / "tests" / "format_3.h5ad")
    for key in "variability", "conditions", "covariates":
        table = dm.get.variability_power_df(adata, n_samples=8, n_cells=100, key=key)
        ratios = dm.get.variability_df(adata, measure="dispersion", key=key)
        assert list(table["group"]) == list(ratios.dropna(subset="ratio")["group"])
        assert table["power"].between(0, 1).all()
    with pytest.raises(ValueError, match="is a trend"):
        dm.get.variability_power_df(adata, key="trend")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"ratio": 1}, "no change"),
        ({"ratio": -1}, "`ratio` must be"),
        ({"n_samples": []}, "`n_samples` must be"),
        ({"n_cells": [100, 5]}, "`n_cells` must be"),
        ({"paired": True}, "same samples in both arms"),
        ({"group": "other"}, "`group` must be"),
    ],
)
def test_invalid_options_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        dm.get.variability_power_df(run_pilot(3, 30, is_paired=False), **options)


def test_pilot_without_samples_is_refused():
    with pytest.raises(ValueError, match="with `sample_key`"):
        dm.get.variability_power_df(compare_conditions(make_study({"a": 1}), sample_key=None))
