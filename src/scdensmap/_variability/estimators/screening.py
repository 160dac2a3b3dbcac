"""Detecting integer counts that do not count molecules: sequencing reads, and rescaled counts.

Both show in a cell's *rare genes*, those that it would most likely not detect. Molecules are
sampled independently, so the nonzero UMI counts of such genes are mostly 1 and seldom 2, whatever
the depth. Reads multiply each molecule, and rescaling and rounding removes the ones or the twos.
"""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array

from ..._arrays.selection import sample_indices
from ..._arrays.sparse import repeat_per_entry, replace_data

# A cell's rare genes are the strata of which it detects at most this fraction.
_MAX_DETECTED_FRACTION = 1 / 3
_MAX_GENE_DETECTION_RATE = 0.5
_LARGE_COUNT = 5
# Of the rare genes that cells detect, about 1% have a large count with UMIs, up to 10% in the most
# variable cells, and over 25% with three or more reads per molecule.
_MIN_LARGE_FRACTION = 0.15
_MIN_Z_SCORE = 4
# A cell is only tested for reads if this fraction of all its nonzero counts is large.
_MIN_CANDIDATE_FRACTION = 0.25
_N_CONFIRMING_CELLS = 32
_N_NEIGHBORS = 10
# Rescaling hardly changes the small counts of cells near the target depth, so few cells show it.
_MIN_RESCALED_FRACTION = 0.01
_MIN_RESCALED_CELLS = 2


def _assign_strata(n_detections: np.ndarray) -> np.ndarray:
    """Return a stratum for each gene. The numbers of detections in one differ by under 1.5-fold."""
    return (2 * np.log2(n_detections + 1)).astype(np.intp)


def _tabulate_rare_genes(counts: csr_array, n_detections: np.ndarray) -> np.ndarray:
    """Return how many rare genes have each count, as counts (0 to `_LARGE_COUNT`) × cells × strata.

    `n_detections` is the number of reference cells, including all of `counts`, that detect each
    gene. A cell's strata leave out its own detections, so they are independent of its counts.
    """
    strata = _assign_strata(n_detections)
    stratum_sizes = np.bincount(strata, minlength=1)
    n_rows, n_strata = counts.shape[0], len(stratum_sizes)
    offsets = repeat_per_entry(np.arange(n_rows) * n_strata, counts)
    table_size = n_rows * n_strata
    indices = offsets + _assign_strata(np.maximum(n_detections - 1, 0))[counts.indices]
    indices += np.minimum(counts.data, _LARGE_COUNT).astype(np.intp) * table_size
    flat_table = np.bincount(indices, minlength=(_LARGE_COUNT + 1) * table_size)
    table = flat_table.reshape(-1, n_rows, n_strata)
    n_detected = np.bincount(offsets + strata[counts.indices], minlength=table_size)
    table[0] = stratum_sizes - n_detected.reshape(n_rows, n_strata)
    return table * (table[1:].sum(axis=0) <= _MAX_DETECTED_FRACTION * table.sum(axis=0))


def _count_detections(counts: csr_array) -> np.ndarray:
    return np.bincount(counts.indices, minlength=counts.shape[1])


def _is_significantly_greater(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    """Compare Poisson counts by their square roots, whose standard deviation is 1/2."""
    return 2 * (np.sqrt(first) - np.sqrt(second + 1)) > _MIN_Z_SCORE


def _has_large_counts(frequencies: np.ndarray) -> bool:
    """Return whether `frequencies` (counts × cells) have too many large counts for UMIs."""
    limit = _MIN_LARGE_FRACTION * frequencies[1:].sum()
    return bool(_is_significantly_greater(frequencies[_LARGE_COUNT].sum(), limit))


def _confirm_reads(counts: csr_array, suspects: np.ndarray) -> bool:
    """Return whether `suspects` also have large counts in the genes that similar cells lack.

    A deeply sequenced cell type has large UMI counts in genes that are only rare in other types.
    """
    suspects = suspects[sample_indices(len(suspects), _N_CONFIRMING_CELLS)]
    is_detected = replace_data(counts, np.ones(counts.nnz, np.float32))
    n_genes = np.diff(counts.indptr)
    n_shared = is_detected @ is_detected[suspects].toarray().T
    jaccard_indices = n_shared / (n_genes[:, None] + n_genes[suspects] - n_shared)
    neighbors = np.argsort(-jaccard_indices.T, axis=1, kind="stable")[:, : _N_NEIGHBORS + 1]
    frequencies = [
        _tabulate_rare_genes(counts[[suspect]], _count_detections(counts[rows])).sum(axis=2)
        for suspect, rows in zip(suspects, neighbors, strict=True)
    ]
    return _has_large_counts(np.hstack(frequencies))


def flag_read_cells(counts: csr_array) -> np.ndarray:
    """Return whether each cell holds reads. `counts` must have no empty rows or explicit zeros.

    One cell can have too few rare genes for a test, so the suspects are tested together.
    """
    is_read = np.zeros(counts.shape[0], bool)
    large_totals = np.add.reduceat(counts.data >= _LARGE_COUNT, counts.indptr[:-1], dtype=np.int32)
    candidates = np.flatnonzero(large_totals > _MIN_CANDIDATE_FRACTION * np.diff(counts.indptr))
    if not len(candidates):
        return is_read
    n_detections = _count_detections(counts)
    # Genes that most cells detect hold most of the entries, and are seldom rare in any cell.
    genes = np.flatnonzero(n_detections <= _MAX_GENE_DETECTION_RATE * len(is_read))
    table = _tabulate_rare_genes(counts[:, genes][candidates], n_detections[genes])
    frequencies = table.sum(axis=2)
    n_large, n_detected = frequencies[_LARGE_COUNT], frequencies[1:].sum(axis=0)
    is_suspect = n_large > _MIN_LARGE_FRACTION / 2 * n_detected
    suspect_frequencies = frequencies[:, is_suspect]
    if _has_large_counts(suspect_frequencies) and _confirm_reads(counts, candidates[is_suspect]):
        # Beside reads, a candidate must show that it has fewer large counts than they do.
        large_fraction = suspect_frequencies[_LARGE_COUNT].sum() / suspect_frequencies[1:].sum()
        has_umis = _is_significantly_greater(large_fraction * n_detected, n_large)
        is_read[candidates] = is_suspect | ~has_umis
    return is_read


def has_leveled_totals(counts: csr_array) -> bool:
    """Return whether the cells' totals vary less than their numbers of detected genes.

    With UMIs, that seldom happens unless the cells were selected or downsampled to one depth.
    `counts` must have no empty rows or explicit zeros.
    """
    totals = np.add.reduceat(counts.data, counts.indptr[:-1])
    return bool(np.log(totals).std() < np.log(np.diff(counts.indptr)).std())


def has_rescaled_counts(counts: csr_array) -> bool:
    """Return whether the counts were rescaled and rounded, as SCTransform's corrected counts are.

    `counts` must have no explicit zeros, and no cells with reads.
    """
    zeros, ones, twos, threes, *_ = _tabulate_rare_genes(counts, _count_detections(counts))
    # A Poisson distribution has this many twos, and any mixture of them has more.
    min_twos = (ones * (ones - 1) / (2 * (zeros + 1))).sum(axis=1)
    lacks_twos = _is_significantly_greater(min_twos, twos.sum(axis=1))
    lacks_ones = _is_significantly_greater(twos, ones + threes).any(axis=1)
    min_cells = max(_MIN_RESCALED_FRACTION * counts.shape[0], _MIN_RESCALED_CELLS)
    return bool(np.count_nonzero(lacks_twos | lacks_ones) >= min_cells)
