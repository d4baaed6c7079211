"""Which rows' gradients may be correlated, and so what the meat of a sandwich adds up."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

import numpy as np
import pandas as pd

from sm_ppl.backends import Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.estimation.meat import Meat, find_meat
from sm_ppl.estimation.reading import Reader, Samples
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.program import Run

PerRow = Callable[[Samples, list[np.ndarray]], list[np.ndarray]]
"""Gives a table for each block, with a row for each of its rows, from a batch and the rows' units."""


class Units:
    """Some of the independent units of the data.

    Attributes
    ----------
    copies : ndarray
        How many units each stands for. As in the hosts, a row with scale 2 stands for two rows.
    total : callable
        ``total(per_row, power)`` adds up the tables of one copy of each unit. Gradients take the power one half,
        so that a fraction of a row has that fraction of its variance, and curvatures take the power one.
    """

    def __init__(self, copies: np.ndarray, total: Callable[[PerRow, float], np.ndarray]) -> None:
        self.copies, self.total = copies, total
        self._memo: dict[str, tuple[bytes, np.ndarray]] = {}

    def remembered(self, name: str, at: np.ndarray, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """Keep the last table of each name, since a small-sample correction asks for it several times."""
        if self._memo.get(name, (None,))[0] != at.tobytes():
            self._memo[name] = at.tobytes(), compute()
        return self._memo[name][1]


class Dependence(ABC):
    """Turns the rows' gradients into the covariance of their sum."""

    clustered = False

    @abstractmethod
    def fold(self, function: Callable[[Units], Sequence[Any]]) -> list[Any]:
        """As `Data.fold`, over sets of units that together hold each unit once."""

    def meat(self, gradients: Function, leverages: Function, method: str) -> Meat | None:
        """As `find_meat`, where the two functions take `Units`."""

        def over_units(function: Function) -> list[Any]:
            return self.fold(lambda units: function(units.copies, gradients(units), lambda: leverages(units)))

        return find_meat(over_units, method, self.clustered)

    def simulated(self, terms: Sequence[Any], point: np.ndarray, root: np.ndarray, method: str) -> Meat | None:
        """For where `meat` has none: from data sets that are drawn at `point`, in the coordinates of `root`."""
        return None


class Independent(Dependence):
    """Each row is a unit. Blocks with the same rows are taken to describe the same units."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.members = reader, row_units(reader.run, reader.blocks, None)
        self._held = self._units(reader.held)

    def fold(self, function: Callable[[Units], Sequence[Any]]) -> list[Any]:
        return self.reader.fold(
            lambda batch, _: function(self._held if batch is self.reader.held else self._units(batch))
        )

    def _units(self, batch: Samples) -> Units:
        counts = [self.reader.backend.numpy(sample.count) for sample in batch]
        copies = np.zeros(max((each[-1] for each in self.members), default=-1) + 1)
        for members, count in zip(self.members, counts, strict=True):
            copies[members] = np.maximum(copies[members], np.maximum(count, count > 0))

        def total(per_row: PerRow, power: float) -> np.ndarray:
            tables = per_row(batch, self.members)
            if len(tables) == 1 and np.array_equal(counts[0], copies) and copies.all():
                return tables[0]
            found = np.zeros((len(copies), tables[0].shape[1]))
            for members, count, table in zip(self.members, counts, tables, strict=True):
                share = count / np.maximum(copies[members], 1)
                found[members[0] : members[-1] + 1] += share[:, None] ** power * table
            return found

        return Units(copies, total)


class Clusters(Dependence):
    """Rows with one label form a unit, whichever batches and workers they lie in."""

    clustered = True

    def __init__(self, reader: Reader, labels: np.ndarray) -> None:
        self.reader, self.members = reader, row_units(reader.run, reader.blocks, labels, reader.data.rows)
        self.count = max(each.max() for each in self.members) + 1
        sizes = self._total(lambda _, members: [np.ones((len(each), 1)) for each in members], 1)
        self._units = Units(1.0 * (sizes[:, 0] > 0), self._total)

    def fold(self, function: Callable[[Units], Sequence[Any]]) -> list[Any]:
        return list(function(self._units))

    def _total(self, per_row: PerRow, _: float) -> np.ndarray:
        # The copies of a row lie in one cluster, so gradients and curvatures alike add up.
        totals: dict[int, np.ndarray] = {}

        def add(batch: Samples, first: int) -> tuple[list[int]]:
            index = [first + np.arange(len(sample.x)) for sample in batch]
            members = [codes.take(rows, mode="clip") for codes, rows in zip(self.members, index, strict=True)]
            for sample, codes, table in zip(batch, members, per_row(batch, members), strict=True):
                width = table.shape[1]
                if width not in totals:
                    totals[width] = np.zeros((self.count, width))
                np.add.at(totals[width], codes, self.reader.backend.numpy(sample.count)[:, None] * table)
            return ([width],)

        width = self.reader.fold(add)[0][0]
        return self.reader.data.over_workers(totals.get(width, np.zeros((self.count, width))))


def row_units(run: Run, blocks: Sequence[Block], clusters: Any, rows: int = 0) -> list[np.ndarray]:
    """For each block, the number of each row's unit. `rows` is their count, if the run holds only some."""
    shapes = [(rows,) if rows else block.row_shape(run) for block in blocks]
    if clusters is None:
        sizes = {shape: prod(shape) for shape in shapes}
        firsts = dict(zip(sizes, np.cumsum([0, *sizes.values()]), strict=False))
        return [firsts[shape] + np.arange(sizes[shape]) for shape in shapes]
    labels = run.program.backend.numpy(clusters)
    codes = pd.factorize(labels.ravel())[0].reshape(labels.shape)
    if (codes < 0).any() or any(shape[: max(codes.ndim, 1)] != codes.shape for shape in shapes):
        raise ScoreMatchingError(f"clusters= needs a label, not missing, for each row: shape {shapes[0]}.")
    return [np.repeat(codes.ravel(), prod(shape[codes.ndim :])) for shape in shapes]
