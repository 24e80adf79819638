"""Interrupts, checkpoint folders, seeds and options. All share one compiled model."""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import numba
import numpy as np
import pymc as pm
import pytensor
import pytest
import xarray as xr
from pymc.backends.zarr import ZarrTrace
from support import joint, trial

import pymc_jm as jm
from pymc_jm.errors import InterruptWarning
from pymc_jm.fitting import converging
from pymc_jm.fitting import fitter as fitting

TUNE = 5
SHORT = {"tune": TUNE, "chains": 2, "cores": 1, "random_seed": 1, "quiet": True}
UNCHECKED = SHORT | {"compute_convergence_checks": False}
ONE_CHAIN = UNCHECKED | {"chains": 1}
TWO_NAMES = {"var_names": ["y_sigma", "death_alpha"]}  # Zarr is slow to make each array

pytestmark = pytest.mark.filterwarnings("ignore::pymc_jm.ConvergenceWarning")


@pytest.fixture(scope="module")
def model():
    return joint(*trial(60))


@pytest.fixture(scope="module")
def idata(model):
    return model.fit(10, **UNCHECKED)


@pytest.fixture(autouse=True)
def ctrl_c_works():
    """A shell starts background jobs with this signal ignored."""
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    assert signal.signal(signal.SIGINT, before) is signal.default_int_handler


def fit(model, *args, **options):
    """An escaped interrupt would stop pytest, not fail the test."""
    try:
        return model.fit(*args, **options)
    except KeyboardInterrupt:
        pytest.fail("The interrupt escaped.")


def ctrl_c_in(monkeypatch, owner, name):
    original = getattr(owner, name)

    def interrupted(*args, **kwargs):
        signal.raise_signal(signal.SIGINT)
        return original(*args, **kwargs)

    monkeypatch.setattr(owner, name, interrupted)


def ctrl_c_at(chain, position):
    def callback(trace, draw):
        if (draw.chain, draw.draw_idx) == (chain, TUNE + position):
            signal.raise_signal(signal.SIGINT)

    return callback


def sigma(idata):
    return idata.posterior["y_sigma"].to_numpy()


@pytest.mark.parametrize(
    ("owner", "name", "cores"),
    [(pm, "to_inference_data", 1), (pm, "to_inference_data", 2), (converging, "diagnostics", 1)],
)
def test_interrupt_after_the_last_draw_loses_nothing(model, idata, monkeypatch, owner, name, cores):
    ctrl_c_in(monkeypatch, owner, name)
    with pytest.warns(InterruptWarning):
        kept = fit(model, 10, **SHORT | {"cores": cores})
    np.testing.assert_array_equal(sigma(kept), sigma(idata))


def test_interrupt_while_old_and_new_draws_are_joined(model, idata, monkeypatch):
    ctrl_c_in(monkeypatch, xr, "concat")
    with pytest.warns(InterruptWarning):
        assert sigma(fit(model, 10, resume=idata, **UNCHECKED)).shape == (2, 20)


def test_interrupt_before_any_draw_is_an_interrupt(model):
    with pytest.raises(KeyboardInterrupt):
        model.fit(10, callback=ctrl_c_at(0, -2), **UNCHECKED)


def test_interrupt_at_the_end_of_a_chain_stops_the_next(model):
    with pytest.warns(InterruptWarning):
        assert sigma(fit(model, 10, callback=ctrl_c_at(0, 9), **UNCHECKED)).shape == (1, 10)


def test_compiled_code_gives_an_interrupt_no_python_frame_to_land_in():
    """One that landed while numba built its results could end in a segmentation fault."""
    copy = numba.njit(lambda x: (x.copy(), x.copy()))
    copy(x := np.ones(2))
    events = []
    sys.setprofile(lambda frame, *_: events.append(frame.f_code.co_name))
    copy(x)
    sys.setprofile(None)
    assert "_numba_unpickle" not in events


