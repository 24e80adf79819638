"""Any formula, option or table gives a model with a finite density, or one of our own errors.

Set EXAMPLES in the environment for a longer search.
"""

import os

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, example, given, settings
from hypothesis import strategies as st
from support import EVENT, MARKER, joint, log_density, trial

import pymc_jm as jm

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::SyntaxWarning")
V, S = trial(12)
seeded = settings(
    max_examples=int(os.environ.get("EXAMPLES", 25)),
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)


def builds_or_explains(visits=V, subjects=S, **options):
    try:
        model = joint(visits, subjects, **options)
    except (jm.FormulaError, jm.DataError, jm.ModelError) as error:
        assert len(str(error).split()) > 2  # noqa: PT017
    else:
        assert np.isfinite(log_density(model, model.pymc.initial_point()))
        assert "Priors" in repr(model)


def grammar(*leaves):
    def larger(part):
        calls = [
            "{}",
            "({})",
            "I({})",
            "log({})",
            "C({})",
            "ns({}, df=2)",
            "bs({}, df=4)",
            "poly({}, 2)",
        ]
        calls += ["offset({})", "strata({})", "expit({})", "center({})", "({} | id)", "({} || arm)"]
        joined = st.builds("{1} {0} {2}".format, st.sampled_from("+++-*:/^"), part, part)
        return joined | st.builds(str.format, st.sampled_from(calls), part)

    return st.recursive(st.sampled_from(leaves), larger, max_leaves=4)


COLUMNS = "t", "arm", "age", "dose", "y", "id", "end", "0", "1", "2"
ASSOCIATIONS = "value(y)", "slope(y)", "area(y, window=2)", "shared(y)", "value(y, lag=99)", "(1 | id)"


@st.composite
def mistyped(draw, text):
    start = draw(st.integers(0, len(text)))
    typed = draw(st.text("()[]|~+-*:,.='\"`\\ \n\x00é0tx", max_size=3))
    return text[:start] + typed + text[start + draw(st.integers(0, 4)) :]


@seeded
@given(
    st.builds("{} ~ {} + (1 | id)".format, st.just("y") | grammar("y", "count"), grammar(*COLUMNS))
    | mistyped(MARKER)
)
@example("bs(y, df=4) ~ t + (1 | id)")
def test_any_marker_formula(marker):
    builds_or_explains(marker=marker, subject="id")


@seeded
@given(grammar(*COLUMNS, *ASSOCIATIONS).map("Surv(end, status == 'dead') ~ {}".format) | mistyped(EVENT))
def test_any_event_formula(event):
    builds_or_explains(event=event, subject="id")


ODD = (
    None,
    np.nan,
    np.inf,
    -1,
    0,
    1,
    2.5,
    1e300,
    1e-300,
    True,
    "",
    " ",
    "a",
    "1,5",
    "<1",
    pd.Timestamp(0),
)
CONTAINERS = [], [1, 2], ["a", "b"], {"age": 1}, {"age": "a"}, [[1], [1, 2]]
OPTIONS = {
    jm.Marker: ["formula", "family", "sigma", "trials", "lower", "upper"],
    jm.Event: ["baseline", "data", "knots", "centre", "nodes", "transition", "recurrent", "shrinkage"],
    joint: ["time", "subject", "priors", "after_follow_up", "effects_at", "subjects", "visits"],
}


@seeded
@given(
    st.sampled_from([(owner, name) for owner, names in OPTIONS.items() for name in names]),
    st.sampled_from(ODD + CONTAINERS),
)
@example((jm.Event, "knots"), [[1], [1, 2]])
@example((jm.Event, "centre"), None)
@example((joint, "time"), [])
@example((joint, "priors"), " ")
def test_any_option(option, value):
    owner, given = option[0], {option[1]: value}
    if owner is jm.Marker:
        given = {"marker": jm.Marker(**{"formula": MARKER} | given)}
    builds_or_explains(**{"event": jm.Event(EVENT, **given)} if owner is jm.Event else given)


@st.composite
def damaged(draw, table, columns):
    column, kind = (
        draw(st.sampled_from(columns)),
        draw(st.sampled_from(["cells", "cells", "type", "rows"])),
    )
    rows = draw(st.lists(st.integers(0, len(table) - 1), max_size=3) | st.just(range(len(table))))
    if kind == "rows":
        return draw(st.sampled_from([table.drop(index=rows), table.iloc[[*table.index, *rows]]]))
    if kind == "type":
        return table.astype({column: draw(st.sampled_from([str, "string", object, "category", bool]))})
    values = table[column].astype(object)
    values.iloc[list(rows)] = draw(st.sampled_from(ODD))
    return table.assign(**{column: values})


@seeded
@given(damaged(V, ["id", "t", "y", "dose"]))
def test_any_visits(visits):
    builds_or_explains(visits, event=f"{EVENT} + dose")


@seeded
@given(damaged(S, ["id", "entry", "end", "status", "arm", "age"]))
def test_any_subjects(subjects):
    builds_or_explains(subjects=subjects, event="Surv(entry, end, status == 'dead') ~ age + value(y)")


@seeded
@given(damaged(V.merge(S), ["id", "t", "end", "status", "arm"]))
def test_any_long_table(visits):
    builds_or_explains(visits, None)
