"""The result tables of a design, built from the measurements of its units."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ..design import REST, Arm, Family
from ..estimators.units import LOCAL_RADIUS_INDEX, MEASURES, ArmResult
from ..status import Note
from .arms import MeasuredArm
from .genes.tables import build_gene_tables
from .inference import combine_p_values
from .markers import build_marker_tables
from .ratios import RADIUS_QUANTILES, compare_arms
from .rows import CONFOUNDER_COLUMNS, RatioRow
from .trends.rows import fit_trend
from .trends.sections import build_section_tables
from .unit_table import build_unit_table

ALL_GENES = "all genes"

type _MeasuredArms = dict[Arm, MeasuredArm]


@dataclass(frozen=True)
class ComparisonOptions:
    """How the measurements are compared."""

    has_samples: bool
    """Whether the replicates are samples. Otherwise, they are cells."""
    has_conditions: bool
    is_trend: bool
    is_from_counts: bool
    has_shared_genes: bool
    require_equal_depth: bool
    gene_set_names: list[str]
    """The names of the gene sets in `ArmLevels`."""
    gene_names: np.ndarray | None
    """The names of all genes if the gene table is requested, and otherwise None."""
    marker_names: np.ndarray | None = None
    """The names of `EstimatorInput.marker_values`, whose table replaces the gene table."""

    @property
    def gene_set_labels(self) -> list[str]:
        """The label of each index on the first axis of `ArmLevels`."""
        return [ALL_GENES, *self.gene_set_names]


@dataclass(frozen=True)
class ResultTables:
    """The results of all comparisons. Any table other than `ratios` can be empty."""

    ratios: pd.DataFrame
    notes: list[list[Note]]
    """The notes of each row of `ratios`."""
    units: pd.DataFrame
    genes: pd.DataFrame
    sample_ratios: pd.DataFrame
    """The column "row" is an index into `ratios`."""
    curves: pd.DataFrame
    """The column "row" is an index into `ratios`."""
    radius_quantiles: np.ndarray | None
    """`RatioRow.radius_quantiles` of each local radius row, for comparisons in a representation."""
    covariates: pd.DataFrame = field(default_factory=pd.DataFrame)
    """The covariate values for each row of `units`, which `finish_tables` moves here."""


def _build_family_rows(
    family: Family, arms: list[MeasuredArm], measure_index: int, options: ComparisonOptions
) -> list[list[RatioRow]]:
    """Return the rows of `family` for each gene set."""
    n_sets, require_equal_depth = len(options.gene_set_labels), options.require_equal_depth
    if options.is_trend:
        return [
            [fit_trend(family, arm, measure_index, require_equal_depth=require_equal_depth)]
            for arm in map(arms[0].select_sets, range(n_sets))
        ]
    # The overall test of the rest needs the arms that get no row, too.
    is_rest = family.reference == REST and len(arms) > 2
    rows_by_set = compare_arms(
        family._replace(n_tested=len(arms)) if is_rest else family,
        arms,
        n_sets,
        measure_index,
        require_equal_depth=require_equal_depth,
    )
    for rows in rows_by_set if family.has_overall_test else ():
        p_values = [row.columns["pval"] for row in rows]
        overall_p_value = combine_p_values(p_values) if is_rest else p_values[0]
        for row in rows:
            row.columns["pval_overall"] = overall_p_value
    return [rows[: family.n_tested] for rows in rows_by_set]


def _build_ratio_table(
    rows: list[RatioRow], gene_set_labels: list[str], options: ComparisonOptions
) -> pd.DataFrame:
    table = pd.DataFrame([row.columns for row in rows])
    table = table.drop(columns="n_effective_genes_reference", errors="ignore")
    if options.is_from_counts:
        table["n_effective_genes"] = table.pop("n_effective_genes")
        table["top_genes"] = "shared" if options.has_shared_genes else "own"
    else:
        count_columns = ("limiting_factor", "n_effective_genes", *CONFOUNDER_COLUMNS.values())
        table = table.loc[:, ~table.columns.str.startswith(count_columns)]
    table.insert(list(table).index("measure"), "gene_set", gene_set_labels)
    if "pval_overall" in table:
        table.insert(list(table).index("pval_adj") + 1, "pval_overall", table.pop("pval_overall"))
    return table


def _concatenate_gene_tables(
    families: list[Family], measured_arms: _MeasuredArms, options: ComparisonOptions
) -> pd.DataFrame:
    def build_tables(family: Family, arms: list[MeasuredArm]) -> list[pd.DataFrame]:
        if options.gene_names is not None:
            return build_gene_tables(
                family,
                arms,
                options.gene_names,
                is_from_counts=options.is_from_counts,
                has_shared_genes=options.has_shared_genes,
            )
        if options.marker_names is not None:
            return build_marker_tables(
                family, arms, options.marker_names, require_equal_depth=options.require_equal_depth
            )
        return []

    tables = []
    for family in families:
        arms = [measured_arms[arm] for arm in family.arms]
        if options.is_trend:
            tables += build_section_tables(family, arms, build_tables)
        else:
            tables += build_tables(family, arms)
    return pd.concat(tables, ignore_index=True) if tables else pd.DataFrame()


def _build_sample_ratio_table(rows: list[RatioRow]) -> pd.DataFrame:
    records = [
        (row_index, point.role, point.sample, point.ratio)
        for row_index, row in enumerate(rows)
        for point in row.sample_ratios
    ]
    return pd.DataFrame(records, columns=["row", "side", "sample", "ratio"])


def _build_curve_table(rows: list[RatioRow]) -> pd.DataFrame:
    records = [
        (row_index, *grid_point)
        for row_index, row in enumerate(rows)
        if row.curve is not None
        for grid_point in row.curve
    ]
    return pd.DataFrame(records, columns=["row", "trend", "value", "ci_low", "ci_high"])


def _stack_radius_quantiles(rows: list[RatioRow]) -> np.ndarray:
    missing = np.full((2, len(RADIUS_QUANTILES)), np.nan)
    quantiles = [
        missing if row.radius_quantiles is None else row.radius_quantiles
        for row in rows
        if row.columns["measure"] == MEASURES[LOCAL_RADIUS_INDEX]
    ]
    return np.array(quantiles, np.float32)


def build_result_tables(
    families: list[Family],
    results: Mapping[Arm, ArmResult],
    options: ComparisonOptions,
) -> ResultTables:
    """Test the comparisons of `families`. `finish_tables` completes the result."""
    measured_arms = {
        arm: MeasuredArm.from_result(arm, result, has_samples=options.has_samples)
        for arm, result in results.items()
    }
    arms_by_family = [[measured_arms[arm] for arm in family.arms] for family in families]
    rows, gene_set_labels = [], []
    for measure_index in range(len(MEASURES)):
        rows_by_family = [
            _build_family_rows(family, arms, measure_index, options)
            for family, arms in zip(families, arms_by_family, strict=True)
        ]
        for set_index, label in enumerate(options.gene_set_labels):
            set_rows = [row for rows_by_set in rows_by_family for row in rows_by_set[set_index]]
            rows += set_rows
            gene_set_labels += [label] * len(set_rows)
    has_cell_radii = not options.is_from_counts and not options.is_trend
    return ResultTables(
        ratios=_build_ratio_table(rows, gene_set_labels, options),
        notes=[row.notes for row in rows],
        units=build_unit_table(list(measured_arms.values()), options.gene_set_labels),
        genes=_concatenate_gene_tables(families, measured_arms, options),
        sample_ratios=_build_sample_ratio_table(rows),
        curves=_build_curve_table(rows),
        radius_quantiles=_stack_radius_quantiles(rows) if has_cell_radii else None,
    )
