import numpy as np

import scdensmap as dm
from tests.helpers import compute_correlation, take_snapshot


def test_radii_reports_r2_of_plotted_values_without_modifying_adata(adata):
    adata.obsm["X_umap"] = np.random.default_rng(0).random((600, 2))
    snapshot = take_snapshot(adata)
    axes = dm.pl.radii(adata, ["umap", "densmap"], show=False)
    assert take_snapshot(adata) == snapshot
    for ax in axes:
        original_radii, embedding_radii = ax.collections[0].get_offsets().T
        r = compute_correlation(original_radii, embedding_radii)
        assert ax.get_title().endswith(f"R² = {r * abs(r):z.2f}")
    assert axes[0].get_ylim() == axes[1].get_ylim()


def test_radii_are_recomputed_for_replaced_embedding(adata):
    adata.obsm["X_umap"] = np.random.default_rng(0).random((600, 2))
    dm.tl.embedding_quality(adata, "umap")
    adata.obsm["X_umap"] = adata.obsm["X_densmap"]
    title = dm.pl.radii(adata, "umap", show=False).get_title()
    assert float(title[-4:]) > 0.8
    assert dm.pl.densmap(adata, basis="umap", show=False).get_xlabel() == "UMAP 1"
