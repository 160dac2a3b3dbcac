"""`tl.project` on real counts: PCs computed from genes, and validation of stored points."""

import warnings
from functools import cache

import anndata as ad
import numpy as np
import pytest
import scanpy as sc
from anndata.acc import A
from scipy.sparse import csr_array
from sklearn.decomposition import PCA

import scdensmap as dm
from scdensmap._io.query.from_genes import compute_query_pcs
from scdensmap._io.representation import Representation
from tests.helpers import get_original_radii, log_normalize, take_snapshot
from tests.simulators.counts import load_pbmc
from tests.simulators.projection import preprocess_counts

pytestmark = pytest.mark.filterwarnings("ignore:zero-centering a sparse")


@cache
def load_filtered_counts():
    counts = load_pbmc()
    cells_per_gene = np.ravel((counts.X > 0).sum(axis=0))
    counts = counts[:, cells_per_gene >= 40].copy()
    counts.obs["total_counts"] = np.ravel(counts.X.sum(axis=1))
    return counts


def load_reference_counts():
    return load_filtered_counts()[::2].copy()


def load_query_counts():
    return load_filtered_counts()[1::2].copy()


def compute_joint_pca():
    """Return the reference and the query, preprocessed together."""
    reference_counts = load_reference_counts()
    joint = preprocess_counts(ad.concat([reference_counts, load_query_counts()]))
    return joint[: reference_counts.n_obs].copy(), joint[reference_counts.n_obs :].copy()


def embed_reference(adata, use_rep="X_pca"):
    dm.pp.neighbors(adata, use_rep=use_rep)
    return dm.tl.densmap(adata, maxiter=50, copy=True)


@pytest.fixture(scope="module")
def reference():
    return embed_reference(preprocess_counts(load_reference_counts()))


def compute_pcs(query, reference):
    return compute_query_pcs(query, reference, Representation("X_pca")).points


def compute_label_accuracy(query, reference):
    obs = dm.tl.project(query, reference, labels="cell_type", copy=True).obs
    return (obs["densmap_cell_type"].astype(str) == obs["cell_type"].astype(str)).mean()


def compute_median_radius(adata):
    return np.median(get_original_radii(adata))


def compute_relative_error(actual, expected):
    return np.linalg.norm(actual - expected) / np.linalg.norm(expected)


def subset_genes(adata):
    return adata[:, ::5].copy()


def scale_genes(adata, **options):
    sc.pp.scale(adata, **options)
    return adata


def run_pca_and_restore_counts(adata):
    counts = adata.X.copy()
    scale_genes(log_normalize(adata, target_sum=3000), max_value=10)
    sc.pp.pca(adata, 10)
    adata.X = counts
    return adata


def normalize_with(adata, function, **options):
    adata.layers["counts"] = adata.X.copy()
    adata.X = adata.X.toarray()
    function(adata, **options)
    return adata


def normalize_without_highly_expressed(adata):
    # One dominant gene makes the totals depend strongly on its exclusion.
    counts = adata.X.toarray()
    counts[::2, 0] = 3 * counts[::2].sum(axis=1)
    adata.X = csr_array(counts)
    normalize_with(adata, sc.pp.normalize_total, exclude_highly_expressed=True)
    sc.pp.log1p(adata)
    return adata


def run_pca_on_scaled_layer(adata):
    adata.layers["scaled"] = log_normalize(adata).X.toarray()
    sc.pp.scale(adata, max_value=5, use=A.layers["scaled"])
    sc.pp.pca(adata, 10, use=A.layers["scaled"])
    return adata


def run_seurat_pca(adata):
    """Scale as `Seurat::ScaleData` does, which stores no means or SDs."""
    values = log_normalize(adata).X.toarray()
    sds = values.std(axis=0, ddof=1)
    pca = PCA(10, random_state=0)
    scaled = np.minimum((values - values.mean(axis=0)) / np.where(sds > 0, sds, 1), 10)
    adata.obsm["X_pca"] = pca.fit(scaled).transform(scaled)
    adata.varm["PCs"] = pca.components_.T
    return adata


