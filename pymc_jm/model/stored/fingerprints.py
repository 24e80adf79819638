"""Numbers that tie a result to its data, to a custom family and to additions to its `pm.Model`.

They are values rather than hashes, so that they bear rounding error and a library's new version.
"""

import zlib
from collections.abc import Collection
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd
import pymc as pm
import pytensor
from pymc.distributions.distribution import support_point
from pymc.initial_point import make_initial_point_fn
from pymc.pytensorf import compile as compile_graph

from pymc_jm.density.factors import factors_of
from pymc_jm.density.graphs import point_function
from pymc_jm.formulas.families import RESIDUAL_SD, stable_mean
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.specification import Specification

type Array = np.ndarray


def _arbitrary(name: str, shape: tuple[int, ...] = ()) -> Array:
    """Numbers from 0.3 to 0.7 that follow from a name."""
    position = np.arange(int(np.prod(shape))).reshape(shape)
    return 0.5 + 0.2 * np.sin(zlib.crc32(name.encode()) % 1000 + position)


def _as_numbers(column: pd.Series) -> Array:
    if pd.api.types.is_numeric_dtype(column):
        return np.nan_to_num(column.to_numpy(float), nan=-np.pi)  # where `is.na` allows a gap
    codes, labels = pd.factorize(column, use_na_sentinel=False)
    return np.array([_arbitrary(str(label)) for label in labels])[codes]


def of_data(spec: Specification) -> dict[str, Any]:
    """Each column's mean and SD, and sums that change with any value or with how values are paired.

    None depends on the order of rows or on the subjects' ids.
    """
    tables = {}
    for name, marker in spec.markers.items():
        columns = {spec.cohort.time: marker.time, "measurement": marker.y}
        covariates = marker.rows.frame[marker.formula.predictors]
        tables[name] = marker.rows.with_frame(covariates.assign(**columns))
    for name, event in spec.events.items():
        tables[name] = event.rows.with_frame(event.rows.frame[event.formula.predictors])
        outcomes = pd.DataFrame(event.kind.outcomes(event.spells))
        tables[f"{name} outcome"] = event.spells.rows.with_frame(outcomes)
    for column in spec.followed_covariates:
        history = spec.cohort.history(column)
        since = np.where(np.diff(history.subject, prepend=-1) == 0, history.time, 0)
        changes = pd.DataFrame({"from": since, "value": history.values.array})
        tables[f"{column} history"] = replace(spec.cohort.visits, frame=changes, subject=history.subject)
    found: dict[str, Any] = {}
    by_subject = np.zeros(len(spec.ids))
    for name, table in tables.items():
        mixed = np.zeros(len(table.subject))
        for column, values in table.frame.items():
            numbers = _as_numbers(values)
            spread = float(numbers.std()) if np.ptp(numbers) else 0.0
            found[f"{name}: {column}"] = [float(stable_mean(numbers)), spread]
            mixed += _arbitrary(f"{name} {column}") * (numbers - numbers.mean()) / (spread or np.inf)
        by_subject += np.bincount(table.subject, np.sin(1 + mixed), len(spec.ids))
    return found | {"rows": [float(2 + np.sin(k * by_subject).mean()) for k in (1, 2, 3)]}


def of_family(marker: MarkerModel) -> list[float]:
    """Its log-density and mean at a few measurements."""
    family, level, spread = marker.family, marker.mean.level, marker.mean.spread
    y = np.quantile(marker.y, [0.1, 0.5, 0.9], method="lower")
    m = level + spread * np.array([-0.3, 0.1, 0.4])
    arguments = {
        name: 0.9 * (spread if prior is RESIDUAL_SD else support_point(prior).eval(mode="FAST_COMPILE"))
        for name, prior in family.parameters.items()
    }
    arguments = {name: value + 0.01 for name, value in arguments.items()}
    arguments |= {"trials": int(marker.y.max())} if family.takes_trials else {}
    distribution = family.distribution(m, **arguments)
    density = compile_graph([], pm.logp(distribution, y.astype(distribution.dtype)), mode="FAST_COMPILE")
    return _storable(np.r_[density(), family.mean(m, **arguments)])


def of_additions(model: pm.Model, own: Collection[str]) -> dict[str, list[float]]:
    """The log-density of each variable and potential that the user added, at one arbitrary point."""
    added = [v for v in model.basic_RVs + model.potentials if v.name not in own]
    if not added:
        return {}
    natural = {}
    for rv in (rv for rv in model.free_RVs if rv.name in own):
        dims = model.named_vars_to_dims.get(rv.name, ())
        natural[rv] = _arbitrary(rv.name, tuple(len(model.coords[dim]) for dim in dims))
    with pytensor.config.change_flags(mode="FAST_COMPILE"), np.errstate(all="ignore"):
        point = make_initial_point_fn(model=model, overrides=natural)(0)
    for rv in model.free_RVs:
        if rv in added and rv.dtype.startswith("float"):
            name = model.rvs_to_values[rv].name
            point[name] = point[name] + _arbitrary(rv.name, point[name].shape)
    factors = factors_of(model, added)
    terms = point_function(model, [factor.terms for factor in factors])(point)
    names = [factor.source.name for factor in factors]
    return {name: _storable(np.array([x.sum(), x.size])) for name, x in zip(names, terms, strict=True)}


def _storable(values: Array) -> list[float]:
    """JSON has no infinity."""
    return np.where(np.isfinite(values), values, 0).tolist()
