"""UMAP's forces: attraction along the edges, and repulsion from negative samples."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cached_property, lru_cache

import numpy as np
from scipy.optimize import curve_fit

from ..._arrays.sparse import compute_group_means
from ..._backend.protocol import Backend
from ..._kernels.epoch import EpochParameters
from ..._neighbors.coarsening import Hierarchy
from .. import constants
from ..gaps import widen_gaps
from ..multilevel import optimize_coarse_levels
from .optimizer import InitialState, Schedule, compute_exaggeration
from .sampling import NegativeSampler, draw_negative_samples


@lru_cache
def fit_output_kernel(min_dist: float, spread: float) -> tuple[float, float]:
    """Return the a and b for which 1 / (1 + a d^2b) best fits UMAP's offset exponential."""
    distances = np.linspace(0, 3, 300)[1:]
    target = np.exp(-np.maximum(distances - min_dist / spread, 0))
    (a, b), _ = curve_fit(lambda d, a, b: 1 / (1 + a * d ** (2 * b)), distances, target)
    return float(a / spread ** (2 * b)), float(b)


def compute_default_epochs(n_cells: int, min_epochs: int) -> int:
    """Return the default number of epochs for `n_cells`, which is at least `min_epochs`."""
    table = constants.EPOCHS_BY_CELL_COUNT
    return max(round(np.interp(n_cells, list(table), list(table.values()))), min_epochs)


@dataclass(frozen=True)
class Umap:
    """The `Method` of densMAP."""

    a: float
    b: float
    n_epochs: int
    alpha: float = 1.0
    gamma: float = 1.0
    negative_sample_rate: float = 5

    @property
    def edge_sampling(self) -> None:
        """None, because UMAP's graph has few edges."""
        return None

    @property
    def density_scale(self) -> float:
        """The multiplier of `dens_lambda` in `AdaptiveObjective`."""
        return constants.UMAP_DENSITY_SCALE

    @property
    def contraction_weight(self) -> float:
        """The weight of the loss on each cell's edge radius in `AdaptiveObjective`."""
        return constants.UMAP_CONTRACTION_WEIGHT

    @property
    def bandwidth_gain(self) -> float:
        """The gain of the feedback from radius errors to bandwidths in `AdaptiveObjective`."""
        return constants.UMAP_BANDWIDTH_GAIN

    @cached_property
    def _length_scale(self) -> float:
        """The distance at which the output kernel is 1/2."""
        return self.a ** (-0.5 / self.b)

    def initialize_state(
        self,
        hierarchy: Hierarchy,
        arrangement: np.ndarray,
        inverse_bandwidth: np.ndarray,
        bandwidth_exponent: float,
    ) -> InitialState:
        """Optimize the coarse graphs, and widen the gaps if the bandwidths are adaptive."""
        components = hierarchy.components[hierarchy.map_cells_to_nodes()]
        centers = compute_group_means(arrangement, components).astype(np.float32)[components]
        rms_bandwidth = float(np.mean(inverse_bandwidth**-2)) ** 0.5
        offsets = (arrangement - centers) * (self._length_scale * rms_bandwidth)
        centers *= self._length_scale * constants.COMPONENT_SPACING
        initial = InitialState(
            positions=centers + constants.INITIAL_SCALE * offsets,
            anchors=centers + constants.ARRANGEMENT_SCALE * offsets,
            inverse_bandwidth=inverse_bandwidth,
        )
        positions = optimize_coarse_levels(
            hierarchy, initial, self._get_coarse_parameters, self.n_epochs
        )
        if bandwidth_exponent:
            positions = widen_gaps(hierarchy, positions, self._length_scale, bandwidth_exponent)
        return InitialState(positions, positions, inverse_bandwidth)

    def create_repulsion(self, n_cells: int, seed: int, backend: Backend) -> NegativeSampler:
        """Return the negative sampler for a run."""
        rng = np.random.default_rng(seed)
        return NegativeSampler(draw_negative_samples(n_cells, rng), self.n_epochs, rng, backend)

    def _build_parameters(self, step_size: float, gravity: float) -> EpochParameters:
        """Return plain UMAP's parameters. Both arguments are relative to the output kernel."""
        # In UMAP an edge moves both endpoints and a negative sample only one, hence the factor 1/2.
        total_repulsion = self.gamma * self.negative_sample_rate / 2
        return EpochParameters(
            a=self.a,
            b=self.b,
            attraction=1.0,
            repulsion=total_repulsion / constants.NEGATIVE_SAMPLE_COUNT,
            n_negative_samples=constants.NEGATIVE_SAMPLE_COUNT,
            step_size=self.alpha * step_size * self._length_scale,
            squared_length_scale=self._length_scale**2,
            gravity=gravity / self._length_scale**2,
        )

    def _get_coarse_parameters(self, progress: float) -> EpochParameters:
        """Return the parameters after the fraction `progress` of the epochs on a coarse graph."""
        attraction = compute_exaggeration(
            constants.COARSE_EXAGGERATION, progress / constants.COARSE_EXAGGERATION_FRACTION
        )
        return self._build_parameters(
            step_size=constants.COARSE_STEP_SIZE * (1 - 0.9 * progress),
            gravity=constants.COARSE_GRAVITY * (attraction - 1),
        )._replace(attraction=attraction)

    def get_epoch_parameters(self, epoch: int, schedule: Schedule) -> EpochParameters:
        """Return the force weights and the step size of `epoch`."""
        step_factor = (1 - epoch / self.n_epochs) ** schedule.step_decay_exponent
        has_gravity = epoch < constants.BASE_GRAVITY_FRACTION * self.n_epochs
        parameters = self._build_parameters(
            step_size=constants.UMAP_INITIAL_STEP_SIZE * step_factor,
            gravity=constants.BASE_GRAVITY * step_factor * has_gravity,
        )
        total_local_repulsion = (
            constants.LOCAL_REPULSION_FRACTION
            * parameters.repulsion
            * parameters.n_negative_samples
        )
        return parameters._replace(
            local_repulsion=total_local_repulsion / constants.LOCAL_SAMPLE_COUNT,
            n_local_samples=constants.LOCAL_SAMPLE_COUNT,
        )
