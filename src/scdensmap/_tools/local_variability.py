"""`tl.local_variability`."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial

from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_cpu_backend
from .._io.options import Options
from .._io.reporting import track_progress
from .._io.results.keys import check_writable, get_output_adata
from .._io.results.local_conditions import (
    check_tested_fraction,
    resolve_comparison_keys,
    store_comparisons,
)
from .._io.results.local_variability import check_local_variability_key, store_local_variability
from .._io.validation import check_cell_count
from .._io.variability.local_conditions import CONDITION_OPTIONS, resolve_local_condition_inputs
from .._io.variability.local_inputs import resolve_local_variability_inputs
from .._io.variability.notes import translate_confounding_error
from .._variability.pipeline import compare_local_spread
from ._variability_common import run_local_estimate


def local_variability(
    adata: AnnData,
    *,
    condition_key: NameOrAccessor | None = None,
    sample_key: NameOrAccessor | None = None,
    reference: object = None,
    covariates: NameOrAccessor | Sequence[NameOrAccessor] | None = None,
    batch_key: NameOrAccessor | None = None,
    neighbors_key: NameOrAccessor | None = None,
    counts_layer: NameOrAccessor | None = None,
    n_jobs: int | None = None,
    key_added: NameOrAccessor = "local_variability",
    copy: bool = False,
) -> AnnData | None:
    """Estimate the biological spread around each cell, or compare it between conditions.

    The value is `tl.variability`'s local radius: the standard deviation of a well-expressed gene's
    natural log among similar cells, without technical noise. As in that test, regions are compared
    on the genes that they share. Unlike the graph's radius, it does not increase with rarity or
    decrease with depth. The values of neighbors are not independent, so use `tl.variability` to
    test groups.

    With `condition_key`, conditions are instead compared in overlapping neighborhoods of the graph,
    with samples as replicates. This shows where variability changes, without clusters.

    Parameters
    ----------
    adata
        Cells with UMI counts, raw or log-normalized, and a neighbor graph.
    condition_key
        Compare this column's conditions. They must mix in the graph, as after integration.
    sample_key
        The column with donors or other replicates, which `condition_key` needs. They are paired if
        they occur in both conditions.
    reference
        The condition to compare with. It is required for more than two, and else is the first.
    covariates
        Columns that are constant within samples, to adjust the comparison for.
    batch_key
        Measure within each batch of this column. A graph that was corrected for batches needs it,
        unless conditions are compared. A constant column states that there are no batches.
    neighbors_key
        The `key_added` of `scanpy.pp.neighbors`.
    counts_layer
        The layer with the counts, ``"raw"`` or ``"X"``. By default, it is detected.
    n_jobs
        The number of threads, by default one for each core. It does not change the result.
    key_added
        The column of `obs` and the key in `uns`, or their prefix with `condition_key`.
    copy
        Return a copy with the results, and leave `adata` unchanged.

    Returns
    -------
    The copy if `copy` is true, otherwise None. ``obs["local_variability"]`` holds the spread, which
    is a length and not its log. It is NaN where too few cells nearby have counts.
    ``uns["local_variability"]`` holds the options.

    With `condition_key`, these are written instead. Among more than two conditions, each one that
    is tested has its own, with its name appended.

    ``obs["local_variability_ratio"]``
        The spread in the tested condition over that in the reference, around this cell. It is NaN
        where either hardly occurs.
    ``obs["local_variability_pval_adj"]``
        The p-value, adjusted for the false discovery rate over all cells. It is 1 for a cell beside
        a much stronger change, which could explain its own.
    ``uns["local_variability_ratio"]``
        The two conditions, and the options.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.local_variability(adata)
    >>> bool(0.3 < adata.obs["local_variability"].median() < 0.4)
    True
    """
    options = Options.from_call(local_variability, locals())
    check_cell_count(adata)
    check_writable(adata, copy=copy)
    if condition_key is not None:
        output = _compare_conditions(adata, options)
        return output if copy else None
    options.warn_unused(CONDITION_OPTIONS, "`condition_key` is not set")
    check_local_variability_key(adata, key_added)
    with open_cpu_backend(n_jobs) as cpu:
        inputs = resolve_local_variability_inputs(
            adata, cpu, batch_key=batch_key, neighbors_key=neighbors_key, counts_layer=counts_layer
        )
        spread = run_local_estimate(inputs, cpu)
    output = store_local_variability(adata, key_added, spread, inputs, copy=copy)
    return output if copy else None


def _compare_conditions(adata: AnnData, options: Options) -> AnnData:
    with open_cpu_backend(options["n_jobs"]) as cpu, translate_confounding_error():
        inputs = resolve_local_condition_inputs(adata, options, cpu)
        keys = resolve_comparison_keys(adata, options["key_added"], inputs.tested_conditions)
        tests = compare_local_spread(
            inputs.graph,
            inputs.design,
            inputs.estimator_input,
            cpu,
            partial(track_progress, "neighborhoods", unit="unit"),
        )
    check_tested_fraction(tests)
    output = get_output_adata(adata, copy=options["copy"])
    store_comparisons(output, keys, tests, inputs)
    return output
