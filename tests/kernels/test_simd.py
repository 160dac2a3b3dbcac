"""The SIMD type, and the elementary functions that are built on it."""

import platform
import re

import numpy as np
import pytest
from numba import njit

from scdensmap._kernels.elementary import approximate_power, log2, power
from scdensmap._kernels.simd import (
    LANE_COUNT,
    gather_fields,
    load_fields,
    scatter_fields,
    store_fields,
)


@njit
def compute_log2_and_power(values, exponent, output):
    for row in range(0, len(values), LANE_COUNT):
        (x,) = load_fields(values, row, (0,))
        store_fields(output, row, (log2(x), power(x, exponent)))


@njit
def compute_approximate_power(values, exponent, output):
    for row in range(0, len(values), LANE_COUNT):
        (x,) = load_fields(values, row, (0,))
        store_fields(output, row, (approximate_power(x, exponent),))


@njit
def gather_and_scatter_rows(table, row_indices, axes, gathered, scattered):
    store_fields(gathered, 0, gather_fields(table, row_indices, 0, (axes, 0)))
    scatter_fields(scattered, row_indices, 0, load_fields(table, 0, (axes, 0)))


@pytest.mark.parametrize("exponent", [0.3, 0.895, 1.33, 2.0])
def test_log2_and_power_meet_documented_error_bounds(exponent):
    values = np.geomspace(1e-8, 1e8, 160_000).astype(np.float32)
    output = np.empty((len(values), 2), np.float32)
    compute_log2_and_power(values, exponent, output)
    np.testing.assert_allclose(output[:, 0], np.log2(values.astype(float)), atol=1.3e-4, rtol=0)
    np.testing.assert_allclose(output[:, 1], values.astype(float) ** exponent, rtol=3e-4)


@pytest.mark.parametrize("exponent", [0.3, 0.895, 1.0])
def test_approximate_power_meets_documented_error_bound(exponent):
    values = np.geomspace(1e-8, 1e8, 160_000).astype(np.float32)
    output = np.empty_like(values)
    compute_approximate_power(values, exponent, output)
    np.testing.assert_allclose(output, values.astype(float) ** exponent, rtol=0.06)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="inspects x86 assembly")
def test_simd_arithmetic_compiles_to_vector_instructions():
    """The test inspects the assembly and not the IR, because LLVM may scalarize vectors."""
    values = np.ones(LANE_COUNT, np.float32)
    compute_log2_and_power(values, 0.5, np.empty((LANE_COUNT, 2), np.float32))
    assembly = compute_log2_and_power.inspect_asm(compute_log2_and_power.signatures[0])
    n_packed_multiplications = len(re.findall(r"(mul|madd\d*)ps\b", assembly))
    n_scalar_multiplications = len(re.findall(r"(mul|madd\d*)ss\b", assembly))
    assert n_packed_multiplications >= 5
    assert n_scalar_multiplications < 5
    assert "powf" not in assembly


@pytest.mark.parametrize("n_columns", [2, 5, 7])
def test_gather_and_scatter_match_numpy_indexing(n_columns):
    rng = np.random.default_rng(0)
    table = rng.random((LANE_COUNT, n_columns), np.float32)
    row_indices = rng.permutation(LANE_COUNT).astype(np.uint32)
    gathered = np.empty_like(table)
    scattered = np.empty_like(table)
    axes = tuple(range(n_columns - 1))
    gather_and_scatter_rows(table, row_indices, axes, gathered, scattered)
    np.testing.assert_array_equal(gathered, table[row_indices])
    np.testing.assert_array_equal(scattered[row_indices], table)
