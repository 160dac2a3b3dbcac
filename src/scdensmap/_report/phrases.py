"""Numbers and names as they appear in the report's sentences."""

from __future__ import annotations

import re

import numpy as np

MISSING = "–"
_MAX_PRINTED_RATIO = 100
# A period alone does not end a sentence, because a label can contain one.
_NOTE_BOUNDARY_PATTERN = re.compile(r"(?<=\.) (?=In |The rest )|(?<=left out\.) ")


def format_change(ratio: float) -> str:
    """Return a ratio as a signed percentage, such as "+12%". One under 1% keeps a decimal."""
    if np.isnan(ratio):
        return MISSING
    if ratio > _MAX_PRINTED_RATIO:
        return f"over {_MAX_PRINTED_RATIO}-fold"
    return f"{ratio - 1:+,.{int(abs(ratio - 1) < 0.0095)}%}".replace("-", "−")


def format_interval(low: float, high: float) -> str:
    """Return the bounds of a ratio's interval as signed percentages."""
    return f"{format_change(low)} to {format_change(high)}"


def format_more_or_less(ratio: float) -> str:
    """Return a ratio as "12% more" or "8% less"."""
    return f"{format_change(ratio).lstrip('+−')} {'more' if ratio >= 1 else 'less'}"


def format_fraction(fraction: float) -> str:
    """Return a fraction as a percentage, with a decimal where it would round to 0% or 100%."""
    has_decimal = 0 < fraction < 0.0995 or 0.995 <= fraction < 0.9995
    return MISSING if np.isnan(fraction) else f"{fraction:.{int(has_decimal)}%}"


def format_number(number: float) -> str:
    """Return three significant digits, or all digits of a larger integer part."""
    if np.isnan(number):
        return MISSING
    return format(number, ",.0f" if abs(number) >= 100 else ".3g").replace("-", "−")


def format_p_value(p_value: float) -> str:
    """Return a p-value with its relation, as "= 0.03" or "< 0.001"."""
    # With fewer digits, 0.0496 would read as 0.05 beside a claim that it is significant.
    digits = 3 if f"{p_value:.2g}" == "0.05" else 2
    return "< 0.001" if p_value < 0.001 else f"= {p_value:.{digits}g}"


def format_count(count: int, noun: str) -> str:
    """Return "1 gene" or "1,200 genes"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def split_note(note: str) -> list[str]:
    """Return the sentences of a comparison's note."""
    return list(filter(None, _NOTE_BOUNDARY_PATTERN.split(note)))


def quote_name(name: str) -> str:
    """Return the name of a column in quotation marks."""
    return f"“{name}”"