def select_cell_type(adata, cell_type):
    return adata if cell_type is None else adata[adata.obs["cell_type"] == cell_type]


PREPROCESSING_PIPELINES = {
    "median_target": lambda adata: log_normalize(subset_genes(adata), target_sum=None),
    "log2_cpm": lambda adata: log_normalize(subset_genes(adata), target_sum=1e6, base=2),
    "normalize_subset": lambda adata: subset_genes(log_normalize(adata)),
    "normalize_subset_scale": lambda adata: scale_genes(subset_genes(log_normalize(adata))),
    "clip_at_10": lambda adata: scale_genes(subset_genes(log_normalize(adata)), max_value=10),
    "clip_at_6": lambda adata: scale_genes(log_normalize(subset_genes(adata)), max_value=6),
    "uncentered": lambda adata: scale_genes(log_normalize(subset_genes(adata)), zero_center=False),
    "counts_restored": lambda adata: run_pca_and_restore_counts(subset_genes(adata)),
}


@pytest.mark.parametrize("pipeline_name", PREPROCESSING_PIPELINES)
def test_inferred_preprocessing_reproduces_reference_pcs(pipeline_name):
    counts = load_reference_counts()[:500].copy()
    reference = PREPROCESSING_PIPELINES[pipeline_name](counts.copy())
    if "X_pca" not in reference.obsm:
        sc.pp.pca(reference, 10)
    assert compute_relative_error(compute_pcs(counts, reference), reference.obsm["X_pca"]) < 0.05


OTHER_NORMALIZATIONS = {
    "shifted_clr": lambda adata: normalize_with(adata, sc.pp.normalize_shifted_clr),
    "scaled_clr": lambda adata: scale_genes(
        normalize_with(adata, sc.pp.normalize_shifted_clr, alpha=0.5), max_value=10
    ),
    "pearson_residuals": lambda adata: normalize_with(
        adata, sc.experimental.pp.normalize_pearson_residuals, theta=20
    ),
    "exclude_highly_expressed": normalize_without_highly_expressed,
    "scaled_layer": run_pca_on_scaled_layer,
    "seurat": run_seurat_pca,
}


@pytest.mark.parametrize("pipeline_name", OTHER_NORMALIZATIONS)
def test_other_normalizations_reproduce_reference_pcs(pipeline_name):
    counts = subset_genes(load_reference_counts()[:400])
    reference = OTHER_NORMALIZATIONS[pipeline_name](counts.copy())
    if "X_pca" not in reference.obsm:
        sc.pp.pca(reference, 10)
    counts.X = csr_array(reference.layers.get("counts", counts.X))
    # The query's own gene means must play no part, so it has one cell type.
    is_b_cell = (counts.obs["cell_type"] == "B").to_numpy()
    query_pcs = compute_pcs(log_normalize(counts[is_b_cell].copy()), reference)
    assert compute_relative_error(query_pcs, reference.obsm["X_pca"][is_b_cell]) < 0.02


@pytest.mark.parametrize("subsets_genes", [False, True])
def test_repeated_gene_names_are_matched(subsets_genes):
    counts = load_reference_counts()[:400]
    markers = ["LYZ", "CD74", "NKG7", "S100A8", "CD3D", "GNLY"]
    counts = counts[:, [*markers, *counts.var_names[::5].difference(markers)]].copy()
    counts.var_names = [*"aabbcc", *counts.var_names[6:]]
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Variable names are not unique")
        reference = log_normalize(counts.copy())
        if subsets_genes:
            reference.raw = reference.copy()
            reference = reference[:, 1:].copy()
        sc.pp.pca(scale_genes(reference), 10)
        reversed_counts = counts[:, ::-1].copy()
        assert (
            compute_relative_error(compute_pcs(counts, reference), reference.obsm["X_pca"]) < 0.01
        )
        with pytest.warns(UserWarning, match="repeated names that cannot be matched"):
            compute_pcs(reversed_counts, reference)


