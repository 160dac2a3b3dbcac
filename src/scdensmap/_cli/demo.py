"""The subcommand `demo`."""

from __future__ import annotations

from functools import partial
from pathlib import Path

import scanpy as sc

from .. import pl, tl
from .._plotting.common import create_panels
from .interrupts import InterruptHandler
from .output_paths import prepare_output_path, write_outputs
from .plots import check_plot_suffix, save_figure, select_headless_backend

_BIOLOGICAL_KEY = "biological"


def run_demo(interrupt_handler: InterruptHandler, *, plot_path: Path | None) -> str:
    """Embed Scanpy's bundled cells, and return the scores of UMAP and both densMAPs as text."""
    if plot_path:
        select_headless_backend()
        check_plot_suffix(plot_path)
        prepare_output_path(plot_path, force=True)
    adata = sc.datasets.pbmc68k_reduced()
    tl.densmap(adata)
    report = ""
    for basis in ("umap", "densmap"):
        scores = tl.embedding_quality(adata, basis)
        report += f"{basis:8} density R² {scores['density']:.2f}, recall {scores['recall']:.2f}\n"
    tl.densmap(adata, radius="biological", key_added=_BIOLOGICAL_KEY)
    scores = tl.embedding_quality(adata, _BIOLOGICAL_KEY)
    depth_correlation = adata.uns["densmap"]["radii"]["depth_correlation"]
    report += (
        f"The default radius has a rank correlation of {depth_correlation:.2f} with depth.\n"
        'For variability, use radius="biological": '
        f"spacing error {scores['spacing_error']:.2f}, recall {scores['recall']:.2f}\n"
    )
    if plot_path:
        axes = create_panels(3, None, (4.6, 4))
        pl.densmap(adata, basis="umap", ax=axes[0], title="UMAP", colorbar_loc=None, show=False)
        pl.densmap(adata, ax=axes[1], title="densMAP", show=False)
        title = 'densMAP, radius="biological"'
        figure = pl.densmap(adata, basis=_BIOLOGICAL_KEY, ax=axes[2], title=title, return_fig=True)
        write_outputs({plot_path: partial(save_figure, figure)}, None, interrupt_handler)
    return report
