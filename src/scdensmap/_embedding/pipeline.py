"""Computing embeddings of a graph, one for each weight of the density term."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend.cpu import CpuBackend
from .._backend.protocol import Backend
from .._backend.transfer import copy_csr_to_device
from .._neighbors.coarsening import coarsen_graph
from .._neighbors.graph import DEFAULT_NEIGHBOR_COUNT, Graph
from .._neighbors.radii import compute_row_radii
from . import constants
from .initialization import AutomaticInitialization, compute_arrangement, standardize_positions
from .optimization.blocks import BlockedGraph, pack_blocks
from .optimization.density import compute_inverse_bandwidths
from .optimization.objective import AdaptiveObjective, Objective
from .optimization.optimizer import InitialState, Method, Optimizer
from .packing import pack_components
from .tree import EmbeddingTree


class Embedding(NamedTuple):
    """Positions, and the paper's radii r_e over each cell's nearest neighbors in the embedding."""

    positions: np.ndarray
    radii: np.ndarray


class _OptimizationJob(NamedTuple):
    """One objective and its optimizer, which jobs with an identical base phase have in common."""

    objective: Objective
    optimizer: Optimizer


def compute_kernel_radii(squared_distances: np.ndarray, a: float, b: float) -> np.ndarray:
    """Return r_e for each row of `squared_distances`, weighted by the output kernel."""
    squared_distances = squared_distances + np.float32(1e-20)  # Cells may coincide.
    weights = 1 / (1 + np.float32(a) * squared_distances ** np.float32(b))
    return compute_row_radii(squared_distances, weights)


def _compute_tree_radii(tree: EmbeddingTree, k: int, a: float, b: float) -> np.ndarray:
    """Return r_e over the `k` nearest neighbors of each point in `tree`."""
    radii = tree.backend.xp.empty(tree.arrays.n_points, np.float32)

    def store_radii(indices: np.ndarray, squared_distances: np.ndarray) -> None:
        radii[indices] = compute_kernel_radii(squared_distances, a, b)

    tree.query_nearest_distances(k, store_radii)
    return radii


def measure_embedding(positions: np.ndarray, k: int, method: Method, backend: Backend) -> Embedding:
    """Return `positions` with recomputed radii, for an embedding modified after optimization."""
    tree = EmbeddingTree(len(positions), positions.shape[1], backend)
    tree.update_positions(backend.to_device(positions))
    radii = backend.to_host(_compute_tree_radii(tree, k, method.a, method.b))
    return Embedding(positions, radii.astype(np.float64))


def compute_unweighted_radii(positions: np.ndarray, cpu: CpuBackend) -> np.ndarray:
    """Return radii with equal weights, for an embedding of unknown output kernel and scale."""
    scale = (positions - positions.mean(axis=0, dtype=np.float64)).std() or 1
    tree = EmbeddingTree(len(positions), positions.shape[1], cpu)
    tree.update_positions(np.ascontiguousarray(standardize_positions(positions), np.float32))
    standardized_radii = _compute_tree_radii(tree, DEFAULT_NEIGHBOR_COUNT, a=0, b=1)
    return standardized_radii + np.float64(2 * np.log(scale))


def _compute_initial_states(
    graph: Graph,
    method: Method,
    initialization: np.ndarray | AutomaticInitialization,
    bandwidth_exponents: set[float],
    seed: int,
    backend: Backend,
) -> tuple[dict[float, InitialState], BlockedGraph]:
    """Return the initial state for each of `bandwidth_exponents`, and the graph in blocks."""
    weights = copy_csr_to_device(backend, graph.weights)
    cell_keys = None if isinstance(initialization, np.ndarray) else initialization.cell_keys
    hierarchy = coarsen_graph(weights, backend, constants.MAX_COARSEST_NODES, cell_keys)
    locality_order = hierarchy.compute_locality_order()
    arrangement = compute_arrangement(initialization, hierarchy, backend.to_host(locality_order))
    initial_states = {}
    for exponent in bandwidth_exponents:
        inverse_bandwidth = backend.to_host(
            compute_inverse_bandwidths(backend.to_device(graph.knn_radii), exponent)
        )
        state = method.initialize_state(hierarchy, arrangement, inverse_bandwidth, exponent)
        noise = np.random.default_rng(seed).random(arrangement.shape, np.float32) - 0.5
        jitter = noise * (constants.INITIAL_JITTER / inverse_bandwidth.max())
        initial_states[exponent] = state._replace(positions=state.positions + jitter)
    del hierarchy  # The coarse graphs take as much memory as the blocks, so free them first.
    return initial_states, pack_blocks(weights, locality_order, backend)


def _create_jobs(
    graph: Graph,
    method: Method,
    initialization: np.ndarray | AutomaticInitialization,
    objectives: Sequence[Objective],
    seed: int,
    backend: Backend,
) -> list[_OptimizationJob]:
    """Return a job for each objective. The host's initial positions are freed on return."""
    exponents = [objective.compute_bandwidth_exponent(method) for objective in objectives]
    initial_states, blocks = _compute_initial_states(
        graph, method, initialization, set(exponents), seed, backend
    )
    optimizers: dict[tuple[float, bool], Optimizer] = {}
    jobs = []
    for objective, exponent in zip(objectives, exponents, strict=True):
        state = initial_states[exponent]
        base_phase_key = exponent, objective.is_active
        if base_phase_key not in optimizers:
            repulsion = method.create_repulsion(graph.n_cells, seed, backend)
            optimizers[base_phase_key] = Optimizer(blocks, repulsion, state, backend)
        jobs.append(_OptimizationJob(objective, optimizers[base_phase_key]))
    return jobs


def embed_graph(
    graph: Graph,
    method: Method,
    initialization: np.ndarray | AutomaticInitialization,
    objectives: Sequence[Objective],
    seed: int,
    backend: Backend,
    report_progress: Callable[[int], object] = lambda _: None,
) -> list[Embedding]:
    """Return an embedding for each objective, identical to the result for that objective alone.

    `objectives` must differ only in their weight. `report_progress` receives counts of completed
    epochs, which sum to `method.n_epochs` for each objective.
    """
    jobs = _create_jobs(graph, method, initialization, objectives, seed, backend)
    report_epoch = partial(report_progress, 1)
    for job in jobs:
        if job.optimizer.epoch:  # An earlier job has run this base phase.
            report_progress(job.optimizer.epoch)
        else:
            schedule = job.objective.build_schedule(method.n_epochs)
            job.optimizer.run_base_phase(method, schedule, report_epoch)

    def finish_embedding(job: _OptimizationJob, job_backend: Backend) -> Embedding:
        optimizer = job.optimizer.copy_to_backend(job_backend) if len(jobs) > 1 else job.optimizer
        if optimizer.epoch < method.n_epochs:
            job.objective.run_density_phase(optimizer, graph, method, report_epoch)
            # Plain UMAP, plain t-SNE and the published objective keep the gaps of their loss.
            if isinstance(job.objective, AdaptiveObjective):
                rows = optimizer.row_positions[: graph.n_cells]
                rows[:] = job_backend.to_device(pack_components(job_backend.to_host(rows)))
        tree = optimizer.update_tree()
        row_radii = _compute_tree_radii(tree, graph.n_neighbors, method.a, method.b)
        radii = job_backend.to_host(row_radii.take(optimizer.blocks.cell_to_row))
        return Embedding(job_backend.to_host(optimizer.get_positions()), radii.astype(np.float64))

    return backend.map_jobs(finish_embedding, jobs)
