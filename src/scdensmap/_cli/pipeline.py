"""The subcommands for a file: each reads it, runs its steps, and writes the outputs."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
from anndata import AnnData

from .. import get
from .._io.table_text import format_table
from .._lazy import import_lazily
from .._report.api import write_report
from . import stores, writer
from .arguments import Analysis, Paths
from .changes import find_changed_elements, take_slot_snapshot
from .interrupts import InterruptHandler
from .output_paths import Writer, check_paths_not_nested, prepare_output_path, write_outputs
from .steps import Steps

plots = import_lazily("scdensmap._cli.plots")


def embed_file(interrupt_handler: InterruptHandler, paths: Paths, analysis: Analysis) -> str:
    """Write a copy of the input with an embedding. Return the text for stdout."""
    assert paths.output_path is not None
    stores.check_store_path(paths.output_path)
    adata = _read_input(interrupt_handler, paths)
    input_snapshot = take_slot_snapshot(adata)
    Steps(adata, analysis).run_all()

    changed_elements = find_changed_elements(adata, input_snapshot)
    writers: dict[Path, Writer] = {
        paths.output_path: partial(writer.write_adata, adata, changed_elements, paths.input_path)
    }
    if paths.plot_path:  # after the output, because plotting stores its colors in `adata`
        groupby = (analysis.comparison_options or {}).get("groupby")
        keys = dict.fromkeys([analysis.embedding_options.get("scale_by"), groupby])
        columns = [key for key in keys if key and key in adata.obs]
        writers[paths.plot_path] = partial(
            plots.save_embedding_plot, adata, analysis.method, columns
        )
    text = _format_stdout(adata, paths, analysis)
    write_outputs(writers | _build_table_writers(adata, paths), paths.input_path, interrupt_handler)
    stores.reconsolidate_parent_groups(paths.output_path)
    return text


def compare_file(interrupt_handler: InterruptHandler, paths: Paths, analysis: Analysis) -> str:
    """Write the tables of a comparison, without an embedding. Return the text for stdout."""
    adata = _read_input(interrupt_handler, paths)
    Steps(adata, analysis).run_all()
    text = _format_stdout(adata, paths, analysis)
    write_outputs(_build_table_writers(adata, paths), paths.input_path, interrupt_handler)
    return text


def report_file(interrupt_handler: InterruptHandler, paths: Paths, analysis: Analysis) -> str:
    """Write the HTML report, after computing the results that the input lacks. Return ""."""
    assert paths.output_path is not None
    _check_suffix(paths.output_path, ".html", ".htm")
    plots.select_headless_backend()
    adata = _read_input(interrupt_handler, paths)
    Steps(adata, analysis, is_report=True).run_all()
    options: dict[str, Any] = {"title": f"Cell-to-cell variability: {paths.input_path.name}"}
    options |= analysis.report_options
    writers: dict[Path, Writer] = {
        paths.output_path: partial(write_report, adata, basis=analysis.method, **options)
    }
    write_outputs(writers | _build_table_writers(adata, paths), paths.input_path, interrupt_handler)
    return ""


def _check_suffix(path: Path, *suffixes: str) -> None:
    """Raise ValueError for another suffix. This keeps `--force` from replacing a data file."""
    if path.suffix.lower() not in suffixes:
        raise ValueError(f"{path} must end in {suffixes[0]}.")


def _read_input(interrupt_handler: InterruptHandler, paths: Paths) -> AnnData:
    """Read the input, after checking that every output can be written."""
    stores.check_store_path(paths.input_path)
    if paths.plot_path:
        plots.select_headless_backend()
        plots.check_plot_suffix(paths.plot_path)
    table_paths = [path for path in (paths.table_path, paths.gene_table_path) if path]
    for path in table_paths:
        _check_suffix(path, ".tsv")
    if len({path.resolve() for path in table_paths}) < len(table_paths):
        raise ValueError("--table and --gene-table must name different files.")
    output_paths = [path for path in (paths.output_path, paths.plot_path, *table_paths) if path]
    check_paths_not_nested([paths.input_path, *output_paths])
    for path in output_paths:
        prepare_output_path(path, force=paths.force)
    adata = stores.read_adata(paths.input_path)
    interrupt_handler.raise_if_interrupted()
    return adata


def _format_stdout(adata: AnnData, paths: Paths, analysis: Analysis) -> str:
    """Return the table of the comparison, if there is one and it is not written to a file."""
    is_printed = analysis.comparison_options is not None and paths.table_path is None
    return format_table(get.variability_df(adata)) if is_printed else ""


def _build_table_writers(adata: AnnData, paths: Paths) -> dict[Path, Writer]:
    readers: dict[Path | None, Callable[[AnnData], pd.DataFrame]] = {
        paths.table_path: get.variability_df,
        paths.gene_table_path: get.variability_genes_df,
    }
    return {path: partial(_write_table, read(adata)) for path, read in readers.items() if path}


def _write_table(table: pd.DataFrame, path: Path) -> None:
    path.write_bytes(format_table(table).encode())
