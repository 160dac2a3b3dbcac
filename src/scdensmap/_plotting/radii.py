"""`pl.radii`."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from anndata import AnnData
from matplotlib.axes import Axes
from matplotlib.colors import ListedColormap

from .._backend.cpu import CpuBackend
from .._embedding.quality import ReferenceNeighbors, compute_signed_r2, compute_spacing_error
from .._io.accessors import NameOrAccessor
from .._io.backends import open_cpu_backend
from .._io.graph.radii import MissingBatchesError, resolve_or_build_graph, restore_representation
from .._io.representation import Representation
from .._io.results.keys import (
    EmbeddingKeys,
    find_embedding_keys,
    find_result_keys,
    read_positions,
    read_result,
)
from .._io.results.plot_scales import PlotScales
from .._io.results.radii import (
    RadiusRecord,
    read_embedding_radii,
    read_original_radii,
    read_radius_record,
)
from .._io.validation import check_cell_count
from . import common
from .caption_layout import add_figure_caption
from .common import BLUE, PlotResult
from .fold_ticks import set_fold_ticks
from .radius_captions import PROJECTED_VARIABILITY_CAPTION, format_depth_caption
from .scatter.markers import compute_marker_diameter
from .scatter.shading import ShadedScatter

# The axes of a biological panel cover at least 1.5-fold on each side of the median, so that they do
# not magnify the estimation error of equally variable cells.
_MIN_BIOLOGICAL_LIMIT = 2 * np.log(1.5)
_MAX_BIN_COUNT = 10
_MIN_CELLS_PER_BIN = 30


class _CenteredRadii(NamedTuple):
    """The original and embedding radii for one embedding, each with its median subtracted."""

    keys: EmbeddingKeys
    record: RadiusRecord
    original: np.ndarray
    embedding: np.ndarray


def radii(
    adata: AnnData,
    basis: NameOrAccessor | Sequence[NameOrAccessor] = "densmap",
    *,
    show: bool | None = None,
    ax: Axes | Sequence[Axes] | None = None,
    return_fig: bool | None = None,
) -> PlotResult:
    """Plot the spacing of cells in an embedding against the radius that it should follow.

    For the graph's local radius, the title gives the R² of the two. An embedding that preserves
    density gives an increasing line, and UMAP or t-SNE gives no trend.

    With ``radius="biological"``, spacing should be proportional to the local variability, so the
    panel has a line of slope 1, and the medians of up to 10 equally large bins of cells. The title
    gives the ``spacing_error``, which unlike R² stays valid if all cells are equally variable.

    The cells and the scores are those of `tl.embedding_quality`, so up to 5,000 cells
    are shown. The stored radii are shown instead for query cells of `tl.project`, in an object
    without the representation, and if a bbknn graph or its batch column was deleted.

    Parameters
    ----------
    adata
        Cells with the embeddings.
    basis
        One or more keys of `obsm`, with or without ``"X_"``. Each gets a panel, and all panels
        with the same kind of radius have the same axis limits.
    show
        Show the figure. The default is `scanpy.settings.autoshow`.
    ax
        The axes to draw in, one for each basis.
    return_fig
        Return the figure.

    Returns
    -------
    The figure if `return_fig` is true, otherwise the axes unless the figure was shown.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.densmap(adata)
    >>> len(dm.pl.radii(adata, ["umap", "densmap"], show=False))
    2
    """
    bases = [basis] if isinstance(basis, str) else list(basis)
    check_cell_count(adata)
    if not bases:
        raise ValueError("`basis` must name at least one embedding.")
    with open_cpu_backend(None) as cpu:
        radii_by_panel = _read_centered_radii(adata, bases, cpu)

    axes = common.create_panels(len(bases), ax, (3.4, 3.4))
    for panel, centered in zip(axes, radii_by_panel, strict=True):
        is_biological = centered.record.is_biological
        comparable = [
            other for other in radii_by_panel if other.record.is_biological == is_biological
        ]
        _draw_cells(panel, centered)
        if is_biological:
            _format_biological_panel(panel, centered, comparable)
        else:
            _format_graph_panel(panel, centered, comparable)
    add_figure_caption(axes, _format_caption(radii_by_panel), is_user_figure=ax is not None)
    return common.finalize_plot(axes, show, return_fig)


def _read_centered_radii(adata: AnnData, bases: list[str], cpu: CpuBackend) -> list[_CenteredRadii]:
    """Return the radii for each of `bases`, recomputed if the representation is available."""
    embedding_keys = [find_embedding_keys(adata, basis) for basis in bases]
    radii_by_panel = []
    neighbors_cache: dict[Representation, ReferenceNeighbors] = {}
    default_graph = None  # Resolved at most once, for embeddings that other packages computed.
    for keys in embedding_keys:
        result_keys = find_result_keys(adata, keys)
        radius_keys = result_keys or keys
        record = read_radius_record(adata, radius_keys)
        if result_keys is not None:
            representation = _find_stored_representation(adata, result_keys.name, cpu)
            graph_radii = None
        else:
            if default_graph is None:
                default_graph = resolve_or_build_graph(adata, None, None, cpu)
            representation = default_graph.representation
            graph_radii = default_graph.graph.radii

        if representation is not None and representation.get_array(adata) is not None:
            if representation not in neighbors_cache:
                points, metric = representation.read_points(adata, cpu)
                neighbors_cache[representation] = ReferenceNeighbors.from_points(
                    points, metric, cpu
                )
            neighbors = neighbors_cache[representation]
            if record.is_biological:
                neighbors = neighbors.with_biological_radii(read_original_radii(adata, radius_keys))
            original_radii = neighbors.radii
            embedding_radii, _ = neighbors.compare_embedding(read_positions(adata, keys), cpu)
        else:
            original_radii = (
                read_original_radii(adata, radius_keys) if graph_radii is None else graph_radii
            )
            embedding_radii = read_embedding_radii(adata, keys, cpu)
        radii_by_panel.append(
            _CenteredRadii(
                keys, record, _subtract_median(original_radii), _subtract_median(embedding_radii)
            )
        )
    return radii_by_panel


def _find_stored_representation(
    adata: AnnData, result_name: str, cpu: CpuBackend
) -> Representation | None:
    """Return the representation of an embedding's radii, or None if they cannot be recomputed."""
    entry = read_result(adata, result_name, adata.uns[result_name]["tool"])
    is_stored = Representation.from_record(entry["radii"]).get_array(adata) is not None
    if entry.get("projected") or not is_stored:
        return None
    try:
        return restore_representation(adata, entry, cpu)
    except MissingBatchesError:
        return None


