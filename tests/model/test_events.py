"""Interval censoring, transitions, recurrences, entry and centres, against closed forms.

Baselines are Weibull, and hazards follow `shared(y)`, so that cumulative hazards are explicit.
"""

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from scipy.integrate import dblquad, solve_ivp
from scipy.interpolate import CubicSpline
from support import LIMIT, as_result, joint, log_density, prior_point, trial

import pymc_jm as jm

V, S = trial(12)
LEVEL = "y ~ t + (1 | id)"
DIED = (S["status"] == "dead").to_numpy()
ROWS = "Surv(start, stop, happened) ~ shared(y)"


def weibull(formula, **options):
    return jm.Event(formula, baseline="weibull", **options)


def cumulative(v, name, t, risk=0.0):
    return (np.asarray(t) / v[f"{name}_scale"]) ** v[f"{name}_shape"] * np.exp(risk)


def log_likelihood(v, name, start, stop, happened, risk):
    log_hazard = np.log(cumulative(v, name, stop, risk) * v[f"{name}_shape"] / stop)
    return happened * log_hazard - cumulative(v, name, stop, risk) + cumulative(v, name, start, risk)


def assert_density(model, point, name, expected):
    np.testing.assert_allclose(log_density(model, point, name), expected, rtol=1e-4, atol=1e-4)


def test_interval_left_right_and_exact():
    end = S["end"].to_numpy()
    left, right = end * np.resize([0.6, np.nan, 1, 1], 12), end * np.resize([1, 1, np.inf, 1], 12)
    model = joint(
        V, S.assign(l=left, r=right), LEVEL, weibull("Surv(l, r, type='interval2') ~ shared(y)")
    )
    point, v = prior_point(model)
    risk = v["death_alpha"] * v["b"][:, 0]
    before, after = (np.exp(-cumulative(v, "death", t, risk)) for t in (np.nan_to_num(left), right))
    with np.errstate(divide="ignore"):
        expected = np.where(
            left == right, log_likelihood(v, "death", 0, end, 1, risk), np.log(before - after)
        )
    assert_density(model, point, "death_likelihood", expected)
    with pytest.raises(jm.DataError, match="out of order"):
        joint(V, S.assign(l=end + 1, r=end), LEVEL, "Surv(l, r, type='interval2') ~ 1")


def pieces(*fractions):
    """Each subject's follow-up, cut at these fractions of it."""
    return [
        pd.DataFrame({"id": S["id"], "start": low * S["end"], "stop": high * S["end"]})
        for low, high in zip((0, *fractions), (*fractions, 1), strict=True)
    ]


def recurrent_model(clock):
    first, second, third = pieces(0.3, 0.5)
    rows = pd.concat(
        [
            first.assign(happened=S["id"] % 3 > 0),
            second.assign(happened=True),
            third.assign(happened=False),
        ]
    )
    events = {
        "relapse": weibull(f"{ROWS} + (1 | id)", data=rows, recurrent=clock),
        "death": weibull("Surv(end, status == 'dead') ~ frailty(relapse)"),
    }
    return joint(V, S, LEVEL, events), rows


@pytest.mark.parametrize("clock", ["gap", "calendar"])
def test_recurrent_events_with_a_shared_frailty(clock):
    model, rows = recurrent_model(clock)
    (point, v), who = prior_point(model), rows["id"] - 1
    origin = np.r_[0 * S["end"], 0.3 * S["end"] * (S["id"] % 3 > 0), 0.5 * S["end"]] * (clock == "gap")
    risk = v["relapse_alpha"] * v["b"][who, 0] + v["b"][who, 1]
    by_row = log_likelihood(
        v, "relapse", rows["start"] - origin, rows["stop"] - origin, rows["happened"], risk
    )
    assert_density(model, point, "relapse_likelihood", np.bincount(who, by_row))
    death = log_likelihood(v, "death", 0, S["end"], DIED, v["death_alpha"] * v["b"][:, 1])
    assert_density(model, point, "death_likelihood", death)


def without_effects(model):
    """Values under which the random effects do not matter, and a result that holds them."""
    fixed = {name: 0 * x for name, x in model.pymc.initial_point().items() if "alpha" in name}
    v = prior_point(model, **fixed, random_sd_log__=np.full(len(model.pymc.coords["effect"]), -12.0))[1]
    return v, as_result(model, [v])


