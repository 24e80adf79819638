"""A compiled density, and its link to PyMC's point."""

import zlib
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import pymc as pm
from pymc.initial_point import make_initial_point_fn
from pytensor.graph.traversal import graph_inputs
from pytensor.tensor import TensorVariable
from pytensor.tensor.sharedvar import TensorSharedVariable

from pymc_jm.density.blocks import OF_STATE, OF_SUBJECTS, Block, Blocks
from pymc_jm.density.effects import RandomEffects, Variables
from pymc_jm.density.factors import refuse_nonfinite
from pymc_jm.density.graphs import Point, depends_on, point_function, uncollected
from pymc_jm.density.scales import is_cholesky
from pymc_jm.density.state import SUBJECT_DENSITY, State
from pymc_jm.density.structure.subjects import Probe, find_subject_indices, random_probes
from pymc_jm.density.target_graph import Selection, TargetGraph
from pymc_jm.errors import ModelError
from pymc_jm.linking.program import Arrays, Program
from pymc_jm.ops.carry_kernels import carry, uncarry

MAX_PARAMETERS = 2000
MAX_EFFECTS = 50


class Approximation(NamedTuple):
    """The arrays that fix the carry; `carry_kernels` defines them."""

    anchor: np.ndarray  # x, then rest
    followed: np.ndarray  # the elements of the anchor that have slopes
    prior: np.ndarray
    slopes: np.ndarray
    curvature: np.ndarray
    gradient: np.ndarray
    centre: np.ndarray

    def of(self, subjects: slice) -> "Approximation":
        q, n = self.centre.shape
        slopes = np.ascontiguousarray(self.slopes.reshape(-1, 2 * q, n)[..., subjects])
        others = (np.ascontiguousarray(array[..., subjects]) for array in self[4:])
        return Approximation(*self[:3], slopes.reshape(-1, 2 * q * slopes.shape[2]), *others)


