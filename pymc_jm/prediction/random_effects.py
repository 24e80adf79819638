"""Draws of any PyMC model's random effects given its data, one for each posterior draw."""

import math
from collections.abc import Iterator, Mapping, Sequence
from functools import lru_cache

import arviz as az
import numpy as np
import pymc as pm
import xarray as xr
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants
from rich.progress import track
from threadpoolctl import threadpool_limits

from pymc_jm.density.carry import carry_at_modes
from pymc_jm.density.effects import Variables, free_variables
from pymc_jm.density.graphs import Point, plain, point_function
from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.errors import DataError, ModelError, ResultError
from pymc_jm.linking.program import Program
from pymc_jm.memory import refuse_beyond_memory
from pymc_jm.ml.integration.cover import as_function_of_u, climb, distinct, search_modes
from pymc_jm.ml.integration.quadrature import Mixture
from pymc_jm.ml.parameters import stored_value
from pymc_jm.sampling.chain import probing
from pymc_jm.sampling.rule import Ratio
from pymc_jm.sampling.subject_move import SubjectMove

type Array = np.ndarray
type Values = Mapping[str, Array]

TUNING_ROUNDS, ROUNDS = 40, 9
JUMPS = 5  # at a draw: enough that few subjects have all rejected, and so keep their old mode
MULTIMODAL_EFFORT = 3  # times the rounds: such subjects mix slowly, and their jumps cost more anyway
SEARCHED_DRAWS, RAYS = 4, 8  # at which other modes are sought, and the rays of each search
MAX_OFFSET = 1.5  # in SDs, from the carry's centre to a subject's mode
STRETCH = 0.4  # of a jump's tails, since an independence sampler sticks where its own are the lighter
NO_PARAMETERS = np.zeros(0)


def sample_random_effects(
    idata: xr.DataTree,
    random_effects: Variables,
    *,
    model: pm.Model | None = None,
    draws: int | None = None,
    rounds: int = ROUNDS,
    random_seed: int | np.random.Generator | None = None,
    progressbar: bool = True,
) -> xr.DataTree:
    """Draw the random effects of the model's present subjects, once for each posterior draw.

    The parameters stay as they were fitted: the new subjects' data do not update them.

    Parameters
    ----------
    idata
        A fit, whose posterior has the model's other free variables under the same names.
    random_effects
        As for `jm.steps`: every variable that has a row for each subject.
    model
        The fitted model on other subjects' data, rebuilt or after `pm.set_data`. By default, the
        model in context.
    draws
        How many posterior draws to use in all, evenly spaced; by default every one.
    rounds
        Metropolis moves of each subject at each draw, tripled if any subject has several modes.
        Raise it if the effects' ESS is low.
    random_seed
        Makes the result repeatable.
    progressbar
        Whether to show progress.

    Returns
    -------
    xarray.DataTree
        A new result for `pm.compute_deterministics` and `pm.sample_posterior_predictive`. Its
        posterior has the fitted parameters and these subjects' effects.

    Raises
    ------
    ModelError
        If a variable with a row for each subject is not listed, or the model's data do not agree.
    ResultError
        If the posterior lacks a parameter, or has it in another shape.
    DataError
        If `draws` or `rounds` is not positive.
    """
    model = pm.modelcontext(model)
    if not (isinstance(rounds, int | np.integer) and rounds > 0):
        raise DataError("`rounds` must be a positive whole number.")
    effects = [rv.name for rv in free_variables(model, random_effects)]
    _refuse_unlisted(model, effects)
    if not isinstance(idata, xr.DataTree) or "posterior" not in idata:
        raise ResultError("Expected a result of `pm.sample`, with a posterior group.")
    fitted = idata["posterior"].to_dataset()
    try:
        sampler = _sampler(model, tuple(effects), len(model.named_vars))
        sampler.target.follow_data()
    except ModelError:
        raise
    except (ValueError, IndexError) as error:
        raise ModelError(
            f"The model cannot be evaluated on its data: {str(error).splitlines()[0].strip()}. After "
            "`pm.set_data`, all data must be of the same subjects, as many as `model.set_dim` gives."
        ) from error
    others = [rv.name for rv in model.free_RVs if rv.name not in effects and rv.name in fitted]
    posterior = thinned(fitted, list(dict.fromkeys(others + sampler.parameters)), draws)
    points = as_values(posterior)
    drawn = sampler(points, np.random.default_rng(random_seed), rounds)
    size = 16 * len(points) * math.prod(sampler.target.shape)
    refuse_beyond_memory(size, "The random effects", "Ask for fewer `draws`.")
    with threadpool_limits(1), np.errstate(all="ignore"):
        found = list(track(drawn, "Sampling effects", len(points), disable=not progressbar))
    return _as_result(model, posterior, found)


