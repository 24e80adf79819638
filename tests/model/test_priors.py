"""Default priors are weak on each term's own scale, whatever the origin of time."""

import numpy as np
import pymc as pm
import pytest
from defaults import DESIGNS, draw_tables
from support import joint, log_density, prior_point

import pymc_jm as jm

V, S = draw_tables(DESIGNS["wide_levels"], 0)
SURV = "Surv(end, status == 1)"


def prior_sds(model):
    return np.sqrt(np.diagonal(model._built.priors.numbers["death_alpha"])) * 2.5


@pytest.mark.parametrize(
    ("marker", "terms", "sds"),
    [
        ("y ~ t + (t | id)", "value(y) + slope(y)", [15, 0.7]),
        ("y ~ t + (t | id)", "change(y, window=0.5)", [0.35]),
        ("y ~ t + (t | id)", "shared(y)", [15, 0.7]),
        ("growing ~ t + (t | id)", "value(y) + slope(y)", [15, 0.7]),
        ("bent ~ t + I(t^2) + (t + I(t^2) | id)", "acceleration(y)", [1]),
        (jm.Marker("count ~ t + (t | id)", "poisson"), "value(y) + slope(y)", [0.75, 0.035]),
        (jm.Marker("uneven ~ t + (t | id)", sigma="~ (1 | id)"), "sd(y)", [0.6]),
    ],
)
def test_an_association_may_be_2_5_per_sd_of_its_term(marker, terms, sds):
    rng = np.random.default_rng(0)
    own = rng.normal(0, 0.5, len(S))[V["id"]]
    visits = V.assign(growing=V["y"] + 100 * V["t"], bent=V["y"] + own * V["t"] ** 2)
    visits["count"] = rng.poisson(np.exp(9 + V["y"] / 20))
    visits["uneven"] = V["y"] + rng.normal(0, np.exp(own))
    model = joint(visits, S, marker, f"{SURV} ~ {terms}")
    per_sd = prior_sds(model) * sds
    assert ((per_sd > 1.5) & (per_sd < 6)).all(), per_sd
    assert f"which makes the SDs [{prior_sds(model)[0]:.3g}" in repr(model)


@pytest.mark.parametrize("random", ["{0}", "{0} + I({0}^2)"])
def test_the_origin_of_time_changes_no_prior(random):
    visits, subjects = draw_tables(DESIGNS["age_scale"], 0)
    event = "Surv(entry, end, status == 1) ~ shared(y)"
    models = [
        joint(visits, subjects, f"y ~ t + ({random.format(time)} | id)", event)
        for time in ("t", "I(t - 60)")
    ]
    width = len(models[0].pymc.coords["effect"])
    # b for age less 60, from b for age.
    shift = np.array([[1, 60, 3600], [0, 1, 120], [0, 0, 1]])[:width, :width]
    point, values = prior_point(models[0])
    other = prior_point(models[1])[1]

    def covariance(v):
        return v["random_corr"] * np.outer(v["random_sd"], v["random_sd"])

    np.testing.assert_allclose(shift @ covariance(values) @ shift.T, covariance(other), rtol=1e-6)
    assert models[0]._built.priors.text["anchored_sd"] == models[1]._built.priors.text["anchored_sd"]
    moved = point | {"b": point["b"] @ shift.T}
    np.testing.assert_allclose(
        log_density(models[0], point, "b"), log_density(models[1], moved, "b"), 1e-6
    )
    alphas = [model._built.priors.numbers["death_alpha"] for model in models]
    np.testing.assert_allclose(alphas[0], shift.T @ alphas[1] @ shift, rtol=1e-4)


def test_a_users_prior_is_of_the_effects_as_written():
    visits, subjects = draw_tables(DESIGNS["age_scale"], 0)
    priors = {"random_sd": pm.HalfNormal.dist([30, 1])}
    model = joint(
        visits, subjects, "y ~ t + (t | id)", "Surv(entry, end, status == 1) ~ 1", priors=priors
    )
    assert model.pymc["random_sd"] in model.pymc.free_RVs


def test_few_visits_do_not_narrow_the_prior_of_an_sd():
    first = V[V["t"] == 0]
    model = joint(first, S, "y ~ 1 + (1 | id)", f"{SURV} ~ value(y)")
    assert model._built.priors.choices["scales"] == pytest.approx([2.5 * first["y"].std(ddof=0)])
