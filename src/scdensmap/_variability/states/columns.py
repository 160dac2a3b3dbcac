"""The columns and notes of the ratio table that report responders and rare states."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ..comparison.arms import MeasuredArm
from ..comparison.inference import Estimate
from ..comparison.model import FamilyModel
from ..comparison.tables import ALL_GENES, ResultTables
from ..design import Arm, Family
from ..estimators.units import ArmResult
from ..status import ConfoundingError, Note, RareStateFound
from .responders import N_FOLDS, Response
from .search import Comparison, StateRequest, StateResults, list_comparisons

RESPONDER_COLUMNS = ("responder_fraction", "responder_ci_low", "responder_ci_high")
_N_LISTED_GENES = 5


def estimate_responder_fraction(response: Response, arms: list[MeasuredArm]) -> np.ndarray:
    """Return the values of `RESPONDER_COLUMNS`, which are NaN unless the interval excludes 0.

    It is the excess of expressing cells in the tested arm, over the reference's other cells.
    """
    missing = np.full(len(RESPONDER_COLUMNS), np.nan)
    tested, reference = response.arm_fractions
    margins = response.margins
    difference, reference_value = tested.value - reference.value, reference.value
    if arms[0].has_samples:
        if any(arm.get_missing_units_note() for arm in arms):
            return missing
        try:
            model = FamilyModel(arms)
        except ConfoundingError:
            return missing
        values = response.unit_fractions[:, None]
        estimate = model.estimate_contrasts(Estimate(values, values, values))
        difference, reference_value = estimate.value[0, 0], model.fit_arm_means(values)[1, 0]
        sample_margin = estimate.compute_interval()[1][0, 0] - difference
        if arms[0].sample_names.isdisjoint(arms[1].sample_names):
            # Each fold selects the other's genes, so chance differences between unpaired donors
            # correlate the two folds, which at most doubles the variance.
            sample_margin *= np.sqrt(N_FOLDS)
        # Samples that agree by chance must not give a narrower interval than their cells do.
        margins = np.maximum(margins, sample_margin)
    if not (difference > margins[0] and reference_value < 1):
        return missing
    bounds = difference + np.array([0, -margins[0], margins[1]])
    # The mixture never reaches a weight of exactly 1, which rounding restores.
    return np.minimum(bounds / (1 - reference_value), 1).round(4)


def _describe_comparison(
    comparison: Comparison,
    states: StateResults,
    measured_arms: Mapping[Arm, MeasuredArm],
    request: StateRequest,
) -> tuple[dict[str, Any], list[Note]]:
    def list_genes(genes: np.ndarray) -> list[str]:
        return [str(label) for label in request.gene_labels[genes[:_N_LISTED_GENES]]]

    columns: dict[str, Any] = {}
    if request.has_responders:
        columns = dict.fromkeys(RESPONDER_COLUMNS, np.nan) | {"responder_genes": ""}
    response = states.responses.get(comparison)
    if response is not None:
        arms = [measured_arms[arm] for arm in comparison.arms]
        values = estimate_responder_fraction(response, arms)
        if np.isfinite(values[0]):
            columns.update(zip(RESPONDER_COLUMNS, values, strict=True))
            columns["responder_genes"] = ", ".join(list_genes(response.genes))
    notes: list[Note] = []
    names = "rare_state_fraction", "rare_state_fraction_reference"
    columns |= dict.fromkeys(names, np.nan)
    for name, arm in zip(names, comparison.arms, strict=False):
        if rare_states := states.rare_states.get(arm):
            columns[name] = np.max([state.posteriors for state in rare_states], axis=0).mean()
            notes += [
                RareStateFound(arm.name, float(state.posteriors.mean()), list_genes(state.markers))
                for state in rare_states
            ]
    return columns, notes


def add_state_columns(
    tables: ResultTables,
    families: list[Family],
    results: Mapping[Arm, ArmResult],
    request: StateRequest,
    states: StateResults,
) -> ResultTables:
    """Return `tables` with responders and rare states, in the rows of all genes."""
    measured_arms = {
        arm: MeasuredArm.from_result(arm, result, has_samples=request.has_samples)
        for arm, result in results.items()
    }
    comparisons = list_comparisons(families)
    descriptions = [
        _describe_comparison(comparison, states, measured_arms, request)
        for comparison in comparisons
    ]
    ratios, notes = tables.ratios, list(tables.notes)
    rows = np.flatnonzero(ratios["gene_set"] == ALL_GENES)
    records = []
    for index, row in enumerate(rows):
        # Every measure has the same comparisons in the same order.
        columns, row_notes = descriptions[index % len(descriptions)]
        records.append(columns)
        notes[row] = [*notes[row], *row_notes]
    ratios = ratios.join(pd.DataFrame(records, ratios.index[rows]))
    return replace(tables, ratios=ratios.fillna({"responder_genes": ""}), notes=notes)
