"""Validation of the parameters that several tools share."""

from __future__ import annotations

import math
from collections.abc import Collection
from numbers import Integral, Real
from typing import Literal

import numpy as np
from anndata import AnnData

from .._neighbors.graph import MAX_CELLS
from .messages import format_option

type RandomState = int | np.random.Generator | np.random.RandomState | None
type ObjectiveName = Literal["default", "published"]
type RadiusName = Literal["graph", "biological"]

DEFAULT_MAXIMUM = 1e6


def check_number(
    name: str,
    value: object,
    minimum: float = 0,
    maximum: float = DEFAULT_MAXIMUM,
    *,
    exclude_minimum: bool = False,
) -> float:
    """Return `value` as a float, or raise if it is not a number from `minimum` to `maximum`."""
    if isinstance(value, Real) and not isinstance(value, bool):
        number = float(value)
        satisfies_minimum = number > minimum if exclude_minimum else number >= minimum
        if satisfies_minimum and number <= maximum:
            return number
    lower_limit = f"above {minimum:g}, up" if exclude_minimum else f"from {minimum:g}"
    raise ValueError(
        f"{format_option(name)} must be a number {lower_limit} to {maximum:,.10g}, not {value!r}."
    )


def check_integer(name: str, value: object, minimum: int, maximum: float = DEFAULT_MAXIMUM) -> int:
    """Return `value` as an int, or raise if it is not an integer from `minimum` to `maximum`."""
    if isinstance(value, Integral) and not isinstance(value, bool):
        integer = int(value)
        if minimum <= integer <= maximum:
            return integer
    limits = (
        f"of at least {minimum}" if maximum == math.inf else f"from {minimum} to {maximum:,.0f}"
    )
    raise ValueError(f"{format_option(name)} must be an integer {limits}, not {value!r}.")


def check_choice(name: str, value: object, allowed: Collection[str]) -> str:
    """Return `value`, or raise if it is not one of the `allowed` strings."""
    if isinstance(value, str) and value in allowed:
        return value
    raise ValueError(f"{format_option(name)} must be one of {list(allowed)}, not {value!r}.")


def resolve_seed(random_state: RandomState) -> int:
    """Return an integer seed, which can be stored and reproduces the run."""
    if random_state is None or isinstance(random_state, np.random.Generator):
        return int(np.random.default_rng(random_state).integers(2**31))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31 - 1))
    return check_integer("random_state", random_state, 0, 2**63 - 1)


def check_cell_count(adata: AnnData) -> None:
    """Raise unless `adata` is an AnnData or a MuData with 3 to `MAX_CELLS` cells."""
    if not all(hasattr(adata, slot) for slot in ("obs", "obsm", "obsp", "uns")):
        raise TypeError(f"Expected an AnnData or a MuData, not {type(adata).__name__}.")
    if not 3 <= adata.n_obs <= MAX_CELLS:
        raise ValueError(
            f"scdensmap needs from 3 to {MAX_CELLS:,} cells, and this object has {adata.n_obs:,}."
        )
