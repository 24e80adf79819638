"""Recording draws: one compiled trace for all chains, and checkpoints of it on disk."""

import time
from collections.abc import Callable, Sequence
from os import PathLike
from pathlib import Path
from typing import Any

import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.backends.base import MultiTrace

from pymc_jm.density.graphs import direct, interruptible

type Callback = Callable[..., None]


class ReusableTrace(NDArray):
    """PyMC copies a given trace for each chain. NDArray's shallow copies would share their draws."""

    def __copy__(self) -> NDArray:
        shapes = {"var_shapes": self.var_shapes, "var_dtypes": self.var_dtypes}
        return NDArray(model=self.model, vars=self.vars, fn=interruptible(direct(self.fn)), **shapes)


def stop_after_interrupt() -> Callback:
    """On one core, PyMC answers an interrupt by starting the next chain. This ends that one too."""
    previous: list[NDArray] = []

    def watch(trace: NDArray, draw: Any) -> None:
        if draw.draw_idx == 0:
            if any(len(earlier) < trace.draws for earlier in previous):
                raise KeyboardInterrupt
            previous.append(trace)

    return watch


class Checkpoint:
    """A folder of netCDF files, each an ordinary result that holds a stretch of one chain.

    A file appears whole or not at all, and is never changed, so a kill cannot damage any.
    """

    def __init__(self, folder: str | PathLike, seconds: float) -> None:
        self.folder, self._seconds = Path(folder), seconds
        self.folder.mkdir(parents=True, exist_ok=True)

    def stretches(self, chain: int) -> list[xr.DataTree]:
        return [xr.load_datatree(path) for path in sorted(self.folder.glob(f"chain-{chain}-from-*.nc"))]

    def writer(self, chains: Sequence[int], saved: Sequence[int]) -> Callback:
        """A callback for a run of these chains, which already have `saved` draws each."""
        counts = list(saved)
        first: dict[int, int] = {}
        last_time: dict[int, float] = {}

        def write(trace: NDArray, draw: Any) -> None:
            if draw.tuning:
                return
            k, now = draw.chain, time.monotonic()
            start, then = first.setdefault(k, draw.draw_idx), last_time.setdefault(k, now)
            if now - then < self._seconds and len(trace) < trace.draws:
                return
            stretch = pm.to_inference_data(MultiTrace([trace[start:]]), model=trace.model)
            partial = self.folder / f"chain-{chains[k]}.partial"
            stretch.to_netcdf(partial)
            partial.replace(self.folder / f"chain-{chains[k]}-from-{counts[k]:09}.nc")
            counts[k] += len(trace) - start
            first[k], last_time[k] = len(trace), time.monotonic()

        return write
