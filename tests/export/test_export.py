"""An exported file predicts as its model does, and holds nothing of any subject."""

import inspect
import json
import re
import subprocess
import sys

import h5py
import numpy as np
import pandas as pd
import pymc as pm
import pytest
import xarray as xr
from catalogue import CATALOGUE, LOGISTIC
from export_format_1 import write as stored
from format_1 import calls
from support import LIMIT, as_result, joint, prior_point, trial

import pymc_jm as jm
from pymc_jm.export import writing

STEADY = 0.005  # what is promised of a mean risk between seeds
SAMPLE = "chain", "draw"


def some_draws(model, count=400):
    """Every parameter differs, the hazards are moderate, and each baseline is rough."""
    rng, (_, values) = np.random.default_rng(0), prior_point(model)
    values |= {n: 0.3 * x for n, x in values.items() if n.endswith(("alpha", "cluster", "random_sd"))}
    values |= {n: x + rng.normal(0, 0.3, x.shape) for n, x in values.items() if "baseline" in n}
    return as_result(model, [values] * count)


def exported(model, idata, folder):
    model.export(idata, folder / "tool.nc")
    return jm.load(folder / "tool.nc")


def assert_same_predictions(model, idata, tool, **task):
    ours, theirs = (
        model.predict_event(idata, random_seed=1, **task),
        tool.predict_event(random_seed=1, **task),
    )
    assert ((ours["risk"].mean(SAMPLE) > 0.02) & (ours["risk"].mean(SAMPLE) < 0.98)).any()
    assert list(ours) == list(theirs)
    for name in {"risk", "survival", "occupation"}.intersection(ours):
        xr.testing.assert_allclose(
            ours[name].mean(SAMPLE), theirs[name].mean(SAMPLE), rtol=0, atol=STEADY
        )
    if model._spec.markers:
        ours = model.predict_marker(idata, random_seed=1, **task)["value"]
        theirs = tool.predict_marker(random_seed=1, **task)["value"]
        error = ours.std(SAMPLE) * np.sqrt(2 / ours.sizes["chain"] / ours.sizes["draw"])
        assert (abs((ours - theirs).mean(SAMPLE)) < LIMIT * error).all()


def planted_tables(n=80):
    """Every number is some subject's alone, with many digits, and the last subject is an outlier."""
    visits, subjects = trial(n)
    subjects["id"] = [f"PATIENT-{k:04}" for k in range(n)]
    visits["id"] = subjects["id"].to_numpy().repeat(4)
    visits["t"] += subjects["entry"].to_numpy().repeat(4) / 5
    subjects["entry"] /= 5
    subjects["weight"] = np.random.default_rng(1).lognormal(4.3, 0.2, n)
    subjects["name"] = np.where(np.arange(n) < n - 1, "anonymous", "Rumpelstiltskin")
    subjects.loc[n - 1, ["age", "end", "status"]] = 117, 9.87654321, "dead"
    return visits, subjects


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    visits, subjects = planted_tables()
    death = "Surv(entry, end, status == 'dead') ~ ns(age, df=3) + bs(weight, df=4) + value(y)"
    move = "Surv(entry, end, status == 'moved') ~ I(name == 'anonymous') + strata(arm)"
    events = {"death": death, "move": jm.Event(move, baseline="piecewise", knots=3)}
    model = joint(visits, subjects, "y ~ ns(t, df=2) * arm + dose + (t | id)", events)
    idata = some_draws(model)
    effects = np.random.default_rng(2).normal(size=(1, 400, len(subjects), 2))
    b = xr.DataArray(effects, {"subject": subjects["id"].tolist()}, (*SAMPLE, "subject", "effect"))
    idata["posterior"] = idata["posterior"].to_dataset().assign(b=b)
    path = tmp_path_factory.mktemp("export") / "tool.nc"
    model.export(idata, path)
    return model, idata, path


