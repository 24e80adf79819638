"""Helpers shared by the tests."""

from pathlib import Path

import arviz as az
import numpy as np
import pymc as pm
import pytest

SHARED = Path(__file__).resolve().parents[2] / "shared"
needs_shared = pytest.mark.skipif(not SHARED.exists(), reason="needs ../shared")
PYTHON_MODE = {"compile_kwargs": {"mode": "FAST_COMPILE"}}
LIMIT = 4.5  # Monte Carlo standard errors


def sample(step, draws=200, **options):
    defaults = {"chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
    return pm.sample(draws, step=step, compute_convergence_checks=False, **defaults | options)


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
