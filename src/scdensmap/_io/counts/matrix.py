"""Lazy row access to an expression matrix that is dense, sparse, backed or a Dask array."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
from scipy.sparse import csr_array, hstack, issparse, vstack

from ..._arrays.selection import merge_indices, sample_indices
from ..._backend.cpu import CpuBackend
from ..._variability.estimators.inputs import ChunkFunction
from ..matrices import promote_to_float, read_sparse_rows
from ..messages import format_option
from .decoding import CountDecoder, has_invalid_values

if TYPE_CHECKING:
    from .tasks import DaskRows

MAX_SAMPLED_CELLS = 300
_VALUES_PER_CHUNK = 2**24
# Without a cluster, a Dask array is scanned once for every this many `cells_per_read`.
_READS_PER_LOCAL_SCAN = 4


@dataclass(frozen=True)
class CountMatrix:
    """A matrix of cells by features, which is read on demand."""

    name: str
    """The layer's name, "X" or "raw"."""
    array: Any
    var: pd.DataFrame
    """The annotations of all columns of `array`."""
    gene_columns: np.ndarray
    """The columns of `array` that hold gene expression."""
    cell_rows: np.ndarray
    """The row of `array` for each cell of the object, or -1 if the modality lacks the cell."""
    decoder: CountDecoder = field(default_factory=CountDecoder)
    cells_per_read: int = 0
    gene_mask: np.ndarray | None = None
    """Which of `gene_columns` to keep after decoding, which needs all of them. None keeps all."""
    cached_sample: csr_array | None = None
    """The result of `sample_rows`, whose cells can each be in another chunk of a file."""
    cached_rows: DaskRows | None = None

    @property
    def selected_columns(self) -> np.ndarray:
        """The column of `array` for each of `genes`."""
        return self.gene_columns if self.gene_mask is None else self.gene_columns[self.gene_mask]

    @cached_property
    def genes(self) -> pd.Index:
        """The names of the genes that `gene_mask` selects."""
        return self.var.index[self.selected_columns]

    @cached_property
    def sampled_cells(self) -> np.ndarray:
        """A sorted random subsample of the cells that `array` has, with a fixed seed."""
        present_cells = np.flatnonzero(self.cell_rows >= 0)
        return np.sort(present_cells[sample_indices(len(present_cells), MAX_SAMPLED_CELLS)])

    @property
    def description(self) -> str:
        """The name of these counts in stored results and in the log."""
        prefix = "rounded " if self.decoder.has_fractional_counts else ""
        return f"{prefix}counts of {len(self.genes):,} genes"

    @property
    def uses_tasks(self) -> bool:
        """Whether `array` is a Dask array."""
        return hasattr(self.array, "__dask_graph__")

    def __getstate__(self) -> dict[str, Any]:
        """Pickle only what decodes rows, because a Dask task is given the rows that it needs."""
        names = "name", "gene_columns", "decoder", "gene_mask"
        return {name: getattr(self, name) for name in names}

    def map_rows[Result](
        self, function: ChunkFunction[Result], chunks: Sequence[np.ndarray], cpu: CpuBackend
    ) -> Iterator[Result]:
        """Yield the result of `function` for each of `chunks`, which are sorted, distinct cells."""
        if not self.uses_tasks:
            return (
                function(index, cells, self.read_rows(cells), cpu)
                for index, cells in enumerate(chunks)
            )
        return self._get_dask_rows().map_rows(function, chunks, cpu)

    @contextmanager
    def cache_rows(self, chunks: Sequence[np.ndarray], cpu: CpuBackend) -> Iterator[CountMatrix]:
        """Yield a matrix whose `map_rows` does not read a Dask array again for these cells."""
        if not self.uses_tasks:
            yield self
            return
        with self._get_dask_rows().cache_rows(chunks, cpu) as cached_rows:
            yield replace(self, cached_rows=cached_rows)

    def _get_dask_rows(self) -> DaskRows:
        from .tasks import DaskRows  # noqa: PLC0415 (Dask is optional)

        max_local_cells = _READS_PER_LOCAL_SCAN * self.cells_per_read
        return self.cached_rows or DaskRows(self.array, self.cell_rows, max_local_cells)

    def read_rows(self, cells: np.ndarray) -> csr_array:
        """Return the stored values of `cells`, with empty rows for cells that `array` lacks."""
        requested_indices = self.cell_rows[cells]
        sorted_indices = merge_indices([np.maximum(requested_indices, 0)])
        rows = self._read_sorted_rows(sorted_indices)
        if np.array_equal(sorted_indices, requested_indices):
            return rows
        padded_rows = vstack([rows, csr_array((1, rows.shape[1]))], format="csr")
        order = np.searchsorted(sorted_indices, requested_indices)
        order[requested_indices < 0] = len(sorted_indices)  # the empty row
        return padded_rows[order]

    def decode_rows(self, rows: csr_array) -> csr_array:
        """Return the decoded gene columns of a result of `read_rows`, which may be overwritten."""
        gene_rows = self.canonicalize_rows(rows)
        if has_invalid_values(gene_rows):
            raise ValueError(
                f"The counts in {self.name!r} include negative or infinite values. Remove those "
                f"cells, or pass another {format_option('counts_layer')}."
            )
        return self.decoder.decode_rows(gene_rows)

    def select_genes(self, counts: csr_array) -> csr_array:
        """Return the columns of `genes` from a result of `decode_rows`."""
        return counts if self.gene_mask is None else counts[:, self.gene_mask]

    def read_decoded_rows(self, cells: np.ndarray) -> csr_array:
        """Return the decoded values of `genes` in `cells`."""
        is_sample = self.cached_sample is not None and np.array_equal(cells, self.sampled_cells)
        rows = self.sample_rows() if is_sample else self.read_rows(cells)
        return self.select_genes(self.decode_rows(rows))

    def sample_rows(self) -> csr_array:
        """Return the stored gene values of `sampled_cells`."""
        if self.cached_sample is not None:
            return self.cached_sample.copy()
        return self.canonicalize_rows(self.read_rows(self.sampled_cells))

    def _read_sorted_rows(self, row_indices: np.ndarray) -> csr_array:
        """Read increasing `row_indices`. Dense and backed arrays are read in bounded chunks."""
        n_rows, n_columns = self.array.shape
        if not len(row_indices):
            return csr_array((0, n_columns))
        if issparse(self.array):
            return read_sparse_rows(self.array, row_indices)
        if getattr(self.array, "format", None) == "csc":  # backed, so only columns are cheap
            columns_per_chunk = 1 + 16 * _VALUES_PER_CHUNK // n_rows
            column_chunks = [
                self.array[:, start : start + columns_per_chunk][row_indices]
                for start in range(0, n_columns, columns_per_chunk)
            ]
            return csr_array(hstack(column_chunks, format="csc"))
        # Each read of a sparse Dask array can scan the whole file.
        is_sparse = issparse(getattr(self.array, "_meta", None))
        n_chunks = 1 if is_sparse else 1 + len(row_indices) * n_columns // _VALUES_PER_CHUNK
        row_chunks = [
            read_sparse_rows(self.array, part) for part in np.array_split(row_indices, n_chunks)
        ]
        return vstack(row_chunks, format="csr")

    def canonicalize_rows(self, rows: csr_array) -> csr_array:
        """Return the gene columns as floats, without duplicate entries, NaN or explicit zeros."""
        if len(self.gene_columns) != rows.shape[1]:
            rows = rows[:, self.gene_columns]
        rows = promote_to_float(rows)
        rows.sum_duplicates()
        rows.data[np.isnan(rows.data)] = 0  # an outer join fills dense matrices with NaN
        rows.eliminate_zeros()
        return rows
