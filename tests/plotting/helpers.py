"""Data and figure readers for the plotting tests."""

import matplotlib.pyplot as plt
import numpy as np

import scdensmap as dm
from tests.helpers import make_adata

# Matplotlib raises an error if it parses this as mathtext.
INVALID_MATHTEXT = r"$\nonsense{$ x"
LUMINANCE_WEIGHTS = [0.2126, 0.7152, 0.0722]


def make_gaussian_adata(n_cells):
    """Return a 2-D Gaussian, in which the radius increases as the density decreases."""
    positions = np.random.default_rng(0).standard_normal((n_cells, 2))
    return make_adata(positions, pca_radius_original=(positions**2).sum(axis=1), label="one")


def plot_embedding(adata, **options):
    """Call `pl.densmap`, on `X_pca` by default if `adata` has no densMAP."""
    if "X_densmap" not in adata.obsm:
        options.setdefault("basis", "pca")
    return dm.pl.densmap(adata, show=False, **options)


def read_pixels(ax, positions):
    """Render the figure, and return the RGB values at `positions` in data coordinates."""
    ax.figure.canvas.draw()
    image = np.asarray(ax.figure.canvas.buffer_rgba())[::-1, :, :3] / 255
    x, y = ax.transData.transform(positions).astype(int).T
    return image[y, x]


def read_darkness(ax, positions):
    """Return 1 minus the luminance at `positions`."""
    return 1 - read_pixels(ax, positions) @ LUMINANCE_WEIGHTS


def get_figure_text(figure):
    """Return all text in `figure`, with whitespace normalized."""
    text = " ".join(artist.get_text() for artist in figure.findobj(plt.Text))
    return " ".join(text.split())


def get_plot_scales(ax):
    """Return the x limits, the y limits, the color limits and the marker size."""
    markers = ax.collections[0]
    return ax.get_xlim(), ax.get_ylim(), markers.get_clim(), markers.get_sizes()[0]


def parse_fold_labels(labels):
    return [float(label.get_text().rstrip("×")) for label in labels]
