"""What the objectives for discrete data share: log-ratios of neighbouring states."""

from abc import abstractmethod
from collections.abc import Iterator
from copy import copy
from math import prod

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.objectives.base import Frozen, Objective
from sm_ppl.supports import Integers, Scales
from sm_ppl.supports.product import pieces_of


class Neighbourly(Objective):
    """A sum over columns and over sets of neighbours. The features are log p(neighbour) - log p(x).

    Subclasses get them, and which neighbours exist, with shape (rows, columns, sets, size).
    """

    quadratic = False
    discrete = True
    by_column = True
    _spread: np.ndarray | None = None

    def suited(self, scales: Scales) -> "Neighbourly":
        other = copy(self)
        other._spread = scales.spread
        return other

    def neighbours(self, backend: Backend, support: Integers, x: Array, spread: np.ndarray) -> tuple[Array, Array]:
        return support.neighbours(backend, x, spread)

    @abstractmethod
    def penalty(self, backend: Backend, ratios: Array, exists: Array) -> Array:
        """The terms of the loss."""

    @abstractmethod
    def curved(self, backend: Backend, ratios: Array, at: Array, exists: Array) -> Array:
        """As `whiten`."""

    def loss(self, density: Frozen, x: Array, noise: Array) -> Array:
        return self.outer(density, x, self.features(density, x, noise))

    def features(self, density: Frozen, x: Array, noise: Array) -> Array:
        backend, xp = density.backend, density.backend.xp
        if density.conditionals:
            conditionals, [(_, values, _)] = density.conditionals(x), self._pieces(density, x)
            ratios = conditionals(xp.permute_dims(values, (2, 3, 0, 1))) - conditionals(x)
            return xp.permute_dims(ratios, (2, 3, 0, 1)).reshape(len(x), -1)
        own, found = density.log_density(x), []
        for columns, values, _ in self._pieces(density, x):
            flat = xp.reshape(values, (len(x), -1)).T
            chosen = backend.array(np.repeat(np.eye(x.shape[1], dtype=bool)[columns], prod(values.shape[2:]), 0))
            moved = backend.vmap(lambda one, new: density.log_density(xp.where(one, new[:, None], x)))(chosen, flat)
            found.append((moved - own).T)
        return xp.concat(found, axis=-1)

    def outer(self, density: Frozen, x: Array, features: Array) -> Array:
        terms = [self.penalty(density.backend, *each) for each in self._split(density, x, features)]
        return sum(density.backend.xp.sum(term.reshape(len(x), -1), axis=-1) for term in terms)

    def whiten(self, density: Frozen, x: Array, features: Array, at: Array) -> Array:
        terms = [self.curved(density.backend, *each) for each in self._split(density, x, features, at)]
        return density.backend.xp.concat([term.reshape(len(x), -1) for term in terms], axis=-1)

    def _pieces(self, density: Frozen, x: Array) -> Iterator[tuple[Array, ...]]:
        for support, columns in pieces_of(density.support, x.shape[1]):
            spread = np.zeros(len(columns)) if self._spread is None else self._spread[np.array(columns)]
            found = self.neighbours(density.backend, support, x[:, np.array(columns)], spread)
            yield np.array(columns), *(density.backend.xp.permute_dims(each, (2, 3, 0, 1)) for each in found)

    def _split(self, density: Frozen, x: Array, *arrays: Array) -> Iterator[tuple[Array, ...]]:
        end = 0
        for _, _, exists in self._pieces(density, x):
            start, end = end, end + prod(exists.shape[1:])
            yield *(array[:, start:end].reshape(exists.shape) for array in arrays), exists


def with_own(backend: Backend, ratios: Array) -> Array:
    """Put the observed state, whose log-ratio is zero, before its neighbours."""
    return backend.xp.concat([backend.xp.zeros_like(ratios[..., :1]), ratios], axis=-1)


def log_conditional(backend: Backend, ratios: Array, exists: Array) -> Array:
    """The log probabilities of the observed state and its neighbours, given that it is one of them."""
    xp, ratios = backend.xp, backend.xp.where(exists, ratios, -1e4)
    if ratios.shape[-1] > 1:
        return with_own(backend, ratios) - backend.logsumexp(with_own(backend, ratios))[..., None]
    # The same without a reduction, which over two entries is many times slower than its arithmetic.
    top = backend.stop_gradient(xp.where(ratios > 0, ratios, 0.0))
    own = -top - xp.log(xp.exp(-top) + xp.exp(ratios - top))
    return xp.concat([own, own + ratios], axis=-1)


def centred(backend: Backend, ratios: Array, at: Array, exists: Array) -> tuple[Array, Array]:
    """The log probabilities at `at`, and their change along `ratios`."""
    log_p, change = log_conditional(backend, at, exists), with_own(backend, ratios)
    return log_p, change - backend.xp.sum(backend.xp.exp(log_p) * change, axis=-1, keepdims=True)
