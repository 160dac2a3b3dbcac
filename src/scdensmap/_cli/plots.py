"""The command's image files. Importing this module loads matplotlib and Scanpy."""

from __future__ import annotations

from pathlib import Path

import anndata as ad
import matplotlib.pyplot as plt
from matplotlib.backend_bases import FigureCanvasBase
from matplotlib.figure import Figure

from .. import pl


def select_headless_backend() -> None:
    """Select a matplotlib backend that needs no display."""
    plt.switch_backend("agg")


def check_plot_suffix(path: Path) -> None:
    """Raise ValueError unless matplotlib can write the format of `path`."""
    if path.suffix[1:].lower() not in FigureCanvasBase.get_supported_filetypes():
        raise ValueError(f"{path} must end in an image format, such as .png, .pdf or .svg.")


def save_embedding_plot(
    adata: ad.AnnData, method: str, group_columns: list[str], path: Path
) -> None:
    """Save one panel colored by the original radius, and one for each of `group_columns`."""
    for column in group_columns:
        adata.obs[column] = adata.obs[column].astype("category")
    color_keys = [f"{method}_radius_original", *group_columns]
    save_figure(getattr(pl, method)(adata, color=color_keys, return_fig=True), path)


def save_figure(figure: object, path: Path) -> None:
    """Save and close `figure`."""
    assert isinstance(figure, Figure)
    figure.savefig(path, dpi=150, bbox_inches="tight")
    plt.close(figure)
