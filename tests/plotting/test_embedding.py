"""The options, axis limits and text of `pl.densmap`."""

import pickle

import anndata as ad
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from matplotlib.colors import LogNorm, to_rgb
from matplotlib.figure import Figure

import scdensmap as dm
from tests.helpers import get_original_radii, make_adata, make_mixture_adata, take_snapshot
from tests.plotting.helpers import (
    INVALID_MATHTEXT,
    get_figure_text,
    get_plot_scales,
    make_gaussian_adata,
    parse_fold_labels,
    plot_embedding,
    read_darkness,
    read_pixels,
)


def test_default_plot_colors_by_radius_with_equal_aspect(adata):
    ax = dm.pl.densmap(adata, show=False)
    (markers,) = ax.collections
    radii = get_original_radii(adata)
    np.testing.assert_array_equal(markers.get_offsets(), adata.obsm["X_densmap"])
    np.testing.assert_array_equal(markers.get_array(), radii)
    assert ax.get_aspect() == 1
    ax.figure.canvas.draw()
    colorbar_ax = markers.colorbar.ax
    assert "Distance to neighbors" in colorbar_ax.get_ylabel()
    fold_changes = parse_fold_labels(colorbar_ax.get_yticklabels())
    assert len(fold_changes) >= 3
    expected = np.exp((colorbar_ax.get_yticks() - np.median(radii)) / 2)
    np.testing.assert_allclose(fold_changes, expected, rtol=0.01)


def test_extreme_cells_do_not_affect_axis_or_color_limits(adata):
    baseline_ax = dm.pl.densmap(adata, show=False)
    adata.obsm["X_densmap"][:2] = 1e4
    adata.obs["densmap_radius_original"] = np.r_[50, np.nan, get_original_radii(adata)[2:]]
    ax = dm.pl.densmap(adata, show=False)
    np.testing.assert_allclose(ax.get_xlim(), baseline_ax.get_xlim(), atol=1)
    np.testing.assert_allclose(
        ax.collections[0].get_clim(), baseline_ax.collections[0].get_clim(), atol=0.1
    )
    assert [text.get_text() for text in ax.texts] == ["2 far cells drawn at the edge"]
    assert ax.collections[0].get_offsets().max() < max(*ax.get_xlim(), *ax.get_ylim())
    assert dm.pl.densmap(adata, trim=False, show=False).get_xlim()[1] > 1e4


@pytest.mark.parametrize("cluster_size", [5, 14])
def test_distant_cluster_is_not_clipped_and_labels_stay_inside_axes(cluster_size):
    adata = make_gaussian_adata(2600)
    adata.obsm["X_pca"][:cluster_size] -= [20, 0]
    adata.obsm["X_pca"][-1] = 300
    adata.obs["label"] = np.where(np.arange(2600) < cluster_size, "Platelets with a long name", "T")
    ax = plot_embedding(adata, color="label", legend_loc="on data")
    np.testing.assert_array_equal(ax.collections[0].get_offsets()[:-1], adata.obsm["X_pca"][:-1])
    assert "1 far cell drawn" in get_figure_text(ax.figure)
    ax.figure.canvas.draw()
    for text in ax.texts:
        assert all(ax.bbox.contains(*corner) for corner in text.get_window_extent().corners())


def test_arguments_follow_scanpy_conventions(adata, monkeypatch):
    show_calls = []
    monkeypatch.setattr(plt, "show", lambda: show_calls.append(True))
    _, user_ax = plt.subplots()
    assert dm.pl.densmap(adata, ax=user_ax, show=False) is user_ax
    assert isinstance(dm.pl.densmap(adata, return_fig=True), Figure)
    assert not show_calls
    assert dm.pl.densmap(adata, show=True) is None
    assert show_calls
    axes = dm.pl.densmap(adata, color=["type", "densmap_radius_original"], vmin=0, show=False)
    assert [ax.get_aspect() for ax in axes] == [1, 1]
    assert axes[0].get_legend()
    assert axes[1].collections[0].get_clim()[0] == 0
    assert sc.pl.embedding(adata, "densmap", show=False).collections


def test_3d_embedding_supports_components_and_projection(adata):
    dm.tl.densmap(adata, n_components=3, maxiter=20, key_added="v2")
    axes = dm.pl.densmap(adata, basis="v2", components=["1,2", "2,3"], show=False)
    assert [ax.get_ylabel() for ax in axes] == ["densMAP 2", "densMAP 3"]
    low, high = axes[1].get_ylim()
    assert low < np.median(adata.obsm["v2"][:, 2]) < high
    dm.pl.densmap(adata, basis="v2", projection="3d", return_fig=True).canvas.draw()


