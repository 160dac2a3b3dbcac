"""Nearest-neighbor search and duplicate detection."""

import os
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.spatial.distance import cdist
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import threadpool_limits

from scdensmap._backend.cpu import CpuBackend
from scdensmap._neighbors.search import inverted_file, other_metrics
from scdensmap._neighbors.search.duplicates import find_duplicates
from scdensmap._neighbors.search.nearest import find_neighbors, query_neighbors
from scdensmap._neighbors.search.results import Neighbors
from tests.helpers import make_graph_adata, simulate_mixture

HYPOTHESIS_SETTINGS = settings(max_examples=25, deadline=None, derandomize=True, database=None)


def measure_recall(points, neighbors, metric="euclidean"):
    """Return the recall of every seventh cell. A neighbor that ties with a true one counts."""
    cells = np.arange(0, len(points), 7)
    k = neighbors.indices.shape[1]
    true_distances, _ = NearestNeighbors(metric=metric).fit(points).kneighbors(points[cells], k + 1)
    thresholds = (true_distances[:, -1:] * (1 + 1e-4)) ** 2
    return (neighbors.squared_distances[cells] <= thresholds).mean()


@HYPOTHESIS_SETTINGS
@given(st.integers(2, 1500), st.integers(1, 40), st.integers(1, 70), st.sampled_from([-25, 0, 25]))
def test_search_matches_brute_force(n_points, n_dimensions, max_neighbors, exponent):
    points = simulate_mixture(n_points, n_dimensions, n_points)[0].astype(float) * 10.0**exponent
    queries = points[::3] * 1.01
    k = min(max_neighbors, n_points)
    indices, squared_distances = query_neighbors(points, queries, k, CpuBackend(1))
    all_squared_distances = cdist(queries, points, "sqeuclidean")
    tolerances = {"rtol": 1e-3, "atol": 1e-7 * 100.0**exponent}
    np.testing.assert_allclose(
        squared_distances, np.sort(all_squared_distances, axis=1)[:, :k], **tolerances
    )
    np.testing.assert_allclose(
        np.take_along_axis(all_squared_distances, indices, axis=1), squared_distances, **tolerances
    )


def test_search_resolves_tight_float32_cluster_with_large_offset():
    points = (1000 + 0.01 * np.random.default_rng(0).standard_normal((300, 5))).astype(np.float32)
    neighbors = find_neighbors(points, 5, CpuBackend(1)).neighbors
    expected = np.sort(cdist(points, points, "sqeuclidean"), axis=1)[:, 1:6]
    np.testing.assert_allclose(neighbors.squared_distances, expected, rtol=1e-5)


def make_quantization_case(name):
    """Return 1,500 points whose residuals strain the 8-bit lower bounds of the search."""
    rng = np.random.default_rng(0)
    gaussian = rng.standard_normal((1500, 300))
    points_by_name = {
        "one_dominant_axis": gaussian[:, :41] * np.r_[100, np.ones(40)],
        "two_equal_axes": gaussian[:, [0, 0]] + 1e-3 * gaussian[:, 1:3],
        # Rounding to the nearest integer would turn all the small coordinates into zero.
        "many_small_axes": np.c_[np.sign(gaussian[:, :4]), 0.002 * gaussian[:, [4] * 2000]],
        "tight_clusters": gaussian[rng.integers(30, size=1500), :20] + 1e-4 * gaussian[:, 20:40],
        "heavy_tails": rng.standard_cauchy((1500, 17)),
        "many_dimensions": gaussian,
    }
    return points_by_name[name].astype(np.float32)


@pytest.mark.parametrize(
    "name",
    [
        "one_dominant_axis",
        "two_equal_axes",
        "many_small_axes",
        "tight_clusters",
        "heavy_tails",
        "many_dimensions",
    ],
)
def test_exact_search_loses_no_neighbor_to_quantization(name):
    points = make_quantization_case(name)
    queries = points[::5]
    neighbors = query_neighbors(points, queries, 20, CpuBackend(1))
    expected = np.sort(cdist(queries, points, "sqeuclidean"), axis=1)[:, :20]
    np.testing.assert_allclose(neighbors.squared_distances, expected, rtol=2e-5)


