"""Conversion of `anndata.acc` accessors to the names that the public functions work with."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import wraps
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from anndata import acc

from .counts.slots import find_rna_modality
from .lazy import load_lazy_annotations
from .representation import Representation, unwrap_scalar
from .scanpy_settings import is_version_1_preset

type NameOrAccessor = str | Any
"""A key, or an accessor such as `A.obs["cell_type"]`. A function's body receives only keys."""
type _Accessor = acc.AdRef | acc.RefAcc


@dataclass(frozen=True)
class CellVector:
    """The values of an accessor that no name can express, such as `A.obsm["X_pca"][:, 0]`."""

    title: str
    values: pd.Series


class _Slot(NamedTuple):
    """What an accessor refers to."""

    kind: str
    """A key of `_EXAMPLES`, or "" if no parameter takes this accessor."""
    key: str = ""


_EXAMPLES = {
    "obs": "A.obs['name']",
    "var": "A.var['name']",
    "obsm": "A.obsm['name']",
    "obsp": "A.obsp['connectivities']",
    "layers": "A.layers['name']",
    "uns": "A.uns['name']",
    "vector": "A.X[:, 'gene']",
}
SLOT_KINDS: Mapping[str, tuple[str, ...]] = {
    "basis": ("obsm",),
    "batch_key": ("obs",),
    "color": ("obs", "vector"),
    "condition_key": ("obs",),
    "counts_layer": ("layers",),
    "covariates": ("obs",),
    "gene_symbols": ("var",),
    "groupby": ("obs",),
    "init_pos": ("obsm",),
    "key": ("uns",),
    "key_added": ("uns",),
    "labels": ("obs",),
    "layer": ("layers",),
    "mask_obs": ("obs",),
    "mask_var": ("var",),
    "neighbors_key": ("uns", "obsp"),
    "sample_key": ("obs",),
    "scale_by": ("obs",),
    "split_by": ("obs",),
    "trend_key": ("obs",),
    "use_rep": ("obsm", "layers"),
}
"""The kinds of slot that each parameter can name. A parameter means the same in every function."""
# These tools also store a result under `key_added` outside `uns`.
_OUTPUT_KINDS = {"densmap": "obsm", "densne": "obsm", "project": "obsm", "local_variability": "obs"}
_LIST_PARAMETERS = {"basis", "color", "covariates", "labels"}


def accept_accessors(namespace: dict[str, Any]) -> None:
    """Make each function in a public module's `__all__` take accessors and lazily read objects.

    Pass the module's `globals()`.
    """
    for name in namespace["__all__"]:
        namespace[name] = _wrap_function(namespace[name])
        namespace[name].__module__ = namespace["__name__"]  # Pickle looks the function up there.


def _wrap_function(function: Callable[..., Any]) -> Callable[..., Any]:
    parameter_names = list(signature(function).parameters)
    # In `tl.project`, the slots that are read must exist in the reference.
    object_name = "reference" if "query" in parameter_names else "adata"
    kinds_by_parameter = dict(SLOT_KINDS)
    if function.__name__ in _OUTPUT_KINDS:
        kinds_by_parameter["key_added"] = (_OUTPUT_KINDS[function.__name__], "uns")

    @wraps(function)
    def call_with_names(*args: Any, **kwargs: Any) -> Any:
        for value in (*args, *kwargs.values()):
            load_lazy_annotations(value)
        positional = dict(zip(parameter_names, args, strict=False))
        adata = (positional | kwargs).get(object_name)
        if hasattr(adata, "obs"):  # Otherwise `function` reports the wrong argument.
            for arguments in positional, kwargs:
                for name in arguments:
                    if kinds := kinds_by_parameter.get(name):
                        arguments[name] = _convert_argument(adata, name, arguments[name], kinds)
        return function(*positional.values(), *args[len(positional) :], **kwargs)

    return call_with_names


def _convert_argument(adata: Any, parameter: str, value: Any, kinds: tuple[str, ...]) -> Any:
    """Return `value` with each accessor replaced by the name of its slot."""
    if parameter in _LIST_PARAMETERS and isinstance(value, list | tuple | pd.Index | np.ndarray):
        return [_convert_argument(adata, parameter, item, kinds) for item in value]
    accessor = _parse_path(value) if isinstance(value, str) else value
    if not isinstance(accessor, acc.AdRef | acc.RefAcc):
        return value
    kind, key = _find_slot(accessor)
    is_missing = parameter != "key_added" and not _is_present(adata, accessor)
    if isinstance(value, str) and (is_missing or kind not in kinds):
        return value  # A name such as "var.score" only resembles a path.
    if is_missing:
        raise ValueError(f"`{parameter}={accessor!r}` is missing from the object. Check its key.")
    if kind not in kinds:
        examples = " or ".join(f"`{_EXAMPLES[name]}`" for name in kinds)
        raise ValueError(f"`{parameter}` takes an accessor such as {examples}, not `{accessor!r}`.")

    if parameter == "use_rep":
        return Representation.from_name(adata, accessor).use_rep
    if kind == "vector":
        return CellVector(key, _read_vector(adata, accessor))
    if _get_container(accessor).scope is not None:
        return _find_modality_key(adata, parameter, accessor)
    return _find_graph_record(adata, key) if kind == "obsp" else key


