"""Families of counts."""

from sm_ppl.backends import Array
from sm_ppl.families.base import Family
from sm_ppl.supports import Integers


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
