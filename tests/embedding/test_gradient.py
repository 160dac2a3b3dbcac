"""The optimizer's gradient, compared with finite differences of dense reference losses."""

from dataclasses import dataclass

import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import huber

from scdensmap._arrays.sparse import get_csr_arrays
from scdensmap._backend.cpu import CpuBackend
from scdensmap._embedding import constants
from scdensmap._embedding.optimization.blocks import pack_blocks
from scdensmap._embedding.optimization.density import (
    CorrelationLoss,
    CrowdingTerm,
    compute_inverse_bandwidths,
)
from scdensmap._embedding.optimization.objective import (
    AdaptiveObjective,
    PublishedObjective,
)
from scdensmap._embedding.optimization.optimizer import InitialState, Optimizer
from scdensmap._embedding.optimization.tsne import Tsne, compute_repulsion_gradient
from scdensmap._embedding.optimization.umap import Umap, fit_output_kernel
from scdensmap._kernels.epoch import (
    EDGE_SOFTENING,
    LOCAL_REPULSION_SOFTENING,
    LOCAL_WINDOW_SIZE,
    REPULSION_SOFTENING,
    SAMPLE_POOL_SIZE,
    EpochParameters,
)
from scdensmap._kernels.simd import LANE_COUNT, count_blocks
from scdensmap._neighbors.affinities import (
    FuzzyAffinity,
    PerplexityAffinity,
    build_graph_from_points,
)
from scdensmap._neighbors.graph import Graph
from tests.helpers import build_tree, simulate_mixture

N_CELLS = 64  # Divides `SAMPLE_POOL_SIZE`, so a pool contains each cell equally often.
VARIANCE_SHIFT = 0.1
NEGLIGIBLE_STEP_SIZE = 1e-9
CPU = CpuBackend(1)
# The epoch kernel's power is exact only for b = 1. Other values of b have a test of their own.
EXACT_KERNEL = 1.6, 1.0


class FullPoolUmap(Umap):
    """Draws every sample of the pool once, which makes the repulsion exact."""

    def get_epoch_parameters(self, epoch, schedule):
        return EpochParameters(
            a=self.a,
            b=self.b,
            attraction=1.0,
            repulsion=5 / 2 / SAMPLE_POOL_SIZE,
            n_negative_samples=SAMPLE_POOL_SIZE,
            step_size=NEGLIGIBLE_STEP_SIZE,
            momentum=0.0,
        )


class AttractionOnlyUmap(FullPoolUmap):
    def get_epoch_parameters(self, epoch, schedule):
        return super().get_epoch_parameters(epoch, schedule)._replace(n_negative_samples=0)


class LocalRepulsionUmap(AttractionOnlyUmap):
    """Draws every row of the local window once, with a total weight of `gamma`."""

    def get_epoch_parameters(self, epoch, schedule):
        parameters = super().get_epoch_parameters(epoch, schedule)
        return parameters._replace(
            local_repulsion=self.gamma / LOCAL_WINDOW_SIZE, n_local_samples=LOCAL_WINDOW_SIZE
        )


class GravityUmap(AttractionOnlyUmap):
    """Has a gravity of `gamma`."""

    def get_epoch_parameters(self, epoch, schedule):
        return super().get_epoch_parameters(epoch, schedule)._replace(gravity=float(self.gamma))


class UnexaggeratedTsne(Tsne):
    def get_epoch_parameters(self, epoch, schedule):
        return EpochParameters(
            a=1.0,
            b=1.0,
            attraction=1.0,
            repulsion=0.0,
            n_negative_samples=0,
            step_size=NEGLIGIBLE_STEP_SIZE,
            momentum=0.0,
        )


