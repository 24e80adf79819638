"""A built model on the histories of any subjects, as a `pm.Model` whose data can be replaced."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pymc as pm
import pytensor.tensor as pt

from pymc_jm.model.built import BuiltModel
from pymc_jm.model.extension import copy_additions, named_inputs, subject_variables
from pymc_jm.model.priors import shared
from pymc_jm.model.specification import Specification
from pymc_jm.model.terms import event_data, event_terms, marker_data, marker_terms
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.random_effects import EffectSampler, Values

FACTOR, SCORES = "factor of b", "scores of b"  # b = scores @ factor.T


def parameter_names(built: BuiltModel) -> list[str]:
    """The variables that the subjects' terms read, those that the user added included."""
    model, own = built.pymc, built.own_names
    read = [model[name] for name in named_inputs(model, own, built.added_to_effects)]
    read = [v for v in read if v in (model.unobserved_RVs if v.name in own else model.free_RVs)]
    added = [v.name for v in read if v not in subject_variables(model)]
    return list(dict.fromkeys(built.spec.parameter_names + added))


class HistoryModel:
    """The parameters have no priors here, since they are only ever set to posterior draws.

    The model starts at the `example` of their values, with the data of the `first` histories. It
    takes over whatever the user added to the effects of a `built` model.
    """

    def __init__(
        self, spec: Specification, example: Values, first: Histories, built: BuiltModel | None = None
    ) -> None:
        self._spec = spec
        self._data = {name: shared(name, arrays) for name, arrays in self._arrays(first, True).items()}
        with pm.Model(coords={"effect": spec.effect_labels}, model=None) as self._model:
            self._model.add_coord("subject", length=len(first.ids))
            values = {
                name: pm.Flat(name, shape=value.shape, initval=value)
                for name, value in example.items()
                if built is None or name in built.own_names
            }
            width = len(spec.effect_labels)
            # With the factor as an input, the graph has no linear algebra, and is built sooner.
            factor = pm.Flat(FACTOR, shape=(width, width), initval=_factor(example))
            shape = self._model.dim_lengths["subject"], width
            scores = pm.Normal(SCORES, dims=("subject", "effect"), shape=shape)
            b = pm.Deterministic("b", pt.specify_shape(scores @ factor.T, (None, width)))
            for name, marker in spec.markers.items():
                pm.Potential(marker.likelihood_name, marker_terms(marker, values, b, self._data[name]))
            for name, terms in event_terms(spec, values, b, self._data).items():
                pm.Potential(spec.events[name].likelihood_name, terms)
        if built:
            added = named_inputs(built.pymc, built.own_names, built.added_to_effects)
            copy_additions(built.pymc, set(added) - built.own_names, self._model)
        self._sampler = EffectSampler(self._model, subject_variables(self._model))

    def _arrays(self, histories: Histories, with_markers: bool) -> dict[str, dict[str, np.ndarray]]:
        spec, cohort = self._spec, histories.cohort
        spells = spec.grouping.applied(histories.spells, len(histories.ids))
        if spec.from_origin:
            spells = {name: own.from_zero() for name, own in spells.items()}
        seen = cohort if with_markers else replace(cohort, visits=cohort.visits[np.arange(0)])
        markers = {name: marker_data(marker, seen) for name, marker in spec.markers.items()}
        return markers | event_data(spec, cohort, spells, spec.refinement)

    def draw_effects(
        self, histories: Histories, draws: Sequence[Values], rng: np.random.Generator, with_markers: bool
    ) -> Iterator[np.ndarray]:
        """The subjects' `b` at each draw."""
        self._model.set_dim("subject", len(histories.ids))
        for name, arrays in self._arrays(histories, with_markers).items():
            for field, array in arrays.items():
                variable = self._data[name][field]
                variable.set_value(np.array(array, variable.dtype, order="C"), borrow=True)
        factors = list(map(_factor, draws))
        found = self._sampler(
            [{**values, FACTOR: f} for values, f in zip(draws, factors, strict=True)], rng
        )
        return (effects[SCORES] @ factor.T for effects, factor in zip(found, factors, strict=True))


def _factor(values: Values) -> np.ndarray:
    return values["random_sd"][:, None] * np.linalg.cholesky(values["random_corr"])
