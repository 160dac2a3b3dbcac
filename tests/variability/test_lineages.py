"""Trends along lineages, as Slingshot, Palantir and CellRank store them."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest

import scdensmap as dm
from scdensmap._variability.lineages import select_lineage_cells
from tests.helpers import make_adata, take_snapshot

N_CELLS = 1200
NAMES = ["ery", "mono"]


def make_branching_adata():
    """Return a trunk that splits at time 0.4. Only the fate "mono" has a peak, at time 0.7."""
    rng = np.random.default_rng(0)
    times, is_mono = rng.random(N_CELLS), rng.random(N_CELLS) < 0.3
    is_trunk = times < 0.4
    spreads = 1 + is_mono * np.exp(-(((times - 0.7) / 0.08) ** 2) / 2)
    points = rng.standard_normal((N_CELLS, 20)) * spreads[:, None]
    points += (20 * np.maximum(times - 0.4, 0) * is_mono)[:, None]
    adata = make_adata(points, time=times, group="a")
    is_member = np.column_stack([is_trunk | ~is_mono, is_trunk | is_mono])
    probabilities = np.where(is_trunk, 0.3, np.where(is_mono, 0.9, 0.1))
    probabilities = np.column_stack([1 - probabilities, probabilities])
    adata.obsm["fates"] = pd.DataFrame(probabilities, adata.obs_names, NAMES)
    adata.obsm["masks"] = pd.DataFrame(is_member, adata.obs_names, NAMES)
    pseudotimes = np.where(is_member, times[:, None] * [1, 10], np.nan)
    adata.obsm["pseudotimes"] = pd.DataFrame(pseudotimes, adata.obs_names, NAMES).iloc[:, ::-1]
    return adata


def run_trend(adata, groupby, trend_key, **options):
    dm.tl.variability(adata, groupby, trend_key=trend_key, use_rep="X_pca", **options)
    return dm.get.variability_df(adata, measure="dispersion").set_index("group")


@pytest.mark.parametrize(
    ("groupby", "trend_key", "expected_position"),
    [("fates", "time", 0.7), ("masks", "pseudotimes", 7), (None, "pseudotimes", 7)],
)
def test_peak_is_found_only_on_its_lineage(groupby, trend_key, expected_position):
    adata = make_branching_adata()
    table = run_trend(adata, groupby, trend_key)
    assert table["n_cells"].to_dict() == adata.obsm["masks"].sum().to_dict()
    assert table.loc["mono", "pval_overall"] < 1e-4
    assert table.loc["ery", "pval_overall"] > 0.05
    np.testing.assert_allclose(table.loc["mono", "peak_position"], expected_position, rtol=0.05)


@pytest.mark.parametrize("source", ["cellrank", "palantir", None])
def test_lineage_names_of_an_array(source):
    adata = make_branching_adata()
    adata.obsm["lineages_fwd"] = adata.obsm["fates"].to_numpy()
    if source == "cellrank":
        adata.obs["term_states_fwd"] = pd.Categorical([None] * N_CELLS, NAMES)
    elif source == "palantir":
        adata.uns["lineages_fwd_columns"] = np.array(NAMES)
    expected = NAMES[1] if source else "Lineage 2"
    table = run_trend(adata, "lineages_fwd", "time", groups=expected)
    assert table["n_cells"].to_dict() == {expected: adata.obsm["masks"]["mono"].sum()}


def test_lineage_that_ends_early_gets_no_later_cells():
    times = np.linspace(0, 1, 5000)
    weights = np.where(times < 0.005, 0.9, 0.01)
    np.testing.assert_array_equal(select_lineage_cells(weights, times), times < 0.005)


def test_lineage_without_cells_gets_a_note():
    adata = make_branching_adata()
    adata.obsm["fates"]["ery"] = 0.0
    assert run_trend(adata, "fates", "time", groups="ery").loc["ery", "note"] == "ery has no cells."


@pytest.mark.parametrize("file_format", ["h5ad", pytest.param("zarr", marks=pytest.mark.slow)])
def test_saved_lineage_result_plots_and_detects_changed_weights(file_format, tmp_path):
    adata = make_branching_adata()
    expected = run_trend(adata, "fates", "pseudotimes", groups="mono")
    path = tmp_path / f"cells.{file_format}"
    getattr(adata, f"write_{file_format}")(path)
    loaded = getattr(ad, f"read_{file_format}")(path)
    actual = dm.get.variability_df(loaded, measure="dispersion").set_index("group")
    pd.testing.assert_frame_equal(actual, expected)
    assert dm.pl.variability(loaded, show=False).get_title().startswith("mono\nMaximum at")
    loaded.obsm["fates"] = 1 - loaded.obsm["fates"]
    with pytest.warns(UserWarning, match="have changed"):
        dm.get.variability_df(loaded)


@pytest.mark.parametrize(
    ("groupby", "trend_key", "message"),
    [
        (None, None, "omitted only with `trend_key`"),
        ("fates", None, "need a pseudotime"),
        ("group", "pseudotimes", "must be omitted"),
        ("X_pca", "time", "negative values"),
        ("fates", "X_pca", "one for each lineage"),
        ("labels", "time", "must be numeric"),
    ],
)
def test_invalid_lineages_raise_without_modifying_adata(groupby, trend_key, message):
    adata = make_branching_adata()
    adata.obsm["labels"] = adata.obs[["group"]]
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=message):
        run_trend(adata, groupby, trend_key)
    assert take_snapshot(adata) == snapshot
