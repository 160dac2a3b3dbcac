"""Joining the tables of a design's partitions, and the steps that need all of their rows."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

import numpy as np
import pandas as pd

from ..estimators.units import MEASURES
from ..status import ConfoundedCovariate, ConfoundingError
from .inference import adjust_p_values, combine_p_values
from .tables import ComparisonOptions, ResultTables
from .unit_table import COVARIATE_PREFIX, finish_unit_table, merge_repeated_units


def _concatenate_rows(tables: list[pd.DataFrame]) -> pd.DataFrame:
    # The columns of an empty table have no types.
    return pd.concat([table for table in tables if len(table)] or tables, ignore_index=True)


def _argsort_rows(table: pd.DataFrame, levels: dict[str, list[str]]) -> np.ndarray:
    """Return the stable order of the rows by these columns, each in the order of its levels."""
    codes = [pd.Index(names).get_indexer(table[column]) for column, names in levels.items()]
    return np.lexsort(codes[::-1])


def concatenate_tables(parts: list[ResultTables], options: ComparisonOptions) -> ResultTables:
    """Return the tables of a screen from those of its partitions, in the order of one partition."""
    measures, gene_sets = {"measure": list(MEASURES)}, {"gene_set": options.gene_set_labels}
    ratios = _concatenate_rows([part.ratios for part in parts])
    order = _argsort_rows(ratios, measures | gene_sets)
    notes = list(chain.from_iterable(part.notes for part in parts))

    offsets = np.cumsum([0, *(len(part.ratios) for part in parts[:-1])])
    sample_ratios = _concatenate_rows(
        [
            part.sample_ratios.assign(row=part.sample_ratios["row"] + offset)
            for part, offset in zip(parts, offsets, strict=True)
        ]
    )
    sample_ratios["row"] = np.argsort(order)[sample_ratios["row"].to_numpy(int)]
    units = _concatenate_rows([part.units for part in parts])
    if len(units):
        units = merge_repeated_units(units)
        units = units.iloc[_argsort_rows(units, gene_sets | measures)].reset_index(drop=True)
    return replace(
        parts[0],
        ratios=ratios.iloc[order].reset_index(drop=True),
        notes=[notes[row] for row in order],
        units=units,
        sample_ratios=sample_ratios.sort_values("row", kind="stable", ignore_index=True),
    )


def finish_tables(tables: ResultTables, options: ComparisonOptions) -> ResultTables:
    """Return `tables` with the adjusted and overall p-values, and the stored columns of the units.

    Raises `ConfoundingError` if a covariate is confounded and no comparison has a ratio.
    """
    ratios, units = tables.ratios, tables.units
    if ratios["ratio"].isna().all():
        for note in chain.from_iterable(tables.notes):
            if isinstance(note, ConfoundedCovariate):
                raise ConfoundingError(note)
    p_values = ratios.groupby("measure")["pval"]
    ratios = ratios.assign(pval_adj=p_values.transform(lambda p: adjust_p_values(p.to_numpy())))
    if "pval_overall" in ratios and not options.is_trend:
        # The rows of one family have its combination, and Simes' method keeps equal p-values.
        keys = ["measure", "gene_set", *(["group"] if options.has_conditions else [])]
        ratios["pval_overall"] = ratios.groupby(keys)["pval_overall"].transform(combine_p_values)
    return replace(
        tables,
        ratios=ratios,
        units=finish_unit_table(units) if len(units) else units,
        covariates=units.filter(like=COVARIATE_PREFIX),
    )
