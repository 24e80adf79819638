"""Starting chains where earlier ones ended."""

import zlib
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pymc as pm
import xarray as xr

from pymc_jm.errors import ResultError
from pymc_jm.fitting.fit_options import FitOptions
from pymc_jm.fitting.runs import length

RETUNE = 150


def refuse_to_resume(idata: xr.DataTree, options: FitOptions) -> None:
    chains = idata["posterior"].sizes["chain"]
    if options.chains not in (None, chains) or options.initvals is not None or options.var_names:
        raise ResultError("`resume` takes `chains`, `initvals` and `var_names` from the earlier run.")
    if options.nuts_sampler == "nutpie":
        raise ResultError(
            "nutpie cannot start each chain where it ended, so it cannot `resume`. Leave out "
            "`nuts_sampler`: the default sampler can go on from nutpie's draws."
        )


def going_on(model: pm.Model, chains: Sequence[xr.DataTree], options: FitOptions) -> FitOptions:
    """The options that start a chain at the end of each of these."""
    ends = [chain["posterior"].to_dataset().isel(chain=0, draw=-1) for chain in chains]
    _refuse_unfit(model, ends[0])
    free = [rv.name for rv in model.free_RVs if rv.name in ends[0]]
    starts = [{name: end[name].to_numpy() for name in free} for end in ends]
    # The earlier run may have had this same seed, and must not be repeated.
    place = zlib.crc32(b"".join(x.tobytes() for start in starts for x in start.values()))
    rng = np.random.default_rng([options.random_seed, *map(length, chains), place])
    tune = RETUNE if options.tune is None else options.tune
    names = list(map(str, ends[0]))
    return replace(options, chains=len(chains), tune=tune, var_names=names, initvals=starts, rng=rng)


def _refuse_unfit(model: pm.Model, end: xr.Dataset) -> None:
    if missing := [rv.name for rv in model.free_RVs if rv.name not in end and rv.name != "b"]:
        raise ResultError(f"The result lacks {missing}, so its chains cannot be continued.")
    if "subject" in end.dims and end["subject"].to_numpy().tolist() != list(model.coords["subject"]):
        raise ResultError("The result's subjects have other ids than this model's.")
