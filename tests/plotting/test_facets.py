"""`pl.densmap` with `split_by`."""

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest

from tests.helpers import get_original_radii, make_adata
from tests.plotting.helpers import (
    get_figure_text,
    get_plot_scales,
    make_gaussian_adata,
    plot_embedding,
    read_darkness,
    read_pixels,
)


def test_equal_values_have_equal_colors_in_all_facets():
    # The facets have equal values at (0, 0), and different values at (1, 1).
    facet_positions = np.vstack([np.zeros((100, 2)), np.ones((900, 2))])
    expression = np.r_[[1] * 10, [0] * 990, [1] * 10, [0] * 90, [1] * 900]
    adata = make_adata(
        np.vstack([facet_positions] * 2), gene=expression, constant=0, batch=np.arange(2000) // 1000
    )
    for options in {"color": "gene"}, {"color": "constant"}, {"color": "gene", "vmax": "p10"}:
        _, user_axes = plt.subplots(1, 2)
        for ax in None, user_axes:
            left, right = plot_embedding(adata, split_by="batch", ax=ax, **options)
            np.testing.assert_array_equal(read_pixels(left, [[0, 0]]), read_pixels(right, [[0, 0]]))
            assert left.bbox.size == pytest.approx(right.bbox.size)


@pytest.mark.parametrize("n_groups", [2, 40])
def test_facets_have_equal_scales_and_cell_counts(n_groups):
    adata = make_gaussian_adata(20_000)
    radii = get_original_radii(adata, "pca")
    weights = np.linspace(1, 9, n_groups)
    adata.obs["dose"] = np.random.default_rng(0).choice(n_groups, 20_000, p=weights / weights.sum())
    axes = plot_embedding(adata, split_by="dose", vmax="p90")
    assert [ax.get_title() for ax in axes] == [str(dose) for dose in range(n_groups)]
    assert len({get_plot_scales(ax) for ax in axes}) == 1
    assert axes[0].collections[0].get_clim()[1] == np.percentile(radii, 90)
    min_group_size = adata.obs["dose"].value_counts().min()
    for dose, ax in enumerate(axes):
        values = ax.collections[0].get_array()
        assert values.count() == min_group_size
        assert np.isin(values.compressed(), radii[adata.obs["dose"] == dose]).all()
        assert values.mask.sum() == (adata.obs["dose"] != dose).sum()
    assert f"equal numbers of cells, {min_group_size:,} each" in get_figure_text(axes[0].figure)
    axes[0].figure.canvas.draw()
    np.testing.assert_allclose([ax.bbox.size for ax in axes], [axes[0].bbox.size] * n_groups)


def test_subsampling_equalizes_darkness_of_unequal_groups():
    adata = make_gaussian_adata(30_000)
    adata.obs["is_large_group"] = np.arange(30_000) >= 3000
    positions = np.random.default_rng(0).uniform(-2, 2, (20_000, 2))

    def compute_darkness_ratio(**options):
        small_ax, large_ax = plot_embedding(
            adata, color="label", split_by="is_large_group", na_color="white", **options
        )
        return read_darkness(large_ax, positions).mean() / read_darkness(small_ax, positions).mean()

    assert compute_darkness_ratio() == pytest.approx(1, abs=0.05)
    assert compute_darkness_ratio(cells_per_panel="all") > 1.5


def test_small_group_does_not_set_default_cells_per_panel(adata):
    adata.obs["donor"] = ["a"] * 3 + ["b"] * 297 + ["c"] * 290 + [None] * 10
    axes = plot_embedding(adata, color=["type", "densmap_radius_original"], split_by="donor")
    assert [ax.get_title() for ax in axes] == ["a\n3 cells", "b", "c"] * 2
    assert [ax.collections[0].get_array().count() for ax in axes] == [3, 290, 290] * 2
    figure, user_axes = plt.subplots(1, 3)
    returned_axes = plot_embedding(adata, split_by="donor", cells_per_panel=50, ax=user_axes)
    assert returned_axes == list(user_axes)
    assert "50 each" in get_figure_text(figure)


@pytest.mark.parametrize(
    "column",
    [
        [False, True] * 50,
        pd.array([False, True, None, None] * 25, "boolean"),
        pd.Categorical([False, True] * 50),
        ["False", "True"] * 50,
    ],
)
def test_boolean_facet_titles_name_their_column(column):
    adata = make_gaussian_adata(100)
    adata.obs["is_doublet"] = column
    titles = [ax.get_title() for ax in plot_embedding(adata, split_by="is_doublet")]
    assert titles == ["is_doublet = False", "is_doublet = True"]
