"""`tl.local_variability` measures spread independently of depth, means and cell counts."""

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from scipy.sparse import csr_array
from sklearn.metrics import roc_auc_score

import scdensmap as dm
from scdensmap._variability.local import spread as spread_module
from tests.helpers import take_snapshot
from tests.simulators.counts import (
    build_populations,
    load_pbmc,
    select_top_genes,
    simulate_counts,
    stack_matrices,
)


@pytest.fixture(scope="module")
def populations():
    return build_populations(load_pbmc(), ["cell_type"], 800)


@pytest.fixture(scope="module")
def t_cell_population(populations):
    return populations[3]


def make_counts_graph_adata(matrices):
    adata = stack_matrices(matrices, group=range(len(matrices)))
    log_expression = np.log1p(1000 * adata.X.toarray() / adata.X.sum(axis=1)[:, None])
    adata.obsm["X_pca"] = sc.pp.pca(log_expression, 30)
    dm.pp.neighbors(adata)
    return adata


def compute_median_spreads(adata, **options):
    dm.tl.local_variability(adata, **options)
    return adata.obs.groupby("group")["local_variability"].median()


def test_local_spread_is_independent_of_depth_means_and_cell_count(populations):
    rng = np.random.default_rng(0)
    depth_factors = [3, 0.5, 1, 1]
    cell_counts = [300, 300, 40, 2000]
    matrices = []
    for population, factor, n_cells in zip(populations, depth_factors, cell_counts, strict=True):
        rescaled = population._replace(depths=population.depths * factor)
        matrices.append(simulate_counts(rescaled, n_cells, 0.4, rng))
    adata = make_counts_graph_adata(matrices)
    spreads = compute_median_spreads(adata)
    assert spreads.max() / spreads.min() < 1.1
    np.testing.assert_allclose(spreads, 0.4, rtol=0.07)
    # No cell stands out from its type as a spot, a core or a halo.
    type_spreads = spreads[adata.obs["group"]]
    np.testing.assert_allclose(adata.obs["local_variability"], type_spreads, rtol=0.12)


def test_inducing_variable_genes_does_not_raise_local_spread(t_cell_population):
    rng = np.random.default_rng(0)
    is_induced = np.arange(800) % 8 == 0
    spreads = np.where(is_induced, 0.8, 0.4)
    matrices = []
    for factor in (0, 4):
        profile = t_cell_population.profile * np.where(is_induced, factor, 1)
        population = t_cell_population._replace(profile=profile / profile.sum())
        matrices.append(simulate_counts(population, 600, spreads, rng))
    adata = make_counts_graph_adata(matrices)
    dm.tl.variability(adata, "group", reference=0, shared_genes=False)
    assert (dm.get.variability_df(adata)["ratio"] > 1.2).all()
    control, stimulated = compute_median_spreads(adata)
    assert stimulated / control == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("subsampling_range", [(5000, 10_000), (1000, 3000)])
def test_variable_type_has_its_true_ratio(populations, monkeypatch, subsampling_range):
    monkeypatch.setattr(spread_module, "_SUBSAMPLING_RANGE", subsampling_range)
    rng = np.random.default_rng(0)
    true_spreads = [0.6, 0.4, 0.4, 0.4]
    matrices = [
        simulate_counts(population, 600, spread, rng)
        for population, spread in zip(populations, true_spreads, strict=True)
    ]
    adata = make_counts_graph_adata(matrices)
    np.testing.assert_allclose(compute_median_spreads(adata), true_spreads, rtol=0.07)
    assert adata.obs["local_variability"].notna().all()


def test_counting_noise_alone_gives_a_low_uniform_value(populations):
    rng = np.random.default_rng(0)
    adata = make_counts_graph_adata([simulate_counts(item, 300, 0, rng) for item in populations])
    dm.tl.local_variability(adata)
    low, high = adata.obs["local_variability"].quantile([0.05, 0.95])
    assert high < 0.15
    assert high / low < 1.1


def make_real_graph_adata():
    adata = load_pbmc()
    log_expression = np.log1p(1000 * adata.X.toarray() / adata.X.sum(axis=1)[:, None])
    adata.obsm["X_pca"] = sc.pp.pca(log_expression[:, select_top_genes(adata.X, 1000)], 30)
    dm.pp.neighbors(adata)
    adata.obs["group"] = adata.obs["cell_type"]
    return adata


def test_real_types_differ_in_the_direction_of_the_test():
    adata = make_real_graph_adata()
    spreads = compute_median_spreads(adata)
    dm.tl.variability(adata, "group", reference="all_pairs")
    table = dm.get.variability_df(adata, measure="local_radius").query("pval < 0.05")
    assert len(table) >= 2
    ratios = spreads[table["group"]].to_numpy() / spreads[table["reference"]].to_numpy()
    assert ((ratios > 1) == (table["ratio"] > 1)).all()


