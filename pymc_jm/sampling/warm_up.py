"""The one schedule by which warm-up refits the carry, the proposal and the kernel's schedule."""

from bisect import bisect_right
from statistics import geometric_mean

import numpy as np

from pymc_jm.density.carry import carry_at_modes, fisher_divergence, fit_carry
from pymc_jm.density.graphs import Point
from pymc_jm.density.state import State
from pymc_jm.density.target import Approximation, Target
from pymc_jm.proposals import Hamiltonian, Proposal
from pymc_jm.sampling.subject_move import NORMAL_SHARES, ROBUST_SHARES, SubjectMove
from pymc_jm.sampling.sweep import Schedule, Sweeper

type Array = np.ndarray

# As shares of the warm-up. Windows double, as in Stan, and the last eighth tunes step sizes alone.
WINDOW_ENDS = 7 / 8 / 2.0 ** np.arange(5, -1, -1)
CARRY_WINDOWS = 2, 4  # a refit costs about a window, and needs one after it to settle
MAX_MISFIT = 0.05  # the benchmarks' nearly normal subjects stay near 0.01, and the others over 0.1
POINTS_PER_EFFECT = 32  # half as many cost a quarter of the speed on curved and on bimodal subjects
MAX_POINT_VALUES = 10_000_000  # the fit holds about a dozen arrays of this size, in 1 GB
MAX_ROUNDS = 6  # by then all but about 1% of subjects have moved, if half do in each
MANY_SUBJECTS = 2000  # from here on the parameters are nearly normal, and a path takes a step or two
PERIOD = 3  # of the subjects' move, which then costs most of a sweep; their own draws must still mix
MAX_CORRELATION = 0.43  # between draws, which leaves about one effective draw in three
MAX_GROWTH = 3  # of the sweeps, in one window: an early one may be slow only because it still drifts
LONG_LAG = 16  # sweeps; up to here, joint paths made the benchmarks no faster
MAX_EVALUATIONS = 1024  # in a draw, as in NUTS
MAX_EVALUATIONS_BESIDE_OTHERS = 32  # more cannot hurry a variable that another step moves once a draw


class WarmUp:
    """Watches a chain's first `length` draws, and changes its kernel as each window ends."""

    def __init__(self, target: Target, sweeper: Sweeper, length: int, chooses_sweeps: bool) -> None:
        self._target, self._sweeper, self._chooses_sweeps = target, sweeper, chooses_sweeps
        self._ends = (WINDOW_ENDS * length).astype(int).tolist()
        self._count = 0
        self._lags: list[int] = []
        self._is_normal = True  # whether subjects' posteriors are nearly so

    def adapt(self, state: State, point: Point, rng: np.random.Generator) -> State:
        """After each draw: the same point, as a state of the kernel that now holds."""
        sweeper = self._sweeper
        if self._count + 1 in self._ends:
            window = bisect_right(self._ends, self._count + 1) - 1
            visited = np.array(sweeper.visited)
            if self._target.effects and window in CARRY_WINDOWS:
                state = self.adopt(self._carry(visited.mean(axis=0), state, rng), state, point)
            if sweeper.parameters:
                proposal = sweeper.parameters.proposal
                if self._chooses_sweeps and window >= CARRY_WINDOWS[0]:
                    sweeper.schedule = self._schedule(proposal, visited, window == len(self._ends) - 1)
                proposal.learn(state)
            sweeper.visited = []
        self._count += 1
        return state

    def adopt(self, fitted: Approximation, state: State, point: Point) -> State:
        """Change the carry, unless the present point would then be out of its reach."""
        refitted = self._target.given(fitted).read(point)
        if not np.isfinite(refitted.log_density):
            return state
        self._target.approximation = fitted
        if self._sweeper.subjects:
            self._sweeper.subjects.kick.restart()
        return refitted

    def _carry(self, x: Array, state: State, rng: np.random.Generator) -> Approximation:
        """Fitted at the modes if subjects are nearly normal, and otherwise to their draws at x."""
        target = self._target
        move = self._sweeper.subjects or SubjectMove(target)
        if self._is_normal:
            at_modes = carry_at_modes(target, x, state)
            misfit = _misfit(target.given(at_modes), x, rng)
            self._is_normal = misfit < MAX_MISFIT
            move.shares = NORMAL_SHARES if self._is_normal else ROBUST_SHARES
            if self._is_normal:
                return at_modes
        count = POINTS_PER_EFFECT * (len(state.u) + 1)
        if count * state.u.size > MAX_POINT_VALUES:
            return carry_at_modes(target, x, state)
        state, _ = move(target.evaluate(x, state.u), MAX_ROUNDS, rng, tune=True)
        points = np.empty((count, *target.shape))
        for point in points:
            state, _ = move(state, MAX_ROUNDS // 2, rng, tune=True)
            point[:] = target.standardised(state)
        move.learn_population(points)
        return fit_carry(target, x, points)

    def _schedule(self, proposal: Proposal, visited: Array, is_last: bool) -> Schedule:
        """Give each draw the sweeps that the slowest parameter needs."""
        self._lags.append(_decorrelating_lag(visited))
        needed = round(geometric_mean(self._lags[-2:]))  # one excursion can double a window's lag
        steps = proposal.steps if isinstance(proposal, Hamiltonian) else 1
        rounds = 1 if self._is_normal else min(self._target.shape[0], MAX_ROUNDS)
        sweeps = min(needed, MAX_GROWTH * self._sweeper.schedule.sweeps)
        joint_steps = 0
        if self._sweeper.joint and is_last and needed >= LONG_LAG:
            # A random walk of so many sweeps goes only as far as their square root in one direction.
            sweeps = round(needed**0.5)
            joint_steps = steps * sweeps
        limit = MAX_EVALUATIONS_BESIDE_OTHERS if self._target.others.size else MAX_EVALUATIONS
        sweeps = min(sweeps, limit // (rounds + 1 + steps + joint_steps))
        can_rest = self._sweeper.joint and self._is_normal and self._target.shape[1] >= MANY_SUBJECTS
        period = PERIOD if can_rest and needed == 1 else 1
        return Schedule(max(1, sweeps), rounds, joint_steps, period)


def _misfit(target: Target, x: Array, rng: np.random.Generator) -> float:
    """How far the effects u are from standard normal, on average."""
    drawn, _ = SubjectMove(target)(target.evaluate(x, np.zeros(target.shape)), MAX_ROUNDS, rng, False)
    return float(fisher_divergence(drawn).mean())


def _decorrelating_lag(draws: Array) -> int:
    """The first lag at which no column's autocorrelation is large. A short window's ESS is too noisy."""
    least_jump = 2 * (1 - MAX_CORRELATION) * draws.var(axis=0)
    for lag in np.unique(np.geomspace(1, max(1, len(draws) // 2)).astype(int)):
        if len(draws) == 1 or (((draws[lag:] - draws[:-lag]) ** 2).mean(axis=0) > least_jump).all():
            break
    return int(lag)
