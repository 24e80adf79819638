"""Random effects whose SDs differ by group, as in `(1 | gr(id, by=arm))`."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import pymc as pm
import pytensor.tensor as pt
from scipy.linalg import block_diag, helmert

from pymc_jm.data.design import Design
from pymc_jm.data.tables import Table
from pymc_jm.formulas.syntax import RandomTerm
from pymc_jm.model.priors import Named, Parameter, Priors, hyperparameter
from pymc_jm.ops.columns import Column


class GroupSDs:
    """A group's effect is b times a ratio. The ratios of one effect have a geometric mean of 1.

    So all subjects' b share one distribution, and one who changes group keeps their rank.

    Attributes
    ----------
    designs
        The indicators of the groups, for each term that has any.
    effects
        For each ratio, its column of b.
    """

    def __init__(
        self,
        name: str,
        terms: Sequence[RandomTerm],
        random: Sequence[Design],
        effects: np.ndarray,
        rows: Table,
        splines: Named,
    ) -> None:
        self._terms = [k for k, term in enumerate(terms) if term.by]
        self.designs = [Design(f"0 + factor(`{terms[k].by}`)", rows, splines) for k in self._terms]
        by_term = np.split(effects, np.cumsum([len(design.labels) for design in random]))
        self.effects: list[int] = []
        labels, contrasts, blocks = [], [], []
        for k, groups in zip(self._terms, self.designs, strict=True):
            names = [label.removeprefix(f"factor({terms[k].by})") for label in groups.labels]
            for effect, term in zip(by_term[k].tolist(), random[k].labels, strict=True):
                self.effects += [effect] * len(names)
                labels += [f"{term} | {terms[k].by}{group}" for group in names]
                contrasts += labels[1 - len(names) :]
                blocks.append(-helmert(len(names)).T)
        self._contrasts = block_diag(*blocks)
        self._contrast = Parameter(f"{name}_sd_contrast", {f"{name}_later_group": contrasts})
        self.ratio = Parameter(f"{name}_sd_ratio", {f"{name}_group": labels}, positive=True)
        self.sd = Parameter(f"{name}_sd", self.ratio.coords, "sd({})", positive=True)
        self.parameters = [self.ratio] if labels else []

    def split(self, random: Sequence[np.ndarray], groups: Sequence[np.ndarray]) -> list[np.ndarray]:
        """From the rows of all random terms and of `designs`, each grouped effect's column by group."""
        pairs = zip(self._terms, groups, strict=True)
        return [z[:, None] * indicators for k, indicators in pairs for z in random[k].T]

    def columns(self, design: Iterable[np.ndarray], first: int, factor: int) -> Iterator[Column]:
        for j, (values, effect) in enumerate(zip(design, self.effects, strict=True)):
            yield Column(values, factor, first + j, effect)

    def add_parameters(self, priors: Priors) -> None:
        """Orthonormal contrasts of the log SDs have one prior, whatever the order of the groups."""
        if not self.parameters:
            return
        identity = np.eye(self._contrast.size)
        zeros = hyperparameter("zeros", np.zeros(len(identity)))
        contrast = priors.normal(self._contrast, "Normal: 0, SD 1 per contrast", zeros, identity, 1)
        matrix = hyperparameter(f"{self.sd.name}_contrasts", self._contrasts)
        ratio = self.ratio.deterministic(pt.exp(matrix @ contrast))
        self.sd.deterministic(ratio * pm.modelcontext(None)["random_sd"][self.effects])
