"""Families of counts."""

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.families.base import Family
from sm_ppl.supports import Integers

_NODES, _NEWTON_STEPS = 48, 7


class ConwayMaxwellPoisson(Family):
    """``exp(log_rate * x) / x! ** dispersion`` for a count x.

    Parameters
    ----------
    log_rate : array
    dispersion : array
        One gives a Poisson, less a wider distribution and more a narrower one.
    """

    def __init__(self, log_rate: Array, dispersion: Array) -> None:
        def statistics(x: Array) -> list[Array]:
            return [x[..., None], -self.backend.lgamma(x + 1)[..., None]]

        self._declare(statistics, Integers(), None, log_rate=(log_rate, ()), dispersion=(dispersion, ()))

    @classmethod
    def from_mean(cls, mean: Array, dispersion: Array) -> "ConwayMaxwellPoisson":
        """The one with exactly this mean (Huang, 2017), so that a regression's coefficients read as a Poisson's do.

        Parameters
        ----------
        mean : array
            Positive, such as ``exp(design @ beta)``.
        dispersion : array
        """
        mean, dispersion = cls._array(mean), cls._array(dispersion)
        return cls(_log_rate(cls.backend, (mean + 0 * dispersion)[..., None], dispersion[..., None]), dispersion)


def _log_rate(backend: Backend, mean: Array, dispersion: Array) -> Array:
    """By Newton's method on the log of the mean, and NaN if that fails. The inputs have a last axis of one."""
    xp, still = backend.xp, backend.stop_gradient
    counts, log_weights = _nodes(backend, still(mean), still(dispersion))
    factorials = backend.lgamma(counts + 1)

    def step(log_rate: Array, mean: Array, base: Array) -> Array:
        logs = log_rate * counts + base
        shares = xp.exp(logs - backend.logsumexp(logs)[..., None])
        first = xp.sum(shares * counts, axis=-1, keepdims=True)
        variance = xp.sum(shares * (counts - first) ** 2, axis=-1, keepdims=True)
        return xp.log(mean / first) * first / variance

    base = log_weights - dispersion * factorials
    # It is exact for a geometric distribution and for a Poisson. The limit on steps crosses a narrow one's plateaus.
    log_rate = still(dispersion * xp.log1p(mean) - xp.log1p(1 / mean))
    for _ in range(_NEWTON_STEPS):
        log_rate = log_rate + xp.clip(step(log_rate, still(mean), still(base)), -2, 2)
    # Each step from the root doubles the order of the derivatives that are exact.
    log_rate = log_rate + step(log_rate, mean, base)
    last = step(log_rate, mean, base)
    return xp.where(xp.abs(last) < 1e3 * xp.finfo(mean.dtype).eps ** 0.5, log_rate + last, np.nan)[..., 0]


def _nodes(backend: Backend, mean: Array, dispersion: Array) -> tuple[Array, Array]:
    """Counts around the mean, and their log weights. They start one apart, and spread out smoothly if they must."""
    xp, index = backend.xp, backend.array(1.0 * np.arange(_NODES), mean)
    spread = (1 + mean) / (1 + xp.abs(dispersion) * mean)  # About the variance over the mean.
    reach = 8 * xp.sqrt(mean * spread) + 4
    low = xp.floor(xp.clip(mean - reach, 0, None))
    stretch = xp.clip(mean + reach + 25 * spread - low - _NODES, 0, None) / _NODES**5
    return low + index + stretch * index**5, xp.log1p(5 * stretch * index**4)
