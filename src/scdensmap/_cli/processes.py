"""Child processes that never outlive the command."""

from __future__ import annotations

import multiprocessing
import os
import signal
import sys
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.process import BaseProcess
from typing import Any, NoReturn

from .interrupts import TERMINATION_SIGNALS


@contextmanager
def start_child_process(
    function: Callable[..., object], *arguments: object
) -> Iterator[BaseProcess]:
    """Run `function` in a process that ignores warnings, and is killed when the block exits."""
    context: Any = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
    process = context.Process(target=_run_in_child, args=(function, arguments))
    try:
        # Python warns about forking with threads, but they are idle and the child never uses them.
        with warnings.catch_warnings(action="ignore"):
            process.start()
        yield process
    finally:
        if process.pid:
            process.kill()
            process.join()


def _run_in_child(function: Callable[..., object], arguments: tuple[object, ...]) -> None:
    for signal_number in TERMINATION_SIGNALS:  # the parent handles them, and kills this process
        signal.signal(signal_number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent_process, daemon=True).start()
    warnings.simplefilter("ignore")
    function(*arguments)


def _exit_with_parent_process() -> NoReturn:
    """Exit when the parent does, since a parent that receives SIGKILL cannot stop this process."""
    parent_process = multiprocessing.parent_process()
    assert parent_process is not None
    parent_process.join()
    os._exit(1)
