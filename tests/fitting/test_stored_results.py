"""Results and checkpoints that commit 5eb2f17 stored, in format 1."""

import json
import shutil

import arviz as az
import numpy as np
import pymc as pm
import pytest
import xarray as xr
from format_1.calls import CALLS, FOLDER, answers, build, tables
from support import LIMIT

import pymc_jm as jm

QUICK = {"cores": 1, "quiet": True, "random_seed": 1, "compute_convergence_checks": False}


def stored(name):
    return xr.load_datatree(FOLDER / f"{name}.nc")


@pytest.mark.parametrize(
    "name", ["spline_by_arm", pytest.param("tied_and_competing", marks=pytest.mark.slow), "ridge"]
)
def test_old_summary_and_predictions(name):
    found, old = answers(build(name), stored(name), repeats=20), np.load(FOLDER / f"{name}.npz")
    np.testing.assert_allclose(found["summary"], old["summary"], rtol=1e-10)
    np.testing.assert_allclose(found["baseline"], old["baseline"], rtol=1e-5)
    for quantity in "risk", "value":
        (mean, error), (old_mean, old_error) = found[quantity], old[quantity]
        assert (np.abs(mean - old_mean) < LIMIT * np.hypot(error, old_error)).all()


@pytest.mark.parametrize("name", CALLS)
def test_the_stored_choices_and_priors_win(name):
    model, idata = build(name), stored(name)
    twin, old = model._built.for_result(idata), json.loads(idata.posterior.attrs["pymc_jm_model"])
    assert twin is not model._built
    assert not twin.spec.grouping.events
    assert twin.spec.events["death"].baseline.knots.tolist() == old["events"]["death"]["knots"]
    assert twin.priors.text["random_sd"] == old["priors"]["random_sd"]
    for variable, constants in old["prior constants"].items():
        np.testing.assert_allclose(twin.priors.numbers[variable], constants, rtol=1e-6, atol=1e-9)


def test_another_call_or_other_data_is_still_refused():
    markers, events = CALLS["spline_by_arm"]
    visits, subjects = tables()
    others = {
        "knots": ({"death": jm.Event(events["death"], knots=3)}, subjects),
        "prior constants > death_gamma": (events, subjects.assign(age=2 * subjects["age"])),
    }
    for difference, (own, table) in others.items():
        with pytest.raises(jm.ResultError, match=difference):
            jm.JointModel(markers, own, visits=visits, subjects=table, time="t").summary(
                stored("spline_by_arm")
            )


def test_additions_follow_the_result():
    model = build("spline_by_arm")
    with model.pymc as pymc:
        pm.Normal("earlier", pymc["death_alpha"][0], pm.HalfNormal("spread"), observed=[0.3, 0.5])
        pm.Potential("belief", -(pymc["random_sd"] ** 2))
    twin = model._built.for_result(stored("spline_by_arm")).pymc
    point = twin.initial_point() | {"spread_log__": np.array(0.0)}
    terms = twin.compile_logp([twin["earlier"], twin["belief"]], sum=False, mode="FAST_COMPILE")(point)
    np.testing.assert_allclose(terms[0], -(np.array([0.3, 0.5]) ** 2 + np.log(2 * np.pi)) / 2)
    np.testing.assert_allclose(terms[1], -np.exp(2 * point["random_sd_log__"]))


def test_a_prior_that_was_not_stored_cannot_be_continued():
    with pytest.raises(jm.ResultError, match="did not store the scale"):
        build("ridge").fit(5, resume=stored("ridge"), **QUICK)


@pytest.mark.slow
def test_old_runs_go_on_and_are_compared(tmp_path):
    model, folder = build("spline_by_arm"), shutil.copytree(FOLDER / "checkpoint", tmp_path / "run")
    first = xr.load_datatree(folder / "chain-0-from-000000000.nc").posterior["y_beta"][0]
    longer = model.fit(300, checkpoint=folder, chains=2, **QUICK)
    np.testing.assert_array_equal(longer.posterior["y_beta"][0, :5], first)
    resumed = model.fit(300, resume=stored("spline_by_arm"), **QUICK)
    for idata in longer, resumed:
        idata.to_netcdf(tmp_path / "again.nc")
        table = model.summary(xr.load_datatree(tmp_path / "again.nc"))
        old = np.load(FOLDER / "spline_by_arm.npz")["summary"]
        assert (np.abs(table["mean"] - old[:, 0]) < 1.5 * table["sd"]).all()
    assert np.isfinite(az.loo(model.compute_log_likelihood(resumed, progressbar=False)).elpd)
