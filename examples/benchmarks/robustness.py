"""Default fits of random models to awkward random data. `docs/calibration.md` gives the method."""

import argparse
import time
import warnings
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from batches import run_missing
from scipy.special import expit
from simulator import Array, event_times

import pymc_jm as jm

PATIENCE = 600  # CPU seconds, after which a fit is interrupted and counts as unconverged
MARKERS = {
    "line": {"y": "y ~ t + x + (t | id)"},
    "level": {"y": "y ~ t + x + (1 | id)"},
    "spline": {"y": "y ~ ns(t, df=2) + (ns(t, df=2) | id)"},
    "heavy": {"y": jm.Marker("y ~ t + x + (t | id)", "student_t")},
    "binary": {"y": jm.Marker("sick ~ t + x + (1 | id)", "bernoulli")},
    "count": {"y": jm.Marker("count ~ t + x + (t | id)", "poisson")},
    "two": {"y": "y ~ t + x + (t | id)", "z": jm.Marker("sick ~ t + (1 | id)", "bernoulli")},
}


def draw_settings(rng: np.random.Generator) -> dict[str, Any]:
    def log_uniform(low: float, high: float) -> float:
        return float(np.exp(rng.uniform(np.log(low), np.log(high))))

    marker = str(rng.choice(["line", "line", *MARKERS]))
    terms = str(rng.choice(["value(y)", "value(y)", "average(y)", "value(y) + slope(y)"]))
    return {
        "marker": marker,
        "terms": {"level": "value(y)", "binary": "value(y)", "two": "value(y) + value(z)"}.get(
            marker, terms
        ),
        "baseline": str(rng.choice(["spline"] * 5 + ["weibull", "weibull", "piecewise", "exponential"])),
        "competing": rng.random() < 0.1,
        "delayed": rng.random() < 0.2,
        "subjects": round(log_uniform(20, 2000)),
        "events": rng.uniform(0.05, 0.95),
        "visits": round(log_uniform(1, 50)),
        "time unit": log_uniform(1e-3, 1e4),
        "marker unit": log_uniform(1e-3, 1e4),
        "level sd": (rng.random() > 0.1) * rng.uniform(0.5, 1.5),
        "slope sd": (rng.random() > 0.2) * rng.uniform(0.3, 1.5),
        "correlation": float(
            rng.choice([-0.99, 0.99]) if rng.random() < 0.2 else rng.uniform(-0.6, 0.6)
        ),
        "outliers": rng.random() < 0.2,
        "ties": rng.random() < 0.25,
    }


def draw_tables(rng: np.random.Generator, s: dict[str, Any]) -> tuple[pd.DataFrame, pd.DataFrame]:
    """In natural units, follow-up lasts about 1 and the marker's spread is about 1."""
    n, rho = s["subjects"], s["correlation"]
    x = rng.permutation(np.arange(n) % 2)[:, None]
    first, second = rng.normal(size=(2, n, 1))
    level = 0.3 * x + s["level sd"] * first
    slope = 0.5 + s["slope sd"] * (rho * first + np.sqrt(1 - rho**2) * second)
    entry, alpha = s["delayed"] * rng.uniform(0, 0.3, n), rng.uniform(-1, 1)
    death = event_times(rng, lambda t: 0.4 * x + alpha * (level + slope * t), entry, entry + 8)
    length = np.minimum(death - entry, 8)
    # The closing date that leaves the wanted share of events, which is two at least.
    happened = length.argsort().argsort() < max(2, round(s["events"] * n))
    closing = length[happened].max()
    length = np.minimum(length, closing) / closing
    offsets = np.sort(rng.random((n, s["visits"])), axis=1) * length[:, None]
    if s["ties"]:
        length, offsets = np.ceil(4 * length) / 4, np.round(4 * offsets) / 4
    times = entry[:, None] + offsets
    m = level + slope * times
    y = rng.normal(m, rng.uniform(0.1, 1))
    is_outlier = s["outliers"] & (rng.random(m.shape) < 0.02)
    columns = {
        "id": np.arange(n)[:, None] + 0 * m.astype(int),
        "t": times * s["time unit"],
        "y": (5 + y + is_outlier * rng.normal(0, 20, m.shape)) * s["marker unit"],
        "sick": (rng.random(m.shape) < expit(m)) * 1,
        "count": rng.poisson(np.exp(m)) + 50 * is_outlier,
    }
    cause: Array = np.where(s["competing"] & (happened.cumsum() % 3 == 2), 2, 1)
    subjects = {"id": np.arange(n), "x": x[:, 0], "status": happened * cause}
    subjects |= {"entry": entry * s["time unit"], "end": (entry + length) * s["time unit"]}
    return pd.DataFrame({name: a.ravel() for name, a in columns.items()}), pd.DataFrame(subjects)


def problem(seed: int) -> tuple[jm.JointModel, dict[str, Any]]:
    rng = np.random.default_rng(seed)
    s = draw_settings(rng)
    visits, subjects = draw_tables(rng, s)
    events = {
        f"cause{k}": jm.Event(
            f"Surv(entry, end, status == {k}) ~ x + {s['terms']}", baseline=s["baseline"]
        )
        for k in range(1, 2 + s["competing"])
    }
    return jm.JointModel(MARKERS[s["marker"]], events, visits=visits, subjects=subjects, time="t"), s


def attempt(seed: int) -> dict[str, Any]:
    start, (model, settings) = time.process_time(), problem(seed)

    def watch(**_: object) -> None:
        if time.process_time() - start > PATIENCE:
            raise KeyboardInterrupt

    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        idata = model.fit(cores=1, quiet=True, random_seed=seed, callback=watch)
    summary = model.summary(idata)
    ess = summary[["ess_bulk", "ess_tail"]].min(axis=1, skipna=False).fillna(0)
    return settings | {
        "r_hat": summary["r_hat"].max(),
        "ess": ess.min(),
        "slowest": " ".join(ess.idxmin()),
        "warned": any(warning.category is jm.ConvergenceWarning for warning in caught),
        "draws": idata.posterior.sizes["draw"],
        "joint paths": bool(idata.sample_stats["joint_acceptance"].notnull().any()),
        "seconds": time.process_time() - start,
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[200], help="the arguments of `range`")
    arguments = parser.parse_args()
    rows = run_missing(arguments.folder, range(*arguments.seeds), attempt)
    failed = rows["warned"] | (rows["r_hat"] > 1.01) | (rows["ess"] < 400) | (rows["seconds"] > PATIENCE)
    print(rows[failed].T.to_string())
    print(f"{len(rows)} fits, {failed.sum()} unconverged, {(failed & ~rows['warned']).sum()} silently")
    print(rows[["draws", "seconds"]].describe(percentiles=[0.5, 0.9]).round(1))
