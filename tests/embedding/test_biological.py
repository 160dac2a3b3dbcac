"""The layout of `radius="biological"`, against a known spread in place of the estimator's."""

from functools import cache

import numpy as np
import pytest
import scanpy as sc

import scdensmap as dm
from tests.helpers import (
    compute_correlation,
    compute_embedding,
    compute_group_spacings,
    compute_group_widths,
    compute_purity,
    compute_spacings,
    get_original_radii,
    run_variability,
)
from tests.simulators.counts import (
    build_populations,
    load_pbmc,
    simulate_counts,
    stack_matrices,
    thin_counts,
)

METHODS = ["densmap", "densne"]
CELL_COUNTS = (900, 400, 150, 250)
DEPTH_FRACTIONS = (1, 0.9, 0.4, 0.6)
MAX_NULL_RANGE = 1.12


@cache
def _build_cached_adata(planted_spread):
    rng = np.random.default_rng(0)
    populations = build_populations(load_pbmc(), ["cell_type"], 800)
    spreads = [0.4, planted_spread, 0.4, 0.4]
    matrices = [
        thin_counts(simulate_counts(population, n_cells, spread, rng), fraction, rng)
        for population, n_cells, spread, fraction in zip(
            populations, CELL_COUNTS, spreads, DEPTH_FRACTIONS, strict=True
        )
    ]
    adata = stack_matrices(matrices, group=list("abcd"), truth=spreads)
    log_expression = np.log1p(1000 * adata.X.toarray() / adata.X.sum(axis=1)[:, None])
    adata.obsm["X_pca"] = sc.pp.pca(log_expression, 20)
    dm.pp.neighbors(adata)
    return adata


@pytest.fixture
def make_typed_adata(monkeypatch):
    """Returns a factory of four types with unlike counts and depths, of which "b" is planted.

    The local variability is `obs["truth"]`, so that the tests measure only the layout.
    """

    def make_adata(planted_spread=0.4):
        adata = _build_cached_adata(planted_spread).copy()
        monkeypatch.setattr(
            "scdensmap._tools._biological.run_local_estimate",
            lambda *_: adata.obs["truth"].to_numpy(),
        )
        return adata

    return make_adata


def compute_range(values):
    return values.max() / values.min()


def assert_planted_ratio(values):
    other_values = np.delete(values, 1)
    assert compute_range(other_values) < MAX_NULL_RANGE
    assert values[1] / np.exp(np.log(other_values).mean()) == pytest.approx(1.5, abs=0.15)


@pytest.mark.parametrize("method", METHODS)
def test_equal_spread_gives_equal_spacing(make_typed_adata, method):
    adata = make_typed_adata()
    default_positions = compute_embedding(adata, method)
    assert compute_range(compute_group_spacings(default_positions, adata.obs["group"])) > 1.5
    positions = compute_embedding(adata, method, radius="biological")
    assert compute_range(compute_group_spacings(positions, adata.obs["group"])) < MAX_NULL_RANGE


@pytest.mark.parametrize("method", METHODS)
def test_null_has_no_depth_dependent_halo(make_typed_adata, method):
    adata = make_typed_adata()
    spacings = compute_spacings(compute_embedding(adata, method, radius="biological"))
    depths = adata.X.sum(axis=1)
    for cells in adata.obs.groupby("group").indices.values():
        is_shallow = depths[cells] < np.median(depths[cells])
        ratio = np.median(spacings[cells][is_shallow]) / np.median(spacings[cells][~is_shallow])
        assert 1 / MAX_NULL_RANGE < ratio < MAX_NULL_RANGE


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_components", [1, 2, 3])
def test_spacing_is_proportional_to_spread(make_typed_adata, method, n_components):
    adata = make_typed_adata(0.6)
    positions = compute_embedding(adata, method, radius="biological", n_components=n_components)
    assert_planted_ratio(compute_group_spacings(positions, adata.obs["group"]))


@pytest.mark.parametrize("dens_lambda", [0.5, 8, "auto"])
def test_slope_is_independent_of_lambda(make_typed_adata, dens_lambda):
    adata = make_typed_adata(0.6)
    positions = compute_embedding(adata, radius="biological", dens_lambda=dens_lambda)
    assert_planted_ratio(compute_group_spacings(positions, adata.obs["group"]))


@pytest.mark.parametrize("method", METHODS)
def test_recall_and_purity_match_default_map(make_typed_adata, method):
    adata = make_typed_adata(0.6)
    scores = {}
    for radius in "graph", "biological":
        getattr(dm.tl, method)(adata, radius=radius)
        purity = compute_purity(adata.obsm[f"X_{method}"], adata.obs["group"]).mean()
        scores[radius] = np.array([dm.tl.embedding_quality(adata, method)["recall"], purity])
    assert (scores["biological"] > scores["graph"] - 0.015).all()


@pytest.mark.parametrize("method", METHODS)
def test_zero_lambda_gives_plain_embedding(make_typed_adata, method):
    adata = make_typed_adata(0.6)
    actual = compute_embedding(adata, method, radius="biological", dens_lambda=0)
    np.testing.assert_array_equal(actual, compute_embedding(adata, method, dens_lambda=0))


