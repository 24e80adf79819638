"""Each submodel's log-likelihood by subject, as a function of its data, for fitting and prediction.

Most functions here give a graph for graphs, and an array for arrays.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.graph.replace import graph_replace
from pytensor.tensor import TensorVariable

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.process import ByEvent
from pymc_jm.data.tables import Table
from pymc_jm.model.hazard.windows import FIELDS, Windows, WindowTerms
from pymc_jm.model.longitudinal.markers import MarkerModel
from pymc_jm.model.longitudinal.predictors import LinearPredictor
from pymc_jm.model.priors import Named
from pymc_jm.model.specification import Specification
from pymc_jm.ops.columns import compress, prefixed
from pymc_jm.ops.likelihood_kernels import Gaussian

type Arrays = dict[str, np.ndarray]
type ByName = dict[str, Arrays]


def row_data(marker: MarkerModel, cohort: Cohort, rows: Table) -> Arrays:
    """What `row_arguments` reads, for rows that hold the marker's covariates."""
    time = rows.frame[cohort.time].to_numpy()
    data = marker.by_row(rows.with_frame(cohort.in_force(rows.frame, rows.subject, time)))
    if marker.log_sigma:
        data |= prefixed("sigma_", marker.log_sigma.row_arrays(cohort, rows))
    return data | marker.mean.row_arrays(cohort, rows)


def row_arguments(marker: MarkerModel, values: Named, b: Any, data: Named) -> tuple[Any, dict[str, Any]]:
    """Each row's linear predictor, with any offset, and the other arguments of its distribution."""
    m = marker.mean(values, b, data)[0]
    arguments = {argument: values[p.name] for argument, p in marker.family_parameters.items()}
    arguments |= {option: data[option] for option in marker.formula.by_row}
    if marker.log_sigma:
        arguments["sigma"] = np.exp(marker.log_sigma(values, b, data, "sigma_")[0])
    return m + arguments.pop("offset", 0), arguments


def marker_data(marker: MarkerModel, cohort: Cohort) -> Arrays:
    rows, _, y = marker.measurements(cohort)
    if not (marker.is_plain_gaussian and isinstance(marker.mean, LinearPredictor)):
        return row_data(marker, cohort, rows) | {"y": y, "subject": rows.subject}
    short = compress(marker.mean.rows_design(rows.frame), y, rows.subject, len(cohort.end))
    return marker.mean.arrays(short.design[None], cohort, short.subject) | short.sums


def marker_terms(marker: MarkerModel, values: Named, b: TensorVariable, data: Named) -> TensorVariable:
    if marker.is_plain_gaussian:
        mean = marker.mean(values, b, data)
        sigma = values[marker.family_parameters["sigma"].name][None]
        return Gaussian().apply(mean, sigma, data["y"], data["residual"], data["visits"])
    # Given stand-ins, PyMC cannot mistake the predictor's random variables for the measurement's.
    m, arguments = row_arguments(marker, values, b, data)
    stand_ins = {name: x.type() for name, x in arguments.items()}
    mean = m.type()
    distribution = marker.distribution(mean, stand_ins)
    by_row = pm.logp(distribution, data["y"].astype(distribution.dtype))
    actual = {mean: m} | {stand_ins[name]: x for name, x in arguments.items()}
    by_row = graph_replace(by_row, actual, strict=False)
    return pt.zeros(b.shape[0])[data["subject"]].inc(by_row)


def exposure_data(spec: Specification, cohort: Cohort, spells: ByEvent, refinement: int) -> ByName:
    """For spells without windows, summed by subject."""
    return {
        name: spec.events[name].arrays(cohort, own, own.subject, len(cohort.end), refinement)
        for name, own in spells.items()
    }


def log_survival(spec: Specification, values: Named, b: Any, data: Mapping[str, Named]) -> Any:
    """By subject, from the `exposure_data` of event-free spells."""
    return sum(spec.events[name].sums(values, b, arrays) for name, arrays in data.items())


def event_data(spec: Specification, cohort: Cohort, spells: ByEvent, refinement: int) -> ByName:
    """By event. The first of each set of rivals also holds their windows, if they can have any."""
    data: ByName = {}
    for rivals in spec.process.rivals:
        if not spec.has_windows(rivals):
            data |= exposure_data(spec, cohort, {name: spells[name] for name in rivals}, refinement)
            continue
        windows = Windows([spells[name] for name in rivals], len(cohort.end), refinement)
        for name in rivals:
            pieces, group = windows.split(spells[name])
            data[name] = spec.events[name].arrays(cohort, pieces, group, windows.groups, refinement)
        data[rivals[0]] |= windows.arrays
    return data


def event_terms(spec: Specification, values: Named, b: Any, data: Mapping[str, Named]) -> dict[str, Any]:
    """Each event's log-likelihood by subject. The first of some rivals has that of their windows."""
    terms = {name: event.sums(values, b, data[name]) for name, event in spec.events.items()}
    stack = pt.stack if isinstance(b, TensorVariable) else np.stack
    for rivals in filter(spec.has_windows, spec.process.rivals):
        sums = stack([terms[name] for name in rivals])
        windows = data[rivals[0]]
        terms |= {name: terms[name][: b.shape[0]] for name in rivals}
        terms[rivals[0]] += WindowTerms().apply(sums, *(windows[field] for field in FIELDS))
    return terms
