"""A graph's representation and batches are identified from its distances, not only its params."""

import anndata as ad
import numpy as np
import pandas as pd
import pytest
import scanpy as sc
from scipy.sparse import csr_matrix
from scipy.spatial.distance import cdist

import scdensmap as dm
from scdensmap._io.backends import open_cpu_backend
from scdensmap._io.graph.stored import read_weights
from scdensmap._neighbors.batches import remove_batch_shifts
from tests.helpers import (
    assert_radii_agree,
    compute_correlation,
    compute_expected_radii,
    compute_group_widths,
    get_original_radii,
    make_adata,
    make_mixture_adata,
    make_scanpy_graph_adata,
    simulate_mixture,
)

pytestmark = pytest.mark.slow
POINTS, LABELS = simulate_mixture()
N_CELLS = len(POINTS)


def make_batch_shifted_adata(n_batches=2):
    """Return `POINTS` with a random shift for each batch. The batches are in `obs["lane"]`."""
    rng = np.random.default_rng(1)  # With the seed of `LABELS`, batches would follow the types.
    batches = rng.integers(n_batches, size=N_CELLS)
    shifts = rng.standard_normal((n_batches, 10), np.float32)
    return make_adata(
        POINTS + shifts[batches], sex=rng.integers(2, size=N_CELLS), lane=batches.astype(str)
    )


def make_batch_balanced_adata(n_batches=2, neighbors_per_batch=3):
    """Mimic rapids-singlecell's bbknn, whose params are those of an ordinary graph."""
    adata = make_batch_shifted_adata(n_batches)
    pairwise_distances = cdist(adata.obsm["X_pca"], adata.obsm["X_pca"])
    indices_by_batch = []
    for batch_cells in adata.obs.groupby("lane").indices.values():
        order = np.argsort(pairwise_distances[:, batch_cells])
        indices_by_batch.append(batch_cells[order[:, :neighbors_per_batch]])
    indices = np.hstack(indices_by_batch)
    n_neighbors = indices.shape[1]
    distances = np.take_along_axis(pairwise_distances, indices, axis=1)
    weights = np.exp(-distances / distances.mean())
    indptr = n_neighbors * np.arange(N_CELLS + 1)
    adata.obsp = {
        "distances": csr_matrix((distances.ravel(), indices.ravel(), indptr)),
        "connectivities": csr_matrix((weights.ravel(), indices.ravel(), indptr)),
    }
    params = {"n_neighbors": n_neighbors, "method": "rapids", "metric": "euclidean"}
    adata.uns["neighbors"] = {"params": params, "distances_key": "distances"}
    return adata


def make_adata_with_unrelated_pca(matrix, **params):
    """Return `matrix` as `X`, with the graph of `POINTS` and a PCA that matches neither."""
    graph_adata = make_scanpy_graph_adata(POINTS)
    unrelated_pca = simulate_mixture(seed=1)[0]
    adata = ad.AnnData(
        matrix, uns=graph_adata.uns, obsp=graph_adata.obsp, obsm={"X_pca": unrelated_pca}
    )
    del adata.uns["neighbors"]["params"]["use_rep"]
    adata.uns["neighbors"]["params"] |= params
    return adata


def assert_radii_exclude_batch_shifts(adata, **options):
    dm.tl.densmap(adata, maxiter=5, **options)
    assert_radii_agree(get_original_radii(adata), compute_expected_radii(POINTS))


def test_scale_by_widths_exclude_batch_shifts():
    adata = make_batch_balanced_adata()
    adata.obs["type"] = LABELS
    dm.tl.densmap(adata, scale_by="type")
    widths = adata.uns["densmap"]["sizes"]["true_spread"]
    np.testing.assert_allclose(widths, compute_group_widths(POINTS, LABELS), rtol=0.15)
    assert compute_group_widths(adata.obsm["X_pca"], LABELS)[0] > 1.5 * widths[0]


def compute_corrected_points(adata, neighbors_key=None):
    with open_cpu_backend(1) as cpu:
        batches = pd.factorize(adata.obs["lane"])[0]
        weights = read_weights(adata, neighbors_key, cpu)
        return remove_batch_shifts(adata.obsm["X_pca"], batches, weights, cpu)


def get_plotted_original_radii(adata):
    return np.asarray(dm.pl.radii(adata, show=False).collections[0].get_offsets())[:, 0]


def assert_plot_shows_stored_radii(adata):
    stored_radii = get_original_radii(adata)
    expected = stored_radii - np.median(stored_radii)
    np.testing.assert_allclose(get_plotted_original_radii(adata), expected, atol=1e-6)


