"""Starting chains where earlier ones ended."""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_jm.errors import ResultError
from pymc_jm.fitting.runs import length

RETUNE = 150


def refuse_to_resume(idata: xr.DataTree, options: dict[str, Any]) -> None:
    chains = idata["posterior"].sizes["chain"]
    if options.get("chains", chains) != chains or {"initvals", "var_names"} & options.keys():
        raise ResultError("`resume` takes `chains`, `initvals` and `var_names` from the earlier run.")
    if options.get("nuts_sampler") == "nutpie":
        raise ResultError(
            "nutpie cannot start each chain where it ended, so it cannot `resume`. Leave out "
            "`nuts_sampler`: the default sampler can go on from nutpie's draws."
        )


def going_on(model: pm.Model, chains: Sequence[xr.DataTree], options: dict[str, Any]) -> dict[str, Any]:
    """The options that start a chain at the end of each of these."""
    ends = [chain["posterior"].to_dataset().isel(chain=0, draw=-1) for chain in chains]
    _refuse_unfit(model, ends[0])
    free = [rv.name for rv in model.free_RVs if rv.name in ends[0]]
    starts = [{name: end[name].to_numpy() for name in free} for end in ends]
    # The earlier run may have had this same seed, and must not be repeated.
    place = zlib.crc32(b"".join(x.tobytes() for start in starts for x in start.values()))
    rng = np.random.default_rng([options["random_seed"], *map(length, chains), place])
    return (
        {"tune": RETUNE}
        | options
        | {"chains": len(chains), "var_names": list(ends[0]), "initvals": starts, "random_seed": rng}
    )


def _refuse_unfit(model: pm.Model, end: xr.Dataset) -> None:
    if missing := [rv.name for rv in model.free_RVs if rv.name not in end and rv.name != "b"]:
        raise ResultError(f"The result lacks {missing}, so its chains cannot be continued.")
    if "subject" in end.dims and end["subject"].to_numpy().tolist() != list(model.coords["subject"]):
        raise ResultError("The result's subjects have other ids than this model's.")