@pytest.mark.parametrize("color", [None, "type"])
def test_marker_size_applies_in_3d(color, monkeypatch):
    adata = make_mixture_adata()
    dm.tl.densmap(adata, n_components=3)
    monkeypatch.setattr("scdensmap._plotting.scatter.markers._MAX_VECTOR_CELL_COUNT", 100)
    for options in {"size": 5}, {"s": 5}:
        ax = dm.pl.densmap(adata, color=color, projection="3d", show=False, **options)
        ax.figure.canvas.draw()
        assert set(ax.collections[0].get_sizes()) == {5}


def test_dataframe_basis_renders_like_array(adata):
    positions = adata.obsm["X_densmap"]
    expected = read_pixels(plot_embedding(adata), positions)
    adata.obsm["X_densmap"] = pd.DataFrame(positions, adata.obs_names, ["x", "y"])
    np.testing.assert_array_equal(read_pixels(plot_embedding(adata), positions), expected)


def test_nan_positions_do_not_hide_other_cells(adata):
    positions = adata.obsm["X_densmap"]
    adata.obsm["X_densmap"] = np.where(np.arange(600)[:, None] < 5, np.nan, positions)
    assert read_darkness(plot_embedding(adata, trim=False), positions[5:]).min() > 0.3


def test_1d_embedding_is_jittered_vertically(adata):
    dm.tl.densmap(adata, n_components=1, maxiter=20)
    ax = plot_embedding(adata, trim=False)
    np.testing.assert_array_equal(ax.collections[0].get_offsets()[:, :1], adata.obsm["X_densmap"])
    assert ax.get_ylabel() == "Random offset"


def test_axes_name_method_and_radii_title_names_whole_key(adata):
    dm.tl.densmap(adata, key_added="X_s", maxiter=5)
    assert dm.pl.densmap(adata, basis="s", show=False).get_xlabel() == "densMAP 1"
    assert dm.pl.radii(adata, "s", show=False).get_title().startswith("X_s: ")
    dm.tl.densmap(adata, key_added="X_umap", dens_lambda=0, maxiter=5)
    assert dm.pl.densmap(adata, basis="umap", show=False).get_xlabel() == "UMAP 1"


def test_missing_embedding_error_names_required_tool():
    with pytest.raises(ValueError, match=r"dm\.tl\.densne"):
        dm.pl.densne(make_mixture_adata())


def test_default_basis_resolves_to_latest_run(adata):
    dm.tl.densmap(adata, key_added="densmap", dens_lambda=0, maxiter=5)
    dm.tl.densmap(adata, maxiter=50)
    ax = dm.pl.densmap(adata, trim=False, show=False)
    np.testing.assert_array_equal(ax.collections[0].get_offsets(), adata.obsm["X_densmap"])


def test_lambda_sweep_embedding_is_colored_by_original_radii(adata):
    dm.tl.lambda_sweep(adata, [1], maxiter=5)
    ax = dm.pl.densmap(adata, basis="lambda_sweep_0", show=False)
    np.testing.assert_array_equal(ax.collections[0].get_array(), get_original_radii(adata))


def test_radius_panel_is_independent_of_other_panels():
    adata = make_mixture_adata()
    dm.tl.densmap(adata)
    single_ax = dm.pl.densmap(adata, show=False)
    axes = dm.pl.densmap(adata, color=["densmap_radius_original", "type"], show=False)
    np.testing.assert_array_equal(
        single_ax.collections[0].get_offsets(), axes[0].collections[0].get_offsets()
    )


def test_local_variability_has_descriptive_colorbar_label():
    adata = sc.datasets.pbmc68k_reduced()
    dm.tl.local_variability(adata, key_added="custom")
    ax = dm.pl.densmap(adata, basis="umap", color="custom", show=False)
    assert "without technical noise" in ax.collections[0].colorbar.ax.get_ylabel()


