"""Bilirubin and death or transplant in the PBC trial, as a hand-written PyMC model."""

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytensor.tensor as pt

import pymc_jm as jm

REPORTED = ["beta", "sigma", "chol_stds", "gamma", "alpha", "shape"]


def build_model(visits: pd.DataFrame, subjects: pd.DataFrame) -> pm.Model:
    """log(bili) is linear in time, and its current value scales a Weibull hazard."""
    who = pd.Index(subjects["id"]).get_indexer(visits["id"])
    year, end = visits["year"].to_numpy(), subjects["years"].to_numpy()
    female = (subjects["sex"] == "female").to_numpy(float)
    had_event = (subjects["status"] != "alive").to_numpy(float)
    nodes, weights = np.polynomial.legendre.leggauss(15)
    nodes, weights = end[:, None] * (nodes + 1) / 2, end[:, None] * weights / 2

    coords = {
        "subject": subjects["id"],
        "effect": ["Intercept", "year"],
        "term": ["Intercept", "year", "female", "year:female"],
    }
    with pm.Model(coords=coords) as model:
        beta = pm.Normal("beta", 0, 10, dims="term")
        chol, _, _ = pm.LKJCholeskyCov("chol", n=2, eta=2, sd_dist=pm.HalfNormal.dist(2.5))
        b = pm.MvNormal("b", 0, chol=chol, dims=("subject", "effect"))
        intercept = beta[0] + beta[2] * female + b[:, 0]
        slope = beta[1] + beta[3] * female + b[:, 1]
        sigma = pm.HalfNormal("sigma", 2.5)
        pm.Normal("bili", intercept[who] + slope[who] * year, sigma, observed=np.log(visits["bili"]))

        shape = pm.LogNormal("shape", 0, 1)
        alpha = pm.Normal("alpha", 0, 2.5)
        level = pm.Normal("log_rate", -3, 5) + pm.Normal("gamma", 0, 2.5) * female + alpha * intercept

        def log_hazard(t: np.ndarray) -> pt.TensorVariable:
            baseline = pt.log(shape) + (shape - 1) * np.log(t)
            return baseline + level[:, None] + alpha * slope[:, None] * t

        cumulative = (weights * pt.exp(log_hazard(nodes))).sum(axis=1)
        pm.Potential("survival", had_event * log_hazard(end[:, None])[:, 0] - cumulative)
    return model


if __name__ == "__main__":
    with build_model(*jm.datasets.pbc()) as model:
        idata = pm.sample(
            step=jm.steps(random_effects=model["b"]), var_names=REPORTED, chains=4, random_seed=1
        )
    print(az.summary(idata, ci_prob=0.95))
    az.plot_trace(idata, var_names=["alpha", "gamma", "sigma"]).savefig("pbc_trace.png")
    print("Saved pbc_trace.png")
