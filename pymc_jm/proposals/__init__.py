"""Proposals for `AssociationMetropolis` and `LogVarianceMetropolis`."""

from pymc_jm.proposals.base import Proposal
from pymc_jm.proposals.gibbs import GibbsVariance
from pymc_jm.proposals.hamiltonian import Hamiltonian
from pymc_jm.proposals.simple import Independence, RandomWalk

__all__ = ["GibbsVariance", "Hamiltonian", "Independence", "Proposal", "RandomWalk"]
