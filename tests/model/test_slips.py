"""Likely slips in a table get one warning, and sound tables none."""

import io

import numpy as np
import pandas as pd
import pymc as pm
import pytest
from support import as_result, joint, log_density, needs_shared, prior_point, trial
from test_events import MOVES, multi_state, transition_tables
from workloads import reference_workloads

import pymc_jm as jm

pytestmark = pytest.mark.filterwarnings("error::pymc_jm.DataWarning")

V, S = jm.datasets.pbc()
S["dead"] = (S["status"] == "dead") * 1
MARKER, TERMS = "albumin ~ year + (year | id)", "age + value(y)"


def pbc(visits=V, subjects=S, marker=MARKER, surv="years, dead", terms=TERMS, **options):
    return joint(visits, subjects, marker, f"Surv({surv}) ~ {terms}", time="year", **options)


def first(table, count, **values):
    return table.assign(
        **{
            c: table[c].astype(object).mask(table.index < count, x).infer_objects()
            for c, x in values.items()
        }
    )


POOLED = pd.concat([V, V.assign(albumin=V["protime"])])
SLIPS = {
    "months against years": ({"subjects": S.assign(years=12 * S["years"])}, "different units"),
    "visits in months": (
        {"visits": V.assign(year=12 * V["year"]), "after_follow_up": "drop"},
        "different units",
    ),
    "age against years": ({"surv": "age, age + years, dead", "terms": "value(y)"}, "different origins"),
    "misspelt in a list": (
        {"surv": "years, status.isin(['dead', 'transplant'])"},
        "'transplant', which",
    ),
    "status 9": ({"subjects": first(S, 5, dead=9), "surv": "years, dead == 1"}, "'dead' is 9 in 5 rows"),
    "status -99": ({"subjects": first(S, 5, dead=-99), "surv": "years, dead != 0"}, "is -99 in 5 rows"),
    "status unknown": (
        {"subjects": first(S, 2, status="Unknown"), "surv": "years, status != 'alive'"},
        "'status' is 'Unknown' in 2 rows",
    ),
    "status a dot": (
        {"subjects": first(S, 1, status="."), "surv": "years, status == 'dead'"},
        r"is '\.'",
    ),
    "marker -99": ({"visits": first(V, 4, albumin=-99)}, r"'albumin' is -99 in 4 rows .*subjects 1, 2"),
    "age 999": ({"subjects": first(S, 6, age=999)}, "'age' is 999 in 6 rows.*NaN"),
    "tripled": ({"visits": pd.concat([V] * 3)}, "copies"),
    "a few subjects doubled": ({"visits": pd.concat([V, V[V["id"] < 4]])}, "copies"),
    "pooled tests": ({"visits": POOLED}, "pools several tests"),
    "carried back": (
        {"visits": V.assign(edema=V["edema"].mask(V.duplicated("id", keep="last"))), "terms": "edema"},
        "'edema' is first recorded after entry",
    ),
    "CDISC": ({"subjects": S.assign(CNSR=1 - S["dead"]), "surv": "years, CNSR"}, "`CNSR == 0`"),
}


@pytest.mark.parametrize("case", SLIPS)
def test_one_warning(case):
    options, message = SLIPS[case]
    with pytest.warns(jm.DataWarning, match=message) as caught:
        pbc(**options)
    assert len(caught) == 1


NOISE = np.random.default_rng(0).normal(0, 0.2, len(V))
SOUND = {
    "a short window of visits": {"visits": V[V["year"] < 1.2]},
    "visits before a landmark": {
        "visits": V[(V["year"] < 2) & V["id"].isin(S.query("years > 2")["id"])],
        "subjects": S.query("years > 2"),
        "surv": "2, years, dead",
    },
    "replicates": {"visits": pd.concat([V, V.assign(albumin=V["albumin"] + NOISE)])},
    "tests told apart": {
        "visits": POOLED.assign(test=np.repeat(["a", "b"], len(V))),
        "marker": "albumin ~ year + test + (1 | id)",
        "terms": "shared(y)",
    },
    "a code that is named": {"subjects": S.assign(code=9 * S["dead"]), "surv": "years, code == 9"},
    "CDISC": {"subjects": S.assign(CNSR=1 - S["dead"]), "surv": "years, CNSR == 0"},
    "covariates with gaps": {"terms": "platelet + ascites + hepato + log(ast)"},
}


