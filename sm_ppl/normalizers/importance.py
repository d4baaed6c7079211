"""Normalizing constants of continuous rows, by importance sampling that is anchored on the data."""

from collections.abc import Sequence
from functools import cached_property, partial
from math import prod

import numpy as np

from sm_ppl.backends import Array, Values
from sm_ppl.normalizers import proposals
from sm_ppl.normalizers.controls import calibrate, least_draws
from sm_ppl.normalizers.proposals import MAX_POINTS, Component, Mixture, blend, fit_mixture, fit_rows, single
from sm_ppl.normalizers.quadrature import find_rule
from sm_ppl.normalizers.rules import ANCHOR, GROUPS, Random, Rule, finite_nodes
from sm_ppl.samplers.tempering import resample
from sm_ppl.supports import Box, Circular, Product, Region, Sphere
from sm_ppl.supports.grids import Grid
from sm_ppl.supports.product import pieces_of
from sm_ppl.supports.sphere import draw_radii
from sm_ppl.tracing.conditional import Conditional, in_chunks

_FITTED, _DATA, _WIDE = 0.75, 0.2, 0.05
"""The shares of the draws that follow the fitted density, the rows, and a wide net for mass that neither shows."""

_SPIKE = 0.5
"""The share of a component's mass on one value of the data past which it is no density."""

_GROWTH = 4
"""How many times more draws than a search takes an estimate starts with."""

_SAVING, _LEAST_CONTROLLED = 4, 8192
"""How many times fewer draws a rule with control variates starts with, and the fewest."""

_NARROW = 4
"""Up to this many coordinates, Sobol' points alone are as accurate as control variates make them."""


class Anchors:
    """A density's rows in coordinates that fill a real space, and the mixture that fits them there."""

    def __init__(self, density: Conditional, rng: np.random.Generator) -> None:
        self.density, self.rng, self.rows = density, rng, prod(density.batch_shape) if density.centred else 1
        backend, block, x = density.backend, density.block, density.points
        # Each angle is cut open opposite its mean.
        angular = block.support.period(block.width) > 0
        self.turn = np.angle(np.exp(1j * x).mean(0)) * angular
        pieces = pieces_of(block.support, block.width)
        self.chart = Product(tuple((Box(-np.pi, np.pi) if isinstance(s, Circular) else s, c) for s, c in pieces))
        self.z = self.chart.to_free(np.where(angular, (x - self.turn + np.pi) % (2 * np.pi) - np.pi, x))
        for support, place in self.chart.free_pieces:
            if isinstance(support, Sphere):
                self.z[:, place] *= draw_radii(rng, len(x), place.stop - place.start)[:, None]
        self.own = self.z[None] if self.rows > 1 else self.z[:, None]  # As nodes.
        self.whole, self.mixture = single(self.z), fit_mixture(self.z, len(x), rng)

        def log_density(z: Array, values: Values) -> Array:
            points, log_jacobian = self._from_free(z)
            return density.at(values).log_density(points) + log_jacobian

        self._score = backend.compile(backend.grad(log_density))
        self.from_free = backend.on_numpy(backend.compile(self._from_free))

    def frame(self, values: Values) -> Component:
        """A centre and a scale for each distinct density."""
        return self.whole if self.rows == 1 else fit_rows(partial(self.score, values), self.whole, self.rows)

    def score(self, values: Values, z: np.ndarray) -> np.ndarray:
        return self.density.backend.numpy(self._score(self.density.backend.feed(z), dict(values)))

    @cached_property
    def has_controls(self) -> bool:
        """Whether it is one wide density that is proved to meet Stein's identity, which a jump would break."""
        density = self.density
        has_wall = any(isinstance(support, Region) for support, _ in self.chart.pieces)
        if has_wall or not density.takes_one_row or self.z.shape[1] <= _NARROW:
            return False
        return density.backend.is_continuous(density.log_density, density.backend.array(density.points[:1]))

    def proposal(self, frame: Component, z: np.ndarray, effective: float) -> Mixture:
        """For densities that have given the points `z`, of shape (points, densities, d)."""
        standard = frame.standardize(z).reshape(-1, z.shape[-1])
        fitted = [each.around(frame) for each in fit_mixture(standard, effective, self.rng)]
        wide = single(standard).around(frame)
        return blend(
            (_FITTED, fitted), (_DATA, self.mixture), (_WIDE, [wide._replace(root=2 * wide.root, freedom=2.0)])
        )

    def tilts(self, values: Values, z: np.ndarray, grid: Grid) -> tuple[np.ndarray, np.ndarray] | None:
        """What `calibrate` gives for the draws `z`, which are the first nodes of `grid`."""
        scores = in_chunks(self.density.backend, partial(self.score, values), z, z.shape[-1])[:, 0]
        log_weights = (self.density.tabulate(values, grid.points) + grid.log_weights)[: len(z), 0]
        with np.errstate(over="ignore", invalid="ignore"):  # At far draws, which have no weight.
            return calibrate(self.whole.standardize(z)[:, 0], scores @ self.whole.root[0], log_weights)

    def _from_free(self, z: Array) -> tuple[Array, Array]:
        backend = self.density.backend
        x, log_jacobian = self.chart.from_free(backend, z)
        return x + backend.array(self.turn), log_jacobian + 0 * z[..., 0]


