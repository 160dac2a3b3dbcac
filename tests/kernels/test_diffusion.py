"""The steps along a graph's edges equal their dense definitions."""

import numpy as np
import pytest
from scipy.sparse import csr_array

from scdensmap._arrays.sparse import get_csr_arrays
from scdensmap._kernels.diffusion import diffuse_values, vote_labels

NODE_COUNT = 60


def make_weights(rng):
    """Return dense symmetric weights in which node 0 is isolated."""
    weights = np.triu(rng.random((NODE_COUNT,) * 2) * (rng.random((NODE_COUNT,) * 2) < 0.2), 1)
    weights[0] = 0
    return (weights + weights.T).astype(np.float32)


@pytest.mark.parametrize("seed", range(3))
def test_vote_labels_equals_dense_argmax(seed):
    rng = np.random.default_rng(seed)
    weights, labels = make_weights(rng), rng.integers(5, size=NODE_COUNT, dtype=np.int32)
    result = np.empty_like(labels)
    graph = get_csr_arrays(csr_array(weights))
    vote_labels(0, NODE_COUNT, graph, labels, np.zeros(5, np.float32), result)
    expected = (weights @ np.eye(5)[labels]).argmax(axis=1)
    assert result.tolist() == [labels[0], *expected[1:]]


@pytest.mark.parametrize("sharpness", [0.0, 2.0])
def test_diffuse_values_equals_dense_weighted_mean(sharpness):
    rng = np.random.default_rng(0)
    weights = make_weights(rng)
    table = rng.uniform(0.5, 2, (NODE_COUNT, 2)).astype(np.float32)
    table[1] = np.nan
    result = np.empty_like(table)
    diffuse_values(0, NODE_COUNT, get_csr_arrays(csr_array(weights)), table, 0.3, sharpness, result)

    values, variances = table.T
    squared_z_scores = np.subtract.outer(values, values) ** 2 / np.add.outer(variances, variances)
    weights[:, 1] = 0
    self_weights = (0.3 * weights.sum(axis=1) + 1e-9) * np.isfinite(values)
    kernel = weights / (1 + sharpness * np.nan_to_num(squared_z_scores)) ** 2
    kernel += np.diag(self_weights)
    expected = kernel @ np.nan_to_num(table) / kernel.sum(axis=1, keepdims=True)
    np.testing.assert_allclose(result, expected, rtol=1e-5)


def test_diffuse_values_leaves_isolated_missing_node_missing():
    graph = get_csr_arrays(csr_array(make_weights(np.random.default_rng(0))))
    table = np.ones((NODE_COUNT, 2), np.float32)
    table[0] = np.nan
    result = np.empty_like(table)
    diffuse_values(0, NODE_COUNT, graph, table, 0.3, 2.0, result)
    np.testing.assert_allclose(result, table, rtol=1e-5)
