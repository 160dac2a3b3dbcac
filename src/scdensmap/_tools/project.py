"""`tl.project`."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from anndata import AnnData

from .._io.accessors import NameOrAccessor
from .._io.backends import open_cpu_backend
from .._io.query.inputs import resolve_projection_inputs
from .._io.reporting import log_info, warn_user
from .._io.results.keys import get_output_adata
from .._io.results.projection import store_projection
from .._projection.calibration import set_cache_owner
from .._projection.pipeline import project_cells

_OUTLIER_WARNING_FRACTION = 0.5


def project(
    query: AnnData,
    reference: AnnData,
    *,
    labels: NameOrAccessor | Sequence[NameOrAccessor] | None = None,
    basis: NameOrAccessor = "densmap",
    use_rep: NameOrAccessor | None = None,
    key_added: NameOrAccessor | None = None,
    n_jobs: int | None = None,
    copy: bool = False,
) -> AnnData | None:
    """Project new cells into a fixed densMAP or den-SNE embedding, and transfer labels to them.

    If the embedding was computed from a PCA of the reference, the query needs only its genes, as
    counts or log-normalized. Any other representation must be stored in both objects.

    A cell's position, radii and vote for a label depend only on that cell and the reference. Its
    outlier flag also depends on the other query cells, so pass the whole query in one call.

    Parameters
    ----------
    query
        The new cells.
    reference
        Cells with a result of `tl.densmap` or `tl.densne`, which may have been read from a file.
    labels
        Columns of `reference.obs` to transfer, such as the cell type.
    basis
        The key of the reference's embedding.
    use_rep
        The representation in which cells are compared. By default, the one that the embedding was
        computed from. If the query has coordinates under this key, they are validated against its
        expression and then used.
    key_added
        The key to store the results under, by default that of `basis`. It is required if the query
        has a different embedding under that key.
    n_jobs
        The number of threads. By default, all cores that the process may use.
    copy
        Return a copy of `query` with the results.

    Returns
    -------
    The copy if `copy` is true, otherwise None. `query` gets these slots, here for ``"densmap"``:

    ``obsm["X_densmap"]``, ``uns["densmap"]``
        The positions, and the record of the reference's embedding.
    ``obs["densmap_radius_original"]``, ``obs["densmap_radius_embedding"]``
        Radii among the reference's cells, on the same scale as the reference's radii. If the
        reference was embedded with ``radius="biological"``, the first is instead the mean of that
        column at the cell's neighbors in the reference. It is not the query's own variability.
    ``obs["densmap_radius_graph"]``
        Only with ``radius="biological"``: the cell's radius among the reference's cells, which its
        position, outlier flag and labels are based on.
    ``obs["densmap_outside"]``
        True for outliers: cells of a type that the reference lacks, cells that fit their neighbors
        worse than 99% of reference cells do, and cells without data. An outlier's position shows
        only which reference cells are nearest.
    ``obs["densmap_cell_type"]``, ``obs["densmap_cell_type_confidence"]``
        For ``labels="cell_type"``: the label, and the accuracy among reference cells whose label
        wins the same fraction of the neighbors' vote. Both are missing for outliers.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> reference, query = adata[:600].copy(), adata[600:].copy()
    >>> dm.pp.neighbors(reference)
    >>> dm.tl.densmap(reference)
    >>> dm.tl.project(query, reference, labels="bulk_labels")
    >>> bool((query.obs["densmap_bulk_labels"] == query.obs["bulk_labels"]).mean() > 0.7)
    True
    """
    with open_cpu_backend(n_jobs) as cpu:
        inputs = resolve_projection_inputs(
            query,
            reference,
            cpu,
            labels=labels,
            basis=basis,
            use_rep=use_rep,
            key_added=key_added,
            copy=copy,
        )
        set_cache_owner(reference)
        projection = project_cells(inputs.query, inputs.reference, cpu)
    _report_outliers(projection.is_outlier, inputs.use_rep)

    output = get_output_adata(query, copy=copy)
    store_projection(output, inputs.output_keys, projection, inputs.metadata)
    if projection.biological_radii is not None:
        log_info(
            f"    obs[{inputs.output_keys.original_radius!r}] is the reference's local variability "
            "at each cell's neighbors, not the query's own"
        )
    return output if copy else None


def _report_outliers(is_outlier: np.ndarray, use_rep: str) -> None:
    """Log the number of outliers, and warn if they are the majority."""
    if is_outlier.mean() > _OUTLIER_WARNING_FRACTION:
        warn_user(
            f"{is_outlier.mean():.0%} of the query cells are outliers with respect to the "
            "reference. The query may have other cell types, a batch effect, or different axes in "
            f"{use_rep!r}."
        )
    log_info(f"projected {len(is_outlier):,} cells, of which {is_outlier.sum():,} are outliers")