def test_fit_outside_the_main_thread(model, idata):
    with ThreadPoolExecutor(1) as pool:
        np.testing.assert_array_equal(
            sigma(pool.submit(model.fit, 10, **UNCHECKED).result()), sigma(idata)
        )


@pytest.mark.parametrize(("position", "common"), [(-2, 10), (3, 14)])
def test_interrupted_resume_keeps_the_finished_chains(model, idata, tmp_path, position, common):
    whole = model.fit(10, resume=idata, **UNCHECKED)
    with pytest.warns(InterruptWarning, match="surplus"):
        kept = fit(model, 10, resume=idata, callback=ctrl_c_at(1, position), **UNCHECKED)
    np.testing.assert_array_equal(sigma(kept), sigma(whole)[:, :common])
    assert sigma(kept.sel(chain=[1], draw=[9])).shape == (1, 1)

    kept.to_netcdf(tmp_path / "kept.nc")
    finished = model.fit(25 - common, resume=xr.load_datatree(tmp_path / "kept.nc"), **UNCHECKED)
    np.testing.assert_array_equal(sigma(finished)[0, :20], sigma(whole)[0])
    np.testing.assert_array_equal(sigma(finished)[1, :common], sigma(whole)[1, :common])
    assert sigma(finished).shape == finished.sample_stats["b_acceptance"].shape == (2, 25)
    assert "surplus" not in finished


def test_interrupted_zarr_trace_has_no_blank_draws(model, idata):
    options = {"trace": ZarrTrace(draws_per_chunk=4), "callback": ctrl_c_at(1, 7)}
    with pytest.warns(InterruptWarning):
        kept = fit(model, 10, **options | TWO_NAMES | UNCHECKED)
    np.testing.assert_array_equal(sigma(kept), sigma(idata)[:, :7])
    assert kept.sample_stats["sampler_0__b_acceptance"].shape == (2, 7)


def test_error_in_a_continuation_is_raised(model, monkeypatch):
    monkeypatch.setattr(converging, "DRAWS", 10)
    monkeypatch.setattr("pymc_jm.reports.convergence.MIN_ESS", 0)
    seen = []

    def fail_later(trace, draw):
        seen.append(draw)
        if len(seen) > 2 * (TUNE + 10):
            raise ValueError("a fault")

    with pytest.raises(ValueError, match="a fault"):
        model.fit(callback=fail_later, **SHORT)


def test_none_means_the_default(model):
    names = "cores chains var_names step trace nuts_sampler initvals target_accept callback"
    blank = dict.fromkeys(names.split())
    first = model.fit(3, **SHORT | blank)
    assert first.posterior["b"].shape == (4, 3, 60, 2)
    assert sigma(model.fit(3, resume=first, **SHORT | blank | {"cores": 1})).shape == (4, 6)


@pytest.mark.parametrize(
    ("seed", "store"), [(None, "zarr"), (np.random.default_rng(0), "netcdf"), (2**100, "netcdf")]
)
def test_recorded_seed_repeats_the_fit(model, tmp_path, seed, store):
    first = model.fit(3, **UNCHECKED | TWO_NAMES | {"random_seed": seed})
    getattr(first, f"to_{store}")(tmp_path / "fit")
    attrs = xr.load_datatree(tmp_path / "fit", engine=store.replace("net", "h5net")).posterior.attrs
    assert attrs["pymc_jm_version"] == jm.__version__
    again = model.fit(3, **UNCHECKED | {"random_seed": attrs["random_seed"]})
    np.testing.assert_array_equal(sigma(again), sigma(first))


def test_resumed_result_names_each_seed(model, idata):
    attrs = model.fit(3, resume=idata, **UNCHECKED | {"random_seed": 2}).posterior.attrs
    assert attrs["random_seed"] == 2
    assert json.loads(attrs["pymc_jm_history"]) == [[jm.__version__, 1], [jm.__version__, 2]]


