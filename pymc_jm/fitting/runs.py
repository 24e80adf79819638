"""Cutting and joining results, and recording what made them."""

import json
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import xarray as xr

from pymc_jm.version import __version__

GROUPS = "posterior", "sample_stats"
HISTORY = "pymc_jm_history"
SURPLUS = "surplus"  # the group of draws by which some chains are ahead of the rest


def provenance(seed: int) -> dict[str, Any]:
    """The posterior's attributes for draws that are made now."""
    return _attributes([(__version__, seed)])


def _attributes(history: Sequence[tuple[str, int]]) -> dict[str, Any]:
    version, seed = history[-1]
    return {"pymc_jm_version": version, "random_seed": seed, HISTORY: json.dumps(history)}


def _merged_attributes(runs: Sequence[xr.DataTree]) -> dict[str, Any]:
    each = [run["posterior"].attrs for run in runs]
    merged = {name: x for attrs in reversed(each) for name, x in attrs.items()}
    history = [tuple(entry) for attrs in each for entry in json.loads(attrs.get(HISTORY, "[]"))]
    return merged | _attributes(list(dict.fromkeys(history))) if history else merged


def length(run: xr.DataTree) -> int:
    return run["posterior"].sizes["draw"]


def cut(run: xr.DataTree, **positions: slice) -> xr.DataTree:
    """Only the draws and statistics, at these positions along "chain" and "draw"."""
    groups = {group: run[group].to_dataset().isel(positions) for group in GROUPS if group in run}
    return xr.DataTree.from_dict(groups)


def with_draws(run: xr.DataTree, draws: xr.DataTree) -> xr.DataTree:
    """The run's other groups, around different draws."""
    others = {name: group for name, group in run.children.items() if name not in GROUPS}
    return xr.DataTree(run.to_dataset(), dict(draws.children) | others)


def joined(runs: Sequence[xr.DataTree], dim: str) -> xr.DataTree:
    """Runs one after another along "chain" or "draw", numbered afresh. Other groups are the last's."""
    groups = {
        group: _concatenated([run[group].to_dataset() for run in runs], dim)
        for group in GROUPS
        if all(group in run for run in runs)
    }
    groups["posterior"].attrs = _merged_attributes(runs)
    return with_draws(runs[-1], xr.DataTree.from_dict(groups))


def _concatenated(parts: Sequence[xr.Dataset], dim: str) -> xr.Dataset:
    bare = [part.drop_vars(["chain", "draw"], errors="ignore") for part in parts]
    whole = xr.concat(bare, dim, data_vars="all", join="exact")
    # Another sampler's statistics are padded with NaN, which no file can store among flags or text.
    for name, variable in list(whole.items()):
        if variable.dtype == object and not all(name in part for part in parts):
            is_flag = any(part[name].dtype == bool for part in parts if name in part)
            whole[name] = variable.astype(float) if is_flag else variable.fillna("")
    return whole.assign_coords({d: np.arange(whole.sizes[d]) for d in ("chain", "draw")})


def each_chain(run: xr.DataTree) -> list[xr.DataTree]:
    """One run for each chain, with any surplus draws back at its end."""
    chains = []
    for k, label in enumerate(run["posterior"]["chain"].to_numpy()):
        chain = cut(run, chain=slice(k, k + 1))
        if SURPLUS in run and f"chain_{label}" in run[SURPLUS]:
            chain = joined([chain, _unpacked(run[f"{SURPLUS}/chain_{label}"])], "draw")
        chains.append(chain)
    return chains


def side_by_side(chains: Sequence[xr.DataTree]) -> xr.DataTree:
    """The inverse of `each_chain`: the draws that all chains have, and the rest as surplus."""
    common = min(map(length, chains))
    run = joined([cut(chain, draw=slice(common)) for chain in chains], "chain")
    for k, chain in enumerate(chains):
        if length(chain) > common:
            run[f"{SURPLUS}/chain_{k}"] = _packed(cut(chain, draw=slice(common, None)))
    return run


def _packed(chain: xr.DataTree) -> xr.DataTree:
    """Without the usual dimensions, so that selecting a result's chains or draws passes it by."""
    groups = {
        name: group.to_dataset().isel(chain=0, drop=True).rename(draw="surplus_draw")
        for name, group in chain.children.items()
    }
    return xr.DataTree.from_dict(groups)


def _unpacked(surplus: Any) -> xr.DataTree:
    groups = {
        name: group.to_dataset().rename(surplus_draw="draw").expand_dims("chain")
        for name, group in surplus.children.items()
    }
    return xr.DataTree.from_dict(groups)


def largest_block(chains: Mapping[int, xr.DataTree]) -> xr.DataTree:
    """The chains and the common length that keep the most draws."""
    lengths = [length(chain) for chain in chains.values()]
    best = max(sorted(lengths), key=lambda n: n * sum(other >= n for other in lengths))
    return joined([cut(c, draw=slice(best)) for c in chains.values() if length(c) >= best], "chain")
