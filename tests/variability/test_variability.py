"""`tl.variability` in a representation, and behavior that also applies to counts."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.spatial.distance import cdist

import scdensmap as dm
from scdensmap._variability.estimators import coordinates
from tests.helpers import make_adata, make_clouds, run_variability, take_snapshot


def test_dispersion_matches_permdisp():
    from skbio import DistanceMatrix
    from skbio.stats.distance import permdisp

    adata = make_clouds([60, 90], [1, 1.2])
    points = adata.obsm["X_pca"]
    labels = adata.obs["group"].to_numpy()
    distance_matrix = DistanceMatrix(cdist(points, points))
    expected = permdisp(distance_matrix, labels, test="centroid", permutations=0, dimensions=12)
    group_distances = [
        coordinates.compute_centroid_distances(points[labels == label])[1] for label in (0, 1)
    ]
    f_statistic = stats.f_oneway(*group_distances).statistic
    np.testing.assert_allclose(f_statistic, expected["test statistic"], rtol=1e-6)

    reference_dispersion, tested_dispersion = (
        distances.mean() * np.sqrt(len(distances) / (len(distances) - 1))
        for distances in group_distances
    )
    table = run_variability(adata, "dispersion", reference=0)
    np.testing.assert_allclose(table["ratio"], tested_dispersion / reference_dispersion)


def compute_two_neighbor_radii(points):
    """Return the log of the root mean squared distance to the two nearest neighbors."""
    squared_distances = np.sort(cdist(points, points, "sqeuclidean"))[:, 1:3]
    return np.log(squared_distances.mean(axis=1)) / 2


def test_local_radius_and_influence_match_brute_force_jackknife():
    points = np.random.default_rng(0).standard_normal((20, 4))
    estimate = coordinates.estimate_local_radius(points, np.random.default_rng(0))
    expected_radii = compute_two_neighbor_radii(points)
    np.testing.assert_allclose(estimate.values, expected_radii)
    leave_one_out_sums = np.array(
        [compute_two_neighbor_radii(np.delete(points, i, axis=0)).sum() for i in range(20)]
    )
    pseudovalues = expected_radii.sum() - leave_one_out_sums
    np.testing.assert_allclose(
        estimate.influence - estimate.influence.mean(),
        pseudovalues - pseudovalues.mean(),
        atol=1e-9,
    )


def test_compact_substates_decrease_local_radius_and_increase_dispersion():
    adata = make_clouds([400, 400], [1, 0.4])
    adata.obsm["X_pca"][400:, :4] += 8 * np.eye(4)[np.arange(400) % 4]
    local_radius_ratio, dispersion_ratio = run_variability(adata, reference=0)["ratio"]
    assert local_radius_ratio < 0.6
    assert dispersion_ratio > 1.5


def test_rest_reference_is_geometric_mean_of_other_groups():
    table = run_variability(make_clouds([300, 3000, 300], [1, 4, 1 / 4]))
    np.testing.assert_allclose(table["ratio"], [1, 8, 1 / 8] * 2, rtol=0.05)
    for _, rows in table.groupby("measure"):
        np.testing.assert_allclose(rows["pval_adj"], stats.false_discovery_control(rows["pval"]))
    assert set(table["unit"]) == {"cells"}


def test_rest_reference_is_equal_for_both_measures():
    table = run_variability(make_clouds([500, 500, 500, 60], [1, 1, 1, 4]))
    np.testing.assert_allclose(table.loc[table["group"] == "0", "ratio"], 4 ** (-1 / 3), rtol=0.03)
    assert set(table["depth_correction"]) == {"none (depth unknown)"}


def test_paired_design_detects_effect_smaller_than_donor_variation():
    rng = np.random.default_rng(0)
    donors = np.repeat(np.arange(6), 300)
    is_treated = np.tile([False, True], 900)
    standard_deviations = np.exp(rng.normal(0, 0.5, 6))[donors] * np.where(is_treated, 1.2, 1)
    points = rng.standard_normal((1800, 12)) * standard_deviations[:, None]
    adata = make_adata(points, group="T", donor=donors, treated=is_treated)
    adata.obs["library"] = 2 * donors + is_treated
    paired = run_variability(adata, sample_key="donor", condition_key="treated")
    unpaired = run_variability(adata, sample_key="library", condition_key="treated")
    np.testing.assert_allclose([paired["ratio"], unpaired["ratio"]], 1.2, rtol=0.03)
    assert paired["pval"].max() < 1e-3
    assert unpaired["pval"].min() > 0.05
    expected = {"condition": "True", "reference": "False", "unit": "samples", "n_samples": 6}
    assert paired.loc[0, list(expected)].to_dict() == expected


def test_one_sample_per_arm_has_no_pvalue():
    adata = make_clouds([100, 100], [1, 2], donor=np.repeat([0, 1], 100))
    table = run_variability(adata, sample_key="donor")
    assert table["pval"].isna().all()
    assert table["note"].str.contains("fewer than 2 samples").all()


def test_group_below_min_cells_has_nan_row_and_no_effect_on_other_rows():
    adata = make_clouds([300, 300, 22, 5], [1, 2, 1, 1])
    table = run_variability(adata, "local_radius", reference=0)
    np.testing.assert_allclose(table["ratio"][:2], [2, 1], rtol=0.1)
    assert table.loc[2, ["n_cells", "note"]].tolist() == [5, "3 has fewer than 20 cells."]
    assert np.isnan(table.loc[2, "ratio"])
    two_group_table = run_variability(make_clouds([300, 300], [1, 2]), reference=0)
    assert table.loc[0, "ratio"] == two_group_table.loc[0, "ratio"]


def test_duplicate_cells_are_counted_once():
    adata = make_clouds([100, 100, 50], [1, 1, 0])
    duplicated = ad.concat([adata, adata[:100]], index_unique="-")
    table = run_variability(duplicated, reference=1)
    np.testing.assert_allclose(table["ratio"], run_variability(adata, reference=1)["ratio"])
    assert table.loc[1, "note"] == "2 has fewer than 20 distinct cells."


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
@pytest.mark.parametrize(
    ("labels", "expected_groups"),
    [
        (pd.Categorical(["a/b", "$x$", None], ["unused", "a/b", "$x$"]), ["a/b", "$x$"]),
        (np.array([10, 2, np.nan]), ["2", "10"]),
        (pd.array([True, False, None], "boolean"), ["False", "True"]),
    ],
)
def test_result_round_trips_for_any_label_dtype(labels, expected_groups, file_format, tmp_path):
    adata = make_clouds([60, 60, 60], [1, 2, 3], donor=np.arange(180) % 2)
    adata.obs["group"] = labels[adata.obs["group"].to_numpy()]
    table = run_variability(adata, sample_key="donor")
    assert table["group"].tolist() == expected_groups * 2
    np.testing.assert_allclose(sorted(table["ratio"]), [0.5, 0.5, 2, 2], rtol=0.15)
    del adata.obs["group"]  # anndata cannot write all of these label columns.
    path = tmp_path / f"cells.{file_format}"
    getattr(adata, f"write_{file_format}")(path)
    loaded = getattr(ad, f"read_{file_format}")(path)
    pd.testing.assert_frame_equal(dm.get.variability_df(loaded), table)
    assert len(dm.pl.variability(loaded, show=False)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"groupby": "leiden"}, "column"),
        ({"groupby": "constant"}, "nothing to compare"),
        ({"reference": "B"}, r"\['0', '1'\]"),
        ({"sample_key": "group"}, "different columns"),
        ({"counts_layer": "counts"}, "counts_layer"),
        ({"use_rep": "X_scvi"}, "X_pca"),
        ({"use_rep": None}, r"pass `use_rep`: one of .*X_pca"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"min_cells": 5}, "min_cells"),
        ({"genes": True}, "counts"),
    ],
    ids=str,
)
def test_invalid_option_raises_without_modifying_adata(options, message):
    adata = make_clouds([50, 50], [1, 1], constant="a")
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=message):
        dm.tl.variability(adata, **{"groupby": "group", "use_rep": "X_pca"} | options)
    assert take_snapshot(adata) == snapshot


def test_missing_result_error_names_required_tool():
    with pytest.raises(ValueError, match=r"dm\.tl\.variability"):
        dm.get.variability_df(make_clouds([5], [1]))


@pytest.mark.parametrize(("true_ratio", "cell_counts"), [(1, [400, 40]), (1.25, [200, 200])])
@pytest.mark.slow
def test_confidence_intervals_have_nominal_coverage_in_representation(true_ratio, cell_counts):
    rng = np.random.default_rng(0)
    n_groups = 800
    groups = np.repeat(np.arange(n_groups), sum(cell_counts))
    conditions = np.tile(np.repeat([0, 1], cell_counts), n_groups)
    scales = np.array([1, true_ratio])[conditions, None]
    points = rng.standard_t(8, (len(conditions), 6)) * scales
    adata = make_adata(points, group=groups, condition=conditions)
    table = run_variability(adata, condition_key="condition", reference=0)
    for _, rows in table.groupby("measure"):
        np.testing.assert_allclose(rows["ratio"].mean(), true_ratio, rtol=0.01)
        is_covered = (rows["ci_low"] < true_ratio) & (true_ratio < rows["ci_high"])
        assert 0.92 <= is_covered.mean() <= 0.98


def make_depth_noise_adata(depth_ratio, n_cells=2000):
    """Return two groups of `n_cells` with only noise, whose variance is the inverse depth."""
    rng = np.random.default_rng(0)
    depth_factors = np.repeat([1, depth_ratio], n_cells)
    depths = np.round(np.exp(rng.normal(7, 0.3, 2 * n_cells)) * depth_factors)
    points = rng.standard_normal((2 * n_cells, 30)) * depths[:, None] ** -0.5
    return make_adata(points, group=np.repeat([0, 1], n_cells), total_counts=depths)


@pytest.mark.parametrize("depth_ratio", [0.5, 0.93, 1.07, 2])
@pytest.mark.parametrize(
    "depth_column", ["total_counts", "rna:total_counts", "raw_sum", "nCount_Spatial"]
)
def test_depth_difference_causes_no_false_positive_in_representation(depth_ratio, depth_column):
    adata = make_depth_noise_adata(depth_ratio)
    adata.obs = adata.obs.rename(columns={"total_counts": depth_column})
    assert (run_variability(adata, reference=0, equalise_depth=False)["pval"] < 0.001).all()
    table = run_variability(adata, reference=0)
    assert not (table["pval"] < 0.05).any()
    has_no_ratio = table["ratio"].isna().all()
    assert has_no_ratio == table["note"].str.contains("depth").all()
    assert has_no_ratio == (depth_ratio in {0.5, 2})
    assert set(table["space"]) == {"X_pca, noise included"}


@pytest.mark.parametrize("normalize_totals", [lambda depths: np.full(len(depths), 1e4), np.log1p])
def test_normalized_totals_are_rejected_as_depth(normalize_totals):
    adata = make_depth_noise_adata(0.5, n_cells=100)
    adata.obs["total_counts"] = normalize_totals(adata.obs["total_counts"])
    table = run_variability(adata)
    assert table[["ratio", "depth"]].isna().all(axis=None)
    assert table["note"].str.contains("after normalizing").all()


@pytest.mark.parametrize("missing_value", [np.nan, "NA"])
def test_cells_with_missing_depth_are_used_and_reported(missing_value):
    adata = make_depth_noise_adata(1, n_cells=100)
    adata.obs["total_counts"] = [missing_value] * 10 + adata.obs["total_counts"].tolist()[10:]
    row = run_variability(adata).iloc[0]
    assert row["n_cells"] == row["n_used"] == 100
    assert row["note"] == "The depth is unknown for 10 of the cells in 0."


def test_arms_with_unequal_depth_variance_have_no_ratio():
    rng = np.random.default_rng(0)
    depths = np.round(np.exp(rng.normal(7, np.repeat([0.2, 0.8], 2000))))
    points = rng.standard_normal((4000, 30)) * depths[:, None] ** -0.5
    adata = make_adata(points, group=np.repeat([0, 1], 2000), total_counts=depths)
    assert run_variability(adata)["ratio"].isna().all()
