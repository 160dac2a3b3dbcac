"""Resolving the inputs that are specific to `tl.densne`."""

from __future__ import annotations

from dataclasses import replace

from anndata import AnnData

from ..._arrays.sparse import repeat_per_entry, replace_data
from ..._backend.cpu import CpuBackend
from ..._backend.protocol import Backend
from ..._embedding.initialization import compute_principal_components
from ..._embedding.optimization.tsne import Tsne, compute_default_learning_rate
from ..._neighbors.affinities import PerplexityAffinity, build_graph_from_points
from ..._neighbors.graph import MAX_ENTRIES
from ..._neighbors.metrics import METRICS
from ..graph.radii import RadiusSource, ResolvedGraph, resolve_graph
from ..messages import format_option
from ..options import Options
from ..reporting import warn_user
from ..representation import resolve_representation
from ..validation import check_choice
from .biological import NamedWeights
from .initialization import resolve_pca_initialization
from .request import MethodInputs, MethodSpec

_MAX_COMPONENTS = 3
_MAX_PERPLEXITY = 1000
_NEIGHBORS_PER_PERPLEXITY = 3


def _resolve_densne_inputs(
    adata: AnnData, options: Options, seed: int, backend: Backend
) -> MethodInputs:
    """Validate t-SNE's options, and resolve the affinities and the initialization."""
    if options.is_auto("learning_rate"):
        learning_rate = compute_default_learning_rate(adata.n_obs)
    else:
        learning_rate = options.read_number("learning_rate", 0, 1e8, exclude_minimum=True)
    method = Tsne(
        n_cells=adata.n_obs,
        n_epochs=options.read_integer("maxiter", 1),
        exaggeration=options.read_number("early_exaggeration", 1, 1000),
        learning_rate=learning_rate,
    )
    n_components = options.read_integer("n_components", 1, _MAX_COMPONENTS)
    params = {
        "early_exaggeration": method.exaggeration,
        "learning_rate": learning_rate,
        "n_components": n_components,
        "maxiter": method.n_epochs,
        "a": method.a,
        "b": method.b,
    }

    if options["neighbors_key"] is None:
        perplexity = _resolve_perplexity(options, adata.n_obs)
        representation = resolve_representation(adata, options["use_rep"], options["n_pcs"], {})
        representation = replace(
            representation, metric=check_choice("metric", options["metric"], METRICS)
        )
        points, metric = representation.read_points(adata)
        graph = build_graph_from_points(
            points, PerplexityAffinity(perplexity), backend.host, metric
        )
        return MethodInputs(
            ResolvedGraph(graph, representation, RadiusSource.SEARCH),
            method,
            compute_principal_components(points, n_components),
            params | {"perplexity": perplexity},
            stored_weights=None,
        )

    reason = f"{format_option('neighbors_key')} selects a stored graph"
    options.warn_unused(["perplexity", "n_pcs", "metric"], reason)
    resolved_graph = resolve_graph(
        adata, options["neighbors_key"], options["use_rep"], backend.host
    )
    return MethodInputs(
        _convert_to_affinities(resolved_graph, backend.host),
        method,
        resolve_pca_initialization(adata, n_components, resolved_graph),
        params | {"neighbors_key": options["neighbors_key"]},
        NamedWeights(resolved_graph.graph.weights, options["neighbors_key"] or "neighbors"),
    )


def _resolve_perplexity(options: Options, n_cells: int) -> float:
    """Return `perplexity`, lowered with a warning if there are too few cells for its neighbors."""
    # Symmetrization can double the number of entries.
    entry_limit = MAX_ENTRIES // (2 * _NEIGHBORS_PER_PERPLEXITY * n_cells)
    requested = options.read_number("perplexity", 1, min(_MAX_PERPLEXITY, entry_limit))
    perplexity = min(requested, max((n_cells - 1) / _NEIGHBORS_PER_PERPLEXITY, 1))
    if perplexity < requested:
        warn_user(
            f"{format_option('perplexity')} was lowered from {requested:g} to {perplexity:.3g}. It "
            f"needs three times as many neighbors, and there are only {n_cells} cells."
        )
    return perplexity


def _convert_to_affinities(resolved_graph: ResolvedGraph, cpu: CpuBackend) -> ResolvedGraph:
    """Return the stored graph, with its weights row-normalized and symmetrized as in t-SNE."""
    weights = resolved_graph.graph.weights
    row_sums = repeat_per_entry(weights.sum(axis=1), weights)
    normalized_weights = replace_data(weights, weights.data / row_sums)
    affinities = PerplexityAffinity.symmetrize_weights(normalized_weights, cpu)
    return replace(resolved_graph, graph=replace(resolved_graph.graph, weights=affinities))


DENSNE = MethodSpec(
    name="densne",
    display_name="den-SNE",
    default_dens_fracs={"default": 0.4, "published": 0.3},
    resolve_inputs=_resolve_densne_inputs,
)