def _parse_path(path: str) -> _Accessor | None:
    """Return the accessor for a string such as "obs.cell_type", under Scanpy's version 2 preset.

    Scanpy then refuses plain names. Here they stay valid, so that existing programs run.
    """
    # For other prefixes, such as "container.", `resolve` can fail even with `strict=False`.
    is_path = path.startswith("X[") or path.partition(".")[0] in acc.A.ATTRS
    if is_path and not is_version_1_preset():
        return acc.A.resolve(path, strict=False)
    return None


def _get_container(accessor: _Accessor) -> Any:
    return accessor.acc if isinstance(accessor, acc.AdRef) else accessor


def _is_present(adata: Any, accessor: _Accessor) -> bool:
    container = _get_container(accessor)
    if hasattr(adata, "mod") and isinstance(container, acc.LayerAcc) and container.scope is None:
        return False  # Only the modalities of a MuData have layers.
    return container.isin(adata, getattr(accessor, "idx", None))


def _find_slot(accessor: _Accessor) -> _Slot:
    match accessor:
        case acc.AdRef(acc.MetaAcc(dim=dim), str(key)):
            return _Slot(dim, key)
        case acc.AdRef(acc.LayerAcc(k=layer), (slice(), str(gene))):
            return _Slot("vector", gene if layer is None else f"{gene} ({layer})")
        case acc.AdRef() if list(accessor.dims) == ["obs"]:
            return _Slot("vector", repr(accessor).removeprefix("A."))
        case acc.LayerAcc(k=layer):
            return _Slot("layers", "X" if layer is None else layer)
        case acc.MultiAcc(dim="obs", k=key):
            return _Slot("obsm", key)
        case acc.GraphAcc(dim="obs", k=key):
            return _Slot("obsp", key)
        case acc.ItemAcc(path=(key,)):
            return _Slot("uns", key)
    return _Slot("")


def _read_vector(adata: Any, accessor: Any) -> pd.Series:
    """Return a value for each cell. Those that a MuData's modality lacks are missing."""
    source = accessor.acc.container(adata)
    values = accessor.acc.get(adata, accessor.idx)
    if not isinstance(values, pd.api.extensions.ExtensionArray):
        values = np.asarray(values)
    vector = pd.Series(values, source.obs_names)
    return vector if source is adata else vector.reindex(adata.obs_names)


def _find_modality_key(adata: Any, parameter: str, accessor: _Accessor) -> str:
    """Return the name under which a MuData's tools find a slot of one of its modalities."""
    kind, key = _find_slot(accessor)
    modality = getattr(_get_container(accessor).scope, "mod", None)
    if modality is not None and kind == "obs":
        if f"{modality}:{key}" not in adata.obs:
            raise ValueError(
                f"`{parameter}={accessor!r}` must also be in the MuData's own `obs`, as "
                f"'{modality}:{key}'. Call its `pull_obs()` first."
            )
        return f"{modality}:{key}"
    if modality is not None and kind in {"var", "layers"} and modality == find_rna_modality(adata):
        return key
    raise ValueError(
        f"`{parameter}={accessor!r}` refers into a nested object. Pass that object to the "
        "function, or copy the slot to the outer object."
    )


def _find_graph_record(adata: Any, weights_key: str) -> str:
    """Return the key in `uns` of the graph whose connectivities are `obsp[weights_key]`."""
    for key in [weights_key, "neighbors", *adata.uns]:  # This is Scanpy's order of precedence.
        record = adata.uns.get(key)
        default = "connectivities" if key == "neighbors" else None
        is_record = isinstance(record, Mapping)
        if is_record and unwrap_scalar(record.get("connectivities_key", default)) == weights_key:
            return key
    raise ValueError(
        f"`obsp[{weights_key!r}]` is not the connectivities of a graph that `uns` records. Pass "
        "those as `neighbors_key`, or run `dm.pp.neighbors(adata)`."
    )
