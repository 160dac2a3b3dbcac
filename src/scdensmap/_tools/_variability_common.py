"""The compute steps that the variability tools and the biological map share, with progress."""

from __future__ import annotations

from functools import partial

import numpy as np

from .._backend.cpu import CpuBackend
from .._io.reporting import track_progress
from .._io.variability.inputs import VariabilityInputs
from .._io.variability.local_inputs import LocalVariabilityInputs
from .._variability.comparison.tables import ResultTables
from .._variability.pipeline import compare_variability, estimate_local_spread


def run_local_estimate(inputs: LocalVariabilityInputs, cpu: CpuBackend) -> np.ndarray:
    """Return the local variability of each cell."""
    return estimate_local_spread(
        inputs.graph,
        inputs.batch_codes,
        inputs.estimator_input,
        cpu,
        partial(track_progress, "local variability", unit="patch"),
    )


def run_comparison(inputs: VariabilityInputs, cpu: CpuBackend) -> ResultTables:
    """Return the tables of `tl.variability`."""
    return compare_variability(
        inputs.families,
        inputs.estimator_input,
        inputs.comparison_options,
        cpu,
        partial(track_progress, "variability", unit="group"),
        inputs.state_request,
    )
