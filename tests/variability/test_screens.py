"""Many groups against a control, and counts that are measured as Dask tasks."""

import os
from collections import Counter
from contextlib import ExitStack
from functools import partial

import anndata as ad
import dask
import dask.array
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal
from scipy.sparse import csc_array, csr_array
from threadpoolctl import ThreadpoolController

import scdensmap as dm
from scdensmap._backend.cpu import CpuBackend
from scdensmap._io.counts import shuffle, tasks
from scdensmap._io.counts.matrix import CountMatrix
from scdensmap._variability import design, pipeline, screen
from tests.helpers import make_adata, run_variability
from tests.simulators.counts import load_pbmc, select_top_genes, thin_counts
from tests.simulators.screens import CONTROL, open_local_cluster, simulate_screen


@pytest.fixture
def small_screen(monkeypatch):
    """Return 8 groups that count as a screen of 3 or more partitions."""
    for module in (design, screen):
        monkeypatch.setattr(module, "MAX_BACKGROUND_GROUPS", 3)
    monkeypatch.setattr(screen, "_MAX_UNITS_PER_PARTITION", 3)
    adata = simulate_screen(10, 90, 120)
    adata.obs["group"] = adata.obs["group"].where(~adata.obs["group"].isin(["8", "9"]), CONTROL)
    return adata


def compute_tables(adata, **options):
    dm.tl.variability(adata, "group", **options)
    entry = adata.uns["variability"]
    return {name: table for name, table in entry.items() if isinstance(table, pd.DataFrame)}


def assert_tables_equal(actual, expected, **options):
    assert actual.keys() == expected.keys()
    for name in expected:
        assert_frame_equal(actual[name], expected[name], **options)


@pytest.mark.parametrize("options", [{}, {"sample_key": "donor", "covariates": "age"}])
def test_partitions_give_the_result_of_one_table(small_screen, monkeypatch, options):
    adata, groups = small_screen, small_screen.obs["group"].to_numpy()
    adata.obs["age"] = adata.obs["donor"] ** 2.0
    counts = adata.X.toarray()
    # One group has a lower tilt depth than the control, one responds, and one is too small.
    counts[groups == "1"] = thin_counts(
        adata.X[groups == "1"], 0.3, np.random.default_rng(0)
    ).toarray()
    counts[groups == "2", :4] += 15
    counts[np.flatnonzero(groups == "7")[10:]] = 0
    adata.X = csr_array(counts)
    options = options | {"reference": CONTROL, "gene_sets": {"half": adata.var_names[:60]}}
    actual = compute_tables(adata, **options)
    monkeypatch.setattr(pipeline, "is_screen", lambda *_: False)
    assert_tables_equal(actual, compute_tables(adata, **options), rtol=1e-4, atol=1e-5)
    assert actual["ratios"]["responder_fraction"].notna().any()
    assert actual["ratios"]["ratio"].isna().any()


def test_group_outside_background_finds_its_mislabeled_cells(monkeypatch):
    adata = load_pbmc()
    adata = adata[:, select_top_genes(adata.X, 300)].copy()
    adata.obs["group"] = adata.obs["cell_type"].copy()
    monocytes = adata.obs_names[adata.obs["group"] == "Monocyte"]
    adata.obs.loc[monocytes[:30], "group"] = "B"
    expected_fraction = 30 / (adata.obs["group"] == "B").sum()
    monkeypatch.setattr(design, "MAX_BACKGROUND_GROUPS", 2)
    table = run_variability(adata, groups="B", reference="NK")
    np.testing.assert_allclose(table["mislabeled_fraction"], expected_fraction, atol=0.02)


def test_group_limit_depends_on_design():
    groups = np.arange(2002).repeat(2)
    adata = make_adata(np.zeros((len(groups), 2)), group=groups, half=np.resize([0, 1], 4004))
    for options, advice in [
        ({}, "rest the limit is 2,000.*`mask_obs`.*`reference`"),
        ({"condition_key": "half"}, "conditions or a trend the limit is 2,000.*`groups`"),
        ({"reference": 0, "genes": True}, "gene table the limit is 2,000.*`groups`"),
        ({"reference": "all_pairs"}, "the limit is 20,000"),
        ({"reference": "typo"}, r"'49'\] and 1,952 more, not 'typo'"),
    ]:
        with pytest.raises(ValueError, match=advice):
            run_variability(adata, **options)
    table = run_variability(adata, "dispersion", reference=0, groups=[5, 2001])
    assert table["group"].tolist() == ["5", "2001"]


