"""Locating and decoding counts: `tl.variability` must not depend on how they are stored."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy import sparse

import scdensmap as dm
from tests.helpers import capture_log, log_normalize, run_variability
from tests.simulators.counts import load_pbmc, thin_counts
from tests.simulators.non_umi import simulate_reads

RESULT_COLUMNS = ["ratio", "ci_low", "spread", "spread_reference"]


@pytest.fixture(scope="module")
def raw_counts():
    pbmc = load_pbmc()
    adata = pbmc[pbmc.obs["cell_type"].isin(["T", "Monocyte"])][:500].copy()
    adata.X = sparse.csr_matrix(adata.X)
    adata.obs["group"] = adata.obs["cell_type"] == "T"
    adata.obs["total_counts"] = np.ravel(adata.X.sum(axis=1))
    return adata


@pytest.fixture
def adata(raw_counts):
    return raw_counts.copy()


@pytest.fixture(scope="module")
def expected_table(raw_counts):
    return run_variability(raw_counts.copy())[RESULT_COLUMNS]


def move_counts_to_layer(adata, layer="counts"):
    adata.layers[layer] = adata.X
    adata.X = adata.X.sqrt()
    return adata


def scale_subset_with_full_raw(adata):
    adata.raw = log_normalize(adata)
    subset = adata[:, :300].copy()
    subset.X = subset.X.toarray()
    sc.pp.scale(subset)
    return subset


def subset_counts_layer_with_full_raw(adata):
    adata.layers["counts"] = adata.X.copy()
    adata.raw = log_normalize(adata)
    return adata[:, :2000].copy()


def add_unrelated_layers(adata):
    for name in ("unspliced_counts", "ambient_counts", "adt_counts", "luminal"):
        adata.layers[name] = thin_counts(adata.X, 0.3, np.random.default_rng(0))
    return adata


def add_antibody_features(adata):
    mean_counts = np.where(adata.obs["group"], 1000, 200)[:, None]
    antibody_counts = np.random.default_rng(0).geometric(1 / mean_counts, (adata.n_obs, 20))
    matrix = sparse.hstack([sparse.csr_matrix(antibody_counts), adata.X], "csr", np.float32)
    combined = ad.AnnData(matrix, adata.obs)
    combined.var_names = [*combined.var_names[:20], *adata.var_names]
    combined.var["feature_types"] = ["Antibody Capture"] * 20 + ["Gene Expression"] * adata.n_vars
    return combined


def add_duplicate_cells(adata):
    return ad.concat([adata, adata[:90]], index_unique="-")


def log_normalize_second_half(adata):
    return ad.concat([adata[:250], log_normalize(adata[250:].copy())])


def to_mudata(adata):
    protein = ad.AnnData(np.ones((adata.n_obs, 3)), adata.obs[["group"]][::-1])
    mdata = mudata.MuData({"prot": protein, "rna": adata})
    mdata.obs["group"] = adata.obs["group"]
    return mdata


def replace_matrix(adata, matrix):
    return ad.AnnData(matrix, adata.obs, adata.var[: matrix.shape[1]])


def to_dask(adata):
    import dask.array

    return replace_matrix(adata, dask.array.from_array(adata.X.toarray(), (200, -1)))


def replace_zeros_with_nan(adata):
    values = adata.X.toarray()
    return replace_matrix(adata, np.where(values > 0, values, np.nan))


STORAGE_FORMATS = {
    "counts_layer": move_counts_to_layer,
    "custom_layer": lambda adata: move_counts_to_layer(adata, "custom"),
    "log_normalized": log_normalize,
    "median_target": lambda adata: log_normalize(adata, target_sum=None),
    "log2_cpm": lambda adata: log_normalize(adata, target_sum=1e6, base=2),
    "normalized": lambda adata: sc.pp.normalize_total(adata, copy=True),
    "scaled_with_raw": scale_subset_with_full_raw,
    "subset_layer_with_raw": subset_counts_layer_with_full_raw,
    "unrelated_layers": add_unrelated_layers,
    "antibodies": add_antibody_features,
    "log_normalized_antibodies": lambda adata: log_normalize(add_antibody_features(adata)),
    "duplicate_cells": add_duplicate_cells,
    "half_log_normalized": log_normalize_second_half,
    "mudata": to_mudata,
    "dask": to_dask,
    "csc": lambda adata: replace_matrix(adata, adata.X.tocsc()),
    "uint16": lambda adata: replace_matrix(adata, adata.X.astype(np.uint16)),
    "float16": lambda adata: replace_matrix(adata, adata.X.toarray().astype(np.float16)),
    "nan_for_zero": replace_zeros_with_nan,
    "constant_factor": lambda adata: replace_matrix(adata, adata.X * np.float32(0.97)),
}


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("format_name", STORAGE_FORMATS)
def test_variability_is_independent_of_storage_format(adata, expected_table, format_name):
    result = run_variability(STORAGE_FORMATS[format_name](adata))
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected_table, rtol=1e-6)


@pytest.mark.parametrize("conversion_method", ["tocsr", "tocsc", "toarray"])
def test_backed_file_read_in_small_chunks_matches_in_memory_result(
    adata, expected_table, conversion_method, tmp_path, monkeypatch
):
    monkeypatch.setattr("scdensmap._io.counts.source._NONZEROS_PER_READ", 100_000)
    monkeypatch.setattr("scdensmap._io.counts.matrix._VALUES_PER_CHUNK", 100_000)
    path = tmp_path / "counts.h5ad"
    replace_matrix(adata, getattr(adata.X, conversion_method)()).write_h5ad(path)
    result = run_variability(ad.read_h5ad(path, backed="r"))
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected_table)


def subtract_ambient_rna(counts, rng):
    ambient_proportions = np.ravel(counts.sum(axis=0)) / counts.sum()
    depths = np.repeat(np.ravel(counts.sum(axis=1)), np.diff(counts.indptr))
    return np.maximum(counts.data - 0.03 * depths * ambient_proportions[counts.indices], 0)


def shrink_entries(counts, rng):
    return counts.data * rng.uniform(0.9, 1, counts.nnz)


def shrink_genes(counts, rng):
    return counts.data * rng.uniform(0.7, 1, counts.shape[1])[counts.indices]


def add_uniform_noise(counts, rng):
    return counts.data + rng.uniform(-0.2, 0.2, counts.nnz)


def reduce_random_entries(counts, rng):
    reductions = rng.random(counts.nnz)
    is_reduced = rng.random(counts.nnz) < 0.1
    return counts.data - np.where(is_reduced, reductions, 0)


@pytest.mark.parametrize("n_fractional_cells", [500, 60])
@pytest.mark.parametrize(
    "perturb_counts",
    [subtract_ambient_rna, shrink_entries, shrink_genes, add_uniform_noise, reduce_random_entries],
)
def test_fractional_counts_approximate_integer_result(
    adata, expected_table, perturb_counts, n_fractional_cells
):
    n_entries = adata.X.indptr[n_fractional_cells]
    adata.X.data[:n_entries] = perturb_counts(adata.X, np.random.default_rng(0))[:n_entries]
    np.testing.assert_allclose(run_variability(adata)["ratio"], expected_table["ratio"], rtol=0.03)


def test_empty_cells_are_counted_and_reported_in_note(adata, expected_table):
    empty_cells = adata[:200].copy()
    empty_cells.X = sparse.csr_matrix(empty_cells.shape, dtype=np.float32)
    result = run_variability(ad.concat([empty_cells, adata], index_unique="-"))
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected_table)
    assert result["n_cells"].sum() == 2 * 700
    assert result["note"].str.contains("without counts").all()


def test_gene_subset_uses_recorded_depths_and_is_reported(adata):
    genes_by_total = np.argsort(-np.ravel(adata.X.sum(axis=0)))
    subset = adata[:, genes_by_total[30:2030]].copy()
    result = run_variability(subset)
    np.testing.assert_allclose(result["depth"], run_variability(adata)["depth"])
    assert set(result["space"]) == {"counts of 2,000 genes"}
    assert result["note"].str.contains("cover a subset of the genes").all()
    normalized_result = run_variability(log_normalize(subset))
    np.testing.assert_allclose(normalized_result[RESULT_COLUMNS], result[RESULT_COLUMNS])


def test_variability_logs_count_source_and_preserves_explicit_zeros(adata):
    adata.X.data[::7] = 0
    original_values = adata.X.data.copy()
    with capture_log("info") as log:
        run_variability(add_unrelated_layers(adata))
    assert "from 'X'" in log.getvalue()
    np.testing.assert_array_equal(adata.X.data, original_values)


def simulate_tpm(counts):
    inverse_gene_lengths = np.random.default_rng(0).lognormal(size=counts.shape[1])
    rates = simulate_reads(counts).multiply(inverse_gene_lengths)
    return rates.multiply(1e6 / rates.sum(axis=1)[:, None]).tocsr()


@pytest.mark.parametrize(
    ("transform_counts", "message"),
    [
        (simulate_reads, "Smart-seq2"),
        (simulate_tpm, "does not hold UMI counts"),
        (lambda counts: simulate_tpm(counts).log1p(), "does not hold UMI counts"),
        (lambda counts: counts.sqrt(), "does not hold UMI counts"),
        (lambda counts: counts.toarray() - 0.1, "does not hold UMI counts"),
        (lambda counts: counts > 0, "does not hold UMI counts"),
        (lambda counts: counts[:, :50], "fewer than 100 genes"),
    ],
)
def test_missing_counts_error_suggests_use_rep(adata, transform_counts, message):
    transformed = replace_matrix(adata, transform_counts(adata.X))
    transformed.obsm["X_pca"] = np.random.default_rng(0).random((adata.n_obs, 3))
    with pytest.raises(ValueError, match=f"{message}.*`use_rep"):
        run_variability(transformed)
    assert "variability" not in transformed.uns


def test_layer_with_custom_name_is_suggested_and_selectable(adata, expected_table):
    adata.layers["custom"] = adata.X
    adata.X = adata.X.toarray() - 0.1
    with pytest.raises(ValueError, match=r"\['custom'\].*counts_layer"):
        run_variability(adata)
    result = run_variability(adata, counts_layer="custom")
    pd.testing.assert_frame_equal(result[RESULT_COLUMNS], expected_table)


@pytest.mark.parametrize(
    "params",
    [{"use_rep": "X_harmony"}, {"bbknn": {"batch_key": "b"}}, {"neighbors_within_batch": 3}],
)
def test_batch_corrected_graph_requires_sample_key_or_batch_key(adata, params):
    adata.uns["neighbors"] = {"params": params}
    adata.obs["donor"] = np.arange(adata.n_obs) % 2
    for counts_layer in (None, "X"):
        with pytest.raises(ValueError, match=r"batches.*sample_key"):
            run_variability(adata, counts_layer=counts_layer)
    for options in ({"batch_key": "donor"}, {"sample_key": "donor"}):
        assert run_variability(adata, **options)["ratio"].notna().all()


def test_use_rep_takes_depths_and_gene_scores_from_counts(adata):
    adata.obsm["X_pca"] = np.random.default_rng(0).random((adata.n_obs, 3))
    expected_depths = run_variability(adata, genes=True)["depth"]
    expected_scores = dm.get.variability_genes_df(adata)["score"]
    adata.obs["total_counts"] = 1e4
    result = run_variability(adata, use_rep="X_pca", genes=True)
    np.testing.assert_allclose(result["depth"], expected_depths)
    np.testing.assert_allclose(dm.get.variability_genes_df(adata)["score"], expected_scores)
