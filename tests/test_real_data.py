"""Built models of real trials, with default settings."""

import re
import runpy
from pathlib import Path

import numpy as np
import pandas as pd
import pytensor
import pytest
from scipy.special import softmax
from support import LIMIT, SHARED, needs_shared

import pymc_jm as jm

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error::pymc_jm.ConvergenceWarning")]
QUICK = {"random_seed": 1, "quiet": True}
WORKLOADS = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "benchmarks" / "workloads.py"))


def quadrature_shift(model, finer, idata):
    """The largest change of a posterior mean, in SDs, on reweighting the draws to the finer rule."""
    draws = idata.posterior.to_dataset().stack(sample=("chain", "draw")).transpose("sample", ...)
    log_densities = []
    for pymc in model.pymc, finer.pymc:
        total = sum(potential.sum() for potential in pymc.potentials)
        function = pytensor.function(pymc.free_RVs, total, on_unused_input="ignore")
        log_densities.append(list(map(function, *(draws[rv.name].to_numpy() for rv in pymc.free_RVs))))
    weights = softmax(np.diff(log_densities, axis=0)[0])
    names = [rv.name for rv in model.pymc.free_RVs if rv.name != "b"]
    values = np.hstack([draws[name].to_numpy().reshape(len(weights), -1) for name in names])
    return (np.abs(weights @ values - values.mean(0)) / values.std(0)).max()


@needs_shared
@pytest.mark.parametrize("name", [*WORKLOADS["FORMULAS"], "boundary", "small", "sim5000"])
def test_reference_model(name):
    build = WORKLOADS["reference_workloads"]()[name].built
    model = build()
    idata = model.fit(**QUICK)
    table = model.summary(idata)
    reference = pd.read_csv(SHARED / "workloads" / "reference" / f"{name}.csv", index_col=0)
    means, gaps = idata.posterior.mean(("chain", "draw")), []
    for label, row in reference.iterrows():
        kind, submodel, index = re.fullmatch(r"([a-z]+)_(\w+)(?:\[(\d+)\])?", label).groups("0")
        if submodel == "corr":
            ours = means["random_corr"].to_numpy()[np.tril_indices(means.sizes["effect"], -1)]
        else:
            ours = means["random_sd" if kind == "chol" else f"{submodel}_{kind}"].to_numpy().ravel()
        gaps.append(abs(ours[int(index)] - row["mean"]) / row["sd"])
    print(name, table["r_hat"].max(), table["ess_bulk"].min(), max(gaps))
    assert table["r_hat"].max() <= 1.01
    assert table["ess_bulk"].min() >= 1000
    assert max(gaps) < 0.3
    if name != "sim5000":  # whose effects are not stored
        assert quadrature_shift(model, build(nodes=28), idata) < 0.05


@pytest.mark.parametrize("baseline", ["spline", "piecewise", "weibull"])
def test_quadrature_with_spline_trajectories(baseline):
    visits, subjects = jm.datasets.pbc()
    markers = {"bili": "log(bili) ~ ns(year, df=3) + (ns(year, df=2) | id)"}
    formula = "Surv(years, status == 'dead') ~ age + value(bili) + slope(bili) + area(bili, window=2)"
    model, finer = (
        jm.JointModel(
            markers,
            {"death": jm.Event(formula, baseline=baseline, nodes=nodes)},
            visits=visits,
            subjects=subjects,
            time="year",
        )
        for nodes in (None, 28)
    )
    print(baseline, shift := quadrature_shift(model, finer, model.fit(**QUICK)))
    assert shift < 0.05


def test_other_units_give_the_same_inference_as_fast():
    visits, subjects = jm.datasets.pbc()
    tables = []
    for days, factor, origin in (1, 1, 0), (365.25, 1000, 1950):
        model = jm.JointModel(
            {"albumin": "albumin ~ year * age + (year | id)"},
            {"death": "Surv(years, status == 'dead') ~ age + value(albumin)"},
            visits=visits.assign(year=visits["year"] * days, albumin=visits["albumin"] * factor),
            subjects=subjects.assign(years=subjects["years"] * days, age=subjects["age"] + origin),
            time="year",
        )
        tables.append(model.summary(idata := model.fit(**QUICK)))
        print(idata.posterior.attrs["sampling_time"], tables[-1]["ess_bulk"].min())
    usual, other = (table.iloc[2:] for table in tables)  # the first two rows refer to age 0
    units = np.array([1000, 1000 / 365.25, 1000, 1, 1 / 1000, 1000, 1000 / 365.25, 1])
    error = usual["sd"] * np.sqrt(1 / usual["ess_bulk"] + 1 / other["ess_bulk"])
    assert (np.abs(other["mean"] / units - usual["mean"]) < LIMIT * error).all()
    assert other["ess_bulk"].min() > usual["ess_bulk"].min() / 2


def test_parameters_of_simulated_data_are_recovered():
    visits, subjects = jm.datasets.pbc()
    subjects["entry"] = subjects["years"] * np.linspace(0, 0.2, 312)
    markers = {
        "bili": "log(bili) ~ year + (year | id)",
        "platelet": jm.Marker("platelet ~ year + (1 | id)", "poisson"),
    }
    events = {
        "death": jm.Event(
            "Surv(entry, years, status == 'dead') ~ age + average(bili) + strata(sex)",
            baseline="weibull",
        ),
        "transplant": jm.Event(
            "Surv(entry, years, status == 'transplanted') ~ value(platelet)", baseline="piecewise"
        ),
    }
    pilot = jm.JointModel(markers, events, visits=visits, subjects=subjects, time="year")
    idata = pilot.fit(**QUICK)
    visits, subjects = pilot.simulate(idata, draw=(0, 0), n_subjects=2000, random_seed=1)
    fitted = jm.JointModel(markers, events, visits=visits, subjects=subjects, time="year").fit(**QUICK)
    for name, draws in fitted.posterior.items():
        if name.endswith(("beta", "sigma", "gamma", "alpha", "shape", "intercept", "sd", "partial")):
            gap = draws.mean(("chain", "draw")) - idata.posterior[name][0, 0]
            assert (np.abs(gap) < LIMIT * draws.std(("chain", "draw"))).all(), name
