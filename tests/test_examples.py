"""The examples run, and converge."""

import runpy
from pathlib import Path

import arviz as az
import pytest

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    idata = runpy.run_path(str(script), run_name="__main__")["idata"]
    assert az.summary(idata, round_to="none")["r_hat"].max() <= 1.01
