"""Fitting the parameters of a transformation, so that it reproduces the reference's PCs."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import numpy as np

from .._backend.cpu import limit_blas_threads
from .._lazy import import_lazily
from .transforms import (
    CellCounts,
    GeneScaling,
    Normalization,
    PcaTransform,
    compute_gene_moments,
)

minimize_scalar = import_lazily("scipy.optimize:minimize_scalar")

# The `max_value` in Scanpy's tutorials, and Seurat's default.
_CONVENTIONAL_MAX_VALUE = 10.0
_MAX_VALUE_BOUNDS = (1.0, 1e3)
_MAX_SEARCH_CELLS = 150
_SEARCH_ROUNDS = 2
_LOG_PARAMETER_TOLERANCE = 1e-3
_MAX_UNEXPLAINED_VARIANCE = 0.01
# With a smaller error than this, nothing else is tried.
_NEGLIGIBLE_UNEXPLAINED_VARIANCE = 1e-5


class TransformFit(NamedTuple):
    """A transform, and its error in reproducing the reference's stored PCs."""

    transform: PcaTransform
    unexplained_variance: float
    """The fraction of the variance of the stored PCs that the transform does not reproduce."""

    @property
    def is_accurate(self) -> bool:
        """Whether the error is small enough to apply `transform` to the query."""
        return self.unexplained_variance < _MAX_UNEXPLAINED_VARIANCE

    @property
    def is_exact(self) -> bool:
        """Whether the error is so small that no other transform needs to be tried."""
        return self.unexplained_variance < _NEGLIGIBLE_UNEXPLAINED_VARIANCE


class PcaSubsample(NamedTuple):
    """The counts and the stored PCs of the same reference cells, and the PCA's loadings."""

    counts: CellCounts
    pcs: np.ndarray
    loadings: np.ndarray

    def select_search_cells(self) -> PcaSubsample:
        """Return the smaller subsample on which parameters are optimized."""
        counts = self.counts.select_first_cells(_MAX_SEARCH_CELLS)
        return PcaSubsample(counts, self.pcs[:_MAX_SEARCH_CELLS], self.loadings)

    def fit_gain_and_offset(
        self, normalization: Normalization, scaling: GeneScaling
    ) -> TransformFit:
        """Fit by least squares a gain, which absorbs the log's base, and the centering offset."""
        transform = PcaTransform(normalization, scaling, self.loadings)
        predicted_pcs = transform.compute_pcs(self.counts).astype(np.float64)
        predicted_mean = predicted_pcs.mean(axis=0)
        stored_mean = self.pcs.mean(axis=0)
        predicted = predicted_pcs - predicted_mean
        expected = self.pcs - stored_mean
        gain = np.vdot(predicted, expected) / max(np.vdot(predicted, predicted), 1e-300)
        squared_error = ((gain * predicted - expected) ** 2).sum()
        fitted_transform = replace(
            transform,
            loadings=np.float32(gain) * self.loadings,
            offset=stored_mean - gain * predicted_mean,
        )
        return TransformFit(fitted_transform, squared_error / max((expected**2).sum(), 1e-300))

    def compute_error(self, normalization: Normalization, scaling: GeneScaling) -> float:
        """Return the unexplained variance of `fit_gain_and_offset`."""
        return self.fit_gain_and_offset(normalization, scaling).unexplained_variance


def _minimize_on_log_scale(
    function: Callable[[float], float], bounds: tuple[float, float]
) -> float:
    result = minimize_scalar(
        lambda log_value: function(np.exp(log_value)),
        bounds=np.log(bounds),
        options={"xatol": _LOG_PARAMETER_TOLERANCE},
    )
    return float(np.exp(result.x))


def _fit_parameter(
    subsample: PcaSubsample,
    normalization: Normalization,
    scaling: GeneScaling | Callable[[Normalization], GeneScaling],
) -> Normalization:
    def compute_error(parameter: float) -> float:
        candidate = replace(normalization, parameter=parameter)
        return subsample.compute_error(
            candidate, scaling(candidate) if callable(scaling) else scaling
        )

    parameter = _minimize_on_log_scale(compute_error, normalization.parameter_bounds)
    return replace(normalization, parameter=parameter)


def _fit_max_value(
    subsample: PcaSubsample, normalization: Normalization, scaling: GeneScaling
) -> GeneScaling:
    max_value = _minimize_on_log_scale(
        lambda value: subsample.compute_error(normalization, scaling._replace(max_value=value)),
        _MAX_VALUE_BOUNDS,
    )
    return scaling._replace(max_value=max_value)


def list_candidate_scalings(mean: np.ndarray, sd: np.ndarray) -> list[GeneScaling]:
    """Return the scalings by `sd`, with and without centering and clipping."""
    return [
        GeneScaling(center, sd, max_value)
        for max_value in (np.inf, _CONVENTIONAL_MAX_VALUE)
        for center in (mean, np.zeros_like(mean))
    ]


def fit_transform(
    subsample: PcaSubsample, normalization: Normalization, scalings: Sequence[GeneScaling]
) -> TransformFit:
    """Alternate between choosing among `scalings` and optimizing the normalization's parameter."""
    search_cells = subsample.select_search_cells()
    with limit_blas_threads():
        # The given scalings come first, because `max_value` can compensate for a wrong parameter.
        for optimizes_max_value in [False] * _SEARCH_ROUNDS + [True] * _SEARCH_ROUNDS:
            scaling = min(scalings, key=partial(search_cells.compute_error, normalization))
            if optimizes_max_value:
                scaling = _fit_max_value(search_cells, normalization, scaling)
            normalization = _fit_parameter(search_cells, normalization, scaling)
            if search_cells.fit_gain_and_offset(normalization, scaling).is_exact:
                break
        return subsample.fit_gain_and_offset(normalization, scaling)


def fit_unrecorded_scaling(
    subsample: PcaSubsample, normalization: Normalization, all_counts: Iterable[CellCounts]
) -> TransformFit:
    """Fit a transform whose scaling has the means and SDs of `all_counts`, the whole reference."""

    def estimate_scaling(candidate: Normalization, chunks: Iterable[CellCounts]) -> GeneScaling:
        mean, mean_square = compute_gene_moments(map(candidate.normalize_counts, chunks))
        sd = np.sqrt(np.maximum(mean_square - mean**2, 0))
        return GeneScaling(mean, sd, _CONVENTIONAL_MAX_VALUE)

    with limit_blas_threads():
        normalization = _fit_parameter(
            subsample.select_search_cells(),
            normalization,
            lambda candidate: estimate_scaling(candidate, [subsample.counts]),
        )
    mean, sd, _ = estimate_scaling(normalization, all_counts)
    return fit_transform(subsample, normalization, list_candidate_scalings(mean, sd))
