"""Hyvarinen's objective, with weights."""

from sm_ppl.backends import Array, Function
from sm_ppl.objectives.base import Frozen
from sm_ppl.objectives.weights import Weight, Weighted, diagonal


class Exact(Weighted):
    """Score matching with the exact trace: ``sum_j h_j (d_j s_j + s_j^2 / 2) + (d_j h_j) s_j`` for a row.

    It is the default for continuous data, and costs one backward pass for each coordinate.

    Parameters
    ----------
    weight : "auto", "robust", None or callable, optional
        ``"auto"`` makes the fit independent of the columns' units, and vanishes on the support's edge.
        ``"robust"`` also falls away from the bulk of the data, which bounds an outlier's influence. None is
        the unweighted objective of Hyvarinen (2005), for supports with no edge. A callable is h itself: it
        maps a batch of rows to non-negative values, shaped like the rows or one for each row.
    """

    by_column = True

    def __init__(self, weight: Weight = "auto") -> None:
        super().__init__(weight)

    def __repr__(self) -> str:
        return f"Exact(weight={getattr(self.weight, '__name__', self.weight)!r})"

    def loss(self, density: Frozen, x: Array, noise: Array) -> Array:
        if not (density.forward and self.weight in ("auto", None)):
            return super().loss(density, x, noise)
        xp = density.backend.xp
        score, trace = density.backend.laplacian(density.log_density, x, xp.sqrt(self.weights(density, x)[0]))
        return trace + xp.sum(score * score, axis=-1) / 2

    def trace(self, density: Frozen, pull: Function, h: Array, noise: Array) -> Array:
        xp = density.backend.xp
        # The conditionals' Jacobian is diagonal, so one pass gives all of it.
        return xp.sum(h * (pull(xp.ones_like(h)) if density.conditionals else diagonal(density, pull, h)), axis=-1)
