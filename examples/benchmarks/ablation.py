"""The sampler with each of its mechanisms switched off in turn, in ESS per evaluation."""

import argparse
import math
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import cache
from pathlib import Path
from unittest import mock

import numpy as np
import pymc as pm
from batches import run_missing
from speed import QUIETLY, default_steps, stored
from workloads import available_workloads

from pymc_jm.density import carry
from pymc_jm.density.target import Target
from pymc_jm.proposals import Hamiltonian, hamiltonian
from pymc_jm.sampling import warm_up

DRAWS = 1000


def shares(langevin: float, student: float) -> mock._patch:
    return mock.patch.multiple(
        warm_up, NORMAL_SHARES=(langevin, student), ROBUST_SHARES=(langevin, student)
    )


SWITCHES: dict[str, Callable[[], AbstractContextManager]] = {
    "nothing": nullcontext,
    "the carry from draws": lambda: mock.patch.object(warm_up, "MAX_MISFIT", math.inf),
    "centring": lambda: mock.patch.object(carry, "CENTRING_STEPS", 0),
    "Langevin steps": lambda: shares(0.0, 0.8),
    "t draws": lambda: shares(0.8, 0.0),
    "redraws": lambda: shares(0.6, 0.4),
    "joint paths": lambda: mock.patch.object(warm_up, "LONG_LAG", math.inf),
    "sweeps": lambda: mock.patch.object(warm_up, "MAX_GROWTH", 1),
    "the boundary at zero": lambda: mock.patch.object(Hamiltonian, "_learn_boundaries"),
    "the retry": lambda: mock.patch.object(hamiltonian, "MAX_ERROR", math.inf),
}
WORKLOADS = available_workloads()
CASES = [(workload, switch) for workload in WORKLOADS for switch in SWITCHES]


@cache
def compiled(name: str) -> tuple[pm.Model, list]:
    model = WORKLOADS[name].plain()
    return model, default_steps(model)


def attempt(number: int) -> dict:
    seed, case = divmod(number, len(CASES))
    name, switch = CASES[case]
    model, step = compiled(name)
    evaluate, count = Target.evaluate, 0

    def counted(*arguments: object) -> object:
        nonlocal count
        count += 1
        return evaluate(*arguments)

    options = QUIETLY | {"draws": DRAWS, "random_seed": seed, "var_names": stored(model)}
    limit = mock.patch.object(warm_up, "MAX_EVALUATIONS", 64)  # so that a failing run ends soon
    with SWITCHES[switch](), limit, mock.patch.object(Target, "evaluate", counted):
        summary = WORKLOADS[name].summarise(pm.sample(step=step, model=model, **options))
    ess = summary[["ess_bulk", "ess_tail"]].min(axis=None)
    return {"workload": name, "off": switch, "rate": 1000 * ess / count, "r_hat": summary["r_hat"].max()}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0])
    arguments = parser.parse_args()
    numbers = [seed * len(CASES) + case for seed in arguments.seeds for case in range(len(CASES))]
    rows = run_missing(arguments.folder, numbers, attempt)
    logs = np.log(rows.set_index(["off", "workload"])["rate"]).groupby(level=[0, 1]).mean().unstack()
    changes = logs - logs.loc["nothing"]
    print(np.exp(changes.assign(mean=changes.mean(axis=1))).round(2).to_string())
