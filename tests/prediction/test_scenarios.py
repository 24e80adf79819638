"""Scenarios, and predictions under delayed entry, against closed forms."""

import numpy as np
import pytest
from scipy.integrate import quad
from support import LIMIT, as_result, joint, prior_point, trial

import pymc_jm as jm

V, S = trial(40)
S["drug"] = (S["arm"] == "b") * 1.0
SURV = "Surv(end, status == 'dead')"


def known(model, **values):
    """Values with no random effects to speak of, and their result."""
    tiny = np.full(len(model.pymc.coords["effect"]), 1e-7)
    values = prior_point(model)[1] | {"random_sd": tiny} | values
    return as_result(model, [values])


def exponential(formula, **centre):
    return jm.Event(formula, baseline="exponential", centre=centre)


def test_effects_over_time_accrue_from_the_landmark():
    terms = {"value(y)": 0, "area(y)": 0, "drug:I(t > 1)": 0}
    event = exponential(f"{SURV} ~ {' + '.join(terms)}", **terms)
    model = joint(V, S, "y ~ t * drug + (1 | id)", event)
    result = known(
        model,
        y_beta=[1, 0.2, -0.1, -0.3],
        death_gamma=[-0.5],
        death_alpha=[0.8, 0.1],
        death_log_baseline=-3.5,
    )

    def marker(t):
        return 1 + 0.2 * t - (t >= 5) * (0.1 + 0.3 * (t - 5))

    def hazard(t):
        area = quad(marker, 0, t, points=[5])[0]
        return np.exp(-3.5 + 0.8 * marker(t) + 0.1 * area - 0.5 * (t > 6))

    task = {"landmark": 5, "scenario": {"drug": 1}, "visits": V[:4], "subjects": S[:1]}
    risk = model.predict_event(result, times=[7.5], **task)["risk"].item()
    assert risk == pytest.approx(-np.expm1(-quad(hazard, 5, 7.5, points=[6])[0]), rel=1e-4)
    found = model.predict_marker(result, times=[4, 5, 7], **task).squeeze()
    for name in "value", "mean":
        np.testing.assert_allclose(found[name], [marker(t) for t in (4, 5, 7)], atol=1e-5)
    np.testing.assert_allclose(found["slope"][[0, 2]], [0.2, -0.1], atol=1e-5)


@pytest.fixture(scope="module")
def by_age():
    visits, subjects = trial(400)
    subjects["entry"] = np.linspace(40, 70, 400)
    subjects["end"] += subjects["entry"]
    visits["t"] += np.repeat(subjects["entry"].to_numpy(), 4)
    event = exponential("Surv(entry, end, status == 'dead') ~ shared(y)")
    return joint(visits, subjects, "y ~ 1 + (1 | id)", event), subjects


def test_standardised_survival_counts_subjects_from_their_entry(by_age):
    model, subjects = by_age
    values = prior_point(model)[1] | {"random_sd": [1.5], "death_alpha": [1], "death_log_baseline": -3.0}
    found = model.standardised_survival(as_result(model, [values] * 200), [60], random_seed=1)[
        "survival"
    ]
    nodes, weights = np.polynomial.hermite_e.hermegauss(40)
    rates, ages = np.exp(-3 + 1.5 * nodes)[:, None], np.arange(40.005, 60, 0.01)
    entry = subjects["entry"].to_numpy()
    alive = [weights[:, None] * np.exp(-rates * (age - entry[entry < age])) for age in ages]
    exact = np.exp(-0.01 * sum((rates * own).sum() / own.sum() for own in alive))
    from_first_entry = np.average(np.exp(-20 * rates[:, 0]), weights=weights)
    # The last term allows for the 48 steps.
    assert abs(found.mean() - exact) < LIMIT * found.std() / np.sqrt(200) + 0.003
    assert from_first_entry - exact > 0.1


def test_nothing_is_said_of_ages_before_anyone_entered(by_age):
    model, subjects = by_age
    result = known(model)
    with pytest.raises(jm.DataError, match="nothing about hazards before 40"):
        model.predict_event(result, subjects=subjects[:1].assign(entry=20), landmark=25, times=[50])
    plot = model.plot_patient(result, 200, landmark=56, horizon=60)
    assert plot.get_target("panel", {"marker": "y"}).get_xlim()[0] > 54
