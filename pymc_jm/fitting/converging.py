"""Checking a fit's chains, and sampling on while that can bring them to convergence."""

import logging
from collections.abc import Callable
from typing import Any

import pymc as pm
import xarray as xr

from pymc_jm.errors import ConvergenceWarning, InterruptWarning, MemoryLimitError, ResultError, warn
from pymc_jm.fitting.fitter import Fitter
from pymc_jm.model.extension import subject_variables
from pymc_jm.reports.convergence import MIN_ESS, as_rows, chain_findings, diagnostics, small_variables

DRAWS, MAX_DRAWS = 1000, 8000
CURABLE = "chains disagree", "few effective draws"


def accurate(
    fitter: Fitter, sample: Callable[[], xr.DataTree], refine: Callable[[xr.DataTree], bool]
) -> xr.DataTree:
    """A sample, drawn again for as long as `refine` finds that its hazard integral was too coarse."""
    idata = sample()
    try:
        while not fitter.was_interrupted and refine(idata):
            idata = sample()
    except KeyboardInterrupt:
        fitter.was_interrupted = True
        message = (
            "The fit was interrupted. Its draws were kept, but their hazard integral may be coarse."
        )
        warn(message, InterruptWarning)
    return idata


def checked(fitter: Fitter, idata: xr.DataTree, options: dict[str, Any], may_go_on: bool) -> xr.DataTree:
    """The result, carried on if need be. It warns if the chains still cannot be trusted."""
    findings = []
    try:
        options = fitter.settled(options)
        may_go_on &= not options.keys() & {"step", "nuts_sampler", "trace"}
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
    fitter: Fitter, idata: xr.DataTree, options: dict[str, Any], ess: float
) -> xr.DataTree | None:
    """A longer run, or None if no run within the limits would do."""
    posterior = idata["posterior"].to_dataset()
    chains, draws = posterior.sizes["chain"], posterior.sizes["draw"]
    later = {name: x for name, x in options.items() if name not in ("initvals", "var_names", "tune")}
    if not (draws < MAX_DRAWS and ess * MAX_DRAWS / draws > MIN_ESS):
        return None
    if not options.get("quiet"):
        logging.getLogger("pymc").info(f"Not converged after {draws} draws, so going on.")
    if "b" not in (options.get("var_names") or fitter.default_names(chains, 2 * draws)):
        idata = idata.copy()
        idata["posterior"] = posterior.drop_vars("b", errors="ignore")
    return fitter.fit(draws, idata, later)


def _population(model: pm.Model, idata: xr.DataTree) -> xr.DataArray:
    """The free parameters, and whatever else is small."""
    posterior, effects = idata["posterior"].to_dataset(), subject_variables(model)
    names = {rv.name for rv in model.free_RVs if rv not in effects} | set(small_variables(posterior))
    return as_rows(posterior[[name for name in posterior if name in names] or list(posterior)])