@pytest.mark.filterwarnings("ignore:Variable names are not unique", "ignore:Suffix used")
def test_repeated_gene_name_is_not_confused_with_a_numbered_one():
    counts = load_reference_counts()[:400]
    markers = ["LYZ", "CD74", "NKG7"]
    counts = counts[:, [*markers, *counts.var_names[::5].difference(markers)]].copy()
    counts.var_names = ["a", "a", "a-1", *counts.var_names[3:]]
    reference = log_normalize(counts.copy())
    sc.pp.pca(scale_genes(reference), 10)
    assert compute_relative_error(compute_pcs(counts, reference), reference.obsm["X_pca"]) < 0.01


@pytest.mark.parametrize("fill_value", [0, np.nan])
def test_genes_filled_by_outer_join_count_as_absent(reference, fill_value):
    counts = load_query_counts()[:600]

    def fill_genes(is_filled):
        values = np.where(is_filled, np.float32(fill_value), counts.X.toarray())
        return ad.AnnData(values, counts.obs, counts.var)

    is_filled = np.arange(counts.n_vars) % 8 == 0
    with pytest.warns(UserWarning, match="imputed"):
        expected = compute_pcs(counts[:, ~is_filled], reference)
    with pytest.warns(UserWarning, match="outer join"):
        actual = compute_pcs(fill_genes(is_filled), reference)
    assert compute_relative_error(actual, expected) < 0.02
    with pytest.raises(ValueError, match="outer join"):
        compute_pcs(fill_genes(np.arange(counts.n_vars) % 5 < 2), reference)


def test_projection_from_genes_is_as_accurate_as_joint_pca(reference):
    joint_reference, joint_query = compute_joint_pca()
    joint_accuracy = compute_label_accuracy(joint_query, embed_reference(joint_reference))
    assert compute_label_accuracy(load_query_counts(), reference) > joint_accuracy - 0.01 > 0.9
    projected = dm.tl.project(load_query_counts(), reference, copy=True)
    assert abs(compute_median_radius(projected) - compute_median_radius(reference)) < 0.2


def test_projection_is_calibrated_for_cosine_metric(reference):
    cosine_reference = reference.copy()
    dm.pp.neighbors(cosine_reference, metric="cosine")
    dm.tl.densmap(cosine_reference, maxiter=5)
    projected = dm.tl.project(load_query_counts(), cosine_reference, copy=True)
    assert projected.obs["densmap_outside"].mean() < 0.02
    assert abs(compute_median_radius(projected) - compute_median_radius(cosine_reference)) < 0.3


def test_query_pcs_are_independent_of_storage_format_and_query_batch(reference, tmp_path):
    counts = load_query_counts()
    expected = compute_pcs(counts, reference)
    counts.write_h5ad(tmp_path / "query.h5ad")
    backed_counts = ad.read_h5ad(tmp_path / "query.h5ad", backed="r")
    for query in (log_normalize(counts.copy()), counts[:, ::-1], backed_counts):
        np.testing.assert_allclose(compute_pcs(query, reference), expected, atol=1e-3)
    is_b_cell = (counts.obs["cell_type"] == "B").to_numpy()
    b_cell_pcs = compute_pcs(counts[is_b_cell], reference)
    np.testing.assert_allclose(b_cell_pcs, expected[is_b_cell], atol=1e-3)


def test_project_rejects_query_that_was_scaled_twice(reference):
    scaled_once = scale_genes(log_normalize(load_query_counts()), max_value=10)
    scaled_twice = scale_genes(scaled_once[::2].copy())
    with pytest.raises(ValueError, match="the query needs counts"):
        dm.tl.project(scaled_twice, reference)


def test_scaling_statistics_are_ignored_for_unscaled_query(reference):
    query = load_query_counts()
    query.X.data *= np.random.default_rng(0).uniform(0.6, 1, query.X.nnz).astype(np.float32)
    log_normalize(query)
    expected = compute_label_accuracy(query, reference)
    query.var = scale_genes(query.copy()).var
    assert compute_label_accuracy(query, reference) == expected > 0.9


def test_query_totals_use_normalization_genes_of_reference():
    reference = log_normalize(subset_genes(load_reference_counts()))
    sc.pp.pca(reference, 10)
    expected = compute_pcs(load_query_counts(), reference)
    with pytest.warns(UserWarning, match="The query lacks 1 of"):
        subset_pcs = compute_pcs(subset_genes(load_query_counts())[:, 1:], reference)
    assert compute_relative_error(subset_pcs, expected) < 0.05


