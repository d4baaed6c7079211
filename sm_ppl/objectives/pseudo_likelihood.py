"""Besag's pseudo-likelihood."""

from sm_ppl.backends import Array, Backend
from sm_ppl.objectives.neighbours import Neighbourly, centred, log_conditional


class PseudoLikelihood(Neighbourly):
    """The negative log probability of each coordinate given the others, summed over coordinates.

    It is the default for discrete data: never negative, and convex for an exponential family. A coordinate
    with more than 32 states, such as a count, is also conditioned on lying in each run of four that holds it.
    Where counts spread widely, so are runs with longer steps.
    """

    canonical = True

    def penalty(self, backend: Backend, ratios: Array, exists: Array) -> Array:
        return -log_conditional(backend, ratios, exists)[..., 0]

    def curved(self, backend: Backend, ratios: Array, at: Array, exists: Array) -> Array:
        log_p, change = centred(backend, ratios, at, exists)
        return backend.xp.exp(log_p / 2) * change
