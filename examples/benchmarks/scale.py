"""How a fit's time and memory grow with subjects, cores and markers."""

import argparse
import multiprocessing
import resource
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from speed import measure
from threadpoolctl import threadpool_limits
from workloads import (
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
    """One chain by the clock, with a spare core and without."""
    model, results = built_example(*simulated_trial(20_000), "spline"), []
    model.fit(1, tune=0, chains=1, **QUIETLY)
    for count in 1, 2:
        start = time.perf_counter()
        results.append(model.fit(1000, chains=1, cores=count, **QUIETLY).posterior)
        print(f"{count} core(s): {time.perf_counter() - start:.1f} s", flush=True)
    print("the same draws:", results[0].equals(results[1]))


def markers() -> None:
    work = on_its_own_graph(built_five_markers)
    with threadpool_limits(1):
        for sampler in "fit", "nutpie":
            print(sampler, *measure(work, sampler, seeds=1), flush=True)


if __name__ == "__main__":
    parts = {part.__name__: part for part in (subjects, cores, markers)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parts[parser.parse_args().part]()
