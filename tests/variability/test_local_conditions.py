"""`tl.local_variability` finds where conditions differ in spread, and nothing else."""

import anndata as ad
import numpy as np
import pytest
from scipy.sparse import block_diag, csr_array

import scdensmap as dm
from scdensmap._backend.cpu import CpuBackend
from scdensmap._variability.local import neighborhoods
from tests.helpers import take_snapshot
from tests.simulators.counts import build_populations, load_pbmc
from tests.simulators.neighborhoods import simulate_conditions

KEYS = {"condition_key": "condition", "sample_key": "donor"}


@pytest.fixture(scope="module")
def populations():
    return build_populations(load_pbmc(), ["cell_type"], 300)[:2]


@pytest.fixture
def small_adata(populations):
    return simulate_conditions(populations, [200, 100], np.random.default_rng(0), n_donors=3)


@pytest.mark.slow
def test_region_is_called_and_the_other_cells_are_not(populations):
    rng = np.random.default_rng(0)
    adata = simulate_conditions(populations, [1500, 3500], rng, region_cells=500, region_ratio=1.5)
    dm.tl.local_variability(adata, **KEYS)
    is_called = adata.obs["local_variability_pval_adj"] < 0.05
    in_region = adata.obs["region"]
    assert is_called[in_region].mean() > 0.7
    assert is_called[~in_region].mean() < 0.03
    ratios = adata.obs.groupby("region")["local_variability_ratio"].median()
    assert ratios[False] == pytest.approx(1, abs=0.04)
    # The region's neighborhoods include cells outside it, which lower its ratio.
    assert 1.25 < ratios[True] < 1.55


@pytest.mark.parametrize("is_integrated", [False, True])
def test_unlike_means_depths_and_abundances_give_no_calls(populations, is_integrated):
    adata = simulate_conditions(
        populations,
        [700, 400],
        np.random.default_rng(0),
        mean_change=0.1,
        depth_factor=0.6,
        abundance_range=0.25,
        is_integrated=is_integrated,
    )
    dm.tl.local_variability(adata, **KEYS)
    assert adata.obs["local_variability_ratio"].notna().mean() > 0.5
    assert adata.obs["local_variability_pval_adj"].min() > 0.05


def test_cluster_of_one_condition_gets_no_value(small_adata):
    is_second = small_adata.obs["cluster"] == 1
    small_adata.obs.loc[is_second, "condition"] = "a"
    dm.tl.local_variability(small_adata, **KEYS)
    for column in ("local_variability_ratio", "local_variability_pval_adj"):
        assert small_adata.obs[column].isna().equals(is_second)


def test_covariate_removes_the_effect_that_it_explains(populations):
    rng = np.random.default_rng(0)
    adata = simulate_conditions(populations[:1], [900], rng, region_cells=900, region_ratio=1.5)
    adata.obs["site"] = adata.obs["condition"]
    adata.obs["donor"] = adata.obs["donor"].astype(str) + adata.obs["site"]
    is_relabeled = adata.obs["donor"].isin(["0a", "0b"])
    adata.obs["condition"] = np.where((adata.obs["site"] == "b") ^ is_relabeled, "b", "a")
    medians = []
    for covariates in (None, "site"):
        dm.tl.local_variability(adata, covariates=covariates, **KEYS)
        medians.append(adata.obs["local_variability_ratio"].median())
    assert medians[0] > 1.2
    assert medians[1] == pytest.approx(1, abs=0.08)


def test_reference_inverts_the_ratio_on_any_thread_count(small_adata):
    forward = dm.tl.local_variability(small_adata, n_jobs=1, copy=True, **KEYS).obs
    reverse = dm.tl.local_variability(small_adata, reference="b", n_jobs=2, copy=True, **KEYS).obs
    assert "local_variability_ratio" not in small_adata.obs
    assert forward["local_variability_ratio"].std() > 0
    product = forward["local_variability_ratio"] * reverse["local_variability_ratio"]
    np.testing.assert_allclose(product, 1, rtol=1e-4)


def test_rare_third_condition_does_not_change_another_comparison(small_adata):
    is_third = np.arange(small_adata.n_obs) % 25 == 0
    small_adata.obs.loc[is_third, "condition"] = None
    expected = dm.tl.local_variability(small_adata, copy=True, **KEYS).obs
    small_adata.obs.loc[is_third, "condition"] = "c"
    dm.tl.local_variability(small_adata, reference="a", **KEYS)
    ratios = small_adata.obs["local_variability_ratio_b"]
    np.testing.assert_array_equal(ratios, expected["local_variability_ratio"])


def test_each_of_several_conditions_is_stored_and_replaced(small_adata, tmp_path):
    small_adata.obs["dose"] = np.resize(["0", "1/2", "1"], small_adata.n_obs)
    columns = set(small_adata.obs)
    dm.tl.local_variability(small_adata, condition_key="dose", sample_key="donor", reference="0")
    small_adata.write_h5ad(tmp_path / "cells.h5ad")
    adata = ad.read_h5ad(tmp_path / "cells.h5ad")
    record = adata.uns["local_variability_ratio_1_2"]
    assert (record["condition"], record["reference"]) == ("1/2", "0")
    assert len(set(adata.obs) - columns) == 4
    dm.tl.local_variability(adata, **KEYS)
    assert set(adata.obs) - columns == {"local_variability_ratio", "local_variability_pval_adj"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample_key": None}, "needs `sample_key`"),
        ({"condition_key": "donor", "sample_key": "cluster"}, "as `reference`"),
        ({"sample_key": "copy"}, "needs at least 2"),
        ({"covariates": "copy"}, "combined effect"),
        ({"covariates": "cluster"}, "varies within sample"),
        ({"condition_key": "cluster"}, "integrated representation"),
        ({"key_added": "other"}, "exists and is not a scdensmap result"),
    ],
)
def test_invalid_design_raises_without_modifying_adata(small_adata, options, message):
    small_adata.obs["copy"] = small_adata.obs["other_ratio"] = small_adata.obs["condition"]
    snapshot = take_snapshot(small_adata)
    with pytest.raises(ValueError, match=message):
        dm.tl.local_variability(small_adata, **KEYS | options)
    assert take_snapshot(small_adata) == snapshot


@pytest.mark.parametrize("max_nodes", [30_000, 100])
def test_neighborhoods_cover_each_large_component_and_stay_within_it(monkeypatch, max_nodes):
    monkeypatch.setattr(neighborhoods, "_MAX_NODES", max_nodes)
    sizes = [600, 300, 5]
    lags = [abs(np.subtract.outer(np.arange(n), np.arange(n))) for n in sizes]
    graph = csr_array(
        block_diag([csr_array((lag > 0) & (lag < 8)) for lag in lags]), dtype=np.float32
    )
    graph.eliminate_zeros()
    weights = neighborhoods.build_neighborhoods(graph, 90, 20, CpuBackend(1)).toarray()
    components = np.repeat([0, 1, 2], sizes)
    assert (weights.any(axis=1) == (components < 2)).all()
    assert all(len(set(components[column > 0])) == 1 for column in weights.T)
    assert np.median(np.count_nonzero(weights, axis=0)) > 45
