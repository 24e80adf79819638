"""A model in words, for people, and as JSON, which ties a stored result to it."""

import json
import math
from collections.abc import Iterator
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr

from pymc_jm.errors import ResultError
from pymc_jm.model.events import EventModel
from pymc_jm.model.families import stable_mean
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.predictors import LinearPredictor
from pymc_jm.model.priors import Priors
from pymc_jm.model.specification import Specification
from pymc_jm.model.syntax import column_names

FORMAT = 1
KEY = "pymc_jm_model"


def _tight(formula: str) -> str:
    return "".join(formula.split())


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _describe_predictor(predictor: LinearPredictor) -> dict[str, Any]:
    by_cluster = [design.describe() for design in predictor.clustered.designs]
    random = [design.describe() for design in predictor.random]
    return {"fixed": predictor.fixed.describe(), "random": random, **_given(clustered=by_cluster)}


def _describe_marker(marker: MarkerModel) -> dict[str, Any]:
    return {
        "formula": _tight(marker.formula.text),
        "family": marker.family.name,
        "response": {"levels": marker.response_levels, "transforms": marker.response_state},
        **_describe_predictor(marker.mean),
        **_given(sigma=marker.log_sigma and _describe_predictor(marker.log_sigma)),
        **{option: _tight(expression) for option, expression in marker.formula.by_row.items()},
        "data": {"rows": len(marker.y), "mean": stable_mean(marker.y), "sd": marker.y.std()},
    }


def _describe_event(event: EventModel) -> dict[str, Any]:
    spells = event.spells
    return {
        "formula": _tight(event.formula.text),
        "baseline": event.options.baseline,
        "knots": event.baseline.knots,
        "centre": event.centre,
        "strata": event.strata,
        "terms": event.design.describe(),
        **_given(transition=event.options.transition, recurrent=event.options.recurrent),
        **_given(association_knots=event.associations.knots),
        "data": {"events": spells.happened.sum(), "time at risk": (spells.stop - spells.start).sum()},
    }


def describe(spec: Specification, priors: Priors) -> str:
    """Nothing here depends on the order of rows or on subjects' ids, or singles out a subject."""
    description = {
        "format": FORMAT,
        "subjects": len(spec.ids),
        "time": spec.cohort.time,
        "markers": {name: _describe_marker(marker) for name, marker in spec.markers.items()},
        "effects": spec.effect_labels,
        "correlated effects": spec.correlated_pairs,
        "events": {name: _describe_event(event) for name, event in spec.events.items()},
        **_given(clusters=spec.clusters.labels.tolist(), from_origin=spec.from_origin),
        "priors": priors.text,
        "prior constants": priors.numbers,
    }
    return json.dumps(description, default=lambda array: array.tolist(), ensure_ascii=False)


def stamp(model: pm.Model, description: str) -> None:
    """Make the description a coordinate of the model's data, which any PyMC sampler then stores."""
    model.add_coord(KEY, [description])
    pm.Data(f"{KEY}_format", [FORMAT], dims=KEY, model=model)


