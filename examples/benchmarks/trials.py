"""Do the intervals of `treatment_effect` cover the truth, in trials with informative drop-out?

    python examples/benchmarks/trials.py [--trials 100] [--subjects 240] [--out trials.csv]

It appends to the file, and a second call goes on from there. The trials and the truth come from a
simulator that shares no code with the package.
"""

import argparse
import time
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

import pymc_jm as jm

type Array = np.ndarray

# Each arm's change in the marker's slope, and in the log hazard of death.
ARMS = {"control": (0.0, 0.0), "both": (-0.25, -0.4), "direct": (0.0, -0.5), "indirect": (-0.3, 0.0)}
# The log hazard at a marker of 0, its rise with the marker, and that for the old.
HAZARDS = {"death": (-3.4, 0.8, 0.5), "drop_out": (-3.2, 0.7, 0.0)}
INTERCEPT, SLOPE, OLD = 1.0, 0.2, 0.4
SD, CORRELATION, SIGMA = np.array([0.8, 0.25]), np.array([[1, 0.3], [0.3, 1]]), 0.4
TIMES, VISITS = [2.0, 4.0], np.arange(0, 5, 0.5)
KEYS = ["quantity", "outcome", "level", "time"]


class People:
    """With all their luck drawn beforehand, so that each can be given any arm."""

    def __init__(self, old: Array, rng: np.random.Generator) -> None:
        b = SD * rng.multivariate_normal([0, 0], CORRELATION, len(old))
        self.old, self.level, self.slope = old, INTERCEPT + OLD * old + b[:, 0], SLOPE + b[:, 1]
        self.luck = rng.exponential(size=(len(HAZARDS), len(old)))

    def marker(self, slope: Array | float, t: Array | float) -> Array:
        return self.level + (self.slope + slope) * t

    def hazards(self, slope: Array | float, direct: Array | float, t: float) -> Array:
        logs = [a + rise * self.marker(slope, t) + old * self.old for a, rise, old in HAZARDS.values()]
        return np.exp([logs[0] + direct, logs[1]])

    def outcomes(self, slope: Array | float, direct: Array | float) -> tuple[Array, Array]:
        """The first event's time and kind. Under a straight line a hazard is Gompertz's."""
        growth = np.array([rise * (self.slope + slope) for _, rise, _ in HAZARDS.values()])
        with np.errstate(invalid="ignore"):
            times = np.log1p(self.luck * growth / self.hazards(slope, direct, 0)) / growth
        times[np.isnan(times)] = np.inf  # a falling hazard may never get there
        return times.min(axis=0), times.argmin(axis=0)


def simulate(count: int, rng: np.random.Generator) -> tuple[pd.DataFrame, pd.DataFrame]:
    arm, old = np.arange(count) % len(ARMS), np.arange(count) // len(ARMS) % 2
    slope, direct = np.array(list(ARMS.values()))[arm].T
    people = People(old, rng)
    when, cause = people.outcomes(slope, direct)
    end = np.minimum(when, rng.uniform(3.5, 5.5, count))
    status = np.where(end == when, np.array(list(HAZARDS))[cause], "censored")
    arms = pd.Categorical.from_codes(arm, list(ARMS))
    subjects = pd.DataFrame({"id": range(count), "arm": arms, "old": old, "end": end, "status": status})
    y = people.marker(slope, VISITS[:, None]).T + rng.normal(0, SIGMA, (count, len(VISITS)))
    who, visit = np.nonzero(np.less.outer(VISITS, end).T)
    return pd.DataFrame({"id": who, "t": VISITS[visit], "y": y[who, visit]}), subjects


def build(visits: pd.DataFrame, subjects: pd.DataFrame, baseline: str = "spline") -> jm.JointModel:
    events = {
        "death": "Surv(end, status == 'death') ~ arm + old + value(y)",
        "drop_out": "Surv(end, status == 'drop_out') ~ value(y)",
    }
    return jm.JointModel(
        {"y": "y ~ t + old + t:arm + (t | id)"},
        {name: jm.Event(formula, baseline=baseline) for name, formula in events.items()},
        visits=visits,
        subjects=subjects,
        time="t",
    )


def true_values(model: jm.JointModel) -> dict[str, Any]:
    """The parameters of `build`'s model with exponential baselines."""
    slopes, directs = np.array(list(ARMS.values()))[1:].T
    values = {"y_beta": np.r_[INTERCEPT, SLOPE, OLD, slopes], "y_sigma": SIGMA}
    values |= {"random_sd": SD, "random_corr": CORRELATION}
    values["death_gamma"] = np.r_[directs, HAZARDS["death"][2]]
    for name, (at_zero, rise, _) in HAZARDS.items():
        values[f"{name}_alpha"] = np.array([rise])
        values[f"{name}_log_baseline"] = at_zero + model._spec.events[name].centring(values)
    return values


