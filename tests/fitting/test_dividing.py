"""A density summed over blocks of subjects is the whole cohort's."""

import threading

import numpy as np
import pymc as pm
import pytest
import xarray as xr
from catalogue import CATALOGUE
from support import joint, trial

import pymc_jm as jm
from pymc_jm.density.carry import carry_at_modes
from pymc_jm.fitting import dividing
from pymc_jm.linking.tape import Tape

QUICK = "centres", "interval_censored"
SHORT = {"tune": 40, "chains": 1, "random_seed": 1, "quiet": True, "compute_convergence_checks": False}


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr(dividing, "SMALLEST_BLOCK", 12)


def every_output(target, x, u):
    state = target.evaluate(x, u)
    return [*state.outputs, *target.subjects_at(state)(-u), target.subject_density(x, u)]


def assert_blocks_change_nothing(model):
    (step,) = jm.steps("b", model=model.pymc)
    target, rng = step.target, np.random.default_rng(0)
    start = target.read(target.origin)
    with np.errstate(all="ignore"):
        target.approximation = carry_at_modes(target, start.x, start)
    x, u = start.x + rng.normal(0, 0.02, start.x.shape), rng.normal(0, 0.3, start.u.shape)
    whole = every_output(target, x, u)
    dividing.divide(model._built, target, threads=2)
    assert len(target._blocks.blocks) == 4
    for found, expected in zip(every_output(target, x, u), whole, strict=True):
        # A hazard's bases are kept in single precision, and each block finds its own.
        np.testing.assert_allclose(
            found, expected, rtol=1e-5, atol=1e-5 * np.abs(expected).max(initial=0)
        )
    assert np.isfinite(whole[0])


@pytest.mark.parametrize(
    "name", [name if name in QUICK else pytest.param(name, marks=pytest.mark.slow) for name in CATALOGUE]
)
def test_every_kind_of_model(name):
    assert_blocks_change_nothing(jm.JointModel(**CATALOGUE[name](61).arguments))


def test_added_priors_count_once_and_events_without_effects_in_every_block(monkeypatch):
    visits, subjects = trial(61)
    events = {"death": "Surv(end, status == 'dead') ~ age"}
    tables = {"visits": visits[visits["id"] > 3], "subjects": subjects, "time": "t"}
    model = jm.JointModel({"y": "y ~ t + (t | id)"}, events, **tables)
    with model.pymc as pymc:
        pm.Potential("belief", -(pymc["random_corr"][0, 1] ** 2) - pymc["death_gamma"].sum() ** 2)
    assert_blocks_change_nothing(model)
    monkeypatch.setattr(jm.density.target.Target, "divide", _priors_in_every_block)
    with pytest.raises(AssertionError, match="Not equal"):
        assert_blocks_change_nothing(model)


def _priors_in_every_block(target, blocks, divided, threads, divide=jm.density.target.Target.divide):
    divide(target, blocks, list(target._shares), threads)


def test_spare_cores_are_used_and_change_no_draw(monkeypatch):
    model, threads, run = joint(*trial(60)), set(), Tape.run
    monkeypatch.setattr(Tape, "run", lambda *given: threads.add(threading.get_ident()) or run(*given))
    alone = model.fit(20, cores=1, **SHORT)
    assert len(threads) == 1
    xr.testing.assert_equal(model.fit(20, cores=3, **SHORT), alone)
    assert len(threads) > 1


def test_a_model_with_added_terms_of_the_effects_stays_whole():
    model = joint(*trial(60))
    with model.pymc as pymc:
        pm.Normal("extra", pymc["b"][:, 0], observed=np.arange(60.0))
    assert dividing._blocks(model._built) == []