@dataclass
class GradientCase:
    graph: Graph
    positions: np.ndarray
    inverse_bandwidth: np.ndarray

    @property
    def anchors(self):
        return self.positions[::-1]

    @property
    def dense_weights(self):
        return self.graph.weights.toarray().astype(float)

    @property
    def pair_scales(self):
        return np.outer(self.inverse_bandwidth, self.inverse_bandwidth)

    def compute_scaled_squares(self, positions, other_positions):
        """Return d² / (σ σ') for all pairs."""
        return cdist(positions, other_positions, "sqeuclidean") * self.pair_scales

    def compute_edge_radii(self, positions, a, b):
        squares = cdist(positions, positions, "sqeuclidean") + EDGE_SOFTENING
        q = (self.dense_weights > 0) / (1 + a * squares**b)
        return np.log((q * squares).sum(axis=1) / q.sum(axis=1))

    def compute_scaled_edge_radii(self, positions, a, b):
        odds = a * (self.compute_scaled_squares(positions, positions) + EDGE_SOFTENING) ** b
        q = (self.dense_weights > 0) / (1 + odds)
        return np.log((q * odds).sum(axis=1) / q.sum(axis=1)) / b

    def compute_repulsion_loss(self, positions, a, b, softening):
        """As in UMAP, the sampled cells are constants and receive no gradient."""
        odds = a * (self.compute_scaled_squares(positions, self.positions) + softening) ** b
        return self.dense_weights.sum(axis=1) @ np.log1p(1 / odds).mean(axis=1)

    def compute_optimizer_gradient(self, method, objective=None):
        """Return the gradient of the last epoch, which is Adam's first moment at momentum 0."""
        blocks = pack_blocks(get_csr_arrays(self.graph.weights), np.arange(N_CELLS), CPU)
        repulsion = method.create_repulsion(N_CELLS, 0, CPU)
        initial = InitialState(self.positions, self.anchors, self.inverse_bandwidth)
        optimizer = Optimizer(blocks, repulsion, initial, CPU)
        if objective is None:
            optimizer.run_epoch(method.get_epoch_parameters(0, None))
        else:
            objective.run_density_phase(optimizer, self.graph, method, lambda: None)
        return 4 * optimizer.state.first_moments[blocks.cell_to_row]


def make_case(affinity, n_axes=2, has_bandwidths=True):
    rng = np.random.default_rng(1)
    points, _ = simulate_mixture(N_CELLS)
    graph = build_graph_from_points(points, affinity, CPU, "euclidean")
    inverse_bandwidth = rng.uniform(1, 3, N_CELLS) if has_bandwidths else np.ones(N_CELLS)
    return GradientCase(graph, rng.standard_normal((N_CELLS, n_axes)), inverse_bandwidth)


def compute_shifted_correlation(radii, original_radii):
    z_scores = (original_radii - original_radii.mean()) / original_radii.std()
    return (z_scores * radii).mean() / np.sqrt(radii.var() + VARIANCE_SHIFT)


def compute_numerical_gradient(function, x):
    steps = 1e-6 * np.eye(x.size).reshape(-1, *x.shape)
    differences = [function(x + step) - function(x - step) for step in steps]
    return np.reshape(differences, x.shape) / 2e-6


def assert_relative_error_below(actual, expected, tolerance):
    assert np.linalg.norm(actual - expected) < tolerance * np.linalg.norm(expected)


def compute_densmap_gradients(case, a, b, weight):
    """Return the optimizer's gradient of the published loss, and that by finite differences."""

    def compute_loss(positions):
        squares = case.compute_scaled_squares(positions, positions) + EDGE_SOFTENING
        attraction = (case.dense_weights * np.log1p(a * squares**b)).sum() / 2
        repulsion = 5 / 2 * case.compute_repulsion_loss(positions, a, b, REPULSION_SOFTENING)
        radii = case.compute_edge_radii(positions, a, b)
        density = case.dense_weights.sum() * compute_shifted_correlation(radii, case.graph.radii)
        return attraction + repulsion - weight * density

    objective = PublishedObjective(weight, 1, VARIANCE_SHIFT)
    actual = case.compute_optimizer_gradient(FullPoolUmap(a, b, n_epochs=1), objective)
    return actual / 2, compute_numerical_gradient(compute_loss, case.positions)


@pytest.mark.parametrize("n_axes", [2, 3, 5])
@pytest.mark.parametrize(("weight", "has_bandwidths"), [(0, True), (2, False)])
def test_densmap_gradient_matches_finite_differences(n_axes, has_bandwidths, weight):
    case = make_case(FuzzyAffinity(8), n_axes, has_bandwidths)
    assert_relative_error_below(*compute_densmap_gradients(case, *EXACT_KERNEL, weight), 2e-3)


