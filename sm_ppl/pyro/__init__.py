"""Score matching for Pyro."""

# ruff: noqa: E402, F403
from sm_ppl.errors import require_extra

require_extra("pyro", "pyro", "nutpie")

from sm_ppl.api.export import export
from sm_ppl.api.names import *
from sm_ppl.pyro.distributions import Censored, ExponentialFamily, MarkovField, Unnormalized
from sm_ppl.pyro.host import HOST
from sm_ppl.pyro.svi import ScoreMatchingLoss

__all__ = export(globals(), HOST, [Censored, ExponentialFamily, MarkovField, ScoreMatchingLoss, Unnormalized])
