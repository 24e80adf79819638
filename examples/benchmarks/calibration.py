"""Simulation-based calibration of `model.fit()`. `docs/calibration.md` gives the method."""

import argparse
from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pymc as pm
from batches import run_missing
from pymc.logprob.transforms import LogTransform
from pytensor.compile import SharedVariable
from pytensor.graph.traversal import graph_inputs
from scipy import stats
from scipy.interpolate import BSpline
from scipy.special import expit
from simulator import Array, event_times, visit_table

import pymc_jm as jm

type Values = Mapping[str, Array]

KEPT, THINNING = 99, 5
FALSE_ALARMS = 0.01  # for each design, over all of its tests
KNOTS = [0.0, 2, 4, 6, 8]
LEVEL, TREND = (-2.5, 0.5), (0, 0.5)


class Design(NamedTuple):
    subjects: int
    markers: str = "y"  # z is binary
    events: tuple[str, ...] = ("death",)
    latest_entry: float = 0.0


DESIGNS = {
    "40_subjects": Design(40),
    "300_subjects": Design(300),
    "two_markers_competing": Design(100, "yz", ("death", "move")),
    "delayed_entry": Design(100, latest_entry=3),
    "missing_jacobian": Design(40),
}


def normal_priors(design: Design) -> dict[str, tuple[list[float], list[float]]]:
    priors = {"y_beta": ([0, 0.1, 0], [0.5, 0.1, 0.3])}
    priors |= {"z_beta": ([0, 0.1], [0.5, 0.1])} if "z" in design.markers else {}
    for event in design.events:
        priors[f"{event}_gamma"] = [0.0], [0.5]
        priors[f"{event}_alpha"] = [0.3] * len(design.markers), [0.5] * len(design.markers)
    return priors


def sd_scales(design: Design) -> list[float]:
    return [1, 0.2, 1.5][: 1 + len(design.markers)]


def draw_parameters(design: Design, rng: np.random.Generator) -> dict[str, Array]:
    v = {name: rng.normal(*moments) for name, moments in normal_priors(design).items()}
    v |= {"y_sigma": rng.lognormal(-1, 0.3), "random_sd": np.abs(rng.normal(0, sd_scales(design)))}
    # The correlations of q + 3 normal vectors of length q are LKJ(2).
    vectors = rng.normal(size=(len(v["random_sd"]), len(v["random_sd"]) + 3))
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    v["random_corr"] = vectors @ vectors.T
    v["b"] = rng.normal(size=(design.subjects, vectors.shape[1])) @ vectors.T * v["random_sd"]
    line = np.linspace(-1, 1, len(KNOTS) + 1)
    for event in design.events:
        v[f"{event}_smoothing"] = smoothing = rng.gamma(5, 2)
        wiggle = np.r_[0, 0, rng.normal(0, smoothing**-0.5, len(line) - 2)].cumsum().cumsum()
        wiggle -= np.polyval(np.polyfit(line, wiggle, 1), line)
        v[f"{event}_log_baseline"] = rng.normal(*LEVEL) + rng.normal(*TREND) * line + wiggle
    return v


def trajectory(v: Values, marker: str, x: Array, t: Array) -> Array:
    beta, b = v[f"{marker}_beta"], v["b"].T[..., None]
    return beta[0] + beta[1] * t + (b[2] if marker == "z" else beta[2] * x + b[0] + b[1] * t)


def log_hazard(design: Design, v: Values, event: str, x: Array, t: Array) -> Array:
    baseline = BSpline(np.pad(KNOTS, 2, "edge"), v[f"{event}_log_baseline"], 2)(t)
    values = [trajectory(v, marker, x, t) for marker in design.markers]
    return baseline + v[f"{event}_gamma"] * x + np.tensordot(v[f"{event}_alpha"], values, 1)


