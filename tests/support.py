"""Helpers shared by the tests."""

from pathlib import Path

import arviz as az
import numpy as np
import pandas as pd
import pymc as pm
import pytest

import pymc_jm as jm
from pymc_jm.density.graphs import point_function
from pymc_jm.sampling import subject_move

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
PYTHON_MODE = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
LIMIT = 4.5  # Monte Carlo standard errors


def sample(step, draws=200, **options):
    defaults = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
    return pm.sample(draws, step=step, compute_convergence_checks=False, **defaults | options)


def reject_every_move(monkeypatch):
    decide = subject_move._decide
    monkeypatch.setattr("pymc_jm.sampling.rule.Ratio.accepts", lambda self, uniform: False)
    monkeypatch.setattr(subject_move, "_decide", lambda *given: decide(*given[:-1], given[-1] + 1))


def assert_moments(draws, mean, sd):
    """Check (chain, draw) values against an exact mean and SD."""
    draws = np.asarray(draws)
    assert az.ess(draws) > 100
    assert abs(draws.mean() - mean) < LIMIT * az.mcse(draws)
    assert abs(draws.std() - sd) < LIMIT * az.mcse(draws, method="sd")


def assert_agree(summary, reference):
    """Check two ArviZ summaries' means and SDs against their combined Monte Carlo errors."""
    for moment in "mean", "sd":
        error = np.hypot(summary[f"mcse_{moment}"], reference[f"mcse_{moment}"])
        z = (summary[moment] - reference[moment]) / error
        assert (z.abs() < LIMIT).all(), z


def trial(n=30, seed=0):
    """Small (visits, subjects) tables with a column of each kind."""
    rng = np.random.default_rng(seed)
    subjects = pd.DataFrame(
        {
            "id": np.arange(1, n + 1),
            "end": rng.uniform(2, 8, n),
            "entry": rng.uniform(0, 1.5, n),
            "status": np.resize(["dead", "alive", "dead", "moved"], n),
            "arm": np.resize(["a", "a", "b", "b", "b"], n),
            "age": rng.normal(50, 10, n),
        }
    )
    who = np.repeat(np.arange(n), 4)
    t = subjects["end"].to_numpy()[who] * np.tile([0, 0.2, 0.5, 0.8], n)
    level = rng.normal(1, 0.7, n)[who] + rng.normal(0.1, 0.1, n)[who] * t
    visits = pd.DataFrame(
        {
            "id": who + 1,
            "t": t,
            "y": level + rng.normal(0, 0.3, 4 * n),
            "sick": rng.binomial(1, 1 / (1 + np.exp(1 - level))),
            "count": rng.poisson(np.exp(level)),
            "dose": rng.integers(0, 3, 4 * n) / 2,
        }
    )
    return visits, subjects


MARKER = "y ~ t + arm + (t | id)"
EVENT = "Surv(end, status == 'dead') ~ age + value(y)"


def joint(visits, subjects=None, marker=MARKER, event=EVENT, **options):
    markers = marker if isinstance(marker, dict) else {"y": marker}
    events = event if isinstance(event, dict) else {"death": event}
    return jm.JointModel(markers, events, visits=visits, subjects=subjects, **{"time": "t"} | options)


def prior_point(model, **fixed):
    """A point at which every parameter differs, and the natural values that it stands for."""
    rng, pymc = np.random.default_rng(0), model.pymc
    point = {name: x + rng.normal(0, 0.2, x.shape) for name, x in pymc.initial_point().items()} | fixed
    values = point_function(pymc, pymc.replace_rvs_by_values(pymc.unobserved_RVs))(point)
    return point, {rv.name: value for rv, value in zip(pymc.unobserved_RVs, values, strict=True)}


def log_density(model, point, name=None):
    """All of the model's, or the terms of one factor."""
    pymc = model.pymc
    terms = point_function(pymc, pymc.logp([pymc[name]] if name else None, sum=False))(point)
    return terms[0] if name else sum(term.sum() for term in terms)


def as_result(model, draws):
    """One chain of chosen parameter values, as if the model had sampled them."""
    names, pymc = model._spec.parameter_names, model.pymc
    posterior = {name: np.array([[draw[name] for draw in draws]], float) for name in names}
    dims = {name: list(pymc.named_vars_to_dims[name]) for name in names}
    idata = az.from_dict(
        {"posterior": posterior}, dims=dims, coords={d: list(c) for d, c in pymc.coords.items()}
    )
    idata.posterior.attrs["pymc_jm_model"] = model._built.description
    return idata
