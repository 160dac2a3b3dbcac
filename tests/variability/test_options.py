"""`batch_key`, `mask_var` and `gene_symbols`, the damage genes, and the means of gene sets."""

import anndata as ad
import mudata
import numpy as np
import pandas as pd
import pytest
from pandas.testing import assert_frame_equal

import scdensmap as dm
from scdensmap._io.counts.annotations import find_damage_genes
from scdensmap._io.counts.source import find_counts
from tests.helpers import log_normalize, make_adata, run_variability
from tests.simulators.counts import build_populations, load_pbmc, simulate_counts, stack_matrices


@pytest.fixture
def pbmc():
    adata = load_pbmc()
    adata = adata[adata.obs["cell_type"].isin(["T", "B"])][:500].copy()
    adata.obs["group"] = adata.obs["cell_type"]
    adata.obs["donor"] = np.arange(adata.n_obs) % 2
    adata.var["is_used"] = ~adata.var_names.str.match(r"RP[LS]\d")
    return adata


def simulate_batch_shift(use_rep):
    """Return two groups of equal spread. The batches of the group "shifted" differ in mean."""
    rng = np.random.default_rng(0)
    labels = {"group": ["shifted", "shifted", "control", "control"], "batch": [0, 1, 0, 1]}
    if use_rep:
        points = rng.standard_normal((1600, 20))
        points[:400] += 2
        return make_adata(points, **{key: np.repeat(labels[key], 400) for key in labels})
    population = build_populations(load_pbmc(), ["cell_type"])[0]
    shift = 0.4 * rng.standard_normal(len(population.profile))
    matrices = [simulate_counts(population, 400, 0.4, rng, shift * sign) for sign in (1, -1, 0, 0)]
    return stack_matrices(matrices, **labels)


def replace_names_with_ids(adata, symbol_key):
    renamed = adata.copy()
    renamed.var[symbol_key] = pd.Categorical(adata.var_names)
    renamed.var_names = [f"id{index}" for index in range(adata.n_vars)]
    return renamed


def move_counts_to_raw(adata, kept_genes):
    """Return an object with all genes in `raw`, and `kept_genes` without usable counts in `X`."""
    subset = adata[:, kept_genes].copy()
    subset.X = -subset.X
    subset.raw = adata
    return subset


def to_mudata(adata):
    """Return a MuData whose first modality is not RNA."""
    protein = ad.AnnData(np.ones((adata.n_obs, 1)), adata.obs[[]], pd.DataFrame(index=["protein"]))
    mdata = mudata.MuData({"prot": protein, "rna": adata})
    mdata.obs["group"] = adata.obs["group"]
    return mdata


@pytest.mark.parametrize("sample_key", [None, "donor"])
@pytest.mark.parametrize("use_rep", [False, True])
def test_batch_key_removes_batch_shift_from_spread(use_rep, sample_key):
    adata = simulate_batch_shift(use_rep)
    adata.obs["donor"] = np.arange(adata.n_obs) % 4
    options = {"reference": "control", "sample_key": sample_key}
    pooled = run_variability(adata, "dispersion", **options).iloc[0]
    within_batches = run_variability(adata, "dispersion", batch_key="batch", **options).iloc[0]
    assert pooled["ratio"] > 1.2
    assert within_batches["ratio"] == pytest.approx(1, abs=0.05)
    assert within_batches["n_samples"] == pooled["n_samples"]


@pytest.mark.parametrize("parameter", ["sample_key", "condition_key"])
def test_batch_key_equal_to_design_column_changes_nothing(pbmc, parameter):
    expected = run_variability(pbmc, **{parameter: "donor"})
    table = run_variability(pbmc, batch_key="donor", **{parameter: "donor"})
    assert_frame_equal(table, expected, rtol=1e-4)


def test_cells_without_batch_are_excluded(pbmc):
    has_batch = np.arange(pbmc.n_obs) >= 100
    pbmc.obs["batch"] = pbmc.obs["donor"].where(has_batch)
    expected = run_variability(pbmc, batch_key="donor", mask_obs=has_batch)
    assert_frame_equal(run_variability(pbmc, batch_key="batch"), expected)


