"""The principal axes of many gene sets at once."""

import numpy as np
import pytest
from pandas.testing import assert_frame_equal

from scdensmap._kernels.orthonormal import orthonormalize_rows
from scdensmap._variability.estimators.counts.axes import DominantAxes
from scdensmap._variability.estimators.counts.regression import LevelFit
from scdensmap._variability.estimators.counts.summaries import compute_squared_lengths
from tests.helpers import run_variability
from tests.simulators.counts import load_pbmc, select_top_genes


def test_orthonormalize_rows_matches_qr_and_zeroes_dependent_rows():
    matrices = np.random.default_rng(0).standard_normal((3, 4, 30), np.float32)
    expected = np.linalg.qr(matrices[:, :3].mT).Q.mT
    matrices[:, 3] = matrices[:, 0] - 2 * matrices[:, 1]
    orthonormalize_rows(matrices)
    np.testing.assert_allclose(abs(matrices[:, :3]), abs(expected), atol=1e-5)
    assert not matrices[:, 3].any()


@pytest.mark.parametrize("sample_key", [None, "donor"])
def test_gene_set_result_is_independent_of_other_sets(sample_key):
    adata = load_pbmc()[:400].copy()
    indices = np.arange(adata.n_obs)
    adata.obs["group"], adata.obs["donor"] = indices % 2, indices % 3
    genes = adata.var_names[select_top_genes(adata.X, 300)]
    # With the largest set, the others are padded beyond the number of cells of a unit.
    gene_sets = {"few": genes[:3], "small": genes[:10], "medium": genes[:50], "large": genes[70:]}
    table = run_variability(adata, gene_sets=gene_sets, sample_key=sample_key)
    table = table.drop(columns="pval_adj")
    radii, dispersions = (
        table.query("gene_set == 'medium'").groupby("measure", sort=False)["spread"].mean()
    )
    assert radii < 0.95 * dispersions
    for name in ("few", "small", "medium"):
        expected = run_variability(adata, gene_sets={name: gene_sets[name]}, sample_key=sample_key)
        actual, expected = (
            rows.loc[rows["gene_set"] == name, list(table)].reset_index(drop=True)
            for rows in (table, expected)
        )
        assert_frame_equal(actual, expected, rtol=1e-3, atol=1e-5)


def test_local_radius_is_exactly_zero_if_axes_have_all_variance():
    squared_cvs = np.linspace(0.01, 2, 100).reshape(1, 1, -1)
    errors, ones = np.zeros((2, *squared_cvs.shape)), np.ones((1, 1), np.float32)
    fit = LevelFit(squared_cvs, errors, squared_cvs[0], errors[:, 0])
    axes = DominantAxes(ones[None], np.zeros((2, 1, 1)), ones[None], ones)
    (radii, dispersions), _ = compute_squared_lengths(fit, axes)
    np.testing.assert_array_equal(radii, 0)
    assert (dispersions > 0).all()
