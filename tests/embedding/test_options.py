"""Each option of `tl.densmap` and `tl.densne` has its documented effect on the embedding.

Runs with an option are compared with baseline runs that use other seeds. The difference must exceed
the seed-to-seed variation, so a test fails if its option is ignored or only changes the seed.
"""

from functools import partial

import numpy as np
import pytest
from scipy.spatial import KDTree, procrustes
from sklearn.decomposition import PCA

import scdensmap as dm
from tests.helpers import (
    compute_correlation,
    compute_embedding,
    compute_group_widths,
    compute_knn_radii,
    compute_purity,
    make_graph_adata,
    make_mixture_adata,
    simulate_mixture,
)

POINTS, LABELS = simulate_mixture()
BASELINE_SEEDS = range(5)
OPTION_SEEDS = range(5, 10)
MIN_EFFECT_SIZE = 4
"""In standard deviations of a statistic over `BASELINE_SEEDS`."""

SINGLE_EPOCH_OPTIONS = {"dens_lambda": 0, "maxiter": 1}
# A single epoch with one of these step sizes returns the initial positions.
NEGLIGIBLE_STEP_OPTIONS = {"densmap": {"alpha": 1e-9}, "densne": {"learning_rate": 1e-16}}


def compute_density_correlation(positions):
    return compute_correlation(compute_knn_radii(positions), compute_knn_radii(POINTS))


def compute_radius_sd(positions):
    return compute_knn_radii(positions).std()


def compute_mean_width(positions):
    return compute_group_widths(positions, LABELS).mean()


def compute_nearest_neighbor_distance(positions):
    distances, _ = KDTree(positions).query(positions, [2])
    return np.median(distances)


def compute_recall(positions, points=POINTS, k=15, minkowski_p=2):
    """Return the fraction of the `k` nearest neighbors in `points` that `positions` preserves."""
    expected_indices = KDTree(points).query(points, k + 1, p=minkowski_p)[1][:, 1:]
    actual_indices = KDTree(positions).query(positions, k + 1)[1][:, 1:]
    return (actual_indices[:, :, None] == expected_indices[:, None, :]).any(axis=2).mean()


def compute_small_neighborhood_recall(positions):
    return compute_recall(positions, k=4)


def compute_leading_pc_recall(positions):
    return compute_recall(positions, POINTS[:, :6])


def compute_manhattan_recall(positions):
    return compute_recall(positions, k=4, minkowski_p=1)


def measure_embeddings(compute_statistic, adata, method, seeds, options):
    """Return the statistic of one embedding per seed."""
    embeddings = [compute_embedding(adata, method, random_state=seed, **options) for seed in seeds]
    return np.array([compute_statistic(positions) for positions in embeddings])


def measure_option(compute_statistic, adata, method, options, baseline_options):
    """Return the statistics of the runs with `options`, and those of the baseline runs."""
    measure_runs = partial(measure_embeddings, compute_statistic, adata, method)
    return (
        measure_runs(OPTION_SEEDS, baseline_options | options),
        measure_runs(BASELINE_SEEDS, baseline_options),
    )


def compute_effect_sizes(values, baseline):
    return (values - baseline.mean()) / baseline.std(ddof=1)


def assert_increase(values, baseline):
    assert compute_effect_sizes(values, baseline).min() > MIN_EFFECT_SIZE


def assert_decrease(values, baseline):
    assert compute_effect_sizes(values, baseline).max() < -MIN_EFFECT_SIZE


def format_test_id(parameter):
    return getattr(parameter, "__name__", str(parameter))


