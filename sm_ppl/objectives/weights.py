"""Weights h of the generalized score matching objective."""

from abc import abstractmethod
from typing import Literal, TypeAlias

import numpy as np
from scipy import stats

from sm_ppl.backends import Array, Function
from sm_ppl.errors import ScoreMatchingError, warn
from sm_ppl.objectives.base import Frozen, Objective
from sm_ppl.supports import Support

Weight: TypeAlias = Literal["auto", "robust"] | Function | None


class Weighted(Objective):
    """The loss ``sum_j h_j (d_j s_j + s_j^2 / 2) + (d_j h_j) s_j``, up to how the trace is found."""

    second_order = True

    def __init__(self, weight: Weight) -> None:
        self.weight, self.uses_scales = weight, isinstance(weight, str)
        self.robust = self.uses_scales and weight == "robust"
        if not (weight in ("auto", "robust") if self.uses_scales else weight is None or callable(weight)):
            raise ScoreMatchingError(f"weight={weight!r} is not valid: pass 'auto', 'robust', None or a function.")

    def objection(self, support: Support) -> str | None:
        if self.weight is None and getattr(support, "has_edge", False):
            return "it needs a weight that vanishes on the edge. Use Exact(weight='auto')"
        return None

    @abstractmethod
    def trace(self, density: Frozen, pull: Function, h: Array, noise: Array) -> Array:
        """``sum_j h_j d_j s_j``, where `pull` multiplies by the score's Jacobian."""

    def weights(self, density: Frozen, x: Array) -> Array:
        if callable(self.weight):
            return density.call(self.weight, x, "weight")
        if self.weight is None:
            return density.backend.xp.ones_like(x)
        h = density.support.weight(density.backend, x, density.scales)
        return h * _trust(density, x)[:, None] if self.robust else h

    def features(self, density: Frozen, x: Array, noise: Array) -> Array:
        h = self.weights(density, x)
        return density.backend.xp.sqrt(h) * density.score(self._off_the_edge(density, x, h))

    def loss(self, density: Frozen, x: Array, noise: Array) -> Array:
        backend, xp, h = density.backend, density.backend.xp, self.weights(density, x)
        slope = xp.where(h > 0, self.slope(density, x) + h * density.support.drift(backend, x), 0.0)
        scores = density.column_scores if self.by_column else density.local_score
        score, pull = backend.vjp(scores(self._off_the_edge(density, x, h)), xp.zeros_like(x))
        return self.trace(density, pull, h, noise) + xp.sum((h * score / 2 + slope) * score, axis=-1)

    def slope(self, density: Frozen, x: Array) -> Array:
        """``d_j h_j``."""
        backend, support, zero = density.backend, density.support, density.backend.xp.zeros_like(x)
        if callable(self.weight):
            pull = backend.vjp(lambda u: self.weights(density, support.chart(backend, x, u)), zero)[1]
            return diagonal(density, pull, x)
        if self.weight is None:
            return zero
        slope = support.weight_slope(backend, x, density.scales)
        if not self.robust:
            return slope
        trust, trust_slope = backend.value_and_grad(lambda y: _trust(density, y))(x)
        return slope * trust[:, None] + support.weight(backend, x, density.scales) * trust_slope

    def _off_the_edge(self, density: Frozen, x: Array, h: Array) -> Array:
        """Move what has no weight to where the score is finite, since zero times NaN is not zero."""
        if not (callable(self.weight) or self.robust or density.support.has_edge):
            return x
        xp = density.backend.xp
        counts = xp.any(h > 0, axis=-1, keepdims=True)
        best = xp.reshape(xp.argmax(xp.sum(h, axis=-1)), (1,))
        x, h = (xp.where(counts, values, xp.take(values, best, axis=0)) for values in (x, h))
        inner = xp.take_along_axis(x, xp.argmax(h, axis=0)[None], axis=0)
        return xp.where(h > 0, x, x + float(xp.finfo(x.dtype).eps) ** 0.7 * (inner - x))


def _trust(density: Frozen, x: Array) -> Array:
    """Near one over the bulk of the data, then falling as the eighth power of the distance."""
    distance = density.backend.xp.sum(density.support.remoteness(density.backend, x, density.scales), axis=-1)
    return 1 / (1 + (distance / float(stats.chi2.ppf(0.99, x.shape[-1]))) ** 4)


def diagonal(density: Frozen, pull: Function, like: Array) -> Array:
    """The diagonal of each row's Jacobian. Rows are independent, so one pass serves a whole column."""
    backend, xp = density.backend, density.backend.xp
    if like.shape[-1] == 1:
        return pull(xp.ones_like(like))
    basis = backend.array(np.eye(like.shape[-1]), like)
    return backend.vmap(lambda unit: pull(xp.broadcast_to(unit, like.shape)) @ unit)(basis).T


def require_enough_weight(label: str, weights: np.ndarray, objective: Objective) -> None:
    if not (weights >= 0).all():
        raise ScoreMatchingError(f"{label} has a weight that is negative or NaN. Return values of at least 0.")
    lost = (weights <= 1e-30 * weights.max(0)).mean(0)
    message = f"{label} has weight zero in {lost.max():.0%} of the rows of column {lost.argmax()}"
    if lost.max() > 0.5 and objective.uses_scales:
        raise ScoreMatchingError(
            f"{message}, which lie on the edge of its support, so the fit would discard most of the data. Model "
            "those values separately and mask them, or choose a weight with Exact(weight=...)."
        )
    if lost.max() > 0.5:
        warn(f"{message}, so the fit rests on the others.")
