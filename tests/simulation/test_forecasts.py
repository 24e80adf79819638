"""Forecasts against numerical integration, and their completed tables against the data."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from catalogue import CATALOGUE
from scipy import stats
from scipy.integrate import cumulative_trapezoid, solve_ivp
from support import LIMIT, as_result, joint, log_density, prior_point, trial

import pymc_jm as jm

V, S = trial(40)
S["start"] = np.linspace(0, 2, 40)  # each subject's date of entry
IS_ALIVE = (S["status"] == "alive").to_numpy()
LEVEL = "y ~ t + (1 | id)"
BETA, SIGMA, SD, SHAPE, SCALE, ARM, ALPHA = (1.0, 0.1), 0.6, 0.8, 1.4, 30.0, -1.0, 1.2
UNTIL, DROPOUT, RECRUITS = 14.0, 0.1, pd.DataFrame({"start": np.linspace(9, 15, 25), "arm": "b"})
PLAN = {"enrolled": "start", "ongoing": "status == 'alive'", "dropout": DROPOUT, "random_seed": 1}
B = np.linspace(-5, 5, 201)[:, None] * SD


def weibull(formula, **options):
    return jm.Event(formula, baseline="weibull", **options)


@pytest.fixture(scope="module")
def fitted():
    centre = {"arm[T.b]": 0, "value(y)": 0, "time": 1}
    model = joint(V, S, LEVEL, weibull("Surv(end, status == 'dead') ~ arm + value(y)", centre=centre))
    values = {"y_beta": BETA, "y_sigma": SIGMA, "random_sd": [SD], "random_corr": [[1]]}
    values |= {"death_shape": SHAPE, "death_log_baseline": -SHAPE * np.log(SCALE)}
    return model, as_result(model, [values | {"death_gamma": [ARM], "death_alpha": [ALPHA]}] * 400)


@pytest.fixture(scope="module")
def forecast(fitted):
    model, result = fitted
    return model.forecast(result, UNTIL, recruits=RECRUITS, **PLAN)


def chance_of_death(arm, since, until, visits):
    """For a subject alive at `since`, summed over a grid of its random intercept."""

    def hazard_from(start, stop):
        t = np.linspace(start, stop, 400)
        log_ratio = ARM * (arm == "b") + ALPHA * (BETA[0] + BETA[1] * t + B)
        hazard = SHAPE / SCALE * (t / SCALE) ** (SHAPE - 1) * np.exp(log_ratio)
        return t, hazard, np.exp(-cumulative_trapezoid(hazard, t, initial=0))

    noise = visits["y"].to_numpy() - BETA[0] - BETA[1] * visits["t"].to_numpy() - B
    weights = stats.norm.pdf(B[:, 0], 0, SD) * stats.norm.pdf(noise, 0, SIGMA).prod(axis=1)
    weights *= hazard_from(0, since)[2][:, -1]
    t, hazard, survival = hazard_from(since, max(until, since))
    return np.average(
        np.trapezoid(hazard * survival * np.exp(-DROPOUT * (t - since)), t), weights=weights
    )


@pytest.mark.parametrize("date", [10, UNTIL])
def test_counts_follow_each_subjects_own_history(forecast, date):
    chances = [
        chance_of_death(s.arm, s.end, date - s.start, V[V["id"] == s.id])
        for s in S[IS_ALIVE].itertuples()
    ]
    chances = np.r_[
        chances, [chance_of_death("b", 0, date - start, V[:0]) for start in RECRUITS["start"]]
    ]
    row = forecast.summary([date]).loc["death", date]
    sd = np.sqrt(chances @ (1 - chances))
    assert row["observed"] == 20
    assert abs(row["mean"] - 20 - chances.sum()) < LIMIT * sd / np.sqrt(400)
    assert abs(row["sd"] - sd) < LIMIT * sd / np.sqrt(800)


def test_dates_agree_with_counts_and_mark_extrapolation(forecast):
    counts = forecast.events([7, 11, UNTIL]).sel(event="death")
    date = forecast.date_of(28)
    assert 0 < np.isinf(date).mean() < 1
    assert ((date <= counts["date"]) == (counts >= 28)).all()
    deaths = np.sort((S["start"] + S["end"])[S["status"] == "dead"])
    assert forecast.date_of(3).max() == deaths[2]  # or sooner, as some were last seen before then
    assert forecast.extrapolated_from == pytest.approx(S["start"][IS_ALIVE].min() + S["end"].max())
    assert counts["extrapolated"].to_numpy().tolist() == [False, True, True]
    assert "10 subjects go on, and 20 are recruited" in repr(forecast)


def test_completed_tables_keep_the_data_and_hold_the_forecast(forecast):
    counts, dates = forecast.events([11, UNTIL])[0, :, 0], forecast.date_of(26)[0]
    analyses = forecast.completed(11), forecast.completed(), forecast.completed(events=26)
    noise = []
    for draw, early, late, driven in zip(range(6), *analyses, strict=False):
        deaths = [(own.subjects["status"] == "dead").sum() for own in (early, late, driven)]
        assert deaths[:2] == counts[draw].to_numpy().tolist()
        if forecast.today < dates[draw] < UNTIL:
            assert deaths[2] == 26
            assert (driven.subjects["enrolled"] + driven.subjects["end"]).max() == pytest.approx(
                dates[draw]
            )
        visits, subjects = late
        old = subjects[:40].assign(
            status=subjects["status"].astype(str), arm=subjects["arm"].astype(str)
        )
        columns = ["id", "arm", "end", "status"]
        pd.testing.assert_frame_equal(old[columns][~IS_ALIVE], S[columns][~IS_ALIVE])
        assert (old["end"] > S["end"])[IS_ALIVE].all()
        assert (subjects["arm"][40:] == "b").all()
        assert subjects["arm"].cat.categories.tolist() == ["a", "b"]
        assert len(early.subjects) == 40 + (RECRUITS["start"] < 11).sum()
        assert len(early.visits.merge(visits)) == len(early.visits)
        is_old = visits["t"] <= visits["id"].map(S.set_index("id")["end"])
        np.testing.assert_array_equal(visits[is_old][["id", "t", "y"]], V[["id", "t", "y"]])
        new = visits[~is_old]
        noise += list(
            new["y"] - BETA[0] - BETA[1] * new["t"] - new["id"].map(late.random_effects.iloc[:, 0])
        )
    assert stats.kstest(noise, stats.norm(0, SIGMA).cdf).pvalue > 1e-5


def test_a_tumour_curve_is_simulated_and_forecast():
    """Subjects differ only in their first size, which their two scans give away."""
    first = np.linspace(3, 4.5, 40)
    scans = pd.DataFrame({"id": S["id"].repeat(2), "t": np.tile([0, 1], 40)})

    def size(log_first, t):
        return np.exp(log_first) * (np.exp(-0.8 * t) + np.exp(0.1 * t) - 1)

    scans["y"] = size(first.repeat(2), scans["t"])
    marker = jm.Marker("y ~ stein_fojo(t)", "lognormal")
    event = jm.Event(
        "Surv(end, status == 'dead') ~ area(y)", baseline="loglogistic", centre={"area(y)": 0}
    )
    model = joint(scans, S, marker, event, subject="id")
    v = {
        "y_first_beta": [3.7],
        "y_shrink_beta": [np.log(0.8)],
        "y_grow_beta": [np.log(0.1)],
        "y_sigma": 0.01,
    }
    v |= {"random_sd": [0.5, 1e-4, 1e-4], "random_corr": np.eye(3), "death_alpha": [0.004]}
    v |= {"death_shape": 1.5, "death_log_baseline": -np.log(60)}

    def chance(log_first, since):
        t, times = np.linspace(0, 16, 2001), stats.fisk(1.5, scale=60)
        area = cumulative_trapezoid(size(log_first, t), t, initial=0)
        return -np.expm1(
            -np.trapezoid((t > since) * times.pdf(t) / times.sf(t) * np.exp(0.004 * area), t)
        )

    forecast = model.forecast(as_result(model, [v] * 100), 16, random_seed=1)
    chances = np.array(list(map(chance, first, S["end"])))[S["status"] != "dead"]
    assert abs(forecast.events().mean() - 20 - chances.sum()) < LIMIT * np.sqrt(
        chances @ (1 - chances) / 100
    )
    new = next(forecast.completed()).visits.query("t > 1")
    assert new["t"].max() > 15
    np.testing.assert_allclose(new["y"], size(first[new["id"] - 1], new["t"]), rtol=0.06)

    simulated = model.simulate(v, n_subjects=600, follow_up=16, visit_times=[0, 2], random_seed=1)
    own = 3.7 + simulated.random_effects.iloc[:, 0]
    chances, visits = np.array([chance(log_first, 0) for log_first in own]), simulated.visits
    deaths = (simulated.subjects["status"] == "dead").sum()
    assert abs(deaths - chances.sum()) < LIMIT * np.sqrt(chances @ (1 - chances))
    noise = np.log(visits["y"] / size(visits["id"].map(own), visits["t"]))
    assert stats.kstest(noise, stats.norm(0, 0.01).cdf).pvalue > 1e-5


def cumulative(v, name, t):
    return (np.asarray(t) / v[f"{name}_scale"]) ** v[f"{name}_shape"]


def rows(low, high, happened):
    return S[["id"]].assign(start=low * S["end"], stop=high * S["end"], happened=happened)


ROWS = "Surv(start, stop, happened) ~ 1"


def test_recurrences_go_on_from_the_last_on_the_gap_clock():
    relapses = pd.concat([rows(0, 0.5, True), rows(0.5, 1, False)])
    model = joint(V, S, LEVEL, {"relapse": weibull(ROWS, data=relapses, recurrent="gap")})
    v = prior_point(model, relapse_shape_log__=np.log(2.5))[1]
    forecast = model.forecast(as_result(model, [v] * 8), 50, visit_times=[], random_seed=1)
    first, later = [], []
    for completed in forecast.completed():
        events = completed.intervals["relapse"].query("happened")
        gaps = events.assign(gap=events.groupby("id")["stop"].diff(), n=events.groupby("id").cumcount())
        own = gaps.query("n == 1")["gap"].to_numpy()
        first += list(cumulative(v, "relapse", own) - cumulative(v, "relapse", S["end"] / 2))
        later += list(cumulative(v, "relapse", gaps.query("n == 2")["gap"]))
    assert len(later) == 8 * 40
    assert min(stats.kstest(own, "expon").pvalue for own in (first, later)) > 1e-5


def test_transitions_go_on_from_each_subjects_state():
    is_ill = S["id"] % 2 == 0
    tables = {
        "fall": rows(0, np.where(is_ill, 0.5, 1), is_ill),
        "die": rows(0.5, 1, S["id"] % 4 == 0)[is_ill],
    }
    moves = {"fall": ("well", "ill"), "die": ("ill", "dead")}
    model = joint(V, S, LEVEL, {n: weibull(ROWS, data=tables[n], transition=moves[n]) for n in moves})
    v = prior_point(model)[1]
    forecast = model.forecast(as_result(model, [v] * 100), 12, random_seed=1)

    def forward(t, p):
        fall, die = (cumulative(v, name, t) * v[f"{name}_shape"] / t for name in moves)
        return [-fall * p[0], fall * p[0] - die * p[1], die * p[1]]

    alive = S[S["id"] % 4 > 0].itertuples()
    chances = np.array(
        [solve_ivp(forward, (s.end, 12), np.eye(3)[1 - s.id % 2]).y[2, -1] for s in alive]
    )
    deaths = forecast.events().sel(event="die")
    assert abs(deaths.mean() - 10 - chances.sum()) < LIMIT * np.sqrt(chances @ (1 - chances) / 100)
    completed = next(forecast.completed())
    events = {n: weibull(ROWS, data=completed.intervals[n], transition=moves[n]) for n in moves}
    assert joint(*completed, LEVEL, events)._spec.spells["die"].happened.sum() == deaths[0, 0]
    with pytest.raises(jm.FormulaError, match="Say which"):
        forecast.date_of(5)


DIED = S["status"] == "dead"
SPLIT = pd.concat([rows(0, 0.5, False).assign(on=0), rows(0.5, 1, DIED).assign(on=S["id"] % 3)])
DESIGNS = {
    "competing, delayed entry": {
        "event": {
            "death": jm.Event(
                "Surv(entry, end, status == 'dead') ~ dose + value(y)", baseline="lognormal"
            ),
            "move": jm.Event("Surv(entry, end, status == 'moved') ~ age", baseline="loglogistic"),
        }
    },
    "interval-censored": {
        "subjects": S.assign(left=S["end"] * np.where(DIED, 0.8, 1), right=S["end"].where(DIED)),
        "event": weibull("Surv(left, right, type='interval2') ~ slope(y)"),
    },
    "intervals, tables by marker, text ids": {
        "visits": dict.fromkeys(["y", "sick"], V.assign(id=V["id"].map("p{}".format))),
        "subjects": S.assign(id=S["id"].map("p{}".format)),
        "marker": {"y": LEVEL, "sick": jm.Marker("sick ~ arm + (1 | id)", "bernoulli")},
        "event": weibull(
            "Surv(start, stop, happened) ~ on", data=SPLIT.assign(id=SPLIT["id"].map("p{}".format))
        ),
    },
}


@pytest.mark.parametrize("name", DESIGNS)
def test_completed_tables_can_be_fitted_again(name):
    design = {"visits": V, "subjects": S} | DESIGNS[name]
    design["subjects"] = design["subjects"].rename(columns={"start": "date"})
    model = joint(**design)
    result = as_result(model, [prior_point(model)[1]])
    plan = {"enrolled": "date", "ongoing": True, "recruits": [9, 10, 11], "random_seed": 1}
    forecast = model.forecast(result, 13, **plan)
    completed = next(forecast.completed(12))
    design |= {"visits": completed.visits, "subjects": completed.subjects}
    if completed.intervals:
        design["event"] = weibull(design["event"].formula, data=completed.intervals["death"])
    again = joint(**design)
    assert "43 subjects" in repr(again)
    assert np.isfinite(log_density(again, prior_point(again)[0]))
    counts = [own.happened.sum() for own in again._spec.spells.values()]
    assert counts == forecast.events(12).to_numpy().ravel().tolist()
    assert counts[0] > 20


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"until": 3}, "already reach the date"),
        ({"until": "2027-01-01"}, "one number"),
        ({"enrolled": "begin"}, "'begin' .* was not found"),
        ({"enrolled": pd.Series(pd.Timestamp(2027, 1, 1), S["id"])}, "finite numbers"),
        ({"enrolled": {1: 0.0}}, "no value for subjects"),
        ({"ongoing": "status"}, "true or false"),
        ({"ongoing": "status == 'living'"}, "never is"),
        ({"dropout": -1}, "rate"),
        ({"recruits": 20}, "list of entry dates"),
        ({"recruits": RECRUITS.assign(id=3)}, "already taken"),
        ({"recruits": RECRUITS.assign(sex="f")}, "Unknown covariate"),
        ({"recruits": RECRUITS.assign(arm="c")}, "none of the fitted levels"),
        ({"recruits": RECRUITS.assign(arm=None)}, "'arm' is missing"),
    ],
)
def test_bad_plans(fitted, change, message):
    model, result = fitted
    with pytest.raises((jm.DataError, jm.FormulaError), match=message):
        model.forecast(result, **{"until": UNTIL, "draws": 1} | PLAN | change)


def test_subjects_long_unseen_are_pointed_out(fitted):
    model, result = fitted
    with pytest.warns(jm.DataWarning, match="`ongoing`"):
        model.forecast(result, UNTIL, enrolled="start", draws=1)


def test_a_spline_forecasts_only_within_its_follow_up():
    model = joint(V, S, LEVEL)
    result = as_result(model, [prior_point(model)[1]])
    with pytest.raises(jm.DataError, match="parametric baseline"):
        model.forecast(result, 12)
    forecast = model.forecast(result, 12, follow_up=7, random_seed=1)
    assert forecast.extrapolated_from == np.inf
    ends = next(forecast.completed()).subjects["end"]
    assert (ends <= np.maximum(S["end"], 7)).all()
    assert (ends == 7).any()


@pytest.mark.slow
@pytest.mark.parametrize("name", CATALOGUE)
def test_every_kind_of_model_completes_its_tables(name):
    arguments = CATALOGUE[name](60).arguments
    model = jm.JointModel(**arguments)
    values = prior_point(model)[1] | {"random_sd": np.full(len(model.pymc.coords["effect"]), 0.02)}
    values |= {n: 0.1 * x for n, x in values.items() if n.endswith(("alpha", "cluster"))}
    follow_up = 7 - model._spec.entry.max()  # within the default spline's knots
    plan = {"recruits": [5, 6, 7], "follow_up": follow_up, "dropout": 0.05, "random_seed": 1}
    forecast = model.forecast(as_result(model, [values]), 20, **plan)
    completed = next(forecast.completed())
    events = {
        name: replace(event, data=completed.intervals[name]) if name in completed.intervals else event
        for name, event in arguments["events"].items()
    }
    tables = {"events": events, "visits": completed.visits, "subjects": completed.subjects}
    again = jm.JointModel(**arguments | tables)
    assert len(completed.subjects) == len(arguments["subjects"]) + 3
    assert len(completed.visits) > len(arguments["visits"])
    counts = [own.happened.sum() for own in again._spec.spells.values()]
    assert counts == forecast.events().to_numpy().ravel().tolist()
