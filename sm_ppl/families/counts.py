"""Families of counts."""

from sm_ppl.backends import Array
from sm_ppl.families import count_means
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

    @classmethod
    def from_mean(cls, mean: Array, dispersion: Array) -> "ConwayMaxwellPoisson":
        """The one with this mean (Huang, 2017), so that a regression's coefficients read as a Poisson's do.

        Parameters
        ----------
        mean : array
            Positive, such as ``exp(design @ beta)``.
        dispersion : array
            At most 20, or the mean if that is more. The mean is right to within 0.02% up to a dispersion of 10, and to
            2% beyond.
        """
        return cls(count_means.log_rate(cls.backend, cls._array(mean), cls._array(dispersion)), dispersion)
