"""Imports that are deferred until their first use, because an embedding does not need them."""

from __future__ import annotations

from functools import cached_property
from pkgutil import resolve_name
from typing import Any


def import_lazily(name: str) -> Any:
    """Return a proxy that imports "module" or "module:function" when it is first used.

    The proxy forwards attribute access and calls. It cannot be used as a type.
    """
    return _LazyImport(name)


class _LazyImport:
    def __init__(self, name: str) -> None:
        self._name = name

    @cached_property
    def _target(self) -> Any:
        return resolve_name(self._name)

    def __getattr__(self, attribute: str) -> Any:
        if attribute.startswith("_"):  # `pickle` and `inspect` probe for special names.
            raise AttributeError(attribute)
        return getattr(self._target, attribute)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._target(*args, **kwargs)
