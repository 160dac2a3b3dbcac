"""Resolving the inputs of `tl.embedding_quality`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from anndata import AnnData

from ..._backend.cpu import CpuBackend
from ..._embedding.evaluation import EvaluationTask
from ..graph.radii import resolve_or_build_graph, restore_representation
from ..groups import DispersionInputs, read_labeled_groups, resolve_dispersion_inputs
from ..messages import format_option
from ..options import Options
from ..reporting import warn_user
from ..representation import resolve_representation
from ..results.keys import (
    EmbeddingKeys,
    check_writable,
    find_embedding_keys,
    find_result_keys,
    read_positions,
    read_result,
)
from ..results.radii import read_original_radii, read_radius_record
from ..validation import check_cell_count
from .biological import resolve_count_options


class QualityRequest(NamedTuple):
    """A validated evaluation task, and what is stored with its result."""

    task: EvaluationTask
    keys: EmbeddingKeys
    groupby: str | None
    original_radii: np.ndarray | None
    """None for a result of `tl.densmap` or `tl.densne`, which has its radii stored already."""
    dispersion_inputs: DispersionInputs | None
    """The groups of a biological map, which the compute step measures and adds to `task`."""

    @property
    def radius_name(self) -> str:
        """The radius that density is scored against, as a value of `radius` in `tl.densmap`."""
        return "graph" if self.task.biological_radii is None else "biological"


def resolve_quality_request(
    adata: AnnData, basis: str, options: Options, cpu: CpuBackend
) -> QualityRequest:
    """Read the embedding `basis`, and the points and groups to compare it with."""
    check_cell_count(adata)
    check_writable(adata, copy=False)
    keys = find_embedding_keys(adata, basis)
    positions = read_positions(adata, keys)
    result_keys = find_result_keys(adata, keys)
    needs_radii = result_keys != keys  # The embedding is from a sweep or another package.
    use_rep, neighbors_key = options["use_rep"], options["neighbors_key"]

    original_radii = None
    if result_keys is None or use_rep is not None or neighbors_key is not None:
        resolved_graph = resolve_or_build_graph(adata, neighbors_key, use_rep, cpu)
        representation = resolved_graph.representation
        if needs_radii:
            original_radii = resolved_graph.graph.radii
    else:
        entry = read_result(adata, result_keys.name, adata.uns[result_keys.name]["tool"])
        representation = restore_representation(adata, entry, cpu)
        if needs_radii:
            original_radii = read_original_radii(adata, result_keys)
    if not representation.is_known:
        representation = resolve_representation(adata, None, None, {})
        warn_user(
            "The graph's representation is unknown, so the scores are computed against "
            f"{representation.use_rep!r}. Pass {format_option('use_rep')} to choose another."
        )

    point_set = representation.read_points(adata, cpu)
    groupby = options["groupby"]
    radius_keys = result_keys or keys
    is_biological = read_radius_record(adata, radius_keys).is_biological
    biological_radii = read_original_radii(adata, radius_keys) if is_biological else None
    labeled_groups = dispersion_inputs = None
    if groupby is not None and is_biological:
        count_options = resolve_count_options(adata)
        dispersion_inputs = resolve_dispersion_inputs(adata, groupby, "groupby", count_options)
    elif groupby is not None:
        labeled_groups = read_labeled_groups(adata, groupby, "groupby", point_set)
    task = EvaluationTask(
        positions,
        point_set,
        labeled_groups,
        needs_radii=needs_radii,
        biological_radii=biological_radii,
    )
    return QualityRequest(task, keys, groupby, original_radii, dispersion_inputs)
