"""Rare states: a few cells of one arm that share strong markers, which its spread hardly counts."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import connected_components
from scipy.special import gammainc

from ..._arrays.sparse import get_csr_arrays
from ..._kernels.counts import find_excess_counts
from ..estimators.counts.cells import CellCounts
from .expression import Background, SummedCounts, sum_selected_counts
from .mixture import fit_mixture, sum_markers

# A count is an outlier above this multiple of its expectation plus a chance count.
_OUTLIER_FOLD_CHANGE = 4
_CHANCE_COUNT = 3.0
_FAMILY_ERROR_RATE = 0.05
_MIN_CELLS = 5
_MIN_MARKERS = 3
# A state in a tenth of the cells stays below this limit despite sampling error.
_MAX_FRACTION = 0.15
_MIN_MARKER_FOLD_CHANGE = 10
_MAX_CANDIDATE_GENES = 500


class RareState(NamedTuple):
    """The cells of an arm that express `markers` far above its other cells."""

    markers: np.ndarray
    """Gene indices, by falling excess."""
    posteriors: np.ndarray
    """Each cell's probability of being in the state."""


def _find_outliers(cells: CellCounts, total: SummedCounts, damage_genes: np.ndarray) -> np.ndarray:
    """Return the outlier indicators as cells × genes, for the genes with the most outliers."""
    counts, limits = cells.counts, _OUTLIER_FOLD_CHANGE * total.proportions
    limits[damage_genes] = np.inf
    is_outlier = np.empty(counts.nnz, bool)
    find_excess_counts(
        get_csr_arrays(counts), cells.size_factors, limits, _CHANCE_COUNT, is_outlier
    )
    entries = np.flatnonzero(is_outlier)
    _, columns, n_outliers = np.unique(
        counts.indices[entries], return_inverse=True, return_counts=True
    )
    min_outliers = _MIN_CELLS
    if len(n_outliers) > _MAX_CANDIDATE_GENES:
        min_outliers = max(np.sort(n_outliers)[-_MAX_CANDIDATE_GENES], min_outliers)
    is_candidate = n_outliers >= min_outliers
    is_used = is_candidate[columns]
    indicators = np.zeros((counts.shape[0], is_candidate.sum()), np.float32)
    rows = np.searchsorted(counts.indptr, entries[is_used], "right") - 1
    indicators[rows, np.cumsum(is_candidate)[columns[is_used]] - 1] = 1
    return indicators


def _find_seeds(indicators: np.ndarray) -> list[np.ndarray]:
    """Return a mask of cells for each set of genes whose outliers coincide beyond chance."""
    n_cells, n_genes = indicators.shape
    if n_genes < _MIN_MARKERS:
        return []
    overlaps = indicators.T @ indicators
    left, right = np.nonzero(np.triu(overlaps >= _MIN_CELLS - 1, 1))
    expected = overlaps[left, left] * overlaps[right, right].astype(float) / n_cells
    p_values = gammainc(overlaps[left, right], expected)  # The upper tail of a Poisson count.
    is_linked = p_values * n_genes * (n_genes - 1) / 2 < _FAMILY_ERROR_RATE
    if is_linked.sum() < _MIN_MARKERS - 1:
        return []
    links = csr_array((is_linked[is_linked], (left[is_linked], right[is_linked])), overlaps.shape)
    labels = connected_components(links, directed=False)[1]
    components = np.flatnonzero(np.bincount(labels) >= _MIN_MARKERS)
    return [indicators[:, labels == label].sum(axis=1) >= 2 for label in components]


def find_rare_states(
    cells: CellCounts, total: SummedCounts, background: Background
) -> list[RareState]:
    """Return the rare states of `cells`, by falling frequency. `total` has their sums."""
    states = []
    for is_seed in _find_seeds(_find_outliers(cells, total, background.damage_genes)):
        seed = sum_selected_counts(cells, is_seed)
        markers = background.select_markers(
            seed, total.subtract_sums(seed), _MIN_MARKER_FOLD_CHANGE, 1
        )
        if len(markers) < _MIN_MARKERS:
            continue
        counts = sum_markers(cells, markers, markers)[:, 0]
        posteriors = fit_mixture(counts, cells.size_factors, np.zeros(len(counts), int), is_seed)
        is_member = posteriors > 0.5
        # A gradient has no gap, so its high component extends far beyond the outliers.
        if is_member.sum() >= _MIN_CELLS and posteriors.mean() < _MAX_FRACTION:
            states.append(RareState(markers, posteriors))
    # One state can have two sets of markers that are not linked.
    distinct_states, is_covered = [], np.zeros(len(cells.cells), bool)
    for state in sorted(states, key=lambda state: -state.posteriors.sum()):
        is_member = state.posteriors > 0.5
        if is_covered[is_member].mean() < 0.5:
            distinct_states.append(state)
            is_covered |= is_member
    return distinct_states
