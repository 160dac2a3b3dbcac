"""Designs of `tl.variability`: covariates, trends, pairwise comparisons, subsets and gene sets."""

from functools import partial

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import scdensmap as dm
from tests.helpers import capture_log, make_adata, make_clouds, run_variability, take_snapshot
from tests.simulators.counts import load_pbmc, simulate_counts, stack_matrices
from tests.simulators.designs import (
    CellSource,
    run_calibration,
    simulate_age_trend,
    simulate_confounded_batch,
    simulate_trajectory,
)


@pytest.fixture(scope="module")
def cell_source():
    return CellSource(load_pbmc(), n_genes=300)


def make_unit_adata(spreads, n_cells=200, **labels):
    """Return one Gaussian unit per spread. Each label is a scalar or has one value per unit."""
    n_units = len(spreads)
    noise = np.random.default_rng(0).standard_normal((n_units * n_cells, 30))
    obs = {
        column: np.repeat(np.broadcast_to(values, n_units), n_cells)
        for column, values in labels.items()
    }
    return make_adata(noise * np.repeat(spreads, n_cells)[:, None], **obs)


def make_covariate_adata():
    """Return 12 donors whose spread depends on their group, batch and age."""
    rng = np.random.default_rng(0)
    groups = np.arange(12) // 6
    batches = np.array([*"aaabbc", *"abbccc"])
    ages = rng.uniform(20, 80, 12)
    spreads = np.exp(0.2 * groups + 0.4 * (batches == "c") + 0.01 * ages + rng.normal(0, 0.1, 12))
    return make_unit_adata(spreads, group=groups, batch=batches, age=ages, donor=np.arange(12))


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_ols_on_saved_sample_table_reproduces_adjusted_ratio(file_format, tmp_path):
    adata = make_covariate_adata()
    options = {"reference": 0, "sample_key": "donor", "covariates": ["batch", "age"]}
    row = run_variability(adata, "dispersion", **options).iloc[0]
    path = tmp_path / f"cells.{file_format}"
    getattr(adata, f"write_{file_format}")(path)
    samples = dm.get.variability_samples_df(getattr(ad, f"read_{file_format}")(path))
    assert len(samples) == 2 * 12
    dispersions = samples.query("measure == 'dispersion'")
    ols_result = smf.ols("np.log(value) ~ group + batch + age", dispersions).fit(cov_type="HC2")
    np.testing.assert_allclose(np.log(row["ratio"]), ols_result.params["group[T.1]"], atol=1e-4)
    relative_errors = dispersions["standard_error"] / dispersions["value"]
    np.testing.assert_allclose(relative_errors, (60 * 200) ** -0.5, rtol=0.2)


def test_donor_level_covariates_do_not_change_paired_test():
    donors, groups = np.divmod(np.arange(12), 2)
    spreads = np.exp(np.random.default_rng(0).normal(0, 0.5, 6))[donors] * 1.1**groups
    adata = make_unit_adata(
        spreads, group=groups, donor=donors, sex=donors < 3, collinear=donors < 3, constant="x"
    )
    options = {"reference": 0, "sample_key": "donor"}
    adjusted = run_variability(adata, covariates=["sex", "collinear", "constant"], **options)
    unadjusted = run_variability(adata, **options)
    np.testing.assert_allclose(adjusted["pval"], unadjusted["pval"], rtol=1e-6)


@pytest.mark.parametrize(
    ("simulate_case", "true_ratio"),
    [
        (partial(simulate_confounded_batch, effect=1.25, n_cells=25), 1.25),
        (partial(simulate_age_trend, effect=1.25, n_cells=25), 1.25),
        (partial(simulate_trajectory, n_cells=300), 1),
        (partial(simulate_trajectory, effect=1.25, n_donors=4, n_cells=80), 1.25),
    ],
)
@pytest.mark.slow
def test_design_recovers_true_ratio(cell_source, simulate_case, true_ratio):
    calibration = run_calibration(simulate_case, true_ratio, cell_source, n_repeats=60)
    np.testing.assert_allclose(calibration["ratio"], true_ratio, rtol=0.04)
    assert (calibration["coverage"] >= 0.88).all()  # 2.5 standard errors below 95%.


