"""A block is data that shares one density for each row, flattened to a matrix of rows and coordinates."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import reduce
from math import prod
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.errors import listed
from sm_ppl.supports import Support
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.site import Site


class Part(NamedTuple):
    """An observed site, an argument of the model, or one array that is both."""

    name: str
    event_shape: tuple[int, ...]
    is_site: bool = True
    argument: str | None = None
    support: Support | None = None


class Rows(NamedTuple):
    """A block's data, and how many times each row counts: zero if it is masked."""

    x: Array
    count: Array


@dataclass(frozen=True)
class Block:
    """One or more scored variables, and the factors that depend on them.

    Attributes
    ----------
    summed : bool
        Whether a factor is already summed over rows, so that only the total log density is known.
    """

    parts: tuple[Part, ...]
    factors: tuple[str, ...]
    support: Support
    summed: bool = False

    @property
    def label(self) -> str:
        return f"Site {listed([part.name for part in self.parts])}"

    @property
    def width(self) -> int:
        return sum(prod(part.event_shape) for part in self.parts)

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

    def join(self, xp: Any, values: Mapping[str, Array]) -> Array:
        """Put the parts side by side, each flattened, on the last axis."""
        flat = []
        for part in self.parts:
            value = values[part.name]
            batch = value.shape[: value.ndim - len(part.event_shape)]
            flat.append(xp.reshape(value, (*batch, prod(part.event_shape))))
        return xp.concat(flat, axis=-1) if len(flat) > 1 else flat[0]

    def split(self, x: Array, batch: tuple[int, ...]) -> dict[str, Array]:
        """Undo `join`, giving the leading axes the shape `batch`."""
        ends = np.cumsum([prod(part.event_shape) for part in self.parts]).tolist()
        pieces = [x[..., a:b] for a, b in zip([0, *ends], ends, strict=False)] if len(ends) > 1 else [x]
        return {p.name: v.reshape((*batch, *p.event_shape)) for p, v in zip(self.parts, pieces, strict=True)}

    def export(self, x: np.ndarray, batch: tuple[int, ...]) -> dict[str, np.ndarray]:
        """`split`, with the parts that are discrete as integers."""
        discrete = self.split(self.support.discrete(self.width), ())
        return {name: v.astype(int) if discrete[name].all() else v for name, v in self.split(x, batch).items()}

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

    def log_density(self, run: Run, masked: bool = True) -> Function:
        """The log density of each row, as a function of the data matrix.

        Without `masked`, a row that is left out of the fit has the density that it would have had.
        """
        xp, rows = run.program.backend.xp, self.row_shape(run)
        # Among several terms, masks choose which apply to a row.
        masked = masked or sum(not run.sites[name].flat for name in self.terms) > 1

        def log_density(x: Array) -> Array:
            values = self.split(x, rows)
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
