"""One chain of one step: from PyMC's point to a state and back, and the chain's start."""

from collections.abc import Callable

import numpy as np

from pymc_jm.density.carry import carry_at_modes
from pymc_jm.density.graphs import Point
from pymc_jm.density.state import State
from pymc_jm.density.structure.subjects import Probe
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.proposals import Proposal
from pymc_jm.sampling import startup
from pymc_jm.sampling.parameter_move import ParameterMove
from pymc_jm.sampling.rule import Outcome
from pymc_jm.sampling.subject_move import MissedDependence, SubjectMove
from pymc_jm.sampling.sweep import Schedule, Sweeper
from pymc_jm.sampling.warm_up import WarmUp

RESTARTS = 4  # early draws in which a step starts afresh, because other steps are still moving far
MAX_PROBES = 50  # in one draw; a term that is still nobody's then belongs to several subjects


class Chain:
    """Everything that a step learns. A new chain starts from nothing, so no tuning can leak."""

    def __init__(
        self,
        target: Target,
        proposal: Proposal | None,
        *,
        moves_subjects: bool,
        sweeps: int | None,
        tune: int,
        searches: bool,
    ) -> None:
        self.target = target
        self._searches = (searches or not tune) and target.effects is not None and target.own.size > 0
        if target.effects:
            target.follow_data()
            target.reset()
        subjects = SubjectMove(target) if moves_subjects else None
        self.sweeper = Sweeper(subjects, ParameterMove(target, proposal) if proposal else None)
        self.sweeper.schedule = Schedule(sweeps or 1)
        self.warm_up = WarmUp(target, self.sweeper, tune, chooses_sweeps=sweeps is None)
        self.is_fitted = False
        self._count = 0
        self._last: tuple[bytes, State] | None = None

    def draw(self, point: Point, rng: np.random.Generator, tune: bool) -> tuple[Point, list[Outcome]]:
        """The next point, and each move's outcome."""
        target = self.target
        if self._count == 0:
            target.check_start(point)
        if not tune and not self.is_fitted:
            self.fit_untuned()
        if self._last and self._last[0] == target.fingerprint(point):
            state = self._last[1]
        else:
            state = target.read(point)
            if tune and self._count < RESTARTS:
                state = self._fit(state, point, rng)
                state = startup.disperse(target, state, rng) if self._searches else state
        state, outcomes = probing(target, lambda start: self.sweeper(start, rng, tune), state, point)
        point = target.write(state, point)
        self._count += 1
        if tune:
            state = probing(target, lambda start: self.warm_up.adapt(start, point, rng), state, point)
        self._last = target.fingerprint(point), state
        return point, outcomes

    def fit_untuned(self) -> None:
        """Fit from the model's own initial point, so that the kernel ignores the chain's start."""
        origin = self.target.origin
        self._fit(self.target.read(origin), origin, np.random.default_rng(0))

    def _fit(self, state: State, point: Point, rng: np.random.Generator) -> State:
        target = self.target
        if self._searches:
            state = state if self.is_fitted else startup.jitter(target, state, rng)
            state = startup.climb(target, state, rng)
        elif target.effects:
            state = self.warm_up.adopt(carry_at_modes(target, state.x, state), state, point)
        if self.sweeper.parameters:
            self.sweeper.parameters.proposal.start(target, state)
        self.is_fitted = True
        return state


def probing[T](target: Target, action: Callable[[State], T], state: State, point: Point) -> T:
    """Act. If that exposes a dependence, probe along it, which places or refuses the term."""
    for _ in range(MAX_PROBES):
        try:
            return action(state)
        except MissedDependence as missed:
            assert target.effects
            here, there = (target.write(end, point) for end in missed.args)
            target.probe(Probe(here, {v.name: there[v.name] for v in target.effects.values}))
            state = target.evaluate(state.x, state.u)
    names = list(dict.fromkeys(factor.source.name for factor in target.subject_factors))
    raise ModelError(f"One of the factors {names} couples subjects. Leave these effects to NUTS.")