def test_spread_excludes_mean_trend_in_counts(cell_source):
    adata, options = simulate_trajectory(cell_source, np.random.default_rng(1), n_cells=1000)
    np.testing.assert_allclose(run_variability(adata, **options)["spread"], 0.4, rtol=0.03)


def test_spread_excludes_mean_trend_in_representation():
    times = np.random.default_rng(0).random(200)
    points = np.random.default_rng(1).standard_normal((200, 20)) + 30 * times[:, None] ** 1.1
    adata = make_adata(points, group="a", time=times)
    table = run_variability(adata, "dispersion", trend_key="time")
    np.testing.assert_allclose(table["spread"], np.sqrt(19.5), rtol=0.03)


def test_trend_confounded_with_depth_has_no_ratio_in_representation():
    rng = np.random.default_rng(0)
    times = np.linspace(0, 100, 1000)
    depths = np.round(rng.lognormal(7, 0.2, 1000) * (1 + times / 100))
    points = rng.standard_normal((1000, 20)) * depths[:, None] ** -0.5
    adata = make_adata(points, group="a", time=times, total_counts=depths)
    table = run_variability(adata, trend_key="time")
    assert table["ratio"].isna().all()
    assert table["note"].str.contains("Depth differs").all()


def test_all_pairs_matches_single_reference_comparisons():
    adata = make_clouds([100, 100, 100], [1, 1, 2])
    pairs = run_variability(adata, "dispersion", reference="all_pairs")
    assert (pairs["group"] + pairs["reference"]).tolist() == ["10", "20", "21"]
    tables = [run_variability(adata, "dispersion", reference=reference) for reference in (0, 1)]
    expected = pd.concat(tables).iloc[[0, 1, 3]]
    columns = ["ratio", "pval"]
    np.testing.assert_allclose(pairs[columns], expected[columns])
    np.testing.assert_allclose(pairs["pval_overall"], pairs["pval_adj"].min())
    assert pairs["pval_overall"].max() < 1e-10


@pytest.mark.parametrize("sample_key", [None, "donor"])
@pytest.mark.slow
def test_overall_pvalue_has_nominal_false_positive_rate(sample_key):
    groups, unit_indices = np.divmod(np.arange(250 * 16), 16)
    doses, donors = np.divmod(unit_indices, 4)
    adata = make_unit_adata(np.ones(len(groups)), 20, group=groups, dose=doses, donor=donors)
    table = run_variability(
        adata, "dispersion", condition_key="dose", reference=0, sample_key=sample_key
    )
    assert 0.02 < (table["pval_overall"] < 0.05).mean() < 0.08


def test_groups_selects_rows_without_changing_ratios():
    adata = make_clouds([100] * 4, [1, 2, 3, 4])
    full_table = run_variability(adata, "dispersion")
    selected_rows = run_variability(adata, "dispersion", groups=[2, 0])
    np.testing.assert_allclose(selected_rows["ratio"], full_table["ratio"][[2, 0]])


def test_mask_obs_is_equivalent_to_subsetting():
    adata = make_clouds([100] * 4, [1, 2, 3, 4])
    mask = (np.arange(400) % 3 > 0) & (adata.obs["group"] != 1)
    adata.obs["mask"] = mask
    expected = run_variability(adata[mask].copy(), "dispersion")
    for mask_obs in "mask", mask.to_numpy(), mask[::-1], mask.astype("category"):
        actual = run_variability(adata, "dispersion", mask_obs=mask_obs)
        pd.testing.assert_frame_equal(actual, expected)


def test_implicit_reference_condition_is_logged():
    adata = make_clouds([100], [1], condition=np.repeat(["treated", "control"], 50))
    with capture_log("warning") as log:
        run_variability(adata, condition_key="condition", reference="treated")
        assert not log.getvalue()
        run_variability(adata, condition_key="condition")
    assert "'control' is the baseline" in log.getvalue()


