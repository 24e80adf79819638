"""`pm.sample` with the defaults, resuming and checkpoints that `JointModel.fit` adds."""

import os
import warnings
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.pytensorf import resolve_backend_compile_kwargs
from pymc.step_methods import BlockedStep
from pymc.util import get_random_generator
from threadpoolctl import threadpool_limits

from pymc_jm.errors import InterruptWarning, ResultError
from pymc_jm.extension import Compiled, subject_variables
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.sampling.methods import MetropolisStep, steps
from pymc_jm.traces import Callback, Checkpoint, ReusableTrace, stop_after_interrupt

RETUNE = 150
MAX_STORED_EFFECTS = 40_000_000  # values; PyMC holds them twice, in 640 MB
GROUPS = "posterior", "sample_stats"


class Fitter:
    def __init__(self, model: pm.Model, compiled: Compiled) -> None:
        self.model, self._cached = model, compiled
        self._subjects, self._effects = (len(model.coords[dim]) for dim in ("subject", "effect"))
        self.was_interrupted = False

    def _default_steps(self, options: dict[str, Any], searches: bool) -> Sequence[BlockedStep]:
        tuning = {name: options.pop(name) for name in ("target_accept", "sweeps") if name in options}
        long_paths = options.pop("long_paths", False)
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
            step.searches, step.long_paths = searches, long_paths
        return chosen

    def _trace(self, names: Sequence[str]) -> NDArray:
        """One compiled trace for all chains and fits, where PyMC would compile one for each."""
        if unknown := set(names) - {variable.name for variable in self.model.unobserved_RVs}:
            raise ResultError(f"`var_names` has {sorted(unknown)}, which the model does not.")

        def build() -> NDArray:
            variables = self.model.replace_rvs_by_values([self.model[name] for name in names])
            return ReusableTrace(model=self.model, vars=variables)

        return self._cached(tuple(names), build)

    def default_names(self, chains: int, draws: int, tune: int | None = None) -> list[str]:
        total_draws = _with_warm_up(chains, draws, tune)
        keeps_b = self._subjects * self._effects * total_draws <= MAX_STORED_EFFECTS
        return [v.name for v in self.model.unobserved_RVs if v.name != "b" or keeps_b]

    def _refuse_too_large(self, total_draws: int, options: dict[str, Any]) -> None:
        sizes = {
            rv.name: np.prod(rv.type.shape) for rv in self.model.free_RVs if None not in rv.type.shape
        }
        parameters, values = sum(sizes.values()), self._subjects * self._effects
        # In bytes for each value of b: the carry's slopes thrice in a refit, and its other arrays.
        each_process = values * (24 * parameters + 150 * self._effects + 400)
        stored = 16 * total_draws * (parameters + values * ("b" in options["var_names"]))
        refuse_beyond_memory(
            min(options["cores"], options["chains"]) * each_process + stored,
            f"Sampling {self._subjects:,} subjects",
            "Use fewer `cores` or `draws`, leave `b` out of `var_names`, or use fewer random effects.",
        )

    def fit(self, draws: int, resume: xr.DataTree | None, options: dict[str, Any]) -> xr.DataTree:
        idata = self.sample(draws, resume, options)
        return idata if resume is None else _extended(resume, idata)

    def sample(
        self, draws: int, after: xr.DataTree | None, options: dict[str, Any], *callbacks: Callback
    ) -> xr.DataTree:
        options = dict(options) if after is None else self._resuming(after, options)
        chains = options.setdefault("chains", 4)
        options.setdefault("cores", min(chains, os.cpu_count() or 1))
        options.setdefault("var_names", self.default_names(chains, draws, options.get("tune")))
        self._refuse_too_large(_with_warm_up(chains, draws, options.get("tune")), options)
        has_long_paths = options.get("long_paths")
        if "step" not in options and "nuts_sampler" not in options:
            # Without its effects, a chain cannot go on from where it was, only from near there.
            options["step"] = self._default_steps(
                options, after is None or "b" not in after["posterior"]
            )
        if "step" in options and "trace" not in options:
            options["trace"] = self._trace(options["var_names"])
            callbacks += (stop_after_interrupt(),) * (options["cores"] == 1)
        if callbacks := callbacks + tuple(filter(None, [options.get("callback")])):
            options["callback"] = lambda **draw: [callback(**draw) for callback in callbacks]
        # Matrices here are small, and BLAS threads would only compete with the other chains.
        with threadpool_limits(1):
            idata = pm.sample(draws, model=self.model, compute_convergence_checks=False, **options)
        if has_long_paths:  # so that a resumed run has them too
            idata["posterior"].attrs["long_paths"] = 1
        sizes = idata["posterior"].sizes
        if (sizes["chain"], sizes["draw"]) != (chains, draws):
            self.was_interrupted = True
            kept = f"{sizes['chain']} chain(s) of {sizes['draw']} draws"
            warnings.warn(
                f"Sampling was interrupted, and {kept} were kept.", InterruptWarning, stacklevel=4
            )
        return idata

    def fit_with_checkpoints(
        self,
        draws: int,
        checkpoint: Checkpoint,
        check: Callable[[xr.DataTree], None],
        options: dict[str, Any],
    ) -> xr.DataTree:
        """Bring each chain in the folder to `draws`: first those that have some, then the rest."""
        if "nuts_sampler" in options or "trace" in options or isinstance(options.get("initvals"), list):
            raise ResultError("`checkpoint` takes no `nuts_sampler`, `trace` or list of `initvals`.")
        everyone = range(chains := options.get("chains", 4))
        names = options.get("var_names") or self.default_names(chains, draws, options.get("tune"))

        def saved() -> dict[int, xr.DataTree]:
            stretches = {k: found for k in everyone if (found := checkpoint.stretches(k))}
            for found in stretches.values():
                for stretch in found:
                    check(stretch)
            return {k: _joined(found, "draw") for k, found in stretches.items()}

        earlier = saved()
        lengths = [earlier[k]["posterior"].sizes["draw"] if k in earlier else 0 for k in everyone]
        names = next((list(run["posterior"].data_vars) for run in earlier.values()), names)
        seed = get_random_generator(options.get("random_seed")).integers(2**32)
        for group in (
            [k for k in earlier if lengths[k] < draws],
            [k for k in everyone if k not in earlier],
        ):
            if not group:
                continue
            own, after = options | {"chains": len(group), "var_names": names}, None
            if earlier:  # these chains must not repeat the noise of any others
                own["random_seed"] = np.random.default_rng([seed, *group, *lengths])
            if group[0] in earlier:
                after = _joined([earlier[k].isel(draw=[-1]) for k in group], "chain")
                own = {name: x for name, x in own.items() if name not in ("initvals", "var_names")}
            counts = [lengths[k] for k in group]
            self.sample(draws - min(counts), after, own, checkpoint.writer(group, counts))
            if self.was_interrupted:
                raise KeyboardInterrupt(
                    f"Call `fit` again to go on from the draws in {checkpoint.folder}."
                )
        return _joined([run.isel(draw=slice(draws)) for run in saved().values()], "chain")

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
        place = zlib.crc32(b"".join(last[name].to_numpy().tobytes() for name in free))
        has_own_sampler = options.keys() & {"step", "nuts_sampler"}
        has_long_paths = "long_paths" in posterior.attrs and not has_own_sampler
        return (
            {"tune": RETUNE}
            | ({"long_paths": True} if has_long_paths else {})
            | options
            | {
                "chains": chains,
                "var_names": list(posterior),
                "initvals": [{name: last[name].to_numpy()[c] for name in free} for c in range(chains)],
                "random_seed": np.random.default_rng([seed, posterior.sizes["draw"], place]),
            }
        )


def _with_warm_up(chains: int, draws: int, tune: int | None) -> int:
    return chains * (draws + (tune or MetropolisStep.default_tune_steps))


def _joined(runs: Sequence[xr.DataTree], dim: str) -> xr.DataTree:
    """Runs one after another along "chain" or "draw", numbered afresh. Other groups are the last's."""
    joined = runs[-1].copy()
    for group in (group for group in GROUPS if all(group in run for run in runs)):
        parts = [run[group].to_dataset().drop_vars(["chain", "draw"]) for run in runs]
        whole = xr.concat(parts, dim, data_vars="all", join="exact")
        joined[group] = whole.assign_coords({d: np.arange(whole.sizes[d]) for d in ("chain", "draw")})
    return joined


def _extended(earlier: xr.DataTree, later: xr.DataTree) -> xr.DataTree:
    """The later draws appended to the earlier. Groups computed from the earlier draws are dropped."""
    if later["posterior"].sizes["chain"] < earlier["posterior"].sizes["chain"]:
        warnings.warn("Not every chain was extended, so the result is the earlier one.", stacklevel=4)
        return earlier
    return _joined([earlier, later], "draw")
