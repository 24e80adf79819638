"""The examples run, and converge."""

import runpy
from pathlib import Path

import arviz as az
import nbformat
import numpy as np
import pandas as pd
import pytest
from nbclient import NotebookClient
from scipy.integrate import quad
from support import assert_moments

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
def test_tumour_growth_risk_against_importance_sampling():
    example = runpy.run_path(str(EXAMPLES / "tumour_growth.py"))
    truth, log_size = example["TRUTH"] | {"log_baseline": np.log([0.3] * 3)}, example["log_size"]
    idata = az.from_dict({"posterior": {name: np.array([[x] * 1000]) for name, x in truth.items()}})
    patient = pd.DataFrame({"who": "new", "year": [0, 0.5, 1, 1.5], "size": [60, 36, 45, 900]})
    fitted = example["follow_up"](example["simulate"](50)[1])
    risk = example["predict"](idata, fitted, patient, landmark=1, horizon=2).sel(subject="new")

    logs = np.random.default_rng(0).normal(truth["typical"], truth["sd"], (200_000, 3)).T[..., None]
    hazards = 0.3 * np.exp(log_size(logs, np.arange(0.01, 2, 0.02)) - 4)
    past, future = 0.02 * hazards.reshape(-1, 2, 50).sum(axis=2).T
    errors = (np.log([60, 36, 45]) - log_size(logs, np.array([0, 0.5, 1]))) / truth["sigma"]
    weights, risks = np.exp(-past - (errors**2).sum(axis=1) / 2), -np.expm1(-future)
    mean = np.average(risks, weights=weights)
    assert_moments(risk, mean, np.sqrt(np.average((risks - mean) ** 2, weights=weights)))


@pytest.mark.slow
@pytest.mark.parametrize("path", sorted(EXAMPLES.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook(path, tmp_path):
    notebook = nbformat.read(path, as_version=4)
    NotebookClient(notebook, timeout=900, resources={"metadata": {"path": tmp_path}}).execute()
    outputs = [output for cell in notebook.cells for output in cell.get("outputs", [])]
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert not any("ConvergenceWarning" in output.get("text", "") for output in outputs)
