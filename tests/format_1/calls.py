"""The calls whose results lie in this folder. Run with commit 5eb2f17's package, it writes them."""

from pathlib import Path

import numpy as np
import pandas as pd
import xarray as xr

import pymc_jm as jm

FOLDER = Path(__file__).parent
CALLS = {
    "spline_by_arm": (
        {"y": "y ~ ns(t, df=2) + ns(t, df=2):arm + (ns(t, df=2) | id)"},
        {"death": "Surv(end, status == 'dead') ~ arm + value(y) + slope(y) * age"},
    ),
    "tied_and_competing": (
        {"y": jm.Marker("y ~ t + (t | id)", sigma="~ (1 | id)")},
        {
            "death": "Surv(date, status == 'dead') ~ ns(value(y), df=2) + ns(age, df=2) + sd(y)",
            "move": jm.Event("Surv(date, status == 'moved') ~ shared(y)", baseline="weibull"),
        },
    ),
    "ridge": (
        {"y": "y ~ t + (t | id)"},
        {"death": jm.Event("Surv(end, status == 'dead') ~ value(y) + slope(y)", shrinkage="ridge")},
    ),
}


def tables(n=60):
    """Half the events come early, and first visits are after time 0."""
    rng = np.random.default_rng(5)
    end = np.where(np.arange(n) % 4 == 0, rng.uniform(0.01, 0.1, n), rng.uniform(1, 8, n))
    subjects = pd.DataFrame({"id": np.arange(n), "end": end, "date": 2 * np.ceil(end / 2)})
    subjects["status"] = np.resize(["dead", "alive", "dead", "moved"], n)
    subjects["arm"], subjects["age"] = np.resize(["a", "a", "b"], n), rng.normal(50, 10, n)
    who = np.repeat(np.arange(n), 4)
    t = end[who] * np.tile([0.1, 0.3, 0.6, 0.9], n)
    y = rng.normal(1, 0.7, n)[who] + rng.normal(0.2, 0.1, n)[who] * t + rng.normal(0, 0.3, 4 * n)
    return pd.DataFrame({"id": who, "t": t, "y": y}), subjects


def build(name, **options):
    visits, subjects = tables()
    return jm.JointModel(*CALLS[name], visits=visits, subjects=subjects, time="t", **options)


def answers(model, idata, repeats=50):
    """A prediction draws random effects, so it is given as a mean and its Monte Carlo error."""
    visits, subjects = (table[table["id"].isin([1, 2, 3])] for table in tables())
    task = {"visits": visits, "subjects": subjects, "landmark": 1, "times": [2, 5]}
    found = {
        "summary": model.summary(idata)[["mean", "sd", "lower", "upper"]],
        "baseline": model.baseline_hazard(idata, [0.05, 1, 4, 7]).to_dataarray(),
    }
    for name, predict in ("risk", model.predict_event), ("value", model.predict_marker):
        means = [
            predict(idata, random_seed=k, **task)[name].mean(["chain", "draw"]) for k in range(repeats)
        ]
        found[name] = np.mean(means, axis=0), np.std(means, axis=0, ddof=1) / np.sqrt(repeats)
    return {name: np.asarray(array) for name, array in found.items()}


if __name__ == "__main__":
    for name in CALLS:
        model = build(name)
        options = {"chains": 2, "cores": 1, "random_seed": 1, "compute_convergence_checks": False}
        options["var_names"] = [v.name for v in model.pymc.unobserved_RVs if v.name != "b"]
        if name == "spline_by_arm":
            model.fit(5, checkpoint=FOLDER / "checkpoint", **options)
        idata = model.fit(20, **options)
        xr.DataTree.from_dict({"posterior": idata["posterior"]}).to_netcdf(FOLDER / f"{name}.nc")
        np.savez(FOLDER / f"{name}.npz", **answers(model, idata))