def test_radii_plot_excludes_batch_shifts():
    adata = make_batch_balanced_adata(n_batches=6)
    dm.tl.densmap(adata, maxiter=5)
    actual = get_plotted_original_radii(adata)

    def plot_against_points(points):
        plain_adata = make_adata(points)
        plain_adata.obsm["X_densmap"] = adata.obsm["X_densmap"]
        return get_plotted_original_radii(plain_adata)

    np.testing.assert_allclose(actual, plot_against_points(compute_corrected_points(adata)))
    assert np.abs(actual - plot_against_points(adata.obsm["X_pca"])).mean() > 0.05
    assert compute_correlation(actual, plot_against_points(POINTS)) > 0.95


@pytest.mark.parametrize(
    ("slot", "key"),
    [("uns", "neighbors"), ("obs", "lane"), ("obsp", "connectivities"), ("obsp", "distances")],
)
def test_radii_plot_uses_stored_radii_without_graph_or_batches(slot, key):
    adata = make_batch_balanced_adata()
    dm.tl.densmap(adata, maxiter=5)
    del getattr(adata, slot)[key]
    assert_plot_shows_stored_radii(adata)
    with pytest.raises(ValueError, match=r"batch-balanced graph.*is missing.*use_rep"):
        dm.tl.embedding_quality(adata, "densmap")


def test_radii_plot_uses_stored_radii_without_batch_corrected_representation():
    adata = make_batch_balanced_adata()
    dm.tl.densmap(adata, maxiter=5)
    del adata.obsm["X_pca"]
    assert_plot_shows_stored_radii(adata)


def score_against_points(points, positions):
    adata = make_adata(points, type=LABELS)
    adata.obsm["X_external"] = positions
    return dm.tl.embedding_quality(adata, "external", groupby="type")


@pytest.mark.parametrize("basis", ["densmap", "external"])
def test_embedding_quality_excludes_batch_shifts(basis):
    adata = make_batch_balanced_adata(n_batches=6)
    adata.obs["type"] = LABELS
    dm.tl.densmap(adata, scale_by="type")  # With true widths, only batch shifts cause a size error.
    positions = adata.obsm["X_external"] = adata.obsm["X_densmap"].copy()
    scores = dm.tl.embedding_quality(adata, basis, groupby="type")
    corrected_points = compute_corrected_points(adata)
    np.testing.assert_allclose(scores, score_against_points(corrected_points, positions))
    true_size_error = score_against_points(POINTS, positions)["size_error"]
    uncorrected_size_error = score_against_points(adata.obsm["X_pca"], positions)["size_error"]
    assert scores["size_error"] == pytest.approx(true_size_error, rel=0.1)
    assert uncorrected_size_error > 1.2 * true_size_error  # So the check above can fail.


def test_auto_lambda_and_sweep_match_embedding_quality_on_batch_balanced_graph():
    adata = make_batch_balanced_adata(n_batches=6)
    dm.tl.densmap(adata, dens_lambda="auto", maxiter=40)
    entry = adata.uns["densmap"]
    table = dm.tl.lambda_sweep(adata, entry["sweep"]["dens_lambda"], maxiter=40)
    scores = dm.tl.embedding_quality(adata, "densmap")
    uncorrected = score_against_points(adata.obsm["X_pca"], adata.obsm["X_densmap"])
    for name in "density", "recall":
        np.testing.assert_array_equal(table[name], entry["sweep"][name])
        assert table.loc[table["chosen"], name].item() == pytest.approx(scores[name])
        assert scores[name] != pytest.approx(uncorrected[name])


def test_embedding_quality_scores_sweep_in_its_own_representation():
    adata = make_batch_balanced_adata(n_batches=6)
    adata.uns["balanced"] = adata.uns.pop("neighbors")
    table = dm.tl.lambda_sweep(adata, [2], neighbors_key="balanced", maxiter=40)
    scores = dm.tl.embedding_quality(adata, "lambda_sweep_0")
    expected = score_against_points(
        compute_corrected_points(adata, "balanced"), adata.obsm["lambda_sweep_0"]
    )
    for name in "density", "recall":
        assert scores[name] == pytest.approx(expected[name])
        assert scores[name] == pytest.approx(table[name].item())
    title = dm.pl.radii(adata, "lambda_sweep_0", show=False).get_title()
    assert title.endswith(f"R² = {expected['density']:.2f}")


