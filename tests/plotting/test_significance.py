import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.colors import LogNorm

from tests.helpers import make_adata
from tests.plotting.helpers import (
    INVALID_MATHTEXT,
    get_figure_text,
    parse_fold_labels,
    plot_embedding,
    read_pixels,
)

RATIO = "local_variability_ratio"
P_VALUE = "local_variability_pval_adj"
# Increase, decrease, small significant increase, not significant, no test.
CENTERS = np.array([[0, 0], [1, 0], [2, 1], [3, 0], [4, 1.0]])


@pytest.fixture
def adata():
    """Return 200 coincident cells at each center. In the first, only one cell is significant."""
    codes = np.repeat(np.arange(5), 200)
    p_values = np.array([0.5, 0.01, 0.01, 0.05, np.nan])[codes]
    p_values[0] = 0.01
    ratios = np.array([2, 0.5, 1.01, 8, np.nan])[codes]
    adata = make_adata(CENTERS[codes], **{RATIO: ratios, P_VALUE: p_values})
    adata.obs["half"] = (np.arange(1000) % 2).astype(str)
    return adata


@pytest.mark.parametrize("options", [{}, {"marker": "o"}, {"sort_order": True}, {"vmax": 1.5}])
@pytest.mark.parametrize("style", ["default", "dark_background"])
def test_only_significant_ratios_are_colored_and_lie_on_top(adata, options, style):
    with plt.style.context(style):
        ax = plot_embedding(adata, color=RATIO, size=200, **options)
        pixels = read_pixels(ax, [*CENTERS, [2, 0]])
    increase, decrease, small_increase, muted, untested, background = pixels
    assert increase[0] - increase[2] > 0.4
    assert decrease[2] - decrease[0] > 0.4
    assert small_increase[0] - small_increase[2] > 0.4
    assert np.ptp(muted) == np.ptp(untested) == 0
    assert abs(muted - background)[0] - 0.15 > abs(untested - background)[0] > 0.1


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, [0.5, 1, 2]), ({"vmax": 4}, [0.25, 1, 4]), ({"vmin": 0.8, "vmax": 3}, [0.8, 1, 3])],
)
def test_scale_is_logarithmic_and_centered_on_one(adata, options, expected):
    ax = plot_embedding(adata, color=RATIO, **options)
    ax.figure.canvas.draw()
    np.testing.assert_allclose(np.exp(ax.collections[0].norm.inverse([0, 0.5, 1])), expected)
    labels = ax.figure.axes[1].get_yticklabels()
    positions = [label.get_position()[1] for label in labels]
    np.testing.assert_allclose(parse_fold_labels(labels), np.exp(positions))


@pytest.mark.parametrize("p_value", [0.5, np.nan])
def test_null_has_no_colored_cell(adata, p_value):
    adata.obs[P_VALUE] = p_value
    ax = plot_embedding(adata, color=RATIO, size=200)
    assert not np.ptp(read_pixels(ax, CENTERS), axis=1).any()
    assert "None of these cells has a significant ratio" in get_figure_text(ax.figure)


@pytest.mark.parametrize("split_by", [None, "half"])
def test_record_names_conditions_and_p_value_column(adata, split_by):
    adata.obs = adata.obs.rename(columns={RATIO: "dose_ratio", P_VALUE: "dose_p"})
    adata.uns["dose_ratio"] = {
        "scdensmap_format": 3,
        "tool": RATIO,
        "pval_key": "dose_p",
        "condition": INVALID_MATHTEXT,
        "reference": "ctrl",
    }
    figure = plot_embedding(adata, color="dose_ratio", split_by=split_by, return_fig=True)
    figure.canvas.draw()
    text = get_figure_text(figure)
    assert f"{INVALID_MATHTEXT} relative to ctrl" in text
    assert (f"{INVALID_MATHTEXT} against ctrl" in text) == (split_by is None)
    assert "adjusted p ≥ 0.05" in text
    assert "No test" in text
    with pytest.raises(ValueError, match=r"Pass one of \['dose_ratio'\]"):
        plot_embedding(adata, color=RATIO)


@pytest.mark.parametrize("column", [RATIO, P_VALUE])
def test_missing_column_names_the_call_to_run(adata, column):
    del adata.obs[column]
    with pytest.raises(ValueError, match=rf"{column}.*local_variability\(adata, condition_key="):
        plot_embedding(adata, color=RATIO)


@pytest.mark.parametrize("options", [{"vmin": 0}, {"vmin": -1}, {"vmax": 0.9}, {"norm": LogNorm()}])
def test_invalid_limits_raise(adata, options):
    with pytest.raises(ValueError, match="Pass ratios"):
        plot_embedding(adata, color=RATIO, **options)