def test_layout_is_independent_of_graph_radii_and_threads(make_typed_adata):
    adata = make_typed_adata(0.6)
    del adata.obsm["X_pca"]
    expected = compute_embedding(adata, radius="biological", n_jobs=1)
    adata.obsp["distances"].data **= 2
    actual = compute_embedding(adata, radius="biological", n_jobs=3)
    np.testing.assert_array_equal(actual, expected)


@pytest.mark.parametrize("method", METHODS)
def test_missing_and_zero_spreads_give_finite_radii(make_typed_adata, method):
    adata = make_typed_adata()
    adata.obs["truth"] = adata.obs["group"].map({"a": 0.4, "b": 0.4, "c": np.nan, "d": 0.0})
    getattr(dm.tl, method)(adata, radius="biological")
    expected_spreads = np.where(adata.obs["group"] == "d", 0.1, 0.4)
    np.testing.assert_allclose(
        get_original_radii(adata, method), 2 * np.log(expected_spreads), 1e-6
    )
    spacings = compute_group_spacings(adata.obsm[f"X_{method}"], adata.obs["group"])
    assert compute_range(spacings / [0.4, 0.4, 0.4, 0.1]) < MAX_NULL_RANGE


@pytest.mark.parametrize("n_cells", [3, 17])
def test_tiny_graph_gives_finite_positions(make_typed_adata, monkeypatch, n_cells):
    adata = make_typed_adata()[:n_cells].copy()
    monkeypatch.setattr(
        "scdensmap._tools._biological.run_local_estimate",
        lambda *_: np.linspace(0.2, 0.6, n_cells),
    )
    dm.pp.neighbors(adata, n_neighbors=3)
    assert np.isfinite(compute_embedding(adata, radius="biological")).all()


@pytest.mark.parametrize("method", METHODS)
def test_scale_by_gives_equal_widths_in_null(make_typed_adata, method):
    adata = make_typed_adata()
    positions = compute_embedding(adata, method, radius="biological", scale_by="group")
    assert compute_range(compute_group_widths(positions, adata.obs["group"])) < MAX_NULL_RANGE


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("n_components", [2, 3])
def test_scale_by_draws_dispersion_as_width(make_typed_adata, method, n_components):
    adata = make_typed_adata(0.6)
    getattr(dm.tl, method)(adata, radius="biological", scale_by="group", n_components=n_components)
    assert_planted_ratio(compute_group_widths(adata.obsm[f"X_{method}"], adata.obs["group"]))
    np.testing.assert_allclose(
        get_original_radii(adata, method), 2 * np.log(adata.obs["truth"]), 1e-6
    )
    assert "variability" not in adata.uns


@pytest.mark.parametrize("groups", ["ab", "abcd"])
def test_size_table_agrees_with_variability(make_typed_adata, groups):
    adata = make_typed_adata(0.6)
    adata.obs["group"] = adata.obs["group"].where(adata.obs["group"].isin(list(groups)))
    dm.tl.densmap(adata, radius="biological", scale_by="group")
    dispersions = adata.uns["densmap"]["sizes"].set_index("group")["true_spread"]
    np.testing.assert_allclose(dispersions, [0.4, 0.6, 0.4, 0.4][: len(groups)], rtol=0.1)
    table = run_variability(adata, "dispersion").set_index("group")
    for group, ratio in table["ratio"].items():
        rest = np.exp(np.log(dispersions.drop(group)).mean())
        assert dispersions[group] / rest == pytest.approx(ratio, rel=0.01)


def test_scale_by_skips_group_without_dispersion(make_typed_adata):
    adata = make_typed_adata()
    adata.X = adata.X.multiply((adata.obs["group"] != "c").to_numpy()[:, None]).tocsr()
    dm.tl.densmap(adata, radius="biological", scale_by="group")
    assert adata.uns["densmap"]["sizes"]["group"].tolist() == ["a", "b", "d"]


@pytest.mark.filterwarnings("ignore:.*could not be drawn to scale")
def test_scale_by_does_not_sort_cells_by_random_label(make_typed_adata):
    adata = make_typed_adata()
    adata.obs["random"] = np.where(np.random.default_rng(0).random(adata.n_obs) < 0.1, "x", "y")
    spacings = compute_spacings(compute_embedding(adata, radius="biological", scale_by="random"))
    standard_error = adata.n_obs**-0.5
    assert abs(compute_correlation(spacings, adata.obs["random"] == "x")) < 4 * standard_error


def test_sweep_scores_against_spread(make_typed_adata):
    adata = make_typed_adata(0.6)
    scores = dm.tl.lambda_sweep(adata, [0, 2], radius="biological")
    dm.tl.densmap(adata, radius="biological")
    np.testing.assert_array_equal(adata.obsm["lambda_sweep_1"], adata.obsm["X_densmap"])
    expected = dm.tl.embedding_quality(adata, "densmap")
    for name in "density", "recall", "spacing_error":
        assert scores[name][1] == pytest.approx(expected[name], abs=1e-3)


def test_sweep_chooses_smallest_spacing_error_in_null(make_typed_adata):
    scores = dm.tl.lambda_sweep(make_typed_adata(), [0, 0.001, 2], radius="biological")
    assert scores["chosen"].tolist() == [False, False, True]
