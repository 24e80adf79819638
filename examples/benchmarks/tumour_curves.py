"""Tumour curves from `JointModel`'s defaults, timed against nutpie by the method of `speed.py`.

On the OAK tables, nutpie samples the hand-written `tumour` of `../shared/workloads`. On a simulated
trial of 700 patients with the generalised Stein-Fojo curve, it samples the same `model.pymc`.
"""

import argparse
from dataclasses import replace
from pathlib import Path
from statistics import median

import numpy as np
import pandas as pd
from batches import run_missing
from catalogue import generalised_stein_fojo
from simulator import event_times, visit_table
from speed import measure
from workloads import PLAIN_MODELS, Workload, hard_workloads, on_its_own_graph

import pymc_jm as jm

OAK = PLAIN_MODELS.parents[1] / "data"
TARGET = 3
# The mean in each arm, and the SD.
TRIAL = {
    "first": ([4.1, 4.1], 0.5),
    "share": ([-0.3, 0.4], 0.7),
    "shrink": ([1.4, 1.6], 0.5),
    "grow": ([-0.3, -0.7], 0.5),
}
SIGMA, SHAPE, ALPHA = 0.1, 1.3, 1.0


def oak() -> jm.JointModel:
    """jmpost's model of these tables."""
    visits, subjects = (pd.read_csv(OAK / f"oak_{table}.csv") for table in ("visits", "subjects"))
    by_arm = "0 + arm + (1 || gr(id, by=arm))"
    sld = jm.Marker(
        "sld ~ stein_fojo(year)", "proportional", parameters={"shrink": by_arm, "grow": by_arm}
    )
    terms = "ecog + age + race + sex + parameter(sld, grow)"
    death = jm.Event(f"Surv(os_time, os_event) ~ {terms}", baseline="weibull")
    return jm.JointModel({"sld": sld}, {"death": death}, visits=visits, subjects=subjects, time="year")


def trial(n: int = 700, seed: int = 1) -> jm.JointModel:
    """Two arms, a scan before treatment and every 8 weeks for two years, and up to 3 of follow-up."""
    rng = np.random.default_rng(seed)
    arm = np.arange(n) % 2
    own = {name: rng.normal(np.take(means, arm), sd)[:, None] for name, (means, sd) in TRIAL.items()}

    def log_hazard(t: np.ndarray) -> np.ndarray:
        size = generalised_stein_fojo(t, **own)
        return np.log(0.4 * SHAPE * t ** (SHAPE - 1)) + ALPHA * np.log(size / 60)

    censoring = rng.uniform(1.5, 3, n)
    death = event_times(rng, log_hazard, np.zeros(n), censoring)
    end = np.minimum(death, censoring)
    times = np.arange(14) * 8 / 52 - rng.uniform(0, 0.04, (n, 14))
    sld = rng.lognormal(np.log(generalised_stein_fojo(times, **own)), SIGMA)
    subjects = {"id": np.arange(n), "arm": np.take(["a", "b"], arm), "end": end, "dead": death <= end}
    by_arm = dict.fromkeys(["share", "shrink", "grow"], "0 + arm + (1 || id)")
    return jm.JointModel(
        {"sld": jm.Marker("sld ~ generalised_stein_fojo(t)", "lognormal", parameters=by_arm)},
        {"death": jm.Event("Surv(end, dead) ~ log(value(sld))", baseline="weibull")},
        visits=visit_table(times, end, sld=sld),
        subjects=pd.DataFrame(subjects),
        time="t",
    )


def workload(name: str) -> Workload:
    return replace(hard_workloads()["tumour"], built=oak) if name == "oak" else on_its_own_graph(trial)


def compared(folder: Path, name: str, seeds: dict[str, int]) -> dict:
    samplers = list(seeds)

    def timed(k: int) -> dict:
        runs = list(measure(workload(name), samplers[k], seeds[samplers[k]]))
        return {"rate": median(r["rate"] for r in runs), "r_hat": max(r["r_hat"] for r in runs)}

    ours, nutpie = (row for _, row in run_missing(folder / name, range(2), timed).iterrows())
    rates = {"nutpie ESS/s": nutpie["rate"], "ratio": ours["rate"] / nutpie["rate"]}
    return rates | {"r_hat": ours["r_hat"], "nutpie r_hat": nutpie["r_hat"]}


if __name__ == "__main__":
    names = ["oak", "trial"] if OAK.exists() else ["trial"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--names", nargs="+", choices=names, default=names)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--nutpie-seeds", type=int, default=3)
    given = parser.parse_args()
    seeds = {"fit": given.seeds, "nutpie": given.nutpie_seeds}
    rows = pd.DataFrame({name: compared(given.folder, name, seeds) for name in given.names}).T
    print(rows.round(3).assign(met=rows["ratio"] >= TARGET).to_string())