@pytest.mark.parametrize("case", SOUND)
def test_no_warning(case):
    assert "intervals at risk" in repr(pbc(**SOUND[case]))


@needs_shared
def test_real_studies_raise_no_warning():
    models = [workload.built() for workload in reference_workloads().values()]
    assert not any(model._spec.grouping.events for model in models)


def test_print_shows_times_and_how_statuses_were_counted():
    text = repr(pbc(terms="platelet"))
    assert "visits from 0 to 14.11; entry at 0; exit from 0.1123 to 14.31" in text
    assert "the event, by dead: 140 1\n    not the event, by dead: 172 0" in text
    assert "carried back to entry for 4 subjects" in text


def test_labels_that_are_digits():
    model = pbc(subjects=S.assign(d=S["dead"].astype(str).astype("category")), surv="years, d != 0")
    assert "140 events" in repr(model)
    with pytest.raises(jm.DataError, match="'Alive', which it never is"):
        pbc(surv="years, 'Alive' != status")


def test_a_value_far_outside_the_fitted_range():
    model = pbc()
    result = as_result(model, [prior_point(model)[1]])
    task = {"landmark": 1, "times": [2], "visits": V[:2], "subjects": S[:1]}
    model.predict_event(result, **task)
    for change in (
        {"subjects": S[:1].assign(age=999)},
        {"visits": V[:2].assign(albumin=35)},
        {"visits": V[:2].assign(albumin=-9)},
    ):
        with pytest.warns(jm.DataWarning, match="far outside the fitted"):
            model.predict_event(result, **task | change)


def test_lost_time_at_risk():
    tables = transition_tables()
    multi_state(tables)
    with pytest.warns(jm.DataWarning, match="'die' has no row for .* in state 'ill'"):
        multi_state(tables | {"die": tables["die"].query("happened")})
    visits, subjects = trial()
    rows = subjects.assign(start=0.0, stop=subjects["end"], relapse=True)
    with pytest.warns(jm.DataWarning, match="end in an event.*Add a censored row"):
        joint(
            visits,
            subjects,
            event=jm.Event("Surv(start, stop, relapse) ~ 1", data=rows, recurrent="gap"),
        )


def test_columns_of_a_transitions_own_table():
    visits, subjects = trial(12)
    tables = {name: rows.assign(x=rows["id"] % 3) for name, rows in transition_tables().items()}
    terms = {"fall": "x", "heal": "x", "die": "start"}

    def build(subjects, terms):
        events = {
            name: jm.Event(
                f"Surv(start, stop, happened) ~ {terms[name]}",
                data=tables[name],
                transition=move,
                baseline="exponential",
            )
            for name, move in MOVES.items()
        }
        return joint(visits, subjects, "y ~ t + (1 | id)", events)

    model = build(subjects, terms)
    point, v = prior_point(model)
    listed = build(subjects.assign(x=subjects["id"] % 3), terms)
    assert log_density(model, point) == pytest.approx(log_density(listed, point))

    def predict(who, share):
        own = {name: table[table["id"] == who] for name, table in tables.items()}
        landmark = share * subjects["end"][who - 1]
        known = {"visits": visits[visits["id"] == who], "subjects": subjects[subjects["id"] == who]}
        return model.predict_event(
            as_result(model, [v]), landmark=landmark, times=[landmark + 1e-3], intervals=own, **known
        )

    rate = v["die_rate"] * np.exp(v["die_gamma"][0] * 0.3 * subjects["end"][4])
    assert predict(5, 0.4)["risk"].sel(event="die").item() == pytest.approx(1e-3 * rate, rel=0.01)
    with pytest.raises(jm.DataError, match="only be known once its state is entered"):
        predict(1, 0.4)


SMALL_V, SMALL_S = trial()


def assert_same_density(model, clean):
    point = prior_point(clean)[0]
    assert log_density(model, point) == pytest.approx(log_density(clean, point))


