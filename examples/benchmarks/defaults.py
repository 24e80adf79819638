"""Coverage of default models' intervals on hard shapes of data. `docs/calibration.md` has the method."""

import argparse
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
from batches import run_missing
from scipy import stats
from simulator import Array, event_times, visit_table

import pymc_jm as jm

# Of time, the covariate, and the marker's value and slope.
type LogHazard = Callable[[Array, Array, Array, Array], Array]


@dataclass(frozen=True)
class Design:
    """m(t) = b0 + (trend + b1)(t - middle), seen yearly with noise."""

    terms: str
    truth: dict[str, float]
    log_hazard: LogHazard
    risk_times: tuple[float, float]
    subjects: int = 600
    years: float = 6
    sds: tuple[float, float] = (1, 0.25)
    noise: float = 0.5
    trend: float = 0.2
    middle: float = 0
    entry: tuple[float, float] = (0, 0)
    dates: tuple[int, ...] = ()  # one of these counts is used for each data set
    exact_share: float = 0
    rival: LogHazard | None = None
    rival_truth: dict[str, float] = field(default_factory=dict)


def usual(baseline: Callable[[Array], Array | float], alpha: float = 0.5) -> LogHazard:
    return lambda t, x, m, slope: np.log(baseline(t)) - 0.5 * x + alpha * m


USUAL = "x + value(y)", {"x": -0.5, "value(y)": 0.5}
ROUNDED = "x + value(y)", {"x": -0.5, "value(y)": 0.8}, usual(lambda t: 0.8, 0.8)
DESIGNS = {
    "early_peak": Design(
        *USUAL,
        usual(lambda t: 0.05 + 2.7 * np.exp(-t / 0.03)),
        (30 / 365, 8),
        subjects=1000,
        years=10,
        sds=(1, 0.1),
        trend=0,
    ),
    "hump": Design(*USUAL, usual(lambda t: 0.03 + 0.4 * np.exp(-2 * np.log(t) ** 2)), (0.5, 5)),
    "delayed_effect": Design(
        "x + x:I(t > 1) + value(y)",
        {"x": 0, "x:I(t > 1)": -0.8, "value(y)": 0.5},
        lambda t, x, m, slope: np.log(0.2) - 0.8 * x * (t > 1) + 0.5 * m,
        (1, 5),
    ),
    "rounded": Design(*ROUNDED, (1.5, 4.5), subjects=800, noise=1.5, dates=(4, 8, 12, 24)),
    "rounded_competing": Design(
        *ROUNDED,
        (1.5, 4.5),
        noise=1.5,
        entry=(0, 1),
        dates=(4, 8, 12, 24),
        exact_share=0.05,
        rival=lambda t, x, m, slope: np.log(0.15) + 0.3 * x - 0.4 * m,
        rival_truth={"x": 0.3, "value(y)": -0.4},
    ),
    "age_scale": Design(
        "x + value(y)",
        {"x": -0.5, "value(y)": 0.08},
        usual(lambda t: 0.04 * np.exp(0.06 * (t - 60)), 0.08),
        (50, 80),
        years=12,
        sds=(5, 0.47),
        noise=3,
        middle=60,
        entry=(40, 78),
    ),
    "wide_levels": Design(
        "x + slope(y)",
        {"x": -0.5, "slope(y)": -0.7},
        lambda t, x, m, slope: np.log(0.12) - 0.5 * x - 0.7 * slope,
        (0.5, 3.5),
        subjects=800,
        years=4,
        sds=(15, 0.7),
        noise=1,
    ),
}


def hazards(design: Design, x: Array, b: Array) -> list[Callable[[Array], Array]]:
    level, slope = b[:, :1], design.trend + b[:, 1:]
    causes = filter(None, [design.log_hazard, design.rival])
    return [lambda t, f=f: f(t, x[:, None], level + slope * (t - design.middle), slope) for f in causes]


