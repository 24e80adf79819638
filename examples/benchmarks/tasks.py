"""CPU seconds of every task at several sizes. `docs/performance.md` gives the method."""

import argparse
import resource
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
from batches import run_missing
from waiting import timed

import pymc_jm as jm

SAMPLING = {"chains": 2, "cores": 1, "quiet": True, "compute_convergence_checks": False}
DRAWS = {"draws": 100, "progressbar": False}
TIMES = [4, 6]
# name: (subjects, visits each, levels of a factor)
SIZES = {
    "300": (300, 8, 1),
    "5,000": (5000, 8, 1),
    "50,000": (50_000, 8, 1),
    "300, 3,000 visits": (300, 3000, 1),
    "5,000, 100 levels": (5000, 8, 100),
}


def build(visits: pd.DataFrame, subjects: pd.DataFrame) -> jm.JointModel:
    """Another marker, trajectory and hazard than those of the sampling benchmark."""
    site = "site + " if "site" in subjects else ""
    marker = f"albumin ~ ns(year, df=3) + age + {site}(year | id)"
    event = "Surv(years, status == 'dead') ~ age + drug + value(albumin)"
    return jm.JointModel(
        {"albumin": marker}, {"death": event}, visits=visits, subjects=subjects, time="year"
    )


def tasks(model: jm.JointModel, idata: object, arms: list[str], file: Path) -> dict[str, Callable]:
    return {
        "fit_ml": model.fit_ml,
        "compute_log_likelihood": partial(model.compute_log_likelihood, idata, progressbar=False),
        "compute_log_prior": partial(model.compute_log_prior, idata),
        "summary": partial(model.summary, idata, per="sd"),
        "report": partial(jm.report, idata),
        "predict_event": partial(model.predict_event, idata, landmark=2, times=TIMES, **DRAWS),
        "predict_marker": partial(model.predict_marker, idata, landmark=2, times=TIMES, **DRAWS),
        "score": partial(model.score, idata, landmark=2, horizon=6, **DRAWS),
        "random_effects": partial(model.random_effects, idata, **DRAWS),
        "fitted_curves": partial(model.fitted_curves, idata, TIMES, **DRAWS),
        "residuals": partial(model.residuals, idata, **DRAWS),
        "sample_posterior_predictive": partial(model.sample_posterior_predictive, idata, **DRAWS),
        "sample_prior_predictive": partial(model.sample_prior_predictive, **DRAWS),
        "standardised_survival": partial(model.standardised_survival, idata, TIMES, **DRAWS),
        "marginal_means": partial(model.marginal_means, idata, "albumin", TIMES, **DRAWS),
        "treatment_effect": partial(model.treatment_effect, idata, {"drug": arms}, TIMES, **DRAWS),
        "forecast": partial(model.forecast, idata, 15, follow_up=12, **DRAWS),
        "simulate": partial(model.simulate, idata),
        "plot_patient": partial(model.plot_patient, idata, 1, landmark=2, **DRAWS),
        "export": partial(model.export, idata, file),
    }


def one_size(number: int) -> dict[str, float]:
    count, visits, levels = list(SIZES.values())[number]
    source, schedule = build(*jm.datasets.pbc()), np.linspace(0, 10, visits)
    tables = source.simulate(source.fit_ml(), n_subjects=count, visit_times=schedule, random_seed=1)
    if levels > 1:
        tables.subjects["site"] = pd.Categorical(np.arange(count) % levels)
    seconds = {}
    model, seconds["JointModel"] = timed(partial(build, *tables))
    idata, seconds["fit"] = timed(partial(model.fit, 100, random_seed=1, **SAMPLING))
    with tempfile.TemporaryDirectory() as folder:
        arms = sorted(set(tables.subjects["drug"]))
        for name, task in tasks(model, idata, arms, Path(folder, "tool.nc")).items():
            seconds[name] = timed(task)[1]
    plt.close("all")
    return seconds | {"peak GB so far": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--sizes", nargs="+", choices=SIZES, default=list(SIZES))
    arguments, names = parser.parse_args(), list(SIZES)
    rows = run_missing(arguments.folder, map(names.index, arguments.sizes), one_size)
    print(rows.rename(index=dict(enumerate(names))).T.round(2).to_string())
