"""Fitting, resuming, storing and summarising. All share one compiled model."""

import os
import signal
import subprocess
import sys
import threading
import warnings
from pathlib import Path

import arviz as az
import numba
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from support import EVENT, assert_agree, joint, reject_every_move, trial

import pymc_jm as jm

V, S = trial(60)
QUICK = {"random_seed": 1, "quiet": True}


@pytest.fixture(scope="module")
def model():
    return joint(V, S)


@pytest.fixture(scope="module")
def idata(model):
    with warnings.catch_warnings():
        warnings.simplefilter("error", jm.ConvergenceWarning)
        return model.fit(**QUICK)


def test_posterior_has_the_public_names(idata):
    names = {"y_beta", "y_sigma", "death_gamma", "death_alpha", "random_sd", "random_corr", "b"}
    assert names <= set(idata.posterior)
    assert idata.posterior["b"].sel(subject=60, effect="y: t").shape == (4, 1000)
    assert jm.report(idata).ok
    assert "death_alpha[value(y)]" in az.summary(idata, var_names="death_alpha").index


def test_draws_are_those_of_pm_sample(model, idata):
    plain = pm.sample(chains=4, step=jm.steps("b", model=model.pymc), model=model.pymc, **QUICK)
    assert plain.posterior["b"].equals(idata.posterior["b"])
    # PyMC's own trace transforms the stored values in other machine code, which rounds differently.
    xr.testing.assert_allclose(plain.posterior.dataset, idata.posterior.dataset, rtol=1e-12, atol=1e-14)
    assert len(np.unique(idata.posterior["y_sigma"][:, -1])) == 4


@pytest.mark.slow
def test_agrees_with_nutpie_on_the_same_model(model, idata):
    nuts = model.fit(3000, nuts_sampler="nutpie", compute_convergence_checks=False, **QUICK)
    names = [v for v in idata.posterior if v not in ("b", "random_corr")]
    assert_agree(*(az.summary(fit, var_names=names, round_to="none") for fit in (idata, nuts)))
    assert model.summary(nuts).index.equals(model.summary(idata).index)


def test_summary(model, idata):
    table, alpha = model.summary(idata), idata.posterior["death_alpha"].to_numpy()
    assert list(table.index.unique("submodel")) == ["y", "death", "random effects"]
    row = table.loc["death", "value(y)"]
    limits = np.exp(np.quantile(alpha, [0.025, 0.975]))
    np.testing.assert_allclose(
        row[["hazard_ratio", "hr_lower", "hr_upper"]], [np.exp(alpha.mean()), *limits]
    )
    assert row["ess_bulk"] == pytest.approx(az.ess(alpha[..., 0]))
    assert table.loc["y", "hazard_ratio"].isna().all()


def test_short_run_says_what_to_do(model):
    with pytest.warns(jm.ConvergenceWarning, match="has not converged.*resume=idata"):
        model.fit(20, **QUICK)


def test_default_run_goes_on_until_it_converges(model, monkeypatch):
    monkeypatch.setattr("pymc_jm.reports.convergence.MIN_ESS", 2500)
    with warnings.catch_warnings(action="error", category=jm.ConvergenceWarning):
        longer = model.fit(chains=2, **QUICK)
    assert longer.posterior.sizes["draw"] in (2000, 4000, 8000)
    assert model.summary(longer)["ess_tail"].min() >= 2500


def test_default_run_stops_if_the_longest_run_would_not_do(model, monkeypatch):
    monkeypatch.setattr("pymc_jm.reports.convergence.MIN_ESS", 100_000)
    with pytest.warns(jm.ConvergenceWarning, match="of the 100000 needed"):
        assert model.fit(chains=2, **QUICK).posterior.sizes["draw"] == 1000


def interrupt_later_warm_up(trace, draw):
    if trace.draws < 1300:
        raise KeyboardInterrupt


@pytest.mark.parametrize("options", [{"callback": interrupt_later_warm_up}, {"var_names": ["y_sigma"]}])
@pytest.mark.filterwarnings("ignore::pymc_jm.ConvergenceWarning")
def test_draws_are_kept_if_the_run_cannot_go_on(model, monkeypatch, options):
    monkeypatch.setattr("pymc_jm.reports.convergence.MIN_ESS", 2500)
    with pytest.warns(UserWarning, match="the draws so far were kept"):
        kept = model.fit(chains=2, cores=1, **options | QUICK)
    assert kept.posterior["y_sigma"].shape == (2, 1000)


