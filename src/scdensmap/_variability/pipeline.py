"""The computations of `tl.variability` and `tl.local_variability`."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import replace

import numpy as np
from scipy.sparse import csr_array

from .._backend.cpu import CpuBackend, limit_blas_threads
from .comparison.inference import adjust_p_values
from .comparison.merging import finish_tables
from .comparison.tables import ComparisonOptions, ResultTables, build_result_tables
from .design import Design, Family, collect_partners, collect_units
from .estimators.counts.genes import add_gene_moments
from .estimators.counts.measurement import measure_arms_in_counts
from .estimators.counts.pools import measure_tissue
from .estimators.inputs import EstimatorInput
from .estimators.representation import measure_arms_in_representation
from .local.conditions import build_neighborhood_design, split_into_pairs
from .local.smoothing import compute_smoothed_spread
from .local.spread import build_patches, measure_patches
from .local.testing import CellTests, compute_cell_tests
from .screen import compare_screen, is_screen
from .states.collector import CellCollector
from .states.columns import add_state_columns
from .states.search import StateRequest, measure_contaminants, search_states

type ProgressTracker = Callable[[int], AbstractContextManager[Callable[[int], object]]]
"""Takes the total number of units. The context yields a callback that counts finished units."""


def _compare_families(
    families: list[Family],
    inputs: EstimatorInput,
    options: ComparisonOptions,
    state_request: StateRequest | None,
    cpu: CpuBackend,
    advance_progress: Callable[[int], object],
) -> ResultTables:
    if state_request is not None and is_screen(families, options):
        return compare_screen(families, inputs, options, state_request, cpu, advance_progress)
    partners = collect_partners(families)
    collector = CellCollector(list(partners), inputs) if state_request else None
    if inputs.points is None:
        tissue = measure_tissue(inputs, cpu)
        results = measure_arms_in_counts(partners, tissue, inputs, cpu, advance_progress, collector)
    else:
        results = measure_arms_in_representation(
            partners, inputs.points, inputs, cpu, advance_progress
        )
    if inputs.with_gene_moments:
        results = add_gene_moments(results, families, replace(inputs, points=None), cpu)
    tables = build_result_tables(families, results, options)
    if state_request is None or collector is None:
        return tables
    contaminants = measure_contaminants(list(partners), collector, state_request, inputs, cpu)
    states = search_states(families, collector, contaminants, state_request, inputs, cpu)
    return add_state_columns(tables, families, results, state_request, states)


def compare_variability(
    families: list[Family],
    estimator_input: EstimatorInput,
    options: ComparisonOptions,
    cpu: CpuBackend,
    track_progress: ProgressTracker,
    state_request: StateRequest | None = None,
) -> ResultTables:
    """Measure every unit once, and test the comparisons of all `families`.

    With `state_request`, the result also reports responders and rare states.
    Raises `ConfoundingError` if a covariate is confounded and no comparison has a ratio.
    """
    with track_progress(len(collect_units(families))) as advance, limit_blas_threads():
        tables = _compare_families(families, estimator_input, options, state_request, cpu, advance)
        return finish_tables(tables, options)


def estimate_local_spread(
    graph: csr_array,
    batch_codes: np.ndarray,
    estimator_input: EstimatorInput,
    cpu: CpuBackend,
    track_progress: ProgressTracker,
) -> np.ndarray:
    """Return the biological spread around each cell, or NaN where no nearby patch was measured."""
    labels, patches = build_patches(graph, batch_codes, cpu)
    inputs = replace(estimator_input, batch_codes=batch_codes)
    with track_progress(len(patches)) as advance_progress, limit_blas_threads():
        variances = measure_patches(patches, inputs, cpu, advance_progress)
    spread = compute_smoothed_spread(graph, labels, variances, cpu)
    return np.where(batch_codes < 0, np.nan, spread)


def compare_local_spread(
    graph: csr_array,
    design: Design,
    estimator_input: EstimatorInput,
    cpu: CpuBackend,
    track_progress: ProgressTracker,
) -> list[CellTests]:
    """Return the tests of each condition other than the reference, with adjusted p-values.

    Raises `ConfoundingError` if a covariate is confounded in all neighborhoods of a comparison.
    """
    tests = []
    for pair in split_into_pairs(design):
        weights, families, inputs = build_neighborhood_design(graph, pair, estimator_input, cpu)
        with track_progress(len(collect_units(families))) as advance, limit_blas_threads():
            partners, tissue = collect_partners(families), measure_tissue(inputs, cpu)
            results = measure_arms_in_counts(partners, tissue, inputs, cpu, advance)
        tests.append(compute_cell_tests(weights, families, results))
    adjusted = adjust_p_values(np.concatenate([test.p_values for test in tests]))
    return [
        CellTests(test.ratios, p_values)
        for test, p_values in zip(tests, np.split(adjusted, len(tests)), strict=True)
    ]
