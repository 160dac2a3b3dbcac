import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import PathCollection

import scdensmap as dm
from tests.helpers import make_adata
from tests.plotting.helpers import INVALID_MATHTEXT
from tests.simulators.counts import load_pbmc


def get_row_labels(ax):
    """Return the y tick labels from top to bottom."""
    return [label.get_text() for label in reversed(ax.get_yticklabels())]


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_variability_draws_sorted_ratios_in_group_colors(adata, sample_key):
    adata.obs["donor"] = np.arange(600) % 4
    adata.obs["type"] = adata.obs["type"].cat.reorder_categories(["1", "2", "0"])
    adata.uns["type_colors"] = ["red", "green", "blue"]
    dm.tl.variability(adata, "type", use_rep="X_pca", sample_key=sample_key)
    ax = dm.pl.variability(adata, show=False)[0]
    assert get_row_labels(ax) == ["2", "1", "0"]
    intervals = ax.lines[1:7:2]
    assert [line.get_color() for line in intervals] == ["blue", "red", "green"]
    rows = dm.get.variability_df(adata, measure="local_radius").sort_values("ratio")
    np.testing.assert_allclose(
        np.exp([line.get_xdata() for line in intervals]), rows[["ci_low", "ci_high"]]
    )
    n_sample_markers = sum(len(markers.get_offsets()) for markers in ax.findobj(PathCollection))
    assert n_sample_markers == (24 if sample_key else 0)
    assert ("these cells only" in ax.figure.get_supxlabel()) == (sample_key is None)


def test_variability_keeps_conditions_adjacent_and_omits_rows_without_ratio(adata):
    adata.obs["dose"] = pd.Categorical.from_codes(np.arange(600) % 3, ["none", "low", "high"])
    adata.obs["type"] = np.where(np.arange(600) < 9, "rare", adata.obs["type"])
    adata.obsm["X_pca"][(adata.obs["dose"] == "high") & (adata.obs["type"] == "1")] *= 3
    dm.tl.variability(adata, "type", condition_key="dose", reference="none", use_rep="X_pca")
    ax = dm.pl.variability(adata, show=False)[0]
    assert get_row_labels(ax)[:2] == ["1: low", "1: high"]
    assert len(get_row_labels(ax)) == 6
    assert "rare: low and rare: high" in " ".join(ax.figure.get_supxlabel().split())
    filtered_ax = dm.pl.variability(adata, groups=[2, 1], conditions="high", show=False)[0]
    assert get_row_labels(filtered_ax) == ["2: high", "1: high"]
    dm.pl.variability(adata, groups="rare", return_fig=True).canvas.draw()


def test_count_based_plots_match_result_tables():
    adata = load_pbmc()[:900].copy()
    adata.var_names = INVALID_MATHTEXT + adata.var_names
    dm.tl.variability(adata, "cell_type", genes=True)
    axes = dm.pl.variability(adata, sort=False, show=False)
    rows = dm.get.variability_df(adata, measure="dispersion")[::-1]
    bar_widths = [bar.get_width() for bar in axes[2].patches]
    np.testing.assert_allclose(bar_widths, [*rows["spread"], *rows["spread_reference"]])
    assert "counts of" in axes[0].figure.get_supxlabel()

    genes_ax = dm.pl.variability_genes(adata, "T", n_genes=3, show=False)
    genes_ax.figure.canvas.draw()
    genes = dm.get.variability_genes_df(adata, "T").iloc[[0, 1, 2, -3, -2, -1]]
    assert [label.rstrip("*") for label in get_row_labels(genes_ax)] == list(genes["gene"])
    is_significant = genes["pval_adj"] < 0.05
    predicted_spreads = (genes["spread"] / genes["ratio"]).where(is_significant).replace(0, np.nan)
    expected_positions = genes["spread_reference"], genes["spread"], predicted_spreads
    for markers, expected in zip(genes_ax.collections[1:], expected_positions, strict=True):
        np.testing.assert_allclose(np.ma.filled(markers.get_offsets(), np.nan)[::-1, 0], expected)
    np.testing.assert_array_equal(genes_ax.collections[2].get_alpha()[::-1] == 1, is_significant)


def test_trend_curve_and_confidence_band_match_simulated_trend():
    rng = np.random.default_rng(0)
    time = rng.random(3000)
    standard_deviations = 1 + 2 * np.sin(np.pi * time)
    points = rng.standard_normal((3000, 20)) * standard_deviations[:, None]
    adata = make_adata(points, group="a", **{INVALID_MATHTEXT: time})
    dm.tl.variability(adata, "group", trend_key=INVALID_MATHTEXT, use_rep="X_pca")
    ax = dm.pl.variability(adata, show=False)
    ax.figure.canvas.draw()
    x, y = ax.lines[0].get_data()
    expected_y = np.sqrt(19.5) * (1 + 2 * np.sin(np.pi * x))
    np.testing.assert_allclose(y, expected_y, rtol=0.04)
    band = ax.collections[1].get_paths()[0]
    expected_curve = np.column_stack([x, expected_y])
    assert band.contains_points(expected_curve[1:-1]).mean() > 0.7


def test_variability_names_limiting_factor_and_effective_gene_count():
    adata = load_pbmc()[:900].copy()
    dm.tl.variability(adata, "cell_type", groups=["T", "B"])
    ratios = adata.uns["variability"]["ratios"]
    ratios["limiting_factor"] = np.where(ratios["group"] == "B", "ambient RNA", "none")
    ratios["n_effective_genes"] = np.where(ratios["group"] == "B", 80.2, 120.0)
    axes = dm.pl.variability(adata, groups=["B", "T"], show=False)
    assert [(text.get_text(), text.xy[1]) for text in axes[1].texts] == [("† ambient RNA", 1)]
    caption = " ".join(axes[0].figure.get_supxlabel().split())
    assert "effectively 80 to 120 genes" in caption
    assert "†" in caption
    caption = dm.pl.variability(adata, groups="T", return_fig=True).get_supxlabel()
    assert "effectively 120 genes" in caption
    assert "†" not in caption


def test_variability_draws_gene_set_means():
    adata = load_pbmc()[:900].copy()
    ribosomal_genes = adata.var_names[adata.var_names.str.match(r"RP[LS]\d")]
    gene_sets = {"ribosomal": ribosomal_genes, "small": ["LYZ"]}
    dm.tl.variability(adata, "cell_type", groups="T", gene_sets=gene_sets)
    ax = dm.pl.variability(adata, sort=False, show=False)[3]
    ax.figure.canvas.draw()
    rows = dm.get.variability_df(adata, measure="dispersion").dropna(subset="ratio")
    for markers, column in zip(ax.collections[1:], ["mean_reference", "mean"], strict=True):
        np.testing.assert_allclose(markers.get_offsets()[::-1, 0], rows[column])
