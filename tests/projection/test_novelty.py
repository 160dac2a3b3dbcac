"""`tl.project` from genes: flags for the cell types that the reference lacks."""

import anndata as ad
import numpy as np
import pytest
from scipy.sparse import csr_array

import scdensmap as dm
from tests.projection.test_from_genes import (
    embed_reference,
    load_query_counts,
    load_reference_counts,
)
from tests.simulators.projection import add_batch_effect, preprocess_counts

pytestmark = [
    pytest.mark.filterwarnings("ignore:zero-centering a sparse"),
    pytest.mark.filterwarnings("ignore:.*of the query cells are outliers"),
]


def flag_b_cells(adata):
    return (adata.obs["cell_type"] == "B").to_numpy()


def load_query():
    """One molecule of CD79A gives the label "B", so those cells need a second marker."""
    counts = load_query_counts()
    has_second_marker = counts[:, "MS4A1"].X.toarray().ravel() > 0
    return counts[~flag_b_cells(counts) | has_second_marker].copy()


@pytest.fixture(scope="module")
def reference():
    counts = load_reference_counts()
    return embed_reference(preprocess_counts(counts[~flag_b_cells(counts)]))


@pytest.fixture(scope="module")
def projected_query(reference):
    return dm.tl.project(load_query(), reference, labels="cell_type", copy=True)


def compute_flags(query, reference):
    return dm.tl.project(query, reference, copy=True).obs["densmap_outside"].to_numpy()


def check_flags(query, is_flagged):
    is_b_cell = flag_b_cells(query)
    assert is_flagged[is_b_cell].mean() >= 0.9
    assert is_flagged[~is_b_cell].mean() < 0.02


def test_missing_type_is_flagged_and_unlabeled(projected_query):
    is_flagged = projected_query.obs["densmap_outside"].to_numpy()
    check_flags(projected_query, is_flagged)
    assert projected_query.obs["densmap_cell_type"][is_flagged].isna().all()


def test_missing_type_of_30_cells_is_flagged_under_batch_effect(reference):
    counts = load_query()
    is_b_cell = flag_b_cells(counts)
    query = add_batch_effect(counts[~is_b_cell | (is_b_cell.cumsum() <= 30)], sd=0.4)
    check_flags(query, compute_flags(query, reference))


@pytest.mark.parametrize(("cell_type", "expected"), [("B", 1), ("T", 0)])
def test_query_of_one_type_changes_neither_positions_nor_votes(
    reference, projected_query, cell_type, expected
):
    is_type = (projected_query.obs["cell_type"] == cell_type).to_numpy()
    alone = dm.tl.project(load_query()[is_type], reference, labels="cell_type", copy=True)
    assert abs(alone.obs["densmap_outside"].mean() - expected) < 0.03
    together = projected_query[is_type]
    np.testing.assert_allclose(alone.obsm["X_densmap"], together.obsm["X_densmap"], atol=1e-3)
    is_unflagged = ~(alone.obs["densmap_outside"] | together.obs["densmap_outside"])
    for column in ("densmap_cell_type", "densmap_cell_type_confidence"):
        np.testing.assert_array_equal(
            *(adata.obs[column][is_unflagged].astype(str) for adata in (alone, together))
        )


@pytest.mark.parametrize(("cell_type", "expected"), [("B", 1), ("T", 0)])
def test_query_of_one_type_under_batch_effect_is_flagged_only_if_missing(
    reference, cell_type, expected
):
    counts = load_query()
    query = add_batch_effect(counts[counts.obs["cell_type"] == cell_type], sd=0.5)
    assert abs(compute_flags(query, reference).mean() - expected) < 0.03


def test_treatment_with_stronger_response_in_one_type_is_not_flagged(reference):
    """The treatment induces 20 genes in all cells, and 20 more in monocytes."""
    n_cells = 300
    counts = load_query()
    query = counts[~flag_b_cells(counts)][:n_cells].copy()
    values = query.X.toarray()
    rng = np.random.default_rng(0)
    shared_genes, specific_genes = rng.choice(query.n_vars, (2, 20), replace=False)
    is_monocyte = (query.obs["cell_type"] == "Monocyte").to_numpy()
    values[:, shared_genes] += rng.poisson(2, (n_cells, 20))
    values[:, specific_genes] += rng.poisson(8 * is_monocyte[:, None], (n_cells, 20))
    query.X = csr_array(values)
    assert compute_flags(query, reference).mean() < 0.05


def test_foreign_tissue_of_several_types_is_flagged(reference):
    """Permuted genes keep the types and the noise, and share one large difference."""
    query = load_query()[:500].copy()
    query.X = query.X[:, np.random.default_rng(0).permutation(query.n_vars)]
    assert compute_flags(query, reference).mean() > 0.95


@pytest.mark.parametrize(("n_cells", "n_copies"), [(1, 1), (10, 1), (10, 20), (60, 1)])
def test_small_or_duplicated_query_of_known_types_is_not_flagged(reference, n_cells, n_copies):
    counts = load_query()
    known = counts[~flag_b_cells(counts)][:n_cells]
    query = ad.concat([known] * n_copies, index_unique="-")
    assert compute_flags(query, reference).mean() <= 0.1


def test_query_without_counts_is_flagged(reference):
    query = load_query()[:5].copy()
    query.X = csr_array(query.shape, dtype=np.float32)
    assert compute_flags(query, reference).all()


def test_flags_are_independent_of_thread_count(reference, projected_query):
    result = dm.tl.project(load_query(), reference, n_jobs=1, copy=True)
    assert result.obs["densmap_outside"].equals(projected_query.obs["densmap_outside"])
