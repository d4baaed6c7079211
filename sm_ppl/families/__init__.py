"""Ready-made exponential families. Each front door joins them to its host's ``ExponentialFamily``.

Parameters may have leading batch axes, as with covariates. Symmetric matrices are passed packed, so that
every entry is identified: see `Family.pack`.
"""

from sm_ppl.families.counts import ConwayMaxwellPoisson
from sm_ppl.families.directional import Bingham, FisherBingham, Kent, TorusGraph, VonMisesFisher
from sm_ppl.families.fields import Autologistic, PottsField
from sm_ppl.families.lattices import Ising, OrdinalMRF, Potts
from sm_ppl.families.pairwise import PairwisePower, PolynomialInteraction, TruncatedMultivariateNormal

__all__ = [
    "Autologistic",
    "Bingham",
    "ConwayMaxwellPoisson",
    "FisherBingham",
    "Ising",
    "Kent",
    "OrdinalMRF",
    "PairwisePower",
    "PolynomialInteraction",
    "Potts",
    "PottsField",
    "TorusGraph",
    "TruncatedMultivariateNormal",
    "VonMisesFisher",
]
