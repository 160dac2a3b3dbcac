"""Time an embedding in alternation with its peers, and score the results of the same calls.

    python -m benchmarks.speedup FILE.npz ... [--method densmap] [--peers NAME ...] [--seconds 3]

Each peer runs for at least `--seconds` on each dataset, after a warm-up call on 1,000 cells.
"""

from __future__ import annotations

import argparse
import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from anndata import AnnData

from benchmarks import harness
from benchmarks.compare import METHODS, compute_scores

_WARM_UP_CELL_COUNT = 1000
_FORMATS_BY_SCORE = {
    "density": ".2f",
    "recall": ".3f",
    "purity": ".3f",
    "size_error": ".1f",
    "coverage": ".2f",
    "layout": ".2f",
}


def measure_peer(
    adata: AnnData, method: str, peer: str, min_peer_seconds: float
) -> tuple[harness.Timing, np.ndarray]:
    """Return the timing of the warm `method` against `peer`, and the peer's positions."""
    peer_call = METHODS[peer](adata)
    embeddings = []
    timing = harness.measure_alternating_calls(
        METHODS[method](adata), lambda: embeddings.append(peer_call()), min_peer_seconds
    )
    return timing, embeddings[0]


def generate_rows(
    paths: list[Path], method: str, peers: list[str], min_peer_seconds: float
) -> Iterator[harness.Row]:
    """Yield the times and the scores for each dataset and peer."""
    points, labels = harness.load_labeled_points(paths[0])
    cells = slice(_WARM_UP_CELL_COUNT)
    for peer in peers:
        METHODS[peer](harness.make_labeled_graph_adata(points[cells], labels[cells]))()
    for path in paths:
        adata = harness.make_labeled_graph_adata(*harness.load_labeled_points(path))
        scores = compute_scores(adata, METHODS[method](adata)())  # also the warm-up call
        for peer in peers:
            timing, peer_positions = measure_peer(adata, method, peer, min_peer_seconds)
            peer_scores = compute_scores(adata, peer_positions)
            yield {
                "Set": path.stem,
                "Cells": f"{adata.n_obs:,}",
                **({"Peer": peer} if len(peers) > 1 else {}),
                "Seconds": harness.format_numbers([timing.seconds, timing.peer_seconds], ".3g"),
                "Speedup": f"{timing.ratio:.1f}×",
                **{
                    name: harness.format_numbers([scores[name], peer_scores[name]], format_spec)
                    for name, format_spec in _FORMATS_BY_SCORE.items()
                },
            }


def main() -> None:
    """Print a Markdown table. A pair of entries is "ours / the peer's"."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path, metavar="FILE")
    parser.add_argument("--method", choices=METHODS, default="densmap")
    parser.add_argument("--peers", nargs="+", choices=METHODS, default=["manifolds-rs"])
    parser.add_argument("--seconds", type=float, default=3)
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    harness.print_table(generate_rows(args.paths, args.method, args.peers, args.seconds))


if __name__ == "__main__":
    main()
