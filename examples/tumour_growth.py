"""A nonlinear trajectory: treated tumours shrink, then regrow, and their size drives the hazard."""

from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import xarray as xr

import pymc_jm as jm
from pymc_jm.kernels import RelativeRisk

# `typical` and `sd` are of the logs of the first size, the rate of shrinking and the rate of growth.
TRUTH = {"typical": [4.0, 0.7, -1.2], "sd": [0.5, 0.5, 0.5], "sigma": 0.15, "alpha": 1.0}


def log_size(logs: Any, t: np.ndarray) -> Any:
    """size(t) = first size * (exp(-shrinking t) + exp(growth t) - 1), for arrays or graphs."""
    return logs[0] + np.log(np.exp(-np.exp(logs[1]) * t) + np.expm1(np.exp(logs[2]) * t))


def simulate(n: int, seed: int = 1) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Three years of follow-up, with a scan every quarter."""
    rng = np.random.default_rng(seed)
    logs, days = rng.normal(TRUTH["typical"], TRUTH["sd"], (n, 3)).T, np.arange(1, 1096) / 365
    hazard = 0.3 * np.exp(TRUTH["alpha"] * (log_size(logs[..., None], days) - 4))
    lived = (hazard.cumsum(axis=1) / 365 < rng.exponential(size=(n, 1))).sum(axis=1)
    end = (lived + 0.5) / 365
    who, scan = np.nonzero(np.arange(12) / 4 < end[:, None])
    size = rng.lognormal(log_size(logs[:, who], scan / 4), TRUTH["sigma"])
    visits = pd.DataFrame({"who": who, "year": scan / 4, "size": size})
    return visits, pd.DataFrame({"end": end, "died": lived < len(days)})


def follow_up(subjects: pd.DataFrame) -> RelativeRisk:
    return RelativeRisk(subjects["end"], subjects["died"], baseline="piecewise", knots=3)


def log_likelihood(model: pm.Model, risk: RelativeRisk) -> Any:
    """Of each subject's time at risk, with the tumour's size in the hazard."""
    curve = model["alpha"] * (log_size(model["b"][risk.subject].T, risk.times) - 4)
    return risk.log_likelihood(model["log_baseline"], curve=curve)


def build_model(
    visits: pd.DataFrame, subjects: pd.DataFrame, fitted: RelativeRisk | None = None
) -> pm.Model:
    """For new subjects, `fitted` gives the knots of the fit's baseline hazard."""
    risk = (
        RelativeRisk(subjects["end"], subjects["died"], baseline=fitted)
        if fitted
        else follow_up(subjects)
    )
    with pm.Model(
        coords={"subject": subjects.index, "effect": ["size", "shrinking", "growth"]}
    ) as model:
        typical = pm.Normal("typical", [4, 0, -1], 1, dims="effect")
        sd = pm.HalfNormal("sd", 1, dims="effect")
        b = pm.Normal("b", typical, sd, dims=("subject", "effect"))
        expected = log_size(b[visits["who"].to_numpy()].T, visits["year"].to_numpy())
        pm.Normal("log_size", expected, pm.HalfNormal("sigma", 1), observed=np.log(visits["size"]))

        pm.Normal("log_baseline", -1, 2, shape=risk.size)
        pm.Normal("alpha", 0, 2)
        pm.Potential("survival", log_likelihood(model, risk))
    return model


def predict(
    idata: xr.DataTree, fitted: RelativeRisk, visits: pd.DataFrame, landmark: float, horizon: float
) -> xr.DataArray:
    """Draws of the risk of death by the horizon, for new patients who are alive at the landmark."""
    seen = visits[visits["year"] <= landmark]
    who, ids = pd.factorize(seen["who"])
    alive = pd.DataFrame({"end": landmark, "died": False}, index=ids)
    with build_model(seen.assign(who=who), alive, fitted) as model:
        ahead = RelativeRisk([horizon] * len(ids), alive["died"], start=alive["end"], baseline=fitted)
        pm.Deterministic("risk", 1 - pm.math.exp(log_likelihood(model, ahead)), dims="subject")
        new = jm.sample_random_effects(idata, "b", draws=1000, random_seed=1)
        return pm.compute_deterministics(new["posterior"])["risk"]


if __name__ == "__main__":
    visits, subjects = simulate(300)
    with build_model(visits, subjects):
        idata = pm.sample(3000, step=jm.steps(random_effects="b"), chains=4, random_seed=1)
    print(az.summary(idata, var_names=list(TRUTH)).assign(truth=np.hstack(list(TRUTH.values()))))

    patient = pd.DataFrame({"who": "new", "year": [0, 0.25, 0.5, 0.75, 1], "size": [60, 42, 36, 38, 45]})
    risk = predict(idata, follow_up(subjects), patient, landmark=1, horizon=2)
    print(az.summary(risk.to_dataset(), kind="stats", ci_prob=0.95))

    # The same for another cohort, to see how good such risks are.
    visits, cohort = simulate(300, seed=2)
    cohort = cohort[cohort["end"] > 1]
    risks = predict(idata, follow_up(subjects), visits[visits["who"].isin(cohort.index)], 1, 2)
    risks = risks.mean(("chain", "draw")).to_series()
    scores = jm.assess(risks, end=cohort["end"], happened=cohort["died"], landmark=1, horizon=2).score()
    print(scores[["estimate", "lower", "upper"]])
