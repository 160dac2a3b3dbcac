import anndata as ad
import numpy as np
import pandas as pd
import pytest
from scipy.sparse import csr_matrix
from scipy.spatial.distance import pdist

import scdensmap as dm
from tests.plotting.helpers import INVALID_MATHTEXT, get_figure_text


def simulate_markers(n_markers=4, n_cells=(300, 300), n_donors=6, *, is_paired=True):
    """Return skewed markers whose means differ between conditions, and spreads between donors."""
    rng = np.random.default_rng(0)
    donor_scales = np.exp(rng.normal(0, 0.1 if n_donors > 1 else 0, (2 * n_donors, n_markers)))
    blocks, labels = [], []
    for index, size in enumerate(n_cells):
        means = rng.normal(0, 3, n_markers)
        for donor in np.arange(n_donors) + (0 if is_paired else index * n_donors):
            blocks.append(means + donor_scales[donor] * rng.gamma(2, size=(size, n_markers)))
            labels += [("cells", "abc"[index], str(donor))] * size
    obs = pd.DataFrame(labels, columns=["group", "condition", "donor"]).rename(index=str)
    return ad.AnnData(np.vstack(blocks), obs=obs)


def compute_marker_table(adata, **options):
    defaults = {"groupby": "condition", "reference": "a", "use_rep": "X", "genes": True}
    dm.tl.variability(adata, **defaults | options, n_jobs=1)
    return dm.get.variability_genes_df(adata).set_index("gene").sort_index(kind="stable")


def scale_marker(adata, cells, marker, factor):
    adata.X[np.asarray(cells), marker] *= factor


def test_spread_is_scaled_gini_mean_difference():
    adata = simulate_markers(n_donors=1)
    table = compute_marker_table(adata)
    for suffix, values in (("", adata.X[300:]), ("_reference", adata.X[:300])):
        expected = [pdist(column[:, None]).mean() * np.sqrt(np.pi) / 2 for column in values.T]
        np.testing.assert_allclose(table[f"spread{suffix}"], expected)
        np.testing.assert_allclose(table[f"mean{suffix}"], values.mean(axis=0))
    np.testing.assert_allclose(table["ratio"], table["spread"] / table["spread_reference"])


@pytest.mark.parametrize(
    ("n_cells", "n_donors", "is_paired"),
    [((200, 200), 1, True), ((30, 300), 1, True), ((30, 200), 6, True), ((30, 200), 4, False)],
)
def test_null_with_unequal_means_is_calibrated(n_cells, n_donors, is_paired):
    adata = simulate_markers(600, n_cells, n_donors, is_paired=is_paired)
    table = compute_marker_table(adata, sample_key="donor" if n_donors > 1 else None)
    assert 0.02 < (table["pval"] < 0.05).mean() < 0.08
    assert np.log(table["ratio"]).mean() == pytest.approx(0, abs=0.025)


def test_paired_conditions_recover_ratio_of_one_marker():
    adata = simulate_markers()
    scale_marker(adata, adata.obs["condition"] == "b", 1, 1.5)
    table = compute_marker_table(
        adata, groupby="group", condition_key="condition", sample_key="donor"
    )
    np.testing.assert_allclose(table["ratio"], [1, 1.5, 1, 1], rtol=0.08)
    assert list(table["pval_adj"] < 0.01) == [False, True, False, False]
    assert table.loc["1", "share"] == pytest.approx(1, abs=0.2)


@pytest.mark.parametrize(
    ("reference", "expected"), [("rest", [0.5, 0.5, 4]), ("all_pairs", [1, 4, 4])]
)
def test_rest_and_all_pairs(reference, expected):
    adata = simulate_markers(n_cells=(300, 300, 300))
    scale_marker(adata, adata.obs["condition"] == "c", 0, 4)
    table = compute_marker_table(adata, reference=reference, sample_key="donor")
    np.testing.assert_allclose(table.loc["0", "ratio"], expected, rtol=0.08)


def test_covariate_removes_partly_confounded_effect():
    adata = simulate_markers(n_donors=12, is_paired=False)
    adata.obs["is_old"] = adata.obs["donor"].astype(int).isin([0, 1, 2, *range(12, 21)])
    scale_marker(adata, adata.obs["is_old"], 0, 4)
    ratios = [
        compute_marker_table(adata, sample_key="donor", covariates=covariates).loc["0", "ratio"]
        for covariates in (None, "is_old")
    ]
    np.testing.assert_allclose(ratios, [2, 1], rtol=0.12)


