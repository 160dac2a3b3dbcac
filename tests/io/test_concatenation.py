"""Concatenated embeddings are refused unless all positions are from one run."""

from functools import cache

import anndata as ad
import numpy as np
import pytest

import scdensmap as dm
from tests.helpers import ROOT, make_adata, make_graph_adata, simulate_mixture, take_snapshot

POINTS, _ = simulate_mixture()
ERROR_PATTERN = "embedded separately and then concatenated"
MERGE_STRATEGIES = pytest.mark.parametrize("uns_merge", ["same", "first", "unique"])


@cache
def embed_cells(start, stop):
    adata = make_graph_adata(POINTS[start:stop])
    dm.tl.densmap(adata, maxiter=5)
    dm.tl.lambda_sweep(adata, [1], maxiter=5)
    return adata


def concatenate_parts(parts, uns_merge, **options):
    return ad.concat(parts, uns_merge=uns_merge, index_unique="-", **options)


def assert_embedding_is_refused(adata):
    query = make_adata(POINTS[:9])
    snapshots = take_snapshot(adata), take_snapshot(query)
    for call in [
        lambda: dm.pl.densmap(adata),
        lambda: dm.pl.radii(adata),
        lambda: dm.tl.project(query, adata),
        lambda: dm.tl.embedding_quality(adata, "densmap"),
        lambda: dm.tl.embedding_quality(adata, "lambda_sweep_0"),
    ]:
        with pytest.raises(ValueError, match=ERROR_PATTERN):
            call()
    assert (take_snapshot(adata), take_snapshot(query)) == snapshots


def assert_all_cells_are_plotted(adata):
    axes = dm.pl.densmap(adata, show=False)
    assert len(axes.collections[0].get_offsets()) == adata.n_obs


@MERGE_STRATEGIES
@pytest.mark.parametrize("boundary", [300, 400])
def test_separate_embeddings_are_refused_until_recomputed(uns_merge, boundary, tmp_path):
    adata = concatenate_parts([embed_cells(0, boundary), embed_cells(boundary, 600)], uns_merge)
    adata.write_h5ad(tmp_path / "cells.h5ad")
    for variant in adata, adata[::5].copy(), ad.read_h5ad(tmp_path / "cells.h5ad"):
        assert_embedding_is_refused(variant)
    dm.pp.neighbors(adata)
    dm.tl.densmap(adata, maxiter=5)
    assert_all_cells_are_plotted(adata)


@MERGE_STRATEGIES
def test_embedding_without_run_id_is_refused_beside_another(uns_merge):
    parts = [embed_cells(0, 300).copy(), embed_cells(300, 600).copy()]
    for part in parts:
        del part.uns["densmap"]["layouts"]["X_densmap"]["run_ids"]
        del part.uns["lambda_sweep"]["layouts"]["lambda_sweep_0"]["run_ids"]
    assert_embedding_is_refused(concatenate_parts(parts, uns_merge))


@MERGE_STRATEGIES
def test_overlapping_subsets_of_one_embedding_are_accepted(uns_merge):
    for adata in embed_cells(0, 400), ad.read_h5ad(ROOT / "tests" / "format_3.h5ad"):
        assert_all_cells_are_plotted(concatenate_parts([adata[:300], adata[100:]], uns_merge))


@MERGE_STRATEGIES
def test_reference_and_its_queries_are_accepted(uns_merge):
    for reference in embed_cells(0, 400), ad.read_h5ad(ROOT / "tests" / "format_3.h5ad"):
        points = reference.obsm["X_pca"]
        queries = [
            dm.tl.project(make_adata(points[start::9] + 0.01), reference, copy=True)
            for start in range(2)
        ]
        for parts in [reference, *queries], [*queries, reference], queries:
            assert_all_cells_are_plotted(concatenate_parts(parts, uns_merge))


@MERGE_STRATEGIES
def test_query_is_refused_beside_another_embedding(uns_merge):
    query = dm.tl.project(make_adata(POINTS[:50] + 0.01), embed_cells(0, 300), copy=True)
    with pytest.raises(ValueError, match=ERROR_PATTERN):
        dm.pl.densmap(concatenate_parts([query, embed_cells(300, 600)], uns_merge))


def test_cells_without_positions_are_accepted_after_outer_join():
    adata = concatenate_parts(
        [embed_cells(0, 400), make_adata(POINTS[400:])], "first", join="outer"
    )
    offsets = dm.pl.densmap(adata, show=False).collections[0].get_offsets()
    assert np.isfinite(offsets).all(axis=1).sum() == 400
