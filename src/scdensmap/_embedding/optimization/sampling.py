"""UMAP's negative sampling."""

from __future__ import annotations

import numpy as np

from ..._backend.protocol import Backend
from ..._kernels.epoch import SAMPLE_POOL_SIZE, SamplePool
from .optimizer import Optimizer, RepulsionTerms

# Negative samples estimate the density of all cells. This many give a sufficient estimate.
_MAX_NEGATIVE_SAMPLES = 2**18


def draw_negative_samples(n_cells: int, rng: np.random.Generator) -> np.ndarray:
    """Return the indices of the cells that serve as negative samples, in random order."""
    return rng.choice(n_cells, min(n_cells, _MAX_NEGATIVE_SAMPLES), replace=False)


class NegativeSampler:
    """The `Repulsion` of UMAP. Each epoch's pool is a random slice of the shuffled `rows`."""

    def __init__(
        self, rows: np.ndarray, n_epochs: int, rng: np.random.Generator, backend: Backend
    ) -> None:
        # The rows repeat cyclically, so that a pool can start at any index.
        cyclic_rows = np.resize(rows.astype(np.uint32), len(rows) + SAMPLE_POOL_SIZE)
        self._rows = backend.to_device(cyclic_rows)
        self._pool_starts = rng.integers(len(rows), size=n_epochs)

    def prepare_epoch(self, optimizer: Optimizer) -> RepulsionTerms:
        """Return the sample pool for the next epoch of `optimizer`."""
        pool_start = int(self._pool_starts[optimizer.epoch])
        return RepulsionTerms(SamplePool(self._rows, pool_start, optimizer.n_cells))
