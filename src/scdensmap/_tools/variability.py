"""`tl.variability`."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import pandas as pd
from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_cpu_backend
from .._io.results.keys import check_result_key, check_writable
from .._io.results.variability import store_variability
from .._io.validation import RandomState, check_cell_count
from .._io.variability.inputs import check_batches_named, resolve_variability_inputs
from .._io.variability.notes import translate_confounding_error
from ._variability_common import run_comparison


def variability(
    adata: AnnData,
    groupby: NameOrAccessor | None = None,
    *,
    groups: object = None,
    reference: object = "rest",
    sample_key: NameOrAccessor | None = None,
    batch_key: NameOrAccessor | None = None,
    condition_key: NameOrAccessor | None = None,
    covariates: NameOrAccessor | Sequence[NameOrAccessor] | None = None,
    trend_key: NameOrAccessor | None = None,
    mask_obs: NameOrAccessor | np.ndarray | pd.Series | None = None,
    mask_var: NameOrAccessor | np.ndarray | pd.Series | None = None,
    use_rep: NameOrAccessor | None = None,
    n_pcs: int | None = None,
    counts_layer: NameOrAccessor | None = None,
    equalise_depth: bool = True,
    shared_genes: bool | None = None,
    genes: bool = False,
    gene_sets: Mapping[str, Iterable[str]] | None = None,
    gene_symbols: NameOrAccessor | None = None,
    min_cells: int = 20,
    random_state: RandomState = 0,
    n_jobs: int | None = None,
    key_added: NameOrAccessor = "variability",
    copy: bool = False,
) -> AnnData | None:
    """Test whether groups, or conditions within groups, differ in how variable their cells are.

    With UMI counts, this compares biological spread: how much a well-expressed gene varies between
    cells after technical noise is removed. The *dispersion* is all of that spread. The *local
    radius* is the part that remains between neighboring cells, without gradients and sub-states.
    The interval and the p-value also cover the estimates in which mislabeled cells, damaged cells
    and ambient RNA are balanced between the compared groups.
    The result also gives the fraction of cells that respond to a condition, and rare cell states.
    Read the result with `get.variability_df` and `pl.variability`.

    Parameters
    ----------
    adata
        Cells with UMI counts, raw or log-normalized, or with a representation. An embedding is not
        needed. Counts in a Dask array are measured as Dask tasks, on the current scheduler.
    groupby
        The column of `obs` with the groups. Cells without a label are excluded. With
        `trend_key`, it can be omitted to use all cells, or be a key of `obsm` with a column of
        weights for each lineage, such as fate probabilities. A cell is on each lineage for which
        it has at least half the weight of the best cells up to its pseudotime.
    groups
        Report these groups only. The rest still consists of all other groups.
    reference
        The group to compare with, ``"rest"`` for the geometric mean of the ratios to each other
        group, or ``"all_pairs"``. With `condition_key` it names a condition. If there are two
        conditions and none is named, the first is the reference. Up to 100,000 groups can be
        compared with one group, and other designs take up to 2,000.
    sample_key
        The column with donors or other replicates, which are paired if they occur in both the
        tested and the reference group. Without it, the tests do not generalize to other donors.
    batch_key
        The column with libraries, or with conditions that are not compared. Cells are measured
        within its levels, so differences between them do not count as spread. The replicates are
        still those of `sample_key`. Cells without a batch are excluded. If the neighbor graph was
        corrected for batches, counts need this or `sample_key`. A constant column states that there
        are no batches.
    condition_key
        Compare this column's conditions within each group.
    covariates
        Columns that are constant within samples, such as batch, sex or age, to adjust for. A
        numeric column enters as a linear term, so make numbered batches categorical.
    trend_key
        A numeric column to regress on within each group, instead of a comparison. It can describe
        samples, such as age or dose, or single cells, such as pseudotime. ``pval_overall`` then
        tests for any change, the ``peak_`` columns describe the maximum, and ``range_ratio`` is the
        factor by which a straight line rises over the observed range. It can also be a key of
        `obsm` with a pseudotime for each lineage, which is NaN for the cells that are not on it.
    mask_obs
        Use only the cells where this column, or this array, is true. A Series is matched by name.
    mask_var
        Use only the genes where this column of `var`, or this array, is true, as if the counts had
        no others. The genes of `raw` are matched by name. It cannot be combined with `use_rep`.
    use_rep
        Measure in this key of `obsm`, or in ``"X"``, and not in counts. The result is then the
        Euclidean spread in that space, noise included. It is required if there are no counts.
    n_pcs
        The number of leading dimensions of `use_rep` to use, by default all, whatever the neighbor
        graph used. It has no effect on counts.
    counts_layer
        The layer with the counts, ``"raw"`` or ``"X"``. By default, these are the UMI counts
        with the most genes, and among those the least processed.
    equalise_depth
        With `use_rep`, report no ratio if the tested and reference groups differ in sequencing
        depth, because depth changes the noise. It has no effect on counts, whose noise is removed.
    shared_genes
        By default, each pair of groups or conditions is measured on the genes that both express
        well, so that inducing a variable gene does not count as an increase in spread. A trend uses
        the genes that its two ends share. If false, each is measured on its own top genes.
    genes
        Also compare each gene's spread, for `get.variability_genes_df`. This uses the counts. If
        there are none and `use_rep` is ``"X"`` or a layer, as in cytometry, it compares each
        marker's spread, noise included.
    gene_sets
        Also make each comparison within these sets, given as ``{name: genes}``. A set is measured
        on those of its genes that are among the 1,000 most expressed in both compared groups.
    gene_symbols
        The column of `var` with the names to show in the gene table and its plot. `gene_sets` can
        then hold these symbols, `var_names` or both. A gene without a symbol keeps its name, and
        one that shares its symbol is shown as ``"symbol (name)"``.
    min_cells
        The minimum number of cells, at least 20, that a group needs in a sample to be measured.
    random_state
        The seed for subsampling larger groups to 5,000 cells, and for the subsamples in `use_rep`.
    n_jobs
        The number of threads, by default one for each core. It does not change the result.
    key_added
        The key in `uns`.
    copy
        Return a copy with the results, and leave `adata` unchanged.

    Returns
    -------
    The copy if `copy` is true, otherwise None. Only ``uns["variability"]`` is written.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.variability(adata, "bulk_labels")
    >>> table = dm.get.variability_df(adata, measure="dispersion")
    >>> table.loc[table["ratio"].idxmax(), "group"]
    'CD19+ B'
    """
    check_cell_count(adata)
    check_writable(adata, copy=copy)
    check_result_key(adata, key_added, "variability")
    inputs = resolve_variability_inputs(
        adata,
        groupby,
        groups=groups,
        reference=reference,
        sample_key=sample_key,
        batch_key=batch_key,
        condition_key=condition_key,
        covariates=covariates,
        trend_key=trend_key,
        mask_obs=mask_obs,
        mask_var=mask_var,
        use_rep=use_rep,
        n_pcs=n_pcs,
        counts_layer=counts_layer,
        equalise_depth=equalise_depth,
        shared_genes=shared_genes,
        genes=genes,
        gene_sets=gene_sets,
        gene_symbols=gene_symbols,
        min_cells=min_cells,
        random_state=random_state,
    )
    check_batches_named(adata, inputs)
    with open_cpu_backend(n_jobs) as cpu, translate_confounding_error():
        result = run_comparison(inputs, cpu)
    output = store_variability(adata, key_added, inputs, result, copy=copy)
    return output if copy else None
