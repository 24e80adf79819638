"""Chains that run on a `concurrent.futures.Executor`, and give the draws that they would give here."""

import threading
from concurrent.futures import Executor
from dataclasses import replace

import cloudpickle
import numpy as np
import pymc as pm
import xarray as xr

from pymc_jm.fitting.fit_options import FitOptions
from pymc_jm.fitting.recording import Recording
from pymc_jm.fitting.runs import joined
from pymc_jm.interrupts import HeldInterrupts

# PyTensor's settings are process-wide, so threads must take turns.
_ONE_AT_A_TIME = threading.Lock()


class RemoteChains:
    """Stands in for a `Recording`. An interrupt keeps the chains that have finished."""

    def __init__(self, executor: Executor, model: pm.Model, draws: int, options: FitOptions) -> None:
        job = cloudpickle.dumps((model, replace(options, executor=None)))
        futures = [executor.submit(_one_chain, job, draws, k) for k in range(options.chain_count)]
        try:
            self._chains = {k: future.result() for k, future in enumerate(futures)}
        except KeyboardInterrupt:
            self._chains = {k: future.result() for k, future in enumerate(futures) if future.done()}
            if not self._chains:
                raise
        finally:
            for future in futures:
                future.cancel()
        self.is_whole = len(self._chains) == len(futures)
        self.idata = joined(list(self._chains.values()), "chain")

    def chains(self) -> dict[int, xr.DataTree]:
        return self._chains

    def result(self) -> xr.DataTree:
        return self.idata


def _one_chain(job: bytes, draws: int, chain: int) -> xr.DataTree:
    with _ONE_AT_A_TIME, HeldInterrupts() as held:
        model, options = cloudpickle.loads(job)
        # PyMC spawns a generator for each chain, so this one's comes after those of the earlier chains.
        rng = options.rng or np.random.default_rng(options.random_seed)
        rng.spawn(chain)
        start = options.initvals[chain] if isinstance(options.initvals, list) else options.initvals
        own = replace(options, chains=1, cores=1, rng=rng, initvals=start, quiet=True)
        recording = Recording(draws, own, held)
        recording.sample(model)
        if not recording.is_whole:
            raise KeyboardInterrupt
        return recording.result()
