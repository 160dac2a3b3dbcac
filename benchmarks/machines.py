"""Time `tl.densmap` on one thread, while another process loads a core, and with AVX2 only.

python -m benchmarks.machines [--cells 10000 100000]
"""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import anndata as ad
import numpy as np

import scdensmap as dm
from benchmarks import harness
from benchmarks.simulate import simulate_atlas

_AVX2_ENVIRONMENT = {"NUMBA_CPU_NAME": "haswell", "NUMBA_CPU_FEATURES": "+avx2,+fma"}


def measure_median_seconds(path: Path, n_jobs: int | None = None) -> float:
    """Return the median time of five calls, after a warm-up call."""
    call = partial(dm.tl.densmap, ad.read_h5ad(path), n_jobs=n_jobs)
    call()
    return np.median([harness.measure_seconds(call) for _ in range(5)])


def main() -> None:
    """Print a row for each cell count."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[10_000, 100_000])
    args = parser.parse_args()
    print("cells", "one thread", "default", "default, a core busy", "default, AVX2", sep="\t")
    with TemporaryDirectory() as temporary_directory:
        path = Path(temporary_directory, "cells.h5ad")
        time_embedding = partial(harness.run_in_new_process, measure_median_seconds, path)
        for n_cells in args.cells:
            harness.make_labeled_graph_adata(*simulate_atlas(n_cells)).write_h5ad(path)
            times = [time_embedding(n_jobs) for n_jobs in (1, None)]
            with subprocess.Popen([sys.executable, "-c", "while True: pass"]) as load_process:
                try:
                    times.append(time_embedding())
                finally:
                    load_process.kill()
            with patch.dict(os.environ, _AVX2_ENVIRONMENT, NUMBA_CACHE_DIR=temporary_directory):
                times.append(time_embedding())
            print(n_cells, *(f"{seconds:.3f}" for seconds in times), sep="\t")


if __name__ == "__main__":
    main()
