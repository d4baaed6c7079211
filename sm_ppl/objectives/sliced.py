"""Sliced score matching (Song, Garg, Shi and Ermon, 2019)."""

from typing import Literal

from sm_ppl.backends import Array, Function
from sm_ppl.errors import require_choice, require_count
from sm_ppl.objectives.base import Frozen
from sm_ppl.objectives.weights import Weight, Weighted


class Sliced(Weighted):
    """`Exact`, with the trace estimated from random projections, for data with many coordinates.

    Parameters
    ----------
    num_projections : int, optional
        Projections for each row. Each costs one backward pass.
    weight : "auto", "robust", None or callable, optional
        As for `Exact`.
    noise : {"rademacher", "gaussian"}, optional
        The law of the projections. Rademacher has the smaller variance.
    """

    def __init__(
        self,
        num_projections: int = 1,
        *,
        weight: Weight = "auto",
        noise: Literal["rademacher", "gaussian"] = "rademacher",
    ) -> None:
        require_count("num_projections", num_projections)
        require_choice("noise", noise, ("rademacher", "gaussian"))
        super().__init__(weight)
        self.num_projections, self.noise = num_projections, noise

    def __repr__(self) -> str:
        weight = getattr(self.weight, "__name__", self.weight)
        return f"Sliced({self.num_projections}, weight={weight!r}, noise={self.noise!r})"

    def noise_shape(self, rows: int, width: int) -> tuple[int, ...]:
        return (rows, self.num_projections, width)

    def trace(self, density: Frozen, pull: Function, h: Array, noise: Array) -> Array:
        xp = density.backend.xp
        noise = xp.where(noise > 0, 1, -xp.ones_like(noise)) if self.noise == "rademacher" else noise
        directions = xp.sqrt(h) * xp.permute_dims(noise, (1, 0, 2))
        return xp.mean(density.backend.vmap(lambda w: xp.sum(w * pull(w), axis=-1))(directions), axis=0)