def numbers_in(path):
    """From every array and attribute, and from within any text."""
    found = []

    def read(name, node):
        if name == "posterior/draw":  # 0, 1, 2, ...
            return
        for value in [*node.attrs.values(), *([node[()]] if isinstance(node, h5py.Dataset) else [])]:
            if np.asarray(value).dtype.kind in "fiu":
                found.extend(np.ravel(value))
            else:
                found.extend(map(float, re.findall(r"-?\d+\.?\d*(?:e-?\d+)?", str(value))))

    with h5py.File(path) as file:
        read("/", file)
        file.visititems(read)
    return np.unique(found)


def leaks(path, effects):
    visits, subjects = planted_tables()
    numbers = numbers_in(path)
    columns = dict(subjects[["entry", "end", "age", "weight"]].items()) | dict(
        visits[["t", "y"]].items()
    )
    columns["b"] = effects[0, 0].to_numpy().ravel()
    found = {c for c, x in columns.items() if np.isclose(numbers[:, None], x, rtol=1e-7, atol=0).any()}
    return found | {
        text for text in ("PATIENT", "Rumpelstiltskin") if text.encode() in path.read_bytes()
    }


def test_the_file_holds_no_id_and_no_subjects_value(planted, tmp_path):
    _, idata, path = planted
    assert not leaks(path, idata["posterior"]["b"])
    assert set(xr.load_datatree(path).groups) == {"/", "/posterior"}
    # The search finds them in the result itself: in its effects, and in the knots of its description.
    idata.to_netcdf(tmp_path / "result.nc")
    assert leaks(tmp_path / "result.nc", idata["posterior"]["b"]) >= {
        "PATIENT",
        "b",
        "end",
        "age",
        "weight",
    }


@pytest.mark.parametrize("pattern", ["rounds of visits", "a heap"])
def test_the_dates_of_grouped_times_are_nobodys(pattern, tmp_path):
    visits, subjects = trial(202)
    end = subjects["end"]
    late = 2 * np.ceil(end / 2) + 0.02 * subjects["entry"]
    subjects["end"] = late if pattern == "rounds of visits" else end.mask(end > 7, 8.0)
    model = joint(visits, subjects)
    tool = exported(model, some_draws(model, 4), tmp_path)
    own = subjects["end"].drop_duplicates(keep=False)
    ours, theirs = model._spec.grouping, tool._spec.grouping
    assert own.isin([*ours.dates, *ours.opens]).any()
    assert not np.isclose(numbers_in(tmp_path / "tool.nc")[:, None], own, rtol=1e-7, atol=0).any()
    np.testing.assert_allclose([theirs.dates, theirs.opens], [ours.dates, ours.opens], atol=0.01)


def new_patients():
    visits, subjects = trial(3, seed=7)
    subjects = subjects[["id", "entry", "arm", "age"]].assign(weight=[60, 75, 90], name="anonymous")
    return {"visits": visits, "subjects": subjects}


def test_it_predicts_new_subjects_as_the_model_does(planted):
    model, idata, path = planted
    tool = jm.load(path)
    task = {"landmark": 2, "times": [3, 6, 9.87654321], "scenario": {"dose": 0}}
    assert_same_predictions(model, idata, tool, **task, **new_patients())
    assert tool.follow_up == (0, 9.9)
    assert tool.columns.loc["subjects", "arm"]["labels"] == ["a", "b"]
    assert tool.columns.loc["subjects", "age"][["low", "high"]].tolist() == [20, 120]
    assert "value(y)" in repr(tool)
    ours, theirs = model.baseline_hazard(idata, [1, 4, 8]), tool.baseline_hazard([1, 4, 8])
    xr.testing.assert_allclose(ours, theirs, rtol=0.01)
    tool.plot_patient(2, landmark=2, draws=8, **new_patients())


def test_its_methods_are_the_models_less_idata():
    for name, method in inspect.getmembers(jm.ExportedModel, inspect.isfunction):
        if not name.startswith("_"):
            ours, theirs = (
                inspect.signature(f).parameters for f in (getattr(jm.JointModel, name), method)
            )
            expected = {n: (p.kind, p.default) for n, p in ours.items() if n not in ("idata", "per")}
            assert {n: (p.kind, p.default) for n, p in theirs.items()} == expected, name


