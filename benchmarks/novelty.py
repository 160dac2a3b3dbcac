"""Measure how `tl.project` flags, from genes alone, the cell types that the reference lacks.

    python -m benchmarks.novelty DIRECTORY [--sets NAME ...] [--types N]

The cells of other batches are removed from each dataset to form queries. Of the remaining cells,
40% form the query "Same batch". Each of the most common types is then removed from the reference
in turn. An entry is the mean flagged percentage of that type, and that of the other cells.
"""

from __future__ import annotations

import argparse
import warnings
from pathlib import Path

import anndata as ad
import numpy as np
import pandas as pd

import scdensmap as dm
from benchmarks import harness
from tests.simulators.projection import add_batch_effect, preprocess_counts

_MIN_TYPE_SIZE = 30
_QUERY_FRACTION = 0.4
_MAX_QUERY_SIZE = 2000
_BATCH_EFFECT_SD = 0.4
_SAME_BATCH = "Same batch"
_OTHER_BATCHES = "Other donors or batches"

# Each dataset has a file, and for each of its queries a column of `obs` and the labels to select.
DATASETS = {
    "Kang": (
        "kang2018_counts.h5ad",
        {
            "Other condition": ("condition", ["stim"]),
            _OTHER_BATCHES: ("donor", ["101", "1244", "1488", "1039"]),
        },
    ),
    "Heart": (
        "litvinukova2020_heart_counts.h5ad",
        {_OTHER_BATCHES: ("donor", ["D2", "D4", "D6", "H3", "H5", "H7"])},
    ),
    "Packer": (
        "packer2019_ciliated_counts.h5ad",
        {_OTHER_BATCHES: ("batch", ["Waterston_500_minutes_batch_2", "Murray_r17"])},
    ),
    "Paul": ("paul2015_counts.h5ad", {}),
}


def split_queries(
    counts: ad.AnnData, batches: dict[str, tuple[str, list[str]]]
) -> tuple[ad.AnnData, dict[str, ad.AnnData]]:
    """Return the reference's counts, and the queries by name."""
    counts = ad.AnnData(counts.X, counts.obs, counts.var)  # stored PCs would replace the genes
    labeled_cells = np.flatnonzero(counts.obs["cell_type"].notna())
    counts = counts[np.random.default_rng(1).permutation(labeled_cells)]
    queries = {}
    for name, (column, labels) in batches.items():
        is_batch = counts.obs[column].isin(labels)
        queries[name] = counts[is_batch][:_MAX_QUERY_SIZE].copy()
        counts = counts[~is_batch]
    n_held_out = int(_QUERY_FRACTION * counts.n_obs)
    same = counts[: min(n_held_out, _MAX_QUERY_SIZE)].copy()
    simulated = add_batch_effect(same, _BATCH_EFFECT_SD)
    queries = {_SAME_BATCH: same, "Simulated batch": simulated, **queries}
    return counts[n_held_out:].copy(), queries


def embed_counts(counts: ad.AnnData) -> ad.AnnData:
    """Return the preprocessed and embedded reference."""
    reference = preprocess_counts(counts)
    dm.pp.neighbors(reference)
    dm.tl.densmap(reference, maxiter=1)  # the flags do not depend on the positions
    return reference


def evaluate_missing_type(
    reference: ad.AnnData, queries: dict[str, ad.AnnData], cell_type: str
) -> dict[tuple[str, str], float]:
    """Return the recall and the false positive rate in each query. `reference` lacks the type."""
    same = queries[_SAME_BATCH]
    is_type = (same.obs["cell_type"] == cell_type).to_numpy()
    is_kept = ~is_type | (is_type.cumsum() <= _MIN_TYPE_SIZE)
    rates = {}
    subsets = {"30 cells of the type": same[is_kept], "The type alone": same[is_type]}
    for name, query in (queries | subsets).items():
        is_flagged = dm.tl.project(query, reference, copy=True).obs["densmap_outside"]
        is_missing = query.obs["cell_type"] == cell_type
        is_measurable = is_missing.sum() >= _MIN_TYPE_SIZE
        rates[name, "type"] = is_flagged[is_missing].mean() if is_measurable else np.nan
        rates[name, "others"] = is_flagged[~is_missing].mean()
    return rates


def evaluate_dataset(directory: Path, name: str, max_type_count: int) -> harness.Row:
    """Return one dataset's row of the table."""
    file_name, batches = DATASETS[name]
    counts, queries = split_queries(ad.read_h5ad(directory / file_name), batches)
    type_sizes = queries[_SAME_BATCH].obs["cell_type"].value_counts()[:max_type_count]
    rates = pd.DataFrame(
        evaluate_missing_type(
            embed_counts(counts[counts.obs["cell_type"] != cell_type]), queries, cell_type
        )
        for cell_type in type_sizes.index[type_sizes >= _MIN_TYPE_SIZE]
    )
    percentages = 100 * rates.mean()
    entries = {
        query: harness.format_numbers(percentages[[(query, "type"), (query, "others")]], ".1f")
        for query, _ in percentages.index
    }
    return {"Set": name, "Types": len(rates), **entries}


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("directory", type=Path)
    parser.add_argument("--sets", nargs="+", choices=DATASETS, default=list(DATASETS))
    parser.add_argument("--types", type=int, default=10, help="remove this many common types")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_table(evaluate_dataset(args.directory, name, args.types) for name in args.sets)


if __name__ == "__main__":
    main()
