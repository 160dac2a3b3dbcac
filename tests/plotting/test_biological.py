"""Plots say which radius an embedding has, and do not magnify the error of local variability."""

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.text import Annotation

import scdensmap as dm
from tests.biological_maps import (
    EQUAL_SPREADS,
    make_biological_map,
    make_count_adata,
    split_reference_and_query,
)
from tests.plotting.helpers import get_figure_text, read_darkness

DEPTH_ADVICE = "embed with radius='biological'"


@pytest.fixture
def graph_map():
    adata = dm.tl.densmap(make_count_adata(), maxiter=50, copy=True)
    adata.uns["densmap"]["radii"]["depth_correlation"] = -0.8
    return adata


def render_text(adata, plot=dm.pl.densmap, **options):
    return get_figure_text(plot(adata, return_fig=True, **options))


def test_default_color_equals_local_variability():
    adata = make_biological_map()
    default, explicit = dm.pl.densmap(
        adata, color=["densmap_radius_original", "local_variability"], show=False
    )
    assert dm.pl.densmap(adata, show=False).get_title() == "Local variability"
    assert default.get_title() == explicit.get_title() == "Local variability"
    default_markers, explicit_markers = default.collections[0], explicit.collections[0]
    np.testing.assert_allclose(default_markers.get_array(), explicit_markers.get_array(), 1e-5)
    np.testing.assert_allclose(default_markers.get_clim(), explicit_markers.get_clim(), 1e-3)


def test_default_color_ignores_later_local_variability():
    adata = make_biological_map()
    expected = adata.obs["local_variability"].median()
    adata.obs["local_variability"] *= 2
    values = dm.pl.densmap(adata, show=False).collections[0].get_array()
    assert np.median(np.asarray(values)) == pytest.approx(expected, 1e-4)


def test_equal_spreads_use_a_small_part_of_the_colormap():
    def measure_color_range(adata):
        markers = dm.pl.densmap(adata, show=False).collections[0]
        return np.ptp(np.quantile(markers.norm(markers.get_array()).data, [0.1, 0.9]))

    assert measure_color_range(make_biological_map(EQUAL_SPREADS)) < 0.4
    assert measure_color_range(make_biological_map()) > 0.6


def test_subset_keeps_color_limits_of_local_variability():
    adata = make_biological_map()
    full, subset = (
        dm.pl.densmap(cells, show=False).collections[0].get_clim()
        for cells in (adata, adata[adata.obs["group"] == "a"])
    )
    assert subset == full


def test_graph_radius_of_biological_map_is_titled_local_radius():
    ax = dm.pl.densmap(make_biological_map(), color="densmap_radius_graph", show=False)
    assert ax.get_title() == "Local radius"
    text = get_figure_text(ax.figure)
    assert "Spacing follows the local variability" in text
    assert DEPTH_ADVICE not in text


def test_depth_caption_appears_once_for_any_color(graph_map):
    text = render_text(graph_map, color=["group", "half"])
    assert text.count("depth explains about 64% of the radius (rank correlation") == 1
    assert DEPTH_ADVICE in text
    assert "64% of the radius in the whole embedding" in render_text(graph_map[:300])
    assert "64%" in render_text(graph_map, dm.pl.radii)
    assert "64%" not in render_text(graph_map, caption=False)
    del graph_map.uns["densmap"]["radii"]["depth_correlation"]
    assert "depth" not in render_text(graph_map)


def test_depth_caption_of_plain_umap_needs_radius_color(graph_map):
    graph_map.uns["densmap"]["params"]["dens_lambda"] = 0
    assert "depth" not in render_text(graph_map, color="group")
    text = render_text(graph_map)
    assert DEPTH_ADVICE in text
    assert "Spacing" not in text


@pytest.mark.parametrize("layout", [None, "constrained"])
@pytest.mark.parametrize("shape", [(1, 1), (1, 2), (2, 2)])
@pytest.mark.parametrize("plot", [dm.pl.densmap, dm.pl.radii])
def test_caption_fits_in_user_figure(graph_map, plot, layout, shape):
    figure, axes = plt.subplots(*shape, figsize=(8, 3.5 * shape[0]), layout=layout, squeeze=False)
    for index, ax in enumerate(axes.flat):
        graph_map.uns["densmap"]["radii"]["depth_correlation"] = index / 10
        plot(graph_map, ax=ax, show=False)
    figure.canvas.draw()
    captions = [text for text in figure.findobj(Annotation) if "depth" in text.get_text()]
    assert len(captions) == axes.size
    for caption in captions:
        box = caption.get_window_extent()
        assert box.count_overlaps([ax.bbox for ax in axes.flat]) == 0
        assert not box.overlaps(caption.axes.xaxis.label.get_window_extent())
        assert all(figure.bbox.contains(*corner) for corner in box.get_points())


