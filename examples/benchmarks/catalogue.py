"""One simulated trial, with known parameters, for each family, association and kind of event.

`tests/test_catalogue.py` takes each through every task, and `features.py` times it against nutpie.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pymc as pm
from scipy import stats
from scipy.special import expit
from simulator import Array, Curve, event_times, visit_table

import pymc_jm as jm

LINE = "y ~ t + (t | id)"
DEATH = "Surv(end, dead) ~ x"


class Case(NamedTuple):
    arguments: dict[str, Any]  # of JointModel
    truth: dict[str, float]  # by ArviZ's labels


class Trial:
    """The marker's linear predictor is m(t) = 0.5 + 0.1 t + b0 + b1 t. Columns are one per subject."""

    def __init__(self, n: int) -> None:
        self.rng = rng = np.random.default_rng(1)
        self.x = rng.integers(0, 2, (n, 1))
        self.level, self.slope = rng.normal(0.5, 0.8, (n, 1)), rng.normal(0.1, 0.15, (n, 1))
        self.zero, self.censoring = np.zeros(n), np.minimum(rng.uniform(4, 14, n), 10)
        self.times = np.arange(10) + rng.uniform(0, 0.4, (n, 10)) * (np.arange(10) > 0)

    def m(self, t: Array) -> Array:
        return self.level + self.slope * t

    def noisy(self, m: Array) -> Array:
        return self.rng.normal(m, 0.3)

    def strike(self, risk: Curve, start: Array | None = None, stop: Array | None = None) -> Array:
        start, stop = self.zero if start is None else start, self.censoring if stop is None else stop
        return event_times(
            self.rng, lambda t: -3 + 0.4 * self.x + risk(t), start, np.maximum(stop, start)
        )

    def case(
        self,
        death: Array,
        marker: Any,
        event: Any,
        truth: dict[str, float],
        measured: dict[str, Any] | None = None,
        **columns: Array,
    ) -> Case:
        end = np.minimum(death, self.censoring)
        subjects = {"id": np.arange(len(end)), "x": self.x[:, 0], "end": end, "dead": np.isfinite(death)}
        arguments = {
            "markers": marker if isinstance(marker, dict) else {"y": marker},
            "events": event if isinstance(event, dict) else {"death": event},
            "visits": visit_table(self.times, end, **measured or {"y": self.noisy(self.m(self.times))}),
            "subjects": pd.DataFrame(subjects | columns),
            "time": "t",
            "subject": "id",
        }
        usual = {"y_beta[t]": 0.1, "random_sd[y: Intercept]": 0.8, "death_gamma[x]": 0.4}
        return Case(arguments, usual | truth)


def family(marker: jm.Marker, draw: Callable, truth: dict[str, float], n: int) -> Case:
    trial = Trial(n)
    size = trial.rng.integers(4, 12, trial.times.shape)
    measured = {"y": draw(trial.rng, trial.m(trial.times), size), "size": size}
    truth = {"y_beta[Intercept]": 0.5, "death_alpha[value(y)]": 0.8} | truth
    return trial.case(
        trial.strike(lambda t: 0.8 * trial.m(t)), marker, f"{DEATH} + value(y)", truth, measured
    )


def negative_binomial(rng: np.random.Generator, m: Array, size: Array) -> Array:
    return rng.poisson(np.exp(m) * rng.gamma(4, 1 / 4, m.shape))


def inflated(draw: Callable) -> Callable:
    return lambda rng, m, size: draw(rng, m, size) * (rng.random(m.shape) > 0.25)


def proportion(rng: np.random.Generator, m: Array, size: Array) -> Array:
    return rng.beta(20 * expit(m), 20 * expit(-m))


