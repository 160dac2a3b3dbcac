"""The rendered pixels of a density-shaded scatter plot."""

import base64
import re
from io import BytesIO

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.colors import to_rgb
from PIL import Image, ImageCms
from scipy.spatial.distance import cdist

from tests.helpers import get_original_radii, make_adata
from tests.plotting.helpers import make_gaussian_adata, plot_embedding, read_darkness, read_pixels


def make_circle(radius):
    angles = np.linspace(0, 2 * np.pi, 200)
    return radius * np.column_stack([np.cos(angles), np.sin(angles)])


@pytest.mark.parametrize("n_cells", [700, 15_000, 400_000])
@pytest.mark.parametrize("color", [None, "label"])
def test_sparsest_cells_contrast_with_light_and_dark_backgrounds(n_cells, color):
    adata = make_gaussian_adata(n_cells)
    sparsest_rows = np.argsort(get_original_radii(adata, "pca"))[-n_cells // 10 :]
    positions = adata.obsm["X_pca"][sparsest_rows]
    with plt.rc_context({"figure.figsize": (5, 5), "figure.dpi": 100}):
        assert np.median(read_darkness(plot_embedding(adata, color=color), positions)) > 0.3
    with plt.style.context("dark_background"):
        assert np.median(read_darkness(plot_embedding(adata, color=color), positions)) < 0.7


@pytest.mark.parametrize("n_cells", [5_000, 400_000])
def test_darkness_increases_with_density_without_saturating(n_cells):
    ax = plot_embedding(make_gaussian_adata(n_cells), color="label")
    darkness = [read_darkness(ax, make_circle(radius)).mean() for radius in (3, 2.2, 1.6, 1, 0.2)]
    assert np.diff(darkness).min() > 0.02


@pytest.mark.parametrize("options", [{}, {"marker": "."}])
def test_rare_label_is_visible_inside_common_label(options):
    adata = make_gaussian_adata(100_000)
    adata.obsm["X_pca"][:100] *= 0.3
    adata.obs["label"] = np.where(np.arange(100_000) < 100, "rare", "common")
    ax = plot_embedding(adata, color="label", palette={"rare": "red", "common": "blue"}, **options)
    red, _, blue = read_pixels(ax, adata.obsm["X_pca"][:100]).T
    assert (red > blue).mean() > 0.8


def test_rare_marker_gene_is_visible_among_nonexpressing_cells():
    adata = make_gaussian_adata(100_000)
    adata.obs["marker"] = np.where(np.arange(100_000) < 100, 3.0, 0.0)
    ax = plot_embedding(adata, color="marker")
    red, _, _ = read_pixels(ax, adata.obsm["X_pca"]).T
    assert np.median(red[:100]) > np.median(red[100:]) + 0.4


@pytest.mark.parametrize("options", [{}, {"marker": "o"}, {"alpha": 1}, {"add_outline": True}])
def test_marker_colors_match_legend(options):
    positions = np.column_stack([np.arange(7), np.arange(7) % 2])
    labels = list("abcdefg")
    palette = ["#cc0000", "#00cc00", "#0000cc", "#cc00cc", "#00cccc", "#cccc00", "black"]
    adata = make_adata(positions, label=labels)
    ax = plot_embedding(adata, color="label", palette=palette, size=400, **options)
    colors = read_pixels(ax, positions)
    is_channel_active = colors - colors.min(axis=1, keepdims=True) > 0.2
    handles, legend_labels = ax.get_legend_handles_labels()
    assert legend_labels == labels
    legend_colors = np.array([to_rgb(handle.get_color()) for handle in handles])
    np.testing.assert_array_equal(is_channel_active, legend_colors > 0)


def test_overlapping_labels_keep_their_fractions_without_blending():
    adata = make_gaussian_adata(100_000)
    adata.obs["label"] = np.where(np.arange(100_000) < 30_000, "a", "b")
    ax = plot_embedding(adata, color="label", palette=["red", "blue"])
    red, green, blue = read_pixels(ax, np.random.default_rng(0).uniform(-1, 1, (5000, 2))).T
    assert ((red == green) | (blue == green)).all()
    assert (red > blue).mean() == pytest.approx(0.3, abs=0.04)


def test_custom_colormap_is_not_shaded():
    adata = make_adata([[0, 0]] * 50 + [[1, 1], [0, 1]], value=[1] * 51 + [0])
    colors = read_pixels(plot_embedding(adata, color="value", cmap="Reds"), [[0, 0], [1, 1]])
    expected_color = plt.get_cmap("Reds")(1.0)[:3]
    np.testing.assert_allclose(colors, [expected_color] * 2, atol=0.02)


def test_pixel_shows_mean_value_regardless_of_cell_order():
    adata = make_adata([[0, 0]] * 4 + [[1, 1]], value=[0, 0, 1, 1, 1], mean=[0.5] * 4 + [1])
    expected = read_pixels(plot_embedding(adata, color="mean", vmin=0), [[0, 0]])
    for ordered_adata in adata, adata[::-1]:
        ax = plot_embedding(ordered_adata, color="value")
        np.testing.assert_array_equal(read_pixels(ax, [[0, 0]]), expected)


@pytest.mark.parametrize("dpi", [72, 100, 300])
def test_markers_match_positions_before_and_after_zoom(dpi):
    positions = np.array([[0, 0], [4, 1], [1, 3.0]])
    adata = make_adata(positions, label=list("abc"))
    ax = plot_embedding(adata, color="label", palette=["red", "lime", "blue"])
    ax.figure.set_dpi(dpi)
    assert read_pixels(ax, positions).argmax(axis=1).tolist() == [0, 1, 2]
    flipped_positions = positions * [1, -1] + [0, 3.3]
    assert read_darkness(ax, flipped_positions).max() == 0
    ax.set(xlim=(3.5, 4.2), ylim=(1.5, 0.8))
    assert read_pixels(ax, positions[[1]]).argmax() == 1


def test_svg_image_has_print_resolution_and_correct_orientation():
    adata = make_adata([[0, 0], [1, 1.0]], value=[0, 1])
    svg_buffer = BytesIO()
    plot_embedding(adata, color="value", colorbar_loc=None).figure.savefig(svg_buffer, format="svg")
    image_tag = re.search(r"<image.*?/>", svg_buffer.getvalue().decode(), re.DOTALL)[0]
    png_bytes = base64.b64decode(re.search(r'base64,([^"]*)', image_tag)[1])
    image = plt.imread(BytesIO(png_bytes))
    assert len(image) > 1000
    y_scale = float(re.search(r"matrix\((.*?)\)", image_tag)[1].split()[3])
    displayed_image = image[::-1] if y_scale < 0 else image
    rows, columns = np.nonzero(displayed_image[..., 3])
    assert np.corrcoef(rows, columns)[0, 1] < -0.99


def test_pdf_size_is_bounded_for_many_cells(tmp_path):
    rng = np.random.default_rng(0)
    adata = make_adata(rng.standard_normal((100_000, 2)), pca_radius_original=rng.random(100_000))
    path = tmp_path / "embedding.pdf"
    plot_embedding(adata, return_fig=True).savefig(path)
    assert path.stat().st_size < 500_000


def convert_to_cielab(colors):
    """Convert sRGB colors with LittleCMS, which is independent of the package's conversion."""
    transform = ImageCms.buildTransform(
        ImageCms.createProfile("sRGB"), ImageCms.createProfile("LAB"), "RGB", "LAB"
    )
    image = Image.fromarray(np.round(255 * np.asarray(colors)[None]).astype(np.uint8))
    channels = np.array(ImageCms.applyTransform(image, transform).split())[:, 0].T
    return channels * [100 / 255, 1, 1]


@pytest.mark.parametrize("style", ["default", "dark_background"])
@pytest.mark.parametrize("label_count", [10, 20, 28])
def test_every_shade_is_nearest_to_its_own_legend_color(label_count, style):
    codes = np.repeat(np.arange(label_count), 500)
    noise = np.random.default_rng(0).standard_normal((len(codes), 2))
    positions = 10 * np.column_stack(np.divmod(codes, 5)) + noise
    adata = make_adata(positions, label=pd.Categorical(codes))
    with plt.style.context(style):
        ax = plot_embedding(adata, color="label", size=50, trim=False)
        shades = convert_to_cielab(read_pixels(ax, positions))
    legend_colors = convert_to_cielab([to_rgb(color) for color in adata.uns["label_colors"]])
    np.testing.assert_array_equal(cdist(shades, legend_colors).argmin(axis=1), codes)
    lightness_ranges = np.ptp(shades[:, 0].reshape(label_count, -1), axis=1)
    assert np.median(lightness_ranges) > 5
