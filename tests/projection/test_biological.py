"""`tl.project` into an embedding with `radius="biological"`."""

import numpy as np
import pandas as pd
import pytest

import scdensmap as dm
from tests.biological_maps import make_count_adata, split_reference_and_query
from tests.helpers import capture_log


@pytest.fixture
def reference_and_query():
    reference, query = split_reference_and_query(make_count_adata())
    dm.tl.densmap(reference, radius="biological")
    return reference, query


def test_query_gets_local_variability_of_reference_neighbors(reference_and_query):
    reference, query = reference_and_query
    with capture_log("info") as log:
        dm.tl.project(query, reference)
    assert "not the query's own" in log.getvalue()
    spreads = np.exp(query.obs["densmap_radius_original"] / 2).groupby(query.obs["group"]).median()
    expected = reference.obs.groupby("group")["local_variability"].median()
    np.testing.assert_allclose(spreads, expected, rtol=0.05)
    assert spreads["b"] > 1.25 * spreads["a"]


def test_positions_outliers_and_labels_use_graph_radius(reference_and_query):
    reference, query = reference_and_query
    result = dm.tl.project(query, reference, labels="group", copy=True)
    reference.uns["densmap"]["params"]["radius"] = "graph"
    reference.obs["densmap_radius_original"] = reference.obs.pop("densmap_radius_graph")
    expected = dm.tl.project(query, reference, labels="group", copy=True)
    np.testing.assert_array_equal(result.obsm["X_densmap"], expected.obsm["X_densmap"])
    columns = ["densmap_outside", "densmap_group", "densmap_group_confidence"]
    pd.testing.assert_frame_equal(result.obs[columns], expected.obs[columns])
    np.testing.assert_array_equal(
        result.obs["densmap_radius_graph"], expected.obs["densmap_radius_original"]
    )
    dm.tl.project(result, reference)
    assert "densmap_radius_graph" not in result.obs


def test_biological_radius_is_independent_of_query_batch(reference_and_query):
    reference, query = reference_and_query
    full, subset = (dm.tl.project(cells, reference, copy=True) for cells in (query, query[::7]))
    column = "densmap_radius_original"
    np.testing.assert_array_equal(subset.obs[column], full.obs[column][::7])


def test_reference_cells_keep_their_biological_radius(reference_and_query):
    reference, _ = reference_and_query
    result = dm.tl.project(reference[::5], reference, copy=True)
    column = "densmap_radius_original"
    np.testing.assert_array_equal(result.obs[column], reference.obs[column][::5])


def test_missing_graph_radius_raises(reference_and_query):
    reference, query = reference_and_query
    del reference.obs["densmap_radius_graph"]
    with pytest.raises(ValueError, match="lacks the record or the radii"):
        dm.tl.project(query, reference)