LOGISTIC = jm.Family(
    lambda m, s: pm.Logistic.dist(m, s), {"s": pm.HalfNormal.dist(1)}, mean=lambda m, s: m
)
# name: (the marker's options, a function of (rng, m, size) that measures, true parameters)
FAMILIES: dict[str, tuple[dict[str, Any], Callable, dict[str, float]]] = {
    "student_t": (
        {},
        lambda rng, m, _: m + 0.3 * rng.standard_t(4, m.shape),
        {"y_sigma": 0.3, "y_nu": 4},
    ),
    "binomial": ({"trials": "size"}, lambda rng, m, size: rng.binomial(size, expit(m)), {}),
    "negative_binomial": ({}, negative_binomial, {"y_shape": 4}),
    "gamma": ({}, lambda rng, m, _: rng.gamma(8, np.exp(m) / 8), {"y_shape": 8}),
    "beta": ({}, proportion, {"y_precision": 20}),
    "beta_binomial": (
        {"trials": "size"},
        lambda rng, m, size: rng.binomial(size, proportion(rng, m, size)),
        {"y_precision": 20},
    ),
    "ordinal": (
        {},
        lambda rng, m, _: 1 + np.digitize(rng.logistic(m), [0, 1, 2.5]),
        {"y_gaps[2.0]": 1, "y_gaps[3.0]": 1.5},
    ),
    "zero_inflated_poisson": ({}, inflated(lambda rng, m, _: rng.poisson(np.exp(m))), {"y_zero": 0.25}),
    "zero_inflated_negative_binomial": ({}, inflated(negative_binomial), {"y_zero": 0.25, "y_shape": 4}),
    "hurdle_lognormal": (
        {},
        inflated(lambda rng, m, _: rng.lognormal(m, 0.3)),
        {"y_zero": 0.25, "y_sigma": 0.3},
    ),
    "detection_limits": (
        {"family": "gaussian", "lower": 0, "upper": 2.5},
        lambda rng, m, _: rng.normal(m, 0.3).clip(0, 2.5),
        {"y_sigma": 0.3},
    ),
    "offset": (
        {"family": "poisson", "formula": f"{LINE} + offset(log(size))"},
        lambda rng, m, size: rng.poisson(size * np.exp(m)),
        {},
    ),
    "own_family": ({"family": LOGISTIC}, lambda rng, m, _: rng.logistic(m, 0.2), {"y_s": 0.2}),
}


def variability(n: int) -> Case:
    trial = Trial(n)
    sd = np.exp(-1 + 0.3 * trial.x + trial.rng.normal(0, 0.4, (n, 1)))
    truth = {"y_log_sigma_beta[x]": 0.3, "random_sd[y_log_sigma: Intercept]": 0.4}
    truth |= {"death_alpha[value(y)]": 0.8, "death_alpha[sd(y)]": 1.5}
    death = trial.strike(lambda t: 0.8 * trial.m(t) + 1.5 * (sd - 0.4))
    marker, measured = (
        jm.Marker(LINE, sigma="~ x + (1 | id)"),
        {"y": trial.rng.normal(trial.m(trial.times), sd)},
    )
    return trial.case(death, marker, f"{DEATH} + value(y) + sd(y)", truth, measured)


def association(terms: str, risk: Callable, alphas: dict[str, float], n: int, **options: Any) -> Case:
    trial = Trial(n)
    truth = {f"death_alpha[{label}]": alpha for label, alpha in alphas.items()}
    return trial.case(
        trial.strike(partial(risk, trial)), LINE, jm.Event(f"{DEATH} + {terms}", **options), truth
    )


def weighted_area(trial: Trial, t: Array) -> Array:
    rate = np.log(2) / 1.5
    weight = -np.expm1(-rate * t) / rate
    return trial.level * weight + trial.slope * (t - weight) / rate


# name: (terms, the true log hazard ratio as a function of (trial, t), true alphas)
ASSOCIATIONS: dict[str, tuple[str, Callable, dict[str, float]]] = {
    "change": (
        "change(y, window=2)",
        lambda c, t: 2.5 * c.slope * np.minimum(t, 2),
        {"change(y, window=2)": 2.5},
    ),
    "weighted_area": (
        "area(y, half_life=1.5)",
        lambda c, t: 0.4 * weighted_area(c, t),
        {"area(y, half_life=1.5)": 0.4},
    ),
    "expit": ("expit(value(y))", lambda c, t: 4 * expit(c.m(t)) - 2, {"expit(value(y))": 4}),
    "polynomial": (
        "value(y) + I(value(y)^2)",
        lambda c, t: -0.5 * c.m(t) + 0.5 * c.m(t) ** 2,
        {"value(y)": -0.5, "I(value(y)**2)": 0.5},
    ),
    "spline": (
        "ns(value(y), df=3)",
        lambda c, t: 0.8 * c.m(t),
        {"ns(value(y), df=3)[1]": 0.8, "ns(value(y), df=3)[2]": 0, "ns(value(y), df=3)[3]": 0},
    ),
    "time_varying": (
        "value(y) + value(y):t",
        lambda c, t: (1.6 - 0.12 * t) * c.m(t),
        {"value(y)": 1.6, "value(y):t": -0.12},
    ),
}
SPARSE = (
    "value(y) + slope(y) + value(y):x + slope(y):x",
    lambda c, t: 0.8 * c.m(t),
    {"value(y)": 0.8, "slope(y)": 0},
)


