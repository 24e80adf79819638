"""Dynamic predictions against brute-force integration, on parameter values that we choose."""

import dataclasses

import arviz as az
import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytensor
import pytest
from scipy import stats
from scipy.integrate import cumulative_trapezoid
from support import LIMIT, as_result, assert_moments, joint, prior_point, trial

import pymc_jm as jm

V, S = trial()
MARKERS = {"y": "y ~ t + (t | id)", "sick": jm.Marker("sick ~ 1 + (1 | id)", "bernoulli")}
EVENTS = {
    "death": jm.Event(
        "Surv(entry, end, status == 'dead') ~ dose + value(y) + strata(arm)", baseline="weibull"
    ),
    "move": jm.Event("Surv(entry, end, status == 'moved') ~ value(sick)", baseline="exponential"),
}
CENTRE = {"death": {"dose": 0, "value(y)": 0, "time": 1}, "move": {"value(sick)": 0}}
CORRELATION = np.array([[1, 0.3, 0.5], [0.3, 1, 0], [0.5, 0, 1]])
VALUES = {
    "y_beta": [1.0, 0.1],
    "y_sigma": 0.5,
    "sick_beta": [-0.5],
    "random_sd": [0.7, 0.2, 1.5],
    "random_corr": CORRELATION,
    "death_gamma": [0.6],
    "death_alpha": [0.8],
    "death_shape": [1.3, 0.7],
    "death_log_baseline": [-3.5, -2.5],
    "move_alpha": [0.7],
    "move_log_baseline": -2.5,
}
OTHER = VALUES | {"y_sigma": 0.8, "death_alpha": [0.4], "random_sd": [1.0, 0.1, 1.0]}
LANDMARK, TIMES = 2.0, [2.0, 3.0, 6.5]


@pytest.fixture(scope="module")
def model():
    events = {name: dataclasses.replace(event, centre=CENTRE[name]) for name, event in EVENTS.items()}
    return joint(V, S, MARKERS, events)


@pytest.fixture(scope="module")
def idata(model):
    return as_result(model, [VALUES, OTHER] * 1000)


def brute_force(values, visits, subject, dose=None):
    """Posterior means by a dense grid over the three effects, and trapezoids over time."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(36)
    z = np.stack(np.meshgrid(nodes, nodes, nodes), axis=-1).reshape(-1, 3)
    weight = np.einsum("i,j,k->ijk", weights, weights, weights).ravel()
    z, weight = z[weight > 1e-9], weight[weight > 1e-9]
    b = z @ np.linalg.cholesky(CORRELATION).T * values["random_sd"]
    level, slope, logit = (b + np.r_[values["y_beta"], values["sick_beta"]]).T
    seen, arm = visits[visits["t"] <= LANDMARK], int(subject["arm"] == "b")
    for row in seen.dropna().itertuples():
        weight = weight * stats.norm.pdf(row.y, level + slope * row.t, values["y_sigma"])
        weight = weight * stats.bernoulli.pmf(row.sick, 1 / (1 + np.exp(-logit)))

    def hazards(t, doses):
        shape = values["death_shape"][arm]
        death = values["death_log_baseline"][arm] + values["death_gamma"][0] * doses
        death = shape * t ** (shape - 1) * np.exp(death + values["death_alpha"][0] * (level + slope * t))
        return np.array(
            [death, np.exp(values["move_log_baseline"] + values["move_alpha"][0] * logit) + 0 * t]
        )

    edges = np.linspace(subject["entry"], LANDMARK, 201)
    past = (edges[1:] + edges[:-1])[:, None] / 2
    doses = seen["dose"].to_numpy()[np.searchsorted(seen["t"], past) - 1]
    weight = weight * np.exp(-hazards(past, doses).sum((0, 1)) * (edges[1] - edges[0]))
    weight /= weight.sum()
    future = np.linspace(LANDMARK, 6.5, 181)
    rates = hazards(future[:, None], seen["dose"].iloc[-1] if dose is None else dose)
    survival = np.exp(-cumulative_trapezoid(rates.sum(0), future, axis=0, initial=0))
    at = [0, 40, 180]
    return {
        "risk": cumulative_trapezoid(rates * survival, future, axis=1, initial=0)[:, at] @ weight,
        "restricted_mean": LANDMARK
        + cumulative_trapezoid(survival, future, axis=0, initial=0)[at] @ weight,
        "median_by_end": (survival[-1] < 0.5) @ weight,
        "value": (level + slope * np.array(TIMES)[:, None]) @ weight,
        "slope": slope @ weight,
    }


def assert_mean(draws, exact):
    """For draws of one parameter value. The small term allows for the reference's own grid."""
    error = az.mcse(draws.rename("x").to_dataset())["x"].fillna(0)
    assert (np.abs(draws.mean(("chain", "draw")) - exact) < LIMIT * error + 1e-3).all()


