"""The positions of labels with `legend_loc="on data"`."""

import pickle
from itertools import product

import matplotlib.pyplot as plt
import numpy as np
import pytest
from matplotlib.path import Path
from scipy.spatial import KDTree

from tests.helpers import make_adata
from tests.plotting.helpers import plot_embedding


def plot_labels(positions, labels, **options):
    adata = make_adata(positions, label=labels)
    return plot_embedding(adata, color="label", legend_loc="on data", **options)


def simulate_crowded_clusters(label_count, seed, dimension_count=2):
    """Return clusters with long names, most of them near the origin."""
    rng = np.random.default_rng(seed)
    centers = rng.laplace(0, 4, (label_count, dimension_count))
    codes = np.repeat(np.arange(label_count), rng.integers(10, 300, label_count))
    positions = centers[codes] + 0.4 * rng.standard_normal((len(codes), dimension_count))
    return positions, np.char.add("Cell type ", codes.astype(str))


def get_leaders(ax):
    """Return the anchor and the end of each leader line, in pixels."""
    return ax.transData.transform(ax.lines[0].get_xydata()).reshape(-1, 3, 2)[:, :2]


def find_label_targets(ax):
    """Return what each label points to in data coordinates: its leader's anchor, or its center."""
    ax.figure.canvas.draw()
    boxes = {text.get_text(): text.get_window_extent() for text in ax.texts}
    targets = {name: box.get_points().mean(axis=0) for name, box in boxes.items()}
    for anchor, end in get_leaders(ax):
        distances = {
            name: np.linalg.norm(end - end.clip(*box.get_points())) for name, box in boxes.items()
        }
        targets[min(distances, key=distances.get)] = anchor
    return {name: ax.transData.inverted().transform(target) for name, target in targets.items()}


def assert_labels_are_separate(ax):
    ax.figure.canvas.draw()
    boxes = [text.get_window_extent() for text in ax.texts if text.get_visible()]
    assert [box.count_overlaps(boxes) for box in boxes] == [1] * len(boxes) != []
    assert all(ax.bbox.contains(*corner) for box in boxes for corner in box.get_points())


@pytest.mark.parametrize("seed", range(3))
def test_crowded_labels_are_separate_and_point_to_their_cells(seed):
    positions, labels = simulate_crowded_clusters(17, seed)
    ax = plot_labels(positions, labels)
    assert_labels_are_separate(ax)
    targets = find_label_targets(ax)
    assert set(targets) == set(labels)
    for name, target in targets.items():
        assert KDTree(positions[labels == name]).query(target)[0] < 0.5
    for leader, text in product(get_leaders(ax), ax.texts):
        assert not Path(leader).intersects_bbox(text.get_window_extent().padded(-2), filled=False)


@pytest.mark.parametrize(("larger_sd", "smaller_sd"), [(1, 1), (2, 0.2), (0.2, 2)])
def test_label_is_on_component_with_most_cells(larger_sd, smaller_sd):
    noise = np.random.default_rng(0).standard_normal((1000, 2))
    centers = np.repeat([[0, 0], [20, 3], [10, 20]], [400, 320, 280], axis=0)
    deviations = np.repeat([larger_sd, smaller_sd, smaller_sd], [400, 320, 280])
    ax = plot_labels(centers + deviations[:, None] * noise, "B")
    assert np.linalg.norm(find_label_targets(ax)["B"]) < 2.5 * larger_sd


def test_label_of_ring_is_on_ring():
    rng = np.random.default_rng(0)
    angles = rng.uniform(0, 2 * np.pi, 3000)
    positions = rng.normal(10, 0.5, (3000, 1)) * np.column_stack([np.cos(angles), np.sin(angles)])
    target = find_label_targets(plot_labels(positions, "cycling"))["cycling"]
    assert np.linalg.norm(target) == pytest.approx(10, abs=1)


def test_only_small_cluster_gets_leader_and_stays_uncovered():
    positions = np.random.default_rng(0).standard_normal((3030, 2))
    positions[:30] = 0.03 * positions[:30] + [6, 0]
    ax = plot_labels(positions, np.where(np.arange(3030) < 30, "rare", "common"))
    assert np.linalg.norm(find_label_targets(ax)["common"]) < 0.5
    assert len(get_leaders(ax)) == 1
    rare_pixels = ax.transData.transform(positions[:30])
    assert not any(text.get_window_extent().count_contains(rare_pixels) for text in ax.texts)


def test_only_default_font_shrinks_for_many_labels():
    positions, labels = simulate_crowded_clusters(60, seed=0)
    assert_labels_are_separate(plot_labels(positions, labels, trim=False))
    ax = plot_labels(positions[:1000], labels[:1000], legend_fontsize=30)
    assert {text.get_fontsize() for text in ax.texts} == {30}


def test_labels_follow_resizing_and_zoom():
    positions, labels = simulate_crowded_clusters(17, seed=0)
    ax = plot_labels(positions, labels, ax=plt.subplots(figsize=(9, 9))[1])
    ax = pickle.loads(pickle.dumps(ax))
    ax.figure.set_size_inches(4, 4)
    assert_labels_are_separate(ax)
    ax.set(xlim=(0, 8), ylim=(0, 8))
    assert_labels_are_separate(ax)
    expected = set(labels[((positions > 0) & (positions < 8)).all(axis=1)])
    assert {text.get_text() for text in ax.texts if text.get_visible()} == expected


def test_user_can_move_label():
    ax = plot_labels(*simulate_crowded_clusters(5, seed=0))
    ax.texts[0].set_position((1, 2))
    ax.figure.set_dpi(200)
    ax.figure.canvas.draw()
    assert ax.texts[0].get_position() == (1, 2)


def test_labels_are_separate_in_3d():
    positions, labels = simulate_crowded_clusters(12, seed=0, dimension_count=3)
    assert_labels_are_separate(plot_labels(positions, labels, projection="3d"))


def test_each_facet_labels_only_its_own_groups():
    positions = np.array([[0, 0], [1, 1], [np.nan, 0], [0, 1.0]])
    adata = make_adata(positions, label=["a", "b", "c", None], side=["x", "y", "y", "z"])
    axes = plot_embedding(
        adata, color="label", split_by="side", cells_per_panel="all", legend_loc="on data"
    )
    names = [[text.get_text() for text in ax.texts if text.get_visible()] for ax in axes]
    assert names == [["a"], ["b"], []]