def test_search_matches_brute_force_without_cpu_extensions(tmp_path):
    script = """
import numpy
from scipy.spatial.distance import cdist
from scdensmap._backend.cpu import CpuBackend
from scdensmap._neighbors.search.nearest import find_neighbors
points = numpy.random.default_rng(0).standard_normal((600, 21), numpy.float32)
actual = find_neighbors(points, 20, CpuBackend(1)).neighbors.squared_distances
expected = numpy.sort(cdist(points, points, "sqeuclidean"), axis=1)[:, 1:21]
numpy.testing.assert_allclose(actual, expected, rtol=1e-5)
"""
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CACHE_DIR": str(tmp_path)}
    subprocess.run([sys.executable, "-c", script], check=True, env=environment)


@pytest.mark.parametrize("layout", ["column_major", "leading_columns"])
def test_search_converts_memory_layout_once(layout, monkeypatch):
    points = simulate_mixture(1000)[0].astype(np.float32)
    expected = find_neighbors(points, 5, CpuBackend(1)).neighbors
    is_column_major = layout == "column_major"
    view = (
        np.asfortranarray(points)
        if is_column_major
        else np.c_[points, points][:, : points.shape[1]]
    )
    are_contiguous = []
    take_blocks = inverted_file.take_blocks

    def record_layout(queries, rows):
        are_contiguous.append(queries.flags.c_contiguous)
        return take_blocks(queries, rows)

    monkeypatch.setattr(inverted_file, "take_blocks", record_layout)
    np.testing.assert_equal(find_neighbors(view, 5, CpuBackend(1)).neighbors, expected)
    assert set(are_contiguous) == {True}


def test_search_resolves_float64_points_with_large_offset():
    points = simulate_mixture(300)[0].astype(float) + 1e10
    neighbors = find_neighbors(points, 5, CpuBackend(1)).neighbors
    expected = np.sort(cdist(points, points, "sqeuclidean"), axis=1)[:, 1:6]
    np.testing.assert_allclose(neighbors.squared_distances, expected, rtol=1e-4)


@pytest.mark.parametrize("n_points", [1000, 9000])
@pytest.mark.parametrize(("value", "n_outliers"), [(1e8, 1), (-1e14, 1), (1e8, 100)])
def test_extreme_values_do_not_change_neighbors_of_other_cells(n_points, value, n_outliers):
    points, _ = simulate_mixture(n_points)
    points[:n_outliers, 0] = value
    assert len(find_duplicates(points).first_indices) == n_points
    distances = make_graph_adata(points).obsp["distances"][n_outliers:]
    cells = np.arange(0, n_points - n_outliers, 20)
    ordinary_points = points[n_outliers:]
    expected = cdist(ordinary_points[cells], ordinary_points).argsort(axis=1)[:, 1:15] + n_outliers
    assert (distances[cells[:, None], expected] > 0).mean() > 0.985


def test_fill_value_beyond_float32_range_of_distances_is_refused():
    points, _ = simulate_mixture()
    points[3, 0] = np.finfo(np.float32).max
    with pytest.raises(ValueError, match=r"magnitude 3\.4e\+38.*fill value"):
        make_graph_adata(points)


@pytest.mark.parametrize("dataset", ["gaussian_3d", "mixture", "gaussian_60d"])
def test_search_reaches_target_recall_and_reports_it_accurately(dataset):
    gaussian = np.random.default_rng(0).standard_normal((12_000, 60))
    points_by_dataset = {
        "gaussian_3d": gaussian[:, :3],
        "mixture": simulate_mixture(12_000)[0],
        "gaussian_60d": gaussian,
    }
    points = points_by_dataset[dataset]
    neighbors, recall = find_neighbors(points, 14, CpuBackend(1))
    assert recall >= 0.99
    if dataset != "gaussian_60d":  # Only this dataset may fall back to the exact search.
        assert recall < 1
    assert measure_recall(points, neighbors) == pytest.approx(recall, abs=0.003)


