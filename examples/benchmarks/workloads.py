"""The models that the benchmark times.

The nine reference workloads are defined in `../shared/workloads`, beside the checkout. Without
that folder, the hand-written PBC example stands in, on the trial and on simulated data.
"""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_jm as jm

EXAMPLES = Path(__file__).resolve().parents[1]
PLAIN_MODELS = EXAMPLES.parents[1] / "shared" / "workloads" / "plain_models.py"
BETTER_NON_CENTRED = {"prothro", "boundary", "small"}  # for nutpie; the rest are better centred


@dataclass
class Workload:
    plain: Callable[[], pm.Model]  # its random effects are named "b"
    summarise: Callable[[xr.DataTree], pd.DataFrame]


def simulated_trial(n: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tables with the PBC example's columns, from a hazard that follows a linear trajectory."""
    rng = np.random.default_rng(1)
    intercept, slope = rng.multivariate_normal([0.5, 0.2], [[1, 0.07], [0.07, 0.03]], n).T
    grid = np.linspace(0, 12, 1201)
    cumulative = np.exp(-4 + 1.2 * (intercept[:, None] + slope[:, None] * grid)).cumsum(1) * grid[1]
    years = grid[(cumulative < rng.exponential(size=(n, 1))).sum(1).clip(1, 1200)]
    who, year = np.nonzero(np.arange(12) < years[:, None])
    bili = np.exp(intercept[who] + slope[who] * year + rng.normal(0, 0.35, len(who)))
    status = np.where(years < 12, "dead", "alive")
    sex = rng.choice(["male", "female"], n)
    return (
        pd.DataFrame({"id": who, "year": year, "bili": bili}),
        pd.DataFrame({"id": range(n), "years": years, "status": status, "sex": sex}),
    )


def bundled_workloads() -> dict[str, Workload]:
    example = runpy.run_path(str(EXAMPLES / "pbc_by_hand.py"))
    summarise = partial(az.summary, var_names=example["REPORTED"], round_to="none")
    tables = {"pbc_weibull": jm.datasets.pbc(), "simulated_1000": simulated_trial(1000)}
    return {
        name: Workload(partial(example["build_model"], *pair), summarise)
        for name, pair in tables.items()
    }


def reference_workloads() -> dict[str, Workload]:
    plain = runpy.run_path(str(PLAIN_MODELS))
    return {
        name: Workload(
            partial(plain["build"], plain["load"](name), name not in BETTER_NON_CENTRED),
            plain["reported"],
        )
        for name in plain["NAMES"]
    }


def available_workloads() -> dict[str, Workload]:
    return reference_workloads() if PLAIN_MODELS.exists() else bundled_workloads()
