"""CPU time from the start of a process to an exported model's first risk, over that of the import.

python examples/benchmarks/first_risk.py FOLDER  # which keeps the exported files between runs
"""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import pymc_jm as jm

DEATH = "Surv(years, status == 'dead') ~ sex + value(bili)"
MODELS = {
    "plain": ({"bili": "log(bili) ~ year + (year | id)"}, {"death": f"{DEATH} + age"}),
    "rich": (
        {
            "bili": "log(bili) ~ ns(year, df=2) * sex + (ns(year, df=2) | id)",
            "ascites": jm.Marker("ascites ~ year + (1 | id)", "bernoulli"),
        },
        {
            "death": f"{DEATH} + ns(age, df=3) + slope(bili) + value(ascites)",
            "transplant": jm.Event(
                "Surv(years, status == 'transplanted') ~ age + value(bili)", baseline="piecewise"
            ),
        },
    ),
}
PROGRAM = """
import sys, time
import pandas as pd
import pymc_jm as jm
imported = time.process_time()
subjects = pd.DataFrame({"id": [1], "age": 56, "sex": "female"})
visits = pd.DataFrame({"id": 1, "year": [0, 1, 2], "bili": [1.1, 1.9, 3.2], "ascites": 0})
jm.load(sys.argv[1]).predict_event(visits=visits, subjects=subjects, landmark=2, times=[4, 7])
print(imported, time.process_time())
"""
RUNS = 5


def main(folder: Path) -> None:
    # Without cached bytecode the import takes three times as long, which would flatter the ratio.
    environment = os.environ | {
        "PYTHONDONTWRITEBYTECODE": "",
        "PYTHONPYCACHEPREFIX": str(folder / "pyc"),
    }
    visits, subjects = jm.datasets.pbc()
    for name, submodels in MODELS.items():
        if not (path := folder / f"{name}.nc").exists():
            model = jm.JointModel(*submodels, visits=visits, subjects=subjects, time="year")
            model.export(model.fit(quiet=True, random_seed=1), path)
        command = [sys.executable, "-c", PROGRAM, path]
        printed = [subprocess.check_output(command, env=environment) for _ in range(1 + RUNS)]
        imported, done = np.array([line.split() for line in printed[1:]], float).T  # the first warms up
        times = f"import {np.median(imported):.2f} s, first risk {np.median(done):.2f} s"
        print(f"{name}: {times}, ratio {np.median(done / imported):.2f}")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
