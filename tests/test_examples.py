"""The examples run, and converge."""

import runpy
from pathlib import Path

import arviz as az
import nbformat
import numpy as np
import pytest
from nbclient import NotebookClient
from scipy.integrate import quad

import pymc_jm as jm
from pymc_jm.density.graphs import point_function

EXAMPLES = Path(__file__).resolve().parents[1] / "examples"


@pytest.mark.slow
@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.py")), ids=lambda path: path.stem)
def test_example(script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = runpy.run_path(str(script), run_name="__main__")
    assert jm.report(names["idata"]).ok
    for name, truth in names.get("TRUTH", {}).items():
        found = az.summary(names["idata"], var_names=name, round_to="none")
        assert (np.abs(found["mean"] - truth) < 4 * found["sd"]).all()


def test_tumour_growth_hazard_against_adaptive_quadrature():
    example = runpy.run_path(str(EXAMPLES / "tumour_growth.py"))
    visits, subjects = example["simulate"](12)
    model = example["build_model"](visits, subjects)
    b = np.random.default_rng(0).normal([4, 0.7, -1.2], 0.4, (12, 3))
    point = model.initial_point() | {"b": b, "alpha": np.array(0.8)}

    def hazard(t, size, shrinking, growth):
        return np.exp(-1) * (size * (np.exp(-shrinking * t) + np.exp(growth * t) - 1) / np.exp(4)) ** 0.8

    expected = [
        died * np.log(hazard(end, *own)) - quad(hazard, 0, end, tuple(own))[0]
        for (end, died), own in zip(subjects.to_numpy(), np.exp(b), strict=True)
    ]
    (terms,) = point_function(model, model.logp([model["survival"]], sum=False))(point)
    np.testing.assert_allclose(terms, expected, rtol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("ConvergenceWarning" in output.get("text", "") for output in outputs)
