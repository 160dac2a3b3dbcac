"""Detecting embeddings that were computed separately, and then concatenated.

`anndata.concat` merges `uns` recursively. `uns_merge="first"` keeps the union of the keys, with the
first object's values. `"same"` keeps only the values that are equal in all objects.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from anndata import AnnData

from ..matrices import load_array
from .fingerprint import Fingerprint, compute_array_checksum

_MIN_FINGERPRINT_FORMAT = 2


def build_run_ids(positions: np.ndarray) -> dict[str, bool]:
    """Return the identifier of a new embedding's run.

    It is stored as a key, so that merging different runs leaves none or several.
    """
    return {str(compute_array_checksum(positions)): True}


def get_positions_record(entry: Mapping[str, Any], obsm_key: str) -> Mapping[str, Any]:
    """Return what remains of the record of an embedding, or of `obsm_key` in a sweep."""
    return entry.get("layouts", {}).get(entry.get("basis", obsm_key), {})


def check_single_run(adata: AnnData, name: str, obsm_key: str) -> None:
    """Raise if `obsm[obsm_key]` holds positions from several runs. `uns[name]` is its result."""
    if _has_several_runs(adata.uns[name], obsm_key, adata.obsm[obsm_key]):
        raise ValueError(
            f"`obsm[{obsm_key!r}]` is from objects that were embedded separately and then "
            "concatenated, so its positions are not comparable. Run the tool again on these cells, "
            "or project one object onto the other with `dm.tl.project`. Concatenate a "
            "reference and its projected queries with `uns_merge='first'`."
        )


def _has_several_runs(entry: Mapping[str, Any], obsm_key: str, positions: Any) -> bool:
    if entry["scdensmap_format"] < _MIN_FINGERPRINT_FORMAT:
        return False
    record = get_positions_record(entry, obsm_key)
    if not record:  # It was deleted, or dropped together with the color scale.
        return "colour_scale" not in entry
    run_count = len(record.get("run_ids", {}))
    fingerprint = Fingerprint.from_record(record.get("fingerprint", {}))
    if fingerprint is None:
        # A query has its own fingerprint, but the run and the plot scales of its reference.
        return run_count != 1 and "bounds" not in record.get("scales", {})

    # An older result has no identifier, but only a query can add cells to its embedding.
    has_added_cells = len(positions) > fingerprint.n_rows and not entry.get("projected")
    if run_count < 2 and not has_added_cells:
        return False
    rows = np.asarray(load_array(positions))
    embedded_rows = rows[np.isfinite(rows).all(axis=1)]  # An outer join fills in NaN.
    return not fingerprint.contains_rows(Fingerprint.from_rows(embedded_rows))
