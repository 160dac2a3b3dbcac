"""Reading the results of `tl.variability` in earlier formats. Embeddings need no migration."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import Any

import pandas as pd
from anndata import AnnData

from ..._variability.comparison.tables import ALL_GENES
from ..._variability.design import REST
from ..labels import format_level

_FORMAT_2_CHECKSUM_MODULUS = 2**31 - 1


def migrate_variability(entry: dict[str, Any]) -> None:
    """Add the parameters and columns that its format lacks to a decoded `entry`, in place."""
    if entry["scdensmap_format"] < 2:
        entry["params"] = {**entry["params"], "trend_key": "", "covariates": []}
        space_name = entry["space"].get("use_rep", "principal components of the counts")
        entry["ratios"]["gene_set"] = ALL_GENES
        entry["ratios"]["space"] = f"{space_name}, noise included"
        if "samples" in entry:
            entry["samples"]["side"] = "tested"
    if entry["scdensmap_format"] < 3:
        entry["params"] = {**entry["params"], "batch_key": "", "mask_var": "", "gene_symbols": ""}


def has_changed_group_sizes(adata: AnnData, entry: Mapping[str, Any]) -> bool:
    """Return whether the cells contradict the counts in a migrated `entry` of format 1 or 2.

    An arm may have more cells than were counted, because `mask_obs` is not stored.
    """
    # The first checksum by row index of format 2 is the square of the number of cells.
    checksums = entry.get("cells", {}).get("by_place")
    if checksums is not None and checksums[0] != adata.n_obs**2 % _FORMAT_2_CHECKSUM_MODULUS:
        return True
    params, rows = entry["params"], entry["ratios"]
    keys = {"group": params["groupby"]}
    if params["condition_key"]:
        keys["condition"] = params["condition_key"]
    if not all(key in adata.obs for key in keys.values()):
        return False

    cell_counts: Counter[tuple[str, ...]] = Counter()
    labels: Any = adata.obs[list(keys.values())]
    for levels, n_cells in labels.value_counts().items():
        cell_counts[tuple(map(format_level, levels))] += n_cells
    arms = rows[[*keys, "n_cells"]]
    if not params["trend_key"]:
        named_rows = rows[rows["reference"] != REST]
        reference_arms = named_rows[[*list(keys)[:-1], "reference", "n_cells_reference"]]
        arms = pd.concat([arms, reference_arms.set_axis(arms.columns, axis=1)])
    return any(cell_counts[arm[:-1]] < arm[-1] for arm in arms.itertuples(index=False, name=None))