def test_batch_key_accepts_integrated_graph(pbmc):
    pbmc.obsm["X_pca_harmony"] = np.random.default_rng(0).random((pbmc.n_obs, 5))
    dm.pp.neighbors(pbmc, use_rep="X_pca_harmony")
    with pytest.raises(ValueError, match="`batch_key`"):
        run_variability(pbmc)
    assert run_variability(pbmc, batch_key="donor")["ratio"].notna().all()


def test_options_are_stored_and_changed_batches_are_detected(pbmc, tmp_path):
    run_variability(pbmc, batch_key="donor", mask_var=pbmc.var["is_used"].to_numpy())
    pbmc.write_h5ad(tmp_path / "cells.h5ad")
    stored = ad.read_h5ad(tmp_path / "cells.h5ad")
    params = stored.uns["variability"]["params"]
    assert params["batch_key"] == "donor"
    np.testing.assert_array_equal(params["mask_var"], pbmc.var["is_used"])
    assert not dm.get.variability_df(stored)["note"].any()
    stored.obs["donor"] = np.roll(stored.obs["donor"], 1)
    with pytest.warns(UserWarning, match="have changed"):
        dm.get.variability_df(stored)


@pytest.mark.parametrize("has_depths", [False, True])
def test_mask_var_equals_subsetting_genes(pbmc, has_depths):
    mask = pbmc.var["is_used"] & (np.arange(pbmc.n_vars) % 3 == 0)
    pbmc.var["is_used"] = mask
    if has_depths:
        pbmc.obs["total_counts"] = pbmc.X.sum(axis=1)
    expected = run_variability(pbmc[:, mask].copy())
    assert not np.allclose(run_variability(pbmc)["ratio"], expected["ratio"])
    for mask_var in "is_used", mask.to_numpy(), mask[::-1]:
        assert_frame_equal(run_variability(pbmc, mask_var=mask_var), expected)
    assert_frame_equal(run_variability(log_normalize(pbmc), mask_var=mask), expected, rtol=1e-4)


def test_mask_var_matches_raw_genes_by_name(pbmc):
    is_kept = np.arange(pbmc.n_vars) % 2 == 0
    expected = run_variability(pbmc[:, is_kept & pbmc.var["is_used"]].copy())
    adata = move_counts_to_raw(pbmc, np.flatnonzero(is_kept)[::-1])
    assert_frame_equal(run_variability(adata, mask_var="is_used"), expected)


def test_mask_var_accepts_mudata_and_modality_masks(pbmc):
    mask = pbmc.var["is_used"].to_numpy()
    expected = run_variability(pbmc[:, mask].copy())
    mdata = to_mudata(pbmc)
    mdata.var["is_selected"] = np.r_[True, mask]
    for mask_var in "is_used", "is_selected", mask, np.r_[True, mask]:
        assert_frame_equal(run_variability(mdata, mask_var=mask_var), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_key": "missing"}, "`batch_key` must be a column of `obs`"),
        ({"mask_var": "missing"}, "`mask_var` must be a column of `var`"),
        ({"mask_var": "score"}, "`mask_var` must be True or False"),
        ({"mask_var": [True, False]}, "`mask_var` must be True or False"),
        ({"mask_var": ["CD3D", "LYZ"]}, "`mask_var` must be True or False"),
        ({"mask_var": "is_first"}, "`mask_var` selects 1 of the genes"),
        ({"mask_var": "is_used", "use_rep": "X"}, "either that or `use_rep`"),
        ({"gene_symbols": "missing"}, "`gene_symbols` must be a column of `var`"),
        ({"gene_symbols": ["CD3D"]}, "`gene_symbols` must be a column of `var`"),
        ({"gene_symbols": "score"}, "`gene_symbols` must name a column of strings"),
        ({"gene_sets": {"set": ["id0"]}}, "as `gene_symbols`"),
    ],
)
def test_invalid_option_raises(pbmc, options, message):
    pbmc.var["score"] = np.arange(pbmc.n_vars)
    pbmc.var["is_first"] = pbmc.var["score"] == 0
    with pytest.raises(ValueError, match=message):
        run_variability(pbmc, **options)