@pytest.mark.parametrize(("slot", "key"), [("obs", "lane"), ("uns", "neighbors")])
def test_embedding_quality_raises_if_batches_cannot_be_restored(slot, key):
    adata = make_batch_balanced_adata()
    dm.tl.densmap(adata, maxiter=5)
    del getattr(adata, slot)[key]
    with pytest.raises(ValueError, match=r"exclude batch shifts.*use_rep"):
        dm.tl.embedding_quality(adata, "densmap")
    adata.obsm["corrected"] = POINTS
    assert dm.tl.embedding_quality(adata, "densmap", use_rep="corrected")["recall"] > 0


@pytest.mark.parametrize(("n_batches", "neighbors_per_batch"), [(2, 3), (2, 15), (6, 3)])
def test_batch_balanced_graph_is_detected_without_bbknn_params(n_batches, neighbors_per_batch):
    adata = make_batch_balanced_adata(n_batches, neighbors_per_batch)
    assert_radii_exclude_batch_shifts(adata)
    del adata.obs["lane"]
    with pytest.raises(ValueError, match=r"corrected for batches.*use_rep"):
        dm.tl.densmap(adata)
    adata.obsm["corrected"] = POINTS
    assert_radii_exclude_batch_shifts(adata, use_rep="corrected")


def test_variability_requires_sample_key_with_batch_balanced_graph():
    balanced = make_batch_balanced_adata()
    counts = np.random.default_rng(0).poisson(3, (N_CELLS, 300))
    adata = ad.AnnData(
        counts, balanced.obs, uns=balanced.uns, obsm=balanced.obsm, obsp=balanced.obsp
    )
    with pytest.raises(ValueError, match="bbknn"):
        dm.tl.variability(adata, "sex")


def test_scanpy_bbknn_radii_exclude_batch_shifts():
    adata = make_batch_shifted_adata()
    sc.pp.bbknn(adata, batch="obs.lane", use="obsm.X_pca")
    assert_radii_exclude_batch_shifts(adata)
    adata.obs = adata.obs.rename(columns={"lane": "renamed"})
    assert_radii_exclude_batch_shifts(adata)


def test_uncorrected_graph_with_batches_uses_stored_distances():
    adata = make_batch_shifted_adata()
    graph_adata = make_scanpy_graph_adata(adata.obsm["X_pca"], n_neighbors=4)
    adata.obsp, adata.uns = graph_adata.obsp, graph_adata.uns
    directed = adata.obsp["distances"]
    for distances in directed, directed.maximum(directed.T):
        adata.obsp["distances"] = distances
        dm.tl.densmap(adata, maxiter=5)
        assert adata.uns["densmap"]["radii"]["measured_by"] == "stored distances"


