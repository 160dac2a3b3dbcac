"""Compare `get.variability_power_df` with how often `tl.variability` detects a known ratio.

    python -m benchmarks.power [COUNTS.h5ad] [--repeats N] [--cases REGEX]

The file needs raw counts in `X`, and `obs["cell_type"]`. The default is PBMC 3k. Each repeat is
also a small pilot for its own design. A large pilot has no effect, and another number of cells.
"""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from benchmarks import harness
from benchmarks.cases import print_case_table
from tests.simulators.designs import CellSource
from tests.simulators.pilots import Experiment

_LARGE_PILOT_COUNT = 5
_LARGE_PILOT_SHAPE = {"n_samples": 40, "n_cells": 60}
_CASES = {
    "Paired": Experiment(5, 50),
    "Unpaired": Experiment(8, 50, is_paired=False),
    "10% ambient RNA": Experiment(4, 50, ratio=0.9, ambient_fraction=0.1),
    "Real cells": Experiment(6, 40, space="real"),
}


def score_case(experiment: Experiment, source: CellSource, n_repeats: int) -> harness.Row:
    """Return one case's entries. A prediction is "mean (mean absolute error)"."""
    rng = np.random.default_rng(0)
    detections, predictions = [], []
    for _ in range(n_repeats):
        adata = experiment.simulate_result(source, rng)
        detections.append(experiment.is_detected(adata))
        predictions.append(experiment.predict_power(adata))
    pilot = replace(experiment, ratio=1, **_LARGE_PILOT_SHAPE)
    large_pilot_powers = np.array(
        [
            experiment.predict_power(pilot.simulate_result(source, rng))[0]
            for _ in range(_LARGE_PILOT_COUNT)
        ]
    )
    power = np.mean(detections)
    estimates, lows, highs = np.transpose(predictions)

    def format_predictions(powers: np.ndarray) -> str:
        return f"{100 * powers.mean():.0f} ({100 * abs(powers - power).mean():.0f})"

    return {
        "Ratio": experiment.ratio,
        "Samples × cells": f"{experiment.n_samples} × {experiment.n_cells}",
        "Simulated power, %": f"{100 * power:.0f}",
        "From large pilots": format_predictions(large_pilot_powers),
        "From small pilots": format_predictions(estimates),
        "Interval covers, %": f"{100 * np.mean((lows <= power) & (power <= highs)):.0f}",
    }


if __name__ == "__main__":
    print_case_table(__doc__, _CASES, score_case, n_genes=300)
