"""Blocks whose log density is linear in a vector of natural parameters."""

from abc import ABC, abstractmethod
from contextlib import suppress
from math import prod

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.densities.unnormalized import ExponentialFamilyBase
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import Conditional, density_of
from sm_ppl.tracing.program import Run


class Linear(ABC):
    """A view of a block as an exponential family with `size` natural parameters.

    Attributes
    ----------
    portable : bool
        Whether `log_density` takes any rows, and natural parameters for each.
    """

    size: int
    portable = True

    def __init__(self, run: Run, block: Block) -> None:
        self.run, self.block, self.backend = run, block, run.program.backend

    @abstractmethod
    def natural(self, run: Run) -> Array:
        """The natural parameters of a run."""

    @abstractmethod
    def log_density(self, natural: Array) -> Function:
        """As `Block.log_density`."""


class Declared(Linear):
    """An ``ExponentialFamily`` whose rows share their parameters. It takes any number of rows."""

    def __init__(self, run: Run, block: Block) -> None:
        super().__init__(run, block)
        self.name = block.parts[0].name
        self.family = run.sites[self.name].base
        self.size = self.family.natural.shape[-1]

    @classmethod
    def find(cls, run: Run, block: Block) -> "Declared | None":
        part, program = block.parts[0], run.program
        family = run.sites[part.name].base if part.is_site and not block.factors else None
        if not isinstance(family, ExponentialFamilyBase) or prod(family.natural.shape[:-1]) != 1:
            return None
        views = cls(run, block), cls(program.probe(1), block)
        natural, x = (
            program.backend.array(np.random.default_rng(0).normal(size=views[0].size)),
            block.rows(run).x,
        )

        def probe() -> tuple[Array, ...]:
            return *(view.log_density(natural)(x[-16:]) for view in views), views[0].log_density(natural)(x[-1:])

        # The statistics and the base measure may close over latents or covariates.
        with suppress(ScoreMatchingError), program.explaining("A few rows"):
            ours, theirs, alone = program.backend.on_numpy(program.backend.compile(probe))()
            if alone.shape == (1,) and np.allclose(ours, theirs, rtol=1e-12, atol=0, equal_nan=True):
                return views[0]
        return None

    def natural(self, run: Run) -> Array:
        return self.backend.array(run.sites[self.name].base.natural).reshape(-1)

    def log_density(self, natural: Array) -> Function:
        return lambda x: self.backend.evaluate(
            self.family.log_density_at, self.block.split(x, (len(x),))[self.name], natural
        )


class InValues(Linear):
    """Any block, on the hypothesis that it is linear in the constrained values of the parameters."""

    portable = False

    def __init__(self, run: Run, block: Block) -> None:
        super().__init__(run, block)
        self.shapes = {name: tuple(value.shape) for name, value in run.values.items()}
        self.size = sum(map(prod, self.shapes.values()))

    def natural(self, run: Run) -> Array:
        return self.backend.xp.concat([run.values[name].reshape(-1) for name in self.shapes])

    def split(self, natural: Array) -> dict[str, Array]:
        ends = np.cumsum([prod(shape) for shape in self.shapes.values()]).tolist()
        places = zip(self.shapes.items(), ends, strict=True)
        return {name: natural[end - prod(shape) : end].reshape(shape) for (name, shape), end in places}

    def log_density(self, natural: Array) -> Function:
        return self.block.log_density(self.run.program.run(self.split(natural)))


class Shared(InValues):
    """The same, where all rows have one density, which the model gives for a single row."""

    portable = True
    density: Conditional

    @classmethod
    def find(cls, run: Run, block: Block) -> "Shared | None":
        density = density_of(run, block)
        if density is None or prod(block.row_shape(density.run)) > 1:
            return None
        view = cls(run, block)
        view.density = density
        return view

    def log_density(self, natural: Array) -> Function:
        def one(natural: Array, row: Array) -> Array:
            run = self.density.at(self.split(natural)).run
            return self.block.log_density(run, masked=False)(row[None]).reshape(())

        xp = self.backend.xp
        return lambda x: self.backend.vmap(one)(xp.broadcast_to(natural, (len(x), self.size)), x)