def test_user_figure_gets_each_caption_once(graph_map):
    figure, axes = plt.subplots(1, 2)
    for ax, color in zip(axes, ["group", "half"], strict=True):
        dm.pl.densmap(graph_map, color=color, ax=ax, show=False)
    assert get_figure_text(figure).count(DEPTH_ADVICE) == 1


def test_shading_of_biological_map_does_not_magnify_even_density():
    adata = make_biological_map(EQUAL_SPREADS)

    def measure_mottling():
        # Shading shows the density only where markers overlap.
        ax = dm.pl.densmap(adata, vmin=0, vmax=100, size=400, show=False)
        return read_darkness(ax, adata.obsm["X_densmap"]).std()

    mottling = measure_mottling()
    adata.uns["densmap"]["params"]["radius"] = "graph"
    assert mottling < 0.7 * measure_mottling()


def test_split_by_says_that_local_variability_pools_panels(graph_map):
    phrase = "averaged over neighbors from all panels"
    adata = make_biological_map()
    assert phrase in render_text(adata, split_by="half")
    assert phrase not in render_text(adata)
    assert phrase not in render_text(graph_map, split_by="half")


def test_scale_caption_names_dispersion():
    adata = make_count_adata()
    dm.tl.densmap(adata, radius="biological", scale_by="group")
    assert "Widths show the dispersion of each “group”." in render_text(adata)
    assert "need not be to scale" in render_text(adata[:400])
    assert "number of cells" in render_text(adata, dm.pl.radii)


@pytest.mark.parametrize("radius", ["graph", "biological"])
def test_lambda_sweep_names_radius_once(radius):
    adata = make_count_adata()
    dm.tl.lambda_sweep(adata, [0, 2], radius=radius, maxiter=50)
    adata.uns["lambda_sweep"]["radii"]["depth_correlation"] = -0.8
    text = render_text(adata, dm.pl.lambda_sweep)
    assert text.count(DEPTH_ADVICE) == (radius == "graph")
    assert text.count("spacing to the local variability") == (radius == "biological")


def test_radii_plots_spacing_against_local_variability():
    adata = make_biological_map()
    ax = dm.pl.radii(adata, show=False)
    error = dm.tl.embedding_quality(adata, "densmap")["spacing_error"]
    assert ax.get_title() == f"densMAP: error {error:.2f}×"
    assert ax.get_xlabel().startswith("Local variability")
    assert ax.lines[0].get_slope() == 1
    plotted_radii = np.sort(ax.collections[0].get_offsets()[:, 0])
    stored_radii = np.sort(adata.obs["densmap_radius_original"])
    np.testing.assert_allclose(plotted_radii, stored_radii - np.median(stored_radii), atol=1e-6)


def test_radii_does_not_magnify_equal_spreads():
    ax = dm.pl.radii(make_biological_map(EQUAL_SPREADS), show=False)
    assert ax.get_xlim() == ax.get_ylim()
    assert np.ptp(ax.lines[1].get_xydata(), axis=0).max() < 0.35 * np.ptp(ax.get_xlim())
    assert "R²" not in ax.get_title()


def test_projected_query_is_labeled_with_variability_of_reference():
    reference, query = split_reference_and_query(make_count_adata())
    dm.tl.densmap(reference, radius="biological")
    dm.tl.project(query, reference)
    assert dm.pl.densmap(query, show=False).get_title() == "Local variability of the reference"
    assert "not the query's own" in render_text(query)
    assert "not the query's own" in render_text(query, dm.pl.radii)


def test_variability_titles_only_a_representation_as_local_radius():
    adata = make_count_adata()
    dm.tl.variability(adata, "group")
    assert dm.pl.variability(adata, show=False)[0].get_title() == "Local variability"
    dm.tl.variability(adata, "group", use_rep="X_pca", equalise_depth=False)
    assert dm.pl.variability(adata, show=False)[0].get_title() == "Local radius"
