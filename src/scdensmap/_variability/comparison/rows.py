"""One row of the ratio table, for either a comparison of arms or a trend."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from ..estimators.units import LOCAL_RADIUS_INDEX, MEASURES, REPORTED_DEPTH, ArmLevels
from ..status import Confounder, NoSpreadAboveNoise, Note, TooFewGenes
from .arms import MeasuredArm
from .contrasts import ContrastTest
from .levels import PartnerStatus

NO_LIMITING_FACTOR = "none"
CONFOUNDER_COLUMNS = {
    Confounder.MISLABELED_CELLS: "mislabeled_fraction",
    Confounder.DAMAGED_CELLS: "damage_fraction",
    Confounder.AMBIENT_RNA: "ambient_fraction",
}


class SampleRatio(NamedTuple):
    """The length of one sample, divided by the length of the reference."""

    role: str
    """Either "tested" or "reference"."""
    sample: str
    ratio: float


@dataclass
class RatioRow:
    """The columns and notes of a row, and the additional data for its plot."""

    columns: dict[str, Any]
    notes: list[Note]
    sample_ratios: list[SampleRatio] = field(default_factory=list)
    radius_quantiles: np.ndarray | None = None
    """Log radius quantiles of the tested (row 0) and reference arm, minus the reference's mean."""
    curve: np.ndarray | None = None
    """A row per grid point: the trend value, the fitted length and the interval bounds."""


class ArmSummary(NamedTuple):
    """The descriptive statistics of one arm in one pair. The confounders' levels follow them."""

    n_cells: np.ndarray
    n_measured_cells: np.ndarray
    log_depth: np.ndarray
    log_length: np.ndarray
    noise_fraction: np.ndarray
    n_effective_genes: np.ndarray
    mean_proportion: np.ndarray


def summarize_arm(
    arm: MeasuredArm, levels: ArmLevels | None, shape: tuple[int, ...], measure_index: int
) -> np.ndarray:
    """Return the fields of an `ArmSummary` that ignores covariates, followed by the confounders.

    Each has `shape`, which is that of the gene sets, if any, and the partners of `levels`.
    """
    summaries = np.full((len(ArmSummary._fields) + len(CONFOUNDER_COLUMNS), *shape), np.nan)
    summary = ArmSummary._make(summaries[: len(ArmSummary._fields)])
    summary.n_cells[:], summary.n_measured_cells[:] = arm.n_cells, arm.unit_sizes.sum()
    summary.log_depth[:] = np.log(arm.median_depth)
    if levels is None:
        return summaries
    squares = np.maximum(levels.squared_lengths[..., 0, measure_index, :, :].mean(axis=-2), 0)
    with np.errstate(divide="ignore"):
        summary.log_length[:] = np.log(squares) / 2
    if (diagnostics := levels.diagnostics) is not None:
        noise_variances = diagnostics.noise_variances.mean(axis=-2)
        summary.noise_fraction[:] = noise_variances / (noise_variances + squares)
        summary.n_effective_genes[:] = diagnostics.n_effective_genes
        summary.mean_proportion[:] = diagnostics.mean_proportions
        summaries[len(summary) :] = np.moveaxis(diagnostics.confounder_levels, -2, 0)
    return summaries


def build_summary_columns(summaries: np.ndarray, n_arms: int, n_samples: int) -> dict[str, Any]:
    """Return the columns for `n_arms` arms, from `summarize_arm` in some pairs (the last axis)."""
    is_known = ~np.isnan(summaries)
    with np.errstate(invalid="ignore"):
        column_means = summaries.sum(axis=-1, where=is_known) / is_known.sum(axis=-1)
    means = ArmSummary._make(column_means[: len(ArmSummary._fields)])
    confounder_levels = column_means[len(ArmSummary._fields) :]
    return {
        "spread": np.exp(means.log_length),
        "noise_share": means.noise_fraction,
        "n_cells": np.rint(means.n_cells * n_arms).astype(np.int64),
        "n_used": np.rint(means.n_measured_cells * n_arms).astype(np.int64),
        "n_samples": np.full(means.n_cells.shape, n_samples, np.int64)[()],
        "depth": np.exp(means.log_depth),
        "mean": REPORTED_DEPTH * means.mean_proportion,
        "n_effective_genes": means.n_effective_genes,
        **dict(zip(CONFOUNDER_COLUMNS.values(), confounder_levels, strict=True)),
    }


def build_exclusion_note(
    arm: MeasuredArm, status: PartnerStatus, measure_index: int
) -> Note | None:
    """Return why a measured arm can be compared with none of these partners, or None if it can."""
    if not status.has_genes.any():
        return TooFewGenes(arm.design_arm.name, is_local_radius=measure_index == LOCAL_RADIUS_INDEX)
    return None if status.has_spread.any() else NoSpreadAboveNoise(arm.design_arm.name)


def build_key_columns(arm: MeasuredArm, reference: str, measure_index: int) -> dict[str, str]:
    """Return the columns that identify a comparison."""
    return {
        "group": arm.design_arm.group,
        "condition": arm.design_arm.condition,
        "reference": reference,
        "measure": MEASURES[measure_index],
    }


def build_test_columns(arm: MeasuredArm, test: ContrastTest) -> dict[str, Any]:
    """Return the columns that hold `test`."""
    return {
        "ratio": test.ratio,
        "ci_low": test.ci_low,
        "ci_high": test.ci_high,
        "pval": test.p_value,
        "pval_adj": np.nan,
        "limiting_factor": test.limiting_factor.value
        if test.limiting_factor
        else NO_LIMITING_FACTOR,
        "unit": "samples" if arm.has_samples else "cells",
    }
