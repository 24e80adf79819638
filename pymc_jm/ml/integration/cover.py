"""Finding every mode and long tail of each subject's density. Arrays have subjects first."""

import math
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from pymc_jm.density.modes import Subjectwise, find_modes, finite
from pymc_jm.density.state import State
from pymc_jm.density.target import Target
from pymc_jm.ml.integration.quadrature import Mixture

type Array = np.ndarray

RAYS = 64  # in all; each subject has its own, so with many subjects one each is a good screen
RADII = 2.0 ** np.arange(12)  # in posterior SDs, at which a ray is read
NORMAL_REACH = 12.0  # how far a ray goes in normal effects, in prior SDs
MAX_MODES = 8
STRETCHES = np.linspace(1e-6, 1.5, 50)
RULE_REACH = 5.0  # in posterior SDs: refining a rule on one mode shows any mass within this
NEGLIGIBLE = 1e-3  # log-likelihood, over sqrt(subjects)


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


class Frame(NamedTuple):
    """How a search's coordinates u, in posterior SDs from one mode, give z = origin + root @ u."""

    origin: Array
    root: Array
    is_normal: Array  # whether each effect's prior is

    def z(self, u: Array) -> Array:
        return self.origin + _times(self.root, u)

    def u(self, z: Array) -> Array:
        return np.linalg.solve(self.root, (z - self.origin)[..., None])[..., 0]


def as_function_of_u(target: Target, x: Array) -> Subjectwise:
    """The subjects' whole densities, in the coordinates of the present carry."""
    return Subjectwise(partial(target.evaluate, x), np.zeros(target.shape[0]))


def _frame(target: Target, centre: State) -> Frame:
    assert target.effects
    origin = target.standardised(centre).T
    units = (State(centre.x, centre.u + unit[:, None], centre.outputs) for unit in np.eye(len(centre.u)))
    root = np.stack([target.standardised(unit).T - origin for unit in units], axis=-1)
    return Frame(origin, root, target.effects.prior_precision > 0)


def cover(target: Target, x: Array) -> Mixture | None:
    """A mixture on all modes and tails, or None if the Gaussian at u = 0 reaches all that matters."""
    modes = search_modes(target, x, RAYS, np.random.default_rng(0))
    if modes is None:
        return None
    mixture, beyond = _stretched(as_function_of_u(target, x), modes)
    missed = (1 - mixture.shares.max(axis=0) + beyond).sum()
    return mixture if missed > NEGLIGIBLE * np.sqrt(len(beyond)) else None


def search_modes(target: Target, x: Array, rays: int, rng: np.random.Generator) -> Mixture | None:
    """A Gaussian on each mode in u, or None if the priors are normal and all densities log-concave.

    A log-concave density has one mode, so others are sought only from where it bends upwards. The
    subjects share out the `rays` on which that is first looked for.
    """
    data = as_function_of_u(target, x)
    q, n = target.shape
    centre = data.state(np.zeros((n, q)))
    frame = _frame(target, centre)
    screen = _starts(data, frame, centre, rng.standard_normal((math.ceil(rays / n), n, q)), rng)
    if not screen and frame.is_normal.all():
        return None
    starts = screen + _starts(data, frame, centre, frame.root.transpose(1, 0, 2), rng)
    found = [climb(data, start) for start in [centre.u.T, *starts]]
    if starts and not frame.is_normal.all():
        found += [climb(data, frame.u(z)) for z in _typical_modes(frame, distinct(found))]
    return distinct(found)


def _starts(
    data: Subjectwise, frame: Frame, centre: State, directions: Array, rng: np.random.Generator
) -> list[Array]:
    """Where the density first and last bends upwards, on rays along and against each direction."""
    starts = []
    for direction in [*directions, *-directions]:
        # Uneven radii let some subject land in a narrow basin that the others step over.
        ray = direction / np.linalg.norm(direction, axis=1, keepdims=True)
        ray *= rng.uniform(0.5, 1, (len(ray), 1))
        radii = _bends(data, frame, centre, ray)
        starts += [ray * radius[:, None] for radius in radii if radius.any()]
    return starts


