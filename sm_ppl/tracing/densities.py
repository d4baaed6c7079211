"""A block of a model as a density: as the model writes it, or in the parameters that it is linear in."""

from abc import abstractmethod
from collections.abc import Mapping
from contextlib import suppress
from math import prod

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.densities.base import Context, Density
from sm_ppl.densities.unnormalized import ExponentialFamilyBase
from sm_ppl.errors import ModelError
from sm_ppl.supports import Integers
from sm_ppl.tracing.blocks import Block
from sm_ppl.tracing.conditional import density_of
from sm_ppl.tracing.program import Run


class ModelDensity(Density):
    """The block as the model computes it. Its parameters are a `Run`, which has met its covariates already."""

    layout: Block

    def __init__(self, run: Run, block: Block) -> None:
        self.run, self.layout, self.backend = run, block, run.program.backend
        self.has_values = all(getattr(run.sites[name].base, "has_values", True) for name in block.terms)
        self.noise_conditional = all(getattr(run.sites[name].base, "at_noise", None) for name in block.terms)

    def log_density(self, params: Run, x: Array, context: Context) -> Array:
        return self.layout.log_density(params, sigma=context.sigma)(x)


class Natural(ModelDensity):
    """The block as a function of one vector of `size` parameters. If `standalone`, each row may have its own."""

    size: int

    @abstractmethod
    def natural(self, run: Run) -> Array:
        """The vector, for a run of the model."""


class Declared(Natural):
    """An ``ExponentialFamily`` whose rows share their natural parameters."""

    standalone = True

    def __init__(self, run: Run, block: Block) -> None:
        super().__init__(run, block)
        self.name = block.parts[0].name
        self.size, support = run.sites[self.name].base.natural.shape[-1], block.support
        # A step in one column must leave the others where they are, and all columns have as many neighbours.
        if support.coordinatewise and (isinstance(support, Integers) or not support.discrete(block.width).any()):
            self.pairwise = run.sites[self.name].base.pairwise

    @classmethod
    def find(cls, run: Run, block: Block) -> "Declared | None":
        return cls(run, block) if declared_family(run, block, shared=True) else None

    def natural(self, run: Run) -> Array:
        return self.backend.array(run.sites[self.name].base.natural).reshape(-1)

    def log_density(self, params: Array, x: Array, context: Context) -> Array:
        site = self.run.sites[self.name]
        return site.evaluate(site.base.log_density_at, self.layout.split(x, (len(x),))[self.name], params)

    def statistics(self, x: Array) -> Array:
        site = self.run.sites[self.name]
        return self.backend.floating(site.evaluate(site.base.statistics, self.layout.split(x, (len(x),))[self.name]))


class InValues(Natural):
    """Any block, in the constrained values of the model's parameters."""

    def __init__(self, run: Run, block: Block) -> None:
        super().__init__(run, block)
        self.size = len(self.natural(run))

    def natural(self, run: Run) -> Array:
        return flattened(self.backend, {name: run.values[name] for name in self.run.values})

    def log_density(self, params: Array, x: Array, context: Context) -> Array:
        run = self.run.program.with_arrays(context.covariates).run(unflattened(params, self.run.values))
        return super().log_density(run, x, context)


class Shared(InValues):
    """The same, where all rows have one density, which the model gives for a single row."""

    standalone = True

    @classmethod
    def find(cls, run: Run, block: Block) -> "Shared | None":
        density = density_of(run, block)
        return cls(density.run, block) if density and prod(block.row_shape(density.run)) == 1 else None

    def log_density(self, params: Array, x: Array, context: Context) -> Array:
        def one(natural: Array, row: Array) -> Array:
            run = self.run.program.run(unflattened(natural, self.run.values))
            return self.layout.log_density(run, masked=False)(row[None]).reshape(())

        return self.backend.vmap(one)(self.backend.xp.broadcast_to(params, (len(x), self.size)), x)


def declared_family(run: Run, block: Block, shared: bool = False) -> ExponentialFamilyBase | None:
    """The block's family, if it is proved that its statistics and base measure read no parameter and no covariate.

    With `shared`, only one whose rows have the same natural parameters.
    """
    part, program, backend = block.parts[0], run.program, run.program.backend
    family = run.sites[part.name].base if part.is_site and not (block.factors or block.frame or block.pinned) else None
    if not isinstance(family, ExponentialFamilyBase) or (shared and prod(family.natural.shape[:-1]) != 1):
        return None
    natural, row, shapes = backend.array(np.ones(family.natural.shape[-1])), block.rows(run).x[:1], []

    def on_one_row(point: Array) -> Array:
        value = Declared(program.at(point), block).log_density(natural, row, Context())
        shapes.append(tuple(value.shape))
        return value

    # Covariates of all the rows either fail to broadcast against one row, or widen its result.
    with suppress(ModelError), program.explaining("One row"):
        if backend.has_degree(on_one_row, backend.array(program.near(program.start, 0)), 0) and shapes[0] == (1,):
            return family
    return None


def flattened(backend: Backend, values: Mapping[str, Array]) -> Array:
    return backend.xp.concat([value.reshape(-1) for value in values.values()])


def unflattened(vector: Array, like: Mapping[str, Array]) -> dict[str, Array]:
    ends = np.cumsum([prod(value.shape) for value in like.values()]).tolist()
    places = zip(like.items(), ends, strict=True)
    return {name: vector[end - prod(value.shape) : end].reshape(value.shape) for (name, value), end in places}
