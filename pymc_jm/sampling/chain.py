"""One chain of one step: its moves, their warm-up, and the state between draws."""

import numpy as np

from pymc_jm.density.carry import fit_carry, temper_carry
from pymc_jm.density.graphs import Point
from pymc_jm.density.subjects import Probe
from pymc_jm.density.target import State, Target
from pymc_jm.errors import ModelError
from pymc_jm.proposals import Hamiltonian, Proposal
from pymc_jm.proposals.tuning import worst_autocorrelation
from pymc_jm.sampling import startup
from pymc_jm.sampling.long_path import LongPath
from pymc_jm.sampling.moves import MissedDependence, Outcome, ParameterMove, SubjectMove

RESTARTS = 4  # early draws in which a step refits because other steps are still moving far
SHORT_TUNE = 150  # draws; a shorter warm-up refits the carry once, not twice
MAX_SWEEPS = 8
LEAPS_PER_DRAW = 64  # a chain that needs more is better served by long paths
MAX_PERIOD = 3  # sweeps from one move of the subjects to the next
MAX_SURPRISES = 50  # in one move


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
        long_paths: bool,
    ) -> None:
        self.target, self.tune = target, tune
        self._searches = (searches or not tune) and target.effects is not None and target.own.size > 0
        self.moves: list[SubjectMove | ParameterMove] = []
        if target.effects:
            target.follow_data()
            target.reset()
        if moves_subjects:
            self.moves.append(SubjectMove(target))
        if proposal:
            self.moves.append(ParameterMove(target, proposal))
        self._long_path: LongPath | None = None
        match self.moves:
            case [SubjectMove() as subjects, ParameterMove() as parameters] if long_paths:
                self._long_path = LongPath(subjects, parameters)
        self.sweeps, self._chooses_sweeps = sweeps or 1, sweeps is None and not long_paths
        self.period = 1
        self.is_fitted = False
        self._swept = 0
        self._outcomes: dict[int, Outcome] = {}
        self._jolts: list[np.ndarray] = []  # how the subjects' moves changed the parameters' gradient
        self._count = 0
        self._window: list[np.ndarray] = []
        self._last: tuple[bytes, State] | None = None

    def draw(self, point: Point, rng: np.random.Generator, tune: bool) -> tuple[Point, list[tuple]]:
        """The next point, and the fields of each move's latest `Outcome`."""
        if self._count == 0:
            self.target.check_start(point)
        if not tune and not self.is_fitted:
            self.fit_untuned()
        if self._last and self._last[0] == self.target.fingerprint(point):
            state = self._last[1]
        else:
            state = self.target.read(point)
            if tune and self._count < RESTARTS:
                state = self._start(state, point, rng)
        nonfinite = [0.0] * len(self.moves)
        for _ in range(self.sweeps):
            for k in range(self._swept % self.period > 0, len(self.moves)):
                before = state
                state, self._outcomes[k] = self._move(self.moves[k], state, point, rng, tune)
                nonfinite[k] += self._outcomes[k].nonfinite
                if tune and k + 1 < len(self.moves):
                    self._jolts.append(state.gradient - before.gradient)
            self._swept += 1
        if self._long_path:
            state = self._long_path(state, rng, tune)
        outcomes = [(*self._outcomes[k][:-1], count) for k, count in enumerate(nonfinite)]
        point = self.target.write(state, point)
        self._count += 1
        if tune:
            state = self._adapt(state, point)
        self._last = self.target.fingerprint(point), state
        return point, outcomes

    def fit_untuned(self) -> None:
        """Fit from the model's own initial point, so that the kernel ignores the chain's start."""
        origin = self.target.origin
        state = self._fit(self.target.read(origin), origin, np.random.default_rng(0))
        if self._searches:
            fit_carry(self.target, state.x, state)

    def _start(self, state: State, point: Point, rng: np.random.Generator) -> State:
        state = self._fit(state, point, rng)
        if self._searches:
            state = startup.disperse(self.target, state, rng)
        return state

    def _fit(self, state: State, point: Point, rng: np.random.Generator) -> State:
        if self._searches:
            if not self.is_fitted:
                state = startup.jitter(self.target, state, rng)
            state = startup.climb(self.target, state, rng)
        elif self.target.effects:
            state = self._refit(state.x[None], state, point)
        for move in self.moves:
            move.start(state)
        self.is_fitted = True
        return state

    def _refit(self, draws: np.ndarray, state: State, point: Point) -> State:
        """Anchor the carry amid draws of x, unless the present point would then be out of its reach."""
        previous = self.target.approximation
        fit_carry(self.target, draws.mean(axis=0), state)
        temper_carry(self.target, draws)
        refitted = self.target.read(point)
        if np.isfinite(refitted.log_density):
            return refitted
        self.target.approximation = previous
        return state

    def _adapt(self, state: State, point: Point) -> State:
        self._window.append(state.x)
        if self._count == self.tune and self._chooses_sweeps:
            self._choose_sweeps()
        refits = (self.tune // 8, self.tune * 2 // 5) if self.tune >= SHORT_TUNE else (self.tune // 3,)
        if self.target.effects and self._count in refits:
            recent = np.array(self._window[len(self._window) // 4 :])
            state, self._window = self._refit(recent, state, point), []
            self._choose_period()
        return state

    def _choose_sweeps(self) -> None:
        """Aim to leave the slowest parameter about one effective draw in three."""
        correlation = worst_autocorrelation(self._window)
        shortfall = (1 + correlation) / max(1 - correlation, 1e-3) / 2.5
        affordable = LEAPS_PER_DRAW // guide.leaps if (guide := self._hamiltonian) else MAX_SWEEPS
        self.sweeps = max(1, min(round(shortfall), affordable, MAX_SWEEPS))

    @property
    def _hamiltonian(self) -> Hamiltonian | None:
        match self.moves[-1]:
            case ParameterMove(proposal=Hamiltonian() as proposal):
                return proposal
        return None

    def _choose_period(self) -> None:
        """Move the subjects less often if that hardly shifts the parameters' conditional."""
        jolts, self._jolts = np.array(self._jolts), []
        if (guide := self._hamiltonian) and len(jolts) > 25:
            covariance = guide.root @ guide.root.T
            share = (((jolts @ covariance) ** 2).mean(axis=0) / np.diagonal(covariance)).max() / 2
            # Autocorrelation time grows by about share * period; the subjects cost two evaluations.
            best = np.sqrt(2 / guide.leaps / (share + 1e-9))
            self.period = int(np.clip(np.nan_to_num(best), 1, MAX_PERIOD))

    def _move(
        self,
        move: SubjectMove | ParameterMove,
        state: State,
        point: Point,
        rng: np.random.Generator,
        tune: bool,
    ) -> tuple[State, Outcome]:
        """Make the move. If it exposes a dependence, probe along it, which places or refuses that."""
        target = self.target
        for _ in range(MAX_SURPRISES):
            try:
                return move(state, rng, tune)
            except MissedDependence as missed:
                assert target.effects
                here, there = target.write(state, point), target.write(missed.args[0], point)
                target.probe(Probe(here, {v.name: there[v.name] for v in target.effects.values}))
                state = target.evaluate(state.x, state.u)
        names = list(dict.fromkeys(factor.source.name for factor in target.subject_factors))
        raise ModelError(f"One of the factors {names} couples subjects. Leave these effects to NUTS.")
