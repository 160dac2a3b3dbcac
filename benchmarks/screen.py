"""Time a screen in Zarr on a local Dask cluster, and measure the memory of the client.

    python -m benchmarks.screen [--cells 100000 200000] [--cells-per-group 200] [--genes 100]

The cluster has two worker processes with one thread each. Its scheduler runs in the client, whose
memory therefore includes it. With `--check`, the result for the fewest cells is compared with
that from memory, and with that of a run in which a worker is killed halfway.
"""

from __future__ import annotations

import argparse
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Timer

import anndata as ad
import psutil
from pandas.testing import assert_frame_equal

import scdensmap as dm
from benchmarks import harness
from tests.helpers import run_variability
from tests.simulators.screens import CONTROL, HIT_INTERVAL, open_local_cluster, simulate_screen


def write_screen(path: Path, n_cells: int, cells_per_group: int, n_genes: int) -> None:
    """Write a screen with `n_cells` perturbed cells."""
    simulate_screen(n_cells // cells_per_group, cells_per_group, n_genes).write_zarr(path)


def measure_screen(path: Path, check: bool) -> dict[str, str]:
    """Return one row of the table."""
    with open_local_cluster() as client:
        # This imports the package and loads its kernels in the workers.
        client.run(lambda: len(run_variability(simulate_screen(2, 200, 100))))
        adata = ad.experimental.read_lazy(path)
        initial_megabytes = psutil.Process().memory_info().rss / 1e6
        seconds, megabytes = harness.measure_seconds_and_megabytes(
            lambda: dm.tl.variability(adata, "group", reference=CONTROL)
        )
        table = dm.get.variability_df(adata)
        if check:
            expected = run_variability(ad.read_zarr(path), reference=CONTROL)
            assert_frame_equal(table, expected, check_exact=True)
            timer = Timer(seconds / 2, psutil.Process(client.cluster.workers[0].pid).kill)
            timer.start()
            assert_frame_equal(run_variability(adata, reference=CONTROL), table, check_exact=True)
            timer.join()
    table = table[table["measure"] == "dispersion"]
    is_hit, is_significant = table["group"].astype(int) % HIT_INTERVAL == 0, table["pval"] < 0.05
    return {
        "Cells": f"{adata.n_obs:,}",
        "Groups": f"{len(table):,}",
        "Seconds": f"{seconds:.1f}",
        "Seconds per million cells": f"{seconds / adata.n_obs * 1e6:.0f}",
        "Client's peak memory, MB": f"{initial_megabytes + megabytes:,.0f}",
        "Hits with p < 0.05": f"{is_significant[is_hit].mean():.1%}",
        "Other groups with p < 0.05": f"{is_significant[~is_hit].mean():.1%}",
        "Equal in memory and with a killed worker": "yes" if check else "not checked",
    }


def main() -> None:
    """Print the table. Each row is measured in a new process."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[100_000, 200_000])
    parser.add_argument("--cells-per-group", type=int, default=200)
    parser.add_argument("--genes", type=int, default=100)
    parser.add_argument("--check", action="store_true")
    args = parser.parse_args()

    def measure_size(n_cells: int) -> dict[str, str]:
        with TemporaryDirectory() as directory:
            path = Path(directory, "screen.zarr")
            harness.run_in_new_process(
                write_screen, path, n_cells, args.cells_per_group, args.genes
            )
            check = args.check and n_cells == min(args.cells)
            return harness.run_in_new_process(measure_screen, path, check)

    harness.print_table(map(measure_size, args.cells))


if __name__ == "__main__":
    main()
