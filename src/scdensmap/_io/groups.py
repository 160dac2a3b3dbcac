"""Reading the groups whose widths are compared, from a column of `obs`."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from anndata import AnnData

from .._embedding.scaling.scale_solver import MAX_GROUP_COUNT
from .._embedding.scaling.size_table import LabeledGroups
from .._embedding.scaling.widths import MIN_GROUP_SIZE, Groups
from .._neighbors.points import PointSet
from .._variability.design import REST
from .counts.source import CountsNotFoundError, find_counts
from .labels import read_factor
from .messages import format_option
from .variability.inputs import VariabilityInputs, resolve_variability_inputs
from .variability.local_inputs import CountOptions

_MIN_CELLS_PER_UNIT = 20  # the default of `tl.variability`


class DispersionInputs(NamedTuple):
    """The groups in `obs[key]`, and the inputs of the comparison that gives their dispersions."""

    key: str
    parameter: str
    """The option that named `key`."""
    codes: np.ndarray
    names: list[str]
    variability: VariabilityInputs


def read_labeled_groups(
    adata: AnnData, key: str, parameter: str, point_set: PointSet
) -> LabeledGroups:
    """Return the groups in `obs[key]`. At least two must have `MIN_GROUP_SIZE` distinct cells."""
    codes, names = read_factor(adata, key, parameter)
    groups = Groups.from_labels(codes, point_set.points, point_set.metric)
    _check_group_count(len(groups.measurable), key, parameter, "distinct cells")
    return LabeledGroups(groups, names)


def check_scalable_group_count(adata: AnnData, key: str) -> None:
    """Raise if `obs[key]` has more large groups than `scale_by` can scale."""
    n_groups = _count_large_groups(read_factor(adata, key, "scale_by")[0])
    if n_groups > MAX_GROUP_COUNT:
        raise ValueError(
            f"{format_option('scale_by')} scales at most {MAX_GROUP_COUNT} groups of "
            f"{MIN_GROUP_SIZE} or more cells, and `obs[{key!r}]` has {n_groups}. Pass coarser "
            "labels, or compare these groups with `dm.tl.variability`."
        )


def _count_large_groups(codes: np.ndarray) -> int:
    return int(np.count_nonzero(np.bincount(codes[codes >= 0]) >= MIN_GROUP_SIZE))


def resolve_dispersion_inputs(
    adata: AnnData, key: str, parameter: str, count_options: CountOptions
) -> DispersionInputs:
    """Read the groups in `obs[key]` and their counts. Two must have `MIN_GROUP_SIZE` cells."""
    codes, names = read_factor(adata, key, parameter)
    _check_group_count(_count_large_groups(codes), key, parameter, "cells")
    if REST in names and len(names) > 2:
        raise ValueError(
            f"`obs[{key!r}]` has the label {REST!r}, which is reserved for all other groups when "
            "dispersions are compared. Rename that label."
        )
    if count_options.counts_layer is None:
        # The messages of `tl.variability` would recommend options that only it has.
        try:
            count_options = count_options._replace(counts_layer=find_counts(adata, None).name)
        except CountsNotFoundError as error:
            raise ValueError(
                f"On a biological map, {format_option(parameter)} compares dispersions, which are "
                f"measured in UMI counts. {error}"
            ) from None
    variability = _resolve_comparison(adata, key, count_options)
    return DispersionInputs(key, parameter, codes, names, variability)


def check_dispersion_count(groups: Groups, inputs: DispersionInputs) -> None:
    """Raise if fewer than two of `groups` have a dispersion."""
    cell_description = "cells with a measurable dispersion"
    _check_group_count(len(groups.measurable), inputs.key, inputs.parameter, cell_description)


def _check_group_count(n_groups: int, key: str, parameter: str, cell_description: str) -> None:
    if n_groups < 2:
        raise ValueError(
            f"{format_option(parameter)} compares the widths of groups of at least "
            f"{MIN_GROUP_SIZE} {cell_description}, and `obs[{key!r}]` has {n_groups}. "
            "Pass a column with two or more such groups."
        )


def _resolve_comparison(adata: AnnData, key: str, count_options: CountOptions) -> VariabilityInputs:
    """Return the inputs of `tl.variability`, with the defaults of its other options."""
    return resolve_variability_inputs(
        adata,
        key,
        groups=None,
        reference="rest",
        sample_key=None,
        batch_key=None if count_options.batch_key == key else count_options.batch_key,
        condition_key=None,
        covariates=None,
        trend_key=None,
        mask_obs=None,
        mask_var=None,
        use_rep=None,
        n_pcs=None,
        counts_layer=count_options.counts_layer,
        equalise_depth=True,
        shared_genes=None,
        genes=False,
        gene_sets=None,
        gene_symbols=None,
        min_cells=_MIN_CELLS_PER_UNIT,
        random_state=0,
    )
