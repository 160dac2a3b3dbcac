"""`tl.densmap`, and behavior that it has in common with `tl.densne`."""

import io
import signal
import subprocess
import sys
import threading

import anndata as ad
import numba
import numpy as np
import pytest
import scanpy as sc
from scipy.spatial import KDTree, procrustes

import scdensmap as dm
from scdensmap._embedding.optimization.umap import fit_output_kernel
from scdensmap._io import reporting
from tests.helpers import (
    capture_log,
    compute_brute_force_radii,
    compute_correlation,
    compute_embedding,
    compute_group_widths,
    compute_knn_radii,
    get_original_radii,
    make_blob_adata,
    make_graph_adata,
    make_mixture_adata,
    simulate_mixture,
    take_snapshot,
)

parametrize_method = pytest.mark.parametrize("method", ["densmap", "densne"])


def test_radii_match_documented_formulas():
    adata = make_mixture_adata()
    dm.tl.densmap(adata)
    expected_original = compute_brute_force_radii(adata.obsm["X_pca"], adata.obsp["connectivities"])
    np.testing.assert_allclose(get_original_radii(adata), expected_original, atol=1e-5)

    positions = adata.obsm["X_densmap"]
    params = adata.uns["densmap"]["params"]
    distances, _ = KDTree(positions).query(positions, 15)
    squared_distances = distances[:, 1:] ** 2
    similarities = 1 / (1 + params["a"] * squared_distances ** params["b"])
    expected_embedding = np.log(np.average(squared_distances, axis=1, weights=similarities))
    np.testing.assert_allclose(adata.obs["densmap_radius_embedding"], expected_embedding, atol=1e-4)
    assert positions.dtype == np.float32


@pytest.mark.slow
def test_radii_and_output_kernel_match_umap_learn():
    import umap

    adata = make_mixture_adata(300)
    dm.tl.densmap(adata)
    model = umap.UMAP(
        densmap=True,
        output_dens=True,
        n_epochs=500,
        random_state=0,
        n_jobs=1,
        compatibility_layout=True,
    )
    _, expected_radii, _ = model.fit_transform(adata.obsm["X_pca"])
    # The radii differ slightly because umap-learn drops edges with a weight below 1 / n_epochs.
    np.testing.assert_allclose(get_original_radii(adata), expected_radii, atol=0.01)
    for min_dist, kernel_spread in (0.1, 1), (0.5, 1), (0.3, 2):
        expected_params = umap.umap_.find_ab_params(kernel_spread, min_dist)
        actual_params = fit_output_kernel(min_dist, kernel_spread)
        np.testing.assert_allclose(actual_params, expected_params, rtol=1e-3)


def test_original_radii_are_independent_of_maxiter():
    short_run = dm.tl.densmap(make_mixture_adata(), maxiter=1, copy=True)
    long_run = dm.tl.densmap(make_mixture_adata(), maxiter=300, copy=True)
    np.testing.assert_array_equal(get_original_radii(short_run), get_original_radii(long_run))


@parametrize_method
def test_embedded_blob_widths_are_proportional_to_original_widths(method):
    adata = make_blob_adata("width")
    embedded_widths = compute_group_widths(compute_embedding(adata, method), adata.obs["blob"])
    assert (np.diff(embedded_widths) > 0).all()
    ratios = embedded_widths / compute_group_widths(adata.obsm["X_pca"], adata.obs["blob"])
    assert ratios.max() / ratios.min() < 2


@pytest.mark.parametrize(("method", "max_width_ratio"), [("densmap", 1.6), ("densne", 3)])
def test_embedded_blob_widths_are_independent_of_cell_count(method, max_width_ratio):
    adata = make_blob_adata("count")
    labels = adata.obs["blob"]
    widths = compute_group_widths(compute_embedding(adata, method), labels)
    baseline_widths = compute_group_widths(compute_embedding(adata, method, dens_lambda=0), labels)
    assert widths.max() / widths.min() < max_width_ratio
    assert baseline_widths.max() / baseline_widths.min() > 2 * max_width_ratio


def test_compact_majority_cluster_has_proportional_width():
    labels = np.repeat([0, 1, 2], [2500, 300, 300])
    noise = np.random.default_rng(0).standard_normal((3100, 2))
    points = noise * np.array([0.1, 1, 3])[labels, None] + 40 * labels[:, None]
    positions = compute_embedding(make_graph_adata(points))
    ratios = compute_group_widths(positions, labels) / compute_group_widths(points, labels)
    assert ratios.max() / ratios.min() < 2


def compute_density_roughness(positions):
    """Return the mean change in log density between neighborhoods of 15, 60 and 240 cells.

    Spurious clusters and holes make the density estimate depend on the neighborhood size.
    """
    log_areas_per_cell = [compute_knn_radii(positions, k) - np.log(k + 1) for k in (15, 60, 240)]
    return np.abs(np.diff(log_areas_per_cell, axis=0)).mean(axis=1)


