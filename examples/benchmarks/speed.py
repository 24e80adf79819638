"""Minimum ESS per CPU second, side by side with nutpie. `docs/performance.md` gives the method."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median
from unittest import mock

import arviz as az
import matplotlib.pyplot as plt
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from batches import run_missing
from scipy.stats import gmean
from workloads import Workload, available_workloads, is_effect

import pymc_jm as jm

type Run = tuple[
    Callable[[int], xr.DataTree], Callable[[xr.DataTree], pd.DataFrame]
]  # sample, summarise

SAMPLING = {"draws": 2000, "chains": 2, "cores": 1}
QUIETLY = SAMPLING | {"quiet": True, "compute_convergence_checks": False}


def stored(model: pm.Model) -> list[str]:
    return [v.name for v in model.free_RVs + model.deterministics if not is_effect(v.name)]


def default_steps(model: pm.Model) -> list:
    return jm.steps([rv for rv in model.free_RVs if is_effect(rv.name)], model=model)


def compile_nutpie(work: Workload) -> Run:
    model = work.plain()
    compiled = nutpie.compile_pymc_model(model, var_names=stored(model))
    options = {"tune": 400, "progress_bar": False} | SAMPLING
    return lambda seed: nutpie.sample(compiled, seed=seed, **options), work.summarise


def sample_with(work: Workload, model: pm.Model, step: list) -> Run:
    options = {"step": step, "model": model, "var_names": stored(model)} | QUIETLY
    return lambda seed: pm.sample(random_seed=seed, **options), work.summarise


def compile_steps(work: Workload) -> Run:
    model = work.plain()
    return sample_with(work, model, default_steps(model))


def compile_explicit(work: Workload) -> Run:
    with work.plain() as model:
        variances = [rv for rv in model.free_RVs if rv.name.startswith(("chol", "sigma", "tau"))]
        others = [rv for rv in model.free_RVs if rv not in variances and rv.name != "b"]
        step = [
            jm.RandomEffectsMetropolis("b"),
            jm.AssociationMetropolis(others, carry="b"),
            jm.LogVarianceMetropolis(variances, carry="b", sweeps=None),
        ]
    return sample_with(work, model, step)


def compile_fit(work: Workload) -> Run:
    model = work.built()
    model.fit(**QUIETLY | {"draws": 2, "tune": 1})
    return lambda seed: model.fit(random_seed=seed, **QUIETLY), model.summary


SAMPLERS = {
    "fit": compile_fit,
    "nutpie": compile_nutpie,
    "steps": compile_steps,
    "explicit": compile_explicit,
}


@contextmanager
def compiling_in_sample() -> Iterator[list[float]]:
    """Collect the CPU seconds that `pm.sample` spends compiling its trace and initial point."""
    seconds: list[float] = []

    def timed(name: str) -> mock._patch:
        function = getattr(pm.sampling.mcmc, name)

        def wrapper(*args: object, **kwargs: object) -> object:
            start = time.process_time()
            result = function(*args, **kwargs)
            seconds.append(time.process_time() - start)
            return result

        return mock.patch.object(pm.sampling.mcmc, name, wrapper)

    with timed("init_traces"), timed("make_initial_point_fns_per_chain"):
        yield seconds


def measure(work: Workload, sampler: str, seeds: int) -> Iterator[dict[str, float]]:
    start = time.process_time()
    run, summarise = SAMPLERS[sampler](work)
    compiling = time.process_time() - start
    for seed in range(1, seeds + 1):
        with compiling_in_sample() as excluded:
            start = time.process_time()
            idata = run(seed)
            seconds = time.process_time() - start - sum(excluded)
        summary = summarise(idata)
        counts = sampler == "nutpie" or summary["r_hat"].max() <= 1.01
        baselines = [name for name in idata.posterior if name.endswith("_log_baseline")]
        slowest = az.summary(idata, var_names=baselines)["ess_bulk"].min() if baselines else float("nan")
        yield {
            "rate": counts * summary[["ess_bulk", "ess_tail"]].min(axis=None) / seconds,
            "baseline": slowest / summary["ess_bulk"].min(),
            "r_hat": summary["r_hat"].max(),
            "seconds": seconds,
            "compiling": compiling + sum(excluded),
        }


def plot(ratios: pd.DataFrame, path: str) -> None:
    names = {"fit": "model.fit()", "steps": "jm.steps()", "explicit": "explicit list"}
    _, axes = plt.subplots(figsize=(6.5, 4.6), layout="constrained")
    for name, column in ratios.sort_values("steps").rename(columns=names).items():
        axes.plot(column, column.index, "o", label=name)
    axes.axvline(1, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="Minimum ESS per CPU second, as a multiple of nutpie's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    axes.figure.savefig(path, dpi=110)


def timed_runs(work: Workload, samplers: list[str], seeds: int, nutpie_seeds: int) -> dict:
    """Each sampler's runs. A workload without formulas has no `fit`."""
    runs = {"nutpie": list(measure(work, "nutpie", nutpie_seeds))}
    return runs | {s: list(measure(work, s, seeds)) for s in samplers if s != "fit" or work.built}


def report(workloads: dict[str, Workload]) -> None:
    """Time the workloads that the command line picks."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--samplers", nargs="+", choices=SAMPLERS, default=["fit", "steps"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--nutpie-seeds", type=int, default=3)
    parser.add_argument("--plot", help="a PNG file to write")
    given, names = parser.parse_args(), list(workloads)
    runs = run_missing(
        given.folder,
        map(names.index, given.workloads),
        lambda k: timed_runs(workloads[names[k]], given.samplers, given.seeds, given.nutpie_seeds),
    )
    rates = runs.map(lambda own: median(run["rate"] for run in own), na_action="ignore")
    rates = rates.rename(index=dict(enumerate(names)))
    ratios = rates.drop(columns="nutpie").div(rates["nutpie"], axis=0)
    print(ratios.join(rates["nutpie"].rename("nutpie, ESS/s")).round(2).to_string())
    print("geometric mean:", ratios.apply(gmean, nan_policy="omit").round(1).to_dict())
    if given.plot:
        plot(ratios, given.plot)


if __name__ == "__main__":
    report(available_workloads())
