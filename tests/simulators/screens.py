"""A pooled screen: many small groups and a control, whose cells are in random order."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import dask
import numpy as np
import pandas as pd
from anndata import AnnData
from distributed import Client, LocalCluster
from scipy.sparse import vstack

from tests.simulators.counts import Population, simulate_counts

CONTROL = "control"
CONTROL_SPREAD = 0.4
HIT_SPREAD = 0.6
HIT_INTERVAL = 10
"""The groups whose number is a multiple of this have `HIT_SPREAD`."""
_CONTROL_FRACTION = 0.05
_CELLS_PER_CHUNK = 10_000
# As docs/statistics.md recommends. With Dask's threshold, each temporary array causes page faults.
_ALLOCATOR_CONFIG = {"distributed.nanny.pre-spawn-environ.MALLOC_TRIM_THRESHOLD_": None}


def simulate_screen(n_groups: int, cells_per_group: int, n_genes: int, seed: int = 0) -> AnnData:
    """Return counts with `obs["group"]`, which is a number or `CONTROL`, and 3 random donors."""
    rng = np.random.default_rng(seed)
    means = rng.lognormal(0, 1.5, n_genes)
    population = Population(means / means.sum(), rng.lognormal(np.log(2 * n_genes), 0.3, 1000))
    codes = np.arange(n_groups).repeat(cells_per_group)
    n_controls = int(_CONTROL_FRACTION * len(codes))
    codes = rng.permutation(np.append(codes, np.full(n_controls, n_groups)))
    is_hit = (codes % HIT_INTERVAL == 0) & (codes < n_groups)
    spreads = np.where(is_hit, HIT_SPREAD, CONTROL_SPREAD)[:, None]
    chunks = np.array_split(spreads, 1 + len(codes) // _CELLS_PER_CHUNK)
    counts = vstack([simulate_counts(population, len(part), part, rng) for part in chunks], "csr")
    groups = pd.Categorical.from_codes(codes, [*map(str, range(n_groups)), CONTROL])
    obs = pd.DataFrame({"group": groups, "donor": rng.integers(3, size=len(codes))})
    return AnnData(counts, obs.set_axis(obs.index.astype(str)))


@contextmanager
def open_local_cluster() -> Iterator[Client]:
    """Yield the client of two worker processes with one thread each, on the loopback interface."""
    # The scheduler serves HTTP even without a dashboard, by default on a port that may be in use.
    options = {"dashboard_address": None, "scheduler_kwargs": {"dashboard_address": "127.0.0.1:0"}}
    with (
        dask.config.set(_ALLOCATOR_CONFIG),
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1", **options) as cluster,
        Client(cluster) as client,
    ):
        yield client