@pytest.mark.parametrize(
    ("who", "measured", "dose"),
    [
        (4, True, 2.0),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(1, True, None), (3, False, None)]),
    ],
)
def test_equals_brute_force(model, idata, who, measured, dose):
    visits = V if measured else V.assign(y=np.nan, sick=np.nan)
    options = {"landmark": LANDMARK, "times": TIMES, "draws": None, "random_seed": 1}
    options |= {"scenario": None if dose is None else {"dose": dose}}
    alone = {
        "visits": visits[visits["id"] == who],
        "subjects": S[S["id"] == who].drop(columns=["end", "status"]),
    }
    for tables in alone, {"visits": visits, "subjects": S}:
        events = model.predict_event(idata, **tables, **options).sel(subject=who)
        markers = model.predict_marker(idata, **tables, **options).sel(subject=who, marker="y")
        np.testing.assert_allclose(events["risk"].sum("event") + events["survival"], 1)
        for k, values in enumerate([VALUES, OTHER]):
            exact = brute_force(values, alone["visits"], S.iloc[who - 1], dose)
            own, marker = (d.isel(draw=slice(k, None, 2)) for d in (events, markers))
            assert_mean(own["risk"], exact["risk"])
            assert_mean(own["restricted_mean"], exact["restricted_mean"])
            assert_mean((own["median"] < 6.5) * 1.0, exact["median_by_end"])
            assert_mean(marker["value"], exact["value"])
            assert_mean(marker["slope"], exact["slope"])
            assert_mean((marker["measurement"] - marker["value"]) ** 2, values["y_sigma"] ** 2)


def test_brute_force_would_notice_ignoring_survival(model, idata, monkeypatch):
    real = jm.prediction.history_model.event_data

    def weightless(*arguments):
        return {name: data | {"weights": 0 * data["weights"]} for name, data in real(*arguments).items()}

    monkeypatch.setattr(jm.prediction.history_model, "event_data", weightless)
    with pytest.raises(AssertionError):
        test_equals_brute_force(model, idata, 3, False, None)


def test_nothing_after_the_landmark_matters(model, idata):
    landmarks = pd.Series(np.linspace(1.5, 4, 30), S["id"])
    later = V["t"] > V["id"].map(landmarks)
    changed = V.assign(
        y=V["y"].mask(later, np.inf), dose=V["dose"].mask(later, 50), sick=V["sick"].mask(later, 7)
    )
    options = {"landmark": landmarks, "times": [3, 6], "draws": 20, "random_seed": 1}
    expected = model.predict_event(idata, **options)
    for visits, subjects in (V, S), (changed, S.assign(end=0.1, status="?")), (V[~later].merge(S), None):
        assert model.predict_event(idata, visits=visits, subjects=subjects, **options).equals(expected)
    assert (expected["risk"].sel(time=3)[:, :, landmarks.to_numpy() >= 3] == 0).all()


def test_intervals_are_read_up_to_the_landmark():
    def intervals(later):
        first = S.assign(start=0.0, stop=1.0, died=0, on_drug=S["id"] % 2)
        second = S.assign(start=1.0, stop=S["end"], died=(S["status"] == "dead") * 1, on_drug=later)
        return pd.concat([first, second])[["id", "start", "stop", "died", "on_drug"]]

    event = jm.Event("Surv(start, stop, died) ~ on_drug", data=intervals(1), baseline="exponential")
    model = joint(V, S, event=event)
    values = prior_point(model)[1] | {"death_gamma": [1.0]}
    rate = np.exp(values["death_log_baseline"] - model._spec.events["death"].centre["on_drug"])
    for landmark, on_drug in (0.5, S["id"] % 2), (1.0, 3):
        tables = {"visits": V, "subjects": S, "intervals": intervals(3)}
        found = model.predict_event(as_result(model, [values]), **tables, landmark=landmark, times=[4])
        np.testing.assert_allclose(
            found["survival"][0, 0, :, 0], np.exp(-rate * np.exp(on_drug) * (4 - landmark))
        )


