"""Tables as data URIs, which together fit in a given number of bytes."""

from __future__ import annotations

from base64 import b64encode
from io import BytesIO
from typing import NamedTuple
from zipfile import ZIP_DEFLATED, ZipFile, ZipInfo

import numpy as np
import pandas as pd

from .._io.table_text import format_table

# A larger table is compressed, because a spreadsheet opens plain text more easily.
_MAX_PLAIN_SIZE = 200_000
_PROBE_ROW_COUNT = 1000
_SHRINK_FACTOR = 0.95


class TableSource(NamedTuple):
    """A table that the reader can download."""

    stem: str
    description: str
    table: pd.DataFrame
    p_values: pd.Series
    """Of a table that is too large, the rows with the smallest of these are kept."""


class Download(NamedTuple):
    """A link to a table."""

    file_name: str
    description: str
    uri: str
    omission: str
    """The rows that were left out, or "" if the table is complete."""


def build_downloads(sources: list[TableSource], max_size: int) -> list[Download]:
    """Return a link for each source. What a small table leaves of its share goes to larger ones."""
    downloads: dict[int, Download] = {}
    for index in sorted(range(len(sources)), key=lambda index: sources[index].table.size):
        downloads[index] = _fit_table(sources[index], max_size // (len(sources) - len(downloads)))
        max_size -= len(downloads[index].uri)
    return [downloads[index] for index in range(len(sources))]


def _fit_table(source: TableSource, max_size: int) -> Download:
    """Return as many rows as fit in `max_size` bytes."""
    table = source.table
    order = np.argsort(source.p_values.to_numpy(), kind="stable")

    def encode_rows(row_count: int, max_plain_size: int) -> tuple[str, str]:
        return _encode_table(source.stem, table.iloc[np.sort(order[:row_count])], max_plain_size)

    # A probe keeps the time independent of the rows that cannot fit.
    row_count = len(table)
    if row_count > _PROBE_ROW_COUNT:
        probe_size = len(encode_rows(_PROBE_ROW_COUNT, 0)[1])
        row_count = min(row_count, int(1.2 * _PROBE_ROW_COUNT * max_size / probe_size))
    while True:
        file_name, uri = encode_rows(row_count, min(max_size, _MAX_PLAIN_SIZE))
        if len(uri) <= max_size or not row_count:
            break
        row_count = int(_SHRINK_FACTOR * row_count * max_size / len(uri))
    omission = ""
    if row_count < len(table):
        omission = (
            f"Of {len(table):,} rows, only the {row_count:,} of the most significant results fit "
            "in this page. Ask its author for the others."
        )
    return Download(file_name, source.description, uri, omission)


def _encode_table(stem: str, table: pd.DataFrame, max_plain_size: int) -> tuple[str, str]:
    """Return a file name and a data URI."""
    # Without a byte order mark, Excel misreads labels that are not ASCII.
    content = format_table(table).encode("utf-8-sig")
    plain_uri = f"data:text/tab-separated-values;base64,{b64encode(content).decode()}"
    if len(plain_uri) <= max_plain_size:
        return f"{stem}.tsv", plain_uri
    buffer = BytesIO()
    with ZipFile(buffer, "w") as archive:
        archive.writestr(ZipInfo(f"{stem}.tsv"), content, ZIP_DEFLATED)
    return f"{stem}.zip", f"data:application/zip;base64,{b64encode(buffer.getvalue()).decode()}"
