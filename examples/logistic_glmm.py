"""A logistic random-intercept model of ascites in the PBC trial: the steps need no event."""

import arviz as az
import pandas as pd
import pymc as pm

import pymc_jm as jm

if __name__ == "__main__":
    visits = jm.datasets.pbc()[0].dropna(subset="ascites")
    who, ids = pd.factorize(visits["id"])

    with pm.Model(coords={"subject": ids, "term": ["Intercept", "year"]}):
        beta = pm.Normal("beta", 0, 5, dims="term")
        variance = pm.Exponential("variance", 0.2)
        b = pm.Normal("b", 0, variance**0.5, dims="subject")
        log_odds = beta[0] + beta[1] * visits["year"].to_numpy() + b[who]
        pm.Bernoulli("ascites", logit_p=log_odds, observed=visits["ascites"].astype(int))

        step = [
            jm.RandomEffectsMetropolis([b], sweeps=2),
            jm.AssociationMetropolis([beta], carry=b),
            jm.LogVarianceMetropolis([variance], carry=b),
        ]
        idata = pm.sample(4000, step=step, var_names=["beta", "variance"], chains=4, random_seed=1)
    print(az.summary(idata, ci_prob=0.95))