@pytest.mark.parametrize(
    "convert", [lambda adata: adata, lambda adata: move_counts_to_raw(adata, slice(200)), to_mudata]
)
def test_gene_sets_accept_symbols_and_names(pbmc, convert):
    is_member = ~pbmc.var["is_used"].to_numpy()
    symbols = list(pbmc.var_names[is_member])
    expected = run_variability(pbmc, gene_sets={"set": symbols})
    renamed = replace_names_with_ids(pbmc, "label")
    members = [*symbols[:40], *renamed.var_names[is_member][40:]]
    table = run_variability(convert(renamed), gene_sets={"set": members}, gene_symbols="label")
    assert_frame_equal(table, expected)


def test_gene_table_keeps_genes_with_duplicate_or_missing_symbols(pbmc):
    run_variability(pbmc, reference="T", genes=True)
    expected = dm.get.variability_genes_df(pbmc)
    symbols = {"RPL13": "shared", "RPL10": "shared", "B2M": None, "ACTB": "", "FTL": "ferritin"}
    pbmc.var["label"] = [symbols.get(name, name) for name in pbmc.var_names]
    run_variability(pbmc, reference="T", genes=True, gene_symbols="label")
    labels = {"RPL13": "shared (RPL13)", "RPL10": "shared (RPL10)", "FTL": "ferritin"}
    assert set(symbols) <= set(expected["gene"])
    assert_frame_equal(dm.get.variability_genes_df(pbmc), expected.replace({"gene": labels}))


@pytest.mark.parametrize(
    ("first_names", "columns"),
    [
        (["MT-CO1", "MALAT1", "MT2A", "MTOR"], {}),
        (["mt-Co1", "Neat1", "Mt1", "Mtor"], {}),
        (["GRCh38_MT-CO1", "MT.ND1", "INMT-MINDY4", "MALAT1-AS1"], {}),
        (["ENSG00000198804.2", "ENSMUSG00000092341", "ENSG00000064341", "ENSMUSG00000064373"], {}),
        (list("abcd"), {"symbol": ["MT-CO1", "NEAT1", None, "MT2A"]}),
        (list("abcd"), {"feature_name": ["mt-Co1", "MALAT1_ENSG00000278217", "A", "B"]}),
        (["a", "MALAT1", "c", "d"], {"mt": [True, False, False, None]}),
    ],
)
def test_damage_genes_are_found_by_name_symbol_or_flag(pbmc, first_names, columns):
    adata = pbmc[:, :1000].copy()
    adata.var = pd.DataFrame(columns, first_names).reindex([*first_names, *map(str, range(996))])
    for variant in adata, move_counts_to_raw(adata, slice(500, None)), to_mudata(adata):
        assert list(find_damage_genes(variant, find_counts(variant, None))) == [0, 1]


def test_both_tools_find_damage_genes_in_symbol_column(pbmc):
    is_t_cell = (pbmc.obs[["group"]] == "T").to_numpy()
    pbmc.obsm["X_pca"] = np.random.default_rng(0).random((pbmc.n_obs, 5)) + is_t_cell
    dm.pp.neighbors(pbmc)
    annotated = replace_names_with_ids(pbmc, "symbol")
    unannotated = replace_names_with_ids(pbmc, "label")
    assert_frame_equal(run_variability(annotated), run_variability(pbmc))
    assert (run_variability(annotated)["damage_fraction"] > 0.02).all()
    assert (run_variability(unannotated)["damage_fraction"] == 0).all()
    for adata in pbmc, annotated, unannotated:
        dm.tl.local_variability(adata)
    assert annotated.obs["local_variability"].equals(pbmc.obs["local_variability"])
    assert not unannotated.obs["local_variability"].equals(pbmc.obs["local_variability"])


def test_gene_set_rows_report_mean_counts_per_10000(pbmc):
    genes = [f"RPL{number}" for number in (3, 6, 7, 8, 10, 11, 12, 13, 15, 18, 19, 21)]
    table = run_variability(pbmc, "dispersion", reference="T", gene_sets={"set": genes})
    row = table.set_index("gene_set").loc["set"]
    cell_means = 1e4 * pbmc[:, genes].X.toarray().mean(axis=1) / pbmc.X.sum(axis=1)
    for column, group in ("mean", "B"), ("mean_reference", "T"):
        assert row[column] == pytest.approx(cell_means[pbmc.obs["group"] == group].mean(), rel=0.02)
    assert "mean" not in run_variability(pbmc)
