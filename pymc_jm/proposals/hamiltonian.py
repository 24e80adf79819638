"""The gradient-informed default."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from pymc_jm.density.differences import root_across_kinks
from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.errors import ModelError
from pymc_jm.proposals.base import Proposal
from pymc_jm.proposals.leapfrog import Boundaries, leapfrog_step, pulled_back, unlogged
from pymc_jm.proposals.tuning import JITTER, StepSize, jittered

type Array = np.ndarray

TURN = 0.64 * math.pi  # a little past independence for a normal target, which offsets rejections
MAX_STEPS = 24  # in a path; a longer one is rejected more often than it pays
MAX_ERROR = 4.0  # in the energy, past which a path has diverged: its chance is under 2%
SPLIT = 4  # of each step of a diverged path, which then stands 16 times the curvature
FAR = 8.0  # in log units: how far down stands for zero, and how far a density falls to be negligible
OLD_SECANTS = 5  # in each direction: the weight of the present curvature against a window's


class Path(NamedTuple):
    start: State
    end: State
    momentum: Array  # at the end
    log_correction: float

    @property
    def is_stable(self) -> bool:
        """Whether the energy is roughly conserved. A path and its reverse agree on this."""
        return abs(self.end.log_density - self.start.log_density + self.log_correction) < MAX_ERROR


class Hamiltonian(Proposal):
    """A few leapfrog steps, preconditioned by the target's dense curvature (Neal, 2011).

    A step of angle a kicks by tan(a / 2) and drifts by sin(a), in place of a / 2 and a. That is
    exact for a normal target, so only the departure from normality costs acceptance. The proposal
    term is the fall in kinetic energy, plus the log Jacobian of any SD that moves unlogged.

    Warm-up tunes the step size to `target_accept`, and the curvature to its average along the
    accepted paths.

    Parameters
    ----------
    target_accept
        The acceptance rate that warm-up aims at.

    Raises
    ------
    ModelError
        If that is not between 0 and 1.
    """

    needs_gradient = True

    def __init__(self, target_accept: float = 0.9) -> None:
        if not 0 < target_accept < 1:
            raise ModelError("`target_accept` must lie between 0 and 1.")
        self.target_accept = target_accept

    def start(self, target: Target, state: State) -> None:
        self.root = np.ascontiguousarray(root_across_kinks(target, state))
        self.boundaries = Boundaries(state.x, np.zeros_like(state.x))
        # A still longer step would only mirror a slightly narrower target, and never mix its tails.
        self._angle = StepSize(math.pi / 4, self.target_accept, largest=TURN * (1 + JITTER / 2))
        self.step_size = self._angle.size
        self._target = target
        self._ends: list[Array] = []

    @property
    def steps(self) -> int:
        return min(math.ceil(TURN / self.step_size), MAX_STEPS)

    def propose(self, target: Target, current: State, rng: np.random.Generator) -> tuple[State, float]:
        turn = jittered(TURN, rng)
        steps = min(math.ceil(turn / self.step_size), MAX_STEPS)
        angle = min(turn / steps, self.step_size)
        momentum = rng.standard_normal(len(current.x))
        self._path = path = self.follow(current, momentum, angle, steps)
        if path.is_stable:
            return path.end, path.log_correction
        # Where the curvature is far above its average a chain would stick, so try shorter steps.
        finer = self.follow(current, momentum, angle / SPLIT, steps * SPLIT)
        # For reversibility, the way back must need them too.
        if finer.is_stable and not self.follow(finer.end, -finer.momentum, angle, steps).is_stable:
            return finer.end, finer.log_correction
        return finer.end, -math.inf

    def follow(
        self,
        start: State,
        momentum: Array,
        angle: float,
        steps: int,
        move_effects: Callable[[State, float, float], Array] | None = None,
    ) -> Path:
        """`move_effects` gives the next u from a state, a kick and a drift. Without it, u is held."""
        kick, drift = math.tan(angle / 2), math.sin(angle)
        centre, power = self.boundaries
        state = start
        y = unlogged(start.x, centre, power)
        momentum = momentum.copy()
        energy = momentum.dot(momentum) / 2
        x, first_jacobian = leapfrog_step(
            y, momentum, start.gradient, self.root, centre, power, kick, drift
        )
        u = move_effects(start, kick, drift) if move_effects else start.u
        for remaining in range(steps - 1, -1, -1):
            state = self._target.evaluate(x, u)
            # Two half kicks meet between steps. The path ends on one, with no drift.
            sizes = (2 * kick, drift) if remaining else (kick, 0.0)
            x, log_jacobian = leapfrog_step(
                y, momentum, state.gradient, self.root, centre, power, *sizes
            )
            u = move_effects(state, *sizes) if move_effects else u
            if not math.isfinite(state.log_density):
                break
        fall = float(energy - momentum.dot(momentum) / 2)
        return Path(start, state, momentum, fall + log_jacobian - first_jacobian)

    def tune(self, current: State, acceptance: float) -> None:
        path = self._path
        self._angle.update(acceptance if path.is_stable else 0.0)
        self.step_size = float(self._angle.size)
        if path.is_stable:
            self._ends.append(np.array([[end.x, end.gradient] for end in (path.start, path.end)]))

    def learn(self, current: State) -> None:
        if self._ends:
            ends = np.array(self._ends)
            self._ends = []
            self._learn_boundaries(np.median(ends[:, 0, 0], axis=0), current.u)
            self._learn_curvature(ends)
            self._angle.restart()

    def _learn_boundaries(self, centre: Array, u: Array) -> None:
        """Find the log scales whose density does not vanish at zero, from the middle of the draws."""
        power = np.zeros_like(centre)
        negligible = self._target.evaluate(centre, u).log_density - FAR
        for k in np.flatnonzero(self._target.is_logarithmic):
            axis = np.eye(1, len(centre), k)[0]
            low = self._target.evaluate(centre - FAR * axis, u)
            # Far down, the slope is 1 for an SD with some density at zero, and 1/2 for its square.
            slope = np.round(2 * low.gradient[k]) / 2
            if slope in (0.5, 1) and low.log_density + FAR * slope > negligible:
                high = self._target.evaluate(centre + FAR / 2 * axis, u)
                has_heavy_tail = high.log_density > negligible - 2 * FAR  # which needs the log
                power[k] = 0 if has_heavy_tail else slope
        self.boundaries = Boundaries(centre, power)

    def _secant(self, ends: Array) -> Array:
        """The changes of y and of its gradient over a path."""
        centre, power = self.boundaries
        ys = [unlogged(x, centre, power) for x, _ in ends]
        gradients = [pulled_back(y, g, power)[0] for y, (_, g) in zip(ys, ends, strict=True)]
        return np.array([ys[1] - ys[0], gradients[1] - gradients[0]])

    def _learn_curvature(self, ends: Array) -> None:
        """Choose coordinates in which moves and their changes of gradient have equal covariance."""
        secants = np.array([self._secant(pair) for pair in ends])
        moves, changes = np.linalg.solve(self.root, secants[:, 0].T), (secants[:, 1] @ self.root).T
        weight = np.sqrt(len(moves) / (moves**2).sum(0))  # so that each secant counts alike
        moves, changes = moves * weight, changes * weight
        if not np.isfinite(changes).all():
            return
        present = OLD_SECANTS * np.eye(len(moves))
        root = np.linalg.cholesky(moves @ moves.T + present)
        values, vectors = np.linalg.eigh(root.T @ (changes @ changes.T + present) @ root)
        if (values > 0).all():
            self.root = self.root @ root @ vectors / np.sqrt(np.sqrt(values))
