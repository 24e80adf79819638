"""One call of `pm.sample`, followed draw by draw so that an interrupt loses nothing."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import pymc as pm
import xarray as xr
from pymc.backends import NDArray, _ZarrTraceBase
from pymc.backends.base import MultiTrace
from threadpoolctl import threadpool_limits

from pymc_jm.density.graphs import interruptible, plain
from pymc_jm.fitting.fit_options import FitOptions
from pymc_jm.fitting.runs import cut, largest_block, length, provenance, with_draws
from pymc_jm.interrupts import HeldInterrupts
from pymc_jm.linking.program import Program
from pymc_jm.linking.rewriting import simplified

type Callback = Callable[..., None]

NO_DRAWS = "Not enough samples to build a trace."  # PyMC's answer to an interrupted warm-up


class ReusableTrace(NDArray):
    """PyMC copies a given trace for each chain. NDArray's shallow copies would share their draws."""

    def __init__(self, model: pm.Model, names: Sequence[str]) -> None:
        variables = model.replace_rvs_by_values([model[name] for name in names])
        program = Program(model, model.value_vars, simplified(list(map(plain, variables))))
        values = list(zip(names, program(*model.initial_point(0).values()), strict=True))
        shapes, dtypes = (
            {name: getattr(x, field) for name, x in values} for field in ("shape", "dtype")
        )
        super().__init__(model=model, vars=variables, fn=program, var_shapes=shapes, var_dtypes=dtypes)

    def __copy__(self) -> NDArray:
        shapes = {"var_shapes": self.var_shapes, "var_dtypes": self.var_dtypes}
        return NDArray(model=self.model, vars=self.vars, fn=interruptible(self.fn), **shapes)


def stretch(trace: NDArray, start: int, attrs: dict[str, Any]) -> xr.DataTree:
    """An ordinary result of one chain's draws from `start` on."""
    idata = pm.to_inference_data(MultiTrace([trace[start:]]), model=trace.model)
    idata["posterior"].attrs.update(attrs)
    return idata


class Recording:
    """Its last draw starts `held`, so that the draws are packed up undisturbed."""

    idata: xr.DataTree  # as PyMC returns it

    def __init__(self, draws: int, options: FitOptions, held: HeldInterrupts) -> None:
        self._draws, self._options, self._held = draws, options, held
        self._attrs = provenance(options.random_seed)
        self._counts = [0] * options.chain_count
        self._starts: dict[int, tuple[Any, int]] = {}  # each chain's trace, and its first kept draw

    def sample(self, model: pm.Model, *callbacks: Callback) -> None:
        """Raises KeyboardInterrupt if an interrupt left no draws."""
        self._callbacks = [*callbacks, *filter(None, [self._options.callback])]
        options = self._options if self._is_nutpie else replace(self._options, callback=self._follow)
        try:
            # Matrices here are small, and BLAS threads would only compete with the other chains.
            with threadpool_limits(1):
                self.idata = pm.sample(
                    self._draws, model=model, compute_convergence_checks=False, **options.for_pymc()
                )
        except ValueError as error:
            if str(error) != NO_DRAWS or not self._draws:
                raise
            raise KeyboardInterrupt from None
        self._held.start()
        if self._draws and not any(self._lengths()):
            raise KeyboardInterrupt
        self.idata["posterior"].attrs.update(self._attrs)

    @property
    def _is_nutpie(self) -> bool:
        return self._options.nuts_sampler == "nutpie"

    @property
    def _is_zarr(self) -> bool:
        return isinstance(self._options.trace, _ZarrTraceBase)

    def _follow(self, trace: Any, draw: Any) -> None:
        # On one core, PyMC answers an interrupt by starting the next chain.
        if draw.draw_idx == 0 and self._options.cores == 1:
            is_cut_short = any(count < self._draws for count in self._counts[: draw.chain])
            if is_cut_short or self._held.arrived:
                raise KeyboardInterrupt
        if not draw.tuning:
            self._starts.setdefault(draw.chain, (trace, draw.draw_idx))
            self._counts[draw.chain] += 1
            if min(self._counts) == self._draws:
                self._held.start()
        try:
            for callback in self._callbacks:
                callback(trace=trace, draw=draw)
        except KeyboardInterrupt:
            self._held.arrived = True  # at a chain's last draw, nothing else would show it
            raise

    def _lengths(self) -> list[int]:
        """How many draws of each chain in `idata` are real. Zarr and nutpie pad the rest."""
        if self._is_zarr:
            trace = self._options.trace
            return (trace._sampling_state["draw_idx"][:] - trace.tuning_steps).clip(0).tolist()
        if "posterior" not in self.idata:
            return []
        if self._is_nutpie:
            return self.idata["sample_stats"]["step_size"].count("draw").to_numpy().tolist()
        return [length(self.idata)] * self.idata["posterior"].sizes["chain"]

    @property
    def is_whole(self) -> bool:
        return self._lengths() == [self._draws] * self._options.chain_count

    def chains(self) -> dict[int, xr.DataTree]:
        """Every draw that was made, by chain."""
        if self.is_whole or self._is_zarr or self._is_nutpie:
            return {
                k: cut(self.idata, chain=slice(k, k + 1), draw=slice(count))
                for k, count in enumerate(self._lengths())
                if count
            }
        # PyMC has dropped or shortened some.
        return {k: stretch(*start, self._attrs) for k, start in sorted(self._starts.items())}

    def result(self) -> xr.DataTree:
        """The largest block of chains by draws that is complete."""
        is_padded = not self.is_whole and (self._is_zarr or self._is_nutpie)
        return with_draws(self.idata, largest_block(self.chains())) if is_padded else self.idata