@pytest.mark.parametrize(
    ("method", "options", "compute_statistic", "assert_direction"),
    [
        ("densmap", {"dens_lambda": 0.2}, compute_density_correlation, assert_decrease),
        ("densmap", {"dens_lambda": 30}, compute_recall, assert_decrease),
        ("densmap", {"dens_frac": 0.05}, compute_density_correlation, assert_decrease),
        ("densmap", {"objective": "published"}, compute_density_correlation, assert_decrease),
        ("densmap", {"min_dist": 0.5}, compute_nearest_neighbor_distance, assert_increase),
        ("densmap", {"maxiter": 10}, compute_recall, assert_decrease),
        ("densmap", {"gamma": 2}, compute_mean_width, assert_increase),
        ("densmap", {"negative_sample_rate": 10}, compute_mean_width, assert_increase),
        ("densne", {"dens_lambda": 0.001}, compute_density_correlation, assert_decrease),
        ("densne", {"dens_frac": 0.02}, compute_density_correlation, assert_decrease),
        ("densne", {"objective": "published"}, compute_density_correlation, assert_decrease),
        ("densne", {"n_pcs": 6}, compute_leading_pc_recall, assert_increase),
        ("densne", {"perplexity": 10}, compute_small_neighborhood_recall, assert_increase),
        ("densne", {"metric": "manhattan"}, compute_manhattan_recall, assert_increase),
        # Weaker attraction at the start contracts the clusters less.
        ("densne", {"early_exaggeration": 1}, compute_mean_width, assert_increase),
        ("densne", {"n_components": 3}, compute_recall, assert_increase),
        ("densne", {"maxiter": 30}, compute_recall, assert_decrease),
    ],
    ids=format_test_id,
)
def test_option_shifts_statistic_in_documented_direction(
    method, options, compute_statistic, assert_direction
):
    values, baseline = measure_option(compute_statistic, make_mixture_adata(), method, options, {})
    assert_direction(values, baseline)


@pytest.mark.parametrize("method", ["densmap", "densne"])
@pytest.mark.parametrize(
    "compute_statistic",
    [compute_density_correlation, compute_mean_width, compute_recall],
    ids=format_test_id,
)
def test_reseeding_does_not_reach_min_effect_size(method, compute_statistic):
    values, baseline = measure_option(compute_statistic, make_mixture_adata(), method, {}, {})
    for assert_direction in assert_increase, assert_decrease:
        with pytest.raises(AssertionError):
            assert_direction(values, baseline)


@pytest.mark.parametrize(
    ("options", "baseline_options"),
    [
        ({"spread": 2, "min_dist": 0.2}, {"spread": 1, "min_dist": 0.1}),
        ({"a": 0.25}, {"a": 1, "b": 1}),
    ],
    ids=str,
)
def test_doubling_output_kernel_scale_doubles_cluster_width(options, baseline_options):
    widths, baseline_widths = measure_option(
        compute_mean_width, make_mixture_adata(), "densmap", options, baseline_options
    )
    assert_increase(widths, baseline_widths)
    np.testing.assert_allclose(widths / baseline_widths.mean(), 2, rtol=0.1)


def test_larger_kernel_exponent_increases_nearest_neighbor_distance():
    # A larger `b` flattens the output kernel near zero. The density term would mask the effect.
    distances, baseline_distances = measure_option(
        compute_nearest_neighbor_distance,
        make_mixture_adata(),
        "densmap",
        options={"b": 2},
        baseline_options={"dens_lambda": 0},
    )
    assert_increase(distances, baseline_distances)


def test_negative_sample_rate_multiplies_gamma():
    adata = make_mixture_adata()
    np.testing.assert_array_equal(
        compute_embedding(adata, negative_sample_rate=10), compute_embedding(adata, gamma=2)
    )


def measure_first_step_lengths(adata, method, seeds, options):
    """Return the median displacement of the cells in a single epoch, for each seed."""
    lengths = []
    for seed in seeds:
        run_epoch = partial(
            compute_embedding, adata, method, random_state=seed, **SINGLE_EPOCH_OPTIONS
        )
        displacements = run_epoch(**options) - run_epoch(**NEGLIGIBLE_STEP_OPTIONS[method])
        lengths.append(np.median(np.linalg.norm(displacements, axis=1)))
    return np.array(lengths)


@pytest.mark.parametrize(
    ("method", "options", "baseline_options"),
    [
        ("densmap", {"alpha": 0.02}, {"alpha": 0.01}),
        # The step is proportional to the square root of `learning_rate`.
        ("densne", {"learning_rate": 800}, {"learning_rate": 200}),
    ],
    ids=str,
)
def test_step_option_doubles_first_step_length(method, options, baseline_options):
    adata = make_mixture_adata()
    lengths = measure_first_step_lengths(adata, method, OPTION_SEEDS, options)
    baseline_lengths = measure_first_step_lengths(adata, method, BASELINE_SEEDS, baseline_options)
    # Adam normalizes the first step, so the baseline's standard deviation can be zero.
    assert lengths.min() > baseline_lengths.max()
    assert lengths.mean() / baseline_lengths.mean() == pytest.approx(2, rel=0.1)


