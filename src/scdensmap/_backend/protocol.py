"""The interface that the CPU backend and the GPU backend implement."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, Protocol, Self

import numpy as np

from .._kernels.simd import Axes
from .._kernels.sparse import CsrArrays
from .._kernels.tree import KdTreeArrays
from .cpu import CpuBackend


class Backend(Protocol):
    """Holds arrays on a device, the CPU or a GPU, and runs kernels on them.

    numpy's functions accept the arrays of either device, but not a mix of both.
    """

    xp: Any
    """The array module of the device: numpy or CuPy."""
    values_per_chunk: int
    """The number of values to process at once, where processing all would take too much memory."""

    @property
    def host(self) -> CpuBackend:
        """The backend for work that must run on the CPU."""

    def to_device(self, array: np.ndarray) -> np.ndarray:
        """Return a numpy array as a device array."""

    def to_host(self, array: np.ndarray) -> np.ndarray:
        """Return a device array as a numpy array."""

    def run_kernel(
        self, kernel: Callable[..., None], n_items: int, *arguments: object, cost: float = 1
    ) -> object:
        """Call `kernel(start, stop, *arguments)` on ranges that partition `range(n_items)`."""

    def map_jobs[Job, Result](
        self, function: Callable[[Job, Self], Result], jobs: Sequence[Job]
    ) -> list[Result]:
        """Return `function(job, backend)` for each job."""

    def merge_nodes(self, graph: CsrArrays, parents: np.ndarray, n_aggregates: int) -> CsrArrays:
        """Return the graph of the aggregates, where `parents` holds each node's aggregate."""

    def split_tree(self, axes: Axes, tree: KdTreeArrays, levels: Sequence[np.ndarray]) -> None:
        """Reorder the points of a k-d tree, where `levels` holds the inner nodes of each level."""
