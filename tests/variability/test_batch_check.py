"""The check for batches that a corrected graph hides goes by evidence, and not by names."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from sklearn.cluster import KMeans

import scdensmap as dm
from tests.helpers import run_variability
from tests.simulators.counts import build_populations, load_pbmc, simulate_counts, stack_matrices

TOOLS = [run_variability, dm.tl.local_variability]
SPREAD = 0.3


def subtract_means(values, labels):
    return values - pd.DataFrame(values).groupby(labels.to_numpy()).transform("mean").to_numpy()


@cache
def _build_cached_adata(n_batches):
    rng = np.random.default_rng(0)
    batches = np.arange(400) % n_batches
    shifts = rng.normal(0, 0.3, (n_batches, 300))[batches]
    populations = build_populations(load_pbmc(), ["cell_type"], 300)[:2]
    matrices = [simulate_counts(population, 400, SPREAD, rng, shifts) for population in populations]
    adata = stack_matrices(matrices, group=["a", "b"])
    adata.obs["batch"] = np.tile(batches, 2)
    adata.layers["log"] = np.log1p(1000 * adata.X.toarray() / adata.X.sum(axis=1)[:, None])
    adata.obsm["X_pca"], loadings, *_ = sc.pp.pca(adata.layers["log"], 20, return_info=True)
    adata.varm["PCs"] = loadings.T
    adata.obs["cluster"] = KMeans(30, n_init=1, random_state=0).fit_predict(adata.obsm["X_pca"])
    adata.obs["random"] = rng.integers(100, size=adata.n_obs)
    return adata


def make_batch_adata(n_batches=3):
    """Return two groups of equal spread, with batch shifts and an uncorrected PCA."""
    return _build_cached_adata(n_batches).copy()


def build_graph(adata, key, points):
    adata.obsm[key] = points
    dm.pp.neighbors(adata, use_rep=key)
    return adata


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("key", ["X_pca", "X_harmony"])
@pytest.mark.parametrize("counts_layer", [None, "X"])
def test_corrected_graph_is_refused_under_any_name(tool, key, counts_layer):
    adata = make_batch_adata()
    build_graph(adata, key, subtract_means(adata.obsm["X_pca"], adata.obs["batch"]))
    with pytest.raises(ValueError, match=rf"on '{key}'.*obs\['batch'\].*`batch_key`"):
        tool(adata, counts_layer=counts_layer)


@pytest.mark.parametrize("n_batches", [2, 20])
def test_pca_of_corrected_expression_is_refused(n_batches):
    adata = make_batch_adata(n_batches)
    points = sc.pp.pca(subtract_means(adata.layers["log"], adata.obs["batch"]), 20)
    with pytest.raises(ValueError, match=r"obs\['batch'\]"):
        run_variability(build_graph(adata, "X_pca", points))
    table = run_variability(adata, "dispersion", batch_key="batch")
    np.testing.assert_allclose(table["spread"], SPREAD, rtol=0.1)


def test_column_with_integer_name_is_checked():
    adata = make_batch_adata()
    points = sc.pp.pca(subtract_means(adata.layers["log"], adata.obs["batch"]), 20)
    adata.obs = adata.obs.rename(columns={"batch": 0})
    with pytest.raises(ValueError, match=r"obs\[0\]"):
        run_variability(build_graph(adata, "X_pca", points))


@pytest.mark.parametrize("tool", TOOLS)
@pytest.mark.parametrize("is_subset", [False, True])
def test_plain_pca_is_accepted_under_any_name(tool, is_subset):
    adata = make_batch_adata()
    if is_subset:
        adata = adata[adata.obs["batch"] == 0][60:].copy()
    tool(build_graph(adata, "X_pca_30", adata.obsm["X_pca"][:, :12]))
    assert {"variability", "local_variability"} & set(adata.uns)


def test_subset_without_loadings_is_accepted_only_under_the_default_name():
    adata = make_batch_adata()[150:].copy()
    del adata.varm["PCs"]
    table = run_variability(build_graph(adata, "X_pca", adata.obsm["X_pca"]))
    with pytest.raises(ValueError, match=r"plain PCA.*constant column"):
        run_variability(build_graph(adata, "X_latent", adata.obsm["X_pca"]))
    adata.obs["constant"] = 0
    actual = run_variability(adata, batch_key="constant")
    np.testing.assert_allclose(actual["ratio"], table["ratio"], rtol=1e-3)


def test_corrected_conditions_that_are_compared_are_not_batches():
    adata = make_batch_adata(2)
    build_graph(adata, "X_pca", subtract_means(adata.obsm["X_pca"], adata.obs["batch"]))
    table = run_variability(adata, "dispersion", condition_key="batch")
    np.testing.assert_allclose(table["spread"], SPREAD, rtol=0.15)
