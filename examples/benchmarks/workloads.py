"""The models that the benchmark times.

The nine plain and six hard workloads are defined in `../shared/workloads`, beside the checkout. Without
that folder, the hand-written PBC example stands in, on the trial and on simulated data.
"""

import runpy
import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_jm as jm
from pymc_jm.model.stored.description import KEY

EXAMPLES = Path(__file__).resolve().parents[1]
PLAIN_MODELS = EXAMPLES.parents[1] / "shared" / "workloads" / "plain_models.py"
BETTER_NON_CENTRED = {"prothro", "boundary", "small"}  # for nutpie; the rest are better centred


@dataclass
class Workload:
    plain: Callable[[], pm.Model]  # its random effects are named "b", or start with "b_"
    summarise: Callable[[xr.DataTree], pd.DataFrame]
    built: Callable[..., jm.JointModel] | None = None  # the same formulas, with the default priors


BILIRUBIN = "log(serBilir) ~ year * female + (year | id)"
FAILURE = "Surv(years, status != 'alive') ~ female + value(y)"
SIMULATED = "t", {"y": "y ~ t + x + (t | id)"}, {"event": "Surv(end, dead) ~ x + value(y)"}
# name: (time, markers, events)
FORMULAS = {
    "pbc": ("year", {"y": BILIRUBIN}, {"event": FAILURE}),
    "aids": (
        "obstime",
        {"y": "CD4 ~ obstime + obstime:ddI + (obstime | patient)"},
        {"event": "Surv(Time, death) ~ ddI + value(y)"},
    ),
    "prothro": (
        "time",
        {"y": "pro ~ time * treat + (time | id)"},
        {"event": "Surv(Time, death) ~ treat + value(y)"},
    ),
    "pbc_slope": ("year", {"y": BILIRUBIN}, {"event": f"{FAILURE} + slope(y)"}),
    "pbc_competing": (
        "year",
        {"y": "log(serBilir) ~ year + (year | id)"},
        {c: f"Surv(years, status == '{c}') ~ age + value(y)" for c in ("transplanted", "dead")},
    ),
    "pbc_three": (
        "year",
        {
            "y": BILIRUBIN,
            "prothrombin": "prothrombin ~ year * female + (year | id)",
            "ascites": jm.Marker("ascites ~ year + female + (1 | id)", family="bernoulli"),
        },
        {"event": f"{FAILURE} + value(prothrombin) + value(ascites)"},
    ),
}


def built_reference(tables: Callable, name: str, **event_options: Any) -> jm.JointModel:
    visits, subjects = tables(name)
    for column, level in ("sex", "female"), ("drug", "ddI"):
        if column in subjects:
            subjects[level] = subjects[column] == level
    time, markers, formulas = FORMULAS.get(name, SIMULATED)
    events = {name: jm.Event(formula, **event_options) for name, formula in formulas.items()}
    return jm.JointModel(markers, events, visits=visits, subjects=subjects, time=time)


def built_five_markers() -> jm.JointModel:
    """Fifteen random effects, spline trajectories and competing risks."""
    visits, subjects = jm.datasets.pbc()
    responses = {name: f"log({name})" for name in ("bili", "ast", "protime", "platelet")}
    responses["albumin"] = "albumin"
    spline = "ns(year, df=2)"
    markers = {name: f"{y} ~ {spline} + sex + ({spline} | id)" for name, y in responses.items()}
    terms = " + ".join(f"value({name})" for name in markers)
    events = {c: f"Surv(years, status == '{c}') ~ age + {terms}" for c in ("dead", "transplanted")}
    return jm.JointModel(markers, events, visits=visits, subjects=subjects, time="year")


def built_example(
    visits: pd.DataFrame, subjects: pd.DataFrame, baseline: str = "weibull"
) -> jm.JointModel:
    markers = {"bili": "log(bili) ~ year * sex + (year | id)"}
    event = jm.Event("Surv(years, status != 'alive') ~ sex + value(bili)", baseline=baseline)
    return jm.JointModel(markers, {"failure": event}, visits=visits, subjects=subjects, time="year")


def simulated_trial(n: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Tables with the PBC example's columns, from a hazard that follows a linear trajectory."""
    rng = np.random.default_rng(1)
    intercept, slope = rng.multivariate_normal([0.5, 0.2], [[1, 0.07], [0.07, 0.03]], n).T
    rate, growth = np.exp(-4 + 1.2 * intercept), 1.2 * slope
    reach = np.maximum(1 + rng.exponential(size=n) * growth / rate, 1e-300)
    years = np.minimum(np.log(reach) / growth, 12)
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
        name: Workload(partial(example["build_model"], *pair), summarise, partial(built_example, *pair))
        for name, pair in tables.items()
    }


def tumour_growth() -> Workload:
    example = runpy.run_path(str(EXAMPLES / "tumour_growth.py"))
    summarise = partial(az.summary, var_names=list(example["TRUTH"]), round_to="none")
    return Workload(partial(example["build_model"], *example["simulate"](300)), summarise)


def reference_workloads() -> dict[str, Workload]:
    plain = runpy.run_path(str(PLAIN_MODELS))
    return {
        name: Workload(
            partial(plain["build"], plain["load"](name), name not in BETTER_NON_CENTRED),
            plain["reported"],
            partial(built_reference, plain["tables"], name),
        )
        for name in plain["NAMES"]
    }


def is_effect(name: str) -> bool:
    return name == "b" or name.startswith("b_")


def hand_written(build: Callable[[], pm.Model]) -> Workload:
    """With no formulas to match. Every free parameter counts."""
    population = [rv.name for rv in build().free_RVs if not is_effect(rv.name)]
    return Workload(build, partial(az.summary, var_names=population, round_to="none"))


def hard_workloads() -> dict[str, Workload]:
    sys.path.append(str(PLAIN_MODELS.parent))  # the hard models import the plain ones
    hard = runpy.run_path(str(PLAIN_MODELS.with_name("hard_models.py")))

    def build(name: str) -> pm.Model:
        return hard["build"](name, name not in hard["NONCENTRED"])[0]

    return {name: hand_written(partial(build, name)) for name in hard["MODELS"]}


def on_its_own_graph(build: Callable[[], jm.JointModel]) -> Workload:
    """For a built model with no hand-written twin: nutpie samples `model.pymc`."""
    model = build()

    def summarise(idata: xr.DataTree) -> pd.DataFrame:
        idata.posterior.attrs[KEY] = model.pymc.coords[KEY][0]  # `nutpie.sample` alone drops it
        return model.summary(idata)

    return Workload(lambda: model.pymc, summarise, lambda: model)


def available_workloads() -> dict[str, Workload]:
    return reference_workloads() | hard_workloads() if PLAIN_MODELS.exists() else bundled_workloads()
