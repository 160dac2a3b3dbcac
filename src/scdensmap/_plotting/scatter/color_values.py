"""Reading the `obs` column or the gene that `color` names."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from scipy.sparse import issparse

from ..._io.backends import open_cpu_backend
from ..._io.matrices import load_array
from ..._io.results.keys import EmbeddingKeys
from ..._io.results.radii import read_embedding_radii
from .significance import RUN_INSTRUCTION, is_ratio_column


def read_color_values(
    adata: AnnData, color: str, keys: EmbeddingKeys, options: dict[str, Any]
) -> pd.Series:
    """Return the values of `color`. A column of `obs` takes precedence over a gene."""
    if color == keys.embedding_radius and color in adata.obs:
        with open_cpu_backend(None) as cpu:
            return pd.Series(read_embedding_radii(adata, keys, cpu))
    if color in adata.obs:
        return adata.obs[color]
    if color == keys.original_radius:
        raise ValueError(
            f"`obs[{color!r}]` is missing. Run "
            f"`dm.tl.embedding_quality(adata, {keys.name!r})` to add it, or pass `color=`."
        )
    if color == "local_variability":
        raise ValueError(
            f"`obs[{color!r}]` is missing. Run `dm.tl.local_variability(adata)` first."
        )
    if is_ratio_column(adata, color):
        recorded = [key for key in adata.obs if is_ratio_column(adata, str(key))]
        advice = f"Pass one of {recorded}." if recorded else f"{RUN_INSTRUCTION} first."
        raise ValueError(f"`obs[{color!r}]` is missing. {advice}")
    return _read_gene_expression(adata, color, options)


def _read_gene_expression(adata: AnnData, gene: str, options: dict[str, Any]) -> pd.Series:
    """Return the expression of `gene`, following Scanpy's `layer`, `use_raw` and `gene_symbols`."""
    # `sc.get.obs_df` fails on sparse Dask arrays and on duplicate gene names or symbols.
    layer = options.get("layer")
    use_raw = options.get("use_raw")
    if use_raw is None:
        use_raw = layer is None and getattr(adata, "raw", None) is not None
    if use_raw and (layer is not None or adata.raw is None):
        raise ValueError("`use_raw=True` needs `adata.raw`, and cannot be combined with `layer`.")
    if layer == "X" and layer not in adata.layers:  # This is the name of `A.X`.
        layer = None
    if layer is not None and layer not in adata.layers:
        raise ValueError(f"`layer` must be one of {list(adata.layers)}, not {layer!r}.")

    source: Any = adata.raw if use_raw else adata
    gene_indices = _find_gene_indices(source.var, gene, options.get("gene_symbols"))
    if not len(gene_indices):
        location = " of `raw`" if use_raw else ""
        raise ValueError(
            f"`color` must name a gene{location} or a column of `obs` ({list(adata.obs)}), "
            f"not {gene!r}."
        )
    if use_raw and adata.isbacked:  # The `X` of a backed `raw` ignores subsetting by genes.
        matrix = source.X[:, gene_indices[:1]]
    else:
        subset = source[:, gene_indices[:1]]
        matrix = subset.X if layer is None else subset.layers[layer]
    if matrix is None:
        raise ValueError(
            f"This object has no `X` to read {gene!r} from. Pass `layer=`, or copy the gene's "
            "values to `obs`."
        )
    values = load_array(matrix)
    return pd.Series(np.ravel(values.toarray() if issparse(values) else values))


def _find_gene_indices(var: pd.DataFrame, gene: str, gene_symbols: str | None) -> np.ndarray:
    """Return the indices of `gene` in the index of `var`, or else in `var[gene_symbols]`."""
    if gene_symbols is None or gene in var.index:
        return np.flatnonzero(var.index == gene)
    if gene_symbols not in var:
        raise ValueError(f"`gene_symbols` must be one of {list(var)}, not {gene_symbols!r}.")
    return np.flatnonzero(var[gene_symbols] == gene)
