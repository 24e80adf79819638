"""Tables as users really keep them give the clean table's result, or an error that names the cause."""

import io
import json

import numpy as np
import pandas as pd
import polars as pl
import pytest
from support import EVENT, joint, log_density, prior_point, trial

import pymc_jm as jm
from pymc_jm.model.stored.description import _differences

V, S = trial()
LONG = V.merge(S)
CLEAN = joint(V, S)
POINT = prior_point(CLEAN)[0]
DOSED = "Surv(end, status == 'dead') ~ dose + value(y)"


def changed(table, row, **values):
    table = table.copy()
    for column, value in values.items():
        table[column] = table[column].astype(object).mask(table.index == row, value).infer_objects()
    return table


def both(change):
    return change(V), change(S)


def with_blank_rows(table):
    return pd.read_csv(io.StringIO(table.to_csv(index=False) + "," * (table.shape[1] - 1) + "\n"))


SAME = {
    "shuffled": both(lambda t: t.sample(frac=1, random_state=1)),
    "repeated index": both(lambda t: t.set_axis(["x"] * len(t))),
    "id as index": both(lambda t: t.set_index("id")),
    "text ids": both(lambda t: t.assign(id=t["id"].map("p{:03}".format))),
    "categorical ids": both(lambda t: t.assign(id=pd.Categorical(t["id"], range(99, -1, -1)))),
    "unused levels": (V, S.assign(arm=pd.Categorical(S["arm"], ["none", "a", "b", "c"]))),
    "empty rows": both(with_blank_rows),
    "nullable dtypes": both(pd.DataFrame.convert_dtypes),
    "polars": both(lambda t: pl.DataFrame(t.iloc[::-1].to_dict("list"))),
    "polars factors": (V, pl.DataFrame(S.iloc[::-1].to_dict("list")).cast({"arm": pl.Categorical})),
    "one long table": (LONG, None),
    "covariates in both": (LONG, S),
    "messy unused columns": (V.assign(note="<0.1", when=pd.Timestamp(0)), S.assign(gap=np.nan)),
    "a row without the marker": (pd.concat([V, V.iloc[:3].assign(y=np.nan)]), S),
}


@pytest.mark.parametrize("case", SAME)
def test_same_result(case):
    model = joint(*SAME[case])
    assert log_density(model, POINT) == pytest.approx(log_density(CLEAN, POINT), rel=1e-10)
    assert not list(_differences(*(json.loads(m._built.description) for m in (model, CLEAN)), ""))


def test_relabelled_ids():
    model = joint(*both(lambda t: t.assign(id=100 - t["id"])))
    relabelled = log_density(model, POINT | {"b": POINT["b"][::-1]})
    assert relabelled == pytest.approx(log_density(CLEAN, POINT), rel=1e-10)
    assert not list(_differences(*(json.loads(m._built.description) for m in (model, CLEAN)), ""))


def test_centred_columns_describe_the_same_model_in_any_order():
    formulas = (
        "center(1e6 * y) ~ t + (1 | id)",
        "Surv(end, status == 'dead') ~ center(1e6 * age) + value(y)",
    )
    models = joint(V, S, *formulas), joint(*both(lambda t: t.assign(id=t["id"] * 7 % 31)), *formulas)
    assert not list(_differences(*(json.loads(m._built.description) for m in models), ""))


def test_tables_are_left_as_they_were():
    visits, subjects = SAME["empty rows"]
    copies = visits.copy(), subjects.copy()
    joint(visits, subjects)
    assert visits.equals(copies[0])
    assert subjects.equals(copies[1])


def test_awkward_column_names():
    visits = V.rename(columns={"t": "time", "y": "alk.phos", "id": "patient no"})
    subjects = S.rename(columns={"end": "time", "age": "âge", "arm": "trial arm", "id": "patient no"})
    marker = "I(alk.phos^1) ~ time + `trial arm` + (time | `patient no`)"
    model = joint(visits, subjects, marker, "Surv(time, status == 'dead') ~ âge + value(y)", time="time")
    assert log_density(model, POINT) == pytest.approx(log_density(CLEAN, POINT))


def test_missing_marker_leaves_out_that_markers_row_alone():
    model = joint(changed(V, 5, y=np.nan), S, {"y": "y ~ t + (1 | id)", "count": "count ~ t + (1 | id)"})
    assert "119 rows used, from 30 subjects; 1 left out as missing" in repr(model)
    assert "120 rows used, from 30 subjects\n" in repr(model)


