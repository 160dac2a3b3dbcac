"""The gene tables of a trend, in which each section is compared with the other sections."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import pandas as pd

from ...design import REST, Family, split_into_sections
from ..arms import MeasuredArm


def build_section_tables(
    family: Family,
    arms: list[MeasuredArm],
    build_tables: Callable[[Family, list[MeasuredArm]], list[pd.DataFrame]],
) -> list[pd.DataFrame]:
    """Return the tables of `build_tables` for each section of the single arm of `family`."""
    (arm,) = arms
    measurements = dict(zip(arm.units, arm.measurements, strict=True))
    sections = [
        replace(
            arm,
            design_arm=section,
            units=section.units,
            measurements=[measurements[unit] for unit in section.units],
        )
        for section in split_into_sections(family.arms[0], arm.units)
    ]
    tables = []
    for section in sections:
        ordered = [section, *(other for other in sections if other is not section)]
        section_family = Family([item.design_arm for item in ordered], 1, REST)
        trend_values = [unit.trend_value for unit in section.units]
        for table in build_tables(section_family, ordered):
            index = list(table).index("gene")
            table.insert(index, "trend_end", max(trend_values))
            table.insert(index, "trend_start", min(trend_values))
            tables.append(table)
    return tables
