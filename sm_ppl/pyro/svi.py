"""The loss for Pyro's SVI."""

from collections.abc import Iterator
from typing import Any

import pyro
from pyro.infer import Trace_ELBO

from sm_ppl.api.svi import ScoreMatchingLossBase
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.pyro.host import HOST


class ScoreMatchingLoss(ScoreMatchingLossBase, Trace_ELBO):
    __doc__ = ScoreMatchingLossBase.__doc__
    host = HOST

    def _get_traces(self, model: Any, guide: Any, args: Any, kwargs: Any) -> Iterator[Any]:
        matched = self.matched(model, args, kwargs)
        # The guide takes tensors, and the model checks the arguments as they were given.
        converted = matched.read(args, kwargs).converted(HOST.backend).filled()
        return super()._get_traces(
            lambda *_, **__: matched(*args, **kwargs), guide or (lambda *_, **__: None), *converted
        )

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        """Compute the loss and its gradients, refusing any that would write NaN into the params."""
        with pyro.poutine.trace(param_only=True) as capture:
            loss = super().loss_and_grads(model, guide, *args, **kwargs)
        params = {name: site["value"].unconstrained() for name, site in capture.trace.nodes.items()}
        if bad := [name for name, p in params.items() if p.grad is not None and not p.grad.isfinite().all()]:
            pyro.infer.util.zero_grads(params.values())
            raise ScoreMatchingError(
                f"The gradient of {listed(bad)} is not finite, so the step was not taken. Lower the learning rate, "
                "or look for a log, root or norm at zero."
            )
        return loss