def _differences(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from _differences(ours.get(key), theirs.get(key), f"{path} > {key}" if path else key)
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        # Sums over rows round differently in another order, by an amount that the largest sets.
        size = max((abs(x) for x in ours if isinstance(x, float)), default=0.0)
        pairs = [(a, b) for a, b in zip(ours, theirs, strict=True) if not _is_close(a, b, size)]
        if any(next(_differences(a, b, path), None) for a, b in pairs):
            yield path
    elif not _is_close(ours, theirs, 0.0):
        yield path


def _is_close(ours: Any, theirs: Any, size: float) -> bool:
    if isinstance(ours, float) and isinstance(theirs, float):
        return math.isclose(ours, theirs, rel_tol=1e-7, abs_tol=1e-7 * size + 1e-13)
    return ours == theirs


def check_result(description: str, idata: xr.DataTree) -> None:
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise ResultError("Expected a result of `fit()`, with a posterior group.")
    stored = idata["posterior"].attrs.get(KEY)
    if stored is None and "constant_data" in idata and KEY in idata["constant_data"].coords:
        stored = idata["constant_data"][KEY].item()
    try:
        theirs = json.loads(str(stored))
    except ValueError:
        raise ResultError(
            "The result holds no description of its model. Use `fit()`, or `pm.sample` on `model.pymc`."
        ) from None
    if found := list(_differences(json.loads(description), theirs, "")):
        raise ResultError(
            f"The result comes from a different model; it differs in: {'; '.join(found[:6])}. Rebuild "
            "the model with the formulas, options and data of that fit, or fit this one."
        )


def in_words(spec: Specification, priors: Priors) -> str:
    cohort = spec.cohort
    lines = [
        f"Joint model of {len(spec.ids)} subjects ({spec.subject}), in time {cohort.time}",
        "",
        "Markers",
    ]
    for name, marker in spec.markers.items():
        late = marker.is_measured(spec.late_visits).sum()
        missing = len(cohort.visit_times) + len(spec.late_visits.subject) - late - len(marker.y)
        rows = f"{len(marker.y)} rows used, from {len(np.unique(marker.rows.subject))} subjects"
        rows += f"; {missing} left out as missing" * bool(missing)
        rows += f"; {late} dropped after follow-up" * bool(late)
        rows += "".join(f"; {k} is {level!r}" for k, level in enumerate(marker.response_levels) if k)
        lines += [f"  {name} ({marker.family.name}): {marker.formula.text}", f"    {rows}"]
        lines += (
            [f"    log sigma ~ {' + '.join(marker.log_sigma.fixed.labels)}"] if marker.log_sigma else []
        )
        lines += [f"    {option}: {expression}" for option, expression in marker.formula.by_row.items()]
    lines += [
        "",
        "Events" + " (competing)" * (len(spec.course.terminal) > 1 and not spec.course.is_multistate),
    ]
    for name, event in spec.events.items():
        spells = event.spells
        count = f"{spells.happened.sum()} events in {len(spells.stop)} intervals at risk"
        count += f"; {len(event.baseline.knots) - 1} baseline segments" * event.baseline.takes_knots
        count += f"; {len(event.strata)} strata" * bool(event.formula.strata)
        count += f"; recurrent, on the {event.options.recurrent} clock" * bool(event.options.recurrent)
        count += (
            "; from {!r} to {!r}".format(*event.options.transition) if event.options.transition else ""
        )
        if spells.earliest is not None:
            count += f"; {(spells.earliest < spells.stop).sum()} known only to lie in an interval"
        lines += [f"  {name} ({event.options.baseline} baseline): {event.formula.text}", f"    {count}"]
        lines += [
            f"    {label} at {np.round(at, 4).tolist()}"
            for label, at in event.associations.knots.items()
        ]
        statuses = spells.rows.frame.loc[~spells.happened, column_names(event.formula.status)]
        for column, labels in statuses.select_dtypes("category").items():
            counts = labels.cat.remove_unused_categories().value_counts().items()
            lines += [
                f"    not the event, by {column}: {', '.join(f'{n} {label!r}' for label, n in counts)}"
            ]
    if varying := [column for column, history in cohort.histories.items() if len(history.changes)]:
        lines += ["", "Time-varying covariates, carried forward from visits"]
        lines += [f"  {c} (missing at {cohort.visits.frame[c].isna().sum()} visits)" for c in varying]
    lines += [f"\n{len(spec.clusters.labels)} clusters, by {column}" for column in spec.clusters.columns]
    lines += ["", "Random effects (each line is correlated)" + ", as at time 0" * spec.from_origin]
    labels = np.array(spec.effect_labels)
    lines += [f"  {', '.join(labels[spec.blocks == block])}" for block in dict.fromkeys(spec.blocks)]
    return "\n".join(
        [*lines, "", "Priors", *(f"  {name} ~ {text}" for name, text in priors.text.items())]
    )
