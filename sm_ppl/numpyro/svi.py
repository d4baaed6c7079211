"""The loss for NumPyro's SVI."""

from typing import Any

from numpyro.infer import Trace_ELBO

from sm_ppl.api.svi import ScoreMatchingLossBase
from sm_ppl.numpyro.host import HOST


class ScoreMatchingLoss(ScoreMatchingLossBase, Trace_ELBO):
    __doc__ = ScoreMatchingLossBase.__doc__
    host = HOST

    def loss_with_mutable_state(
        self, rng_key: Any, param_map: Any, model: Any, guide: Any, *args: Any, **kwargs: Any
    ) -> Any:
        """Compute the loss, as ``SVI`` asks for it."""
        matched = self.matched(model, args, kwargs)
        return super().loss_with_mutable_state(rng_key, param_map, matched, guide, *args, **kwargs)
