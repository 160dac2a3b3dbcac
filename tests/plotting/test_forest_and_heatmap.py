import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.collections import LineCollection

import scdensmap as dm
from tests.helpers import make_adata
from tests.plotting.helpers import INVALID_MATHTEXT, get_figure_text, plot_embedding
from tests.plotting.test_variability import get_row_labels
from tests.simulators.counts import load_pbmc


def simulate_groups(scales, n_cells=200):
    codes = np.repeat(np.arange(len(scales)), n_cells)
    points = np.random.default_rng(0).standard_normal((len(codes), 10))
    return make_adata(points * np.array(scales)[codes, None], group=codes.astype(str))


def test_all_pairs_are_sorted_by_dispersion():
    adata = simulate_groups([1, 8, 1.5, 3])
    dm.tl.variability(adata, "group", reference="all_pairs", use_rep="X_pca")
    pairs = ["1 against 0", "3 against 0", "3 against 2", "2 against 0", "3 against 1"]
    assert get_row_labels(dm.pl.variability(adata, show=False)[0]) == [*pairs, "2 against 1"]


@pytest.mark.parametrize(("reference_donors", "n_pairs"), [("abcd", 4), ("dbyz", 2), ("wxyz", 0)])
def test_lines_join_only_paired_samples(reference_donors, n_pairs):
    donors = np.array([*reference_donors, *"abcd"])
    donor_scales = {name: 1.3**index for index, name in enumerate("abcdwxyz")}
    adata = simulate_groups([donor_scales[name] for name in donors] * np.repeat([1, 2], 4))
    adata.obs["donor"] = np.repeat(donors, 200)
    adata.obs["group"] = np.repeat(["control", "treated"], 800)
    dm.tl.variability(adata, "group", reference="control", sample_key="donor", use_rep="X_pca")
    ax = dm.pl.variability(adata, show=False)[1]
    segments = [item for lines in ax.findobj(LineCollection) for item in lines.get_segments()]
    donor_ratios = [np.exp(end[0] - start[0]) for start, end in segments]
    np.testing.assert_allclose(donor_ratios, [2] * n_pairs, rtol=0.07)
    assert ("Thin lines join" in get_figure_text(ax.figure)) == bool(n_pairs)


def test_too_many_rows_raise_before_a_figure_is_created():
    adata = simulate_groups([1] * 15, n_cells=20)
    dm.tl.variability(adata, "group", reference="all_pairs", use_rep="X_pca")
    figure_numbers = plt.get_fignums()
    with pytest.raises(ValueError, match=r"105 rows.*`groups`"):
        dm.pl.variability(adata, show=False)
    assert plt.get_fignums() == figure_numbers
    assert len(get_row_labels(dm.pl.variability(adata, groups="1", show=False)[0])) == 1


@pytest.fixture(scope="module")
def gene_set_adata():
    adata = load_pbmc()[:900].copy()
    top_genes = adata.var_names[np.argsort(-np.ravel(adata.X.sum(axis=0)))]
    gene_sets = {f"{INVALID_MATHTEXT}{index}": top_genes[index:140:7] for index in range(7)}
    gene_sets["small"] = top_genes[:1]
    dm.tl.variability(adata, "cell_type", groups=["T", "B"], gene_sets=gene_sets)
    ratios = adata.uns["variability"]["ratios"]
    ratios["pval_adj"] = np.where(ratios["ratio"].notna() & (ratios.index % 3 == 0), 0.01, 0.05)
    return adata


def test_heatmap_matches_ratio_table(gene_set_adata):
    ax = dm.pl.variability(gene_set_adata, show=False)
    ax.figure.canvas.draw()
    set_names = [label.get_text() for label in ax.get_yticklabels()]
    groups = [label.get_text() for label in ax.get_xticklabels()]
    table = dm.get.variability_df(gene_set_adata, measure="dispersion")
    table = table.pivot(index="gene_set", columns="group").loc[set_names]
    mesh = ax.collections[0]
    log_ratios = np.log(table["ratio"][groups])
    np.testing.assert_allclose(mesh.get_array().filled(np.nan), log_ratios)
    assert mesh.norm(0) == 0.5
    assert (set_names[0], len(set_names)) == ("all genes", 8)
    assert log_ratios[1:].mean(axis=1).is_monotonic_decreasing
    significant_fields = {(x, y) for y, x in np.argwhere(table["pval_adj"][groups] < 0.05)}
    assert {text.get_position() for text in ax.texts} == significant_fields != set()
    assert "no ratio for small" in get_figure_text(ax.figure)


def test_few_selected_gene_sets_are_drawn_as_forest_plot(gene_set_adata):
    names = [f"{INVALID_MATHTEXT}3", "all genes"]
    axes = dm.pl.variability(gene_set_adata, groups="T", gene_sets=names, show=False)
    assert get_row_labels(axes[0]) == [f"T [{name}]" for name in names]
    with pytest.raises(ValueError, match="gene_sets"):
        dm.pl.variability(gene_set_adata, gene_sets="unknown")


def test_heatmap_keeps_sets_with_smallest_p_values(gene_set_adata):
    adata = gene_set_adata.copy()
    ratios = adata.uns["variability"]["ratios"]
    template = ratios[ratios["gene_set"] == "all genes"]
    copies = [template.assign(gene_set=str(index), pval=1 / index) for index in range(1, 101)]
    adata.uns["variability"]["ratios"] = pd.concat(copies)
    ax = dm.pl.variability(adata, show=False)
    assert {int(name) for name in get_row_labels(ax)} == set(range(41, 101))
    assert "Of 100 sets" in get_figure_text(ax.figure)


def test_heatmap_and_ratio_scatter_share_colormap(gene_set_adata):
    adata = make_adata(np.eye(2), local_variability_ratio=[0.5, 2], local_variability_pval_adj=0.01)
    scatter_ax = plot_embedding(adata, color="local_variability_ratio")
    heatmap_ax = dm.pl.variability(gene_set_adata, show=False)
    # The scatter plot omits the neutral middle third, because its gray means not significant.
    fractions = np.linspace(0, 0.99, 20)
    scatter_colors = scatter_ax.collections[0].cmap(np.r_[fractions / 2, 1 - fractions / 2])
    heatmap_colors = heatmap_ax.collections[0].cmap(np.r_[fractions / 3, 1 - fractions / 3])
    np.testing.assert_allclose(scatter_colors, heatmap_colors, atol=0.02)
