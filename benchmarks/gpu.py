"""Time and score `device="cuda"` against the CPU, and time the CPU at each thread count.

    python -m benchmarks.gpu [FILE.npz ...] [--cells 1000000 ...] [--threads 1 2 4 ...] [--peer]

Building the graphs needs PyTorch. `--peer` adds manifolds-rs's GPU densMAP, which needs Vulkan.
"""

from __future__ import annotations

import argparse
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import cupy
from anndata import AnnData
from joblib import cpu_count

from benchmarks import harness, peers
from benchmarks.compare import compute_scores, prepare_embedding_call
from benchmarks.gpu_graph import build_graph_adata
from benchmarks.peers import Call
from benchmarks.simulate import simulate_atlas
from scdensmap import tl

_MAX_SCORED_CELL_COUNT = 1_000_000
_MAX_REPEATED_CALL_SECONDS = 10
_SCORE_NAMES = ("density", "density_wide", "recall", "purity", "evenness")


def measure_method(method: str, call: Call, adata: AnnData) -> list[float]:
    """Return the first and warm seconds, the GPU megabytes and, if applicable, the scores."""
    embeddings = []
    first_seconds, megabytes = harness.measure_seconds_and_megabytes(
        lambda: embeddings.append(call()), cupy.get_default_memory_pool().total_bytes
    )
    if first_seconds > _MAX_REPEATED_CALL_SECONDS and method != "cuda":
        warm_seconds = first_seconds
    else:
        warm_seconds = harness.measure_warm_seconds(call, harness.measure_seconds(call))
    row = [first_seconds, warm_seconds, megabytes]
    if adata.n_obs <= _MAX_SCORED_CELL_COUNT and "threads" not in method:
        scores = compute_scores(adata, embeddings[0])
        row += [scores[name] for name in _SCORE_NAMES]
    return row


def report_dataset(
    name: str, adata: AnnData, thread_counts: list[int], *, include_peer: bool
) -> None:
    """Print a row for each device and thread count, and optionally one for the peer."""
    calls = {
        "cuda": prepare_embedding_call(tl.densmap, adata, device="cuda"),
        "cpu": prepare_embedding_call(tl.densmap, adata),
    }
    for n_jobs in thread_counts:
        calls[f"cpu, {n_jobs} threads"] = prepare_embedding_call(tl.densmap, adata, n_jobs=n_jobs)
    if include_peer:
        calls["manifolds-rs GPU"] = peers.prepare_manifolds_densmap(adata, "DensMAPGpu")
    for method, call in calls.items():
        entries = [f"{value:.3f}" for value in measure_method(method, call, adata)]
        print(name, adata.n_obs, method, *entries, sep="\t", flush=True)


def measure_max_speedup(n_threads: int) -> float:
    """Return the throughput of `n_threads` independent embeddings, relative to a single one."""
    adata = build_graph_adata(*simulate_atlas(100_000))
    calls = [prepare_embedding_call(tl.densmap, adata.copy(), n_jobs=1) for _ in range(n_threads)]
    with ThreadPoolExecutor(n_threads) as pool:

        def run_concurrently() -> None:
            for future in [pool.submit(call) for call in calls]:
                future.result()

        concurrent_seconds = harness.measure_seconds(run_concurrently)
    return n_threads * harness.measure_seconds(calls[0]) / concurrent_seconds


def main() -> None:
    """Print the GPU's name, and each row when it is measured."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("files", type=Path, nargs="*")
    parser.add_argument("--cells", type=int, nargs="*", default=[1_000_000, 10_000_000])
    parser.add_argument("--threads", type=int, nargs="*", default=[], help="for the atlases")
    parser.add_argument("--peer", action="store_true")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    print(cupy.cuda.runtime.getDeviceProperties(cupy.cuda.Device().id)["name"].decode())
    print("set", "cells", "method", "first", "warm", "GPU megabytes", *_SCORE_NAMES, sep="\t")
    for path in args.files:
        adata = build_graph_adata(*harness.load_labeled_points(path))
        report_dataset(path.stem, adata, [], include_peer=args.peer)
    for n_cells in args.cells:
        adata = build_graph_adata(*simulate_atlas(n_cells))
        report_dataset("atlas", adata, args.threads, include_peer=args.peer)
    if args.threads:
        speedup = measure_max_speedup(cpu_count())
        print(f"{cpu_count()} independent embeddings gain {speedup:.1f} times")


if __name__ == "__main__":
    main()