def test_gene_subset_query_requires_recorded_depths(reference):
    query = load_query_counts()[:, reference.var_names].copy()
    assert compute_label_accuracy(query, reference) > 0.92
    del query.obs["total_counts"]
    with pytest.raises(ValueError, match="total_counts"):
        dm.tl.project(query, reference)


def test_project_imputes_small_fraction_of_missing_genes(reference):
    counts = load_query_counts()
    is_retained = np.arange(counts.n_vars) % 20 > 0
    with pytest.warns(UserWarning, match="imputed with the reference's mean"):
        assert compute_label_accuracy(counts[:, is_retained], reference) > 0.92


def test_project_rejects_large_fraction_of_missing_genes(reference):
    with pytest.raises(ValueError, match="named as in the reference"):
        dm.tl.project(load_query_counts()[:, ::2].copy(), reference)


def test_reference_cells_keep_positions_and_empty_cells_are_outliers(reference):
    query = load_reference_counts()[:100].copy()
    is_empty = np.arange(100) < 3
    query.X = query.X.multiply(~is_empty[:, None]).tocsr()
    dm.tl.project(query, reference)
    np.testing.assert_array_equal(query.obsm["X_densmap"][3:], reference.obsm["X_densmap"][3:100])
    np.testing.assert_array_equal(query.obs["densmap_outside"], is_empty)


def simulate_harmony(adata, n_dims):
    """Replace the PCA by a sheared and shifted copy, which is neither centered nor uncorrelated."""
    pcs = adata.obsm.pop("X_pca")[:, :n_dims]
    adata.obsm["X_harmony"] = pcs + 0.3 * np.roll(pcs, 1, axis=1) + 1
    del adata.uns["pca"]
    return adata


@pytest.mark.parametrize("cell_type", [None, "T"])
@pytest.mark.parametrize("n_dims", [10, 50])
def test_project_rejects_separately_integrated_representations(reference, cell_type, n_dims):
    harmony_reference = embed_reference(simulate_harmony(reference.copy(), n_dims), "X_harmony")
    full_query = simulate_harmony(preprocess_counts(load_query_counts()), n_dims)
    query = select_cell_type(full_query, cell_type).copy()
    snapshot = take_snapshot(query)
    with pytest.raises(ValueError, match=r"computed separately.*Harmony"):
        dm.tl.project(query, harmony_reference)
    assert take_snapshot(query) == snapshot


@pytest.mark.parametrize("cell_type", [None, "B"])
def test_project_accepts_joint_nonlinear_representation_with_batch_effect(cell_type):
    reference, full_query = load_reference_counts(), load_query_counts()
    mixing_matrix = np.random.default_rng(0).standard_normal((10, 10)) / 10
    for adata, preprocessed in zip((reference, full_query), compute_joint_pca(), strict=True):
        adata.obsm["X_scVI"] = np.tanh(preprocessed.obsm["X_pca"][:, :10] @ mixing_matrix)
    batch_effects = np.random.default_rng(0).lognormal(0, 0.7, full_query.n_vars)
    full_query.X = full_query.X.multiply(batch_effects).tocsr()
    reference = embed_reference(reference, "X_scVI")
    query = select_cell_type(full_query, cell_type)

    query_without_genes = ad.AnnData(obs=query.obs, obsm={"X_scVI": np.array(query.obsm["X_scVI"])})
    expected = compute_label_accuracy(query_without_genes, reference)
    assert compute_label_accuracy(query, reference) == expected
    with pytest.raises(ValueError, match="load_query_data"):
        dm.tl.project(load_query_counts(), reference)


def test_project_rejects_irreproducible_preprocessing(reference):
    corrected_reference = reference.copy()
    corrected_reference.obsm["X_pca"][::2] += 2
    with pytest.raises(ValueError, match=r"leaves \d+% of the variance.*Harmony"):
        dm.tl.project(load_query_counts(), corrected_reference)
