"""The density of one site's whole value, for many chains that each have their own parameters."""

from collections.abc import Callable
from functools import cached_property
from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Arrays, Function, Values
from sm_ppl.densities.base import Part
from sm_ppl.samplers.space import Space
from sm_ppl.supports import Circular, Real
from sm_ppl.tracing.fields import dependent_block, is_field, local_support
from sm_ppl.tracing.program import Program, Run
from sm_ppl.tracing.site import Site

POINT = "point"
"""The one entry of a context that holds an unconstrained point."""

_CHUNK = 700_000
"""About the most numbers in the states of the chains that the back end takes at once."""

_MAX_CHAINS = 64

_DENSE = 8
"""About how many terms a density without a graph has for each value."""

_FAR = 1e3, 1e6
"""In standard deviations of the data, the two distances between which a proper density must not rise."""


class FieldTarget:
    """A field, or a single observation, which counts as one node without a graph. A plate of fields is one graph.

    A chain's state is a matrix with a row for each node, and its context is a dict that sets its parameters.

    Parameters
    ----------
    run : Run
        At generic values of the parameters.
    run_of : callable
        Gives the run for one context.

    Attributes
    ----------
    data : ndarray
        The site's value as a state, with anything in its `gaps`.
    size : int
        About the work of one evaluation, in terms.
    chunk : int
        The number of chains that the back end takes at once.
    """

    def __init__(self, run: Run, name: str, run_of: Callable[[Values], Run]) -> None:
        self.run, self.name, self.run_of, self.backend = run, name, run_of, run.program.backend
        site, self.label = run.sites[name], f"Site '{name}'"
        self.support, event = local_support(run, name, run.program.probe(1))
        self.shape, self.width = tuple(site.value.shape), prod(event)
        self.data = self.backend.numpy(site.value).astype(float).reshape(-1, self.width)
        self.gaps = np.zeros(self.data.shape, bool)
        if site.kind == "observed":
            block = dependent_block(run, Part(name, ()), [], None)
            self.data, self.gaps = self.data if block.filled is None else block.filled, block.gaps(run)
        self.graph = site.base.graph.repeated(len(self.data) // site.base.graph.size) if is_field(site) else None
        # An angle moves as a real number, since the density has its period.
        self.periodic = self.support == Circular()
        self.space = Space(self.backend, Real() if self.periodic else self.support, self.width)
        self.size = self.data.size + self.graph.count * self.width // 2 if self.graph else _DENSE * self.data.size
        self.chunk = int(np.clip(2 ** np.floor(np.log2(_CHUNK / self.size)), 1, _MAX_CHAINS))

    @classmethod
    def of_points(cls, program: Program, name: str) -> "FieldTarget":
        return cls(program.probe(0), name, lambda context: program.at(context[POINT]))

    @cached_property
    def spread(self) -> np.ndarray:
        """A scale for each column."""
        return spread_of(self.data if self.graph else self.data.reshape(-1, 1)) * np.ones(self.width)

    def log_density(self, run: Run, x: Array) -> Array:
        site = run.sites[self.name]
        return self.backend.xp.sum(site.permitting(site.base.log_density, x.reshape(self.shape)))

    def of_position(self, context: Values, free: Array, discrete: Array) -> Array:
        """The log density in the coordinates of `space`."""
        x, log_jacobian = self.space.row(free, discrete)
        return self.log_density(self.run_of(context), x) + self.backend.xp.sum(log_jacobian + 0 * x[:, 0])

    def mapped(self, function: Function) -> Function:
        """Compile ``function(context, *arrays)`` of one chain, for NumPy arrays with the chains on the first axis."""
        return self.chunked(self.backend.compile(self.backend.vmap(function)))

    def chunked(self, function: Function) -> Function:
        """The same for a function that takes a `chunk` of chains."""
        backend = self.backend

        def call(context: Arrays, *arrays: np.ndarray) -> Any:
            count, found = len(next(iter(context.values()))), []
            for first in range(0, count, self.chunk):
                whole = first + self.chunk <= count
                index = slice(first, first + self.chunk) if whole else (first + np.arange(self.chunk)) % count
                own = {name: backend.feed(values[index]) for name, values in context.items()}
                found.append(function(own, *(backend.feed(array[index]) for array in arrays)))

            def joined(parts: Any) -> np.ndarray:
                parts = list(map(backend.numpy, parts))
                return (np.concatenate(parts) if len(parts) > 1 else parts[0])[:count]

            return tuple(map(joined, zip(*found, strict=True))) if isinstance(found[0], tuple) else joined(found)

        return call

    @cached_property
    def log_densities(self) -> Function:
        """Of each chain's context and state."""
        return self.mapped(lambda context, x: self.log_density(self.run_of(context), x))

    @cached_property
    def tables(self) -> Function:
        """The binary field in which each node has its position in one state, or else in another.

        From each chain's context and two positions, it gives the gain at each node for taking the second, and the
        further gain at each edge where both ends do.
        """

        def tables(context: Values, first: Array, second: Array) -> tuple[Array, Array]:
            free = self.space.free
            (x, before), (y, after) = (self.space.row(each[:, :free], each[:, free:]) for each in (first, second))
            gains, couplings = self.differences(self.run_of(context).sites[self.name], x, y)
            return gains + (after - before), couplings

        return self.mapped(tables)

    def differences(self, site: Site, x: Array, y: Array) -> tuple[Array, Array]:
        """`tables` for two states."""
        xp, field, x, y = self.backend.xp, site.base, x.reshape(self.shape), y.reshape(self.shape)

        def finite(terms: Array) -> Array:
            """A state that is ruled out becomes one that is never drawn."""
            return xp.where(terms > -np.inf, terms, -1e4)

        def differences() -> tuple[Array, Array]:
            neither, first, second, both = (finite(field.edge_terms(a, b)) for a, b in ((x, x), (y, x), (x, y), (y, y)))
            own = finite(field.node_terms(y)) - finite(field.node_terms(x))
            return field.onto_nodes(own, first - neither, second - neither), (both - first) - (second - neither)

        gains, couplings = site.permitting(differences)
        return gains.reshape(-1), couplings.reshape(-1)

    def states(self, context: Arrays, positions: np.ndarray) -> np.ndarray:
        if self.periodic:
            return (positions + np.pi) % (2 * np.pi) - np.pi
        if not self.space.free or self.support == Real():
            return positions
        return self._states(context, *self.space.split(positions))

    def rises(self, context: Arrays) -> np.ndarray:
        """Flags the contexts in which the density grows along some ray from the data, so that its mass is infinite."""
        count, (lower, upper) = len(next(iter(context.values()))), self.support.limits(self.width)
        found, x = np.zeros(count, bool), self.data
        if np.isfinite([lower, upper]).all() or not self.support.contains(self.backend, x + 0.0).all():
            return found
        some = np.isin(np.arange(len(x)), self.graph.colours[0])[:, None] if self.graph else x > x.mean()
        rays = np.ones(x.shape), (x - x.mean()) / self.spread, some + 0 * x, 2 * some - 1 + 0 * x
        for ray in [sign * each for each in rays for sign in (1, -1)]:
            ray = np.clip(ray, np.where(np.isinf(lower), -np.inf, 0), np.where(np.isinf(upper), np.inf, 0))
            states = [x + np.round(distance * ray) * np.ceil(self.spread) for distance in _FAR]
            if ray.any() and self.support.contains(self.backend, states[1]).all():
                near, far = (self.log_densities(context, np.broadcast_to(y, (count, *x.shape))) for y in states)
                found |= (far > near + 10) | (far == np.inf)
        return found

    @cached_property
    def _states(self) -> Function:
        return self.mapped(lambda _, free, discrete: self.space.row(free, discrete)[0])


def spread_of(x: np.ndarray) -> np.ndarray:
    """Each column's standard deviation, or one if it is constant, as a stand-in for data is."""
    return np.where(np.ptp(x, axis=0) > 0, x.std(0), 1.0)


def for_each(context: Arrays, count: int) -> Arrays:
    """One context, for so many chains."""
    return {name: np.broadcast_to(value, (count, *np.shape(value))) for name, value in context.items()}
