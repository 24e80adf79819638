"""Event times that were rounded to dates, and intervals beside competing events."""

import numpy as np
import pandas as pd
import pytest
from defaults import DESIGNS, build, draw_tables
from scipy.integrate import quad
from support import LIMIT, as_result, joint, log_density, prior_point, trial

import pymc_jm as jm
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.tables import Table
from pymc_jm.data.ties import find_grouping

RNG = np.random.default_rng(0)


def grouping(times, entry=0.0, closing=np.inf):
    everyone = pd.RangeIndex(len(times))
    rows = Table("subjects", pd.DataFrame(index=everyone), everyone.to_numpy(), everyone)
    spells = Spells(rows, entry + 0 * times, entry + np.minimum(times, closing), times <= closing)
    return find_grouping({"death": spells}, ["death"], len(times))


def test_sparse_dates_of_a_regular_schedule_count():
    times = np.ceil(RNG.exponential(1.5, 120) * 4) / 4
    np.testing.assert_allclose(np.diff(grouping(times, closing=6).dates, prepend=0), 0.25)


def test_long_intervals_of_a_schedule_stay_whole():
    dates = np.array([3.0, 6, 12, 24, 36, 60])
    np.testing.assert_allclose(
        grouping(dates[np.searchsorted(dates, RNG.uniform(0, 60, 300))]).dates, dates
    )


def test_a_chance_tie_does_not_shorten_an_interval():
    times = np.r_[np.repeat(365.0 * np.arange(1, 6), [60, 40, 30, 15, 10]), 1800, 1800]
    np.testing.assert_allclose(grouping(times).dates, 365 * np.arange(1, 6))


@pytest.mark.parametrize("days", [3, 14])
def test_visits_a_little_early_or_late(days):
    times = 365 * np.ceil(RNG.exponential(2.5, 800)) + RNG.integers(-days, days + 1, 800)
    found = grouping(times, closing=2220)
    np.testing.assert_allclose(found.dates, 365 * np.arange(1, 7), atol=days)
    assert days * 0.9 <= found.jitter <= 2 * days


def test_a_heap_among_exact_times_is_spread_over_an_interval():
    times = np.minimum(RNG.exponential(1, 500), 1.5)
    found = grouping(times)
    assert found.dates == (1.5,)
    assert found.opens == pytest.approx([min(times[times < 1.5].max(), 1.485)])
    assert found.known_until(np.array([1, 1.499, 1.5])).tolist() == [1, *found.opens, 1.5]


def test_continuous_times_are_never_grouped():
    for size in np.resize([10, 20, 40, 100, 1000], 300):
        assert not grouping(RNG.weibull(RNG.uniform(0.3, 8), size)).events


def test_an_early_peak_by_the_day_is_exact():
    days = np.where(RNG.random(3000) < 0.25, RNG.exponential(10, 3000), RNG.exponential(2e4, 3000))
    assert not grouping(np.ceil(days), closing=1825).events


@pytest.mark.parametrize("count", [1, 4, 13, 25])
@pytest.mark.parametrize("exact", [0, 0.1])
def test_dates_are_found_among_exact_days(count, exact):
    days, dates = np.ceil(RNG.uniform(0, 2190, 800)), np.linspace(0, 2190, count + 1)[1:]
    times = np.where(RNG.random(800) < exact, days, dates[np.searchsorted(dates, days)])
    np.testing.assert_allclose(grouping(times).dates, dates)
    entered = grouping(times, entry=RNG.uniform(1e4, 3e4, 800))
    assert entered.since_entry
    np.testing.assert_allclose(entered.dates, dates)


@pytest.mark.parametrize(
    "times",
    [
        np.ceil(RNG.exponential(1000, 200_000)),
        np.ceil(RNG.exponential(1000, 30)),
        np.array([1.0, 1, 2, 2, 3, 5]),
    ],
    ids=["registry by the day", "few by the day", "chance pairs"],
)
def test_light_ties_are_exact(times):
    assert not grouping(times).events


V, S = trial(40)
DATE = 2 * np.ceil(S["end"] / 2)
TIED = S.assign(end=DATE.where(S["id"] > 3, S["end"]), entry=S["entry"] * 1.3)
TIED["left"] = np.maximum(DATE - 2, TIED["entry"]).where(S["id"] > 3, S["end"])
CAUSES = {"death": "dead", "move": "moved"}


def competing(subjects, left="Surv(entry, end, status == '{}')", **options):
    events = {
        name: jm.Event(f"{left.format(label)} ~ shared(y)", baseline="weibull", **options)
        for name, label in CAUSES.items()
    }
    return joint(V, subjects, "y ~ t + (1 | id)", events)


def rates(v, i, t):
    """Each cause's hazard, and its integral from 0."""
    shape, scale, alpha = (
        np.hstack([v[f"{n}_{p}"] for n in CAUSES]) for p in ("shape", "scale", "alpha")
    )
    cumulative = (t / scale) ** shape * np.exp(alpha * v["b"][i, 0])
    return cumulative * shape / max(t, 1e-300), cumulative


