"""Imports follow the order of the packages, and the API page matches the docstrings."""

import ast
import runpy
from graphlib import TopologicalSorter
from importlib.util import resolve_name

import pytest

from tests.helpers import ROOT

NUMERIC_PACKAGES = [
    "_lazy",
    "_kernels",
    "_arrays",
    "_backend",
    "_neighbors",
    "_embedding",
    "_variability",
    "_projection",
]
PACKAGE_ORDER = [
    *NUMERIC_PACKAGES,
    "_io",
    "_tools",
    "get",
    "_plotting",
    "_report",
    "pp",
    "tl",
    "pl",
    "_cli",
]
ANNDATA_LIBRARIES = {"anndata", "scanpy", "mudata"}


def find_imports(source, package):
    """Return the absolute name of everything that `source`, a module of `package`, imports."""
    names = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            names.update(alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            module = resolve_name("." * node.level + (node.module or ""), package)
            names.update(f"{module}.{alias.name}" for alias in node.names)
    return names


def read_imports_by_module(root, directory):
    imports_by_module = {}
    for path in (root / directory).rglob("*.py"):
        parts = path.relative_to(root).with_suffix("").parts
        source = path.read_text("utf-8")
        imports_by_module[".".join(parts)] = find_imports(source, ".".join(parts[:-1]))
    return imports_by_module


def find_forbidden_imports(package, imported_names):
    later_packages = PACKAGE_ORDER[PACKAGE_ORDER.index(package) + 1 :]
    forbidden = {f"scdensmap.{name}" for name in later_packages}
    if package in NUMERIC_PACKAGES:
        forbidden |= ANNDATA_LIBRARIES
    prefixes = tuple(f"{name}." for name in forbidden)
    return {name for name in imported_names if f"{name}.".startswith(prefixes)}


@pytest.fixture(scope="module")
def source_imports():
    return read_imports_by_module(ROOT / "src", "scdensmap")


@pytest.mark.parametrize(
    "statement",
    [
        "import scanpy",
        "import anndata.io as io",
        "from scanpy import pp",
        "import scdensmap._io.labels",
        "from .. import tl",
        "def read_labels():\n    from .._io import labels",
    ],
)
def test_import_check_detects_each_import_form(statement):
    assert find_forbidden_imports("_embedding", find_imports(statement, "scdensmap._embedding"))


def test_packages_import_only_earlier_packages(source_imports):
    for module, imported_names in source_imports.items():
        package = module.split(".")[1]
        if package not in {"__init__", "__main__"}:
            assert not find_forbidden_imports(package, imported_names), module


def test_modules_have_no_import_cycle(source_imports):
    dependencies = {
        module: imported_names | {name.rpartition(".")[0] for name in imported_names}
        for module, imported_names in source_imports.items()
    }
    import_order = list(TopologicalSorter(dependencies).static_order())  # Raises `CycleError`.
    assert set(source_imports) <= set(import_order)


def test_tests_do_not_import_benchmarks():
    for module, imported_names in read_imports_by_module(ROOT, "tests").items():
        assert "benchmarks" not in {name.split(".")[0] for name in imported_names}, module


def test_api_page_matches_docstrings():
    page = runpy.run_path(str(ROOT / "docs" / "make_api.py"))["build_page"]()
    assert (ROOT / "docs" / "api.md").read_text("utf-8") == page, "Run `python docs/make_api.py`."