def acceleration(n: int) -> Case:
    trial = Trial(n)
    bend = trial.rng.normal(0, 0.06, (n, 1))
    measured = {"y": trial.noisy(trial.m(trial.times) + bend * trial.times**2)}
    marker, death = "y ~ t + I(t^2) + (t + I(t^2) | id)", trial.strike(lambda t: 0.5 + 10 * 2 * bend)
    return trial.case(
        death, marker, f"{DEATH} + acceleration(y)", {"death_alpha[acceleration(y)]": 10}, measured
    )


def product(n: int) -> Case:
    trial = Trial(n)
    other = trial.rng.normal(0, 1, (n, 1))
    measured = {"y": trial.noisy(trial.m(trial.times)), "z": trial.noisy(other + 0 * trial.times)}
    death = trial.strike(lambda t: (0.6 + 0.5 * other) * trial.m(t))
    truth = {
        "death_alpha[value(y)]": 0.6,
        "death_alpha[value(z)]": 0,
        "death_alpha[value(y):value(z)]": 0.5,
    }
    return trial.case(
        death, {"y": LINE, "z": "z ~ 1 + (1 | id)"}, f"{DEATH} + value(y) * value(z)", truth, measured
    )


def gompertz(n: int) -> Case:
    trial = Trial(n)
    death = trial.strike(lambda t: -0.6 + 0.15 * t + 0.8 * trial.m(t))
    truth = {"death_shape": 0.15, "death_intercept": -3.6, "death_alpha[value(y)]": 0.8}
    return trial.case(death, LINE, jm.Event(f"{DEATH} + value(y)", baseline="gompertz"), truth)


def peaked(baseline: str, distribution: Any, shape: float, n: int) -> Case:
    """The baseline is that of a subject with x = 0 and a marker of 0.5."""
    trial, times = Trial(n), distribution(shape, scale=9)
    death = trial.strike(lambda t: 3 + times.logpdf(t) - times.logsf(t) + 0.8 * (trial.m(t) - 0.5))
    truth = {"death_shape": shape, "death_scale": 9, "death_alpha[value(y)]": 0.8}
    event = jm.Event(f"{DEATH} + value(y)", baseline=baseline, centre={"x": 0, "value(y)": 0.5})
    return trial.case(death, LINE, event, truth)


def interval_censored(n: int) -> Case:
    """Events are seen at every second visit, so those before the first are left-censored."""
    trial = Trial(n)
    death = trial.strike(lambda t: 0.8 * trial.m(t))
    checks = np.minimum(np.c_[trial.times[:, 2::2], trial.censoring], trial.censoring[:, None])
    right = np.where(checks >= death[:, None], checks, np.inf).min(axis=1)
    left = np.where(checks < death[:, None], checks, -np.inf).max(axis=1)
    event = "Surv(left, right, type='interval2') ~ x + value(y)"
    return trial.case(right, LINE, event, {"death_alpha[value(y)]": 0.8}, left=left, right=right)


def rows(start: Array, stop: Array, happened: Array) -> pd.DataFrame:
    table = pd.DataFrame(
        {"id": np.arange(len(start)), "start": start, "stop": stop, "happened": happened}
    )
    return table[start < stop]


def multi_state(n: int) -> Case:
    trial = Trial(n)
    ill, direct = (
        trial.strike(lambda t: 0.3 + 0.6 * trial.m(t)),
        trial.strike(lambda t: 0.3 * trial.m(t)),
    )
    leaves = np.min([ill, direct, trial.censoring], axis=0)
    late = np.where(ill < direct, trial.strike(lambda t: 0.5 + 0.8 * trial.m(t), leaves), np.inf)
    end = np.where(ill < direct, np.minimum(late, trial.censoring), leaves)
    tables = {
        "illness": (("well", "ill"), rows(trial.zero, leaves, ill < direct)),
        "death": (("well", "dead"), rows(trial.zero, leaves, direct < ill)),
        "late_death": (("ill", "dead"), rows(leaves, end, np.isfinite(late))),
    }
    formula = "Surv(start, stop, happened) ~ x + value(y)"
    events = {
        name: jm.Event(formula, data=data, transition=move) for name, (move, data) in tables.items()
    }
    truth = {
        f"{name}_alpha[value(y)]": alpha for name, alpha in zip(events, [0.6, 0.3, 0.8], strict=True)
    }
    return trial.case(np.where(ill < direct, late, direct), LINE, events, truth)


