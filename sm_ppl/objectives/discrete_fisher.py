"""The discrete Fisher divergence of Matsubara, Knoblauch, Briol and Oates."""

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.objectives.neighbours import Neighbourly
from sm_ppl.supports import Integers


class DiscreteFisher(Neighbourly):
    """``sum_j (p(x - e_j) / p(x)) ** 2 - 2 p(x) / p(x + e_j)``, with a bounded coordinate taken cyclically.

    It suits counts. On binary data with unseen states it can be unbounded below, and the fit is then refused.
    """

    convex = False

    def neighbours(self, backend: Backend, support: Integers, x: Array, spread: np.ndarray) -> tuple[Array, Array]:
        values, exists = support.adjacent(backend, x)
        return values[None], exists[None]

    def penalty(self, backend: Backend, ratios: Array, exists: Array) -> Array:
        xp = backend.xp
        return xp.exp(2 * ratios[..., 0]) * exists[..., 0] - 2 * xp.exp(-ratios[..., 1]) * exists[..., 1]

    def curved(self, backend: Backend, ratios: Array, at: Array, exists: Array) -> Array:
        return 2**0.5 * backend.xp.exp(at[..., 0]) * exists[..., 0] * ratios[..., 0]
