"""Resolving the inputs of `radius="biological"`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_array

from ..._backend.cpu import CpuBackend
from ..graph.radii import ResolvedGraph
from ..graph.stored import has_graph, read_weights
from ..groups import DispersionInputs, resolve_dispersion_inputs
from ..messages import format_option, is_cli_active
from ..options import Options
from ..results.keys import is_scdensmap_result
from ..results.local_variability import (
    LOCAL_VARIABILITY_KEY,
    read_count_options,
    read_matching_spread,
    read_stored_params,
)
from ..variability.batches import (
    check_uncorrected,
    describe_corrected_graph,
    describe_corrected_points,
)
from ..variability.local_inputs import (
    CountOptions,
    LocalVariabilityInputs,
    read_local_variability_inputs,
)


class NamedWeights(NamedTuple):
    """The validated weights of a graph, and its key in `uns`, or "" if it is not stored."""

    weights: csr_array
    neighbors_key: str


class BiologicalInputs(NamedTuple):
    """The counts that set a biological map's spacing and widths."""

    spread_inputs: LocalVariabilityInputs
    stored_spread: np.ndarray | None
    """The stored local variability, or None unless it is the result for `spread_inputs`."""
    dispersion_inputs: DispersionInputs | None
    """None without `scale_by`."""


def check_biological_key(name: str, options: Options) -> None:
    """Raise if a result in `uns[name]` would replace the local variability that it is based on."""
    if name == LOCAL_VARIABILITY_KEY and options["radius"] == "biological":
        raise ValueError(
            f"A biological map stores the local variability in `uns[{name!r}]`. Pass another "
            f"{format_option('key_added')}."
        )


def resolve_count_options(adata: AnnData) -> CountOptions:
    """Return the options of any stored local variability, or raise if its batches are missing."""
    count_options = read_count_options(adata)
    if count_options.batch_key is not None and count_options.batch_key not in adata.obs:
        raise ValueError(
            f"The stored local variability was measured within `obs[{count_options.batch_key!r}]`, "
            "which is missing. Restore that column, or run `dm.tl.local_variability` again."
        )
    return count_options


def resolve_biological_inputs(
    adata: AnnData,
    resolved_graph: ResolvedGraph,
    stored_weights: NamedWeights | None,
    scale_by: str | None,
    cpu: CpuBackend,
) -> BiologicalInputs:
    """Read the counts, any stored local variability, and the groups of `scale_by`.

    `stored_weights` is the stored graph that is embedded, or None if the method built its own.
    """
    spread_inputs = _resolve_spread_inputs(adata, resolved_graph, stored_weights, cpu)
    dispersion_inputs = None
    if scale_by is not None:
        count_options = CountOptions.from_params(spread_inputs.params)
        dispersion_inputs = resolve_dispersion_inputs(adata, scale_by, "scale_by", count_options)
    stored_spread = read_matching_spread(adata, spread_inputs)
    return BiologicalInputs(spread_inputs, stored_spread, dispersion_inputs)


def _resolve_spread_inputs(
    adata: AnnData,
    resolved_graph: ResolvedGraph,
    stored_weights: NamedWeights | None,
    cpu: CpuBackend,
) -> LocalVariabilityInputs:
    """Return the inputs of the local variability, with the options of any stored result."""
    key = LOCAL_VARIABILITY_KEY
    if key in adata.uns and not is_scdensmap_result(adata, key, key):
        raise ValueError(
            f"{format_option('radius', 'biological')} stores the local variability in "
            f"`uns[{key!r}]`, which exists and is not a result of that tool. Rename or delete it."
        )
    count_options = resolve_count_options(adata)
    weights, neighbors_key = stored_weights or _select_graph(adata, resolved_graph, cpu)
    try:
        inputs = read_local_variability_inputs(adata, weights, neighbors_key, count_options)
    except ValueError as error:
        if is_cli_active():
            raise
        raise ValueError(
            f"{error} A biological map takes `counts_layer` and `batch_key` from "
            "`dm.tl.local_variability`, so run that first to set them."
        ) from None
    if count_options.batch_key is None:
        if neighbors_key:
            correction = describe_corrected_graph(
                adata, neighbors_key, inputs.counts, inputs.batch_codes
            )
        else:
            correction = describe_corrected_points(
                adata, resolved_graph.representation, inputs.counts, inputs.batch_codes
            )
        check_uncorrected(correction, _format_batch_advice(neighbors_key))
    return inputs


def _select_graph(adata: AnnData, resolved_graph: ResolvedGraph, cpu: CpuBackend) -> NamedWeights:
    """Return a stored graph if possible, so that all maps of an object show the same values."""
    for neighbors_key in (read_stored_params(adata).get("neighbors_key"), "neighbors"):
        if neighbors_key and has_graph(adata, neighbors_key):
            return NamedWeights(read_weights(adata, neighbors_key, cpu), neighbors_key)
    return NamedWeights(resolved_graph.graph.weights, "")


def _format_batch_advice(neighbors_key: str) -> str:
    if is_cli_active():
        return f"Pass {format_option('batch_key')}"
    is_default_key = neighbors_key in {"", "neighbors"}
    key_argument = "" if is_default_key else f", neighbors_key={neighbors_key!r}"
    advice = f"`dm.tl.local_variability(adata, batch_key=...{key_argument})` first"
    return f"Run {advice}" if neighbors_key else f"Run `dm.pp.neighbors` and {advice}"