@pytest.mark.parametrize("min_dist", [0, 0.1, 0.5])
def test_published_density_term_is_exact_for_any_output_kernel(min_dist):
    case = make_case(FuzzyAffinity(8), has_bandwidths=False)
    a, b = fit_output_kernel(min_dist, 1)
    with_term, without_term = (compute_densmap_gradients(case, a, b, weight) for weight in (2, 0))
    assert_relative_error_below(*np.subtract(with_term, without_term), 2e-3)


def test_local_repulsion_gradient_uses_local_softening():
    case = make_case(FuzzyAffinity(8))
    a, b = EXACT_KERNEL

    def compute_loss(positions):
        return case.compute_repulsion_loss(positions, a, b, LOCAL_REPULSION_SOFTENING)

    with_repulsion = case.compute_optimizer_gradient(LocalRepulsionUmap(a, b, 1, gamma=1))
    without_repulsion = case.compute_optimizer_gradient(LocalRepulsionUmap(a, b, 1, gamma=0))
    expected = compute_numerical_gradient(compute_loss, case.positions)
    assert_relative_error_below((with_repulsion - without_repulsion) / 2, expected, 2e-3)


@pytest.mark.parametrize("min_dist", [0, 0.1, 0.5])
def test_approximate_power_changes_gradient_by_under_two_percent(min_dist):
    case = make_case(FuzzyAffinity(8))
    a, b = fit_output_kernel(min_dist, 1)
    assert_relative_error_below(*compute_densmap_gradients(case, a, b, weight=0), 0.02)


def test_gravity_gradient_matches_finite_differences():
    case = make_case(FuzzyAffinity(8))
    degrees = case.dense_weights.sum(axis=1)

    def compute_loss(positions):
        return 2 * degrees @ ((positions - case.anchors) ** 2).sum(axis=1)

    with_gravity = case.compute_optimizer_gradient(GravityUmap(1.0, 1.0, 1, gamma=1))
    without_gravity = case.compute_optimizer_gradient(GravityUmap(1.0, 1.0, 1, gamma=0))
    expected = compute_numerical_gradient(compute_loss, case.positions)
    assert_relative_error_below(with_gravity - without_gravity, expected, 1e-4)


def test_adaptive_gradient_is_surrogate_gradient_plus_crowding(monkeypatch):
    """The surrogate applies ∂ Huber / ∂ r at the crowding radii to the gradient of edge radii."""
    monkeypatch.setattr(constants, "DENSITY_STEP_SIZE", NEGLIGIBLE_STEP_SIZE)
    monkeypatch.setattr(constants, "UMAP_BANDWIDTH_GAIN", 0)
    monkeypatch.setattr(constants, "DENSITY_MOMENTUM", 0.0)
    case = make_case(FuzzyAffinity(8))
    a, b = EXACT_KERNEL
    total_edge_weight = case.dense_weights.sum()
    original_radii = case.graph.knn_radii
    original_radii[0] += 30
    winsorized = np.minimum(original_radii, original_radii.mean() + 3.5 * original_radii.std())
    weight = 2 * constants.UMAP_DENSITY_SCALE
    crowding = CrowdingTerm(build_tree(case.positions))  # test_tree.py verifies its gradient.
    crowding.update_radii(constants.CROWDING_WEIGHT * weight**0.5 * total_edge_weight / N_CELLS)
    radii = crowding.radii[:N_CELLS].astype(float)
    targets = winsorized + (radii - winsorized).mean()  # The radii vary enough for a slope of 1.
    radius_gradient = compute_numerical_gradient(lambda r: huber(2, r - targets).mean(), radii)

    def compute_surrogate_loss(positions):
        edge_radii = case.compute_scaled_edge_radii(positions, a, b)
        contraction = constants.UMAP_CONTRACTION_WEIGHT * weight**0.5 * edge_radii.mean()
        return total_edge_weight * (weight * radius_gradient @ edge_radii + contraction)

    # The second epoch is the first to use the density coefficients, which the first one writes.
    method = AttractionOnlyUmap(a, b, n_epochs=2)
    with_term = case.compute_optimizer_gradient(method, AdaptiveObjective(2, 1, VARIANCE_SHIFT))
    without_term = case.compute_optimizer_gradient(method, AdaptiveObjective(0, 1, VARIANCE_SHIFT))
    surrogate_gradient = compute_numerical_gradient(compute_surrogate_loss, case.positions)
    expected = 2 * surrogate_gradient + 4 * crowding.gradient[:N_CELLS]
    assert_relative_error_below(with_term - without_term, expected, 2e-3)


