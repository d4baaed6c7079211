"""Moves of a field that update a colour class, or a cluster, at a time.

Each node is offered a second value, by a rule that would offer the first in return. Which of the two it takes is then a
binary field (Wolff, 1989; Brower and Tamayo, 1989), whatever the support.
"""

from abc import ABC, abstractmethod

import numpy as np

from sm_ppl.backends import Arrays
from sm_ppl.samplers.fields.binary import BinaryFields, Colour
from sm_ppl.samplers.fields.target import FieldTarget, spread_of
from sm_ppl.supports import Sphere

_PASSES = 3
"""Of random-walk proposals in one sweep."""

_ACCEPTANCE = 0.4


class Move(ABC):
    """A Markov kernel on positions of shape (chains, nodes, coordinates). It leaves the `frozen` entries alone.

    Attributes
    ----------
    name : str
        What a plan calls it.
    cost : float
        About the nanoseconds that one sweep of one chain takes for each value.
    """

    name: str
    cost: float

    def __init__(self, target: FieldTarget, frozen: np.ndarray, rng: np.random.Generator) -> None:
        self.target, self.frozen, self.rng, self.space = target, frozen, rng, target.space

    def place(self, context: Arrays) -> None:
        """Give each chain its parameters."""
        self.context = context

    @abstractmethod
    def run(self, positions: np.ndarray, sweeps: int, adapt: bool) -> np.ndarray:
        """With `adapt` it tunes itself, and is not exact."""


