"""An unnormalized distribution inside a site: a mixture's components, independent columns, or a prior."""

from contextlib import suppress
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array
from sm_ppl.densities.unnormalized import permitted
from sm_ppl.errors import ModelError, ScoreMatchingError
from sm_ppl.shortcuts import agree
from sm_ppl.supports import Real, parse_support
from sm_ppl.supports.frames import Ends, Frame
from sm_ppl.supports.parse import is_interval
from sm_ppl.tracing.conditional import knows_normalizer
from sm_ppl.tracing.program import Run, leaf_key
from sm_ppl.tracing.site import Site
from sm_ppl.tracing.views import Titled, View

_SPREAD_POINTS = 64


class Leaf(View):
    """One of `Site.leaves`, with a density for each entry of its parameters' batch.

    Parameters
    ----------
    value : array, optional
        The site's value, with any gaps filled.
    every : bool, optional
        Whether each value that the site holds gets a density, even if they share one.

    Attributes
    ----------
    shape, full_shape : tuple of int
        The batch of distinct densities, and the batch of values that it broadcasts to.
    is_prior : bool
        Whether the site is a latent that is being estimated.
    follows : bool
        Whether points are offsets from the latent's own value. A prior has no data to centre a grid on, and a grid
        around any plausible value resolves it.
    """

    def __init__(self, run: Run, name: str, index: int, value: Array = None, every: bool = False) -> None:
        self.run = self.whole = run
        self.backend, self.name, self.index, site = run.program.backend, name, index, run.sites[name]
        backend, leaf, self.event = self.backend, site.leaves[index], tuple(site.leaves[index].event_shape)
        self.is_prior, width = any(each.name == name for each in run.program.parameters), prod(self.event)
        given = backend.numpy(self._given(value))
        self.full_shape = np.broadcast_shapes(given.shape[: given.ndim - len(self.event)], tuple(leaf.batch_shape))
        hull, ends = parse_support(backend, leaf.declared_support, self.event), self._ends(self.full_shape)
        self.follows = self.is_prior and width == 1 and is_interval(leaf.declared_support)
        moving = self._moving()
        self.frame = Frame.on_the_line(1) if self.follows else Frame.find(backend, ends, moving, hull.discrete(width))
        support = Real() if self.follows else self.frame.support(hull) if self.frame else hull
        x = np.broadcast_to(given, (*self.full_shape, *self.event)).reshape(-1, width)
        z = backend.numpy(self.frame.from_data(backend, ends, backend.array(x))) if self.frame else x
        inside = support.contains(backend, z) & ((x != 0).all(1) | (not site.inflated) | support.discrete(width).all())
        z = np.where(
            inside[:, None], z, np.resize(z[inside], z.shape) if inside.any() else support.typical(backend, width)
        )
        self.block = Titled.of(f"The {'prior' if self.is_prior else 'components'} of site '{name}'", support, width)  # type: ignore[assignment]
        self.points = z
        self.shape = self.full_shape if every else self._distinct_shape()
        self.centred = self.follows or (self.shape == self.full_shape and len(z) > 1 and not self.is_prior)
        if self.follows:
            z = np.zeros((prod(self.shape), 1))
        elif self.is_prior:
            free = support.to_free(z[:1])
            free = free + np.random.default_rng(0).standard_normal((_SPREAD_POINTS, free.shape[1]))
            z = backend.numpy(support.from_free(backend, backend.array(free))[0])
        super().__init__(self, self.block, z, prod(self.shape))

    @property
    def has_closed_form(self) -> bool:  # type: ignore[override]
        return knows_normalizer(self._leaf)

    @property
    def owners(self) -> np.ndarray:
        """The number of each value's density."""
        return np.broadcast_to(np.arange(prod(self.shape)).reshape(self.shape), self.full_shape).ravel()

    def key(self, fact: str) -> str:
        return leaf_key(self.name, self.index, fact)

    def log_mass(self, run: Run) -> Array:
        family: Any = run.sites[self.name].leaves[self.index]
        return self.backend.xp.broadcast_to(family.log_normalizer(), self.shape).reshape(-1)

    def log_density(self, x: Array) -> Array:
        backend, xp, ends = self.backend, self.backend.xp, self._ends(self.shape)
        z = x.reshape((-1, prod(self.shape), x.shape[-1]))
        if self.follows:
            own = xp.broadcast_to(self._given(None), (*self.full_shape, *self.event))
            own = own[tuple(slice(size) for size in self.shape)].reshape(-1, 1)
            z = z + self.frame.from_data(backend, ends, own)  # type: ignore[union-attr]
        z, extra = self.frame.to_data(backend, ends, z) if self.frame else (z, None)
        found = backend.vmap(self._raw)(z.reshape((-1, *self.shape, *self.event))).reshape(x.shape[:-1])
        return found if extra is None else found + xp.sum(extra, axis=-1).reshape(x.shape[:-1])

    def to_data(self, z: Array) -> Array:
        return self.frame.to_data(self.backend, self._ends(self.shape), z)[0] if self.frame else z

    def keeps_batch_apart(self) -> bool:
        """Whether each entry's log density reads that entry alone."""
        rng, shape = np.random.default_rng(0), self.full_shape
        first = self._values(self.points[rng.integers(len(self.points), size=prod(shape))])
        other = self._values(self.points[rng.integers(len(self.points), size=prod(shape))])
        chosen = rng.random(shape) < 0.5
        mixed = np.where(chosen.reshape(shape + (1,) * len(self.event)), first, other)
        a, b, c = (self.backend.numpy(self._raw(self.backend.array(x))) for x in (first, other, mixed))
        return a.shape == shape and agree(c, np.where(chosen, a, b))

    @property
    def _leaf(self) -> Any:
        return self.run.sites[self.name].leaves[self.index]

    def _raw(self, value: Array) -> Array:
        with permitted({}):
            return self.run.sites[self.name].evaluate(self._leaf.log_prob, value)

    def _given(self, value: Array) -> Array:
        """What the wrappers hand on of the site's value."""
        site = self.run.sites[self.name]
        inputs = site.of_leaf(self.index).inputs
        inputs.clear()
        site.log_prob(self.backend, value, masked=False)
        return max(inputs, key=lambda each: prod(each.shape))

    def _ends(self, shape: tuple[int, ...], run: Run | None = None) -> Ends:
        leaf = (run or self.run).sites[self.name].leaves[self.index]
        return Ends.by_row(self.backend, leaf.declared_support, shape, self.event)

    def _moving(self) -> np.ndarray:
        """Bounds that are computed may differ at other values of the parameters, even if those are held now."""
        own = self._leaf.declared_support
        ends = [getattr(own, side, None) for side in ("lower_bound", "upper_bound")]
        computed = any(map(self.backend.is_array, ends)) and not getattr(own, "is_discrete", False)
        return np.full(prod(self.event), computed)

    def _values(self, z: np.ndarray) -> np.ndarray:
        if self.frame:
            z = self.backend.numpy(
                self.frame.to_data(self.backend, self._ends(self.full_shape), self.backend.array(z))[0]
            )
        return z.reshape((*self.full_shape, *self.event))

    def _distinct_shape(self) -> tuple[int, ...]:
        """What one point broadcasts to, against the parameters, covariates and bounds that the density closes over."""
        backend, table = self.backend, self._values(self.points)
        one = table[(slice(1),) * len(self.full_shape)]
        if (self.frame and self.frame.by_row and not self.follows) or _is_by_row(self.block.support):
            return self.full_shape
        # A density may take no other number of rows.
        with suppress(ModelError), self.run.program.explaining("One point"):
            few, many = (backend.numpy(self._raw(backend.array(x))) for x in (one, np.broadcast_to(one, table.shape)))
            bounds = [
                end.shape[: max(end.ndim - len(self.event), 0)]
                for end in Ends.of(backend, self._leaf.declared_support)[:2]
            ]
            if few.ndim == many.ndim and all(a in (1, b) for a, b in zip(few.shape, many.shape, strict=True)):
                shape = np.broadcast_shapes(few.shape, *bounds)
                return shape if agree(np.broadcast_to(few, many.shape), many) else self.full_shape
        return self.full_shape


def _is_by_row(support: Any) -> bool:
    return bool(getattr(support, "rows", ()))


def find_leaves(run: Run, name: str, value: Array = None) -> list[Leaf] | None:
    """Those of a site. None if they are not independent along their batch, which a site that mixes them needs."""
    with run.program.explaining(f"Site '{name}'"):
        leaves = [Leaf(run, name, index, value) for index in range(len(run.sites[name].leaves))]
        if all(leaf.keeps_batch_apart() for leaf in leaves):
            return leaves
        if run.sites[name].mixes or run.sites[name].kind == "latent":
            raise ScoreMatchingError(
                "log_density must give each entry of its batch a value that depends on that entry alone. Broadcast the "
                "parameters against the values, and put what belongs together in event_shape."
            )
    return None


def has_leaves_by_row(run: Run, site: Site, rows: tuple[int, ...]) -> bool:
    """Whether the normalizer of any of its leaves has an axis for the rows."""
    return any(prod(leaf.shape[: len(rows)]) > 1 for leaf in find_leaves(run, site.name) or [])
