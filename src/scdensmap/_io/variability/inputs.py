"""The validated inputs of `tl.variability`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
from anndata import AnnData
from pandas.api.types import is_list_like

from ..._variability.comparison.tables import ALL_GENES, ComparisonOptions
from ..._variability.design import Family, collect_units
from ..._variability.estimators.coordinates import SUBSAMPLE_SIZE
from ..._variability.estimators.inputs import EstimatorInput
from ..._variability.states.search import StateRequest
from ..counts.annotations import find_damage_genes, format_gene_labels, read_gene_symbols
from ..labels import convert_to_list
from ..messages import format_list, format_option
from ..reporting import log_notice, warn_unused_options
from ..validation import RandomState, check_integer, resolve_seed
from .batches import check_uncorrected, describe_corrected_graph
from .design import DesignColumns, build_validated_families, read_design
from .sources import DataSource, DepthCorrection, read_count_source, read_representation_source

_MAX_GENE_SETS = 10_000


@dataclass(frozen=True)
class VariabilityInputs:
    """The arguments of `compare_variability`, and the metadata to store with its result."""

    families: list[Family]
    estimator_input: EstimatorInput
    comparison_options: ComparisonOptions
    columns: DesignColumns
    source: DataSource
    mask_var: str | np.ndarray
    """The column's name, an empty string without a mask, or the mask of the counts' genes."""
    gene_symbols: str | None
    state_request: StateRequest | None
    """None for a trend and in a representation."""


def _read_gene_sets(
    gene_sets: Mapping[str, Iterable[str]] | None, gene_names: pd.Index, symbols: pd.Index
) -> dict[str, np.ndarray]:
    """Return the indices of each set's genes, by name or by symbol. Unknown genes are ignored."""
    if gene_sets is None:
        return {}
    is_valid = isinstance(gene_sets, Mapping) and all(map(is_list_like, gene_sets.values()))
    if not is_valid or not 0 < len(gene_sets) <= _MAX_GENE_SETS or ALL_GENES in gene_sets:
        raise ValueError(
            f"`gene_sets` must map from 1 to {_MAX_GENE_SETS:,} names, other than {ALL_GENES!r}, "
            "to lists of genes."
        )
    identifiers = gene_names.append(symbols)
    indices_by_set = {
        str(name): np.flatnonzero(identifiers.isin(list(members)).reshape(2, -1).any(axis=0))
        for name, members in gene_sets.items()
    }
    empty_sets = [name for name, indices in indices_by_set.items() if not len(indices)]
    if len(empty_sets) == len(indices_by_set):
        raise ValueError(
            "No gene of `gene_sets` occurs in the counts, whose first genes are "
            f"{list(symbols[:3])}. Use the same type of gene identifier, or pass the column of "
            "`var` that holds yours as `gene_symbols`."
        )
    if empty_sets:
        log_notice(f"No gene of these sets occurs in the counts: {format_list(empty_sets)}.")
    return indices_by_set


