"""Unconstrained coordinates for an unnormalized latent site, on supports where the hosts have none."""

from math import prod
from typing import Any

import numpy as np

from sm_ppl.backends import Array, Backend
from sm_ppl.errors import ScoreMatchingError
from sm_ppl.supports import Circular, Product, Region, Sphere, parse_support
from sm_ppl.supports.frames import Ends, Frame
from sm_ppl.supports.kinds import is_constraint
from sm_ppl.supports.parse import is_interval
from sm_ppl.supports.product import pieces_of
from sm_ppl.tracing.site import Site

_TRIES = 2000
"""The random points among which one inside a region is looked for."""


def has_hosts_coordinates(backend: Backend, site: Site) -> bool:
    """Whether the support that the host sees is the true one, and one that it can transform."""
    own = site.declared(backend)
    # Torch registers no transform for a mixture's support, whatever its components' is.
    if isinstance(own, Ends | Circular) or "MixtureSameFamilyConstraint" in repr(site.constraint):
        return False
    return is_interval(own) or is_constraint(site.constraint, "simplex")


class Coordinates:
    """As a transform of the hosts, from free coordinates to a site's values."""

    def __init__(self, backend: Backend, site: Site) -> None:
        self.backend, self.site, self.declared = backend, site, site.declared(backend)
        self.batch, self.width = site.shape[: len(site.shape) - len(site.event_shape)], prod(site.event_shape)
        if is_interval(self.declared):
            self.ends = Ends.by_row(backend, self.declared, self.batch, site.event_shape)
            self.frame, self.support = Frame.on_the_line(self.width), None
        else:
            support = parse_support(backend, self.declared, site.event_shape)
            self.support = Product(pieces_of(support, self.width))

    def __call__(self, free: Array) -> Array:
        if self.support is None:
            return self.frame.to_data(self.backend, self.ends, free)[0].reshape(self.site.shape)
        return self.support.from_free(self.backend, free)[0].reshape(self.site.shape)

    def inv(self, value: Array) -> Array:
        rows = value.reshape(-1, self.width)
        if self.support is None:
            return self.frame.from_data(self.backend, self.ends, rows)
        return self.backend.array(self.support.to_free(self.backend.numpy(rows)))

    def log_abs_det_jacobian(self, free: Array, _: Array) -> Array:
        if self.support is None:
            return self.frame.to_data(self.backend, self.ends, free)[1]
        return self.support.from_free(self.backend, free)[1] + 0 * free[:, 0]

    def log_gauge(self, free: Array) -> Any:
        """What of the above a mode needs too: it fixes a direction's radius, and keeps a point in its region."""
        pieces = self.support.free_pieces if self.support else []
        kinds = Circular | Region | Sphere
        kept = [(piece, place) for piece, place in pieces if isinstance(getattr(piece, "node", piece), kinds)]
        return sum(self.backend.xp.sum(piece.from_free(self.backend, free[:, place])[1]) for piece, place in kept)


def typical_value(backend: Backend, site: Site) -> Array:
    """A value in the site's support, for where nothing is known of its density."""
    own, width = site.declared(backend), prod(site.event_shape)
    support, examples = site.support(backend, site.event_shape), getattr(site.base, "examples", None)
    point = support.typical(backend, width) if examples is None else examples[0]
    if isinstance(support, Region) and not support.rows and not support.contains(backend, point[None]).all():
        rng = np.random.default_rng(0)
        points = rng.standard_normal((_TRIES, width)) * np.geomspace(1e-2, 1e3, _TRIES)[:, None]
        inside = points[support.contains(backend, points)]
        if not len(inside) and site.kind == "latent":
            raise ScoreMatchingError(f"no point was found in the region of site '{site.name}'. Give one with init=.")
        point = inside[np.argmin(np.square(inside - inside.mean(0)).sum(1))]
    rows = site.shape[: len(site.shape) - len(site.event_shape)]
    ends, value = Ends.by_row(backend, own, rows, site.event_shape), np.tile(point, (prod(rows), 1))
    lower, upper, discrete = *map(backend.numpy, ends[:2]), support.discrete(width)
    inside = np.where(discrete, np.clip(value, lower, upper), backend.numpy(ends.interior(backend.xp)))
    return backend.array(np.where((lower < value) & (value < upper), value, inside).reshape(site.shape))