def test_print_shows_which_labels_count_as_censored():
    assert "not the event, by status: 8 'alive', 7 'moved', 1 'died'" in repr(
        joint(V, changed(S, 0, status="died"))
    )


FITTED = {
    "no measurement": (V[V["id"] != 3], S, 116),
    "no measurement, long": (pd.concat([LONG[LONG["id"] != 3], S[2:3]]), None, 116),
    "one measurement": (V.drop([1, 2, 3]), S, 117),
    "at the event time": (changed(V, 3, t=S["end"][0]), S, 120),
    "before time 0": (changed(V, 0, t=-0.5), S, 120),
    "repeated times": (changed(V, 2, t=V["t"][1]), S, 120),
    "censored at 0": (V.drop([5, 6, 7]), changed(S, 1, end=0.0), 117),
}


@pytest.mark.parametrize("case", FITTED)
def test_fitted(case):
    visits, subjects, rows = FITTED[case]
    model = joint(visits, subjects)
    assert "30 subjects (id)" in repr(model)
    assert f"{rows} rows used" in repr(model)
    assert np.isfinite(log_density(model, POINT))


def test_dropping_measurements_after_follow_up():
    model = joint(pd.concat([V, V[:1].assign(t=50.0)]), S, after_follow_up="drop")
    assert "1 dropped after follow-up" in repr(model)
    assert log_density(model, POINT) == pytest.approx(log_density(CLEAN, POINT))


def test_visit_level_covariate_is_carried_both_ways():
    clean = joint(V, S, event=DOSED)
    assert "Time-varying covariates, carried forward from visits\n  dose" in repr(clean)
    # The same history: only changes are recorded, on rows without the marker, the first of them late.
    changes = V[V.groupby("id")["dose"].diff() != 0].assign(y=np.nan)
    changes["t"] = changes["t"].clip(lower=0.01)
    sparse = joint(pd.concat([V.assign(dose=np.nan), changes]), S, event=DOSED)
    assert log_density(sparse, POINT) == pytest.approx(log_density(clean, POINT))


def on_intervals(**changes):
    first = S.assign(start=0.0, stop=1.0, died=0)
    rows = pd.concat([first, S.assign(start=1.0, stop=S["end"], died=(S["status"] == "dead") * 1)])
    rows = changed(rows[["id", "start", "stop", "died"]].reset_index(drop=True), 2, **changes)
    return {"event": jm.Event("Surv(start, stop, died) ~ age + value(y)", data=rows)}


