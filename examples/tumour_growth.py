"""A nonlinear trajectory: treated tumours shrink, then regrow, and their size drives the hazard."""

from typing import Any

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm

import pymc_jm as jm

# `typical` and `sd` are of the logs of the first size, the rate of shrinking and the rate of growth.
TRUTH = {"typical": [4.0, 0.7, -1.2], "sd": [0.5, 0.5, 0.5], "sigma": 0.15, "alpha": 1.0}


def log_size(logs: Any, t: np.ndarray) -> Any:
    """size(t) = first size * (exp(-shrinking t) + exp(growth t) - 1), for arrays or graphs."""
    return logs[0] + np.log(np.exp(-np.exp(logs[1]) * t) + np.expm1(np.exp(logs[2]) * t))


def simulate(n: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Three years of follow-up, with a scan every quarter."""
    rng = np.random.default_rng(1)
    logs, days = rng.normal(TRUTH["typical"], TRUTH["sd"], (n, 3)).T, np.arange(1, 1096) / 365
    hazard = 0.3 * np.exp(TRUTH["alpha"] * (log_size(logs[..., None], days) - 4))
    lived = (hazard.cumsum(axis=1) / 365 < rng.exponential(size=(n, 1))).sum(axis=1)
    end = (lived + 0.5) / 365
    who, scan = np.nonzero(np.arange(12) / 4 < end[:, None])
    size = rng.lognormal(log_size(logs[:, who], scan / 4), TRUTH["sigma"])
    visits = pd.DataFrame({"who": who, "year": scan / 4, "size": size})
    return visits, pd.DataFrame({"end": end, "died": lived < len(days)})


def build_model(visits: pd.DataFrame, subjects: pd.DataFrame) -> pm.Model:
    risk = jm.kernels.RelativeRisk(subjects["end"], subjects["died"], baseline="piecewise", knots=3)
    with pm.Model(
        coords={"subject": subjects.index, "effect": ["size", "shrinking", "growth"]}
    ) as model:
        typical = pm.Normal("typical", [4, 0, -1], 1, dims="effect")
        sd = pm.HalfNormal("sd", 1, dims="effect")
        b = pm.Normal("b", typical, sd, dims=("subject", "effect"))
        expected = log_size(b[visits["who"].to_numpy()].T, visits["year"].to_numpy())
        pm.Normal("log_size", expected, pm.HalfNormal("sigma", 1), observed=np.log(visits["size"]))

        log_baseline = pm.Normal("log_baseline", -1, 2, shape=risk.size)
        curve = pm.Normal("alpha", 0, 2) * (log_size(b[risk.subject].T, risk.times) - 4)
        pm.Potential("survival", risk.log_likelihood(log_baseline, curve=curve))
    return model


if __name__ == "__main__":
    with build_model(*simulate(300)):
        idata = pm.sample(3000, step=jm.steps(random_effects="b"), chains=4, random_seed=1)
    print(az.summary(idata, var_names=list(TRUTH)).assign(truth=np.hstack(list(TRUTH.values()))))