class Trial:
    def __init__(self, design: Design, v: Values, rng: np.random.Generator) -> None:
        self.design, n = design, design.subjects
        self.x, self.entry = np.arange(n)[:, None] % 2, rng.uniform(0, design.latest_entry, n)
        censoring = np.minimum(self.entry + rng.uniform(2, 12, n), KNOTS[-1])
        hazards = [partial(log_hazard, design, v, event, self.x) for event in design.events]
        times = [censoring, *(event_times(rng, h, self.entry, censoring) for h in hazards)]
        self.end, self.status = np.min(times, axis=0), np.argmin(times, axis=0)
        self.times = self.entry[:, None] + np.arange(8)
        m = {marker: trajectory(v, marker, self.x, self.times) for marker in design.markers}
        self.measured = {"y": rng.normal(m["y"], v["y_sigma"])}
        self.measured |= {"z": rng.binomial(1, expit(m["z"]))} if "z" in m else {}

    def log_likelihood(self, v: Values) -> float:
        """Given the random effects."""
        m = {marker: trajectory(v, marker, self.x, self.times) for marker in self.measured}
        by_visit = stats.norm.logpdf(self.measured["y"], m["y"], v["y_sigma"])
        by_visit += stats.bernoulli.logpmf(self.measured["z"], expit(m["z"])) if "z" in m else 0
        total = by_visit[self.times <= self.end[:, None]].sum()
        t = np.linspace(self.entry, self.end, 40, axis=1)
        for k, event in enumerate(self.design.events, start=1):
            log_h = log_hazard(self.design, v, event, self.x, t)
            total += log_h[self.status == k, -1].sum() - np.trapezoid(np.exp(log_h), t).sum()
        return total

    def model(self) -> jm.JointModel:
        design = self.design
        markers = {"y": "y ~ t + x + (t | id)", "z": jm.Marker("z ~ t + (1 | id)", "bernoulli")}
        centre = dict.fromkeys(["x", *(f"value({marker})" for marker in design.markers)], 0)
        priors = {name: pm.Normal.dist(*moments) for name, moments in normal_priors(design).items()}
        priors |= {
            "y_sigma": pm.LogNormal.dist(-1, 0.3),
            "random_sd": pm.HalfNormal.dist(sd_scales(design)),
        }
        events = {}
        for k, event in enumerate(design.events, start=1):
            formula = f"Surv(entry, end, status == {k}) ~ {' + '.join(centre)}"
            events[event] = jm.Event(formula, knots=KNOTS, centre=centre)
            priors |= {
                f"{event}_level": pm.Normal.dist(*LEVEL),
                f"{event}_trend": pm.Normal.dist(*TREND),
            }
        columns = {"x": self.x[:, 0], "entry": self.entry, "end": self.end, "status": self.status}
        return jm.JointModel(
            {marker: markers[marker] for marker in design.markers},
            events,
            visits=visit_table(self.times, self.end, **self.measured),
            subjects=pd.DataFrame(columns).reset_index(names="id"),
            time="t",
            priors=priors,
        )


def data_of(model: jm.JointModel) -> list[SharedVariable]:
    inputs = graph_inputs(model.pymc.basic_RVs + model.pymc.potentials)
    return [x for x in inputs if isinstance(x, SharedVariable) and hasattr(x, "dtype")]


class Study:
    """Copies each trial's data into one model, as building a graph takes longer than a fit."""

    def __init__(self, design: Design) -> None:
        self._design, self._model = design, None

    def ranks(self, seed: int) -> dict[str, int]:
        rng = np.random.default_rng([seed, self._design.subjects])
        while True:  # leaving out data sets by what they show keeps ranks uniform
            trial = Trial(self._design, truth := draw_parameters(self._design, rng), rng)
            if np.isin(1 + np.arange(len(self._design.events)), trial.status).all():
                break
        model = trial.model()
        self._model = self._model or model
        for kept, new in zip(data_of(self._model), data_of(model), strict=True):
            assert (kept.name, kept.type) == (new.name, new.type)
            kept.set_value(new.get_value())
        options = {"quiet": True, "compute_convergence_checks": False}
        posterior = self._model.fit(KEPT * THINNING, chains=1, random_seed=seed, **options).posterior
        draws = {name: posterior[name].to_numpy()[0, THINNING - 1 :: THINNING] for name in truth}
        sampled = [ranked(trial, {name: x[k] for name, x in draws.items()}) for k in range(KEPT)]
        return (pd.DataFrame(sampled) < pd.Series(ranked(trial, truth))).sum().to_dict()