def _as_result(model: pm.Model, posterior: xr.Dataset, effects: list[Values]) -> xr.DataTree:
    shape = posterior.sizes["chain"], posterior.sizes["draw"]
    arrays = {
        name: np.reshape([draw[name] for draw in effects], shape + first.shape)
        for name, first in effects[0].items()
    }
    coords, dims = coords_and_dims_for_inferencedata(model)
    coords |= {dim: posterior[dim].to_numpy() for dim in ("chain", "draw")}
    # PyMC compares `constant_data` with the model's, to see whether the draws still apply.
    groups = {"posterior": arrays, "constant_data": find_constants(model)}
    result = az.from_dict(groups, coords=coords, dims=dims)
    result["posterior"] = result["posterior"].to_dataset().assign(posterior)
    return result


@lru_cache(maxsize=4)
def _sampler(model: pm.Model, effects: tuple[str, ...], variables: int) -> "EffectSampler":
    """Kept so that `pm.set_data` needs no new graph. A model with more variables is another model."""
    return EffectSampler(model, effects)


def _refuse_unlisted(model: pm.Model, effects: Sequence[str]) -> None:
    """The posterior's values of such a variable would be those of other subjects."""
    dims = model.named_vars_to_dims
    subject_dims = {dims[name][0] for name in effects if dims.get(name)} - {None}
    others = [rv.name for rv in model.free_RVs if rv.name not in effects]
    if unlisted := [name for name in others if subject_dims.intersection(dims.get(name, ()))]:
        raise ModelError(
            f"{unlisted} also have a value for each subject. List them among the random effects, "
            "or sum them out of the model if they are discrete."
        )


