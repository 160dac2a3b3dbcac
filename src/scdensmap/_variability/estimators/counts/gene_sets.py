"""Gene sets as padded index arrays, so that one array operation covers many sets."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ...._backend.cpu import raise_if_job_canceled

# The product of a stack's number of sets and its squared set size, which bounds its covariances.
_MAX_COVARIANCES_PER_STACK = 2**17
_MAX_SETS_PER_STACK = 128


class GeneSetStack(NamedTuple):
    """Sets of similar size. The arrays are sets × the largest size."""

    set_indices: np.ndarray
    """The index of each set in the results, where 0 stands for all genes."""
    genes: np.ndarray
    is_member: np.ndarray
    """False for the padding."""

    def gather_weights(self, weights: np.ndarray) -> np.ndarray:
        """Return sets × members × pairs from `weights` (pairs × genes), with 0 for the padding."""
        return weights.T[self.genes] * self.is_member[..., None]

    def sum_members(self, values: np.ndarray, member_weights: np.ndarray) -> np.ndarray:
        """Return … × sets × units × pairs from `values` (… × units × genes) and their weights."""
        return np.moveaxis(values.take(self.genes, axis=-1), -2, -3) @ member_weights


class GeneSets(NamedTuple):
    """The gene sets of one profile."""

    stacks: Sequence[GeneSetStack] = ()

    @classmethod
    def from_members(cls, members_by_set: Sequence[np.ndarray]) -> GeneSets:
        """Return the sets with these indices into the profile's genes."""
        sizes = np.array([len(members) for members in members_by_set], int)
        order, stacks = np.argsort(-sizes, kind="stable"), []
        while len(order):
            size = max(sizes[order[0]], 1)
            n_sets = np.clip(_MAX_COVARIANCES_PER_STACK // size**2, 1, _MAX_SETS_PER_STACK)
            indices, order = order[:n_sets], order[n_sets:]
            is_member = np.arange(size) < sizes[indices, None]
            genes = np.zeros(is_member.shape, np.intp)
            genes[is_member] = np.concatenate([members_by_set[index] for index in indices])
            stacks.append(GeneSetStack(1 + indices, genes, is_member))
        return cls(stacks)

    @property
    def n_results(self) -> int:
        """The number of sets, plus 1 for all genes."""
        return 1 + sum(len(stack.set_indices) for stack in self.stacks)

    def iterate_stacks(self) -> Iterator[GeneSetStack]:
        """Yield each stack, unless the job is canceled."""
        for stack in self.stacks:
            raise_if_job_canceled()
            yield stack
