"""Reading a result of `tl.variability` as a pilot study, and its table of power."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from ..._variability import power
from ..._variability.design import REST
from ..._variability.estimators.chunking import MAX_CELLS_PER_UNIT
from ..._variability.power import PilotArm
from ..validation import check_number

DEFAULT_SAMPLE_COUNTS = (3, 4, 6, 8, 12, 16, 24)
DEFAULT_CELL_COUNTS = (50, 100, 200, 500, 1000)
_KEY_COLUMNS = ["group", "condition", "reference", "gene_set", "measure"]


def check_planned_ratio(ratio: object) -> float:
    """Return `ratio` as a float, or raise if it is not a change that a test could detect."""
    number = check_number("ratio", ratio, exclude_minimum=True)
    if number == 1:
        raise ValueError("A `ratio` of 1 is no change. Pass 1.1 to plan for 10% more spread.")
    return number


def get_pilot_error(entry: Mapping[str, Any], rows: pd.DataFrame) -> str:
    """Return why these `rows` of `entry` cannot serve as a pilot, or "" if it can."""
    if entry["params"]["trend_key"]:
        return (
            "Power is computed for a comparison, and this result is a trend. Run tl.variability "
            "with two levels of the predictor as `condition_key`."
        )
    if not entry["params"]["sample_key"]:
        return (
            "Power depends on the variance between samples, and this result has cells as its "
            "replicates. Run tl.variability with `sample_key`."
        )
    if rows["ratio"].isna().all():
        return "No comparison has a ratio to compute power from. The `note` column says why."
    if "units" not in entry or "samples" not in entry:
        return "This result has no values by sample. Run tl.variability again."
    return ""


class _PilotReader:
    """Builds the arms of a comparison from the stored tables of units and of sample ratios."""

    def __init__(self, entry: Mapping[str, Any], rows: pd.DataFrame) -> None:
        units, samples = entry["units"], entry["samples"]
        self._level_column = "condition" if entry["params"]["condition_key"] else "group"
        self._block_columns = ["gene_set", "measure"]
        if self._level_column == "condition":
            self._block_columns.append("group")
        covariates = entry.get("covariates", units[[]])
        if covariates.size:
            covariates = pd.get_dummies(covariates)
        self._covariates = covariates.to_numpy(float)
        self._units = {name: column.to_numpy() for name, column in units.items()}
        self._indices_by_block = units.groupby(self._block_columns).indices
        self._indices_by_arm = units.groupby([*self._block_columns, self._level_column]).indices
        samples = samples[samples["row"].isin(rows.index)]
        self._sample_names = samples["sample"].to_numpy()
        self._log_ratios = np.log(samples["ratio"].to_numpy())
        self._indices_by_side = samples.groupby(["row", "side"]).indices

    def read_arms(self, row: Any) -> tuple[PilotArm, PilotArm, np.ndarray]:
        """Return the tested and the reference arm of `row`, and the median unit size of each."""
        block = tuple(getattr(row, name) for name in self._block_columns)
        tested = self._indices_by_arm[*block, getattr(row, self._level_column)]
        reference = self._indices_by_arm.get((*block, row.reference))
        if reference is None and row.reference == REST:
            reference = np.setdiff1d(self._indices_by_block[block], tested)
        return (
            self._build_arm(self._indices_by_side[row.Index, "tested"], tested),
            self._build_arm(self._indices_by_side[row.Index, "reference"], reference),
            np.round([np.median(self._units["n_cells"][arm]) for arm in (tested, reference)]),
        )

    def _build_arm(self, sample_indices: np.ndarray, unit_indices: np.ndarray) -> PilotArm:
        """Return an arm. In the rest, a sample's value is the mean of its units in all groups."""
        names = self._sample_names[sample_indices]
        codes = pd.Index(names).get_indexer(self._units["sample"][unit_indices])
        is_used = (codes >= 0) & np.isfinite(self._units["variance"][unit_indices])
        unit_indices, codes = unit_indices[is_used], codes[is_used]
        squares, errors, n_cells = (
            self._units[name][unit_indices]
            for name in ("variance", "variance_standard_error", "n_cells")
        )
        variances = (errors / squares.mean() / 2) ** 2
        n_units = np.bincount(codes)
        return PilotArm(
            names,
            self._log_ratios[sample_indices],
            np.bincount(codes, variances) / n_units**2,
            self._covariates[unit_indices[np.unique(codes, return_index=True)[1]]],
            np.average(n_cells * variances, weights=n_cells) / n_units.mean(),
        )


