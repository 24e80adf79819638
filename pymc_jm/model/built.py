"""A `pm.Model` built from formulas, with all that it was built from."""

import json
from collections.abc import Mapping
from copy import deepcopy
from typing import Any

import xarray as xr
from pytensor.tensor import TensorVariable

from pymc_jm.errors import ModelError
from pymc_jm.model.extension import Compiled, added_to_effects, copy_additions
from pymc_jm.model.graph import build_model
from pymc_jm.model.hazard_rule import HazardRule
from pymc_jm.model.priors import Priors
from pymc_jm.model.specification import Specification
from pymc_jm.model.stored import description


def _copied(given: Any) -> Any:
    return {name: _copied(x) for name, x in given.items()} if isinstance(given, Mapping) else given


class BuiltModel:
    """`arguments` are those of `JointModel`, and `chosen` a stored result's `choices`."""

    def __init__(self, arguments: Mapping[str, Any], chosen: Mapping[str, Any]) -> None:
        options = dict(arguments)
        priors = options.pop("priors")
        self.spec = Specification(**options, chosen=chosen)
        self.priors = Priors({} if priors is None else priors, chosen.get("effects", {}))
        self.rule = HazardRule(self.spec)
        self.pymc = build_model(self.spec, self.priors, self.rule)
        self._as_built = description.describe(self.spec, self.priors)
        description.stamp(self.pymc, self._as_built)
        self.own_names = set(self.pymc.named_vars)
        self.compiled = Compiled(self.pymc)
        # Copied for rebuilding, whatever later happens to the user's tables.
        submodels = {name: dict(options[name] or {}) for name in ("markers", "events")}
        self.arguments = deepcopy(options | submodels) | {"priors": _copied(priors)}

    @property
    def description(self) -> str:
        return description.with_additions(self._as_built, self.pymc, self.own_names)

    @property
    def added_to_effects(self) -> list[TensorVariable]:
        return added_to_effects(self.pymc, self.own_names)

    def refuse_added_effects(self, task: str) -> None:
        """For a task that draws effects from their normal distribution."""
        if names := [variable.name for variable in self.added_to_effects]:
            raise ModelError(
                f"{task} draws new subjects from the formulas, so it would ignore {names}, which you "
                "added to `model.pymc`, and which involve the random effects. Write them as a marker or "
                "an event instead."
            )

    def for_result(self, idata: xr.DataTree) -> "BuiltModel":
        """This model or, if the result's defaults chose otherwise, its twin with those choices."""
        stored = description.stored_description(idata)
        if not (found := description.differences(self.description, stored)):
            return self
        description.refuse_another_model(
            [d for d in found if not d.startswith(description.FOLLOWS_CHOICES)]
        )

        def build() -> BuiltModel:
            twin = BuiltModel(self.arguments, stored["choices"])
            copy_additions(self.pymc, self.pymc.named_vars.keys() - self.own_names, twin.pymc)
            return twin

        twin = self.compiled(json.dumps(stored["choices"]), build)
        description.check_result(twin.description, idata)
        return twin
