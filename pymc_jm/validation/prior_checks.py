"""What the priors imply for the data, and their log-density for a sensitivity analysis."""

from collections.abc import Iterator, Sequence
from copy import copy
from typing import Any

import arviz as az
import numpy as np
import pymc as pm
import pytensor.tensor as pt
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata
from pymc.pytensorf import compile as compile_graph
from pytensor.graph.replace import vectorize_graph
from pytensor.tensor import TensorVariable

from pymc_jm.errors import DataError, ModelError
from pymc_jm.ml.classification import likelihood_factors, named, parameters_of
from pymc_jm.model.built import BuiltModel
from pymc_jm.model.extension import subject_variables
from pymc_jm.model.graph import likelihood_of
from pymc_jm.ops.whitened import WhitenedNormalRV
from pymc_jm.prediction import fitted
from pymc_jm.prediction.event_times import draw_prior_effects
from pymc_jm.prediction.histories import Histories
from pymc_jm.prediction.predictor import Predictor
from pymc_jm.prediction.random_effects import thinned

SAMPLE = "chain", "draw"


def compute_log_prior(
    built: BuiltModel, idata: xr.DataTree, likelihood: Sequence[str], priors: Sequence[str]
) -> xr.DataTree:
    """Only top-level priors are power-scaled (Kallioinen and others, 2024, Statistics and Computing)."""
    model = built.pymc
    likelihood_factors(model, [*likelihood_of(built.spec, model)["likelihood"], *likelihood], priors, [])
    # ArviZ reads files lazily, and saving over one would destroy all that is still unread.
    idata.load().close()
    posterior = idata["posterior"].to_dataset()
    terms = {}
    for rv in (rv for rv in model.free_RVs if rv not in subject_variables(model)):
        if isinstance(rv.owner.op, WhitenedNormalRV):
            terms[rv.name] = SAMPLE, _fixed_contrasts(model, posterior, rv)
        elif not parameters_of(model, [rv]):
            (density,) = _at_draws(model, posterior, [pm.logp(rv, rv, warn_rvs=False)], [rv])
            dims = posterior[rv.name].transpose(*SAMPLE, ...).dims
            terms[rv.name] = dims[: density.ndim], density
    for potential in named(model, list(priors), model.potentials):
        read = parameters_of(model, [potential])
        terms[potential.name] = SAMPLE, _at_draws(model, posterior, [potential.sum()], read)[0]
    log_prior = xr.Dataset(terms)
    idata["log_prior"] = log_prior.assign_coords({dim: posterior[dim] for dim in log_prior.dims})
    return idata


def _fixed_contrasts(model: pm.Model, posterior: xr.Dataset, rv: TensorVariable) -> np.ndarray:
    """The log-density of the contrasts whose SD is the same at every draw, such as a spline's level."""
    mean, contrasts, sd, *_ = rv.owner.op.dist_params(rv.owner)
    scores = (contrasts * (rv - mean)[..., None, :]).sum(-1) / sd
    graphs = [scores, sd + pt.zeros_like(rv)]
    scores, sd = _at_draws(model, posterior, graphs, [rv, *parameters_of(model, [rv])])
    densities = -(scores**2) / 2 - np.log(sd * np.sqrt(2 * np.pi))
    return densities[:, :, np.ptp(sd, axis=(0, 1)) == 0].sum(-1)


def _at_draws(
    model: pm.Model, posterior: xr.Dataset, graphs: list[TensorVariable], rvs: list[TensorVariable]
) -> list[np.ndarray]:
    """Graphs of some free variables, at all draws at once."""
    draws = thinned(posterior, [rv.name for rv in rvs], None).transpose(*SAMPLE, ...)
    inputs = {rv: pt.tensor(dtype=rv.dtype, shape=draws[rv.name].shape) for rv in rvs}
    outputs = vectorize_graph(graphs, inputs)
    function = compile_graph(
        list(inputs.values()), outputs, mode="FAST_COMPILE", on_unused_input="ignore"
    )
    return function(*(draws[rv.name].to_numpy() for rv in rvs))


class _PriorPredictor(Predictor):
    """Its draws are from the priors, and its effects know nothing of the subjects' data."""

    def __init__(self, built: BuiltModel, draws: int, random_seed: Any, progressbar: bool) -> None:
        self.built, model = built, built.pymc
        rng = np.random.default_rng(random_seed)
        variables = [v for v in model.unobserved_RVs if v not in subject_variables(model)]
        with np.errstate(all="ignore"):
            drawn = pm.draw(variables, draws, random_seed=rng, mode="FAST_COMPILE")
        arrays = {}
        for variable, values in zip(variables, drawn, strict=True):
            arrays[variable.name] = np.array(values, ndmin=variable.ndim + 2)
        coords, dims = coords_and_dims_for_inferencedata(model)
        self.prior = az.dict_to_dataset(arrays, coords=coords, dims=dims)
        # Under many of these draws nobody could survive until entry, so nobody is required to.
        spec = copy(built.spec)
        spec.from_origin = False
        self._start(spec, self.prior[spec.parameter_names], rng, progressbar, False)

    def _effects(self, batch: Histories, with_markers: bool) -> Iterator[np.ndarray]:
        return (draw_prior_effects(values, len(batch.ids), self.rng) for values in self.draws)


def prior_predictive(built: BuiltModel, draws: int, random_seed: Any, progressbar: bool) -> xr.DataTree:
    if not (isinstance(draws, int | np.integer) and draws > 0):
        raise DataError("`draws` must be a positive whole number.")
    built.refuse_added_effects("A prior predictive check")
    if added := [p.name for p in built.pymc.potentials if p.name not in built.own_names]:
        raise ModelError(
            f"Draws from the priors would ignore the potentials {added}, which you added to "
            "`model.pymc`. Check the model before you add them, or write them as `priors=`."
        )
    predictor = _PriorPredictor(built, draws, random_seed, progressbar)
    with np.errstate(all="ignore"):
        groups = fitted.posterior_predictive(predictor).to_dict()
    groups["/prior_predictive"] = groups.pop("/posterior_predictive")
    return xr.DataTree.from_dict(groups | {"/prior": predictor.prior})
