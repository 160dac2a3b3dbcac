"""Smoothing the cells' noisy variances over the graph, without blurring a real boundary."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from scipy.sparse import csr_array

from ..._arrays.sparse import get_csr_arrays
from ..._backend.cost import estimate_row_cost
from ..._backend.cpu import CpuBackend
from ..._kernels.diffusion import diffuse_values
from ..estimators.counts.confounders import MAD_TO_SD
from .levels import CellVariances

# In robust standard deviations within a patch. An outlier would otherwise be drawn as a spot.
_MAX_DEVIATION = 2.5
# The `self_weight` and `sharpness` of each step. The first is linear, because single cells are too
# noisy to show a boundary. A higher sharpness keeps noise as spots.
_DIFFUSION_STEPS = ((1 / 3, 0.0), *[(0.0, 6.0)] * 5)
# A variance, or its difference from the median, stands out from this many standard errors.
_MIN_Z_SCORE = 3


def _winsorize_values(values: np.ndarray) -> tuple[np.ndarray, float]:
    """Return `values` with bounded deviations and the same mean, and their standard deviation."""
    deviations = values - np.median(values)
    std = MAD_TO_SD * float(np.median(abs(deviations)))
    deviations = np.clip(deviations, -_MAX_DEVIATION * std, _MAX_DEVIATION * std)
    return values.mean() + deviations - deviations.mean(), std


def _shrink_variances(variances: np.ndarray, standard_errors: np.ndarray) -> np.ndarray:
    """Return `variances` shrunk toward their median, as far as their errors could explain them."""
    median = np.nanmedian(variances)
    squared_deviations, squared_errors = (variances - median) ** 2, standard_errors**2
    # Precision weights keep a few noisy cells from dominating the prior.
    weights = 1 / np.maximum(squared_errors, np.median(squared_errors))
    prior_variance = max(
        np.nansum(weights * (squared_deviations - squared_errors)) / weights.sum(), 0
    )
    normal_gains = prior_variance / (prior_variance + squared_errors)
    # A normal prior alone would erase a clear difference that only a few cells have.
    clear_gains = 1 - _MIN_Z_SCORE**2 * squared_errors / (squared_deviations + 1e-30)
    return median + np.maximum(normal_gains, clear_gains) * (variances - median)


def _compute_standard_errors(labels: np.ndarray, patches: Sequence[CellVariances]) -> np.ndarray:
    """Return the standard error of each cell's patch, or a typical one if it was not measured."""
    stds = np.array([patch.values.std() for patch in patches])
    # The standard deviation of a few skewed values is usually too low.
    errors = np.maximum(stds, np.median(stds)) / np.sqrt([patch.df for patch in patches]) + 1e-9
    errors_by_label = np.full(labels.max() + 1, np.median(errors))
    errors_by_label[[labels[patch.cells[0]] for patch in patches]] = errors
    return errors_by_label[labels]


def compute_smoothed_spread(
    graph: csr_array, labels: np.ndarray, patches: Sequence[CellVariances], cpu: CpuBackend
) -> np.ndarray:
    """Return each cell's spread, or NaN if no nearby cell was measured.

    A cell that was not measured starts with the mean of its patch in `labels`.
    """
    if not patches:
        return np.full(len(labels), np.nan)
    bounded_values, stds = zip(*(_winsorize_values(patch.values) for patch in patches), strict=True)
    patch_table = np.full((labels.max() + 1, 2), np.nan, np.float32)
    for patch, std in zip(patches, stds, strict=True):
        patch_table[labels[patch.cells[0]]] = patch.values.mean(), std**2 + 1e-12
    table = patch_table[labels]
    table[np.concatenate([patch.cells for patch in patches]), 0] = np.concatenate(bounded_values)

    arrays = get_csr_arrays(graph)
    patch_sizes = np.maximum(np.bincount(labels), 1)
    for self_weight, sharpness in _DIFFUSION_STEPS:
        # Diffusion favors cells with many edges, which are the least deviant. So it must not change
        # the mean of a patch.
        shifts = patch_table[:, 0] - np.bincount(labels, table[:, 0]) / patch_sizes
        table[:, 0] += np.nan_to_num(shifts)[labels]
        table, previous = np.empty_like(table), table
        arguments = arrays, previous, self_weight, sharpness, table
        cpu.run_kernel(diffuse_values, len(table), *arguments, cost=4 * estimate_row_cost(arrays))
    standard_errors = _compute_standard_errors(labels, patches)
    variances = _shrink_variances(table[:, 0].astype(float), standard_errors)
    # Ratios between variances that do not stand out from 0 would be noise.
    return np.sqrt(np.maximum(variances, _MIN_Z_SCORE * np.median(standard_errors)))