class Importance(Random):
    """Draws from a mixture, followed by the rows themselves.

    With the rows among the nodes, no density can give them more than all its mass, so the objective is bounded.
    """

    def __init__(self, anchors: Anchors, proposal: Mixture, values: Values, count: int, provisional: bool) -> None:
        density, size = anchors.density, 2 ** int(np.ceil(np.log2(count / GROUPS)))
        count, self.anchors, self.provisional = GROUPS * size, anchors, provisional
        self.z = np.concatenate([proposals.draw(proposal, (GROUPS, size, anchors.rows), anchors.rng), anchors.own])
        points, log_jacobian = anchors.from_free(self.z)
        log_weights = log_jacobian - proposals.log_density(proposal, self.z) - np.log(count)
        log_weights[count:] += 0 if provisional else np.log(ANCHOR)
        grid = finite_nodes(density, Grid(points, log_weights), values)
        self.source = f"by importance sampling, from {count:,} draws" + " for each row" * (anchors.rows > 1)
        controlled = not provisional and count >= least_draws(self.z.shape[-1]) and anchors.has_controls
        if controlled and (tilts := anchors.tilts(values, self.z[:count], grid)):
            grid.log_weights[:count, 0] += tilts[0]
            self.regrouping, self.source = tilts[1] - tilts[0], f"{self.source} with Stein's control variates"
        super().__init__(density, grid, count, anchors.rng)

    @classmethod
    def first(cls, density: Conditional, values: Values, count: int, rng: np.random.Generator) -> "Importance":
        """A rule for any density that is near the data."""
        anchors = Anchors(density, rng)
        fewer = max(count // _SAVING, least_draws(anchors.z.shape[1]), _LEAST_CONTROLLED)
        count = fewer if fewer < count and anchors.has_controls else count
        return cls(anchors, anchors.proposal(anchors.frame(values), anchors.own, len(anchors.z)), values, count, True)

    def is_spike(self, values: Values) -> bool:
        if self.anchors.rows > 1:
            return False
        which = np.unique(self.density.points, axis=0, return_inverse=True)[1].ravel()
        return any(np.bincount(which, own).max() > _SPIKE for own in self.shares([values])[self.count :].T)

    def redrawn(self, values: Sequence[Values], count: int) -> "Importance":
        shares = self.shares(values) + 1e-100
        shares = shares if self.anchors.rows > 1 else shares.mean(1, keepdims=True)  # Components share their draws.
        index = resample(shares[None], -(-MAX_POINTS // self.anchors.rows), self.rng)[0]
        effective = (shares.sum(0) ** 2 / np.square(shares).sum(0)).sum()
        chosen = np.take_along_axis(self.z, index[..., None], 0)
        # Too few distinct points would give a proposal that is narrower still.
        if not effective > 5 * chosen.shape[-1]:
            chosen = np.concatenate([chosen, self.z[self.rng.integers(self.count, size=len(chosen))]])
        proposal = self.anchors.proposal(self.anchors.frame(values[0]), chosen, max(effective, 2))
        return Importance(self.anchors, proposal, values[0], count, False)


class Scouting(Importance):
    """Draws for a search, which are denser than the rows wherever those are. At its peak a grid takes over."""

    def suited(self, values: Sequence[Values], count: float) -> Rule | None:  # type: ignore[override]
        return find_rule(self.density, values, count) or self.renewed(values, _GROWTH)
