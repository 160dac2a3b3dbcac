"""Loading the annotations of an object from `anndata.experimental.read_lazy`."""

from __future__ import annotations

from collections.abc import MutableMapping
from typing import Any

from anndata import AnnData
from anndata.experimental.backed import Dataset2D


def load_lazy_annotations(adata: object) -> None:
    """Replace the lazy tables and `uns` arrays of an AnnData by in-memory ones of equal value.

    Matrices stay on disk. Any other argument is ignored.
    """
    if not isinstance(adata, AnnData):
        return
    tables = {key: value for key, value in adata.obsm.items() if isinstance(value, Dataset2D)}
    for slot in ("obs", "var"):
        if isinstance(table := getattr(adata, slot), Dataset2D):
            setattr(adata, slot, table.to_memory())
    for key, table in tables.items():
        adata.obsm[key] = table.to_memory()
    if (raw := adata.raw) is not None and isinstance(raw.var, Dataset2D):
        adata.raw = AnnData(raw.X, var=raw.var.to_memory(), varm=raw.varm)
    _load_values(adata.uns)


def _load_values(mapping: MutableMapping[str, Any]) -> None:
    for key, value in mapping.items():
        if isinstance(value, Dataset2D):
            mapping[key] = value.to_memory()
        elif isinstance(value, dict):
            _load_values(value)
        elif hasattr(value, "__dask_graph__"):
            mapping[key] = value.compute()
