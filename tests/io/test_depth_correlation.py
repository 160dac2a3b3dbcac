"""The stored rank correlation of the graph's radii with sequencing depth."""

import numpy as np
import pytest
from scipy.sparse import csr_array
from scipy.stats import spearmanr

import scdensmap as dm
from tests.biological_maps import make_biological_map, make_count_adata
from tests.helpers import get_original_radii, log_normalize, make_mixture_adata


def compute_stored_correlation(adata):
    dm.tl.densmap(adata, maxiter=1)
    return adata.uns["densmap"]["radii"].get("depth_correlation")


def test_recorded_depths_give_exact_correlation():
    adata = make_count_adata()
    depths = adata.X.sum(axis=1)
    adata.obs["total_counts"] = np.where(np.arange(adata.n_obs) < 100, np.nan, depths)
    actual = compute_stored_correlation(adata)
    assert actual == pytest.approx(spearmanr(depths[100:], get_original_radii(adata)[100:])[0])


@pytest.mark.parametrize("log_base", [None, np.e, 2])
def test_counts_give_correlation_within_sampling_error(log_base):
    adata = make_count_adata()
    depths = adata.X.sum(axis=1)
    if log_base is not None:
        log_normalize(adata, base=log_base)
    actual = compute_stored_correlation(adata)
    expected = spearmanr(depths, get_original_radii(adata))[0]
    assert expected < -0.3
    assert actual == pytest.approx(expected, abs=2 * (1 - expected**2) / 150**0.5)


@pytest.mark.parametrize("first_cell_counts", [[1, 1, 1, 1], [1, 1, 2, 4]])
def test_one_atypical_cell_does_not_decide_the_encoding(first_cell_counts):
    adata = make_count_adata()[:100].copy()
    dm.pp.neighbors(adata)
    counts = adata.X.toarray().astype(np.float64)
    counts[0] = np.pad(first_cell_counts, (0, adata.n_vars - len(first_cell_counts)))
    depths = counts.sum(axis=1)
    adata.X = csr_array(counts * 10_000 / depths[:, None])
    actual = compute_stored_correlation(adata)
    assert actual == pytest.approx(spearmanr(depths, get_original_radii(adata))[0], abs=0.01)


@pytest.mark.parametrize("value", [-1, np.inf, np.nan, 0])
def test_invalid_counts_give_no_correlation(value):
    adata = make_count_adata()
    adata.X = csr_array(np.full(adata.shape, value, np.float32))
    assert compute_stored_correlation(adata) is None


def test_binarized_counts_give_no_correlation():
    adata = make_count_adata()
    adata.X.data[:] = 1
    assert compute_stored_correlation(adata) is None


def test_values_that_are_not_counts_give_no_correlation():
    adata = make_count_adata()
    adata.X.data = np.random.default_rng(0).uniform(0.5, 50, adata.X.nnz).astype(np.float32)
    assert compute_stored_correlation(adata) is None


def test_correlation_is_absent_without_counts_and_on_biological_map():
    assert compute_stored_correlation(make_mixture_adata()) is None
    assert "depth_correlation" not in make_biological_map().uns["densmap"]["radii"]
