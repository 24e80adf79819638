"""The gradient-informed default."""

import math
from collections.abc import Callable

import numpy as np

from pymc_jm.density.differences import inverse_curvature_root, slope_exponent
from pymc_jm.density.target import State, Target
from pymc_jm.errors import ModelError
from pymc_jm.proposals.base import Proposal
from pymc_jm.proposals.halving import Path, halve_until_stable
from pymc_jm.proposals.leaps import Warp, leap, pulled_back, unwarped
from pymc_jm.proposals.tuning import StepSize, ends_window, worst_autocorrelation

type Array = np.ndarray

# Both angles anticorrelate a normal coordinate, which offsets rejections. The long one also
# crosses a heavy tail, at a higher price.
TURN, LONG_TURN = 0.62 * math.pi, 1.3 * math.pi
MAX_LEAPS = 24
MAX_HALVINGS, MAX_ERROR = 2, 4.0
FAR = 8.0  # how far down a log scale stands for zero


class Hamiltonian(Proposal):
    """A few leapfrog steps, preconditioned by the target's dense curvature (Neal, 2011).

    A leap of angle a kicks by tan(a / 2) and drifts by sin(a), in place of a / 2 and a. That is
    exact for a normal target, so only the departure from normality costs acceptance. The proposal
    term is the fall in kinetic energy, plus the change in the log Jacobian of the `Warp`.

    Warm-up tunes the step size to `target_accept`, and the curvature to its average along the
    accepted paths. The default gave the most effective draws per second on the benchmarks.
    """

    needs_gradient = True

    def __init__(self, target_accept: float = 0.9) -> None:
        if not 0 < target_accept < 1:
            raise ModelError("`target_accept` must lie between 0 and 1.")
        self.target_accept = target_accept

    def start(self, target: Target, state: State) -> None:
        self.root = np.ascontiguousarray(inverse_curvature_root(target, state))
        self.warp = Warp(state.x, np.zeros_like(state.x), np.zeros(len(state.x), dtype=bool))
        # A still longer leap would only mirror a slightly narrower target, and never mix its tails.
        self._angle = StepSize(0.6, self.target_accept, largest=1.1 * TURN)
        self.step_size = self._angle.size
        self._target, self._turn = target, TURN
        self._visited: list[Array] = []
        self._paths: list[Array] = []

    @property
    def leaps(self) -> int:
        return math.ceil(self._turn / self.step_size)

    def propose(self, target: Target, current: State, rng: np.random.Generator) -> tuple[State, float]:
        turn = self._turn * (0.8 + 0.4 * rng.random())
        leaps = min(math.ceil(turn / self.step_size), MAX_LEAPS)
        angle = min(turn / leaps, self.step_size)
        momentum = rng.standard_normal(len(current.x))
        tries, is_reversible = halve_until_stable(
            lambda start, momentum, k: self.follow(start, momentum, angle / k, leaps * k),
            current,
            momentum,
            MAX_ERROR,
            MAX_HALVINGS,
        )
        self._path, self._was_halved = tries[-1], len(tries) > 1
        return self._path.end, self._path.log_correction if is_reversible else -math.inf

    def follow(
        self,
        start: State,
        momentum: Array,
        angle: float,
        leaps: int,
        leap_effects: Callable[[State, float, float, float], Array] = lambda state, *sizes: state.u,
    ) -> Path:
        """`leap_effects` gives the next u from the last leap's kick and the next's kick and drift."""
        kick, drift = math.tan(angle / 2), math.sin(angle)
        state, y, momentum = start, unwarped(start.x, *self.warp), momentum.copy()
        before = -momentum @ momentum / 2
        x, log_jacobian = leap(y, momentum, state.gradient, self.root, *self.warp, kick, drift)
        before, u = before + log_jacobian, leap_effects(start, 0.0, kick, drift)
        for remaining in range(leaps - 1, -1, -1):
            state = self._target.evaluate(x, u)
            # Two half kicks meet between leaps. The path ends on one, with no drift.
            sizes = (2 * kick, drift) if remaining else (kick, 0.0)
            x, log_jacobian = leap(y, momentum, state.gradient, self.root, *self.warp, *sizes)
            u = leap_effects(state, kick, sizes[0] - kick, sizes[1])
            if not math.isfinite(state.log_density):
                break
        return Path(start, state, momentum, log_jacobian - momentum @ momentum / 2 - before)

    def tune(self, current: State, acceptance: float) -> None:
        self._angle.update(0.0 if self._was_halved else acceptance)
        self._visited.append(current.x)
        if acceptance > 0.01:
            self._paths.append(np.array([[s.x, s.gradient] for s in self._path[:2]]))
        if ends_window(len(self._visited)) and self._paths:
            self._learn_warp(current)
            self._learn_curvature()
            self._learn_turn()
            self._paths = []
            self._angle.count //= 2
        self.step_size = float(self._angle.size)

    def _learn_warp(self, state: State) -> None:
        """Remove the third derivative along each log scale, at the middle of the recent draws."""
        centre = np.median(self._visited[len(self._visited) // 2 :], axis=0)
        spread = np.minimum(np.sqrt((self.root**2).sum(1)), 0.5)
        skew, walled = np.zeros_like(centre), np.zeros(len(centre), dtype=bool)
        middle = self._target.evaluate(centre, state.u)
        for k in np.flatnonzero(self._target.is_logarithmic):
            far, below, above, high = (
                self._target.evaluate(centre + shift * np.eye(1, len(centre), k)[0], state.u)
                for shift in (-FAR, -spread[k], spread[k], FAR / 2)
            )
            exponent = slope_exponent(
                below.gradient[k], middle.gradient[k], above.gradient[k], spread[k]
            )
            # Far down, the slope is 1 for an SD with some density at zero, and 1/2 for its square.
            tail = far.gradient[k]
            walled[k] = 0.4 < tail < 1.3 and far.log_density + FAR * tail > middle.log_density - 8
            walled[k] &= not high.log_density > middle.log_density - 30  # a heavy tail needs the log
            skew[k] = tail if walled[k] else np.clip(np.nan_to_num(exponent / 3), -2 / 3, 2 / 3)
        self.warp = Warp(centre, skew, walled)

    def _learn_turn(self) -> None:
        if worst_autocorrelation(self._visited[len(self._visited) // 4 :]) > 0.4:
            self._turn = LONG_TURN

    def _secant(self, ends: Array) -> Array:
        """The changes of y and of its gradient over a path."""
        ys = [unwarped(x, *self.warp) for x, _ in ends]
        gradients = [pulled_back(y, g, *self.warp[1:])[0] for y, (_, g) in zip(ys, ends, strict=True)]
        return np.diff([ys, gradients], axis=1)[:, 0]

    def _learn_curvature(self) -> None:
        """Choose coordinates in which moves and their changes of gradient have equal covariance."""
        secants = np.array([self._secant(ends) for ends in self._paths])
        moves, changes = np.linalg.solve(self.root, secants[:, 0].T), (secants[:, 1] @ self.root).T
        # Each secant counts alike, and the present coordinates as much as a few in each direction.
        weight = np.sqrt(len(moves) / (moves**2).sum(0))
        moves, changes = moves * weight, changes * weight
        if not np.isfinite(changes).all():
            return
        present = 5 * np.eye(len(moves))
        root = np.linalg.cholesky(moves @ moves.T + present)
        values, vectors = np.linalg.eigh(root.T @ (changes @ changes.T + present) @ root)
        if (values > 0).all():
            self.root = self.root @ root @ vectors / values**0.25
