"""Detection of the elements that the tools changed, so that only those are written."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData
from anndata.acc import A

_RESULT_SLOTS = ("obs", "obsm", "obsp", "uns")

SlotSnapshot = dict[str, dict[str, Any]]


def take_slot_snapshot(adata: AnnData) -> SlotSnapshot:
    """Return copies of the slots that tools write. Arrays and columns are shared with `adata`."""
    return {slot: _copy_mappings(getattr(adata, slot)) for slot in _RESULT_SLOTS}


def _copy_mappings(entries: Any) -> dict[str, Any]:
    return {
        key: _copy_mappings(value) if isinstance(value, Mapping) else value
        for key, value in entries.items()
    }


def find_changed_elements(adata: AnnData, input_snapshot: SlotSnapshot) -> list[Any]:
    """Return accessors for the entries that were added or replaced since `input_snapshot`.

    anndata cannot delete a stored entry, so a slot that lost one is returned as a whole.
    """
    accessors = []
    for slot, entries in take_slot_snapshot(adata).items():
        old_entries, slot_accessor = input_snapshot[slot], getattr(A, slot)
        if old_entries.keys() - entries.keys():
            accessors.append(slot_accessor)
            continue
        accessors += [
            slot_accessor[key]
            for key, value in entries.items()
            if key not in old_entries or not _is_unchanged(old_entries[key], value)
        ]
    return accessors


def _is_unchanged(old_value: Any, new_value: Any) -> bool:
    if isinstance(old_value, dict) and isinstance(new_value, dict):
        return old_value.keys() == new_value.keys() and all(
            _is_unchanged(old_value[key], new_value[key]) for key in old_value
        )
    if isinstance(old_value, pd.Series):  # A data frame returns a new Series for each access.
        return old_value.equals(new_value)
    return old_value is new_value