def test_gene_set_ratio_includes_independent_and_correlated_variance(cell_source):
    rng = np.random.default_rng(0)
    population = cell_source.populations[1]
    top_genes = np.argsort(-population.profile)[20:110]
    variable_genes, program_genes, control_genes = top_genes.reshape(30, 3).T
    spreads = np.full(300, 0.4)
    spreads[variable_genes] = 0.6
    shifts = np.zeros((2000, 300))
    shifts[:, program_genes] = rng.normal(0, 0.3, (2000, 1))
    matrices = [
        simulate_counts(population, 2000, 0.4, rng),
        simulate_counts(population, 2000, spreads, rng, shifts),
    ]
    gene_indices = {
        "variable": variable_genes,
        "program": program_genes,
        "control": control_genes,
        "too_small": control_genes[:2],
    }
    gene_sets = {name: [*genes.astype(str), "unknown"] for name, genes in gene_indices.items()}
    adata = stack_matrices(matrices, group=[0, 1])
    table = run_variability(adata, "dispersion", reference=0, gene_sets=gene_sets)
    assert table["gene_set"].tolist() == ["all genes", *gene_sets]
    np.testing.assert_allclose(table["ratio"][1:], [1.5, 1.21, 1, np.nan], atol=0.06)
    assert "fewer than 5 genes" in table["note"][4]


def test_contrast_identified_by_one_sample_pair_has_no_pvalue():
    donors = np.arange(8)
    batches = [*"aaab", *"bccc"]
    adata = make_unit_adata(np.ones(8), 30, group=donors // 4, donor=donors, batch=batches)
    table = run_variability(adata, sample_key="donor", covariates="batch")
    assert table["pval"].isna().all()
    assert table["note"].str.contains("too few samples").all()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"covariates": ["age", "lane"]}, "'lane' is wholly confounded"),
        ({"covariates": "cycle"}, "'cycle' varies within sample"),
        ({"covariates": "gaps"}, "'gaps' is missing for 200 cells"),
        ({"covariates": "age", "sample_key": None}, "need `sample_key`"),
        ({"condition_key": "cycle"}, "trend_key"),
        ({"trend_key": "batch"}, "condition_key"),
        ({"trend_key": "age", "reference": 0}, "no `reference`"),
        ({"groups": [5]}, "groups"),
        ({"groups": 0, "reference": 0}, "nothing to compare"),
        ({"mask_obs": "age"}, "True or False"),
        ({"mask_obs": np.ones(3, bool)}, "True or False"),
        ({"gene_sets": {"a": ["b"]}}, "counts"),
    ],
    ids=str,
)
def test_invalid_design_raises_without_modifying_adata(options, message):
    adata = make_covariate_adata()
    adata.obs["lane"] = adata.obs["group"] * 3.0
    adata.obs["cycle"] = np.arange(adata.n_obs) % 67
    adata.obs["gaps"] = adata.obs["age"].where(adata.obs["donor"] > 0)
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=message):
        run_variability(adata, **{"sample_key": "donor"} | options)
    assert take_snapshot(adata) == snapshot


def test_within_donor_trend_excludes_between_donor_differences():
    adata = make_unit_adata(1.1 ** np.arange(8), group="a", donor=np.arange(8))
    adata.obs["time"] = adata.obs["donor"] + 3 * np.random.default_rng(0).random(adata.n_obs)
    table = run_variability(adata, sample_key="donor", trend_key="time")
    # The tolerance is 3 standard errors. The between-donor ratio is 1.1.
    np.testing.assert_allclose(table["ratio"], 1, atol=0.012)


def test_non_monotonic_depth_suppresses_trend_curve():
    rng = np.random.default_rng(0)
    times = np.linspace(-1, 1, 2000)
    depths = np.round(rng.lognormal(7, 0.2, 2000) * (1 + times**2))
    points = rng.standard_normal((2000, 20)) * depths[:, None] ** -0.5
    adata = make_adata(points, group="a", time=times, total_counts=depths)
    assert run_variability(adata, trend_key="time")["note"].str.contains("no curve").all()
    assert not dm.pl.variability(adata, show=False).lines