def test_next_recurrence_runs_on_the_gap_clock():
    model, rows = recurrent_model("gap")
    v, result = without_effects(model)
    known = {"visits": V[V["id"] == 1], "subjects": S[:1], "intervals": rows[rows["id"] == 1]}
    last = 0.5 * S["end"][0]
    risk = model.predict_event(result, landmark=last + 0.4, times=[last + 2], **known)["risk"].squeeze()
    t = np.linspace(0.4, 2, 2001)
    relapse, death = (h - h[0] for h in (cumulative(v, "relapse", t), cumulative(v, "death", last + t)))
    np.testing.assert_allclose(
        risk, [np.trapezoid(np.exp(-relapse - death), relapse), -np.expm1(-death[-1])], atol=3e-4
    )

    # Simulated gaps are Weibull, whatever came before.
    again = model.simulate(v | {"death_log_baseline": -50}, n_subjects=100, follow_up=60, random_seed=1)
    relapses = again.intervals["relapse"].query("happened")
    before = relapses.groupby("id")["stop"].shift(fill_value=0.0)
    gaps = (relapses["stop"] - before)[before < 20]
    assert stats.kstest(cumulative(v, "relapse", gaps), "expon").pvalue > 1e-5


MOVES = {"fall": ("well", "ill"), "heal": ("ill", "well"), "die": ("ill", "dead")}


def transition_tables():
    first, second, third = pieces(0.3, 0.5)
    falls, heals = S["id"] > 2, S["id"] > 7
    well = first.assign(stop=first["stop"].where(falls, S["end"]), happened=falls)
    ill = second.assign(stop=second["stop"].where(heals, S["end"]))[falls]
    return {
        "fall": pd.concat([well, third[heals].assign(happened=False)]),
        "heal": ill.assign(happened=heals),
        "die": ill.assign(happened=~heals[falls] & DIED[falls]),
    }


def multi_state(tables):
    return joint(
        V, S, LEVEL, {n: weibull(ROWS, data=tables[n], transition=move) for n, move in MOVES.items()}
    )


def test_transitions_and_state_occupation():
    tables = transition_tables()
    model = multi_state(tables)
    point, v = prior_point(model)
    for name, rows in tables.items():
        risk = v[f"{name}_alpha"] * v["b"][rows["id"] - 1, 0]
        by_row = log_likelihood(v, name, rows["start"], rows["stop"], rows["happened"], risk)
        assert_density(model, point, f"{name}_likelihood", np.bincount(rows["id"] - 1, by_row, 12))

    v, result = without_effects(model)

    def forward(t, p):
        fall, heal, die = (cumulative(v, name, t) * v[f"{name}_shape"] / t for name in MOVES)
        return [heal * p[1] - fall * p[0], fall * p[0] - (heal + die) * p[1], die * p[1]]

    # At the landmark, subject 1 is well and has no row of two tables, and subject 5 is ill.
    for subject, state in (1, 0), (5, 1):
        own = {name: table[table["id"] == subject] for name, table in tables.items()}
        known = {"visits": V[V["id"] == subject], "subjects": S[S["id"] == subject], "intervals": own}
        landmark = 0.4 * S["end"][subject - 1]
        predicted = model.predict_event(result, landmark=landmark, times=[7], **known).squeeze()
        exact = solve_ivp(forward, (landmark, 7), np.eye(3)[state], rtol=1e-9, atol=1e-10).y[:, -1]
        np.testing.assert_allclose(
            predicted["occupation"].sel(state=["well", "ill", "dead"]), exact, atol=2e-4
        )
        assert predicted["risk"].sel(event="die") == pytest.approx(1 - predicted["survival"])

    simulated = model.simulate(v, n_subjects=1000, follow_up=5, random_seed=1).intervals
    dead = solve_ivp(forward, (1e-9, 5), [1, 0, 0], rtol=1e-8).y[2, -1]
    assert abs(simulated["die"]["happened"].sum() / 1000 - dead) < LIMIT * np.sqrt(
        dead * (1 - dead) / 1000
    )


def test_impossible_path_is_refused():
    tables = transition_tables()
    with pytest.raises(jm.DataError, match=r"at risk of 'die' is not in state 'ill'.*subjects 3, 4"):
        multi_state(tables | {"die": tables["die"].assign(start=0.1)})


