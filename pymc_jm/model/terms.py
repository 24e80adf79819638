"""Each submodel's log-likelihood by subject, as a function of its data, for fitting and prediction.

Most functions here give a graph for graphs, and an array for arrays.
"""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.course import ByEvent
from pymc_jm.data.tables import Table
from pymc_jm.density.graphs import join
from pymc_jm.model.hazard.events import EventModel
from pymc_jm.model.hazard.panels import HazardArrays
from pymc_jm.model.hazard.windows import FIELDS, Windows, WindowTerms
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.longitudinal.predictors import LinearPredictor
from pymc_jm.model.specification import Specification
from pymc_jm.ops.columns import LinearArrays, compress
from pymc_jm.ops.likelihood_kernels import Gaussian, Hazard, Linear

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
    time = rows.frame[cohort.time].to_numpy()
    data = marker.by_row(rows.with_frame(cohort.in_force(rows.frame, rows.subject, time)))
    for predictor, prefix in zip(marker.predictors, ["", "sigma_"], strict=False):
        design = cohort.accrued(predictor.rows_design, rows.frame, rows.subject, time)
        arrays = predictor.arrays(design, cohort, rows.subject)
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


def event_data(
    spec: Specification, cohort: Cohort, spells: ByEvent, refinement: int
) -> dict[str, Arrays]:
    """By event. The first of each set of rivals also holds their windows, if they can have any."""
    count, data = len(cohort.end), {}
    for rivals in spec.course.rivals:
        if not spec.has_windows(rivals):
            for name in rivals:
                own = spells[name]
                data[name] = spec.events[name].arrays(cohort, own, own.subject, count, refinement)
            continue
        windows = Windows([spells[name] for name in rivals], count, refinement)
        for name in rivals:
            pieces, group = windows.split(spells[name])
            data[name] = spec.events[name].arrays(cohort, pieces, group, windows.groups, refinement)
        data[rivals[0]] |= windows.arrays
    return data


def event_terms(spec: Specification, values: Named, b: Any, data: Mapping[str, Named]) -> dict[str, Any]:
    """Each event's log-likelihood by subject. The first of some rivals has that of their windows."""
    terms = {name: event_sums(event, values, b, data[name]) for name, event in spec.events.items()}
    stack = pt.stack if isinstance(b, TensorVariable) else np.stack
    for rivals in filter(spec.has_windows, spec.course.rivals):
        sums, windows = stack([terms[name] for name in rivals]), data[rivals[0]]
        terms |= {name: terms[name][: b.shape[0]] for name in rivals}
        terms[rivals[0]] += WindowTerms().apply(sums, *(windows[field] for field in FIELDS))
    return terms
