"""Long studies that can be stopped, resumed and shared among processes."""

import json
from collections.abc import Callable, Iterable
from pathlib import Path

import pandas as pd
from threadpoolctl import threadpool_limits


def run_missing(folder: Path, seeds: Iterable[int], run: Callable[[int], dict]) -> pd.DataFrame:
    """Store `run(seed)` in the folder for each seed that it lacks, and return all by seed."""
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if not (path := folder / f"{seed}.json").exists():
            with threadpool_limits(1):
                path.write_text(json.dumps(row := run(seed)))
            print(folder.name, seed, row, flush=True)
    rows = {int(path.stem): json.loads(path.read_text()) for path in folder.glob("*.json")}
    return pd.DataFrame.from_dict(rows, orient="index").sort_index()
