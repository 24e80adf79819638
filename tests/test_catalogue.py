"""Every family, association and kind of event, with default settings, through every task."""

import warnings
from dataclasses import replace

import arviz as az
import numpy as np
import pandas as pd
import pytest
from catalogue import CATALOGUE
from support import as_result, log_density, prior_point

import pymc_jm as jm

QUIETLY = {"progressbar": False, "random_seed": 1}
FOUR_SKEWED_EFFECTS = "generalised_stein_fojo", "claret_bruno"  # a limit that docs/curves.md states


def refitted(arguments, simulated):
    events = {
        name: replace(event, data=simulated.intervals[name]) if name in simulated.intervals else event
        for name, event in arguments["events"].items()
    }
    return jm.JointModel(
        **arguments | {"events": events, "visits": simulated.visits, "subjects": simulated.subjects}
    )


def new_tables(arguments):
    intervals = {
        n: e.data for n, e in arguments["events"].items() if getattr(e, "data", None) is not None
    }
    return {"visits": arguments["visits"], "subjects": arguments["subjects"], "intervals": intervals}


@pytest.mark.parametrize("name", [name for name in CATALOGUE if not name.endswith("_parameter")])
def test_simulated_tables_have_a_density(name):
    arguments = CATALOGUE[name](60).arguments
    model = jm.JointModel(**arguments)
    values = prior_point(model)[1] | {"random_sd": np.full(len(model.pymc.coords["effect"]), 0.02)}
    values |= {n: 0.1 * x for n, x in values.items() if n.endswith(("alpha", "cluster"))}
    again = refitted(arguments, model.simulate(values, random_seed=1))
    assert np.isfinite(log_density(again, again.pymc.initial_point()))
    assert model.summary(as_result(model, [values] * 4))["mean"].notna().all()
    assert "Priors" in repr(model)


@pytest.mark.slow
@pytest.mark.filterwarnings("error::pymc_jm.ConvergenceWarning")
@pytest.mark.parametrize("name", CATALOGUE)
def test_recovery_and_every_task(name):
    arguments, truth = CATALOGUE[name](300)
    model = jm.JointModel(**arguments)
    idata = model.fit(cores=1, quiet=True, random_seed=1)
    variables = sorted({label.partition("[")[0] for label in truth})
    found = az.summary(idata, var_names=variables, round_to="none").loc[list(truth)]
    z = (found["mean"] - list(truth.values())) / found["sd"]
    assert (z.abs() < 4).all(), z
    # An estimate that says nothing would pass too, so the hazard's slope must be clear of zero.
    alphas = found[found.index.str.contains("alpha")]
    if name == "spline":  # its bases are correlated, so take the rise from the first knot to the last
        k0, k1, k2, k3 = model._spec.events["death"].associations.knots["ns(value(y), df=3)"]
        bases = [k3 - k0, *((k3 - k) * (k2 - k) * (k3 - k + k3 - k2) / (k3 - k0) ** 2 for k in (k0, k1))]
        rise = idata.posterior["death_alpha"].to_numpy() @ bases
        alphas = pd.DataFrame({"mean": [rise.mean()], "sd": rise.std()})
        assert abs(rise.mean() - 0.8 * (k3 - k0)) < 4 * rise.std()
    assert (alphas["mean"].abs() / alphas["sd"]).max() > 2

    every = slice(None, None, idata.posterior.sizes["draw"] // 25)
    with warnings.catch_warnings():
        if name.startswith(FOUR_SKEWED_EFFECTS):
            warnings.filterwarnings("default", "The integral over the random effects is accurate only")
        thinned = model.compute_log_likelihood(idata.isel(draw=every), progressbar=False)
    assert thinned.log_likelihood["joint"].shape == (4, 25, len(arguments["subjects"]))
    assert np.isfinite(az.loo(thinned).elpd)

    simulated = model.simulate(idata, random_seed=1)
    events = [
        sum(e.spells.happened.sum() for e in m._spec.events.values())
        for m in (model, refitted(arguments, simulated))
    ]
    assert events[1] == pytest.approx(events[0], rel=0.3)

    window = {"landmark": 4, "draws": 20} | QUIETLY
    predicted = model.predict_event(idata, times=[4, 6, 8], **window, **new_tables(arguments))
    assert predicted.equals(model.predict_event(idata, times=[4, 6, 8], **window))
    assert (predicted["risk"].diff("time") >= 0).all()
    assert 0.05 < predicted["risk"].max("event").mean() < 0.6
    assert np.isfinite(model.predict_marker(idata, times=[5], **window).to_dataarray()).all()
    assert np.isfinite(model.standardised_survival(idata, [5], draws=4)["survival"]).all()
    assert np.isfinite(model.fitted_curves(idata, [1, 5], draws=4)["hazard"]).all()
    checks = model.sample_posterior_predictive(idata, draws=20, **QUIETLY)
    replicated, observed = (checks[group]["y"] for group in ("posterior_predictive", "observed_data"))
    assert abs(replicated.mean() - observed.mean()) < 0.3 * observed.std()
    pearson = model.residuals(idata, draws=20, **QUIETLY)["pearson"]
    assert pearson.isna().all() if name == "own_family" else 0.6 < pearson.std() < 1.3

    if name == "interval_censored":
        with pytest.raises(jm.DataError, match="interval censoring leaves them unknown"):
            model.score(idata, horizon=8, **window)
    else:
        scores = model.score(idata, horizon=8, **window, **new_tables(arguments))
        assert scores.loc["auc", "estimate"].max() > 0.6
        assert scores.loc["observed_over_expected", "estimate"].between(0.65, 1.5).all()
    if name == "centres":
        with pytest.raises(jm.ModelError, match="cannot integrate them out"):
            model.fit_ml()