def _bends(data: Subjectwise, frame: Frame, centre: State, ray: Array) -> tuple[Array, Array]:
    """The first radius at which the slope rises, and the one after the last; or zeros."""
    pace = np.linalg.norm(_times(frame.root, ray)[:, frame.is_normal], axis=1)
    slope = np.vecdot(centre.subject_gradient.T, ray)
    first, last = np.zeros((2, len(ray)))
    rose = np.zeros(len(ray), dtype=bool)
    for radius in RADII:
        if not (is_near := radius * pace < NORMAL_REACH).any():
            break
        state = data.state(radius * ray)
        before, slope = slope, np.vecdot(state.subject_gradient.T, ray)
        is_usable = is_near & (state.subject_density[:-1] > -1e12) & np.isfinite(slope)
        rises = is_usable & (slope > before + 0.01 + 1e-3 * np.abs(before))
        first[rises & (first == 0)] = radius
        last[rises | rose & is_usable] = radius
        rose = rises
    return first, last


def climb(data: Subjectwise, start: Array) -> tuple[Array, Array, Array]:
    """The modes reached: the log of Laplace's mass for each, its place and its precision's factor."""
    state, factor = find_modes(data, start)
    log_mass = state.subject_density[:-1] - np.log(np.einsum("nii->ni", factor)).sum(axis=1)
    return np.nan_to_num(log_mass, nan=-np.inf), state.u.T, factor


def distinct(found: list[tuple[Array, Array, Array]]) -> Mixture:
    """Each subject's modes, heaviest first. One with fewer than others repeats its first."""
    log_mass, means, factors = map(np.array, zip(*found, strict=True))
    mass = finite(np.exp(log_mass - log_mass.max(axis=0)))
    subjects, first = np.arange(mass.shape[1]), mass.argmax(axis=0)
    kept: list[tuple[Array, Array, Array]] = []
    # A slight mode is kept, since it can matter at other parameters.
    while not kept or (len(kept) < MAX_MODES and mass.max() > 1e-8):
        best = np.where(mass.max(axis=0) > 1e-8, mass.argmax(axis=0), first), subjects
        kept.append((mass[best] + 1e-12, means[best], factors[best]))
        gaps = (
            np.linalg.norm(_times(f.mT, means - means[best]), axis=-1) for f in (factors, factors[best])
        )
        mass[np.maximum(*gaps) < 1] = 0
    shares, means, factors = map(np.array, zip(*kept, strict=True))
    return Mixture(shares / shares.sum(axis=0), means, factors, np.full_like(means, STRETCHES[0]))


def _typical_modes(frame: Frame, modes: Mixture) -> Iterator[Array]:
    """The z of modes that differ most in place and width. A prior's modes are everyone's."""
    is_real = modes.shares > 1e-8
    z = frame.z(modes.means)[is_real]
    sd = np.linalg.norm(frame.root @ np.linalg.inv(modes.factors).mT, axis=-1)[is_real]
    features = np.c_[z / np.median(sd, axis=0), 4 * np.log(sd)]
    distance = np.full(len(z), np.inf)
    for _ in range(MAX_MODES):
        k = distance.argmax()
        if not distance[k] > 3:
            return
        yield z[k]
        distance = np.minimum(distance, np.linalg.norm(features - features[k], axis=1))


def _tail(
    data: Subjectwise, modes: Mixture, mean: Array, axis: Array, peak: Array
) -> tuple[Array, Array]:
    """How far along an axis the density stays well above the Gaussians', and the mass out there."""
    level = peak - modes.log_density(modes.means[0].T[None])[0]
    extent, mass = np.full(len(mean), RULE_REACH), np.zeros(len(mean))
    for sign in 1, -1:
        for radius in RULE_REACH * RADII:
            point = mean + sign * radius * axis
            density = data.state(point).subject_density[:-1]
            is_high = density - peak > -(RULE_REACH**2) / 2
            if not is_high.any():
                break
            is_tail = is_high & (density - level > modes.log_density(point.T[None])[0] + 1)
            extent[is_tail] = np.maximum(extent[is_tail], 1.5 * radius)
            mass[is_tail] += np.exp(density - peak)[is_tail] * radius / 10
    return extent, mass


def _stretched(data: Subjectwise, modes: Mixture) -> tuple[Mixture, Array]:
    """With tails that go as far as the density's; and the mass that Gaussians would miss."""
    peak = data.state(modes.means[0]).subject_density[:-1]
    tails = np.array([
        [_tail(data, modes, mean, axis, peak) for axis in np.linalg.inv(factor).transpose(1, 0, 2)]
        for mean, factor in zip(modes.means, modes.factors, strict=True)
    ])  # fmt: skip
    extents, masses = tails.transpose(2, 0, 3, 1)
    stretches = np.interp(extents, np.sinh(RULE_REACH * STRETCHES) / STRETCHES, STRETCHES)
    return modes._replace(stretches=np.asarray(stretches)), masses.sum(axis=(0, 2))
