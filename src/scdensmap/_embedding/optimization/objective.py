"""The objectives. Each defines the bandwidths of the output kernel and the density phase."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from ..._neighbors.graph import Graph
from .. import constants
from .density import CorrelationLoss, CrowdingTerm
from .optimizer import Method, Optimizer, Schedule
from .spacing import SpacingLoss, compute_target_radii


@dataclass(frozen=True)
class Objective(ABC):
    """A density term with the user's `dens_lambda`, `dens_frac` and `dens_var_shift`."""

    name: ClassVar[str]
    min_epochs: ClassVar[int] = 1
    """The lower bound on densMAP's default number of epochs."""
    weight: float
    fraction: float
    variance_shift: float

    @property
    def is_active(self) -> bool:
        """Whether the density term has any effect."""
        return self.weight > 0 and self.fraction > 0

    def build_schedule(self, n_epochs: int) -> Schedule:
        """Return the schedule of a run. The density phase is empty if the term is inactive."""
        n_density_epochs = round(n_epochs * self.fraction) if self.is_active else 0
        return Schedule(first_density_epoch=n_epochs - n_density_epochs, step_decay_exponent=2)

    @abstractmethod
    def compute_bandwidth_exponent(self, method: Method) -> float:
        """Return p in σ ∝ d^p, where d is a cell's original RMS neighbor distance."""

    @abstractmethod
    def run_density_phase(
        self, optimizer: Optimizer, graph: Graph, method: Method, report_epoch: Callable[[], object]
    ) -> None:
        """Run the remaining epochs with the density term, and call `report_epoch` after each."""


class PublishedObjective(Objective):
    """The loss of Narayan, Berger and Cho (2021)."""

    name = "published"
    min_epochs = 200  # UMAP's default. With fewer, this objective's density phase is too short.

    def build_schedule(self, n_epochs: int) -> Schedule:
        """Return a schedule with linear step decay, because the term acts only in late epochs."""
        schedule = super().build_schedule(n_epochs)
        return schedule._replace(step_decay_exponent=1) if self.is_active else schedule

    def compute_bandwidth_exponent(self, method: Method) -> float:
        """Return 0, because all cells have the same bandwidth."""
        return 0.0

    def run_density_phase(
        self, optimizer: Optimizer, graph: Graph, method: Method, report_epoch: Callable[[], object]
    ) -> None:
        """Descend the exact gradient, with embedding radii computed over the graph's edges."""
        loss = CorrelationLoss(
            optimizer.backend.to_device(graph.radii).take(optimizer.blocks.row_to_cell),
            self.weight * optimizer.mean_degree,
            self.variance_shift,
            optimizer.backend,
        )
        schedule = self.build_schedule(method.n_epochs)
        for parameters in optimizer.iterate_density_epochs(method, schedule):
            optimizer.set_density_gradient(
                loss.compute_position_gradient(
                    optimizer.state.cells, optimizer.blocks.edges, method.a, method.b
                )
            )
            optimizer.run_epoch(parameters)
            report_epoch()


class AdaptiveObjective(Objective):
    """The default objective, with a bandwidth for each cell. docs/method.md describes it."""

    name = "default"

    def compute_bandwidth_exponent(self, method: Method) -> float:
        """Return 1, or proportionally less for a weight below `FULL_ADAPTATION_WEIGHT`."""
        if not self.is_active:
            return 0.0
        return min(self.weight * method.density_scale / constants.FULL_ADAPTATION_WEIGHT, 1.0)

    def run_density_phase(
        self, optimizer: Optimizer, graph: Graph, method: Method, report_epoch: Callable[[], object]
    ) -> None:
        """Match radii over neighborhoods in the embedding, by forces and by the bandwidths."""
        targets, weight, crowding_factor = self._build_targets(
            optimizer.backend.to_device(graph.knn_radii), self.weight * method.density_scale
        )
        loss = SpacingLoss(
            targets.take(optimizer.blocks.row_to_cell), weight * optimizer.mean_degree
        )
        crowding = CrowdingTerm(optimizer.update_tree())
        crowding_weight = crowding_factor * weight**0.5 * optimizer.mean_degree
        contraction = method.contraction_weight * weight**0.5 * optimizer.mean_degree
        n_epochs = method.n_epochs - optimizer.epoch
        n_updates = math.ceil(n_epochs / constants.CROWDING_UPDATE_INTERVAL)
        gain = method.bandwidth_gain * self.compute_bandwidth_exponent(method) / n_updates

        schedule = self.build_schedule(method.n_epochs)
        for index, parameters in enumerate(optimizer.iterate_density_epochs(method, schedule)):
            if index % constants.CROWDING_UPDATE_INTERVAL == 0:
                optimizer.update_tree()
                crowding.update_radii(crowding_weight)
                residuals = loss.compute_residuals(crowding.radii)
                gradient = loss.compute_gradient(residuals) + contraction
                optimizer.set_gradient_from_crowding(gradient, crowding)
                feedback = loss.compute_bandwidth_feedback(residuals)
                optimizer.scale_inverse_bandwidths(np.exp(gain * feedback))
            optimizer.run_epoch(
                parameters._replace(
                    step_size=constants.DENSITY_STEP_SIZE * (1 - index / n_epochs),
                    max_relative_step=constants.MAX_RELATIVE_STEP,
                    momentum=constants.DENSITY_MOMENTUM,
                )
            )
            report_epoch()

    def _build_targets(self, radii: np.ndarray, weight: float) -> tuple[np.ndarray, float, float]:
        """Return the target radii, their weight, and the crowding's factor on its square root."""
        return compute_target_radii(radii), weight, constants.CROWDING_WEIGHT


class BiologicalObjective(AdaptiveObjective):
    """The default objective with a slope of 1: spacing is proportional to exp(r_o / 2)."""

    def _build_targets(self, radii: np.ndarray, weight: float) -> tuple[np.ndarray, float, float]:
        weight *= constants.BIOLOGICAL_WEIGHT_FACTOR
        return radii, weight, constants.BIOLOGICAL_CROWDING_WEIGHT


OBJECTIVES: dict[str, type[Objective]] = {
    objective.name: objective for objective in (AdaptiveObjective, PublishedObjective)
}
