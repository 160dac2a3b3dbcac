"""The options of a call to a public tool. The tool's signature is their only declaration."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from inspect import Parameter, signature
from typing import Any

from .reporting import warn_unused_options
from .validation import DEFAULT_MAXIMUM, check_integer, check_number


@dataclass(frozen=True)
class Options:
    """The unvalidated values of a tool's optional parameters, and their defaults."""

    values: Mapping[str, Any]
    defaults: Mapping[str, Any]

    @classmethod
    def from_call(cls, tool: Callable[..., object], arguments: Mapping[str, Any]) -> Options:
        """Return the options of `tool(**arguments)`. An unknown name raises `TypeError`."""
        tool_signature = signature(tool)
        tool_signature.bind_partial(**arguments)
        defaults = {
            name: parameter.default
            for name, parameter in tool_signature.parameters.items()
            if parameter.default is not Parameter.empty
        }
        values = {name: arguments.get(name, default) for name, default in defaults.items()}
        return cls(values, defaults)

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    def is_auto(self, name: str) -> bool:
        """Return whether the option is the string "auto"."""
        return isinstance(self[name], str) and self[name] == "auto"

    def read_number(
        self,
        name: str,
        minimum: float = 0,
        maximum: float = DEFAULT_MAXIMUM,
        *,
        exclude_minimum: bool = False,
    ) -> float:
        """Return the option, validated by `check_number`."""
        return check_number(name, self[name], minimum, maximum, exclude_minimum=exclude_minimum)

    def read_integer(self, name: str, minimum: int, maximum: float = DEFAULT_MAXIMUM) -> int:
        """Return the option, validated by `check_integer`."""
        return check_integer(name, self[name], minimum, maximum)

    def warn_unused(self, names: Iterable[str], reason: str) -> None:
        """Warn that these options have no effect, if they differ from their defaults."""
        values = {name: self[name] for name in names}
        warn_unused_options(values, reason, **{name: self.defaults[name] for name in values})
