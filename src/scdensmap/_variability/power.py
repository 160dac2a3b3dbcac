"""The power of the test with samples, predicted from the variances in a pilot study."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from scipy.linalg import orth

from .._lazy import import_lazily
from .comparison.inference import ClusterRobustRegression, build_linear_contrast

stats = import_lazily("scipy.stats")


class PilotArm(NamedTuple):
    """The samples of the tested or the reference arm. All variances are those of a log spread."""

    samples: np.ndarray
    log_spreads: np.ndarray
    sampling_variances: np.ndarray
    covariates: np.ndarray
    """Samples × numeric columns."""
    cell_variance: float
    """A sample's sampling variance times its number of cells."""


class PilotVariances(NamedTuple):
    """The variance of a log ratio, for one sample in each arm."""

    is_paired: bool
    between: np.ndarray
    """The part that more cells do not reduce: a median-unbiased estimate, and its 95% bounds."""
    per_cell: np.ndarray
    """The part that is divided by the number of cells in a sample, for each of `between`."""
    n_covariates: int


def find_pairs(tested: PilotArm, reference: PilotArm) -> tuple[np.ndarray, np.ndarray]:
    """Return the indices in each arm of the samples that are in both."""
    return np.intersect1d(tested.samples, reference.samples, return_indices=True)[1:]


def is_mostly_paired(tested: PilotArm, reference: PilotArm) -> bool:
    """Return whether most samples of the smaller arm are also in the other arm."""
    n_pairs = len(find_pairs(tested, reference)[0])
    return 2 * n_pairs > min(len(tested.samples), len(reference.samples))


def _build_design_matrix(predictors: np.ndarray, covariates: np.ndarray) -> np.ndarray:
    """Return `predictors`, followed by a basis of the centered `covariates`."""
    centered = covariates - covariates.mean(axis=0)
    norms = np.linalg.norm(centered, axis=0)
    is_variable = np.ptp(covariates, axis=0) > 0
    return np.hstack([predictors, orth(centered[:, is_variable] / norms[is_variable], 1e-9)])


def _stack_arms(tested: PilotArm, reference: PilotArm) -> tuple[np.ndarray, np.ndarray]:
    """Return the log spreads of both arms, and a design matrix that starts with the two arms."""
    indicators = np.repeat(np.eye(2), [len(tested.samples), len(reference.samples)], axis=0)
    covariates = np.vstack([tested.covariates, reference.covariates])
    values = np.concatenate([tested.log_spreads, reference.log_spreads])
    return values, _build_design_matrix(indicators, covariates)


def estimate_variances(tested: PilotArm, reference: PilotArm, *, is_paired: bool) -> PilotVariances:
    """Split the variance of the pilot's samples into the parts between and within them."""
    tested_indices, reference_indices = find_pairs(tested, reference)
    if is_paired:
        values = tested.log_spreads[tested_indices] - reference.log_spreads[reference_indices]
        covariates = tested.covariates[tested_indices] - reference.covariates[reference_indices]
        design_matrix = _build_design_matrix(np.ones((len(values), 1)), covariates)
        sampling_variances = (
            tested.sampling_variances[tested_indices]
            + reference.sampling_variances[reference_indices]
        )
    else:
        values, design_matrix = _stack_arms(tested, reference)
        sampling_variances = np.append(tested.sampling_variances, reference.sampling_variances)
    n_series = 1 if is_paired else 2  # The differences, or the values of each arm.
    in_series = design_matrix[:, :n_series].T
    basis = orth(design_matrix)
    residuals = values - basis @ (basis.T @ values)
    residual_dfs = np.maximum(1 - (basis**2).sum(axis=1), 0).round(12)
    with np.errstate(divide="ignore", invalid="ignore"):
        dfs = in_series @ residual_dfs
        totals = in_series @ residuals**2 / dfs
        within = (in_series @ (residual_dfs * sampling_variances) / dfs).sum()
        df = totals.sum() ** 2 / (totals**2 / dfs).sum()  # Satterthwaite's
    if len(tested_indices):  # Two arms of the same samples are not independent evidence.
        df = min(df, dfs.max())
    # The variance of a few samples is more often too low than too high, unlike this estimate.
    bounds = totals.sum() * df / stats.chi2.ppf([0.5, 0.025, 0.975], df)
    # The sampling variances are estimates too, so a bound of the total can be below them.
    within_scales = np.append(1, np.minimum(bounds[1:] / within, 1))
    return PilotVariances(
        is_paired,
        np.maximum(bounds - within, 0),
        within_scales * (tested.cell_variance + reference.cell_variance),
        design_matrix.shape[1] - n_series,
    )


def estimate_allowances(
    tested: PilotArm, reference: PilotArm, half_widths: np.ndarray
) -> np.ndarray:
    """Return how far confounders extend the pilot's interval below and above its log ratio.

    `half_widths` are the distances from the log ratio to both bounds of that interval. The interval
    without confounders is symmetric, and is recomputed from the samples.
    """
    values, design_matrix = _stack_arms(tested, reference)
    _, sample_codes = np.unique(np.append(tested.samples, reference.samples), return_inverse=True)
    regression = ClusterRobustRegression(design_matrix, sample_codes)
    contrast = build_linear_contrast(np.array([[1.0, -1.0]]))
    _, variance = regression.estimate_contrast(values[:, None], contrast)
    plain_half_width = stats.t.ppf(0.975, regression.compute_df(contrast)) * np.sqrt(variance)
    return half_widths - np.fmin(plain_half_width.item(), half_widths.min())


def compute_power(
    variances: PilotVariances,
    effect: float,
    n_samples: np.ndarray,
    n_cells: np.ndarray,
    alpha: float,
) -> np.ndarray:
    """Return the probability that the test finds a log ratio of `effect` to be above 0.

    The result has a row for each of `variances.between`, and a column for each pair of `n_samples`
    and `n_cells`. In a balanced design, the test is Student's, paired or not.
    """
    df = (1 if variances.is_paired else 2) * (n_samples - 1) - variances.n_covariates
    df = np.where(df > 0, df, np.nan)
    variance = (variances.between[:, None] + variances.per_cell[:, None] / n_cells) / n_samples
    return stats.nct.sf(stats.t.isf(alpha / 2, df), df, effect / np.sqrt(variance))
