"""Cost estimates, from which `CpuBackend.run_kernel` chooses the thread count.

A cost of 1 is the time that one optimization epoch takes for one block of cells.
"""

from __future__ import annotations

from .._kernels.sparse import CsrArrays

COST_PER_EDGE = 1 / 400
"""The approximate cost of processing one edge."""


def estimate_row_cost(graph: CsrArrays) -> float:
    """Return the approximate cost of processing the edges of an average row of `graph`."""
    return COST_PER_EDGE * len(graph.indices) / len(graph.indptr)