def ranked(trial: Trial, v: Values) -> dict[str, float]:
    parts = {
        **v,
        "b": v["b"][0],
        "random_corr": v["random_corr"][np.tril_indices(len(v["random_sd"]), -1)],
    }
    flat = {f"{name}[{k}]": x for name, part in parts.items() for k, x in enumerate(np.ravel(part))}
    return flat | {"log-likelihood": trial.log_likelihood(v)}


def uniforms(ranks: pd.DataFrame) -> pd.DataFrame:
    return (ranks + np.random.default_rng(0).random(ranks.shape)) / (KEPT + 1)


def adjusted_p_values(ranks: pd.DataFrame) -> pd.Series:
    """Kolmogorov-Smirnov on the ranks, which sees a shift, and on folded ranks, which sees a width."""
    u = uniforms(ranks)
    p = [stats.kstest(x, "uniform").pvalue for x in (u, np.abs(2 * u - 1))]
    return pd.Series(np.min(p, axis=0) * np.size(p), ranks.columns).clip(upper=1)


def plot(results: Mapping[str, pd.DataFrame], path: str) -> None:
    grid = np.linspace(0, 1, KEPT + 2)
    figure, panels = plt.subplots(1, len(results), figsize=(12, 2.9), sharey=True, layout="constrained")
    for axes, (name, ranks) in zip(np.atleast_1d(panels), results.items(), strict=True):
        gaps = (uniforms(ranks).to_numpy() <= grid[:, None, None]).mean(axis=1) - grid[:, None]
        limit = stats.kstwo.isf(FALSE_ALARMS / (2 * ranks.shape[1]), len(ranks))
        axes.axhspan(-limit, limit, color="0.92")
        axes.plot(grid, gaps[:, :-1], color="C0", linewidth=0.6, alpha=0.6)
        axes.plot(grid, gaps[:, -1], color="black", linewidth=1.2)
        axes.set(
            title=f"{name.replace('_', ' ')}\n{len(ranks)} data sets", xlim=(0, 1), ylim=(-0.4, 0.4)
        )
    figure.supxlabel("Rank of the true value. Blue: parameters. Black: log-likelihood.", size="medium")
    figure.supylabel("ECDF less uniform", size="medium")
    figure.savefig(path, dpi=100)


def run(name: str, folder: Path, count: int) -> pd.DataFrame:
    planted: Any = mock.patch.object(LogTransform, "log_jac_det", lambda self, value, *_: 0 * value)
    with planted if name == "missing_jacobian" else nullcontext():
        return run_missing(folder / name, range(count), Study(DESIGNS[name]).ranks)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the ranks, so that a run can be resumed")
    parser.add_argument("--designs", nargs="+", choices=DESIGNS, default=list(DESIGNS))
    parser.add_argument("--count", type=int, default=300)
    parser.add_argument("--plot", help="a PNG file to write")
    arguments = parser.parse_args()
    results = {name: run(name, arguments.folder, arguments.count) for name in arguments.designs}
    for name, ranks in results.items():
        p = adjusted_p_values(ranks)
        verdict = (
            "uniform" if p.min() > FALSE_ALARMS else f"NOT uniform: {list(p.index[p <= FALSE_ALARMS])}"
        )
        print(
            f"{name}: {ranks.shape} ranks; least adjusted p {p.min():.2g}, for {p.idxmin()}; {verdict}"
        )
    if arguments.plot:
        plot(results, arguments.plot)
