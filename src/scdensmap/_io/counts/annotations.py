"""What `var` says about the genes of a count matrix: a mask, symbols, and the damage genes."""

from __future__ import annotations

import re
from typing import Any

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import infer_dtype

from ..labels import convert_to_mask
from ..messages import format_option
from .matrix import CountMatrix
from .slots import find_rna_modality

# The numbers in the Ensembl IDs of the damage genes: the mitochondrial genes of the 13 proteins and
# the 2 ribosomal RNAs, and then MALAT1 and NEAT1.
_HUMAN_ID_NUMBERS = (
    "198888|198763|198804|198712|228253|198899|198938|198840|212907|198886|198786|198695|198727"
    "|211459|210082|251562|245532"
)
_MOUSE_ID_NUMBERS = (
    "64341|64345|64351|64354|64356|64357|64358|64360|65947|64363|64367|64368|64370"
    "|64337|64339|92341|92274"
)
# The prefix is a genome's name, as in "GRCh38_MT-CO1". CELLxGENE appends the ID to some symbols.
_DAMAGE_GENE_PATTERN = re.compile(
    r"(\w+_)?(MT[-.:].+|(MALAT1|NEAT1)(_ENS\w+)?"
    rf"|(ENSG0+({_HUMAN_ID_NUMBERS})|ENSMUSG0+({_MOUSE_ID_NUMBERS}))(\.\d+)?)",
    re.IGNORECASE,
)
_SYMBOL_COLUMN_PATTERN = re.compile(r".*(symbol|name).*|(gene|feature)s?", re.IGNORECASE)
_MITOCHONDRIAL_COLUMN_PATTERN = re.compile(r"(is_)?(mt|mito)", re.IGNORECASE)
_MISSING_SYMBOLS = ["", "nan", "NA", "None"]


def _align_to_counts(values: pd.Series, counts: CountMatrix) -> pd.Series:
    """Return `values`, which is indexed by feature name, for each gene of `counts`.

    Genes are matched by position if all names agree, and otherwise by name. A gene without a match
    gets NaN, as does one whose name has conflicting values.
    """
    values = values.astype(object)
    if values.index.equals(counts.var.index):
        return values.iloc[counts.selected_columns].reset_index(drop=True)
    distinct = values[~pd.MultiIndex.from_arrays([values.index, values]).duplicated()]
    unambiguous = distinct[~distinct.index.duplicated(keep=False)]
    return unambiguous.reindex(counts.genes).reset_index(drop=True)


def _get_rna_var(adata: Any) -> pd.DataFrame:
    """Return `var` of an AnnData, or of the RNA modality of a MuData."""
    modality = find_rna_modality(adata)
    return adata.var if modality is None else adata.mod[modality].var


def _select_rna_features(adata: Any, values: np.ndarray) -> pd.Series:
    """Return those of `values`, one for each row of `adata.var`, that belong to RNA features."""
    modality = find_rna_modality(adata)
    if modality is None:
        return pd.Series(values, adata.var_names)
    rna_rows = np.ravel(adata.varmap[modality]).astype(np.int64) - 1  # `varmap` is 1-based
    indices = np.flatnonzero(rna_rows >= 0)
    indices = indices[np.argsort(rna_rows[indices])]
    return pd.Series(values[indices], _get_rna_var(adata).index[rna_rows[indices]])


def _list_columns(adata: AnnData, counts: CountMatrix) -> list[str]:
    """Return the keys that `_read_gene_column` accepts."""
    tables = _get_rna_var(adata), adata.var, counts.var
    keys = dict.fromkeys(key for table in tables for key in table.columns)
    return [key for key in keys if isinstance(key, str)]


def _read_gene_column(adata: AnnData, counts: CountMatrix, key: str) -> pd.Series:
    """Return `var[key]` for each gene of `counts`. `raw.var` supplies what `var` lacks."""
    columns = [
        pd.Series(table[key].to_numpy(), table.index)
        for table in (_get_rna_var(adata), counts.var)
        if key in table.columns
    ] or [_select_rna_features(adata, adata.var[key].to_numpy())]
    first, *others = (_align_to_counts(column, counts) for column in columns)
    return first.where(first.notna(), others[0]) if others else first


