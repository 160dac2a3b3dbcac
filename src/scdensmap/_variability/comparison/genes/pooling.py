"""Each gene's biological CV² in the arms of a family, pooled over their units."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from ...estimators.counts.moments import UnitMoments
from ...estimators.counts.regression import fit_own_level
from ...estimators.units import ArmExpression
from ..arms import MeasuredArm

# `scale` is about 1, unless almost all counts of the gene are in one cell or in extreme cells.
_MIN_SCALE = 1e-3


class PooledGenes(NamedTuple):
    """The genes of one arm. The arrays have an element for each of `expression.genes`."""

    expression: ArmExpression
    n_cells: int
    scales: np.ndarray
    squared_cvs: np.ndarray
    """Without counting noise and technical noise. Sampling error can make them negative."""
    unit_squared_cvs: np.ndarray
    """Units × genes. The mean of the rows, weighted by unit size, is `squared_cvs`."""
    sampling_variances: np.ndarray
    inverse_counts: np.ndarray
    """The increase in CV² per unit of φ, which is about 1 / mean count."""
    noise_factor: float
    """The arm's φ."""

    @property
    def is_measurable(self) -> np.ndarray:
        """Whether each gene has an estimate of its own."""
        return self.expression.is_detectable & (self.scales > _MIN_SCALE)


def has_gene_moments(arm: MeasuredArm) -> bool:
    """Return whether `arm` has enough units for a test, and all of them have gene moments."""
    return arm.get_missing_units_note() is None and all(
        measurement.gene_moments for measurement in arm.measurements
    )


def _pool_units(arm: MeasuredArm, tilt_depth: float) -> PooledGenes:
    moments = [unit.gene_moments[tilt_depth] for unit in arm.measurements if unit.gene_moments]
    expression, weights = moments[0].expression, arm.unit_sizes / arm.unit_sizes.sum()
    scale, excess, noise_scale, variance = np.stack([unit[1:] for unit in moments], axis=1)
    pooled = np.array([weights @ scale, weights @ excess, weights @ noise_scale])
    top_moments = pooled[:, None, expression.profile_indices]
    own_fit = fit_own_level(UnitMoments._make([*top_moments, top_moments[0]]), expression.profile)
    noise_factor = float(np.fmax(own_fit.noise_factors[0, 0], 0))
    excess = excess - noise_factor * noise_scale
    scales = np.maximum(pooled[0], _MIN_SCALE)
    squared_cvs = weights @ excess / scales
    return PooledGenes(
        expression=expression,
        n_cells=int(arm.unit_sizes.sum()),
        scales=scales,
        squared_cvs=squared_cvs,
        unit_squared_cvs=squared_cvs + (excess - squared_cvs * scale) / scales,
        sampling_variances=weights**2 @ variance / scales**2,
        inverse_counts=pooled[2] / scales,
        noise_factor=noise_factor,
    )


def pool_family_genes(arms: list[MeasuredArm]) -> list[PooledGenes]:
    """Return the genes of each of `arms`, at the largest tilt depth that all of them have."""
    tilt_depth = max(set.intersection(*map(_get_tilt_depths, arms)))
    return [_pool_units(arm, tilt_depth) for arm in arms]


def _get_tilt_depths(arm: MeasuredArm) -> set[float]:
    return set(arm.measurements[0].gene_moments or ())


def raise_rare_gene_tilts(
    arms: list[MeasuredArm], pooled_arms: list[PooledGenes]
) -> list[PooledGenes]:
    """Return `pooled_arms` with each gene at the largest tilt depth of the arms that detect it.

    The tilt of a shallow arm would not suppress the outliers of genes that only deep arms detect.
    """
    if len(arms) == 2:  # Only the genes that both arms detect are tested.
        return pooled_arms
    available_depths = [_get_tilt_depths(arm) for arm in arms]
    shared_depth = max(set.intersection(*available_depths))
    raised_arms = list(pooled_arms)
    for tilt_depth in sorted(
        depth for depth in set.union(*available_depths) if depth > shared_depth
    ):
        has_depth = np.array([tilt_depth in depths for depths in available_depths])
        expressions = [pooled_arms[index].expression for index in np.flatnonzero(~has_depth)]
        shallow_genes = np.concatenate([item.genes[item.is_detectable] for item in expressions])
        for index in np.flatnonzero(has_depth):
            pooled, deeper = raised_arms[index], _pool_units(arms[index], tilt_depth)
            is_shallow = np.isin(pooled.expression.genes, shallow_genes)
            arrays: dict[str, Any] = {
                name: np.where(is_shallow, value, getattr(deeper, name))
                for name, value in pooled._asdict().items()
                if isinstance(value, np.ndarray)
            }
            raised_arms[index] = pooled._replace(**arrays)
    return raised_arms


def scatter_columns(values: np.ndarray, value_genes: np.ndarray, genes: np.ndarray) -> np.ndarray:
    """Return `values` with a column for each of `genes`, which is 0 outside `value_genes`."""
    _, source, target = np.intersect1d(value_genes, genes, assume_unique=True, return_indices=True)
    output = np.zeros((*values.shape[:-1], len(genes)), values.dtype)
    output[..., target] = values[..., source]
    return output


def average_other_rows(rows: np.ndarray, is_included: np.ndarray | bool = True) -> np.ndarray:
    """Return for each row the mean of the other included rows, or NaN if there are none."""
    is_included = np.broadcast_to(is_included, rows.shape)
    included = np.where(is_included, rows, 0)
    n_other_rows = is_included.sum(axis=0) - is_included
    return (included.sum(axis=0) - included) / np.where(n_other_rows, n_other_rows, np.nan)
