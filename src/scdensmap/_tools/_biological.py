"""The measurements in the counts that a biological map draws, with progress reporting."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from .._backend.cpu import CpuBackend
from .._embedding.biological import compute_group_dispersions
from .._embedding.scaling.size_table import LabeledGroups
from .._embedding.scaling.widths import Groups
from .._io.embedding.biological import BiologicalInputs
from .._io.groups import DispersionInputs, check_dispersion_count
from .._io.reporting import log_info
from .._io.results.local_variability import LOCAL_VARIABILITY_KEY, check_missing_fraction
from ._variability_common import run_comparison, run_local_estimate


def measure_local_spread(inputs: BiologicalInputs, cpu: CpuBackend) -> np.ndarray:
    """Return the stored local variability if it is valid, and otherwise a new estimate."""
    if inputs.stored_spread is not None:
        log_info(f"using obs[{LOCAL_VARIABILITY_KEY!r}]")
        return inputs.stored_spread
    spread = run_local_estimate(inputs.spread_inputs, cpu)
    check_missing_fraction(spread)
    # Rounding as for storage makes the embedding independent of whether the values were reused.
    return spread.astype(np.float32)


def measure_group_dispersions(inputs: DispersionInputs, cpu: CpuBackend) -> LabeledGroups:
    """Return the groups, each with its dispersion from `tl.variability` as its width."""
    tables = run_comparison(replace(inputs.variability, state_request=None), cpu)
    dispersions = compute_group_dispersions(tables.ratios, tables.units)
    groups = Groups.from_widths(inputs.codes, dispersions.reindex(inputs.names).to_numpy())
    check_dispersion_count(groups, inputs)
    return LabeledGroups(groups, inputs.names)
