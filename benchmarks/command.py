"""Time `scdensmap embed` and `scdensmap report`, from the start of the process to its exit.

    python -m benchmarks.command FILE.npz COUNTS.h5ad

`embed` gets the PCs of FILE. `report` gets the raw counts of COUNTS with PCs added, and compares
`condition` within each `cell_type`, paired by `donor`. Python's bytecode is cached in every run.
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory

import anndata as ad

from benchmarks import harness

_WARM_RUN_COUNT = 3
_REPORT_OPTIONS = ["--groupby=cell_type", "--condition-key=condition", "--sample-key=donor"]


def measure_run(arguments: list[object], cache_directory: Path) -> float:
    """Return the seconds that the command takes with the kernel cache in `cache_directory`."""
    environment = os.environ | {"NUMBA_CACHE_DIR": str(cache_directory)}
    environment.pop("PYTHONDONTWRITEBYTECODE", None)
    command = [sys.executable, "-m", "scdensmap", *map(str, arguments), "--force"]
    return harness.measure_seconds(
        partial(subprocess.run, command, env=environment, stdout=subprocess.DEVNULL, check=True)
    )


def measure_command(adata: ad.AnnData, arguments: list[object], cold_run_count: int) -> harness.Row:
    """Return the median times of the subcommand in `arguments`, with `adata` as its input."""
    with TemporaryDirectory() as directory:
        input_path = Path(directory, "in.h5ad")
        adata.write_h5ad(input_path)
        run_command = partial(measure_run, [*arguments, input_path])
        cache_directories = [Path(directory, str(run)) for run in range(cold_run_count)]
        cold_seconds = [run_command(path) for path in cache_directories]
        warm_seconds = [run_command(cache_directories[0]) for _ in range(_WARM_RUN_COUNT)]
    return {
        "Command": f"`scdensmap {arguments[0]}`",
        "Cells": f"{adata.n_obs:,}",
        "Seconds": f"{median(warm_seconds):.1f}",
        "With nothing compiled": f"{median(cold_seconds):.1f}",
    }


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("points_path", type=Path, metavar="FILE")
    parser.add_argument("counts_path", type=Path, metavar="COUNTS")
    args = parser.parse_args()
    points_adata = harness.make_labeled_adata(*harness.load_labeled_points(args.points_path))
    counts_adata = ad.read_h5ad(args.counts_path)
    harness.add_pcs(counts_adata)
    with TemporaryDirectory() as directory:
        embed_arguments = ["embed", "-o", Path(directory, "out.h5ad")]
        report_arguments = ["report", "-o", Path(directory, "out.html"), *_REPORT_OPTIONS]
        rows = [
            measure_command(points_adata, embed_arguments, cold_run_count=3),
            measure_command(counts_adata, report_arguments, cold_run_count=1),
        ]
    harness.print_table(rows)


if __name__ == "__main__":
    main()
