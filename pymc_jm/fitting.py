"""`pm.sample` with the defaults, resuming and checks that `JointModel.fit` adds."""

import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.pytensorf import resolve_backend_compile_kwargs
from pymc.step_methods import BlockedStep
from pymc.util import get_random_generator
from threadpoolctl import threadpool_limits

from pymc_jm.errors import ConvergenceWarning, ResultError
from pymc_jm.extension import Compiled, subject_variables
from pymc_jm.reports.convergence import as_rows, chain_findings, diagnostics
from pymc_jm.sampling.methods import MetropolisStep, steps

RETUNE = 150
MAX_STORED_EFFECTS = 250_000_000  # values, which take 2 GB


class _ReusableTrace(NDArray):
    """PyMC copies a given trace for each chain. NDArray's shallow copies would share their draws."""

    def __copy__(self) -> NDArray:
        shapes = {"var_shapes": self.var_shapes, "var_dtypes": self.var_dtypes}
        return NDArray(model=self.model, vars=self.vars, fn=self.fn, **shapes)


class Fitter:
    def __init__(self, model: pm.Model, compiled: Compiled) -> None:
        self.model, self._cached = model, compiled

    def _default_steps(self, options: dict[str, Any], is_resuming: bool) -> Sequence[BlockedStep]:
        tuning = {name: options.pop(name) for name in ("target_accept", "sweeps") if name in options}
        compile_kwargs = resolve_backend_compile_kwargs(
            options.get("backend"), options.get("compile_kwargs")
        )
        effects = subject_variables(self.model)
        chosen = self._cached(
            repr((tuning, compile_kwargs)),
            lambda: steps(effects, model=self.model, compile_kwargs=compile_kwargs, **tuning),
        )
        for step in chosen:
            assert isinstance(step, MetropolisStep)
            step.searches = not is_resuming
        return chosen

    def _trace(self, names: Sequence[str]) -> NDArray:
        """One compiled trace for all chains and fits, where PyMC would compile one for each."""
        if unknown := set(names) - {variable.name for variable in self.model.unobserved_RVs}:
            raise ResultError(f"`var_names` has {sorted(unknown)}, which the model does not.")

        def build() -> NDArray:
            variables = self.model.replace_rvs_by_values([self.model[name] for name in names])
            return _ReusableTrace(model=self.model, vars=variables)

        return self._cached(tuple(names), build)

    def _default_names(self, total_draws: int) -> list[str]:
        size = len(self.model.coords["subject"]) * len(self.model.coords["effect"]) * total_draws
        if size > MAX_STORED_EFFECTS:
            warnings.warn(
                f"The draws of `b` would take {size * 8e-9:.0f} GB, so they are not stored. To store "
                "them anyway, list `b` with the other variables in `var_names`.",
                stacklevel=4,
            )
        return [v.name for v in self.model.unobserved_RVs if v.name != "b" or size <= MAX_STORED_EFFECTS]

    def fit(self, draws: int, resume: xr.DataTree | None, options: dict[str, Any]) -> xr.DataTree:
        if resume is not None:
            options = self._resuming(resume, options)
        chains = options.setdefault("chains", 4)
        options.setdefault("cores", min(chains, os.cpu_count() or 1))
        checks = options.pop("compute_convergence_checks", True)
        if "step" not in options and "nuts_sampler" not in options:
            options["step"] = self._default_steps(options, resume is not None)
        if "var_names" not in options:
            options["var_names"] = self._default_names(chains * draws)
        if "step" in options and "trace" not in options:
            options["trace"] = self._trace(options["var_names"])
            if options["cores"] == 1:
                options["callback"] = _stop_after_interrupt(options.get("callback"))
        # Matrices here are small, and BLAS threads would only compete with the other chains.
        with threadpool_limits(1):
            idata = pm.sample(draws, model=self.model, compute_convergence_checks=False, **options)

        sizes = idata["posterior"].sizes
        if (sizes["chain"], sizes["draw"]) != (chains, draws):
            kept = f"{sizes['chain']} chain(s) of {sizes['draw']} draws"
            warnings.warn(f"Sampling was interrupted, and {kept} were kept.", stacklevel=3)
        if resume is not None:
            idata = _extended(resume, idata)
        if checks:
            names = [rv.name for rv in self.model.free_RVs if rv not in subject_variables(self.model)]
            posterior = idata["posterior"].to_dataset()
            rows = as_rows(posterior[[name for name in names if name in posterior] or list(posterior)])
            if findings := " ".join(map(str, chain_findings(rows, diagnostics(rows)))):
                warnings.warn(f"The fit has not converged. {findings}", ConvergenceWarning, stacklevel=3)
        return idata

    def _resuming(self, idata: xr.DataTree, options: dict[str, Any]) -> dict[str, Any]:
        posterior = idata["posterior"].to_dataset()
        chains = posterior.sizes["chain"]
        if options.get("chains", chains) != chains or {"initvals", "var_names"} & options.keys():
            raise ResultError(
                "`resume` takes `chains`, `initvals` and `var_names` from the earlier run."
            )
        if missing := [
            rv.name for rv in self.model.free_RVs if rv.name not in posterior and rv.name != "b"
        ]:
            raise ResultError(f"The result lacks {missing}, so its chains cannot be continued.")
        if "subject" in posterior.dims and posterior["subject"].to_numpy().tolist() != list(
            self.model.coords["subject"]
        ):
            raise ResultError("The result's subjects have other ids than this model's.")
        last = posterior.isel(draw=-1)
        free = [rv.name for rv in self.model.free_RVs if rv.name in last]
        # The earlier run may have had this same seed, and must not be repeated.
        seed = get_random_generator(options.get("random_seed")).integers(2**32)
        return (
            {"tune": RETUNE}
            | options
            | {
                "chains": chains,
                "var_names": list(posterior),
                "initvals": [{name: last[name].to_numpy()[c] for name in free} for c in range(chains)],
                "random_seed": np.random.default_rng([seed, posterior.sizes["draw"]]),
            }
        )


def _stop_after_interrupt(callback: Any) -> Any:
    """On one core, PyMC answers an interrupt by starting the next chain. This ends that one too."""
    previous: list[NDArray] = []

    def watch(trace: NDArray, draw: Any) -> None:
        if draw.draw_idx == 0:
            if any(len(earlier) < trace.draws for earlier in previous):
                raise KeyboardInterrupt
            previous.append(trace)
        if callback:
            callback(trace=trace, draw=draw)

    return watch


def _extended(earlier: xr.DataTree, later: xr.DataTree) -> xr.DataTree:
    """The later draws appended to the earlier. Groups computed from the earlier draws are dropped."""
    if later["posterior"].sizes["chain"] < earlier["posterior"].sizes["chain"]:
        warnings.warn("Not every chain was extended, so the result is the earlier one.", stacklevel=4)
        return earlier
    for group in "posterior", "sample_stats":
        if group in earlier:
            old, new = earlier[group].to_dataset(), later[group].to_dataset()
            draws = old["draw"].to_numpy().max() + 1 + np.arange(new.sizes["draw"])
            new = new.assign_coords(chain=old["chain"], draw=draws)
            later[group] = xr.concat([old, new], "draw", data_vars="all", join="exact")
    return later
