"""Resolving the inputs that are specific to `tl.densmap`."""

from __future__ import annotations

from anndata import AnnData

from ..._backend.protocol import Backend
from ..._embedding.optimization.objective import OBJECTIVES
from ..._embedding.optimization.umap import Umap, compute_default_epochs, fit_output_kernel
from ..graph.radii import resolve_graph
from ..options import Options
from .biological import NamedWeights
from .initialization import resolve_initialization
from .request import MethodInputs, MethodSpec

_MAX_COMPONENTS = 100


def _resolve_densmap_inputs(
    adata: AnnData, options: Options, seed: int, backend: Backend
) -> MethodInputs:
    """Validate UMAP's options, and read the graph and the initialization."""
    kernel_spread = options.read_number("spread", 0.01, 100)
    min_dist = options.read_number("min_dist", 0, kernel_spread)
    a, b = _resolve_output_kernel(options, min_dist, kernel_spread)
    method = Umap(
        a=a,
        b=b,
        n_epochs=_resolve_epoch_count(options, adata.n_obs),
        alpha=options.read_number("alpha", 0, 1000, exclude_minimum=True),
        gamma=options.read_number("gamma", 0, 1000),
        negative_sample_rate=options.read_number("negative_sample_rate", 0, 1000),
    )
    n_components = options.read_integer("n_components", 1, _MAX_COMPONENTS)
    resolved_graph = resolve_graph(adata, options["neighbors_key"], options["use_rep"], backend)
    init_pos = "auto" if options["init_pos"] is None else options["init_pos"]
    initialization = resolve_initialization(adata, init_pos, n_components, resolved_graph, seed)
    neighbors_key = options["neighbors_key"] or "neighbors"
    params = {
        "a": method.a,
        "b": method.b,
        "min_dist": min_dist,
        "spread": kernel_spread,
        "n_components": n_components,
        "maxiter": method.n_epochs,
        "alpha": method.alpha,
        "gamma": method.gamma,
        "negative_sample_rate": method.negative_sample_rate,
        "init_pos": init_pos if isinstance(init_pos, str) else "array",
        "neighbors_key": neighbors_key,
    }
    stored_weights = NamedWeights(resolved_graph.graph.weights, neighbors_key)
    return MethodInputs(resolved_graph, method, initialization, params, stored_weights)


def _resolve_output_kernel(
    options: Options, min_dist: float, kernel_spread: float
) -> tuple[float, float]:
    """Return the options `a` and `b`. One that is None is fitted to `min_dist` and `spread`."""
    a, b = fit_output_kernel(min_dist, kernel_spread)
    if options["a"] is not None:
        a = options.read_number("a", exclude_minimum=True)
    if options["b"] is not None:
        b = options.read_number("b", 0, 5, exclude_minimum=True)
    if options["a"] is not None and options["b"] is not None:
        options.warn_unused(["min_dist", "spread"], "`a` and `b` are set")
    return a, b


def _resolve_epoch_count(options: Options, n_cells: int) -> int:
    if options["maxiter"] is None:
        return compute_default_epochs(n_cells, OBJECTIVES[options["objective"]].min_epochs)
    return options.read_integer("maxiter", 1)


DENSMAP = MethodSpec(
    name="densmap",
    display_name="densMAP",
    default_dens_fracs={"default": 0.8, "published": 0.3},
    resolve_inputs=_resolve_densmap_inputs,
)
