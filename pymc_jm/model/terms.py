"""Each submodel's log-likelihood by subject, as a function of its data, for fitting and prediction.

Most functions here give a graph for graphs, and an array for arrays.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_jm.density.graphs import join
from pymc_jm.model.cohort import Cohort
from pymc_jm.model.columns import LinearArrays, compress
from pymc_jm.model.events import EventModel
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.kernels import Gaussian, Hazard, Linear
from pymc_jm.model.markers import MarkerModel
from pymc_jm.model.panels import HazardArrays
from pymc_jm.model.predictors import LinearPredictor
from pymc_jm.model.tables import Table

type Named = Mapping[str, Any]
type Arrays = dict[str, np.ndarray]


def _theta(pieces: Iterable[Any]) -> Any:
    pieces = [np.ones(1), *pieces]
    is_graph = any(isinstance(piece, TensorVariable) for piece in pieces)
    return join(pieces) if is_graph else np.concatenate(pieces, axis=None)


def _linear(theta: Any, b: Any, data: Named, prefix: str = "") -> Any:
    return Linear().apply(theta, b.T, *(data[prefix + field] for field in LinearArrays._fields))


def predicted(predictor: LinearPredictor, values: Named, b: Any, data: Named, prefix: str = "") -> Any:
    return _linear(_theta(values[name] for name in predictor.sizes), b, data, prefix)[0]


def row_data(marker: MarkerModel, cohort: Cohort, rows: Table) -> Arrays:
    """What `row_arguments` reads, for rows that hold the marker's covariates."""
    data = marker.by_row(rows)
    for predictor, prefix in zip(marker.predictors, ["", "sigma_"], strict=False):
        arrays = predictor.arrays(predictor.rows_design(rows.frame), cohort, rows.subject)
        data |= {prefix + field: array for field, array in arrays._asdict().items()}
    return data


def row_arguments(marker: MarkerModel, values: Named, b: Any, data: Named) -> tuple[Any, dict[str, Any]]:
    """Each row's linear predictor, with any offset, and the other arguments of its distribution."""
    m = predicted(marker.mean, values, b, data)
    arguments = {name: values[f"{marker.name}_{name}"] for name in marker.parameters}
    arguments |= {option: data[option] for option in marker.formula.by_row}
    if marker.log_sigma:
        arguments["sigma"] = np.exp(predicted(marker.log_sigma, values, b, data, "sigma_"))
    return m + arguments.pop("offset", 0), arguments


def marker_data(marker: MarkerModel, cohort: Cohort) -> Arrays:
    rows, _, y = marker.measurements(cohort)
    if not marker.is_plain_gaussian:
        return row_data(marker, cohort, rows) | {"y": y}
    short = compress(marker.mean.rows_design(rows.frame), y, rows.subject, len(cohort.end))
    arrays = marker.mean.arrays(short.design, cohort, short.subject)
    return arrays._asdict() | {"y": short.y, "residual": short.residual, "visits": short.visits}


def marker_terms(marker: MarkerModel, values: Named, b: TensorVariable, data: Named) -> TensorVariable:
    if marker.is_plain_gaussian:
        mean = _linear(_theta(values[name] for name in marker.mean.sizes), b, data)
        sigma = values[f"{marker.name}_sigma"][None]
        return Gaussian().apply(mean, sigma, data["y"], data["residual"], data["visits"])
    # Given stand-ins, PyMC cannot mistake the predictor's random variables for the measurement's.
    m, arguments = row_arguments(marker, values, b, data)
    stand_ins = {name: x.type() for name, x in arguments.items()}
    distribution = marker.distribution(mean := m.type(), stand_ins)
    by_row = pm.logp(distribution, data["y"].astype(distribution.dtype))
    actual = {mean: m} | {stand_ins[name]: x for name, x in arguments.items()}
    by_row = graph_replace(by_row, actual, strict=False)
    return pt.zeros(b.shape[0])[data["owners"][0]].inc(by_row)


def event_sums(event: EventModel, values: Named, b: Any, data: Named) -> Any:
    """For each group of `event.arrays`: the log hazards at its events, less its cumulative hazard."""
    pieces = [values[name] for name in event.sizes]
    if event.is_weibull:
        pieces += [np.log(shape := values[f"{event.name}_shape"]), shape - 1]
    theta, curve = _theta(pieces), data.get("curve")
    if event.nonlinear:
        rows, alpha = _linear(theta, b, data, "atom_"), values[f"{event.name}_alpha"]
        atoms = {atom: rows[k] for k, atom in enumerate(event.curved_atoms)}
        terms = enumerate(event.nonlinear.items())
        flat: Any = sum(alpha[k] * term(atoms) * data["modifiers"][j] for j, (k, term) in terms)
        curve = flat.reshape((data["bases"].shape[1], data["bases"].shape[2]))
    baseline = values[f"{event.name}_log_baseline"].ravel()
    return Hazard().apply(
        _linear(theta, b, data), baseline, curve, *(data[f] for f in HazardArrays._fields)
    )


def event_data(event: EventModel, cohort: Cohort, spells: Spells) -> Arrays:
    count = len(cohort.end)
    if not event.formula.earliest:
        return event.arrays(cohort, spells, spells.subject, count)
    # The interval that holds a subject's event is a group of its own.
    earliest = spells.stop if spells.earliest is None else spells.earliest
    is_vague, everyone = earliest < spells.stop, np.arange(count)
    halves = replace(
        spells[np.tile(everyone, 2)],
        start=np.r_[spells.start, earliest],
        stop=np.r_[earliest, spells.stop],
        happened=np.r_[spells.happened & ~is_vague, np.zeros(count, dtype=bool)],
    )
    # An empty interval gets so large a hazard that its probability is 1.
    return event.arrays(cohort, halves, np.arange(2 * count), 2 * count) | {"certain": 100.0 * ~is_vague}


def event_terms(event: EventModel, values: Named, b: TensorVariable, data: Named) -> TensorVariable:
    sums = event_sums(event, values, b, data)
    if not event.formula.earliest:
        return sums
    return sums[: b.shape[0]] + pt.log1mexp(sums[b.shape[0] :] - data["certain"])
