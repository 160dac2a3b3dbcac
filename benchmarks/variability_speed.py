"""Time the statistics on raw counts.

    python -m benchmarks.variability_speed COUNTS.h5ad [--copies 10]

The file needs `cell_type`, `donor`, and `condition` with the label "ctrl". One row has `--copies`
copies of its cells, each with donors of its own.
"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import anndata as ad
import numpy as np
from scipy.sparse import csr_array

import scdensmap as dm
from benchmarks import harness
from tests.simulators.counts import select_top_genes

_DESIGN = {"condition_key": "condition", "sample_key": "donor", "reference": "ctrl"}
_GENE_SET_SECONDS = 7


def replicate_cells(adata: ad.AnnData, copy_count: int) -> ad.AnnData:
    """Return `copy_count` copies of the counts, each with its own donor labels."""
    atlas = ad.concat([ad.AnnData(adata.X, adata.obs)] * copy_count, label="copy", index_unique="-")
    atlas.obs["donor"] = atlas.obs["donor"].astype(str) + "-" + atlas.obs["copy"].astype(str)
    return atlas


def generate_rows(adata: ad.AnnData, copy_count: int) -> Iterator[harness.Row]:
    """Yield the warm time of each call."""
    rng = np.random.default_rng(0)
    genes = adata.var_names[select_top_genes(csr_array(adata.X), 1000)]
    gene_sets = {str(index): rng.choice(genes, 50, replace=False) for index in range(50)}
    compare_conditions = partial(dm.tl.variability, groupby="cell_type", **_DESIGN)
    compare_conditions(adata, gene_sets=gene_sets, genes=True)  # loads the kernels
    timing = harness.measure_alternating_calls(
        partial(compare_conditions, adata),
        partial(compare_conditions, adata, gene_sets=gene_sets),
        _GENE_SET_SECONDS,
    )
    yield {"Call": "`tl.variability`", "Seconds": f"{timing.seconds:.2f}"}
    yield {
        "Call": "With 50 gene sets of 50 genes",
        "Seconds": f"{timing.peer_seconds:.2f} ({timing.ratio:.1f}× as long)",
    }

    harness.add_pcs(adata)
    dm.pp.neighbors(adata)
    dm.tl.densmap(adata.copy(), radius="biological")  # loads the kernels
    atlas = replicate_cells(adata, copy_count)
    atlas_name = f"With {atlas.n_obs:,} cells of {atlas.obs['donor'].nunique()} donors"
    calls = {
        "With `genes=True`": partial(compare_conditions, adata, genes=True),
        atlas_name: partial(compare_conditions, atlas),
        '`tl.densmap(radius="biological")`': partial(dm.tl.densmap, adata, radius="biological"),
    }
    for name, call in calls.items():
        yield {"Call": name, "Seconds": f"{harness.measure_seconds(call):.2f}"}


def main() -> None:
    """Print a Markdown table."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts_path", type=Path, metavar="COUNTS")
    parser.add_argument("--copies", type=int, default=10)
    args = parser.parse_args()
    harness.print_table(generate_rows(ad.read_h5ad(args.counts_path), args.copies))


if __name__ == "__main__":
    main()
