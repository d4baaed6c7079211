"""Ready-made exponential families. Each front door joins them to its host's ``ExponentialFamily``.

Parameters may have leading batch axes, as with covariates. Symmetric matrices are passed packed, so that
every entry is identified: see `Family.pack`.
"""

from sm_ppl.families.counts import ConwayMaxwellPoisson
from sm_ppl.families.directional import Bingham, FisherBingham, TorusGraph, VonMisesFisher
from sm_ppl.families.fields import Autologistic, PottsField
from sm_ppl.families.lattices import Ising, Potts
from sm_ppl.families.pairwise import PairwisePower, PolynomialInteraction, TruncatedMultivariateNormal

__all__ = [
    "Autologistic",
    "Bingham",
    "ConwayMaxwellPoisson",
    "FisherBingham",
    "Ising",
    "PairwisePower",
    "PolynomialInteraction",
    "Potts",
    "PottsField",
    "TorusGraph",
    "TruncatedMultivariateNormal",
    "VonMisesFisher",
]
