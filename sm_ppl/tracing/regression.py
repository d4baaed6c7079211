"""An exponential family whose rows have natural parameters of their own, as in a regression or a hierarchy."""

from functools import cached_property
from math import prod

import numpy as np

from sm_ppl.backends import Array, Function, Values
from sm_ppl.shortcuts import Shortcut, agree
from sm_ppl.tracing.conditional import Conditional, in_chunks, some_rows
from sm_ppl.tracing.densities import declared_family

MAX_STATISTICS = 16
"""Past this, each row's covariance of its statistics is dearer than the derivatives that it saves."""


class Regression(Conditional):
    """The model gives the natural parameters alone. Its nodes' statistics are computed once for all the rows.

    Attributes
    ----------
    size : int
        The number of statistics.
    """

    def __init__(self, plain: Conditional, size: int) -> None:
        vars(self).update(vars(plain))
        self.plain, self.size = plain, size
        numpy, compile = self.backend.on_numpy, self.backend.compile
        self._statistics = numpy(compile(self._with_base))
        self._natural: Function = compile(lambda values: self.at(values).natural)

    @classmethod
    def find(cls, density: Conditional) -> "Regression | None":
        block = density.block
        if (
            not density.centred
            or block.marginal
            or block.censored
            or not density.backend.plan.allows(Shortcut.REDUCTION)
        ):
            return None
        family = declared_family(density.run, block)
        return cls(density, size) if family and (size := family.natural.shape[-1]) <= MAX_STATISTICS else None

    @property
    def natural(self) -> Array:
        """A row for each density."""
        natural = self.backend.array(self.run.sites[self.block.parts[0].name].base.natural)
        return self.backend.xp.broadcast_to(natural, (*self.batch_shape, self.size)).reshape(-1, self.size)

    def of_rows(self, rows: np.ndarray) -> "Regression | None":
        """For the `natural` parameters of those rows, if the model gives them the same ones without the others."""
        run = some_rows(self.run, self.block, (rows,)) if len(self.batch_shape) == 1 else None
        if run is None:
            return None
        few, numpy = self.of_run(run), self.backend.numpy
        few.batch_shape = rows.shape
        return few if agree(numpy(few.natural), numpy(self.natural)[rows]) else None

    def natural_at(self, values: Values) -> np.ndarray:
        return self.backend.numpy(self._natural(dict(values)))

    def statistics(self, points: np.ndarray) -> np.ndarray:
        """Of points of any leading shape, with the log of the base measure as a last one."""
        flat = in_chunks(self.backend, self._statistics, points.reshape(-1, self.block.width), self.size)
        return flat.reshape(*points.shape[:-1], -1)

    @cached_property
    def observed(self) -> np.ndarray:
        """The rows' own `statistics`."""
        return self.statistics(self.block.support.project(np, self.points))

    def at_nodes(self, points: Array) -> Array:
        return _products(self._with_base(points), self.natural)

    def tabulate(self, values: Values, points: np.ndarray) -> np.ndarray:
        return _products(self.statistics(points), self.natural_at(values))

    def _with_base(self, x: Array) -> Array:
        site, xp = self.run.sites[self.block.parts[0].name], self.backend.xp
        [value] = self.block.split(x, (prod(x.shape[:-1]),)).values()
        statistics = self.backend.floating(site.evaluate(site.base.statistics, value))
        base = site.evaluate(site.base.log_base, value) if site.base.log_base else 0.0
        return xp.concat([statistics, (xp.zeros_like(statistics[:, 0]) + base)[:, None]], axis=1).reshape(
            *x.shape[:-1], -1
        )


def _products(statistics: Array, natural: Array) -> Array:
    """Log densities by node and density, from statistics of shape (nodes, densities or 1, size + 1)."""
    slopes, base = statistics[..., :-1], statistics[..., -1]
    return (slopes[:, 0] @ natural.T if slopes.shape[1] == 1 else (slopes * natural).sum(-1)) + base