def test_trend_separates_change_in_spread_from_change_in_mean():
    adata = simulate_markers(n_cells=(3000,), n_donors=1)
    adata.obs["time"] = time = np.linspace(0, 1, 3000)
    adata.X -= adata.X.mean(axis=0)
    scale_marker(adata, time > 2 / 3, 0, 2)
    adata.X[:, 1] += 50 * time**2
    table = compute_marker_table(adata, reference="rest", trend_key="time")
    np.testing.assert_allclose(table.loc["0", "ratio"], [0.5**0.5, 0.5**0.5, 2], rtol=0.12)
    np.testing.assert_allclose(table.loc["1", "ratio"], 1, rtol=0.12)
    assert len(dm.pl.variability_genes(adata, show=False)) == 3


def test_batch_shift_is_not_spread():
    adata = simulate_markers(n_cells=(2000, 2000), n_donors=1)
    adata.obs["batch"] = (np.arange(4000) % 2).astype(str)
    adata.X[2001::2] += 10
    np.testing.assert_allclose(compute_marker_table(adata, batch_key="batch")["ratio"], 1, rtol=0.1)


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_constant_marker_has_no_test_and_leaves_the_rest(sample_key):
    adata = simulate_markers(n_cells=(200, 200, 200))
    adata.X[:, 0] = 0.1
    adata.X[adata.obs["condition"] == "c", 1] = 0.1
    table = compute_marker_table(adata, reference="rest", sample_key=sample_key)
    assert table.loc["0", "pval"].isna().all()
    assert (table.loc["0", ["spread", "score"]] == 0).all(axis=None)
    np.testing.assert_allclose(table.loc["1", "ratio"], [1, 1, np.nan], rtol=0.1)
    dm.pl.variability_genes(adata, by="share", return_fig=True).canvas.draw()


def test_unequal_recorded_depth_gives_no_test():
    adata = simulate_markers(n_donors=1)
    adata.obs["total_counts"] = np.random.default_rng(0).poisson(np.repeat([50, 200], 300))
    with pytest.raises(ValueError, match="No gene could be tested"):
        compute_marker_table(adata)
    assert compute_marker_table(adata, equalise_depth=False)["pval"].notna().all()


def test_markers_are_independent_of_slot_and_graph_metric():
    adata = simulate_markers(n_donors=1)
    expected = compute_marker_table(adata)
    adata.uns["neighbors"] = {"params": {"use_rep": "X", "metric": "cosine"}}
    pd.testing.assert_frame_equal(compute_marker_table(adata), expected)
    assert adata.uns["variability"]["space"]["metric"] == "euclidean"
    adata.layers["arcsinh"], adata.X = csr_matrix(adata.X), None
    pd.testing.assert_frame_equal(compute_marker_table(adata, use_rep="layers.arcsinh"), expected)


def test_invalid_options_name_the_next_step():
    adata = simulate_markers(n_donors=1)
    adata.obsm["X_pca"] = adata.X
    with pytest.raises(ValueError, match=r"each marker of `X`.*use_rep"):
        compute_marker_table(adata, use_rep="X_pca")
    with pytest.raises(ValueError, match=r"`gene_symbols` must be a column.*'antigen'"):
        compute_marker_table(adata, gene_symbols="antigen")


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_stored_markers_are_plotted_as_ratios(tmp_path, file_format):
    adata = simulate_markers()
    adata.var["antigen"] = [INVALID_MATHTEXT, "CD4", "CD4", None]
    scale_marker(adata, adata.obs["condition"] == "b", 0, 2)
    table = compute_marker_table(adata, sample_key="donor", gene_symbols="antigen")
    assert set(table.index) == {INVALID_MATHTEXT, "CD4 (1)", "CD4 (2)", "3"}
    path = tmp_path / f"markers.{file_format}"
    getattr(adata, f"write_{file_format}")(path)
    ax = dm.pl.variability_genes(getattr(ad, f"read_{file_format}")(path), show=False)
    ax.figure.canvas.draw()
    names = [label.get_text() for label in ax.get_yticklabels()]
    assert names[-1] == INVALID_MATHTEXT
    np.testing.assert_allclose(np.exp(ax.collections[1].get_offsets()[:, 0]), table["ratio"][names])
    assert "per 10,000" not in get_figure_text(ax.figure)
