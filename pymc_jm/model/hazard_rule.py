"""The data of a model's hazard integrals, which can be refined within the same graph."""

from collections.abc import Callable, Mapping

import numpy as np
from pytensor.tensor import TensorVariable

from pymc_jm.model.priors import shared
from pymc_jm.model.specification import Specification

type Build = Callable[[int], Mapping[str, Mapping[str, np.ndarray]]]
type Shared = dict[str, dict[str, TensorVariable]]


class HazardRule:
    def __init__(self, spec: Specification) -> None:
        self._spec = spec
        self._parts: list[tuple[Build, Shared]] = []

    def shared(self, build: Build) -> Shared:
        """Variables that follow `build`, which gives each event's arrays at a refinement."""
        variables = {name: shared(name, arrays) for name, arrays in build(self._spec.refinement).items()}
        self._parts.append((build, variables))
        return variables

    def use(self, refinement: int) -> None:
        if refinement == self._spec.refinement:
            return
        built = [(build(refinement), variables) for build, variables in self._parts]
        for data, variables in built:
            for name, arrays in data.items():
                for field, array in arrays.items():
                    variables[name][field].set_value(np.array(array, order="C"), borrow=True)
        self._spec.refinement = refinement
