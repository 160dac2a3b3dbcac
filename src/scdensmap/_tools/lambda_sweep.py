"""`tl.lambda_sweep`."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, Literal

import pandas as pd
from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_backend
from .._io.embedding.densmap import DENSMAP
from .._io.embedding.densne import DENSNE
from .._io.embedding.request import MethodSpec, resolve_embedding_request
from .._io.embedding.sweep import resolve_lambdas, resolve_sweep_keys
from .._io.options import Options
from .._io.results.runs import store_sweep
from .._io.validation import check_choice
from ._embedding_common import run_sweep
from .densmap import densmap
from .densne import densne

_METHODS: dict[str, tuple[MethodSpec, Callable[..., object]]] = {
    "densmap": (DENSMAP, densmap),
    "densne": (DENSNE, densne),
}
_UNSUPPORTED_OPTIONS = ("dens_lambda", "scale_by", "copy")


def lambda_sweep(
    adata: AnnData,
    lambdas: Iterable[float] | None = None,
    *,
    method: Literal["densmap", "densne"] = "densmap",
    key_added: NameOrAccessor = "lambda_sweep",
    **kwargs: Any,
) -> pd.DataFrame:
    """Compute and score embeddings for several λ, sharing the work before the density phase.

    Each embedding is identical to the one that the method computes for that λ alone.

    Parameters
    ----------
    adata
        Cells with the inputs that `method` needs.
    lambdas
        The values of `dens_lambda`. By default 0 and those that ``"auto"`` tries.
    method
        The method to run.
    key_added
        The key of the results in `uns`, and their prefix in `obsm` and `obs`.
    **kwargs
        Other options of `tl.densmap` or `tl.densne`.

    Returns
    -------
    A row for each λ, in ascending order: ``dens_lambda``; ``density`` and ``recall``, as
    `tl.embedding_quality` computes them; ``chosen``, which is true for the λ that ``"auto"`` would
    select; and ``basis``, its key in `obsm`. With ``radius="biological"``, ``density`` is scored
    against the local variability, and a column ``spacing_error`` decides the choice instead.
    These slots are written:

    ``obsm["lambda_sweep_0"]``, ``obsm["lambda_sweep_1"]``, …
        The embeddings.
    ``obs["lambda_sweep_radius_original"]``
        The original radii, which are the same for every λ.
    ``obs["lambda_sweep_radius_graph"]``
        With ``radius="biological"`` only, the radii in the representation.
    ``uns["lambda_sweep"]``
        The table as ``scores``, with the ``params``.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> scores = dm.tl.lambda_sweep(adata, [0, 2])
    >>> scores["chosen"].tolist()
    [False, True]
    """
    spec, options = _resolve_method(method, kwargs)
    sweep_lambdas = resolve_lambdas(lambdas, options)
    keys = resolve_sweep_keys(adata, key_added, len(sweep_lambdas), options)
    with open_backend(kwargs.get("device", "cpu"), options["n_jobs"]) as backend:
        request = resolve_embedding_request(adata, spec, options, backend, sweep_lambdas)
        targets, sweep = run_sweep(request, backend)
    return store_sweep(adata, keys, request, targets, sweep)


def _resolve_method(method: object, kwargs: dict[str, Any]) -> tuple[MethodSpec, Options]:
    """Return the method's specification, and `kwargs` as the options of its tool."""
    spec, tool = _METHODS[check_choice("method", method, _METHODS)]
    for name in _UNSUPPORTED_OPTIONS:
        if name in kwargs:
            raise TypeError(f"`lambda_sweep` takes no `{name}`.")
    if "device" in kwargs and spec is DENSNE:
        raise TypeError("den-SNE runs on the CPU only. Omit `device`.")
    return spec, Options.from_call(tool, kwargs)
