"""Log messages, warnings and progress bars, which follow Scanpy's verbosity setting."""

from __future__ import annotations

import os
import sys
import time
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import Any

import numpy as np
from tqdm import tqdm
from tqdm.std import TqdmDefaultWriteLock

from .messages import format_option
from .scanpy_settings import WARNING_VERBOSITY, get_log_file, get_verbosity

_PROGRESS_DELAY_SECONDS = 1.5
_INFO_VERBOSITY = 2
# The separator keeps a sibling such as `scdensmap_analysis.py` from matching the prefix.
_PACKAGE_PATH_PREFIX = f"{Path(__file__).parents[1]}{os.sep}"
_LOGGED_NOTICES: ContextVar[set[str]] = ContextVar("logged_notices")


class _ProgressBar(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # tqdm's monitor thread would outlive the bar


# tqdm's default lock includes a multiprocessing lock, whose resource tracker is a new process.
_ProgressBar.set_lock(TqdmDefaultWriteLock.th_lock)


def log_info(message: str, min_verbosity: int = _INFO_VERBOSITY) -> None:
    """Write `message` to Scanpy's log file if its verbosity is at least `min_verbosity`."""
    if get_verbosity() >= min_verbosity:
        print(message, file=get_log_file(), flush=True)


def log_notice(message: str) -> None:
    """Report an automatic choice to the user, unless Scanpy's verbosity is "error"."""
    logged_notices = _LOGGED_NOTICES.get(set())
    if message not in logged_notices:
        logged_notices.add(message)
        log_info(message, WARNING_VERBOSITY)


@contextmanager
def suppress_repeated_notices() -> Iterator[None]:
    """Log each notice once, even if several tools make the same choice."""
    token = _LOGGED_NOTICES.set(set())
    try:
        yield
    finally:
        _LOGGED_NOTICES.reset(token)


def warn_user(message: str) -> None:
    """Issue a `UserWarning` that is attributed to the first caller outside this package."""
    warnings.warn(message, UserWarning, skip_file_prefixes=(_PACKAGE_PATH_PREFIX,))


def warn_unused_options(values: Mapping[str, Any], reason: str, **defaults: Any) -> None:
    """Warn that the options in `values` have no effect, if they differ from their `defaults`.

    An option that is missing from `defaults` has the default None.
    """
    names = [
        format_option(name)
        for name, value in values.items()
        if not np.array_equal(value, np.asarray(defaults.get(name)))
    ]
    if names:
        verb = "has" if len(names) == 1 else "have"
        warn_user(f"{' and '.join(names)} {verb} no effect, because {reason}.")


@contextmanager
def track_progress(name: str, total: int, unit: str = "epoch") -> Iterator[Callable[[int], object]]:
    """Yield a callback that takes a count of finished units.

    A run longer than `_PROGRESS_DELAY_SECONDS` shows a progress bar in a terminal or a notebook.
    """
    log_info(f"computing {name}")
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    is_disabled = not is_interactive or get_verbosity() < WARNING_VERBOSITY
    start_time = time.perf_counter()
    with _ProgressBar(
        total=total, desc=name, unit=unit, delay=_PROGRESS_DELAY_SECONDS, disable=is_disabled
    ) as progress_bar:
        yield progress_bar.update
    log_info(f"    finished ({time.perf_counter() - start_time:.1f} s)")