@pytest.mark.parametrize("store", ["netcdf", "zarr"])
def test_resume_from_a_reloaded_result(model, idata, tmp_path, store):
    getattr(idata, f"to_{store}")(tmp_path / "fit")
    longer = model.fit(1000, resume=getattr(az, f"from_{store}")(tmp_path / "fit"), **QUICK)
    old, new = np.split(longer.posterior["death_alpha"].to_numpy()[..., 0], 2, axis=1)
    np.testing.assert_array_equal(old, idata.posterior["death_alpha"][..., 0])
    np.testing.assert_array_equal(longer.sample_stats["draw"], np.arange(2000))
    # With the same seed, a replay of the first run's noise would show up at the lag of the re-tune.
    assert abs(np.corrcoef(old[:, :850].ravel(), new[:, 150:].ravel())[0, 1]) < 0.15
    assert model.summary(longer)["r_hat"].max() < 1.01
    getattr(longer, f"to_{store}")(tmp_path / "longer")


def test_resume_starts_from_each_chains_last_draw(model, idata, monkeypatch):
    reject_every_move(monkeypatch)
    longer = model.fit(1, resume=idata, tune=2, cores=1, compute_convergence_checks=False, **QUICK)
    for draws in longer.posterior.values():
        np.testing.assert_allclose(draws[:, -1], draws[:, -2], rtol=1e-6, atol=1e-9)


KILLED_RUN = """
import os, signal, sys
from support import joint, trial

def kill(trace, draw):
    if not draw.tuning:
        print(trace.get_values("y_sigma")[draw.draw_idx], flush=True)
    if (draw.chain, draw.draw_idx) == (1, 302):
        os.kill(os.getpid(), signal.SIGKILL)

options = {"chains": 3, "cores": 1, "random_seed": 1, "quiet": True, "callback": kill}
joint(*trial(60)).fit(5, checkpoint=sys.argv[1], checkpoint_seconds=0, **options)
"""


def test_checkpoint_survives_a_kill(model, idata, tmp_path):
    command = [sys.executable, "-c", KILLED_RUN, tmp_path]
    killed = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE)
    assert killed.returncode == -signal.SIGKILL
    finished = model.fit(1000, chains=3, checkpoint=tmp_path, compute_convergence_checks=False, **QUICK)
    draws = finished.posterior["y_sigma"].to_numpy()
    assert [*draws[0, :5], *draws[1, :3]] == list(map(float, killed.stdout.split()))
    assert draws.shape[:2] == finished.sample_stats["b_acceptance"].shape == (3, 1000)
    assert not np.isin(draws[2], draws[:2]).any()
    assert_agree(*(az.summary(fit, var_names="y_beta", round_to="none") for fit in (finished, idata)))
    assert model.fit(1000, chains=3, checkpoint=tmp_path, **QUICK).posterior.equals(finished.posterior)
    with pytest.raises(jm.ResultError, match="different model"):
        joint(V[1:], S).fit(checkpoint=tmp_path)


def interrupt_second_chain(trace, draw):
    if (draw.chain, draw.draw_idx) == (1, 302):
        raise KeyboardInterrupt


def test_interrupted_checkpoint_run_says_how_to_go_on(model, tmp_path):
    options = {"chains": 2, "cores": 1, "checkpoint": tmp_path, "checkpoint_seconds": 0} | QUICK
    with pytest.raises(KeyboardInterrupt, match="Call `fit` again"):
        model.fit(5, callback=interrupt_second_chain, **options)
    finished = model.fit(5, compute_convergence_checks=False, **options)
    assert finished.posterior["y_sigma"].shape == (2, 5)


def test_an_interrupted_fold_is_not_scored(model):
    with pytest.raises(UserWarning, match="interrupted"):
        model.cross_validate(landmark=2, horizon=4, folds=2, draws=5, callback=interrupt_second_chain)


def test_effects_too_large_to_store_are_drawn_afterwards(model, idata, monkeypatch):
    monkeypatch.setattr("pymc_jm.fitting.fitter.MAX_STORED_EFFECTS", 1000)
    lean = model.fit(resume=model.fit(500, compute_convergence_checks=False, **QUICK), **QUICK)
    assert "b" not in lean.posterior
    drawn = model.random_effects(lean, ids=[3, 60], draws=2000, random_seed=1).to_dataset()
    stored = idata.posterior["b"].sel(subject=[3, 60]).to_dataset()
    assert_agree(*(az.summary(draws, round_to="none") for draws in (drawn, stored)))


def test_fit_beyond_memory_is_refused_with_the_estimate(model):
    with pytest.raises(jm.ModelError, match=r"would need about 9\.\d+e\+03 GB"):
        model.fit(10**9, var_names=["b"])


