"""Embedding a graph for one or more λ, selecting the best result, and scaling its groups."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd

from .._backend.cpu import CpuBackend
from .._backend.protocol import Backend
from .._neighbors.graph import Graph
from .._neighbors.points import PointSet
from .initialization import AutomaticInitialization
from .optimization.objective import BiologicalObjective, Objective
from .optimization.optimizer import Method
from .packing import pack_components
from .pipeline import Embedding, embed_graph, measure_embedding
from .quality import ReferenceNeighbors, choose_lambda
from .scaling.group_radii import inflate_rare_group_radii, shift_radii_to_widths
from .scaling.scale_solver import scale_groups
from .scaling.size_table import LabeledGroups


@dataclass(frozen=True, kw_only=True)
class EmbeddingTask:
    """The validated inputs of one or more embeddings that differ only in λ."""

    graph: Graph
    method: Method
    initialization: np.ndarray | AutomaticInitialization
    objectives: list[Objective]
    """One objective for each λ."""
    seed: int
    point_set: PointSet | None
    """The points to score against. If None, any scores use the graph's neighbors."""
    labeled_groups: LabeledGroups | None
    """The groups of `scale_by`."""

    @property
    def is_biological(self) -> bool:
        """Whether the graph's radii are from the counts, and spacing is proportional to them."""
        return isinstance(self.objectives[0], BiologicalObjective)

    @property
    def n_axes(self) -> int:
        """The number of dimensions of the embedding."""
        if isinstance(self.initialization, AutomaticInitialization):
            return self.initialization.n_axes
        return self.initialization.shape[1]

    @property
    def total_epochs(self) -> int:
        """The number of epochs that the progress callback receives in total."""
        return self.method.n_epochs * len(self.objectives)


class SweepResult(NamedTuple):
    """An embedding for each λ, with its scores."""

    embeddings: list[Embedding]
    scores: dict[str, np.ndarray]
    """The columns "dens_lambda", "density", "recall" and, if biological, "spacing_error"."""
    best_index: int


class EmbeddingResult(NamedTuple):
    """The final embedding, and the λ that it was computed with."""

    embedding: Embedding
    dens_lambda: float
    scores: dict[str, np.ndarray] | None
    """The scores of all candidates, if there were several."""
    size_table: pd.DataFrame | None
    """The groups' widths, if they were scaled."""


def compute_sweep(
    task: EmbeddingTask, backend: Backend, report_progress: Callable[[int], object]
) -> SweepResult:
    """Compute and score an embedding for each λ."""
    graph = _adjust_radii_to_groups(task)
    embeddings = _compute_candidates(task, graph, backend, report_progress)
    scores = _score_embeddings(task, graph, embeddings, backend.host)
    return SweepResult(embeddings, scores, choose_lambda(scores))


def compute_embedding(
    task: EmbeddingTask, backend: Backend, report_progress: Callable[[int], object]
) -> EmbeddingResult:
    """Compute the embedding for the only λ or the best of several, and scale any groups."""
    if len(task.objectives) == 1:
        graph = _adjust_radii_to_groups(task)
        embeddings = _compute_candidates(task, graph, backend, report_progress)
        scores, best_index = None, 0
    else:
        embeddings, scores, best_index = compute_sweep(task, backend, report_progress)
    embedding, size_table = embeddings[best_index], None
    if task.labeled_groups is not None:
        embedding, size_table = _scale_embedding(embedding, task.labeled_groups, task, backend)
    return EmbeddingResult(embedding, task.objectives[best_index].weight, scores, size_table)


def _adjust_radii_to_groups(task: EmbeddingTask) -> Graph:
    """Return the graph to embed, whose radii reserve area for any groups that will be scaled."""
    if task.labeled_groups is None:
        return task.graph
    if task.is_biological:
        return shift_radii_to_widths(task.graph, task.labeled_groups.groups, task.n_axes)
    return inflate_rare_group_radii(task.graph, task.labeled_groups.groups)


def _compute_candidates(
    task: EmbeddingTask, graph: Graph, backend: Backend, report_progress: Callable[[int], object]
) -> list[Embedding]:
    """Return an embedding for each λ, before groups are scaled."""
    embeddings = embed_graph(
        graph,
        task.method,
        task.initialization,
        task.objectives,
        task.seed,
        backend,
        report_progress,
    )
    if not all(np.isfinite(embedding.positions).all() for embedding in embeddings):
        raise ValueError("The optimization diverged. Set the options closer to their defaults.")
    return embeddings


def _score_embeddings(
    task: EmbeddingTask, graph: Graph, embeddings: list[Embedding], cpu: CpuBackend
) -> dict[str, np.ndarray]:
    """Return each λ with the local scores of `tl.embedding_quality`. `graph` was embedded."""
    reference = _find_reference_neighbors(task, cpu)
    if task.is_biological:
        reference = reference.with_biological_radii(graph.knn_radii)
    rows = cpu.map_jobs(
        lambda embedding, worker: reference.compute_scores(embedding.positions, worker), embeddings
    )
    scores = {"dens_lambda": np.array([objective.weight for objective in task.objectives])}
    for name in rows[0]:
        scores[name] = np.array([row[name] for row in rows])
    return scores


def _find_reference_neighbors(task: EmbeddingTask, cpu: CpuBackend) -> ReferenceNeighbors:
    if task.point_set is not None:
        with suppress(ValueError):  # the search fails on fewer than 3 distinct points, for example
            return ReferenceNeighbors.from_points(task.point_set.points, task.point_set.metric, cpu)
    return ReferenceNeighbors.from_graph(task.graph)


def _scale_embedding(
    embedding: Embedding, labeled_groups: LabeledGroups, task: EmbeddingTask, backend: Backend
) -> tuple[Embedding, pd.DataFrame]:
    """Return the embedding warped to match the groups' original widths, and its size table."""
    labeled_groups = labeled_groups.detect_components(embedding.positions, backend.host)
    positions = scale_groups(embedding.positions, task.graph, labeled_groups.groups, backend.host)
    positions = pack_components(positions)
    scaled_embedding = measure_embedding(positions, task.graph.n_neighbors, task.method, backend)
    return scaled_embedding, labeled_groups.compute_size_table(positions)
