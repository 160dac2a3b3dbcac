"""Computing all results of `tl.embedding_quality` for one embedding."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
import pandas as pd

from .._backend.cpu import CpuBackend
from .._neighbors.points import PointSet
from .pipeline import compute_unweighted_radii
from .quality import compute_quality_scores
from .scaling.size_table import LabeledGroups, compute_size_errors


class EvaluationTask(NamedTuple):
    """An embedding, and the points and groups to compare it with."""

    positions: np.ndarray
    point_set: PointSet
    labeled_groups: LabeledGroups | None
    needs_radii: bool
    biological_radii: np.ndarray | None
    """The radii to score density against, instead of those of `point_set`."""


class Evaluation(NamedTuple):
    """An embedding's scores, with its size table and its radii if the task requested them."""

    scores: dict[str, float]
    size_table: pd.DataFrame | None
    embedding_radii: np.ndarray | None


def evaluate_embedding(task: EvaluationTask, cpu: CpuBackend) -> Evaluation:
    """Score the embedding's density and neighborhoods, and the widths of any groups."""
    points, metric = task.point_set
    scores = compute_quality_scores(points, task.positions, cpu, metric, task.biological_radii)
    size_table = None
    if task.labeled_groups is not None:
        labeled_groups = task.labeled_groups.detect_components(task.positions, cpu)
        size_table = labeled_groups.compute_size_table(task.positions)
        scores |= compute_size_errors(size_table)
    embedding_radii = compute_unweighted_radii(task.positions, cpu) if task.needs_radii else None
    return Evaluation(scores, size_table, embedding_radii)
