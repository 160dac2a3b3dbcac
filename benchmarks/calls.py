"""Time the public functions on simulated atlases, and measure their memory.

    python -m benchmarks.calls [--cells 10000 100000 1000000]

Plots are rendered to PNG. Above 100,000 cells, only the steps from PCs to a figure are run.
"""

from __future__ import annotations

import argparse
import io
import warnings
from collections import defaultdict
from collections.abc import Callable
from functools import partial

import matplotlib.pyplot as plt
from anndata import AnnData

from benchmarks import harness
from benchmarks.simulate import simulate_atlas
from scdensmap import pl, pp, tl

_MAX_CELL_COUNT_FOR_ALL_CALLS = 100_000
_WARM_UP_CELL_COUNT = 10_000


def render_plot(adata: AnnData, **options: object) -> None:
    """Draw `pl.densmap` to a PNG in memory."""
    figure = pl.densmap(adata, return_fig=True, **options)
    figure.savefig(io.BytesIO(), format="png")
    plt.close(figure)


def build_calls(n_cells: int) -> dict[str, Callable[[], object]]:
    """Return the calls on a new atlas by name. A call can need the results of earlier ones."""
    adata = harness.make_labeled_adata(*simulate_atlas(n_cells))
    calls = {
        "`pp.neighbors`": pp.neighbors,
        "`tl.densmap`": tl.densmap,
        "`pl.densmap`": render_plot,
    }
    if n_cells <= _MAX_CELL_COUNT_FOR_ALL_CALLS:
        calls |= {
            "`pl.densmap`, by label": partial(render_plot, color="label"),
            "`tl.densmap`, with `scale_by`": partial(tl.densmap, scale_by="label"),
            "`tl.densmap`, 3 components": partial(tl.densmap, n_components=3, key_added="volume"),
            "`tl.embedding_quality`": partial(tl.embedding_quality, basis="densmap"),
            "`tl.variability`, in PCs": partial(tl.variability, groupby="label", use_rep="X_pca"),
        }
    return {name: partial(function, adata) for name, function in calls.items()}


def main() -> None:
    """Print a Markdown table. Small atlases reuse freed memory, so their peak is omitted."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cells", type=int, nargs="+", default=[10_000, 100_000, 1_000_000])
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    plt.switch_backend("agg")
    for call in build_calls(_WARM_UP_CELL_COUNT).values():
        call()
    entries_by_call = defaultdict(dict)
    for n_cells in args.cells:
        for name, call in build_calls(n_cells).items():
            first_seconds, megabytes = harness.measure_seconds_and_megabytes(call)
            seconds = harness.measure_warm_seconds(call, first_seconds)
            memory = f" ({megabytes:,.0f} MB)" if n_cells > _MAX_CELL_COUNT_FOR_ALL_CALLS else ""
            entries_by_call[name][f"{n_cells:,} cells"] = f"{seconds:.3g}{memory}"
    harness.print_table({"Call": name, **entries} for name, entries in entries_by_call.items())


if __name__ == "__main__":
    main()
