"""Time `tl.project` in alternation with umap-learn's warm `transform`, on simulated atlases.

    python -m benchmarks.projection_speed [--cells 700 10000 100000] [--seconds 1]

A query has a tenth as many cells as its reference. A first call builds the reference's search index
and calibration, which a repeated call reuses.
"""

from __future__ import annotations

import argparse
import warnings

import scdensmap as dm
from benchmarks import harness, peers
from benchmarks.simulate import simulate_atlas
from scdensmap._projection.calibration import CALIBRATION_CACHE
from tests.helpers import make_adata


def measure_atlas(n_cells: int, min_peer_seconds: float) -> harness.Row:
    """Return the row of a reference with `n_cells` cells."""
    points, labels = simulate_atlas(n_cells + n_cells // 10)
    reference = harness.make_labeled_graph_adata(points[:n_cells], labels[:n_cells])
    dm.tl.densmap(reference)
    query = make_adata(points[n_cells:])

    def project_query() -> None:
        dm.tl.project(query, reference)

    def project_without_cache() -> None:
        CALIBRATION_CACHE.clear()
        project_query()

    peer_call = peers.prepare_umap_transform(query, reference)
    peer_call()
    project_query()
    row = {"Reference cells": f"{n_cells:,}"}
    for name, call in {"First call": project_without_cache, "Repeated call": project_query}.items():
        timing = harness.measure_alternating_calls(call, peer_call, min_peer_seconds)
        times = harness.format_numbers([timing.seconds, timing.peer_seconds], ".3g")
        row[name] = f"{times} ({timing.ratio:.1f}×)"
    return row


def main() -> None:
    """Print a Markdown table. An entry is "our seconds / umap-learn's (speedup)"."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[700, 10_000, 100_000])
    parser.add_argument("--seconds", type=float, default=1)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_table(measure_atlas(n_cells, args.seconds) for n_cells in args.cells)


if __name__ == "__main__":
    main()
