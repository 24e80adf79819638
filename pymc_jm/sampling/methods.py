"""The step methods that users hand to `pm.sample`."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pymc as pm
from numpy.typing import ArrayLike
from pymc.initial_point import make_initial_point_fn
from pymc.step_methods import BlockedStep
from pytensor.tensor import TensorVariable
from rich.markup import escape
from rich.progress import TextColumn
from rich.table import Column

from pymc_jm.density.effects import Variables, free_variables
from pymc_jm.density.graphs import Point, interruptible
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.ops.backends import refuse_other_backends
from pymc_jm.proposals import Hamiltonian, Proposal
from pymc_jm.sampling.chain import Chain
from pymc_jm.sampling.rule import Outcome, Ratio
from pymc_jm.sampling.warm_up import MANY_SUBJECTS

BRIEF_TUNE = (
    80  # draws for the step sizes, where subjects are many; each parameter adds one, for the curvature
)


class MetropolisStep(BlockedStep):
    """Translates between PyMC and a `Chain`. The public steps differ only in how they set it up."""

    name = "metropolis"
    default_tune_steps = 300
    searches = True  # whether warm-up may search for the mode and disperse, or must start in place

    def __init__(
        self,
        target: Target,
        rvs: Sequence[TensorVariable],
        labels: Sequence[str],
        proposal: Proposal | None,
        *,
        moves_subjects: bool = False,
        sweeps: int | None = 1,
    ) -> None:
        if sweeps is not None and sweeps < 1:
            raise ModelError("`sweeps` must be at least 1.")
        self.target, self.labels = target, list(labels)
        self.vars = [target.model.rvs_to_values[rv] for rv in rvs]
        self._proposal, self._moves_subjects, self._sweeps = proposal, moves_subjects, sweeps
        self._stat_names = [[f"{label}_{field}" for field in Outcome._fields] for label in labels]
        names = [name for names in self._stat_names for name in names]
        self.stats_dtypes_shapes: dict[str, tuple] = {name: (np.float64, []) for name in names}
        self.stats_dtypes = [dict.fromkeys(names, np.float64)]
        self.setup_chain(np.random.default_rng(), tune=0, draws=0)

    def setup_chain(self, rng: Any, tune: int, draws: int) -> None:
        super().setup_chain(rng, tune, draws)
        self.tune = tune > 0
        self.chain = Chain(
            self.target,
            self._proposal,
            moves_subjects=self._moves_subjects,
            sweeps=self._sweeps,
            tune=tune,
            searches=self.searches,
        )

    @interruptible
    def step(self, point: Point) -> tuple[Point, list[dict[str, Any]]]:
        with np.errstate(all="ignore"):
            point, outcomes = self.chain.draw(point, self.rng, self.tune)
        stats: dict[str, Any] = {}
        for names, outcome in zip(self._stat_names, outcomes, strict=True):
            stats.update(zip(names, outcome, strict=True))
        return point, [stats]

    def ratio(self, current: Mapping[str, ArrayLike], candidate: Mapping[str, ArrayLike]) -> Ratio:
        """The terms of the acceptance ratio of a given move, with values on their natural scale.

        Parameters
        ----------
        current
            Values by name. It may also set other variables; those it leaves out take the model's
            initial values.
        candidate
            New values of the step's variables. Carried effects go wherever the carry takes them.

        Returns
        -------
        Ratio
            Of numbers; or, for a step of the random effects, of arrays over subjects.

        Raises
        ------
        ModelError
            If `candidate` names a variable that the step does not move.
        """
        target, model = self.target, self.target.model
        moved = list(target.own.slots) or [value.name for value in self.vars]
        names = {model.values_to_rvs[v].name: v.name for v in model.value_vars if v.name in moved}
        if strangers := set(candidate) - set(names):
            raise ModelError(f"This step moves {list(names)}, not {sorted(strangers)}.")
        with np.errstate(all="ignore"):
            start = _point(model, current)
            end = _point(model, {**current, **candidate})
            if not self.chain.is_fitted:
                self.chain.fit_untuned()
            before = target.read(start)
            after = target.read(start | {name: end[name] for name in moved})
            if len(before.x):
                after = target.evaluate(after.x, before.u)
            move = self.chain.sweeper.parameters or self.chain.sweeper.subjects
            assert move
            return move.ratio(before, after)

    def _progressbar_config(self, n_chains: int = 1) -> tuple[list[TextColumn], dict[str, list]]:
        columns = [
            TextColumn(
                f"{{task.fields[{_field(label)}]:0.2f}}",
                table_column=Column(f"Accept {escape(label)}", ratio=1),
            )
            for label in self.labels
        ]
        return columns, {_field(label): [0.0] * n_chains for label in self.labels}

    def _make_progressbar_update_functions(self) -> tuple[Callable, ...]:
        fields = {_field(label): f"{label}_acceptance" for label in self.labels}

        def update(stats: dict[str, Any]) -> dict[str, float]:
            """A move that this draw skipped keeps its figure."""
            return {field: stats[name] for field, name in fields.items() if not np.isnan(stats[name])}

        return (update,)


def _field(label: str) -> str:
    """A format-string key for a variable's name, which may hold any character."""
    return f"accept_{label.encode().hex()}"