def test_second_patient_compiles_nothing(model, idata, monkeypatch):
    model.predict_event(idata, visits=V[:4], subjects=S[:1], landmark=2, times=[3], draws=5)
    monkeypatch.setattr(pytensor, "function", None)
    with numba.core.event.install_recorder("numba:compile") as compilations:
        found = model.predict_event(
            idata, visits=V[8:9], subjects=S[2:3], landmark=4, times=[5, 6], draws=5
        )
    assert found["risk"].shape == (1, 5, 1, 2, 2)
    assert not compilations.buffer


def test_batches_join_up(model, idata, monkeypatch):
    options = {"landmark": 2, "times": [6], "draws": 400}
    whole = model.predict_event(idata, **options, random_seed=1)["risk"]
    monkeypatch.setattr(jm.prediction.predictor, "BATCH", 7)
    assert_mean(
        model.predict_event(idata, **options, random_seed=2, progressbar=False)["risk"] - whole, 0
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"times": [30]}, "does not extrapolate"),
        ({"times": [1]}, "count from the time origin"),
        ({"landmark": 0.0}, "before entry"),
        ({"landmark": [2, 3]}, "one per subject id"),
        ({"landmark": {1: 2.0}}, r"no value for subjects \[2"),
        ({"subjects": S.assign(arm="c")}, r"strata \['c'\] were not fitted"),
        ({"subjects": S.drop(columns="arm")}, "'arm' .* not found"),
        ({"visits": V.assign(t=V["t"] + 2.5)}, "'dose' has no value"),
        ({"visits": V.assign(sick=2)}, "not 0 or 1"),
        ({"scenario": {"doze": 1}}, "Unknown covariate"),
    ],
)
def test_refusals(model, idata, options, message):
    with pytest.raises(ValueError, match=message):
        model.predict_event(idata, **{"visits": V, "subjects": S, "landmark": 2, "times": [5]} | options)


def test_added_terms_of_the_effects_are_refused():
    model = joint(V, S)
    with model.pymc as pymc:
        pm.Normal("extra", pymc["b"][:, 0], observed=np.zeros(30))
    idata = as_result(model, [prior_point(model)[1]])
    with pytest.raises(jm.ModelError, match="ignore \\['extra'\\]"):
        model.predict_event(idata, landmark=2, times=[3])


def extended(add):
    """A model whose b has a normal posterior, with an addition; and that posterior without it."""
    model = joint(
        V, S, "y ~ 1 + (1 | id)", jm.Event("Surv(end, status == 'dead') ~ 1", baseline="exponential")
    )
    with model.pymc as pymc:
        add(pymc["b"][:, 0])
    values = {"y_beta": [1.0], "y_sigma": 2.0, "random_sd": [1.0], "random_corr": [[1.0]]}
    idata = as_result(model, [values | {"death_log_baseline": -2.0}] * 1000)
    idata.posterior["spread"] = 0 * idata.posterior["y_sigma"] + 0.5
    precision, pull = 1 + 4 / 2.0**2, (V["y"] - 1).groupby(V["id"]).sum() / 2.0**2
    return model, idata, precision, pull


def test_an_addition_that_treats_subjects_alike_counts_for_new_ones():
    def add(b):
        # With this integrated out, b has another normal factor: N(2 | b, 0.5^2 + 1).
        latent = pm.Normal("latent", b, pm.HalfNormal("spread"), dims="subject")
        pm.Potential("belief", -((latent - 2) ** 2).sum() / 2)

    model, idata, precision, pull = extended(add)
    tables = {"visits": V.query("id == 1").assign(id=99), "subjects": S[:1].assign(id=99)}
    task = {"landmark": S["end"][0], "times": [1], "draws": 250, "random_seed": 1}
    with pytensor.config.change_flags(mode="FAST_COMPILE"):
        value = model.predict_marker(idata, **tables, **task)["value"][:, :, 0, 0, 0]
    precision += 1 / 1.25
    assert_moments(value, 1 + (pull[1] + 2 / 1.25) / precision, precision**-0.5)
    for task in model.sample_posterior_predictive, lambda idata: model.standardised_survival(idata, [1]):
        with pytest.raises(jm.ModelError, match=r"ignore \['latent', 'belief'\]"):
            task(idata)


@pytest.mark.slow
def test_added_data_count_for_the_fitted_subjects():
    extra = np.linspace(-3, 3, 30)
    model, idata, precision, pull = extended(
        lambda b: pm.Normal("extra", b, pm.HalfNormal("spread"), observed=extra)
    )
    b = model.random_effects(idata, ids=[30, 4], draws=None, random_seed=1)
    for who in 30, 4:
        mean = (pull[who] + 4 * extra[who - 1]) / (precision + 4)
        assert_moments(b.sel(subject=who)[..., 0], mean, (precision + 4) ** -0.5)


