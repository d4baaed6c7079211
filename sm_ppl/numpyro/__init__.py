"""Score matching for NumPyro."""

# ruff: noqa: E402
from sm_ppl.errors import ScoreMatchingError, ScoreMatchingWarning, require_extra

require_extra("numpyro", "numpyro")

from sm_ppl.models.score_model import ScoreModel
from sm_ppl.numpyro.distributions import (
    Bingham,
    ConwayMaxwellPoisson,
    ExponentialFamily,
    FisherBingham,
    Ising,
    PairwisePower,
    PolynomialInteraction,
    Potts,
    TorusGraph,
    TruncatedMultivariateNormal,
    Unnormalized,
    VonMisesFisher,
)
from sm_ppl.numpyro.host import HOST
from sm_ppl.numpyro.svi import ScoreMatchingLoss
from sm_ppl.objectives import (
    Denoising,
    DiscreteFisher,
    Exact,
    Explicit,
    PseudoLikelihood,
    RatioMatching,
    Sliced,
)
from sm_ppl.results.fit import Fit
from sm_ppl.supports import Circular, Region
from sm_ppl.verbs import Verbs

circular = Circular()
region = Region

_verbs = Verbs(HOST)
fit = _verbs.fit
from_model = _verbs.from_model
from_potential = _verbs.from_potential
sample = _verbs.sample
sample_guide = _verbs.sample_guide
sample_posterior = _verbs.sample_posterior
sample_predictive = _verbs.sample_predictive
score_matched = _verbs.score_matched

__all__ = [
    "Bingham",
    "ConwayMaxwellPoisson",
    "Denoising",
    "DiscreteFisher",
    "Exact",
    "Explicit",
    "ExponentialFamily",
    "FisherBingham",
    "Fit",
    "Ising",
    "PairwisePower",
    "PolynomialInteraction",
    "Potts",
    "PseudoLikelihood",
    "RatioMatching",
    "ScoreMatchingError",
    "ScoreMatchingLoss",
    "ScoreMatchingWarning",
    "ScoreModel",
    "Sliced",
    "TorusGraph",
    "TruncatedMultivariateNormal",
    "Unnormalized",
    "VonMisesFisher",
    "circular",
    "fit",
    "from_model",
    "from_potential",
    "region",
    "sample",
    "sample_guide",
    "sample_posterior",
    "sample_predictive",
    "score_matched",
]