def test_user_text_is_not_parsed_as_mathtext(adata):
    groupby = INVALID_MATHTEXT
    sample_key = f"donor {INVALID_MATHTEXT}"
    basis = f"map {INVALID_MATHTEXT}"
    adata.obs[groupby] = adata.obs["type"].cat.rename_categories([INVALID_MATHTEXT, "b", "c"])
    adata.obs[sample_key] = np.arange(600) % 3
    dm.tl.densmap(adata, key_added=basis, maxiter=10)
    dm.tl.lambda_sweep(adata, [1], maxiter=10)
    dm.tl.variability(adata, groupby, use_rep="X_pca", reference="b", sample_key=sample_key)
    dm.tl.variability(
        adata, groupby, use_rep="X_pca", reference=INVALID_MATHTEXT, key_added="other"
    )
    figures = [
        dm.pl.densmap(adata, basis=basis, color=groupby, return_fig=True),
        dm.pl.densmap(adata, color=groupby, legend_loc="on data", return_fig=True),
        dm.pl.radii(adata, basis, return_fig=True),
        dm.pl.lambda_sweep(adata, color=groupby, return_fig=True),
        dm.pl.variability(adata, return_fig=True),
        dm.pl.variability(adata, key="other", ax=plt.subplots()[1], return_fig=True),
    ]
    for figure in figures:
        figure.canvas.draw()
        assert any(INVALID_MATHTEXT in text.get_text() for text in figure.findobj(plt.Text))


def test_figure_renders_identically_after_pickling(adata):
    ax = plot_embedding(adata)
    restored_ax = pickle.loads(pickle.dumps(ax.figure)).axes[0]
    positions = adata.obsm["X_densmap"]
    np.testing.assert_array_equal(read_pixels(restored_ax, positions), read_pixels(ax, positions))


def test_subset_uses_scales_of_full_embedding(tmp_path):
    adata = dm.tl.densmap(make_mixture_adata(3000), maxiter=100, copy=True)
    mask = (adata.obs["type"] == "2").to_numpy()
    adata[mask][::-1].copy().write_h5ad(tmp_path / "subset.h5ad")
    full_ax = plot_embedding(adata)
    for subset in adata[mask], ad.read_h5ad(tmp_path / "subset.h5ad"):
        ax = plot_embedding(subset)
        assert get_plot_scales(ax) == get_plot_scales(full_ax)
        positions = subset.obsm["X_densmap"]
        assert np.median(abs(read_pixels(ax, positions) - read_pixels(full_ax, positions))) == 0
        np.testing.assert_array_equal(
            ax.collections[0].colorbar.get_ticks(), full_ax.collections[0].colorbar.get_ticks()
        )
        assert ax.bbox.size == pytest.approx(full_ax.bbox.size)
    rescaled_ax = plot_embedding(adata[mask], rescale=True)
    scale_pairs = zip(get_plot_scales(rescaled_ax), get_plot_scales(full_ax), strict=True)
    assert all(subset_scale != full_scale for subset_scale, full_scale in scale_pairs)


def test_query_uses_scales_of_reference(adata):
    query = dm.tl.project(make_adata(adata.obsm["X_pca"][:40] + 0.01), adata, copy=True)
    assert get_plot_scales(plot_embedding(query)) == get_plot_scales(plot_embedding(adata))


@pytest.mark.parametrize("rows", [slice(None), slice(30)])
def test_modified_positions_get_new_axis_limits(adata, rows):
    adata.obsm["X_densmap"] = adata.obsm["X_densmap"] / 100
    assert np.ptp(plot_embedding(adata[rows]).get_xlim()) < 1


@pytest.mark.parametrize("split_by", [None, "type"])
def test_panels_and_legends_fit_figure_without_overlap(adata, split_by):
    adata.obs["label"] = [f"_a rather long name {index % 45}" for index in range(600)]
    axes = plot_embedding(
        adata, color=["label", "densmap_radius_original", "type"], split_by=split_by
    )
    figure = axes[0].figure
    figure.canvas.draw()
    boxes = [ax.get_tightbbox() for ax in figure.axes]
    assert all(figure.bbox.contains(*corner) for box in boxes for corner in box.corners())
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes)
    legend = next(ax.get_legend() for ax in axes if ax.get_legend())
    assert {text.get_text() for text in legend.get_texts()} == set(adata.obs["label"])


def test_label_colors_match_scanpy_and_persist_in_subset(adata):
    adata.obs["label"] = [f"c{index % 12}" for index in range(600)]
    scanpy_adata = adata.copy()
    sc.pl.embedding(scanpy_adata, "densmap", color="label", show=False)
    plot_embedding(adata, color="label")
    legend = plot_embedding(adata[adata.obs["label"] == "c10"], color="label").get_legend()
    expected_color = scanpy_adata.uns["label_colors"][10]
    assert to_rgb(legend.legend_handles[0].get_color()) == to_rgb(expected_color)


