"""The data that `tl.variability` measures: UMI counts, or a representation."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from typing import Any, NamedTuple

import numpy as np
from anndata import AnnData

from ..._variability.estimators.counts.regression import MIN_GENES
from ..counts.annotations import format_gene_labels, read_gene_mask, read_variable_symbols
from ..counts.matrix import CountMatrix
from ..counts.source import (
    GENE_SUBSET_NOTE,
    CountsNotFoundError,
    find_counts,
    read_depths_if_gene_subset,
    read_recorded_depths,
)
from ..messages import format_option
from ..reporting import log_info
from ..representation import (
    Representation,
    format_representation_choices,
    resolve_representation,
)


class DepthCorrection(Enum):
    """How the effect of depth on a ratio is controlled. The values are stored in the results."""

    NOISE_REMOVED = "counting noise removed"
    EQUAL_DEPTH_REQUIRED = "equal depth required"
    DEPTH_UNKNOWN = "none (depth unknown)"
    DISABLED = "none"


class Markers(NamedTuple):
    """The variables of an expression matrix without counts, as in cytometry."""

    labels: np.ndarray
    values: np.ndarray


@dataclass(frozen=True)
class DataSource:
    """The data to measure, and its description in the results."""

    counts: CountMatrix | None
    points: np.ndarray | None
    depths: np.ndarray | None
    depth_correction: DepthCorrection
    description: str
    """The text of the `space` column."""
    record: dict[str, Any]
    """The stored `space` entry."""
    note: str = ""
    """Text that is appended to the `note` column of every row."""
    markers: Markers | None = None
    """What the gene table describes, if it is requested and there are no counts."""


def _apply_gene_mask(adata: AnnData, counts: CountMatrix, mask_var: object) -> CountMatrix:
    gene_mask = read_gene_mask(adata, counts, mask_var)
    if gene_mask.sum() < MIN_GENES:
        raise ValueError(
            f"{format_option('mask_var')} selects {gene_mask.sum()} of the genes in "
            f"{counts.name!r}, which are matched by name, and at least {MIN_GENES} are needed."
        )
    return replace(counts, gene_mask=gene_mask)


def read_count_source(adata: AnnData, counts_layer: str | None, mask_var: object) -> DataSource:
    """Return the UMI counts of `adata`, for the genes of `mask_var` unless that is None."""
    try:
        counts = find_counts(adata, counts_layer)
    except CountsNotFoundError as error:
        raise ValueError(
            f"Biological variability is measured in UMI counts, and none were found. {error} To "
            f"measure in a representation, noise included, pass {format_option('use_rep')}: "
            f"{format_representation_choices(adata)}."
        ) from None
    if mask_var is not None:
        counts = _apply_gene_mask(adata, counts, mask_var)
    log_info(f"reading {counts.description} from {counts.name!r}")
    depths = read_depths_if_gene_subset(counts, adata)
    return DataSource(
        counts=counts,
        points=None,
        depths=depths,
        depth_correction=DepthCorrection.NOISE_REMOVED,
        description=counts.description,
        record={"counts_layer": counts.name, "n_genes": len(counts.genes)},
        note="" if depths is None else GENE_SUBSET_NOTE,
    )


def _read_markers(
    adata: AnnData, representation: Representation, points: np.ndarray, gene_symbols: str | None
) -> Markers:
    """Return the columns of an expression matrix."""
    symbols = read_variable_symbols(adata.var, gene_symbols)
    labels = format_gene_labels(symbols, adata.var_names.astype(str))
    log_info(f"there are no UMI counts, so each variable of {representation.use_rep!r} is tested")
    return Markers(labels[: points.shape[1]], points)


def read_representation_source(
    adata: AnnData,
    use_rep: str,
    n_pcs: int | None,
    counts_layer: str | None,
    *,
    equalise_depth: bool,
    with_genes: bool,
    gene_symbols: str | None,
) -> DataSource:
    """Return a representation, with the counts if the depth check or the gene table needs them.

    Without counts, the gene table of an expression matrix describes its columns.
    """
    representation = resolve_representation(adata, use_rep, n_pcs, {})
    points, _ = representation.read_points(adata)
    counts = markers = None
    if equalise_depth or with_genes:
        try:
            counts = find_counts(adata, counts_layer)
        except CountsNotFoundError as error:
            if counts_layer is not None:
                raise ValueError(
                    f"{format_option('counts_layer')} must name UMI counts. {error}"
                ) from None
            if with_genes and not representation.is_expression:
                raise ValueError(
                    f"`genes=True` needs UMI counts, and none were found. {error} To test each "
                    f"marker of `X`, as in cytometry, pass {format_option('use_rep', 'X')}."
                ) from None
            if with_genes:
                markers = _read_markers(adata, representation, points, gene_symbols)
    if counts is None:
        depths = read_recorded_depths(adata)
    else:
        depths = read_depths_if_gene_subset(counts, adata)

    if not equalise_depth:
        depth_correction = DepthCorrection.DISABLED
    elif counts is None and depths is None:
        depth_correction = DepthCorrection.DEPTH_UNKNOWN
    else:
        depth_correction = DepthCorrection.EQUAL_DEPTH_REQUIRED
    dimensions = f" (first {representation.n_dims} dimensions)" if representation.n_dims else ""
    return DataSource(
        counts=counts,
        points=points,
        depths=depths,
        depth_correction=depth_correction,
        description=f"{representation.use_rep}{dimensions}, noise included",
        record=representation.to_record() | ({} if markers is None else {"has_markers": True}),
        markers=markers,
    )
