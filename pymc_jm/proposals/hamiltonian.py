"""The gradient-informed default."""

import math
from typing import NamedTuple

import numpy as np
from numba import njit

from pymc_jm.density.differences import inverse_curvature_root, slope_exponent
from pymc_jm.density.kernel import JIT
from pymc_jm.density.target import State, Target
from pymc_jm.errors import ModelError
from pymc_jm.proposals.base import Proposal
from pymc_jm.proposals.tuning import StepSize, ends_window, worst_autocorrelation

type Array = np.ndarray

# Both angles anticorrelate a normal coordinate, which offsets rejections. The long one also
# crosses a heavy tail, at a higher price.
TURN, LONG_TURN = 0.7 * math.pi, 1.3 * math.pi
MAX_LEAPS = 24
MAX_HALVINGS = 2


class Path(NamedTuple):
    start: State
    end: State
    momentum: Array  # at the end
    log_correction: float

    @property
    def is_stable(self) -> bool:
        """Whether the energy is about conserved. A path and its reverse agree on this."""
        return abs(self.end.log_density - self.start.log_density + self.log_correction) < 4


class Warp(NamedTuple):
    """Coordinates y in which a skewed log scale x is nearly normal in both tails.

    With t = skew * y, x - centre is log(1 + t) / skew on the steep side, which is Wilson and
    Hilferty's power, and (t - t^2 / 2) / skew on the flat side. Without skew it is y.
    """

    centre: Array
    skew: Array


@njit(**JIT)
def _warped(y: Array, centre: Array, skew: Array) -> Array:
    x = centre.copy()
    for k in range(len(y)):
        t = skew[k] * y[k]
        x[k] += np.log1p(t) / skew[k] if t > 0 else y[k] * (1 - t / 2)
    return x


@njit(**JIT)
def _unwarped(x: Array, centre: Array, skew: Array) -> Array:
    y = x - centre
    for k in range(len(y)):
        t = skew[k] * y[k]
        y[k] = np.expm1(t) / skew[k] if t > 0 else 2 * y[k] / (1 + np.sqrt(1 - 2 * t))
    return y


@njit(**JIT)
def _pulled_back(y: Array, gradient: Array, skew: Array) -> tuple[Array, float]:
    """The gradient of the density of y, and log |dx/dy|."""
    pulled, log_jacobian = gradient.copy(), 0.0
    for k in range(len(y)):
        t = skew[k] * y[k]
        slope = 1 / (1 + t) if t > 0 else 1 - t
        pulled[k] = gradient[k] * slope - skew[k] / (1 + abs(t))
        log_jacobian += np.log(slope)
    return pulled, log_jacobian


@njit(**JIT)
def _leap(
    y: Array,
    momentum: Array,
    gradient: Array,
    root: Array,
    centre: Array,
    skew: Array,
    kick: float,
    drift: float,
) -> tuple[Array, float]:
    """Kick the momentum and drift y, in place. Returns the new x, and log |dx/dy| at the old."""
    pulled, log_jacobian = _pulled_back(y, gradient, skew)
    for j in range(len(y)):
        for k in range(len(y)):
            momentum[k] += kick * pulled[j] * root[j, k]
    for j in range(len(y)):
        for k in range(len(y)):
            y[j] += drift * root[j, k] * momentum[k]
    return _warped(y, centre, skew), log_jacobian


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
        self.root = inverse_curvature_root(target, state)
        self.warp = Warp(state.x, np.zeros_like(state.x))
        # One longer leap would only mirror a slightly narrower target, and never mix its tails.
        self._angle = StepSize(0.6, self.target_accept, largest=math.pi / 2)
        self.step_size = self._angle.size
        self._target, self._turn = target, TURN
        self._visited: list[Array] = []
        self._paths: list[Array] = []

    def propose(self, target: Target, current: State, rng: np.random.Generator) -> tuple[State, float]:
        turn = self._turn * rng.uniform(0.8, 1.2)
        leaps = min(math.ceil(turn / self.step_size), MAX_LEAPS)
        angle = min(turn / leaps, self.step_size)
        momentum = rng.standard_normal(len(current.x))
        # Where the curvature is far above its average a path is unstable, and the chain would stick.
        # Halving the step is reversible if the way back needs as many halvings.
        for halvings in range(MAX_HALVINGS + 1):
            path = self._follow(current, momentum, angle / 2**halvings, leaps << halvings)
            if path.is_stable:
                break
        self._path, self._halvings = path, halvings
        end = path.end
        if math.isfinite(end.log_density) and any(
            self._follow(end, -path.momentum, angle / 2**k, leaps << k).is_stable
            for k in range(halvings)
        ):
            return end, -math.inf
        return end, path.log_correction

    def _follow(self, start: State, momentum: Array, angle: float, leaps: int) -> Path:
        kick, drift = math.tan(angle / 2), math.sin(angle)
        state, y, momentum = start, _unwarped(start.x, *self.warp), momentum.copy()
        before = -momentum @ momentum / 2
        x, log_jacobian = _leap(y, momentum, state.gradient, self.root, *self.warp, kick, drift)
        before += log_jacobian
        for remaining in range(leaps - 1, -1, -1):
            state = self._target.evaluate(x, start.u)
            # Two half kicks meet between leaps. The path ends on one, with no drift.
            sizes = (2 * kick, drift) if remaining else (kick, 0.0)
            x, log_jacobian = _leap(y, momentum, state.gradient, self.root, *self.warp, *sizes)
            if not math.isfinite(state.log_density):
                break
        return Path(start, state, momentum, log_jacobian - momentum @ momentum / 2 - before)

    def tune(self, current: State, acceptance: float) -> None:
        self._angle.update(0.0 if self._halvings else acceptance)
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
        skew = np.zeros_like(centre)
        middle = self._target.evaluate(centre, state.u).gradient
        for k in np.flatnonzero(self._target.is_logarithmic):
            step = spread[k] * np.eye(1, len(centre), k)[0]
            below, above = (self._target.evaluate(centre + s, state.u).gradient for s in (-step, step))
            skew[k] = slope_exponent(below[k], middle[k], above[k], spread[k]) / 3
        self.warp = Warp(centre, np.clip(np.nan_to_num(skew), -2 / 3, 2 / 3))

    def _learn_turn(self) -> None:
        if worst_autocorrelation(self._visited[len(self._visited) // 4 :]) > 0.4:
            self._turn = LONG_TURN

    def _secant(self, ends: Array) -> Array:
        """The changes of y and of its gradient over a path."""
        ys = [_unwarped(x, *self.warp) for x, _ in ends]
        gradients = [_pulled_back(y, g, self.warp.skew)[0] for y, (_, g) in zip(ys, ends, strict=True)]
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