def test_adaptive_bandwidth_is_proportional_to_neighbor_distance():
    distances = np.geomspace(1e-4, 1, 101)
    exponent = AdaptiveObjective(2, 0.5, VARIANCE_SHIFT).compute_bandwidth_exponent(Umap(1, 1, 1))
    bandwidths = 1 / compute_inverse_bandwidths(2 * np.log(distances), exponent)
    np.testing.assert_allclose(bandwidths, np.clip(distances / distances[90], 1 / 200, 1))


@pytest.mark.parametrize(("weight", "has_bandwidths"), [(0, False), (0, True), (0.1, False)])
def test_densne_gradient_matches_finite_differences(has_bandwidths, weight):
    case = make_case(PerplexityAffinity(5), has_bandwidths=has_bandwidths)
    p = case.dense_weights / N_CELLS

    def compute_loss(positions):
        squares = case.compute_scaled_squares(positions, positions)
        normalizer = (1 / (1 + squares)).sum() - N_CELLS
        divergence = (p * np.log1p(squares + EDGE_SOFTENING)).sum() + np.log(normalizer)
        radii = case.compute_edge_radii(positions, 1, 1)
        return divergence - 2 * weight * compute_shifted_correlation(radii, case.graph.radii)

    method = UnexaggeratedTsne(N_CELLS, n_epochs=1, exaggeration=1, learning_rate=200)
    actual = case.compute_optimizer_gradient(method, PublishedObjective(weight, 1, VARIANCE_SHIFT))
    expected = compute_numerical_gradient(compute_loss, case.positions)
    assert_relative_error_below(actual / N_CELLS, expected, 0.01)


def test_correlation_gradient_ignores_cells_without_radius():
    original_radii, radii = np.random.default_rng(0).standard_normal((2, 30))
    original_radii[:3] = np.nan

    def compute_loss(radii):
        return -2 * 27 * np.corrcoef(radii[3:], original_radii[3:])[0, 1]

    loss = CorrelationLoss(original_radii, weight=2, variance_shift=0, backend=CPU)
    actual = np.empty(32, np.float32)
    loss.compute_gradient(np.resize(radii, 32).astype(np.float32), actual)
    assert_relative_error_below(actual[:30], compute_numerical_gradient(compute_loss, radii), 1e-4)


@pytest.mark.parametrize("scale", [0.01, 1, 30])
@pytest.mark.parametrize(("max_inverse_bandwidth", "tolerance"), [(1, 0.05), (3, 0.1)])
def test_barnes_hut_gradient_approximates_exact_sum(scale, max_inverse_bandwidth, tolerance):
    n_cells = 3000
    n_rows = count_blocks(n_cells) * LANE_COUNT
    points, _ = simulate_mixture(n_cells, 2)
    positions = (scale * points).astype(np.float32)
    rng = np.random.default_rng(0)
    inverse_bandwidth = rng.uniform(1, max_inverse_bandwidth, n_rows).astype(np.float32)
    pair_scales = np.outer(inverse_bandwidth[:n_cells], inverse_bandwidth[:n_cells])
    q = 1 / (1 + cdist(positions, positions, "sqeuclidean") * pair_scales)
    coefficients = pair_scales * q**2
    forces = coefficients.sum(axis=1)[:, None] * positions - coefficients @ positions
    expected = -n_cells * forces / (q.sum() - n_cells)
    actual = compute_repulsion_gradient(build_tree(positions), inverse_bandwidth)[:n_cells]
    assert_relative_error_below(actual, expected, tolerance)
