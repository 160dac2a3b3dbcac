"""Integer counts that are not UMIs, derived from UMI counts."""

from __future__ import annotations

import numpy as np
from scipy.sparse import csr_array


def simulate_reads(
    counts: csr_array, reads_per_molecule: float = 10, stray_fraction: float = 0
) -> csr_array:
    """Return a geometric number of reads per molecule, plus single reads in random genes."""
    rng = np.random.default_rng(0)
    reads = csr_array(counts, copy=True)
    reads.data += rng.negative_binomial(reads.data, 1 / reads_per_molecule)
    return reads + csr_array(rng.random(reads.shape, np.float32) < stray_fraction)


def simulate_corrected_counts(counts: csr_array) -> csr_array:
    """Return what SCTransform does: the rounded counts with each residual at the median depth."""
    depths = np.ravel(counts.sum(axis=1))
    proportions = np.ravel(counts.sum(axis=0)) / depths.sum() + 1e-12
    means, target_means = np.outer(depths, proportions), np.median(depths) * proportions
    squared_cv = 0.3
    scales = np.sqrt(
        (target_means + squared_cv * target_means**2) / (means + squared_cv * means**2)
    )
    corrected = np.rint(target_means + (counts.toarray() - means) * scales)
    return csr_array(corrected.clip(0).astype(np.float32))