def _point(model: pm.Model, values: Mapping[str, ArrayLike]) -> Point:
    free_variables(model, list(values))
    shapes = model.eval_rv_shapes()
    overrides = {
        name: np.broadcast_to(value, shapes[name]).astype(model[name].dtype)
        for name, value in values.items()
    }
    return make_initial_point_fn(model=model, overrides=overrides, jitter_rvs=set())(0)


class _ParameterStep(MetropolisStep):
    default_scale: str
    is_positive: bool

    def __init__(
        self,
        vars: Variables,
        *,
        proposal: Proposal | None = None,
        scale: str | None = None,
        carry: Variables | None = None,
        sweeps: int | None = 1,
        model: pm.Model | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
        rng: Any = None,
    ) -> None:
        model = pm.modelcontext(model)
        rvs = free_variables(model, vars)
        scale = scale or (self.default_scale if proposal else "unconstrained")
        proposal = proposal or Hamiltonian()
        if not isinstance(proposal, Proposal):
            raise ModelError("`proposal` must be an instance of a jm.proposals.Proposal subclass.")
        refuse_other_backends(compile_kwargs)
        target = Target(
            model,
            rvs,
            carry,
            scale=scale,
            positive=self.is_positive,
            needs_gradient=proposal.needs_gradient,
            compile_kwargs=compile_kwargs,
        )
        super().__init__(target, rvs, [rvs[0].name], proposal, sweeps=sweeps)


class AssociationMetropolis(_ParameterStep):
    """Updates scalar or vector parameters as one block, preserving their full conditional.

    Parameters
    ----------
    vars
        Free variables of the model, or their names.
    proposal
        One of `jm.proposals`; by default `Hamiltonian`.
    scale
        "natural", "log" or "unconstrained". By default a proposal that you give acts on the
        natural scale, and the default proposal on the unconstrained one.
    carry
        Random effects to move along with each proposal. The step then preserves the joint
        conditional of both, and its warm-up begins with a search for the mode.
    sweeps
        Moves per draw; None lets warm-up choose.
    model
        By default, the model in context.
    compile_kwargs
        For PyTensor, as in `pm.sample`.
    blocked, rng
        PyMC passes these to every step. The variables always move as one block, and `pm.sample`
        seeds each chain.

    Raises
    ------
    ModelError
        If a variable is not a free one of the model, or the model cannot be sampled in this way.
    """

    name = "association_metropolis"
    default_scale = "natural"
    is_positive = False


class LogVarianceMetropolis(_ParameterStep):
    """Updates variances, SDs, precisions or an `LKJCholeskyCov`, preserving their full conditional.

    Parameters
    ----------
    vars
        Free variables of the model, or their names.
    proposal
        One of `jm.proposals`; by default `Hamiltonian`.
    scale
        "natural", "log" or "unconstrained". By default a proposal that you give acts on the log
        scale, which for an `LKJCholeskyCov` logs the Cholesky factor's diagonal.
    carry, sweeps
        As for `AssociationMetropolis`.
    model
        By default, the model in context.
    compile_kwargs
        For PyTensor, as in `pm.sample`.
    blocked, rng
        PyMC passes these to every step. The variables always move as one block, and `pm.sample`
        seeds each chain.

    Raises
    ------
    ModelError
        If a variable is not a free one of the model, or the model cannot be sampled in this way.
    """

    name = "log_variance_metropolis"
    default_scale = "log"
    is_positive = True


