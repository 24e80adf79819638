"""How a fit's time and memory grow with subjects, cores and markers, and the wait for a first answer."""

import argparse
import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from speed import measure
from threadpoolctl import threadpool_limits
from workloads import (
    EXAMPLES,
    PLAIN_MODELS,
    built_example,
    built_five_markers,
    on_its_own_graph,
    simulated_trial,
)

import pymc_jm as jm

QUIETLY = {"quiet": True, "compute_convergence_checks": False, "random_seed": 1}


def one_size(subjects: int) -> dict[str, float]:
    """One chain of the default length. With one core, the process's peak is all that a fit takes."""
    start, marks = time.process_time(), {}
    model = built_example(*simulated_trial(subjects), "spline")
    building = time.process_time() - start

    def mark(trace: Any, draw: Any) -> None:
        marks.setdefault(draw.tuning, time.process_time())
        marks["end"] = time.process_time()

    step = jm.steps("b", model=model.pymc)
    start = time.process_time()
    idata = model.fit(chains=1, step=step, callback=mark, **QUIETLY)
    seconds = marks["end"] - start
    return {
        "building s": building,
        "fit s": seconds,
        "ms per effective draw": 1000 * seconds / model.summary(idata)["ess_bulk"].min(),
        "warm-up share": (marks[False] - start) / seconds,
        "peak GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
    }


def subjects() -> None:
    one_size(300)  # fills the caches
    for count in 5_000, 50_000, 100_000, 500_000:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            row = pool.submit(one_size, count).result()
        print(f"{count:,}:", ", ".join(f"{value:.3g} {name}" for name, value in row.items()), flush=True)


def cores() -> None:
    model = built_example(*simulated_trial(5000), "spline")
    model.fit(1, tune=0, chains=1, **QUIETLY)
    for count, threads in (1, 1), (2, 1), (2, 8):
        with threadpool_limits(threads):
            start = time.perf_counter()
            model.fit(4000, chains=2, cores=count, **QUIETLY)
        print(
            f"{count} core(s), {threads} BLAS thread(s): {time.perf_counter() - start:.1f} s", flush=True
        )


def markers() -> None:
    work = on_its_own_graph(built_five_markers)
    with threadpool_limits(1):
        for sampler in "fit", "nutpie":
            print(sampler, *measure(work, sampler, seeds=1), flush=True)


def first_answer() -> None:
    commands = {"README example": [EXAMPLES / "pbc.py"]}
    commands |= {"plain_models.py pbc": [PLAIN_MODELS, "pbc"]} if PLAIN_MODELS.exists() else {}
    for name, command in commands.items():
        with tempfile.TemporaryDirectory() as folder:
            caches = {"PYTENSOR_FLAGS": f"base_compiledir={folder}"}
            for state in "cold", "warm":
                start = time.perf_counter()
                subprocess.run(
                    [sys.executable, *command], env=os.environ | caches, check=True, capture_output=True
                )
                print(f"{name}, {state}: {time.perf_counter() - start:.1f} s", flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (subjects, cores, markers, first_answer)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
