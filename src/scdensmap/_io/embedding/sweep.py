"""Resolving the inputs that are specific to `tl.lambda_sweep`."""

from __future__ import annotations

from collections.abc import Iterable
from typing import NamedTuple

from anndata import AnnData

from ..options import Options
from ..results.keys import (
    build_obsm_conflict_error,
    check_result_key,
    check_writable,
    is_scdensmap_result,
)
from ..validation import check_cell_count, check_number
from .biological import check_biological_key
from .request import get_auto_lambdas

_MAX_LAMBDAS = 50


class SweepKeys(NamedTuple):
    """The keys that a sweep writes, and those that it deletes."""

    name: str
    obsm_keys: list[str]
    """One key for each λ."""
    stale_obsm_keys: list[str]
    """The embeddings of the previous sweep with this name."""


def resolve_lambdas(lambdas: Iterable[float] | None, options: Options) -> list[float]:
    """Return the distinct `lambdas`, sorted. None gives 0 and the result of `get_auto_lambdas`."""
    if lambdas is None:
        return [0.0, *get_auto_lambdas(options)]
    values = list(lambdas) if isinstance(lambdas, Iterable) else []
    if not 1 <= len(values) <= _MAX_LAMBDAS:
        raise ValueError(f"`lambdas` must list 1 to {_MAX_LAMBDAS} numbers, such as [0, 1, 2, 5].")
    return sorted({check_number("lambdas", value) for value in values})


def resolve_sweep_keys(
    adata: AnnData, key_added: str, n_lambdas: int, options: Options
) -> SweepKeys:
    """Check that `adata` can be embedded and written to, and return the keys for the sweep."""
    check_cell_count(adata)
    check_writable(adata, copy=False)
    name = check_result_key(adata, key_added, "lambda_sweep")
    check_biological_key(name, options)
    obsm_keys = [f"{name}_{index}" for index in range(n_lambdas)]
    stale_obsm_keys = _find_previous_obsm_keys(adata, name)
    for key in obsm_keys:
        if key in adata.obsm and key not in stale_obsm_keys:
            raise build_obsm_conflict_error(key)
    return SweepKeys(name, obsm_keys, stale_obsm_keys)


def _find_previous_obsm_keys(adata: AnnData, name: str) -> list[str]:
    """Return the `obsm` keys that the sweep in `uns[name]` wrote and no other tool has reused."""
    entry = adata.uns.get(name, {})
    keys = entry["scores"]["basis"] if "scores" in entry else entry.get("layouts", ())
    return [key for key in keys if key in adata.obsm and not is_scdensmap_result(adata, key)]
