"""What stands for the tables of an exported model: their columns, without any subject."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import pandas as pd

from pymc_jm.data.cohort import Cohort
from pymc_jm.data.follow_up import Spells
from pymc_jm.data.tables import Table


@dataclass(frozen=True)
class Outline:
    """A model can be rebuilt on it if every choice that the data would make is given.

    `tables` has "subjects", "visits" and "<event> data" for each event. Their rows are no subject's:
    each column only lists labels, or the ends of a range.
    """

    tables: Mapping[str, pd.DataFrame]
    time_zero: float
    last: float

    def _table(self, name: str, optional: frozenset[str]) -> Table:
        return Table(name, self.tables[name][:0], np.arange(0), pd.Index([]), optional)

    def cohort(self, time: str, optional: frozenset[str]) -> Cohort:
        subjects, visits = (self._table(name, optional) for name in ("subjects", "visits"))
        return Cohort(subjects, visits, time, np.zeros(0), until=self.last)

    def spells(self, event: str, optional: frozenset[str]) -> Spells:
        rows = self._table(f"{event} data", optional)
        return Spells(rows, np.zeros(0), np.zeros(0), np.zeros(0, dtype=bool))
