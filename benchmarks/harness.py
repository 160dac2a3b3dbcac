"""Shared code of the benchmarks: datasets, tables, and measurement of time and memory."""

from __future__ import annotations

import multiprocessing
import time
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from threading import Event, Thread
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import psutil
import scanpy as sc
from anndata import AnnData
from sklearn.decomposition import PCA

import scdensmap as dm
from tests.helpers import log_normalize, make_adata

_REPEAT_BUDGET_SECONDS = 2
_MAX_REPEAT_COUNT = 4
_MEMORY_POLL_SECONDS = 0.02
_MAX_CALLS_PER_GROUP = 3

Row = Mapping[str, object]
"""The entries of a table's row, by column title."""


class Timing(NamedTuple):
    """The medians over the rounds of `measure_alternating_calls`."""

    seconds: float
    peer_seconds: float
    ratio: float


def print_table(rows: Iterable[Row]) -> None:
    """Print a Markdown table with the first row's columns. Each row is printed when it arrives."""
    titles = []
    for row in rows:
        if not titles:
            titles = list(row)
            print(f"| {' | '.join(titles)} |\n" + "|---" * len(titles) + "|")
        print(f"| {' | '.join(str(row.get(title, '')) for title in titles)} |", flush=True)
    print()


def format_number(value: float, format_spec: str) -> str:
    """Return the formatted `value`, or a dash if it is NaN."""
    return "–" if np.isnan(value) else format(value, format_spec)


def format_numbers(values: Iterable[float], format_spec: str) -> str:
    """Return the formatted `values`, separated by slashes."""
    return " / ".join(format_number(value, format_spec) for value in values)


def load_labeled_points(path: Path) -> tuple[np.ndarray, np.ndarray]:
    """Return the `X` and `labels` arrays of an `.npz` dataset."""
    with np.load(path) as archive:
        return archive["X"], archive["labels"]


def make_labeled_adata(points: np.ndarray, labels: np.ndarray) -> AnnData:
    """Return an object with `points` in `obsm["X_pca"]` and `labels` in `obs["label"]`."""
    return make_adata(points, label=pd.Categorical(labels))


def make_labeled_graph_adata(points: np.ndarray, labels: np.ndarray) -> AnnData:
    """Return the object of `make_labeled_adata`, with the graph of `pp.neighbors`."""
    adata = make_labeled_adata(points, labels)
    dm.pp.neighbors(adata)
    return adata


def add_pcs(adata: AnnData) -> None:
    """Store 50 PCs of the 2,000 most variable genes, scaled. `X` keeps its raw counts."""
    normalized = log_normalize(AnnData(adata.X.astype(np.float32), var=adata.var[[]]))
    sc.pp.highly_variable_genes(normalized, n_top_genes=2000, subset=True)
    expression = sc.pp.scale(normalized.X.toarray(), max_value=10)
    adata.obsm["X_pca"] = PCA(50, svd_solver="randomized", random_state=0).fit_transform(expression)


def measure_seconds(call: Callable[[], object]) -> float:
    """Return the wall-clock time of one call."""
    start_time = time.perf_counter()
    call()
    return time.perf_counter() - start_time


def measure_warm_seconds(call: Callable[[], object], first_seconds: float) -> float:
    """Return the minimum of `first_seconds` and the times of the repeats that fit the budget."""
    repeat_count = min(int(_REPEAT_BUDGET_SECONDS / first_seconds), _MAX_REPEAT_COUNT)
    repeat_seconds = [measure_seconds(call) for _ in range(repeat_count)]
    return min([first_seconds, *repeat_seconds])


def measure_alternating_calls(
    call: Callable[[], object], peer_call: Callable[[], object], min_peer_seconds: float
) -> Timing:
    """Time two warm calls in alternation, so that a change in the machine's speed cancels.

    In a round, one `peer_call` is compared with the median of up to three of `call` before it and
    three after it. Rounds repeat until `peer_call` has run for `min_peer_seconds`.
    """

    def measure_group() -> list[float]:
        times = []
        while len(times) < _MAX_CALLS_PER_GROUP and sum(times) < _REPEAT_BUDGET_SECONDS:
            times.append(measure_seconds(call))
        return times

    rounds = []
    times_before = measure_group()
    while sum(timing.peer_seconds for timing in rounds) < min_peer_seconds:
        peer_seconds = measure_seconds(peer_call)
        times_after = measure_group()
        seconds = np.median(times_before + times_after)
        rounds.append(Timing(seconds, peer_seconds, peer_seconds / seconds))
        times_before = times_after
    return Timing(*np.median(rounds, axis=0))


def _get_resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def measure_seconds_and_megabytes(
    call: Callable[[], object], get_allocated_bytes: Callable[[], int] = _get_resident_bytes
) -> tuple[float, float]:
    """Return one call's time, and its peak memory in excess of the memory in use before it."""
    stop_event = Event()
    byte_counts = [get_allocated_bytes()]

    def poll_memory() -> None:
        while not stop_event.wait(_MEMORY_POLL_SECONDS):
            byte_counts.append(get_allocated_bytes())

    polling_thread = Thread(target=poll_memory)
    polling_thread.start()
    try:
        seconds = measure_seconds(call)
    finally:
        stop_event.set()
        polling_thread.join()
    return seconds, (max(byte_counts) - byte_counts[0]) / 1e6


def run_in_new_process(function: Callable[..., Any], *arguments: object) -> Any:
    """Return the result of `function` from a new interpreter, without shared memory or warm-up."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()
