"""The power, false positives and coverage of `tl.variability` along a trend.

Usage: python -m benchmarks.trends [COUNTS.h5ad] [--repeats N] [--cases REGEX]
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import pandas as pd

from benchmarks import harness
from benchmarks.cases import print_case_table
from tests.simulators.confounder_designs import Confounder
from tests.simulators.designs import Case, CellSource
from tests.simulators.trends import (
    FLAT_CURVE,
    TrueCurve,
    order_real_cells,
    order_real_cells_with_confounder,
    score_trend,
    simulate_curve,
)

_COLUMN_TITLES = {
    "band_covers": "Band covers, %",
    "band_half_width": "Band, ± %",
    "located": "Peak located, %",
    "height": "Height, % of true",
    "ratio_covered": "Ratio covered, %",
}

type _TrendCase = tuple[Callable[..., Case], TrueCurve | None]


def _build_case(curve: TrueCurve = FLAT_CURVE, **options: Any) -> _TrendCase:
    return partial(simulate_curve, curve=curve, **options), curve


CASES: dict[str, _TrendCase] = {
    "Twofold peak, width 0.1": _build_case(TrueCurve(2)),
    "Twofold peak, width 0.05, near the end": _build_case(TrueCurve(2, 0.85, 0.05)),
    "Twofold peak, width 0.1, 3 donors": _build_case(TrueCurve(2), n_donors=3, n_cells=900),
    "1.2-fold peak, width 0.1": _build_case(TrueCurve(1.2)),
    "Flat, instant switch in means": _build_case(switch_width=1e-9),
    "Flat, 6 donors with curves of their own": _build_case(
        n_donors=6, n_cells=1200, donor_curve_sd=0.15
    ),
    "Real cells, a quarter of the depth in the middle": (
        partial(order_real_cells, min_depth=0.25),
        None,
    ),
    "Real cells, 20% ambient RNA in the middle": (
        partial(order_real_cells_with_confounder, confounder=Confounder("ambient", 0.2)),
        None,
    ),
}


def score_case(case: _TrendCase, source: CellSource, n_repeats: int) -> harness.Row:
    """Return one case's entries. "Significant" is "local radius / dispersion"."""
    scores = pd.concat([score_trend(*case, source, seed) for seed in range(n_repeats)])
    means = 100 * scores.groupby("measure", sort=False).mean()
    dispersion = means.loc["dispersion"].reindex(list(_COLUMN_TITLES)).rename(_COLUMN_TITLES)
    return {
        "Significant, %": harness.format_numbers(means["significant"], ".0f"),
        **{title: harness.format_number(value, ".0f") for title, value in dispersion.items()},
    }


if __name__ == "__main__":
    print_case_table(__doc__, CASES, score_case, n_genes=300)
