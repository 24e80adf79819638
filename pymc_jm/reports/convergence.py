"""What can be wrong with a set of chains, how to tell, and what to do."""

import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import arviz_stats
import numpy as np
import pandas as pd
import xarray as xr

from pymc_jm.labels import element_labels

MAX_RHAT, MIN_ESS = 1.01, 400  # Vehtari and others (2021)
MAX_STUCK = 60  # draws; at an acceptance of 0.23, a run this long has a chance of 2e-7
MAX_NONFINITE = 0.05  # of draws
MAX_ELEMENTS = 100


class Finding(NamedTuple):
    fault: str
    detail: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.detail} {self.remedy}"


def small_variables(posterior: xr.Dataset) -> list[str]:
    """Those that are checked by default, as the rest would take long."""
    limit = MAX_ELEMENTS * posterior.sizes["chain"] * posterior.sizes["draw"]
    return [str(name) for name, v in posterior.items() if v.size <= limit and "subject" not in v.dims]


def as_rows(posterior: xr.Dataset) -> xr.DataArray:
    """(chain, draw, parameter), without constant parts of moving variables, such as a unit diagonal."""
    rows = {}
    for name, variable in posterior.items():
        values: Any = variable.transpose("chain", "draw", ...)
        labels = element_labels(str(name), [values[dim].to_numpy() for dim in values.dims[2:]])
        flat = values.to_numpy().reshape(*values.shape[:2], len(labels)).astype(float)
        if values.ndim == 4 and np.allclose(values, np.eye(*values.shape[2:]), rtol=0, atol=1e-12):
            continue  # the correlations of independent effects
        moves = ~(np.ptp(flat, axis=(0, 1)) <= 1e-12 * np.abs(flat).max(axis=(0, 1)))
        for k in np.flatnonzero(moves | ~moves.any()):
            rows[labels[k]] = flat[..., k]
    coords = {"chain": posterior["chain"], "draw": posterior["draw"], "parameter": list(rows)}
    return xr.DataArray(np.stack(list(rows.values()), axis=-1), coords, list(coords), name="value")


def diagnostics(draws: xr.DataArray) -> pd.DataFrame:
    with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
        table = arviz_stats.summary(draws.to_dataset(), round_to="none")
    table.index = draws["parameter"].to_numpy()
    return table[["mean", "sd", "mcse_mean", "ess_bulk", "ess_tail", "r_hat"]]


def _some(labels: pd.Index) -> str:
    return ", ".join(labels[:3]) + (f" and {len(labels) - 3} more" if len(labels) > 3 else "")


def chain_findings(draws: xr.DataArray, table: pd.DataFrame) -> Iterator[Finding]:
    chains, length, _ = draws.shape
    if chains < 2 or length < 8:
        detail = f"Convergence cannot be judged from {chains} chain(s) of {length} draws."
        yield Finding("too short", detail, "Run four longer chains.")
        return
    values = draws.to_numpy()
    is_continuous = (values % 1 != 0).any(axis=(0, 1)) | (np.ptp(values, axis=(0, 1)) == 0)
    position = np.arange(1, length)[:, None]
    has_moved = np.diff(values, axis=1) != 0
    last_move = np.maximum.accumulate(np.where(has_moved, position, 0), axis=1)
    longest = np.where(is_continuous, (position - last_move + 1).max(axis=(0, 1)), 0)
    if (never := longest == length).any():
        which = _some(table.index[never])
        detail = f"In at least one chain, {which} never moved, so its ESS means nothing."
        remedy = "Let the step tune, with a smaller scale and other `initvals`."
        yield Finding("never moved", detail, remedy)
    if (stuck := (longest > MAX_STUCK) & ~never).any():
        detail = f"{_some(table.index[stuck])} stuck for up to {longest[stuck].max()} draws in a row."
        remedy = "Use a smaller scale, a proposal with heavier tails, or a higher `target_accept`."
        yield Finding("sticking", detail, remedy)
    longer = f"Run longer; for a JointModel, `idata = model.fit({2 * length}, resume=idata)`."
    if (apart := table["r_hat"] > MAX_RHAT).any():
        worst = table["r_hat"].sort_values(ascending=False)[: apart.sum()]
        if worst.iloc[0] > 1.2:
            longer += (
                " If R-hat stays this high, they have found different answers: remove terms or random "
                "effects that the data cannot support, or give those parameters firmer priors."
            )
        detail = f"The chains disagree about {_some(worst.index)}: R-hat is up to {worst.iloc[0]:.3f}."
        yield Finding("chains disagree", detail, longer)
    ess = table[["ess_bulk", "ess_tail"]][~never].min(axis=1, skipna=False).fillna(0)
    if (ess < MIN_ESS).any():
        detail = f"{ess.idxmin()} has only {ess.min():.0f} effective draws, of the {MIN_ESS} needed."
        yield Finding("few effective draws", detail, "Run longer." if apart.any() else longer)


def _pooled(stats: xr.Dataset) -> dict[str, pd.Series]:
    """Each statistic's values over all steps. `ZarrTrace` puts a step's number before the name."""
    parts = defaultdict(list)
    for name, values in stats.items():
        parts[re.sub(r"^sampler_\d+__", "", str(name))].append(values.to_numpy().ravel())
    return {name: pd.Series(np.concatenate(arrays)).dropna() for name, arrays in parts.items()}


def step_table(sample_stats: xr.Dataset) -> pd.DataFrame:
    """Each step's mean acceptance and step size, and its share of draws with a non-finite proposal."""
    stats = _pooled(sample_stats)

    def mean(*names: str) -> float:
        """Samplers differ in their names, and in what they record at all."""
        return next((float(stats[name].mean()) for name in names if name in stats), np.nan)

    rows = {}
    for label in (name.removesuffix("_nonfinite") for name in stats if name.endswith("_nonfinite")):
        if np.isnan(mean(f"{label}_acceptance")):  # a move that warm-up left out
            continue
        nonfinite = float((stats[f"{label}_nonfinite"] > 0).mean())
        rows[label] = [mean(f"{label}_acceptance"), mean(f"{label}_step_size"), nonfinite]
    if "diverging" in stats:
        acceptance = mean("acceptance_rate", "mean_tree_accept")
        rows["NUTS"] = [acceptance, mean("step_size"), mean("diverging")]
    return pd.DataFrame.from_dict(rows, "index", columns=["acceptance", "step_size", "nonfinite"])


def step_findings(steps: pd.DataFrame, table: pd.DataFrame, size: int) -> Iterator[Finding]:
    """`size` is the number of draws. A step is named after its first variable."""
    for label, acceptance, _, nonfinite in steps.itertuples():
        own = table[(table.index == label) | table.index.str.startswith(f"{label}[")]
        if acceptance > 0.8 and (own["ess_bulk"] < min(size / 50, MIN_ESS)).any():
            detail = f"The step for {label} accepts {acceptance:.0%} of its moves, but they are tiny."
            remedy = "Raise its scale or let it adapt, or pass `carry=` to move the effects with it."
            yield Finding("tiny moves", detail, remedy)
        if label == "NUTS" and nonfinite > 0:
            detail = f"NUTS diverged in {nonfinite:.1%} of draws."
            yield Finding("divergences", detail, "Raise `target_accept`, or sample with `jm.steps`.")
        elif nonfinite > MAX_NONFINITE and acceptance < 0.5:  # or else they cost little
            detail = f"The step for {label} had non-finite proposals in {nonfinite:.0%} of draws."
            remedy = "Move bounded variables on the 'log' or 'unconstrained' scale. Look for overflow."
            yield Finding("non-finite proposals", detail, remedy)