def test_approximate_search_finds_neighbors_in_rare_clusters():
    rng = np.random.default_rng(0)
    n_clusters = 8
    cluster_size = 20
    centers = 3 * rng.standard_normal((n_clusters, 1, 10))
    rare_points = centers + 0.3 * rng.standard_normal((n_clusters, cluster_size, 10))
    points = np.vstack([rare_points.reshape(-1, 10), rng.standard_normal((30_000, 10))])
    neighbors = find_neighbors(points, 14, CpuBackend(1)).neighbors
    rare_cells = np.arange(n_clusters * cluster_size)
    neighbor_clusters = neighbors.indices[rare_cells] // cluster_size
    assert (neighbor_clusters == rare_cells[:, None] // cluster_size).mean() > 0.99


@pytest.mark.parametrize(("n_clusters", "cluster_size"), [(1000, 50), (2000, 20)])
def test_approximate_search_links_no_separate_clusters(n_clusters, cluster_size):
    rng = np.random.default_rng(1)
    labels = np.repeat(np.arange(n_clusters), cluster_size)
    points = 10 * rng.standard_normal((n_clusters, 30))[labels]
    points += rng.standard_normal(points.shape)
    neighbors = find_neighbors(points, 14, CpuBackend(1)).neighbors
    assert (labels[neighbors.indices] == labels[:, None]).all()
    with CpuBackend(3) as cpu:
        parallel_neighbors = find_neighbors(points, 14, cpu).neighbors
    np.testing.assert_array_equal(parallel_neighbors.indices, neighbors.indices)


def test_nn_descent_rows_that_miss_their_cluster_are_searched_again(monkeypatch):
    labels = np.repeat(np.arange(100), 20)
    rng = np.random.default_rng(0)
    points = 10 * rng.standard_normal((100, 10))[labels] + rng.standard_normal((2000, 10))
    distances = cdist(points, points, "cityblock")
    distances[0, 1:20] = np.inf
    indices = distances.argsort(axis=1)[:, :11]
    result = Neighbors(indices, np.take_along_axis(distances, indices, axis=1) ** 2)
    monkeypatch.setattr(other_metrics, "_MAX_BRUTE_FORCE_OPERATIONS", 0)
    monkeypatch.setattr(other_metrics, "iterate_nn_descent_results", lambda *_: [result])
    neighbors = find_neighbors(points, 10, CpuBackend(1), "manhattan").neighbors
    assert (labels[neighbors.indices] == labels[:, None]).all()


@pytest.mark.slow
def test_nn_descent_reaches_target_recall(monkeypatch):
    points = np.random.default_rng(0).standard_normal((3000, 20))
    monkeypatch.setattr(other_metrics, "_MAX_BRUTE_FORCE_OPERATIONS", 0)
    monkeypatch.setattr(other_metrics, "_OVERSAMPLING_FACTORS", [1, 4])
    neighbors, recall = find_neighbors(points, 10, CpuBackend(1), "manhattan")
    assert 0.99 <= recall < 1
    assert measure_recall(points, neighbors, "manhattan") == pytest.approx(recall, abs=0.005)


def test_keyboard_interrupt_terminates_nn_descent_process(monkeypatch):
    monkeypatch.setattr(other_metrics, "_MAX_BRUTE_FORCE_OPERATIONS", 0)
    workers = []

    def interrupt_after_worker_starts(_future):
        # A new process shows its parent's command line until it calls exec, so this polls.
        for _ in range(300):
            children = psutil.Process().children()
            workers.extend(child for child in children if "Loky" in " ".join(child.cmdline()))
            if workers:
                break
            time.sleep(0.1)
        raise KeyboardInterrupt

    monkeypatch.setattr("joblib.externals.loky._base.Future.result", interrupt_after_worker_starts)
    with pytest.raises(KeyboardInterrupt):
        find_neighbors(simulate_mixture(500)[0], 5, CpuBackend(1), "manhattan")
    assert workers
    assert not any(worker.is_running() for worker in workers)


@pytest.mark.parametrize("metric", ["manhattan", "chebyshev"])
def test_brute_force_tie_breaking_is_independent_of_thread_count(metric):
    points = np.random.default_rng(0).poisson(2, (1500, 30)).astype(np.float32)

    def find_neighbor_indices(n_threads):
        with threadpool_limits(n_threads), CpuBackend(n_threads) as cpu:
            return query_neighbors(points, points, 15, cpu, metric).indices

    np.testing.assert_array_equal(find_neighbor_indices(1), find_neighbor_indices(2))


@pytest.mark.parametrize("recall", [0.9, 1])
def test_query_result_is_independent_of_other_queries_and_thread_count(recall):
    rounded_points = simulate_mixture(21_000)[0].round()  # Rounding creates ties.
    points, queries = np.split(rounded_points, [20_000])
    exact_result = query_neighbors(points, queries, 15, CpuBackend(1))
    with CpuBackend(3) as cpu:
        full_result = query_neighbors(points, queries, 15, cpu, recall=recall)
    subset_result = query_neighbors(points, queries[::7], 15, CpuBackend(1), recall=recall)
    is_exact = (full_result.squared_distances == exact_result.squared_distances).all()
    assert is_exact == (recall == 1)
    np.testing.assert_array_equal(subset_result.indices, full_result.indices[::7])


def test_search_completes_rows_when_probed_lists_have_too_few_points():
    points, _ = simulate_mixture(9000)
    queries = points[::50]
    k = 800
    indices, squared_distances = query_neighbors(points, queries, k, CpuBackend(1), recall=0.05)
    assert indices.min() >= 0
    assert all(len(set(row)) == k for row in indices.tolist())
    expected = np.take_along_axis(cdist(queries, points, "sqeuclidean"), indices, axis=1)
    np.testing.assert_allclose(squared_distances, expected, rtol=1e-4)


@HYPOTHESIS_SETTINGS
@given(st.integers(1, 300), st.integers(1, 20), st.sampled_from([1e-9, 1, 1e9]))
def test_find_duplicates_is_scale_invariant(n_distinct, n_dimensions, scale):
    rng = np.random.default_rng(n_distinct)
    point_ids = rng.integers(n_distinct, size=2 * n_distinct)
    distinct_points = rng.permutation(n_distinct * n_dimensions).reshape(n_distinct, n_dimensions)
    first_indices, inverse_indices = find_duplicates(scale * distinct_points[point_ids])
    _, expected_first_indices = np.unique(point_ids, return_index=True)
    np.testing.assert_array_equal(first_indices, np.sort(expected_first_indices))
    np.testing.assert_array_equal(point_ids[first_indices][inverse_indices], point_ids)


@pytest.mark.parametrize(("offset", "k"), [(300, 15), (30, 90)])
def test_distant_group_smaller_than_k_gets_complete_rows(offset, k):
    """Neither the first pass nor the retry probes any list beyond that of the group."""
    rng = np.random.default_rng(0)
    points = 5 * rng.normal(size=(50, 30))[rng.integers(50, size=9000)]
    points += rng.normal(size=points.shape)
    points[:8] = offset + rng.normal(size=(8, 30))
    neighbors = find_neighbors(points.astype(np.float32), k, CpuBackend(1)).neighbors
    assert (neighbors.indices >= 0).all()
    expected = np.sort(cdist(points[:8], points, "sqeuclidean"))[:, 1 : k + 1]
    np.testing.assert_allclose(neighbors.squared_distances[:8], expected, rtol=1e-3)