def test_high_spread_region_is_detected_for_any_thread_count(t_cell_population):
    rng = np.random.default_rng(0)
    pseudotime = rng.random((1000, 1))
    shifts = pseudotime * rng.normal(0, 0.4, 800)
    has_high_spread = pseudotime > 0.8
    spreads = np.where(has_high_spread, 0.6, 0.4)
    counts = simulate_counts(t_cell_population, 1000, spreads, rng, shifts)
    adata = make_counts_graph_adata([counts])
    serial = dm.tl.local_variability(adata, n_jobs=1, copy=True).obs
    parallel = dm.tl.local_variability(adata, n_jobs=2, copy=True).obs
    assert roc_auc_score(has_high_spread, serial["local_variability"]) > 0.9
    assert serial.equals(parallel)


def test_batch_key_removes_batch_effects_under_integrated_graph(t_cell_population):
    rng = np.random.default_rng(0)
    adata = make_counts_graph_adata([simulate_counts(t_cell_population, 1200, 0.3, rng)])
    batch_shifts = rng.normal(0, 0.4, (6, 800))
    batches = np.arange(1200) % 6
    adata.obs["batch"] = batches
    adata.X = simulate_counts(t_cell_population, 1200, 0.3, rng, batch_shifts[batches])
    adata.uns["neighbors"]["params"]["use_rep"] = "X_harmony"
    with pytest.raises(ValueError, match="batch_key"):
        compute_median_spreads(adata)
    adata.obs["constant"] = 0
    assert compute_median_spreads(adata, batch_key="constant")[0] > 0.34
    np.testing.assert_allclose(compute_median_spreads(adata, batch_key="batch"), 0.3, rtol=0.05)


def test_many_small_batches_are_measured(t_cell_population):
    rng = np.random.default_rng(0)
    batches = np.arange(2000) // 40
    shifts = rng.normal(0, 0.3, (50, 800))[batches]
    adata = make_counts_graph_adata([simulate_counts(t_cell_population, 2000, 0.3, rng)])
    adata.X, adata.obs["batch"] = (
        simulate_counts(t_cell_population, 2000, 0.3, rng, shifts),
        batches,
    )
    np.testing.assert_allclose(compute_median_spreads(adata, batch_key="batch"), 0.3, rtol=0.06)
    assert adata.obs["local_variability"].notna().all()


def test_rare_shallow_type_does_not_change_the_other_cells():
    adata = make_real_graph_adata()
    expected = compute_median_spreads(adata)
    rng = np.random.default_rng(0)
    rare_counts = rng.poisson(300 * rng.dirichlet(np.full(adata.n_vars, 0.02)), (30, adata.n_vars))
    adata = ad.AnnData(
        stack_matrices([csr_array(adata.X), csr_array(rare_counts.astype(np.float32))]).X,
        obs={"group": [*adata.obs["group"], *["rare"] * 30]},
        obsm={"X_pca": np.vstack([adata.obsm["X_pca"], rng.normal(100, 1, (30, 30))])},
    )
    dm.pp.neighbors(adata)
    np.testing.assert_allclose(compute_median_spreads(adata)[expected.index], expected, rtol=0.04)


def test_shallow_panel_with_equal_spread_is_nearly_uniform(populations):
    rng = np.random.default_rng(0)
    panels = [
        item._replace(profile=item.profile[::5], depths=item.depths / 3) for item in populations
    ]
    adata = make_counts_graph_adata([simulate_counts(item, 400, 0.4, rng) for item in panels])
    dm.tl.local_variability(adata)
    low, high = adata.obs["local_variability"].quantile([0.05, 0.95])
    assert high / low < 1.15


def test_cells_without_a_batch_get_no_value(t_cell_population):
    counts = simulate_counts(t_cell_population, 200, 0.4, np.random.default_rng(0))
    adata = make_counts_graph_adata([counts])
    adata.obs["batch"] = [None] * 10 + ["a"] * 190
    dm.tl.local_variability(adata, batch_key="batch")
    assert adata.obs["local_variability"].isna().equals(adata.obs["batch"].isna())


def test_isolated_cell_is_nan_and_zero_depth_cell_is_not(t_cell_population):
    counts = simulate_counts(t_cell_population, 200, 0.4, np.random.default_rng(0))
    adata = make_counts_graph_adata([counts])
    adata.X.data[: adata.X.indptr[1]] = 0  # Cell 0 has no counts.
    weights = adata.obsp["connectivities"].tolil()
    weights[1] = weights[:, 1] = 0  # Cell 1 has no neighbors.
    adata.obsp["connectivities"] = weights.tocsr()
    dm.tl.local_variability(adata)
    assert np.flatnonzero(adata.obs["local_variability"].isna()).tolist() == [1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"key_added": "group"}, "exists and is not a scdensmap result"),
        ({"neighbors_key": "other"}, "dm.pp.neighbors"),
    ],
)
def test_invalid_option_raises_without_modifying_adata(t_cell_population, options, message):
    counts = simulate_counts(t_cell_population, 60, 0.4, np.random.default_rng(0))
    adata = make_counts_graph_adata([counts])
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=message):
        dm.tl.local_variability(adata, **options)
    assert take_snapshot(adata) == snapshot
