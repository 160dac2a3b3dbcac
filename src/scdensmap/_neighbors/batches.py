"""Detection of batch-balanced graphs, and removal of batch shifts from a representation."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from .._arrays.sparse import compute_group_means, get_csr_arrays
from .._backend.cpu import CpuBackend
from .coarsening import coarsen_graph

_BACKFITTING_ITERATIONS = 10
_MAX_REGIONS_PER_COMPONENT = 128
# Less than 1, because subsetting and duplicate cells remove entries from some neighborhoods.
_MIN_BALANCED_FRACTION = 0.75


def is_batch_balanced(rows: np.ndarray, labels: np.ndarray) -> bool:
    """Return whether most neighborhoods contain the same number of cells of every label.

    Both arrays have one element per neighbor: the index of its neighborhood, and its label.
    """
    n_labels = labels.max() + 1
    if not 1 < n_labels <= np.bincount(rows).max():
        return False
    counts = np.bincount(rows * n_labels + labels, minlength=(rows.max() + 1) * n_labels)
    is_balanced = np.ptp(counts.reshape(-1, n_labels), axis=1) == 0
    return bool(is_balanced.mean() > _MIN_BALANCED_FRACTION)


def _subtract_region_means(points: np.ndarray, regions: np.ndarray) -> np.ndarray:
    return points - compute_group_means(points, regions)[regions]


def _estimate_regional_shifts(
    residuals: np.ndarray, strata: np.ndarray, n_regions: int
) -> np.ndarray:
    """Return the mean residual of each stratum, which is one batch within one region.

    Each mean is shrunk toward 0 by the fraction of its variance that sampling noise explains.
    """
    n_cells = len(residuals)
    shifts = compute_group_means(residuals, strata)
    stratum_sizes = np.bincount(strata)[:, None]
    within_sum_of_squares = ((residuals - shifts[strata]) ** 2).sum(axis=0)
    noise_variance = within_sum_of_squares / max(n_cells - len(shifts), 1)
    between_sum_of_squares = (stratum_sizes * shifts**2).sum(axis=0)
    null_sum_of_squares = noise_variance * (len(shifts) - n_regions)
    shift_variance = np.maximum(between_sum_of_squares - null_sum_of_squares, 0) / n_cells
    total_variance = np.maximum(shift_variance + noise_variance / stratum_sizes, 1e-300)
    return shifts * shift_variance / total_variance


def remove_batch_shifts(
    points: np.ndarray, batches: np.ndarray, weights: csr_array, cpu: CpuBackend
) -> np.ndarray:
    """Return `points` minus each batch's global shift and its shift in each region of the graph.

    The regions are the coarsest aggregates of `weights`, which must connect the batches. Batches
    are compared only within regions, so a different cell type composition is not taken for a shift.
    """
    hierarchy = coarsen_graph(get_csr_arrays(weights), cpu, _MAX_REGIONS_PER_COMPONENT)
    regions = hierarchy.map_cells_to_nodes()
    _, batch_codes = np.unique(batches, return_inverse=True)
    corrected = points.astype(np.float64)
    for _ in range(_BACKFITTING_ITERATIONS):
        residuals = _subtract_region_means(corrected, regions)
        corrected -= compute_group_means(residuals, batch_codes)[batch_codes]

    _, strata = np.unique(regions * (batch_codes.max() + 1) + batch_codes, return_inverse=True)
    residuals = _subtract_region_means(corrected, regions)
    n_regions = len(hierarchy.components)
    return corrected - _estimate_regional_shifts(residuals, strata, n_regions)[strata]