def test_cells_excluded_by_groups_or_mask_are_gray(adata):
    is_selected = (adata.obs["type"] == "1").to_numpy()
    for options in {"color": "type", "groups": 1}, {"mask_obs": is_selected}:
        colors = read_pixels(plot_embedding(adata, **options), adata.obsm["X_densmap"])
        chroma = np.ptp(colors, axis=1)
        assert chroma[is_selected].min() > 0.1
        assert np.quantile(chroma[~is_selected], 0.95) < 0.1


@pytest.mark.parametrize(
    "column",
    [
        pd.array([True, False, None] * 200, "boolean"),
        pd.array([1, 2, None] * 200, "Int64"),
        pd.array(["a", "NA", None] * 200, "string"),
        [1, 2, np.inf] * 200,
    ],
)
def test_missing_values_are_gray(column):
    adata = make_adata(np.tile([[0, 0], [1, 0], [0, 1]], (200, 1)), value=column)
    ax = plot_embedding(adata, color="value")
    first_color, second_color, missing_color = read_pixels(ax, adata.obsm["X_pca"][:3])
    assert abs(first_color - second_color).max() > 0.3
    assert np.ptp(missing_color) == 0
    assert missing_color[0] < 1


def test_gene_values_and_color_limits_match_scanpy():
    adata = sc.datasets.pbmc68k_reduced()
    adata.layers["doubled"] = 2 * adata.X
    adata.var["symbol"] = "my " + adata.var_names
    for options in (
        {"color": "CD3D"},
        {"color": "CD3D", "use_raw": False, "vcenter": 0},
        {"color": "CD3D", "layer": "doubled", "vmax": "p95"},
        {"color": "my CD3D", "gene_symbols": "symbol", "use_raw": False},
        {"color": "n_counts", "norm": LogNorm()},
    ):
        actual = plot_embedding(adata, basis="umap", **options).collections[0]
        expected = sc.pl.umap(adata, show=False, sort_order=False, **options).collections[0]
        np.testing.assert_allclose(actual.get_array(), expected.get_array())
        np.testing.assert_allclose(actual.get_clim(), expected.get_clim(), rtol=1e-6)


@pytest.mark.parametrize(
    "options",
    [
        {"add_outline": True},
        {"edges": True},
        {"size": np.arange(600) / 10},
        {"sort_order": True, "alpha": np.full(600, 0.5)},
        {"frameon": False, "s": 30, "colorbar_loc": "bottom", "cmap": "Grays"},
        {"color": [None, "type"], "title": ["a"], "legend_loc": "lower left", "wspace": 0.5},
    ],
)
@pytest.mark.parametrize("split_by", [None, "type"])
def test_cells_are_visible_with_scanpy_options(adata, options, split_by):
    ax = np.ravel(plot_embedding(adata, split_by=split_by, **options))[-1]
    assert np.median(read_darkness(ax, adata.obsm["X_densmap"][adata.obs["type"] == "2"])) > 0.1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"color": "CD99"}, "must name a gene or a column"),
        ({"split_by": "nothing"}, "`split_by` must be a column"),
        ({"split_by": "densmap_radius_original"}, "at most 200 panels"),
        ({"split_by": "type", "cells_per_panel": 0}, "`cells_per_panel` must be"),
        ({"cells_per_panel": 5}, "needs `split_by`"),
        ({"color": ["type", "CD99"]}, "must name a gene"),
        ({"color": "type", "groups": {"9"}}, "None of `groups`"),
        ({"color": "type", "palette": {"0": "red"}}, "no color for"),
        ({"color": "type", "legend_loc": "rigth"}, "rigth"),
        ({"projection": "3d"}, "needs 3 of the embedding's 2"),
    ],
)
def test_invalid_options_raise_without_side_effects(adata, options, message):
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=message):
        plot_embedding(adata, **options)
    assert not plt.get_fignums()
    assert take_snapshot(adata) == snapshot


@pytest.mark.parametrize("rows", [slice(None), slice(100, 200)])
@pytest.mark.parametrize("use_raw", [True, False])
def test_gene_values_of_backed_object_match_in_memory_values(tmp_path, use_raw, rows):
    adata = sc.datasets.pbmc68k_reduced()
    adata.write_h5ad(tmp_path / "cells.h5ad")
    backed_adata = ad.read_h5ad(tmp_path / "cells.h5ad", backed="r")
    if rows != slice(None):
        adata, backed_adata = adata[rows], backed_adata[rows]
    options = {"basis": "umap", "color": "CD3D", "use_raw": use_raw}
    actual = plot_embedding(backed_adata, **options).collections[0].get_array()
    expected = plot_embedding(adata, **options).collections[0].get_array()
    np.testing.assert_array_equal(actual, expected)