class RandomEffectsMetropolis(MetropolisStep):
    """Updates all subjects' effects at once, each accepted on its own against its conditional.

    Parameters
    ----------
    vars
        One (subjects, effects) variable, or several with subjects on the first axis.
    sweeps
        Moves per draw.
    model
        By default, the model in context.
    compile_kwargs
        For PyTensor, as in `pm.sample`.
    blocked, rng
        PyMC passes these to every step. The variables always move as one block, and `pm.sample`
        seeds each chain.

    Raises
    ------
    ModelError
        If a variable is not a free one of the model, or a term of the model couples subjects.
    """

    name = "random_effects_metropolis"

    def __init__(
        self,
        vars: Variables,
        *,
        sweeps: int = 1,
        model: pm.Model | None = None,
        compile_kwargs: dict[str, Any] | None = None,
        blocked: bool = True,
        rng: Any = None,
    ) -> None:
        model = pm.modelcontext(model)
        rvs = free_variables(model, vars)
        refuse_other_backends(compile_kwargs)
        target = Target(model, [], rvs, scale="unconstrained", compile_kwargs=compile_kwargs)
        super().__init__(target, rvs, [rvs[0].name], None, moves_subjects=True, sweeps=sweeps)


class JointMetropolis(MetropolisStep):
    """All moves on one compiled density: of the subjects, of the parameters, and of both."""

    name = "joint_metropolis"

    def __init__(
        self,
        vars: Variables,
        *,
        random_effects: Variables,
        sweeps: int | None,
        target_accept: float,
        model: pm.Model,
        compile_kwargs: dict[str, Any] | None,
    ) -> None:
        effects = free_variables(model, random_effects)
        rvs = free_variables(model, vars)
        refuse_other_backends(compile_kwargs)
        target = Target(model, rvs, effects, scale="unconstrained", compile_kwargs=compile_kwargs)
        labels = [effects[0].name, "population", "joint"]
        proposal = Hamiltonian(target_accept)
        super().__init__(target, rvs + effects, labels, proposal, moves_subjects=True, sweeps=sweeps)
        if target.shape[1] >= MANY_SUBJECTS:
            self.default_tune_steps = min(self.default_tune_steps, BRIEF_TUNE + target.own.size)


def steps(
    random_effects: Variables,
    *,
    exclude: Variables = (),
    sweeps: int | None = None,
    target_accept: float = 0.9,
    model: pm.Model | None = None,
    compile_kwargs: dict[str, Any] | None = None,
) -> list[BlockedStep]:
    """The tuned default: steps for every continuous variable, for `pm.sample(step=...)`.

    Parameters
    ----------
    random_effects
        The free variable, or a list of them, with one row per subject.
    exclude
        Variables to leave to other steps.
    sweeps
        Sweeps per draw. By default warm-up chooses as many as the slowest parameter needs.
    target_accept
        The acceptance rate of the population parameters that warm-up aims at.
    model
        By default, the model in context.
    compile_kwargs
        For PyTensor, as in `pm.sample`.

    Returns
    -------
    list of steps
        For `pm.sample`, which gives its own steps to any variables that are left.

    Raises
    ------
    ModelError
        If a variable is not a free one of the model, or a term of the model couples subjects.

    Examples
    --------
    >>> import pymc as pm
    >>> with pm.Model() as by_hand:
    ...     b = pm.Normal("b", pm.Normal("mean"), pm.HalfNormal("sd"), shape=len(subjects))
    ...     y = pm.Normal("y", b[visits["id"] - 1], pm.HalfNormal("sigma"), observed=visits["albumin"])
    ...     result = pm.sample(step=jm.steps(b))
    """
    model = pm.modelcontext(model)
    effects = free_variables(model, random_effects)
    taken = effects + free_variables(model, exclude)
    population = [rv for rv in model.free_RVs if rv.dtype.startswith("float") and rv not in taken]
    options: dict[str, Any] = {"model": model, "compile_kwargs": compile_kwargs}
    if not effects:
        proposal = Hamiltonian(target_accept)
        return [
            AssociationMetropolis(
                population, proposal=proposal, scale="unconstrained", sweeps=sweeps, **options
            )
        ]
    if not population:
        return [RandomEffectsMetropolis(effects, sweeps=sweeps or 1, **options)]
    options |= {"sweeps": sweeps, "target_accept": target_accept}
    return [JointMetropolis(population, random_effects=effects, **options)]
