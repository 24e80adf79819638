"""`pm.sample` with the defaults, resuming and checkpoints that `JointModel.fit` adds."""

import os
import secrets
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends import NDArray
from pymc.pytensorf import resolve_backend_compile_kwargs
from pymc.sampling.parallel import _initialize_multiprocessing_context
from pymc.step_methods import BlockedStep
from pymc.util import get_random_generator

from pymc_jm.errors import InterruptWarning, ResultError, warn
from pymc_jm.fitting.checkpoints import Checkpoint, Writer
from pymc_jm.fitting.recording import Recording, ReusableTrace
from pymc_jm.fitting.resuming import going_on, refuse_to_resume
from pymc_jm.fitting.runs import (
    SURPLUS,
    cut,
    each_chain,
    joined,
    length,
    provenance,
    side_by_side,
    with_draws,
)
from pymc_jm.interrupts import HeldInterrupts
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.model.extension import Compiled, subject_variables
from pymc_jm.ops.backends import refuse_other_backends, refuse_single_precision
from pymc_jm.sampling.methods import MetropolisStep, steps

CHAINS = 4
MAX_STORED_EFFECTS = 40_000_000  # values; PyMC holds them twice, in 640 MB
INTERPRETER = 250e6  # bytes that a worker needs for its imports, unless it is forked
SEED_BITS = 63  # as many as a netCDF attribute holds


