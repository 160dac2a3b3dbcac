"""The transformations from counts to PCs that can be repeated on a query."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np
from scipy.sparse import csr_array

from .._arrays.sparse import repeat_per_entry, replace_data

DEFAULT_TARGET_SUM = 1e4

type Matrix = csr_array | np.ndarray


def compute_proportions(counts: csr_array, totals: np.ndarray) -> csr_array:
    """Divide each row of `counts` by its total. A row with a total of 0 becomes zero."""
    divisors = np.where(totals > 0, totals, np.inf)
    return replace_data(counts, counts.data / repeat_per_entry(divisors, counts))


def log_normalize(
    counts: csr_array, totals: np.ndarray, target_sum: float = DEFAULT_TARGET_SUM
) -> csr_array:
    """Return `log1p` of `counts` after normalizing `totals` to `target_sum`, in float32."""
    proportions = compute_proportions(counts, totals)
    return replace_data(counts, np.log1p(target_sum * proportions.data, dtype=np.float32))


def compute_gene_moments(chunks: Iterable[Matrix]) -> np.ndarray:
    """Return two rows: each column's mean and mean square over the rows of all `chunks`."""
    n_rows, sums = 0, np.zeros((2, 1))
    for chunk in chunks:
        n_rows += chunk.shape[0]
        sums = sums + np.stack([chunk.sum(axis=0), (chunk**2).sum(axis=0)])
    return sums / n_rows


class CellCounts(NamedTuple):
    """The counts of a set of cells, as a `Normalization` needs them."""

    pca_counts: csr_array
    """The columns of the PCA's genes."""
    totals: np.ndarray
    all_counts: csr_array
    total_weights: np.ndarray
    """The weight of each column of `all_counts` in a sum over the normalization's genes."""

    def select_first_cells(self, n_cells: int) -> CellCounts:
        """Return the counts of the first `n_cells` cells."""
        rows = slice(n_cells)
        return CellCounts(
            self.pca_counts[rows], self.totals[rows], self.all_counts[rows], self.total_weights
        )


@dataclass(frozen=True)
class Normalization(ABC):
    """A transformation of counts with one positive `parameter`, which is fitted."""

    parameter: float
    parameter_bounds: ClassVar[tuple[float, float]] = (1.0, 1e7)

    @abstractmethod
    def normalize_counts(self, counts: CellCounts) -> Matrix:
        """Return the normalized values of the PCA's genes."""


@dataclass(frozen=True)
class LogNormalization(Normalization):
    """`scanpy.pp.normalize_total` with `parameter` as the target sum, and `log1p`."""

    parameter: float = DEFAULT_TARGET_SUM

    def normalize_counts(self, counts: CellCounts) -> Matrix:
        """Return a sparse matrix."""
        return log_normalize(counts.pca_counts, counts.totals, self.parameter)

    def __str__(self) -> str:
        return f"log-normalization to {self.parameter:,.0f} counts"


@dataclass(frozen=True)
class ShiftedClr(Normalization):
    """`scanpy.pp.normalize_shifted_clr` over `n_genes` genes, with `parameter` as `alpha`."""

    n_genes: int
    parameter_bounds: ClassVar[tuple[float, float]] = (1e-3, 1e3)

    def normalize_counts(self, counts: CellCounts) -> Matrix:
        """Return a dense matrix."""
        gain = 4 * float(self.parameter)
        centers = (gain * counts.all_counts).log1p() @ counts.total_weights / self.n_genes
        return (gain * counts.pca_counts).log1p().toarray() - centers[:, None].astype(np.float32)

    def __str__(self) -> str:
        return f"the shifted CLR with alpha = {self.parameter:.3g}"


@dataclass(frozen=True)
class PearsonResiduals(Normalization):
    """`scanpy.experimental.pp.normalize_pearson_residuals`, with `parameter` as `theta`."""

    gene_proportions: np.ndarray
    """Each gene's proportion of all counts in the reference."""
    clip: float

    def normalize_counts(self, counts: CellCounts) -> Matrix:
        """Return a dense matrix."""
        means = np.outer(counts.totals.astype(np.float32), self.gene_proportions.astype(np.float32))
        sds = np.sqrt(means + means**2 / float(self.parameter)) + 1e-30
        return ((counts.pca_counts.toarray() - means) / sds).clip(-self.clip, self.clip)

    def __str__(self) -> str:
        return f"Pearson residuals with theta = {self.parameter:.3g}"


class GeneScaling(NamedTuple):
    """The parameters of `scanpy.pp.scale`: a mean and an SD per gene, and the clipping limit."""

    mean: np.ndarray
    sd: np.ndarray
    max_value: float = np.inf

    @classmethod
    def build_identity(cls, n_genes: int) -> GeneScaling:
        """Return the scaling that changes nothing."""
        return cls(np.zeros(n_genes), np.ones(n_genes))

    def scale_values(self, values: Matrix) -> Matrix:
        """Return the scaled `values` minus the result for zero, which preserves sparsity."""
        mean, max_value = self.mean.astype(np.float32), self.max_value
        sd = np.where(self.sd > 0, self.sd, 1).astype(np.float32)
        zero_scores = (-mean / sd).clip(-max_value, max_value)

        def scale_entries(entries: np.ndarray, genes: np.ndarray | slice) -> np.ndarray:
            z_scores = ((entries - mean[genes]) / sd[genes]).clip(-max_value, max_value)
            return (z_scores - zero_scores[genes]).astype(np.float32, copy=False)

        if isinstance(values, np.ndarray):
            return scale_entries(values, slice(None))
        return replace_data(values, scale_entries(values.data, values.indices))


@dataclass(frozen=True)
class PcaTransform:
    """Normalization, scaling, and projection onto `loadings`."""

    normalization: Normalization
    scaling: GeneScaling
    loadings: np.ndarray
    offset: np.ndarray | float = 0.0

    def scale_counts(self, counts: CellCounts) -> Matrix:
        """Return the values that are projected, up to a constant for each gene."""
        return self.scaling.scale_values(self.normalization.normalize_counts(counts))

    def compute_pcs(self, counts: CellCounts) -> np.ndarray:
        """Return the PCs, which are zero for a cell with a total of 0."""
        pcs = self.scale_counts(counts) @ self.loadings + self.offset
        return pcs * (counts.totals > 0)[:, None]

    def impute_genes(self, is_missing: np.ndarray, scaled_means: np.ndarray) -> PcaTransform:
        """Return the transform that replaces missing genes by their mean of `scale_counts`."""
        return PcaTransform(
            self.normalization,
            self.scaling,
            self.loadings * ~is_missing[:, None],
            self.offset + scaled_means[is_missing] @ self.loadings[is_missing],
        )
