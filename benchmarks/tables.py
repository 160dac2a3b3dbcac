"""Regenerate the tables of docs/benchmarks.md.

    python -m benchmarks.tables DATA_DIRECTORY [--only NAME ...]

Each table follows a line such as "`COMMAND` <!-- timed table: NAME -->". The command runs in bash
with `DATA` set to DATA_DIRECTORY, and the Markdown that it prints replaces the table. Timed tables
run first, one at a time. Untimed tables then run in parallel, with one thread each. Within each
phase, the order is that of the page.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import sys
import time
from functools import partial
from multiprocessing.pool import ThreadPool
from pathlib import Path
from typing import NamedTuple

from joblib import cpu_count

_ROOT = Path(__file__).resolve().parents[1]
PAGE_PATH = _ROOT / "docs" / "benchmarks.md"
_TABLE_PATTERN = re.compile(
    r"^`(?P<command>.+)` <!-- (?P<phase>timed|untimed) table: (?P<name>[\w-]+) -->\n"
    r"(?P<output>(?:\n*\|.*\n)*)",
    re.MULTILINE,
)
_THREAD_LIMIT_VARIABLES = (
    "LOKY_MAX_CPU_COUNT",  # limits `joblib.cpu_count`, which is the default of `n_jobs`
    "NUMBA_NUM_THREADS",
    "OMP_NUM_THREADS",
    "OPENBLAS_NUM_THREADS",
    "RAYON_NUM_THREADS",
)


class Table(NamedTuple):
    """A generated part of the page. `phase` is "timed" or "untimed"."""

    phase: str
    name: str
    command: str


def read_tables(page_path: Path) -> list[Table]:
    """Return the tables of the page, in order."""
    matches = _TABLE_PATTERN.finditer(page_path.read_text("utf-8"))
    return [Table(*match.group(*Table._fields)) for match in matches]


def write_table(page_path: Path, name: str, output: str) -> None:
    """Replace the table `name` with `output`. Edits made to the page during the run are kept."""
    page = page_path.read_text("utf-8")
    (match,) = (match for match in _TABLE_PATTERN.finditer(page) if match["name"] == name)
    start, end = match.span("output")
    text = f"\n{output}\n" if output else ""
    page_path.write_text(page[:start] + text + page[end:], "utf-8")


def run_command(data_directory: Path, table: Table) -> tuple[Table, str]:
    """Return `table` and the table rows that its command prints, or "" if the command failed."""
    # An inherited thread limit would slow the peers of a timed table.
    environment = {
        name: value for name, value in os.environ.items() if name not in _THREAD_LIMIT_VARIABLES
    }
    if table.phase == "untimed":
        environment |= dict.fromkeys(_THREAD_LIMIT_VARIABLES, "1")
    environment |= {
        "DATA": str(data_directory.resolve()),
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]]),
        "PYTHONIOENCODING": "utf-8",
    }
    start_time = time.perf_counter()
    process = subprocess.run(
        ["bash", "-e", "-c", table.command],
        cwd=_ROOT,
        env=environment,
        stdout=subprocess.PIPE,
        encoding="utf-8",
        check=False,
    )
    seconds = time.perf_counter() - start_time
    summary = f"{table.name}: exit status {process.returncode} after {seconds:.0f} s"
    print(f"{summary}\n{process.stdout}", flush=True)
    # Other lines would end the table for `_TABLE_PATTERN`, and survive the next run.
    output = re.sub(r"(?m)^[^|\n].*\n?", "", process.stdout).strip()
    return table, output if process.returncode == 0 else ""


def update_page(page_path: Path, tables: list[Table], data_directory: Path) -> list[str]:
    """Regenerate `tables`, and return the names of those that failed or were interrupted.

    A table that fails is emptied, so that an earlier run's figures cannot pass for this run's.
    """
    missing_names = [table.name for table in tables]
    try:
        for phase, process_count in ("timed", 1), ("untimed", cpu_count()):
            phase_tables = [table for table in tables if table.phase == phase]
            with ThreadPool(process_count) as pool:
                results = pool.imap_unordered(partial(run_command, data_directory), phase_tables)
                for table, output in results:
                    write_table(page_path, table.name, output)
                    if output:
                        missing_names.remove(table.name)
    except KeyboardInterrupt:
        print("Interrupted.", file=sys.stderr)
    return missing_names


def main() -> None:
    """Update the page, and exit with status 1 if a table was not regenerated."""
    tables = read_tables(PAGE_PATH)
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path)
    parser.add_argument(
        "--only",
        nargs="+",
        choices=["timed", "untimed", *(table.name for table in tables)],
        default=["timed", "untimed"],
        metavar="NAME",
        help="phases or tables: %(choices)s",
    )
    args = parser.parse_args()
    if not args.data_directory.is_dir():
        parser.error(f"{args.data_directory} is not a directory.")
    selected_tables = [table for table in tables if {table.phase, table.name} & set(args.only)]
    if missing_names := update_page(PAGE_PATH, selected_tables, args.data_directory):
        sys.exit(f"Some tables were not regenerated. Repeat with --only {' '.join(missing_names)}")


if __name__ == "__main__":
    main()