@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_neighbors_key_embeds_selected_graph(method):
    adata = make_mixture_adata()
    dm.pp.neighbors(adata, use_rep="X_pca", n_pcs=6, key_added="leading_pcs")
    options = {"neighbors_key": "leading_pcs"}
    recalls, baseline_recalls = measure_option(
        compute_leading_pc_recall, adata, method, options, {}
    )
    assert_increase(recalls, baseline_recalls)


@pytest.fixture
def connected_adata():
    """A single cluster, because initialization repositions the components of a graph."""
    return make_graph_adata(np.random.default_rng(0).standard_normal((600, 10)))


def measure_initialization(compute_statistic, adata, init_pos):
    """Return statistics of the initial positions from `init_pos`, and from the default."""
    baseline_options = SINGLE_EPOCH_OPTIONS | NEGLIGIBLE_STEP_OPTIONS["densmap"]
    options = {"init_pos": init_pos}
    return measure_option(compute_statistic, adata, "densmap", options, baseline_options)


@pytest.mark.parametrize("init_pos", ["pca", "X_pca"])
def test_init_pos_determines_initial_positions(connected_adata, init_pos):
    points = connected_adata.obsm["X_pca"]
    expected = PCA(2).fit_transform(points) if init_pos == "pca" else points[:, :2]

    def compute_disparity(positions):
        _, _, disparity = procrustes(expected, positions)
        return disparity

    disparities, baseline = measure_initialization(compute_disparity, connected_adata, init_pos)
    assert_decrease(disparities, baseline)
    assert disparities.max() < 1e-3 < 0.1 < baseline.min()


def test_random_init_pos_preserves_neighbors_at_chance_level(connected_adata):
    compute_statistic = partial(compute_recall, points=connected_adata.obsm["X_pca"])
    recalls, baseline = measure_initialization(compute_statistic, connected_adata, "random")
    assert_decrease(recalls, baseline)
    assert recalls.mean() == pytest.approx(15 / 599, rel=0.15)


@pytest.mark.parametrize(
    "options",
    [
        {"dens_lambda": 1},
        {"dens_frac": 0.9},
        {"objective": "published"},
        {"min_dist": 0.5},
        {"spread": 2},
        {"maxiter": 100},
        {"alpha": 0.5},
        {"gamma": 2},
        {"negative_sample_rate": 10},
        {"a": 1.0},
        {"b": 1.0},
        {"init_pos": "random"},
        {"init_pos": "pca"},
        {"init_pos": "X_pca"},
    ],
    ids=str,
)
def test_densmap_option_preserves_clusters(options):
    positions = compute_embedding(make_mixture_adata(), **options)
    assert compute_purity(positions, LABELS).mean() > 0.97


@pytest.mark.parametrize("method", ["densmap", "densne"])
def test_dens_var_shift_affects_only_published_objective(method):
    adata, options = make_mixture_adata(), {"dens_var_shift": 100}
    runs = measure_option(compute_radius_sd, adata, method, options, {"objective": "published"})
    assert abs(compute_effect_sizes(*runs)).min() > MIN_EFFECT_SIZE
    with pytest.warns(UserWarning, match="`dens_var_shift` has no effect"):
        compute_embedding(adata, method, maxiter=5, **options)


@pytest.mark.parametrize(
    "options",
    [
        {"n_pcs": 6},
        {"perplexity": 10},
        {"metric": "manhattan"},
        {"early_exaggeration": 4},
        {"learning_rate": 1000},
        {"n_components": 3},
        {"neighbors_key": "neighbors"},
        {"dens_lambda": "auto"},
    ],
    ids=str,
)
def test_densne_option_preserves_clusters_and_density(options):
    positions = compute_embedding(make_mixture_adata(), "densne", **options)
    assert compute_purity(positions, LABELS).mean() > 0.95
    assert compute_density_correlation(positions) > 0.85
