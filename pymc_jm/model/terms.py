"""Each submodel's log-likelihood by subject, as a graph of its data, for fitting and for prediction."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from pytensor.tensor import TensorVariable

from pymc_jm.density.graphs import join
from pymc_jm.model.cohort import Cohort
from pymc_jm.model.columns import LinearArrays, compress, marker_arrays
from pymc_jm.model.events import EventModel
from pymc_jm.model.families import GAUSSIAN
from pymc_jm.model.follow_up import Spells
from pymc_jm.model.kernels import Gaussian, Hazard, Linear
from pymc_jm.model.markers import MarkerModel, Measurements
from pymc_jm.model.panels import HazardArrays

type Tensors = Mapping[str, TensorVariable]


def _linear(theta: list[Any], b: TensorVariable, data: Tensors) -> TensorVariable:
    return Linear()(join(theta), b.T, *(data[field] for field in LinearArrays._fields))


def marker_data(marker: MarkerModel, measured: Measurements, subjects: int) -> dict[str, np.ndarray]:
    if marker.family is not GAUSSIAN:
        arrays = marker_arrays(marker, measured.design, measured.subject)
        return arrays._asdict() | {"y": measured.y.astype(marker.family.distribution.rv_op.dtype)}
    short = compress(measured.design, measured.y, measured.subject, subjects)
    arrays = marker_arrays(marker, short.design, short.subject)
    return arrays._asdict() | {"y": short.y, "residual": short.residual, "visits": short.visits}


def family_arguments(marker: MarkerModel, values: Tensors, b: TensorVariable, data: Tensors) -> Tensors:
    predictor = _linear([np.ones(1), values[f"{marker.name}_beta"]], b, data)[0]
    return marker.family.arguments(predictor, *marker.sigma(values))


def marker_terms(
    marker: MarkerModel, values: Tensors, b: TensorVariable, data: Tensors
) -> TensorVariable:
    if marker.family is GAUSSIAN:
        mean = _linear([np.ones(1), values[f"{marker.name}_beta"]], b, data)
        sigma = values[f"{marker.name}_sigma"][None]
        return Gaussian()(mean, sigma, data["y"], data["residual"], data["visits"])[0]
    arguments = family_arguments(marker, values, b, data)
    by_row = pm.logp(marker.family.distribution.dist(**arguments), data["y"])
    return pt.zeros(b.shape[0])[data["subject"]].inc(by_row)


def event_data(event: EventModel, cohort: Cohort, spells: Spells) -> dict[str, np.ndarray]:
    panels, linear, bases = event.panels(cohort, spells)
    hazard = panels.arrays(bases, panels.subject, len(cohort.end))
    return linear._asdict() | hazard._asdict() | {"curve": np.zeros((0, 0))}


def event_theta(event: EventModel, values: Mapping[str, Any]) -> list[Any]:
    """The pieces of the vector that an event's kernels read, from tensors or from arrays."""
    names = [f"{marker}_beta" for marker in event.markers]
    names += [f"{event.name}_gamma"] * bool(event.covariates) + [f"{event.name}_alpha"] * bool(
        event.terms
    )
    pieces = [np.ones(1), *(values[name] for name in names)]
    if event.is_weibull:
        shape = values[f"{event.name}_shape"]
        pieces += [np.log(shape), shape - 1]
    return pieces


def event_terms(event: EventModel, values: Tensors, b: TensorVariable, data: Tensors) -> TensorVariable:
    trend, baseline = _linear(event_theta(event, values), b, data), values[f"{event.name}_log_baseline"]
    arrays = (data[field] for field in HazardArrays._fields)
    return Hazard()(trend, baseline.ravel(), data["curve"], *arrays)[0]
