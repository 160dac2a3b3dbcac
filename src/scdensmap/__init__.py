"""Density-preserving embeddings, and tests of variability, for Scanpy."""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from . import get, pl, pp, tl
    from ._report.api import write_report

__version__ = "0.8.0"
__all__ = ["get", "pl", "pp", "tl", "write_report"]


def __getattr__(name: str) -> Any:
    """Import a namespace on first use, so that the command's `--help` need not load Scanpy."""
    if name == "write_report":
        return import_module("._report.api", __name__).write_report
    if name in __all__:
        return import_module(f".{name}", __name__)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
