"""The contract of a surrogate, and the simplest one."""

from abc import ABC, abstractmethod

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.tracing.program import Run


class Surrogate(ABC):
    """A stand-in for the negative log likelihood of the scored sites.

    Attributes
    ----------
    method : str
        What results record as their calibration.
    summary : str
        What a plan says of it.
    start : ndarray
        An unconstrained point.
    informed : bool
        Whether a search for the posterior's mode from there is likely to find the bulk of its mass.
    cost : int
        About how many numbers one evaluation holds, beyond the estimating function's.
    """

    function: EstimatingFunction
    method: str
    summary: str
    start: np.ndarray
    informed = True
    cost = 0

    @abstractmethod
    def energy(self, run: Run) -> Array:
        """Its value for a run of the estimating function's program."""

    def verified(self, points: np.ndarray) -> "Surrogate | None":
        """This surrogate if it is accurate at `points`, or else a finer one if there is any."""
        return self


class Tempered(Surrogate):
    """The loss times a number, which gives the general posterior of Bissiri, Holmes and Walker (2016)."""

    def __init__(self, function: EstimatingFunction, weight: float, method: str | None = None) -> None:
        self.function, self.weight, self.start = function, weight, function.program.start
        self.method, self.summary = method or f"{weight:g}", f"score matching, with the loss multiplied by {weight:g}"
        point = function.program.near(self.start, 0)
        if not all(np.isfinite(part).all() for part in function.value_and_grad(point)):
            function.require_finite(point)

    def energy(self, run: Run) -> Array:
        return self.weight * self.function.total(run, self.function.reader.held)