def test_new_data_formulas_and_priors_compile_nothing(idata):
    visits, subjects = trial(45, seed=3)
    markers = {"y": "y ~ ns(t, df=2) + arm + (t | id)", "z": "exp(y) ~ t + (1 | id)"}
    events = {"death": "Surv(end, status == 'dead') ~ arm + value(y) + slope(y) + value(z)"}
    priors = {"death_alpha": pm.StudentT.dist(4, sigma=0.3)}
    with numba.core.event.install_recorder("numba:compile") as compiled:
        model = jm.JointModel(markers, events, visits=visits, subjects=subjects, time="t", priors=priors)
        model.fit(10, cores=1, compute_convergence_checks=False, **QUICK)
    assert [event.data["dispatcher"] for _, event in compiled.buffer] == []


def test_model_rebuilt_in_a_new_process(model, idata, tmp_path):
    idata.to_netcdf(tmp_path / "fit.nc")
    code = (
        "import sys, arviz as az; from support import joint, trial; v, s = trial(60); "
        "print(joint(v[::-1], s[::-1]).summary(az.from_netcdf(sys.argv[1]))['mean'].sum())"
    )
    command = [sys.executable, "-c", code, tmp_path / "fit.nc"]
    printed = subprocess.check_output(command, cwd=Path(__file__).parents[1])
    assert float(printed) == pytest.approx(model.summary(idata)["mean"].sum())


@pytest.mark.parametrize(
    ("subjects", "options", "difference"),
    [
        (S, {"event": jm.Event(EVENT, knots=[0, 1, 2, 3, 4, 5, 6, 7, 7.5, 8])}, "knots"),
        (S, {"event": jm.Event(EVENT, centre={"age": 40})}, "centre > age"),
        (S.assign(arm=pd.Categorical(S["arm"], ["b", "a"])), {}, "levels"),
        (S.assign(arm=S["arm"].replace("a", "A1")), {}, "levels"),
        (S, {"event": EVENT.replace("value", "slope")}, "formula"),
        (S, {"priors": {"death_alpha": pm.Normal.dist(0, 1)}}, "priors > death_alpha"),
    ],
)
def test_result_of_another_model_is_refused(idata, subjects, options, difference):
    other = joint(V, subjects, **options)
    for use in other.summary, other.simulate, lambda result: other.fit(resume=result):
        with pytest.raises(jm.ResultError, match=difference):
            use(idata)


def test_stored_description_is_never_evaluated(model, idata, tmp_path):
    tampered = idata.copy(deep=True)
    tampered.posterior.attrs["pymc_jm_model"] = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with pytest.raises(jm.ResultError):
        model.summary(tampered)
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize("cores", [1, 2])
@pytest.mark.filterwarnings("ignore::pymc_jm.ConvergenceWarning")
def test_interrupt_keeps_the_draws(model, idata, cores, request):
    # A shell starts background jobs with this signal ignored.
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))

    def interrupt_soon(trace, draw):
        if (draw.chain, draw.draw_idx) == (0, 500):
            threading.Timer(0.05, os.kill, (os.getpid(), signal.SIGINT)).start()

    with pytest.warns(UserWarning, match="interrupted"):
        partial = model.fit(20_000, cores=cores, callback=interrupt_soon, **QUICK)
    chains, draws = partial.posterior["y_sigma"].shape
    assert chains <= cores
    assert 100 < draws < 20_000
    assert np.isin(partial.posterior["y_sigma"][:, :100], idata.posterior["y_sigma"]).all()


def test_an_interrupt_inside_compiled_code_stays_an_interrupt(idata, request):
    """PyMC keeps the draws for no other exception. With many subjects, most signals arrive there."""
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGALRM, before))
    pymc = joint(*trial(3000)).pymc
    (step,), point = jm.steps("b", model=pymc), pymc.initial_point()
    step.step(point)

    def sample_until_the_alarm():
        signal.setitimer(signal.ITIMER_REAL, 0.02)
        for _ in range(1000):
            step.step(point)

    for _ in range(20):
        with pytest.raises(KeyboardInterrupt):
            sample_until_the_alarm()


def test_users_can_extend_the_model():
    model = joint(V, S)
    with model.pymc as pymc:
        pm.Potential("belief", -0.5 * ((pymc["death_alpha"] - 2) / 0.01) ** 2)
        pm.Deterministic("ratio", pm.math.exp(pymc["death_alpha"]))
    assert model.fit(**QUICK).posterior["ratio"].mean() == pytest.approx(np.exp(2), rel=0.02)


@pytest.mark.slow
def test_users_can_pass_their_own_steps(model, idata):
    pymc = model.pymc
    step = [
        jm.AssociationMetropolis(
            [pymc["death_alpha"]], proposal=jm.proposals.RandomWalk(0.5), model=pymc
        ),
        *jm.steps("b", exclude="death_alpha", model=pymc),
    ]
    own = model.fit(step=step, compute_convergence_checks=False, **QUICK)
    assert_agree(*(az.summary(fit, var_names="death_alpha", round_to="none") for fit in (own, idata)))