def _subtract_median(values: np.ndarray) -> np.ndarray:
    """Return `values` minus the median of the finite ones, if there are any."""
    finite_values = values[np.isfinite(values)]
    median = float(np.median(finite_values)) if len(finite_values) else 0.0
    return values - median


def _compute_axis_limits(
    arrays: list[np.ndarray], tail_fraction: float = 0.001, margin_fraction: float = 0.1
) -> tuple[float, float]:
    """Return padded limits that cover the finite values in `arrays`, except for both tails."""
    values = np.concatenate([*arrays, [0]])  # The 0 ensures at least one finite value.
    low, high = np.quantile(values[np.isfinite(values)], [tail_fraction, 1 - tail_fraction])
    margin = margin_fraction * (high - low) + 0.01
    return low - margin, high + margin


def _draw_cells(ax: Axes, centered: _CenteredRadii) -> None:
    positions = np.column_stack([centered.original, centered.embedding])
    finite_positions = positions[np.isfinite(positions).all(axis=1)]
    if not len(finite_positions):
        finite_positions = np.zeros((1, 2))
    ones = np.ones(len(positions))
    ShadedScatter(
        ax,
        positions,
        values=ones,
        diameter=compute_marker_diameter(ax, len(positions)),
        densities=PlotScales.from_positions(finite_positions).densities,
        weights=ones,
        cmap=ListedColormap([BLUE]),
    )
    set_fold_ticks(ax.xaxis)
    set_fold_ticks(ax.yaxis)


def _format_graph_panel(
    ax: Axes, centered: _CenteredRadii, comparable: list[_CenteredRadii]
) -> None:
    """Set the title, the labels, and limits that cover all `comparable` panels."""
    r2 = compute_signed_r2(centered.original, centered.embedding)
    method_name = common.format_method_name(centered.keys.name)
    ax.set_title(f"{method_name}: R² = {r2:z.2f}", parse_math=False)
    ax.set(
        xlabel=f"{common.LOCAL_RADIUS_TITLE} (1× is the median)",
        ylabel="Spacing in the embedding",
        xlim=_compute_axis_limits([other.original for other in comparable]),
        ylim=_compute_axis_limits([other.embedding for other in comparable]),
    )


def _format_biological_panel(
    ax: Axes, centered: _CenteredRadii, comparable: list[_CenteredRadii]
) -> None:
    """Add the line of slope 1 and the bins' medians, and give both axes the same limits."""
    ax.axline((0, 0), slope=1, color="black", lw=0.8, ls="--")
    ax.plot(*_compute_bin_medians(centered).T, "o", mfc="white", mec="black", ms=4)
    error = compute_spacing_error(centered.original, centered.embedding)
    method_name = common.format_method_name(centered.keys.name)
    ax.set_title(f"{method_name}: error {error:.2f}×", parse_math=False)
    arrays = [values for other in comparable for values in (other.original, other.embedding)]
    # The spacing of a few cells in tiny clusters is far beyond the range of the variability.
    low, high = _compute_axis_limits(arrays, tail_fraction=0.005, margin_fraction=0.25)
    limits = min(low, -_MIN_BIOLOGICAL_LIMIT), max(high, _MIN_BIOLOGICAL_LIMIT)
    ax.set(
        xlabel=f"{common.LOCAL_VARIABILITY_TITLE} (1× is the median)",
        ylabel="Spacing in the embedding",
        xlim=limits,
        ylim=limits,
    )


def _compute_bin_medians(centered: _CenteredRadii) -> np.ndarray:
    """Return the median (original, embedding) radii in quantile bins of the original radius."""
    pairs = np.column_stack([centered.original, centered.embedding])
    pairs = pairs[np.isfinite(pairs).all(axis=1)]
    if not len(pairs):
        return pairs
    n_bins = min(max(len(pairs) // _MIN_CELLS_PER_BIN, 1), _MAX_BIN_COUNT)
    bins = np.array_split(pairs[np.argsort(pairs[:, 0])], n_bins)
    return np.array([np.median(pairs_in_bin, axis=0) for pairs_in_bin in bins])


def _format_caption(radii_by_panel: list[_CenteredRadii]) -> str:
    """Return the sentences that apply to any panel, each once."""
    sentences = []
    for record in (centered.record for centered in radii_by_panel):
        if not record.is_biological:
            lead = "The local radius includes"
            sentences.append(format_depth_caption(record, lead))
            continue
        sentences.append(
            "On the dashed line, spacing is proportional to local variability. Circles are "
            "medians, and gather at 1× if all cells are equally variable."
        )
        if record.is_projected:
            sentences.append(PROJECTED_VARIABILITY_CAPTION)
        if record.is_scaled:
            sentences.append(
                "With scale_by, groups leave the line according to their number of cells."
            )
    return " ".join(dict.fromkeys(filter(None, sentences)))
