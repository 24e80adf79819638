"""One patient's mean risk hardly depends on the seed."""

import numpy as np
from support import as_result, joint, trial

import pymc_jm as jm


def test_a_mean_risk_is_steady_and_right():
    event = jm.Event("Surv(end, status == 'dead') ~ shared(y)", baseline="exponential")
    visits, subjects = trial()
    model = joint(visits, subjects, "y ~ 1 + (1 | id)", event)
    values = {"y_beta": [1.0], "y_sigma": 1.0, "random_sd": [1.5], "random_corr": [[1.0]]}
    idata = as_result(model, [values | {"death_alpha": [1.0], "death_log_baseline": -2.0}] * 400)
    task = {"subjects": subjects[:1], "landmark": 0, "times": [5]}
    risks = [model.predict_event(idata, random_seed=seed, **task)["risk"] for seed in range(4)]

    nodes, weights = np.polynomial.hermite_e.hermegauss(60)
    exact = -np.expm1(-5 * np.exp(-2 + 1.5 * nodes))
    mean = np.average(exact, weights=weights)
    sd = np.sqrt(np.average((exact - mean) ** 2, weights=weights))
    assert sd / np.sqrt(400) > 0.015  # the error of plain draws
    np.testing.assert_allclose([risk.mean() for risk in risks], mean, atol=0.005)
    np.testing.assert_allclose(np.std(risks), sd, rtol=0.05)
