"""Every family, association and kind of event has its population means, effects, table and figures."""

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pytest
from catalogue import CATALOGUE
from support import as_result, prior_point

import pymc_jm as jm

matplotlib.use("agg")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # constant draws have no MCSE
@pytest.mark.parametrize("name", CATALOGUE)
def test_every_kind_of_model(name):
    model = jm.JointModel(**CATALOGUE[name](60).arguments)
    values = prior_point(model)[1] | {"random_sd": np.full(len(model.pymc.coords["effect"]), 0.05)}
    values |= {n: 0.1 * x for n, x in values.items() if n.endswith(("alpha", "cluster"))}
    idata = as_result(model, [values] * 4)
    table = model.treatment_effect(idata, {"x": [0, 1]}, [3, 6], random_seed=1)
    assert np.isfinite(table).all(axis=None)

    # The same contrasts by other routes, each with its own effects.
    means = model.marginal_means(idata, "y", [3, 6], by={"x": [0, 1]}, random_seed=2)["mean"]
    difference = means.diff("x").mean(("chain", "draw", "x"))
    np.testing.assert_allclose(
        table.loc["marker_difference", "y"]["mean"], difference, rtol=0.01, atol=1e-9
    )
    control, treated = (
        model.standardised_survival(idata, [3, 6], {"x": x}, random_seed=3) for x in (0, 1)
    )
    for event, risks in (treated - control)["risk"].mean(("chain", "draw")).to_pandas().iterrows():
        np.testing.assert_allclose(table.loc["risk_difference", event]["mean"], risks, atol=0.002)

    assert (model.summary(idata, per="sd")["per"].dropna() > 0).all()
    checks = model.sample_posterior_predictive(idata)
    figures = [
        model.plot_trajectories(idata, "y"),
        model.plot_survival(idata),
        model.plot_check(checks, "y"),
    ]
    assert all(figure.get_viz("figure").axes[0].lines for figure in figures)
    plt.close("all")