class Target:
    """The conditional of some variables, and of the effects that they carry, given the rest."""

    @uncollected()
    def __init__(
        self,
        model: pm.Model,
        rvs: Sequence[TensorVariable],
        carried: Variables | None,
        *,
        scale: str,
        positive: bool = False,
        needs_gradient: bool = True,
        selection: Selection | None = None,
        compile_kwargs: dict[str, Any] | None = None,
    ) -> None:
        self.model, self.scale = model, scale
        self._initial_point = make_initial_point_fn(model=model)
        self.origin = point = self._initial_point(0)
        self._is_weighted, standardise = bool(selection), not selection or selection.standardise
        self.effects = None if carried is None else RandomEffects(model, carried, point, standardise)
        self._refuse_oversized(rvs, point)
        graph = TargetGraph(
            model, rvs, self.effects, point, scale=scale, positive=positive, selection=selection
        )
        self.own, self.others, self.factors = graph.own, graph.rest, graph.factors
        self.is_logarithmic = graph.is_logarithmic
        self.has_cholesky = any(map(is_cholesky, rvs))
        carried_values = self.effects.values if self.effects else []
        self._names = [v.name for v in self.own.values + self.others.values + carried_values]
        self.rest = self.others.pack(point)
        outputs, located = graph.outputs(with_gradients=needs_gradient or self.effects is not None)
        read = graph_inputs(outputs + (self.effects.rvs if self.effects else []))  # with their shapes
        self._data = [
            v for v in read if isinstance(v, TensorSharedVariable) and v not in graph.subject_indices
        ]
        self._shares, self._blocks = dict(graph.shares), Blocks([], 1, [])
        self._located = [v for v in model.value_vars if any(depends_on(g, [v]) for g in graph.located)]
        self._function = Program(model, graph.inputs, outputs, compile_kwargs)
        self._locate = Program(model, self._located, located, compile_kwargs)
        self._programs = [self._function, self._locate]
        if self.effects:
            self.linearised, self.subject_factors = graph.linearised, graph.subject_factors
            self._terms = point_function(model, [f.terms.ravel() for f in self.subject_factors])
            inputs, terms = graph.with_carry_held(outputs)
            self._subjects = Program(model, inputs, terms, compile_kwargs)
            self._densities = Program(model, inputs, terms[:1], compile_kwargs)
            self._forward = Program(model, graph.inputs, [outputs[SUBJECT_DENSITY]], compile_kwargs)
            self._programs += self._subjects, self._densities, self._forward
            self._indices = graph.subject_indices
            self._probed_data: list[tuple] | None = None
            self.follow_data()

        # Kernels are loaded at the first call. Making it here lets forked workers inherit them.
        with np.errstate(all="ignore"):
            self.read(point)

    def _refuse_oversized(self, rvs: Sequence[TensorVariable], point: Point) -> None:
        sizes = {rv.name: point[self.model.rvs_to_values[rv].name].size for rv in rvs}
        if sum(sizes.values()) > MAX_PARAMETERS:
            raise ModelError(
                f"One step moves at most {MAX_PARAMETERS} population parameters, not "
                f"{sum(sizes.values())}. If {max(sizes, key=sizes.__getitem__)!r} has one value per "
                "subject, list it among the random effects; otherwise leave it to another step."
            )
        if self.effects and self.effects.width > MAX_EFFECTS:
            raise ModelError(
                f"At most {MAX_EFFECTS} random effects per subject are supported, not "
                f"{self.effects.width}. Subjects belong on the first axis."
            )
        if self.effects and (both := [rv.name for rv in rvs if rv in self.effects.rvs]):
            raise ModelError(f"{both} cannot be both moved and carried by one step.")

    def follow_data(self) -> None:
        """Find each term's subject afresh if `pm.set_data` has changed anything since last time."""
        arrays = (np.ascontiguousarray(variable.get_value(borrow=True)) for variable in self._data)
        data = [(array.shape, zlib.crc32(array.data)) for array in arrays]
        if data == self._probed_data:
            return
        if self._probed_data is not None:
            self.origin = self._initial_point(0)
        assert self.effects
        self._blocks.forget()
        for program in self._programs:
            program.forget()
        self._probed_data = []  # so that data which are refused below are refused again
        probes = random_probes(self.model, self.effects.values, self.origin)
        self._probed_indices = find_subject_indices(
            self._terms, self.subject_factors, self.effects.values, probes
        )
        self.shape = self.effects.width, len(self.origin[self.effects.values[0].name])
        self.reset()
        self._probed_data = data

    @property
    def subject_indices(self) -> list[np.ndarray]:
        """For each of the subjects' factors, whose each term is. These are copies."""
        return [index.get_value() for index in self._indices]

    @subject_indices.setter
    def subject_indices(self, indices: list[np.ndarray]) -> None:
        for variable, index in zip(self._indices, indices, strict=True):
            # A change means linking again.
            if not np.array_equal(variable.get_value(borrow=True), index):
                variable.set_value(index)
                self._blocks.forget()

    def reset(self) -> None:
        """Forget all that a chain or a search has learnt."""
        self.subject_indices = self._probed_indices
        self.weights = np.ones(self.shape[1] + 1)  # of each subject, then of the terms of nobody
        self._included = np.ones(len(self.subject_indices))
        self.approximation = self.identity()

    def probe(self, move: Probe) -> None:
        """Add the dependences that a move exposed."""
        assert self.effects
        self.subject_indices = find_subject_indices(
            self._terms, self.subject_factors, self.effects.values, [move], self.subject_indices
        )

    @contextmanager
    def restricted(self, sources: Sequence[TensorVariable]) -> Iterator[None]:
        """Leave out all of a selection's factors but those from these sources."""
        self._included[:] = [factor.source in sources for factor in self.subject_factors]
        try:
            yield
        finally:
            self._included[:] = 1

    def identity(self) -> Approximation:
        """The approximation under which u is z itself."""
        q, n = self.shape
        return Approximation(
            anchor=np.zeros(self.own.size + self.others.size),
            followed=np.zeros(0, dtype=np.int64),
            prior=np.ones(q),
            slopes=np.zeros((0, 2 * q * n), dtype=np.float32),
            curvature=np.zeros((q, q, n)),
            gradient=np.zeros((q, n)),
            centre=np.zeros((q, n)),
        )

    def evaluate(self, x: np.ndarray, u: np.ndarray | None = None) -> State:
        if u is None:
            return State(x, None, self._function(x, self.rest))
        return State(x, u, self._run(self._function, OF_STATE, x, u))

    def subject_density(self, x: np.ndarray, u: np.ndarray) -> np.ndarray:
        """That of `evaluate`, for about half the cost."""
        return self._run(self._forward, OF_SUBJECTS, x, u)[0]

    def subjects_at(self, state: State, with_gradient: bool = True) -> Callable[[np.ndarray], Arrays]:
        """A function of u that holds the state's x, and so costs about half of `evaluate`.

        It gives a `subject_density`, then any `subject_gradient` and `subject_jacobian`.
        """
        program = self._subjects if with_gradient else self._densities
        x, root, mean = state.x, state.root, state.mean
        return lambda u: self._run(program, OF_SUBJECTS, x, u, root, mean)

    def _run(
        self, program: Program, joins: list, x: np.ndarray, u: np.ndarray, *held: np.ndarray
    ) -> Arrays:
        if self._blocks.blocks:
            return self._blocks(program, joins, x, u, self.rest, self.approximation, *held)
        weighting = (self._included, self.weights) if self._is_weighted else ()
        return program(x, u, self.rest, *self.approximation, *weighting, *held)

    @property
    def is_linked(self) -> bool:
        """Only then can it be divided, as PyTensor's own function reads the whole cohort's data."""
        return self._function.is_linked

    def divide(self, blocks: Sequence[Block], divided: Collection[TensorVariable], threads: int) -> None:
        """Sum over blocks from now on. The `divided` factors have a term for each subject."""
        common = {
            x: np.array(1 / len(blocks)) for s, x in self._shares.items() if blocks and s not in divided
        }
        self._blocks = Blocks(
            [block._replace(data={**block.data, **common}) for block in blocks], threads, self._indices
        )
        if blocks:
            self._function.forget()  # frees the whole cohort's memory

    def locate(self, point: Point) -> Arrays:
        """x at PyMC's point, and any carried effects' z and loading. Its rest holds from now on."""
        self.rest = self.others.pack(point)
        return self._locate(*(point[value.name] for value in self._located))

    def read(self, point: Point) -> State:
        x, *carried = self.locate(point)
        if not carried:
            return self.evaluate(x)
        z, *loading = (np.array(array, order="C") for array in carried)
        _, _, root, mean, *_ = carry(*loading, z, self.rest, *self.approximation)
        return self.evaluate(x, uncarry(z, root, mean))

    def standardised(self, state: State) -> np.ndarray:
        """The z of a state of the present approximation."""
        return self.carried(state)[0]

    def log_determinants(self, state: State) -> np.ndarray:
        """log det dz/du of each subject."""
        return np.log(np.diagonal(state.root)).sum(axis=1)

    def carried(self, state: State) -> tuple[np.ndarray, ...]:
        """All that `carry` returns at a state."""
        loading = (np.array(array, order="C") for array in state.loading)
        return carry(*loading, state.u, self.rest, *self.approximation)

    def given(self, approximation: Approximation, rest: np.ndarray | None = None) -> "Target":
        """A twin that shares the compiled code, for trying an approximation or another rest."""
        twin = object.__new__(Target)
        vars(twin).update(vars(self), approximation=approximation)
        twin.rest = self.rest if rest is None else rest
        return twin

    def write(self, state: State, point: Point) -> Point:
        """A copy of the point, in the same key order, with the state's values."""
        point = point | self.own.unpack(state.values)
        if self.effects:
            for value, effect in zip(self.effects.values, state.effects, strict=False):
                point[value.name] = np.ascontiguousarray(effect)
        return point

    def fingerprint(self, point: Point) -> bytes:
        """Equal for two points exactly when they agree on all that the target depends on."""
        return b"".join([point[name].tobytes() for name in self._names])

    def check_start(self, point: Point) -> None:
        for name, (_, shape, _) in (self.own.slots | self.others.slots).items():
            if point[name].shape != shape:
                raise ModelError(f"The shape of {name!r} has changed. Build the step again.")
        if not np.isfinite(self.read(point).log_density):
            refuse_nonfinite(self.model, self.factors, point)
            raise ModelError(
                f"The starting values of {list(self.own.slots)} do not lie on the {self.scale} scale. "
                "Pass `initvals` that do, or choose another `scale`."
            )
