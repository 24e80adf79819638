"""Joint models of repeated measurements and event times, for PyMC."""

from pymc_jm import datasets, proposals
from pymc_jm.errors import ModelError
from pymc_jm.sampling.methods import (
    AssociationMetropolis,
    LogVarianceMetropolis,
    RandomEffectsMetropolis,
    steps,
)

__all__ = [
    "AssociationMetropolis",
    "LogVarianceMetropolis",
    "ModelError",
    "RandomEffectsMetropolis",
    "datasets",
    "proposals",
    "steps",
]