def by_hand(v, weight=lambda i, t: 1.0):
    """Each subject's likelihood, with a weight on the time at which follow-up truly ended."""
    found = []
    for i, row in enumerate(TIED.itertuples()):

        def density(t, i=i, row=row):
            hazards, cumulative = rates(v, i, t)
            survival = np.exp(rates(v, i, row.entry)[1].sum() - cumulative.sum())
            return weight(i, t) * survival * {"dead": hazards[0], "moved": hazards[1]}.get(row.status, 1)

        is_exact = row.status == "alive" or row.left == row.end
        found.append(density(row.end) if is_exact else quad(density, row.left, row.end)[0])
    return np.array(found)


def event_density(model, point):
    return sum(log_density(model, point, f"{name}_likelihood") for name in CAUSES)


def test_grouped_competing_risks_with_delayed_entry():
    model = competing(TIED)
    assert "grouped: 18 events are tied on 4 dates" in repr(model)
    assert "effects_at='entry'" in repr(model)
    point, v = prior_point(model)
    exact = np.log(by_hand(v))
    coarse = np.abs(event_density(model, point) - exact).max()
    model._built.rule.use(8)
    assert coarse < 0.01
    np.testing.assert_allclose(event_density(model, point), exact, atol=1e-4)
    assert np.abs(event_density(competing(TIED, ties="exact"), point) - exact).max() > 0.1


@pytest.mark.parametrize("censored_at", ["left", "end"])
def test_intervals_beside_a_competing_event(censored_at):
    subjects = TIED.copy()
    for label in CAUSES.values():
        is_own = subjects["status"] == label
        other = subjects[censored_at].where(subjects["status"] != "alive", subjects["end"])
        subjects[f"{label}_l"] = subjects["left"].where(is_own, other)
        subjects[f"{label}_r"] = subjects["end"].where(is_own)
    model = competing(subjects, "Surv(entry, {0}_l, {0}_r, type='interval2')")
    point, v = prior_point(model)
    model._built.rule.use(8)
    np.testing.assert_allclose(event_density(model, point), np.log(by_hand(v)), atol=1e-4)
    again = model.simulate(v, n_subjects=300, visit_times=[0, 1, 2, 3], follow_up=4, random_seed=1)
    events = model._built.arguments["events"]
    assert "known only to lie in an interval" in repr(joint(*again, "y ~ t + (1 | id)", events))


def test_residuals_are_expected_within_the_window():
    model = competing(TIED)
    fixed = {name: 0 * x for name, x in model.pymc.initial_point().items() if "alpha" in name}
    v = prior_point(model, **fixed)[1]
    found = model.residuals(as_result(model, [v]), "event").query("event == 'move'")["cox_snell"]

    def exposure(i, t):
        return (rates(v, i, t)[1] - rates(v, i, TIED["entry"][i])[1])[1]

    np.testing.assert_allclose(found, by_hand(v, exposure) / by_hand(v), atol=2e-3)


def test_grouped_recurrences_have_a_residual_for_each_gap():
    first = pd.DataFrame(
        {"id": S["id"], "start": 0.0, "stop": np.resize([1.0, 2], 40), "happened": True}
    )
    second = first.assign(start=first["stop"], stop=8.0, happened=False)
    event = jm.Event(
        "Surv(start, stop, happened) ~ 1",
        data=pd.concat([first, second]),
        recurrent="gap",
        baseline="exponential",
    )
    model = joint(V, S, event=event)
    point, v = prior_point(model)
    expected = np.log(-np.expm1(-v["death_rate"])) - 7 * v["death_rate"]
    np.testing.assert_allclose(log_density(model, point, "death_likelihood"), expected, rtol=1e-6)
    gaps = model.residuals(as_result(model, [v]), "event")
    assert gaps["happened"].tolist() == [True, False] * 40
    np.testing.assert_allclose(gaps["cox_snell"][1::2], (8 - first["stop"]) * v["death_rate"], rtol=1e-6)


def test_a_grouped_model_is_scored_at_its_dates():
    design = DESIGNS["rounded"]
    model = build(design, *draw_tables(design, 0))
    centre = model._spec.events["event"].centre
    truth = {"y_beta": [0, 0.2], "y_sigma": 1.5, "random_sd": [1, 0.25], "random_corr": np.eye(2)}
    truth |= {"event_gamma": [-0.5], "event_alpha": [0.8]}
    level = np.log(0.8) - 0.5 * centre["x"] + 0.8 * centre["value(y)"]
    truth["event_log_baseline"] = np.full(len(model.pymc.coords["event_basis"]), level)
    assessment = model.assess(as_result(model, [truth] * 40), landmark=1.6, horizon=4.4)
    assert assessment.times[[0, -1]].tolist() == [1.5, 3]
    ratio = assessment.score().loc["observed_over_expected", "event"]
    assert abs(ratio["estimate"] - 1) < LIMIT * (ratio["upper"] - ratio["lower"]) / 3.92
    with pytest.raises(jm.DataError, match=r"none lies between 1\.6 and 2\.9"):
        model.assess(as_result(model, [truth]), landmark=1.6, horizon=2.9)