# Two-dimensional input keeps its sampling noise, which UMAP amplifies, so its bound is higher.
@pytest.mark.parametrize(
    ("n_cells", "n_dims", "max_roughness_ratio"), [(5000, 2, 2.2), (5000, 50, 1), (30_000, 8, 1)]
)
@pytest.mark.slow
def test_single_gaussian_embedding_has_smooth_density(n_cells, n_dims, max_roughness_ratio):
    rng = np.random.default_rng(0)
    adata = make_graph_adata(rng.standard_normal((n_cells, n_dims)))
    roughness = compute_density_roughness(compute_embedding(adata))
    gaussian_roughness = compute_density_roughness(rng.standard_normal((n_cells, 2)))
    assert (roughness < max_roughness_ratio * gaussian_roughness).all()


def test_default_objective_outperforms_published_objective_and_umap():
    adata = sc.datasets.pbmc68k_reduced()

    def compute_mean_scores(**options):
        runs = (dm.tl.densmap(adata, random_state=seed, copy=True, **options) for seed in range(8))
        return sum(dm.tl.embedding_quality(run, "densmap") for run in runs) / 8

    umap_scores = compute_mean_scores(dens_lambda=0)
    published_scores = compute_mean_scores(objective="published")
    default_scores = compute_mean_scores()
    assert published_scores["density"] > umap_scores["density"] + 0.3
    assert default_scores["density"] > published_scores["density"] + 0.05
    assert default_scores["recall"] > published_scores["recall"]


def test_extreme_cells_do_not_dominate_embedding_range():
    points, _ = simulate_mixture(2000, n_dims=30)
    points[:12] = 30 + 15 * np.random.default_rng(0).standard_normal((12, 30))
    positions = compute_embedding(make_graph_adata(points))
    assert np.ptp(positions, axis=0).max() < 3 * np.ptp(positions[12:], axis=0).max()


@pytest.mark.parametrize(("method", "n_cells"), [("densmap", 13_000), ("densne", 8100)])
def test_embedding_is_bitwise_identical_for_any_thread_count(method, n_cells):
    adata = make_mixture_adata(n_cells)
    serial = compute_embedding(adata, method, n_jobs=1, maxiter=30)
    for n_jobs in 2, 3:
        parallel = compute_embedding(adata, method, n_jobs=n_jobs, maxiter=30)
        assert parallel.tobytes() == serial.tobytes()
    assert not np.array_equal(serial, compute_embedding(adata, method, maxiter=30, random_state=1))


def get_global_state():
    _, rng_keys, rng_position, *_ = np.random.get_state()  # noqa: NPY002
    return rng_keys.tobytes(), rng_position, numba.get_num_threads(), threading.active_count()


@parametrize_method
@pytest.mark.parametrize("random_state", [None, np.random.default_rng(1), np.random.RandomState(1)])
def test_run_preserves_global_state_and_stores_reproducible_seed(method, random_state):
    adata = make_mixture_adata()
    initial_state = get_global_state()
    result = getattr(dm.tl, method)(adata, random_state=random_state, copy=True)
    assert get_global_state() == initial_state
    stored_seed = result.uns[method]["params"]["random_state"]
    reproduced = compute_embedding(adata, method, random_state=stored_seed)
    np.testing.assert_array_equal(reproduced, result.obsm[f"X_{method}"])


def test_disabled_density_term_gives_umap_for_both_objectives():
    adata = make_mixture_adata()
    expected = compute_embedding(adata, dens_lambda=0)
    published_positions = compute_embedding(adata, dens_lambda=0, objective="published")
    np.testing.assert_array_equal(published_positions, expected)
    with pytest.warns(UserWarning, match="no effect"):
        zero_fraction_positions = compute_embedding(adata, dens_frac=0)
    np.testing.assert_array_equal(zero_fraction_positions, expected)


@pytest.mark.parametrize("n_components", [1, 3, 5])
@pytest.mark.slow
def test_density_is_preserved_for_any_n_components(n_components):
    adata = make_mixture_adata()
    positions = compute_embedding(adata, n_components=n_components)
    assert positions.shape == (600, n_components)
    original_radii = compute_knn_radii(adata.obsm["X_pca"])
    assert compute_correlation(compute_knn_radii(positions), original_radii) > 0.85


def test_array_init_pos_determines_cluster_arrangement():
    adata = make_mixture_adata()
    vertices = np.array([[0, 0], [100, 0], [50, 90]])[adata.obs["type"].cat.codes]
    for init_pos in vertices, vertices[:, ::-1]:
        positions = compute_embedding(adata, init_pos=init_pos)
        for axis in 0, 1:
            assert compute_correlation(positions[:, axis], init_pos[:, axis]) > 0.7


def test_paga_init_pos_determines_cluster_arrangement():
    adata = sc.datasets.pbmc68k_reduced()
    with pytest.raises(ValueError, match=r"sc\.tl\.paga"):
        dm.tl.densmap(adata, init_pos="paga")
    sc.tl.paga(adata, "louvain")
    sc.pl.paga(adata, plot=False)
    paga_positions = adata.uns["paga"]["pos"][adata.obs["louvain"].cat.codes.to_numpy()]
    _, _, disparity = procrustes(paga_positions, compute_embedding(adata, init_pos="paga"))
    assert disparity < 0.5


