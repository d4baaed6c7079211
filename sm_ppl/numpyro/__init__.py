"""Score matching for NumPyro."""

# ruff: noqa: E402, F403
from sm_ppl.errors import require_extra

require_extra("numpyro", "numpyro", "optax")

from sm_ppl.api.export import export
from sm_ppl.api.names import *
from sm_ppl.numpyro.distributions import Censored, ExponentialFamily, MarkovField, Unnormalized
from sm_ppl.numpyro.host import HOST
from sm_ppl.numpyro.svi import ScoreMatchingLoss

__all__ = export(globals(), HOST, [Censored, ExponentialFamily, MarkovField, ScoreMatchingLoss, Unnormalized])