class Fitter:
    def __init__(self, model: pm.Model, compiled: Compiled) -> None:
        refuse_single_precision()
        self.model, self._cached = model, compiled
        self._subjects, self._effects = (len(model.coords[dim]) for dim in ("subject", "effect"))
        self._drawn_seed = secrets.randbits(SEED_BITS)  # one for a run and its continuations
        self.was_interrupted = False

    def settled(self, options: dict[str, Any]) -> dict[str, Any]:
        """Without None, which means the default, and with a seed that can be recorded."""
        given = {name: x for name, x in options.items() if x is not None}
        refuse_other_backends(_compile_kwargs(given), given.get("nuts_sampler"))
        return given | {"random_seed": _as_integer(given.get("random_seed", self._drawn_seed))}

    def _default_steps(self, options: dict[str, Any], searches: bool) -> Sequence[BlockedStep]:
        tuning = {name: options.pop(name) for name in ("target_accept", "sweeps") if name in options}
        compile_kwargs = _compile_kwargs(options)
        effects = subject_variables(self.model)
        chosen = self._cached(
            repr((tuning, compile_kwargs)),
            lambda: steps(effects, model=self.model, compile_kwargs=compile_kwargs, **tuning),
        )
        for step in chosen:
            assert isinstance(step, MetropolisStep)
            step.searches = searches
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
            _in_all_processes(each_process, options) + stored,
            f"Sampling {self._subjects:,} subjects",
            "Use fewer `cores` or `draws`, leave `b` out of `var_names`, or use fewer random effects.",
        )

    def fit(self, draws: int, resume: xr.DataTree | None, options: dict[str, Any]) -> xr.DataTree:
        return self._sample(draws, options) if resume is None else self._extend(draws, resume, options)

    def _sample(self, draws: int, options: dict[str, Any]) -> xr.DataTree:
        """New chains."""
        options = self.settled(options)
        with HeldInterrupts() as held:
            recording = self._record(draws, [], options, held)
            idata = recording.result()
        self._warn_if_interrupted(idata, recording, held)
        return idata

    def _extend(self, draws: int, earlier: xr.DataTree, options: dict[str, Any]) -> xr.DataTree:
        """New draws after the old. Groups computed from the old draws are dropped."""
        options = self.settled(options)
        refuse_to_resume(earlier, options)
        chains = each_chain(earlier)
        goal = min(map(length, chains)) + draws
        behind = [k for k, chain in enumerate(chains) if length(chain) < goal]
        with HeldInterrupts() as held:
            recording = self._record(draws, [chains[k] for k in behind], options, held)
            for place, new in recording.chains().items():
                k = behind[place]
                chains[k] = cut(joined([chains[k], new], "draw"), draw=slice(goal))
            idata = with_draws(recording.idata, side_by_side(chains))
            idata["posterior"].attrs["random_seed"] = options["random_seed"]
        self._warn_if_interrupted(idata, recording, held)
        return idata

    def _warn_if_interrupted(
        self, idata: xr.DataTree, recording: Recording, held: HeldInterrupts
    ) -> None:
        if recording.is_whole and not held.arrived:
            return
        self.was_interrupted = True
        kept = f"{idata['posterior'].sizes['chain']} chain(s) of {length(idata)} draws were kept."
        if SURPLUS in idata:
            kept += f" Some got further, and `resume=` takes up their draws from the group {SURPLUS!r}."
        warn(f"Sampling was interrupted, and {kept}", InterruptWarning)

    def _record(
        self, draws: int, after: Sequence[xr.DataTree], options: dict[str, Any], held: HeldInterrupts
    ) -> Recording:
        """Run new chains, or go on from those in `after`."""
        own = going_on(self.model, after, options) if after else options
        attrs = provenance(options["random_seed"])
        recording = Recording(draws, self._for_pymc(draws, own, bool(after)), attrs, held)
        recording.sample(self.model)
        return recording

    def _for_pymc(self, draws: int, options: dict[str, Any], goes_on: bool) -> dict[str, Any]:
        options = dict(options)
        chains = options.setdefault("chains", CHAINS)
        options.setdefault("cores", min(chains, os.cpu_count() or 1))
        options.setdefault("var_names", self.default_names(chains, draws, options.get("tune")))
        self._refuse_too_large(_with_warm_up(chains, draws, options.get("tune")), options)
        if "step" not in options and "nuts_sampler" not in options:
            # Without its effects, a chain cannot go on from where it was, only from near there.
            searches = not goes_on or "b" not in options["var_names"]
            options["step"] = self._default_steps(options, searches)
        if "step" in options and "trace" not in options:
            options["trace"] = self._trace(options["var_names"])
        return options

    def fit_with_checkpoints(
        self,
        draws: int,
        checkpoint: Checkpoint,
        check: Callable[[xr.DataTree], None],
        options: dict[str, Any],
    ) -> xr.DataTree:
        """Bring each chain in the folder to `draws`. A folder that has enough is only read."""
        options = {"chains": CHAINS} | self.settled(options)
        if "nuts_sampler" in options or "trace" in options or isinstance(options.get("initvals"), list):
            raise ResultError("`checkpoint` takes no `nuts_sampler`, `trace` or list of `initvals`.")
        everyone = range(options["chains"])

        def saved() -> dict[int, xr.DataTree]:
            stretches = {k: found for k in everyone if (found := checkpoint.stretches(k))}
            for found in stretches.values():
                for stretch in found:
                    check(stretch)
            return {k: joined(found, "draw") for k, found in stretches.items()}

        try:
            if not checkpoint.has(options["chains"], draws):
                with checkpoint.locked():
                    self._fill(checkpoint, draws, saved(), options)
            runs = list(saved().values())
            return with_draws(runs[-1], joined([cut(run, draw=slice(draws)) for run in runs], "chain"))
        except KeyboardInterrupt:
            self.was_interrupted = True
            raise KeyboardInterrupt(
                f"Call `fit` again to go on from the draws in {checkpoint.folder}."
            ) from None

    def _fill(
        self,
        checkpoint: Checkpoint,
        draws: int,
        saved: Mapping[int, xr.DataTree],
        options: dict[str, Any],
    ) -> None:
        """First the chains that have some draws, then the rest."""
        chains, seed = options["chains"], options["random_seed"]
        names = options.get("var_names") or self.default_names(chains, draws, options.get("tune"))
        names = next((list(run["posterior"].data_vars) for run in saved.values()), names)

        def add(group: list[int], count: int, own: dict[str, Any]) -> None:
            attrs = provenance(seed)
            writer = Writer(checkpoint, group, attrs)
            with HeldInterrupts() as held:
                recording = Recording(count, self._for_pymc(count, own, group[0] in saved), attrs, held)
                recording.sample(self.model, writer)
                writer.finish()
            if held.arrived or not recording.is_whole:
                raise KeyboardInterrupt

        if begun := [k for k, run in saved.items() if length(run) < draws]:
            after = [saved[k] for k in begun]
            add(begun, draws - min(map(length, after)), going_on(self.model, after, options))
        if new := [k for k in range(chains) if k not in saved]:
            own = options | {"chains": len(new), "var_names": names}
            if saved:  # these chains must not repeat the noise of any others
                own["random_seed"] = np.random.default_rng([seed, *new, *map(length, saved.values())])
            add(new, draws, own)


def _as_integer(seed: Any) -> int:
    """A generator or a sequence cannot be an attribute, so it only chooses the seed."""
    if isinstance(seed, int | np.integer) and 0 <= seed < 2**SEED_BITS:
        return int(seed)
    return int(get_random_generator(seed).integers(2**SEED_BITS))


def _compile_kwargs(options: dict[str, Any]) -> dict[str, Any]:
    return resolve_backend_compile_kwargs(options.get("backend"), options.get("compile_kwargs"))


def _with_warm_up(chains: int, draws: int, tune: int | None) -> int:
    return chains * (draws + (tune or MetropolisStep.default_tune_steps))


def _in_all_processes(size: float, options: dict[str, Any]) -> float:
    """The parent keeps its own copy of the steps while the workers run."""
    workers = min(options["cores"], options["chains"])
    if workers == 1:
        return size
    is_forked = _initialize_multiprocessing_context(options.get("mp_ctx")).get_start_method() == "fork"
    return size + workers * (size if is_forked else size + INTERPRETER)
