"""The part of `Censored` that both hosts share."""

from copy import copy
from typing import Any, ClassVar

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.densities.unnormalized import admitted
from sm_ppl.errors import ScoreMatchingError


class CensoredBase:
    """A distribution of single values, of which those beyond a bound are recorded as that bound.

    A value at a bound stands for all the mass at or beyond it. Ordinary inference cannot compute that mass, so
    ``log_prob`` raises, as that of `Unnormalized` does.

    Parameters
    ----------
    density : distribution
        That of the values before censoring: continuous or counts, unnormalized or the host's own.
    low, high : float or array, optional
        The bounds, which may differ by row. Use infinity for a row that has none.
    """

    backend: ClassVar[Backend]

    def __init__(self, density: Any, low: Any = None, high: Any = None) -> None:
        if not hasattr(density, "log_prob") or tuple(density.event_shape):
            raise ScoreMatchingError(
                "Censored takes a distribution of single values, such as Unnormalized(log_density) with no event_shape."
            )
        if low is None and high is None:
            raise ScoreMatchingError("Censored needs a bound: pass low=, high= or both.")
        self.base_dist = density
        self.low, self.high = (
            self.backend.floating(self.backend.array(default if end is None else end))
            for end, default in ((low, -np.inf), (high, np.inf))
        )
        self._initialize(np.broadcast_shapes(tuple(density.batch_shape), self.low.shape, self.high.shape))

    def _initialize(self, batch_shape: tuple[int, ...]) -> None:
        raise NotImplementedError

    def _is_setting_up(self) -> bool:
        return False

    @property
    def support(self) -> Any:
        return self.base_dist.support

    def expand(self, batch_shape: Any, _instance: Any = None) -> "CensoredBase":
        new = copy(self)
        new.base_dist = self.base_dist.expand(batch_shape)
        new._initialize(tuple(batch_shape))
        return new

    def log_prob(self, value: Array, *_: Any) -> Array:
        """That of `density`. The likelihood adds the tails."""
        return self.base_dist.log_prob(admitted("A Censored", self, value))

    def sample(self, *args: Any, **kwargs: Any) -> Array:
        return self.clip(self.expand(self.batch_shape).base_dist.sample(*args, **kwargs))  # type: ignore[attr-defined]

    def clip(self, value: Array) -> Array:
        xp = self.backend.xp
        clipped = xp.where(value < self.low, self.low, xp.where(value > self.high, self.high, value))
        return xp.astype(clipped, value.dtype)