def build_power_table(
    entry: Mapping[str, Any],
    rows: pd.DataFrame,
    ratio: float,
    sample_counts: Sequence[int] = DEFAULT_SAMPLE_COUNTS,
    cell_counts: Sequence[int] = DEFAULT_CELL_COUNTS,
    *,
    cell_factor: int | None = None,
    paired: bool | None = None,
    alpha: float = 0.05,
) -> pd.DataFrame:
    """Return the table of `get.variability_power_df` for `rows`, indexed like them.

    With `cell_factor`, each arm has that multiple of its median cells per sample instead, in the
    columns "n_cells" and "n_cells_reference".
    """
    blocks: list[dict[str, Any]] = []
    reader = _PilotReader(entry, rows)
    for row in rows.dropna(subset="ratio").itertuples():
        tested, reference, median_cell_counts = reader.read_arms(row)
        has_pairs = power.is_mostly_paired(tested, reference)
        if paired and not has_pairs:
            raise ValueError(
                f"`paired=True` needs a pilot with the same samples in both arms, and those of "
                f"{row.group!r} differ. Pass `paired=False`, or select other groups with `group`."
            )
        is_paired = has_pairs and paired is not False
        variances = power.estimate_variances(tested, reference, is_paired=is_paired)
        half_widths = np.log([row.ratio / row.ci_low, row.ci_high / row.ratio])
        allowances = power.estimate_allowances(tested, reference, half_widths)
        # If balancing raises the ratio, the confounder lowers it, and so hides part of an increase.
        allowance = allowances[int(ratio > 1)]
        if cell_factor is None:
            grid = np.meshgrid(sample_counts, cell_counts, indexing="ij")
            n_samples, n_cells = (counts.ravel() for counts in grid)
            sizes = {"n_cells": n_cells}
            n_measured = np.minimum(n_cells, MAX_CELLS_PER_UNIT)
        else:
            n_samples = np.array(sample_counts)
            arm_sizes = cell_factor * median_cell_counts.astype(int)
            sizes = {"n_cells": arm_sizes[0], "n_cells_reference": arm_sizes[1]}
            # Equal arms of this weighted harmonic mean have the same sampling variance.
            n_measured = 1 / np.average(
                1 / np.minimum(arm_sizes, MAX_CELLS_PER_UNIT),
                weights=[tested.cell_variance, reference.cell_variance],
            )
        # If the confounder is overestimated, the other allowance applies. The interval covers both.
        powers = np.vstack(
            [
                power.compute_power(
                    variances, abs(np.log(ratio)) - loss, n_samples, n_measured, alpha
                )
                for loss in (allowance, allowances[int(ratio < 1)])
            ]
        )
        block = {
            "row": row.Index,
            "paired": is_paired,
            "n_samples": n_samples,
            **sizes,
            "power": powers[0],
            "power_ci_low": powers.min(axis=0),
            "power_ci_high": powers.max(axis=0),
            "sd_between": np.sqrt(variances.between[0]),
            "sd_within": np.sqrt(variances.per_cell[0] / n_measured),
            "allowance": allowance,
        }
        blocks.append(dict(zip(block, np.broadcast_arrays(*block.values()), strict=True)))
    columns = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    return rows.loc[columns.pop("row"), _KEY_COLUMNS].assign(**columns)
