"""Resolving the `init_pos` parameter to initial positions."""

from __future__ import annotations

from contextlib import suppress

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import csr_array, issparse

from ..._embedding.initialization import (
    AutomaticInitialization,
    compute_principal_components,
    standardize_positions,
)
from ..graph.radii import ResolvedGraph
from ..labels import align_to_names
from ..matrices import load_array
from ..representation import resolve_representation

_PAGA_JITTER = 0.05
_CHECKED_EDGE_COUNT = 1000
_MIN_SHORT_EDGE_FRACTION = 0.75  # It is 0.5 if the graph and the points are unrelated.


def resolve_initialization(
    adata: AnnData, init_pos: object, n_components: int, resolved_graph: ResolvedGraph, seed: int
) -> np.ndarray | AutomaticInitialization:
    """Return an initial position for every cell, or the request for an automatic initialization."""
    representation = resolved_graph.representation
    shape = (adata.n_obs, n_components)
    if isinstance(init_pos, str) and init_pos == "auto":
        return AutomaticInitialization(n_components, _read_usable_points(adata, resolved_graph))
    if isinstance(init_pos, pd.DataFrame):
        init_pos = align_to_names(init_pos, adata.obs_names, "`init_pos`")
    if not isinstance(init_pos, str):
        return _check_positions(init_pos, "`init_pos`", shape)
    if init_pos in adata.obsm:
        leading_columns = load_array(adata.obsm[init_pos])[..., :n_components]
        return _check_positions(leading_columns, f"`obsm[{init_pos!r}]`", shape)

    rng = np.random.default_rng(seed)
    match init_pos:
        case "spectral":
            return AutomaticInitialization(n_components)
        case "random":
            return rng.uniform(-1, 1, shape)
        case "pca":
            if not representation.is_known:
                representation = resolve_representation(adata, None, None, {})
            points = representation.read_points(adata).points
            return compute_principal_components(points, n_components)
        case "paga":
            positions = _PAGA_JITTER * rng.standard_normal(shape)
            positions[:, :2] += standardize_positions(_read_paga_positions(adata))[:, :n_components]
            return positions
    raise ValueError(
        "`init_pos` must be 'auto', 'spectral', 'pca', 'random', 'paga', an array, or a key of "
        f"`obsm` ({list(adata.obsm)}), not {init_pos!r}."
    )


def resolve_pca_initialization(
    adata: AnnData, n_components: int, resolved_graph: ResolvedGraph
) -> np.ndarray | AutomaticInitialization:
    """Return the first PCs, or the request for a spectral initialization if they are unusable.

    t-SNE has no coarse stage, and loses recall if the cells of an aggregate start at one position.
    """
    points = _read_usable_points(adata, resolved_graph)
    if points is None:
        return AutomaticInitialization(n_components)
    return compute_principal_components(points, n_components)


def _read_usable_points(adata: AnnData, resolved_graph: ResolvedGraph) -> np.ndarray | None:
    """Return the representation, unless it is invalid, unrelated to the graph, or may be huge."""
    representation = resolved_graph.representation
    array = representation.get_array(adata)
    is_reduced = representation.use_rep in adata.obsm and not issparse(array)
    if is_reduced or isinstance(array, np.ndarray):
        with suppress(ValueError):
            points = representation.read_coordinates(adata).points
            if _has_short_edges(points, resolved_graph.graph.weights):
                return points
    return None


def _has_short_edges(points: np.ndarray, weights: csr_array) -> bool:
    """Return whether neighbors are close in `points`, unlike a spatial graph's in the PCs."""
    if not weights.nnz:
        return True
    rng = np.random.default_rng(0)
    entries = rng.integers(weights.nnz, size=_CHECKED_EDGE_COUNT)
    sources = points[np.searchsorted(weights.indptr, entries, side="right") - 1].astype(np.float64)
    targets = points[weights.indices[entries]]
    edge_lengths = np.linalg.norm(sources - targets, axis=1)
    random_lengths = np.linalg.norm(sources - rng.permutation(targets), axis=1)
    return bool((edge_lengths <= random_lengths).mean() >= _MIN_SHORT_EDGE_FRACTION)


def _check_positions(values: object, name: str, expected_shape: tuple[int, int]) -> np.ndarray:
    positions = np.asarray(values)
    if positions.shape != expected_shape:
        raise ValueError(
            f"{name} has shape {positions.shape}, but initial positions need shape "
            f"{expected_shape}: one row per cell, and `n_components` columns."
        )
    if positions.dtype.kind not in "iuf" or not np.isfinite(positions).all():
        raise ValueError(
            f"{name} contains NaN, infinite or non-numeric values. Pass another `init_pos`."
        )
    return positions


def _read_paga_positions(adata: AnnData) -> np.ndarray:
    """Return the position of each cell's group in the PAGA plot."""
    paga = adata.uns.get("paga", {})
    if "pos" in paga and paga.get("groups") in adata.obs:
        groups = pd.Categorical(adata.obs[paga["groups"]])
        if len(groups.categories) == len(paga["pos"]):
            return np.asarray(paga["pos"])[groups.codes]
    raise ValueError(
        "`init_pos='paga'` needs positions for the current groups. Run `sc.tl.paga(adata)` and "
        "`sc.pl.paga(adata, plot=False)` first."
    )