def resolve_variability_inputs(
    adata: AnnData,
    groupby: str | None,
    *,
    groups: object,
    reference: object,
    sample_key: str | None,
    batch_key: str | None,
    condition_key: str | None,
    covariates: str | Sequence[str] | None,
    trend_key: str | None,
    mask_obs: object,
    mask_var: object,
    use_rep: str | None,
    n_pcs: int | None,
    counts_layer: str | None,
    equalise_depth: bool,
    shared_genes: bool | None,
    genes: bool,
    gene_sets: Mapping[str, Iterable[str]] | None,
    gene_symbols: str | None,
    min_cells: int,
    random_state: RandomState,
) -> VariabilityInputs:
    """Validate the options of `tl.variability`, and read the design and data that they select."""
    if groupby is None and trend_key is None:
        raise ValueError(
            f"Pass the column of `obs` with the groups as {format_option('groupby')}. It can be "
            f"omitted only with {format_option('trend_key')}."
        )
    columns = DesignColumns(
        groupby, condition_key, sample_key, batch_key, trend_key, convert_to_list(covariates)
    )
    min_cells = check_integer("min_cells", min_cells, SUBSAMPLE_SIZE)
    design = read_design(
        adata, columns, groups=groups, reference=reference, mask_obs=mask_obs, min_cells=min_cells
    )
    families = build_validated_families(design, with_genes=bool(genes))
    if gene_sets is not None and use_rep is not None:
        raise ValueError(
            "Gene sets are measured in counts. Pass either `gene_sets` or "
            f"{format_option('use_rep')}."
        )
    if mask_var is not None and use_rep is not None:
        raise ValueError(
            f"{format_option('mask_var')} selects genes of the counts. Pass either that or "
            f"{format_option('use_rep')}."
        )

    if use_rep is None:
        warn_unused_options(
            {"n_pcs": n_pcs, "equalise_depth": equalise_depth},
            "spread is measured in the counts",
            equalise_depth=True,
        )
        source = read_count_source(adata, counts_layer, mask_var)
    else:
        warn_unused_options(
            {"shared_genes": shared_genes, "gene_symbols": None if genes else gene_symbols},
            f"spread is measured in {format_option('use_rep')}",
        )
        source = read_representation_source(
            adata,
            use_rep,
            n_pcs,
            counts_layer,
            equalise_depth=bool(equalise_depth),
            with_genes=bool(genes),
            gene_symbols=gene_symbols,
        )
    is_from_counts, markers = source.points is None, source.markers
    genes = bool(genes) and markers is None
    gene_names = symbols = pd.Index([], dtype=str)
    damage_genes, gene_mask = np.zeros(0, int), None
    if source.counts is not None and (is_from_counts or genes):
        gene_names, gene_mask = source.counts.genes.astype(str), source.counts.gene_mask
        symbols = read_gene_symbols(adata, source.counts, gene_symbols)
        damage_genes = find_damage_genes(adata, source.counts, gene_symbols)

    cells_by_group, other_cells = design.select_background()
    estimator_input = EstimatorInput(
        counts=source.counts,
        points=source.points,
        depths=source.depths,
        min_cells=min_cells,
        trend_values=design.trend_values,
        gene_sets=_read_gene_sets(gene_sets, gene_names, symbols),
        batch_codes=None if design.batches is None else design.batches.codes,
        seed=resolve_seed(random_state),
        cells_by_group=cells_by_group,
        other_cells=other_cells,
        damage_genes=damage_genes,
        use_shared_genes=shared_genes is None or bool(shared_genes),
        with_gene_moments=genes,
        marker_values=None if markers is None else markers.values,
    )
    comparison_options = ComparisonOptions(
        has_samples=sample_key is not None,
        has_conditions=condition_key is not None,
        is_trend=trend_key is not None,
        is_from_counts=is_from_counts,
        has_shared_genes=estimator_input.use_shared_genes,
        require_equal_depth=source.depth_correction is DepthCorrection.EQUAL_DEPTH_REQUIRED,
        gene_set_names=list(estimator_input.gene_sets),
        gene_names=format_gene_labels(symbols, gene_names) if genes else None,
        marker_names=None if markers is None else markers.labels,
    )
    stored_mask = "" if gene_mask is None else mask_var if isinstance(mask_var, str) else gene_mask
    state_request = None
    if is_from_counts and trend_key is None:
        gene_labels = format_gene_labels(symbols, gene_names)
        state_request = StateRequest.from_design(design, cells_by_group, gene_labels)
    return VariabilityInputs(
        families,
        estimator_input,
        comparison_options,
        columns,
        source,
        stored_mask,
        gene_symbols,
        state_request,
    )


def check_batches_named(adata: AnnData, inputs: VariabilityInputs) -> None:
    """Raise if the default graph is corrected for batches that the measured counts would mix."""
    columns, counts = inputs.columns, inputs.source.counts
    has_batches = columns.sample_key is not None or columns.batch_key is not None
    if has_batches or counts is None or not inputs.comparison_options.is_from_counts:
        return
    unit_codes = np.full(adata.n_obs, -1)
    for code, unit in enumerate(collect_units(inputs.families)):
        unit_codes[unit.cells] = code
    check_uncorrected(
        describe_corrected_graph(adata, "neighbors", counts, unit_codes),
        f"Pass their column as {format_option('sample_key')} if they are replicates, and otherwise "
        f"as {format_option('batch_key')}",
    )
