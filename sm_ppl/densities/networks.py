"""A network's energy or score as a density."""

from dataclasses import dataclass
from math import prod

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.backends.training import Weights
from sm_ppl.densities.base import Context, Density, Layout
from sm_ppl.errors import ScoreMatchingError


@dataclass(frozen=True, eq=False)
class NetworkDensity(Density):
    """``apply(weights, z)`` or ``apply(weights, z, sigma)``, on the standardized rows ``z = (x - shift) / scale``.

    Attributes
    ----------
    least_sigma : float
        The noise level where the context has none.
    """

    backend: Backend
    layout: Layout
    apply: Function
    shift: np.ndarray
    scale: np.ndarray
    least_sigma: float
    has_values: bool = True
    noise_conditional: bool = False
    standalone = True

    def log_density(self, params: Weights, x: Array, context: Context) -> Array:
        if not self.has_values:
            raise ScoreMatchingError("Site 'x' has a network that gives a score but no density. Use from_energy.")
        return -self.output(params, x, context.sigma)

    def score(self, params: Weights, x: Array, context: Context) -> Array:
        if self.has_values:
            return super().score(params, x, context)
        return self.output(params, x, context.sigma) / self.backend.array(self.scale, x)

    def output(self, weights: Weights, x: Array, sigma: Array = None) -> Array:
        backend = self.backend
        z = (x - backend.array(self.shift, x)) / backend.array(self.scale, x)
        inputs = [z.reshape((len(x), *self.layout.parts[0].event_shape))]
        if self.noise_conditional:
            sigma = backend.array(np.full(len(x), self.least_sigma), x) if sigma is None else sigma
            inputs.append(sigma / backend.array(self.scale[:1], x))
        result = self.apply(weights, *inputs)
        wanted = (len(x),) if self.has_values else tuple(x.shape)
        if result.shape[:1] != wanted[:1] or prod(result.shape) != prod(wanted):
            raise ScoreMatchingError(
                f"it gave shape {tuple(result.shape)} for rows of shape {tuple(inputs[0].shape)}, but must give "
                + ("one energy for each row." if self.has_values else "a score shaped like the rows.")
            )
        return result.reshape(wanted)
