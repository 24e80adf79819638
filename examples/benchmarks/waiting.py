"""The wait for each new formula, in CPU time on one core. `docs/performance.md` gives the method."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable

import pandas as pd
import pymc as pm
from threadpoolctl import threadpool_limits
from workloads import built_example, simulated_trial

import pymc_jm as jm

BILIRUBIN = {"bili": "log(bili) ~ year * sex + (year | id)"}
DEATH = "Surv(years, status == 'dead') ~ "
FIT = {"cores": 1, "random_seed": 1, "progressbar": False}
# What changes: the arguments of `JointModel`. The first is the README's model.
FORMULAS = {
    "a new process": {"markers": BILIRUBIN, "events": {"death": DEATH + "sex + value(bili)"}},
    "other terms": {
        "markers": {"albumin": "albumin ~ year + age + drug + (year | id)"},
        "events": {"death": DEATH + "age + drug + value(albumin) + slope(albumin)"},
    },
    "a spline": {
        "markers": {"ast": "log(ast) ~ ns(year, df=3) + sex + (year | id)"},
        "events": {"death": DEATH + "ns(age, df=2) + value(ast)"},
    },
    "a prior": {
        "markers": BILIRUBIN,
        "events": {"death": DEATH + "sex + value(bili)"},
        "priors": {"death_alpha": pm.Normal.dist(0, 0.7)},
    },
    "two markers": {
        "markers": BILIRUBIN | {"protime": "log(protime) ~ year + (1 | id)"},
        "events": {"death": DEATH + "age + value(bili) + value(protime)"},
    },
    "two events": {
        "markers": BILIRUBIN,
        "events": {
            cause: f"Surv(years, status == '{cause}') ~ age + value(bili)"
            for cause in ("dead", "transplanted")
        },
    },
    "a new family": {
        "markers": {"platelet": jm.Marker("platelet ~ year + (year | id)", family="negative_binomial")},
        "events": {"death": DEATH + "age + value(platelet)"},
    },
}


def timed[T](task: Callable[[], T]) -> tuple[T, float]:
    start = time.process_time()
    return task(), time.process_time() - start


def one_formula(arguments: dict) -> dict[str, float]:
    """The seconds of a repeat, and then each first call as a multiple of those."""
    visits, subjects = jm.datasets.pbc()
    model, building = timed(
        lambda: jm.JointModel(**arguments, visits=visits, subjects=subjects, time="year")
    )
    idata, first = timed(lambda: model.fit(**FIT))
    _, repeat = timed(lambda: model.fit(**FIT))
    patient = {"visits": visits[visits["id"] == 2], "subjects": subjects[subjects["id"] == 2]}
    seconds = {
        "build and fit": building + first,
        "log-likelihood": timed(lambda: model.compute_log_likelihood(idata, progressbar=False))[1],
        "fit_ml": timed(model.fit_ml)[1],
        "prediction": timed(lambda: model.predict_event(idata, **patient, landmark=5, times=[6, 8]))[1],
    }
    return {"repeat, s": repeat} | {task: x / repeat for task, x in seconds.items()}


def formulas(count: int | None = None) -> None:
    rows = {name: one_formula(arguments) for name, arguments in list(FORMULAS.items())[:count]}
    print(pd.DataFrame(rows).T.round(2).to_string())


def first_formula() -> None:
    formulas(1)


def empty_caches() -> None:
    with tempfile.TemporaryDirectory() as folder:
        caches = {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
        subprocess.run([sys.executable, __file__, "first_formula"], env=os.environ | caches, check=True)


def large_cohort() -> None:
    """Each task on 20,000 subjects, as a multiple of one chain of 1,000 draws."""
    model = built_example(*simulated_trial(20_000), "spline")
    idata, chain = timed(lambda: model.fit(1000, chains=1, compute_convergence_checks=False, **FIT))
    tasks = {
        "fit_ml": model.fit_ml,
        "log-likelihood": lambda: model.compute_log_likelihood(idata, progressbar=False),
        "risks": lambda: model.predict_event(
            idata, landmark=2, times=[4, 6], draws=100, progressbar=False
        ),
    }
    print(
        f"one chain: {chain:.1f} s",
        {name: round(timed(task)[1] / chain, 2) for name, task in tasks.items()},
    )


if __name__ == "__main__":
    parts = {part.__name__: part for part in (formulas, first_formula, empty_caches, large_cohort)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    with threadpool_limits(1):
        parts[parser.parse_args().part]()
