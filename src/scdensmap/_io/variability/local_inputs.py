"""The validated inputs of `tl.local_variability`."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_array

from ..._arrays.selection import sample_indices
from ..._backend.cpu import CpuBackend
from ..._variability.estimators.inputs import EstimatorInput
from ..._variability.local.spread import MIN_PATCH_CELLS
from ..counts.annotations import find_damage_genes
from ..counts.matrix import MAX_SAMPLED_CELLS, CountMatrix
from ..counts.source import (
    GENE_SUBSET_NOTE,
    CountsNotFoundError,
    find_counts,
    read_depths_if_gene_subset,
)
from ..graph.stored import read_weights
from ..labels import read_factor
from ..messages import format_option
from ..reporting import log_info, log_notice
from ..results.fingerprint import compute_array_checksum
from .batches import check_uncorrected, describe_corrected_graph


class CountOptions(NamedTuple):
    """The options that select the counts, and the batches to measure them in."""

    batch_key: str | None = None
    counts_layer: str | None = None

    @classmethod
    def from_params(cls, params: Mapping[str, Any]) -> CountOptions:
        """Return the options that select the same batches and matrix as a result's `params`."""
        return cls(params.get("batch_key") or None, params.get("counts_layer"))


@dataclass(frozen=True)
class LocalVariabilityInputs:
    """The arguments of `estimate_local_spread`, and what is stored with its result."""

    graph: csr_array
    counts: CountMatrix
    batch_codes: np.ndarray
    estimator_input: EstimatorInput
    params: dict[str, Any]
    checksum: int
    """Covers the graph, the batches, and the counts of a fixed subsample of the cells."""


def resolve_local_variability_inputs(
    adata: AnnData,
    cpu: CpuBackend,
    *,
    batch_key: str | None,
    neighbors_key: str | None,
    counts_layer: str | None,
) -> LocalVariabilityInputs:
    """Validate the options of `tl.local_variability`, and read the counts, batches and graph."""
    neighbors_key = neighbors_key or "neighbors"
    graph = read_weights(adata, neighbors_key, cpu)
    inputs = read_local_variability_inputs(
        adata, graph, neighbors_key, CountOptions(batch_key, counts_layer)
    )
    if batch_key is None:
        check_uncorrected(
            describe_corrected_graph(adata, neighbors_key, inputs.counts, inputs.batch_codes),
            f"Pass their column as {format_option('batch_key')}",
        )
    return inputs


def read_local_variability_inputs(
    adata: AnnData, graph: csr_array, neighbors_key: str, count_options: CountOptions
) -> LocalVariabilityInputs:
    """Read the counts and batches for a validated `graph`. `neighbors_key` is empty if unstored."""
    batch_key, counts_layer = count_options
    if batch_key is None:
        batch_codes = np.zeros(adata.n_obs, int)
    else:
        batch_codes = read_factor(adata, batch_key, "batch_key").codes
    try:
        counts = find_counts(adata, counts_layer)
    except CountsNotFoundError as error:
        raise ValueError(f"Local variability is measured in UMI counts. {error}") from None
    log_info(f"reading {counts.description} from {counts.name!r}")
    depths = read_depths_if_gene_subset(counts, adata)
    if depths is not None:
        log_notice(GENE_SUBSET_NOTE)
    damage_genes = find_damage_genes(adata, counts)

    sampled_cells = np.sort(sample_indices(adata.n_obs, MAX_SAMPLED_CELLS))
    sampled_counts = counts.read_decoded_rows(sampled_cells)
    checksum = compute_array_checksum(
        *(graph.indptr, graph.indices, graph.data),
        *(sampled_counts.indptr, sampled_counts.indices, sampled_counts.data),
        batch_codes,
        damage_genes,
        np.zeros(0) if depths is None else depths,
    )
    return LocalVariabilityInputs(
        graph=graph,
        counts=counts,
        batch_codes=batch_codes,
        estimator_input=EstimatorInput(
            counts=counts,
            points=None,
            depths=depths,
            min_cells=MIN_PATCH_CELLS,
            damage_genes=damage_genes,
        ),
        params={
            "batch_key": batch_key or "",
            "neighbors_key": neighbors_key,
            "counts_layer": counts.name,
            "counts_layer_detected": counts_layer is None,
        },
        checksum=checksum,
    )
