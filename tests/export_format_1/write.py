"""The call that wrote `tool.nc` from simulated data, and the fitted model's own answers beside it.

Do not run it again: the file stands for those that users have, which every later release must open.
"""

from pathlib import Path

import numpy as np
import pandas as pd

import pymc_jm as jm

FOLDER = Path(__file__).parent
NEW = {
    "subjects": pd.DataFrame(
        {"id": [1, 2], "arm": ["a", "b"], "age": [61, 45], "site": ["north", "west"]}
    ),
    "visits": pd.DataFrame(
        {
            "id": [1, 1, 1, 2, 2],
            "t": [0, 1, 2, 0, 1.5],
            "y": [2.1, 3.4, 4.2, 2.5, 1.9],
            "size": [50, 38, 41, 80, np.nan],
        }
    ),
}
TASK = {"landmark": 2, "times": [3, 6]}


def tables(n=150):
    rng = np.random.default_rng(19)
    level, slope, first, shrink, grow = rng.normal(
        [1, 0.1, 4, -1, -2.5], [0.5, 0.1, 0.4, 0.3, 0.3], (n, 5)
    ).T
    death, move = rng.exponential(12 * np.exp(1 - level)), rng.exponential(20, n)
    end = np.min([death, move, rng.uniform(4, 8, n)], axis=0)
    subjects = pd.DataFrame({"id": np.arange(n), "end": end, "age": rng.normal(55, 10, n)})
    subjects["status"] = np.select([end == death, end == move], ["dead", "moved"], "alive")
    subjects["arm"], subjects["site"] = (
        np.resize(["a", "b"], n),
        np.resize(["north", "south", "west"], n),
    )
    who, t = np.repeat(np.arange(n), 8), np.tile(np.arange(8.0), n)
    size = np.exp(first[who]) * (np.exp(-np.exp(shrink[who]) * t) + np.exp(np.exp(grow[who]) * t) - 1)
    y = rng.lognormal(level[who] + slope[who] * t, 0.2)
    visits = pd.DataFrame({"id": who, "t": t, "y": y, "size": size * rng.lognormal(0, 0.1, 8 * n)})
    return visits[t < end[who]], subjects


if __name__ == "__main__":
    markers = {
        "y": "log(y) ~ ns(t, df=2) + arm + (t | id) + (1 | site)",
        "size": jm.Marker("size ~ stein_fojo(t)", "lognormal"),
    }
    events = {
        "death": "Surv(end, status == 'dead') ~ poly(age, 2) + value(y) + parameter(size, grow)",
        "move": jm.Event(
            "Surv(end, status == 'moved') ~ bs(age, df=3) + strata(arm)", baseline="weibull"
        ),
    }
    visits, subjects = tables()
    model = jm.JointModel(markers, events, visits=visits, subjects=subjects, time="t", subject="id")
    idata = model.fit(50, chains=2, cores=1, random_seed=1, compute_convergence_checks=False)
    model.export(idata, FOLDER / "tool.nc")
    answers = {"baseline": model.baseline_hazard(idata, [1, 5])["death"].mean(["chain", "draw"])}
    for name, predict in ("risk", model.predict_event), ("value", model.predict_marker):
        means = [
            predict(idata, random_seed=k, **TASK, **NEW)[name].mean(["chain", "draw"]) for k in range(20)
        ]
        answers[name] = np.mean(means, axis=0), np.std(means, axis=0, ddof=1)
    np.savez(FOLDER / "answers.npz", **answers)