BARE = {"event": "Surv(end, status) ~ value(y)"}
REFUSED = {
    "after follow-up": (
        changed(V, 5, t=50),
        S,
        {},
        r"'t' is after .* 1 row of `visits` \(subjects 2\).*drop",
    ),
    "missing covariate": (V, changed(S, 4, age=np.nan), {}, r"'age' is missing in 1 row .*subjects 5"),
    "blank factor": (V, changed(S, 4, arm=" "), {}, "'arm' is missing"),
    "missing at a visit": (
        changed(V, 1, dose=np.nan),
        S,
        {"marker": "y ~ dose + (1 | id)"},
        "'dose' is missing",
    ),
    "missing visit time": (changed(V, 1, t=np.nan), S, {}, "'t' is missing"),
    "missing event time": (V, changed(S, 1, end=np.nan), {}, "'end' is missing"),
    "missing status": (V, changed(S, 1, status=None), {}, "'status' is missing"),
    "missing id": (changed(V, 1, id=np.nan), S, {}, "'id' of `visits` is missing"),
    "infinite": (changed(V, 1, y=np.inf), S, {}, "'y' is infinite"),
    "log of 0": (V, S, {"marker": "log(count) ~ t + (1 | id)"}, r"`log\(count\)` is infinite"),
    "log of time 0": (V, S, {"marker": "y ~ log(t) + (1 | id)"}, r"`log\(t\)` is infinite"),
    "event at 0": (V.drop([1, 2, 3]), changed(S, 0, end=0), {}, "no time at risk"),
    "negative time": (V, changed(S, 0, end=-1), {}, "`end` is negative"),
    "unknown id": (V, S.drop(3), {}, r"not among `subjects` in 4 rows of `visits` \(subjects 4\)"),
    "text against numbers": (V.astype({"id": str}), S, {}, "text in one table and numbers"),
    "subject twice": (V, pd.concat([S, S[6:7]]), {}, "repeats .*subjects 7"),
    "status 1/2": (V, S.assign(status=np.resize([1, 2], 30)), BARE, "status == 2"),
    "status 0/1/2": (V, S.assign(status=np.resize([0, 1, 2], 30)), BARE, "status == 2"),
    "status as words": (V, S, BARE, "status == 'moved'"),
    "decimal commas": (
        V,
        S.assign(age=S["age"].astype(str).str.replace(".", ",")),
        {},
        "'age' holds numbers as",
    ),
    "detection limit": (
        changed(V, 9, y="<0.1"),
        S,
        {},
        "'y' holds numbers as text, such as '<0.1', in 1 row",
    ),
    "dates": (V.assign(t=pd.Timestamp("2020-01-01")), S, {}, "'t' holds dates"),
    "dates as text": (V, S.assign(end="2020-01-31"), {}, "'end' holds dates"),
    "durations": (V, S.assign(end=pd.to_timedelta(S["end"], "D")), {}, "'end' holds dates or durations"),
    "case": (V, changed(S, 0, status="Dead"), {}, "only by case, spaces or stray marks: .*'Dead'"),
    "spaces": (V, changed(S, 0, arm="a "), {}, "only by case, spaces or stray marks: .*'a '"),
    "stray marks": (V, changed(S, 0, status="<b>dead.</b>"), {}, "stray marks"),
    "misspelt label": (V, S, {"event": "Surv(end, status != 'Alive') ~ age"}, "'Alive'.*'alive'"),
    "time varies, long": (changed(LONG, 1, end=9.0), None, {}, "'end' varies within a subject"),
    "status varies, long": (changed(LONG, 1, status="alive"), None, {}, "'status' varies"),
    "collinear": (
        V.assign(days=365 * V["t"]),
        S,
        {"marker": "y ~ t + days + (1 | id)"},
        r"'days' is collinear with \['t'\]",
    ),
    "collinear hazard": (
        V,
        S.assign(born=2000 - S["age"]),
        {"event": f"{EVENT} + born"},
        "'born' is collinear",
    ),
    "one level": (V, S.assign(arm="a"), {}, "'arm' has 1 level"),
    "no events": (V, S.assign(status=0), BARE, "no events"),
    "two values at once": (
        pd.concat([V, V[:1].assign(dose=7)]),
        S,
        {"event": DOSED},
        "two values at one time",
    ),
    "no value at all": (V[V["id"] != 3], S, {"event": DOSED}, "'dose' has no value .*subjects 3"),
    "namesakes differ": (V.assign(age=1.0), S, {}, "'age' differs from its namesake"),
    "level never measured": (
        V[V["id"] != 1],
        changed(S, 0, arm="c"),
        {},
        "level that the fitted rows lack",
    ),
    "overlap": (V, S, on_intervals(stop=1.5), "overlap .*subjects 3"),
    "backwards": (V, S, on_intervals(start=1.5), "`start` is later than `stop`"),
    "event mid-way": (V, S, on_intervals(died=1), "goes on after event"),
    "two events": (
        V,
        S,
        {"event": {"a": EVENT, "b": "Surv(end, status != 'alive') ~ 1"}},
        "More than one",
    ),
    "not binary": (V, S, {"marker": jm.Marker("count ~ t + (1 | id)", "bernoulli")}, "not 0 or 1"),
    "not counts": (V, S, {"marker": jm.Marker("y ~ t + (1 | id)", "poisson")}, "not a count"),
    "not a frame": (V.to_numpy(), S, {}, "pandas or Polars"),
    "no such column": (V.drop(columns="y"), S, {}, "'y' .* not found"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_refused(case):
    visits, subjects, options, message = REFUSED[case]
    with pytest.raises((jm.DataError, jm.FormulaError), match=message):
        joint(visits, subjects, **options)


def test_new_rows_with_one_level_match_the_batch():
    marker = CLEAN._spec.markers["y"]
    batch = pd.DataFrame({"t": [1.0, 2.0], "arm": ["a", "b"]})
    np.testing.assert_array_equal(marker.mean.rows_design(batch[1:]), marker.mean.rows_design(batch)[1:])
    with pytest.raises(jm.DataError, match="level"):
        marker.mean.rows_design(batch.assign(arm="z"))
