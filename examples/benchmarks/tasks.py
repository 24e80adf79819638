"""CPU time and memory of what follows a fit. `docs/performance.md` gives the method."""

import argparse
import time
import tracemalloc
import warnings
from collections.abc import Callable
from statistics import median

from speed import measure
from threadpoolctl import threadpool_limits
from workloads import available_workloads, built_weibull, simulated_trial

import pymc_jm as jm

QUIETLY = {"progressbar": False}


def cpu_seconds(task: Callable[[], object]) -> float:
    start = time.process_time()
    task()
    return time.process_time() - start


def report(name: str, task: Callable[[], object], repeats: int = 3, target: float | None = None) -> None:
    """A first run compiles and a second measures memory, which slows it; neither is timed."""
    task()
    tracemalloc.start()
    task()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    seconds = median(cpu_seconds(task) for _ in range(repeats))
    verdict = f"; target {target:.2f} s {'met' if seconds <= target else 'MISSED'}" if target else ""
    print(f"{name}: {seconds:.2f} s, {peak / 1e6:.0f} MB{verdict}", flush=True)


def on_pbc() -> None:
    baseline = next(iter(available_workloads().values()))
    nutpie = median(run["seconds"] for run in measure(baseline, "nutpie", 3))
    print(f"nutpie: {nutpie:.2f} s")
    visits, subjects = jm.datasets.pbc()
    report("fit_ml, Weibull", built_weibull(visits, subjects).fit_ml, target=nutpie / 20)

    markers = {"bili": "log(bili) ~ year * sex + (year | id)"}
    event = "Surv(years, status != 'alive') ~ sex + value(bili)"
    tables = {"visits": visits, "subjects": subjects}
    model = jm.JointModel(markers, {"failure": event}, time="year", **tables)
    idata = model.fit(random_seed=1, cores=1, quiet=True)
    report("log-likelihood", lambda: model.compute_log_likelihood(idata, **QUIETLY), 1, nutpie)
    report("score", lambda: model.score(idata, landmark=5, horizon=8, **tables), target=nutpie / 20)
    one = {name: table[table["id"] == 2] for name, table in tables.items()}
    report("predict one", lambda: model.predict_event(idata, landmark=5, times=[8], **one))
    many = dict(zip(tables, model.simulate(idata, n_subjects=10_000, random_seed=1), strict=True))
    window = {"landmark": 2, "times": [4, 6, 8]} | QUIETLY
    report("predict 10,000", lambda: model.predict_event(idata, **many, **window), 1)

    markers |= {
        "protime": "protime ~ year * sex + (year | id)",
        "ascites": jm.Marker("ascites ~ year + sex + (1 | id)", family="bernoulli"),
    }
    events = {"failure": jm.Event(f"{event} + value(protime) + value(ascites)", baseline="weibull")}
    report("fit_ml, three markers", jm.JointModel(markers, events, time="year", **tables).fit_ml, 1)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--subjects", type=int, default=50_000, help="for the large maximum likelihood")
    count = parser.parse_args().subjects
    warnings.simplefilter("error", jm.ConvergenceWarning)  # only clean fits count
    with threadpool_limits(1):
        on_pbc()
        report(f"fit_ml, {count:,} subjects", built_weibull(*simulated_trial(count)).fit_ml, 1)
