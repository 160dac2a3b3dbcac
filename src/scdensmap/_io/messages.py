"""Formatting of the lists and option names that occur in error messages and warnings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

_MAX_LISTED_NAMES = 5
_CLI_FLAGS: ContextVar[Mapping[str, str] | None] = ContextVar("cli_flags", default=None)


def format_list(names: Sequence[str]) -> str:
    """Return "a, b and c". Names after the first `_MAX_LISTED_NAMES` are only counted."""
    items = list(names[:_MAX_LISTED_NAMES])
    if len(names) > len(items):
        items.append(f"{len(names) - len(items)} more")
    return items[0] if len(items) == 1 else f"{', '.join(items[:-1])} and {items[-1]}"


def format_option(name: str, value: object = None) -> str:
    """Return a parameter, with its `value` if given, as the active interface spells it.

    That is "`use_rep='X'`" in Python, and "--use-rep 'X'" inside `use_cli_flags`.
    """
    python_spelling = f"`{name}`" if value is None else f"`{name}={value!r}`"
    flags = _CLI_FLAGS.get()
    if flags is None:
        return python_spelling
    if name not in flags:
        return f"{python_spelling} (in Python only)"
    return flags[name] if value is None else f"{flags[name]} {value!r}"


def is_cli_active() -> bool:
    """Return whether messages are for the command, where advice to call a function is useless."""
    return _CLI_FLAGS.get() is not None


@contextmanager
def use_cli_flags(flags: Mapping[str, str]) -> Iterator[None]:
    """Make `format_option` use `flags`, which maps parameter names to command-line flags."""
    token = _CLI_FLAGS.set(flags)
    try:
        yield
    finally:
        _CLI_FLAGS.reset(token)
