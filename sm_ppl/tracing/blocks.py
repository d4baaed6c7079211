"""A block is data that shares one density for each row, flattened to a matrix of rows and coordinates."""

from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.densities.base import Layout, Part
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.site import Site


class Rows(NamedTuple):
    """A block's data, and how many times each row counts: zero if it is masked."""

    x: Array
    count: Array


@dataclass(frozen=True)
class Block(Layout):
    """One or more scored variables of a model, and the factors that depend on them."""

    factors: tuple[str, ...] = ()

    @property
    def terms(self) -> list[str]:
        """The sites whose log densities add up to the block's."""
        return [*(part.name for part in self.parts if part.is_site), *self.factors]

    def values(self, run: Run) -> dict[str, Array]:
        backend, arrays = run.program.backend, run.program.arguments.arrays
        found = {p.name: run.sites[p.name].value if p.is_site else arrays[p.name] for p in self.parts}
        return {name: backend.floating(backend.array(value)) for name, value in found.items()}

    def row_shape(self, run: Run) -> tuple[int, ...]:
        part = self.parts[0]
        shape = (run.sites[part.name].value if part.is_site else run.program.arguments.arrays[part.name]).shape
        return tuple(shape[: len(shape) - len(part.event_shape)])

    def kept(self, run: Run) -> Array:
        """Which entries are not masked, as a matrix, or None if all count."""
        xp, rows = run.program.backend.xp, self.row_shape(run)
        sites = [run.sites[name] for name in self.terms]
        if all(site.mask is None for site in sites):
            return None

        def spread(site: Site, part: Part) -> Array:
            shape = (*rows, *part.event_shape)
            mask = run.program.backend.array(True if site.mask is None else site.mask)
            if site.name == part.name:
                return xp.broadcast_to(mask, shape)
            by_row = _by_row(xp, xp.any, mask, site, rows)
            return xp.broadcast_to(xp.reshape(by_row, (*rows, *[1] * len(part.event_shape))), shape)

        def entries(part: Part) -> Array:
            own = [site for site in sites if site.kind == "factor" or site.name == part.name]
            has_density = reduce(or_, [spread(site, part) for site in own if not site.flat])
            return reduce(and_, [spread(site, part) for site in own if site.flat], has_density)

        return xp.reshape(self.join(xp, {part.name: entries(part) for part in self.parts}), (prod(rows), -1))

    def is_partly_masked(self, run: Run) -> bool:
        """Whether some row has both entries that count and entries that do not."""
        kept = self.kept(run)
        return kept is not None and bool(run.program.backend.numpy(kept != kept[:, :1]).any())

    def rows(self, run: Run) -> Rows:
        """The data, with masked entries, which may hold anything, replaced by the first that counts."""
        backend, shape = run.program.backend, self.row_shape(run)
        xp, lead = backend.xp, self.lead(run)
        x = xp.reshape(self.join(xp, self.values(run)), (prod(shape), -1))
        count = _by_row(xp, xp.mean, backend.floating(backend.array(lead.scale)), lead, shape)
        kept = self.kept(run)
        if kept is None:
            return Rows(x, count)
        first = xp.take_along_axis(x, xp.argmax(backend.floating(kept), axis=0)[None], axis=0)
        return Rows(xp.where(kept, x, xp.where(xp.isfinite(first), first, 0.5)), count * xp.any(kept, axis=-1))

    def lead(self, run: Run) -> Site:
        """The term whose scale weighs the rows."""
        return next(run.sites[name] for name in self.terms if not run.sites[name].flat)

    def log_density(self, run: Run, masked: bool = True, sigma: Array = None) -> Function:
        """The log density of each row, as a function of the data matrix.

        Without `masked`, a row that is left out of the fit has the density that it would have had. `sigma` is for a
        noise-conditional site.
        """
        xp, rows = run.program.backend.xp, self.row_shape(run)
        # Among several terms, masks choose which apply to a row.
        masked = masked or sum(not run.sites[name].flat for name in self.terms) > 1

        def log_density(x: Array) -> Array:
            values = self.split(x, rows)
            if sigma is not None:
                site = self.lead(run)
                return site.evaluate(site.base.at_noise, values[site.name], sigma)
            data = {p.name: values[p.name] for p in self.parts if p.is_site}
            arrays = {p.argument: values[p.name] for p in self.parts if p.argument}
            # Only factors follow the argument. A distribution that reads it treats it as a covariate.
            sites = (run.program.run(run.values, data) if len(self.parts) > 1 else run).sites
            moved = run.program.run(run.values, data, arrays).sites if self.factors else {}
            lead, total = self.lead(run), 0.0
            for name in self.terms:
                site = moved[name] if name in self.factors else sites[name]
                if not site.flat:
                    term = site.log_prob(run.program.backend, values.get(name), masked)
                    term = term if name == lead.name else term * (site.scale / lead.scale)
                    total = total + (xp.sum(term) if self.summed else xp.sum(term.reshape(len(x), -1), axis=-1))
            return total

        return log_density


def _by_row(xp: Any, reduction: Function, array: Array, site: Site, rows: tuple[int, ...]) -> Array:
    """One value for each row, from an array that broadcasts against a site's batch."""
    if array.ndim:
        shape = site.shape if array.ndim > len(site.distribution.batch_shape) else site.distribution.batch_shape
        array = xp.broadcast_to(array, np.broadcast_shapes(array.shape, tuple(shape)))
    if prod(array.shape) == 1:
        return xp.broadcast_to(xp.reshape(array, ()), (prod(rows),))
    return reduction(xp.reshape(array, (prod(rows), -1)), axis=-1)