def test_it_checks_new_tables_as_the_model_does(planted):
    tool, (visits, subjects) = jm.load(planted[2]), new_patients().values()
    task = {"landmark": 2, "times": [3], "visits": visits, "draws": 4}
    with pytest.warns(jm.DataWarning, match=r"'age' is 999 .* far outside the fitted 20 to 120"):
        tool.predict_event(subjects=subjects.assign(age=999), **task)
    with pytest.raises(jm.DataError, match=r"not fitted|fitted rows lack"):
        tool.predict_event(subjects=subjects.assign(arm="c"), **task)
    with pytest.raises(jm.FormulaError, match="Column 'weight'"):
        tool.predict_event(subjects=subjects.drop(columns="weight"), **task)
    with pytest.raises(jm.DataError, match=r"past the last follow-up time, 9.9"):
        tool.predict_event(subjects=subjects, **task | {"times": [10]})
    with pytest.raises(jm.DataError, match="holds no subjects"):
        tool.predict_event(landmark=2, times=[3])


def test_it_is_scored_on_another_cohort(planted):
    model, idata, path = planted
    visits, subjects = trial(60, seed=3)
    cohort = {"visits": visits, "subjects": subjects.assign(weight=70, name="anonymous")}
    task = {"landmark": 2, "horizon": 5, "draws": 20} | cohort
    ours, theirs = model.score(idata, **task), jm.load(path).score(**task)
    assert theirs.loc["brier", "estimate"].to_numpy() == pytest.approx(
        ours.loc["brier", "estimate"], abs=STEADY
    )
    assert set(theirs["validation"]) == {"not stated"}


def test_an_export_that_departs_from_its_model_is_refused(planted, tmp_path, monkeypatch):
    model, idata, _ = planted
    monkeypatch.setattr(writing, "FINENESSES", [1])
    monkeypatch.setattr("pymc_jm.export.rounding.STEPPED_BASELINE", 1 / 2)
    with pytest.raises(jm.ModelError, match=r"\['move'\] would not predict as fitted"):
        model.export(idata, tmp_path / "tool.nc")
    assert not list(tmp_path.iterdir())


def test_code_and_what_names_a_subject_are_refused(tmp_path):
    visits, subjects = trial()
    added = joint(visits, subjects)
    with added.pymc as pymc:
        pm.Potential("tails", -(pymc["b"][:, 0] ** 4))
    only = jm.Event("Surv(end, id == 1) ~ 1", baseline="weibull")
    for message, model in {
        "own Python code": joint(visits, subjects, jm.Marker("y ~ t + (1 | id)", LOGISTIC)),
        r"needs \['tails'\]": added,
        "ids, 'id', are a covariate": joint(visits, subjects, "y ~ I(id > 3) + (1 | id)"),
        "its only event": joint(visits, subjects.assign(once=subjects["id"] == 1), event=only),
    }.items():
        with pytest.raises(jm.ModelError, match=message):
            model.export(some_draws(model, 4), tmp_path / "tool.nc")
    lone = joint(visits, subjects.assign(arm=subjects["arm"].mask(subjects["id"] == 1, "c")))
    with pytest.warns(jm.DataWarning, match=r"Only one subject .* {'arm': \['c'\]}"):
        lone.export(some_draws(lone, 4), tmp_path / "tool.nc")


def edited(path, folder, change):
    tree = xr.load_datatree(path)
    contents = json.loads(tree.attrs["pymc_jm_export"])
    change(tree, contents)
    tree.attrs["pymc_jm_export"] = json.dumps(contents)
    tree.to_netcdf(folder / "edited.nc")
    return folder / "edited.nc"


