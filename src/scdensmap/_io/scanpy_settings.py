"""Scanpy's settings. Importing Scanpy takes a second, so it is avoided while they are defaults."""

from __future__ import annotations

import os
import sys
from typing import Any

from .._lazy import import_lazily

scanpy = import_lazily("scanpy")

WARNING_VERBOSITY = 1


def _may_be_configured() -> bool:
    """Return whether the user imported Scanpy, or set one of its environment variables."""
    return "scanpy" in sys.modules or any(name.upper().startswith("SCANPY_") for name in os.environ)


def get_verbosity() -> int:
    """Return `settings.verbosity`."""
    return scanpy.settings.verbosity if _may_be_configured() else WARNING_VERBOSITY


def get_log_file() -> Any:
    """Return `settings.logfile`, which by default is stdout in a notebook, and otherwise stderr."""
    if _may_be_configured():
        return scanpy.settings.logfile
    return sys.stdout if "ipykernel" in sys.modules else sys.stderr


def is_version_1_preset() -> bool:
    """Return whether `settings.preset` is the default, that of Scanpy's version 1."""
    return not _may_be_configured() or scanpy.settings.preset is scanpy.Preset.ScanpyV1