def draw_tables(design: Design, seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    rng, n = np.random.default_rng(seed), design.subjects
    x, b = rng.integers(2, size=n), rng.normal(0, design.sds, (n, 2))
    entry = rng.uniform(*design.entry, n)
    closing = np.full(n, design.years) if design.dates else entry + design.years
    times = np.array([event_times(rng, own, entry, closing) for own in hazards(design, x, b)])
    end = np.minimum(times.min(axis=0), closing)
    status = np.where(end < closing, times.argmin(axis=0) + 1, 0)
    if design.dates:
        step = design.years / design.dates[seed % len(design.dates)]
        end = np.where(rng.random(n) < design.exact_share, end, np.ceil(end / step) * step)
    t = entry[:, None] + np.arange(design.years)
    y = rng.normal(b[:, :1] + (design.trend + b[:, 1:]) * (t - design.middle), design.noise)
    subjects = {"id": np.arange(n), "x": x, "entry": entry, "end": end, "status": status}
    return visit_table(t, end, y=y), pd.DataFrame(subjects)


def build(design: Design, visits: pd.DataFrame, subjects: pd.DataFrame) -> jm.JointModel:
    names = ["event", "rival"] if design.rival else ["event"]
    events = {n: f"Surv(entry, end, status == {k}) ~ {design.terms}" for k, n in enumerate(names, 1)}
    return jm.JointModel({"y": "y ~ t + (t | id)"}, events, visits=visits, subjects=subjects, time="t")


def true_risks(design: Design, subjects: pd.DataFrame) -> list[float]:
    """The Aalen-Johansen curve of these subjects' covariates and entries, without sampling error."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(7)
    entry, x = subjects["entry"].to_numpy(), subjects["x"].to_numpy()
    grid = np.union1d(np.linspace(0, 1, 401) ** 2, [0]) * (design.risk_times[1] - entry.min())
    grid = np.union1d(entry.min() + grid, design.risk_times)
    starts, counts = np.unique(np.c_[entry, x], axis=0, return_counts=True)
    edges = np.maximum(grid, starts[:, :1])
    middles, widths = (edges[:, 1:] + edges[:, :-1]) / 2, np.diff(edges)
    flows, time_at_risk = 0.0, 0.0
    for i, j in np.ndindex(7, 7):
        b = np.tile(nodes[[i, j]] * design.sds, (len(starts), 1))
        exposures = widths * np.exp(
            [own(middles) + 0 * middles for own in hazards(design, starts[:, 1], b)]
        )
        total = exposures.sum(axis=0)
        alive = weights[i] * weights[j] * counts[:, None] * np.exp(total / 2 - total.cumsum(axis=1))
        flows += (alive * exposures).sum(axis=1)
        time_at_risk += (alive * widths).sum(axis=0)
    marginal = flows / time_at_risk * np.diff(grid)
    falls = -np.diff(np.exp(-marginal.sum(axis=0).cumsum()), prepend=1)
    risk = (falls * marginal[0] / marginal.sum(axis=0)).cumsum()
    return risk[np.searchsorted(grid[1:], design.risk_times)].tolist()


def attempt(design: Design, seed: int) -> dict[str, list[float]]:
    """Each quantity's truth, posterior mean and 95% limits."""
    start, (visits, subjects) = time.process_time(), draw_tables(design, seed)
    model = build(design, visits, subjects)
    options = {"chains": 2, "cores": 1, "quiet": True, "compute_convergence_checks": False}
    idata = model.fit(500, random_seed=seed, **options)
    table = model.summary(idata)
    truths = {("event", term): value for term, value in design.truth.items()}
    truths |= {("rival", term): value for term, value in design.rival_truth.items()}
    truths["random effects", "sd(y: t)"] = design.sds[1]
    row = {" ".join(at): [x, *table.loc[at, ["mean", "lower", "upper"]]] for at, x in truths.items()}
    curves = model.standardised_survival(idata, design.risk_times, draws=200, random_seed=seed)
    risks = curves["risk"].sel(event="event").to_numpy().reshape(-1, 2).T
    for name, truth, draws in zip(["early", "late"], true_risks(design, subjects), risks, strict=True):
        # These limits hold a new draw with the stated chance, also with few draws.
        row[f"{name} risk"] = [
            truth,
            draws.mean(),
            *np.quantile(draws, [0.025, 0.975], method="weibull"),
        ]
    return row | {"r_hat": table["r_hat"].max(), "seconds": time.process_time() - start}


def coverage(rows: pd.DataFrame) -> pd.DataFrame:
    table = {}
    for name, column in rows.drop(columns=["r_hat", "seconds"]).items():
        truth, mean, lower, upper = np.array(column.tolist()).T
        covered = int(((lower <= truth) & (truth <= upper)).sum())
        table[name] = {"truth": truth.mean(), "mean": mean.mean(), "sd": (mean - truth).std()}
        table[name] |= {"covered": covered, "of": len(rows)}
        table[name]["p"] = stats.binomtest(covered, len(rows), 0.95).pvalue
    return pd.DataFrame(table).T


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--seeds", type=int, nargs="+", default=[100], help="the arguments of `range`")
    arguments = parser.parse_args()
    for name in arguments.designs:
        seeds, design = range(*arguments.seeds), DESIGNS[name]
        rows = run_missing(arguments.folder / name, seeds, lambda seed, d=design: attempt(d, seed))
        print(f"\n{name}: R-hat up to {rows['r_hat'].max():.3f}\n{coverage(rows).round(3).to_string()}")