def _measures(people: People, slope: float, direct: float) -> dict[tuple[str, str, float], float]:
    when, cause = people.outcomes(slope, direct)
    at_risk = np.empty(len(when))
    at_risk[when.argsort()] = np.arange(len(when), 0, -1)
    found = {}
    for t in TIMES:
        hazards = people.hazards(slope, direct, t)[:, when > t].mean(axis=1)
        kinds = {name: (cause == k, hazards[k]) for k, name in enumerate(HAZARDS)}
        for name, (is_kind, hazard) in (kinds | {"(any)": (True, hazards.sum())}).items():
            had = is_kind & (when <= t)
            found["risk_difference", name, t] = found["risk_ratio", name, t] = had.mean()
            found["hazard_ratio", name, t] = hazard
            found["cumulative_hazard_ratio", name, t] = (1 / at_risk[had]).sum()  # Nelson-Aalen
            found["restricted_mean_difference", name, t] = (when[had] - t).sum() / len(when)
    return found


def brute_force(old: Array, rng: np.random.Generator) -> pd.Series:
    """Every estimand, by counting what happens to the same people in each arm."""
    people, found = People(old, rng), {}
    control = _measures(people, 0, 0)
    for level, (slope, direct) in list(ARMS.items())[1:]:
        for t in TIMES:
            for name, summary in ("marker_difference", np.mean), ("marker_median_difference", np.median):
                found[name, "y", level, t] = summary(people.marker(slope, t)) - summary(
                    people.marker(0, t)
                )
        treated, crossed = _measures(people, slope, direct), _measures(people, 0, direct)
        parts = {"": (treated, control), "direct_": (crossed, control), "indirect_": (treated, crossed)}
        for part, (new, base) in parts.items():
            for key in control:
                quantity, name, t = key
                is_ratio = quantity.endswith("ratio")
                found[part + quantity, name, level, t] = (
                    new[key] / base[key] if is_ratio else new[key] - base[key]
                )
    return pd.Series(found, name="truth").rename_axis(KEYS)


def one_trial(seed: int, count: int) -> pd.DataFrame:
    started = time.process_time()
    visits, subjects = simulate(count, np.random.default_rng(seed))
    model = build(visits, subjects)
    idata = model.fit(
        500, chains=2, cores=1, random_seed=seed, quiet=True, compute_convergence_checks=False
    )
    table = model.treatment_effect(idata, "arm", TIMES, draws=400, random_seed=seed).reset_index()
    # What a comparison of those still in the trial gives.
    last = visits[visits["t"] == TIMES[-1]].merge(subjects).groupby("arm", observed=True)["y"]
    for level in list(ARMS)[1:]:
        test = stats.ttest_ind(last.get_group(level), last.get_group("control"), equal_var=False)
        difference = last.mean()[level] - last.mean()["control"]
        row = "completers_difference", "y", level, TIMES[-1], difference, np.nan
        table.loc[len(table)] = *row, *test.confidence_interval()
    shares = {
        "dropped": (subjects["status"] == "drop_out").mean(),
        "died": (subjects["status"] == "death").mean(),
    }
    r_hat = model.summary(idata)["r_hat"].max()
    return table.assign(seed=seed, **shares, r_hat=r_hat, seconds=time.process_time() - started)


def report(results: pd.DataFrame) -> None:
    truth = brute_force(np.arange(2_000_000) % 2, np.random.default_rng(0))
    naive = truth[["marker_difference"]].rename({"marker_difference": "completers_difference"})
    rows = results.join(pd.concat([truth, naive]), on=KEYS)
    rows["covers"] = rows["truth"].between(rows["lower"], rows["upper"])
    rows["error"] = rows["mean"] - rows["truth"]
    rows["is_null"] = rows["truth"] == rows["quantity"].str.endswith("ratio")
    trials = rows.groupby("seed")[["dropped", "died", "r_hat", "seconds"]].first()
    print(trials.describe().round(3).to_string())
    each = rows.groupby(KEYS).agg(covers=("covers", "mean"), is_null=("is_null", "first"))
    print(each.groupby("quantity")["covers"].agg(["size", "mean", "min", "max"]).round(3).to_string())
    print(each.groupby("is_null")["covers"].agg(["size", "mean", "min", "max"]).round(3).to_string())
    ours = rows[rows["quantity"] != "completers_difference"].groupby("seed")["covers"].mean()
    print(
        f"In all: {ours.mean():.3f}, with a standard error of {ours.sem():.3f} over {len(ours)} trials."
    )
    main = rows.query("level == 'both' and time == @TIMES[-1] and outcome in ['y', 'death']")
    print(main.groupby("quantity", sort=False)[["truth", "error", "covers"]].mean().round(3).to_string())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=100)
    parser.add_argument("--subjects", type=int, default=240)
    parser.add_argument("--out", type=Path, default=Path("trials.csv"))
    options = parser.parse_args()
    done = set(pd.read_csv(options.out)["seed"]) if options.out.exists() else set()
    for seed in sorted(set(range(options.trials)) - done):
        found = one_trial(seed, options.subjects)
        found.to_csv(options.out, mode="a", header=not options.out.exists(), index=False)
    report(pd.read_csv(options.out))