def test_other_files_are_refused_and_nothing_is_run(planted, tmp_path):
    _, idata, path = planted
    mark = tmp_path / "ran"

    def with_code(tree, contents):
        contents["call"]["markers"]["y"]["formula"] = f"y ~ I(open('{mark}', 'w')) + (t | id)"

    def shortened(tree, contents):
        tree["posterior"] = tree["posterior"].to_dataset().isel(death_basis=slice(3))

    for message, change in [
        ("no function open", with_code),
        ("draws of death_log_baseline do not fit", shortened),
        ("format 2, of a later release", lambda tree, contents: contents.update(format=2)),
        ("is damaged", lambda tree, contents: contents.pop("choices")),
    ]:
        with pytest.raises(jm.ResultError, match=message):
            jm.load(edited(path, tmp_path, change))
    assert not mark.exists()
    idata.to_netcdf(tmp_path / "result.nc")
    (tmp_path / "cut.nc").write_bytes(path.read_bytes()[:5000])
    for message, name in ("is not an export", "result.nc"), ("not a whole netCDF file", "cut.nc"):
        with pytest.raises(jm.ResultError, match=message):
            jm.load(tmp_path / name)


TERMS = [
    "poly(age, 2) + scale(entry) + center(t) + C(arm, contr.sum) + cut(age, c(0, 50, Inf))",
    "cr(age, df=3, constraints='center') + bs(t, df=4) + relevel(factor(grade), ref='2') + old",
    "ns(t, knots=2):band + ifelse(age > 50, 'old', 'young') + is.na(gap) + factor(grade):dose",
    "bs(age, degree=1, df=2) + I(pi^2) + cc(entry, df=3, constraints='center') + ns(log(age), 2)",
]


@pytest.mark.parametrize("terms", TERMS)
def test_each_function_of_formulas_gives_the_same_columns(terms, tmp_path):
    visits, subjects = trial(80)
    subjects = subjects.assign(
        grade=subjects["id"] % 3, old=subjects["id"] % 7 > 2, pi=subjects["entry"]
    )
    subjects["band"] = pd.Categorical(np.resize(list("zyxx"), 80), list("zyx"), ordered=True)
    subjects["gap"] = subjects["age"].mask(subjects["id"] % 11 == 0)
    model = joint(visits, subjects, f"scale(y) ~ {terms} + (1 | id)")
    tool = exported(model, some_draws(model, 4), tmp_path)
    ours, theirs = (own._spec.markers["y"] for own in (model, tool))
    few = ours.rows.frame[::7]
    assert theirs.mean.fixed.labels == ours.mean.fixed.labels
    np.testing.assert_allclose(theirs.mean.fixed(few), ours.mean.fixed(few), atol=0.005)
    np.testing.assert_array_equal(theirs.measurements(model._spec.cohort).y, ours.y)


@pytest.mark.parametrize(
    "name",
    [name if name == "ridge" else pytest.param(name, marks=pytest.mark.slow) for name in calls.CALLS],
)
def test_a_format_1_result_exports_with_its_old_predictions(name, tmp_path):
    idata, old = xr.load_datatree(calls.FOLDER / f"{name}.nc"), np.load(calls.FOLDER / f"{name}.npz")
    tool = exported(calls.build(name), idata, tmp_path)
    visits, subjects = (table[table["id"].isin([1, 2, 3])] for table in calls.tables())
    task = {"visits": visits, "subjects": subjects, "landmark": 1, "times": [2, 5]}
    risks = [tool.predict_event(random_seed=k, **task)["risk"].mean(SAMPLE) for k in range(5)]
    mean, error = old["risk"]
    error = np.hypot(error, np.std(risks, axis=0, ddof=1) / np.sqrt(5))
    assert (np.abs(np.mean(risks, axis=0) - mean) < LIMIT * error + writing.RISK_TOLERANCE).all()
    np.testing.assert_allclose(
        tool.summary()[["mean", "sd", "lower", "upper"]], old["summary"], rtol=1e-10
    )


def test_a_file_in_format_1_gives_its_models_answers():
    tool, old = jm.load(stored.FOLDER / "tool.nc"), np.load(stored.FOLDER / "answers.npz")
    np.testing.assert_allclose(
        tool.baseline_hazard([1, 5])["death"].mean(SAMPLE), old["baseline"], rtol=0.005
    )
    for name, predict in ("risk", tool.predict_event), ("value", tool.predict_marker):
        found = predict(random_seed=100, **stored.TASK, **stored.NEW)[name].mean(SAMPLE)
        mean, sd = old[name]  # over 20 seeds
        assert (np.abs(found - mean) < LIMIT * sd * np.sqrt(1 + 1 / 20) + writing.RISK_TOLERANCE).all()


