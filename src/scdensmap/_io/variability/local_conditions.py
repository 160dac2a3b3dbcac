"""The validated inputs of `tl.local_variability` with `condition_key`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from anndata import AnnData
from scipy.sparse import csr_array

from ..._backend.cpu import CpuBackend
from ..._variability.design import REST, Design, build_condition_families, collect_arms
from ..._variability.estimators.inputs import EstimatorInput
from ..._variability.local.conditions import MIN_UNIT_CELLS
from ..graph.stored import read_weights
from ..labels import convert_to_list
from ..messages import format_option
from ..options import Options
from .design import ALL_CELLS, DesignColumns, check_covariates_constant, read_design
from .local_inputs import CountOptions, read_local_variability_inputs

CONDITION_OPTIONS = ("sample_key", "reference", "covariates")
_MAX_CONDITIONS = 12


@dataclass(frozen=True)
class LocalConditionInputs:
    """The arguments of `compare_local_spread`, and the parameters to store with its result."""

    graph: csr_array
    design: Design
    estimator_input: EstimatorInput
    params: dict[str, Any]

    @property
    def tested_conditions(self) -> list[str]:
        """The conditions other than the reference."""
        assert self.design.conditions is not None
        return [level for level in self.design.conditions.levels if level != self.design.reference]


def _read_condition_design(adata: AnnData, columns: DesignColumns, reference: object) -> Design:
    """Return a design in which every condition has replicates, and one is the reference."""
    if columns.sample_key is None:
        raise ValueError(
            f"{format_option('condition_key')} needs {format_option('sample_key')}, the column "
            "with donors or other replicates. Cells of one sample are not independent replicates."
        )
    design = read_design(
        adata,
        columns,
        groups=None,
        reference=REST if reference is None else reference,
        mask_obs=None,
        min_cells=MIN_UNIT_CELLS,
    )
    assert design.conditions is not None
    levels = design.conditions.levels
    if len(levels) > _MAX_CONDITIONS:
        raise ValueError(
            f"`obs[{columns.condition_key!r}]` has {len(levels):,} conditions, and the limit is "
            f"{_MAX_CONDITIONS}. Subset the cells, or compare groups with `dm.tl.variability`."
        )
    if design.reference is None:
        raise ValueError(
            f"Neighborhoods are compared with one condition. Pass one of {levels} as "
            f"{format_option('reference')}."
        )
    families = build_condition_families(design, ALL_CELLS, np.flatnonzero(design.groups.codes >= 0))
    check_covariates_constant(design, families)
    for arm in collect_arms(families):
        if len(arm.units) < 2:
            raise ValueError(
                f"The condition {arm.condition!r} has {len(arm.units)} of the samples in "
                f"`obs[{columns.sample_key!r}]`, and a test needs at least 2."
            )
    return design


def resolve_local_condition_inputs(
    adata: AnnData, options: Options, cpu: CpuBackend
) -> LocalConditionInputs:
    """Validate the options, and read the design, the graph and the counts."""
    columns = DesignColumns(
        groupby=None,
        condition_key=options["condition_key"],
        sample_key=options["sample_key"],
        batch_key=options["batch_key"],
        trend_key=None,
        covariates=convert_to_list(options["covariates"]),
    )
    design = _read_condition_design(adata, columns, options["reference"])
    inputs = read_local_variability_inputs(
        adata,
        read_weights(adata, options["neighbors_key"], cpu),
        options["neighbors_key"] or "neighbors",
        CountOptions(options["batch_key"], options["counts_layer"]),
    )
    params = inputs.params | {
        "condition_key": columns.condition_key,
        "sample_key": columns.sample_key,
        "covariates": columns.covariates,
        "key_added": options["key_added"],
    }
    return LocalConditionInputs(inputs.graph, design, inputs.estimator_input, params)
