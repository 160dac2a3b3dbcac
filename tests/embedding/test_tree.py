"""The k-d tree of an embedding, and the crowding term that traverses it."""

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist

from scdensmap._embedding import constants
from scdensmap._embedding.optimization.density import CrowdingTerm
from tests.helpers import build_tree

TARGET_CROWDING = constants.NEIGHBORHOOD_SIZE / 6
"""The expected Σ (1 - d/h)² of 32 points that are uniformly distributed in a disk of radius h."""


@settings(max_examples=25, deadline=None, derandomize=True, database=None)
@given(st.integers(2, 700), st.sampled_from([2, 3]), st.integers(1, 60), st.booleans())
def test_nearest_distances_match_brute_force(n_points, n_axes, k, has_ties):
    rng = np.random.default_rng(n_points)
    points = rng.standard_normal((n_points, n_axes)) ** 3
    points = (points.round() if has_ties else points).astype(np.float32)
    # For odd `k`, the tree is built on perturbed points, so its splits are outdated at the query.
    tree = build_tree(points + rng.random(points.shape) / 10 if k % 2 else points)
    tree.update_positions(points)
    expected = np.sort(cdist(points, points, "sqeuclidean"), axis=1)[:, 1 : k + 1]
    actual = np.full_like(expected, np.nan)
    tree.query_nearest_distances(k, actual.__setitem__)
    np.testing.assert_allclose(actual, expected, rtol=1e-5)


def test_crowding_converges_to_target_with_correct_gradient():
    n_points = 500
    points = np.random.default_rng(0).standard_normal((n_points, 2)).astype(np.float32)
    term = CrowdingTerm(build_tree(points))
    for _ in range(20):
        term.update_radii(weight=1)
    cutoffs = np.exp(term.radii[:n_points, None] / 2)

    def compute_crowding(positions):
        squared_overlaps = np.maximum(1 - cdist(positions, points) / cutoffs, 0) ** 2
        return squared_overlaps.sum(axis=1) - squared_overlaps.diagonal()

    np.testing.assert_allclose(compute_crowding(points), TARGET_CROWDING, rtol=0.01)
    differences = [
        compute_crowding(points + step) - compute_crowding(points - step)
        for step in 1e-5 * np.eye(2)
    ]
    expected = np.transpose(differences) / 2e-5 / TARGET_CROWDING
    actual = term.gradient[:n_points]
    np.testing.assert_allclose(actual, expected, atol=0.01 * abs(actual).max())


@pytest.mark.parametrize(
    ("n_axes", "noise_scale", "expects_split"),
    [(2, 0, False), (2, 0.2, True), (3, 0, False), (3, 0.15, True)],
)
def test_tree_splits_again_only_if_leaves_overlap(n_axes, noise_scale, expects_split):
    """With overlapping leaves, the cost of a traversal for all points is nearly quadratic."""
    points, noise = np.random.default_rng(0).random((2, 5000, n_axes))
    tree = build_tree(points)
    initial_order = tree.arrays.order.copy()
    for _ in range(2):  # A moderate overlap is worth a split only if it persists.
        tree.update_positions(0.01 * (points + noise_scale * noise).astype(np.float32))
    assert (tree.arrays.order != initial_order).any() == expects_split


def test_tree_splits_again_if_a_few_points_move_far():
    points = np.random.default_rng(0).random((5000, 2), np.float32)
    tree = build_tree(points)
    initial_order = tree.arrays.order.copy()
    points[:20] = 1 - points[:20]
    tree.update_positions(points)
    assert (tree.arrays.order != initial_order).any()


@pytest.mark.parametrize("exponent", [1, 9])
def test_split_separates_the_children_of_each_node(exponent):
    points = np.random.default_rng(0).standard_normal((5000, 2), np.float32) ** exponent
    arrays = build_tree(points).arrays
    left = np.flatnonzero(arrays.block_counts > 1) + 1
    right = left + 2 * arrays.block_counts[left] - 1
    assert (arrays.bounds[left, 2:] <= arrays.bounds[right, :2]).any(axis=1).all()
