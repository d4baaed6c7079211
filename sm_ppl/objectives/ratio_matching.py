"""Hyvarinen's ratio matching."""

from sm_ppl.backends import Array, Backend
from sm_ppl.objectives.neighbours import Neighbourly, centred, log_conditional


class RatioMatching(Neighbourly):
    """Half the Brier score of the conditional distributions that `PseudoLikelihood` uses.

    For binary data that is ``sum_j (1 + p(x) / p(x with j flipped)) ** -2``. Each row's loss is bounded.
    """

    convex = False

    def penalty(self, backend: Backend, ratios: Array, exists: Array) -> Array:
        others = backend.xp.exp(log_conditional(backend, ratios, exists)[..., 1:])
        return (backend.xp.sum(others, axis=-1) ** 2 + backend.xp.sum(others**2, axis=-1)) / 2

    def curved(self, backend: Backend, ratios: Array, at: Array, exists: Array) -> Array:
        log_p, change = centred(backend, ratios, at, exists)
        return backend.xp.exp(log_p) * change
