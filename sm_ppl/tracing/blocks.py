"""A block is data that shares one density for each row, flattened to a matrix of rows and coordinates."""

from dataclasses import dataclass, field
from functools import reduce
from math import prod
from operator import and_, or_
from typing import Any, NamedTuple

import numpy as np

from sm_ppl.backends import Array, Function
from sm_ppl.densities.base import Layout, Part
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports.frames import Ends
from sm_ppl.tracing.program import Run
from sm_ppl.tracing.site import Site


class Rows(NamedTuple):
    """A block's data, and how many times each row counts: zero if it is masked."""

    x: Array
    count: Array


@dataclass(frozen=True)
class Block(Layout):
    """One or more scored variables of a model, and the factors that depend on them.

    Attributes
    ----------
    overrides : dict
        The constraints that ``support=`` gives its parts.
    filled : ndarray or None
        The rows with provisional values in their gaps, if those have to be integrated out.
    sides : ndarray or None
        If it is censored, for each row -1 or 1 at the lower or the upper bound, and otherwise 0.
    pinned : bool
        Whether it holds something of each of these rows, and so takes no others.
    """

    factors: tuple[str, ...] = ()
    overrides: dict[str, Any] = field(default_factory=dict, compare=False)
    filled: np.ndarray | None = field(default=None, compare=False)
    sides: np.ndarray | None = field(default=None, compare=False)
    pinned: bool = False

    @property
    def marginal(self) -> bool:
        return self.filled is not None

    @property
    def censored(self) -> bool:
        return self.sides is not None

    @property
    def moves(self) -> bool:
        return self.frame is not None and self.frame.moves

    @property
    def terms(self) -> list[str]:
        """The sites whose log densities add up to the block's."""
        return [*(part.name for part in self.parts if part.is_site), *self.factors]

    def require_rows(self) -> None:
        if self.summed:
            raise ScoreMatchingError(
                f"{self.label} has a factor that is summed over rows, so single rows have no density. Give the factor "
                "one value for each row."
            )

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
        unnamed = run.program.gaps is not None and not all(part.is_site for part in self.parts)
        if all(site.mask is None for site in sites) and not unnamed:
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
            if run.program.gaps is not None and part.is_site:  # Then a site's own mask says what was seen.
                own = [site for site in own if site.name == part.name and site.mask is not None] or own
                if len(own) == 1:
                    return spread(own[0], part)
            has_density = reduce(or_, [spread(site, part) for site in own if not site.flat])
            return reduce(and_, [spread(site, part) for site in own if site.flat], has_density)

        kept = self.join(xp, {part.name: entries(part) for part in self.parts})
        if unnamed:  # An argument has no site to hold its mask.
            kept = kept & ~xp.isnan(self.join(xp, self.values(run)))
        return xp.reshape(kept, (prod(rows), -1))

    def gaps(self, run: Run) -> np.ndarray:
        kept = self.kept(run)
        return (
            np.zeros((prod(self.row_shape(run)), self.width), bool)
            if kept is None
            else ~run.program.backend.numpy(kept)
        )

    def is_partly_masked(self, run: Run) -> bool:
        """Whether some row has both entries that count and entries that do not, and is scored so."""
        kept = None if self.marginal else self.kept(run)
        return kept is not None and bool(run.program.backend.numpy(kept != kept[:, :1]).any())

    def rows(self, run: Run) -> Rows:
        """The data, with masked entries, which may hold anything, replaced by the first that counts."""
        backend, shape = run.program.backend, self.row_shape(run)
        xp, lead = backend.xp, self.lead(run)
        x = self.from_data(run, self.data(run))
        count = _by_row(xp, xp.mean, backend.floating(backend.array(lead.scale)), lead, shape)
        kept = self.kept(run)
        if kept is None:
            return Rows(x, count)
        if self.filled is not None and self.filled.shape == x.shape:
            return Rows(backend.array(self.filled), count * xp.any(kept, axis=-1))
        first = xp.take_along_axis(x, xp.argmax(backend.floating(kept), axis=0)[None], axis=0)
        return Rows(xp.where(kept, x, xp.where(xp.isfinite(first), first, 0.5)), count * xp.any(kept, axis=-1))

    def data(self, run: Run) -> Array:
        """The matrix of rows as they were given."""
        return self.join(run.program.backend.xp, self.values(run)).reshape(prod(self.row_shape(run)), -1)

    def declared(self, run: Run, part: Part) -> Any:
        """A part's constraint, as this run computed it."""
        own = self.overrides.get(part.name)
        return run.sites[part.name].declared(run.program.backend) if own is None and part.is_site else own

    def ends(self, run: Run) -> Ends:
        backend, rows = run.program.backend, self.row_shape(run)
        return Ends.joined(
            backend, [Ends.by_row(backend, self.declared(run, p), rows, p.event_shape) for p in self.parts]
        )

    def to_data(self, run: Run, z: Array) -> tuple[Array, Array]:
        """As `Frame.to_data`."""
        return self.frame.to_data(run.program.backend, self.ends(run), z) if self.frame else (z, None)

    def from_data(self, run: Run, x: Array) -> Array:
        return self.frame.from_data(run.program.backend, self.ends(run), x) if self.frame else x

    def outside(self, run: Run) -> Array:
        """Whether each row has a value past the bounds of its frame."""
        assert self.frame is not None
        x, kept = self.data(run), self.kept(run)
        past = ~self.frame.contains(run.program.backend, self.ends(run), x)
        return run.program.backend.xp.any(past if kept is None else past & kept, axis=-1)

    def log_jacobian(self, run: Run, z: Array) -> Array:
        """What a row's log density on `support` exceeds that of its data by. It is infinite past a moving bound."""
        if self.frame is None:
            return 0.0
        xp, extra, kept = run.program.backend.xp, self.to_data(run, z)[1], self.kept(run)
        total = xp.sum(extra if kept is None else xp.where(kept, extra, 0.0), axis=-1)
        if self.censored:  # Such a row has a probability, which no units change.
            total = xp.where(run.program.backend.array(self.sides == 0), total, 0.0)
        return xp.where(self.outside(run), np.inf, total) if self.moves else total

    def normalized_in_parts(self, run: Run) -> list[str]:
        """The sites whose leaves have to be normalized, or can be more cheaply than whole rows."""
        sites = [run.sites[part.name] for part in self.parts if part.is_site]
        if not self.factors and not self.overrides and sites[0].leaves and not self.marginal:
            return [sites[0].name] * (sites[0].mixes or prod(sites[0].leaves[0].event_shape) < self.width)
        return [site.name for site in sites if site.mixes]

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
            x, extra = self.to_data(run, x)
            values = self.split(x, rows)
            if sigma is not None:
                site = self.lead(run)
                return site.evaluate(site.base.at_noise, values[site.name], sigma)
            data = {p.name: values[p.name] for p in self.parts if p.is_site}
            arrays = {p.argument: values[p.name] for p in self.parts if p.argument}
            # Only factors follow the argument. A distribution that reads it treats it as a covariate.
            sites = (run.program.run(run.values, data) if len(self.parts) > 1 else run).sites
            moved = run.program.run(run.values, data, arrays).sites if self.factors else {}
            lead, total = self.lead(run), 0.0 if extra is None else xp.sum(extra, axis=None if self.summed else -1)
            for name in self.terms:
                site = moved[name] if name in self.factors else sites[name]
                if not site.flat:
                    term = site.log_prob(
                        run.program.backend, values.get(name), masked and not (self.marginal and name in data)
                    )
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
