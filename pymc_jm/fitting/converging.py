"""A whole fit: sampling, and sampling on while the hazard integral or the chains call for it."""

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import pymc as pm
import xarray as xr
from pymc.sampling.mcmc import _quiet_logging

from pymc_jm.errors import ConvergenceWarning, InterruptWarning, MemoryLimitError, ResultError, warn
from pymc_jm.fitting.checkpoints import Checkpoint
from pymc_jm.fitting.fit_options import FitOptions
from pymc_jm.fitting.fitter import Fitter
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.extension import subject_variables
from pymc_jm.model.stored import description
from pymc_jm.prediction.predictor import refine_for
from pymc_jm.reports import convergence
from pymc_jm.reports.convergence import as_rows, chain_findings, diagnostics, small_variables

DRAWS, MAX_DRAWS = 1000, 8000
CURABLE = "chains disagree", "few effective draws"


def fit(
    built: BuiltModel,
    draws: int | None,
    options: FitOptions,
    resume: xr.DataTree | None,
    folder: Checkpoint | None,
    checks_convergence: bool,
) -> xr.DataTree:
    if resume is not None and folder is not None:
        raise ResultError("Give `resume` or `checkpoint`. To extend a checkpoint, raise `draws`.")
    may_go_on = draws is None and resume is None and folder is None
    draws = DRAWS if draws is None else draws
    if (earlier := folder.example() if folder else resume) is not None:
        twin = built.for_result(earlier)
        if twin is not built and options.step:
            raise ResultError("The earlier draws are from other defaults than your `step` was built on.")
        if not (folder and folder.has(options.chain_count, draws)):
            description.refuse_to_continue(description.stored_description(earlier))
        built = twin

    fitter, stamp = Fitter(built), built.description
    with description.stamped(built.pymc, stamp), _quiet_logging(bool(options.quiet)):
        if resume is None:
            built.rule.use(1)
            idata = _accurate(built, fitter, partial(_sample, built, fitter, draws, folder, options))
        else:
            refine_for(built, resume)
            idata = fitter.extend(draws, resume, options)
        if checks_convergence:
            idata = _checked(fitter, idata, options, may_go_on)
    idata["posterior"].attrs[description.KEY] = stamp
    return idata


def _sample(
    built: BuiltModel, fitter: Fitter, draws: int, folder: Checkpoint | None, options: FitOptions
) -> xr.DataTree:
    if folder is None:
        return fitter.sample(draws, options)
    if (refinement := built.spec.refinement) > 1:  # these draws must not join the coarser ones
        folder = folder.within(f"refined-{refinement}")
    check = partial(description.check_result, built.description)
    return fitter.fit_with_checkpoints(draws, folder, check, options)


def _accurate(built: BuiltModel, fitter: Fitter, sample: Callable[[], xr.DataTree]) -> xr.DataTree:
    """A sample, drawn again for as long as its hazard integral turns out too coarse."""
    idata = sample()
    try:
        while not fitter.was_interrupted and refine_for(built, idata):
            idata = sample()
    except KeyboardInterrupt:
        fitter.was_interrupted = True
        message = (
            "The fit was interrupted. Its draws were kept, but their hazard integral may be coarse."
        )
        warn(message, InterruptWarning)
    return idata


def _checked(fitter: Fitter, idata: xr.DataTree, options: FitOptions, may_go_on: bool) -> xr.DataTree:
    """The result, carried on if need be. It warns if the chains still cannot be trusted."""
    findings = []
    may_go_on &= not options.has_own_sampler and options.trace is None
    try:
        while True:
            table = diagnostics(rows := _population(fitter.model, idata))
            findings = list(chain_findings(rows, table))
            if not (may_go_on and any(f.fault in CURABLE for f in findings)) or fitter.was_interrupted:
                break
            longer = _carried_on(fitter, idata, options, table[["ess_bulk", "ess_tail"]].min(axis=None))
            if longer is None:
                break
            idata, findings = longer, []
    except KeyboardInterrupt:
        fitter.was_interrupted = True
        message = "The fit was interrupted, and the draws so far were kept. Check them with `jm.report`."
        warn(message, InterruptWarning)
    except (MemoryLimitError, ResultError) as refusal:  # both come before any sampling
        warn(f"Sampling cannot go on, and the draws so far were kept. {refusal}")
    if findings:
        warn(f"The fit has not converged. {' '.join(map(str, findings))}", ConvergenceWarning)
    return idata


def _carried_on(
    fitter: Fitter, idata: xr.DataTree, options: FitOptions, ess: float
) -> xr.DataTree | None:
    """A longer run, or None if no run within the limits would do."""
    posterior = idata["posterior"].to_dataset()
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    if not (draws < MAX_DRAWS and ess * MAX_DRAWS / draws > convergence.MIN_ESS):
        return None
    logging.getLogger("pymc").info(f"Not converged after {draws} draws, so going on.")
    if "b" not in (options.var_names or fitter.default_names(chains, 2 * draws)):
        idata = idata.copy()
        idata["posterior"] = posterior.drop_vars("b", errors="ignore")
    return fitter.extend(draws, idata, replace(options, initvals=None, var_names=None, tune=None))


def _population(model: pm.Model, idata: xr.DataTree) -> xr.DataArray:
    """The free parameters, and whatever else is small."""
    posterior, effects = idata["posterior"].to_dataset(), subject_variables(model)
    names = {rv.name for rv in model.free_RVs if rv not in effects} | set(small_variables(posterior))
    return as_rows(posterior[[name for name in posterior if name in names] or list(posterior)])
