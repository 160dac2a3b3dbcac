"""The order of labels, the alignment of Series, and the containers that options accept."""

import numpy as np
import pandas as pd
import pytest
from matplotlib.figure import Figure
from pandas.testing import assert_frame_equal

import scdensmap as dm
from scdensmap._io.labels import read_factor, to_categorical
from tests.biological_maps import make_count_adata
from tests.helpers import (
    compute_embedding,
    make_adata,
    make_clouds,
    make_mixture_adata,
    run_variability,
)
from tests.simulators.counts import load_pbmc

ORDERED_LABELS = [
    [7.25, 7.5, 10.0],
    [-7, -1, 0, 2],
    [1e-9, 2.5e-8, 1e-6, 0.001],
    ["-7", "-1", "7.25", "7.5", "10"],
    ["E6.75", "E7", "E7.25", "E7.5", "E10"],
    ["day -7", "day -1", "day 2"],
    ["donor-1", "donor-2", "donor-10"],
    ["sample.1", "sample.2", "sample.10"],
]


@pytest.mark.parametrize("labels", ORDERED_LABELS, ids=str)
@pytest.mark.parametrize("conversion", ["none", "pandas", "anndata"])
def test_levels_are_sorted_by_numeric_value(labels, conversion):
    indices = np.random.default_rng(0).permutation(40) % len(labels)
    adata = make_adata(np.zeros((40, 2)), label=np.array(labels)[indices])
    assert list(to_categorical(adata.obs["label"]).categories) == labels
    if conversion == "pandas":
        adata.obs["label"] = adata.obs["label"].astype("category")
    elif conversion == "anndata":
        adata.strings_to_categoricals()
    np.testing.assert_array_equal(read_factor(adata, "label", "groupby").codes, indices)


@pytest.mark.parametrize(
    ("categories", "is_ordered"), [(["stim", "ctrl"], False), ([2, 1], False), (["-1", "-7"], True)]
)
def test_custom_category_order_is_kept(categories, is_ordered):
    labels = pd.Categorical(categories[::-1] * 2, categories, is_ordered)
    factor = read_factor(make_adata(np.zeros((4, 2)), label=labels), "label", "groupby")
    assert factor.levels == list(map(str, categories))


@pytest.mark.parametrize("days", [[7.25, 7.5], [-7, -1], np.float32([7.15, 7.3])], ids=str)
def test_baseline_is_the_smaller_number(days):
    adata = make_clouds([200, 200], [1, 2], day=np.repeat(days, 200))
    adata.obs["group"] = "T"
    for options in {}, {"reference": float(str(days[0]))}:
        row = run_variability(adata, "dispersion", condition_key="day", **options).iloc[0]
        assert row["reference"] == str(days[0])
        np.testing.assert_allclose(row["ratio"], 2, rtol=0.05)


@pytest.mark.parametrize(
    ("index_kind", "message"),
    [("repeated", "repeats '"), ("renamed", "lacks '"), ("integer", "lacks '")],
)
def test_reordered_mask_without_matching_names_is_refused(index_kind, message):
    adata = make_clouds([100, 100], [1, 1])
    if index_kind == "repeated":
        adata.obs.index = (np.arange(200) % 100).astype(str)
    mask = pd.Series(np.arange(200) % 4 > 0, adata.obs_names)
    if index_kind == "renamed":
        mask = mask.rename({"7": "other"})
    elif index_kind == "integer":
        mask = mask.reset_index(drop=True)
    expected = run_variability(adata, mask_obs=mask.to_numpy())
    assert_frame_equal(run_variability(adata, mask_obs=mask), expected)
    with pytest.raises(ValueError, match=message):
        run_variability(adata, mask_obs=mask[::-1])


def test_reordered_gene_mask_with_repeated_names_is_refused():
    adata = load_pbmc()
    adata.var.index = adata.var_names[[0, *range(adata.n_vars - 1)]]
    mask = pd.Series(np.arange(adata.n_vars) < 5000, adata.var_names)
    with pytest.raises(ValueError, match=f"repeats '{adata.var_names[0]}'"):
        dm.tl.variability(adata, "cell_type", mask_var=mask[::-1])


def test_initial_positions_and_marker_sizes_are_matched_by_name():
    adata = make_mixture_adata()
    table = pd.DataFrame(np.random.default_rng(0).random((adata.n_obs, 2)), adata.obs_names)
    expected = compute_embedding(adata, init_pos=table.to_numpy(), maxiter=5)
    dm.tl.densmap(adata, init_pos=table[::-1], maxiter=5)
    np.testing.assert_array_equal(adata.obsm["X_densmap"], expected)
    superset = pd.concat([pd.Series({"filtered cell": 1.0}), table[0]])
    sizes = [
        dm.pl.densmap(adata, size=size, ax=Figure().add_subplot(), show=False)
        .collections[0]
        .get_sizes()
        for size in (table[0].to_numpy(), table[0][::-1], superset)
    ]
    assert len(sizes[0]) == adata.n_obs
    np.testing.assert_array_equal(sizes[1:], [sizes[0], sizes[0]])


@pytest.mark.parametrize("container", [pd.Index, pd.Series, np.array, tuple, iter])
def test_covariates_accept_any_sequence(container, tmp_path):
    donors = np.arange(400) // 50
    adata = make_clouds([200, 200], [1, 2], donor=donors, age=donors**2 % 5, sex=donors % 2)
    expected = run_variability(adata, sample_key="donor", covariates=["age", "sex"])
    actual = run_variability(adata, sample_key="donor", covariates=container(["age", "sex"]))
    assert_frame_equal(actual, expected)
    adata.write_h5ad(tmp_path / "cells.h5ad")


def test_local_variability_accepts_covariates_as_an_index():
    adata = make_count_adata()
    with pytest.warns(UserWarning, match="`covariates` has no effect"):
        dm.tl.local_variability(adata, covariates=pd.Index(["age", "sex"]))
    donors = np.arange(adata.n_obs) % 8
    adata.obs = adata.obs.assign(donor=donors, age=donors**2 % 5, sex=donors % 3 == 0)
    options = {"condition_key": "half", "sample_key": "donor"}
    dm.tl.local_variability(adata, covariates=pd.Index(["age", "sex"]), **options)
    assert adata.uns["local_variability_ratio"]["params"]["covariates"] == ["age", "sex"]


@pytest.mark.parametrize(("n_pcs", "expected_ratio"), [(None, 2.3), (4, 1)])
def test_use_rep_ignores_the_options_of_the_graph(n_pcs, expected_ratio):
    points = np.random.default_rng(0).standard_normal((1000, 16))
    points[500:, 4:] *= 2.6  # The root mean square over all 16 dimensions is 2.3.
    adata = make_adata(points, group=np.arange(1000) // 500)
    expected = run_variability(adata, "dispersion", reference=0, n_pcs=n_pcs)
    dm.pp.neighbors(adata, use_rep="X_pca", n_pcs=3, metric="cosine")
    actual = run_variability(adata, "dispersion", reference=0, n_pcs=n_pcs)
    assert_frame_equal(actual, expected)
    np.testing.assert_allclose(actual["ratio"], expected_ratio, rtol=0.05)
    assert ("first 4 dimensions" in actual["space"][0]) == (n_pcs == 4)
    expected_record = {"use_rep": "X_pca", "n_dims": n_pcs or 0, "metric": "euclidean"}
    assert adata.uns["variability"]["space"] == expected_record
