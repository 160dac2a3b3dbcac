"""Tables as text for a spreadsheet, which the command prints and the report embeds."""

from __future__ import annotations

import re

import pandas as pd

# A spreadsheet evaluates a cell that starts with one of these, also after whitespace. The
# apostrophe is included so that removing one leading apostrophe always restores the text.
_FORMULA_PATTERN = re.compile(r"'|\s*[-+=@＝＋－＠]")
_NEGATIVE_NUMBER_PATTERN = re.compile(r"-[0-9]+(\.[0-9]+)?")


def format_table(table: pd.DataFrame) -> str:
    """Return `table` as tab-separated text, in which a spreadsheet finds no formula."""
    escaped_table = table.map(_escape_formula)
    # Fewer digits would round a trend's ratio per unit to 1, and more would show rounding errors.
    return escaped_table.to_csv(sep="\t", index=False, float_format="%.10g", lineterminator="\n")


def _escape_formula(value: object) -> object:
    """Prefix text with an apostrophe if needed. A label such as "-1" is a number, not a formula."""
    if not isinstance(value, str) or _NEGATIVE_NUMBER_PATTERN.fullmatch(value):
        return value
    return f"'{value}" if _FORMULA_PATTERN.match(value) else value
