"""CPU seconds of every task at several sizes. `docs/performance.md` gives the method."""

import argparse
import time
import warnings
from collections.abc import Callable, Iterator

import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import pymc_jm as jm

QUIETLY = {"progressbar": False}
SIZES = {"300": (300, 8), "5,000": (5000, 8), "50,000": (50_000, 8), "300, 100 visits": (300, 100)}


def build(visits: pd.DataFrame, subjects: pd.DataFrame) -> jm.JointModel:
    """Another marker, trajectory and hazard than those of the sampling benchmark."""
    marker = "albumin ~ ns(year, df=3) + age + (year | id)"
    event = "Surv(years, status == 'dead') ~ age + drug + value(albumin)"
    return jm.JointModel(
        {"albumin": marker}, {"death": event}, visits=visits, subjects=subjects, time="year"
    )


def timed(visits: pd.DataFrame, subjects: pd.DataFrame) -> Iterator[tuple[str, float]]:
    def task(function: Callable, *args: object, **options: object) -> float:
        start = time.process_time()
        results.append(function(*args, **options))
        return time.process_time() - start

    results: list = []
    yield "JointModel", task(build, visits, subjects)
    model = results[-1]
    sampling = {"chains": 2, "cores": 1, "quiet": True, "compute_convergence_checks": False}
    yield "fit", task(model.fit, 100, random_seed=1, **sampling)
    idata, window = results[-1], {"landmark": 2, "draws": 100} | QUIETLY
    yield "fit_ml", task(model.fit_ml)
    yield "compute_log_likelihood", task(model.compute_log_likelihood, idata, **QUIETLY)
    yield "predict_event", task(model.predict_event, idata, times=[4, 6], **window)
    yield "score", task(model.score, idata, horizon=6, **window)
    yield "simulate", task(model.simulate, idata, random_seed=1)
    yield "report", task(jm.report, idata)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    sizes = parser.parse_args().sizes
    warnings.simplefilter("error", jm.ConvergenceWarning)  # only clean fits count
    source, table = build(*jm.datasets.pbc()), {}
    with threadpool_limits(1):
        truth = source.fit_ml()
        list(timed(*jm.datasets.pbc()))  # fills the caches
        for size in sizes:
            count, visits = SIZES[size]
            schedule = np.linspace(0, 10, visits)
            table[size] = dict(
                timed(*source.simulate(truth, n_subjects=count, visit_times=schedule, random_seed=1))
            )
            print(size, {task: round(seconds, 2) for task, seconds in table[size].items()}, flush=True)
    print(pd.DataFrame(table).round(2).to_string())
