"""A table's columns as the nodes of a graph, in groups of one kind."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from sm_ppl.estimation.graphs.losses import Blocks, GraphLoss, NodeLoss

_LOG_ODDS = 5.0
"""The prior sd of a refitted edge with a discrete end, for a step in each. An empty cell would make it infinite."""


class Group(ABC):
    """Nodes whose conditionals have one form. A `place` is a node's position among them.

    Attributes
    ----------
    nodes : ndarray
        Their columns in the table.
    units : ndarray
        For each, the matrix that takes its statistics from the data's units to those that are penalized.
    steps : ndarray
        For each, how far its statistics move in a typical step.
    """

    nodes: np.ndarray
    units: np.ndarray
    steps: np.ndarray
    is_discrete = False

    @abstractmethod
    def statistics(self, x: np.ndarray, place: Any) -> np.ndarray:
        """Those that interact, on a new last axis."""

    @abstractmethod
    def loss(self, x: np.ndarray, values: np.ndarray, count: np.ndarray, near: Any) -> NodeLoss:
        """`values` are all nodes' statistics, and `near` is None or an earlier loss to expand at the same point."""

    @abstractmethod
    def draw(
        self, x: np.ndarray, place: int, fields: np.ndarray, own: np.ndarray, rng: np.random.Generator
    ) -> np.ndarray:
        """Move one node's values towards their conditionals, whose statistics have those coefficients."""

    def escapes(self, x: np.ndarray, place: int) -> bool:
        """Whether such draws show a conditional that cannot be normalized."""
        return False


class Nodes:
    """All the groups. `names` are the columns'."""

    def __init__(self, groups: Sequence[Group], names: list[Any]) -> None:
        self.groups, self.names = groups, names
        found = {node: (group, place) for group in groups for place, node in enumerate(group.nodes)}
        self.homes = [found[node] for node in range(len(names))]
        self.units = [group.units[place] for group, place in self.homes]
        self.blocks = Blocks(np.array(list(map(len, self.units))))
        steps = np.concatenate([group.steps[place] for group, place in self.homes])
        discrete = np.array([group.is_discrete for group, _ in self.homes])
        self.prior = np.square(np.outer(steps, steps) / _LOG_ODDS) * self.blocks.expand(discrete | discrete[:, None])

    def statistics(self, x: np.ndarray) -> np.ndarray:
        return np.concatenate([group.statistics(x[:, i], place) for i, (group, place) in enumerate(self.homes)], 1)

    def loss(self, x: np.ndarray, count: np.ndarray | None = None, near: GraphLoss | None = None) -> GraphLoss:
        """Of complete rows, each of which may `count` for a share of one."""
        values, count = self.statistics(x), np.ones(len(x)) if count is None else count
        before = near.parts if near else [None] * len(self.groups)
        parts = [each.loss(x[:, each.nodes], values, count, old) for each, old in zip(self.groups, before, strict=True)]
        centre = near.centre if near else np.zeros_like(self.prior)
        return GraphLoss(parts, [group.nodes for group in self.groups], self.blocks, round(count.sum()), centre)
