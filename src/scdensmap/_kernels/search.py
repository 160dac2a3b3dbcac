"""Kernels that find nearest neighbors by comparing queries with all points of inverted lists.

A *residual* is a point or a query minus the centroid of a list. Dot products of 8-bit residuals
give lower bounds on the distances, which reject most points. The distances to the others are
computed in float32, and coordinates are subtracted before they are squared. A matrix product would
suffer from cancellation, and miss neighbors in a tight cluster far from the origin.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .jit import compile_kernel
from .search_intrinsics import (
    SLOTS_PER_BLOCK,
    VECTORS_PER_PASS,
    compute_squared_distance,
    filter_block,
    prefetch_row,
    quantize_difference,
    replace_largest,
    write_block_distances,
)
from .simd import (
    LANE_COUNT,
    count_trailing_zeros,
    less_than,
    load_fields,
    make_zeros,
    mask_less_than,
    maximum,
    minimum,
    store_fields,
)

QUANTIZED_QUERY_NORM = np.float32(126.5)
"""The norm to which a query's residual is scaled, so that each coordinate fits a byte."""
NORM_FACTOR = np.float32(0.9999)
"""Multiplies squared norms, so that rounding in float32 cannot overstate a distance."""
MIN_SQUARED_NORM = np.float32(1e-36)
"""Added to the squared norm of a residual before scaling it, to avoid a division by zero."""
MISSING_SQUARED_DISTANCE = np.float32(1e29)
"""Exceeds every real squared distance."""
# Candidates are evaluated in batches of this size, so that their coordinates can be prefetched.
_CANDIDATE_BATCH_SIZE = 32
MAX_CANDIDATES = _CANDIDATE_BATCH_SIZE + VECTORS_PER_PASS * SLOTS_PER_BLOCK


class InvertedLists(NamedTuple):
    """Points ordered by list. Each list is padded to whole blocks of `SLOTS_PER_BLOCK` *slots*."""

    offsets: np.ndarray
    """The first block of each list, followed by the number of blocks."""
    centroids: np.ndarray
    """One row per list. Rows of coordinates are padded with zeros to a multiple of `LANE_COUNT`."""
    points: np.ndarray
    """One row per slot."""
    point_indices: np.ndarray
    """The point in each slot, or -1 for padding."""
    residuals: np.ndarray
    """The quantized residuals, as `filter_block` takes them."""
    terms: np.ndarray
    """The terms that convert a dot product to a lower bound, as `filter_block` takes them."""
    query_shifts: np.ndarray
    """One row that is added to a query's scaled residual before it is truncated to uint8."""


class NearestPoints(NamedTuple):
    """The nearest points that the scan has seen, with one row per query."""

    squared_distances: np.ndarray
    """Sorted within each vector. Leading zeros pad a row to a multiple of `LANE_COUNT`."""
    indices: np.ndarray
    maxima: np.ndarray
    """The largest squared distance, and the bits of its vector's int32 index."""


class ScanBuffers(NamedTuple):
    """The scratch memory of `scan_lists`."""

    probe_counts: np.ndarray
    """The number of queries that probe each list. It is zero between calls."""
    probes: np.ndarray
    """For each list, a float32 row of the index and the squared residual of each such query."""
    residuals: np.ndarray
    """The quantized residuals of the queries of one pass."""
    terms: np.ndarray
    """A row for each of them: twice its scale, its bound for `filter_block`, its squared norm."""
    candidates: np.ndarray
    """`MAX_CANDIDATES` rows of a query and a slot whose exact distance is pending."""


@compile_kernel
def compare_centroids(
    queries: np.ndarray,
    centroids: np.ndarray,
    probe_range: float,
    n_bisections: int,
    distances: np.ndarray,
    summary: np.ndarray,
) -> None:
    """Write the squared distances from queries to centroids, and select the lists to probe.

    `queries` has shape (blocks, dimensions, lanes), and `distances` (blocks, lists, lanes). Each
    query's row of `summary` receives its nearest list, the squared distance d₁ to that list, and a
    threshold that includes the list of every rank r with `sqrt(r) * (dᵣ - d₁) / d₂ <= probe_range`.
    """
    n_blocks, n_lists, _ = distances.shape
    zeros = make_zeros(0)
    for block in range(n_blocks):
        for first_list in range(0, n_lists, VECTORS_PER_PASS):
            write_block_distances(queries, block, centroids, first_list, distances)

        start = block * n_lists * LANE_COUNT
        nearest_list = zeros
        nearest = second_nearest = zeros + MISSING_SQUARED_DISTANCE
        for list_index in range(n_lists):
            (distance,) = load_fields(distances, start + list_index * LANE_COUNT, (0,))
            nearest_list = maximum(nearest_list, less_than(distance, nearest) * list_index)
            second_nearest = minimum(second_nearest, maximum(nearest, distance))
            nearest = minimum(nearest, distance)

        # Bisect for the smallest fraction f of `max_gap` that includes at least 1 / f² lists.
        max_gap = second_nearest * probe_range
        fraction = zeros + 1
        for iteration in range(n_bisections):
            step = 0.5 / (1 << iteration)
            trial = fraction - step
            threshold = nearest + trial * max_gap
            rank = zeros
            for list_index in range(n_lists):
                (distance,) = load_fields(distances, start + list_index * LANE_COUNT, (0,))
                rank = rank + less_than(distance, threshold)
            fraction = trial + less_than(rank * trial * trial, 1) * step
        fields = nearest_list, nearest, nearest + fraction * max_gap
        store_fields(summary, block * LANE_COUNT, fields)


