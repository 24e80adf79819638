"""`pm.sample` with the defaults, resuming and checkpoints that `JointModel.fit` adds."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

import numpy as np
import xarray as xr
from pymc.backends import NDArray
from pymc.sampling.parallel import _initialize_multiprocessing_context
from pymc.step_methods import BlockedStep

from pymc_jm.errors import InterruptWarning, ResultError, warn
from pymc_jm.fitting.checkpoints import Checkpoint, Writer
from pymc_jm.fitting.dividing import divide
from pymc_jm.fitting.fit_options import FitOptions
from pymc_jm.fitting.recording import Recording, ReusableTrace
from pymc_jm.fitting.remote import RemoteChains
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
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.extension import subject_variables
from pymc_jm.ops.backends import refuse_single_precision
from pymc_jm.sampling.methods import MetropolisStep, steps

MAX_STORED_EFFECTS = 40_000_000  # values; PyMC holds them twice, in 640 MB
INTERPRETER = 250e6  # bytes that a worker needs for its imports, unless it is forked


class Fitter:
    def __init__(self, built: BuiltModel) -> None:
        refuse_single_precision()
        model = built.pymc
        self.model, self._cached, self._built = model, built.compiled, built
        self._subjects, self._effects = (len(model.coords.get(d, ())) for d in ("subject", "effect"))
        self.was_interrupted = False

    def _default_steps(self, options: FitOptions, searches: bool, threads: int) -> Sequence[BlockedStep]:
        tuning: dict = {"target_accept": options.target_accept, "sweeps": options.sweeps}
        tuning = {name: x for name, x in tuning.items() if x is not None}
        compile_kwargs = options.compile_kwargs
        effects = subject_variables(self.model)
        chosen = self._cached(
            repr((tuning, compile_kwargs)),
            lambda: steps(effects, model=self.model, compile_kwargs=compile_kwargs, **tuning),
        )
        for step in chosen:
            assert isinstance(step, MetropolisStep)
            step.searches = searches
            divide(self._built, step.target, threads)
        return chosen

    def _trace(self, names: Sequence[str]) -> NDArray:
        """One compiled trace for all chains and fits, where PyMC would compile one for each."""
        if unknown := set(names) - {variable.name for variable in self.model.unobserved_RVs}:
            raise ResultError(f"`var_names` has {sorted(unknown)}, which the model does not.")
        return self._cached(tuple(names), lambda: ReusableTrace(self.model, names))

    def default_names(self, chains: int, draws: int, tune: int | None = None) -> list[str]:
        total_draws = _with_warm_up(chains, draws, tune)
        keeps_b = self._subjects * self._effects * total_draws <= MAX_STORED_EFFECTS
        return [v.name for v in self.model.unobserved_RVs if v.name != "b" or keeps_b]

    def _refuse_too_large(self, draws: int, options: FitOptions) -> None:
        total_draws = _with_warm_up(options.chain_count, draws, options.tune)
        sizes = {
            rv.name: np.prod(rv.type.shape) for rv in self.model.free_RVs if None not in rv.type.shape
        }
        parameters, values = sum(sizes.values()), self._subjects * self._effects
        # In bytes for each value of b: the carry's slopes thrice in a refit, and its other arrays.
        each_process = values * (24 * parameters + 150 * self._effects + 400)
        stored = 16 * total_draws * (parameters + (values if "b" in (options.var_names or ()) else 0))
        refuse_beyond_memory(
            _in_all_processes(each_process, options) + stored,
            f"Sampling {self._subjects:,} subjects",
            "Use fewer `cores` or `draws`, leave `b` out of `var_names`, or use fewer random effects.",
        )

    def sample(self, draws: int, options: FitOptions) -> xr.DataTree:
        """New chains."""
        with HeldInterrupts() as held:
            recording = self._record(draws, options, held)
            idata = recording.result()
        self._warn_if_interrupted(idata, recording, held)
        return idata

    def extend(self, draws: int, earlier: xr.DataTree, options: FitOptions) -> xr.DataTree:
        """New draws after the old. Groups computed from the old draws are dropped."""
        refuse_to_resume(earlier, options)
        chains = each_chain(earlier)
        goal = min(map(length, chains)) + draws
        behind = [k for k, chain in enumerate(chains) if length(chain) < goal]
        with HeldInterrupts() as held:
            later = going_on(self.model, [chains[k] for k in behind], options)
            recording = self._record(draws, later, held, goes_on=True)
            for place, new in recording.chains().items():
                k = behind[place]
                chains[k] = cut(joined([chains[k], new], "draw"), draw=slice(goal))
            idata = with_draws(recording.idata, side_by_side(chains))
            idata["posterior"].attrs["random_seed"] = options.random_seed
        self._warn_if_interrupted(idata, recording, held)
        return idata

    def _warn_if_interrupted(
        self, idata: xr.DataTree, recording: Recording | RemoteChains, held: HeldInterrupts
    ) -> None:
        if recording.is_whole and not held.arrived:
            return
        self.was_interrupted = True
        kept = f"{idata['posterior'].sizes['chain']} chain(s) of {length(idata)} draws were kept."
        if SURPLUS in idata:
            kept += f" Some got further, and `resume=` takes up their draws from the group {SURPLUS!r}."
        warn(f"Sampling was interrupted, and {kept}", InterruptWarning)

    def _record(
        self,
        draws: int,
        options: FitOptions,
        held: HeldInterrupts,
        *callbacks: Writer,
        goes_on: bool = False,
    ) -> Recording | RemoteChains:
        options = self._with_defaults(draws, options, goes_on)
        if options.executor:
            return RemoteChains(options.executor, self.model, draws, options)
        recording = Recording(draws, options, held)
        recording.sample(self.model, *callbacks)
        return recording

    def _with_defaults(self, draws: int, options: FitOptions, goes_on: bool) -> FitOptions:
        chains = options.chain_count
        if options.executor:  # each chain has a worker, with `cores` of its own
            processes, threads = 1, options.cores or 1
        else:
            cores = options.cores or os.cpu_count() or 1
            processes, threads = min(cores, chains), max(1, cores // chains)
        names = options.var_names or self.default_names(chains, draws, options.tune)
        options = replace(options, chains=chains, cores=processes, var_names=names)
        self._refuse_too_large(draws, options)
        if not options.has_own_sampler:
            # Without its effects, a chain cannot go on from where it was, only from near there.
            step = self._default_steps(
                options, searches=not goes_on or "b" not in names, threads=threads
            )
            options = replace(options, step=step, target_accept=None, sweeps=None)
        if options.step is not None and options.trace is None:
            options = replace(options, trace=self._trace(names))
        return options

    def fit_with_checkpoints(
        self,
        draws: int,
        checkpoint: Checkpoint,
        check: Callable[[xr.DataTree], None],
        options: FitOptions,
    ) -> xr.DataTree:
        """Bring each chain in the folder to `draws`. A folder that has enough is only read."""
        if options.nuts_sampler or options.trace is not None or isinstance(options.initvals, list):
            raise ResultError("`checkpoint` takes no `nuts_sampler`, `trace` or list of `initvals`.")
        if options.executor:
            raise ResultError(
                "An `executor`'s workers may not see the `checkpoint` folder. Use `resume`."
            )
        everyone = range(options.chain_count)

        def saved() -> dict[int, xr.DataTree]:
            stretches = {k: found for k in everyone if (found := checkpoint.stretches(k))}
            for found in stretches.values():
                for stretch in found:
                    check(stretch)
            return {k: joined(found, "draw") for k, found in stretches.items()}

        try:
            if not checkpoint.has(options.chain_count, draws):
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
        self, checkpoint: Checkpoint, draws: int, saved: Mapping[int, xr.DataTree], options: FitOptions
    ) -> None:
        """First the chains that have some draws, then the rest."""
        chains, seed = options.chain_count, options.random_seed
        names = options.var_names or self.default_names(chains, draws, options.tune)
        names = next((list(map(str, run["posterior"].data_vars)) for run in saved.values()), names)

        def add(group: list[int], count: int, own: FitOptions) -> None:
            writer = Writer(checkpoint, group, provenance(seed))
            with HeldInterrupts() as held:
                recording = self._record(count, own, held, writer, goes_on=group[0] in saved)
                writer.finish()
            if held.arrived or not recording.is_whole:
                raise KeyboardInterrupt

        if begun := [k for k, run in saved.items() if length(run) < draws]:
            after = [saved[k] for k in begun]
            add(begun, draws - min(map(length, after)), going_on(self.model, after, options))
        if new := [k for k in range(chains) if k not in saved]:
            # These chains must not repeat the noise of any others.
            rng = np.random.default_rng([seed, *new, *map(length, saved.values())]) if saved else None
            add(new, draws, replace(options, chains=len(new), var_names=names, rng=rng))


def _with_warm_up(chains: int, draws: int, tune: int | None) -> int:
    return chains * (draws + (tune or MetropolisStep.default_tune_steps))


def _in_all_processes(size: float, options: FitOptions) -> float:
    """The parent keeps its own copy of the steps while the workers run."""
    workers = min(options.cores or 1, options.chain_count)
    if workers == 1:
        return size
    context = _initialize_multiprocessing_context(options.others.get("mp_ctx"))
    is_forked = context.get_start_method() == "fork"
    return size + workers * (size if is_forked else size + INTERPRETER)
