"""Minimum ESS per CPU second, side by side with nutpie. `docs/performance.md` gives the method."""

import argparse
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from unittest import mock

import arviz as az
import matplotlib.pyplot as plt
import nutpie
import pandas as pd
import pymc as pm
import xarray as xr
from scipy.stats import gmean
from threadpoolctl import threadpool_limits
from workloads import Workload, available_workloads

import pymc_jm as jm

type Run = tuple[
    Callable[[int], xr.DataTree], Callable[[xr.DataTree], pd.DataFrame]
]  # sample, summarise

SAMPLING = {"draws": 2000, "chains": 2, "cores": 1}
QUIETLY = SAMPLING | {"quiet": True, "compute_convergence_checks": False}
# The least ratio to nutpie's bulk ESS per second: on each workload, and in geometric mean.
TARGETS = {"fit": (10, 30), "steps": (4, 12), "explicit": (1, 1)}


def stored(model: pm.Model) -> list[str]:
    return [v.name for v in model.free_RVs + model.deterministics if v.name != "b"]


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
    return sample_with(work, model, jm.steps("b", model=model))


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
            "bulk": counts * summary["ess_bulk"].min() / seconds,
            "tail": counts * summary["ess_tail"].min() / seconds,
            "baseline": slowest / summary["ess_bulk"].min(),
            "r_hat": summary["r_hat"].max(),
            "seconds": seconds,
            "compiling": compiling + sum(excluded),
        }


def plot(medians: pd.DataFrame, path: str) -> None:
    ratios = medians["bulk"].unstack("sampler").div(medians.loc["nutpie", "bulk"], axis=0)
    names = {"fit": "model.fit()", "steps": "jm.steps()", "explicit": "explicit list"}
    ratios = ratios.drop(columns="nutpie").rename(columns=names)
    _, axes = plt.subplots(figsize=(6.5, 3.6), layout="constrained")
    for name, column in ratios.sort_values(ratios.columns[0]).items():
        axes.plot(column, column.index, "o", label=name)
    axes.axvline(1, color="grey", linestyle=":")
    axes.set(xscale="log", xlabel="Minimum bulk ESS per CPU second, as a multiple of nutpie's")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.grid(axis="y", alpha=0.3)
    axes.legend(frameon=False)
    axes.figure.savefig(path, dpi=110)


def report(medians: pd.DataFrame) -> None:
    print(medians.round(3).to_string())
    for sampler in medians.index.unique("sampler").drop("nutpie"):
        ratios = (medians.loc[sampler] / medians.loc["nutpie"])[["bulk", "tail"]]
        each, overall = TARGETS[sampler]
        goals = pd.Series({"bulk": 1, "tail": 0.5})
        met = (ratios >= each * goals).all(axis=1)
        ratios.loc["geometric mean"] = gmean(ratios)
        met["geometric mean"] = (ratios.iloc[-1] >= overall * goals).all()
        print(
            f"\n{sampler} / nutpie (targets: {each} on each, {overall} overall; half that in tail ESS)"
        )
        print(ratios.round(1).assign(met=met).to_string())


if __name__ == "__main__":
    workloads = available_workloads()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=workloads, default=list(workloads))
    parser.add_argument("--samplers", nargs="+", choices=TARGETS, default=["fit", "steps"])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--plot", help="a PNG file to write")
    arguments = parser.parse_args()
    rows = []
    with threadpool_limits(1):
        for name in arguments.workloads:
            for sampler in ["nutpie", *arguments.samplers]:
                for row in measure(workloads[name], sampler, arguments.seeds):
                    print(name, sampler, *(f"{k} {v:.3f}" for k, v in row.items()), flush=True)
                    rows.append({"workload": name, "sampler": sampler} | row)
    medians = pd.DataFrame(rows).groupby(["sampler", "workload"], sort=False).median()
    report(medians)
    if arguments.plot:
        plot(medians, arguments.plot)
