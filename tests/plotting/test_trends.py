"""The headline, the maximum and the depth in a trend's plot."""

import re

import matplotlib.pyplot as plt
import numpy as np

import scdensmap as dm
from tests.helpers import make_adata
from tests.plotting.helpers import get_figure_text


def test_trend_panel_shows_maximum_and_depth():
    rng = np.random.default_rng(0)
    times, groups = 100 * rng.random(2000), np.resize(["peak", "flat"], 2000)
    spreads = 1 + (groups == "peak") * np.exp(-(((times - 30) / 8) ** 2) / 2)
    points = rng.standard_normal((2000, 20)) * spreads[:, None]
    adata = make_adata(points, group=groups, time=times, total_counts=np.round(500 + 10 * times))
    dm.tl.variability(adata, "group", trend_key="time", use_rep="X_pca", equalise_depth=False)
    peak_ax, flat_ax = dm.pl.variability(adata, groups=["peak", "flat"], show=False)
    row = dm.get.variability_df(adata, measure="dispersion").set_index("group").loc["peak"]
    assert f"Maximum at {row['peak_position']:.0f} (" in peak_ax.get_title()
    assert f"{row['peak_ratio']:.2f}×" in peak_ax.get_title()
    assert "No significant change" in flat_ax.get_title()
    np.testing.assert_allclose(peak_ax.collections[-1].get_offsets()[0, 0], 30, atol=2)
    (strip,) = peak_ax.child_axes
    bin_times, depths = strip.collections[0].get_offsets().T
    np.testing.assert_allclose(depths, 500 + 10 * bin_times, rtol=0.03)

    assert "99% confidence band" in get_figure_text(peak_ax.figure)

    _, user_ax = plt.subplots()
    assert dm.pl.variability(adata, groups="peak", ax=user_ax, show=False) is user_ax


def test_trend_in_molar_doses_is_sorted_and_has_readable_titles():
    rng = np.random.default_rng(0)
    fractions, groups = rng.random(2000), np.resize(["gentle", "steep"], 2000)
    spreads = 1 + np.where(groups == "steep", 2, 0.5) * fractions
    points = rng.standard_normal((2000, 20)) * spreads[:, None]
    adata = make_adata(points, group=groups, dose=1e-9 * fractions)
    dm.tl.variability(adata, "group", trend_key="dose", use_rep="X_pca", equalise_depth=False)
    axes = dm.pl.variability(adata, sort=True, show=False)
    titles = [ax.get_title().split("\n") for ax in axes]
    assert [lines[0] for lines in titles] == ["steep", "gentle"]
    assert re.match(r"Maximum at 9\.?\d?\d?e-10 ", titles[0][1])