@pytest.mark.parametrize(
    "options",
    [
        {"backend": "jax"},
        {"nuts_sampler": "numpyro"},
        {"nuts_sampler": "blackjax"},
        {"nuts_sampler": "nutpie", "compile_kwargs": {"backend": "jax"}},
    ],
)
def test_jax_is_refused(model, options):
    with pytest.raises(jm.ModelError, match="JAX"):
        model.fit(**options)


def test_jax_steps_are_refused(model):
    with pytest.raises(jm.ModelError, match="JAX"):
        jm.steps("b", model=model.pymc, compile_kwargs={"mode": "JAX"})


def test_float32_is_refused():
    with pytensor.config.change_flags(floatX="float32"), pytest.raises(jm.ModelError, match="float64"):
        joint(*trial()).fit()


def test_resume_with_nutpie_is_refused(model, idata):
    with pytest.raises(jm.ResultError, match="nutpie cannot"):
        model.fit(resume=idata, nuts_sampler="nutpie")


def test_another_samplers_draws_can_be_continued_and_saved(model, idata, tmp_path):
    other = idata.copy()
    other["sample_stats"] = xr.Dataset({"diverging": idata.posterior["y_sigma"] > 0})
    longer = model.fit(10, resume=other, **UNCHECKED)
    longer.to_netcdf(tmp_path / "longer.nc")
    assert jm.report(longer).steps.loc["NUTS", "nonfinite"] == 1


@pytest.mark.slow
def test_nutpies_draws_can_be_continued_and_saved(model, tmp_path):
    nuts = model.fit(100, nuts_sampler="nutpie", **UNCHECKED | {"tune": 200})
    longer = model.fit(100, resume=nuts, **UNCHECKED)
    longer.to_netcdf(tmp_path / "longer.nc")
    assert sigma(longer).shape == (2, 200)
    assert set(jm.report(longer).steps.index) == {"b", "population", "NUTS"}


def test_memory_guard_counts_the_parent_and_fresh_interpreters(model, monkeypatch):
    sizes = []

    def refuse(size, *_):
        sizes.append(size)
        raise jm.ModelError

    monkeypatch.setattr(fitting, "refuse_beyond_memory", refuse)
    for cores, start in (1, "fork"), (2, "fork"), (3, "fork"), (3, "spawn"):
        with pytest.raises(jm.ModelError):
            model.fit(cores=cores, mp_ctx=start)
    process = sizes[2] - sizes[1]
    assert list(np.diff(sizes)) == [2 * process, process, 3 * fitting.INTERPRETER]


@pytest.fixture(scope="module")
def original(model, tmp_path_factory):
    """A folder with files of one draw each, and its result."""
    folder = tmp_path_factory.mktemp("checkpoint")
    return folder, model.fit(3, checkpoint=folder, checkpoint_seconds=0, **ONE_CHAIN)


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


def test_checkpoint_files_record_the_seed(model, folder):
    longer = model.fit(
        4, checkpoint=folder, checkpoint_seconds=None, **ONE_CHAIN | {"random_seed": None}
    )
    first, last = (xr.load_datatree(folder / f"chain-0-from-{k:09}.nc").posterior.attrs for k in (0, 3))
    assert (first["random_seed"], first["pymc_jm_version"]) == (1, jm.__version__)
    assert last["random_seed"] == longer.posterior.attrs["random_seed"] != 1


def test_copies_and_subfolders_are_not_draws(model, original, folder):
    shutil.copy(folder / "chain-0-from-000000000.nc", folder / "chain-0-from-000000000 (1).nc")
    shutil.copytree(original[0], folder / "second")
    assert model.fit(3, checkpoint=folder, **ONE_CHAIN).posterior.equals(original[1].posterior)


