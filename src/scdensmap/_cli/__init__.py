"""The `scdensmap` command. Its libraries are imported after parsing, so that `--help` is fast."""

from __future__ import annotations

import gc
import io
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pkgutil import resolve_name

from .._io.messages import use_cli_flags
from .arguments import ParsedCommand, parse_command
from .interrupts import InterruptHandler, SignalInterrupt

_FUNCTION_NAMES = {
    "demo": f"{__name__}.demo:run_demo",
    "embed": f"{__name__}.pipeline:embed_file",
    "compare": f"{__name__}.pipeline:compare_file",
    "report": f"{__name__}.pipeline:report_file",
}
_SIGNAL_EXIT_STATUS_OFFSET = 128
# anndata imports these if they are installed, which adds a third to its import time. They serve
# only its lazy arrays, and the command reads its input into memory.
_UNUSED_PACKAGES = ("dask", "xarray")
# Imports and compilation allocate a million long-lived objects, which each collection rescans.
_ALLOCATIONS_PER_COLLECTION = 200_000


def run_process() -> int:
    """Run the command as the only job of this process, and return its exit status."""
    gc.set_threshold(_ALLOCATIONS_PER_COLLECTION)
    for name in _UNUSED_PACKAGES:
        sys.modules.setdefault(name, None)  # type: ignore[arg-type]
    status = main()
    gc.freeze()  # The interpreter then exits without collecting these objects.
    return status


def main(arguments: Sequence[str] | None = None) -> int:
    """Run the command, and return its exit status."""
    command = parse_command(arguments)
    try:
        _write_stdout(_run_command(command))
    except SignalInterrupt as interrupt:
        _print_message(f"Stopped by {interrupt.received_signal.name}. No file was changed.")
        return _SIGNAL_EXIT_STATUS_OFFSET + interrupt.received_signal
    except (ValueError, OSError, ImportError, MemoryError, RuntimeError) as error:
        _print_message(error)
        return 1
    return 0


def _run_command(command: ParsedCommand) -> str:
    """Run a subcommand, and return its text for stdout."""
    with (
        InterruptHandler().handle_signals() as interrupt_handler,
        warnings.catch_warnings(),
        use_cli_flags(command.flags),
        _translate_cache_error(),
    ):
        warnings.showwarning = _show_warning
        return resolve_name(_FUNCTION_NAMES[command.name])(interrupt_handler, **command.options)


@contextmanager
def _translate_cache_error() -> Iterator[None]:
    """Explain that Scanpy fails on import if numba finds no writable cache directory."""
    try:
        yield
    except RuntimeError as error:
        if "cannot cache function" not in str(error):
            raise
        raise RuntimeError(
            "Scanpy cannot be imported, because numba has no writable cache directory. Set the "
            "environment variable NUMBA_CACHE_DIR to one."
        ) from error


def _write_stdout(text: str) -> None:
    """Write `text` as UTF-8 with LF line endings, so that every platform gets the same bytes."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(encoding="utf-8", newline="\n")
    print(text, end="", flush=True)


def _print_message(message: object) -> None:
    """Print `message` to stderr, as a single line."""
    print("scdensmap:", *str(message).split(), file=sys.stderr)


def _show_warning(message: object, category: type, *_: object, **__: object) -> None:
    if category is UserWarning:  # the other categories are meant for developers
        _print_message(message)
