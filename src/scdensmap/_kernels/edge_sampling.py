"""Sampling a fixed number of edges for each cell, from edges that are interleaved in blocks."""

from __future__ import annotations

import numpy as np

from .jit import compile_kernel
from .simd import LANE_COUNT
from .sparse import CsrArrays

_THRESHOLD_ITERATIONS = 3


@compile_kernel
def sample_edges(start: int, stop: int, edges: CsrArrays, sample: CsrArrays) -> None:
    """Write to `sample`, which is zeroed, an unbiased systematic sample of each row's `edges`.

    An edge whose weight w reaches a threshold τ is kept. A lighter one is kept with probability
    w/τ, and gets the weight τ.
    """
    for row in range(start, stop):
        block, lane = divmod(row, LANE_COUNT)
        row_edges = range(edges.indptr[block] + lane, edges.indptr[block + 1], LANE_COUNT)
        slot = sample.indptr[block] + lane
        n_slots = (sample.indptr[block + 1] - sample.indptr[block]) // LANE_COUNT
        # τ decreases toward the value at which the sample fills all slots.
        threshold = np.float32(np.inf)
        for _ in range(_THRESHOLD_ITERATIONS):
            total = np.float32(0)
            for edge in row_edges:
                weight = edges.data[np.uint64(edge)]
                total += weight if weight < threshold else threshold
            threshold = total / np.float32(n_slots)
        remainder = threshold / 2
        for edge in row_edges:
            weight = edges.data[np.uint64(edge)]
            remainder -= weight if weight < threshold else threshold
            if remainder < 0 and slot < sample.indptr[block + 1]:
                sample.indices[slot] = edges.indices[edge]
                sample.data[slot] = max(weight, threshold)
                slot += LANE_COUNT
                remainder += threshold