def thinned(posterior: xr.Dataset, names: Sequence[str], draws: int | None) -> xr.Dataset:
    """Some variables, at about `draws` evenly spaced draws in all."""
    if missing := [name for name in names if name not in posterior]:
        raise ResultError(f"The posterior lacks {missing}.")
    if draws is not None and draws < 1:
        raise DataError("`draws` must be positive, or None for all.")
    length = posterior.sizes["draw"]
    kept = min(length, math.ceil(draws / posterior.sizes["chain"])) if draws else length
    return posterior[[*names, "chain", "draw"]].isel(draw=np.arange(kept) * length // kept)


def as_values(posterior: xr.Dataset) -> list[Values]:
    """Each draw's values, chain after chain."""
    arrays = {str(name): v.transpose("chain", "draw", ...).to_numpy() for name, v in posterior.items()}
    order = np.ndindex(posterior.sizes["chain"], posterior.sizes["draw"])
    return [{name: np.array(array[index], float) for name, array in arrays.items()} for index in order]


class EffectSampler:
    """A Markov chain on the subjects' effects, which runs through the draws of the parameters.

    The carry moves the effects along with the parameters, so they start each draw near their new
    conditional distribution, which every move then preserves. Where a subject has several modes, or
    the carry misses its mode, an independence sampler first jumps to the modes of that very draw.
    """

    def __init__(self, model: pm.Model, random_effects: Variables) -> None:
        self.target = target = Target(model, [], random_effects, scale="unconstrained")
        assert target.effects
        self._effects = target.effects
        self._rvs = [model.values_to_rvs[value] for value in target.others.values]
        self.parameters = [rv.name for rv in self._rvs]
        self._transformed = [rv for rv in self._rvs if model.rvs_to_transforms[rv]]
        stored = [stored_value(model, rv) for rv in self._transformed]
        self._stored = Program(model, self._rvs, stored)
        naturals = model.replace_rvs_by_values(self._rvs + self._effects.rvs)
        self._natural = point_function(model, [plain(graph) for graph in naturals])
        self._has_plain_effects = not any(model.rvs_to_transforms[rv] for rv in self._effects.rvs)

    def __call__(
        self, draws: Sequence[Values], rng: np.random.Generator, rounds: int = ROUNDS
    ) -> Iterator[Values]:
        """The effects by name at each draw, for the data that the model holds now."""
        self.target.follow_data()
        self.target.reset()
        self._check_shapes(draws[0])
        return self._run([self._point(values) for values in draws], rng, rounds)

    def _check_shapes(self, values: Values) -> None:
        """Compiled code reads a flat vector, and would not notice."""
        origin, slots = self.target.origin, self.target.others.slots
        if changed := [name for name, (_, shape, _) in slots.items() if origin[name].shape != shape]:
            raise ModelError(f"The shapes of {changed} have changed. Build the model again.")
        for name, initial in zip(self.parameters, self._natural(origin), strict=False):
            if values[name].shape != initial.shape:
                raise ResultError(
                    f"{name!r} has the shape {values[name].shape} in the posterior, and {initial.shape} "
                    "in the model. If it has a row for each subject, list it among the random effects."
                )

    def _point(self, values: Values) -> Point:
        """PyMC's point at the parameters' natural values."""
        stored = dict(values)
        if self._transformed:
            found = self._stored(*(values[name] for name in self.parameters))
            stored |= {rv.name: x for rv, x in zip(self._transformed, found, strict=True)}
        names = zip(self.target.others.values, self.parameters, strict=True)
        return self.target.origin | {v.name: stored[name].astype(v.dtype) for v, name in names}

    def _run(self, points: list[Point], rng: np.random.Generator, rounds: int) -> Iterator[Values]:
        target = self.target
        ordered = _by_remoteness(points, np.array([target.others.pack(point) for point in points]))
        target.check_start(ordered[0])
        target.approximation = carry_at_modes(target, NO_PARAMETERS, target.read(ordered[0]))
        modes = self._other_modes([ordered[0], *ordered[1:][1 - SEARCHED_DRAWS :]], rng)
        effort = 1 if modes is None else MULTIMODAL_EFFORT
        tuning, rounds = effort * TUNING_ROUNDS, effort * rounds
        move, u = SubjectMove(target), np.zeros(target.shape)
        for k, point in enumerate(points):
            target.rest = target.others.pack(point)
            state = self._start(u, modes, rng)
            if k == 0:
                state, _ = probing(target, lambda s: move(s, tuning, rng, True), state, point)
            state, _ = probing(target, lambda s: move(s, rounds, rng, False), state, point)
            u, effects = state.u, state.effects
            if not self._has_plain_effects:
                effects = self._natural(target.write(state, point))[len(self._rvs) :]
            yield {rv.name: effect for rv, effect in zip(self._effects.rvs, effects, strict=True)}

    def _other_modes(self, points: list[Point], rng: np.random.Generator) -> Array | None:
        """(mode, subject, effect): where in u the modes lie, if a subject has several at any point."""
        searches = []
        for point in points:
            self.target.rest = self.target.others.pack(point)
            searches.append(search_modes(self.target, NO_PARAMETERS, RAYS, rng))
        several = [found for found in searches if found and len(found.shares) > 1]
        every = [
            mode for m in several for mode in zip(np.log(m.shares), m.means, m.factors, strict=True)
        ]
        return distinct(every).means if every else None

    def _start(self, u: Array, modes: Array | None, rng: np.random.Generator) -> State:
        """The state at a new draw: u as it was carried there, after any jumps that are called for."""
        target = self.target
        state = target.evaluate(NO_PARAMETERS, u)
        is_possible = np.isfinite(state.subject_density[:-1])
        if modes is None:
            centre = target.evaluate(NO_PARAMETERS, np.zeros(target.shape))
            if is_possible.all() and (centre.subject_gradient**2).sum(axis=0).max() < MAX_OFFSET**2:
                return state
            modes = centre.u.T[None]
        data = as_function_of_u(target, NO_PARAMETERS)
        mixture = distinct([climb(data, mode) for mode in modes])
        if not is_possible.all():
            state = target.evaluate(NO_PARAMETERS, np.where(is_possible, u, mixture.means[0].T))
        if len(lost := np.flatnonzero(~np.isfinite(state.subject_density[:-1]))):
            raise ModelError(
                f"At some draws, the subjects at positions {lost[:5].tolist()} have no finite density. "
                "Check their data, and that the draws are from this model."
            )
        return jump(target, state, mixture._replace(stretches=mixture.stretches + STRETCH), rng)


def _by_remoteness(points: list[Point], flat: Array) -> list[Point]:
    """From the most central draw to the one furthest out."""
    scores = np.nan_to_num((flat - flat.mean(axis=0)) / flat.std(axis=0))
    return [points[k] for k in np.argsort((scores**2).sum(axis=1), kind="stable")]


def jump(target: Target, state: State, mixture: Mixture, rng: np.random.Generator) -> State:
    """Independence Metropolis-Hastings moves of each subject (Tierney, 1994), from the mixture."""
    candidates = mixture.draw(JUMPS, rng)
    proposal, *proposals = mixture.log_density(np.array([state.u, *candidates]))
    u, density = state.u, state.subject_density[:-1]
    subjects = target.subjects_at(state, with_gradient=False)
    for new_u, new_proposal in zip(candidates, proposals, strict=True):
        new_density = subjects(new_u)[0][:-1]
        ratio = Ratio(new_density - density, 0.0, proposal - new_proposal)
        is_accepted = ratio.accepts(rng.random(len(density)))
        u = np.where(is_accepted, new_u, u)
        density = np.where(is_accepted, new_density, density)
        proposal = np.where(is_accepted, new_proposal, proposal)
    return target.evaluate(state.x, u)