def test_effects_at_the_origin_divide_by_survival_to_entry():
    event = weibull("Surv(entry, end, status == 'dead') ~ shared(y)")
    model = joint(V, S, "y ~ t + (t | id)", event, effects_at="origin")
    point, v = prior_point(
        model, random_sd_log__=np.log([0.8, 0.1]), death_alpha_whitened__=np.array([1.0, 0.5])
    )
    normal = stats.multivariate_normal(cov=v["random_corr"] * np.outer(v["random_sd"], v["random_sd"]))

    def survival(entry, b):
        return np.exp(-cumulative(v, "death", entry, np.dot(b, v["death_alpha"])))

    marginal = [
        dblquad(
            lambda b1, b0, e=e: survival(e, [b0, b1]) * normal.pdf([b0, b1]),
            -5,
            5,
            -0.6,
            0.6,
            epsabs=1e-6,
        )[0]
        for e in S["entry"][:3]
    ]
    expected = np.log(survival(S["entry"][:3], v["b"][:3]) / marginal)
    np.testing.assert_allclose(log_density(model, point, "survival_to_entry")[:3], expected, atol=1e-4)
    assert np.abs(np.log(marginal)).max() > 0.02


def test_centres_shift_the_marker_and_the_hazard():
    subjects = S.assign(site=np.resize([30, 10, 20], 12))
    event = jm.Event("Surv(end, status == 'dead') ~ value(y) + (0 + age | site)", baseline="exponential")
    model = joint(V, subjects, "y ~ t + (1 | id) + (t || site)", event, subject="id")
    (point, v), site = prior_point(model), subjects["site"] // 10 - 1
    level, slope = v["y_beta"][:, None] + v["y_cluster"][:, site] + [v["b"][:, 0], np.zeros(12)]
    who = V["id"] - 1
    by_row = stats.norm.logpdf(V["y"], level[who] + slope[who] * V["t"], v["y_sigma"])
    assert_density(model, point, "y_likelihood", np.bincount(who, by_row))
    rate = v["death_rate"] * np.exp(v["death_alpha"] * level + v["death_cluster"][0, site] * S["age"])
    growth = v["death_alpha"] * slope
    expected = DIED * (np.log(rate) + growth * S["end"]) - rate * np.expm1(growth * S["end"]) / growth
    assert_density(model, point, "death_likelihood", expected)
    unit = v["y_cluster"] / point["y_cluster_whitened__"]
    prior = stats.norm.logpdf(v["y_cluster"], 0, v["y_cluster_sd"][:, None]) + np.log(unit)
    assert_density(model, point, "y_cluster", prior)
    with pytest.raises(jm.DataError, match="group that was not fitted"):
        model.predict_event(
            as_result(model, [v]), visits=V, subjects=subjects.assign(site=4), landmark=1, times=[2]
        )


def test_spline_of_a_value_and_the_residual_sd():
    marker = jm.Marker("y ~ 1 + (1 | id)", sigma="~ (1 | id)")
    formula = "Surv(end, status == 'dead') ~ sd(y) + ns(value(y), knots=[0.5, 1, 1.2, 1.5])"
    model = joint(V, S, marker, jm.Event(formula, baseline="exponential"))
    point, v = prior_point(model, b=np.c_[np.linspace(-1, 1, 12), np.resize([-0.3, 0.1, 0.4], 12)])
    log_rate = np.log(np.where(DIED, np.nan, -log_density(model, point, "death_likelihood") / S["end"]))
    sd = np.exp(v["y_log_sigma_beta"] + v["b"][:, 1])
    curve = (log_rate - np.log(v["death_rate"]) - v["death_alpha"][0] * sd)[~DIED]
    # What is left is a natural spline of the value, and below the first knot the value itself.
    value, knots = (v["y_beta"] + v["b"][:, 0])[~DIED], [0.5, 1, 1.2, 1.5]
    natural = CubicSpline(knots, np.eye(4), bc_type="natural")
    inside = value.clip(0.5, 1.5)
    basis = natural(inside) + natural(inside, 1) * (value - inside)[:, None]
    heights, misfit, rank, _ = np.linalg.lstsq(basis, curve)
    assert (rank, misfit) == (4, pytest.approx(0, abs=1e-10))
    assert heights[0] == pytest.approx(0.5 * v["death_alpha"][1], abs=1e-4)


@pytest.mark.parametrize("shrinkage", ["ridge", "horseshoe"])
def test_shrinkage_priors(shrinkage):
    model = joint(
        V, S, event=jm.Event("Surv(end, status == 'dead') ~ value(y) + slope(y)", shrinkage=shrinkage)
    )
    point, v = prior_point(model)
    scale = v["death_shrinkage"]
    if shrinkage == "horseshoe":
        local = v["death_local_shrinkage"]
        scale = scale * np.sqrt(2.5**2 * local**2 / (2.5**2 + scale**2 * local**2))
    sd = scale / np.sqrt(np.diagonal(model._spec.events["death"].associations.covariance))
    jacobian = np.log(v["death_alpha"] / point["death_alpha_whitened__"])
    assert_density(model, point, "death_alpha", stats.norm.logpdf(v["death_alpha"], 0, sd) + jacobian)
