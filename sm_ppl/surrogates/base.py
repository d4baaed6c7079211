"""The contract of a surrogate, and the simplest ones."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.estimation.function import EstimatingFunction
from sm_ppl.tracing.program import Program, Run


class Surrogate(ABC):
    """A stand-in for the negative log likelihood of the scored sites.

    Attributes
    ----------
    method : str
        What results record as their calibration.
    summary : str
        What a plan says of one that rests on score matching.
    start : ndarray
        An unconstrained point that suits the data.
    cost : int
        About how many numbers one evaluation holds.
    faint : ndarray
        Flags any coordinates that the score does not depend on. They may cancel, and leave only rounding.
    is_whole : bool
        Whether `energy` is that of all the rows.
    least_batch : int
        How many points are best evaluated together, however dear each is.
    """

    function: EstimatingFunction
    method: str
    summary: str
    start: np.ndarray
    cost: int
    faint = np.zeros(1, bool)
    is_whole = True
    least_batch = 1

    @cached_property
    def program(self) -> Program:
        """That of `function`, which one that has no rows lacks."""
        return self.function.program

    @abstractmethod
    def energy(self, run: Run) -> Array:
        """Its value for a run of `program`."""

    def expansion(self, point: np.ndarray) -> tuple[Any, ...]:
        """What `expanded` needs of a point."""
        return ()

    def expanded(self, run: Run, expansion: tuple[Any, ...]) -> Array:
        """`energy`, or anything cheaper with the same two derivatives at the point."""
        return self.energy(run)

    @property
    def expanded_cost(self) -> int:
        return self.cost


class Tempered(Surrogate):
    """The loss times a number, which gives the general posterior of Bissiri, Holmes and Walker (2016)."""

    def __init__(self, function: EstimatingFunction, weight: float, method: str | None = None) -> None:
        self.function, self.weight, self.start = function, weight, function.program.start
        self.method, self.summary = method or f"{weight:g}", f"score matching, with the loss multiplied by {weight:g}"
        self.cost, point = function.cost, function.program.near(self.start, 0)
        if not all(np.isfinite(part).all() for part in function.value_and_grad(point)):
            function.require_finite(point)

    def energy(self, run: Run) -> Array:
        return self.weight * self.function.total(run, self.function.reader.held)


class Given(Surrogate):
    """A negative log likelihood that is at hand as a function of a run."""

    method = "likelihood"

    def __init__(self, program: Program, of_run: Callable[[Run], Array], start: np.ndarray, cost: int = 0) -> None:
        self.program, self.of_run, self.start, self.cost = program, of_run, start, cost

    def energy(self, run: Run) -> Array:
        return self.of_run(run)