def test_arrow_tables():
    def through_parquet(table):
        return pd.read_parquet(io.BytesIO(table.to_parquet()), dtype_backend="pyarrow")

    subjects = SMALL_S.assign(arm=pd.Categorical(SMALL_S["arm"], ["b", "a"]))
    subjects["status"] = subjects["status"].astype("category")
    assert_same_density(
        joint(through_parquet(SMALL_V), through_parquet(subjects)), joint(SMALL_V, subjects)
    )


def test_case_may_tell_apart_ids_and_declared_levels():
    names = {k: f"{'pP'[k % 2]}{k // 2:02}" for k in range(1, 31)}
    visits, subjects = (table.assign(id=table["id"].map(names)) for table in (SMALL_V, SMALL_S))
    model = joint(visits, subjects.assign(arm=pd.Categorical(np.resize(["AA", "Aa", "aa"], 30))))
    assert "30 subjects" in repr(model)
    assert model.pymc.coords["y_term"][2:] == ("arm[T.Aa]", "arm[T.aa]")


def test_a_table_for_each_marker():
    kept = SMALL_V.index % 3 > 0
    wide = SMALL_V.assign(count=SMALL_V["count"].where(kept))
    clean = joint(wide, SMALL_S, {"y": "y ~ t + (1 | id)", "z": "count ~ t + (1 | id)"})
    tables = {
        "z": SMALL_V.loc[kept, ["id", "t"]].assign(result=SMALL_V["count"]),
        "y": SMALL_V[["id", "t"]].assign(result=SMALL_V["y"]),
    }
    model = joint(tables, SMALL_S, dict.fromkeys("yz", "result ~ t + (1 | id)"))
    assert_same_density(model, clean)
    assert "missing" not in repr(model)
    values = prior_point(clean)[1]
    task = {"subjects": SMALL_S, "landmark": 1, "times": [3], "random_seed": 1}
    risks = [
        own.predict_event(as_result(own, [values]), visits=visits, **task)["risk"]
        for own, visits in ((model, tables), (clean, wide))
    ]
    np.testing.assert_allclose(*risks)
    again = model.simulate(values, random_seed=1).visits
    assert list(again["z"]) == ["id", "t", "result"]
    assert len(again["z"]) < len(again["y"])
    with pytest.raises(jm.DataError, match="as a dict"):
        model.predict_event(as_result(model, [values]), visits=tables["y"], **task)


def logistic(scale):
    family = jm.Family(
        lambda m, s: pm.Logistic.dist(m, scale * s), {"s": pm.HalfNormal.dist()}, mean=lambda m, s: m
    )
    return {"marker": jm.Marker("y ~ t + (1 | id)", family)}


def extended(centre):
    model = joint(SMALL_V, SMALL_S)
    with model.pymc as pymc:
        pm.Normal("earlier", pymc["death_alpha"] * pm.Normal("weight"), observed=[centre])
    return model


def test_a_result_is_tied_to_its_data_family_and_additions():
    subjects = SMALL_S.assign(x=np.resize([0, 1], 30))
    flagged = {"event": "Surv(end, status == 'dead') ~ x + value(y)"}
    swapped = SMALL_V.assign(y=SMALL_V["y"].to_numpy()[np.r_[4, 1:4, 0, 5:120]])
    pairs = {
        "data > rows": (
            joint(SMALL_V, subjects, **flagged),
            joint(SMALL_V, subjects.assign(x=1 - subjects["x"]), **flagged),
        ),
        "data": (joint(SMALL_V, SMALL_S), joint(swapped, SMALL_S)),
        "on history": tuple(
            joint(
                SMALL_V.assign(on=1.0 * (SMALL_V.index % 4 >= k)),
                SMALL_S,
                event="Surv(end, status == 'dead') ~ on",
            )
            for k in (1, 3)
        ),
        "family > y": (joint(SMALL_V, SMALL_S, **logistic(1)), joint(SMALL_V, SMALL_S, **logistic(2))),
        "additions > earlier": (extended(0.5), extended(0.6)),
        "additions > weight": (extended(0.5), joint(SMALL_V, SMALL_S)),
    }
    for difference, (model, other) in pairs.items():
        result = as_result(model, [prior_point(model)[1]] * 8)
        assert len(model.summary(result))
        with pytest.raises(jm.ResultError, match=difference):
            other.fit(resume=result)
    model = extended(0.5)
    assert len(extended(0.5).summary(as_result(model, [prior_point(model)[1]] * 8)))
