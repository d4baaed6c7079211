"""Score matching for Pyro."""

# ruff: noqa: E402
from sm_ppl.errors import ScoreMatchingError, ScoreMatchingWarning, require_extra

require_extra("pyro", "pyro", "nutpie")

from sm_ppl.api import Verbs
from sm_ppl.densities.architectures import EnergyMLP, ScoreMLP
from sm_ppl.objectives import (
    Denoising,
    DiscreteFisher,
    Exact,
    Explicit,
    PseudoLikelihood,
    RatioMatching,
    Sliced,
)
from sm_ppl.pyro.distributions import (
    Autologistic,
    Bingham,
    Censored,
    ConwayMaxwellPoisson,
    ExponentialFamily,
    FisherBingham,
    Ising,
    MarkovField,
    PairwisePower,
    PolynomialInteraction,
    Potts,
    PottsField,
    TorusGraph,
    TruncatedMultivariateNormal,
    Unnormalized,
    VonMisesFisher,
)
from sm_ppl.pyro.host import HOST
from sm_ppl.pyro.svi import ScoreMatchingLoss
from sm_ppl.results.fit import Fit
from sm_ppl.results.graph import Graph
from sm_ppl.results.plots import plot_loss, plot_samples, plot_score
from sm_ppl.supports import Circular, Region
from sm_ppl.tracing.score_model import ScoreModel

circular = Circular()
region = Region

_verbs = Verbs(HOST)
add_log_likelihood = _verbs.add_log_likelihood
choose_sigmas = _verbs.choose_sigmas
compare = _verbs.compare
fit = _verbs.fit
fit_graph = _verbs.fit_graph
from_energy = _verbs.from_energy
from_model = _verbs.from_model
from_potential = _verbs.from_potential
from_score = _verbs.from_score
goodness_of_fit = _verbs.goodness_of_fit
impute = _verbs.impute
load = _verbs.load
log_normalizer = _verbs.log_normalizer
sample = _verbs.sample
sample_guide = _verbs.sample_guide
sample_posterior = _verbs.sample_posterior
sample_predictive = _verbs.sample_predictive
score_matched = _verbs.score_matched

__all__ = [
    "Autologistic",
    "Bingham",
    "Censored",
    "ConwayMaxwellPoisson",
    "Denoising",
    "DiscreteFisher",
    "EnergyMLP",
    "Exact",
    "Explicit",
    "ExponentialFamily",
    "FisherBingham",
    "Fit",
    "Graph",
    "Ising",
    "MarkovField",
    "PairwisePower",
    "PolynomialInteraction",
    "Potts",
    "PottsField",
    "PseudoLikelihood",
    "RatioMatching",
    "ScoreMLP",
    "ScoreMatchingError",
    "ScoreMatchingLoss",
    "ScoreMatchingWarning",
    "ScoreModel",
    "Sliced",
    "TorusGraph",
    "TruncatedMultivariateNormal",
    "Unnormalized",
    "VonMisesFisher",
    "add_log_likelihood",
    "choose_sigmas",
    "circular",
    "compare",
    "fit",
    "fit_graph",
    "from_energy",
    "from_model",
    "from_potential",
    "from_score",
    "goodness_of_fit",
    "impute",
    "load",
    "log_normalizer",
    "plot_loss",
    "plot_samples",
    "plot_score",
    "region",
    "sample",
    "sample_guide",
    "sample_posterior",
    "sample_predictive",
    "score_matched",
]
