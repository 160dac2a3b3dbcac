"""Measure the error rates of `tl.variability` on cells with a known true ratio.

    python -m benchmarks.calibration [COUNTS.h5ad] [--repeats N] [--cases REGEX]

The cells and expression profiles come from PBMC 3k, or from a file of raw counts with `cell_type`
and optionally `condition` in `obs`. Each repeat selects two of its populations at random.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial

from numpy.random import Generator

from benchmarks import harness
from benchmarks.cases import print_case_table
from tests.simulators.confounder_designs import (
    ARM_LABELS,
    Confounder,
    simulate_effect_with_confounder,
    split_real_cells_with_confounder,
)
from tests.simulators.designs import (
    Case,
    CellSource,
    add_doublets,
    run_calibration,
    simulate_confounded_batch,
    simulate_gene_induction,
    simulate_nested_donors,
    simulate_strong_programs,
    simulate_two_groups,
    split_real_cells,
    split_real_cells_in_pca,
)
from tests.simulators.noise_designs import (
    simulate_gene_panel,
    simulate_mean_dependent_cv,
    simulate_ribosomal_gene_spreads,
    simulate_two_groups_with_duplicates,
    split_real_cells_into_samples,
    split_real_cells_with_duplicates,
    split_shallowest_population,
)

_UNEQUAL_DEPTHS = (1, 0.5)
_UNEQUAL_SPREADS = (0.4, 0.5)
_DONOR_OPTIONS = {"n_donors": 6, "n_cells": 50}
_PANEL_OPTIONS = {"n_genes": 100, "median_depth": 60}
_SMALL_RATIO = 1.04  # small enough that the power is well below 100% without a confounder
_CONFOUNDERS = {
    "20% ambient RNA": Confounder("ambient", 0.2),
    "10% mislabeled cells": Confounder("mislabeled", 0.1),
    "30% damaged cells": Confounder("damaged", 0.3),
}
_PERCENTAGE_TITLES = {
    "p_below_0.05": "p < 0.05, %",
    "coverage": "Coverage, %",
    "no_ratio": "No ratio, %",
}

type _Simulator = Callable[[CellSource, Generator], Case]

_NULL_CASES: dict[str, _Simulator] = {
    "Counting noise only": partial(simulate_two_groups, spreads=(0, 0)),
    "Unlike means": simulate_two_groups,
    "25 cells": partial(simulate_two_groups, n_cells=25),
    "One arm at half depth": partial(simulate_two_groups, depths=_UNEQUAL_DEPTHS),
    "Five strong programs, 6 donors, half depth": simulate_strong_programs,
    "Variable genes are induced, and keep their spread": simulate_gene_induction,
    "Ribosomal genes have their own spread, four types": partial(
        simulate_ribosomal_gene_spreads, n_groups=4
    ),
    "Groups of 12 and 3 donors": partial(simulate_nested_donors, n_donors=(12, 3)),
    "A confounded batch and age as covariates": simulate_confounded_batch,
    "Panel of 100 genes": partial(simulate_gene_panel, **_PANEL_OPTIONS),
    "Duplicated molecules in one arm": simulate_two_groups_with_duplicates,
    **{
        f"CV² = 0.08 + {slope} / mean": partial(simulate_mean_dependent_cv, slope=slope)
        for slope in (0.3, 0.9)
    },
    "Real cells": split_real_cells,
    "Real cells, 25 against the others": partial(split_real_cells, n_cells=25),
    "Real cells, 20 to 30 per sample against many": split_real_cells_into_samples,
    "Real cells, one arm at half depth": partial(split_real_cells, depth=0.5),
    "Real cells, one arm at a tenth of the depth": partial(split_shallowest_population, depth=0.1),
    "Real cells, duplicated molecules in one arm": split_real_cells_with_duplicates,
    "Real cells, 1% doublets in one arm": add_doublets,
    **{
        f"Real cells, {name} in one arm": partial(
            split_real_cells_with_confounder, confounder=confounder, as_groups=False
        )
        for name, confounder in _CONFOUNDERS.items()
    },
    "Real cells in PCs, one arm at 90% depth": partial(split_real_cells_in_pca, depth=0.9),
}
_EFFECT_CASES: dict[str, _Simulator] = {
    "Spread 0.4 against 0.5": partial(simulate_two_groups, spreads=_UNEQUAL_SPREADS),
    "Spread 0.4 against 0.5, 6 donors": partial(
        simulate_two_groups, spreads=_UNEQUAL_SPREADS, **_DONOR_OPTIONS
    ),
    "Spread 0.4 against 0.5, panel of 100 genes": partial(
        simulate_gene_panel, spreads=_UNEQUAL_SPREADS, **_PANEL_OPTIONS
    ),
    "Spread 1.2 against 1.5": partial(simulate_two_groups, spreads=(1.2, 1.5)),
    "10% ambient RNA in the wider arm": partial(
        simulate_effect_with_confounder, confounder=Confounder("ambient", 0.1), effect=1.25
    ),
}
_SMALL_EFFECT_CASES: dict[str, _Simulator] = {
    name: partial(simulate_effect_with_confounder, confounder=confounder, effect=_SMALL_RATIO)
    for name, confounder in {
        "Small effect": None,
        "Small effect, 10% mislabeled cells in both arms": Confounder(
            "mislabeled", 0.1, arms=ARM_LABELS
        ),
    }.items()
}
CASES = {
    name: (simulate_case, true_ratio)
    for true_ratio, cases in {
        1: _NULL_CASES,
        1.25: _EFFECT_CASES,
        _SMALL_RATIO: _SMALL_EFFECT_CASES,
    }.items()
    for name, simulate_case in cases.items()
}


def score_case(case: tuple[_Simulator, float], source: CellSource, n_repeats: int) -> harness.Row:
    """Return one case's entries, each as "local radius / dispersion"."""
    simulate_case, true_ratio = case
    summary = run_calibration(simulate_case, true_ratio, source, n_repeats)
    return {
        "True ratio": true_ratio,
        "Mean ratio": harness.format_numbers(summary["ratio"], ".3f"),
        **{
            title: harness.format_numbers(100 * summary[column], ".0f")
            for column, title in _PERCENTAGE_TITLES.items()
        },
    }


if __name__ == "__main__":
    print_case_table(__doc__, CASES, score_case, n_genes=2000)