def test_nearest_neighbors_balanced_by_chance_use_stored_distances():
    points = np.vstack([POINTS, POINTS + 0.01])
    obs = {"slide": np.arange(2 * N_CELLS) // N_CELLS}
    adata = make_scanpy_graph_adata(points, obs, n_neighbors=10)
    dm.tl.densmap(adata, maxiter=5)
    assert adata.uns["densmap"]["radii"]["measured_by"] == "stored distances"


@pytest.mark.parametrize("params", [{"layer": "L"}, {}])
def test_layer_is_identified_as_representation(params):
    adata = make_adata_with_unrelated_pca(POINTS[::-1], **params)
    adata.layers["L"] = POINTS
    dm.tl.densmap(adata)
    assert adata.uns["densmap"]["radii"]["use_rep"] == "layers.L"
    assert dm.tl.embedding_quality(adata, "densmap")["density"] > 0.8


@pytest.mark.parametrize(("key", "neighbors_key"), [("h", "h"), ("connectivities", None)])
def test_graph_without_own_distances_is_searched_in_its_representation(key, neighbors_key):
    adata = make_scanpy_graph_adata(make_batch_shifted_adata().obsm["X_pca"])
    adata.obsm["pca_harmony"] = POINTS
    sc.pp.neighbors(adata, use="obsm.pca_harmony", out={"connectivities": ad.acc.A.obsp[key]})
    dm.tl.densmap(adata, neighbors_key=neighbors_key, maxiter=5)
    assert adata.uns["densmap"]["radii"]["use_rep"] == "pca_harmony"
    np.testing.assert_allclose(get_original_radii(adata), compute_expected_radii(POINTS), atol=0.01)


def test_use_rep_accepts_accessors():
    obsm = {"Z": 2 * POINTS, "pca.harmony": 3 * POINTS}
    adata = ad.AnnData(POINTS[::-1], layers={"L": POINTS}, obsm=obsm)
    sc.pp.neighbors(adata, use="layers.L")
    for use_rep, expected_name in [
        (None, "layers.L"),
        (ad.acc.A.layers["L"], "layers.L"),
        (ad.acc.A.obsm["Z"], "Z"),
        ("obsm.Z", "Z"),
        ("obsm.pca.harmony", "pca.harmony"),
        (ad.acc.A.X, "X"),
    ]:
        dm.tl.densmap(adata, use_rep=use_rep, maxiter=5, init_pos="auto")
        assert adata.uns["densmap"]["radii"]["use_rep"] == expected_name
    with pytest.raises(ValueError, match=r"varm.*is missing"):
        dm.tl.densmap(adata, use_rep=ad.acc.A.varm["Z"])


def test_use_rep_accepts_modality_accessor():
    from mudata import MuData
    from mudata.acc import A

    mdata = MuData({"rna": ad.AnnData(POINTS[::-1], obsm={"X_pca": POINTS})})
    mdata.obsm["X_pca"] = simulate_mixture(seed=1)[0]
    dm.tl.densne(mdata, use_rep=A.mod["rna"].obsm["X_pca"], maxiter=5)
    assert mdata.uns["densne"]["radii"]["use_rep"] == "rna:X_pca"


def test_x_with_few_variables_takes_precedence_over_pca(tmp_path):
    path = tmp_path / "subset.h5ad"
    make_adata_with_unrelated_pca(POINTS)[::2].copy().write_h5ad(path)
    for backed in None, "r":
        adata = ad.read_h5ad(path, backed=backed)
        with pytest.warns(UserWarning, match="lost neighbors"):
            dm.tl.densmap(adata, maxiter=5)
        assert adata.uns["densmap"]["radii"]["use_rep"] == "X"
        np.testing.assert_allclose(
            get_original_radii(adata), compute_expected_radii(POINTS[::2]), atol=0.01
        )


def test_representation_contradicted_by_distances_is_recorded_as_unknown():
    adata = make_mixture_adata(build=make_scanpy_graph_adata)
    adata.obsm["X_pca"] = simulate_mixture(seed=1)[0]
    dm.tl.densmap(adata, maxiter=5)
    assert adata.uns["densmap"]["radii"]["use_rep"] == ""
    np.testing.assert_allclose(get_original_radii(adata), compute_expected_radii(POINTS), atol=1e-4)
    with pytest.warns(UserWarning, match="representation is unknown"):
        dm.tl.embedding_quality(adata, "densmap")
    with pytest.raises(ValueError, match="use_rep"):
        dm.tl.densmap(adata[::2].copy())


@pytest.mark.parametrize("as_frame", [False, True])
def test_tools_accept_half_precision_and_large_seeds(as_frame):
    adata = make_mixture_adata(build=make_scanpy_graph_adata)
    points = POINTS.astype(np.float16)
    adata.obsm["X_pca"] = pd.DataFrame(points, index=adata.obs_names) if as_frame else points
    for tool in dm.tl.densmap, dm.tl.densne:
        tool(adata, random_state=2**32, maxiter=100)
    assert adata.uns["densmap"]["radii"]["use_rep"] == "X_pca"
    assert dm.tl.embedding_quality(adata, "densmap")["density"] > 0.8
    dm.tl.variability(adata, "type", use_rep="X_pca", random_state=2**32)
    dm.tl.densmap(adata, init_pos="pca", random_state=2**63 - 1, maxiter=5)
    adata.obsm["X_densmap"] = adata.obsm["X_densmap"].astype(np.float16)
    dm.pl.densmap(adata, return_fig=True).canvas.draw()
    dm.pl.radii(adata, return_fig=True).canvas.draw()


def test_metric_alias_is_resolved_for_new_search():
    subset = make_scanpy_graph_adata(POINTS, metric="chebyshev")[::2].copy()
    subset.uns["neighbors"]["params"]["metric"] = "linf"
    with pytest.warns(UserWarning, match="lost neighbors"):
        dm.tl.densmap(subset, maxiter=5)
    rebuilt = make_scanpy_graph_adata(POINTS[::2], metric="chebyshev")
    dm.tl.densmap(rebuilt, maxiter=5)
    np.testing.assert_allclose(get_original_radii(subset), get_original_radii(rebuilt), atol=0.01)


def test_unsupported_metric_raises_only_if_search_is_needed():
    adata = make_mixture_adata(build=make_scanpy_graph_adata)
    adata.obsp["distances"] = adata.obsp["distances"].sqrt()
    adata.uns["neighbors"]["params"]["metric"] = "hellinger"
    with pytest.raises(ValueError, match="metric, 'hellinger'"):
        dm.tl.densmap(adata[::2].copy())
    assert dm.tl.lambda_sweep(adata, [2])["density"].item() > 0.7
