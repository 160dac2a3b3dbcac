"""Designs with ambient RNA, mislabeled cells or damaged cells in one cell type among others.

The two arms are the values of `obs["condition"]` within the group `COMPARED_GROUP`. The confounder
is applied last, so a seed gives the same cells before it for every confounder.
"""

from __future__ import annotations

from typing import Literal, NamedTuple

import numpy as np
import pandas as pd
from anndata import AnnData
from numpy.random import Generator

from tests.simulators.artifacts import add_ambient_rna, damage_cells, mislabel_cells
from tests.simulators.counts import simulate_counts, stack_matrices
from tests.simulators.designs import Case, CellSource

COMPARED_GROUP = "compared"
ARM_LABELS = ("reference", "tested")
DAMAGED_RETENTION_PROBABILITY = 0.2
"""The probability that a damaged cell retains a cytoplasmic molecule."""


class Confounder(NamedTuple):
    """An artifact, the fraction of molecules or cells that it affects, and the affected arms."""

    kind: Literal["ambient", "mislabeled", "damaged"]
    fraction: float
    arms: tuple[str, ...] = ("tested",)


def apply_confounder(adata: AnnData, confounder: Confounder, rng: Generator) -> None:
    """Apply `confounder` in place to its arms of `COMPARED_GROUP`."""
    is_compared = (adata.obs["group"] == COMPARED_GROUP).to_numpy()
    arm_masks = [
        is_compared & (adata.obs["condition"] == arm).to_numpy() for arm in confounder.arms
    ]
    if confounder.kind == "ambient":
        adata.X = add_ambient_rna(adata.X, np.any(arm_masks, axis=0), confounder.fraction, rng)
        return
    cell_mask = np.zeros(adata.n_obs, bool)
    for arm_indices in map(np.flatnonzero, arm_masks):
        affected_count = round(confounder.fraction * len(arm_indices))
        cell_mask[rng.choice(arm_indices, affected_count, replace=False)] = True
    if confounder.kind == "mislabeled":
        adata.X = mislabel_cells(adata.X, cell_mask, ~is_compared, rng)
    else:
        adata.X = damage_cells(
            adata.X, cell_mask, adata.var_names, DAMAGED_RETENTION_PROBABILITY, rng
        )


def _build_case(
    adata: AnnData, confounder: Confounder | None, as_groups: bool, rng: Generator
) -> Case:
    if confounder is not None:
        apply_confounder(adata, confounder, rng)
    options = {"reference": "reference"}
    if not as_groups:
        return adata, options | {"groups": [COMPARED_GROUP], "condition_key": "condition"}
    groups, conditions = adata.obs["group"], adata.obs.pop("condition")
    adata.obs["group"] = groups.mask(groups == COMPARED_GROUP, conditions)
    return adata, options | {"groups": ["tested"]}


def split_real_cells_with_confounder(
    source: CellSource, rng: Generator, confounder: Confounder | None, as_groups: bool = False
) -> Case:
    """Split up to 1,000 cells of a real population into halves, and apply `confounder`.

    Up to 2,000 cells of other types are included, with random conditions. If `as_groups`, the arms
    are two labels of `groupby` and there is no `condition_key`.
    """
    compared_indices = source.choose_population_indices(rng, 300)[:1000]
    is_other_type = source.cell_types != source.cell_types[compared_indices[0]]
    other_indices = rng.permutation(np.flatnonzero(is_other_type))[:2000]
    indices = np.concatenate([compared_indices, other_indices])
    obs = pd.DataFrame(
        {
            "group": np.where(is_other_type[indices], source.cell_types[indices], COMPARED_GROUP),
            "condition": np.resize(ARM_LABELS, len(indices)),
        },
        index=indices.astype(str),
    )
    adata = AnnData(source.counts[indices], obs, pd.DataFrame(index=source.var_names))
    return _build_case(adata, confounder, as_groups, rng)


def simulate_effect_with_confounder(
    source: CellSource,
    rng: Generator,
    confounder: Confounder | None,
    effect: float,
    as_groups: bool = False,
    n_cells: int = 200,
) -> Case:
    """Simulate up to four cell types with `n_cells` per condition, and apply `confounder`.

    The spread is 0.4, multiplied by `effect` in the tested arm. `as_groups` is as in
    `split_real_cells_with_confounder`.
    """
    populations_by_type = {
        source.cell_types[source.cell_indices[index][0]]: source.populations[index]
        for index in rng.permutation(len(source.populations))
    }
    matrices, groups = [], []
    for index, (cell_type, population) in enumerate(list(populations_by_type.items())[:4]):
        is_compared = index == 0
        for spread in (0.4, 0.4 * effect if is_compared else 0.4):
            matrices.append(simulate_counts(population, n_cells, spread, rng))
            groups.append(COMPARED_GROUP if is_compared else cell_type)
    adata = stack_matrices(matrices, group=groups, condition=np.resize(ARM_LABELS, len(matrices)))
    adata.var_names = source.population_var_names
    return _build_case(adata, confounder, as_groups, rng)
