"""The records that the template renders. All of their text is escaped there."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

type Verdict = Literal["higher", "lower", "changed", "inconclusive", "unchanged", "untested"]


class Finding(NamedTuple):
    """The sentence on one comparison."""

    subject: str
    verdict: Verdict
    sentence: str
    remarks: tuple[str, ...] = ()
    """Further sentences on the same comparison."""


@dataclass
class FindingList:
    """The findings of one result."""

    title: str
    summary: str
    findings: list[Finding]
    warnings: list[str] = field(default_factory=list)
    footnote: str = ""


class Image(NamedTuple):
    """A figure."""

    uri: str
    description: str
    caption: str
    is_wide: bool = False
    """Whether it has a row to itself, which scrolls on a narrow screen."""


class Table(NamedTuple):
    """A table, whose first column has the row headers."""

    header: list[str]
    rows: list[list[str]]
    caption: str = ""


@dataclass
class Section:
    """A part of the page. Its fields are rendered in this order."""

    title: str
    subtitle: str = ""
    """The result that it describes. Consecutive sections with one title share their heading."""
    paragraphs: list[str] = field(default_factory=list)
    images: list[Image] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
