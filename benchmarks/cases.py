"""The command line of the benchmarks that repeat named cases on a source of real cells."""

from __future__ import annotations

import argparse
import re
from collections.abc import Callable, Mapping
from pathlib import Path

import anndata as ad

from benchmarks import harness
from tests.simulators.counts import load_pbmc
from tests.simulators.designs import CellSource


def print_case_table[Case](
    description: str,
    cases: Mapping[str, Case],
    score_case: Callable[[Case, CellSource, int], harness.Row],
    n_genes: int,
) -> None:
    """Parse the command line, and print `score_case(case, source, n_repeats)` for each case."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("counts_path", nargs="?", type=Path, metavar="COUNTS")
    parser.add_argument("--repeats", type=int, default=100)
    parser.add_argument("--cases", type=re.compile, default="", metavar="REGEX")
    args = parser.parse_args()
    adata = ad.read_h5ad(args.counts_path) if args.counts_path else load_pbmc()
    source = CellSource(adata, n_genes)
    harness.print_table(
        {"Case": name, **score_case(case, source, args.repeats)}
        for name, case in cases.items()
        if args.cases.search(name)
    )
