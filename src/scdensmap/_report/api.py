"""`write_report`. It imports matplotlib and Jinja only when it is called."""

from __future__ import annotations

import os
from pathlib import Path

from anndata import AnnData

from .._io.accessors import NameOrAccessor, accept_accessors
from .._io.atomic import replace_atomically, translate_write_errors
from .._io.results.pilots import check_planned_ratio
from .._io.validation import check_cell_count

__all__ = ["write_report"]


def write_report(
    adata: AnnData,
    path: str | os.PathLike[str],
    *,
    title: str = "Cell-to-cell variability",
    key: NameOrAccessor | None = None,
    basis: NameOrAccessor | None = None,
    ratio: float = 1.1,
) -> None:
    """Write the stored results as one HTML page, for a reader who does not use Python.

    The page leads with a sentence for each comparison. Then come the embedding, the comparisons
    with their samples, any neighborhoods and genes, the balance of confounders, the power of a next
    experiment, a methods text, and the tables to download. It works offline and is under 5 MB.
    No tool is run, and `adata` is not changed.

    Parameters
    ----------
    adata
        Cells on which `tl.variability`, `tl.densmap` or `tl.local_variability` has been run.
    path
        The file to write, which must end in ``.html``. An existing file is replaced, but only once
        the new one is complete.
    title
        The heading of the page.
    key
        Show only this result of `tl.variability`. By default, up to 6 are shown.
    basis
        The embedding to draw. By default it is a biological map, or else any of this package's.
    ratio
        The ratio that a next experiment should detect, as in `get.variability_power_df`.

    Examples
    --------
    >>> import scanpy as sc
    >>> import scdensmap as dm
    >>> adata = sc.datasets.pbmc68k_reduced()
    >>> dm.tl.variability(adata, "bulk_labels")
    >>> dm.write_report(adata, "report.html")  # doctest: +SKIP
    """
    from .contents import build_contents  # noqa: PLC0415
    from .images import use_report_style  # noqa: PLC0415
    from .page import render_page  # noqa: PLC0415

    check_cell_count(adata)
    ratio = check_planned_ratio(ratio)
    output_path = _check_output_path(path)
    with use_report_style():
        contents = build_contents(adata, key, basis, ratio)
    page = render_page(contents, str(title), adata.n_obs)
    with translate_write_errors(output_path), replace_atomically(output_path) as temporary_path:
        temporary_path.write_bytes(page)


def _check_output_path(path: str | os.PathLike[str]) -> Path:
    """Return the file that `path` refers to. The suffix keeps a data file from being replaced."""
    output_path = Path(path).expanduser()
    if output_path.suffix.lower() not in {".html", ".htm"} or output_path.is_dir():
        raise ValueError(f"`path` must be a file name that ends in '.html', not {str(path)!r}.")
    if not output_path.parent.is_dir():
        raise ValueError(f"The directory {output_path.parent} does not exist.")
    return output_path.resolve()


accept_accessors(globals())
