"""`tl.variability` beside other threads and processes."""

import multiprocessing
import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import count

import pytest
from numba.core.compiler_lock import global_compiler_lock
from pandas.testing import assert_frame_equal
from threadpoolctl import ThreadpoolController

from scdensmap._backend.cpu import CpuBackend, limit_blas_threads
from scdensmap._variability.estimators.counts import summaries
from scdensmap._variability.estimators.counts.gene_sets import GeneSetStack
from tests.helpers import run_variability
from tests.simulators.counts import load_pbmc, select_top_genes

TIMEOUT_SECONDS = 60

needs_fork = pytest.mark.skipif(not hasattr(os, "fork"), reason="requires fork")
allows_threaded_fork = pytest.mark.filterwarnings("ignore:This process .* is multi-threaded")


@pytest.fixture
def pbmc():
    adata = load_pbmc()[:200].copy()
    adata.obs["group"] = adata.obs["cell_type"] == "T"
    return adata


@pytest.mark.usefixtures("default_sigint_handler")
@pytest.mark.skipif(not hasattr(signal, "pthread_kill"), reason="requires POSIX")
@pytest.mark.parametrize(
    ("module", "function_name", "calls_per_stack"),
    [(summaries, "estimate_dominant_axes", 1), (GeneSetStack, "gather_weights", 2)],
)
def test_interrupt_stops_threads_between_gene_sets(
    pbmc, monkeypatch, module, function_name, calls_per_stack
):
    top_genes = pbmc.var_names[select_top_genes(pbmc.X, 60)]
    gene_sets = dict.fromkeys(map(str, range(40)), top_genes)
    cpu, call_counter, function = CpuBackend(2), count(), getattr(module, function_name)

    def interrupt_first_call(*arguments, **options):
        if next(call_counter) == 0:
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        cpu._cancel_event.wait(TIMEOUT_SECONDS)
        return function(*arguments, **options)

    monkeypatch.setattr("scdensmap._tools.variability.open_cpu_backend", lambda _: cpu)
    monkeypatch.setattr("scdensmap._variability.estimators.counts.gene_sets._MAX_SETS_PER_STACK", 1)
    monkeypatch.setattr(module, function_name, interrupt_first_call)
    with pytest.raises(KeyboardInterrupt):
        run_variability(pbmc, gene_sets=gene_sets)
    assert next(call_counter) <= cpu.n_threads * calls_per_stack
    assert "variability" not in pbmc.uns


def run_in_fork(function, held_context):
    """Return the exit code of `function` in a child forked while a thread is in `held_context`."""
    entered_event, exit_event = threading.Event(), threading.Event()

    def hold_context():
        with held_context:
            entered_event.set()
            exit_event.wait(1)  # The fork may wait for this thread.

    process = multiprocessing.get_context("fork").Process(target=function)
    with ThreadPoolExecutor(1) as executor:
        executor.submit(hold_context)
        entered_event.wait()
        process.start()
        exit_event.set()
    process.join(TIMEOUT_SECONDS)
    process.kill()
    return process.exitcode


@needs_fork
@allows_threaded_fork
def test_child_runs_after_fork_during_blas_limit(pbmc):
    expected = run_variability(pbmc)
    blas = ThreadpoolController().select(user_api="blas")

    def check_child():
        assert_frame_equal(run_variability(pbmc), expected)
        assert {library["num_threads"] for library in blas.info()} <= {2}

    with blas.limit(limits=2):
        assert run_in_fork(check_child, limit_blas_threads()) == 0


@needs_fork
@allows_threaded_fork
def test_child_can_compile_after_fork_during_compilation():
    assert run_in_fork(global_compiler_lock.acquire, global_compiler_lock) == 0
