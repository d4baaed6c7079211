"""A block's density at fixed parameters, as a function that takes any batch of points."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from functools import cached_property
from math import prod
from typing import Any, Self

import numpy as np

from sm_ppl.backends import Array, Backend, Function, Values
from sm_ppl.backends.linalg import bucket
from sm_ppl.densities.base import Context, Density
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.shortcuts import Shortcut, agree
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.program import Run


class Conditional:
    """One density that all rows share, or else a batch with one for each row.

    Attributes
    ----------
    batch_shape : tuple
        The shape of the batch, which is empty for a shared density.
    points : ndarray
        The data that the model was given, as a matrix. Chains start from it.
    centred : bool
        Whether each density has one of `points` to itself, on which its nodes can be centred.
    """

    centred = False

    def __init__(self, run: Run, block: Block, others: Sequence[Values] = ()) -> None:
        """Rows share a density only if they do so in `run` and at each of the `others` values of the parameters."""
        self.whole, self.block, self.backend = run, block, run.program.backend
        self.points = self.backend.numpy(block.rows(run).x)
        self.batch_shape: tuple[int, ...] = ()
        # One row of the model serves every point; failing that, points are packed into whole data sets.
        sharing = (self.backend.plan.allows(Shortcut.SHARED_DENSITY) and not block.pinned) or block.summed
        for candidate in [self._first_row(), None if block.summed else run] if sharing else []:
            if candidate is not None:
                self.run = candidate
                self.__dict__.pop("_shared_and_own", None)
                if self.is_right_at([run.values, *others]):
                    return
        block.require_rows()
        self.run, self.batch_shape, self.centred = run, block.row_shape(run), len(self.points) > 1

    def unshared(self) -> "Conditional":
        """With a density for each row, even if they are equal."""
        every = copy(self)
        every.run, every.batch_shape, every.centred = self.whole, self.block.row_shape(self.whole), True
        vars(every).pop("_compiled", None)
        return every

    @property
    def takes_one_row(self) -> bool:
        """Whether it is one density, which the model gives for a single row and so for any number of points."""
        return type(self) is Conditional and not self.batch_shape and prod(self.block.row_shape(self.run)) == 1

    @property
    def like(self) -> Array:
        """An array on the device that the density lives on."""
        return self.block.rows(self.run).x

    @property
    def normalized(self) -> bool:
        """Whether it is a distribution that the host has normalized, on the support that the host gives it."""
        return is_normalized(self.run, self.block)

    @property
    def has_closed_form(self) -> bool:
        part = self.block.parts[0]
        if self.normalized or not _is_lone_site(self.run, self.block):
            return self.normalized
        family = self.run.sites[part.name].base
        return knows_normalizer(family) and tuple(family.event_shape) == part.event_shape

    def log_mass(self, run: Run) -> Array:
        """The closed form, for each row of a run of the model on any rows."""
        family = run.sites[self.block.parts[0].name].base
        if self.normalized:
            return self.backend.array(np.zeros(1))
        return self.backend.xp.broadcast_to(family.log_normalizer(), self.block.row_shape(run)).reshape(-1)

    def to_data(self, z: Array) -> Array:
        """Points of the block's support, as values of its sites."""
        return self.block.to_data(self.run, z)[0] if self.block.frame else z

    def of_data(self, x: Array) -> Array:
        """`log_density`, of values of its sites."""
        if not self.block.frame:
            return self.log_density(x)
        flat = x.reshape((-1, prod(self.batch_shape), x.shape[-1]))
        z, xp = self.block.from_data(self.run, flat), self.backend.xp
        inside = xp.all(self.block.frame.contains(self.backend, self.block.ends(self.run), flat), axis=-1)
        found = self.log_density(z) - xp.sum(self.block.to_data(self.run, z)[1], axis=-1)
        return xp.where(inside, found, -np.inf).reshape(x.shape[:-1])

    def at(self, values: Mapping[str, Array]) -> Self:
        """The density at other values of the parameters. Which rows share one stays as it was found."""
        return self.of_run(self.run.program.run(values)) if values else self

    def of_run(self, run: Run) -> Self:
        """The density in another run of the same program."""
        moved = copy(self)
        moved.run = run
        for compiled in ("_compiled", "_shared_and_own"):
            moved.__dict__.pop(compiled, None)
        return moved

    def log_density(self, x: Array) -> Array:
        """The log densities of points of shape ``(..., *batch_shape, width)``."""
        xp, size = self.backend.xp, prod(self.block.row_shape(self.run))
        flat = xp.reshape(x, (-1, x.shape[-1]))
        padding = xp.broadcast_to(flat[:1], (-len(flat) % size, flat.shape[1]))
        packed = xp.reshape(xp.concat([flat, padding]) if len(padding) else flat, (-1, size, flat.shape[1]))
        values = self.backend.vmap(self.block.log_density(self.run, masked=False))(packed)
        return xp.reshape(xp.reshape(values, (-1,))[: len(flat)], x.shape[:-1])

    def at_nodes(self, points: Array) -> Array:
        """`log_density` by point and density, for points of shape (points, densities or 1, width)."""
        shape = len(points), prod(self.batch_shape), points.shape[2]
        return self.log_density(self.backend.xp.broadcast_to(points, shape))

    def score(self, x: Array) -> Array:
        return self.backend.grad(self.of_data)(x)

    def tabulate(self, values: Values, points: np.ndarray) -> np.ndarray:
        """`at_nodes` at `values`, in NumPy."""
        backend, rows = self.backend, prod(self.batch_shape)

        def of_chunk(x: np.ndarray) -> np.ndarray:
            return backend.numpy(self._compiled(dict(values), backend.feed(np.repeat(x, rows // x.shape[1], 1))))

        return in_chunks(backend, of_chunk, points, rows * self.block.width)

    @cached_property
    def _compiled(self) -> Function:
        return self.backend.compile(lambda values, x: self.at(values).log_density(x))

    def is_right_at(self, values: Sequence[Values]) -> bool:
        """Whether this is each row's own density, up to a constant, at the row itself and at a few other points."""
        if self.batch_shape or len(self.points) == 1:
            return True
        backend, block, rng = self.backend, self.block, np.random.default_rng(0)
        compiled, order = self._shared_and_own, rng.permutation(len(self.points))
        counted = backend.numpy(block.rows(self.whole).count)[order] > 0
        some = self.points[np.linspace(0, len(order) - 1, 4).astype(int)]
        others = [*block.support.near(backend, some[1:], rng), *block.support.other(backend, some[:1], rng)]
        tables = [backend.array(np.broadcast_to(x, self.points.shape)) for x in (*others, self.points)]
        for each in values:
            found = np.array([list(map(backend.numpy, compiled(dict(each), x, backend.array(order)))) for x in tables])
            with np.errstate(invalid="ignore"):
                changes = (found if block.summed else found[1:] - found[0])[:, :, counted]
            if not agree(changes[:, 0], changes[:, 1]):
                return False
        return True

    @cached_property
    def _shared_and_own(self) -> Function:
        backend, block = self.backend, self.block

        def both(values: Values, x: Array, order: Array) -> tuple[Array, Array]:
            plain, shared = block.log_density(self.whole.program.run(values), masked=False), self.at(values).log_density
            if block.summed:
                plain, shared = backend.grad(plain), backend.grad(shared)
            # In another order, so that each point meets another row's covariates.
            return shared(x[order]), plain(x)[order]

        return backend.compile(both)

    def _first_row(self) -> Run | None:
        """The model on one row of its arguments, if it can take one."""
        rows = self.block.row_shape(self.whole)
        if prod(rows) == 1:
            return self.whole
        first = int(np.argmax(self.backend.numpy(self.block.rows(self.whole).count) > 0))
        return some_rows(self.whole, self.block, tuple(np.array([i]) for i in np.unravel_index(first, rows)))


def some_rows(whole: Run, block: Block, index: tuple[np.ndarray, ...]) -> Run | None:
    """The model on the rows that `index` names along each of their axes, if it can take them."""
    if block.pinned:
        return None
    rows, arrays = block.row_shape(whole), whole.program.arguments.arrays
    chosen = {name: array[np.ix_(*index)] for name, array in arrays.items() if array.shape[: len(rows)] == rows}
    # The model may hold its data or the number of rows itself, and then fails or keeps its rows.
    with suppress(ScoreMatchingError), whole.program.explaining("Some rows"):
        run = whole.program.with_arrays(chosen).run(whole.values)
        if block.row_shape(run) == tuple(map(len, index)):
            run.program.backend.try_out(block.log_density(run), block.rows(run).x)
            return run
    return None


class Standalone(Conditional):
    """A density that no program stands behind."""

    like = None

    def __init__(self, density: Density, params: Any, points: np.ndarray) -> None:
        self.backend, self.points, self.batch_shape = density.backend, points, ()
        self.block, self.density, self.params = density.layout, density, params  # type: ignore[assignment]

    def log_density(self, x: Array) -> Array:
        return self.density.log_density(self.params, x.reshape(-1, x.shape[-1]), Context()).reshape(x.shape[:-1])

    def score(self, x: Array) -> Array:
        return self.density.score(self.params, x.reshape(-1, x.shape[-1]), Context()).reshape(x.shape)


def density_of(run: Run, block: Block, others: Sequence[Values] = ()) -> Conditional | None:
    """None where rows have no density of their own, or one over only some of their columns."""
    if block.is_partly_masked(run) and not is_normalized(run, block):
        return None
    try:
        return Conditional(run, block, others)
    except ScoreMatchingError:
        if block.summed:
            return None
        raise


def is_normalized(run: Run, block: Block) -> bool:
    site = run.sites[block.parts[0].name] if _is_lone_site(run, block) else None
    known = site and all(site.of_leaf(index).log_mass is not None for index in range(len(site.leaves)))
    return bool(site and known and site.normalized)


def knows_normalizer(family: Any) -> bool:
    """A user's subclass may have another density than the one whose normalizer it inherits."""
    return hasattr(family, "log_normalizer") and type(family).__module__.startswith("sm_ppl.")


def _is_lone_site(run: Run, block: Block) -> bool:
    """Whether the block is one site, on that site's own support."""
    part = block.parts[0]
    if not part.is_site or block.factors:
        return False
    return not block.overrides or (
        not block.frame and run.sites[part.name].support(run.program.backend, part.event_shape) == part.support
    )


def in_chunks(backend: Backend, function: Function, points: np.ndarray, cost: int) -> np.ndarray:
    """Apply a function of points, where each needs `cost` numbers. Chunks have one of two sizes, to spare compiling."""
    most = max(1, backend.chunk // 2 // bucket(cost))
    size = min(most // 32 + 1, 2048) if len(points) < min(most, 32_768) / 2 else min(most, 32_768)
    found = None
    for first in range(0, len(points), size):
        own = function(points[np.arange(first, first + size) % len(points)])
        found = np.empty((len(points), *own.shape[1:]), own.dtype) if found is None else found
        found[first : first + size] = own[: len(points) - first]
    return np.asarray(found)