def other_case(name):
    """What the catalogue lacks, on other data and mostly in days."""
    visits, subjects = trial(100, seed=11)
    visits["t"], subjects["end"] = (365 * visits["t"]).round(), (365 * subjects["end"]).round()
    subjects["scan"] = 180 * np.ceil(subjects["end"] / 180)
    subjects["band"] = pd.cut(subjects["age"], [0, 45, 55, 120])
    death = "Surv(end, status == 'dead') ~ "
    half = subjects.assign(start=0, stop=subjects["end"] // 2, dead=False, drug=0)
    rows = pd.concat(
        [
            half,
            half.assign(
                start=half["stop"], stop=half["end"], dead=half["status"] == "dead", drug=half["id"] % 2
            ),
        ]
    )
    rows = rows[["id", "start", "stop", "dead", "drug"]]
    line = {"y": "y ~ t + (t | id)"}
    markers, event = {
        "slope_and_shared": ({"y": "y ~ bs(t, df=3) + (t | id)"}, death + "slope(y) + shared(y)"),
        "average_and_lag": (line, death + "average(y) + value(y, lag=200):arm + dose"),
        "bernoulli_and_poisson": (
            {
                "sick": jm.Marker("sick ~ 1 + (1 | id)", "bernoulli"),
                "count": jm.Marker("count ~ t + (1 | id)", "poisson"),
            },
            death + "value(sick) + value(count) + band",
        ),
        "sds_by_arm": ({"y": "y ~ t + (1 | gr(id, by=arm))"}, death + "value(y)"),
        "grouped_times": (line, "Surv(scan, status == 'dead') ~ value(y)"),
        "intervals": (
            line,
            jm.Event("Surv(start, stop, dead) ~ drug + value(y)", data=rows, knots=[700, 1400]),
        ),
        "events_alone": ({}, jm.Event(death + "ns(age, df=4) + dose", baseline="piecewise")),
    }[name]
    tables = {"visits": visits, "subjects": subjects, "time": "t", "subject": "id"}
    return {"markers": markers, "events": {"death": event}, "correlate_markers": False} | tables


OTHERS = ["slope_and_shared", "average_and_lag", "bernoulli_and_poisson", "sds_by_arm"]
OTHERS += ["grouped_times", "intervals", "events_alone"]


@pytest.mark.slow
@pytest.mark.parametrize("name", [name for name in [*OTHERS, *CATALOGUE] if name != "own_family"])
def test_every_family_association_and_kind_of_event(name, tmp_path):
    arguments = CATALOGUE[name](100).arguments if name in CATALOGUE else other_case(name)
    model = jm.JointModel(**arguments)
    idata = some_draws(model)
    spec = model._spec
    landmark = 0.3 * spec.cohort.last
    ids = spec.ids[(spec.entry <= landmark) & (spec.cohort.end > landmark)][:2]
    tables = {n: e.data for n, e in arguments["events"].items() if getattr(e, "data", None) is not None}
    task = {key: arguments[key][arguments[key]["id"].isin(ids)] for key in ("visits", "subjects")}
    task["intervals"] = {event: table[table["id"].isin(ids)] for event, table in tables.items()}
    times = np.array([0.35, 0.6, 1]) * spec.cohort.last
    assert_same_predictions(
        model, idata, exported(model, idata, tmp_path), landmark=landmark, times=times, **task
    )


@pytest.mark.slow
def test_a_new_process_needs_only_the_file(planted):
    model, idata, path = planted
    task = {"landmark": 2, "times": [5], "random_seed": 1}
    tables = {name: table.to_dict("list") for name, table in new_patients().items()}
    program = f"""
import pandas as pd, pymc_jm as jm
tables = {{name: pd.DataFrame(table) for name, table in {tables}.items()}}
print(jm.load({str(path)!r}).predict_event(**tables, **{task})["risk"].mean().item())
"""
    printed = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True)
    ours = model.predict_event(idata, **task, **new_patients())["risk"].mean()
    assert float(printed.stdout) == pytest.approx(ours.item(), abs=STEADY)
