"""Captions fit their figure, and say which groups are not to scale."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
from matplotlib.text import Text

import scdensmap as dm
from tests.helpers import make_clouds, make_graph_adata
from tests.plotting.helpers import get_figure_text

# Capital letters are much wider than the average character.
WIDE_NAME = "WM_COMMON_MYELOID_" * 3


@pytest.fixture(scope="module")
def scaled_adata():
    clouds = make_clouds([100] * 4, [1] * 4)
    adata = make_graph_adata(clouds.obsm["X_pca"], {WIDE_NAME: clouds.obs["group"].to_numpy()})
    adata.obs["half"] = np.arange(400) % 2
    dm.tl.densmap(adata, scale_by=WIDE_NAME)
    dm.tl.variability(adata, "half", batch_key=WIDE_NAME, use_rep="X_pca")
    return adata


def create_tight_layout_axes():
    figure, ax = plt.subplots(figsize=(4, 4))
    figure.tight_layout()
    return ax


AXES_FACTORIES = {
    "own figure": lambda: None,
    "default": lambda: plt.subplots()[1],
    "small": lambda: plt.subplots(figsize=(2.5, 2))[1],
    "small constrained": lambda: plt.subplots(figsize=(2.5, 2), layout="constrained")[1],
    "small tight": lambda: plt.subplots(figsize=(2.5, 2), layout="tight")[1],
    "after tight_layout": create_tight_layout_axes,
    "last of a grid": lambda: plt.subplots(2, 3, figsize=(8, 5))[1][-1, -1],
    "fixed position": lambda: plt.figure(figsize=(4, 4)).add_axes((0.2, 0.05, 0.7, 0.85)),
    "fixed margins": lambda: plt.subplots(gridspec_kw={"bottom": 0.05})[1],
    "subfigure": lambda: plt.figure(layout="constrained").subfigures(1, 2)[1].add_subplot(111),
}


@pytest.mark.parametrize("plot", [dm.pl.densmap, dm.pl.variability])
@pytest.mark.parametrize("axes_name", AXES_FACTORIES)
def test_caption_lies_inside_figure_and_below_axes(scaled_adata, plot, axes_name):
    figure = plot(scaled_adata, ax=AXES_FACTORIES[axes_name](), return_fig=True)
    (caption,) = [
        text for text in figure.findobj(Text) if WIDE_NAME in "".join(text.get_text().split())
    ]
    for dpi in 72, 200:
        figure.set_dpi(dpi)
        figure.canvas.draw()
        box = caption.get_window_extent()
        assert all(figure.bbox.contains(*corner) for corner in box.get_points())
        assert not box.count_overlaps([ax.bbox for ax in figure.axes])


def test_user_figure_keeps_its_size_if_caption_fits(scaled_adata):
    figure, ax = plt.subplots(figsize=(6, 5))
    dm.pl.variability(scaled_adata, ax=ax, show=False)
    assert figure.get_size_inches().tolist() == [6, 5]


@pytest.mark.parametrize(
    ("width_errors", "expected_groups"),
    [
        ([1, 1.4], "01"),
        ([1, 1.15], ""),
        ([1, 1, 2], "2"),
        ([1, 1, 1.4, 1.4], "0123"),
        ([1, 1.02, 0.98, 1.4], "3"),
    ],
)
def test_caption_names_misscaled_groups(scaled_adata, width_errors, expected_groups):
    adata = scaled_adata.copy()
    size_table = adata.uns["densmap"]["sizes"].sort_values("group").iloc[: len(width_errors)]
    ratios = pd.Series(width_errors, size_table.index) / np.median(width_errors)
    adata.uns["densmap"]["sizes"] = size_table.assign(ratio=ratios)
    text = get_figure_text(dm.pl.densmap(adata, return_fig=True))
    assert "".join(name for name in "0123" if f"“{name}” (" in text) == expected_groups