def recurrent(clock: str, n: int) -> Case:
    trial = Trial(n)
    frailty, now, pieces = trial.rng.normal(0, 0.7, (n, 1)), trial.zero, []
    death = trial.strike(lambda t: 0.8 * trial.m(t) + 0.6 * frailty)
    end = np.minimum(death, trial.censoring)

    def risk(t: Array) -> Array:
        since = now[:, None] if clock == "gap" else 0
        return 1.8 - 0.15 * (t - since) + 0.4 * trial.m(t) + frailty

    while (now < end).any():
        following = trial.strike(risk, now, end)
        pieces.append(rows(now, now := np.minimum(following, end), np.isfinite(following)))
    formula = "Surv(start, stop, happened) ~ x + value(y) + (1 | id)"
    events = {
        "relapse": jm.Event(formula, data=pd.concat(pieces), recurrent=clock),
        "death": f"{DEATH} + value(y) + frailty(relapse)",
    }
    truth = {"relapse_alpha[value(y)]": 0.4, "random_sd[relapse: frailty]": 0.7}
    return trial.case(death, LINE, events, truth | {"death_alpha[frailty(relapse)]": 0.6})


def from_origin(n: int) -> Case:
    """Those who die before entry are never seen, so the rest have lower markers than the population."""
    trial = Trial(n * 3 // 2)
    entry, death = trial.rng.uniform(0, 4, len(trial.zero)), trial.strike(lambda t: 1.2 * trial.m(t))
    event, truth = (
        "Surv(entry, end, dead) ~ x + value(y)",
        {"y_beta[Intercept]": 0.5, "death_alpha[value(y)]": 1.2},
    )
    arguments, truth = trial.case(death, LINE, event, truth, entry=entry)
    visits, who = arguments["visits"], arguments["visits"]["id"]
    seen = {
        "visits": visits[(death > entry)[who] & (visits["t"] >= entry[who])],
        "subjects": arguments["subjects"][death > entry],
    }
    return Case(arguments | seen | {"effects_at": "origin"}, truth)


def centres(n: int) -> Case:
    trial = Trial(n)
    centre = np.arange(n) % 15
    shift, hazard = trial.rng.normal(0, 0.5, (2, 15))[:, centre, None]
    trial.level += shift
    death, move = trial.strike(lambda t: 0.8 * trial.m(t) + hazard), trial.strike(lambda t: 0 * t)
    events = {
        "death": "Surv(end, status == 1) ~ x + value(y) + (1 | centre)",
        "move": "Surv(end, status == 2) ~ x + (1 | centre)",
    }
    truth = {
        "y_cluster_sd[Intercept]": 0.5,
        "death_cluster_sd[Intercept]": 0.5,
        "death_alpha[value(y)]": 0.8,
    }
    columns = {"centre": centre, "status": 1 * (death < move) + 2 * (move < death)}
    return trial.case(np.minimum(death, move), f"{LINE} + (1 | centre)", events, truth, **columns)


def stein_fojo(t: Array, first: Array, shrink: Array, grow: Array) -> Array:
    return np.exp(first) * (np.exp(-np.exp(shrink) * t.clip(0)) + np.exp(np.exp(grow) * t) - 1)


def generalised_stein_fojo(t: Array, first: Array, share: Array, shrink: Array, grow: Array) -> Array:
    dying = expit(share) * (t >= 0)
    return np.exp(first) * (dying * np.exp(-np.exp(shrink) * t) + (1 - dying) * np.exp(np.exp(grow) * t))


def claret_bruno(t: Array, first: Array, shrink: Array, resist: Array, grow: Array) -> Array:
    killed = np.exp(shrink) / np.exp(resist) * (1 - np.exp(-np.exp(resist) * t)) * (t >= 0)
    return np.exp(first + np.exp(grow) * t - killed)


def emax(t: Array, first: Array, effect: Array, half: Array) -> Array:
    return first + (t >= 0) * effect * t / (np.exp(half) + t)


def logistic(t: Array, limit: Array, rate: Array, middle: Array) -> Array:
    return np.exp(limit) / (1 + np.exp(np.exp(rate) * (middle - t)))


# name: (the curve, its noise, each parameter's mean and SD). The last one differs by x.
CURVES: dict[str, tuple[Callable, str, dict[str, tuple[float, float]]]] = {
    f.__name__: (f, noise, parameters)
    for f, noise, parameters in [
        (stein_fojo, "proportional", {"first": (4, 0.4), "shrink": (-0.5, 0.4), "grow": (-2.3, 0.4)}),
        (
            generalised_stein_fojo,
            "lognormal",
            {"first": (4, 0.4), "share": (0.5, 0.5), "shrink": (0, 0.4), "grow": (-1.9, 0.4)},
        ),
        (
            claret_bruno,
            "lognormal",
            {"first": (4, 0.4), "shrink": (-0.2, 0.3), "resist": (-0.5, 0.3), "grow": (-1.8, 0.4)},
        ),
        (emax, "gaussian", {"first": (80, 15), "effect": (-50, 15), "half": (0.5, 0.4)}),
        (logistic, "additive_proportional", {"limit": (4.4, 0.4), "rate": (0, 0.3), "middle": (3, 0.8)}),
    ]
}
NOISES: dict[str, tuple[Callable, dict[str, float]]] = {
    "gaussian": (lambda m, e: m + 2 * e, {"y_sigma": 2}),
    "lognormal": (lambda m, e: m * np.exp(0.08 * e), {"y_sigma": 0.08}),
    "proportional": (lambda m, e: m * (1 + 0.08 * e), {"y_sigma": 0.08}),
    "additive_proportional": (lambda m, e: m + np.hypot(1, 0.06 * m) * e, {"y_sigma": 1, "y_cv": 0.06}),
}


def curve(name: str, kind: str, n: int) -> Case:
    """The hazard follows the curve's value, or its last parameter."""
    trial = Trial(n)
    function, noise, moments = CURVES[name]
    own = {p: trial.rng.normal(mean, sd, (n, 1)) for p, (mean, sd) in moments.items()}
    *_, (last, (mean, sd)) = moments.items()
    own[last] -= 0.2 * trial.x
    if kind == "value":
        term, alpha = "value(y)", 0.03
        death = trial.strike(lambda t: alpha * (function(t, **own) - 50))
    else:
        term, alpha = f"parameter(y, {last})", 1.5 / sd
        death = trial.strike(lambda t: 0.3 + alpha * (own[last] - mean))
    noisy, truth = NOISES[noise]
    measured = {"y": noisy(function(trial.times, **own), trial.rng.normal(size=trial.times.shape))}
    truth = truth | {f"death_alpha[{term}]": alpha, "death_gamma[x]": 0.4, f"y_{last}_beta[x]": -0.2}
    for p, (mean, sd) in moments.items():
        truth |= {f"y_{p}_beta[Intercept]": mean, f"random_sd[y_{p}: Intercept]": sd}
    marker = jm.Marker(f"y ~ {name}(t)", noise, parameters={last: "x + (1 || id)"})
    return Case(trial.case(death, marker, f"{DEATH} + {term}", {}, measured).arguments, truth)


CATALOGUE: dict[str, Callable[[int], Case]] = {
    **{
        name: partial(family, jm.Marker(**{"formula": LINE, "family": name} | options), draw, truth)
        for name, (options, draw, truth) in FAMILIES.items()
    },
    **{name: partial(association, *parts) for name, parts in ASSOCIATIONS.items()},
    **{name: partial(association, *SPARSE, shrinkage=name) for name in ("ridge", "horseshoe")},
    "loglogistic_baseline": partial(peaked, "loglogistic", stats.fisk, 1.8),
    "lognormal_baseline": partial(peaked, "lognormal", stats.lognorm, 1.1),
    **{f"recurrent_{clock}": partial(recurrent, clock) for clock in ("gap", "calendar")},
    **{
        f.__name__: f
        for f in (
            variability,
            acceleration,
            product,
            gompertz,
            interval_censored,
            multi_state,
            from_origin,
            centres,
        )
    },
    **{
        f"{name}_{kind}": partial(curve, name, kind)
        for name in CURVES
        for kind in ("value", "parameter")
    },
}
