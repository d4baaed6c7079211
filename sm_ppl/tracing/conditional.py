"""A block's density at fixed parameters, as a function that takes any batch of points."""

from collections.abc import Mapping
from contextlib import suppress
from copy import copy
from math import prod

import numpy as np

from sm_ppl.backends import Array, Backend, Function
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports.kinds import is_distribution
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
    """

    def __init__(self, run: Run, block: Block) -> None:
        self.whole, self.run, self.block, self.backend = run, run, block, run.program.backend
        self.batch_shape: tuple[int, ...]
        self.points = self.backend.numpy(block.rows(run).x)
        # One row of the model serves every point; failing that, points are packed into whole data sets.
        single = self._first_row()
        if single is None and block.summed:
            raise ScoreMatchingError(
                f"{block.label} has a factor that is summed over rows, so single rows have no density. Give "
                "the factor one value for each row."
            )
        self.run = single or run
        shared = single is not None or self._is_shared()
        self.batch_shape = () if shared else block.row_shape(run)

    @property
    def like(self) -> Array:
        """An array on the device that the density lives on."""
        return self.block.rows(self.run).x

    @property
    def normalized(self) -> bool:
        """Whether it is an ordinary distribution of the host. The sine model's constant is wrong if bimodal."""
        site = self.run.sites.get(self.block.parts[0].name)
        ordinary = site is not None and not self.block.factors and not site.unnormalized
        return ordinary and not any(is_distribution(layer, "SineBivariateVonMises") for layer in site.layers())  # type: ignore[union-attr]

    def at(self, values: Mapping[str, Array]) -> "Conditional":
        """The density at other values of the parameters. Which rows share one stays as it was found."""
        if not values:
            return self
        moved = copy(self)
        moved.run = self.run.program.run(values)
        return moved

    def log_density(self, x: Array) -> Array:
        """The log densities of points of shape ``(..., *batch_shape, width)``."""
        xp, size = self.backend.xp, prod(self.block.row_shape(self.run))
        flat = xp.reshape(x, (-1, x.shape[-1]))
        padding = xp.broadcast_to(flat[:1], (-len(flat) % size, flat.shape[1]))
        packed = xp.reshape(xp.concat([flat, padding]) if len(padding) else flat, (-1, size, flat.shape[1]))
        values = self.backend.vmap(self.block.log_density(self.run, masked=False))(packed)
        return xp.reshape(xp.reshape(values, (-1,))[: len(flat)], x.shape[:-1])

    def score(self, x: Array) -> Array:
        return self.backend.grad(self.log_density)(x)

    def _scores(self, run: Run) -> np.ndarray:
        """How each row's log density changes between a few points, without the masked rows."""
        backend, (x, count) = self.backend, self.block.rows(run)
        function = self.block.log_density(run, masked=False)
        function = backend.on_numpy(backend.compile(backend.grad(function) if self.block.summed else function))
        points = self.points[np.linspace(0, len(self.points) - 1, 8).astype(int)]
        points = self.block.support.near(backend, points, np.random.default_rng(0))
        values = np.stack([function(np.broadcast_to(point, x.shape)) for point in points], 1)
        return (values - values[:, :1] * (not self.block.summed))[backend.numpy(count) > 0]

    def _is_shared(self) -> bool:
        scores = self._scores(self.run)
        return _agree(scores, scores[:1])

    def _first_row(self) -> Run | None:
        """The model on one row of its arguments, if that has the density of every row."""
        program, rows = self.run.program, self.block.row_shape(self.run)
        if prod(rows) == 1:
            return self.run
        first = int(np.argmax(self.backend.numpy(self.block.rows(self.run).count) > 0))
        index = tuple(slice(i, i + 1) for i in np.unravel_index(first, rows))
        arrays = {name: a[index] for name, a in program.arguments.arrays.items() if a.shape[: len(rows)] == rows}
        # The model may hold its data or the number of rows itself, and then fails or keeps its rows.
        with suppress(ScoreMatchingError), program.explaining("One row"):
            run = program.with_arrays(arrays).run(self.run.values)
            if prod(self.block.row_shape(run)) == 1 and _agree(self._scores(self.run), self._scores(run)):
                return run
        return None


class Standalone(Conditional):
    """A density that no program stands behind, from two functions of a matrix of rows."""

    like = None

    def __init__(
        self, backend: Backend, block: Block, points: np.ndarray, log_density: Function, score: Function
    ) -> None:
        self.backend, self.block, self.points, self.batch_shape = backend, block, points, ()
        self._log_density, self._score = log_density, score

    def log_density(self, x: Array) -> Array:
        return self._log_density(x.reshape(-1, x.shape[-1])).reshape(x.shape[:-1])

    def score(self, x: Array) -> Array:
        return self._score(x.reshape(-1, x.shape[-1])).reshape(x.shape)


def density_of(run: Run, block: Block) -> Conditional | None:
    """None where rows have no density of their own, or one over only some of their columns."""
    kept = run.program.backend.numpy(True if (mask := block.kept(run)) is None else mask)
    with suppress(ScoreMatchingError):
        return Conditional(run, block) if not kept.ndim or (kept == kept[:, :1]).all() else None
    return None


def _agree(a: np.ndarray, b: np.ndarray) -> bool:
    return np.allclose(a, b, rtol=1e-8, atol=1e-9 * np.nanmax(np.abs(b), initial=0), equal_nan=True)
