"""A model as JSON, which ties a stored result to it.

Its `choices` are what the defaults made of the data: knots, bases, centres and priors' scales. A
result's own win, so that it keeps its meaning when a default changes.
"""

import json
import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import pymc as pm
import xarray as xr

from pymc_jm.errors import ResultError
from pymc_jm.formulas.families import families, stable_mean
from pymc_jm.formulas.grammar import label, parse
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.priors import Priors
from pymc_jm.model.specification import Specification
from pymc_jm.model.stored import fingerprints
from pymc_jm.model.stored.migration import from_format_1

FORMAT = 2
KEY = "pymc_jm_model"
FOLLOWS_CHOICES = "choices", "priors", "prior constants"


def _tight(formula: str) -> str:
    return "".join(formula.replace("`", "").split())


def _given(**options: Any) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value}


def _describe_marker(marker: MarkerModel) -> dict[str, Any]:
    return {
        "formula": _tight(marker.formula.text),
        "family": marker.family.name,
        "response": {"levels": marker.response_levels, "transforms": marker.response_state},
        **marker.mean.describe(),
        **_given(sigma=marker.log_sigma and marker.log_sigma.describe()),
        **{option: _tight(label(parse(text))) for option, text in marker.formula.by_row.items()},
        "data": {"rows": len(marker.y), "mean": stable_mean(marker.y), "sd": marker.y.std()},
    }


def _describe_event(event: EventModel) -> dict[str, Any]:
    spells = event.spells
    return {
        "formula": _tight(event.formula.text),
        "baseline": event.options.baseline,
        "strata": event.strata,
        "terms": event.design.describe(),
        **_given(transition=event.options.transition, recurrent=event.options.recurrent),
        "data": {"events": spells.happened.sum(), "time at risk": (spells.stop - spells.start).sum()},
    }


def _options_given(event: EventModel) -> dict[str, Any]:
    """A stored choice may take the place of a default, but not if it was itself the user's."""
    options = event.options
    centre = {label: event.centre[label] for label in options.centre}
    return {"knots": options.knots is not None, "centre": centre, "ties": options.ties}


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
        "choices": spec.choices | {"effects": priors.choices},
        "recorded": {
            "options": {name: _options_given(event) for name, event in spec.events.items()},
            "data": fingerprints.of_data(spec),
            "family": {
                name: fingerprints.of_family(marker)
                for name, marker in spec.markers.items()
                if marker.family not in families().values()
            },
        },
    }
    return json.dumps(description, default=lambda array: array.tolist(), ensure_ascii=False)


def with_additions(description: str, model: pm.Model, own: Collection[str]) -> str:
    """The description, and what the user has added to the model beyond its `own` names."""
    whole = json.loads(description)
    whole["recorded"]["additions"] = fingerprints.of_additions(model, own)
    return json.dumps(whole, ensure_ascii=False)


def stamp(model: pm.Model, description: str) -> None:
    """Make the description a coordinate of the model's data, which any PyMC sampler then stores."""
    model.add_coord(KEY, [description])
    pm.Data(f"{KEY}_format", [FORMAT], dims=KEY, model=model)


@contextmanager
def stamped(model: pm.Model, description: str) -> Iterator[None]:
    """For one run only, since `pm.sample` on its own cannot tell what has been added since."""
    before = model.coords[KEY]
    model.set_dim(KEY, 1, [description])
    try:
        yield
    finally:
        model.set_dim(KEY, 1, before)


def _differences(ours: Any, theirs: Any, path: str) -> Iterator[str]:
    if isinstance(ours, dict) and isinstance(theirs, dict):
        # An earlier format stored fewer choices and records.
        is_partial = path == "recorded" or path.startswith("choices")
        for key in theirs if is_partial else ours | theirs:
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


def stored_description(idata: xr.DataTree) -> dict[str, Any]:
    """In the present format. It is only ever read as data."""
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise ResultError("Expected a result of `fit()`, with a posterior group.")
    stored = idata["posterior"].attrs.get(KEY)
    if stored is None and "constant_data" in idata and KEY in idata["constant_data"].coords:
        stored = idata["constant_data"][KEY].item()
    try:
        theirs = json.loads(str(stored))
        theirs = from_format_1(theirs) if theirs["format"] == 1 else theirs
    except (ValueError, TypeError, KeyError):
        raise ResultError(
            "The result holds no description of its model. Use `fit()`, or `pm.sample` on `model.pymc`."
        ) from None
    if theirs["format"] != FORMAT:
        raise ResultError(f"The result is in format {theirs['format']}, of a later release. Upgrade.")
    return theirs


def differences(description: str, theirs: dict[str, Any]) -> list[str]:
    return list(_differences(json.loads(description), theirs, ""))


def refuse_another_model(found: list[str]) -> None:
    if found:
        raise ResultError(
            f"The result comes from a different model; it differs in: {'; '.join(found[:6])}. Rebuild "
            "the model with the formulas, options, data and additions of that fit, or fit this one."
        )


def refuse_to_continue(theirs: dict[str, Any]) -> None:
    for name in theirs["events"]:
        has_scale = "association covariance" in theirs["choices"]["submodels"][name]
        if f"{name}_shrinkage" in theirs["priors"] and not has_scale:
            raise ResultError(
                f"Format 1 did not store the scale of the shrinkage prior of {name!r}, so these chains "
                "cannot go on under it. Their draws serve every other task. For more, fit afresh."
            )


def check_result(description: str, idata: xr.DataTree) -> None:
    refuse_another_model(differences(description, stored_description(idata)))
