"""`benchmarks/tables.py` rewrites the tables of a page, and nothing else."""

import re
import runpy
import shutil
from types import SimpleNamespace

import pytest

from tests.helpers import ROOT

needs_bash = pytest.mark.skipif(not shutil.which("bash"), reason="The commands run in bash.")


@pytest.fixture(scope="module")
def tables_module():
    return SimpleNamespace(**runpy.run_path(str(ROOT / "benchmarks" / "tables.py")))


def format_section(phase, name, command, output="\n| stale |\n|---|\n\n| second |\n"):
    marker = f"<!-- {phase} table: {name} -->"
    return f"`{command}` {marker}\n{output}\nText after {name}.\n\n| Not generated |\n\n"


def update_page(tables_module, directory, *sections):
    """Return the page after a run, and the names of the tables that were not regenerated."""
    page_path = directory / "page.md"
    page_path.write_text("".join(format_section(*section) for section in sections), "utf-8")
    missing_names = tables_module.update_page(
        page_path, tables_module.read_tables(page_path), directory
    )
    return page_path.read_text("utf-8"), missing_names


@needs_bash
def test_failure_empties_only_its_own_table(tables_module, tmp_path):
    failing = "timed", "failing", "echo '| partial |'; exit 3"
    passing = "timed", "passing", r"printf '%s\n' 'A log message' '| 2× \1 |' '' '| b |' ''"
    page, missing_names = update_page(tables_module, tmp_path, failing, passing)
    expected_output = "\n| 2× \\1 |\n\n| b |\n"
    assert page == format_section(*failing, "") + format_section(*passing, expected_output)
    assert missing_names == ["failing"]


@needs_bash
def test_timed_tables_are_written_first_and_have_no_thread_limit(
    tables_module, tmp_path, monkeypatch
):
    monkeypatch.setenv("OMP_NUM_THREADS", "7")
    count_stale_tables = 'echo "| $(grep -c "^| stale" "$DATA"/page.md) ${OMP_NUM_THREADS:-all}"'
    untimed, timed = ((phase, phase, count_stale_tables) for phase in ("untimed", "timed"))
    page, missing_names = update_page(tables_module, tmp_path, untimed, timed)
    assert page == format_section(*untimed, "\n| 1 1\n") + format_section(*timed, "\n| 2 all\n")
    assert not missing_names


def test_every_table_of_the_page_has_a_unique_name_and_a_benchmark(tables_module):
    tables = tables_module.read_tables(tables_module.PAGE_PATH)
    marker_count = tables_module.PAGE_PATH.read_text("utf-8").count("<!--")
    assert len({table.name for table in tables}) == marker_count > 0
    for table in tables:
        module = re.match(r"python -m benchmarks\.(\w+)", table.command)[1]
        assert (ROOT / "benchmarks" / f"{module}.py").exists(), table.name