@compile_kernel
def scan_lists(
    queries: np.ndarray,
    lists: InvertedLists,
    centroid_distances: np.ndarray,
    lower: np.ndarray,
    upper: np.ndarray,
    nearest: NearestPoints,
    buffers: ScanBuffers,
) -> None:
    """Update `nearest` with the points of the probed lists.

    A query probes the lists whose `centroid_distances` are above its `lower` and at most its
    `upper`. Unless a random bound fails, its result does not depend on the other queries.
    """
    offsets, centroids, points, point_indices, point_residuals, point_terms, shifts = lists
    distances, indices, maxima = nearest
    probe_counts, probes, residuals, terms, candidates = buffers
    for block in range(len(centroid_distances)):
        (low,) = load_fields(lower, block * LANE_COUNT, (0,))
        (high,) = load_fields(upper, block * LANE_COUNT, (0,))
        start = block * centroid_distances.shape[1] * LANE_COUNT
        for list_index in range(len(centroids)):
            (distance,) = load_fields(centroid_distances, start + list_index * LANE_COUNT, (0,))
            mask = mask_less_than(low, distance) & ~mask_less_than(high, distance)
            while mask:
                lane = count_trailing_zeros(mask)
                mask &= mask - 1
                probe = np.uint64(probe_counts[list_index])
                probes[list_index, probe, 0] = block * LANE_COUNT + lane
                probes[list_index, probe, 1] = centroid_distances[block, list_index, lane]
                probe_counts[list_index] += 1

    n_candidates = 0
    for list_index in range(len(centroids)):
        n_probes = probe_counts[list_index]
        probe_counts[list_index] = 0
        last_block = offsets[list_index + 1] - 1
        for first_probe in range(0, n_probes, VECTORS_PER_PASS):
            n_rows = min(n_probes - first_probe, VECTORS_PER_PASS)
            for row in range(VECTORS_PER_PASS):
                terms[row, 1] = -np.inf
            for row in range(n_rows):
                query = np.uint32(probes[list_index, np.uint64(first_probe + row), 0])
                squared_norm = probes[list_index, np.uint64(first_probe + row), 1]
                factor = QUANTIZED_QUERY_NORM / np.sqrt(squared_norm + MIN_SQUARED_NORM)
                quantize_difference(
                    queries, query, centroids, list_index, factor, shifts, residuals, row
                )
                terms[row, 0] = np.float32(2) / factor
                terms[row, 2] = squared_norm * NORM_FACTOR
                terms[row, 1] = maxima[query, 0] - terms[row, 2]

            for block in range(offsets[list_index], last_block + 1):
                mask, other_mask = filter_block(
                    point_residuals, point_terms, block, residuals, terms
                )
                first_bit = 0
                while mask | other_mask:
                    # Alternating between the masks lets the CPU update two queries at once.
                    if other_mask:
                        mask, other_mask, first_bit = other_mask, mask, 64 - first_bit
                    bit = first_bit + count_trailing_zeros(mask)
                    mask &= mask - 1
                    probe = np.uint64(first_probe + bit // SLOTS_PER_BLOCK)
                    slot = block * SLOTS_PER_BLOCK + bit % SLOTS_PER_BLOCK
                    candidates[np.uint64(n_candidates), 0] = probes[list_index, probe, 0]
                    candidates[np.uint64(n_candidates), 1] = slot
                    n_candidates += 1
                    prefetch_row(points, slot)
                is_list_complete = block == last_block and first_probe + n_rows == n_probes
                if n_candidates < _CANDIDATE_BATCH_SIZE and not is_list_complete:
                    continue
                for index in range(n_candidates):
                    query, candidate = candidates[index, 0], candidates[index, 1]
                    squared = compute_squared_distance(queries, query, points, candidate)
                    point = point_indices[candidate]
                    replace_largest(distances, indices, maxima, query, squared, point)
                n_candidates = 0
                for row in range(n_rows):
                    query = np.uint32(probes[list_index, np.uint64(first_probe + row), 0])
                    terms[row, 1] = maxima[query, 0] - terms[row, 2]
