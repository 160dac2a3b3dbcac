"""The compute step of the embedding tools, with progress reporting and warnings."""

from __future__ import annotations

from dataclasses import replace

import pandas as pd

from .._backend.cpu import CpuBackend
from .._backend.protocol import Backend
from .._embedding.biological import replace_radii_with_spread
from .._embedding.evaluation import Evaluation, evaluate_embedding
from .._embedding.quality import compute_rank_correlation
from .._embedding.scaling.size_table import select_misscaled_groups
from .._embedding.selection import EmbeddingResult, SweepResult, compute_embedding, compute_sweep
from .._io.embedding.depth import SampledDepths
from .._io.embedding.quality import QualityRequest
from .._io.embedding.request import EmbeddingRequest
from .._io.messages import format_option
from .._io.reporting import track_progress, warn_user
from .._io.results.runs import Targets
from ._biological import measure_group_dispersions, measure_local_spread


def run_embedding(request: EmbeddingRequest, backend: Backend) -> tuple[Targets, EmbeddingResult]:
    """Compute the embedding of `tl.densmap` or `tl.densne`."""
    targets = _measure_targets(request, backend.host)
    with track_progress(request.spec.display_name, request.task.total_epochs) as report_progress:
        result = compute_embedding(targets.task, backend, report_progress)
    if result.size_table is not None:
        _warn_misscaled_groups(result.size_table)
    return targets, result


def run_sweep(request: EmbeddingRequest, backend: Backend) -> tuple[Targets, SweepResult]:
    """Compute the embeddings and scores of `tl.lambda_sweep`."""
    targets = _measure_targets(request, backend.host)
    with track_progress(request.spec.display_name, request.task.total_epochs) as report_progress:
        return targets, compute_sweep(targets.task, backend, report_progress)


def run_evaluation(request: QualityRequest, cpu: CpuBackend) -> Evaluation:
    """Compute the scores of `tl.embedding_quality`."""
    task = request.task
    if request.dispersion_inputs is not None:
        labeled_groups = measure_group_dispersions(request.dispersion_inputs, cpu)
        task = task._replace(labeled_groups=labeled_groups)
    return evaluate_embedding(task, cpu)


def _measure_targets(request: EmbeddingRequest, cpu: CpuBackend) -> Targets:
    """Measure a biological map's radii and widths, or correlate the graph's radii with depth."""
    task, inputs = request.task, request.count_inputs
    if isinstance(inputs, SampledDepths):
        correlation = compute_rank_correlation(inputs.depths, task.graph.radii[inputs.cells])
        return Targets(task, depth_correlation=correlation)
    if inputs.dispersion_inputs is not None:
        labeled_groups = measure_group_dispersions(inputs.dispersion_inputs, cpu)
        task = replace(task, labeled_groups=labeled_groups)
    spread = measure_local_spread(inputs, cpu)
    return Targets(replace(task, graph=replace_radii_with_spread(task.graph, spread)), spread)


def _warn_misscaled_groups(size_table: pd.DataFrame) -> None:
    """Warn if more than a third of the groups have a visibly wrong width."""
    n_groups = len(size_table)
    n_misscaled = len(select_misscaled_groups(size_table))
    if n_misscaled > n_groups / 3:
        warn_user(
            f"{n_misscaled} of the {n_groups} groups could not be drawn to scale, as happens when "
            f"groups overlap. Pass labels that match the clusters as {format_option('scale_by')}, "
            "or compare these groups with `dm.tl.variability`."
        )
