"""What an exported file says of its model, as JSON, and the specification that this stands for.

It is the user's call less its tables, and every choice that the tables made. Nothing in it is run.
"""

import json
from collections.abc import Collection, Mapping
from dataclasses import asdict, fields
from typing import Any

import numpy as np
import pandas as pd

from pymc_jm.data.design import Design
from pymc_jm.data.outline import Outline
from pymc_jm.data.tables import Table, as_labels
from pymc_jm.export import rounding
from pymc_jm.formulas.grammar import Literal, parse, walk
from pymc_jm.formulas.options import Event, Marker
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.specification import Specification

type Json = dict[str, Any]

FORMAT = 1
KEY = "pymc_jm_export"
SHARED_BY = 5  # subjects, for a label that no estimate needs, since a rarer one may name somebody


def contents_of(built: BuiltModel, fineness: int) -> str:
    spec, arguments = built.spec, built.arguments
    submodels: dict[str, Json] = {
        name: {"splines": {design.key: _design(design, fineness) for design in designs}}
        for name, designs in spec.designs.items()
    }
    for name, marker in spec.markers.items():
        submodels[name]["coding"] = marker.coding
    for name, event in spec.events.items():
        submodels[name] |= _event_choices(event, fineness)
    markers = {}
    for name, given in arguments["markers"].items():
        options = given if isinstance(given, Marker) else Marker(given)
        markers[name] = _options(options) | {"family": spec.markers[name].family.name}
    events = {
        name: _options(event.options, "knots", "centre") | {"data": event.options.data is not None}
        for name, event in spec.events.items()
    }
    time_zero, last = rounding.widened(spec.time_zero, spec.cohort.last, rounding.FOLLOW_UP)
    contents = {
        "format": FORMAT,
        "subjects": len(spec.ids),
        "call": {
            "markers": markers,
            "events": events,
            "time": spec.cohort.time,
            "subject": spec.subject,
            "correlate_markers": bool(arguments["correlate_markers"]),
            "effects_at": "origin" if spec.from_origin else "entry",
        },
        "choices": {
            "submodels": submodels,
            "grouping": asdict(rounding.rounded_grouping(spec.grouping, spec.cohort.last)),
            "clusters": spec.clusters.labels.tolist(),
        },
        "tables": _tables(spec),
        "follow-up": [time_zero, last],
        "refinement": spec.refinement,
    }
    return json.dumps(contents, default=lambda array: array.tolist(), ensure_ascii=False)


def _options(options: Marker | Event, *without: str) -> Json:
    """Those that the user set."""
    defaults = type(options)(options.formula)
    names = [f.name for f in fields(options) if f.name not in ("family", "data", *without)]
    given = {name: getattr(options, name) for name in names}
    changed = {name: x for name, x in given.items() if x != getattr(defaults, name)}
    return {"formula": options.formula} | {
        n: dict(x) if isinstance(x, Mapping) else x for n, x in changed.items()
    }


def _design(design: Design, fineness: int) -> Json:
    literals = [node.value for node in walk(parse(design.terms)) if isinstance(node, Literal)]
    public = [sign * x for x in literals if isinstance(x, int | float) for sign in (1, -1)]
    frozen = design.frozen
    state = {
        call: rounding.rounded_state(own, public, fineness) for call, own in frozen["state"].items()
    }
    return frozen | {"state": state}


def _event_choices(event: EventModel, fineness: int) -> Json:
    given = event.options.knots
    knots = rounding.rounded_knots(event.baseline, list(given) if np.ndim(given) else [], fineness)  # type: ignore[arg-type]
    return {
        "knots": knots,
        "centre": event.centre,
        "strata": event.strata.tolist(),
        "association knots": event.associations.knots,
    }


def fitted_labels(spec: Specification) -> set[str]:
    """Every label that the estimates or the coding of a marker name."""
    designs = [design for own in spec.designs.values() for design in own]
    levels = [own for design in designs for own in design.levels.values()]
    levels += [marker.response_levels for marker in spec.markers.values()]
    levels += [stratum.split(", ") for event in spec.events.values() for stratum in event.strata]
    labels = pd.DataFrame(
        {"label": [x for own in (*levels, spec.clusters.labels) for x in own]}, dtype=object
    )
    return set(as_labels(labels, ["label"]))


def subjects_by_label(table: Table, column: str) -> pd.Series:
    """How many subjects have each label, by its text."""
    return pd.Series(table.subject).groupby(as_labels(table.frame, [column]).to_numpy()).nunique()


def _tables(spec: Specification) -> Json:
    responses = [column for marker in spec.markers.values() for column in marker.response_columns]
    ranged, labels = {*spec.covariates, *responses}, fitted_labels(spec)
    return {
        name: {column: _column(table, column, column in ranged, labels) for column in table.frame}
        for name, table in spec.tables.items()
    }


def _column(table: Table, column: str, has_range: bool, labels: Collection[str]) -> Json:
    """Enough to read a new table as the fitted one was read, and to warn of a value far outside it."""
    values = table.frame[column]
    if values.dtype == "category":
        counts = subjects_by_label(table, column)
        kept = counts.index[counts.index.isin(labels) | (counts >= SHARED_BY)]
        is_kept = as_labels(table.frame, [column]).isin(kept)
        return {"labels": values[is_kept].cat.remove_unused_categories().cat.categories.tolist()}
    if values.dtype == bool:
        return {"flag": True}
    if not has_range or values.isna().all():
        return {}
    return {
        "range": rounding.widened(values.min(), values.max(), rounding.RANGE),
        "binary": values.nunique() <= 2,
    }


def specification_of(contents: Json) -> Specification:
    call, chosen = contents["call"], contents["choices"]
    tables = {name: _examples(columns) for name, columns in contents["tables"].items()}
    markers = {name: Marker(**options) for name, options in call["markers"].items()}
    events = {
        name: Event(**options | {"data": tables[f"{name} data"][:0] if options["data"] else None})
        for name, options in call["events"].items()
    }
    spec = Specification(
        **call | {"markers": markers, "events": events},
        visits=None,
        subjects=None,
        after_follow_up="error",
        chosen=_as_before_json(chosen),
        outline=Outline(tables, *contents["follow-up"]),
    )
    spec.refinement = contents["refinement"]
    return spec


def _examples(columns: Mapping[str, Json]) -> pd.DataFrame:
    """A table whose columns have the fitted ones' types, labels and ranges."""
    length = max([3, *(len(column.get("labels", ())) for column in columns.values())])
    examples: dict[str, Any] = {}
    for name, column in columns.items():
        if "labels" in column:
            codes = np.resize(range(len(column["labels"])) or [-1], length)
            examples[name] = pd.Categorical.from_codes(codes, column["labels"])
        elif "range" in column:
            low, high = column["range"]
            examples[name] = np.resize(np.linspace(low, high, 2 if column["binary"] else 3), length)
        else:
            examples[name] = np.resize([False, True] if "flag" in column else [np.nan], length)
    return pd.DataFrame(examples, index=range(length))


def _as_before_json(stored: Any) -> Any:
    """formulaic's `poly` keeps its constants by degree, and its cubic splines keep an array."""
    if not isinstance(stored, dict):
        return stored
    own = {key: _as_before_json(value) for key, value in stored.items()}
    if own.keys() == {"alpha", "norms2"}:
        return {name: {int(k): x for k, x in by_degree.items()} for name, by_degree in own.items()}
    if isinstance(own.get("constraints"), list):
        return own | {"constraints": np.array(own["constraints"])}
    return own
