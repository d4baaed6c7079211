"""Losses that need no normalizing constant, one file for each."""

from sm_ppl.objectives.base import Density, Objective
from sm_ppl.objectives.denoising import Denoising
from sm_ppl.objectives.exact import Exact
from sm_ppl.objectives.explicit import Explicit
from sm_ppl.objectives.sliced import Sliced

__all__ = ["Denoising", "Density", "Exact", "Explicit", "Objective", "Sliced"]
