"""Losses that need no normalizing constant, one file for each."""

from sm_ppl.objectives.base import Frozen, Objective
from sm_ppl.objectives.choose import choose_objective
from sm_ppl.objectives.denoising import Denoising
from sm_ppl.objectives.discrete_fisher import DiscreteFisher
from sm_ppl.objectives.exact import Exact
from sm_ppl.objectives.explicit import Explicit
from sm_ppl.objectives.pseudo_likelihood import PseudoLikelihood
from sm_ppl.objectives.ratio_matching import RatioMatching
from sm_ppl.objectives.sliced import Sliced

__all__ = [
    "Denoising",
    "DiscreteFisher",
    "Exact",
    "Explicit",
    "Frozen",
    "Objective",
    "PseudoLikelihood",
    "RatioMatching",
    "Sliced",
    "choose_objective",
]