class OnGraph(Move):
    def __init__(self, target: FieldTarget, frozen: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__(target, frozen, rng)
        assert target.graph is not None
        self.graph, self.colours = target.graph, Colour.all_of(target.graph)

    def between(self, first: np.ndarray, second: np.ndarray) -> BinaryFields:
        return BinaryFields(self.graph, self.colours, *self.target.tables(self.context, first, second))


class Gibbs(OnGraph):
    """For nodes with two states, whose binary field is found once."""

    name, cost, clusters = "Gibbs sweeps by colour class", 6, False

    def place(self, context: Arrays) -> None:
        super().place(context)
        shape = len(next(iter(context.values()))), *self.frozen.shape
        self.ends = [np.where(self.frozen, self.target.data, end) for end in (self.space.lower, self.space.upper)]
        self.fields = self.between(*(np.broadcast_to(end, shape) for end in self.ends))

    def with_clusters(self) -> "Gibbs":
        self.name, self.cost, self.clusters = f"{Gibbs.name} and cluster flips", 50, True
        return self

    def run(self, positions: np.ndarray, sweeps: int, adapt: bool) -> np.ndarray:
        z = (positions[..., 0] > self.space.lower[0]).T.astype(np.float32, order="C")
        for _ in range(sweeps):
            if self.clusters:
                self.fields.flip_clusters(z, self.rng)
            self.fields.sweep(z, self.rng)
        low, high = self.ends
        return low + (high - low) * z.T.astype(np.int8, order="C")[..., None]


class Metropolis(OnGraph):
    """Random-walk steps in a node's free coordinates, or a new value for one of its discrete ones."""

    name, cost = "Metropolis sweeps by colour class", 50 * _PASSES

    def __init__(self, target: FieldTarget, frozen: np.ndarray, rng: np.random.Generator) -> None:
        super().__init__(target, frozen, rng)
        spread = spread_of(self.space.position(target.data))
        # For the free coordinates together, and then for each discrete one: a scale by node and one by chain.
        self.groups = [slice(self.space.free)] * bool(self.space.free)
        self.groups += [slice(k, k + 1) for k in range(self.space.free, len(spread))]
        self.spread = np.ones(len(spread)) if target.support == Sphere() else spread
        self.by_node, self.by_chain = np.zeros((len(self.groups), len(frozen))), np.zeros((len(self.groups), 1))

    def place(self, context: Arrays) -> None:
        super().place(context)
        self.by_chain = np.repeat(self.by_chain.mean(1, keepdims=True), len(next(iter(context.values()))), 1)

    def run(self, positions: np.ndarray, sweeps: int, adapt: bool) -> np.ndarray:
        for group in list(range(len(self.groups))) * (_PASSES * sweeps):
            offered = positions.copy()
            offered[..., self.groups[group]] = self._offer(positions[..., self.groups[group]], group)
            offered = np.where(self.frozen, positions, offered)
            z = np.zeros(positions.shape[1::-1], np.float32)
            self.between(positions, offered).sweep(z, self.rng, metropolis=True)
            taken = z.T > 0
            if adapt:
                moving = (offered != positions).any(-1)
                surplus = (taken - _ACCEPTANCE) * moving
                self.by_chain[group] += 3 * surplus.sum(1) / (moving.sum(1) + 10)
                self.by_node[group] += (
                    2 * (surplus.sum(0) - surplus.sum() / max(moving.sum(), 1) * moving.sum(0)) / (moving.sum(0) + 20)
                )
            positions = np.where(taken[..., None], offered, positions)
        return positions

    def _offer(self, x: np.ndarray, group: int) -> np.ndarray:
        space, place, rng = self.space, self.groups[group], self.rng
        column = -1 if place.start is None else place.start - space.free
        if column >= 0 and space.enumerable[column]:
            # With two states a certain proposal could alternate for ever.
            states = int(space.upper[column] - space.lower[column]) + 1
            shift = rng.integers(states > 2, states, x.shape)
            return (x - space.lower[column] + shift) % states + space.lower[column]
        scale = (
            self.spread[place] * np.exp(np.minimum(self.by_chain[group][:, None] + self.by_node[group], 30))[..., None]
        )
        if self.target.periodic or self.target.support == Sphere():
            scale = np.minimum(scale, np.pi)
        step = scale * rng.standard_normal(x.shape, np.float32)
        if column >= 0:
            moved = x + np.sign(step) * np.ceil(np.abs(step))
            return np.where((moved >= space.lower[column]) & (moved <= space.upper[column]), moved, x)
        if self.target.support != Sphere():
            return x + step
        radius = np.linalg.norm(x, axis=-1, keepdims=True)
        return radius * self.target.support.project(np, x / radius + step)


class Reflections(OnGraph):
    """Clusters of nodes are mirrored in one random plane, or swap two labels."""

    name, cost = "cluster reflections", 100

    def run(self, positions: np.ndarray, sweeps: int, adapt: bool) -> np.ndarray:
        for _ in range(sweeps):
            free, discrete = self.space.split(positions)
            mirrored = np.concatenate([self._mirrored(free), self._swapped(discrete)], -1)
            offered, z = np.where(self.frozen, positions, mirrored), np.zeros(positions.shape[1::-1], np.float32)
            self.between(positions, offered).flip_clusters(z, self.rng)
            positions = np.where(z.T[..., None] > 0, offered, positions)
        return positions

    def _mirrored(self, x: np.ndarray) -> np.ndarray:
        if not self.space.free:
            return x
        chains, rng, data = len(x), self.rng, self.space.split(self.space.position(self.target.data))[0]
        if self.target.periodic:
            return rng.uniform(0, 2 * np.pi, (chains, 1, 1)) - x
        # A symmetry of the field is likeliest to be about zero or the mean. One of its edges holds about any level.
        levels = np.stack([0 * data[0], data.mean(0), *rng.choice(data, 2)]) * (not self.target.support.jumps)
        normal = rng.standard_normal((chains, 1, self.space.free))
        normal /= np.linalg.norm(normal, axis=-1, keepdims=True)
        return x - 2 * ((x - rng.choice(levels, chains)[:, None]) * normal).sum(-1, keepdims=True) * normal

    def _swapped(self, x: np.ndarray) -> np.ndarray:
        space, shape = self.space, (len(x), 1, self.space.discrete)
        states = np.where(space.enumerable, space.upper - space.lower + 1, 2).astype(int)
        a = self.rng.integers(0, states, shape)
        a, b = space.lower + a, space.lower + (a + self.rng.integers(1, states, shape)) % states
        return np.where(space.enumerable, np.where(x == a, b, np.where(x == b, a, x)), x)