def read_gene_mask(adata: AnnData, counts: CountMatrix, mask_var: object) -> np.ndarray:
    """Return whether `mask_var` selects each gene of `counts`. Genes that `var` lacks are False.

    For a MuData, the mask can describe its own `var` or that of its RNA modality.
    """
    rna_var = _get_rna_var(adata)
    values: Any = mask_var
    if isinstance(mask_var, str):
        table = rna_var if mask_var in rna_var.columns else adata.var
        if mask_var not in table.columns:
            keys = list(dict.fromkeys([*rna_var.columns, *adata.var.columns]))
            raise ValueError(
                f"{format_option('mask_var')} must be a column of `var` ({keys}), not {mask_var!r}."
            )
        values = table[mask_var].to_numpy()
    if (mask := convert_to_mask(values, rna_var.index)) is not None:
        is_selected = pd.Series(mask, rna_var.index)
    elif (mask := convert_to_mask(values, adata.var_names)) is not None:
        is_selected = _select_rna_features(adata, mask)
    else:
        raise ValueError(
            f"{format_option('mask_var')} must be True or False for each of the {adata.n_vars:,} "
            "genes, and True for at least one, or name such a column of `var`."
        )
    return _align_to_counts(is_selected, counts).eq(True).to_numpy()


def read_gene_symbols(adata: AnnData, counts: CountMatrix, gene_symbols: object) -> pd.Index:
    """Return the symbol of each gene of `counts`, or its name if it has none."""
    names = counts.genes.astype(str)
    if gene_symbols is None:
        return names
    keys = _list_columns(adata, counts)
    if not isinstance(gene_symbols, str) or gene_symbols not in keys:
        raise ValueError(
            f"{format_option('gene_symbols')} must be a column of `var` ({keys}), "
            f"not {gene_symbols!r}."
        )
    symbols = _read_gene_column(adata, counts, gene_symbols)
    has_symbol = symbols.notna() & ~symbols.isin(_MISSING_SYMBOLS)
    if infer_dtype(symbols[has_symbol]) != "string":
        raise ValueError(
            f"{format_option('gene_symbols')} must name a column of strings, but "
            f"`var[{gene_symbols!r}]` has none for the genes of the counts in {counts.name!r}."
        )
    return pd.Index(np.where(has_symbol, symbols, names), dtype=str)


def read_variable_symbols(var: pd.DataFrame, gene_symbols: object) -> pd.Index:
    """Return the symbol of each row of `var`, or its name if it has none."""
    names = var.index.astype(str)
    if gene_symbols is None:
        return names
    keys = [key for key in var if infer_dtype(var[key].dropna().astype(object)) == "string"]
    if not isinstance(gene_symbols, str) or gene_symbols not in keys:
        raise ValueError(
            f"{format_option('gene_symbols')} must be a column of strings in `var` ({keys}), "
            f"not {gene_symbols!r}."
        )
    symbols = var[gene_symbols].astype(object)
    has_symbol = symbols.notna() & ~symbols.isin(_MISSING_SYMBOLS)
    return pd.Index(np.where(has_symbol, symbols, names), dtype=str)


def format_gene_labels(symbols: pd.Index, names: pd.Index) -> np.ndarray:
    """Return each gene's symbol, followed by its name in parentheses if the symbol is shared."""
    is_ambiguous = symbols.duplicated(keep=False) & (symbols != names)
    return np.where(is_ambiguous, symbols + " (" + names + ")", symbols)


def find_damage_genes(
    adata: AnnData, counts: CountMatrix, gene_symbols: str | None = None
) -> np.ndarray:
    """Return the indices of the mitochondrial genes, MALAT1 and NEAT1 among the genes of `counts`.

    Their symbols, in any letter case, and their human and mouse Ensembl IDs are recognized in
    `var_names`, in `var[gene_symbols]` and in columns that are named like symbols. A boolean column
    such as Scanpy's `var["mt"]` adds to them.
    """
    is_damage_gene = _match_damage_symbols(counts.genes)
    for key in _list_columns(adata, counts):
        if _MITOCHONDRIAL_COLUMN_PATTERN.fullmatch(key):
            flags = _read_gene_column(adata, counts, key)
            if infer_dtype(flags) == "boolean":
                is_damage_gene |= flags.isin([True]).to_numpy()
        elif key == gene_symbols or _SYMBOL_COLUMN_PATTERN.fullmatch(key):
            is_damage_gene |= _match_damage_symbols(_read_gene_column(adata, counts, key))
    return np.flatnonzero(is_damage_gene)


def _match_damage_symbols(symbols: pd.Series | pd.Index) -> np.ndarray:
    matches = (_DAMAGE_GENE_PATTERN.fullmatch(str(symbol)) for symbol in symbols.tolist())
    return np.array([match is not None for match in matches], bool)
