"""Rules for integrating over one subject's random effects, as nodes of a standard normal."""

import itertools
import math
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.stats import qmc

from pymc_jm.errors import ModelError

KINDS = ("adaptive", "prior", "qmc")
GRID_SIZES = (3, 4, 5, 7, 10, 15, 25, 40, 64, 100, 160)
MAX_NODES = 2**13
MAX_VALUES = 40_000_000  # nodes times subjects: a few arrays of this size are held
MAX_GRID_EFFECTS = 6


class Rule(NamedTuple):
    kind: str
    nodes: np.ndarray  # (nodes, effects, 1), or (nodes, effects, subjects) if each has its own
    log_weights: np.ndarray

    def __str__(self) -> str:
        return f"{self.kind}, {len(self.nodes)} nodes"


class Mixture(NamedTuple):
    """Components that together cover each subject's posterior. A rule is laid on every one.

    Along each of its axes a component is sinh(a t) / a for standard normal t: a Gaussian as the
    stretch a goes to 0, and heavier in the tails as it grows.
    """

    shares: np.ndarray  # (components, subjects)
    means: np.ndarray  # (components, subjects, effects)
    factors: np.ndarray  # (components, subjects, effects, effects): the precisions' Cholesky factors
    stretches: np.ndarray  # (components, subjects, effects)

    def points(self, nodes: np.ndarray) -> np.ndarray:
        """Standard normal (nodes, effects, subjects), on the first component, then on the next."""
        stretch = self.stretches[..., None]
        offsets = np.linalg.inv(self.factors).mT @ (np.sinh(stretch * nodes.T) / stretch)
        moved = self.means[..., None] + offsets
        return np.ascontiguousarray(np.concatenate(moved.transpose(0, 3, 2, 1)))

    def draw(self, count: int, rng: np.random.Generator) -> np.ndarray:
        """Random (count, effects, subjects) points."""
        components, subjects, effects = self.means.shape
        on_each = self.points(rng.standard_normal((count, effects, subjects)))
        chosen = (rng.random((count, 1, subjects, 1)) > self.shares.cumsum(axis=0)[:-1].T).sum(axis=-1)
        return np.take_along_axis(on_each.reshape(components, count, effects, -1), chosen[None], 0)[0]

    def log_density(self, points: np.ndarray) -> np.ndarray:
        """At (nodes, effects, subjects), without the power of 2 pi."""
        total = np.full(points[:, 0].shape, -np.inf)
        for share, mean, factor, stretch in zip(*self, strict=True):
            bent = stretch[..., None] * (factor.mT @ (points.T - mean[..., None]))
            squares = (np.arcsinh(bent) / stretch[..., None]) ** 2 + np.log1p(bent**2)
            height = np.log(share) + np.log(np.einsum("nii->ni", factor)).sum(axis=1)
            total = np.logaddexp(total, height - squares.sum(axis=1).T / 2)
        return total

    def log_weights(self, rule: Rule, points: np.ndarray) -> np.ndarray:
        """Of the rule's `points`, for an integral over the whole space."""
        by_component = np.log(self.shares)[:, None] + rule.log_weights[:, None]
        return np.concatenate(by_component) - self.log_density(points)


@dataclass(frozen=True)
class Quadrature:
    """How to integrate the random effects out.

    Parameters
    ----------
    kind
        "adaptive": Gauss-Hermite around each subject's posterior. "prior": Gauss-Hermite on the
        random effects' distribution. "qmc": quasi-Monte Carlo importance sampling. By default
        "adaptive" up to six effects, and "qmc" beyond.
    nodes
        Per effect, or in all for "qmc". By default the rule is refined until it is accurate.
    tolerance
        A rule is accurate if a finer one changes the log-likelihood of n subjects by less than
        tolerance * sqrt(n), which is how sampling error grows. The default depends on the task.
    """

    kind: str | None = None
    nodes: int | None = None
    tolerance: float | None = None

    def __post_init__(self) -> None:
        if self.kind not in (None, *KINDS):
            raise ModelError(f"Unknown quadrature {self.kind!r}; choose from {KINDS}.")
        if self.nodes is not None and not (isinstance(self.nodes, int) and 2 <= self.nodes <= MAX_NODES):
            raise ModelError(f"`nodes` must be a whole number from 2 to {MAX_NODES}.")

    def rules(self, effects: int, subjects: int) -> list[Rule]:
        """Rules from coarse to fine. There are two at least, so that the first can be checked."""
        kind = self.kind or ("adaptive" if effects <= MAX_GRID_EFFECTS else "qmc")
        if kind == "qmc":
            sizes = [max(self.nodes or 128, 4 * effects) * 4**k for k in range(4)]
        elif self.nodes:
            sizes = [self.nodes, next((s for s in GRID_SIZES if s > self.nodes), self.nodes + 10)]
        else:
            sizes = list(GRID_SIZES)
        power = 1 if kind == "qmc" else effects
        if sizes[0] ** power > MAX_NODES or (kind != "qmc" and sizes[0] > 200):
            raise ModelError(f"A grid of {sizes[0]}^{effects} nodes is too large. Use kind='qmc'.")
        affordable = [s for s in sizes[2:] if s**power <= min(MAX_NODES, MAX_VALUES / subjects)]
        sizes = sizes[:2] + ([] if self.nodes else affordable)
        return [sobol(effects, s) if kind == "qmc" else grid(kind, effects, s) for s in sizes]


def grid(kind: str, effects: int, size: int) -> Rule:
    return _product(kind, effects, *np.polynomial.hermite_e.hermegauss(size))


def evened(rule: Rule) -> Rule:
    """A large grid, evenly spaced over 6 SDs a side. Gauss-Hermite spends most nodes further out."""
    count, effects, _ = rule.nodes.shape
    if rule.kind != "adaptive" or count < 15**effects:
        return rule
    nodes = np.linspace(-6, 6, round(count ** (1 / effects)))
    return _product(rule.kind, effects, nodes, np.exp(-(nodes**2) / 2))


def _product(kind: str, effects: int, nodes: np.ndarray, weights: np.ndarray) -> Rule:
    index = np.array(list(itertools.product(range(len(nodes)), repeat=effects)))
    return Rule(kind, nodes[index][..., None], np.log(weights / weights.sum())[index].sum(axis=1))


def axes(effects: int) -> Rule:
    """The cheapest rule that is exact for a normal posterior: two nodes on each axis."""
    return _balanced("adaptive", np.eye(effects)[None])


def sobol(effects: int, size: int) -> Rule:
    half = 2 ** math.ceil(math.log2(size)) // 2  # Sobol points are balanced in powers of two
    return _balanced("qmc", qmc.MultivariateNormalQMC(np.zeros(effects), rng=0).random(half)[None])


def monte_carlo(effects: int, subjects: int, size: int, rng: np.random.Generator) -> Rule:
    return _balanced("Monte Carlo", rng.standard_normal((subjects, size // 2, effects)))


def _balanced(kind: str, half: np.ndarray) -> Rule:
    """(subjects, nodes, effects) draws and their mirror images, with exactly unit covariance."""
    root = np.linalg.cholesky(half.mT @ half / half.shape[1])
    nodes = np.linalg.solve(root, half.mT).transpose(2, 1, 0)
    return Rule(kind, np.concatenate([nodes, -nodes]), np.full(2 * len(nodes), -np.log(2 * len(nodes))))
