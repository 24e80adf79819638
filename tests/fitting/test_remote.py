"""Chains on an executor."""

import multiprocessing
from concurrent.futures import Executor, Future, ProcessPoolExecutor, ThreadPoolExecutor
from unittest import mock

import pytest
import xarray as xr
from support import joint, trial

import pymc_jm as jm

SHORT = {"tune": 20, "chains": 3, "random_seed": 1, "quiet": True, "compute_convergence_checks": False}


@pytest.fixture(scope="module")
def model():
    return joint(*trial(60))


def assert_same_as_here(model, executor):
    here, there = model.fit(10, cores=1, **SHORT), model.fit(10, executor=executor, **SHORT)
    xr.testing.assert_equal(there, here)
    assert model.summary(there).equals(model.summary(here))
    longer = model.fit(5, resume=there, executor=executor, **SHORT)
    xr.testing.assert_equal(longer, model.fit(5, resume=here, cores=1, **SHORT))


def test_threads_give_the_same_draws(model):
    with ThreadPoolExecutor(2) as pool:
        assert_same_as_here(model, pool)


@pytest.mark.slow
def test_processes_give_the_same_draws(model):
    with ProcessPoolExecutor(2, multiprocessing.get_context("spawn")) as pool:
        assert_same_as_here(model, pool)


@pytest.mark.slow
def test_dask_gives_the_same_draws(model):
    from dask.distributed import Client

    with Client(n_workers=2, threads_per_worker=1, host="127.0.0.1", dashboard_address=None) as client:
        assert_same_as_here(model, client.get_executor())


class Interrupted(Executor):
    """It finishes the first job, and Ctrl-C arrives while the second is awaited."""

    def __init__(self):
        self.futures = []

    def submit(self, function, *arguments):
        future = Future()
        if self.futures:
            future.result = mock.Mock(side_effect=KeyboardInterrupt)
        else:
            future.set_result(function(*arguments))
        self.futures.append(future)
        return future


def test_an_interrupt_keeps_the_finished_chains_and_cancels_the_rest(model):
    with pytest.warns(jm.InterruptWarning, match="1 chain"):
        idata = model.fit(10, executor=(executor := Interrupted()), **SHORT)
    assert idata.posterior["y_sigma"].shape == (1, 10)
    assert [future.cancelled() for future in executor.futures] == [False, True, True]


def test_what_workers_cannot_reach_is_refused(model, tmp_path):
    for option in {"checkpoint": tmp_path}, {"callback": print}:
        with pytest.raises(jm.ResultError, match="executor"):
            model.fit(10, executor=Interrupted(), **option)