@pytest.mark.parametrize(
    ("convert_block", "block_shape"),
    [(csr_array, (7, -1)), (csc_array, (-1, 2)), (np.array, (9, 4))],
)
@pytest.mark.parametrize(
    ("cells_per_read", "cached_chunks"), [(10, slice(0)), (1000, slice(0)), (1000, slice(0, 16, 3))]
)
def test_shuffle_delivers_the_rows_of_each_chunk(
    monkeypatch, convert_block, block_shape, cells_per_read, cached_chunks
):
    monkeypatch.setattr(shuffle, "_MAX_BRANCHES", 3)
    rng = np.random.default_rng(0)
    values = rng.integers(3, size=(100, 6))
    array = dask.array.from_array(values, block_shape).map_blocks(convert_block)
    cell_rows = rng.permutation(np.append(np.arange(100), [-1] * 5))
    matrix = CountMatrix("X", array, None, np.arange(6), cell_rows, cells_per_read=cells_per_read)
    chunks = [np.sort(rng.choice(105, size, replace=False)) for size in (0, *range(1, 30, 2))]
    with matrix.cache_rows(chunks[cached_chunks], CpuBackend(1)) as cached_matrix:
        results = list(
            cached_matrix.map_rows(lambda *arguments: arguments[:3], chunks, CpuBackend(1))
        )
    padded_values = np.vstack([values, np.zeros(6)])
    for expected_index, (index, cells, rows) in zip(range(len(chunks)), results, strict=True):
        assert index == expected_index
        np.testing.assert_array_equal(cells, chunks[index])
        np.testing.assert_array_equal(rows.toarray(), padded_values[cell_rows[cells]])


def test_task_count_is_not_quadratic():
    def count_tasks(n_blocks):
        array = dask.array.zeros((256 * n_blocks, 1), chunks=(256, 1))
        row_indices = np.random.default_rng(0).permutation(len(array))
        offsets = 256 * np.arange(n_blocks + 1)
        return len(shuffle.ShuffleGraph(array, [], row_indices, offsets).tasks)

    assert count_tasks(256) < 40 * count_tasks(16)


def test_screen_reads_each_block_for_the_sample_and_once_more(small_screen):
    read_counts = Counter()

    def count_read(block, block_id):
        read_counts[block_id] += 1
        return block

    array = dask.array.from_array(small_screen.X, (200, -1), asarray=False)
    small_screen.X = array.map_blocks(count_read, meta=array._meta)
    # The untested groups are only read as the background.
    run_variability(small_screen, groups=list("34567"), reference=CONTROL, n_jobs=1)
    assert list(read_counts.values()) == [2] * array.numblocks[0]


def test_overlapping_tasks_share_the_blas_limit():
    blas = ThreadpoolController().select(user_api="blas")

    def get_thread_counts():
        return {library["num_threads"] for library in blas.info()}

    if not blas.info():
        pytest.skip("requires a BLAS library that threadpoolctl can limit")
    with blas.limit(limits=2), ExitStack() as first_task, ExitStack() as second_task:
        first_task.enter_context(tasks._BLAS_LIMIT)
        second_task.enter_context(tasks._BLAS_LIMIT)
        first_task.close()
        assert get_thread_counts() == {1}
        second_task.close()
        assert get_thread_counts() == {2}


DESIGNS = {
    "screen": {"reference": CONTROL},
    "rest": {"groups": ["0", "1"], "batch_key": "donor"},
    "genes": {"groups": "0", "reference": CONTROL, "genes": True},
    "trend": {"groups": CONTROL, "trend_key": "time"},
    "representation": {"reference": CONTROL, "use_rep": "X_pca"},
}


@pytest.mark.parametrize("options", DESIGNS.values(), ids=DESIGNS)
def test_default_scheduler_gives_the_result_in_memory(small_screen, options):
    rng = np.random.default_rng(0)
    small_screen.obs["time"] = rng.random(small_screen.n_obs)
    small_screen.obsm["X_pca"] = rng.standard_normal((small_screen.n_obs, 3))
    expected = compute_tables(small_screen, **options)
    small_screen.X = dask.array.from_array(small_screen.X, (200, -1), asarray=False)
    assert_tables_equal(compute_tables(small_screen, **options), expected, check_exact=True)


def exit_once(marker_path, function, *arguments):
    """End the process of the first worker that calls this, without any cleanup."""
    try:
        marker_path.touch(exist_ok=False)
    except FileExistsError:
        return function(*arguments)
    os._exit(1)


@pytest.mark.slow
def test_cluster_gives_the_result_in_memory_despite_killed_worker(
    small_screen, tmp_path, monkeypatch
):
    small_screen.write_zarr(tmp_path / "screen.zarr")
    lazy_adata = ad.experimental.read_lazy(tmp_path / "screen.zarr")
    expected = compute_tables(small_screen, reference=CONTROL)
    marker_path, map_chunks = tmp_path / "killed", screen.map_chunks

    def map_with_failure(function, *arguments):
        return map_chunks(partial(exit_once, marker_path, function), *arguments)

    monkeypatch.setattr(screen, "map_chunks", map_with_failure)
    with open_local_cluster():
        actual = compute_tables(lazy_adata, reference=CONTROL)
    assert marker_path.exists()
    assert_tables_equal(actual, expected, check_exact=True)