@pytest.mark.parametrize(
    "term",
    [
        lambda m: -(m["b"][0, 0] ** 2),
        lambda m: -(m["b"][:, 0].mean() ** 2),
        lambda m: m["b"][V["id"] - 1, 1],
        lambda m: -0.5 * m["y_likelihood"],
    ],
    ids=["one subject", "all together", "by visit", "a likelihood"],
)
def test_other_additions_are_refused_for_new_subjects(term):
    model = joint(V, S)
    pm.Potential("extra", term(model.pymc), model.pymc)
    idata = as_result(model, [prior_point(model)[1]])
    with pytest.raises(jm.ModelError, match=r"ignore \['extra'\].*new subjects lack"):
        model.predict_event(idata, visits=V, subjects=S, landmark=2, times=[3])


def test_fitted_curves_and_baseline(model, idata):
    times = np.array([0.5, 2.0, 7.0])
    one = idata.isel(draw=slice(0, 20, 2), missing_dims="ignore")
    baseline = model.baseline_hazard(one, times)["death"].sel(death_stratum="b")
    np.testing.assert_allclose(baseline[0, 0], np.exp(-2.5) * 0.7 * times**-0.3)
    curves = model.fitted_curves(one, times, ids=[3]).isel(subject=0)
    own = V[V["id"] == 3]
    dose = own["dose"].to_numpy()[np.searchsorted(own["t"], times) - 1]
    expected = baseline * np.exp(0.6 * dose + 0.8 * curves["value"].sel(marker="y"))
    np.testing.assert_allclose(curves["hazard"].sel(event="death"), expected, rtol=1e-5)


def test_standardised_survival():
    model = joint(
        V,
        S,
        "y ~ arm + (1 | id)",
        jm.Event(
            "Surv(end, status == 'dead') ~ age + value(y)",
            baseline="exponential",
            centre={"age": 0, "value(y)": 0},
        ),
    )
    values = {"y_beta": [0.5, 1.0], "y_sigma": 1, "random_sd": [0.8], "random_corr": [[1.0]]}
    values |= {"death_gamma": [0.02], "death_alpha": [0.7], "death_log_baseline": -4.0}
    nodes, weights = np.polynomial.hermite_e.hermegauss(30)
    for scenario, treated in (None, (S["arm"] == "b").to_numpy()), ({"arm": "a"}, 0):
        found = model.standardised_survival(
            as_result(model, [values] * 300), [0, 5], scenario, random_seed=1
        )
        rate = np.exp(-4 + 0.02 * S["age"].to_numpy() + 0.7 * (0.5 + treated + 0.8 * nodes[:, None]))
        assert_mean(found["survival"], [1, np.average(np.exp(-5 * rate).mean(1), weights=weights)])


def test_effects_follow_parameters_that_differ_widely():
    """Under a strong association and a weak marker, the effects' posterior ends at a steep wall."""
    event = jm.Event("Surv(end, status == 'dead') ~ shared(y)", baseline="exponential")
    model = joint(V, S, "y ~ 1 + (1 | id)", event)
    base = {"y_beta": [1.0], "y_sigma": 6.0, "random_corr": [[1.0]], "death_log_baseline": -2.0}
    draws = [
        base | {"random_sd": [sd], "death_alpha": [a]}
        for sd, a in [(1, 3), (0.1, -8), (2, -2), (0.5, 0)]
    ]
    found = model.fitted_curves(
        as_result(model, draws * 1000), [1.0], ids=[1, 2], draws=None, random_seed=1
    )
    for k, values in enumerate(draws):
        b = values["random_sd"][0] * np.linspace(-8, 8, 4001)
        hazard = np.exp(-2 + values["death_alpha"][0] * b)
        for subject in S[:2].itertuples():
            weight = stats.norm.pdf(b, 0, values["random_sd"][0]) * np.exp(-hazard * subject.end)
            weight *= hazard ** (subject.status == "dead")
            weight *= stats.norm.pdf(V["y"][V["id"] == subject.id].mean(), 1 + b, 6 / 2)
            own = found.sel(subject=subject.id).isel(draw=slice(k, None, 4))
            assert_mean(own["value"], 1 + np.average(b, weights=weight))
            assert_mean(own["hazard"], np.average(hazard, weights=weight))
            assert own["hazard"].max() * subject.end < 25