@pytest.mark.parametrize(("position", "size"), [(1, 5000), (2, 0)])
def test_damaged_file_is_named_and_made_up_for(model, original, folder, position, size):
    os.truncate(path := folder / f"chain-0-from-{position:09}.nc", size)
    with pytest.warns(UserWarning, match=f"{path.name} is damaged"):
        mended = model.fit(3, checkpoint=folder, **ONE_CHAIN)
    np.testing.assert_array_equal(sigma(mended)[0, :2], np.delete(sigma(original[1])[0], position))
    assert sigma(mended).shape == (1, 3)
    path.unlink()
    with warnings.catch_warnings(action="error", category=UserWarning):
        assert model.fit(3, checkpoint=folder, **ONE_CHAIN).posterior.equals(mended.posterior)


def test_overlapping_file_is_named_and_left_out(model, original, folder):
    original[1].to_netcdf(folder / "chain-0-from-000000000.nc")
    with pytest.warns(UserWarning, match="chain-0-from-00000000[12].nc overlaps"):
        longer = model.fit(4, checkpoint=folder, **ONE_CHAIN)
    assert (folder / "chain-0-from-000000003.nc").exists()
    np.testing.assert_array_equal(sigma(longer)[:, :3], sigma(original[1]))


def test_second_fit_cannot_share_the_folder(model, tmp_path):
    def second_fit(trace, draw):
        with pytest.raises(jm.ResultError, match="Another fit"):
            model.fit(2, checkpoint=tmp_path, **ONE_CHAIN)

    model.fit(1, checkpoint=tmp_path, callback=second_fit, **ONE_CHAIN)


KILLED_PARENT = """
import os, signal, sys
from pymc_jm.fitting.checkpoints import Checkpoint

with Checkpoint(sys.argv[1], 0).locked():
    if not os.fork():
        print(flush=True)
        sys.stdin.read()
        os._exit(0)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.slow
def test_orphaned_worker_does_not_keep_the_lock(model, tmp_path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", KILLED_PARENT, tmp_path], **pipes) as parent:
        parent.stdout.readline()
        assert parent.wait() == -signal.SIGKILL
        model.fit(1, checkpoint=tmp_path, **ONE_CHAIN)


@contextmanager
def read_only(source):
    """A copy that cannot be written to. Root could, so it acts as nobody meanwhile."""
    with tempfile.TemporaryDirectory() as name:
        shutil.copytree(source, name, dirs_exist_ok=True)
        Path(name).chmod(0o555)
        user = os.geteuid()
        with suppress(PermissionError):
            os.seteuid(65534)
        try:
            yield name
        finally:
            os.seteuid(user)


def test_read_only_folder_opens_but_is_refused_before_sampling(model, original):
    model.fit(3, checkpoint=original[0], **ONE_CHAIN)  # nobody may be unable to import
    with read_only(original[0]) as folder:
        assert model.fit(3, checkpoint=folder, **ONE_CHAIN).posterior.equals(original[1].posterior)
        with pytest.raises(jm.ResultError, match=f"{folder} cannot be written to"):
            model.fit(4, checkpoint=folder, callback=pytest.fail, **ONE_CHAIN)


def test_interrupt_writes_the_draws_since_the_last_file(model, idata, tmp_path):
    with pytest.raises(KeyboardInterrupt, match="Call `fit` again"):
        model.fit(10, checkpoint=tmp_path, callback=ctrl_c_at(1, 3), **UNCHECKED)
    np.testing.assert_array_equal(
        sigma(model.fit(4, checkpoint=tmp_path, **UNCHECKED)), sigma(idata)[:, :4]
    )


def test_interrupt_waits_for_a_file_to_be_written(model, tmp_path, monkeypatch):
    ctrl_c_in(monkeypatch, xr.DataTree, "to_netcdf")
    with pytest.raises(KeyboardInterrupt, match="Call `fit` again"):
        model.fit(3, checkpoint=tmp_path, **UNCHECKED)
    assert [path.name for path in tmp_path.glob("chain-*")] == ["chain-0-from-000000000.nc"]
