"""The public names that are the same in both front doors."""

# ruff: noqa: F401, F403, F821
from typing import TYPE_CHECKING as _TYPE_CHECKING

from sm_ppl.densities.architectures import EnergyMLP, ScoreMLP
from sm_ppl.errors import ScoreMatchingError, ScoreMatchingWarning
from sm_ppl.objectives import Denoising, DiscreteFisher, Exact, Explicit, PseudoLikelihood, RatioMatching, Sliced
from sm_ppl.results.fit import Fit
from sm_ppl.results.graph import Graph
from sm_ppl.results.plots import plot_loss, plot_samples, plot_score
from sm_ppl.supports import Circular as _Circular
from sm_ppl.supports import Region as _Region
from sm_ppl.tracing.score_model import ScoreModel

circular = _Circular()
region = _Region

# `export` binds these to each host. Editors and type checkers learn of them here.
if _TYPE_CHECKING:
    from sm_ppl.api import Verbs as _Verbs
    from sm_ppl.families import *

    _verbs: _Verbs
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
