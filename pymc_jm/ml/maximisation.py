"""From a problem to a checked fit, by any of the three methods."""

import numpy as np
import xarray as xr

from pymc_jm.density.differences import inverse_curvature_root
from pymc_jm.ml import direct
from pymc_jm.ml.em import EM, effects_at
from pymc_jm.ml.information import Information, curvature, observed_information
from pymc_jm.ml.integration.quadrature import Quadrature, Rule
from pymc_jm.ml.parameters import Objective, Parameters
from pymc_jm.ml.problem import Problem
from pymc_jm.ml.result import Laplace, MLFit, tabulate

TOLERANCE = 0.005
MAX_DISTANCE = 0.2  # from the optimum, in standard errors
MAX_INFORMATION_NODES = 256


def fit(
    problem: Problem,
    parameters: Parameters,
    quadrature: Quadrature,
    *,
    em: EM | None,
    rng: np.random.Generator | None,
    iterations: int,
) -> MLFit:
    """Direct maximisation, or EM if `em` is given, or Monte Carlo EM if `rng` is too."""
    integral, free, smoothing = problem.integral, problem.free, problem.smoothing
    rules = quadrature.rules(*integral.target.shape)
    tolerance = quadrature.tolerance or TOLERANCE

    def accurate_level(y: np.ndarray, level: int) -> tuple[int, float]:
        """The place of the rule that is accurate at y, never coarser than before, and its error."""
        problem.adapt(y, rules[0])
        lowest = min(level, len(rules) - 2)
        accurate, error = integral.refine(free.x(y), rules[lowest:], tolerance)
        return 0 if quadrature.nodes else max(level, lowest + accurate), error

    y, noise = free.start, 0.0
    if em is None:
        y, root = direct.approach(problem, rules, iterations)
    if smoothing and not smoothing.is_settled:
        if em:
            y = em.run(y, rules[0], iterations)
            em.restart()
        y, root = direct.settle_smoothing(problem, y, rules)
        problem.history.clear()  # it was of another penalty
    if em and rng:
        y, noise = em.run_monte_carlo(y, rules[0], iterations, rng)
    elif em:
        y = em.run(y, rules[0], iterations)

    level, error = accurate_level(y, 0)
    maximised = -1 if em is None else 0  # the level at whose maximum y is
    while maximised < level:
        if em is None:
            y = direct.maximise(problem, y, root, rules[level])
        elif rng is None:
            y = em.run(y, rules[level], iterations)
        maximised = level
        level, error = accurate_level(y, level)
    rule = rules[level]

    # Standard errors need less accuracy than estimates, and many more evaluations.
    cheap = [r for r in rules[: level + 1] if len(r.nodes) <= MAX_INFORMATION_NODES] or rules[:1]
    objective = problem.objective(cheap[-1])
    if em is not None:
        root = inverse_curvature_root(objective, objective.evaluate(y))
    stiffness = smoothing.matrix if smoothing else np.zeros_like(root)
    information = observed_information(objective, y, root, stiffness)
    gradient = problem.objective(rule).evaluate(y).gradient
    distance = np.sqrt(np.abs(gradient @ information.covariance @ gradient))
    estimates, at_boundary, unidentified = tabulate(parameters, free, y, information)

    problems = []
    if not distance < MAX_DISTANCE + 2 * noise or noise > 0.1:
        problems.append(
            f"The search stopped about {max(distance, noise):.2g} standard errors from the maximum. "
            "Go on with `start=fit.values`, a larger `max_iterations`, or method='direct'."
        )
    if smoothing and not smoothing.is_settled:
        problems.append(f"The estimate of {list(smoothing.precisions.values)} did not settle. Fix it.")
    if at_boundary:
        problems.append(
            f"The maximum is at the boundary for {at_boundary}: a variance of 0, a correlation of 1 or "
            "-1, or an infinite coefficient. Simplify the model, or sample it with priors."
        )
    if unidentified:
        problems.append(
            f"The information matrix is singular: the data cannot separate {unidentified}. Remove or "
            "fix one of them."
        )
    if not error < tolerance:
        problems.append(
            f"The integral ({rule}) is not accurate: refining it changes the log-likelihood by "
            f"{error:.2g} sqrt(subjects), above {tolerance}. Use more `nodes`, or a larger `tolerance`."
        )
    x = free.x(y)
    integrated = integral(x, rule)
    values, mixture = parameters.at(x), integral.mixture
    laplace = None
    if smoothing:
        values |= smoothing.precisions.values
        added, removed = smoothing.integrated_out(y, information.matrix)
        laplace = Laplace(integrated.total + added, len(y) - removed)
    return MLFit(
        estimates=estimates,
        values={rv.name: values[rv.name] for rv in parameters.rvs},
        derived={v.name: values[v.name] for v in parameters.reported if v not in parameters.rvs},
        log_likelihood=integrated.total,
        df=_degrees_of_freedom(problem, y, information),
        subjects=len(integrated.by_subject),
        random_effects=_empirical_bayes(problem, x, rule, integrated.weights),
        problems=problems,
        history=np.array(problem.history),
        quadrature=str(rule) + (f", for {len(mixture.shares)} mode(s)" if mixture else ""),
        integration_error=error,
        laplace=laplace,
    )


def _degrees_of_freedom(problem: Problem, y: np.ndarray, information: Information) -> float:
    """trace((I + P)^-1 I), for information I and a penalty with curvature P (Gray, 1992)."""
    penalty = curvature(Objective(problem.free, problem.penalty), y, information.steps)[0]
    return float(len(y) - (information.covariance * penalty).sum())


def _empirical_bayes(problem: Problem, x: np.ndarray, rule: Rule, weights: np.ndarray) -> xr.Dataset:
    integral, target = problem.integral, problem.integral.target
    assert target.effects
    centre = effects_at(integral, x, np.zeros(target.shape))[1]
    shift, square = np.zeros((2, *centre.shape))
    for u, weight in zip(integral.points(rule), weights[..., None], strict=True):
        gap = effects_at(integral, x, u)[1] - centre
        shift, square = shift + weight * gap, square + weight * gap**2
    model, dataset = target.model, xr.Dataset()
    first = 0
    for rv, value in zip(target.effects.rvs, target.effects.values, strict=True):
        shape = target.origin[value.name].shape
        dims = model.named_vars_to_dims.get(rv.name) or ("subject", f"{rv.name}_effect")[: len(shape)]
        columns = slice(first, first + int(np.prod(shape[1:])))
        first = columns.stop
        for name, moment in (rv.name, centre + shift), (f"{rv.name}_sd", np.sqrt(square - shift**2)):
            dataset[name] = dims, moment[:, columns].reshape(shape)
    return dataset.assign_coords({d: list(c) for d in dataset.dims if (c := model.coords.get(d))})
