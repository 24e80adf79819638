"""Cut simulated trials at half their events, and see how often the forecast's intervals cover.

python examples/benchmarks/forecasts.py FOLDER [--seeds START STOP]
"""

import argparse
import time
from pathlib import Path

import numpy as np
import pandas as pd
from batches import run_missing
from scipy import stats
from simulator import event_times, visit_table

import pymc_jm as jm

SUBJECTS, ACCRUAL, CLOSE, DROPOUT = 200, 4.0, 5.0, 0.05
VISITS = np.arange(0, CLOSE, 0.25)
TARGET = 100  # the event whose date is forecast


def draw_trial(seed: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Followed until the date `CLOSE`. The treatment slows a marker that drives a Weibull hazard."""
    rng = np.random.default_rng(seed)
    enrolled = rng.uniform(0, ACCRUAL, SUBJECTS)
    arm = np.arange(SUBJECTS) % 2
    level, slope = rng.normal(0, [0.8, 0.3], (SUBJECTS, 2)).T

    def marker(t: np.ndarray) -> np.ndarray:
        return level[:, None] + (0.3 - 0.25 * arm + slope)[:, None] * t

    def log_hazard(t: np.ndarray) -> np.ndarray:
        return np.log(1.3 / 3.2 * (t / 3.2) ** 0.3) + 0.8 * marker(t)

    leaves = rng.exponential(1 / DROPOUT, SUBJECTS)
    censoring = np.minimum(CLOSE - enrolled, leaves)
    death = event_times(rng, log_hazard, np.zeros(SUBJECTS), censoring)
    end = np.minimum(death, censoring)
    status = np.select([death == end, leaves == end], ["dead", "left"], "alive")
    times = np.tile(VISITS, (SUBJECTS, 1))
    visits = visit_table(times, end, y=rng.normal(marker(times), 0.3))
    columns = {"id": np.arange(SUBJECTS), "enrolled": enrolled, "arm": arm, "end": end, "status": status}
    return visits, pd.DataFrame(columns)


def as_known_at(date: float, visits: pd.DataFrame, subjects: pd.DataFrame) -> list[pd.DataFrame]:
    is_over = subjects["enrolled"] + subjects["end"] <= date
    known = subjects.assign(
        end=subjects["end"].where(is_over, date - subjects["enrolled"]),
        status=subjects["status"].where(is_over, "alive"),
    ).query("enrolled < @date")
    return [visits[visits["t"] <= visits["id"].map(known["end"])], known]


def attempt(seed: int) -> dict:
    start, (visits, subjects) = time.process_time(), draw_trial(seed)
    dates = np.sort(subjects.query("status == 'dead'").eval("enrolled + end"))
    cut = dates[len(dates) // 2 - 1]
    visits, known = as_known_at(cut, visits, subjects)
    model = jm.JointModel(
        {"y": "y ~ t + t:arm + (t | id)"},
        {"death": jm.Event("Surv(end, status == 'dead') ~ arm + value(y)", baseline="weibull")},
        visits=visits,
        subjects=known,
        time="t",
    )
    options = {"chains": 2, "cores": 1, "quiet": True, "compute_convergence_checks": False}
    idata = model.fit(400, random_seed=seed, **options)
    forecast = model.forecast(
        idata,
        CLOSE,
        enrolled="enrolled",
        ongoing="status == 'alive'",
        recruits=subjects.query("enrolled >= @cut")[["id", "enrolled", "arm"]],
        dropout=DROPOUT,
        random_seed=seed,
    )
    counts, count = forecast.events().to_numpy().ravel(), len(dates)
    row = forecast.summary().iloc[0]
    date_limits = np.quantile(forecast.date_of(TARGET), [0.025, 0.975], method="inverted_cdf")
    # The truth's rank among the draws, with ties broken at random, is uniform if they are calibrated.
    rank = (counts < count).sum() + np.random.default_rng(seed).random() * (1 + (counts == count).sum())
    return {
        "count": count,
        **{name: float(row[name]) for name in ("observed", "mean", "sd", "extrapolated")},
        "recruits": SUBJECTS - len(known),
        "count covered": bool(row["lower"] <= count <= row["upper"]),
        "date covered": bool(
            date_limits[0] <= dates[TARGET - 1 :].min(initial=np.inf) <= date_limits[1]
        ),
        "rank": rank / (len(counts) + 1),
        "r_hat": model.summary(idata)["r_hat"].max(),
        "seconds": time.process_time() - start,
    }


def report(rows: pd.DataFrame) -> str:
    lines = [f"Means over {len(rows)} trials:\n{rows.mean().round(2).to_string()}"]
    for name in "count covered", "date covered":
        covered = int(rows[name].sum())
        lines.append(f"{name}: {covered}, p = {stats.binomtest(covered, len(rows), 0.95).pvalue:.2f}")
    errors = rows["mean"] - rows["count"]
    lines.append(f"error of the expected count: mean {errors.mean():.2f}, SD {errors.std():.2f}")
    lines.append(f"uniform ranks: p = {stats.kstest(rows['rank'], 'uniform').pvalue:.2f}")
    return "\n".join([*lines, f"R-hat up to {rows['r_hat'].max():.3f}"])


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--seeds", type=int, nargs="+", default=[100], help="the arguments of `range`")
    arguments = parser.parse_args()
    print(report(run_missing(arguments.folder, range(*arguments.seeds), attempt)))
