"""What training a network needs from a framework."""

from abc import ABC, abstractmethod
from math import prod
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function

Weights = dict[str, Array]

MAX_NORM = 1.0


def learning_rate(weights: Weights) -> float:
    """Adam moves every weight by about this much, so larger networks need it smaller."""
    return min(0.03, 0.5 / sum(prod(value.shape) for value in weights.values()) ** 0.5)


class Module(NamedTuple):
    """A network as a pure function: ``apply(weights, *inputs)``, in the inputs' precision."""

    weights: Weights
    apply: Function


class Descent(ABC):
    """Minibatch steps on ``loss(weights, *batch)``, with clipped gradients and a running average of weights.

    Parameters
    ----------
    optimizer : object or None
        The user's, in place of Adam.
    pieces : int
        Into how many equal parts a batch is cut, so that each one's intermediate arrays stay in the cache.

    Attributes
    ----------
    both : callable
        Gives the loss and its gradient, from the weights and a batch.
    """

    weights: Weights
    average: Weights
    both: Function

    @abstractmethod
    def __init__(self, backend: Any, loss: Function, weights: Weights, optimizer: Any, pieces: int) -> None: ...

    @abstractmethod
    def run(self, rates: np.ndarray, shares: np.ndarray, batches: tuple[Any, ...]) -> np.ndarray:
        """Take a step for each entry on the first axis of `batches`, and return the losses.

        `rates` multiply the learning rate, and `shares` are how far the average moves to the new weights.
        """

    @abstractmethod
    def state(self) -> dict[str, np.ndarray]:
        """A copy of all that `restore` needs."""

    @abstractmethod
    def restore(self, state: dict[str, np.ndarray]) -> None:
        """Go on from `state`."""
