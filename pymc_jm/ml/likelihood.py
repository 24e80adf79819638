"""The integrated likelihood of any PyMC joint model: maximum likelihood, EM's steps, and LOO."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import pymc as pm
import xarray as xr
from numpy.typing import ArrayLike
from threadpoolctl import threadpool_limits

from pymc_jm.density.effects import Variables, free_variables
from pymc_jm.density.factors import factors_of
from pymc_jm.density.graphs import depends_on
from pymc_jm.density.target import Target
from pymc_jm.density.target_graph import Selection
from pymc_jm.errors import ConvergenceWarning, ModelError, warn
from pymc_jm.ml import em, maximisation
from pymc_jm.ml.attribution import attribute
from pymc_jm.ml.classification import likelihood_factors, named, parameters_of
from pymc_jm.ml.integration.integral import Integral
from pymc_jm.ml.integration.quadrature import Quadrature
from pymc_jm.ml.parameters import Free, Objective, Parameters
from pymc_jm.ml.pointwise import pointwise
from pymc_jm.ml.problem import Problem
from pymc_jm.ml.result import MLFit
from pymc_jm.ml.smoothing import Precisions, Smoothing

METHODS = ("direct", "em", "mcem")
AUTOMATIC = Quadrature()
MAX_ITERATIONS = 500


class MarginalLikelihood:
    """A model's likelihood with each subject's random effects integrated out.

    Observed variables and the random effects' distribution are in it. The priors of all other
    variables are not.

    Parameters
    ----------
    random_effects
        As for `jm.steps`.
    likelihood, priors, penalties
        Every `Potential` must be in one of these. Priors are left out. Penalties are added when
        maximising, with variables that only they use held fixed, unless named in `smoothing`.
    smoothing
        Precisions that `fit` estimates, with the coefficients integrated out. Each element must
        multiply a quadratic penalty, as in `-precision * roughness / 2`.
    subject_index
        By a factor's name, the subject position of each of its rows. The pointwise log-likelihood
        needs it for rows that no random effect changes, unless there is exactly one per subject.
    model
        By default, the model in context.

    Raises
    ------
    ModelError
        If a `Potential` is not classified, or a term couples subjects.
    """

    def __init__(
        self,
        random_effects: Variables,
        *,
        likelihood: Variables = (),
        priors: Variables = (),
        penalties: Variables = (),
        smoothing: Variables = (),
        subject_index: Mapping[str, ArrayLike] | None = None,
        model: pm.Model | None = None,
    ) -> None:
        self.model = model = pm.modelcontext(model)
        listed = penalties if isinstance(penalties, list | tuple) else [penalties]
        penalties = [named(model, p, model.potentials)[0] if isinstance(p, str) else p for p in listed]
        self._effects = free_variables(model, random_effects)
        self._sources = likelihood_factors(model, likelihood, priors, penalties)
        if set(parameters_of(model, penalties)) & set(self._effects):
            raise ModelError("A penalty cannot depend on the random effects. List it in `likelihood`.")
        read = parameters_of(model, self._sources + self._effects)
        self._rvs = free_variables(model, [rv for rv in read if rv not in self._effects])
        self._subject_index = dict(subject_index or {})

        self._factors = factors_of(model, self._sources + self._effects)
        penalty = factors_of(model, penalties)
        self._held = [
            model.rvs_to_values[rv]
            for rv in model.free_RVs
            if rv not in self._rvs + self._effects
            and any(depends_on(f.terms, [model.rvs_to_values[rv]]) for f in self._factors + penalty)
        ]
        self._integral = Integral(self._target(self._effects, Selection(self._factors, self._held)))
        self._parameters = Parameters(model, self._integral.target)
        only_penalising = [rv for rv in parameters_of(model, penalties) if rv not in self._rvs]
        self._precisions = Precisions(model, named(model, smoothing, only_penalising))
        self._precisions.values = self._parameters.overridden({})[0]
        penalty = factors_of(model, [self._precisions.put_in(p) for p in penalties])
        self._penalty = self._target(None, Selection(penalty, self._held)) if penalty else None

    def _target(self, effects: Variables | None, selection: Selection) -> Target:
        return Target(self.model, self._rvs, effects, scale="unconstrained", selection=selection)

    @cached_property
    def _complete(self) -> Target:
        """The complete-data log-likelihood, in which the M-step holds the effects themselves."""
        return self._target(self._effects, Selection(self._factors, self._held, standardise=False))

    @contextmanager
    def _computing(self) -> Iterator[None]:
        self._integral.target.follow_data()
        with threadpool_limits(1), np.errstate(all="ignore"):
            yield

    def _problem(self, start: Mapping[str, Any], fixed: Mapping[str, Any]) -> Problem:
        given = {k: v for k, v in start.items() if k not in fixed} | dict(fixed)  # fixed ones last
        x = self._parameters.locate(given)
        self._precisions.values = self._parameters.overridden(given)[0]
        if self._penalty:
            self._penalty.rest = self._integral.target.rest
        free = Free(self._parameters, x, self._parameters.overridden(fixed)[1])
        return Problem(self._integral, self._penalty, free)

    def _smoothing(self, problem: Problem, fixed: Mapping[str, Any]) -> Smoothing | None:
        labels = [label for name in self._precisions.values for label in self._parameters.labels[name]]
        if not labels:
            return None
        is_free = ~np.isin(labels, self._parameters.overridden(fixed)[1])
        return Smoothing(self._precisions, Objective(problem.free, problem.penalty), is_free)

    def _em(self, problem: Problem, accelerate: bool) -> em.EM:
        self._complete.follow_data()
        self._complete.rest = self._integral.target.rest
        return em.EM(problem, self._complete, accelerate)

    def fit(
        self,
        method: str = "direct",
        *,
        start: Mapping[str, ArrayLike] | None = None,
        fixed: Mapping[str, ArrayLike] | None = None,
        quadrature: Quadrature = AUTOMATIC,
        accelerate: bool = True,
        max_iterations: int = MAX_ITERATIONS,
        random_seed: int | np.random.Generator | None = None,
    ) -> MLFit:
        """Maximise the likelihood.

        Parameters
        ----------
        method
            "direct" (Newton, then BFGS), "em", or "mcem" (Monte Carlo EM).
        start, fixed
            Natural values, by a variable's name or by an element's label, such as "alpha[1]".
        accelerate
            Whether EM extrapolates.
        quadrature
            The rule for the integrals over the random effects; by default it is chosen and checked.
        max_iterations
            The most that the search may take.
        random_seed
            For Monte Carlo EM.

        Returns
        -------
        MLFit
            The estimates, their standard errors and the log-likelihood.

        Raises
        ------
        ModelError
            If an option, or a name in `start` or `fixed`, is wrong.

        Warns
        -----
        ConvergenceWarning
            If the fit is not clean.
        """
        if method not in METHODS or max_iterations < 1:
            raise ModelError(f"`method` must be one of {METHODS}, and `max_iterations` positive.")
        with self._computing():
            problem = self._problem(start or {}, fixed or {})
            problem.smoothing = self._smoothing(problem, fixed or {})
            result = maximisation.fit(
                problem,
                self._parameters,
                quadrature,
                em=None if method == "direct" else self._em(problem, accelerate),
                rng=np.random.default_rng(random_seed) if method == "mcem" else None,
                iterations=max_iterations,
            )
        if result.problems:
            warn(" ".join(result.problems), ConvergenceWarning)
        return result

    def e_step(self, values: Mapping[str, ArrayLike], quadrature: Quadrature = AUTOMATIC) -> em.EStep:
        """Each subject's posterior at some values of the parameters.

        Parameters
        ----------
        values
            Natural values by name. Those left out are the model's initial values.
        quadrature
            The rule for the integrals over the random effects; by default it is chosen and checked.

        Returns
        -------
        EStep
            Its `nodes`, `weights` and `log_likelihood`.
        """
        with self._computing():
            x = self._parameters.locate(values)
            rules = quadrature.rules(*self._integral.target.shape)
            level = 0
            self._integral.confirm_independence(x)
            if not quadrature.nodes:
                self._integral.adapt(x, rules[0])
                tolerance = quadrature.tolerance or maximisation.TOLERANCE
                level = self._integral.refine(x, rules, tolerance)[0]
            expectation = em.e_step(self._integral, x, rules[level])
        return replace(expectation, values=self._parameters.overridden(values)[0])

    def m_step(
        self, expectation: em.EStep, fixed: Mapping[str, ArrayLike] | None = None
    ) -> dict[str, Any]:
        """The values that maximise the expected complete-data log-likelihood of an E-step.

        Parameters
        ----------
        expectation
            The result of `e_step`.
        fixed
            Natural values to hold, by name or label.

        Returns
        -------
        dict
            Natural values by name, as `e_step` takes them.
        """
        with self._computing():
            problem = self._problem(expectation.values, fixed or {})
            y = self._em(problem, accelerate=False).m_step(problem.free.start, expectation)
            values = self._parameters.at(problem.free.x(y))
        return {rv.name: values[rv.name] for rv in self._parameters.rvs}

    def compute_log_likelihood(
        self,
        idata: xr.DataTree,
        *,
        given: Variables = (),
        quadrature: Quadrature = AUTOMATIC,
        progressbar: bool = True,
    ) -> xr.DataTree:
        """Set the result's `log_likelihood` group to each subject's, for `az.loo` and `az.compare`.

        Parameters
        ----------
        idata
            A result of the model. Its posterior need not hold the random effects.
        given
            Likelihood factors to condition on. Given the markers, what is left is the event part.
            It ends in an extra entry of 0, so that `az.compare` refuses it beside a joint part.
        quadrature
            The rule for the integrals over the random effects; by default it is chosen and checked.
        progressbar
            Whether to show progress.

        Returns
        -------
        xarray.DataTree
            `idata` itself. The new group's variable is over chain, draw and subject.
        """
        # ArviZ reads files lazily, and saving over one would destroy all that is still unread.
        idata.load().close()
        target, posterior = self._integral.target, idata["posterior"].to_dataset()
        arguments = self._integral, self._parameters, posterior, quadrature, progressbar
        with self._computing():
            attribute(target, self._subject_index)
            values = pointwise(*arguments)
            if conditions := named(self.model, given, self._sources):
                with target.restricted(conditions + self._effects):
                    values -= pointwise(*arguments)
        dim = (self.model.named_vars_to_dims.get(self._effects[0].name) or ["subject"])[0]
        labels = list(self.model.coords.get(dim) or range(values.shape[-1]))
        if conditions:
            values, labels = _with_blank(values, labels)
        coords = {"chain": posterior["chain"], "draw": posterior["draw"], dim: labels}
        name = "conditional" if conditions else "joint"
        idata["log_likelihood"] = xr.Dataset({name: (list(coords), values)}, coords)
        return idata


def _with_blank(values: np.ndarray, labels: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """With one more entry that adds nothing. Their number is all that `az.compare` checks."""
    chains, draws, _ = values.shape
    blank = np.linspace(0, -1e-9, chains * draws)  # ArviZ cannot fit a tail to equal values
    values = np.dstack([values, blank.reshape(chains, draws)])
    if np.asarray(labels).dtype.kind in "iuf":
        return values, [*labels, min(0, *labels) - 1]
    return values, [*map(str, labels), "(blank)"]


def fit_ml(
    random_effects: Variables,
    *,
    likelihood: Variables = (),
    priors: Variables = (),
    penalties: Variables = (),
    smoothing: Variables = (),
    subject_index: Mapping[str, ArrayLike] | None = None,
    model: pm.Model | None = None,
    method: str = "direct",
    start: Mapping[str, ArrayLike] | None = None,
    fixed: Mapping[str, ArrayLike] | None = None,
    quadrature: Quadrature = AUTOMATIC,
    accelerate: bool = True,
    max_iterations: int = MAX_ITERATIONS,
    random_seed: int | np.random.Generator | None = None,
) -> MLFit:
    """Maximum likelihood for any model: short for `MarginalLikelihood(...).fit(...)`.

    Parameters
    ----------
    random_effects
        As for `jm.steps`.
    likelihood, priors, penalties, smoothing, subject_index, model
        As for `MarginalLikelihood`.
    method, start, fixed, quadrature, accelerate, max_iterations, random_seed
        As for `MarginalLikelihood.fit`.

    Returns
    -------
    MLFit
        The estimates, their standard errors and the log-likelihood.

    Raises
    ------
    ModelError
        If a `Potential` is not classified, a term couples subjects, or an option is wrong.

    Warns
    -----
    ConvergenceWarning
        If the fit is not clean.

    Examples
    --------
    >>> table = jm.fit_ml("b", model=by_hand).estimates
    """
    marginal = MarginalLikelihood(
        random_effects,
        likelihood=likelihood,
        priors=priors,
        penalties=penalties,
        smoothing=smoothing,
        subject_index=subject_index,
        model=model,
    )
    return marginal.fit(
        method,
        start=start,
        fixed=fixed,
        quadrature=quadrature,
        accelerate=accelerate,
        max_iterations=max_iterations,
        random_seed=random_seed,
    )


def compute_log_likelihood(
    idata: xr.DataTree,
    random_effects: Variables,
    *,
    likelihood: Variables = (),
    priors: Variables = (),
    penalties: Variables = (),
    smoothing: Variables = (),
    subject_index: Mapping[str, ArrayLike] | None = None,
    model: pm.Model | None = None,
    given: Variables = (),
    quadrature: Quadrature = AUTOMATIC,
    progressbar: bool = True,
) -> xr.DataTree:
    """Each subject's log-likelihood for any model, with the random effects integrated out.

    Parameters
    ----------
    idata
        A result of the model. Its posterior need not hold the random effects.
    random_effects
        As for `jm.steps`.
    likelihood, priors, penalties, smoothing, subject_index, model
        As for `MarginalLikelihood`.
    given, quadrature, progressbar
        As for `MarginalLikelihood.compute_log_likelihood`.

    Returns
    -------
    xarray.DataTree
        `idata` itself, with a `log_likelihood` group over chain, draw and subject.

    Raises
    ------
    ModelError
        If a `Potential` is not classified, a term couples subjects, or an option is wrong.
    """
    marginal = MarginalLikelihood(
        random_effects,
        likelihood=likelihood,
        priors=priors,
        penalties=penalties,
        smoothing=smoothing,
        subject_index=subject_index,
        model=model,
    )
    return marginal.compute_log_likelihood(
        idata, given=given, quadrature=quadrature, progressbar=progressbar
    )
