"""Measure `responder_fraction` and `rare_state_fraction` on real cells with a planted truth.

    python -m benchmarks.responders [COUNTS.h5ad] [--repeats N] [--cases REGEX]

The file needs raw counts in `X`, and `obs["cell_type"]`. The default is PBMC 3k.
"""

from __future__ import annotations

from functools import partial
from typing import NamedTuple

import numpy as np
import pandas as pd

import scdensmap as dm
from benchmarks import harness
from benchmarks.cases import print_case_table
from tests.simulators.confounder_designs import Confounder
from tests.simulators.designs import CellSource
from tests.simulators.responder_designs import Induction, split_real_cells_with_response

_AMBIENT_RNA = {"confounder": Confounder("ambient", 0.2)}
_build_induction = partial(Induction, strength_sd=0.7, gene_sd=0.7)


class ResponseCase(NamedTuple):
    """A planted response, the options of its design, and the column that estimates it."""

    induction: Induction
    design: dict[str, object]
    column: str = "responder_fraction"


CASES = {
    "No response": ResponseCase(Induction(0), {}),
    "No response, half depth": ResponseCase(Induction(0), {"depth_fractions": (1, 0.5)}),
    "No response, 20% ambient RNA": ResponseCase(Induction(0), _AMBIENT_RNA),
    "No response, 30% damaged cells": ResponseCase(
        Induction(0), {"confounder": Confounder("damaged", 0.3)}
    ),
    "Only the other types respond, 20% ambient RNA": ResponseCase(
        Induction(0, other_types_respond=True), _AMBIENT_RNA
    ),
    "Few respond": ResponseCase(_build_induction(0.05), {}),
    "Some respond": ResponseCase(_build_induction(0.2), {}),
    "Some respond, 4 paired donors": ResponseCase(
        _build_induction(0.2), {"n_donors": 4, "donor_sd": 0.2}
    ),
    "Some respond, with 3% of their molecules": ResponseCase(
        _build_induction(0.2, molecule_fraction=0.03), {}
    ),
    "Half respond, 20% ambient RNA": ResponseCase(_build_induction(0.5), _AMBIENT_RNA),
    "All respond": ResponseCase(_build_induction(1), {}),
    "A rare state with 10 markers": ResponseCase(
        Induction(0.05, 0.1, 10, gene_sd=0.7), {"as_groups": True}, "rare_state_fraction"
    ),
}


def score_case(case: ResponseCase, source: CellSource, n_repeats: int) -> harness.Row:
    """Return how often a fraction is reported, and the mean and the largest error of those."""
    tables = []
    for seed in range(n_repeats):
        adata, options = split_real_cells_with_response(
            source, np.random.default_rng(seed), induction=case.induction, **case.design
        )
        dm.tl.variability(adata, "group", **options)
        tables.append(dm.get.variability_df(adata, measure="dispersion"))
    estimates = pd.concat(tables)[case.column]
    true_fraction = case.induction.cell_fraction
    return {
        "True fraction": true_fraction,
        "Runs that report one": f"{estimates.count()} of {n_repeats}",
        "Mean": harness.format_number(estimates.mean(), ".3f"),
        "Largest error": harness.format_number((estimates - true_fraction).abs().max(), ".3f"),
    }


if __name__ == "__main__":
    print_case_table(__doc__, CASES, score_case, n_genes=2000)
