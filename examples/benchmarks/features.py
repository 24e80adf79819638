"""Each family, association and kind of event, timed against nutpie on the same `model.pymc`."""

import argparse
from pathlib import Path

from batches import run_missing
from catalogue import CATALOGUE
from speed import measure
from workloads import on_its_own_graph, tumour_growth

import pymc_jm as jm

NAMES = [*CATALOGUE, "tumour_growth"]
SUBJECTS, TARGET = 300, 2


def timed(number: int) -> dict:
    if (name := NAMES[number]) in CATALOGUE:
        work, ours = (
            on_its_own_graph(lambda: jm.JointModel(**CATALOGUE[name](SUBJECTS).arguments)),
            "fit",
        )
    else:
        work, ours = tumour_growth(), "steps"
    (own,), (nutpie,) = (measure(work, sampler, seeds=1) for sampler in (ours, "nutpie"))
    ratio = own["rate"] / nutpie["rate"]
    return {"name": name, "nutpie ESS/s": nutpie["rate"], "ratio": ratio, "r_hat": own["r_hat"]}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="keeps the results, so that a run can be resumed")
    parser.add_argument("--names", nargs="+", choices=NAMES, default=NAMES)
    arguments = parser.parse_args()
    rows = run_missing(arguments.folder, map(NAMES.index, arguments.names), timed).set_index("name")
    print(rows.round(3).assign(met=rows["ratio"] >= TARGET).to_string())
