"""Trajectories whose spread follows a known curve, and the scores of a fitted trend."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from numpy.random import Generator
from scipy.special import expit

import scdensmap as dm
from tests.simulators.confounder_designs import (
    COMPARED_GROUP,
    Confounder,
    split_real_cells_with_confounder,
)
from tests.simulators.counts import simulate_counts, stack_matrices, thin_counts
from tests.simulators.designs import SAMPLE_SD, Case, CellSource

BASELINE_SPREAD = 0.4


class TrueCurve(NamedTuple):
    """A Gaussian peak in spread, along a time from 0 to 1. `width` is its standard deviation."""

    height: float = 1
    position: float = 0.5
    width: float = 0.1

    def compute_spreads(self, times: np.ndarray) -> np.ndarray:
        """Return the spread at each of `times`."""
        bumps = np.exp(-(((times - self.position) / self.width) ** 2) / 2)
        return BASELINE_SPREAD * (1 + (self.height - 1) * bumps)


FLAT_CURVE = TrueCurve()


def simulate_curve(
    source: CellSource,
    rng: Generator,
    curve: TrueCurve = FLAT_CURVE,
    *,
    n_cells: int = 2000,
    n_donors: int = 0,
    switch_width: float = 0.15,
    depth_shape: Literal["rise", "dip"] = "rise",
    donor_curve_sd: float = 0,
    gene_factors: np.ndarray | float = 1,
    gene_scales: np.ndarray | float = 1,
) -> Case:
    """Simulate `n_cells` in all, along a logistic transition between two cell types.

    Depth changes fourfold. Each donor's log spread has an offset, and a sine wave whose amplitude
    has the standard deviation `donor_curve_sd`. `gene_factors` is the exponent of each gene's peak,
    and `gene_scales` multiplies its spread.
    """
    start, end = source.choose_population_pair(rng)
    constant_population = start._replace(profile=np.ones(len(start.profile)))
    n_samples, switch_time = max(n_donors, 1), rng.uniform(0.3, 0.7)
    times_by_donor = rng.random((n_samples, n_cells // n_samples, 1))
    matrices = []
    for times in times_by_donor:
        progress = expit((times - switch_time) / switch_width)
        profiles = start.profile + progress * (end.profile - start.profile)
        depths = 4 ** (times if depth_shape == "rise" else abs(2 * times - 1)) / 2
        spreads = BASELINE_SPREAD * (curve.compute_spreads(times) / BASELINE_SPREAD) ** gene_factors
        spreads = spreads * gene_scales
        if n_donors:
            wave = rng.normal(0, donor_curve_sd) * np.sin(2 * np.pi * (times + rng.random()))
            spreads = spreads * np.exp(rng.normal(0, SAMPLE_SD) + wave)
        shift = np.log(np.maximum(profiles, 1e-12) * depths)
        matrices.append(simulate_counts(constant_population, len(times), spreads, rng, shift))
    adata = stack_matrices(matrices, donor=np.arange(n_samples))
    adata.obs["time"] = times_by_donor.ravel()
    adata.obs["group"] = "all"
    return adata, {"trend_key": "time", "sample_key": "donor" if n_donors else None}


def order_real_cells(
    source: CellSource, rng: Generator, *, n_donors: int = 0, min_depth: float = 1
) -> Case:
    """Give the real cells of one type random times, and thin the middle third to `min_depth`."""
    counts = source.choose_population_counts(rng, 600)[:2000]
    parts = np.array_split(np.arange(counts.shape[0]), 3)
    matrices = [counts[rows] for rows in parts]
    matrices[1] = thin_counts(matrices[1], min_depth, rng)
    adata = stack_matrices(matrices, group="all")
    adata.var_names = source.var_names
    adata.obs["time"] = np.linspace(0, 1, adata.n_obs)
    adata.obs["donor"] = rng.integers(max(n_donors, 1), size=adata.n_obs)
    return adata, {"trend_key": "time", "sample_key": "donor" if n_donors else None}


def order_real_cells_with_confounder(
    source: CellSource, rng: Generator, confounder: Confounder
) -> Case:
    """Give real cells random times, with those that `confounder` affects from 0.4 to 0.6.

    The middle fifth of the range holds a third of the cells.
    """
    adata, _ = split_real_cells_with_confounder(source, rng, confounder)
    is_affected = (adata.obs["condition"] == "tested").to_numpy()
    outer_times = (rng.uniform(0.6, 1.4, adata.n_obs)) % 1
    adata.obs["time"] = np.where(is_affected, rng.uniform(0.4, 0.6, adata.n_obs), outer_times)
    adata = adata[~is_affected | (rng.random(adata.n_obs) < 0.5)].copy()
    return adata, {"trend_key": "time", "groups": [COMPARED_GROUP]}


def score_trend(
    simulate_case: Callable[[CellSource, Generator], Case],
    curve: TrueCurve | None,
    source: CellSource,
    seed: int,
) -> pd.DataFrame:
    """Return a row of scores for each measure. `curve` is the true dispersion, if it is known."""
    adata, options = simulate_case(source, np.random.default_rng(seed))
    dm.tl.variability(adata, "group", n_jobs=1, **options)
    table = dm.get.variability_df(adata)
    scores = table[["measure"]].assign(significant=table["pval_overall"] < 0.05)
    (index,) = table.index[table["measure"] == "dispersion"]
    if curve is None:
        return scores
    row, points = table.loc[index], adata.uns["variability"]["curves"].query("row == @index")
    times = points["trend"].to_numpy()
    expected = curve.compute_spreads(times)
    is_baseline = expected < 1.01 * BASELINE_SPREAD
    curve_scores = {
        "band_covers": pd.Series(expected, points.index)
        .between(points["ci_low"], points["ci_high"])
        .all(),
        "band_half_width": np.log(points["ci_high"] / points["ci_low"]).median() / 2,
        "baseline_error": abs(np.log(points["value"] / expected))[is_baseline].max(),
    }
    if curve.height > 1:
        true_peak = {
            "position": curve.position,
            "spread": BASELINE_SPREAD * curve.height,
            "ratio": BASELINE_SPREAD * curve.height / np.median(expected),
        }
        curve_scores["located"] = abs(row["peak_position"] - curve.position) <= 0.05
        curve_scores["height"] = row["peak_spread"] / true_peak["spread"]
        for name, value in true_peak.items():
            low, high = row[f"peak_{name}_ci_low"], row[f"peak_{name}_ci_high"]
            curve_scores[f"{name}_covered"] = low <= value <= high
    return scores.join(pd.DataFrame(curve_scores, index=[index], dtype=float))
