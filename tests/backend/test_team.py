"""Sharing a kernel call among threads that poll in compiled code."""

import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numba import njit

from scdensmap._backend.team import ThreadTeam
from scdensmap._kernels.team import share_items

LARGE_COST = 1e6


@njit(nogil=True, _nrt=False)
def add_to_items(start, stop, totals, increment, chunk_starts):
    for item in range(share_items(start, stop), stop):
        totals[item] += increment
        chunk_starts[item] = start


@pytest.fixture
def workers():
    executors = [ThreadPoolExecutor(1) for _ in range(4)]
    yield executors
    for executor in executors:
        executor.shutdown()


@pytest.fixture
def team(workers):
    team = ThreadTeam(workers)
    yield team
    team.stop_workers()


def test_each_item_is_processed_once_with_the_arguments_of_its_call(team):
    rng = np.random.default_rng(0)
    totals, expected, chunk_starts = np.zeros((3, 3000), int)
    for increment in range(2000):
        n_items = int(rng.integers(len(totals) + 1) >> rng.integers(10))
        cost = 10 ** rng.uniform(0, 5)
        team.run_kernel(add_to_items, n_items, (totals, increment, chunk_starts), cost)
        expected[:n_items] += increment
        np.testing.assert_array_equal(totals, expected)


def test_caller_processes_the_chunks_of_blocked_workers(team, workers):
    release_event = threading.Event()
    blocking_futures = [worker.submit(release_event.wait, 60) for worker in workers]
    totals, chunk_starts = np.zeros((2, 3000), int)
    team.run_kernel(add_to_items, len(totals), (totals, 1, chunk_starts), LARGE_COST)
    assert not any(future.done() for future in blocking_futures)
    release_event.set()
    assert (totals == 1).all()
    assert len(np.unique(chunk_starts)) > len(workers)


def test_concurrent_callers_do_not_mix_their_calls(team):
    def accumulate_increments(increment):
        totals, chunk_starts = np.zeros((2, 3000), int)
        for _ in range(200):
            team.run_kernel(add_to_items, 3000, (totals, increment, chunk_starts), LARGE_COST)
        return set(totals)

    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(accumulate_increments, [1, 2])) == [{200}, {400}]


def test_idle_worker_returns_to_its_executor(workers):
    totals, chunk_starts = np.zeros((2, 3000), int)
    team = ThreadTeam(workers[:1])
    team.run_kernel(add_to_items, len(totals), (totals, 1, chunk_starts), LARGE_COST)
    assert workers[0].submit(str, "idle").result(timeout=120) == "idle"