@parametrize_method
def test_copy_stores_results_under_key_added_and_preserves_input(method):
    adata = make_mixture_adata()
    snapshot = take_snapshot(adata)
    result = getattr(dm.tl, method)(adata, key_added="custom", copy=True)
    assert take_snapshot(adata) == snapshot
    assert set(result.obsm) == {"X_pca", "custom"}
    assert set(result.obs) == {"type", "custom_radius_original", "custom_radius_embedding"}
    assert result.uns["custom"]["method"] == method


@pytest.mark.parametrize("file_format", ["h5ad", "zarr"])
def test_results_round_trip_through_file(tmp_path, file_format):
    adata = make_mixture_adata()
    dm.tl.densmap(adata, dens_lambda="auto", init_pos=adata.obsm["X_pca"][:, :2], random_state=None)
    dm.tl.densne(adata)
    dm.tl.lambda_sweep(adata, [0, 1])
    dm.tl.embedding_quality(adata, "densmap")
    path = tmp_path / f"cells.{file_format}"
    getattr(adata, f"write_{file_format}")(path)
    loaded = getattr(ad, f"read_{file_format}")(path)
    for key in "densmap", "densne", "lambda_sweep":
        assert loaded.uns[key]["params"] == adata.uns[key]["params"]
        assert loaded.uns[key]["radii"] == adata.uns[key]["radii"]
    assert loaded.uns["embedding_quality"] == adata.uns["embedding_quality"]
    assert len(dm.pl.lambda_sweep(loaded, show=False)) == 3


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dens_lambda": -1}, "dens_lambda"),
        ({"dens_lambda": np.nan}, "dens_lambda"),
        ({"dens_lambda": "best"}, "dens_lambda"),
        ({"dens_frac": 1.5}, "dens_frac"),
        ({"dens_var_shift": -1}, "dens_var_shift"),
        ({"objective": "paper"}, "published"),
        ({"min_dist": 2}, "min_dist"),
        ({"n_components": 0}, "n_components"),
        ({"n_components": 2.5}, "n_components"),
        ({"maxiter": 0}, "maxiter"),
        ({"alpha": 0}, "alpha"),
        ({"a": 0}, "`a`"),
        ({"n_jobs": 0}, "n_jobs"),
        ({"random_state": -1}, "random_state"),
        ({"init_pos": "invalid"}, "spectral"),
        ({"init_pos": np.zeros((5, 2))}, "shape"),
        ({"init_pos": np.full((600, 2), np.nan)}, "NaN"),
        ({"neighbors_key": "other"}, r"dm\.pp\.neighbors"),
        ({"use_rep": "X_scvi"}, "X_pca"),
        ({"key_added": "a/b"}, "key_added"),
        ({"key_added": "neighbors"}, "key_added"),
        ({"key_added": "X_pca"}, "key_added"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_invalid_option_raises_without_modifying_adata(options, message):
    adata = make_mixture_adata()
    snapshot = take_snapshot(adata)
    with pytest.raises(ValueError, match=message):
        dm.tl.densmap(adata, **options)
    assert take_snapshot(adata) == snapshot


class FakeTerminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("stream_class", "expects_progress"), [(FakeTerminal, True), (io.StringIO, False)]
)
def test_progress_bar_is_written_only_to_terminal(monkeypatch, stream_class, expects_progress):
    stream = stream_class()
    monkeypatch.setattr(reporting, "_PROGRESS_DELAY_SECONDS", 0)
    monkeypatch.setattr("sys.stderr", stream)
    dm.tl.densmap(make_mixture_adata(), maxiter=40)
    assert ("40/40" in stream.getvalue()) == expects_progress


def test_progress_bar_starts_no_resource_tracker():
    code = (
        "from multiprocessing import resource_tracker; resource_tracker.register = None\n"
        "from scdensmap._io.reporting import track_progress\n"
        "with track_progress('test', 1): pass"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.parametrize(("verbosity", "expects_log"), [("warning", False), ("info", True)])
def test_logging_respects_scanpy_verbosity(verbosity, expects_log):
    adata = make_mixture_adata()
    with capture_log(verbosity) as log:
        dm.tl.densmap(adata)
    assert ("X_densmap" in log.getvalue()) == expects_log


@pytest.mark.parametrize("options", [{}, {"dens_lambda": "auto", "dens_frac": 1}])
@pytest.mark.usefixtures("default_sigint_handler")
def test_sigint_stops_all_threads_without_modifying_adata(options):
    adata = make_mixture_adata()
    dm.tl.densmap(adata, maxiter=10, copy=True)  # Compile the kernels before the timer starts.
    snapshot = take_snapshot(adata)
    thread_count = threading.active_count()
    timer = threading.Timer(0.5, signal.pthread_kill, [threading.get_ident(), signal.SIGINT])
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        dm.tl.densmap(adata, maxiter=200_000, n_jobs=2, **options)
    timer.join()
    assert take_snapshot(adata) == snapshot
    assert threading.active_count() == thread_count
