"""Resolving the inputs that `tl.densmap`, `tl.densne` and `tl.lambda_sweep` share."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple, get_args

import numpy as np
from anndata import AnnData

from ..._backend.protocol import Backend
from ..._embedding.initialization import AutomaticInitialization
from ..._embedding.optimization.objective import (
    OBJECTIVES,
    AdaptiveObjective,
    BiologicalObjective,
    Objective,
)
from ..._embedding.optimization.optimizer import Method
from ..._embedding.selection import EmbeddingTask
from ..graph.radii import ResolvedGraph
from ..groups import check_scalable_group_count, read_labeled_groups
from ..messages import format_option
from ..options import Options
from ..reporting import warn_user
from ..results.keys import EmbeddingKeys, check_writable, resolve_output_keys
from ..validation import RadiusName, check_cell_count, check_choice, check_number, resolve_seed
from .biological import (
    BiologicalInputs,
    NamedWeights,
    check_biological_key,
    resolve_biological_inputs,
)
from .depth import SampledDepths, read_sampled_depths

_AUTO_LAMBDA_FACTORS = (0.25, 0.5, 1, 2, 4)
_RADIUS_NAMES = get_args(RadiusName.__value__)


class MethodInputs(NamedTuple):
    """The inputs that densMAP and den-SNE resolve differently."""

    resolved_graph: ResolvedGraph
    method: Method
    initialization: np.ndarray | AutomaticInitialization
    params: dict[str, Any]
    """The method's parameters, as they are stored in `uns`."""
    stored_weights: NamedWeights | None
    """The stored graph, or None if the method builds its own."""


@dataclass(frozen=True, kw_only=True)
class MethodSpec:
    """The names, the defaults and the input resolver of an embedding method."""

    name: str
    display_name: str
    default_dens_fracs: Mapping[str, float]
    """The default `dens_frac` for each objective."""
    resolve_inputs: Callable[[AnnData, Options, int, Backend], MethodInputs]
    """Takes the object, the options, the seed and the backend."""


@dataclass(frozen=True)
class EmbeddingRequest:
    """A validated embedding task, and what is stored with its result."""

    spec: MethodSpec
    task: EmbeddingTask
    """On a biological map, the compute step replaces its radii and adds its groups."""
    params: dict[str, Any]
    """All parameters except `dens_lambda`."""
    radii_record: dict[str, Any]
    count_inputs: BiologicalInputs | SampledDepths
    """What a biological map draws, or the depths to correlate with the graph's radii."""


def resolve_embedding_keys(adata: AnnData, spec: MethodSpec, options: Options) -> EmbeddingKeys:
    """Check that `adata` can be embedded and written to, and return the keys for the result."""
    check_cell_count(adata)
    check_writable(adata, copy=options["copy"])
    keys = resolve_output_keys(adata, spec.name, options["key_added"])
    check_biological_key(keys.name, options)
    return keys


def get_auto_lambdas(options: Options) -> list[float]:
    """Return the candidates of `dens_lambda="auto"`, which are multiples of the tool's default."""
    return [options.defaults["dens_lambda"] * factor for factor in _AUTO_LAMBDA_FACTORS]


def resolve_embedding_request(
    adata: AnnData,
    spec: MethodSpec,
    options: Options,
    backend: Backend,
    sweep_lambdas: Sequence[float] | None = None,
) -> EmbeddingRequest:
    """Validate the options, and read all that the computation needs from `adata`.

    `sweep_lambdas` replace the option `dens_lambda`. The points of the representation are read
    only if the graph, the initialization, the scores or `scale_by` need them.
    """
    lambdas = sweep_lambdas
    if lambdas is None:
        is_auto = options.is_auto("dens_lambda")
        lambdas = get_auto_lambdas(options) if is_auto else [options["dens_lambda"]]
    objectives = _resolve_objectives(spec, options, lambdas)
    seed = resolve_seed(options["random_state"])
    inputs = spec.resolve_inputs(adata, options, seed, backend)
    representation = inputs.resolved_graph.representation
    if options["key_added"] == representation.use_rep:
        raise ValueError(
            f"`obsm[{representation.use_rep!r}]` is the representation. Pass another "
            f"{format_option('key_added')}."
        )

    params = {
        "radius": options["radius"],
        "objective": objectives[0].name,
        "dens_frac": objectives[0].fraction,
        "dens_var_shift": objectives[0].variance_shift,
        "random_state": seed,
        **inputs.params,
    }
    scale_by = options["scale_by"]
    if scale_by is not None:
        check_scalable_group_count(adata, scale_by)
        params["scale_by"] = scale_by
    point_set = labeled_groups = None
    count_inputs: BiologicalInputs | SampledDepths
    if options["radius"] == "biological":
        count_inputs = resolve_biological_inputs(
            adata, inputs.resolved_graph, inputs.stored_weights, scale_by, backend.host
        )
    else:
        count_inputs = read_sampled_depths(adata)
        if scale_by is not None:
            point_set = representation.read_points(adata, backend.host)
            labeled_groups = read_labeled_groups(adata, scale_by, "scale_by", point_set)
    if point_set is None and (sweep_lambdas is not None or len(objectives) > 1):
        # If the representation is missing or cannot be searched, the scores use the graph.
        with suppress(ValueError):
            point_set = representation.read_points(adata, backend.host)

    task = EmbeddingTask(
        graph=inputs.resolved_graph.graph,
        method=inputs.method,
        initialization=inputs.initialization,
        objectives=objectives,
        seed=seed,
        point_set=point_set,
        labeled_groups=labeled_groups,
    )
    return EmbeddingRequest(spec, task, params, inputs.resolved_graph.to_record(), count_inputs)


def _resolve_objectives(
    spec: MethodSpec, options: Options, lambdas: Sequence[object]
) -> list[Objective]:
    """Return the density term for each λ."""
    objective_name = check_choice("objective", options["objective"], OBJECTIVES)
    objective_type = OBJECTIVES[objective_name]
    if check_choice("radius", options["radius"], _RADIUS_NAMES) == "biological":
        if objective_type is not AdaptiveObjective:
            raise ValueError(
                f"{format_option('objective', objective_name)} maximizes a correlation, which "
                "draws differences even between equally variable cells. Omit it, or omit "
                f"{format_option('radius', 'biological')}."
            )
        objective_type = BiologicalObjective
    if options["dens_frac"] is None:
        fraction = spec.default_dens_fracs[objective_name]
    else:
        fraction = options.read_number("dens_frac", 0, 1)
    variance_shift = options.read_number("dens_var_shift")
    weights = [check_number("dens_lambda", dens_lambda) for dens_lambda in lambdas]
    if any(weights) and issubclass(objective_type, AdaptiveObjective):
        reason = f"only {format_option('objective', 'published')} uses a correlation"
        options.warn_unused(["dens_var_shift"], reason)
    if not any(weights):
        options.warn_unused(["dens_frac", "dens_var_shift"], f"{format_option('dens_lambda')} is 0")
    elif fraction == 0:
        warn_user(
            f"{format_option('dens_lambda')} has no effect, because "
            f"{format_option('dens_frac')} is 0."
        )
    return [objective_type(weight, fraction, variance_shift) for weight in weights]
