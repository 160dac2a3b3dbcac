"""Every tool and plot gives the in-memory result for an object from `read_lazy`."""

from contextlib import contextmanager
from functools import cache, partial
from io import BytesIO

import anndata as ad
import dask.array
import h5py
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import scanpy as sc

import scdensmap as dm
from tests.biological_maps import make_count_adata
from tests.helpers import log_normalize

PLOTS = [
    partial(dm.pl.densmap, color=["group", "G3"], gene_symbols="symbol"),
    partial(dm.pl.densne, color="local_variability", split_by="half"),
    dm.pl.radii,
    dm.pl.lambda_sweep,
    dm.pl.variability,
    partial(dm.pl.variability_genes, groups="b"),
]


@cache
def build_annotated_adata():
    adata = make_count_adata()[::3].copy()
    adata.obs["is_kept"] = np.arange(adata.n_obs) >= 20
    adata.obs["total_counts"] = adata.X.sum(axis=1)
    adata.var["symbol"] = [f"G{index}" for index in range(adata.n_vars)]
    adata.var["is_kept"] = np.arange(adata.n_vars) >= 20
    adata.raw = adata.copy()
    sc.pp.pca(log_normalize(adata), 10)
    adata.obsm["table"] = adata.obs[["total_counts"]]
    dm.pp.neighbors(adata)
    return adata


@contextmanager
def open_lazily(adata, path):
    adata.copy().write_h5ad(path)
    with h5py.File(path) as file:
        yield ad.experimental.read_lazy(file)


def run_tools(adata):
    dm.tl.variability(
        adata, "group", mask_obs="is_kept", mask_var="is_kept", genes=True, gene_symbols="symbol"
    )
    dm.tl.local_variability(adata, batch_key="half")
    dm.tl.densne(adata, maxiter=10, radius="biological")
    dm.tl.densmap(adata, maxiter=10, scale_by="group")
    dm.tl.lambda_sweep(adata, [0, 1], maxiter=10)
    dm.tl.embedding_quality(adata, "densmap", groupby="group")
    dm.pp.neighbors(adata, key_added="rebuilt")
    return adata


@pytest.fixture(scope="module")
def analyzed_adata():
    return run_tools(build_annotated_adata().copy())


def assert_cells_equal(actual, expected):
    pd.testing.assert_frame_equal(
        actual.obs.astype(object), expected.obs.astype(object), check_index_type=False
    )
    assert set(actual.obsm) == set(expected.obsm)
    for key, array in expected.obsm.items():
        np.testing.assert_array_equal(actual.obsm[key], array)


def render_plot(plot, adata):
    plot(adata, show=False)
    stream = BytesIO()
    plt.savefig(stream, format="rgba", dpi=40)
    plt.close()
    return np.frombuffer(stream.getvalue(), np.uint8)


def test_tools_give_in_memory_results_and_leave_matrices_on_disk(analyzed_adata, tmp_path):
    with open_lazily(build_annotated_adata(), tmp_path / "cells.h5ad") as adata:
        assert_cells_equal(run_tools(adata), analyzed_adata)
        for get_table in (dm.get.variability_df, dm.get.variability_genes_df):
            pd.testing.assert_frame_equal(get_table(adata), get_table(analyzed_adata))
        assert isinstance(adata.X, dask.array.Array)
        assert isinstance(adata.raw.X, dask.array.Array)


def test_stored_results_give_in_memory_plots_and_projection(analyzed_adata, tmp_path):
    reference, query = analyzed_adata.copy(), build_annotated_adata().raw.to_adata()
    del query.obsm["X_pca"]
    with (
        open_lazily(reference, tmp_path / "reference.h5ad") as lazy_reference,
        open_lazily(query, tmp_path / "query.h5ad") as lazy_query,
    ):
        for plot in PLOTS:
            expected_image = render_plot(plot, reference)
            np.testing.assert_array_equal(render_plot(plot, lazy_reference), expected_image)
        dm.tl.project(lazy_query, lazy_reference, labels="group")
        dm.tl.project(query, reference, labels="group")
        assert_cells_equal(lazy_query, query)


def test_zarr_subset_without_loaded_index_gives_in_memory_result(tmp_path):
    source = build_annotated_adata()
    adata = ad.AnnData(source.X, source.obs[["group"]], obsm={"table": source.obsm["table"]})
    adata.write_zarr(tmp_path / "cells.zarr")
    lazy_adata = ad.experimental.read_lazy(tmp_path / "cells.zarr", load_annotation_index=False)
    actual = dm.tl.variability(lazy_adata[50:], "group", copy=True)
    expected = dm.tl.variability(adata[50:], "group", copy=True)
    assert_cells_equal(actual, expected)
    pd.testing.assert_frame_equal(dm.get.variability_df(actual), dm.get.variability_df(expected))
