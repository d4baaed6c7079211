"""The loss for Pyro's SVI."""

import math
from collections.abc import Iterator
from contextlib import nullcontext
from typing import Any

import pyro
from pyro.infer import Trace_ELBO
from pyro.infer.autoguide import AutoGuide

from sm_ppl.api.svi import ScoreMatchingLossBase
from sm_ppl.errors import ScoreMatchingError, listed
from sm_ppl.pyro.host import HOST
from sm_ppl.surrogates.matched import Calibrated

_VALIDATED_STEPS = 10


class ScoreMatchingLoss(ScoreMatchingLossBase, Trace_ELBO):
    __doc__ = ScoreMatchingLossBase.__doc__
    host = HOST
    _steps = 0

    def _get_traces(self, model: Any, guide: Any, args: Any, kwargs: Any) -> Iterator[Any]:
        matched = self.matched(model, args, kwargs)
        # The guide takes tensors, and the model checks the arguments as they were given.
        given = matched.read(args, kwargs)
        converted = given.converted(HOST.backend).filled()
        return super()._get_traces(lambda *_, **__: matched.given(given), guide or (lambda *_, **__: None), *converted)

    def loss_and_grads(self, model: Any, guide: Any, *args: Any, **kwargs: Any) -> float:
        """Compute the loss and its gradients, refusing any that would write NaN into the params."""
        self._steps += 1
        # An autoguide fits its model by construction, and the arguments are checked to be those of the first steps.
        settled = self._steps > _VALIDATED_STEPS and isinstance(guide, AutoGuide) and self.full_args is None
        settled = settled and isinstance(self._matched, Calibrated)
        with HOST.unvalidated() if settled else nullcontext(), pyro.poutine.trace(param_only=True) as capture:
            loss = super().loss_and_grads(model, guide, *args, **kwargs)
        params = {name: site["value"].unconstrained() for name, site in capture.trace.nodes.items()}
        # A sum is finite only if its terms are, and takes one operation.
        if bad := [name for name, p in params.items() if p.grad is not None and not math.isfinite(p.grad.sum())]:
            pyro.infer.util.zero_grads(params.values())
            raise ScoreMatchingError(
                f"The gradient of {listed(bad)} is not finite, so the step was not taken. Lower the learning rate, "
                "or look for a log, root or norm at zero."
            )
        return loss
