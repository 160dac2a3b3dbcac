"""Reads, rescaled counts and corrected counts must be told from UMIs by their values."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy.sparse import csr_array, vstack

import scdensmap as dm
from scdensmap._variability.estimators.screening import flag_read_cells, has_rescaled_counts
from tests.biological_maps import make_count_adata
from tests.helpers import capture_log, log_normalize, run_variability
from tests.simulators.counts import (
    Population,
    build_populations,
    load_pbmc,
    select_top_genes,
    simulate_counts,
    thin_counts,
)
from tests.simulators.non_umi import simulate_corrected_counts, simulate_reads

RESULT_COLUMNS = ["ratio", "ci_low", "spread", "spread_reference"]


@pytest.fixture(scope="module")
def null_counts():
    """Return real T cells, split into the groups "a" and "b" without regard to their counts."""
    pbmc = load_pbmc()
    adata = pbmc[pbmc.obs["cell_type"] == "T", select_top_genes(pbmc.X, 5200)][:300].copy()
    adata.obs["group"] = np.where(np.arange(adata.n_obs) % 2, "b", "a")
    return adata


@pytest.fixture
def adata(null_counts):
    return null_counts.copy()


@pytest.fixture(scope="module")
def expected_table(null_counts):
    return run_variability(null_counts.copy())[RESULT_COLUMNS]


def append_cells(adata, counts, group):
    obs = pd.DataFrame({"group": group}, [f"added_{index}" for index in range(counts.shape[0])])
    return ad.concat([adata, ad.AnnData(counts, obs, adata.var)])


def store_corrected_counts(adata):
    adata.layers["original"], adata.X = adata.X, simulate_corrected_counts(adata.X)
    return adata


def store_corrected_log_data_with_raw(adata):
    adata.raw = adata.copy()
    adata.X = simulate_corrected_counts(adata.X).log1p()
    return adata


def store_corrected_counts_layer(adata):
    adata.layers["counts"] = simulate_corrected_counts(adata.X)
    return log_normalize(adata)


def store_cellbender_output(adata, layer="cellranger"):
    adata.layers[layer] = adata.X
    adata.X = adata.layers["counts"] = thin_counts(adata.X, 0.9, np.random.default_rng(0))
    return adata


def store_filtered_genes_as_zeros(adata):
    adata.raw = adata.copy()
    adata.var["feature_is_filtered"] = adata.var_names.str.startswith("RP")
    adata.X = csr_array(adata.X.toarray() * ~adata.var["feature_is_filtered"].to_numpy())
    return adata


def store_imputed_layer(adata):
    adata.layers["imputed"] = np.rint(adata.X.toarray() + 10 * adata.X.mean(axis=0) + 1)
    return adata


def store_reads_beside_umis(adata):
    adata.layers["umis"], adata.X = adata.X, simulate_reads(adata.X, stray_fraction=0.01)
    return adata


@pytest.mark.parametrize(
    "store_matrices",
    [
        store_corrected_counts,
        store_corrected_log_data_with_raw,
        store_corrected_counts_layer,
        store_cellbender_output,
        lambda adata: log_normalize(store_cellbender_output(adata, "before_correction")),
        store_filtered_genes_as_zeros,
        lambda adata: log_normalize(store_filtered_genes_as_zeros(adata)),
        store_imputed_layer,
        store_reads_beside_umis,
    ],
)
def test_original_counts_are_preferred(adata, expected_table, store_matrices):
    result = run_variability(store_matrices(adata))
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected_table, rtol=1e-6)


def test_spliced_counts_do_not_replace_corrected_counts(adata):
    store_corrected_counts(adata)
    adata.layers["spliced"] = thin_counts(
        adata.layers.pop("original"), 0.9, np.random.default_rng(0)
    )
    with pytest.raises(ValueError, match=r"SCTransform.*\['spliced'\]"):
        run_variability(adata)


@pytest.mark.parametrize(
    "run_tool",
    [
        run_variability,
        lambda adata: run_variability(adata, counts_layer="X"),
        dm.tl.local_variability,
        lambda adata: dm.tl.densmap(adata, radius="biological"),
    ],
)
@pytest.mark.parametrize(
    ("transform_counts", "message"),
    [
        (simulate_corrected_counts, "SCTransform"),
        (lambda counts: simulate_corrected_counts(counts).log1p(), "SCTransform"),
        (lambda counts: simulate_reads(counts, 30, stray_fraction=0.05), "Smart-seq2"),
    ],
)
def test_tools_refuse_counts_that_are_not_umis(adata, transform_counts, message, run_tool):
    adata.X = transform_counts(adata.X)
    adata.obsm["X_pca"] = np.random.default_rng(0).random((adata.n_obs, 3))
    dm.pp.neighbors(adata)
    with pytest.raises(ValueError, match=message):
        run_tool(adata)


def test_seurat_totals_identify_corrected_cells_near_the_target_depth(adata):
    depths = adata.X.sum(axis=1)
    adata.X = simulate_corrected_counts(adata.X)
    adata.obs["nCount_SCT"] = adata.X.sum(axis=1)
    subset = adata[abs(np.log(depths / np.median(depths))) < 0.25].copy()
    assert not has_rescaled_counts(subset.X)
    with pytest.raises(ValueError, match="SCTransform"):
        run_variability(subset)


def test_seurat_totals_of_uncorrected_counts_are_accepted(adata, expected_table):
    adata.obs["nCount_SCT"] = adata.X.sum(axis=1)
    np.testing.assert_allclose(run_variability(adata)[RESULT_COLUMNS], expected_table)


def test_corrected_group_that_the_subsample_misses_gets_no_ratio(adata, monkeypatch):
    monkeypatch.setattr("scdensmap._io.counts.matrix.sample_indices", lambda *_: np.arange(300))
    result = run_variability(append_cells(adata, simulate_corrected_counts(adata.X), "c"))
    is_corrected = result["group"] == "c"
    assert (result["ratio"].isna() == is_corrected).all()
    assert result["note"][is_corrected].str.contains("c has rescaled counts").all()


@pytest.mark.parametrize("n_read_cells", [1, 40, 300])
@pytest.mark.parametrize(("reads_per_molecule", "stray_fraction"), [(4, 0), (30, 0.05)])
def test_read_cells_in_a_group_are_left_out(
    adata, expected_table, n_read_cells, reads_per_molecule, stray_fraction
):
    reads = simulate_reads(adata.X[:n_read_cells], reads_per_molecule, stray_fraction)
    result = run_variability(append_cells(adata, reads, "b"))
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected_table, rtol=1e-6)
    assert result["note"].str.contains(f"read counts.*: {n_read_cells} in b").all()


def test_read_cells_are_recognized_outside_the_gene_mask(adata):
    mask = np.isin(np.arange(adata.n_vars), select_top_genes(adata.X, 50))
    expected = run_variability(adata, mask_var=mask)[RESULT_COLUMNS]
    result = run_variability(append_cells(adata, simulate_reads(adata.X[:40]), "b"), mask_var=mask)
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected, rtol=1e-6)


def test_read_group_gets_no_ratio_and_can_be_masked(adata, expected_table):
    mixed = append_cells(adata, simulate_reads(adata.X), "c")
    with capture_log("warning") as log:
        result = run_variability(mixed)
    assert "hold read counts" in log.getvalue()
    has_reads = result["group"] == "c"
    assert (result["ratio"].isna() == has_reads).all()
    assert result["note"][has_reads].str.contains("c has read counts").all()
    masked_result = run_variability(mixed, mask_obs=mixed.obs["group"] != "c")
    np.testing.assert_allclose(masked_result["ratio"], expected_table["ratio"], rtol=1e-6)


def test_read_sample_is_left_out_and_named(adata):
    adata.obs["sample"] = np.arange(adata.n_obs) % 6
    expected = run_variability(adata, sample_key="sample")[RESULT_COLUMNS]
    mixed = append_cells(adata, simulate_reads(adata.X[:60]), "b")
    mixed.obs["sample"] = [*adata.obs["sample"], *[9] * 60]
    result = run_variability(mixed, sample_key="sample")
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected, rtol=0.01)
    assert result["note"].str.contains("sample '?9'? had read counts").all()


def test_fractional_read_estimates_among_umis_are_left_out(adata, expected_table):
    estimates = simulate_reads(adata.X[:150])
    estimates.data *= np.random.default_rng(0).uniform(0.5, 1, estimates.nnz)
    result = run_variability(append_cells(adata, estimates, "b"))
    np.testing.assert_allclose(result[RESULT_COLUMNS], expected_table, rtol=1e-6)


def test_read_cells_do_not_raise_the_local_variability():
    adata = make_count_adata()
    expected = dm.tl.local_variability(adata, copy=True).obs["local_variability"]
    adata.X = vstack([simulate_reads(adata.X[:90], 30), adata.X[90:]], format="csr")
    dm.tl.local_variability(adata)
    ratios = (adata.obs["local_variability"] / expected).groupby(adata.obs["group"]).median()
    np.testing.assert_allclose(ratios, 1, atol=0.05)


def test_local_variability_of_many_separate_read_cells_is_refused_with_the_cause():
    adata = make_count_adata()
    adata.X = vstack([simulate_reads(adata.X[:300], 30), adata.X[300:]], format="csr")
    with pytest.raises(ValueError, match="read counts instead of UMIs"):
        dm.tl.local_variability(adata)


@pytest.mark.parametrize("depth", [300, 30_000, 1_000_000])
@pytest.mark.parametrize("spread", [0, 1])
def test_umis_of_any_depth_are_accepted(depth, spread):
    rng = np.random.default_rng(0)
    profile = build_populations(load_pbmc(), ["cell_type"], 5000)[0].profile
    # The last cells are of a rare type that shares no abundant genes with the others.
    counts = vstack(
        [
            simulate_counts(Population(gene_profile, np.array([depth])), n_cells, spread, rng)
            for gene_profile, n_cells in [(profile, 90), (rng.permutation(profile), 10)]
        ],
        format="csr",
    )
    assert not flag_read_cells(counts).any()
    assert not has_rescaled_counts(counts)


def test_downsampled_umis_are_accepted(adata):
    sc.pp.downsample_counts(adata, counts_per_cell=1000)
    assert run_variability(adata)["n_used"].eq(150).all()


@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_depths_are_read_from_the_rna_modality(adata):
    points = np.random.default_rng(0).random((adata.n_obs, 3))
    depths = np.where(adata.obs["group"] == "a", 1, 2) * adata.X.sum(axis=1)
    rna = ad.AnnData(obs=adata.obs.assign(total_counts=depths), obsm={"X_pca": points})
    expected = run_variability(rna.copy(), use_rep="X_pca")
    protein = ad.AnnData(np.ones((adata.n_obs, 3)), adata.obs[[]][::-1])
    mdata = mudata.MuData({"prot": protein, "rna": rna})
    mdata.obs["group"] = adata.obs["group"]
    result = run_variability(mdata, use_rep="rna:X_pca")
    assert expected["ratio"].isna().all()
    pd.testing.assert_frame_equal(result[["depth", "note"]], expected[["depth", "note"]])


@pytest.mark.parametrize("reference", ["a", "b"])
def test_note_names_only_the_group_that_lacks_a_gene_set(adata, reference):
    is_member = adata.var_names.str.startswith("RPL")
    adata.X = csr_array(adata.X.toarray() * ~np.outer(adata.obs["group"] == "b", is_member))
    gene_sets = {"ribosome": adata.var_names[is_member]}
    result = run_variability(adata, reference=reference, gene_sets=gene_sets)
    notes = result["note"][result["gene_set"] == "ribosome"]
    assert notes.str.fullmatch(r"b has [^.]* genes [^.]*\.").tolist() == [True, True]
