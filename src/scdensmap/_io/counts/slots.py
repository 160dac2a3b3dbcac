"""The expression matrices and cell annotations of an AnnData, or of a MuData's RNA modality."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_numeric_dtype

from .matrix import CountMatrix

_COUNT_LAYER_PATTERN = re.compile(
    r"(raw|rna|umi)?[_. ]?(counts?|umis?)[_. ]?(raw|rna)?|raw|cellranger", re.IGNORECASE
)
_RNA_MODALITIES = {"rna", "gex"}
_FEATURE_TYPE_COLUMNS = ("feature_types", "feature_type")
_GENE_FEATURE_TYPES = ["Gene Expression", "GEX"]


def _find_gene_columns(var: pd.DataFrame, fallback_var: pd.DataFrame) -> np.ndarray:
    """Return the indices of the features in `var` that are not antibodies, hashtags or peaks.

    If `var` has no feature types, as `raw.var` may not, they are looked up in `fallback_var`.
    """
    for table in (var, fallback_var):
        for column in _FEATURE_TYPE_COLUMNS:
            if column not in table:
                continue
            is_gene = table[column].isin(_GENE_FEATURE_TYPES).to_numpy()
            if not is_gene.any():
                continue
            if table is var:
                return np.flatnonzero(is_gene)
            return np.flatnonzero(~var.index.isin(table.index[~is_gene]))
    return np.arange(len(var))


def find_rna_modality(adata: Any) -> str | None:
    """Return the name of a MuData's RNA modality, or None for an AnnData or if there is none."""
    modalities = getattr(adata, "mod", ())
    return next((name for name in modalities if name.lower() in _RNA_MODALITIES), None)


def _select_rna(adata: Any) -> tuple[Any, np.ndarray]:
    """Return the object with the RNA, and its row for each cell, or -1 if it lacks the cell."""
    modality = find_rna_modality(adata)
    if modality is None:
        return adata, np.arange(adata.n_obs)
    # `obsmap` is 1-based.
    return adata.mod[modality], np.ravel(adata.obsmap[modality]).astype(np.int64) - 1


def iterate_matrices(adata: Any) -> Iterator[CountMatrix]:
    """Yield the layers, `X` and `raw` of an AnnData, or of the RNA modality of a MuData."""
    rna, cell_rows = _select_rna(adata)
    if hasattr(rna, "mod"):
        return
    # anndata also lists `X` as the layer None.
    slots = [(name, rna.layers[name], rna.var) for name in rna.layers if name]
    for name, container in (("X", rna), ("raw", rna.raw)):
        if container is not None and container.n_vars:
            slots.append((name, container.X, container.var))
    for name, array, var in slots:
        if array is not None:
            yield CountMatrix(name, array, var, _find_gene_columns(var, rna.var), cell_rows)


def is_named_like_counts(matrix: CountMatrix) -> bool:
    """Return whether `matrix` is `X`, `raw`, or a layer with a name such as "counts"."""
    return matrix.name == "X" or _COUNT_LAYER_PATTERN.fullmatch(matrix.name) is not None


def list_candidate_matrices(adata: AnnData) -> list[CountMatrix]:
    """Return `X`, `raw` and the layers named like counts, by decreasing number of genes."""
    candidates = filter(is_named_like_counts, iterate_matrices(adata))
    return sorted(candidates, key=lambda matrix: (-len(matrix.genes), matrix.name != "counts"))


def iterate_numeric_columns(adata: AnnData, pattern: re.Pattern[str]) -> Iterator[np.ndarray]:
    """Yield the columns of `obs` whose names match `pattern`, with NaN for what is not a number.

    For a MuData, those of the RNA modality come first.
    """
    rna, cell_rows = _select_rna(adata)
    tables = [(rna.obs, cell_rows)]
    if rna is not adata:
        tables.append((adata.obs, np.arange(adata.n_obs)))
    for table, rows in tables:
        for key in table:
            if pattern.fullmatch(str(key)):
                column = table[key]
                if not is_numeric_dtype(column):
                    column = pd.to_numeric(column.astype(object), errors="coerce")
                values = column.to_numpy(np.float64, na_value=np.nan)
                yield np.where(rows < 0, np.nan, values[rows])
